//! Ranks and the collectives between them.
//!
//! [`Mesh::run`] starts ranks as threads, and a [`World`] joins the processes that a [`Launcher`] started. Modules take a
//! [`Parallel`], which names a [`Group`] of them. Any other transport plugs in as a [`Communicator`].

mod collective;
mod group;
mod host;
mod launcher;
mod letter;
mod mailbox;
mod mesh;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod options;
mod rendezvous;
mod tcp;
mod threads;
mod traffic;
mod world;

use std::ops::Range;

pub use crate::kernels::reduce::Reduction;
pub use collective::{Collective, Communicator, Divided, InFlight, Transfer};
pub use group::{Group, Pending};
pub use launcher::Launcher;
pub use mesh::Mesh;
pub use options::{MeshOptions, Transport};
pub use traffic::{Count, Traffic};
pub use world::World;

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
