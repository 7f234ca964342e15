//! An MLP beside the experts, and the learned weights that mix the two for each token.

use crate::error::Result;
use crate::kernels::routing::{self, Choices};
use crate::modules::{Linear, LinearSaved, Mlp, MlpSaved};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Context, Layer, Module, Visitor};

#[derive(Clone, Debug)]
pub(super) struct DenseBranch {
    pub mlp: Mlp,
    pub mix: Linear,
}

#[derive(Debug)]
pub(super) struct DenseBranchSaved {
    mlp: MlpSaved,
    mix: LinearSaved,
    choices: Choices,
    /// Of the experts and the MLP.
    outputs: [Tensor; 2],
    shares: Vec<Tensor>,
}

impl DenseBranch {
    pub fn forward(&self, cx: &Context, input: &Tensor, of_experts: Tensor) -> Result<(Tensor, DenseBranchSaved)> {
        let (dense, mlp) = self.mlp.forward(cx, input)?;
        let (logits, mix) = self.mix.forward(&cx.with_recipe(None)?, input)?;
        let choices = routing::choose(cx.device(), &logits, 1, false)?;
        let both = ops::cast(&choices.probabilities, input.dtype())?.reshape(logits.shape())?;
        let shares = ops::split(&both, both.shape().len() - 1, &[1, 1])?;
        let outputs = [of_experts, dense];
        let output = ops::add(&ops::multiply(&outputs[0], &shares[0])?, &ops::multiply(&outputs[1], &shares[1])?)?;
        Ok((output, DenseBranchSaved { mlp, mix, choices, outputs, shares }))
    }

    /// The gradients of the input and of the experts' output.
    pub fn backward(&self, cx: &Context, saved: DenseBranchSaved, gradient: &Tensor) -> Result<[Tensor; 2]> {
        let [experts, dense] =
            [0, 1].map(|index| ops::multiply_backward(&saved.outputs[index], &saved.shares[index], gradient));
        let (of_experts, of_first) = experts?;
        let (of_dense, of_second) = dense?;
        let of_both = ops::concatenate(&[of_first, of_second], gradient.shape().len() - 1)?;
        let of_logits =
            routing::choose_backward(cx.device(), &saved.choices, Some(&ops::cast(&of_both, DType::F32)?), None)?;
        let through_mix =
            self.mix.backward(cx, saved.mix, &ops::cast(&of_logits, gradient.dtype())?.reshape(of_both.shape())?)?;
        Ok([ops::add(&through_mix, &self.mlp.backward(cx, saved.mlp, &of_dense)?)?, of_experts])
    }
}

impl Module for DenseBranch {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.mlp, &self.mix).visit(visitor);
    }
}
