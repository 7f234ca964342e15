//! Entering and leaving sequence parallelism. Without it, nothing is sharded and nothing gathered.

use super::narrow;
use crate::comm::{Parallel, Pending, Reduction};
use crate::error::Result;
use crate::tensor::Tensor;
use crate::train::Context;

/// This rank's shard of a sequence that every rank holds. Token ids can be sharded too.
pub fn scatter_sequence(cx: &Context, parallel: &Parallel, whole: &Tensor) -> Result<Tensor> {
    if !parallel.shards_sequence() {
        return Ok(whole.clone());
    }
    let axis = cx.batch().layout().sequence_axis();
    narrow(whole, axis, parallel.group().shard(whole.shape().size_of("scatter_sequence", axis)?))
}

/// The gradient of [`scatter_sequence`]'s input, the same on every rank.
pub fn scatter_sequence_backward(cx: &Context, parallel: &Parallel, gradient: &Tensor) -> Result<Tensor> {
    gather_sequence(cx, parallel, gradient)
}

/// The whole sequence, on every rank.
pub fn gather_sequence(cx: &Context, parallel: &Parallel, shard: &Tensor) -> Result<Tensor> {
    const NAME: &str = "gather_sequence";
    if !parallel.shards_sequence() {
        return Ok(shard.clone());
    }
    cx.attempt(NAME, || {
        let axis = cx.batch().layout().sequence_axis();
        let length = cx.whole_length(NAME, parallel.group(), shard.shape().size_of(NAME, axis)?)?;
        cx.group(parallel.group()).all_gather(shard, axis, length)?.wait()
    })
}

/// The gradient of [`gather_sequence`]'s input. Each rank passes its own contribution, and they are summed.
///
/// If every rank holds the whole gradient instead, use [`scatter_sequence`].
pub fn gather_sequence_backward(cx: &Context, parallel: &Parallel, contribution: &Tensor) -> Result<Tensor> {
    cx.attempt("gather_sequence", || {
        sum_contributions(cx, parallel, contribution, cx.batch().layout().sequence_axis())?.wait()
    })
}

/// Starts the reduce-scatter of `axis`, or the all-reduce if the sequence is not sharded.
pub(crate) fn sum_contributions(
    cx: &Context,
    parallel: &Parallel,
    contribution: &Tensor,
    axis: usize,
) -> Result<Pending<Tensor>> {
    let group = cx.group(parallel.group());
    if parallel.shards_sequence() {
        group.reduce_scatter(contribution, axis)
    } else {
        group.all_reduce(contribution, Reduction::Sum)
    }
}
