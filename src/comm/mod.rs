//! Ranks and the collectives between them.
//!
//! [`Mesh::run`] starts ranks as threads. Modules take a [`Parallel`], which names a [`Group`] of them. Any other
//! transport plugs in as a [`Communicator`].

mod group;
mod mesh;
mod threads;

use std::ops::Range;

use crate::error::Result;
pub use crate::kernels::reduce::Reduction;
use crate::tensor::Tensor;
pub use group::{Count, Group, Pending, Traffic};
pub use mesh::Mesh;
pub use threads::ThreadCommunicator;

/// The part of `0..length` that `rank` of `ranks` holds. The first `length % ranks` ranks hold one more than the rest.
///
/// A rank that does not exist holds nothing.
pub fn split(length: usize, ranks: usize, rank: usize) -> Range<usize> {
    if rank >= ranks {
        return length..length;
    }
    let start = |rank: usize| length / ranks * rank + rank.min(length % ranks);
    start(rank)..start(rank + 1)
}

/// A tensor, and how one of its axes is divided among the ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Divided {
    /// This rank's shard for an all-gather, and the whole for a reduce-scatter.
    pub tensor: Tensor,
    /// The divided axis.
    pub axis: usize,
    /// Each rank's length on it.
    pub lengths: Vec<usize>,
}

/// One call. A [`Group`] has checked its shapes and types.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Collective {
    /// Joins the ranks' shards of each tensor.
    AllGather(Vec<Divided>),
    /// Sums the ranks' tensors, and leaves each rank its shard.
    ReduceScatter(Divided),
    /// Combines the ranks' versions of each tensor. All ranks get the same bits.
    AllReduce(Vec<Tensor>, Reduction),
}

/// One rank's end of a transport.
///
/// Calls are matched in order. Each comes with a `signature` that describes it. If the signatures differ, or a rank
/// has failed or ended without making the call, every rank must get an error instead of waiting.
pub trait Communicator: Send + Sync {
    /// This rank's number.
    fn rank(&self) -> usize;
    /// The number of ranks.
    fn size(&self) -> usize;
    /// Starts a collective without waiting for the other ranks.
    fn start(&self, signature: &str, collective: Collective) -> Result<Box<dyn InFlight>>;
    /// Every rank's `message`, in rank order. It travels between hosts, not devices.
    fn exchange(&self, signature: &str, message: &[u8]) -> Result<Vec<Vec<u8>>>;
    /// Tells the other ranks that this one will make no more calls, and why.
    fn abort(&self, reason: &str);
}

/// A collective that has started. Dropping it must not hold up the other ranks.
pub trait InFlight: Send {
    /// One result for each tensor of the call.
    fn wait(self: Box<Self>) -> Result<Vec<Tensor>>;
}

/// How a module is spread over a group of ranks. The default is one rank.
#[derive(Clone, Debug, Default)]
pub struct Parallel {
    group: Group,
    sequence: bool,
}

impl Parallel {
    /// Tensor parallelism: weights are sharded, and every rank holds all activations between modules.
    pub fn tensor(group: Group) -> Self {
        Self { group, sequence: false }
    }

    /// Tensor and sequence parallelism: between modules, each rank holds its [`split`] of the sequence.
    pub fn sequence(group: Group) -> Self {
        Self { sequence: group.size() > 1, group }
    }

    /// The ranks.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Whether activations between modules are sharded. On one rank they never are.
    pub fn shards_sequence(&self) -> bool {
        self.sequence
    }
}
