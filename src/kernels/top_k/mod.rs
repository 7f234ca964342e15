//! The indices of the largest floats along an axis.
//!
//! They are in falling order of their values, with NaN first. Ties go to the lower index, and -0 ties with 0.

mod cpu;
mod cuda;

use super::axis::along_axis;
use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// `k` indices in `I32`. The axis has at least `k` elements, and at most `i32::MAX`.
pub fn indices(device: &Device, input: &Tensor, k: usize, axis: usize) -> Result<Tensor> {
    if k == 0 || input.shape().elements() == 0 {
        return Tensor::empty(device, &input.shape().with(axis, k)?, DType::I32);
    }
    along_axis(axis, [input], |[input]| {
        let mut output = Tensor::empty(device, &[input.shape().rows(), k], DType::I32)?;
        match device.backend() {
            Backend::Cpu(cpu) => cpu::columns(cpu, input, &mut output)?,
            Backend::Cuda(cuda) => cuda::columns(cuda, input, &output)?,
        }
        Ok(output)
    })
}
