//! A linear's backward pass: the dgrad and wgrad GEMMs.
//!
//! Each GEMM overlaps a collective: the saved input is gathered during dgrad, and dgrad's result is reduced during
//! wgrad.

use super::adapter::{AdapterSaved, add_optional};
use super::casts::{CastSettings, SavedCastSettings};
use super::epilogue::{EpilogueOp, EpilogueSaved};
use super::traffic::SequenceAxis;
use super::{Linear, LinearGradients, LinearSaved, SavedForBackward};
use crate::comm::{Group, Pending};
use crate::error::{Result, ensure, error};
use crate::fp8::{Quantizer, Role};
use crate::kernels::gemm::{self, GemmKind};
use crate::kernels::quantize::Emit;
use crate::modules::InputGradients;
use crate::tensor::{Operand, Tensor};
use crate::train::Context;

/// The gradient of the GEMM's result, before any gather.
struct GemmGradient {
    /// Cast for dgrad and wgrad.
    operand: Operand,
    /// In high precision, as the gradient of the addend: the tensor that `Epilogue::accumulate` added to the product.
    grad_addend: Option<Tensor>,
    /// In high precision, if there are adapters.
    for_adapters: Option<Tensor>,
    /// Its column sums, if the linear added a bias that is trained.
    bgrad: Option<Tensor>,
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
        cx.attempt(&self.name, || self.run_backward(cx, *cx.unwrap_saved(&self.name, saved.0)?, gradients))
    }

    fn run_backward(
        &self,
        cx: &Context,
        saved: SavedForBackward,
        gradients: LinearGradients,
    ) -> Result<InputGradients> {
        self.check_gradients(cx, &saved, &gradients)?;
        let SavedForBackward { cast_settings, input, weight, sequence, epilogue, adapters, .. } = saved;
        let plan = &self.plan;
        let group = cx.group(self.parallel.group());

        // Take the gradient back through the epilogue, and cast it.
        let gemm_gradient = self.epilogue_backward(cx, cast_settings, epilogue, &adapters, &gradients.output)?;

        // Start gathering the input for wgrad, so that it travels during dgrad.
        let pending_input = self.start_saved_input_gather(&group, input, sequence)?;

        // Gather the gradient, which both GEMMs read.
        let grad_output = plan.grad_output_gather.start(&group, gemm_gradient.operand, sequence)?.wait()?;

        // The adapters and the returned input also contribute to the input's gradient.
        let from_adapters =
            self.run_adapters_backward(cx, adapters, gemm_gradient.for_adapters, &grad_output, sequence)?;
        let from_returned_input = self.reduce_grad_returned_input(&group, gradients.gathered_input, sequence)?;

        // Run dgrad, and start reducing its result, so that it travels during wgrad.
        let grad_input = self.dgrad(cx, &grad_output, &weight, add_optional(from_returned_input, from_adapters)?)?;
        let pending_grad_input = plan.grad_input_reduce.start(&group, grad_input, sequence)?;

        // Add to the parameters' gradients.
        self.wgrad(cx, &grad_output, pending_input)?;
        self.add_bias_gradient(cx, gemm_gradient.bgrad.or(gradients.bias))?;

        Ok(InputGradients {
            accumulated: gemm_gradient.grad_addend,
            ..InputGradients::from_grad_input(pending_grad_input.wait()?)
        })
    }

    fn check_gradients(&self, cx: &Context, saved: &SavedForBackward, gradients: &LinearGradients) -> Result<()> {
        let name = &self.name;
        let device = cx.device();
        let dtype = self.weight().dtype();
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

        gradients.output.check(name, "the gradient", device, &saved.output_shape, dtype)?;
        if let Some(gradient) = &gradients.gathered_input {
            ensure!(self.returns_input(), Config, name, "a gradient came for a gathered input, but none is returned");
            gradient.check(name, "the gathered gradient", device, &saved.returned_input_shape, dtype)?;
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

    /// Takes `gradient` back through dropout and the activation. The last kernel also casts it and sums its columns.
    fn epilogue_backward(
        &self,
        cx: &Context,
        cast_settings: SavedCastSettings,
        epilogue: EpilogueSaved,
        adapters: &[AdapterSaved],
        gradient: &Tensor,
    ) -> Result<GemmGradient> {
        let casts = CastSettings::backward(cx, &self.name, cast_settings, self.weight.is_frozen())?;
        let has_adapters = !adapters.is_empty();
        let mut quantizer = Quantizer::new(self.fp8_quantizer(&casts, Role::Gradient));
        if epilogue.has_addend || has_adapters {
            quantizer = quantizer.keeping_dense();
        }
        let needs_bgrad = !self.returns_bias && self.bias.as_ref().is_some_and(|bias| !bias.is_frozen());

        let ops = epilogue.backward_ops();
        let uncast = Emit { column_sums: needs_bgrad, ..Emit::dense(gradient.dtype()) };
        let emitted = quantizer.cast_output_of(cx.device(), uncast, |emit| {
            Ok(EpilogueOp::run_all(cx.device(), &ops, gradient, emit)?.emitted)
        })?;

        let dense = emitted.operand.dense();
        Ok(GemmGradient {
            grad_addend: if epilogue.has_addend { dense.cloned() } else { None },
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
        adapters: Vec<AdapterSaved>,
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

    /// `grad_output · weight + addend`, before any sum over ranks.
    fn dgrad(&self, cx: &Context, grad_output: &Operand, weight: &Operand, addend: Option<Tensor>) -> Result<Tensor> {
        let epilogue = gemm::Epilogue { c: addend.as_ref(), ..Default::default() };
        let emit = Emit::dense(grad_output.dtype());
        gemm::gemm(cx.device(), GemmKind::Dgrad, grad_output, weight, epilogue, &emit)?.emitted.into_dense()
    }

    /// Adds `grad_outputᵀ · input` to the weight's gradient, once the input has arrived.
    fn wgrad(&self, cx: &Context, grad_output: &Operand, pending_input: Option<Pending<Operand>>) -> Result<()> {
        let Some(pending_input) = pending_input else { return Ok(()) };
        let input = pending_input.wait()?;
        self.weight
            .write_gradient(cx, |target| gemm::wgrad(cx.device(), grad_output, &input, target.buffer, target.mode))
    }

    fn add_bias_gradient(&self, cx: &Context, bgrad: Option<Tensor>) -> Result<()> {
        match (&self.bias, bgrad) {
            (Some(bias), Some(bgrad)) => bias.add_gradient(cx, &bgrad),
            _ => Ok(()),
        }
    }
}
