//! Attention of one new token per sequence over that sequence's cached keys and values, which it reads in place.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// One token's `[1, heads, channels]` query, and the `[tokens, groups, channels]` that it sees: at least itself.
pub struct Lookup {
    pub query: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
}

/// `[lookups, heads * value channels]`. There is at least one lookup, and all have the same heads and dtype.
pub fn attend(device: &Device, lookups: &[Lookup], scale: f32) -> Result<Tensor> {
    let Lookup { query, values, .. } = &lookups[0];
    let mut output = Tensor::empty(device, &[lookups.len(), query.shape()[1] * values.shape()[2]], query.dtype())?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::attend(cpu, lookups, scale, &mut output)?,
        Backend::Cuda(cuda) => cuda::attend(cuda, lookups, scale, &output)?,
    }
    Ok(output)
}
