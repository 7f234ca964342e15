//! Multiply-adds that touch no memory, to measure what the hardware can do.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::DType;

/// Keeps every unit that multiplies operands of `dtype` busy for `rounds`, and returns the number of multiply-adds.
///
/// It returns `None` if the device has a faster instruction for that type than these kernels use.
pub fn spin(device: &Device, dtype: DType, rounds: usize) -> Result<Option<f64>> {
    match device.backend() {
        Backend::Cpu(cpu) => Ok(Some(cpu::spin(cpu, dtype, rounds))),
        Backend::Cuda(cuda) => cuda::spin(cuda, dtype, rounds),
    }
}
