//! `MoeWithSharedExpert`: routed experts, and one that every token goes through.

use super::Block;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::impl_module;
use crate::modules::{AttentionInputs, Linear, Mlp, Moe, setters};

/// Adds the output of a shared expert to that of a mixture of experts, as in DeepSeek-V3 and Qwen2-MoE.
#[derive(Clone, Debug)]
#[must_use]
pub struct MoeWithSharedExpert {
    moe: Moe,
    shared_expert: Mlp,
    gate: Option<Linear>,
}

impl_module!(MoeWithSharedExpert { moe, shared_expert, gate });

impl MoeWithSharedExpert {
    /// Several shared experts are one MLP of their summed size.
    pub fn new(moe: Moe, shared_expert: Mlp) -> Self {
        Self { moe, shared_expert, gate: None }
    }

    setters! {
        /// A [replicated](crate::modules::LinearBuilder::replicated) linear with one output, whose sigmoid weighs the
        /// shared expert for each token. Like a router, it never runs in FP8. Default: none.
        gate: Linear => gate;
    }

    /// The routed experts.
    pub fn moe(&self) -> &Moe {
        &self.moe
    }
}

impl Block for MoeWithSharedExpert {
    fn forward_on(&self, tape: &Tape, input: &Var, attention: &AttentionInputs) -> Result<Var> {
        let routed = self.moe.forward_on(tape, input, attention)?;
        let mut shared = self.shared_expert.forward_on(tape, input, attention)?;
        if let Some(gate) = &self.gate {
            shared = shared.multiply(tape.with_recipe(None)?.forward(gate, input)?.sigmoid()?)?;
        }
        routed.add(shared)
    }
}
