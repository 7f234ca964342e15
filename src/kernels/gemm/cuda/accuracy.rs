//! How far each kernel's FP8 sums may be from exact ones.
//!
//! A tensor core adds a block of products to its accumulator at once. It truncates the products, the accumulator and
//! the result toward zero, to some number of bits below the largest exponent among them. A kernel limits the damage by
//! promotion: every so often along `k`, it adds the tensor core's accumulator to a total in f32, and starts again.

use crate::device::GemmKernel::{self, CublasLt, Hopper, Multistage, Portable};
use crate::device::{Cuda, HOPPER};
use crate::kernels::gemm_rule::{MIN_CUBLASLT_FP8_CAPABILITY, NATIVE_FP8_CAPABILITIES};
use crate::sync::lock;

/// The steps of `k` between promotions in Hopper's kernel. cuBLASLt is assumed to do the same.
const PROMOTION_INTERVAL: usize = 128;
/// The same in the portable and multistage kernels, where they multiply FP8 natively.
const PORTABLE_PROMOTION_INTERVAL: usize = 32;

#[derive(Clone, Copy)]
struct TensorCore {
    /// The products that it adds at once.
    block_size: usize,
    /// The bits that it keeps below the largest exponent.
    mantissa_bits: i32,
}

const ADA_FP8: TensorCore = TensorCore { block_size: 16, mantissa_bits: 13 };
const HOPPER_FP8: TensorCore = TensorCore { block_size: 32, mantissa_bits: 13 };
/// For FP8 that was widened to 16 bits. Later GPUs take larger blocks, and so err less.
const AMPERE_F16: TensorCore = TensorCore { block_size: 8, mantissa_bits: 23 };

impl TensorCore {
    /// The relative error of a sum of this many products of both signs.
    ///
    /// The products' truncations have their signs, and so add up like noise. Those of the accumulator all point toward
    /// zero, and cost up to one unit in the last place for each block.
    fn relative_error(self, products: usize) -> f64 {
        let units_in_last_place = (products as f64).sqrt() + products.div_ceil(self.block_size) as f64;
        units_in_last_place * 0.5f64.powi(self.mantissa_bits)
    }
}

/// The relative error of FP4 that was widened to 16 bits. The tensor cores that take FP4 keep more.
pub(in crate::kernels::gemm) fn fp4_sum_error(k: usize) -> f64 {
    AMPERE_F16.relative_error(k)
}

/// The relative error of the least exact kernel that this device may select.
pub(in crate::kernels::gemm) fn fp8_sum_error(cuda: Cuda<'_>, k: usize, has_fast_accum: bool) -> f64 {
    let capability = cuda.gpu.capability;
    let pinned = lock(cuda.gemm).pinned;
    // The portable kernel takes whatever a pinned one cannot.
    let may_be_selected = |kernel: GemmKernel| kernel == Portable || pinned.is_none_or(|pinned| pinned == kernel);
    let unpromoted_k = if has_fast_accum { k } else { k.min(PROMOTION_INTERVAL) };
    let has_native_fp8 = NATIVE_FP8_CAPABILITIES.contains(&capability);
    let error_of = |kernel| match kernel {
        Multistage if has_native_fp8 && has_fast_accum => ADA_FP8.relative_error(k),
        // Even on such a GPU, both kernels widen some operands.
        Portable | Multistage if has_native_fp8 => {
            ADA_FP8.relative_error(k.min(PORTABLE_PROMOTION_INTERVAL)).max(AMPERE_F16.relative_error(k))
        }
        Portable | Multistage => AMPERE_F16.relative_error(k),
        Hopper if capability == HOPPER => HOPPER_FP8.relative_error(unpromoted_k),
        CublasLt if capability >= MIN_CUBLASLT_FP8_CAPABILITY && cuda.gpu.cublaslt().is_ok() => {
            let tensor_core = if capability < HOPPER { ADA_FP8 } else { HOPPER_FP8 };
            tensor_core.relative_error(unpromoted_k)
        }
        // This GPU does not run FP8 on that kernel.
        Hopper | CublasLt => 0.0,
    };
    [Portable, Multistage, Hopper, CublasLt]
        .into_iter()
        .filter(|&kernel| may_be_selected(kernel))
        .map(error_of)
        .fold(0.0, f64::max)
}
