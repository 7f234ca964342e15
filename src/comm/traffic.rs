//! Counting the calls that a rank makes in a group, and their bytes.

use std::ops::{Add, Sub};

use super::Collective;

/// One rank's calls of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Count {
    /// Tensors that travel together, such as FP8 codes and their scales, make one call.
    pub calls: u64,
    /// The size of the full tensors in an all-gather or a reduce-scatter, and of this rank's inputs in other calls.
    pub bytes: u64,
}

/// One rank's collectives in a group. Subtract two readings to count what lies between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// All-gathers.
    pub all_gather: Count,
    /// Reduce-scatters.
    pub reduce_scatter: Count,
    /// All-reduces.
    pub all_reduce: Count,
    /// Broadcasts.
    pub broadcast: Count,
    /// All-to-alls.
    pub all_to_all: Count,
    /// Tensors sent to one rank.
    pub send: Count,
}

impl Count {
    pub(super) fn add_call(&mut self, bytes: usize) {
        self.calls += 1;
        self.bytes += bytes as u64;
    }
}

impl Traffic {
    /// The sum over all kinds of call.
    pub fn total(&self) -> Count {
        let kinds = [self.all_gather, self.reduce_scatter, self.all_reduce, self.broadcast, self.all_to_all, self.send];
        let sum = |field: fn(Count) -> u64| kinds.into_iter().map(field).fold(0, u64::saturating_add);
        Count { calls: sum(|count| count.calls), bytes: sum(|count| count.bytes) }
    }

    pub(super) fn count_of(&mut self, collective: &Collective) -> &mut Count {
        match collective {
            Collective::AllGather(_) => &mut self.all_gather,
            Collective::ReduceScatter(_) => &mut self.reduce_scatter,
            Collective::AllReduce(..) => &mut self.all_reduce,
            Collective::Broadcast(..) => &mut self.broadcast,
            Collective::AllToAll(_) => &mut self.all_to_all,
        }
    }

    /// The traffic of `factor` repetitions.
    pub(crate) fn times(self, factor: u64) -> Self {
        self.zip_with(self, |count, _| count.saturating_mul(factor))
    }

    /// Applies `combine` to each pair of corresponding counters.
    fn zip_with(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        let zip = |a: Count, b: Count| Count { calls: combine(a.calls, b.calls), bytes: combine(a.bytes, b.bytes) };
        Self {
            all_gather: zip(self.all_gather, other.all_gather),
            reduce_scatter: zip(self.reduce_scatter, other.reduce_scatter),
            all_reduce: zip(self.all_reduce, other.all_reduce),
            broadcast: zip(self.broadcast, other.broadcast),
            all_to_all: zip(self.all_to_all, other.all_to_all),
            send: zip(self.send, other.send),
        }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip_with(other, u64::saturating_add)
    }
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.zip_with(earlier, u64::saturating_sub)
    }
}
