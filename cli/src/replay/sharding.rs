//! Shards a case's tensors over the tensor-parallel ranks, and unshards the ranks' results.

use anyhow::Result;
use ottava::comm::Reduction;
use ottava::prelude::*;

/// How a tensor is divided among the ranks.
#[derive(Clone, Copy)]
pub enum Sharding {
    /// Every rank has all of it.
    Replicated,
    /// Sharded along the sequence under sequence parallelism, and otherwise replicated, like the activations between
    /// modules.
    Sequence,
    /// Sharded along the last axis.
    Features,
    /// Sharded along the heads of `[..., heads, head_size]`.
    Heads,
    /// Sharded along the heads of `[..., heads, queries, keys]`, as attention masks and biases are.
    ScoreHeads,
    /// The tensor is the sum of what the ranks have. Each is given the tensor divided by the rank count.
    PartialSum,
}

pub struct Sharder<'a> {
    pub parallel: &'a Parallel,
    pub layout: Layout,
}

impl Sharder<'_> {
    /// The axis to shard. A tensor with too few axes is not sharded, so that its module can refuse it by its shape.
    fn sharded_axis(&self, tensor: &Tensor, sharding: Sharding) -> Option<usize> {
        let axis_count = tensor.shape().len();
        match sharding {
            Sharding::Sequence => {
                let axis = self.layout.sequence_axis();
                (self.parallel.shards_sequence() && axis < axis_count).then_some(axis)
            }
            Sharding::Features => axis_count.checked_sub(1),
            Sharding::Heads => axis_count.checked_sub(2),
            Sharding::ScoreHeads => axis_count.checked_sub(3),
            Sharding::Replicated | Sharding::PartialSum => None,
        }
    }

    /// This rank's part of `tensor`.
    pub fn shard(&self, tensor: Tensor, sharding: Sharding) -> ottava::Result<Tensor> {
        let group = self.parallel.group();
        if let Some(axis) = self.sharded_axis(&tensor, sharding) {
            ops::narrow(&tensor, axis, group.shard(tensor.shape()[axis]))
        } else if let Sharding::PartialSum = sharding {
            ops::scale(&tensor, 1.0 / group.size() as f32)
        } else {
            Ok(tensor)
        }
    }

    /// Puts the ranks' parts together again. It is a collective, for which all ranks must give the same `label`.
    pub fn unshard(&self, label: &str, local: Tensor, sharding: Sharding) -> Result<Tensor> {
        let group = self.parallel.group();
        if let Some(axis) = self.sharded_axis(&local, sharding) {
            // The shards may be uneven, so the ranks first add up their lengths.
            let messages = group.exchange(label, &local.shape()[axis].to_le_bytes())?;
            let length = messages.into_iter().map(|bytes| bytes.try_into().map_or(0, usize::from_le_bytes)).sum();
            Ok(group.all_gather(&local, axis, length)?.wait()?)
        } else if let Sharding::PartialSum = sharding {
            Ok(group.all_reduce(&local, Reduction::Sum)?.wait()?)
        } else {
            Ok(local)
        }
    }
}
