//! Helper threads that join a kernel within a microsecond.
//!
//! Decoding runs hundreds of kernels of some ten microseconds for each token. A general pool's queue and its system
//! calls would cost as much as those, and its caller would wait for helpers that come too late to be of use.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// A waiting thread spins for this long, then lets others have its core, and at last sleeps.
const SPIN: Duration = Duration::from_micros(30);
const POLL: Duration = Duration::from_micros(300);
const NAP: Duration = Duration::from_micros(50);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

pub(super) struct Team {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Board {
    is_led: AtomicBool,
    /// Points at the leader's [`Work`] for as long as a seat is free or taken.
    work: AtomicPtr<()>,
    free_seats: AtomicUsize,
    finished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    is_dissolved: AtomicBool,
}

fn wait_until(is_ready: impl Fn() -> bool, sleep: impl Fn()) {
    let mut since = Instant::now();
    while !is_ready() {
        match since.elapsed() {
            waited if waited < SPIN => std::hint::spin_loop(),
            waited if waited < POLL => thread::yield_now(),
            _ => {
                sleep();
                since = Instant::now();
            }
        }
    }
}

impl Board {
    fn help(&self) {
        while !self.is_dissolved.load(Relaxed) {
            wait_until(|| self.free_seats.load(Relaxed) > 0 || self.is_dissolved.load(Relaxed), thread::park);
            let Ok(seat) = self.free_seats.fetch_update(Acquire, Relaxed, |free| free.checked_sub(1)) else { continue };
            // SAFETY: the leader wrote the pointer before it offered the seat, and waits for all who took one.
            let work = unsafe { *self.work.load(Relaxed).cast::<Work<'_>>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(seat))) {
                *lock(&self.panic) = Some(panic);
            }
            self.finished.fetch_add(1, Release);
        }
    }
}

impl Team {
    /// The calling thread works too, so there is one helper fewer than `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut team = Self { board: Arc::default(), helpers: Vec::new() };
        for index in 1..threads {
            let board = Arc::clone(&team.board);
            team.helpers.push(thread::Builder::new().name(format!("ottava-{index}")).spawn(move || board.help())?);
        }
        Ok(team)
    }

    pub fn size(&self) -> usize {
        1 + self.helpers.len()
    }

    /// Calls `work(0)`, and offers each other number below `threads` to a helper until that returns.
    ///
    /// While another thread leads the team, the caller works alone.
    pub fn run(&self, threads: usize, work: Work<'_>) {
        let board = &*self.board;
        let seats = threads.min(self.size()).saturating_sub(1);
        if seats == 0 || board.is_led.swap(true, Acquire) {
            return work(0);
        }
        board.work.store((&raw const work).cast_mut().cast(), Relaxed);
        board.finished.store(0, Relaxed);
        board.free_seats.store(seats, Release);
        self.helpers[..seats].iter().for_each(|helper| helper.thread().unpark());
        let own = catch_unwind(AssertUnwindSafe(|| work(0)));
        let taken = seats - board.free_seats.swap(0, AcqRel);
        wait_until(|| board.finished.load(Acquire) == taken, || thread::sleep(NAP));
        let theirs = lock(&board.panic).take();
        board.is_led.store(false, Release);
        if let Some(panic) = own.err().or(theirs) {
            resume_unwind(panic);
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.board.is_dissolved.store(true, Relaxed);
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seats_are_distinct_and_a_helpers_panic_reaches_the_leader() {
        let team = Team::new(3).unwrap();
        let barrier = std::sync::Barrier::new(3);
        let meet = |seats: &AtomicUsize, seat: usize| {
            seats.fetch_add(1 << (2 * seat), Relaxed);
            barrier.wait();
        };
        for round in 0..50 {
            let seats = AtomicUsize::new(0);
            let work = |seat| {
                meet(&seats, seat);
                assert!(round != 7 || seat != 2, "planted");
            };
            let result = catch_unwind(AssertUnwindSafe(|| team.run(3, &work)));
            assert_eq!((seats.into_inner(), result.is_err()), (0b01_01_01, round == 7));
            thread::sleep(POLL * (round % 3));
        }
    }
}
