//! What a cast did to a tensor's values.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// Partial results as f32 rows of four: the largest finite magnitude, and the counts of finite values beyond `limit`,
/// of others than zero that came back as zero, and of those that are not finite. Both tensors have one shape.
pub fn census(device: &Device, values: &Tensor, restored: &Tensor, limit: f32) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::census(cpu, values, restored, limit),
        Backend::Cuda(cuda) => cuda::census(cuda, values, restored, limit),
    }
}
