//! The fixed rule among a GPU's GEMM kernels, which the casts need to know too.

use crate::device::Cuda;
use crate::device::GemmKernel::{CublasLt, Hopper};
use crate::sync::lock;
use crate::tensor::Shape;

/// Below these multiply-adds, the library's work on the host outweighs the product.
pub const LEAST_LIBRARY_PRODUCTS: usize = 1 << 27;
/// Below these, the portable kernel needs no tensor maps or transposes, and its FP8 sums are more exact.
pub const LEAST_HOPPER_PRODUCTS: usize = 1 << 24;
pub const OLDEST_FOR_LIBRARY_FP8: u32 = 89;

/// Whether the backward products of an FP8 operand are likely to want it transposed.
pub fn reads_transposed(cuda: Cuda<'_>, shape: &Shape) -> bool {
    let pinned = lock(cuda.gemm).pinned;
    let is_likely = |kernel, least_products: usize| {
        pinned.map_or(shape.elements().saturating_pow(3) >= least_products.pow(2), |pinned| pinned == kernel)
    };
    (cuda.offers_hopper() && is_likely(Hopper, LEAST_HOPPER_PRODUCTS))
        || (is_likely(CublasLt, LEAST_LIBRARY_PRODUCTS)
            && cuda.gpu.capability >= OLDEST_FOR_LIBRARY_FP8
            && cuda.gpu.cublaslt().is_ok())
}
