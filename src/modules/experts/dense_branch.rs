//! A dense MLP that runs on every token next to the routed experts, as in DeepSpeed's residual MoE.
//!
//! A learned softmax over two logits gives each token one weight for the experts' output and one for the MLP's.

use crate::error::Result;
use crate::kernels::routing::{self, TopK, TopKRule};
use crate::modules::{Linear, LinearSaved, Mlp, MlpSaved};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Context, Layer, Module, Visitor};

#[derive(Clone, Debug)]
pub(super) struct DenseBranch {
    pub mlp: Mlp,
    /// Computes each token's two logits. Like the router, it never runs in FP8.
    pub mix: Linear,
}

#[derive(Clone, Debug)]
pub(super) struct DenseBranchSaved {
    mlp: MlpSaved,
    mix: LinearSaved,
    softmax: TopK,
    experts_output: Tensor,
    /// `[tokens.., 1]`
    experts_weight: Tensor,
    mlp_output: Tensor,
    /// `[tokens.., 1]`
    mlp_weight: Tensor,
}

crate::impl_visit_tensors!(DenseBranchSaved {
    mlp,
    mix,
    experts_output,
    experts_weight,
    mlp_output,
    mlp_weight,
    softmax: _,
});

pub(super) struct DenseBranchGradients {
    /// The part of the input's gradient that comes through the MLP and the mixing weights.
    pub input: Tensor,
    pub experts_output: Tensor,
}

impl DenseBranch {
    /// Returns the weighted sum of `experts_output` and the MLP's output.
    pub fn forward(&self, cx: &Context, input: &Tensor, experts_output: Tensor) -> Result<(Tensor, DenseBranchSaved)> {
        let (mlp_output, mlp_saved) = self.mlp.forward(cx, input)?;

        // The router's kernel serves as the softmax here, and its top-k choice goes unused.
        let (logits, mix_saved) = self.mix.forward(&cx.with_recipe(None)?, input)?;
        let softmax = routing::top_k(cx.device(), &logits, None, TopKRule::new(1))?;
        let weights = ops::cast(&softmax.probabilities, input.dtype())?.reshape(logits.shape())?;
        let last_axis = weights.shape().len() - 1;
        let [experts_weight, mlp_weight] =
            ops::split(&weights, last_axis, &[1, 1])?.try_into().expect("two sizes give two tensors");

        let weighted_experts = ops::multiply(&experts_output, &experts_weight)?;
        let weighted_mlp = ops::multiply(&mlp_output, &mlp_weight)?;
        let output = ops::add(&weighted_experts, &weighted_mlp)?;

        let saved = DenseBranchSaved {
            mlp: mlp_saved,
            mix: mix_saved,
            softmax,
            experts_output,
            experts_weight,
            mlp_output,
            mlp_weight,
        };
        Ok((output, saved))
    }

    pub fn backward(
        &self,
        cx: &Context,
        saved: DenseBranchSaved,
        grad_output: &Tensor,
    ) -> Result<DenseBranchGradients> {
        // The weighted sum.
        let (grad_experts_output, grad_experts_weight) =
            ops::multiply_backward(&saved.experts_output, &saved.experts_weight, grad_output)?;
        let (grad_mlp_output, grad_mlp_weight) =
            ops::multiply_backward(&saved.mlp_output, &saved.mlp_weight, grad_output)?;

        // The softmax, whose backward runs in f32.
        let last_axis = grad_output.shape().len() - 1;
        let grad_weights = ops::concatenate(&[grad_experts_weight, grad_mlp_weight], last_axis)?;
        let grad_probabilities = ops::cast(&grad_weights, DType::F32)?;
        let grad_logits = routing::top_k_backward(cx.device(), &saved.softmax, Some(&grad_probabilities), None)?;
        let grad_logits = ops::cast(&grad_logits, grad_output.dtype())?.reshape(grad_weights.shape())?;

        // The two modules that read the input.
        let grad_mix_input = self.mix.backward(cx, saved.mix, &grad_logits)?;
        let grad_mlp_input = self.mlp.backward(cx, saved.mlp, &grad_mlp_output)?;
        let grad_input = ops::add(&grad_mix_input, &grad_mlp_input)?;
        Ok(DenseBranchGradients { input: grad_input, experts_output: grad_experts_output })
    }
}

impl Module for DenseBranch {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.mlp, &self.mix).visit(visitor);
    }
}
