//! Multiply-adds that touch no memory, to measure what the hardware can do.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::DType;

/// Keeps every unit that multiplies operands of `dtype` busy for `rounds`, and returns the number of multiply-adds.
///
/// It returns `None` if the device has a faster instruction for that type than these kernels use.
pub fn run_multiply_adds(device: &Device, dtype: DType, rounds: usize) -> Result<Option<f64>> {
    match device.backend() {
        Backend::Cpu(cpu) => Ok(Some(cpu::run_multiply_adds(cpu, dtype, rounds))),
        Backend::Cuda(cuda) => cuda::run_multiply_adds(cuda, dtype, rounds),
    }
}
