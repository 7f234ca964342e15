//! Decoding attention: one new token per sequence is appended to that sequence's KV cache, and attends to it.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// The keys and the values of some tokens, each as `[tokens, kv_heads, channels]`.
#[derive(Debug)]
pub struct KeysAndValues {
    pub keys: Tensor,
    pub values: Tensor,
}

/// One sequence's KV cache.
pub struct SequenceCache<'a> {
    /// They must have space for one more token.
    pub buffers: &'a mut KeysAndValues,
    /// How many tokens they hold.
    pub length: usize,
}

/// The inputs of one decoding step. There is at least one sequence.
pub struct DecodeStep<'a> {
    /// `[sequences, heads, channels]`
    pub query: Tensor,
    /// The new token of each sequence.
    pub new_kv: KeysAndValues,
    pub caches: Vec<SequenceCache<'a>>,
    /// The caches' lengths again, as `I32`. A GPU reads only these, so that a replayed step can advance.
    pub positions: Tensor,
    /// The sliding window: how many earlier tokens a new one sees.
    pub left_window: usize,
    /// The softmax scale.
    pub scale: f32,
}

/// Returns `[sequences, heads * value channels]`
pub fn attend(device: &Device, mut step: DecodeStep<'_>) -> Result<Tensor> {
    let query = &step.query;
    let value_channels = step.new_kv.values.shape()[2];
    let mut output = Tensor::empty(device, &[query.shape()[0], query.shape()[1] * value_channels], query.dtype())?;
    for cache in &mut step.caches {
        cache.buffers.keys.make_unique()?;
        cache.buffers.values.make_unique()?;
    }
    match device.backend() {
        Backend::Cpu(cpu) => cpu::attend(cpu, step, &mut output)?,
        Backend::Cuda(cuda) => cuda::attend(cuda, &step, &output)?,
    }
    Ok(output)
}
