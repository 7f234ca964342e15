//! Runs a block to its end: gives its warps turns, releases them from named barriers, and reports a deadlock.

use anyhow::{Context, Result, anyhow, ensure};

use crate::block::Block;
use crate::kernel::Kernel;
use crate::registers::WARP_SIZE;
use crate::vector_clock::VectorClock;
use crate::warp::Warp;
use crate::warp_executor::{BarrierArrival, WarpStatus, run_warp};

/// The simulated time that a deadlocked block gets to give up by itself.
const MAX_STALLED_SECONDS: u64 = 60;

struct Scheduler<'a, 'launch> {
    kernel: &'a Kernel,
    block: &'a mut Block<'launch>,
    block_threads: u32,
    warps: &'a mut [Warp],
    /// One for each warp.
    statuses: Vec<WarpStatus>,
}

/// Runs `warps`, which must have been reset like `block`, until all have exited.
pub fn run_block(kernel: &Kernel, block: &mut Block<'_>, block_threads: u32, warps: &mut [Warp]) -> Result<()> {
    let statuses = vec![WarpStatus::Ready; warps.len()];
    let mut scheduler = Scheduler { kernel, block, block_threads, warps, statuses };
    while scheduler.statuses.iter().any(|status| *status != WarpStatus::Exited) {
        let instructions_before = scheduler.block.counters.instructions;
        scheduler.run_each_warp()?;
        if scheduler.block.counters.instructions == instructions_before {
            return Err(scheduler.describe_deadlock());
        }
    }
    scheduler.check_nothing_is_pending()
}

impl Scheduler<'_, '_> {
    fn run_each_warp(&mut self) -> Result<()> {
        for index in 0..self.warps.len() {
            if matches!(self.statuses[index], WarpStatus::Ready | WarpStatus::Blocked { .. }) {
                self.statuses[index] = run_warp(self.kernel, &mut self.warps[index], self.block)?;
                if let WarpStatus::AtBarrier(arrival) = self.statuses[index] {
                    self.arrive_at_barrier(index, arrival)?;
                }
            }
        }
        Ok(())
    }

    /// Counts a warp at a named barrier, and lets the waiting ones go on once that is full.
    fn arrive_at_barrier(&mut self, warp_index: usize, arrival: BarrierArrival) -> Result<()> {
        let warp = &mut self.warps[warp_index];
        warp.unsynchronised_lanes = 0;
        // With an explicit count, a warp counts in full even if some of its lanes have exited.
        let arriving_threads =
            if arrival.thread_count.is_some() { WARP_SIZE as u32 } else { warp.live_lanes.count_ones() };
        let clock = warp.release(self.block);

        let number = arrival.barrier;
        let barrier =
            self.block.named_barriers.get_mut(number).with_context(|| format!("there is no barrier {number}"))?;
        let expected_threads = arrival.thread_count.unwrap_or(self.block_threads);
        let agrees_with_others =
            barrier.expected_threads == expected_threads && barrier.required_pc == arrival.required_pc;
        ensure!(
            barrier.arrived_threads == 0 || agrees_with_others,
            "divergent barrier: warps reach barrier {number} at different places or with different counts"
        );
        barrier.expected_threads = expected_threads;
        barrier.required_pc = arrival.required_pc;
        barrier.arrived_threads += arriving_threads;
        barrier.clock.join(clock);
        if arrival.should_wait {
            barrier.waiting_warps |= 1 << warp_index;
        } else {
            self.statuses[warp_index] = WarpStatus::Ready;
        }

        if barrier.arrived_threads >= expected_threads {
            let completed = std::mem::take(barrier);
            for (warp, status) in self.warps.iter_mut().zip(&mut self.statuses) {
                if completed.waiting_warps >> warp.index & 1 == 1 {
                    warp.clock.join(&completed.clock);
                    *status = WarpStatus::Ready;
                }
            }
        }
        Ok(())
    }

    /// Says who waits where, and whether the kernel gives up when time passes.
    fn describe_deadlock(&mut self) -> anyhow::Error {
        for index in 0..self.warps.len() {
            if let WarpStatus::Blocked { line } = self.statuses[index] {
                return anyhow!("deadlock: warp {index} waits at line {line}; {}", self.time_out(index));
            }
        }
        let barriers = self.block.named_barriers.iter();
        let fullest = barriers.max_by_key(|barrier| barrier.arrived_threads).expect("a block has barriers");
        anyhow!("divergent barrier: {} of {} threads reach it", fullest.arrived_threads, fullest.expected_threads)
    }

    /// Fails a blocked warp's wait once in each simulated second, and says what the warp makes of that.
    fn time_out(&mut self, warp_index: usize) -> String {
        let warp = &mut self.warps[warp_index];
        for seconds in 1..=MAX_STALLED_SECONDS {
            self.block.stalled_seconds = seconds;
            warp.should_time_out = true;
            if let Err(cause) = run_warp(self.kernel, warp, self.block) {
                return format!("after {seconds} s: {cause:#}");
            }
        }
        "it would hang".to_owned()
    }

    /// An operation that outlives its block would use the shared memory of the next one.
    fn check_nothing_is_pending(&self) -> Result<()> {
        let mut final_clock = VectorClock::default();
        for warp in self.warps.iter() {
            final_clock.join(&warp.clock);
        }
        ensure!(
            self.block.mbarriers.were_copies_waited_for(&final_clock)
                && !self.warps.iter().any(Warp::has_pending_operations),
            "the block ends before a wgmma or an asynchronous copy was waited for"
        );
        Ok(())
    }
}
