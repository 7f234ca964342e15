//! Sums and maxima, in a fixed order and at least f32.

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

/// Combines tensors of one shape and type in their order, over `range` of `axis` if that is given.
pub fn across(
    device: &Device,
    reduction: Reduction,
    inputs: &[&Tensor],
    part: Option<(usize, Range<usize>)>,
) -> Result<Tensor> {
    let whole = inputs[0].shape();
    let (shape, period, run) = match part {
        Some((axis, range)) => {
            let inner = whole.around(axis).1;
            (whole.with(axis, range.len())?, whole[axis] * inner, range.start * inner..range.end * inner)
        }
        None => (*whole, whole.elements(), 0..whole.elements()),
    };
    let mut output = Tensor::empty(device, &shape, inputs[0].dtype())?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::across(cpu, reduction, inputs, period, run, &mut output)?,
        Backend::Cuda(cuda) => cuda::across(cuda, reduction, inputs, period, run, &output)?,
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

/// The f32 scalar that brings `norm` down to `limit`. It is one if `norm` is within it or not finite.
pub fn clipping_factor(device: &Device, norm: &Tensor, limit: f32) -> Result<Tensor> {
    match device.backend() {
        Backend::Cuda(cuda) => cuda::clipping_factor(cuda, norm, limit),
        Backend::Cpu(_) => {
            let norm: f32 = norm.host()[0];
            Tensor::from_slice(device, &[], &[if norm > limit && norm.is_finite() { limit / norm } else { 1.0 }])
        }
    }
}
