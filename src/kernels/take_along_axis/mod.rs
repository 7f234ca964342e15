//! Picking elements along one axis by their `I32` indices, and the backward pass.
//!
//! The indices agree with the tensor in its other axes. One that is out of range is a data error.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// The elements of `input`, which may have any type, in the shape of `indices`.
pub fn take(device: &Device, operation: &str, input: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
    let mut output = Tensor::empty(device, indices.shape(), input.dtype())?;
    if indices.shape().elements() == 0 {
        return Ok(output);
    }
    match device.backend() {
        Backend::Cpu(cpu) => cpu::take(cpu, operation, input, indices, axis, &mut output)?,
        Backend::Cuda(cuda) => cuda::take(cuda, input, indices, axis, &output)?,
    }
    Ok(output)
}

/// A tensor with `length` elements along `axis`. Each is the sum, in f32 and in order, of the `terms` with its index.
pub fn add(
    device: &Device,
    operation: &str,
    terms: &Tensor,
    indices: &Tensor,
    axis: usize,
    length: usize,
) -> Result<Tensor> {
    if indices.shape().elements() == 0 {
        return Tensor::zeros(device, &terms.shape().with(axis, length)?, terms.dtype());
    }
    match device.backend() {
        Backend::Cpu(cpu) => cpu::add(cpu, operation, terms, indices, axis, length),
        Backend::Cuda(cuda) => cuda::add(cuda, terms, indices, axis, length),
    }
}
