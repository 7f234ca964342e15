//! Activation functions and their gradients, computed in f32.

mod cpu;
mod cuda;
mod formula;

use crate::device::{Backend, Device};
use crate::error::{Result, ensure};
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{Shape, Tensor};

/// A nonlinearity. A gated one halves the last axis: it maps `[a | u]` to `f(a) * u`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// GELU in its tanh form.
    #[default]
    Gelu,
    /// GELU with the exact normal distribution.
    GeluErf,
    /// `x * sigmoid(1.702 * x)`
    QGelu,
    /// `max(x, 0)`
    Relu,
    /// `max(x, 0)²`
    SRelu,
    /// `x * sigmoid(x)`
    Silu,
    /// Gated by [`Self::Gelu`].
    GeGlu,
    /// Gated by [`Self::GeluErf`].
    GeGluErf,
    /// Gated by [`Self::QGelu`].
    QGeGlu,
    /// Gated by [`Self::Relu`].
    ReGlu,
    /// Gated by [`Self::SRelu`].
    SReGlu,
    /// Gated by [`Self::Silu`].
    SwiGlu,
    /// Gated by the sigmoid.
    Glu,
    /// `a * sigmoid(alpha * a) * (u + offset)`, with `a` capped at `limit` and `u` clamped to `±limit` first.
    ClampedSwiGlu {
        /// Where the inputs are clamped.
        limit: f32,
        /// The sigmoid's steepness.
        alpha: f32,
        /// Added to the linear half.
        offset: f32,
    },
}

impl Activation {
    /// [`Self::ClampedSwiGlu`] as GPT-OSS uses it.
    pub const CLAMPED_SWIGLU: Self = Self::ClampedSwiGlu { limit: 7.0, alpha: 1.702, offset: 1.0 };

    /// Whether the input is twice as wide as the output.
    pub fn is_gated(self) -> bool {
        !matches!(self, Self::Gelu | Self::GeluErf | Self::QGelu | Self::Relu | Self::SRelu | Self::Silu)
    }

    pub(crate) fn check(self, operation: &str) -> Result<()> {
        if let Self::ClampedSwiGlu { limit, alpha, offset } = self {
            let is_valid = limit > 0.0 && alpha.is_finite() && offset.is_finite();
            ensure!(is_valid, Config, operation, "{self:?} needs a positive limit, and a finite alpha and offset");
        }
        Ok(())
    }

    pub(crate) fn output_shape(self, input: &Shape) -> Result<Shape> {
        self.check("activation")?;
        if !self.is_gated() {
            return Ok(*input);
        }
        ensure!(
            input.columns().is_multiple_of(2),
            Shape,
            "activation",
            "{self:?} halves the last axis, which is odd in shape {input}"
        );
        input.with_columns(input.columns() / 2)
    }
}

pub fn forward(device: &Device, activation: Activation, input: &Tensor, emit: &Emit) -> Result<Emitted> {
    let shape = activation.output_shape(input.shape())?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::forward(cpu, activation, input, &shape, emit),
        Backend::Cuda(cuda) => cuda::forward(cuda, activation, input, &shape, emit),
    }
}

/// The input's gradient.
pub fn backward(
    device: &Device,
    activation: Activation,
    input: &Tensor,
    grad_output: &Tensor,
    emit: &Emit,
) -> Result<Emitted> {
    grad_output.check("activation", "the gradient", device, &activation.output_shape(input.shape())?, input.dtype())?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::backward(cpu, activation, input, grad_output, emit),
        Backend::Cuda(cuda) => cuda::backward(cuda, activation, input, grad_output, emit),
    }
}
