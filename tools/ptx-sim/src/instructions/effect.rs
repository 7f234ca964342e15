//! What a compiled instruction does when a warp reaches it.

use anyhow::{Result, ensure};

use crate::block::Block;
use crate::registers::{ALL_LANES, LaneMask, Register, lanes_in};
use crate::warp::{Poll, Warp};

/// Runs an instruction on the active lanes, of which there is at least one.
pub type Action<T = ()> = Box<dyn Fn(&mut Warp, &mut Block<'_, '_>, LaneMask) -> Result<T> + Send + Sync>;

pub enum Effect {
    /// It runs at once, wherever the warp's other lanes are.
    Independent(Action),
    /// It runs once all the lanes in the member mask have reached it.
    Collective {
        member_mask: Register,
        action: Action,
    },
    /// It is tried again, after other warps have run, until it returns true.
    Blocking {
        attempt: Action<bool>,
        /// The result of `mbarrier.try_wait`.
        success_predicate: Option<Register>,
    },
    /// `ld.acquire`, with which a block waits for another.
    Poll(Action<Poll>),
    Barrier(BarrierOperands),
    Branch {
        target: usize,
    },
    Exit,
}

/// A `bar.sync` or `bar.arrive`.
pub struct BarrierOperands {
    pub barrier: Register,
    /// `None` means all the threads of the block.
    pub thread_count: Option<Register>,
    pub is_aligned: bool,
    /// It is false for `bar.arrive`.
    pub should_wait: bool,
}

impl Effect {
    pub fn independent(
        action: impl Fn(&mut Warp, &mut Block<'_, '_>, LaneMask) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::Independent(Box::new(action))
    }

    /// Runs `action` for each active lane in turn.
    pub fn per_lane(
        action: impl Fn(&mut Warp, &mut Block<'_, '_>, usize) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::independent(move |warp, block, lanes| lanes_in(lanes).try_for_each(|lane| action(warp, block, lane)))
    }

    pub fn collective(
        member_mask: Register,
        action: impl Fn(&mut Warp, &mut Block<'_, '_>, LaneMask) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::Collective { member_mask, action: Box::new(action) }
    }
}

/// The rule of a `.sync.aligned` instruction.
pub fn check_all_lanes(lanes: LaneMask) -> Result<()> {
    ensure!(lanes == ALL_LANES, "divergent: only lanes {lanes:#x} take part");
    Ok(())
}
