//! The thresholds of the default heuristic that picks a GPU's GEMM kernel when none is pinned or tuned.
//!
//! They are here, and not in `gemm/`, because an FP8 cast needs them too: it must predict which kernel will read it.

use crate::device::Cuda;
use crate::device::GemmKernel::{CublasLt, Hopper, Multistage};
use crate::kernels::quantize::{CastFormat, ScaleType};
use crate::sync::lock;
use crate::tensor::Shape;

/// Below this `m * n * k`, cuBLASLt's overhead on the host outweighs the GEMM.
pub const MIN_CUBLASLT_MNK: usize = 1 << 27;
/// Below this `m * n * k`, the portable kernel is preferred to Hopper's. It needs no tensor maps or transposes, and its
/// FP8 sums are more exact.
pub const MIN_HOPPER_MNK: usize = 1 << 24;
/// The multistage kernel may first have to transpose or widen FP8 operands. Below this `m * n * k`, that launch costs
/// more than the kernel saves.
pub const MIN_COPYING_MULTISTAGE_MNK: usize = 1 << 27;
/// Below this `m` or `n`, the copies' traffic does.
pub const MIN_COPYING_MULTISTAGE_MN: usize = 512;
/// The compute capabilities whose `mma.sync` has FP8 tensor cores behind it. The others would widen FP8 to f16 anyway.
pub const NATIVE_FP8_CAPABILITIES: [u32; 3] = [89, 120, 121];
/// The first compute capability on which cuBLASLt multiplies FP8.
pub const MIN_CUBLASLT_FP8_CAPABILITY: u32 = 89;

/// The first compute capability whose tensor cores apply block scales. cuBLASLt has MXFP8 and NVFP4 from here on.
pub const BLACKWELL: u32 = 100;
/// The one compute capability that runs our GEMM on block-scaled `mma.sync`.
pub const BLOCK_SCALED_MMA_CAPABILITY: u32 = 120;

/// Whether a GEMM on an operand of `format` may read its scales swizzled.
pub fn reads_swizzled_scales(cuda: Cuda<'_>, format: CastFormat) -> bool {
    let capability = cuda.gpu.capability;
    if capability < BLACKWELL || format.scale.dtype().size() != 1 {
        return false;
    }
    let pinned = lock(cuda.gemm).pinned;
    let is_allowed = |kernel| pinned.is_none_or(|pinned| pinned == kernel);
    let is_mxfp4 = format.is_fp4() && format.scale != ScaleType::E4M3;
    (capability == BLOCK_SCALED_MMA_CAPABILITY && is_allowed(Multistage))
        || (!is_mxfp4 && is_allowed(CublasLt) && cuda.gpu.cublaslt().is_ok())
}

/// Whether dgrad or wgrad is likely to want a transposed copy of an FP8 operand of this shape.
///
/// All kernels but the portable one do, because their FP8 tensor cores take only K-major operands.
pub fn wants_transposed_fp8(cuda: Cuda<'_>, shape: &Shape) -> bool {
    let pinned = lock(cuda.gemm).pinned;
    let is_likely = |kernel, min_mnk: usize| match pinned {
        Some(pinned) => pinned == kernel,
        // The cast knows only two of m, n and k. If the third is their geometric mean, m * n * k is elements^(3/2).
        None => shape.elements().saturating_pow(3) >= min_mnk.pow(2),
    };
    if cuda.can_use_hopper_kernels() && is_likely(Hopper, MIN_HOPPER_MNK) {
        return true;
    }
    if NATIVE_FP8_CAPABILITIES.contains(&cuda.gpu.capability) && is_likely(Multistage, MIN_COPYING_MULTISTAGE_MNK) {
        return true;
    }
    is_likely(CublasLt, MIN_CUBLASLT_MNK)
        && cuda.gpu.capability >= MIN_CUBLASLT_FP8_CAPABILITY
        && cuda.gpu.cublaslt().is_ok()
}
