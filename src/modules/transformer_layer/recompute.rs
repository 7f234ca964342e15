//! Activation recomputation (activation checkpointing) of a transformer layer or of its self-attention.

use crate::error::Result;
use crate::modules::{AttentionInputs, Outputs};
use crate::tensor::{Tensor, VisitTensors};
use crate::train::{Context, Module, Replay};

/// Which part of a [`TransformerLayer`](super::TransformerLayer) runs its forward pass again during backward, so that
/// its activations need not be saved. The results are bit for bit the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recompute {
    /// Nothing is recomputed: the layer saves every activation that backward needs.
    #[default]
    Nothing,
    /// Self-attention is recomputed, with its norm and projections.
    Attention,
    /// The whole layer is recomputed, so it saves only its input.
    Layer,
}

/// What a forward pass leaves for backward: its activations `S`, or the inputs from which to compute them again.
#[derive(Clone, Debug)]
pub(super) enum Recomputable<S> {
    Activations(S),
    Inputs(Box<SavedInputs>),
}

impl<S: VisitTensors> VisitTensors for Recomputable<S> {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        match self {
            Self::Activations(activations) => activations.visit_tensors(visit),
            Self::Inputs(inputs) => inputs.visit_tensors(visit),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct SavedInputs {
    /// Restores the recipe and the dropout masks of the first run.
    replay: Replay,
    input: Tensor,
    attention_inputs: AttentionInputs,
}

crate::impl_visit_tensors!(SavedInputs { input, replay: _, attention_inputs: _ });

impl<S> Recomputable<S> {
    /// Runs `forward`, which is the forward pass of `module`. If `should_recompute`, only its inputs are saved.
    pub fn run(
        cx: &Context,
        module: &impl Module,
        should_recompute: bool,
        input: &Tensor,
        attention_inputs: &AttentionInputs,
        forward: impl FnOnce() -> Result<(Outputs, S)>,
    ) -> Result<(Outputs, Self)> {
        let replay = if should_recompute { Replay::record(cx, module) } else { None };
        let (outputs, activations) = forward()?;
        let saved = match replay {
            Some(replay) => {
                let inputs = SavedInputs { replay, input: input.clone(), attention_inputs: attention_inputs.clone() };
                Self::Inputs(Box::new(inputs))
            }
            None => Self::Activations(activations),
        };
        Ok((outputs, saved))
    }

    /// The activations of `module`, from a second run of its `forward` if they were not saved.
    pub fn into_activations(
        self,
        cx: &Context,
        module: &impl Module,
        forward: impl FnOnce(&Context, &Tensor, &AttentionInputs) -> Result<(Outputs, S)>,
    ) -> Result<S> {
        match self {
            Self::Activations(activations) => Ok(activations),
            Self::Inputs(inputs) => {
                let SavedInputs { replay, input, attention_inputs } = *inputs;
                let (_, activations) = forward(&replay.context(cx, module)?, &input, &attention_inputs)?;
                Ok(activations)
            }
        }
    }
}
