//! Running sums along an axis. Short stretches are summed in f32, and their totals are carried on in f64.

mod cpu;
mod cuda;

use super::axis::along_axis;
use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// The end of the axis at which the sums start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    First,
    Last,
}

pub fn cumsum(device: &Device, input: &Tensor, axis: usize, start: Start) -> Result<Tensor> {
    if input.shape().elements() == 0 {
        return Ok(input.clone());
    }
    along_axis(axis, [input], |[input]| match device.backend() {
        Backend::Cpu(cpu) => cpu::cumsum(cpu, input, start),
        Backend::Cuda(cuda) => cuda::cumsum(cuda, input, start),
    })
}
