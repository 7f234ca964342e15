//! Sums, maxima and norms, computed in a fixed order and in at least f32.

mod cpu;
mod cuda;

use std::ops::Range;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// How tensors are combined, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// The largest, or NaN if any is.
    Max,
}

/// `factor` times the sum along `axis`, which is left with size one.
pub fn sum_axis(device: &Device, input: &Tensor, axis: usize, factor: f32, dtype: DType) -> Result<Tensor> {
    let shape = input.shape().with(axis, 1)?;
    if input.shape().elements() == 0 {
        return Tensor::zeros(device, &shape, dtype);
    }
    match device.backend() {
        Backend::Cpu(cpu) => cpu::sum_axis(cpu, input, axis, factor, dtype)?.reshape(&shape),
        Backend::Cuda(cuda) => cuda::sum_axis(cuda, input, axis, factor, dtype)?.reshape(&shape),
    }
}

/// A range of indices on one axis.
pub struct AxisRange {
    pub axis: usize,
    pub range: Range<usize>,
}

/// The element-wise sum or maximum of tensors of one shape and type, taken in their order.
///
/// With a `slice`, the result is limited to that part of the inputs.
pub fn reduce_tensors(
    device: &Device,
    reduction: Reduction,
    inputs: &[&Tensor],
    slice: Option<AxisRange>,
) -> Result<Tensor> {
    // The back ends see each input as a matrix whose rows start at the sliced axis, and take a range of its columns.
    let mut shape = *inputs[0].shape();
    let mut input_columns = shape.elements();
    let mut columns = 0..input_columns;
    if let Some(AxisRange { axis, range }) = slice {
        let inner = shape.inner_size(axis);
        input_columns = shape[axis] * inner;
        columns = range.start * inner..range.end * inner;
        shape = shape.with(axis, range.len())?;
    }
    let mut output = Tensor::empty(device, &shape, inputs[0].dtype())?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::reduce_tensors(cpu, reduction, inputs, input_columns, columns, &mut output)?,
        Backend::Cuda(cuda) => cuda::reduce_tensors(cuda, reduction, inputs, input_columns, columns, &output)?,
    }
    Ok(output)
}

/// The Euclidean norm of all the tensors' elements, as an f32 scalar. It overflows only if the result does.
pub fn euclidean_norm(device: &Device, inputs: &[Tensor]) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::euclidean_norm(cpu, inputs),
        Backend::Cuda(cuda) => cuda::euclidean_norm(cuda, inputs),
    }
}

/// The f32 scalar that brings `norm` down to `max_norm`. It is one if `norm` is within it or not finite.
pub fn clipping_factor(device: &Device, norm: &Tensor, max_norm: f32) -> Result<Tensor> {
    match device.backend() {
        Backend::Cuda(cuda) => cuda::clipping_factor(cuda, norm, max_norm),
        Backend::Cpu(_) => {
            let norm: f32 = norm.host()[0];
            let factor = if norm > max_norm && norm.is_finite() { max_norm / norm } else { 1.0 };
            Tensor::from_slice(device, &[], &[factor])
        }
    }
}
