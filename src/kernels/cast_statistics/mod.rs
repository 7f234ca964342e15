//! Statistics of an FP8 cast: how many of a tensor's values it clipped or flushed to zero.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

const RESULT_COLUMNS: usize = 4;

/// Compares `values` with `restored`, which is the same tensor after a cast to FP8 and back.
///
/// The result has an f32 row for each part of the tensor, which the caller combines. Its columns are:
///
/// 0. the largest finite magnitude;
/// 1. the number of finite magnitudes above `limit`, which were clipped;
/// 2. the number of values other than zero that came back as zero;
/// 3. the number of values that are not finite.
pub fn cast_statistics(device: &Device, values: &Tensor, restored: &Tensor, limit: f32) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::cast_statistics(cpu, values, restored, limit),
        Backend::Cuda(cuda) => cuda::cast_statistics(cuda, values, restored, limit),
    }
}
