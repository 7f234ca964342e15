//! Which accesses within a block are known to come before which, as vector clocks.

/// A block's warps, and then its mbarriers, which stand for the copies that complete on them.
pub const WARPS: usize = 32;
pub const AGENTS: usize = 2 * WARPS;

/// For each agent, the time up to which its accesses are known to be done.
#[derive(Clone, Copy)]
pub struct Clock {
    pub done: [u32; AGENTS],
    /// The part of `done` that a proxy fence has made visible to wgmma and TMA.
    pub fenced: [u32; WARPS],
}

impl Default for Clock {
    fn default() -> Self {
        Self { done: [0; AGENTS], fenced: [0; WARPS] }
    }
}

impl Clock {
    pub fn merge(&mut self, other: &Self) {
        let theirs = other.done.iter().chain(&other.fenced);
        self.done.iter_mut().chain(&mut self.fenced).zip(theirs).for_each(|(own, &time)| *own = time.max(*own));
    }
}

/// A thread at a point in time.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Actor {
    /// When its warp last let others know of its accesses. Zero is nobody.
    pub time: u32,
    /// The barriers that its warp's lanes have passed together.
    pub warp_phase: u16,
    /// 32 times the agent, plus the lane.
    pub thread: u16,
}

impl Actor {
    pub fn agent(self) -> usize {
        usize::from(self.thread / 32) % AGENTS
    }
}

/// An access that is being made, with what its warp knows.
#[derive(Clone, Copy)]
pub struct Now<'a> {
    pub actor: Actor,
    pub clock: &'a Clock,
}

impl Now<'_> {
    /// Whether nothing orders `earlier` before this.
    pub fn races(self, earlier: Actor) -> bool {
        let is_in_warp_order = earlier.thread == self.actor.thread || earlier.warp_phase != self.actor.warp_phase;
        earlier.time > self.clock.done[earlier.agent()] && !(earlier.agent() == self.actor.agent() && is_in_warp_order)
    }
}
