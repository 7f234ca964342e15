//! The softmax along an axis, and its logarithm. Each backward takes the output, not the input.

use crate::error::Result;
use crate::kernels::softmax::{self as kernel, SoftmaxOutput};
use crate::tensor::Tensor;

fn forward(name: &str, kind: SoftmaxOutput, input: &Tensor, axis: usize) -> Result<Tensor> {
    input.check_float(name, "the input", input.device())?;
    input.shape().size_of(name, axis)?;
    kernel::forward(input.device(), kind, input, axis)
}

fn backward(name: &str, kind: SoftmaxOutput, output: &Tensor, gradient: &Tensor, axis: usize) -> Result<Tensor> {
    output.check_float(name, "the output", output.device())?;
    output.shape().size_of(name, axis)?;
    gradient.check(name, "the gradient", output.device(), output.shape(), output.dtype())?;
    kernel::backward(output.device(), kind, output, gradient, axis)
}

/// `exp(input)`, divided by its sum along `axis`.
///
/// An element of -∞ gets zero. As in PyTorch, a row with nothing else, or with a NaN or +∞, is NaN throughout.
pub fn softmax(input: &Tensor, axis: usize) -> Result<Tensor> {
    forward("softmax", SoftmaxOutput::Probabilities, input, axis)
}

/// The gradient of [`softmax`]'s input, from its `output`.
pub fn softmax_backward(output: &Tensor, gradient: &Tensor, axis: usize) -> Result<Tensor> {
    backward("softmax", SoftmaxOutput::Probabilities, output, gradient, axis)
}

/// The logarithm of [`softmax`], which stays finite where that would round to zero.
pub fn log_softmax(input: &Tensor, axis: usize) -> Result<Tensor> {
    forward("log_softmax", SoftmaxOutput::LogProbabilities, input, axis)
}

/// The gradient of [`log_softmax`]'s input, from its `output`.
pub fn log_softmax_backward(output: &Tensor, gradient: &Tensor, axis: usize) -> Result<Tensor> {
    backward("log_softmax", SoftmaxOutput::LogProbabilities, output, gradient, axis)
}
