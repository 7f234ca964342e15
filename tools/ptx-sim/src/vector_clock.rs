//! The happens-before order of the accesses within a cluster, as vector clocks.
//!
//! A clock has an entry for each *agent*: first the cluster's warps, and then its mbarriers, each of which stands for the
//! asynchronous copies that complete on it.

use crate::registers::WARP_SIZE;

pub const MAX_WARPS: usize = 32;
pub const MAX_AGENTS: usize = 3 * MAX_WARPS;
/// The bits of [`Epoch::thread`] that are not flags.
const THREAD_MASK: u16 = 0xfff;

#[derive(Clone, Copy)]
pub struct VectorClock {
    /// For each agent, the time up to which its accesses happen before whatever the clock's owner does next.
    pub ordered: [u32; MAX_AGENTS],
    /// For each warp, the part of `ordered` that a proxy fence has made visible to the async proxy (wgmma and TMA).
    pub proxy_fenced: [u32; MAX_WARPS],
}

impl Default for VectorClock {
    fn default() -> Self {
        Self { ordered: [0; MAX_AGENTS], proxy_fenced: [0; MAX_WARPS] }
    }
}

impl VectorClock {
    pub fn happens_before(&self, other: &Self) -> bool {
        self.ordered.iter().zip(&other.ordered).all(|(time, other_time)| time <= other_time)
    }

    /// Takes the later time in each entry.
    pub fn join(&mut self, other: &Self) {
        for (time, &other_time) in self.ordered.iter_mut().zip(&other.ordered) {
            *time = other_time.max(*time);
        }
        for (time, &other_time) in self.proxy_fenced.iter_mut().zip(&other.proxy_fenced) {
            *time = other_time.max(*time);
        }
    }
}

/// Who made an access and when, which race detectors call an epoch.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Epoch {
    /// The agent's time, which advances with each release and proxy fence. Zero means that there was no access.
    pub time: u32,
    /// How many `bar.warp.sync` the warp had passed. These order the lanes of one warp among themselves.
    pub warp_syncs: u16,
    /// 32 times the agent, plus the lane.
    pub thread: u16,
}

impl Epoch {
    #[inline]
    pub fn agent(self) -> usize {
        usize::from(self.thread & THREAD_MASK) / WARP_SIZE
    }
}

/// A thread that is making an access, with the clock of its warp.
#[derive(Clone, Copy)]
pub struct Accessor<'a> {
    pub epoch: Epoch,
    pub clock: &'a VectorClock,
}

impl Accessor<'_> {
    /// Whether `earlier` fails to happen before this access.
    #[inline]
    pub fn races_with(self, earlier: Epoch) -> bool {
        if earlier.time <= self.clock.ordered[earlier.agent()] {
            return false;
        }
        let is_same_warp = earlier.agent() == self.epoch.agent();
        let is_ordered_in_warp = earlier.thread == self.epoch.thread || earlier.warp_syncs != self.epoch.warp_syncs;
        !(is_same_warp && is_ordered_in_warp)
    }
}
