//! Which work on one stream is known to come before which on another, as vector clocks.
//!
//! Work runs at once here, so a missing dependency would give the right numbers. This reports it instead.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};

use crate::global::Touch;

/// For each stream, how many of its operations are done.
pub type Clock = BTreeMap<usize, u64>;

#[derive(Default)]
pub struct Ordering {
    streams: HashMap<usize, Clock>,
    /// What the host has waited for.
    host: Clock,
    /// By allocation.
    accesses: HashMap<u64, Vec<Access>>,
}

struct Access {
    touch: Touch,
    stream: usize,
    time: u64,
    operation: String,
}

fn merge(into: &mut Clock, other: &Clock) {
    for (&stream, &time) in other {
        into.entry(stream).and_modify(|own| *own = time.max(*own)).or_insert(time);
    }
}

impl Ordering {
    /// All that the next operation on `stream` comes after.
    pub fn now(&mut self, stream: usize) -> &mut Clock {
        let clock = self.streams.entry(stream).or_default();
        merge(clock, &self.host);
        clock
    }

    pub fn wait(&mut self, stream: usize, event: &Clock) {
        merge(self.now(stream), event);
    }

    pub fn synchronize(&mut self, stream: usize) {
        self.host = self.now(stream).clone();
    }

    pub fn forget(&mut self, allocation: u64) {
        self.accesses.remove(&allocation);
    }

    /// Notes an operation, and fails if it clashes with one that is not known to be done.
    pub fn run(&mut self, stream: usize, operation: &str, touches: Vec<Touch>) -> Result<()> {
        let time = *self.now(stream).entry(stream).and_modify(|time| *time += 1).or_insert(1);
        let is_done = |clock: &Clock, old: &Access| clock.get(&old.stream).is_some_and(|&done| done >= old.time);
        for touch in touches {
            let all = self.accesses.entry(touch.allocation).or_default();
            let new = &touch.bytes;
            for old in all.iter().filter(|old| !is_done(&self.streams[&stream], old)) {
                let clashes = (touch.writes || old.touch.writes)
                    && new.start < old.touch.bytes.end
                    && old.touch.bytes.start < new.end;
                let [does, did] = [&touch, &old.touch].map(|touch| if touch.writes { "writes" } else { "reads" });
                ensure!(
                    !clashes,
                    "missing stream dependency: {operation} {does} memory that {} {did} on another stream",
                    old.operation
                );
            }
            let is_covered = |old: &Access| {
                old.stream == stream
                    && touch.writes >= old.touch.writes
                    && new.start <= old.touch.bytes.start
                    && old.touch.bytes.end <= new.end
            };
            all.retain(|old| !is_done(&self.host, old) && !is_covered(old));
            all.push(Access { touch, stream, time, operation: operation.to_owned() });
        }
        Ok(())
    }
}
