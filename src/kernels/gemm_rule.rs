//! The thresholds of the fixed rule that picks a GPU's GEMM kernel when none is pinned or tuned.
//!
//! They are here, and not in `gemm/`, because an FP8 cast needs them too: it must predict which kernel will read it.

use crate::device::Cuda;
use crate::device::GemmKernel::{CublasLt, Hopper};
use crate::sync::lock;
use crate::tensor::Shape;

/// Below this `m * n * k`, cuBLASLt's overhead on the host outweighs the GEMM.
pub const MIN_CUBLASLT_MNK: usize = 1 << 27;
/// Below this `m * n * k`, the portable kernel is preferred to Hopper's. It needs no tensor maps or transposes, and its
/// FP8 sums are more exact.
pub const MIN_HOPPER_MNK: usize = 1 << 24;
/// The first compute capability on which cuBLASLt multiplies FP8.
pub const MIN_CUBLASLT_FP8_CAPABILITY: u32 = 89;

/// Whether dgrad or wgrad is likely to want a transposed copy of an FP8 operand of this shape.
///
/// Hopper's kernel and cuBLASLt do, because they take FP8 only if it is K-major.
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
    is_likely(CublasLt, MIN_CUBLASLT_MNK)
        && cuda.gpu.capability >= MIN_CUBLASLT_FP8_CAPABILITY
        && cuda.gpu.cublaslt().is_ok()
}
