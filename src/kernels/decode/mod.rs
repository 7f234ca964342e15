//! Attention of one new token per sequence, which joins that sequence's cached keys and values.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// One token for each of at least one sequence.
pub struct Decoding<'a> {
    /// `[sequences, heads, channels]`
    pub query: Tensor,
    /// The keys and the values, as `[sequences, groups, channels]`.
    pub new: [Tensor; 2],
    /// Likewise `[capacity, groups, channels]`, with the tokens that they hold. They have room for one more.
    pub caches: Vec<(&'a mut [Tensor; 2], usize)>,
    /// Those counts again, as `I32`. A GPU reads only these, so that a replayed step can advance.
    pub positions: Tensor,
    /// How many earlier tokens a new one sees.
    pub behind: usize,
    pub scale: f32,
}

/// `[sequences, heads * value channels]`
pub fn attend(device: &Device, mut decoding: Decoding<'_>) -> Result<Tensor> {
    let query = &decoding.query;
    let channels = decoding.new[1].shape()[2];
    let mut output = Tensor::empty(device, &[query.shape()[0], query.shape()[1] * channels], query.dtype())?;
    decoding.caches.iter_mut().flat_map(|cache| &mut *cache.0).try_for_each(Tensor::make_unique)?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::attend(cpu, decoding, &mut output)?,
        Backend::Cuda(cuda) => cuda::attend(cuda, &decoding, &output)?,
    }
    Ok(output)
}
