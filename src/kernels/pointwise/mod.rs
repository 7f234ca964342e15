//! A table of functions of up to three tensors, applied element by element. Operands broadcast as in NumPy.
//!
//! Floats are computed in f32. Sums and products, whose results may be cast to FP8, are in `elementwise`.

mod cpu;
mod cuda;

use std::cmp::Ordering;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Shape, Tensor};

const MAX_OPERANDS: usize = 3;

/// A function of one float.
#[derive(Clone, Copy, Debug)]
pub enum Unary {
    Tanh,
    Sigmoid,
    Exp,
    Log,
    Sqrt,
    Rsqrt,
    Abs,
    Sin,
    Cos,
    /// The exponent is finite.
    Pow(f32),
    AddScalar(f32),
    Clamp {
        min: f32,
        max: f32,
    },
    /// `cap * tanh(x / cap)`, for a cap whose inverse is finite.
    SoftCap(f32),
}

/// What [`compare`](crate::ops::compare) asks of two elements. If either is NaN, only `NotEqual` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    /// `a < b`
    Less,
    /// `a <= b`
    LessOrEqual,
    /// `a == b`
    Equal,
    /// `a != b`
    NotEqual,
    /// `a >= b`
    GreaterOrEqual,
    /// `a > b`
    Greater,
}

impl Comparison {
    /// One or zero for each case: `a` is less, equal, greater, or neither.
    fn outcomes(self) -> [u32; 4] {
        use Ordering::*;
        [Some(Less), Some(Equal), Some(Greater), None].map(|order| {
            u32::from(match self {
                Self::Less => order == Some(Less),
                Self::LessOrEqual => matches!(order, Some(Less | Equal)),
                Self::Equal => order == Some(Equal),
                Self::NotEqual => order != Some(Equal),
                Self::GreaterOrEqual => matches!(order, Some(Greater | Equal)),
                Self::Greater => order == Some(Greater),
            })
        })
    }
}

/// What is computed, and of which operands.
#[derive(Clone, Copy, Debug)]
pub enum Function {
    /// Of `[input]`.
    Forward(Unary),
    /// The input's gradient, of `[input, grad_output]`.
    Backward(Unary),
    /// Of `[a, b]`.
    Divide,
    /// The gradient of `b` in `a / b`, of `[a, b, grad_output]`.
    DivisorGradient,
    /// Of `[a, b]`. It is NaN if either is.
    Maximum,
    /// Of `[a, b]`. It is NaN if either is.
    Minimum,
    /// Of `[a, b, grad_output]`: zero if `a < b`, half the gradient if they are equal, and otherwise all of it.
    GradientIfLarger,
    /// A `Bool`, of `[a, b]`, which are floats or `I32`.
    Compare(Comparison),
    /// Of `[condition, on_true, on_false]`. The last two have any one type.
    Select,
    /// Of `[input]`, which has any type.
    Copy,
}

/// `function` of `operands`, which must broadcast to `shape`, as a tensor of `dtype`.
pub fn apply(device: &Device, function: Function, operands: &[&Tensor], shape: &Shape, dtype: DType) -> Result<Tensor> {
    let mut output = Tensor::empty(device, shape, dtype)?;
    if shape.elements() == 0 {
        return Ok(output);
    }
    match device.backend() {
        Backend::Cpu(cpu) => cpu::apply(cpu, function, operands, &mut output)?,
        Backend::Cuda(cuda) => cuda::apply(cuda, function, operands, &output)?,
    }
    Ok(output)
}
