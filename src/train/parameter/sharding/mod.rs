//! Sharding a model's state over the data-parallel ranks, as in ZeRO and FSDP.
//!
//! Each rank's shard is its [`split`](crate::comm::split) of the rows of a store. `gathers.rs` brings a weight together
//! for each use, `reductions.rs` takes its gradient apart, and `update.rs` has what an optimiser needs.

mod gathers;
mod reductions;
mod update;

use std::fmt;
use std::sync::{Arc, Mutex};

use super::ParameterSpec;
use crate::comm::{Group, Traffic};
use crate::error::{Result, ensure};
use crate::sync::lock;
use crate::tensor::Offload;
use crate::train::Spread;
use gathers::Gathers;
pub(crate) use gathers::PREFETCHED_WEIGHTS;
pub(super) use gathers::Request;
pub(crate) use reductions::REDUCTIONS_IN_FLIGHT;
use reductions::Reductions;
pub(crate) use update::{average_shards, gather_updated_shards};

const NAME: &str = "Sharding";

/// What the data-parallel ranks divide among them. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ShardLevel {
    /// Every rank holds everything.
    #[default]
    Nothing,
    /// The moments and the master weights, as in ZeRO-1.
    Optimizer,
    /// The gradients too, as in ZeRO-2. Each backward pass reduce-scatters them.
    Gradients,
    /// The weights too, as in ZeRO-3 and FSDP. Each pass gathers them.
    Parameters,
}

/// How the matrices of a [`Scope`](crate::train::Scope) are held on the data-parallel ranks. Vectors stay whole.
///
/// Give the same `replicas` to the autocast and the optimiser. From [`ShardLevel::Gradients`] on, all of them must run
/// the same passes in the same order, if need be on no tokens. Reading a value or a gradient that is sharded gathers
/// it, so all must do that too.
///
/// ```
/// use ottava::parallel::{ShardLevel, Sharding};
/// use ottava::prelude::*;
///
/// let bytes = Mesh::run(&Device::cpu()?, &[("data", 2)], |mesh| {
///     let replicas = mesh.group("data")?;
///     let scope = Scope::new(mesh.device(), 0).with_sharding(&Sharding::new(&replicas, ShardLevel::Parameters));
///     let linear = Linear::builder(32, 64).build(scope)?;
///     let autocast = Autocast::new(mesh.device(), Recipe::delayed(Format::Hybrid))?.data_parallel(replicas.clone());
///     let mut optimizer = AdamW::new([ParameterGroup::new(&linear)])?.data_parallel(replicas);
///
///     let input = ops::random_normal(mesh.device(), &[5, 32], DType::F32, mesh.rank() as u64)?;
///     autocast.step(&linear, |cx| {
///         let (output, saved) = linear.forward(cx, &input)?;
///         linear.backward(cx, saved, &output)
///     })?;
///     optimizer.step(1e-3)?;
///     Ok::<_, ottava::Error>(linear.weight().byte_len())
/// })?;
/// assert_eq!(bytes, [32 * 32 * 4; 2]);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Sharding {
    level: ShardLevel,
    /// All data-parallel ranks.
    replicas: Group,
    /// Those of them that together hold one copy.
    shard_group: Group,
    /// Those that hold the same shard of the other copies.
    copy_group: Group,
    offload: Option<Offload>,
    /// The collectives in flight, which all matrices share so that each can overlap the arithmetic of another.
    gathers: Arc<Mutex<Gathers>>,
    reductions: Arc<Mutex<Reductions>>,
}

impl Sharding {
    /// Shards up to `level` over all `replicas`.
    pub fn new(replicas: &Group, level: ShardLevel) -> Self {
        Self { level, replicas: replicas.clone(), shard_group: replicas.clone(), ..Self::default() }
    }

    /// Shards only within each run of this many `ranks`, such as those of a node, as in HSDP. The runs replicate each
    /// other, and all-reduce their shards once in an update. All replicas must call it.
    pub fn within(self, ranks: usize) -> Result<Self> {
        let replicas = &self.replicas;
        let count = replicas.size();
        ensure!(
            ranks > 0 && count.is_multiple_of(ranks),
            Config,
            NAME,
            "groups of {ranks} do not divide the {count} data-parallel ranks"
        );
        if ranks == count {
            return Ok(Self { offload: self.offload, ..Self::new(replicas, self.level) });
        }
        let shard_group = replicas.split("shard", (replicas.rank() / ranks) as u64)?;
        let copy_group = replicas.split("replicate", (replicas.rank() % ranks) as u64)?;
        Ok(Self { shard_group, copy_group, offload: self.offload, ..Self::new(replicas, self.level) })
    }

    /// Keeps what this rank holds of the weights in host memory, and copies each to the device for its use.
    pub fn offloading(self, offload: &Offload) -> Self {
        Self { offload: Some(offload.clone()), ..self }
    }

    /// What is sharded. That is nothing if a copy has only one rank.
    pub fn level(&self) -> ShardLevel {
        if self.shard_group.size() > 1 { self.level } else { ShardLevel::Nothing }
    }

    /// All data-parallel ranks.
    pub fn replicas(&self) -> &Group {
        &self.replicas
    }

    /// The ranks that together hold one copy.
    pub(crate) fn shard_group(&self) -> &Group {
        &self.shard_group
    }

    /// This rank's collectives so far among the data-parallel ranks, those [within](Self::within) a run and between
    /// the runs included.
    pub fn traffic(&self) -> Traffic {
        let groups = Group::distinct([&self.replicas, &self.shard_group, &self.copy_group].into_iter());
        groups.iter().fold(Traffic::default(), |total, group| total + group.traffic())
    }

    /// This for a store of `specs`, or none if that stays whole and on the device.
    pub(in crate::train) fn for_store(&self, specs: &[ParameterSpec]) -> Self {
        // A vector is too small to be worth a collective of its own.
        if specs[0].global_shape.len() < 2 {
            return Self::default();
        }
        // Such as experts, of which the replicas hold different ones.
        let is_spread_already = specs[0].placement.spread(&self.replicas) != Spread::Replicated;
        if is_spread_already { Self { level: ShardLevel::Nothing, ..self.clone() } } else { self.clone() }
    }

    /// The ranks over which the state of `level` is divided.
    pub(crate) fn group_at(&self, level: ShardLevel) -> Group {
        if self.level() >= level { self.shard_group.clone() } else { Group::default() }
    }

    pub(super) fn offload(&self) -> Option<&Offload> {
        self.offload.as_ref()
    }

    /// Whether a weight is whole and on the device only while it is in use.
    pub(crate) fn gathers_weights(&self) -> bool {
        self.level() == ShardLevel::Parameters || self.offload.is_some()
    }

    /// Fails if anything is sharded, and `operation` was given other `replicas`.
    pub(crate) fn check_replicas(&self, operation: &str, path: &str, replicas: &Group) -> Result<()> {
        ensure!(
            self.level() == ShardLevel::Nothing || self.replicas == *replicas,
            Config,
            operation,
            "{path} is sharded over {:?}, but the data-parallel ranks are {replicas:?}; give both the same group",
            self.replicas
        );
        Ok(())
    }

    /// Completes the collectives of a step. Calling it again does nothing.
    pub(in crate::train) fn finish_step(&self, step_id: u64) -> Result<()> {
        lock(&self.gathers).finish_step(step_id);
        lock(&self.reductions).finish_step(step_id)
    }
}

impl fmt::Debug for Sharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sharding")
            .field("level", &self.level())
            .field("shard_group", &self.shard_group)
            .field("copy_group", &self.copy_group)
            .field("offload", &self.offload)
            .finish_non_exhaustive()
    }
}
