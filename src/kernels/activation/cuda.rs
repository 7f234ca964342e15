//! Launches `cuda/activation.cu` or `cuda/activation_aligned.cu`.

use super::Activation;
use super::formula::{Curve, Formula};
use crate::device::Cuda;
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array};
use crate::kernels::cuda::{are_aligned, kernel_argument};
use crate::kernels::quantize::cuda::{TILE, TileCounts, emit_aligned_tiles, emit_tiles, emit_untiled, over_tiles};
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{Shape, Tensor};

kernel_argument! {
    struct ActivationPass {
        emit: args::Emit,
        input: Array,
        grad_output: Array,
        width: usize,
        formula: args::Formula,
    }
}

impl From<Activation> for args::Formula {
    fn from(activation: Activation) -> Self {
        let Formula { curve, is_gated, limit, offset } = activation.into();
        let mut formula =
            Self { gated: is_gated.into(), limit: limit.into(), offset: offset.into(), ..Self::default() };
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

pub fn forward(cuda: Cuda<'_>, activation: Activation, input: &Tensor, shape: &Shape, emit: &Emit) -> Result<Emitted> {
    let arguments = |emit| ActivationPass {
        emit,
        input: input.into(),
        grad_output: Array::NONE,
        width: shape.columns(),
        formula: activation.into(),
    };
    if are_aligned(emit.dtype, [input]) && shape.columns().is_multiple_of(8) {
        let kernel = format!("activation_{}", emit.dtype);
        let tiles = TileCounts { inputs: 1 + usize::from(activation.is_gated()), results: 1 };
        return emit_aligned_tiles(
            cuda,
            over_tiles("activation_aligned", &kernel, shape),
            tiles,
            shape,
            emit,
            arguments,
        );
    }
    emit_tiles(cuda, over_tiles("activation", "activation", shape), shape, emit, arguments)
}

pub fn backward(
    cuda: Cuda<'_>,
    activation: Activation,
    input: &Tensor,
    grad_output: &Tensor,
    emit: &Emit,
) -> Result<Emitted> {
    let arguments = |emit| ActivationPass {
        emit,
        input: input.into(),
        grad_output: grad_output.into(),
        width: grad_output.shape().columns(),
        formula: activation.into(),
    };
    // If it is gated, a block writes one tile of the gate's gradient and one of the linear half's.
    let is_gated = activation.is_gated();
    let shape = grad_output.shape();
    let has_whole_tiles = shape.columns().is_multiple_of(TILE);
    if are_aligned(emit.dtype, [input, grad_output]) && (has_whole_tiles || !is_gated) {
        let kernel = format!("activation_{}", emit.dtype);
        let launch = over_tiles("activation_aligned", &kernel, shape);
        let results = 1 + usize::from(is_gated);
        let tiles = TileCounts { inputs: results + 1, results };
        return emit_aligned_tiles(cuda, launch, tiles, input.shape(), emit, arguments);
    }
    if is_gated {
        return emit_untiled(cuda, over_tiles("activation", "gated_backward", shape), input.shape(), emit, arguments);
    }
    emit_tiles(cuda, over_tiles("activation", "activation", shape), input.shape(), emit, arguments)
}
