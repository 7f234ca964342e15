//! Softmax cross-entropy, optionally with the vocabulary sharded over ranks.

use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::kernels::cross_entropy::{self as kernel, Problem};
use crate::plan::{Cost, Workload, calls};
use crate::tensor::{DType, Tensor};
use crate::train::Context;

const NAME: &str = "CrossEntropy";
/// The size of the softmax statistics that the kernel keeps for each token.
pub(super) const STATISTICS_BYTES_PER_TOKEN: f64 = 16.0;

/// Computes the softmax cross-entropy of each token. The caller reduces it, for instance to a mean.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let logits = Tensor::zeros(&device, &[1, 8], DType::F32)?;
/// let targets = Tensor::from_slice(&device, &[1], &[3])?;
/// let (outputs, _) = CrossEntropy::new().forward(&cx, &logits, &targets)?;
/// assert!((outputs.loss.to_scalar()? - 8f32.ln()).abs() < 1e-6);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropy {
    pub(super) ignore_index: Option<i32>,
    label_smoothing: f32,
    z_loss: f32,
    vocabulary_parallel: Option<ShardedVocabulary>,
}

#[derive(Clone, Debug)]
struct ShardedVocabulary {
    /// The ranks that shard the classes.
    group: Group,
    /// The number of classes over all ranks.
    classes: usize,
}

/// The results of [`CrossEntropy::forward`]. Each tensor is f32, and shaped like the targets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CrossEntropyOutputs {
    /// Each token's loss, with any label smoothing and z-loss. It is zero for an ignored token.
    pub loss: Tensor,
    /// The log of the softmax's denominator. Ignored tokens have one too.
    pub log_sum_exp: Tensor,
}

/// What [`CrossEntropy`] saves for backward: the logits, the targets and each token's softmax statistics.
#[derive(Debug)]
pub struct CrossEntropySaved(Option<SavedForBackward>);

#[derive(Debug)]
struct SavedForBackward {
    problem: Problem,
    statistics: Tensor,
}

impl CrossEntropy {
    /// A loss on one rank that ignores no target.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives tokens with this target a loss of zero.
    pub fn ignore_index(self, ignore_index: i32) -> Self {
        Self { ignore_index: Some(ignore_index), ..self }
    }

    /// Mixes each target with the uniform distribution over all classes, which gets this share, as in PyTorch. It must
    /// be from 0 to 1. Default: 0.
    pub fn label_smoothing(self, label_smoothing: f32) -> Self {
        Self { label_smoothing, ..self }
    }

    /// Adds `coefficient` times the squared log-sum-exp to the loss of each token that is not ignored. That keeps the
    /// logits from drifting. It must be finite and not negative. Default: 0.
    pub fn z_loss(self, coefficient: f32) -> Self {
        Self { z_loss: coefficient, ..self }
    }

    /// Fails if a setting is out of range.
    pub(crate) fn check(&self) -> Result<()> {
        let &Self { label_smoothing, z_loss, .. } = self;
        let is_a_share = (0.0..=1.0).contains(&label_smoothing);
        ensure!(is_a_share, Config, NAME, "the label smoothing is {label_smoothing}; use 0 to 1");
        let is_a_weight = z_loss.is_finite() && z_loss >= 0.0;
        ensure!(is_a_weight, Config, NAME, "the z-loss coefficient is {z_loss}; use a finite number, at least 0");
        Ok(())
    }

    /// Shards the `classes` over the ranks of `group`.
    ///
    /// Each rank passes its [split](crate::comm::split) of the logits, as a column-parallel linear gives them, and the
    /// same targets. Every rank gets the full loss, at the price of an all-gather of 16 bytes per token and rank.
    pub fn vocabulary_parallel(self, group: Group, classes: usize) -> Self {
        Self { vocabulary_parallel: Some(ShardedVocabulary { group, classes }), ..self }
    }

    /// Estimates the memory and communication for all tokens of `workload`, with `classes` logits each. If the loss is
    /// vocabulary-parallel, the workload's ranks shard the classes.
    pub fn cost(&self, workload: &Workload, classes: usize) -> Result<Cost> {
        workload.check()?;
        self.check()?;
        let ranks = if self.vocabulary_parallel.is_some() { workload.ranks } else { 1 };
        let logits_bytes = workload.full_activation_bytes(classes.div_ceil(ranks) as f64);
        let statistics_bytes = STATISTICS_BYTES_PER_TOKEN * workload.tokens();
        let mut cost = Cost::from_activation_bytes(logits_bytes + statistics_bytes, logits_bytes);
        if ranks > 1 {
            cost.forward_traffic.all_gather = calls(1, statistics_bytes * ranks as f64);
        }
        Ok(cost)
    }

    /// Computes the loss of `logits`, which are `[tokens.., classes]`, for the `I32` `targets`, which are `[tokens..]`.
    pub fn forward(
        &self,
        cx: &Context,
        logits: &Tensor,
        targets: &Tensor,
    ) -> Result<(CrossEntropyOutputs, CrossEntropySaved)> {
        cx.attempt(NAME, || {
            self.check()?;
            let shape = logits.shape();
            logits.check_float(NAME, "the tensor of logits", cx.device())?;
            let has_classes = shape.last().is_some_and(|&classes| classes > 0);
            ensure!(has_classes, Shape, NAME, "the logits have shape {shape}, with no classes on the last axis");
            targets.check(NAME, "the tensor of targets", cx.device(), shape.leading(), DType::I32)?;

            let unsharded = || ShardedVocabulary { group: Group::default(), classes: shape.columns() };
            let ShardedVocabulary { group, classes } = self.vocabulary_parallel.clone().unwrap_or_else(unsharded);
            let local_classes = group.shard(classes);
            ensure!(
                shape.columns() == local_classes.len(),
                Shape,
                NAME,
                "the logits have shape {shape}; rank {}'s share of {classes} classes is {}",
                group.rank(),
                local_classes.len()
            );

            let problem = Problem {
                logits: logits.clone(),
                targets: targets.clone(),
                ignore_index: self.ignore_index,
                first_class: local_classes.start,
                total_classes: classes,
                label_smoothing: self.label_smoothing,
                z_loss: self.z_loss,
            };
            let mut outputs = kernel::forward(cx.device(), &problem)?;

            // Each rank has seen only its own classes. Their statistics together give the softmax over all of them.
            let ranks = group.size();
            if ranks > 1 {
                let gathered = cx.group(&group).all_gather(&outputs.statistics, 0, ranks * shape.rows())?.wait()?;
                outputs = kernel::merge(cx.device(), &problem, &gathered, ranks)?;
            }

            let kernel::Outputs { loss, log_sum_exp, statistics } = outputs;
            let saved = cx.saves().then_some(SavedForBackward { problem, statistics });
            Ok((CrossEntropyOutputs { loss, log_sum_exp }, CrossEntropySaved(saved)))
        })
    }

    /// Returns the logits' gradient, given the f32 gradients of the loss and, if it was used, of the log-sum-exp.
    ///
    /// If the caller has dropped the logits, their gradient takes over their memory.
    pub fn backward(
        &self,
        cx: &Context,
        saved: CrossEntropySaved,
        grad_loss: &Tensor,
        grad_log_sum_exp: Option<&Tensor>,
    ) -> Result<Tensor> {
        let CrossEntropySaved(saved) = saved;
        cx.attempt(NAME, || {
            let SavedForBackward { problem, statistics } = cx.unwrap_saved(NAME, saved)?;
            let shape = problem.targets.shape();
            grad_loss.check(NAME, "the gradient", cx.device(), shape, DType::F32)?;
            if let Some(grad_log_sum_exp) = grad_log_sum_exp {
                grad_log_sum_exp.check(NAME, "the gradient", cx.device(), shape, DType::F32)?;
            }
            kernel::backward(cx.device(), problem, &statistics, grad_loss, grad_log_sum_exp)
        })
    }
}
