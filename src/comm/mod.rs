//! Ranks and the collectives between them.
//!
//! [`Mesh::run`] starts ranks as threads, and a [`World`] joins the processes that a [`Launcher`] started. Modules take a
//! [`Parallel`], which names a [`Group`] of them. Any other transport plugs in as a [`Communicator`].
//!
//! ```
//! use ottava::prelude::*;
//!
//! let rows = Mesh::run(&Device::cpu()?, &[("tensor", 2)], |mesh| {
//!     let parallel = Parallel::tensor(mesh.group("tensor")?);
//!     let linear = Linear::builder(32, 65).column_parallel(parallel).build(Scope::new(mesh.device(), 0))?;
//!     Ok::<_, ottava::Error>(linear.weight().shape()[0])
//! })?;
//! assert_eq!(rows, [33, 32]);
//! # Ok::<(), ottava::Error>(())
//! ```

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
mod nccl_check;
mod options;
mod rendezvous;
mod tcp;
mod threads;
mod traffic;
mod world;

use std::ops::Range;

use crate::error::{Result, ensure};
pub use crate::kernels::reduce::Reduction;
pub use collective::{Collective, Communicator, Divided, InFlight, Transfer};
pub use group::{Group, Pending};
pub use launcher::Launcher;
pub use mesh::Mesh;
pub use nccl_check::check_nccl;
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
    context: Group,
}

impl Parallel {
    /// Tensor parallelism: weights are sharded, and every rank holds all activations between modules.
    pub fn tensor(group: Group) -> Self {
        Self { group, ..Self::default() }
    }

    /// Tensor and sequence parallelism: between modules, each rank holds its [`split`] of the sequence.
    pub fn sequence(group: Group) -> Self {
        Self::tensor(group).with_sequence(true)
    }

    /// Adds context parallelism: each rank of `context` works on its [`split`] of the sequence, and all-to-alls trade
    /// that for a share of the heads around attention. Sequence parallelism divides that split further.
    pub fn with_context(self, context: Group) -> Result<Self> {
        let is_apart = context.size() == 1 || context != self.group;
        ensure!(is_apart, Config, "Parallel", "{context:?} already shards the weights; use another axis of the mesh");
        Ok(Self { context, ..self })
    }

    pub(crate) fn with_sequence(&self, sequence: bool) -> Self {
        Self { sequence: sequence && self.group.size() > 1, ..self.clone() }
    }

    /// How many ranks share out the heads of attention.
    pub(crate) fn attention_ranks(&self) -> usize {
        self.group.size() * self.context.size()
    }

    /// The context-parallel ranks.
    pub fn context(&self) -> &Group {
        &self.context
    }

    /// The tensor-parallel ranks.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Whether those shard the activations between modules. On one rank they never do.
    pub fn shards_sequence(&self) -> bool {
        self.sequence
    }
}
