//! The norm at the front of `LayerNormLinear`, `LayerNormMlp` and `MultiheadAttention`.
//!
//! Its output, `ln_out`, feeds the module's first linear. It may also be returned to the caller, or be the source of a
//! residual connection, so this file also sums the gradients that come back along those paths.

use super::io::ResidualSource;
use super::norm::NormSettings;
use super::{
    Epilogue, InputGradients, Linear, LinearGradients, Norm, NormOutput, NormSaved, OutputGradients, Residual,
};
use crate::comm::Parallel;
use crate::error::{Result, ensure, warn};
use crate::ops;
use crate::tensor::{Operand, Tensor};
use crate::train::{Context, FirstCall, Module, Scope, Visitor};

#[derive(Clone, Debug)]
pub(super) struct InputNorm {
    /// The name of the enclosing module, for errors.
    module_name: String,
    /// `MultiheadAttention` may have no norm, in which case `ln_out` is the input itself.
    norm: Option<Norm>,
    norm_output: NormOutput,
    /// The first backward pass that lacks the returned output's gradient.
    first_missing_gradient: FirstCall,
}

pub(super) struct InputNormOutputs<'a> {
    /// The input of the module's first linear, already cast for it.
    pub ln_out: Operand,
    /// `ln_out` in high precision, under [`NormOutput::Ungathered`]. The gathered form comes from the first linear.
    pub ln_out_return: Option<Tensor>,
    /// The epilogue for the module's last linear, which adds the residual.
    pub epilogue: Epilogue<'a>,
}

#[derive(Clone, Debug)]
pub(super) struct InputNormSaved {
    norm: Option<NormSaved>,
    /// `None` if the forward pass had no residual connection.
    residual_source: Option<ResidualSource>,
}

crate::impl_visit_tensors!(InputNormSaved { norm, residual_source: _ });

/// The gradients that reach the norm without going through the module's linears.
pub(super) struct BypassGradients {
    /// The gradient of the module's output, which is also that of its residual.
    grad_output: Tensor,
    grad_ln_out_return: Option<Tensor>,
}

impl InputNorm {
    /// Creates the parameters `layer_norm_weight` and `layer_norm_bias`, unless `settings` is `None`.
    pub fn new(
        module_name: &str,
        scope: &Scope,
        hidden_size: usize,
        settings: Option<NormSettings>,
        norm_output: NormOutput,
        parallel: &Parallel,
    ) -> Result<Self> {
        ensure!(
            settings.is_some() || norm_output == NormOutput::NotReturned,
            Config,
            module_name,
            "the norm output is {norm_output:?}, but the input has no norm"
        );
        let norm = match settings {
            Some(settings) => Some(settings.build(&scope.prefixed("layer_norm_"), hidden_size, parallel)?),
            None => None,
        };
        Ok(Self {
            module_name: module_name.to_owned(),
            norm,
            norm_output,
            first_missing_gradient: FirstCall::default(),
        })
    }

    pub fn module_name(&self) -> &str {
        &self.module_name
    }

    /// Normalises `input`, and casts the result for `first_linear`.
    pub fn forward<'a>(
        &self,
        cx: &Context,
        input: &Tensor,
        first_linear: &Linear,
        residual: Option<Residual<'a>>,
    ) -> Result<(InputNormOutputs<'a>, InputNormSaved)> {
        let residual_source = residual.map(|residual| residual.source);
        let returns_ln_out = self.norm_output == NormOutput::Ungathered;
        let mut quantizer = first_linear.input_quantizer(cx);
        if returns_ln_out || residual_source == Some(ResidualSource::NormOutput) {
            quantizer = quantizer.keeping_dense();
        }

        let (ln_out, norm_saved) = match &self.norm {
            Some(norm) => {
                let (ln_out, saved) = norm.forward_with(cx, input, &quantizer)?;
                (ln_out, Some(saved))
            }
            None => (input.into(), None),
        };

        let ln_out_return = if returns_ln_out { ln_out.dense().cloned() } else { None };
        let epilogue = match residual {
            Some(residual) => match residual.source {
                ResidualSource::Input => residual.epilogue(input),
                ResidualSource::NormOutput => residual.epilogue(&ln_out.clone().into_dense()?),
            },
            None => Epilogue::default(),
        };
        let saved = InputNormSaved { norm: norm_saved, residual_source };
        Ok((InputNormOutputs { ln_out, ln_out_return, epilogue }, saved))
    }

    /// Checks the gradients of the module's outputs, and splits them into those for its linears and those for
    /// [`Self::backward`].
    pub fn split_gradients(
        &self,
        saved: &InputNormSaved,
        gradients: OutputGradients,
    ) -> Result<(LinearGradients, BypassGradients)> {
        let name = &self.module_name;
        let OutputGradients {
            output: grad_output,
            bias: grad_bias,
            norm_output: grad_norm_output,
            is_norm_output_unused,
            balancing_loss,
        } = gradients;
        ensure!(
            balancing_loss.is_none(),
            Config,
            name,
            "a gradient came for a balancing loss, but there are no experts"
        );
        ensure!(
            grad_norm_output.is_none() || self.norm_output != NormOutput::NotReturned,
            Config,
            name,
            "a gradient came for the norm output, but none is returned"
        );
        ensure!(saved.norm.is_some() == self.norm.is_some(), State, name, "the saved value is another module's");
        let lacks_gradient = grad_norm_output.is_none() && !is_norm_output_unused;
        if self.norm_output != NormOutput::NotReturned && lacks_gradient && self.first_missing_gradient.take() {
            let advice = "give backward_with an OutputGradients::norm_output, or say unused_norm_output";
            warn(name, format_args!("the norm output was returned, but got no gradient; {advice}"));
        }

        // The first linear need not warn of the same.
        let mut for_linears =
            LinearGradients { bias: grad_bias, ..LinearGradients::new(&grad_output).unused_gathered_input() };
        let mut bypass = BypassGradients { grad_output, grad_ln_out_return: None };
        if self.norm_output.is_gathered() {
            // The first linear adds it to its dgrad, so that one collective reduces both.
            for_linears.gathered_input = grad_norm_output;
        } else {
            bypass.grad_ln_out_return = grad_norm_output;
        }
        Ok((for_linears, bypass))
    }

    /// Takes `gradients.input` from the gradient of `ln_out`, as the first linear gave it, to that of the module's
    /// input.
    pub fn backward(
        &self,
        cx: &Context,
        saved: InputNormSaved,
        mut gradients: InputGradients,
        bypass: BypassGradients,
    ) -> Result<InputGradients> {
        let BypassGradients { grad_output, grad_ln_out_return } = bypass;
        if let Some(grad_ln_out_return) = &grad_ln_out_return {
            gradients.input = self.add_to_grad_ln_out(cx, &gradients.input, grad_ln_out_return)?;
        }

        // A residual that was taken before the norm is added by the norm's backward kernel.
        let mut grad_residual = None;
        match saved.residual_source {
            Some(ResidualSource::Input) if self.norm.is_some() => grad_residual = Some(&grad_output),
            Some(_) => gradients.input = self.add_to_grad_ln_out(cx, &gradients.input, &grad_output)?,
            None => {}
        }

        if let Some((norm, norm_saved)) = self.norm.as_ref().zip(saved.norm) {
            gradients.input = norm.backward_with(cx, norm_saved, &gradients.input, grad_residual)?;
        }
        Ok(gradients)
    }

    fn add_to_grad_ln_out(&self, cx: &Context, grad_ln_out: &Tensor, addend: &Tensor) -> Result<Tensor> {
        let what = "the norm output's gradient";
        addend.check(&self.module_name, what, cx.device(), grad_ln_out.shape(), grad_ln_out.dtype())?;
        ops::add(grad_ln_out, addend)
    }
}

impl Module for InputNorm {
    fn visit(&self, visitor: &mut Visitor) {
        self.norm.visit(visitor);
    }
}
