//! Launches the portable GEMM kernels, which run on every GPU. Which one runs depends only on the operands and the GPU.

use super::{Gemm, GemmCall};
use crate::device::Launch;
use crate::error::{Result, ensure, error};
use crate::kernels::cuda::{args, kernel_argument};
use crate::kernels::gemm::{Problem, Storage};
use crate::kernels::gemm_rule::NATIVE_FP8_CAPABILITIES;
use crate::kernels::groups::Groups;
use crate::kernels::quantize::dequantize;
use crate::tensor::{DType, ScaleLayout, Tensor};

/// The largest `m` that the kernel for decoding takes.
pub const MAX_SMALL_M: usize = 4;
/// The compute capability of the builds that use FP8 tensor cores.
pub const NATIVE_FP8_TARGET: u32 = 89;
/// The rows and columns of one block's tile, without tensor cores and with them.
pub const SIMT_TILE_SIZE: usize = 64;
pub const MMA_TILE_SIZE: usize = 128;

kernel_argument! {
    struct CompressedGemm {
        gemm: Gemm,
        weights: args::Compressed,
    }

    struct GroupedGemm {
        stacked: Gemm,
        groups: args::Groups,
    }
}

/// A kernel of `cuda/gemm_tensor_core.cu`, or its namesake in `cuda/gemm_grouped.cu`.
pub struct TensorCoreKernel {
    name: String,
    has_native_fp8: bool,
}

impl TensorCoreKernel {
    pub fn launch(&self, file: &'static str, blocks: usize) -> Launch<'_> {
        let launch = Launch::new(file, &self.name, blocks);
        if self.has_native_fp8 { Launch { target: NATIVE_FP8_TARGET, ..launch } } else { launch }
    }
}

impl GemmCall<'_> {
    pub(super) fn run_portable(self, output: &mut Tensor) -> Result<()> {
        let Self { cuda, problem, .. } = self;
        // Scale blocks that restart at each shard do not line up with the kernel's steps along k. Their scales are
        // powers of two, so dequantizing to bf16 is exact.
        if let (Some(a), Some(b)) = (problem.a.scaled_codes(), problem.b.scaled_codes())
            && (a.shard_rows.is_some() || b.shard_rows.is_some())
        {
            let a = dequantize(cuda.device, a, DType::BF16)?;
            let b = dequantize(cuda.device, b, DType::BF16)?;
            return GemmCall { problem: problem.with_dense_operands(&a, &b), ..self }.run_portable(output);
        }

        let tensor_core_kernel = self.tensor_core_kernel()?;
        let gemm = self.argument(Some(output));
        if let Storage::Compressed(weights) = problem.b.storage {
            let launch = Launch::warp_per_item("gemm", "few_rows_compressed", problem.n);
            return cuda.launch(launch, &CompressedGemm { gemm, weights: weights.into() });
        }
        let tiles = |tile_size: usize| problem.m.div_ceil(tile_size) * problem.n.div_ceil(tile_size);
        let launch = if self.is_small_m_fprop() {
            Launch::warp_per_item("gemm", "few_rows", problem.n)
        } else if let Some(kernel) = &tensor_core_kernel {
            kernel.launch("gemm_tensor_core", tiles(MMA_TILE_SIZE))
        } else {
            Launch::new("gemm", "exact", tiles(SIMT_TILE_SIZE))
        };
        cuda.launch(launch, &gemm)
    }

    /// `None` for f32 or compressed operands, which tensor cores would round. Operands that no kernel takes are an
    /// error.
    pub(super) fn tensor_core_kernel(self) -> Result<Option<TensorCoreKernel>> {
        let Problem { a, b, .. } = self.problem;
        let format = match (a.storage, b.storage) {
            (Storage::Quantized(a), Storage::Quantized(_)) if a.layout == ScaleLayout::PerTensor => "fp8",
            (Storage::Quantized(_), Storage::Quantized(_)) => "fp8_tiles",
            (Storage::Dense(a), Storage::Dense(b)) if a.dtype() == b.dtype() => match a.dtype() {
                DType::BF16 => "bf16",
                DType::F16 => "f16",
                _ => return Ok(None),
            },
            (_, Storage::Compressed(_)) => return Ok(None),
            _ => return Err(error!(DType, "gemm", "the operands must both be FP8, or have one dtype")),
        };
        let Problem { m, n, k, .. } = self.problem;
        let fits = format != "fp8_tiles" || u32::try_from(m.max(n).max(k)).is_ok();
        ensure!(fits, Shape, "gemm", "m, n and k are {m}, {n} and {k}; with block scales a GPU takes less than 2^32");
        Ok(Some(TensorCoreKernel {
            name: format!("{format}_{}", self.problem.kind_name()),
            has_native_fp8: a.scaled_codes().is_some() && NATIVE_FP8_CAPABILITIES.contains(&self.cuda.gpu.capability),
        }))
    }

    /// Runs all groups in one launch.
    pub(super) fn run_portable_grouped(self, groups: &Groups, output: &Tensor) -> Result<()> {
        let Self { cuda, problem, .. } = self;
        let is_wgrad = !problem.a.is_k_major;
        let tiles = |tile_size: usize| {
            // Only the GPU knows the groups' lengths, so fprop and dgrad get enough tiles for any.
            let m_tiles =
                if is_wgrad { groups.count() * problem.m.div_ceil(tile_size) } else { groups.max_row_tiles(tile_size) };
            m_tiles * problem.n.div_ceil(tile_size)
        };
        let tensor_core_kernel = self.tensor_core_kernel()?;
        let launch = match &tensor_core_kernel {
            Some(kernel) => kernel.launch("gemm_grouped", tiles(MMA_TILE_SIZE)),
            None => Launch::new("gemm_grouped", "exact", tiles(SIMT_TILE_SIZE)),
        };
        cuda.launch(launch, &GroupedGemm { stacked: self.argument(Some(output)), groups: groups.argument(cuda) })
    }
}
