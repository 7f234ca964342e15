//! Launches `cuda/activation.cu`.

use super::Activation;
use super::formula::{Curve, Formula};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array};
use crate::kernels::cuda::{are_aligned, kernel_argument};
use crate::kernels::quantize::cuda::{emit_tiles, emit_untiled, over_tiles};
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
    let launch = tile_launch(cuda, activation, [input], shape, emit);
    emit_tiles(cuda, launch, shape, emit, |emit| ActivationPass {
        emit,
        input: input.into(),
        grad_output: Array::NONE,
        width: shape.columns(),
        formula: activation.into(),
    })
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
    if activation.is_gated() {
        // A block writes one tile of the gate's gradient and one of the linear half's.
        let launch = over_tiles("activation", "gated_backward", grad_output.shape());
        return emit_untiled(cuda, launch, input.shape(), emit, arguments);
    }
    let launch = tile_launch(cuda, activation, [input, grad_output], input.shape(), emit);
    emit_tiles(cuda, launch, input.shape(), emit, arguments)
}

/// The kernel for aligned bf16 if it can take this activation of these `inputs`, and otherwise the general one.
fn tile_launch<'a>(
    cuda: Cuda<'_>,
    activation: Activation,
    inputs: impl IntoIterator<Item = &'a Tensor>,
    output_shape: &Shape,
    emit: &Emit,
) -> Launch<'static> {
    let is_swish = matches!(Formula::from(activation).curve, Curve::Swish { .. });
    if is_swish && are_aligned(cuda, emit.dtype, inputs) {
        over_tiles("activation", "activation_aligned", output_shape).for_aligned_bf16()
    } else {
        over_tiles("activation", "activation", output_shape)
    }
}
