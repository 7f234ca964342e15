use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::tensor::{DType, Tensor};

const THREADS: usize = 256;
/// Many waves on any GPU, so that the last one's gaps count for little.
const BLOCKS: usize = 2048;
const CHAINS: usize = 8;

pub fn spin(cuda: Cuda<'_>, dtype: DType, rounds: usize) -> Result<Option<f64>> {
    // Ada has FP8 tensor cores, and from Hopper on `mma.sync` reaches only a part of the peak.
    let (kernel, per_thread) = match (dtype, cuda.gpu.capability) {
        (DType::F32, _) => ("plain", 1),
        (DType::BF16 | DType::F16, ..90) | (_, ..89) => ("tensor_cores", 16 * 8 * 16 / 32),
        _ => return Ok(None),
    };
    let sink = Tensor::empty(cuda.device, &[], DType::F32)?;
    Launch::new("peak", kernel, BLOCKS).run(cuda, words![sink, rounds, 0.5f32])?;
    Ok(Some(rounds as f64 * (BLOCKS * THREADS * CHAINS * per_thread) as f64))
}
