//! A thread pool whose workers join a kernel within a microsecond.
//!
//! Decoding runs hundreds of kernels of some ten microseconds for each token. A general pool's queue and its system
//! calls would cost as much as those, and its caller would wait for workers that wake too late to be of use.
//!
//! This file uses only `std`, so that `tests/api/internals.rs` can include it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// A waiting thread spins until it has waited this long.
const SPIN_UNTIL: Duration = Duration::from_micros(30);
/// It then yields its core until it has waited this long, and after that it sleeps.
pub(super) const YIELD_UNTIL: Duration = Duration::from_micros(300);
/// No worker wakes the caller, so that sleeps for this long at a time.
const CALLER_SLEEP: Duration = Duration::from_micros(50);

/// What each thread runs. Its argument is a thread index that no other thread has in this job.
type Job<'a> = &'a (dyn Fn(usize) + Sync);
type Panic = Box<dyn Any + Send>;

pub(super) struct ThreadPool {
    state: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
}

/// What the caller of [`ThreadPool::run`] shares with the workers.
#[derive(Default)]
struct PoolState {
    /// Whether some caller is running a job. The pool runs one at a time.
    is_busy: AtomicBool,
    /// Points at the caller's [`Job`] for as long as a worker can claim an index or is still running.
    job: AtomicPtr<()>,
    /// The thread indices from 1 up to this one are unclaimed. A worker claims the highest by counting it down.
    unclaimed_indices: AtomicUsize,
    finished_workers: AtomicUsize,
    worker_panic: Mutex<Option<Panic>>,
    is_shut_down: AtomicBool,
}

impl ThreadPool {
    /// The calling thread works too, so there is one worker fewer than `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self { state: Arc::default(), workers: Vec::new() };
        for _ in 1..threads {
            pool.add_worker(|| {})?;
        }
        Ok(pool)
    }

    /// Starts one more worker, which first calls `on_start`.
    pub fn add_worker(&mut self, on_start: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        let state = Arc::clone(&self.state);
        let run = move || {
            on_start();
            state.run_worker();
        };
        self.workers.push(thread::Builder::new().name(format!("ottava-{}", self.size())).spawn(run)?);
        Ok(())
    }

    /// The number of threads, the caller included.
    pub fn size(&self) -> usize {
        1 + self.workers.len()
    }

    /// Calls `job(0)`, and until that returns offers each other index below `threads` to a worker. An index that no
    /// worker claims in time is never run, so the threads of a job must take their tasks from a common queue.
    ///
    /// If the pool is busy with another thread's job, the caller runs alone.
    pub fn run(&self, threads: usize, job: Job<'_>) {
        let state = &*self.state;
        let wanted_workers = threads.min(self.size()).saturating_sub(1);
        if wanted_workers == 0 || state.is_busy.swap(true, Acquire) {
            return job(0);
        }

        state.job.store((&raw const job).cast_mut().cast(), Relaxed);
        state.finished_workers.store(0, Relaxed);
        state.unclaimed_indices.store(wanted_workers, Release);
        for worker in &self.workers[..wanted_workers] {
            worker.thread().unpark();
        }

        // The workers borrow from this stack frame, so a panic must not unwind it before they have finished.
        let caller_panic = catch_unwind(AssertUnwindSafe(|| job(0))).err();
        let started_workers = wanted_workers - state.unclaimed_indices.swap(0, AcqRel);
        wait_until(|| state.finished_workers.load(Acquire) == started_workers, || thread::sleep(CALLER_SLEEP));

        let worker_panic = state.lock_worker_panic().take();
        state.is_busy.store(false, Release);
        if let Some(panic) = caller_panic.or(worker_panic) {
            resume_unwind(panic);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.is_shut_down.store(true, Relaxed);
        for worker in &self.workers {
            worker.thread().unpark();
        }
    }
}

impl PoolState {
    fn run_worker(&self) {
        while !self.is_shut_down.load(Relaxed) {
            wait_until(|| self.unclaimed_indices.load(Relaxed) > 0 || self.is_shut_down.load(Relaxed), thread::park);
            let claim = self.unclaimed_indices.fetch_update(Acquire, Relaxed, |count| count.checked_sub(1));
            let Ok(thread_index) = claim else { continue };

            // SAFETY: the caller wrote the pointer before it offered the index, and waits for all who claimed one.
            let job = unsafe { *self.job.load(Relaxed).cast::<Job<'_>>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(thread_index))) {
                *self.lock_worker_panic() = Some(panic);
            }
            self.finished_workers.fetch_add(1, Release);
        }
    }

    fn lock_worker_panic(&self) -> MutexGuard<'_, Option<Panic>> {
        self.worker_panic.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Spins, then yields, and then calls `sleep`, over and over until `is_ready`.
fn wait_until(is_ready: impl Fn() -> bool, sleep: impl Fn()) {
    let mut start = Instant::now();
    while !is_ready() {
        let elapsed = start.elapsed();
        if elapsed < SPIN_UNTIL {
            std::hint::spin_loop();
        } else if elapsed < YIELD_UNTIL {
            thread::yield_now();
        } else {
            sleep();
            start = Instant::now();
        }
    }
}
