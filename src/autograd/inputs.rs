//! The inputs of a module on a tape: the main one, and the optional ones that it fuses or attends to.

use super::Var;
use crate::error::{Result, error};
use crate::modules::{Activation, AttentionInputs, Epilogue, Residual};
use crate::ops::Dropout;

/// The inputs of [`Tape::forward_with`](super::Tape::forward_with). One that the module does not take is an error.
#[derive(Clone, Debug)]
#[must_use]
pub struct Inputs<'a> {
    pub(super) input: Var,
    attention: Option<AttentionInputs>,
    pub(super) attention_bias: Option<Var>,
    pub(super) encoder_output: Option<Var>,
    pub(super) residual: Option<Residual<'a>>,
    pub(super) accumulated: Option<Var>,
    activation: Option<Activation>,
    dropout: Option<&'a Dropout>,
}

/// The groups of optional inputs that a module may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OptionalInput {
    Attention,
    Residual,
    Epilogue,
}

impl<'a> Inputs<'a> {
    /// Starts with the main input.
    pub fn new(input: impl Into<Var>) -> Self {
        Self {
            input: input.into(),
            attention: None,
            attention_bias: None,
            encoder_output: None,
            residual: None,
            accumulated: None,
            activation: None,
            dropout: None,
        }
    }

    /// Gives attention its masks and its KV cache. Any tensor in them is a constant.
    pub fn attention(self, inputs: &AttentionInputs) -> Self {
        Self { attention: Some(inputs.clone()), ..self }
    }

    /// An [attention bias](AttentionInputs::bias) that gets a gradient, from this rank's heads.
    pub fn attention_bias(self, bias: impl Into<Var>) -> Self {
        Self { attention_bias: Some(bias.into()), ..self }
    }

    /// An [encoder output](AttentionInputs::encoder_output) that gets a gradient.
    pub fn encoder_output(self, encoder_output: impl Into<Var>) -> Self {
        Self { encoder_output: Some(encoder_output.into()), ..self }
    }

    /// Fuses a residual connection into a linear, an MLP or an attention module.
    pub fn residual(self, residual: Residual<'a>) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// Adds `branch` to the product of the module's last linear. In a `LayerNormMlp` or an attention module, it needs a
    /// [residual connection](Self::residual).
    pub fn accumulate(self, branch: impl Into<Var>) -> Self {
        Self { accumulated: Some(branch.into()), ..self }
    }

    /// Fuses an activation into the [epilogue](Epilogue) of a `Linear` or an `Mlp`.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Fuses dropout into the [epilogue](Epilogue) of a `Linear` or an `Mlp`.
    pub fn dropout(self, dropout: &'a Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// Fails if there is an optional input outside the groups that `module` takes.
    pub(super) fn check(&self, module: &str, taken: &[OptionalInput]) -> Result<()> {
        let has_attention = self.attention.is_some() || self.attention_bias.is_some() || self.encoder_output.is_some();
        let accumulates_alone = self.accumulated.is_some() && self.residual.is_none();
        for (is_given, group, what) in [
            (has_attention, OptionalInput::Attention, "attention inputs"),
            (self.residual.is_some(), OptionalInput::Residual, "residual connection"),
            (accumulates_alone, OptionalInput::Epilogue, "accumulated tensor without a residual connection"),
            (self.activation.is_some(), OptionalInput::Epilogue, "activation"),
            (self.dropout.is_some(), OptionalInput::Epilogue, "dropout"),
        ] {
            if is_given && !taken.contains(&group) {
                return Err(error!(Config, module, "this module takes no {what}"));
            }
        }
        Ok(())
    }

    pub(super) fn attention_inputs(&self) -> AttentionInputs {
        let mut inputs = self.attention.clone().unwrap_or_default();
        if let Some(bias) = &self.attention_bias {
            inputs = inputs.bias(bias.value());
        }
        if let Some(encoder_output) = &self.encoder_output {
            inputs = inputs.encoder_output(encoder_output.value());
        }
        inputs
    }

    /// The residual connection, with the accumulated tensor.
    pub(super) fn whole_residual(&self) -> Option<Residual<'_>> {
        let residual = self.residual?;
        Some(self.accumulated.as_ref().map_or(residual, |branch| residual.accumulate(branch.value())))
    }

    pub(super) fn epilogue(&self) -> Epilogue<'a> {
        let mut epilogue = self.residual.map(|residual| residual.epilogue(self.input.value())).unwrap_or_default();
        if let Some(branch) = &self.accumulated {
            epilogue = epilogue.accumulate(branch.value());
        }
        if let Some(activation) = self.activation {
            epilogue = epilogue.activation(activation);
        }
        if let Some(dropout) = self.dropout {
            epilogue = epilogue.dropout(dropout);
        }
        epilogue
    }
}

impl<V: Into<Var>> From<V> for Inputs<'_> {
    fn from(input: V) -> Self {
        Self::new(input)
    }
}
