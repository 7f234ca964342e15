//! What a linear does to its product before anyone else sees it.

use super::{Linear, Sharding};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::fp8::Quantizer;
use crate::kernels::activation::{self, Activation};
use crate::kernels::dropout::{self, Mask};
use crate::kernels::elementwise;
use crate::kernels::quantize::{self, Emit, Emitted};
use crate::ops::{self, Dropout};
use crate::tensor::{Shape, Tensor};
use crate::train::Context;

/// `next(residual + dropout(activation(product + accumulate + bias)))`, where every part is optional.
///
/// It gives the bits that separate operations would, except that the first three terms are summed before rounding.
/// The linear's backward covers it. The residual's gradient is the output's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Epilogue<'a> {
    pub(in crate::modules) accumulate: Option<Tensor>,
    pub(in crate::modules) activation: Option<Activation>,
    pub(in crate::modules) dropout: Option<&'a Dropout>,
    pub(in crate::modules) residual: Option<Tensor>,
    pub(in crate::modules) next: Quantizer,
    /// Whether `accumulate` joins before the sum over ranks, and whether that sum is left out.
    pub(in crate::modules) accumulates_unreduced: bool,
    pub(in crate::modules) unreduced: bool,
}

impl<'a> Epilogue<'a> {
    /// Adds a tensor to the product, after any reduction over ranks.
    pub fn accumulate(self, tensor: &Tensor) -> Self {
        Self { accumulate: Some(tensor.clone()), accumulates_unreduced: false, ..self }
    }

    /// Leaves a row-parallel linear's sum over ranks to another's [`Self::accumulate_unreduced`], so that two branches
    /// share one collective. Nothing else may follow the product. Backward takes the gradient of the reduced result.
    pub fn unreduced(self) -> Self {
        Self { unreduced: true, ..self }
    }

    /// Adds an [unreduced](Self::unreduced) output to this rank's product, before the sum over ranks.
    pub fn accumulate_unreduced(self, tensor: &Tensor) -> Self {
        Self { accumulates_unreduced: true, ..self.accumulate(tensor) }
    }

    /// Applies an activation. A gated one after a column-parallel linear needs two equal segments.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Applies dropout.
    pub fn dropout(self, dropout: &'a Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// Adds a tensor at the end.
    pub fn residual(self, tensor: &Tensor) -> Self {
        Self { residual: Some(tensor.clone()), ..self }
    }

    /// Casts the result for its consumer.
    pub fn next(self, next: Quantizer) -> Self {
        Self { next, ..self }
    }
}

/// What an epilogue's backward needs.
#[derive(Debug, Default)]
pub(super) struct Kept {
    pub accumulated: bool,
    pub activation: Option<(Activation, Tensor)>,
    pub mask: Option<Mask>,
}

/// A part of an epilogue, or of its backward, that runs as a kernel of its own.
pub(super) enum Stage<'a> {
    Add(&'a Tensor),
    Activate(Activation),
    Drop(&'a Mask, Option<&'a Tensor>),
    Deactivate(Activation, &'a Tensor),
}

impl Stage<'_> {
    fn run(&self, device: &Device, input: &Tensor, emit: &Emit) -> Result<Emitted> {
        match *self {
            Self::Add(addend) => elementwise::add(device, input, addend, emit),
            Self::Activate(function) => activation::forward(device, function, input, emit),
            Self::Drop(mask, residual) => dropout::apply(device, mask, input, residual, emit),
            Self::Deactivate(function, before) => activation::backward(device, function, before, input, emit),
        }
    }

    /// Runs `stages`, of which the last writes `emit`. An activation leaves its input in `preactivation`.
    pub fn chain(
        device: &Device,
        stages: &[Self],
        input: &Tensor,
        emit: &Emit,
        preactivation: &mut Option<Tensor>,
    ) -> Result<Emitted> {
        let Some((first, rest)) = stages.split_first() else { return quantize::quantize(device, input, emit) };
        if let Self::Activate(_) = first {
            *preactivation = Some(input.clone());
        }
        if rest.is_empty() {
            return first.run(device, input, emit);
        }
        Self::chain(
            device,
            rest,
            &first.run(device, input, &Emit::dense(emit.dtype))?.into_dense()?,
            emit,
            preactivation,
        )
    }
}

impl Linear {
    /// Checks `epilogue` against the shape of the reduced product, and returns the shape of its result.
    pub(super) fn check_epilogue(
        &self,
        cx: &Context,
        epilogue: &Epilogue<'_>,
        input: &Shape,
        product: &Shape,
    ) -> Result<Shape> {
        let is_bare = epilogue.accumulate.is_none()
            && epilogue.activation.is_none()
            && epilogue.dropout.is_none()
            && epilogue.residual.is_none();
        ensure!(is_bare || !epilogue.unreduced, Config, self.name, "an unreduced product takes no other epilogue");
        let is_early = epilogue.accumulates_unreduced && self.sharding == Sharding::Row;
        let accumulated = if is_early { input.with_columns(product.columns())? } else { *product };
        let gated = epilogue.activation.is_some_and(Activation::is_gated);
        let segments = self.segment_sizes();
        if self.sharding == Sharding::Column {
            let halves = matches!(segments[..], [gate, linear] if gate == linear);
            ensure!(
                !gated || halves,
                Config,
                self.name,
                "a gated activation needs two equal segments to shard; there are {segments:?}"
            );
            let in_order = gated || segments.len() == 1 || epilogue.dropout.is_none();
            ensure!(in_order, Config, self.name, "dropout cannot follow the sharded segments {segments:?}");
        }
        let output = epilogue.activation.map_or(Ok(*product), |activation| activation.output_shape(product))?;
        for (name, tensor, shape) in [
            ("the accumulated tensor", &epilogue.accumulate, &accumulated),
            ("the residual", &epilogue.residual, &output),
        ] {
            tensor
                .as_ref()
                .map(|tensor| tensor.check(&self.name, name, cx.device(), shape, self.weight().dtype()))
                .transpose()?;
        }
        Ok(output)
    }

    /// The dropout mask for an output of `shape`. `length` is the whole sequence's, if the output is scattered.
    pub(super) fn mask(&self, cx: &Context, dropout: &Dropout, shape: &Shape, length: usize) -> Result<Option<Mask>> {
        let group = self.parallel.group();
        let first_column =
            if self.sharding == Sharding::Column { group.shard(self.segment_sizes()[0]).start } else { 0 };
        let of_gathered =
            |shape: &Shape| ops::first_position(cx, &self.name, &self.parallel.with_sequence(false), shape);
        dropout.mask(cx, shape, first_column, || match self.sharding {
            Sharding::Replicated => ops::first_position(cx, &self.name, &self.parallel, shape),
            Sharding::Row if self.scatters_output() => {
                Ok(of_gathered(&shape.with(cx.batch().layout().sequence_axis(), length)?)? + group.shard(length).start)
            }
            _ => of_gathered(shape),
        })
    }

    /// The global sizes of the runs of output features that are sharded separately.
    pub(super) fn segment_sizes(&self) -> Vec<usize> {
        // Not the placement's, since a tied weight has those of its first user.
        match &self.segments[..] {
            [] => vec![self.weight().global_shape()[0]],
            segments => segments.iter().map(|&(_, rows)| rows).collect(),
        }
    }
}
