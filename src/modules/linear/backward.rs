//! A linear's backward pass: the dgrad and wgrad GEMMs.
//!
//! Each GEMM overlaps a collective: the saved input is gathered during dgrad, and dgrad's result is reduced during
//! wgrad.

use super::adapter::{AdaptersSaved, add_optional};
use super::casts::{CastSettings, SavedCastSettings};
use super::epilogue::EpilogueOp;
use super::overlap::{GatheredDgrad, GemmInput};
use super::saved_weight::SavedWeight;
use super::traffic::SequenceAxis;
use super::{Linear, LinearGradients, LinearSaved, SavedForBackward};
use crate::comm::{Group, Pending};
use crate::error::{Result, ensure, error, warn};
use crate::fp8::{Quantizer, Role};
use crate::kernels::gemm::{self, GemmKind};
use crate::kernels::quantize::{Emit, Emitted};
use crate::modules::InputGradients;
use crate::tensor::{Operand, Tensor, Usage};
use crate::train::Context;

/// The gradient of the GEMM's result, before any gather.
pub(in crate::modules) struct CastGradient {
    /// Cast for dgrad and wgrad.
    operand: Operand,
    /// In high precision, as the gradient of the addend: the tensor that `Epilogue::accumulate` added to the product.
    grad_addend: Option<Tensor>,
    /// In high precision, if there are adapters.
    for_adapters: Option<Tensor>,
    /// Its column sums, if the linear has a bias that is trained.
    bgrad: Option<Tensor>,
}

/// All that dgrad and wgrad read, once the gradient has been cast and gathered.
pub(super) struct BackwardOperands {
    pub grad_output: GemmInput,
    pub weight: Operand,
    /// It is absent if there will be no wgrad.
    pub pending_input: Option<Pending<Operand>>,
    /// What the adapters and the returned input contribute to the input's gradient.
    pub dgrad_addend: Option<Tensor>,
    /// These two are those of the [`CastGradient`].
    pub grad_addend: Option<Tensor>,
    pub bgrad: Option<Tensor>,
    pub sequence: SequenceAxis,
}

/// What dgrad leaves.
struct Dgrad {
    pending_grad_input: Pending<Tensor>,
    /// For wgrad. It may be absent if there will be none.
    grad_output: Option<Operand>,
}

impl Linear {
    /// Adds to the parameters' gradients, and returns those of the input and of the tensor that
    /// [`Epilogue::accumulate`](super::Epilogue::accumulate) added to the product.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: LinearSaved,
        gradients: LinearGradients,
    ) -> Result<InputGradients> {
        cx.attempt(&self.name, || {
            let saved = *cx.unwrap_saved(&self.name, saved.0)?;
            self.run_gemms(cx, self.start_backward(cx, saved, gradients)?)
        })
    }

    /// Takes the gradient back through the epilogue, casts it and gathers it.
    pub(super) fn start_backward(
        &self,
        cx: &Context,
        saved: SavedForBackward,
        gradients: LinearGradients,
    ) -> Result<BackwardOperands> {
        self.check_saved(cx, &saved)?;
        self.check_gradients(cx, &saved, &gradients)?;
        let ops = saved.epilogue.backward_ops();
        let mut gradient = self.cast_gradient(cx, &saved, |emit| {
            Ok(EpilogueOp::run_all(cx.device(), &ops, &gradients.output, emit)?.emitted)
        })?;
        gradient.bgrad = gradient.bgrad.or(gradients.bias);
        self.gather_operands(cx, saved, gradient, gradients.gathered_input)
    }

    pub(super) fn gather_operands(
        &self,
        cx: &Context,
        saved: SavedForBackward,
        gradient: CastGradient,
        grad_gathered_input: Option<Tensor>,
    ) -> Result<BackwardOperands> {
        let SavedForBackward { cast_settings, input, weight, sequence, epilogue, adapters, .. } = saved;
        let CastGradient { operand, grad_addend, for_adapters, bgrad } = gradient;
        let group = cx.group(self.parallel.group());
        // That frees the activation's input.
        drop(epilogue);

        // Start gathering the input for wgrad, so that it travels during dgrad.
        let pending_input = self.start_saved_input_gather(&group, input, sequence)?;

        let weight = self.weight_for_dgrad(cx, cast_settings, weight)?;

        // Gather the gradient, which both GEMMs read.
        let has_adapters = for_adapters.is_some();
        let grad_output =
            self.gather_for_gemm(self.plan.grad_output_gather, &group, operand, has_adapters, sequence)?;

        // The adapters and the returned input also contribute to the input's gradient.
        let from_adapters = self.run_adapters_backward(cx, adapters, for_adapters, grad_output.operand(), sequence)?;
        let from_returned_input = self.reduce_grad_returned_input(&group, grad_gathered_input, sequence)?;
        let dgrad_addend = add_optional(from_returned_input, from_adapters)?;
        Ok(BackwardOperands { grad_output, weight, pending_input, dgrad_addend, grad_addend, bgrad, sequence })
    }

    fn weight_for_dgrad(&self, cx: &Context, settings: SavedCastSettings, saved: SavedWeight) -> Result<Operand> {
        let reread = match saved {
            SavedWeight::Kept(weight) => return Ok(weight),
            SavedWeight::Reread(reread) => reread,
        };
        let casts = CastSettings::backward(cx, &self.name, &settings, self.weight.is_frozen())?.without_recording();
        let quantizer = casts.quantizer(&reread.states[0], &self.plan, &self.parallel);
        let weight = self.weight.read_cast(cx, quantizer, Usage::COLUMNWISE)?;
        reread.check(&self.name, &weight)?;
        Ok(weight.operand.with_usage(Usage::COLUMNWISE))
    }

    pub(super) fn run_gemms(&self, cx: &Context, operands: BackwardOperands) -> Result<InputGradients> {
        let BackwardOperands { grad_output, weight, pending_input, dgrad_addend, grad_addend, bgrad, sequence } =
            operands;

        // Run dgrad, and start reducing its result, so that it travels during wgrad. If wgrad needs the gradient
        // transposed, dgrad writes that copy as it reads the gradient.
        let wants_transposed_a = pending_input.is_some();
        let epilogue = gemm::Epilogue { c: dgrad_addend.as_ref(), wants_transposed_a, ..Default::default() };
        let Dgrad { pending_grad_input, grad_output } = self.dgrad(cx, grad_output, &weight, epilogue, sequence)?;
        drop(dgrad_addend);

        // Add to the parameters' gradients.
        if let Some(grad_output) = &grad_output {
            self.wgrad(cx, grad_output, pending_input)?;
        }
        self.add_bias_gradient(cx, bgrad)?;

        Ok(InputGradients { accumulated: grad_addend, ..InputGradients::from_grad_input(pending_grad_input.wait()?) })
    }

    fn dgrad(
        &self,
        cx: &Context,
        grad_output: GemmInput,
        weight: &Operand,
        epilogue: gemm::Epilogue<'_>,
        sequence: SequenceAxis,
    ) -> Result<Dgrad> {
        let reduce = self.plan.grad_input_reduce;
        let emit = Emit::dense(grad_output.operand().dtype());
        let overlapped = self.overlapped(cx, GemmKind::Dgrad, weight, epilogue, sequence);
        match grad_output {
            GemmInput::Shard(shard) => {
                let GatheredDgrad { emitted, grad_output } = overlapped.all_gather_for_wgrad(&shard, &emit)?;
                Ok(Dgrad { pending_grad_input: Pending::ready(emitted.into_dense()?), grad_output })
            }
            GemmInput::Whole(grad_output) if self.plan.overlaps_reduce(reduce) => {
                let pending_grad_input = overlapped.reduce_scatter(&grad_output, emit.dtype)?;
                Ok(Dgrad { pending_grad_input, grad_output: Some(grad_output) })
            }
            GemmInput::Whole(mut grad_output) => {
                let dgrad = gemm::gemm(cx.device(), GemmKind::Dgrad, &grad_output, weight, epilogue, &emit)?;
                if let Some(transposed) = dgrad.transposed_a {
                    grad_output = grad_output.with_only_transposed(transposed)?;
                }
                let group = cx.group(self.parallel.group());
                let pending_grad_input = reduce.start(&group, dgrad.emitted.into_dense()?, sequence)?;
                Ok(Dgrad { pending_grad_input, grad_output: Some(grad_output) })
            }
        }
    }

    pub(super) fn check_saved(&self, cx: &Context, saved: &SavedForBackward) -> Result<()> {
        let name = &self.name;
        let device = cx.device();
        let weight_device = self.weight().device();
        ensure!(saved.linear_id == self.id(), State, name, "the saved value is another module's");
        ensure!(
            device == weight_device,
            Device,
            name,
            "the weight is on device {weight_device}, but the context is for {device}"
        );
        let can_run_wgrad = saved.input.is_some();
        ensure!(
            can_run_wgrad || self.weight.is_frozen(),
            State,
            name,
            "the weight was frozen in the forward pass, which kept no input"
        );
        Ok(())
    }

    pub(super) fn check_grad_gathered_input(
        &self,
        cx: &Context,
        saved: &SavedForBackward,
        gradient: Option<&Tensor>,
    ) -> Result<()> {
        let Some(gradient) = gradient else { return Ok(()) };
        let name = &self.name;
        ensure!(self.returns_input(), Config, name, "a gradient came for a gathered input, but none is returned");
        gradient.check(name, "the gathered gradient", cx.device(), &saved.returned_input_shape, self.weight().dtype())
    }

    fn check_gradients(&self, cx: &Context, saved: &SavedForBackward, gradients: &LinearGradients) -> Result<()> {
        let name = &self.name;
        let device = cx.device();
        gradients.output.check(name, "the gradient", device, &saved.output_shape, self.weight().dtype())?;
        self.check_grad_gathered_input(cx, saved, gradients.gathered_input.as_ref())?;
        let lacks_gradient = gradients.gathered_input.is_none() && !gradients.is_gathered_input_unused;
        if self.returns_input() && lacks_gradient && self.first_missing_gradient.take() {
            let advice = "give backward_with a LinearGradients::gathered_input, or say unused_gathered_input";
            warn(name, format_args!("the gathered input was returned, but got no gradient; {advice}"));
        }

        let returned_bias = if self.returns_bias { self.bias.as_ref() } else { None };
        match (&gradients.bias, returned_bias) {
            (Some(gradient), Some(bias)) => {
                gradient.check_float(name, "the bias's gradient", device)?;
                gradient.check(name, "the bias's gradient", device, bias.shape(), gradient.dtype())
            }
            (Some(_), None) => Err(error!(Config, name, "a gradient came for the bias, but none is returned")),
            (None, Some(bias)) if !bias.is_frozen() => {
                Err(error!(Config, name, "the bias was returned, so pass its gradient to backward_with"))
            }
            (None, _) => Ok(()),
        }
    }

    /// Has `producer` compute the gradient of the GEMM's result, cast it and sum its columns.
    pub(super) fn cast_gradient(
        &self,
        cx: &Context,
        saved: &SavedForBackward,
        producer: impl FnMut(&Emit) -> Result<Emitted>,
    ) -> Result<CastGradient> {
        let casts = CastSettings::backward(cx, &self.name, &saved.cast_settings, self.weight.is_frozen())?;
        let has_addend = saved.epilogue.has_addend;
        let has_adapters = !saved.adapters.is_empty();
        let mut quantizer = Quantizer::new(self.recipe_quantizer(&casts, Role::Gradient));
        if has_addend || has_adapters {
            quantizer = quantizer.keeping_dense();
        }
        let needs_bgrad = !self.returns_bias && self.bias.as_ref().is_some_and(|bias| !bias.is_frozen());
        let uncast = Emit { column_sums: needs_bgrad, ..Emit::dense(self.weight().dtype()) };
        let emitted = quantizer.cast_output_of(cx.device(), uncast, producer)?;

        let dense = emitted.operand.dense();
        Ok(CastGradient {
            grad_addend: if has_addend { dense.cloned() } else { None },
            for_adapters: if has_adapters { dense.cloned() } else { None },
            operand: emitted.operand,
            bgrad: emitted.column_sums,
        })
    }

    /// Gives nothing if there will be no wgrad. The weight may have been frozen since the forward pass.
    fn start_saved_input_gather(
        &self,
        group: &Group,
        input: Option<Operand>,
        sequence: SequenceAxis,
    ) -> Result<Option<Pending<Operand>>> {
        match input {
            Some(shard) if !self.weight.is_frozen() => {
                self.plan.saved_input_gather.start(group, shard, sequence).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// What the adapters add to this rank's gradient of the input. `shard` is the high-precision form of `grad_output`,
    /// before its gather.
    fn run_adapters_backward(
        &self,
        cx: &Context,
        adapters: AdaptersSaved,
        shard: Option<Tensor>,
        grad_output: &Operand,
        sequence: SequenceAxis,
    ) -> Result<Option<Tensor>> {
        let Some(shard) = shard else { return Ok(None) };
        let group = cx.group(self.parallel.group());
        let gradient =
            self.plan.grad_output_gather.high_precision_result(&group, shard, grad_output.dense(), sequence)?;
        self.adapters_backward(cx, adapters, &gradient)
    }

    fn reduce_grad_returned_input(
        &self,
        group: &Group,
        contribution: Option<Tensor>,
        sequence: SequenceAxis,
    ) -> Result<Option<Tensor>> {
        let Some(contribution) = contribution else { return Ok(None) };
        self.plan.grad_returned_input_reduce.start(group, contribution, sequence)?.wait().map(Some)
    }

    /// Adds `grad_outputᵀ · input` to the weight's gradient, once the input has arrived.
    pub(super) fn wgrad(
        &self,
        cx: &Context,
        grad_output: &Operand,
        pending_input: Option<Pending<Operand>>,
    ) -> Result<()> {
        let Some(pending_input) = pending_input else { return Ok(()) };
        let input = pending_input.wait()?;
        let grad_output = grad_output.with_usage(Usage::COLUMNWISE);
        let device = cx.device().clone();
        self.weight.write_gradient_or_defer(cx, move |target| {
            gemm::wgrad(&device, &grad_output, &input, target.buffer, target.mode)
        })
    }

    pub(super) fn add_bias_gradient(&self, cx: &Context, bgrad: Option<Tensor>) -> Result<()> {
        match (&self.bias, bgrad) {
            (Some(bias), Some(bgrad)) => bias.add_partial_sums(cx, bgrad),
            _ => Ok(()),
        }
    }
}
