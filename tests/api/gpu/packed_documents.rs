//! A NaN or an infinity in one packed document must not reach the others, on the portable kernels and on Hopper's.

use ottava::GemmKernel;

use super::{ONE_GPU, on_gpu};
use crate::common::*;
use crate::packed_documents::{check_attention, check_layer};

#[test]
fn on_the_portable_kernels() {
    on_gpu(ONE_GPU, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Portable))?;
        check_attention(gpu, DType::F32, 36)?;
        check_attention(gpu, DType::BF16, 64)?;
        for recipe in every_recipe() {
            check_layer(gpu, recipe, f32::NAN)?;
        }
        Ok(())
    });
}

#[test]
fn on_hoppers_kernels() {
    on_gpu(&["sm_90"], |gpu| {
        for dtype in [DType::BF16, DType::F16] {
            check_attention(gpu, dtype, 64)?;
            check_attention(gpu, dtype, 128)?;
        }
        if gpu.compute_capability() == Some(90) {
            gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        }
        check_layer(gpu, Some(Recipe::block(Format::Hybrid)), f32::INFINITY)?;
        assert_eq!(gpu.rejections(), []);
        Ok(())
    });
}
