//! Launches `cuda/gemm_batched.cu`.

use super::portable::{MMA_TILE_SIZE, SIMT_TILE_SIZE};
use super::{Gemm, GemmCall};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::broadcast::Broadcast;
use crate::kernels::cuda::kernel_argument;
use crate::kernels::gemm::batched::Batch;
use crate::kernels::gemm::{Epilogue, Problem};
use crate::tensor::Tensor;

const FILE: &str = "gemm_batched";
/// Up to these sizes, a thread takes one element. `m` has no say, so that a row's bits do not depend on the others.
const MAX_SMALL_N: usize = 16;
const MAX_SMALL_K: usize = 32;

kernel_argument! {
    struct BatchedGemm {
        first: Gemm,
        count: usize,
        a_matrices: Broadcast,
        b_matrices: Broadcast,
    }
}

pub fn gemm(cuda: Cuda<'_>, batch: &Batch<'_>, output: &Tensor) -> Result<()> {
    let Problem { m, n, k, .. } = batch.first;
    let call = GemmCall { cuda, problem: batch.first, epilogue: Epilogue::default(), mode: OutputMode::Overwrite };
    let tiles = |tile_size: usize| batch.count * m.div_ceil(tile_size) * n.div_ceil(tile_size);
    let tensor_core_kernel = call.tensor_core_kernel()?;
    let launch = if n <= MAX_SMALL_N && k <= MAX_SMALL_K {
        Launch::grid_stride(FILE, "batched_small", output.shape().elements())
    } else if let Some(kernel) = &tensor_core_kernel {
        kernel.launch(FILE, tiles(MMA_TILE_SIZE))
    } else {
        Launch::new(FILE, "exact", tiles(SIMT_TILE_SIZE))
    };
    let arguments = BatchedGemm {
        first: call.argument(Some(output)),
        count: batch.count,
        a_matrices: batch.a.of_product,
        b_matrices: batch.b.of_product,
    };
    cuda.launch(launch, &arguments)
}
