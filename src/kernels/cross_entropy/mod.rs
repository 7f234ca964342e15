//! Softmax cross-entropy of each row, in f32. A target out of range, and not ignored, is a data error.

pub(super) mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// A row's largest logit, the sum of exponentials under that, the target's logit or zero, and padding to 16 bytes.
/// The first two stay apart, since their total loses the sum's digits when logits are large.
type Statistics = [f32; 4];

#[derive(Clone, Debug)]
pub struct Problem {
    pub logits: Tensor,
    pub targets: Tensor,
    /// The target that makes a row's loss zero. Its log-sum-exp is still computed.
    pub ignore_index: Option<i32>,
    /// The logits are a run of all the classes, which starts here.
    pub first_class: usize,
    pub classes: usize,
}

impl Problem {
    fn results(&self, device: &Device) -> Result<[Tensor; 3]> {
        let floats = |shape: &[usize]| Tensor::empty(device, shape, DType::F32);
        Ok([floats(self.targets.shape())?, floats(self.targets.shape())?, floats(&[self.logits.shape().rows(), 4])?])
    }
}

/// The loss and the log-sum-exp, shaped like the targets, and statistics for [`backward`].
pub fn forward(device: &Device, problem: &Problem) -> Result<[Tensor; 3]> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::forward(cpu, problem),
        Backend::Cuda(cuda) => cuda::forward(cuda, problem),
    }
}

/// [`forward`]'s results for all classes, from the `statistics` of each run of them, one run after another.
pub fn merge(device: &Device, problem: &Problem, statistics: &Tensor, runs: usize) -> Result<[Tensor; 3]> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::merge(cpu, problem, statistics),
        Backend::Cuda(cuda) => cuda::merge(cuda, problem, statistics, runs),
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
