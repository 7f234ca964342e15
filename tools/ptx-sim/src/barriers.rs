//! The state of a block's named barriers (`bar`), of its mbarriers and of its cluster's barrier.

use anyhow::{Context, Result, ensure};

use crate::registers::WARP_SIZE;
use crate::shared_memory::rank_of;
use crate::vector_clock::{Epoch, MAX_AGENTS, MAX_WARPS, VectorClock};

pub const NAMED_BARRIERS: usize = 16;

/// An mbarrier counts arrivals in 20 bits.
const MAX_ARRIVALS: u32 = (1 << 20) - 1;

/// One of the barriers that `bar.sync` and `bar.arrive` select by number.
#[derive(Clone, Default)]
pub struct NamedBarrier {
    pub arrived_threads: u32,
    pub expected_threads: u32,
    /// The index of the instruction at which the warps wait, if all must wait at the same one.
    pub required_pc: Option<usize>,
    /// One bit for each warp that waits, as opposed to having only arrived.
    pub waiting_warps: u32,
    /// The join of the clocks of the warps that have arrived.
    pub clock: VectorClock,
}

/// `barrier.cluster`. Its phase completes when every warp that has not exited has arrived.
#[derive(Default)]
pub struct ClusterBarrier {
    /// One bit for each warp of the cluster.
    pub live_warps: u32,
    arrived_warps: u32,
    completed_phases: u32,
    arrivals_clock: VectorClock,
    /// What `arrivals_clock` was when the last phase completed.
    released_clock: VectorClock,
}

impl ClusterBarrier {
    /// Returns the phase that the warp must wait for.
    pub fn arrive(&mut self, warp_index: usize, clock: &VectorClock) -> u32 {
        let phase = self.completed_phases;
        self.arrived_warps |= 1 << warp_index;
        self.arrivals_clock.join(clock);
        self.complete_phase_if_ready();
        phase
    }

    /// Notes that a warp has exited.
    pub fn leave(&mut self, warp_index: usize) {
        self.live_warps &= !(1 << warp_index);
        self.complete_phase_if_ready();
    }

    fn complete_phase_if_ready(&mut self) {
        if self.live_warps & !self.arrived_warps == 0 {
            self.arrived_warps = 0;
            self.completed_phases += 1;
            self.released_clock = self.arrivals_clock;
        }
    }

    /// The clock that a waiter acquires, or `None` while `phase` lasts.
    pub fn try_wait(&self, phase: u32) -> Option<&VectorClock> {
        (self.completed_phases > phase).then_some(&self.released_clock)
    }
}

/// An mbarrier object. Its phase completes when no arrival is pending and its transaction count is zero.
pub struct Mbarrier {
    /// In shared memory.
    address: u64,
    /// The entry of the vector clocks that stands for the copies that complete on this mbarrier.
    agent: usize,
    expected_arrivals: u32,
    pending_arrivals: u32,
    /// The bytes that were expected, less those that have arrived. It is negative while a copy is ahead of `expect_tx`.
    transaction_bytes: i64,
    completed_phases: u32,
    /// The join of the clocks of all arrivals so far.
    arrivals_clock: VectorClock,
    /// What `arrivals_clock` was when the last phase completed.
    released_clock: VectorClock,
    pub initialised_by: Epoch,
}

/// The mbarriers of a cluster that are initialised and not yet invalidated.
#[derive(Default)]
pub struct Mbarriers {
    valid: Vec<Mbarrier>,
}

impl Mbarriers {
    pub fn initialise(&mut self, epoch: Epoch, address: u64, expected_arrivals: u32) -> Result<()> {
        ensure!(
            (1..=MAX_ARRIVALS).contains(&expected_arrivals),
            "an mbarrier cannot expect {expected_arrivals} arrivals"
        );
        self.invalidate(address);
        let is_unused = |agent: &usize| self.valid.iter().all(|mbarrier| mbarrier.agent != *agent);
        let agent = (MAX_WARPS..MAX_AGENTS).find(is_unused).context("the interpreter holds no more mbarriers")?;
        self.valid.push(Mbarrier {
            address,
            agent,
            expected_arrivals,
            pending_arrivals: expected_arrivals,
            transaction_bytes: 0,
            completed_phases: 0,
            arrivals_clock: VectorClock::default(),
            released_clock: VectorClock::default(),
            initialised_by: epoch,
        });
        Ok(())
    }

    pub fn invalidate(&mut self, address: u64) {
        self.valid.retain(|mbarrier| mbarrier.address != address);
    }

    pub fn get(&mut self, address: u64) -> Result<&mut Mbarrier> {
        let mbarrier = self.valid.iter_mut().find(|mbarrier| mbarrier.address == address);
        mbarrier.with_context(|| format!("uninitialised: there is no mbarrier at shared byte {address}"))
    }

    /// Whether the completion of every copy into block `rank` happens before `clock`.
    pub fn were_copies_waited_for(&self, rank: usize, clock: &VectorClock) -> bool {
        self.valid
            .iter()
            .filter(|mbarrier| rank_of(mbarrier.address) == rank)
            .all(|Mbarrier { arrivals_clock, agent, .. }| arrivals_clock.ordered[*agent] <= clock.ordered[*agent])
    }
}

impl Mbarrier {
    /// `mbarrier.arrive`, which with `.expect_tx` also announces `expected_bytes`.
    pub fn arrive(&mut self, clock: &VectorClock, count: u32, expected_bytes: u32) -> Result<()> {
        ensure!(
            count <= self.pending_arrivals,
            "{count} arrive at an mbarrier that waits for {}",
            self.pending_arrivals
        );
        self.pending_arrivals -= count;
        self.transaction_bytes += i64::from(expected_bytes);
        self.arrivals_clock.join(clock);
        self.complete_phase_if_ready();
        Ok(())
    }

    /// Counts the bytes of a copy that completes at `time`, and returns the epoch of the copy's writes.
    pub fn complete_transaction(&mut self, time: u32, bytes: usize) -> Epoch {
        self.arrivals_clock.ordered[self.agent] = time;
        self.transaction_bytes -= bytes as i64;
        self.complete_phase_if_ready();
        Epoch { time, warp_syncs: 0, thread: (WARP_SIZE * self.agent) as u16 }
    }

    fn complete_phase_if_ready(&mut self) {
        if self.pending_arrivals == 0 && self.transaction_bytes == 0 {
            self.pending_arrivals = self.expected_arrivals;
            self.completed_phases += 1;
            self.released_clock = self.arrivals_clock;
        }
    }

    /// `mbarrier.try_wait.parity`: the clock that the waiter acquires, or `None` while the current phase has `parity`.
    pub fn try_wait(&self, parity: u32) -> Option<&VectorClock> {
        let has_completed = self.completed_phases % 2 != parity % 2;
        has_completed.then_some(&self.released_clock)
    }
}
