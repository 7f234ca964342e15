//! The loss of a classifier or a language model.

use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::kernels::cross_entropy::{self as kernel, Problem};
use crate::plan::{Cost, Workload, calls};
use crate::tensor::{DType, Tensor};
use crate::train::Context;

const NAME: &str = "CrossEntropy";

/// Softmax cross-entropy per token, so that the caller chooses the reduction.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let (logits, targets) = (Tensor::zeros(&device, &[1, 8], DType::F32)?, Tensor::from_slice(&device, &[1], &[3])?);
/// let (outputs, _) = CrossEntropy::new().forward(&cx, &logits, &targets)?;
/// assert!((outputs.loss.to_scalar()? - 8f32.ln()).abs() < 1e-6);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropy {
    ignore_index: Option<i32>,
    /// The ranks that shard the classes, and how many of those there are.
    vocabulary: Option<(Group, usize)>,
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

/// What [`CrossEntropy`] keeps for backward: the logits and a few numbers per token.
#[derive(Debug)]
pub struct CrossEntropySaved(Option<(Problem, Tensor)>);

impl CrossEntropy {
    /// A loss that ignores no target.
    pub fn new() -> Self {
        Self::default()
    }

    /// Tokens with this target have no loss.
    pub fn ignore_index(self, ignore_index: i32) -> Self {
        Self { ignore_index: Some(ignore_index), ..self }
    }

    /// Each rank of `group` passes its [split](crate::comm::split) of the `classes` logits, as a column-parallel linear
    /// gives them, and the same targets. All get the whole loss, for an all-gather of 16 bytes per token and rank.
    pub fn vocabulary_parallel(self, group: Group, classes: usize) -> Self {
        Self { vocabulary: Some((group, classes)), ..self }
    }

    /// What it would need for all tokens and `classes` logits. If it is vocabulary-parallel, the workload's ranks
    /// shard those.
    pub fn cost(&self, workload: &Workload, classes: usize) -> Result<Cost> {
        workload.check()?;
        let ranks = if self.vocabulary.is_some() { workload.ranks } else { 1 };
        let logits = workload.whole(classes.div_ceil(ranks) as f64);
        let statistics = 16.0 * workload.tokens();
        let mut cost = Cost::of_activations(logits + statistics, logits);
        if ranks > 1 {
            cost.forward_traffic.all_gather = calls(1, statistics * ranks as f64);
        }
        Ok(cost)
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
            let (group, classes) = self.vocabulary.clone().unwrap_or((Group::default(), shape.columns()));
            let own = group.shard(classes);
            let ranks = group.size();
            let rows = shape.rows();
            let rank = group.rank();
            let share = own.len();
            ensure!(
                shape.columns() == share,
                Shape,
                NAME,
                "the logits have shape {shape}; rank {rank}'s share of {classes} classes is {share}"
            );
            let logits = logits.clone();
            let targets = targets.clone();
            let problem = Problem { logits, targets, ignore_index: self.ignore_index, first_class: own.start, classes };
            let mut results = kernel::forward(cx.device(), &problem)?;
            if ranks > 1 {
                let of_ranks = cx.group(&group).all_gather(&results[2], 0, ranks * rows)?.wait()?;
                results = kernel::merge(cx.device(), &problem, &of_ranks, ranks)?;
            }
            let [loss, log_sum_exp, statistics] = results;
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
