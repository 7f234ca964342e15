//! The work that follows a linear's GEMM, and how it is divided between the GEMM and the kernels after the reduction.

use super::Linear;
use super::adapter::add_optional;
use super::traffic::{Gather, LocalPart, Reduce, SequenceAxis};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::fp8::Quantizer;
use crate::kernels::activation::{self, Activation};
use crate::kernels::dropout::{self, Mask};
use crate::kernels::quantize::{self, Emit, Emitted};
use crate::kernels::tokens::ShardPositions;
use crate::kernels::{elementwise, gemm};
use crate::ops::{self, Dropout};
use crate::tensor::{Recomputation, Shape, Tensor};
use crate::train::Context;

/// `next(residual + dropout(activation(product + accumulate + bias)))`, where every part is optional.
///
/// It gives the bits that separate operations would, except that the first three terms are summed before rounding.
/// The linear's backward pass includes the epilogue's. The residual's gradient is the output's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Epilogue<'a> {
    pub(in crate::modules) accumulate: Option<Tensor>,
    pub(in crate::modules) activation: Option<Activation>,
    pub(in crate::modules) dropout: Option<&'a Dropout>,
    pub(in crate::modules) residual: Option<Tensor>,
    pub(in crate::modules) next: Quantizer,
    /// Whether `accumulate` is added before the sum over ranks.
    pub(in crate::modules) accumulates_unreduced: bool,
    /// Whether the sum over ranks is left to another linear.
    pub(in crate::modules) is_unreduced: bool,
}

impl<'a> Epilogue<'a> {
    /// Adds a tensor to the product, after any reduction over ranks.
    pub fn accumulate(self, tensor: &Tensor) -> Self {
        Self { accumulate: Some(tensor.clone()), accumulates_unreduced: false, ..self }
    }

    /// Leaves a row-parallel linear's sum over ranks to another linear's [`Self::accumulate_unreduced`], so that two
    /// branches share one collective. Nothing else may follow the product. Backward takes the gradient of the reduced
    /// result.
    pub fn unreduced(self) -> Self {
        Self { is_unreduced: true, ..self }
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

    /// How to get the output again from the activation's input, if nothing follows the activation.
    pub(super) fn recomputation(&self, preactivation: Option<&Tensor>) -> Option<Recomputation> {
        if self.dropout.is_some() || self.residual.is_some() {
            return None;
        }
        let activation = self.activation?;
        let input = preactivation?.clone();
        Some(Recomputation::new(move || {
            activation::forward(input.device(), activation, &input, &Emit::dense(input.dtype()))?.into_dense()
        }))
    }
}

/// An epilogue, divided into what the GEMM does itself and what must wait for the reduction or for dropout.
pub(super) struct EpilogueSchedule<'a> {
    /// The adapters' outputs, plus an accumulated tensor that joins before the reduction.
    addend: Option<Tensor>,
    /// The GEMM's other work. [`Self::in_gemm`] adds the addend.
    fused: gemm::Epilogue<'a>,
    pub reduce: Reduce,
    pub after_reduce: Vec<EpilogueOp<'a>>,
    /// Casts the output for whatever reads it next.
    pub output_quantizer: &'a Quantizer,
}

impl EpilogueSchedule<'_> {
    /// Whether the GEMM writes the final output.
    pub fn ends_in_gemm(&self) -> bool {
        self.reduce == Reduce::None && self.after_reduce.is_empty()
    }

    pub fn in_gemm(&self) -> gemm::Epilogue<'_> {
        gemm::Epilogue { c: self.addend.as_ref(), ..self.fused }
    }
}

/// What the backward pass of an epilogue needs.
#[derive(Clone, Debug)]
pub(super) struct EpilogueSaved {
    pub has_addend: bool,
    activation: Option<Activation>,
    /// The activation's input.
    preactivation: Option<Tensor>,
    dropout_mask: Option<Mask>,
}

crate::impl_visit_tensors!(EpilogueSaved { preactivation, dropout_mask, has_addend: _, activation: _ });

impl EpilogueSaved {
    pub fn new(epilogue: &Epilogue<'_>, preactivation: Option<Tensor>, dropout_mask: Option<Mask>) -> Self {
        Self { has_addend: epilogue.accumulate.is_some(), activation: epilogue.activation, preactivation, dropout_mask }
    }

    /// The backward pass of an epilogue without dropout, as a step of the GEMM that computes the output's gradient.
    pub fn activation_backward(&self) -> Option<gemm::ActivationBackward<'_>> {
        assert!(self.dropout_mask.is_none(), "no GEMM can run dropout's backward pass");
        Some(gemm::ActivationBackward { activation: self.activation?, preactivation: self.preactivation.as_ref()? })
    }

    /// The operations that take the output's gradient to the product's. Additions pass a gradient on unchanged.
    pub fn backward_ops(&self) -> Vec<EpilogueOp<'_>> {
        let mut ops = Vec::new();
        if let Some(mask) = &self.dropout_mask {
            ops.push(EpilogueOp::Dropout { mask, residual: None });
        }
        if let (Some(activation), Some(preactivation)) = (self.activation, &self.preactivation) {
            ops.push(EpilogueOp::ActivationBackward { activation, preactivation });
        }
        ops
    }
}

/// A part of an epilogue, or of its backward pass, that runs as a kernel of its own.
pub(super) enum EpilogueOp<'a> {
    Add(&'a Tensor),
    Activation(Activation),
    Dropout { mask: &'a Mask, residual: Option<&'a Tensor> },
    ActivationBackward { activation: Activation, preactivation: &'a Tensor },
}

pub(super) struct EpilogueOpsOutput {
    pub emitted: Emitted,
    /// The input of the [`EpilogueOp::Activation`], if there was one.
    pub activation_input: Option<Tensor>,
}

impl EpilogueOp<'_> {
    fn run(&self, device: &Device, input: &Tensor, emit: &Emit) -> Result<Emitted> {
        match *self {
            Self::Add(addend) => elementwise::add(device, input, addend, emit),
            Self::Activation(activation) => activation::forward(device, activation, input, emit),
            Self::Dropout { mask, residual } => dropout::apply(device, mask, input, residual, emit),
            Self::ActivationBackward { activation, preactivation } => {
                activation::backward(device, activation, preactivation, input, emit)
            }
        }
    }

    /// Runs `ops` in turn. The last one writes the outputs of `emit`, and a plain cast does if there is none.
    pub fn run_all(device: &Device, ops: &[Self], input: &Tensor, emit: &Emit) -> Result<EpilogueOpsOutput> {
        let mut input = input.clone();
        let mut activation_input = None;
        for (index, op) in ops.iter().enumerate() {
            if let Self::Activation(_) = op {
                activation_input = Some(input.clone());
            }
            if index + 1 == ops.len() {
                return Ok(EpilogueOpsOutput { emitted: op.run(device, &input, emit)?, activation_input });
            }
            input = op.run(device, &input, &Emit::dense(emit.dtype))?.into_dense()?;
        }
        Ok(EpilogueOpsOutput { emitted: quantize::quantize(device, &input, emit)?, activation_input })
    }
}

impl Linear {
    /// Decides which parts of `epilogue` the GEMM can do. `adapter_output` is added to this rank's product.
    pub(super) fn schedule_epilogue<'a>(
        &self,
        epilogue: &'a Epilogue<'_>,
        bias: Option<&'a Tensor>,
        adapter_output: Option<Tensor>,
        dropout_mask: Option<&'a Mask>,
    ) -> Result<EpilogueSchedule<'a>> {
        let reduce = if epilogue.is_unreduced { Reduce::None } else { self.plan.output_reduce };
        let accumulates_in_gemm = reduce == Reduce::None || epilogue.accumulates_unreduced;
        let addend = if accumulates_in_gemm {
            add_optional(adapter_output, epilogue.accumulate.clone())?
        } else {
            adapter_output
        };
        // With dropout, the dropout kernel adds the residual.
        let residual = if dropout_mask.is_some() { None } else { epilogue.residual.as_ref() };

        let mut fused = gemm::Epilogue::default();
        let mut after_reduce = Vec::new();
        if reduce == Reduce::None {
            // If another linear will sum the ranks' unreduced products, only one of them may hold the bias.
            let is_partial_sum = self.plan.output_reduce != Reduce::None;
            let adds_bias = !is_partial_sum || self.parallel.group().rank() == 0;
            fused.bias = if adds_bias { bias } else { None };
            fused.activation = epilogue.activation;
            fused.residual = residual;
        } else {
            if !accumulates_in_gemm {
                after_reduce.extend(epilogue.accumulate.as_ref().map(EpilogueOp::Add));
            }
            after_reduce.extend(bias.map(EpilogueOp::Add));
            after_reduce.extend(epilogue.activation.map(EpilogueOp::Activation));
            after_reduce.extend(residual.map(EpilogueOp::Add));
        }
        if let Some(mask) = dropout_mask {
            after_reduce.push(EpilogueOp::Dropout { mask, residual: epilogue.residual.as_ref() });
        }
        Ok(EpilogueSchedule { addend, fused, reduce, after_reduce, output_quantizer: &epilogue.next })
    }

    /// Checks `epilogue` for an input of this shape, and returns the shape of its result.
    pub(super) fn check_epilogue(
        &self,
        cx: &Context,
        epilogue: &Epilogue<'_>,
        input: &Shape,
        sequence: SequenceAxis,
    ) -> Result<Shape> {
        let name = &self.name;
        let product = self.reduced_product_shape(input, sequence)?;
        let is_empty = epilogue.accumulate.is_none()
            && epilogue.activation.is_none()
            && epilogue.dropout.is_none()
            && epilogue.residual.is_none();
        ensure!(is_empty || !epilogue.is_unreduced, Config, name, "an unreduced product takes no other epilogue");
        if self.plan.output == LocalPart::ByFeature {
            self.check_sharded_segments(epilogue)?;
        }

        let output = match epilogue.activation {
            Some(activation) => activation.output_shape(&product)?,
            None => product,
        };
        let dtype = self.weight().dtype();
        if let Some(accumulated) = &epilogue.accumulate {
            let joins_before_reduce = epilogue.accumulates_unreduced && self.plan.output_reduce != Reduce::None;
            let expected = if joins_before_reduce { input.with_columns(product.columns())? } else { product };
            accumulated.check(name, "the accumulated tensor", cx.device(), &expected, dtype)?;
        }
        if let Some(residual) = &epilogue.residual {
            residual.check(name, "the residual", cx.device(), &output, dtype)?;
        }
        Ok(output)
    }

    /// The shape of the product once the input is gathered and the result is reduced.
    fn reduced_product_shape(&self, input: &Shape, sequence: SequenceAxis) -> Result<Shape> {
        let shape = input.with_columns(self.weight.shape()[0])?;
        if self.plan.input_gather != Gather::None {
            shape.with(sequence.axis, sequence.length)
        } else if self.plan.output_reduce == Reduce::ReduceScatter {
            shape.with(sequence.axis, self.parallel.group().shard(sequence.length).len())
        } else {
            Ok(shape)
        }
    }

    /// A rank holds a shard of each segment, side by side. Not every epilogue can work on that order of the features.
    fn check_sharded_segments(&self, epilogue: &Epilogue<'_>) -> Result<()> {
        let segments = self.segment_sizes();
        if epilogue.activation.is_some_and(Activation::is_gated) {
            let has_equal_halves = matches!(segments[..], [gate, up] if gate == up);
            ensure!(
                has_equal_halves,
                Config,
                self.name,
                "a gated activation needs two equal segments to shard; there are {segments:?}"
            );
        } else if epilogue.dropout.is_some() {
            ensure!(segments.len() == 1, Config, self.name, "dropout cannot follow the sharded segments {segments:?}");
        }
        Ok(())
    }

    /// The mask of the epilogue's dropout, for this rank's `output`.
    ///
    /// A mask is keyed by global indices, so that the rank count does not change it. It must therefore know where this
    /// rank's features and tokens start.
    pub(super) fn dropout_mask(
        &self,
        cx: &Context,
        epilogue: &Epilogue<'_>,
        output: &Shape,
        sequence: SequenceAxis,
    ) -> Result<Option<Mask>> {
        let Some(dropout) = epilogue.dropout else { return Ok(None) };
        let group = self.parallel.group();
        let first_feature = match self.plan.output {
            LocalPart::ByFeature => group.shard(self.segment_sizes()[0]).start,
            LocalPart::Whole | LocalPart::ByToken => 0,
        };
        dropout.mask(cx, output, first_feature, || self.output_positions(cx, output, sequence))
    }

    /// The global positions of this rank's tokens of the output, which has the shape `output`.
    pub(super) fn output_positions(
        &self,
        cx: &Context,
        output: &Shape,
        sequence: SequenceAxis,
    ) -> Result<ShardPositions> {
        let without_sequence_parallelism = self.parallel.without_sequence_parallel();
        if self.plan.output_reduce == Reduce::ReduceScatter {
            let gathered = output.with(sequence.axis, sequence.length)?;
            let context_shard = ops::shard_positions(cx, &self.name, &without_sequence_parallelism, &gathered)?;
            Ok(context_shard.skip(self.parallel.group().shard(sequence.length).start))
        } else if self.plan.output == LocalPart::ByToken {
            ops::shard_positions(cx, &self.name, &self.parallel, output)
        } else {
            ops::shard_positions(cx, &self.name, &without_sequence_parallelism, output)
        }
    }
}
