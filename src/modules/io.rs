//! The optional inputs and outputs of the fused modules, and their gradients.

use super::{Epilogue, LinearOutputs, Routing};
use crate::error::{Result, ensure};
use crate::ops::Dropout;
use crate::tensor::Tensor;

/// Whether a module also returns the output of its first norm, like Transformer Engine's `return_layernorm_output`.
///
/// If you use that output, pass its gradient to [`OutputGradients::norm_output`]. If the loss does not depend on it,
/// say [`OutputGradients::unused_norm_output`]. The module warns once of a backward pass with neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NormOutput {
    /// The norm's output is not returned.
    #[default]
    NotReturned,
    /// It is returned sharded like the module's input. Its gradient must be sharded in the same way.
    Ungathered,
    /// It is returned for the whole sequence, from the all-gather that the GEMM needs anyway. Each rank passes its own
    /// contribution to the gradient, and the contributions are summed, with or without sequence parallelism.
    Gathered,
}

impl NormOutput {
    pub(super) fn is_gathered(self) -> bool {
        self == Self::Gathered
    }
}

/// The results of a module's `forward_with`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outputs {
    /// The module's main output.
    pub output: Tensor,
    /// The last linear's bias, if the module was built with `return_bias`. It has then not been added to the output.
    pub bias: Option<Tensor>,
    /// The first norm's output, if the module was built to [return it](NormOutput).
    pub norm_output: Option<Tensor>,
    /// In a layer with experts, how this rank's tokens were routed, and the load-balancing loss.
    pub routing: Option<Routing>,
}

impl Outputs {
    /// Joins the outputs of a module's linears with its norm's ungathered output, if that is returned.
    pub(crate) fn new(linear_outputs: LinearOutputs, ln_out_return: Option<Tensor>) -> Result<Self> {
        let LinearOutputs { output, bias, gathered_input } = linear_outputs;
        Ok(Self { output: output.into_dense()?, bias, norm_output: ln_out_return.or(gathered_input), routing: None })
    }

    /// The main output, or an error if that would lose a returned bias or norm output.
    pub(super) fn into_output(self, operation: &str) -> Result<Tensor> {
        let is_only_output = self.bias.is_none() && self.norm_output.is_none();
        ensure!(
            is_only_output,
            Config,
            operation,
            "this module returns its bias or its norm's output; call forward_with"
        );
        Ok(self.output)
    }
}

/// The gradients of [`Outputs`], which a module's `backward_with` takes.
#[derive(Clone, Debug)]
#[must_use]
pub struct OutputGradients {
    pub(crate) output: Tensor,
    pub(crate) bias: Option<Tensor>,
    pub(crate) norm_output: Option<Tensor>,
    /// Whether the caller has said that the norm output has no gradient.
    pub(crate) is_norm_output_unused: bool,
    pub(crate) balancing_loss: Option<Tensor>,
}

impl OutputGradients {
    /// Starts with the gradient of the main output.
    pub fn new(grad_output: &Tensor) -> Self {
        Self {
            output: grad_output.clone(),
            bias: None,
            norm_output: None,
            is_norm_output_unused: false,
            balancing_loss: None,
        }
    }

    /// Sets the gradient of a returned bias, summed over this rank's tokens. It is required unless the bias is frozen.
    pub fn bias(self, gradient: &Tensor) -> Self {
        Self { bias: Some(gradient.clone()), ..self }
    }

    /// Sets the gradient of a layer's [load-balancing loss](Routing::balancing_loss). It is an f32 scalar, usually the
    /// coefficient of that loss in the total. For a loss of your own, pass the gradient of the
    /// [probability sums](super::ExpertLoad::probability_sums) instead.
    pub fn balancing_loss(self, gradient: &Tensor) -> Self {
        Self { balancing_loss: Some(gradient.clone()), ..self }
    }

    /// Sets the gradient of a returned norm output, if that was used. Either all ranks pass one, or none does.
    pub fn norm_output(self, gradient: &Tensor) -> Self {
        Self { norm_output: Some(gradient.clone()), ..self }
    }

    /// Says that the loss does not depend on the returned norm output. Without this or its gradient, the module warns
    /// once.
    pub fn unused_norm_output(self) -> Self {
        Self { is_norm_output_unused: true, ..self }
    }
}

/// The gradients of a module's inputs, which its `backward_with` returns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InputGradients {
    /// The gradient of the main input.
    pub input: Tensor,
    /// The gradient of the tensor that was given to [`Epilogue::accumulate`] or [`Residual::accumulate`].
    pub accumulated: Option<Tensor>,
    /// The gradient of the encoder output that cross-attention read.
    pub encoder_output: Option<Tensor>,
    /// The contribution of this rank's heads to the gradient of the attention bias.
    pub attention_bias: Option<Tensor>,
}

impl InputGradients {
    /// The gradients of a module that had only its main input.
    pub(crate) fn from_grad_input(grad_input: Tensor) -> Self {
        Self { input: grad_input, accumulated: None, encoder_output: None, attention_bias: None }
    }

    /// The main input's gradient, or an error if that would lose the gradient of another input.
    pub(super) fn into_grad_input(self, operation: &str) -> Result<Tensor> {
        let is_only_input =
            self.accumulated.is_none() && self.encoder_output.is_none() && self.attention_bias.is_none();
        ensure!(
            is_only_input,
            Config,
            operation,
            "the forward pass had other inputs, whose gradients would be lost; call backward_with"
        );
        Ok(self.input)
    }
}

/// A residual connection around a module: `residual + dropout(module(input))`.
///
/// The add is fused into the module's last linear in the forward pass, and into its norm in the backward pass.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Residual<'a> {
    pub(super) source: ResidualSource,
    dropout: Option<&'a Dropout>,
    parallel_branch: Option<&'a Tensor>,
    /// Whether `parallel_branch` is a partial sum, which has yet to be reduced over the tensor-parallel ranks.
    is_branch_unreduced: bool,
}

/// The tensor that a residual connection adds to a module's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ResidualSource {
    Input,
    NormOutput,
}

impl<'a> Residual<'a> {
    /// Adds the module's input to its output.
    pub fn from_input() -> Self {
        Self { source: ResidualSource::Input, dropout: None, parallel_branch: None, is_branch_unreduced: false }
    }

    /// Adds the output of the module's norm to its output. A module without a norm adds its input.
    pub fn from_norm() -> Self {
        Self { source: ResidualSource::NormOutput, ..Self::from_input() }
    }

    /// Applies `dropout` to the module's output, before the residual is added.
    pub fn dropout(self, dropout: &'a Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// Adds the output of a parallel branch to the module's output, before the dropout.
    pub fn accumulate(self, branch: &'a Tensor) -> Self {
        Self { parallel_branch: Some(branch), is_branch_unreduced: false, ..self }
    }

    /// Like [`Self::accumulate`], for a branch that was left [unreduced](Epilogue::unreduced). It is added before the
    /// sum over the tensor-parallel ranks, so that both branches share one collective.
    pub fn accumulate_unreduced(self, branch: &'a Tensor) -> Self {
        Self { parallel_branch: Some(branch), is_branch_unreduced: true, ..self }
    }

    /// The epilogue with which the module's last linear adds `residual`.
    pub(crate) fn epilogue(self, residual: &Tensor) -> Epilogue<'a> {
        let mut epilogue = Epilogue::default().residual(residual);
        if let Some(dropout) = self.dropout {
            epilogue = epilogue.dropout(dropout);
        }
        match self.parallel_branch {
            Some(branch) if self.is_branch_unreduced => epilogue.accumulate_unreduced(branch),
            Some(branch) => epilogue.accumulate(branch),
            None => epilogue,
        }
    }
}
