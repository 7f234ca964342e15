use super::Activation;
use super::formula::{Curve, Formula};
use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::cuda::{Words, are_aligned, words};
use crate::kernels::quantize::cuda::{emit_tiles, emit_with, over_tiles};
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::Tensor;

pub const FORMULA_WORDS: usize = 6;

impl Words for Activation {
    fn push(&self, all: &mut Vec<u64>) {
        let Formula { curve, gated, limit, offset } = (*self).into();
        let (curve, linear, cubic): (usize, f32, f32) = match curve {
            Curve::Swish { linear, cubic } => (0, linear, cubic),
            Curve::Erf => (1, 0.0, 0.0),
            Curve::Relu => (2, 0.0, 0.0),
            Curve::SquaredRelu => (3, 0.0, 0.0),
            Curve::Sigmoid => (4, 0.0, 0.0),
        };
        all.extend(words![gated, curve, linear, cubic, limit, offset]);
    }
}

/// The backward pass if there is a gradient.
pub fn run(
    cuda: Cuda<'_>,
    activation: Activation,
    input: &Tensor,
    gradient: Option<&Tensor>,
    emit: &Emit,
) -> Result<Emitted> {
    let output = activation.output_shape(input.shape())?;
    let shape = if gradient.is_some() { input.shape() } else { &output };
    let arguments = words![input, gradient, output.columns(), activation];
    let is_swish = matches!(Formula::from(activation).curve, Curve::Swish { .. });
    match activation.is_gated() && gradient.is_some() {
        true => emit_with(cuda, over_tiles("activation", "gated_backward", &output), shape, emit, arguments),
        false if is_swish && are_aligned(cuda, emit.dtype, [input].into_iter().chain(gradient)) => {
            emit_tiles(cuda, ("activation", "activation_aligned"), shape, emit, arguments)
        }
        false => emit_tiles(cuda, ("activation", "activation"), shape, emit, arguments),
    }
}
