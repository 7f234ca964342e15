use super::Activation;
use super::formula::{Curve, Formula};
use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::cuda::{AfterEmit, Words, are_aligned, args, to_words, words};
use crate::kernels::quantize::cuda::{emit_tiles, emit_untiled, over_tiles};
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::Tensor;

pub const FORMULA_WORDS: usize = 6;

impl From<Activation> for args::Formula {
    fn from(activation: Activation) -> Self {
        let Formula { curve, gated, limit, offset } = activation.into();
        let mut formula = Self { gated: gated.into(), limit: limit.into(), offset: offset.into(), ..Self::default() };
        // The numbers are those of `enum Curve` in cuda/activation.cuh.
        formula.curve = match curve {
            Curve::Swish { .. } => 0,
            Curve::Erf => 1,
            Curve::Relu => 2,
            Curve::SquaredRelu => 3,
            Curve::Sigmoid => 4,
        };
        if let Curve::Swish { linear, cubic } = curve {
            formula.linear = linear.into();
            formula.cubic = cubic.into();
        }
        formula
    }
}

impl Words for Activation {
    fn push(&self, all: &mut Vec<u64>) {
        all.extend(to_words(&args::Formula::from(*self)));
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
        true => emit_untiled(cuda, over_tiles("activation", "gated_backward", &output), shape, emit, |emit| {
            AfterEmit(emit, arguments)
        }),
        false if is_swish && are_aligned(cuda, emit.dtype, [input].into_iter().chain(gradient)) => emit_tiles(
            cuda,
            over_tiles("activation", "activation_aligned", shape).for_aligned_bf16(),
            shape,
            emit,
            |emit| AfterEmit(emit, arguments),
        ),
        false => emit_tiles(cuda, over_tiles("activation", "activation", shape), shape, emit, |emit| {
            AfterEmit(emit, arguments)
        }),
    }
}
