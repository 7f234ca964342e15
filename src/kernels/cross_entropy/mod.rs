//! Softmax cross-entropy of each row, in f32. A target out of range, and not ignored, is a data error.
//!
//! With label smoothing `e` and a z-loss `z`, a row's loss is
//! `log_sum_exp - (1 - e) * target_logit - e * mean_logit + z * log_sum_exp²`.
//!
//! Under vocabulary parallelism each rank runs [`forward`] on its shard of the classes, and [`merge`] combines them.

pub(super) mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// The floats that are saved for each row: its largest logit, the sum of `exp(logit - largest)`, the target's logit
/// (zero if another shard has it), and this shard's part of the mean logit (zero without label smoothing).
///
/// The first two stay apart, since a log-sum-exp loses the sum's digits when logits are large.
const STATISTICS_PER_ROW: usize = 4;

/// The inputs of both passes.
#[derive(Clone, Debug)]
pub struct Problem {
    /// `[.., classes of this shard]`
    pub logits: Tensor,
    /// An `I32` for each row of the logits.
    pub targets: Tensor,
    /// The target that makes a row's loss zero. Its log-sum-exp is still computed.
    pub ignore_index: Option<i32>,
    /// The class of the logits' first column.
    pub first_class: usize,
    /// The number of classes in all shards.
    pub total_classes: usize,
    /// The share of the target's probability that is spread evenly over all classes.
    pub label_smoothing: f32,
    /// What the squared log-sum-exp is multiplied by.
    pub z_loss: f32,
}

/// The f32 results of the forward pass.
pub struct Outputs {
    pub loss: Tensor,
    pub log_sum_exp: Tensor,
    /// `[rows, STATISTICS_PER_ROW]`
    pub statistics: Tensor,
}

impl Outputs {
    fn allocate(device: &Device, problem: &Problem) -> Result<Self> {
        let floats = |shape: &[usize]| Tensor::empty(device, shape, DType::F32);
        Ok(Self {
            loss: floats(problem.targets.shape())?,
            log_sum_exp: floats(problem.targets.shape())?,
            statistics: floats(&[problem.logits.shape().rows(), STATISTICS_PER_ROW])?,
        })
    }
}

/// The loss and the log-sum-exp, shaped like the targets, and statistics for [`backward`].
pub fn forward(device: &Device, problem: &Problem) -> Result<Outputs> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::forward(cpu, problem),
        Backend::Cuda(cuda) => cuda::forward(cuda, problem),
    }
}

/// [`forward`]'s results for all classes, from every shard's statistics, concatenated by rows.
pub fn merge(device: &Device, problem: &Problem, shard_statistics: &Tensor, shards: usize) -> Result<Outputs> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::merge(cpu, problem, shard_statistics),
        Backend::Cuda(cuda) => cuda::merge(cuda, problem, shard_statistics, shards),
    }
}

/// The logits' gradient, from the f32 gradients of the loss and the log-sum-exp.
///
/// If nothing else holds the logits, it is written over them.
pub fn backward(
    device: &Device,
    problem: Problem,
    statistics: &Tensor,
    grad_loss: &Tensor,
    grad_log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::backward(cpu, problem, statistics, grad_loss, grad_log_sum_exp),
        Backend::Cuda(cuda) => cuda::backward(cuda, problem, statistics, grad_loss, grad_log_sum_exp),
    }
}
