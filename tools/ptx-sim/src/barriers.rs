//! A block's numbered barriers and its mbarriers.

use anyhow::{Context, Result, ensure};

use crate::clock::{AGENTS, Actor, Clock, WARPS};

const MOST_ARRIVALS: u32 = (1 << 20) - 1;

/// One of the sixteen that `bar` names.
#[derive(Clone, Default)]
pub struct Numbered {
    pub arrived: u32,
    pub expected: u32,
    /// Where the warps wait, if all must be at one instruction.
    pub line: Option<usize>,
    /// One bit for each warp.
    pub waiting: u32,
    pub clock: Clock,
}

pub struct Mbarrier {
    address: u64,
    agent: usize,
    expected: u32,
    pending: u32,
    bytes: i64,
    completed: u32,
    /// What the arrivals so far know, and what they knew when the last phase completed.
    gathering: Clock,
    released: Clock,
    pub initialised: Actor,
}

#[derive(Default)]
pub struct Mbarriers(Vec<Mbarrier>);

impl Mbarriers {
    pub fn initialise(&mut self, by: Actor, address: u64, expected: u32) -> Result<()> {
        ensure!((1..=MOST_ARRIVALS).contains(&expected), "an mbarrier cannot expect {expected} arrivals");
        self.invalidate(address);
        let agent = (WARPS..AGENTS).find(|&agent| self.0.iter().all(|each| each.agent != agent));
        let agent = agent.context("the interpreter holds no more mbarriers")?;
        let clock = Clock::default();
        self.0.push(Mbarrier {
            address,
            agent,
            expected,
            pending: expected,
            bytes: 0,
            completed: 0,
            gathering: clock,
            released: clock,
            initialised: by,
        });
        Ok(())
    }

    pub fn invalidate(&mut self, address: u64) {
        self.0.retain(|each| each.address != address);
    }

    pub fn get(&mut self, address: u64) -> Result<&mut Mbarrier> {
        let found = self.0.iter_mut().find(|each| each.address == address);
        found.with_context(|| format!("uninitialised: there is no mbarrier at shared byte {address}"))
    }

    /// Whether `known` has seen every copy complete.
    pub fn are_settled(&self, known: &Clock) -> bool {
        self.0.iter().all(|each| each.gathering.done[each.agent] <= known.done[each.agent])
    }
}

impl Mbarrier {
    pub fn arrive(&mut self, clock: &Clock, count: u32, expected_bytes: u32) -> Result<()> {
        ensure!(count <= self.pending, "{count} arrive at an mbarrier that waits for {}", self.pending);
        (self.pending, self.bytes) = (self.pending - count, self.bytes + i64::from(expected_bytes));
        self.gathering.merge(clock);
        self.advance();
        Ok(())
    }

    /// Counts the bytes of a copy at `time`, and returns who wrote them.
    pub fn complete(&mut self, time: u32, bytes: usize) -> Actor {
        (self.gathering.done[self.agent], self.bytes) = (time, self.bytes - bytes as i64);
        self.advance();
        Actor { time, warp_phase: 0, thread: 32 * self.agent as u16 }
    }

    fn advance(&mut self) {
        if self.pending == 0 && self.bytes == 0 {
            (self.pending, self.completed, self.released) = (self.expected, self.completed + 1, self.gathering);
        }
    }

    /// What a waiter learns, unless the present phase has this parity.
    pub fn after(&self, parity: u32) -> Option<&Clock> {
        (self.completed % 2 != parity % 2).then_some(&self.released)
    }
}
