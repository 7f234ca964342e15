//! The loss of a classifier or a language model.

use crate::error::{Result, ensure};
use crate::kernels::cross_entropy::{self as kernel, Problem};
use crate::tensor::{DType, Tensor};
use crate::train::Context;

const NAME: &str = "CrossEntropy";

/// Softmax cross-entropy per token, so that the caller chooses the reduction. Each rank needs whole rows of logits.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CrossEntropy {
    ignore_index: Option<i32>,
}

/// One f32 value of each kind per token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CrossEntropyOutputs {
    /// Zero for an ignored token.
    pub loss: Tensor,
    /// The log of the softmax's denominator, whose square is the z-loss. Ignored tokens have one too.
    pub log_sum_exp: Tensor,
}

/// What [`CrossEntropy`] keeps for backward: the logits and two numbers per token.
#[derive(Debug)]
pub struct CrossEntropySaved(Option<(Problem, Tensor)>);

impl CrossEntropy {
    /// A loss that ignores no target.
    pub fn new() -> Self {
        Self::default()
    }

    /// Tokens with this target have no loss.
    pub fn ignore_index(self, ignore_index: i32) -> Self {
        Self { ignore_index: Some(ignore_index) }
    }

    /// For `logits` of `[tokens.., classes]` and `I32` `targets` of `[tokens..]`.
    pub fn forward(
        &self,
        cx: &Context,
        logits: &Tensor,
        targets: &Tensor,
    ) -> Result<(CrossEntropyOutputs, CrossEntropySaved)> {
        cx.attempt(NAME, || {
            let shape = logits.shape();
            logits.check_float(NAME, "the tensor of logits", cx.device())?;
            ensure!(
                shape.last().is_some_and(|&classes| classes > 0),
                Shape,
                NAME,
                "the logits have shape {shape}, with no classes on the last axis"
            );
            targets.check(NAME, "the tensor of targets", cx.device(), shape.leading(), DType::I32)?;
            let problem = Problem { logits: logits.clone(), targets: targets.clone(), ignore_index: self.ignore_index };
            let [loss, log_sum_exp, statistics] = kernel::forward(cx.device(), &problem)?;
            Ok((
                CrossEntropyOutputs { loss, log_sum_exp },
                CrossEntropySaved(cx.saves().then_some((problem, statistics))),
            ))
        })
    }

    /// The logits' gradient, from the f32 gradients of the loss and, if it was used, of the log-sum-exp.
    pub fn backward(
        &self,
        cx: &Context,
        saved: CrossEntropySaved,
        loss: &Tensor,
        log_sum_exp: Option<&Tensor>,
    ) -> Result<Tensor> {
        cx.attempt(NAME, || {
            let (problem, statistics) = cx.restore(NAME, saved.0)?;
            for gradient in [Some(loss), log_sum_exp].into_iter().flatten() {
                gradient.check(NAME, "the gradient", cx.device(), problem.targets.shape(), DType::F32)?;
            }
            kernel::backward(cx.device(), &problem, &statistics, loss, log_sum_exp)
        })
    }
}
