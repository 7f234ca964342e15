//! Random tensors.

use crate::device::Device;
use crate::error::{Result, ensure};
use crate::kernels::random::{self, Key, ShardAxis};
use crate::tensor::{DType, Shape, Tensor};

/// Standard normal values. A seed gives the same ones on every device.
pub fn random_normal(device: &Device, shape: &[usize], dtype: DType, seed: u64) -> Result<Tensor> {
    ensure!(dtype.is_float(), DType, "random_normal", "the dtype is {dtype}; use float32, bfloat16 or float16");
    // The kernel fills a shard of a global tensor, and here that shard is all of each axis.
    let full_axis = |&global_size: &usize| ShardAxis { global_size, ranges: std::iter::once(0..global_size).collect() };
    let shard: Vec<_> = shape.iter().map(full_axis).collect();
    let deviation = 1.0;
    random::normal(device, Key(seed).with_text("random_normal"), deviation, &shard, &Shape::new(shape)?, dtype)
}
