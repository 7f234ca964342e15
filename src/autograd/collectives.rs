//! Collectives on a tape. The backward pass of each is another collective, or a slice.

use super::{Tape, Var};
use crate::comm::{Group, Parallel};
use crate::error::Result;
use crate::ops;
use crate::tensor::Tensor;
use crate::train::Context;

/// What each rank's backward pass brings to a tensor that was gathered. It is Megatron's
/// `tensor_parallel_output_grad`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GatheredGradient {
    /// The ranks do different work with the tensor, so their gradients are summed.
    Partial,
    /// Every rank does the same work with it, and so has the whole gradient.
    Whole,
}

impl Tape {
    /// [`ops::scatter_sequence`]: this rank's shard of a sequence that every rank holds.
    pub fn scatter_sequence(&self, parallel: &Parallel, sequence: &Var) -> Result<Var> {
        let shard = ops::scatter_sequence(self.context(), parallel, sequence.value())?;
        let parallel = parallel.clone();
        self.record_unary(sequence, shard, move |cx, gradient| ops::scatter_sequence_backward(cx, &parallel, gradient))
    }

    /// [`ops::gather_sequence`]: the whole sequence, on every rank.
    pub fn gather_sequence(&self, parallel: &Parallel, shard: &Var, kind: GatheredGradient) -> Result<Var> {
        let sequence = ops::gather_sequence(self.context(), parallel, shard.value())?;
        let parallel = parallel.clone();
        self.record_unary(shard, sequence, move |cx, gradient| match kind {
            GatheredGradient::Partial => ops::gather_sequence_backward(cx, &parallel, gradient),
            GatheredGradient::Whole => ops::scatter_sequence(cx, &parallel, gradient),
        })
    }

    /// Takes an activation from between modules to work that differs by tensor-parallel rank. It is Megatron's `f`:
    /// the sequence is gathered if it was sharded, and the backward pass sums the ranks' gradients.
    pub fn enter_tensor_parallel(&self, parallel: &Parallel, input: &Var) -> Result<Var> {
        let output = ops::all_gather_sequence(self.context(), parallel, input.value())?;
        let parallel = parallel.clone();
        self.record_unary(input, output, move |cx, gradient| sum_over_ranks(cx, &parallel, gradient))
    }

    /// Sums the tensor-parallel ranks' partial results to an activation between modules. It is Megatron's `g`: an
    /// all-reduce, or a reduce-scatter under sequence parallelism.
    pub fn leave_tensor_parallel(&self, parallel: &Parallel, partial_sum: &Var) -> Result<Var> {
        let sum = sum_over_ranks(self.context(), parallel, partial_sum.value())?;
        let parallel = parallel.clone();
        self.record_unary(partial_sum, sum, move |cx, gradient| ops::all_gather_sequence(cx, &parallel, gradient))
    }

    /// [`Group::all_gather`]: the ranks' shards of `axis`, whose whole length is `length`.
    pub fn all_gather(
        &self,
        group: &Group,
        shard: &Var,
        axis: usize,
        length: usize,
        kind: GatheredGradient,
    ) -> Result<Var> {
        let gathered = self.context().group(group).all_gather(shard.value(), axis, length)?.wait()?;
        let group = group.clone();
        self.record_unary(shard, gathered, move |cx, gradient| match kind {
            GatheredGradient::Partial => cx.group(&group).reduce_scatter(gradient, axis)?.wait(),
            GatheredGradient::Whole => ops::narrow(gradient, axis, group.shard(length)),
        })
    }

    /// Turns a tensor that `group` shards on `from_axis` into one that it shards on `to_axis`.
    pub fn all_to_all(&self, group: &Group, input: &Var, from_axis: usize, to_axis: usize) -> Result<Var> {
        const NAME: &str = "all_to_all";
        let [output] = ops::reshard(NAME, &self.context().group(group), [input.value().clone()], from_axis, to_axis)?;
        let group = group.clone();
        self.record_unary(input, output, move |cx, gradient| {
            let [grad_input] = ops::reshard(NAME, &cx.group(&group), [gradient.clone()], to_axis, from_axis)?;
            Ok(grad_input)
        })
    }
}

fn sum_over_ranks(cx: &Context, parallel: &Parallel, contribution: &Tensor) -> Result<Tensor> {
    ops::reduce_partial_sums(cx, parallel, contribution, cx.batch().layout().sequence_axis())?.wait()
}
