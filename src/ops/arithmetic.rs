//! Sums, products and conversions. Operands share a dtype, and broadcast as in NumPy.

use crate::error::{Result, ensure};
use crate::kernels::elementwise::{self, Operation};
use crate::kernels::quantize::{self, Emit};
use crate::kernels::reduce;
use crate::tensor::{DType, Shape, Tensor};

fn combine(name: &str, operation: Operation, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
    a.check_float(name, "the first operand", a.device())?;
    b.check(name, "the second operand", a.device(), b.shape(), a.dtype())?;
    let shape = elementwise::broadcast_shape(name, a.shape(), b.shape())?;
    elementwise::combine(a.device(), operation, [a, b], &shape, &Emit::dense(dtype))?.into_dense()
}

/// `input * factor`, repeated to `shape`.
fn spread(name: &str, input: &Tensor, factor: f32, shape: &Shape) -> Result<Tensor> {
    input.check_float(name, "the input", input.device())?;
    let factor = Tensor::full(input.device(), &[], DType::F32, factor)?;
    elementwise::combine(input.device(), Operation::Multiply, [input, &factor], shape, &Emit::dense(input.dtype()))?
        .into_dense()
}

/// `a + b`
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    combine("add", Operation::Add, a, b, a.dtype())
}

/// The gradient of the operand of [`add`] that had `shape`.
pub fn add_backward(gradient: &Tensor, shape: &[usize]) -> Result<Tensor> {
    gradient.check_float("add", "the gradient", gradient.device())?;
    let fits = Shape::new(shape)?.broadcast_strides(gradient.shape()).is_some();
    ensure!(fits, Shape, "add", "the shape {shape:?} does not broadcast to the gradient's {}", gradient.shape());
    elementwise::sum_to(gradient.device(), gradient, shape, gradient.dtype())
}

/// `a - b`
pub fn subtract(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    combine("subtract", Operation::Add, a, &spread("subtract", b, -1.0, b.shape())?, a.dtype())
}

/// The gradients of [`subtract`]'s operands, which had these shapes.
pub fn subtract_backward(gradient: &Tensor, a_shape: &[usize], b_shape: &[usize]) -> Result<(Tensor, Tensor)> {
    Ok((add_backward(gradient, a_shape)?, scale(&add_backward(gradient, b_shape)?, -1.0)?))
}

/// `a * b`
pub fn multiply(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    combine("multiply", Operation::Multiply, a, b, a.dtype())
}

/// The gradients of [`multiply`]'s operands.
pub fn multiply_backward(a: &Tensor, b: &Tensor, gradient: &Tensor) -> Result<(Tensor, Tensor)> {
    gradient.check(
        "multiply",
        "the gradient",
        a.device(),
        &elementwise::broadcast_shape("multiply", a.shape(), b.shape())?,
        a.dtype(),
    )?;
    let of = |own: &Tensor, other| {
        let terms = combine("multiply", Operation::Multiply, gradient, other, DType::F32)?;
        elementwise::sum_to(a.device(), &terms, own.shape(), a.dtype())
    };
    Ok((of(a, b)?, of(b, a)?))
}

/// `input * factor`
pub fn scale(input: &Tensor, factor: f32) -> Result<Tensor> {
    spread("scale", input, factor, input.shape())
}

/// The gradient of [`scale`]'s input.
pub fn scale_backward(gradient: &Tensor, factor: f32) -> Result<Tensor> {
    scale(gradient, factor)
}

/// The axes that a sum or a mean runs over: one, or all of them for `None`.
struct Summed {
    /// The input as `[before, summed, after]`.
    folded: Shape,
    result: Shape,
}

impl Summed {
    fn new(name: &str, shape: &[usize], axis: Option<usize>) -> Result<Self> {
        let shape = Shape::new(shape)?;
        let Some(axis) = axis else {
            return Ok(Self { folded: Shape::new(&[1, shape.elements(), 1])?, result: Shape::SCALAR });
        };
        let length = shape.size_of(name, axis)?;
        let (before, after) = shape.around(axis);
        Ok(Self {
            folded: Shape::new(&[before, length, after])?,
            result: Shape::new(&[&shape[..axis], &shape[axis + 1..]].concat())?,
        })
    }

    fn factor(&self, mean: bool) -> f32 {
        if mean { 1.0 / self.folded[1].max(1) as f32 } else { 1.0 }
    }
}

fn total(name: &str, input: &Tensor, axis: Option<usize>, mean: bool) -> Result<Tensor> {
    input.check_float(name, "the input", input.device())?;
    let summed = Summed::new(name, input.shape(), axis)?;
    reduce::sum_axis(input.device(), &input.reshape(&summed.folded)?, 1, summed.factor(mean), input.dtype())?
        .reshape(&summed.result)
}

fn total_backward(name: &str, gradient: &Tensor, shape: &[usize], axis: Option<usize>, mean: bool) -> Result<Tensor> {
    let summed = Summed::new(name, shape, axis)?;
    gradient.check(name, "the gradient", gradient.device(), &summed.result, gradient.dtype())?;
    let mut kept = shape.to_vec();
    kept.iter_mut()
        .enumerate()
        .filter(|(index, _)| axis.is_none_or(|axis| axis == *index))
        .for_each(|(_, size)| *size = 1);
    spread(name, &gradient.reshape(&kept)?, summed.factor(mean), &Shape::new(shape)?)
}

/// The sum along `axis`, which goes away, or of all elements for `None`.
pub fn sum(input: &Tensor, axis: impl Into<Option<usize>>) -> Result<Tensor> {
    total("sum", input, axis.into(), false)
}

/// The gradient of [`sum`]'s input, which had `shape`.
pub fn sum_backward(gradient: &Tensor, shape: &[usize], axis: impl Into<Option<usize>>) -> Result<Tensor> {
    total_backward("sum", gradient, shape, axis.into(), false)
}

/// The mean along `axis`, which goes away, or of all elements for `None`. The mean of nothing is zero.
pub fn mean(input: &Tensor, axis: impl Into<Option<usize>>) -> Result<Tensor> {
    total("mean", input, axis.into(), true)
}

/// The gradient of [`mean`]'s input, which had `shape`.
pub fn mean_backward(gradient: &Tensor, shape: &[usize], axis: impl Into<Option<usize>>) -> Result<Tensor> {
    total_backward("mean", gradient, shape, axis.into(), true)
}

/// `input` in another floating-point type. [`crate::fp8::cast`] makes FP8.
pub fn cast(input: &Tensor, dtype: DType) -> Result<Tensor> {
    input.check_float("cast", "the input", input.device())?;
    ensure!(dtype.is_float(), DType, "cast", "the dtype is {dtype}; use float32, bfloat16 or float16, or fp8::cast");
    quantize::convert(input.device(), input, dtype)
}

/// The gradient of [`cast`]'s input, which had `dtype`.
pub fn cast_backward(gradient: &Tensor, dtype: DType) -> Result<Tensor> {
    cast(gradient, dtype)
}
