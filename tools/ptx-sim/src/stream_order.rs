//! The happens-before order of the operations on different streams, as vector clocks.
//!
//! The interpreter runs each operation as soon as it is submitted, so a missing event would still give the right
//! numbers. This reports it instead.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, bail};

use crate::global_memory::{AccessKind, Footprint};

/// For each stream, how many of its operations are known to be complete.
pub type StreamClock = BTreeMap<usize, u64>;

#[derive(Default)]
pub struct StreamOrder {
    stream_clocks: HashMap<usize, StreamClock>,
    /// What the host has waited for, and so what all later operations come after.
    host_clock: StreamClock,
    /// The accesses that a later one could still race with, by the address of their allocation.
    accesses: HashMap<u64, Vec<StreamAccess>>,
}

struct StreamAccess {
    footprint: Footprint,
    stream: usize,
    /// The operation's position on its stream, counted from one.
    time: u64,
    /// Names the operation in error messages.
    operation: String,
}

fn join(clock: &mut StreamClock, other: &StreamClock) {
    for (&stream, &other_time) in other {
        let time = clock.entry(stream).or_default();
        *time = other_time.max(*time);
    }
}

impl StreamAccess {
    fn happens_before(&self, clock: &StreamClock) -> bool {
        clock.get(&self.stream).is_some_and(|&completed| completed >= self.time)
    }

    /// Whether the two overlap and at least one of them writes.
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.is_write() || other.is_write()) && self.footprint.overlaps(&other.footprint)
    }

    /// Whether anything that races with `earlier` must also race with this access.
    fn supersedes(&self, earlier: &Self) -> bool {
        self.stream == earlier.stream
            && (self.is_write() || !earlier.is_write())
            && self.footprint.covers(&earlier.footprint)
    }

    fn is_write(&self) -> bool {
        self.footprint.kind == AccessKind::Write
    }

    fn verb(&self) -> &'static str {
        if self.is_write() { "writes" } else { "reads" }
    }
}

impl StreamOrder {
    /// All that happens before the next operation on `stream`.
    pub fn clock(&mut self, stream: usize) -> &mut StreamClock {
        let clock = self.stream_clocks.entry(stream).or_default();
        join(clock, &self.host_clock);
        clock
    }

    pub fn wait_for_event(&mut self, stream: usize, event_clock: &StreamClock) {
        join(self.clock(stream), event_clock);
    }

    /// Records that the host has waited for `stream`.
    pub fn synchronize(&mut self, stream: usize) {
        self.host_clock = self.clock(stream).clone();
    }

    pub fn forget_allocation(&mut self, address: u64) {
        self.accesses.remove(&address);
    }

    /// Records an operation on `stream`. It fails if that conflicts with one which does not happen before it.
    pub fn record_operation(&mut self, stream: usize, operation: &str, footprints: Vec<Footprint>) -> Result<()> {
        let time = self.clock(stream).entry(stream).or_default();
        *time += 1;
        let time = *time;
        let clock = &self.stream_clocks[&stream];

        for footprint in footprints {
            let earlier_accesses = self.accesses.entry(footprint.allocation).or_default();
            let access = StreamAccess { footprint, stream, time, operation: operation.to_owned() };
            for earlier in earlier_accesses.iter() {
                if !earlier.happens_before(clock) && access.conflicts_with(earlier) {
                    bail!(
                        "missing stream dependency: {operation} {} memory that {} {} on another stream",
                        access.verb(),
                        earlier.operation,
                        earlier.verb()
                    );
                }
            }
            earlier_accesses.retain(|earlier| !access.supersedes(earlier) && !earlier.happens_before(&self.host_clock));
            earlier_accesses.push(access);
        }
        Ok(())
    }
}
