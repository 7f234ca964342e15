//! How far each kernel's FP8 sums may be from exact ones.
//!
//! A tensor core adds a block of products to its running sum. It truncates each of them, the running sum and the result
//! toward zero, to some number of bits below the largest exponent among them.

use super::portable::NATIVE_FP8;
use crate::device::GemmKernel::{self, CublasLt, Hopper, Portable};
use crate::device::{Cuda, HOPPER};
use crate::kernels::gemm_rule::OLDEST_FOR_LIBRARY_FP8;
use crate::sync::lock;

/// The products that Hopper's kernel sums before they join a total in f32. cuBLASLt is taken to do the same.
const PROMOTION_INTERVAL: usize = 128;
const PORTABLE_PROMOTION_INTERVAL: usize = 32;

#[derive(Clone, Copy)]
struct TensorCore {
    block: usize,
    bits: i32,
}

const ADA_FP8: TensorCore = TensorCore { block: 16, bits: 13 };
const HOPPER_FP8: TensorCore = TensorCore { block: 32, bits: 13 };
/// Ampere's. Later GPUs take larger blocks.
const WIDENED_TO_F16: TensorCore = TensorCore { block: 8, bits: 23 };

impl TensorCore {
    /// Of a sum of this many products of both signs, as a share of its size.
    ///
    /// The products' truncations have their signs, and so add up like noise. Those of the running sum all point toward
    /// zero, and cost up to one unit for each block.
    fn error(self, products: usize) -> f64 {
        ((products as f64).sqrt() + products.div_ceil(self.block) as f64) * 0.5f64.powi(self.bits)
    }
}

/// For the least exact kernel that this handle may choose.
pub(in crate::kernels::gemm) fn fp8_sum_error(cuda: Cuda<'_>, k: usize, is_fast: bool) -> f64 {
    let capability = cuda.gpu.capability;
    let pinned = lock(cuda.gemm).pinned;
    let is_allowed = |kernel: GemmKernel| kernel == Portable || pinned.is_none_or(|pinned| pinned == kernel);
    let unpromoted = if is_fast { k } else { k.min(PROMOTION_INTERVAL) };
    let error = |kernel| match kernel {
        Portable if NATIVE_FP8.contains(&capability) => ADA_FP8.error(k.min(PORTABLE_PROMOTION_INTERVAL)),
        Portable => WIDENED_TO_F16.error(k),
        Hopper if capability == HOPPER => HOPPER_FP8.error(unpromoted),
        CublasLt if capability >= OLDEST_FOR_LIBRARY_FP8 && cuda.gpu.cublaslt().is_ok() => {
            if capability < HOPPER { ADA_FP8 } else { HOPPER_FP8 }.error(unpromoted)
        }
        Hopper | CublasLt => 0.0,
    };
    [Portable, Hopper, CublasLt].into_iter().filter(|&kernel| is_allowed(kernel)).map(error).fold(0.0, f64::max)
}
