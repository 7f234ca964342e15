//! The softmax along an axis or its logarithm, and their gradients, computed in f32.

mod cpu;
mod cuda;

use super::axis::along_axis;
use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// What a softmax gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SoftmaxOutput {
    Probabilities,
    LogProbabilities,
}

/// A row that has a NaN or +∞, or nothing but -∞, becomes NaN throughout.
pub fn forward(device: &Device, kind: SoftmaxOutput, input: &Tensor, axis: usize) -> Result<Tensor> {
    if input.shape().elements() == 0 {
        return Ok(input.clone());
    }
    along_axis(axis, [input], |[input]| match device.backend() {
        Backend::Cpu(cpu) => cpu::forward(cpu, kind, input),
        Backend::Cuda(cuda) => cuda::forward(cuda, kind, input),
    })
}

/// The input's gradient, from the `output` of the forward pass.
pub fn backward(
    device: &Device,
    kind: SoftmaxOutput,
    output: &Tensor,
    grad_output: &Tensor,
    axis: usize,
) -> Result<Tensor> {
    if output.shape().elements() == 0 {
        return Ok(output.clone());
    }
    along_axis(axis, [output, grad_output], |[output, grad_output]| match device.backend() {
        Backend::Cpu(cpu) => cpu::backward(cpu, kind, output, grad_output),
        Backend::Cuda(cuda) => cuda::backward(cuda, kind, output, grad_output),
    })
}
