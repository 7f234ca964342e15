//! What goes in and out of the composed modules beside their main tensor.

use super::{Epilogue, Routing};
use crate::error::{Result, ensure};
use crate::ops::Dropout;
use crate::tensor::Tensor;

/// Whether a module returns the output of its first norm.
///
/// If you use it, pass its gradient to [`OutputGradients::norm_output`]. The module cannot tell that you forgot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NormOutput {
    /// It does not.
    #[default]
    NotReturned,
    /// As the input is sharded. Its gradient is passed likewise.
    Ungathered,
    /// The whole sequence, from the one all-gather that the GEMM needs. Each rank passes its own contribution to the
    /// gradient, and they are summed, with or without sequence parallelism.
    Gathered,
}

/// The results of a forward pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outputs {
    /// The main result.
    pub output: Tensor,
    /// The last linear's bias, if that is returned instead of added.
    pub bias: Option<Tensor>,
    /// The first norm's output, if that is returned.
    pub norm_output: Option<Tensor>,
    /// In a layer with experts, that of this rank's tokens, with the balancing loss.
    pub routing: Option<Routing>,
}

impl Outputs {
    /// The output alone, which must be all there is.
    pub(super) fn only_output(self, operation: &str) -> Result<Tensor> {
        let alone = self.bias.is_none() && self.norm_output.is_none();
        ensure!(alone, Config, operation, "this module returns its bias or its norm's output; call forward_with");
        Ok(self.output)
    }
}

/// The gradients of [`Outputs`].
#[derive(Clone, Debug)]
#[must_use]
pub struct OutputGradients {
    pub(super) output: Tensor,
    pub(super) bias: Option<Tensor>,
    pub(super) norm_output: Option<Tensor>,
    pub(super) balancing_loss: Option<Tensor>,
}

impl OutputGradients {
    /// The main result's gradient.
    pub fn new(output: &Tensor) -> Self {
        Self { output: output.clone(), bias: None, norm_output: None, balancing_loss: None }
    }

    /// A returned bias's gradient from this rank's tokens. It is required unless the bias is frozen.
    pub fn bias(self, gradient: &Tensor) -> Self {
        Self { bias: Some(gradient.clone()), ..self }
    }

    /// The f32 scalar gradient of a layer's [balancing loss](Routing::balancing_loss), such as that loss's weight.
    pub fn balancing_loss(self, gradient: &Tensor) -> Self {
        Self { balancing_loss: Some(gradient.clone()), ..self }
    }

    /// A returned norm output's gradient, if that was used. All ranks must pass one, or none.
    pub fn norm_output(self, gradient: &Tensor) -> Self {
        Self { norm_output: Some(gradient.clone()), ..self }
    }
}

/// The results of a backward pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InputGradients {
    /// The main input's.
    pub input: Tensor,
    /// That of the tensor which an epilogue or a [`Residual`] accumulated.
    pub accumulated: Option<Tensor>,
    /// The encoder output's.
    pub encoder_output: Option<Tensor>,
    /// This rank's heads' contribution to the attention bias's.
    pub attention_bias: Option<Tensor>,
}

impl InputGradients {
    pub(super) fn of(input: Tensor) -> Self {
        Self { input, accumulated: None, encoder_output: None, attention_bias: None }
    }

    /// The input's gradient alone, which must be all there is.
    pub(super) fn only_input(self, operation: &str) -> Result<Tensor> {
        let alone = self.accumulated.is_none() && self.encoder_output.is_none() && self.attention_bias.is_none();
        ensure!(
            alone,
            Config,
            operation,
            "the forward pass had other inputs, whose gradients would be lost; call backward_with"
        );
        Ok(self.input)
    }
}

/// A skip connection around a module, fused into its last linear and its norm's backward.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Residual<'a> {
    pub(super) from_norm: bool,
    dropout: Option<&'a Dropout>,
    accumulate: Option<&'a Tensor>,
    unreduced: bool,
}

impl<'a> Residual<'a> {
    /// Adds the module's input.
    pub fn from_input() -> Self {
        Self { from_norm: false, dropout: None, accumulate: None, unreduced: false }
    }

    /// Adds the output of the module's norm, or its input if it has none.
    pub fn from_norm() -> Self {
        Self { from_norm: true, ..Self::from_input() }
    }

    /// Drops from the module's own result first.
    pub fn dropout(self, dropout: &'a Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// Adds a parallel branch to the module's own result, before the dropout.
    pub fn accumulate(self, branch: &'a Tensor) -> Self {
        Self { accumulate: Some(branch), unreduced: false, ..self }
    }

    /// Likewise for an [unreduced](Epilogue::unreduced) branch, which joins before the sum over ranks.
    pub fn accumulate_unreduced(self, branch: &'a Tensor) -> Self {
        Self { unreduced: true, ..self.accumulate(branch) }
    }

    pub(super) fn epilogue(self, skipped: Tensor) -> Epilogue<'a> {
        Epilogue {
            accumulate: self.accumulate.cloned(),
            accumulates_unreduced: self.unreduced,
            dropout: self.dropout,
            residual: Some(skipped),
            ..Epilogue::default()
        }
    }
}
