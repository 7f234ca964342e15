//! Decoding attention: one new token per sequence is appended to that sequence's KV cache, and attends to it.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// The inputs of one decoding step. There is at least one sequence.
pub struct Decoding<'a> {
    /// `[sequences, heads, channels]`
    pub query: Tensor,
    /// The new keys and the new values, as `[sequences, kv_heads, channels]`.
    pub new: [Tensor; 2],
    /// Each sequence's cached keys and values as `[capacity, kv_heads, channels]`, and the number of tokens in them.
    /// There must be room for one more.
    pub caches: Vec<(&'a mut [Tensor; 2], usize)>,
    /// Those numbers of tokens again, as `I32`. A GPU reads only these, so that a replayed step can advance.
    pub positions: Tensor,
    /// The sliding window: how many earlier tokens a new one sees.
    pub behind: usize,
    /// The softmax scale.
    pub scale: f32,
}

/// Returns `[sequences, heads * value channels]`
pub fn attend(device: &Device, mut decoding: Decoding<'_>) -> Result<Tensor> {
    let query = &decoding.query;
    let [_, value] = &decoding.new;
    let value_channels = value.shape()[2];
    let mut output = Tensor::empty(device, &[query.shape()[0], query.shape()[1] * value_channels], query.dtype())?;
    for ([keys, values], _) in &mut decoding.caches {
        keys.make_unique()?;
        values.make_unique()?;
    }
    match device.backend() {
        Backend::Cpu(cpu) => cpu::attend(cpu, decoding, &mut output)?,
        Backend::Cuda(cuda) => cuda::attend(cuda, &decoding, &output)?,
    }
    Ok(output)
}
