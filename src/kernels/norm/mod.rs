//! Normalisation of each row, in f32.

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

#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub kind: Normalization,
    pub epsilon: f32,
    pub gamma: Option<&'a Tensor>,
    /// The factor is `1 + gamma`.
    pub zero_centered: bool,
}

impl Norm<'_> {
    /// What the sum of squares is divided by.
    fn divisor(self, columns: usize) -> f32 {
        if self.kind == Normalization::L2 { 1.0 } else { columns as f32 }
    }
}

/// The output, and the statistics that only [`backward`] of the same back end can read.
pub fn forward(
    device: &Device,
    norm: Norm<'_>,
    input: &Tensor,
    beta: Option<&Tensor>,
    emit: &Emit,
) -> Result<(Emitted, Tensor)> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::forward(cpu, norm, input, beta, emit),
        Backend::Cuda(cuda) => cuda::forward(cuda, norm, input, beta, emit),
    }
}

pub struct Gradients {
    pub input: Tensor,
    /// The f32 partial sums of gamma's and then of beta's. Those of a parameter that the norm lacks mean nothing.
    pub parameters: Vec<Tensor>,
}

/// `skipped` is a gradient that reaches the input past the norm, and is added to the norm's rounded one.
pub fn backward(
    device: &Device,
    norm: Norm<'_>,
    [input, statistics, gradient]: [&Tensor; 3],
    skipped: Option<&Tensor>,
) -> Result<Gradients> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::backward(cpu, norm, [input, statistics, gradient], skipped),
        Backend::Cuda(cuda) => cuda::backward(cuda, norm, [input, statistics, gradient], skipped),
    }
}
