//! LayerNorm, RMSNorm and L2 normalisation of each row, computed in f32.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::Tensor;

/// What a norm divides by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Normalization {
    /// The standard deviation, after subtracting the mean. It has a weight and a bias.
    #[default]
    Layer,
    /// The root mean square. It has a weight.
    Rms,
    /// The Euclidean length. It has no parameters.
    L2,
}

/// What both passes need to know of a norm.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub kind: Normalization,
    pub epsilon: f32,
    pub gamma: Option<&'a Tensor>,
    /// Whether rows are multiplied by `1 + gamma`, as with TE's `zero_centered_gamma`.
    pub is_zero_centered: bool,
}

impl Norm<'_> {
    /// What the sum of squares is divided by.
    fn divisor(self, columns: usize) -> f32 {
        if self.kind == Normalization::L2 { 1.0 } else { columns as f32 }
    }
}

/// The results of [`forward`].
pub struct ForwardOutputs {
    pub emitted: Emitted,
    /// Each row's statistics, which only [`backward`] of the same back end can read.
    pub statistics: Tensor,
}

/// Normalises each row of `input`.
pub fn forward(
    device: &Device,
    norm: Norm<'_>,
    input: &Tensor,
    beta: Option<&Tensor>,
    emit: &Emit,
) -> Result<ForwardOutputs> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::forward(cpu, norm, input, beta, emit),
        Backend::Cuda(cuda) => cuda::forward(cuda, norm, input, beta, emit),
    }
}

/// The results of [`backward`].
pub struct Gradients {
    pub input: Tensor,
    /// The gradients of gamma and of beta, as f32 partial sums for `elementwise::accumulate`. That of a parameter which
    /// the norm lacks holds no meaningful values.
    pub partial_dgamma: Tensor,
    pub partial_dbeta: Tensor,
}

/// `grad_residual` is a gradient that bypassed the norm. It is added after the norm's own has been rounded.
pub fn backward(
    device: &Device,
    norm: Norm<'_>,
    input: &Tensor,
    statistics: &Tensor,
    grad_output: &Tensor,
    grad_residual: Option<&Tensor>,
) -> Result<Gradients> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::backward(cpu, norm, input, statistics, grad_output, grad_residual),
        Backend::Cuda(cuda) => cuda::backward(cuda, norm, input, statistics, grad_output, grad_residual),
    }
}
