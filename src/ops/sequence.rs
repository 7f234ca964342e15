//! Entering and leaving sequence and context parallelism. Without them, nothing is sharded and nothing gathered.

use super::{concatenate, narrow, split};
use crate::comm::{Group, Parallel, Pending, Reduction};
use crate::error::{Result, ensure};
use crate::tensor::Tensor;
use crate::train::Context;

const GATHER: &str = "gather_sequence";

/// This rank's shard of a sequence that every rank holds. Token ids can be sharded too.
pub fn scatter_sequence(cx: &Context, parallel: &Parallel, whole: &Tensor) -> Result<Tensor> {
    if !parallel.shards_sequence() && parallel.context().size() == 1 {
        return Ok(whole.clone());
    }
    let axis = cx.batch().layout().sequence_axis();
    let part = parallel.context().shard(whole.shape().size_of("scatter_sequence", axis)?);
    let own = if parallel.shards_sequence() { parallel.group().shard(part.len()) } else { 0..part.len() };
    narrow(whole, axis, part.start + own.start..part.start + own.end)
}

/// The gradient of [`scatter_sequence`]'s input, the same on every rank.
pub fn scatter_sequence_backward(cx: &Context, parallel: &Parallel, gradient: &Tensor) -> Result<Tensor> {
    gather_sequence(cx, parallel, gradient)
}

/// The whole sequence, on every rank.
pub fn gather_sequence(cx: &Context, parallel: &Parallel, shard: &Tensor) -> Result<Tensor> {
    let part = gather_shards(cx, parallel, shard)?;
    let axis = cx.batch().layout().sequence_axis();
    if parallel.context().size() == 1 {
        return Ok(part);
    }
    cx.attempt(GATHER, || {
        let length = cx.whole_length(GATHER, parallel, part.shape().size_of(GATHER, axis)?)?;
        cx.group(parallel.context()).all_gather(&part, axis, length)?.wait()
    })
}

/// The gradient of [`gather_sequence`]'s input. Each rank passes its own contribution, and they are summed.
///
/// If every rank holds the whole gradient instead, use [`scatter_sequence`].
pub fn gather_sequence_backward(cx: &Context, parallel: &Parallel, contribution: &Tensor) -> Result<Tensor> {
    cx.attempt(GATHER, || {
        let context = cx.group(parallel.context());
        let axis = cx.batch().layout().sequence_axis();
        let part = (context.size() > 1).then(|| context.reduce_scatter(contribution, axis)?.wait()).transpose()?;
        sum_contributions(cx, parallel, part.as_ref().unwrap_or(contribution), axis)?.wait()
    })
}

/// Joins the shards of the tensor-parallel ranks alone.
pub(crate) fn gather_shards(cx: &Context, parallel: &Parallel, shard: &Tensor) -> Result<Tensor> {
    if !parallel.shards_sequence() {
        return Ok(shard.clone());
    }
    cx.attempt(GATHER, || {
        let axis = cx.batch().layout().sequence_axis();
        let length = cx.gathered_length(GATHER, parallel, shard.shape().size_of(GATHER, axis)?)?;
        cx.group(parallel.group()).all_gather(shard, axis, length)?.wait()
    })
}

/// Makes tensors that are sharded on the axis `from` whole there, and shards them on the axis `to`.
pub(crate) fn reshard<const N: usize>(
    operation: &str,
    group: &Group,
    tensors: [Tensor; N],
    [from, to]: [usize; 2],
) -> Result<[Tensor; N]> {
    if group.size() == 1 {
        return Ok(tensors);
    }
    let start = |tensor: Tensor| {
        tensor.shape().size_of(operation, from)?;
        group.all_to_all(split(&tensor, to, &group.lengths(tensor.shape().size_of(operation, to)?))?)
    };
    let join = |pending: Pending<Vec<Tensor>>| {
        let parts = pending.wait()?;
        let lengths = parts.iter().map(|part| part.shape().size_of(operation, from)).collect::<Result<Vec<_>>>()?;
        let shares = group.lengths(lengths.iter().sum());
        ensure!(lengths == shares, Shape, operation, "the ranks hold {lengths:?} of axis {from}; use {shares:?}");
        concatenate(&parts, from)
    };
    let in_flight = tensors.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    Ok(in_flight.into_iter().map(join).collect::<Result<Vec<_>>>()?.try_into().expect("one result for each"))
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
