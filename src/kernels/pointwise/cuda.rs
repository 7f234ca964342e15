//! Launches `cuda/pointwise.cu`.

use super::{Function, MAX_OPERANDS, Unary};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::broadcast::BroadcastArray;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::kernel_argument;
use crate::tensor::Tensor;

kernel_argument! {
    struct Pointwise {
        operands: [BroadcastArray; MAX_OPERANDS],
        output: Array,
        rows: usize,
        columns: usize,
        function: i64,
        is_backward: bool,
        constants: [f32; 2],
        outcomes: [u32; 4],
    }
}

impl Function {
    /// Its value in CUDA's `enum Function`.
    fn number(self) -> i64 {
        match self {
            Self::Forward(unary) | Self::Backward(unary) => match unary {
                Unary::Tanh => 0,
                Unary::Sigmoid => 1,
                Unary::Exp => 2,
                Unary::Log => 3,
                Unary::Sqrt => 4,
                Unary::Rsqrt => 5,
                Unary::Abs => 6,
                Unary::Sin => 7,
                Unary::Cos => 8,
                Unary::Pow(_) => 9,
                Unary::AddScalar(_) => 10,
                Unary::Clamp { .. } => 11,
                Unary::SoftCap(_) => 12,
            },
            Self::Divide => 13,
            Self::DivisorGradient => 14,
            Self::Maximum => 15,
            Self::Minimum => 16,
            Self::GradientIfLarger => 17,
            Self::Compare(_) => 18,
            Self::Select => 19,
            Self::Copy => 20,
        }
    }

    fn constants(self) -> [f32; 2] {
        let (Self::Forward(unary) | Self::Backward(unary)) = self else { return [0.0; 2] };
        match unary {
            Unary::Pow(constant) | Unary::AddScalar(constant) => [constant, 0.0],
            Unary::Clamp { min, max } => [min, max],
            Unary::SoftCap(cap) => [cap, cap.recip()],
            _ => [0.0; 2],
        }
    }
}

pub fn apply(cuda: Cuda<'_>, function: Function, tensors: &[&Tensor], output: &Tensor) -> Result<()> {
    let elements = output.shape().elements();
    let mut operands = [BroadcastArray::default(); MAX_OPERANDS];
    // Each run covers some of the last axes, so the shortest divides the others.
    let mut columns = elements;
    for (operand, tensor) in operands.iter_mut().zip(tensors) {
        *operand = BroadcastArray::new(tensor, output.shape())?;
        columns = columns.min(operand.broadcast.run_length());
    }
    let rows = elements / columns;
    let arguments = Pointwise {
        operands,
        output: output.into(),
        rows,
        columns,
        function: function.number(),
        is_backward: matches!(function, Function::Backward(_)),
        constants: function.constants(),
        outcomes: if let Function::Compare(comparison) = function { comparison.outcomes() } else { [0; 4] },
    };
    cuda.launch(Launch::grid_stride("pointwise", "pointwise", rows * columns.div_ceil(4)), &arguments)
}
