//! The state that instructions work on: that of the whole launch, and that which the warps of a block share.
//!
//! The blocks of a cluster run as one larger block. Their warps are numbered through, and each block has a window of
//! one shared memory. A kernel without clusters has clusters of one block.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::barriers::{ClusterBarrier, Mbarriers, NAMED_BARRIERS, NamedBarrier};
use crate::counters::Counters;
use crate::global_memory::{AccessKind, GlobalMemory};
use crate::grid_order::GridOrder;
use crate::profile::Profile;
use crate::shared_memory::SharedMemory;
use crate::spec::{Fault, GpuSpec};
use crate::vector_clock::{Accessor, Epoch, VectorClock};

/// What all blocks of a launch share.
pub struct Grid<'a> {
    pub spec: GpuSpec,
    pub global: &'a mut GlobalMemory,
    pub parameters: &'a [u8],
    /// Present if the kernel's blocks wait for each other.
    pub order: Option<GridOrder>,
    /// What `%globaltimer` shows. It advances only in a deadlock, to see whether the kernel gives up.
    pub stalled_seconds: u64,
    pub sync_removal: &'a mut SyncRemoval,
    pub counters: Counters,
    /// How many of the counted requests were `ld.acquire`.
    pub polls: u64,
    pub profile: Option<&'a mut Profile>,
}

/// Lets a launch skip one fence, wait or barrier, to see whether the checks notice.
#[derive(Default)]
pub struct SyncRemoval {
    /// The PTX line of the instruction to skip.
    pub removed_line: Option<usize>,
    /// The PTX lines of all the fences, waits and barriers that the launch has reached.
    pub reached_lines: BTreeSet<usize>,
}

/// What the warps of a cluster share. One value serves many clusters in turn.
#[derive(Default)]
pub struct Cluster {
    /// Its position in the grid.
    pub index: u64,
    pub shared: SharedMemory,
    pub mbarriers: Mbarriers,
    pub barrier: ClusterBarrier,
    /// By their rank in the cluster.
    pub blocks: Vec<BlockResources>,
    /// The last logical time that was given to a warp or to a copy.
    time: u32,
}

/// What each block of a cluster has to itself.
#[derive(Clone, Default)]
pub struct BlockResources {
    pub named_barriers: [NamedBarrier; NAMED_BARRIERS],
    /// The registers per lane that warps have released with `setmaxnreg`, and that none has claimed.
    pub free_registers: u32,
    /// The latest accesses to its shared memory from other blocks. They must happen before it exits.
    pub remote_accesses: VectorClock,
}

impl Cluster {
    /// Prepares for another cluster of `size` blocks.
    pub fn reset(&mut self, index: u64, size: usize, shared_bytes: usize) {
        self.index = index;
        self.shared.reset(size, shared_bytes);
        self.mbarriers = Mbarriers::default();
        self.barrier = ClusterBarrier::default();
        self.blocks.clear();
        self.blocks.resize(size, BlockResources::default());
        self.time = 1;
    }
}

impl Grid<'_> {
    pub fn is_sampled(&self) -> bool {
        self.profile.as_ref().is_some_and(|profile| profile.is_sampled)
    }
}

/// What the instructions of the running block can reach.
pub struct Block<'a, 'launch> {
    pub grid: &'a mut Grid<'launch>,
    pub cluster: &'a mut Cluster,
}

impl Block<'_, '_> {
    /// A logical time that is later than all so far.
    pub fn next_time(&mut self) -> u32 {
        self.cluster.time += 1;
        self.cluster.time
    }

    /// Counts a warp's execution of the instruction at `pc`. A `count` of -1 takes back one that had to wait.
    #[inline]
    pub fn count_instruction(&mut self, warp_index: usize, pc: usize, count: i64) {
        self.grid.counters.instructions = self.grid.counters.instructions.wrapping_add_signed(count);
        if let Some(profile) = &mut self.grid.profile {
            let executions = &mut profile.executions[warp_index][pc];
            *executions = executions.wrapping_add_signed(count);
        }
    }

    pub fn has_fault(&self, fault: Fault) -> bool {
        self.grid.spec.fault == Some(fault)
    }

    /// Notes an access by a warp of block `own_rank` to the shared memory of block `rank`.
    #[inline]
    pub fn record_cluster_access(&mut self, own_rank: usize, rank: usize, epoch: Epoch) {
        if rank != own_rank
            && let Some(block) = self.cluster.blocks.get_mut(rank)
        {
            block.remote_accesses.ordered[epoch.agent()] = epoch.time;
        }
    }

    /// Fails if an access to global memory races with another block's write.
    #[inline]
    pub fn check_global(&mut self, accessor: Accessor<'_>, address: u64, bytes: usize, kind: AccessKind) -> Result<()> {
        match &mut self.grid.order {
            Some(order) => order.access(self.cluster.index, accessor, address, bytes, kind),
            None => Ok(()),
        }
    }
}
