//! Runs a cluster: gives its warps turns, releases them from named barriers, and reports a deadlock.

use anyhow::{Context, Result, anyhow, ensure};

use crate::block::{Block, Cluster, Grid};
use crate::kernel::Kernel;
use crate::registers::WARP_SIZE;
use crate::vector_clock::VectorClock;
use crate::warp::Warp;
use crate::warp_executor::{BarrierArrival, WarpStatus, run_warp};

/// The simulated time that a deadlocked kernel gets to give up by itself.
pub const MAX_STALLED_SECONDS: u64 = 60;

/// A cluster that has started, with its warps.
pub struct RunningCluster {
    pub cluster: Cluster,
    pub warps: Vec<Warp>,
    /// One for each warp.
    pub statuses: Vec<WarpStatus>,
    pub block_threads: u32,
}

impl RunningCluster {
    pub fn has_exited(&self) -> bool {
        self.statuses.iter().all(|status| *status == WarpStatus::Exited)
    }

    /// The PTX line at which some warp waits for another block, if one does.
    pub fn polling_line(&self) -> Option<usize> {
        self.statuses
            .iter()
            .find_map(|status| if let WarpStatus::Polling { line } = status { Some(*line) } else { None })
    }

    /// Runs each warp until it must wait.
    pub fn run_each_warp(&mut self, kernel: &Kernel, grid: &mut Grid<'_>) -> Result<()> {
        let instructions_before = grid.counters.instructions;
        for index in 0..self.warps.len() {
            if matches!(self.statuses[index], WarpStatus::AtBarrier(_) | WarpStatus::Exited) {
                continue;
            }
            let block = &mut Block { grid, cluster: &mut self.cluster };
            self.statuses[index] = run_warp(kernel, &mut self.warps[index], block)?;
            match self.statuses[index] {
                WarpStatus::AtBarrier(arrival) => self.arrive_at_barrier(grid, index, arrival)?,
                WarpStatus::Exited => self.cluster.barrier.leave(index),
                _ => {}
            }
        }

        if self.has_exited() {
            return self.check_nothing_is_pending();
        }
        if grid.counters.instructions == instructions_before {
            return Err(self.describe_deadlock(kernel, grid));
        }
        Ok(())
    }

    /// Counts a warp at a named barrier, and lets the waiting ones go on once that is full.
    fn arrive_at_barrier(&mut self, grid: &mut Grid<'_>, warp_index: usize, arrival: BarrierArrival) -> Result<()> {
        let warp = &mut self.warps[warp_index];
        warp.unsynchronised_lanes = 0;
        // With an explicit count, a warp counts in full even if some of its lanes have exited.
        let arriving_threads =
            if arrival.thread_count.is_some() { WARP_SIZE as u32 } else { warp.live_lanes.count_ones() };
        let rank = warp.block_rank;
        let clock = warp.release(&mut Block { grid, cluster: &mut self.cluster });

        let number = arrival.barrier;
        let barriers = &mut self.cluster.blocks[rank].named_barriers;
        let barrier = barriers.get_mut(number).with_context(|| format!("there is no barrier {number}"))?;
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
    fn describe_deadlock(&mut self, kernel: &Kernel, grid: &mut Grid<'_>) -> anyhow::Error {
        for index in 0..self.warps.len() {
            if let WarpStatus::Blocked { line } = self.statuses[index] {
                return anyhow!("deadlock: warp {index} waits at line {line}; {}", self.time_out(kernel, grid, index));
            }
        }
        let barriers = self.cluster.blocks.iter().flat_map(|block| &block.named_barriers);
        let fullest = barriers.max_by_key(|barrier| barrier.arrived_threads).expect("a block has barriers");
        anyhow!("divergent barrier: {} of {} threads reach it", fullest.arrived_threads, fullest.expected_threads)
    }

    /// Fails a blocked warp's wait once in each simulated second, and says what the warp makes of that.
    fn time_out(&mut self, kernel: &Kernel, grid: &mut Grid<'_>, warp_index: usize) -> String {
        let warp = &mut self.warps[warp_index];
        for seconds in 1..=MAX_STALLED_SECONDS {
            grid.stalled_seconds += 1;
            warp.should_time_out = true;
            if let Err(cause) = run_warp(kernel, warp, &mut Block { grid, cluster: &mut self.cluster }) {
                return format!("after {seconds} s: {cause:#}");
            }
        }
        "it would hang".to_owned()
    }

    /// An operation that outlives a block would use the shared memory of the next one.
    fn check_nothing_is_pending(&self) -> Result<()> {
        for (rank, block) in self.cluster.blocks.iter().enumerate() {
            let mut final_clock = VectorClock::default();
            for warp in self.warps.iter().filter(|warp| warp.block_rank == rank) {
                final_clock.join(&warp.clock);
            }
            ensure!(
                self.cluster.mbarriers.were_copies_waited_for(rank, &final_clock)
                    && !self.warps.iter().any(Warp::has_pending_operations),
                "the block ends before a wgmma or an asynchronous copy was waited for"
            );
            ensure!(
                block.remote_accesses.happens_before(&final_clock),
                "race: block {rank} of the cluster may exit while another still uses its shared memory"
            );
        }
        Ok(())
    }
}
