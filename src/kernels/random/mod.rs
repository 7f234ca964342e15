//! Counter-based random numbers: Philox4x32-10, so a value depends only on its key and its global index.

pub(super) mod cpu;
mod cuda;

use std::ops::Range;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Shape, Tensor};

/// A Philox key, derived from a seed and whatever else tells one use from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub u64);

impl Key {
    /// Derives another key, by SplitMix64's finaliser over this one and `value`.
    pub fn with(self, value: u64) -> Self {
        let mut bits = (self.0.rotate_left(29) ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ (bits >> 31))
    }

    pub fn with_text(self, text: &str) -> Self {
        text.bytes().fold(self.with(text.len() as u64), |key, byte| key.with(byte.into()))
    }
}

/// The Philox state of one operation in one training step.
#[derive(Clone, Debug)]
pub struct PhiloxState {
    pub key: Key,
    /// An `I32` scalar, which is the counter's last word. It lives on the device so that a replayed step can advance.
    pub step: Tensor,
}

/// An element is dropped if its 16 random bits are below this.
fn drop_threshold(probability: f32) -> u32 {
    (probability * 65536.0).round() as u32
}

/// One axis of a rank's shard of a global tensor.
pub struct ShardAxis {
    pub global_size: usize,
    /// The global indices that the rank holds.
    pub ranges: Vec<Range<usize>>,
}

/// Normal values with mean zero, by Box-Muller. The counter is the global row and a quarter of the global column.
pub fn normal(
    device: &Device,
    key: Key,
    std_dev: f32,
    shard: &[ShardAxis],
    shape: &Shape,
    dtype: DType,
) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::normal(cpu, key, std_dev, shard, shape, dtype),
        // The host draws them, since a GPU's logarithm and sine would round differently.
        Backend::Cuda(cuda) => normal(&device.host()?, key, std_dev, shard, shape, dtype)?.to_device(cuda.device),
    }
}

/// The step counter once `steps` steps have finished. It wraps around.
pub fn step_counter(device: &Device, steps: u64) -> Result<Tensor> {
    Tensor::from_slice(device, &[], &[steps as i32])
}

/// The step counter after `step`.
pub fn next_step(device: &Device, step: &Tensor) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(_) => Tensor::from_slice(device, &[], &[step.host::<i32>()[0].wrapping_add(1)]),
        Backend::Cuda(cuda) => cuda::next_step(cuda, step),
    }
}
