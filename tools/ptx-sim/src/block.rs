//! The state that the warps of a block share.

use std::collections::BTreeSet;

use crate::barriers::{Mbarriers, NAMED_BARRIERS, NamedBarrier};
use crate::counters::Counters;
use crate::global_memory::GlobalMemory;
use crate::profile::Profile;
use crate::shared_memory::SharedMemory;
use crate::spec::{Fault, GpuSpec};

/// The running block. One value serves all the blocks of a launch in turn.
pub struct Block<'a> {
    pub spec: GpuSpec,
    pub global: &'a mut GlobalMemory,
    pub parameters: &'a [u8],
    pub shared: &'a mut SharedMemory,
    pub mbarriers: Mbarriers,
    pub named_barriers: [NamedBarrier; NAMED_BARRIERS],
    /// The last logical time that was given to a warp or to a copy.
    pub time: u32,
    /// The registers per lane that warps have released with `setmaxnreg`, and that none has claimed.
    pub free_registers: u32,
    /// What `%globaltimer` shows. It advances only in a deadlock, to see whether the kernel gives up.
    pub stalled_seconds: u64,
    pub sync_removal: &'a mut SyncRemoval,
    /// The totals of the whole launch.
    pub counters: Counters,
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

impl Block<'_> {
    /// Prepares for the next block of the launch.
    pub fn reset(&mut self, shared_bytes: usize) {
        self.shared.reset(shared_bytes);
        self.shared.skips_checks = self.is_sampled();
        self.mbarriers = Mbarriers::default();
        self.named_barriers = Default::default();
        self.time = 1;
        self.free_registers = 0;
    }

    /// A logical time that is later than all so far.
    pub fn next_time(&mut self) -> u32 {
        self.time += 1;
        self.time
    }

    pub fn is_sampled(&self) -> bool {
        self.profile.as_ref().is_some_and(|profile| profile.is_sampled)
    }

    /// Counts a warp's execution of the instruction at `pc`. A `count` of -1 takes back one that had to wait.
    #[inline]
    pub fn count_instruction(&mut self, warp_index: usize, pc: usize, count: i64) {
        self.counters.instructions = self.counters.instructions.wrapping_add_signed(count);
        if let Some(profile) = &mut self.profile {
            let executions = &mut profile.executions[warp_index][pc];
            *executions = executions.wrapping_add_signed(count);
        }
    }

    pub fn has_fault(&self, fault: Fault) -> bool {
        self.spec.fault == Some(fault)
    }
}
