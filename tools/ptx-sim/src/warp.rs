//! The state of a warp: its registers, its vector clock and its pending asynchronous operations.

use crate::async_groups::AsyncGroups;
use crate::block::Block;
use crate::registers::{LaneMask, LaneValues, Predicate, WARP_SIZE};
use crate::simd::vectorized;
use crate::vector_clock::{Accessor, Epoch, MAX_WARPS, VectorClock};
use crate::wgmma_tracker::WgmmaTracker;

/// A warp of the running block. One value serves the same warp of all the blocks of a launch in turn.
#[derive(Default)]
pub struct Warp {
    /// Its position in the cluster.
    pub index: usize,
    pub index_in_block: usize,
    /// Its block's position in the cluster.
    pub block_rank: usize,
    pub registers: Vec<LaneValues>,
    /// Each lane's local memory, one after another. `None` was never written.
    pub local_memory: Vec<Option<u8>>,
    /// The lanes that have not exited.
    pub live_lanes: LaneMask,
    /// Where each group of its lanes is in the code. There are several while the warp has diverged.
    pub paths: Vec<Path>,
    /// How many registers each lane may use, which `setmaxnreg` changes.
    pub register_limit: u32,
    /// Whether its next `mbarrier.try_wait` returns false where it would otherwise block.
    pub should_time_out: bool,

    /// The logical time of its current accesses.
    pub time: u32,
    pub clock: VectorClock,
    /// What `clock` was at its last fence.
    pub fenced_clock: VectorClock,
    /// The phase of the cluster's barrier at which it has arrived, until it has waited for that.
    pub cluster_phase: Option<u32>,
    pub last_poll: Option<Poll>,
    /// How many `bar.warp.sync` it has passed.
    pub warp_syncs: u16,
    /// The lanes that have used shared memory since the whole warp last synchronised.
    pub unsynchronised_lanes: LaneMask,

    /// Each lane's `cp.async` copies.
    pub async_copies: [AsyncGroups<AsyncCopy>; WARP_SIZE],
    /// The addresses of the chunks of shared memory that each lane's TMA stores read.
    pub tma_stores: [AsyncGroups<u64>; WARP_SIZE],
    /// What those stores write, if blocks wait for each other.
    pub tma_global_writes: [AsyncGroups<GlobalWrite>; WARP_SIZE],
    pub wgmma: WgmmaTracker,
}

/// An `ld.acquire`. A warp that repeats one with the same result is waiting for another block.
#[derive(Clone, Copy, PartialEq)]
pub struct Poll {
    pub address: u64,
    pub value: u64,
}

pub struct GlobalWrite {
    pub address: u64,
    pub bytes: usize,
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Path {
    /// The index of their next instruction.
    pub pc: usize,
    pub lanes: LaneMask,
    /// Whether they wait there for other lanes of the warp.
    pub is_waiting: bool,
}

/// The destination of a `cp.async`.
pub struct AsyncCopy {
    pub shared_address: u64,
    pub bytes: usize,
}

impl Warp {
    /// Prepares for the next block of the launch, in which the warp has `lanes`.
    pub fn reset(&mut self, lanes: LaneMask, register_limit: u32) {
        self.local_memory.fill(None);
        self.live_lanes = lanes;
        self.paths = vec![Path { pc: 0, lanes, is_waiting: false }];
        self.register_limit = register_limit;
        self.time = 1;
        self.clock = VectorClock::default();
        self.fenced_clock = self.clock;
        self.cluster_phase = None;
        self.last_poll = None;
        self.unsynchronised_lanes = 0;
        self.async_copies = Default::default();
        self.tma_stores = Default::default();
        self.tma_global_writes = Default::default();
        self.wgmma.reset();
    }

    /// The epoch of an access that `lane` makes now.
    #[inline]
    pub fn epoch(&self, lane: usize) -> Epoch {
        Epoch { time: self.time, warp_syncs: self.warp_syncs, thread: (WARP_SIZE * self.index + lane) as u16 }
    }

    #[inline]
    pub fn accessor(&self, lane: usize) -> Accessor<'_> {
        Accessor { epoch: self.epoch(lane), clock: &self.clock }
    }

    /// Releases the accesses of all its lanes so far: they happen before whatever joins the returned clock.
    pub fn release(&mut self, block: &mut Block<'_, '_>) -> &VectorClock {
        self.clock.ordered[self.index] = self.time;
        self.time = block.next_time();
        &self.clock
    }

    /// `fence.proxy.async`, which lets wgmma and TMA see this warp's accesses and all that happen before them.
    ///
    /// It does not order the warp's lanes among themselves.
    pub fn fence_async_proxy(&mut self, block: &mut Block<'_, '_>) {
        self.clock.proxy_fenced.copy_from_slice(&self.clock.ordered[..MAX_WARPS]);
        self.clock.proxy_fenced[self.index] = self.time;
        self.time = block.next_time();
    }

    /// Whether some wgmma, TMA store or `cp.async` has not been waited for.
    pub fn has_pending_operations(&self) -> bool {
        !self.wgmma.shared_reads.is_empty()
            || !self.tma_stores.iter().all(AsyncGroups::is_empty)
            || !self.async_copies.iter().all(AsyncGroups::is_empty)
    }

    /// The lanes in which `predicate` is true.
    pub fn lanes_where(&self, predicate: Predicate) -> LaneMask {
        let values = &self.registers[predicate.register];
        let set_lanes = vectorized(
            #[inline(always)]
            || {
                let mut mask = 0;
                for (lane, value) in values.iter().enumerate() {
                    mask |= (value & 1) << lane;
                }
                mask as LaneMask
            },
        );
        if predicate.is_negated { !set_lanes } else { set_lanes }
    }

    /// Makes `lanes`, if there are any, continue at `pc`.
    pub fn continue_at(&mut self, pc: usize, lanes: LaneMask) {
        if lanes != 0 {
            self.paths.push(Path { pc, lanes, is_waiting: false });
        }
    }

    /// Makes `lanes` wait at `pc` until other lanes of the warp get there or exit.
    pub fn wait_at(&mut self, pc: usize, lanes: LaneMask) {
        self.paths.push(Path { pc, lanes, is_waiting: true });
    }
}
