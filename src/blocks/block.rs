//! The `Block` trait, and the built-in modules as blocks.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::autograd::{FusedModule, Inputs, Tape, Var};
use crate::error::Result;
use crate::modules::{AttentionInputs, LayerNormMlp, Mlp, Moe, MultiheadAttention, TransformerLayer};
use crate::train::{Module, Recomputed};

/// A module that maps hidden states to hidden states on a [`Tape`], and so needs no backward pass of its own.
///
/// A `&dyn Block` converts to a `&dyn Any`, from which its own type can be had again.
pub trait Block: Module + Any {
    /// Runs the forward pass on `input`, which is `[tokens.., hidden_size]`.
    ///
    /// Hand `attention` to each self-attention module. It carries the masks and, in generation, the KV cache.
    fn forward_on(&self, tape: &Tape, input: &Var, attention: &AttentionInputs) -> Result<Var>;
}

/// The output of `module`, with its bias added if it returns that.
fn output_of(tape: &Tape, module: &impl FusedModule, inputs: Inputs<'_>) -> Result<Var> {
    let outputs = tape.forward_with(module, inputs)?;
    match outputs.bias {
        Some(bias) => outputs.output.add(bias),
        None => Ok(outputs.output),
    }
}

macro_rules! impl_block_with_attention {
    ($($module:ty),+) => {$(
        impl Block for $module {
            fn forward_on(&self, tape: &Tape, input: &Var, attention: &AttentionInputs) -> Result<Var> {
                output_of(tape, self, Inputs::new(input).attention(attention))
            }
        }
    )+};
}

macro_rules! impl_block_without_attention {
    ($($module:ty),+) => {$(
        impl Block for $module {
            fn forward_on(&self, tape: &Tape, input: &Var, _: &AttentionInputs) -> Result<Var> {
                output_of(tape, self, Inputs::new(input))
            }
        }
    )+};
}

impl_block_with_attention!(MultiheadAttention, TransformerLayer);
impl_block_without_attention!(LayerNormMlp, Mlp, Moe);

impl<B: Block + ?Sized> Block for Arc<B> {
    fn forward_on(&self, tape: &Tape, input: &Var, attention: &AttentionInputs) -> Result<Var> {
        B::forward_on(self, tape, input, attention)
    }
}

/// The blocks run one after another.
impl<B: Block> Block for Vec<B> {
    fn forward_on(&self, tape: &Tape, input: &Var, attention: &AttentionInputs) -> Result<Var> {
        self.iter().try_fold(input.clone(), |hidden_states, block| block.forward_on(tape, &hidden_states, attention))
    }
}

/// The block saves only its input. See [`Tape::recompute`].
impl<B: Block + Clone> Block for Recomputed<B> {
    fn forward_on(&self, tape: &Tape, input: &Var, attention: &AttentionInputs) -> Result<Var> {
        let Self(block) = self;
        let attention = attention.clone();
        let [output] = tape
            .recompute(block, [input], move |block, tape, [input]| Ok([block.forward_on(tape, &input, &attention)?]))?;
        Ok(output)
    }
}

impl fmt::Debug for dyn Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("parameters", &self.parameters().len()).finish_non_exhaustive()
    }
}
