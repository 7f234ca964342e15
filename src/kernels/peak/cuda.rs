//! Launches `cuda/peak.cu`.

use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::{BLOCK_THREADS, kernel_argument};
use crate::tensor::{DType, Tensor};

/// This makes many waves on any GPU, so the SMs that idle during the last one count for little.
const BLOCKS: usize = 2048;
/// The independent accumulators of each thread.
const CHAINS: usize = 8;
/// The multiply-adds of an m16n8k16 `mma.sync`, for each thread of its warp.
const MMA_PRODUCTS_PER_THREAD: usize = 16 * 8 * 16 / 32;

kernel_argument! {
    struct PeakLoop {
        sink: Array,
        rounds: usize,
        factor: f32,
    }
}

pub fn run_multiply_adds(cuda: Cuda<'_>, dtype: DType, rounds: usize) -> Result<Option<f64>> {
    // Ada has FP8 tensor cores, and from Hopper on `mma.sync` reaches only a part of the peak.
    let (kernel, products_per_instruction) = match (dtype, cuda.gpu.capability) {
        (DType::F32, _) => ("plain", 1),
        (DType::BF16 | DType::F16, ..90) | (_, ..89) => ("tensor_cores", MMA_PRODUCTS_PER_THREAD),
        _ => return Ok(None),
    };
    let sink = Tensor::empty(cuda.device, &[], DType::F32)?;
    cuda.launch(Launch::new("peak", kernel, BLOCKS), &PeakLoop { sink: Array::from(&sink), rounds, factor: 0.5 })?;
    Ok(Some(rounds as f64 * (BLOCKS * BLOCK_THREADS * CHAINS * products_per_instruction) as f64))
}
