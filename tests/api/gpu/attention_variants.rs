//! Soft caps and unequal key and value sizes, in each family of attention kernels.

use ottava::modules::{Softmax, Window};
use ottava::{AttentionProducts, GemmKernel};

use super::*;
use crate::attention_variants::{Case, both_passes, extreme_caps};

#[test]
fn the_portable_kernels_and_the_cache_match_the_cpu_at_every_size_and_cap() {
    on_gpu(ONE_GPU, |gpu| {
        for (dtype, tolerance) in [(DType::F32, 2e-5), (DType::BF16, 1e-2)] {
            for case in Case::of_every_size(35, dtype) {
                assert_like_cpu(gpu, tolerance, case, |device| {
                    Ok([case.run(device)?, vec![case.run_with_cache(device)?]].concat())
                });
            }
        }
        for case in extreme_caps() {
            assert_like_cpu(gpu, 2e-5, case, |device| case.run(device));
        }
        Ok(())
    });
}

/// Runs a plain case and one with every option on `model`, and counts the launches of each of `kernels`.
fn check_capped_kernels(model: &str, case: Case, prepare: impl Fn(&Device) -> Result<()>, kernels: [&str; 3]) {
    let Some(log) = interpreter_log_of(model, &[], |gpu| {
        prepare(gpu)?;
        let tolerance = if case.dtype == DType::BF16 { 6e-3 } else { 1e-3 };
        assert_like_cpu(gpu, tolerance, case, |device| case.run(device));
        assert_like_cpu(gpu, tolerance, "every option", |device| {
            let window = Window { behind: Some(100), ahead: Some(21) };
            let builder = case.builder().mask_type(MaskType::Arbitrary).window(window);
            let builder = builder.alibi(true).softmax(Softmax::OffByOne).attention_dropout(0.2);
            let is_masked: Vec<_> = (0..case.tokens * case.tokens).map(|index| index % 11 == 3).collect();
            let mask = Tensor::from_slice(device, &[case.tokens; 2], &is_masked)?;
            both_passes(builder, &case.inputs(device), &AttentionInputs::default().mask(&mask))
        });
        assert_eq!(gpu.rejections(), []);
        Ok(())
    }) else {
        return;
    };
    for kernel in kernels {
        // A probe and two cases.
        assert_eq!(launches(&log, &format!("{kernel}_{}_128_capped", case.dtype)).len(), 3, "{kernel}");
    }
}

const CAPPED: Case = Case { tokens: 140, key_size: 128, value_size: 128, soft_cap: Some(1.5), dtype: DType::BF16 };
const MULTISTAGE: [&str; 3] = ["multistage_outputs", "multistage_queries", "multistage_keys"];

#[test]
fn the_multistage_kernels_cap_scores_on_an_a100() {
    check_capped_kernels("sm_80", CAPPED, |gpu| gpu.pin_gemm(Some(GemmKernel::Multistage)), MULTISTAGE);
}

#[test]
fn hopper_leaves_capped_heads_of_64_to_the_multistage_kernels() {
    let case = Case { key_size: 64, value_size: 64, dtype: DType::F16, ..CAPPED };
    check_capped_kernels("sm_90", case, |_| Ok(()), MULTISTAGE);
}

#[test]
fn hopper_caps_scores_with_seven_products_even_if_five_are_chosen() {
    let choose_five = |gpu: &Device| gpu.set_attention_products(AttentionProducts::Five);
    check_capped_kernels("sm_90", CAPPED, choose_five, ["outputs", "queries", "keys"]);
}
