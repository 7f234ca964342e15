//! The threads of a CPU device.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::Cpu;
use crate::error::{Result, error};
use crate::sync::lock;

/// Work, in element-wise operations, below which waking a thread costs more than it saves.
const WORK_PER_THREAD: usize = 1 << 15;
/// How long a caller that has run out of tasks polls for its helpers before it sleeps.
const POLL: Duration = Duration::from_micros(500);

/// The calling thread works too, so the pool holds one thread fewer than the device has.
pub(super) struct Workers(Option<rayon::ThreadPool>);

impl Workers {
    pub fn new(threads: usize) -> Result<Self> {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads - 1).thread_name(|i| format!("ottava-{i}"));
        let helpers = (threads > 1).then(|| builder.build()).transpose();
        helpers.map(Self).map_err(|cause| error!(Device, "device", "cannot start {threads} threads: {cause}"))
    }

    pub fn count(&self) -> usize {
        1 + self.0.as_ref().map_or(0, rayon::ThreadPool::current_num_threads)
    }

    /// Calls `work` on `threads` threads, each with its number.
    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let Some(pool) = self.0.as_ref().filter(|_| threads > 1) else { return work(0) };
        let busy = &AtomicUsize::new(threads - 1);
        pool.in_place_scope(|scope| {
            for thread in 1..threads {
                scope.spawn(move |_| {
                    work(thread);
                    busy.fetch_sub(1, Ordering::Release);
                });
            }
            work(0);
            let idle_since = Instant::now();
            while busy.load(Ordering::Acquire) > 0 && idle_since.elapsed() < POLL {
                std::thread::yield_now();
            }
        });
    }
}

impl Cpu<'_> {
    /// How many threads `work` element-wise operations are worth.
    pub fn threads_for(self, work: usize) -> usize {
        (work / WORK_PER_THREAD).clamp(1, self.device.threads())
    }

    /// Runs every task once, in any order and on any thread. `work` is their total in element-wise operations.
    pub fn for_each<T>(self, work: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
        self.distribute(self.threads_for(work), tasks, |_, task| run(task));
    }

    /// Like [`Self::for_each`], and lends each task `floats` of aligned scratch memory with arbitrary contents.
    pub fn for_each_with_scratch<T>(
        self,
        work: usize,
        floats: usize,
        tasks: impl Iterator<Item = T> + Send,
        run: impl Fn(T, &mut [f32]) + Sync,
    ) -> Result<()> {
        let threads = self.threads_for(work).min(tasks.size_hint().1.unwrap_or(usize::MAX)).max(1);
        let allocate = |_| self.device.allocate(floats.saturating_mul(size_of::<f32>())).map(Mutex::new);
        let scratch = (0..threads).map(allocate).collect::<Result<Vec<_>>>()?;
        self.distribute(threads, tasks, |thread, task| {
            run(task, bytemuck::cast_slice_mut(lock(&scratch[thread]).host_mut()))
        });
        Ok(())
    }

    fn distribute<T>(self, threads: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(usize, T) + Sync) {
        let threads = threads.min(tasks.size_hint().1.unwrap_or(usize::MAX));
        let queue = Mutex::new(tasks);
        let next = || lock(&queue).next();
        self.workers.run(threads, &|thread| {
            while let Some(task) = next() {
                run(thread, task);
            }
        });
    }
}
