use super::Activation;
use super::formula::{Curve, Formula};
use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::kernels::quantize::cuda::{emit_tiles, emit_with, over_tiles};
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::Tensor;

/// The backward pass if there is a gradient.
pub fn run(
    cuda: Cuda<'_>,
    activation: Activation,
    input: &Tensor,
    gradient: Option<&Tensor>,
    emit: &Emit,
) -> Result<Emitted> {
    let (Formula { curve, gated, limit, offset }, output) =
        (activation.into(), activation.output_shape(input.shape())?);
    let (curve, linear, cubic): (usize, _, _) = match curve {
        Curve::Swish { linear, cubic } => (0, linear, cubic),
        Curve::Erf => (1, 0.0, 0.0),
        Curve::Relu => (2, 0.0, 0.0),
        Curve::SquaredRelu => (3, 0.0, 0.0),
        Curve::Sigmoid => (4, 0.0, 0.0),
    };
    let shape = if gradient.is_some() { input.shape() } else { &output };
    let arguments = words![input, gradient, output.columns(), gated, curve, linear, cubic, limit, offset];
    match gated && gradient.is_some() {
        true => emit_with(cuda, over_tiles("activation", "gated_backward", &output), shape, emit, arguments),
        false => emit_tiles(cuda, ("activation", "activation"), shape, emit, arguments),
    }
}
