//! Running an LM head on chunks of its tokens. The collectives on its input run once, before and after all chunks.

use super::Linear;
use super::traffic::{Gather, Reduce, SequenceAxis, Sharding, TrafficPlan};
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::tensor::Tensor;
use crate::train::Context;

/// A linear, and the input that it is about to take in chunks.
pub(in crate::modules) struct ChunkedLinear {
    /// Shares the linear's state, but neither gathers its input nor reduces that input's gradient.
    pub for_chunks: Linear,
    /// With all tokens that the GEMM sees.
    pub input: Tensor,
    /// The ranks that shard the output features.
    pub output_group: Group,
    group: Group,
    grad_input_reduce: Reduce,
    sequence: SequenceAxis,
}

impl Linear {
    /// Checks and gathers `input`.
    pub(in crate::modules) fn in_chunks(&self, cx: &Context, input: &Tensor) -> Result<ChunkedLinear> {
        let name = &self.name;
        let is_column_parallel = self.plan.sharding == Sharding::Column;
        let returns_bias = self.returns_bias && self.bias.is_some();
        ensure!(!returns_bias && !self.returns_input(), Config, name, "a head cannot return its bias or its input");
        ensure!(
            self.plan.output_reduce != Reduce::ReduceScatter,
            Config,
            name,
            "a row-parallel head cannot scatter its logits over the sequence; make it column-parallel"
        );
        ensure!(
            !is_column_parallel || self.segments.len() <= 1,
            Config,
            name,
            "a column-parallel head cannot have segments, since a rank's classes must be consecutive"
        );

        let operand = input.into();
        self.check_input(cx, &operand)?;
        let sequence = self.sequence_axis(cx, &operand)?;
        let group = cx.group(self.parallel.group());
        let plan = TrafficPlan {
            input_gather: Gather::None,
            saved_input_gather: Gather::None,
            grad_input_reduce: Reduce::None,
            ..self.plan
        };
        Ok(ChunkedLinear {
            for_chunks: Self { plan, ..self.clone() },
            input: self.plan.input_gather.run_dense(&group, input.clone(), sequence)?,
            output_group: if is_column_parallel { self.parallel.group().clone() } else { Group::default() },
            group,
            grad_input_reduce: self.plan.grad_input_reduce,
            sequence,
        })
    }
}

impl ChunkedLinear {
    /// The output features over all ranks.
    pub fn out_features(&self) -> usize {
        self.for_chunks.segment_sizes().into_iter().sum()
    }

    /// The gradient of the linear's input, from this rank's part of the gradient of [`Self::input`].
    pub fn reduce_grad_input(&self, partial: Tensor) -> Result<Tensor> {
        self.grad_input_reduce.start(&self.group, partial, self.sequence)?.wait()
    }
}
