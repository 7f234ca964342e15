//! Softmax cross-entropy of each row, in f32. A target out of range, and not ignored, is a data error.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

#[derive(Clone, Debug)]
pub struct Problem {
    pub logits: Tensor,
    pub targets: Tensor,
    /// The target that makes a row's loss zero. Its log-sum-exp is still computed.
    pub ignore_index: Option<i32>,
}

/// The loss and the log-sum-exp, shaped like the targets, and statistics for [`backward`].
pub fn forward(device: &Device, problem: &Problem) -> Result<[Tensor; 3]> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::forward(cpu, problem),
        Backend::Cuda(cuda) => cuda::forward(cuda, problem),
    }
}

/// The logits' gradient, from the f32 gradients of the loss and the log-sum-exp.
pub fn backward(
    device: &Device,
    problem: &Problem,
    statistics: &Tensor,
    loss: &Tensor,
    log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::backward(cpu, problem, statistics, loss, log_sum_exp),
        Backend::Cuda(cuda) => cuda::backward(cuda, problem, statistics, loss, log_sum_exp),
    }
}
