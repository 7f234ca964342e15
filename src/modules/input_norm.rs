//! The norm at the front of a fused module, with the outputs and the skip connection that branch off it.

use super::norm::NormSettings;
use super::{
    Epilogue, InputGradients, Linear, LinearGradients, LinearOutputs, Norm, NormOutput, NormSaved, OutputGradients,
    Outputs, Residual,
};
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::ops;
use crate::tensor::{Operand, Tensor};
use crate::train::{Context, Module, Scope, Visitor};

#[derive(Clone, Debug)]
pub(super) struct InputNorm {
    name: String,
    norm: Option<Norm>,
    output: NormOutput,
}

#[derive(Debug)]
pub(super) struct InputNormSaved {
    norm: Option<NormSaved>,
    /// Whether a skip connection starts after the norm, if there is one.
    skips_from_norm: Option<bool>,
}

impl InputNorm {
    /// The parameters are `layer_norm_weight` and `layer_norm_bias`.
    pub fn new(
        name: &str,
        scope: &Scope,
        size: usize,
        settings: Option<NormSettings>,
        output: NormOutput,
        parallel: &Parallel,
    ) -> Result<Self> {
        let has_output = settings.is_some() || output == NormOutput::NotReturned;
        ensure!(has_output, Config, name, "the norm output is {output:?}, but the input has no norm");
        let norm =
            settings.map(|settings| settings.build(&scope.prefixed("layer_norm_"), size, parallel)).transpose()?;
        Ok(Self { name: name.to_owned(), norm, output })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Normalises for the `first` linear, and hands that to `body` with the epilogue for its last one.
    pub fn forward<T>(
        &self,
        cx: &Context,
        input: &Tensor,
        first: &Linear,
        residual: Option<Residual<'_>>,
        body: impl FnOnce(Operand, Epilogue<'_>) -> Result<(LinearOutputs, T)>,
    ) -> Result<(Outputs, InputNormSaved, T)> {
        cx.attempt(&self.name, || {
            let skips_from_norm = residual.map(|residual| residual.from_norm);
            let mut quantizer = first.input_quantizer(cx);
            if self.output == NormOutput::Ungathered || skips_from_norm == Some(true) {
                quantizer = quantizer.keeping_dense();
            }
            let (normed, norm) =
                self.norm.as_ref().map(|norm| norm.forward_with(cx, input, &quantizer)).transpose()?.unzip();
            let normed = normed.unwrap_or_else(|| input.into());
            let ungathered = normed.dense().filter(|_| self.output == NormOutput::Ungathered).cloned();
            let epilogue = match residual {
                Some(residual) if residual.from_norm => residual.epilogue(normed.clone().into_dense()?),
                Some(residual) => residual.epilogue(input.clone()),
                None => Epilogue::default(),
            };
            let (LinearOutputs { output, bias, gathered_input }, saved) = body(normed, epilogue)?;
            let outputs = Outputs {
                output: output.into_dense()?,
                bias,
                norm_output: ungathered.or(gathered_input),
                routing: None,
            };
            Ok((outputs, InputNormSaved { norm, skips_from_norm }, saved))
        })
    }

    /// Lets `body` return the gradient of the norm's output, adds what branched off there, and goes on through the norm.
    pub fn backward(
        &self,
        cx: &Context,
        saved: InputNormSaved,
        gradients: OutputGradients,
        body: impl FnOnce(LinearGradients) -> Result<InputGradients>,
    ) -> Result<InputGradients> {
        cx.attempt(&self.name, || {
            let OutputGradients { output, bias, norm_output, balancing_loss } = gradients;
            ensure!(
                balancing_loss.is_none(),
                Config,
                self.name,
                "a gradient came for a balancing loss, but there are no experts"
            );
            let expected = norm_output.is_none() || self.output != NormOutput::NotReturned;
            ensure!(expected, Config, self.name, "a gradient came for the norm output, but none is returned");
            ensure!(
                saved.norm.is_some() == self.norm.is_some(),
                State,
                self.name,
                "the saved value is another module's"
            );
            let (gathered_input, ungathered) =
                if self.output == NormOutput::Gathered { (norm_output, None) } else { (None, norm_output) };
            let mut result = body(LinearGradients { output: output.clone(), bias, gathered_input })?;
            let skip_joins_here = saved.skips_from_norm.is_some_and(|from_norm| from_norm || self.norm.is_none());
            for branch in ungathered.iter().chain(skip_joins_here.then_some(&output)) {
                branch.check(
                    &self.name,
                    "the norm output's gradient",
                    cx.device(),
                    result.input.shape(),
                    result.input.dtype(),
                )?;
                result.input = ops::add(&result.input, branch)?;
            }
            if let Some((norm, kept)) = self.norm.as_ref().zip(saved.norm) {
                result.input = norm.backward_with(
                    cx,
                    kept,
                    &result.input,
                    (saved.skips_from_norm == Some(false)).then_some(&output),
                )?;
            }
            Ok(result)
        })
    }
}

impl Module for InputNorm {
    fn visit(&self, visitor: &mut Visitor) {
        self.norm.visit(visitor);
    }
}

/// Implements `Layer` through a module's `forward_with`, given its further arguments, and `backward_with`.
macro_rules! plain_layer {
    ($module:ty, $saved:ty $(, $argument:expr)*) => {
        impl $crate::train::Layer for $module {
            type Saved = $saved;

            fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, $saved)> {
                let (outputs, saved) = self.forward_with(cx, input $(, $argument)*)?;
                Ok((cx.attempt(self.name(), || outputs.only_output(self.name()))?, saved))
            }

            fn backward(&self, cx: &Context, saved: $saved, gradient: &Tensor) -> Result<Tensor> {
                let gradients = self.backward_with(cx, saved, OutputGradients::new(gradient))?;
                cx.attempt(self.name(), || gradients.only_input(self.name()))
            }
        }
    };
}
pub(super) use plain_layer;
