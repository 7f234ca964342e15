//! The multistage GEMM and attention kernels, which every GPU can run.

use ottava::GemmKernel;
use ottava::fp8::Role;

use super::hopper::{TWO_SMS, check_accumulating_step, check_matmul, uneven_matrix};
use super::hopper_attention::{check_every_layout_and_option, check_huge_scores, check_masked_and_bad_queries};
use super::*;

/// How often kernels whose names start with `kernel` were launched. None of them may meet a bank conflict.
fn count_launches(log: &str, kernel: &str) -> usize {
    let lines = launches(log, kernel);
    assert!(lines.iter().all(|line| log_counter(line, "bank_conflicts") == 0), "{lines:?}");
    lines.len()
}

/// One way to run a linear, and the L2 tolerance of its results.
#[derive(Clone, Copy, Debug)]
struct Precision {
    recipe: Option<Recipe>,
    dtype: DType,
    tolerance: f64,
}

const BF16: Precision = Precision { recipe: None, dtype: DType::BF16, tolerance: 1e-3 };
const F16: Precision = Precision { recipe: None, dtype: DType::F16, tolerance: 2e-4 };

fn fp8(recipe: impl Into<Recipe>) -> Precision {
    Precision { recipe: Some(recipe.into()), dtype: DType::F32, tolerance: 2e-6 }
}

/// Checks fprop, dgrad and wgrad on the multistage kernel, and returns the log.
fn check_linear_gemms(gpu: &str, precisions: &[Precision]) -> Option<String> {
    let log = interpreter_log_of(gpu, &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Multistage))?;
        // Between them, these give each GEMM more k-tiles than stages, and several ragged tiles along m and n.
        for size in [[135, 336, 272], [331, 48, 16]] {
            for &Precision { recipe, dtype, tolerance } in precisions {
                let tolerance = tolerance + tensor_core_allowance(gpu, recipe, 336);
                check_accumulating_step(gpu, recipe, dtype, size, tolerance)?;
            }
        }
        Ok(())
    })?;
    // Each of the three GEMMs runs in a probe and in two steps.
    assert_eq!(count_launches(&log, "multistage_"), 9 * precisions.len());
    Some(log)
}

#[test]
fn products_of_halves_match_the_cpu() {
    check_linear_gemms("sm_80", &[BF16, F16]);
}

#[test]
fn an_a100_widens_fp8_in_one_launch_for_each_gemm() {
    let recipes = [Recipe::current(Format::Hybrid), Recipe::block(Format::Hybrid), Recipe::mxfp8(Format::E4M3)];
    let Some(log) = check_linear_gemms("sm_80", &recipes.map(fp8)) else { return };
    assert_eq!(count_launches(&log, "widen_fp8"), count_launches(&log, "multistage_bf16"));
}

#[test]
fn ada_multiplies_fp8_with_one_scale() {
    let fast = Precision { recipe: Some(CurrentScaling::new(Format::E5M2).fast_accumulation(true).into()), ..BF16 };
    let Some(log) = check_linear_gemms("sm_89", &[fp8(Recipe::current(Format::Hybrid)), fast]) else { return };
    let kernels = ["e4m3_e4m3_promoted", "e5m2_e4m3_promoted", "e5m2_e5m2_fast", "e5m2_e5m2_promoted"];
    assert_eq!(kernels.map(|kernel| count_launches(&log, &format!("multistage_{kernel}"))), [3, 6, 3, 6]);
}

#[test]
fn ada_multiplies_fp8_with_block_scales() {
    let recipes = [Recipe::block(Format::Hybrid), Recipe::mxfp8(Format::E4M3)];
    let Some(log) = check_linear_gemms("sm_89", &recipes.map(fp8)) else { return };
    let kernels = ["e4m3_e4m3_block_2d", "e5m2_e4m3_block_2d", "e5m2_e4m3_block_1d", "e4m3_e4m3_mx"];
    assert_eq!(kernels.map(|kernel| count_launches(&log, &format!("multistage_{kernel}"))), [3, 3, 3, 9]);
}

/// Each combination is a kernel of its own.
#[test]
fn every_pair_of_fp8_types_runs_with_every_kind_of_sum() {
    let Some(log) = interpreter_log_of("sm_89", &[], |gpu| {
        use Role::*;
        gpu.pin_gemm(Some(GemmKernel::Multistage))?;
        let fast = CurrentScaling::new(Format::Hybrid).fast_accumulation(true).into();
        let size = [9, 72, 336];
        // Under the hybrid format, only a gradient is E5M2. Under block scaling, only a weight has square blocks.
        for recipe in
            [fast, Recipe::current(Format::Hybrid), Recipe::block(Format::Hybrid), Recipe::mxfp8(Format::Hybrid)]
        {
            for roles in [[Input, Input], [Gradient, Input], [Gradient, Gradient], [Input, Gradient]] {
                check_matmul(gpu, recipe, roles, size)?;
            }
        }
        check_matmul(gpu, Recipe::block(Format::Hybrid), [Input, Weight], size)?;
        check_matmul(gpu, Recipe::block(Format::Hybrid), [Gradient, Weight], size)?;
        check_matmul(gpu, Recipe::block(Format::E5M2), [Input, Weight], size)
    }) else {
        return;
    };
    for types in ["e4m3_e4m3", "e5m2_e4m3", "e5m2_e5m2"] {
        let counts = ["fast", "promoted", "block_2d", "block_1d", "mx"]
            .map(|sums| count_launches(&log, &format!("multistage_{types}_{sums}")));
        // Each runs in a probe too. Mixed types are always promoted.
        assert_eq!(counts, if types == "e5m2_e4m3" { [0, 4, 2, 2, 2] } else { [2; 5] }, "{types}");
    }
    // E4M3 times E5M2 is widened.
    assert_eq!(count_launches(&log, "multistage_bf16"), 2 * 4);
}

#[test]
fn the_epilogue_gives_the_bits_of_the_portable_kernel() {
    on_gpu(ONE_GPU, |gpu| {
        for precision in [BF16, F16, fp8(Recipe::current(Format::E4M3))] {
            let Precision { recipe, dtype, .. } = precision;
            let [found, expected] = [GemmKernel::Multistage, GemmKernel::Portable].map(|kernel| {
                gpu.pin_gemm(Some(kernel))?;
                let linear = Linear::builder(48, 264).build(Scope::new(gpu, 0).with_dtype(dtype))?;
                perturb_parameters(&linear, 1.0);
                let addend = ops::cast(&random(gpu, &[137, 264], 2), dtype)?;
                let epilogue = Epilogue::default().accumulate(&addend).residual(&uneven_matrix(gpu, 137, 264, dtype)?);
                let input = uneven_matrix(gpu, 137, 48, dtype)?;
                linear.forward_with(&Context::inference(gpu, recipe)?, &input, epilogue)?.0.output.into_dense()
            });
            assert_identical(&[found?], &[expected?]);
        }
        Ok(())
    });
}

/// Checks all three grouped GEMMs. The groups start at odd rows, and one is empty.
fn check_grouped_gemms(gpu: &str, precisions: &[Precision]) -> Option<String> {
    interpreter_log_of(gpu, &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Multistage))?;
        for &Precision { recipe, dtype, tolerance } in precisions {
            assert_like_cpu(gpu, tolerance + tensor_core_allowance(gpu, recipe, 256), (recipe, dtype), |device| {
                let grouped = GroupedLinear::builder(3, 48, 144).build(Scope::new(device, 0).with_dtype(dtype))?;
                perturb_parameters(&grouped, 0.1);
                let offsets = indices(device, &[4], &[0, 141, 141, 170]);
                let upload = |columns| uneven_matrix(&cpu(), 170, columns, dtype)?.to_device(device);
                let results = Autocast::new(device, recipe)?.step(&grouped, |cx| {
                    let (output, saved) = grouped.forward(cx, &upload(48)?, &offsets)?;
                    Ok(vec![output, grouped.backward(cx, saved, &upload(144)?)?])
                })?;
                Ok([results, gradients(&grouped)].concat())
            });
        }
        Ok(())
    })
}

#[test]
fn grouped_products_match_the_cpu_on_an_a100() {
    let precisions = [BF16, fp8(Recipe::current(Format::Hybrid)), fp8(Recipe::block(Format::Hybrid))];
    let Some(log) = check_grouped_gemms("sm_80", &precisions) else { return };
    assert_eq!(count_launches(&log, "multistage_bf16"), 6 * precisions.len());
}

#[test]
fn grouped_products_match_the_cpu_on_ada() {
    let recipes = [Recipe::current(Format::Hybrid), Recipe::block(Format::Hybrid), Recipe::mxfp8(Format::E4M3)];
    let Some(log) = check_grouped_gemms("sm_89", &recipes.map(fp8)) else { return };
    // Only wgrad is widened.
    assert_eq!(count_launches(&log, "multistage_e"), 4 * recipes.len());
    assert_eq!(count_launches(&log, "multistage_bf16_weight_gradient"), 2 * recipes.len());
}

#[test]
fn the_fixed_rule_leaves_small_and_unaligned_gemms_to_the_portable_kernel() {
    let Some(log) = interpreter_log_of("sm_80", TWO_SMS, |gpu| {
        let multiply = |dtype, recipe, [m, n, k]: [usize; 3]| {
            let linear = Linear::builder(k, n).build(Scope::new(gpu, 0).with_dtype(dtype))?;
            linear.forward(&Context::inference(gpu, recipe)?, &Tensor::full(gpu, &[m, k], dtype, 1.0)?).map(drop)
        };
        for size in [[128, 256, 16], [64, 512, 16], [136, 256, 12], [136, 252, 16]] {
            multiply(DType::F16, None, size)?;
        }
        multiply(DType::BF16, Some(delayed()), [512, 512, 16])?;
        multiply(DType::BF16, None, [136, 256, 16])
    }) else {
        return;
    };
    assert_eq!(["f16_forward", "fp8_forward"].map(|kernel| count_launches(&log, kernel)), [4, 1]);
    assert_eq!(["multistage_", "multistage_bf16_forward"].map(|kernel| count_launches(&log, kernel)), [2, 2]);
}

#[test]
fn a_gemm_that_disagrees_is_never_used() {
    interpreter_log_of("sm_80", &[TWO_SMS, &[("PTX_SIM_FAULT", "prefetch")]].concat(), |gpu| {
        let multiply = |device: &Device| {
            let linear = Linear::builder(16, 256).build(Scope::new(device, 0).with_dtype(DType::F16))?;
            let input = uneven_matrix(device, 136, 16, DType::F16)?;
            Ok(vec![linear.forward(&Context::inference(device, None)?, &input)?.0])
        };
        assert_like_cpu(gpu, F16.tolerance, "the default heuristic", multiply);
        let [rejection] = &gpu.rejections()[..] else { panic!("{:?}", gpu.rejections()) };
        assert!(rejection.kernel.starts_with("multistage forward"), "{rejection:?}");
        gpu.pin_gemm(Some(GemmKernel::Multistage))?;
        assert_refused(multiply(gpu), &["multistage was chosen, but disagrees", "output[0, "]);
        Ok(())
    });
}

/// Checks attention with each pair of head dimensions, for the queries and for the values.
fn check_attention(gpu: &str, dtype: DType, head_dims: &[[usize; 2]]) {
    let Some(log) = interpreter_log_of(gpu, &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Multistage))?;
        for &head_dims in head_dims {
            check_every_layout_and_option(gpu, dtype, head_dims, if dtype == DType::BF16 { 6e-3 } else { 1e-3 });
        }
        Ok(())
    }) else {
        return;
    };
    for kernel in ["multistage_outputs", "multistage_queries", "multistage_keys"] {
        // A probe and five cases.
        assert_eq!(count_launches(&log, kernel), 6 * head_dims.len(), "{kernel}");
    }
}

#[test]
fn attention_in_bf16_matches_the_cpu_on_an_a100() {
    check_attention("sm_80", DType::BF16, &[[64, 64], [128, 128]]);
}

#[test]
fn attention_in_f16_matches_the_cpu_on_ada() {
    check_attention("sm_89", DType::F16, &[[64, 64], [128, 128]]);
}

#[test]
fn attention_pads_smaller_heads_on_an_a100() {
    check_attention("sm_80", DType::F16, &[[24, 40], [80, 8]]);
}

#[test]
fn attention_pads_smaller_heads_on_ada() {
    check_attention("sm_89", DType::BF16, &[[56, 104]]);
}

#[test]
fn attention_copes_with_huge_masked_and_bad_values() {
    on_gpu(ONE_GPU, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Multistage))?;
        check_huge_scores(gpu)?;
        check_masked_and_bad_queries(gpu)?;
        for head_dim in [64, 128] {
            crate::packed_documents::check_attention(gpu, DType::BF16, head_dim)?;
        }
        assert_eq!(gpu.rejections(), []);
        Ok(())
    });
}

/// The second block of keys then has no tile to stream.
#[test]
fn keys_that_no_query_sees_get_a_gradient_of_zero() {
    on_gpu(ONE_GPU, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Multistage))?;
        for dtype in [DType::BF16, DType::F16] {
            let builder = DotProductAttention::builder(1, 64).mask_type(MaskType::Causal);
            let module = builder.build(Scope::new(gpu, 0).with_dtype(dtype))?;
            let tokens = |count, seed| ops::cast(&random(gpu, &[count, 1, 1, 64], seed), dtype);
            let qkv = [&tokens(20, 0)?, &tokens(140, 1)?, &tokens(140, 2)?];
            let found = Autocast::new(gpu, None)?.step(&module, |cx| {
                let (output, saved) = module.forward(cx, qkv, &AttentionInputs::default())?;
                module.backward(cx, saved, &output)
            })?;
            for gradient in [found.key, found.value] {
                for (token, row) in values(&gradient).chunks(64).enumerate() {
                    assert_eq!(row == [0.0; 64], token >= 20, "{dtype} {token}");
                }
            }
        }
        Ok(())
    });
}

/// A step of attention that reads Q, K and V in the output of one projection.
fn attend(device: &Device, tokens: usize, head_dim: usize) -> Result<Vec<Tensor>> {
    let builder = MultiheadAttention::builder(16, 4).gqa_groups(2).kv_channels(head_dim).fuse_qkv_params(true);
    let module = builder.build(Scope::new(device, 0).with_dtype(DType::F16))?;
    perturb_parameters(&module, 0.3);
    let rows = |seed| ops::cast(&random(&cpu(), &[tokens, 2, 16], seed), DType::F16)?.to_device(device);
    Ok(train_step(&Autocast::new(device, None)?, &module, &rows(0)?, &rows(1)?).to_vec())
}

#[test]
fn the_fixed_rule_leaves_short_sequences_and_unaligned_heads_to_the_portable_attention() {
    let Some(log) = interpreter_log_of("sm_89", &[], |gpu| {
        for (tokens, head_dim) in [(127, 32), (131, 36), (131, 32)] {
            assert_like_cpu(gpu, 1e-3, (tokens, head_dim), |device| attend(device, tokens, head_dim));
        }
        gpu.pin_gemm(Some(GemmKernel::Portable))?;
        attend(gpu, 131, 32).map(drop)
    }) else {
        return;
    };
    let kernels = ["forward_float16", "backward_float16", "multistage_outputs", "multistage_keys"];
    assert_eq!(kernels.map(|kernel| launches(&log, kernel).len()), [3, 3, 2, 2]);
}

#[test]
fn attention_that_disagrees_is_never_used() {
    interpreter_log_of("sm_89", &[("PTX_SIM_FAULT", "prefetch")], |gpu| {
        assert_like_cpu(gpu, 1e-3, "the default heuristic", |device| attend(device, 131, 32));
        assert_eq!(gpu.rejected_kernels(), ["multistage attention float16 64"]);
        Ok(())
    });
}
