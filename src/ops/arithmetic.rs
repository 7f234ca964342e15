//! Sums, products and conversions. Operands share a dtype, and broadcast as in NumPy.

use super::pointwise::{check_gradient, check_operands};
use crate::error::{Result, ensure};
use crate::kernels::cumsum::{self as cumsum_kernel, Start};
use crate::kernels::elementwise::{self, Operation};
use crate::kernels::quantize::{self, Emit};
use crate::kernels::reduce;
use crate::tensor::{DType, Shape, Tensor};

/// Applies `operation` to each pair of elements, and writes the result in `dtype`. Errors say `name`.
fn binary_operation(name: &str, operation: Operation, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
    let shape = check_operands(name, a, b)?;
    elementwise::binary(a.device(), operation, a, b, &shape, &Emit::dense(dtype))?.into_dense()
}

/// `input * factor`, broadcast to `shape`.
fn scale_and_broadcast(name: &str, input: &Tensor, factor: f32, shape: &Shape) -> Result<Tensor> {
    input.check_float(name, "the input", input.device())?;
    let factor = Tensor::full(input.device(), &[], DType::F32, factor)?;
    elementwise::binary(input.device(), Operation::Multiply, input, &factor, shape, &Emit::dense(input.dtype()))?
        .into_dense()
}

/// `a + b`
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary_operation("add", Operation::Add, a, b, a.dtype())
}

/// The gradient of the operand of [`add`] that had `shape`.
pub fn add_backward(gradient: &Tensor, shape: &[usize]) -> Result<Tensor> {
    gradient.check_float("add", "the gradient", gradient.device())?;
    let is_broadcastable = Shape::new(shape)?.broadcast_strides(gradient.shape()).is_some();
    ensure!(
        is_broadcastable,
        Shape,
        "add",
        "the shape {shape:?} does not broadcast to the gradient's {}",
        gradient.shape()
    );
    elementwise::sum_to(gradient.device(), gradient, shape, gradient.dtype())
}

/// `a - b`
pub fn subtract(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary_operation("subtract", Operation::Add, a, &scale_and_broadcast("subtract", b, -1.0, b.shape())?, a.dtype())
}

/// The gradients of [`subtract`]'s operands, which had these shapes.
pub fn subtract_backward(gradient: &Tensor, a_shape: &[usize], b_shape: &[usize]) -> Result<(Tensor, Tensor)> {
    Ok((add_backward(gradient, a_shape)?, scale(&add_backward(gradient, b_shape)?, -1.0)?))
}

/// `a * b`
pub fn multiply(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    binary_operation("multiply", Operation::Multiply, a, b, a.dtype())
}

/// The gradients of [`multiply`]'s operands.
pub fn multiply_backward(a: &Tensor, b: &Tensor, gradient: &Tensor) -> Result<(Tensor, Tensor)> {
    check_gradient("multiply", a, b, gradient)?;
    let gradient_of = |operand: &Tensor, other| {
        let terms = binary_operation("multiply", Operation::Multiply, gradient, other, DType::F32)?;
        elementwise::sum_to(a.device(), &terms, operand.shape(), a.dtype())
    };
    Ok((gradient_of(a, b)?, gradient_of(b, a)?))
}

/// `input * factor`
pub fn scale(input: &Tensor, factor: f32) -> Result<Tensor> {
    scale_and_broadcast("scale", input, factor, input.shape())
}

/// The gradient of [`scale`]'s input.
pub fn scale_backward(gradient: &Tensor, factor: f32) -> Result<Tensor> {
    scale(gradient, factor)
}

/// The two reductions, which differ only by a factor.
#[derive(Clone, Copy)]
enum Reduction {
    Sum,
    Mean,
}

/// The shapes of a reduction over one axis, or over all of them.
struct ReductionShapes {
    /// The input as `[outer, reduced, inner]`.
    folded_input: Shape,
    output: Shape,
}

impl ReductionShapes {
    /// The axis of `folded_input` that is reduced.
    const REDUCED_AXIS: usize = 1;

    fn new(name: &str, input_shape: &[usize], axis: Option<usize>) -> Result<Self> {
        let shape = Shape::new(input_shape)?;
        let Some(axis) = axis else {
            return Ok(Self { folded_input: Shape::new(&[1, shape.elements(), 1])?, output: Shape::SCALAR });
        };
        let reduced = shape.size_of(name, axis)?;
        let outer = shape.outer_size(axis);
        let inner = shape.inner_size(axis);
        Ok(Self {
            folded_input: Shape::new(&[outer, reduced, inner])?,
            output: Shape::new(&[&shape[..axis], &shape[axis + 1..]].concat())?,
        })
    }
}

impl Reduction {
    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
        }
    }

    /// What the sum is multiplied by.
    fn factor(self, shapes: &ReductionShapes) -> f32 {
        match self {
            Self::Sum => 1.0,
            Self::Mean => 1.0 / shapes.folded_input[ReductionShapes::REDUCED_AXIS].max(1) as f32,
        }
    }

    fn forward(self, input: &Tensor, axis: Option<usize>) -> Result<Tensor> {
        let device = input.device();
        input.check_float(self.name(), "the input", device)?;
        let shapes = ReductionShapes::new(self.name(), input.shape(), axis)?;
        let folded = input.reshape(&shapes.folded_input)?;
        let output =
            reduce::sum_axis(device, &folded, ReductionShapes::REDUCED_AXIS, self.factor(&shapes), input.dtype())?;
        output.reshape(&shapes.output)
    }

    fn backward(self, gradient: &Tensor, input_shape: &[usize], axis: Option<usize>) -> Result<Tensor> {
        let shapes = ReductionShapes::new(self.name(), input_shape, axis)?;
        gradient.check(self.name(), "the gradient", gradient.device(), &shapes.output, gradient.dtype())?;

        // The reduced axes come back with size one, so that the gradient broadcasts along them.
        let mut broadcastable_shape = input_shape.to_vec();
        match axis {
            Some(axis) => broadcastable_shape[axis] = 1,
            None => broadcastable_shape.fill(1),
        }
        let gradient = gradient.reshape(&broadcastable_shape)?;
        scale_and_broadcast(self.name(), &gradient, self.factor(&shapes), &Shape::new(input_shape)?)
    }
}

/// The sum along `axis`, which goes away, or of all elements for `None`.
pub fn sum(input: &Tensor, axis: impl Into<Option<usize>>) -> Result<Tensor> {
    Reduction::Sum.forward(input, axis.into())
}

/// The gradient of [`sum`]'s input, which had `shape`.
pub fn sum_backward(gradient: &Tensor, shape: &[usize], axis: impl Into<Option<usize>>) -> Result<Tensor> {
    Reduction::Sum.backward(gradient, shape, axis.into())
}

/// The mean along `axis`, which goes away, or of all elements for `None`. The mean of nothing is zero.
pub fn mean(input: &Tensor, axis: impl Into<Option<usize>>) -> Result<Tensor> {
    Reduction::Mean.forward(input, axis.into())
}

/// The gradient of [`mean`]'s input, which had `shape`.
pub fn mean_backward(gradient: &Tensor, shape: &[usize], axis: impl Into<Option<usize>>) -> Result<Tensor> {
    Reduction::Mean.backward(gradient, shape, axis.into())
}

fn running_sums(name: &str, tensor: &Tensor, axis: usize, start: Start) -> Result<Tensor> {
    tensor.check_float("cumsum", name, tensor.device())?;
    tensor.shape().size_of("cumsum", axis)?;
    cumsum_kernel::cumsum(tensor.device(), tensor, axis, start)
}

/// The running sums along `axis`: each element plus all that come before it.
pub fn cumsum(input: &Tensor, axis: usize) -> Result<Tensor> {
    running_sums("the input", input, axis, Start::First)
}

/// The gradient of [`cumsum`]'s input.
pub fn cumsum_backward(gradient: &Tensor, axis: usize) -> Result<Tensor> {
    running_sums("the gradient", gradient, axis, Start::Last)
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
