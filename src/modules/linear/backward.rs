//! Both gradient GEMMs, each overlapping a collective that the other needs.

use super::adapter::plus;
use super::epilogue::Stage;
use super::{Kept, Linear, LinearGradients, LinearSaved, Sequence, Sharding};
use crate::comm::Pending;
use crate::error::{Result, ensure, error};
use crate::fp8::{self, Quantizer, Role};
use crate::kernels::gemm::{self, Product};
use crate::kernels::quantize::{Emit, Emitted};
use crate::modules::InputGradients;
use crate::ops;
use crate::tensor::{Operand, Tensor};
use crate::train::{Context, FusedParameter};

impl Linear {
    /// Adds to the parameters' gradients, and returns those of the input and of an accumulated tensor.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: LinearSaved,
        gradients: LinearGradients,
    ) -> Result<InputGradients> {
        cx.attempt(&self.name, || {
            let mut kept = *cx.restore(&self.name, saved.0)?;
            self.check_gradients(cx, &kept, &gradients)?;
            let group = cx.group(self.parallel.group());
            let Sequence { axis, length } = kept.sequence;
            let gather_if = |gathers, shard: Operand| {
                if gathers { fp8::all_gather(&group, &shard, axis, length) } else { Ok(Pending::ready(shard)) }
            };

            let Emitted { operand, column_sums, .. } = self.product_gradient(cx, &kept, &gradients.output)?;
            let accumulated = operand.dense().filter(|_| kept.epilogue.accumulated).cloned();
            kept.epilogue = Default::default();
            let input = kept
                .input
                .take()
                .filter(|_| !self.weight.is_frozen())
                .map(|shard| gather_if(self.gathers_input(), shard))
                .transpose()?;
            let dense = operand.dense().filter(|_| !kept.adapters.0.is_empty()).cloned();
            let gradient = gather_if(self.scatters_output(), operand)?.wait()?;
            let through_adapters = |shard: Tensor| {
                let gather = || gather_if(self.scatters_output(), shard.into())?.wait()?.into_dense();
                self.adapt_backward(
                    cx,
                    std::mem::take(&mut kept.adapters),
                    &gradient.dense().cloned().map_or_else(gather, Ok)?,
                )
            };
            let adapted = dense.map_or(Ok(None), through_adapters)?;
            let input_gradient = self.input_gradient(cx, &kept, &gradient, gradients.gathered_input, adapted)?;
            if let Some(input) = input.map(Pending::wait).transpose()? {
                self.weight.write_gradient(cx, |target| {
                    gemm::weight_gradient(cx.device(), [&gradient, &input], target.buffer, target.should_accumulate)
                })?;
            }
            if let Some((bias, gradient)) = self.bias.as_ref().zip(column_sums.or(gradients.bias)) {
                bias.add_gradient(cx, &gradient)?;
            }
            Ok(InputGradients { accumulated, ..InputGradients::of(input_gradient.wait()?) })
        })
    }

    fn trained_bias(&self) -> Option<&FusedParameter> {
        self.bias.as_ref().filter(|bias| !bias.is_frozen())
    }

    fn check_gradients(&self, cx: &Context, kept: &Kept, gradients: &LinearGradients) -> Result<()> {
        let name = &self.name;
        let device = cx.device();
        let dtype = self.weight().dtype();
        ensure!(kept.owner == self.input_scaling.id(), State, name, "the saved value is another module's");
        ensure!(
            device == self.weight().device(),
            Device,
            name,
            "the weight is on device {}, but the context is for {device}",
            self.weight().device()
        );
        ensure!(
            kept.input.is_some() || self.weight.is_frozen(),
            State,
            name,
            "the weight was frozen in the forward pass, which kept no input"
        );
        gradients.output.check(name, "the gradient", device, &kept.output_shape, dtype)?;
        if let Some(gradient) = &gradients.gathered_input {
            ensure!(self.returns_input, Config, name, "a gradient came for a gathered input, but none is returned");
            gradient.check(name, "the gathered gradient", device, &kept.gathered_shape, dtype)?;
        }
        match (&gradients.bias, self.bias.as_ref().filter(|_| self.returns_bias)) {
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

    /// Takes `gradient` back through the epilogue. The last kernel also casts it and sums the bias's gradient.
    fn product_gradient(&self, cx: &Context, kept: &Kept, gradient: &Tensor) -> Result<Emitted> {
        let log = kept.training.then(|| cx.step(&self.name).map(|step| step.amax_log())).transpose()?;
        let mut quantizer = Quantizer::of(self.usage(cx, Role::Gradient, kept.recipe, log, !self.weight.is_frozen()));
        if kept.epilogue.accumulated || !kept.adapters.0.is_empty() {
            quantizer = quantizer.keeping_dense();
        }
        let undrop = kept.epilogue.mask.as_ref().map(|mask| Stage::Drop(mask, None));
        let deactivate =
            kept.epilogue.activation.as_ref().map(|(activation, input)| Stage::Deactivate(*activation, input));
        let stages: Vec<_> = undrop.into_iter().chain(deactivate).collect();
        let sums_bias = self.trained_bias().is_some() && !self.returns_bias;
        quantizer.produce(cx.device(), gradient.dtype(), sums_bias, |emit| {
            Stage::chain(cx.device(), &stages, gradient, emit, &mut None)
        })
    }

    /// The gradient of the gathered input joins this rank's product before the ranks' are summed.
    fn input_gradient(
        &self,
        cx: &Context,
        kept: &Kept,
        gradient: &Operand,
        of_gathered: Option<Tensor>,
        adapted: Option<Tensor>,
    ) -> Result<Pending<Tensor>> {
        let sum = |contribution: &Tensor| ops::sum_contributions(cx, &self.parallel, contribution, kept.sequence.axis);
        let addend = match of_gathered {
            Some(contribution) if self.sharding == Sharding::Replicated => Some(sum(&contribution)?.wait()?),
            other => other,
        };
        let addend = plus(addend, adapted)?;
        let epilogue = gemm::Epilogue { accumulate: addend.as_ref(), ..Default::default() };
        let product = gemm::gemm(
            cx.device(),
            Product::InputGradient,
            [gradient, &kept.weight],
            epilogue,
            &Emit::dense(gradient.dtype()),
        )?;
        let product = product.emitted.into_dense()?;
        if self.sharding == Sharding::Column { sum(&product) } else { Ok(Pending::ready(product)) }
    }
}
