//! Quotients, extremes, comparisons and choices, element by element. Operands broadcast as in NumPy.

use crate::error::{Result, ensure};
use crate::kernels::elementwise::{self, broadcast_shape};
use crate::kernels::pointwise::{self, Comparison, Function};
use crate::tensor::{DType, Shape, Tensor};

/// Checks that `a` and `b` are floats of one dtype and device, and returns the shape that they broadcast to.
pub(super) fn check_operands(name: &str, a: &Tensor, b: &Tensor) -> Result<Shape> {
    a.check_float(name, "the first operand", a.device())?;
    b.check(name, "the second operand", a.device(), b.shape(), a.dtype())?;
    broadcast_shape(name, a.shape(), b.shape())
}

/// The same for a backward pass, whose `gradient` must have that shape.
pub(super) fn check_gradient(name: &str, a: &Tensor, b: &Tensor, gradient: &Tensor) -> Result<()> {
    gradient.check(name, "the gradient", a.device(), &check_operands(name, a, b)?, a.dtype())
}

fn binary(name: &str, function: Function, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    pointwise::apply(a.device(), function, &[a, b], &check_operands(name, a, b)?, a.dtype())
}

/// The gradient of an operand of `shape`: `function` of `operands`, summed over the axes that it was repeated along.
fn operand_gradient(function: Function, operands: &[&Tensor], gradient: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let device = gradient.device();
    // Terms that are summed stay in f32, so that the result is rounded only once.
    let terms_dtype = if gradient.shape()[..] == *shape { gradient.dtype() } else { DType::F32 };
    let terms = pointwise::apply(device, function, operands, gradient.shape(), terms_dtype)?;
    elementwise::sum_to(device, &terms, shape, gradient.dtype())
}

/// `a / b`
pub fn divide(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary("divide", Function::Divide, a, b)
}

/// The gradients of [`divide`]'s operands.
pub fn divide_backward(a: &Tensor, b: &Tensor, gradient: &Tensor) -> Result<(Tensor, Tensor)> {
    check_gradient("divide", a, b, gradient)?;
    Ok((
        operand_gradient(Function::Divide, &[gradient, b], gradient, a.shape())?,
        operand_gradient(Function::DivisorGradient, &[a, b, gradient], gradient, b.shape())?,
    ))
}

/// The larger of `a` and `b`, or NaN if either is.
pub fn maximum(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary("maximum", Function::Maximum, a, b)
}

/// The gradients of [`maximum`]'s operands. In a tie, each gets half.
pub fn maximum_backward(a: &Tensor, b: &Tensor, gradient: &Tensor) -> Result<(Tensor, Tensor)> {
    check_gradient("maximum", a, b, gradient)?;
    Ok((
        operand_gradient(Function::GradientIfLarger, &[a, b, gradient], gradient, a.shape())?,
        operand_gradient(Function::GradientIfLarger, &[b, a, gradient], gradient, b.shape())?,
    ))
}

/// The smaller of `a` and `b`, or NaN if either is.
pub fn minimum(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary("minimum", Function::Minimum, a, b)
}

/// The gradients of [`minimum`]'s operands. In a tie, each gets half.
pub fn minimum_backward(a: &Tensor, b: &Tensor, gradient: &Tensor) -> Result<(Tensor, Tensor)> {
    check_gradient("minimum", a, b, gradient)?;
    Ok((
        operand_gradient(Function::GradientIfLarger, &[b, a, gradient], gradient, a.shape())?,
        operand_gradient(Function::GradientIfLarger, &[a, b, gradient], gradient, b.shape())?,
    ))
}

/// A `Bool` tensor of where `comparison` holds. The operands are floats of one dtype, or both `I32`.
pub fn compare(a: &Tensor, comparison: Comparison, b: &Tensor) -> Result<Tensor> {
    const NAME: &str = "compare";
    let dtype = a.dtype();
    ensure!(
        dtype.is_float() || dtype == DType::I32,
        DType,
        NAME,
        "the first operand has dtype {dtype}; use float32, bfloat16, float16 or int32"
    );
    b.check(NAME, "the second operand", a.device(), b.shape(), dtype)?;
    let shape = broadcast_shape(NAME, a.shape(), b.shape())?;
    pointwise::apply(a.device(), Function::Compare(comparison), &[a, b], &shape, DType::Bool)
}

const WHERE: &str = "where";

/// Checks the `condition` of [`where_`], and returns the shape of the result.
fn where_shape(condition: &Tensor, true_shape: &Shape, false_shape: &Shape) -> Result<Shape> {
    condition.check(WHERE, "the condition", condition.device(), condition.shape(), DType::Bool)?;
    broadcast_shape(WHERE, condition.shape(), &broadcast_shape(WHERE, true_shape, false_shape)?)
}

/// `on_true` where the `Bool` tensor `condition` holds, and `on_false` elsewhere. Those two have any one dtype.
///
/// Elements are copied, so a NaN or an infinity on the other side has no effect.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let x = Tensor::from_slice(&device, &[3], &[-1.0f32, 0.0, 4.0])?;
/// let zero = Tensor::zeros(&device, &[], DType::F32)?;
/// let is_positive = ops::compare(&x, ops::Comparison::Greater, &zero)?;
/// assert_eq!(ops::where_(&is_positive, &ops::rsqrt(&x)?, &zero)?.to_f32()?, [0.0, 0.0, 0.5]);
/// # Ok::<(), ottava::Error>(())
/// ```
pub fn where_(condition: &Tensor, on_true: &Tensor, on_false: &Tensor) -> Result<Tensor> {
    let device = condition.device();
    let shape = where_shape(condition, on_true.shape(), on_false.shape())?;
    on_true.check_device(WHERE, "on_true", device)?;
    on_false.check(WHERE, "on_false", device, on_false.shape(), on_true.dtype())?;
    pointwise::apply(device, Function::Select, &[condition, on_true, on_false], &shape, on_true.dtype())
}

/// The gradients of [`where_`]'s `on_true` and `on_false`, which had these shapes.
pub fn where_backward(
    condition: &Tensor,
    gradient: &Tensor,
    true_shape: &[usize],
    false_shape: &[usize],
) -> Result<(Tensor, Tensor)> {
    let device = condition.device();
    let shape = where_shape(condition, &Shape::new(true_shape)?, &Shape::new(false_shape)?)?;
    gradient.check_float(WHERE, "the gradient", device)?;
    gradient.check(WHERE, "the gradient", device, &shape, gradient.dtype())?;
    let zero = &Tensor::zeros(device, &[], gradient.dtype())?;
    Ok((
        operand_gradient(Function::Select, &[condition, gradient, zero], gradient, true_shape)?,
        operand_gradient(Function::Select, &[condition, zero, gradient], gradient, false_shape)?,
    ))
}

/// `input`, of any dtype, repeated to fill `shape`. Its backward is [`add_backward`](super::add_backward).
pub fn broadcast(input: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let shape = Shape::new(shape)?;
    let is_broadcastable = input.shape().broadcast_strides(&shape).is_some();
    ensure!(is_broadcastable, Shape, "broadcast", "the shape {} does not broadcast to {shape}", input.shape());
    if input.shape().elements() == shape.elements() {
        return input.reshape(&shape);
    }
    pointwise::apply(input.device(), Function::Copy, &[input], &shape, input.dtype())
}
