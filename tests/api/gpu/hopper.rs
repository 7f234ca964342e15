//! Hopper's own GEMM (sm_90a), and the fallbacks when it or Hopper's attention fails its probe.

use ottava::GemmKernel;
use ottava::comm::Reduction;
use ottava::fp8::{CurrentScaling, FirstScale, Role};

use super::{assert_like_cpu, interpreter_log_of, launches, log_counter, tensor_core_allowance};
use crate::common::*;

/// With so few SMs, each block takes several tiles, and the heuristic also picks the wide tiles.
pub const TWO_SMS: &[(&str, &str)] = &[("PTX_SIM_PROCESSORS", "2")];

/// A random matrix whose rows and columns differ in magnitude, so that its block scales do.
pub fn uneven_matrix(device: &Device, rows: usize, columns: usize, dtype: DType) -> Result<Tensor> {
    let sizes: Vec<_> =
        (0..rows * columns).map(|index| 1.5f32.powi((index / columns % 7 + index % columns / 100) as i32)).collect();
    ops::cast(&ops::multiply(&random(device, &[rows, columns], 1), &tensor(device, &[rows, columns], &sizes))?, dtype)
}

/// Checks one step of a linear on uneven matrices, whose wgrad is added to an earlier gradient.
pub fn check_accumulating_step(
    gpu: &Device,
    recipe: Option<Recipe>,
    dtype: DType,
    [tokens, in_features, out_features]: [usize; 3],
    tolerance: f64,
) -> Result<()> {
    let host = cpu();
    let input = uneven_matrix(&host, tokens, in_features, DType::F32)?;
    let grad_output = uneven_matrix(&host, tokens, out_features, DType::F32)?;
    let earlier_wgrad = random(&host, &[out_features, in_features], 2);
    assert_linear_step_on_gpu(gpu, tolerance, (recipe, dtype, tokens), |device| {
        let scope = Scope::new(device, 0).with_dtype(dtype).with_f32_gradients(true);
        let linear = Linear::builder(in_features, out_features).build(scope)?;
        perturb_parameters(&linear, 0.1);
        linear.weight().set_gradient(&earlier_wgrad.to_device(device)?)?;
        let upload = |matrix| ops::cast(matrix, dtype)?.to_device(device);
        Ok(LinearStep { linear, recipe, input: upload(&input)?, grad_output: upload(&grad_output)? })
    });
    Ok(())
}

/// Checks fprop, dgrad and wgrad for each recipe, dtype and L2 tolerance.
fn check_linear_gemms(recipes: &[(Option<Recipe>, DType, f64)]) {
    let Some(log) = interpreter_log_of("sm_90", TWO_SMS, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        // Between them, these give each GEMM more k-blocks than pipeline stages, and ragged tiles of both widths.
        // In the fourth, the tiles of a row each transpose several k-blocks of A, and wgrad multicasts.
        // In the last one's dgrad, the second tile of a cluster lies wholly outside the result.
        for size in [[264, 912, 112], [135, 112, 912], [904, 48, 272], [40, 496, 464], [1033, 144, 16]] {
            let longest_sum = size.into_iter().max().unwrap();
            for &(recipe, dtype, tolerance) in recipes {
                let tolerance = tolerance + tensor_core_allowance(gpu, recipe, longest_sum);
                check_accumulating_step(gpu, recipe, dtype, size, tolerance)?;
            }
        }
        Ok(())
    }) else {
        return;
    };
    let narrow = launches(&log, "tiles_128");
    let wide = launches(&log, "tiles_256");
    let probes = launches(&log, "fp8_").len() + launches(&log, "bf16_").len() + launches(&log, "f16_").len();
    assert!(narrow.len() + wide.len() == 15 * recipes.len() + probes);
    // MXFP8 has only the narrow tiles.
    let with_both_widths = recipes.iter().filter(|(recipe, ..)| *recipe != Some(Recipe::mxfp8(Format::Hybrid))).count();
    assert!(with_both_widths == 0 || narrow.len().min(wide.len()) > 2 * with_both_widths);
    assert!(narrow.iter().chain(&wide).all(|line| log_counter(line, "bank_conflicts") == 0));
}

#[test]
fn products_of_halves_match_the_cpu() {
    check_linear_gemms(&[(None, DType::BF16, 1e-3), (None, DType::F16, 2e-4)]);
}

#[test]
fn products_with_one_scale_match_the_cpu() {
    let fast_accumulation = CurrentScaling::new(Format::E5M2).fast_accumulation(true).into();
    check_linear_gemms(&[
        (Some(Recipe::current(Format::Hybrid)), DType::F32, 2e-6),
        (Some(fast_accumulation), DType::BF16, 1e-3),
    ]);
}

#[test]
fn products_with_block_scales_match_the_cpu() {
    check_linear_gemms(&[(Some(Recipe::block(Format::Hybrid)), DType::F32, 2e-6)]);
}

#[test]
fn mxfp8_products_match_the_cpu() {
    check_linear_gemms(&[(Some(Recipe::mxfp8(Format::Hybrid)), DType::F32, 2e-6)]);
}

#[test]
fn grouped_products_match_the_cpu() {
    let recipes = [
        (None, DType::BF16, 4e-3),
        (None, DType::F16, 5e-4),
        (Some(Recipe::current(Format::Hybrid)), DType::BF16, 4e-3),
        (Some(Recipe::block(Format::Hybrid)), DType::F32, 1e-5),
        (Some(Recipe::mxfp8(Format::Hybrid)), DType::F32, 1e-5),
    ];
    let Some(log) = interpreter_log_of("sm_90", TWO_SMS, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        for (recipe, dtype, tolerance) in recipes {
            let tolerance = tolerance + tensor_core_allowance(gpu, recipe, 256);
            // Between them, these give each GEMM tiles of both widths.
            for [in_features, out_features] in [[80, 240], [208, 48]] {
                assert_like_cpu(gpu, tolerance, (recipe, dtype, in_features), |device| {
                    let input = uneven_matrix(device, GROUP_ROWS, in_features, dtype)?;
                    grouped_step(recipe, &input, &uneven_matrix(device, GROUP_ROWS, out_features, dtype)?)
                });
            }
        }
        Ok(())
    }) else {
        return;
    };
    let steps = 2 * 2 * recipes.len();
    // The portable kernel also sums each bias's gradient, as a wgrad with one column.
    let probes = launches(&log, "").iter().filter(|line| line.contains("gemm_grouped")).count() - steps;
    let hopper = launches(&log, "tiles_");
    assert_eq!(hopper.len(), 3 * steps + probes);
    assert!(launches(&log, "tiles_128").len().min(launches(&log, "tiles_256").len()) > 2 * recipes.len());
    assert!(
        hopper.iter().chain(&launches(&log, "transpose_groups")).all(|line| log_counter(line, "bank_conflicts") == 0)
    );
}

/// Two groups are empty, and one ends where a k-block of 16-bit values does.
const GROUP_OFFSETS: [i32; 7] = [0, 0, 131, 132, 132, 196, 281];
const GROUP_ROWS: usize = 281;

/// The output and the gradients of the input and the parameters, which accumulate over two steps.
fn grouped_step(recipe: Option<Recipe>, input: &Tensor, grad_output: &Tensor) -> Result<Vec<Tensor>> {
    let device = input.device();
    let scope = Scope::new(device, 0).with_dtype(input.dtype());
    let linear =
        GroupedLinear::builder(GROUP_OFFSETS.len() - 1, input.shape()[1], grad_output.shape()[1]).build(scope)?;
    perturb_parameters(&linear, 0.2);
    let offsets = indices(device, &[GROUP_OFFSETS.len()], &GROUP_OFFSETS);
    let autocast = Autocast::new(device, recipe)?;
    let step = || {
        autocast.step(&linear, |cx| {
            let (output, saved) = linear.forward(cx, input, &offsets)?;
            Ok(vec![output, linear.backward(cx, saved, grad_output)?])
        })
    };
    step()?;
    Ok([step()?, gradients(&linear)].concat())
}

#[test]
fn a_nan_in_one_group_reaches_no_other() {
    interpreter_log_of("sm_90", TWO_SMS, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        for recipe in [None, Some(Recipe::current(Format::Hybrid)), Some(Recipe::mxfp8(Format::Hybrid))] {
            let [found, expected] = [gpu, &cpu()].map(|device| {
                // The group of one row is all NaN.
                let rows: Vec<_> = (0..GROUP_ROWS).map(|row| if row == 131 { f32::NAN } else { 1.0 }).collect();
                let operand =
                    ops::multiply(&random(device, &[GROUP_ROWS, 16], 0), &tensor(device, &[GROUP_ROWS, 1], &rows))?;
                let operand = ops::cast(&operand, DType::BF16)?;
                let is_nan = |result: &Tensor| Ok(result.to_f32()?.into_iter().map(f32::is_nan).collect());
                grouped_step(recipe, &operand, &operand)?.iter().map(is_nan).collect::<Result<Vec<Vec<_>>>>()
            });
            assert!(found? == expected?, "{recipe:?}");
        }
        Ok(())
    });
}

/// Compares one FP8 GEMM of random operands with both the exact result and the CPU's.
pub fn check_matmul(gpu: &Device, recipe: Recipe, [a_role, b_role]: [Role; 2], [m, n, k]: [usize; 3]) -> Result<()> {
    let case = (recipe, a_role, b_role, m, n, k);
    let host = cpu();
    let [a, b] = &ops::split(&random(&host, &[m + n, k], 0), 0, &[m, n])?[..] else { panic!("two operands") };
    let multiply = |device: &Device| {
        let cast = |matrix: &Tensor, role| Quantizer::standalone(recipe, role)?.quantize(&matrix.to_device(device)?);
        ops::matmul(&cast(a, a_role)?, &cast(b, b_role)?)
    };
    let found = multiply(gpu)?;
    ExactGemm::of_casts(recipe, (a, a_role), (b, b_role))?.assert_bounds(&found, case);
    assert_all_close(&[found], &[multiply(&host)?], 2e-6 + tensor_core_allowance(gpu, recipe, k), case);
    Ok(())
}

#[test]
fn e4m3_meets_e5m2_and_fast_accumulation_skips_the_promotion() {
    let Some(log) = interpreter_log_of("sm_90", &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        for fast_accumulation in [false, true] {
            let recipe = Recipe::from(CurrentScaling::new(Format::Hybrid).fast_accumulation(fast_accumulation));
            check_matmul(gpu, recipe, [Role::Input, Role::Gradient], [16, 16, 4096])?;
        }
        Ok(())
    }) else {
        return;
    };
    let [_, promoted, _, fast_accumulation] = launches(&log, "tiles_")[..] else { panic!("{log}") };
    // Each of eight warps adds 64 sums after each of 32 steps.
    assert!(log_counter(promoted, "instructions") >= log_counter(fast_accumulation, "instructions") + 8 * 60 * 32);
}

/// Each combination has a main loop of its own in the kernel.
#[test]
fn every_pair_of_fp8_types_runs_with_every_accumulation_mode_at_both_widths() {
    let Some(log) = interpreter_log_of("sm_90", TWO_SMS, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        let fast_accumulation = CurrentScaling::new(Format::Hybrid).fast_accumulation(true).into();
        for recipe in [Recipe::current(Format::Hybrid), fast_accumulation, Recipe::block(Format::Hybrid)] {
            // Under the hybrid format these are E4M3 and E5M2.
            let roles = [Role::Input, Role::Gradient];
            for [left, right] in roles.into_iter().flat_map(|left| roles.map(|right| [left, right])) {
                for n in [16, 512] {
                    check_matmul(gpu, recipe, [left, right], [8, n, 16])?;
                }
            }
        }
        Ok(())
    }) else {
        return;
    };
    // Each also has a probe.
    assert_eq!(["tiles_128", "tiles_256"].map(|kernel| launches(&log, kernel).len()), [2 * 12; 2]);
}

/// A weight's blocks are square under the block recipe, and MXFP8's are short. Both have main loops of their own.
#[test]
fn every_pair_of_fp8_types_runs_with_the_scales_of_a_weight() {
    let Some(log) = interpreter_log_of("sm_90", TWO_SMS, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        let formats = [Format::E4M3, Format::E5M2];
        for [a_format, b_format] in formats.into_iter().flat_map(|left| formats.map(|right| [left, right])) {
            for (recipe, n) in [(Recipe::block as fn(Format) -> Recipe, 16), (Recipe::block, 512), (Recipe::mxfp8, 16)]
            {
                let tolerance = 2e-6 + tensor_core_allowance(gpu, recipe(a_format), 48);
                assert_like_cpu(gpu, tolerance, (recipe(a_format), b_format, n), |device| {
                    let cast = |format, role, rows| {
                        let matrix = uneven_matrix(device, rows, 48, DType::F32)?;
                        Quantizer::standalone(recipe(format), role)?.quantize(&matrix)
                    };
                    Ok(vec![ops::matmul(&cast(a_format, Role::Input, 8)?, &cast(b_format, Role::Weight, n)?)?])
                });
            }
        }
        Ok(())
    }) else {
        return;
    };
    // Each also has a probe.
    assert_eq!(["tiles_128", "tiles_256"].map(|kernel| launches(&log, kernel).len()), [2 * 8, 2 * 4]);
}

#[test]
fn the_fused_epilogue_gives_the_bits_of_separate_kernels() {
    use Activation::*;
    let Some(log) = interpreter_log_of("sm_90", TWO_SMS, |gpu| {
        let unscaled = |format| Recipe::from(DelayedScaling::new(format).first_scale(FirstScale::One));
        for (activation, dtype, format, outputs) in [
            (Some(Gelu), DType::BF16, Format::E4M3, 336),
            (Some(GeluErf), DType::F16, Format::E5M2, 48),
            (Some(Activation::CLAMPED_SWIGLU), DType::BF16, Format::E4M3, 512),
            (Some(SReGlu), DType::F16, Format::E4M3, 272),
            (Some(GeGluErf), DType::BF16, Format::E4M3, 48),
            (None, DType::F16, Format::E5M2, 80),
            (None, DType::F16, Format::E4M3, 200),
            (None, DType::BF16, Format::E4M3, 24),
            (None, DType::BF16, Format::E5M2, 144),
        ] {
            let [fused, separate] = [GemmKernel::Hopper, GemmKernel::Portable].map(|kernel| {
                gpu.pin_gemm(Some(kernel))?;
                let scope = Scope::new(gpu, 0).with_dtype(dtype);
                let first = Linear::builder(16, outputs).init(Init::Normal(1.0)).build(scope.at("first"))?;
                let width =
                    if activation.is_some_and(|activation| activation.is_gated()) { outputs / 2 } else { outputs };
                let next = Linear::builder(width, 8).build(scope.at("next"))?;
                perturb_parameters(&first, 1.0);
                // Some results overflow f16, and most of those the codes.
                let sizes: Vec<_> = (0..137).map(|row| if row % 9 == 0 { 3e4 } else { 1.0 }).collect();
                let x =
                    ops::cast(&ops::multiply(&random(gpu, &[137, 16], 0), &tensor(gpu, &[137, 1], &sizes))?, dtype)?;
                let addend = uneven_matrix(gpu, 137, outputs, dtype)?;
                let output = Autocast::new(gpu, unscaled(format))?.step(&(&first, &next), |cx| {
                    let epilogue =
                        Epilogue::default().accumulate(&addend).next(next.input_quantizer(cx).keeping_dense());
                    let epilogue = match activation {
                        Some(activation) => epilogue.activation(activation),
                        None => epilogue.residual(&addend),
                    };
                    Ok(first.forward_with(&cx.with_recipe(None)?, &x, epilogue)?.0.output)
                })?;
                let codes = output.quantized().unwrap().rowwise().unwrap();
                let bytes =
                    [output.dense().unwrap(), codes.codes(), codes.scales()].map(|tensor| tensor.to_bytes().unwrap());
                Ok::<_, Error>((bytes, amax_histories(&next)))
            });
            assert!(fused? == separate?, "{activation:?}");
        }
        Ok(())
    }) else {
        return;
    };
    // One for each probe, and one for each portable run.
    assert_eq!(launches(&log, "activation").len(), 2 * 5);
}

#[test]
fn dgrad_goes_back_through_the_activation_with_the_bits_of_separate_kernels() {
    use Activation::*;
    let unscaled = Recipe::from(DelayedScaling::new(Format::Hybrid).first_scale(FirstScale::One));
    let cases = [
        (Gelu, DType::BF16, Some(unscaled), [137, 496]),
        // The second tile of the last cluster lies wholly outside the result.
        (SRelu, DType::F16, Some(unscaled), [1033, 144]),
        (GeluErf, DType::F16, None, [137, 48]),
        (Relu, DType::BF16, None, [20, 48]),
    ];
    let Some(log) = interpreter_log_of("sm_90", TWO_SMS, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        for (activation, dtype, recipe, [tokens, ffn_size]) in cases {
            let [fused, separate] = [true, false].map(|is_fused| {
                let scope = Scope::new(gpu, 0).with_dtype(dtype).with_f32_gradients(true);
                let mlp = Mlp::builder(16, ffn_size).activation(activation).build(scope)?;
                perturb_parameters(&mlp, 0.5);
                let input = ops::cast(&random(gpu, &[tokens, 16], 0), dtype)?;
                let grad_output = ops::cast(&random(gpu, &[tokens, 16], 1), dtype)?;
                let grad_input = Autocast::new(gpu, recipe)?.step(&mlp, |cx| {
                    if is_fused {
                        return mlp.backward(cx, mlp.forward(cx, &input)?.1, &grad_output);
                    }
                    let epilogue = Epilogue::default().activation(activation).next(mlp.fc2().input_quantizer(cx));
                    let (activated, fc1_saved) = mlp.fc1().forward_with(cx, &input, epilogue)?;
                    let (_, fc2_saved) = mlp.fc2().forward_with(cx, activated.output, Epilogue::default())?;
                    mlp.fc1().backward(cx, fc1_saved, &mlp.fc2().backward(cx, fc2_saved, &grad_output)?)
                })?;
                let [wgrad, bgrad] = &gradients(mlp.fc1())[..] else { panic!("a weight and a bias") };
                Ok::<_, Error>(([grad_input, wgrad.clone()], amax_histories(&mlp), bgrad.clone()))
            });
            let (fused, separate) = (fused?, separate?);
            assert_identical(&fused.0, &separate.0);
            assert_eq!(fused.1, separate.1);
            // Only the order of the bias's sums differs.
            assert_all_close(&[fused.2], &[separate.2], 1e-6, activation);
        }
        Ok(())
    }) else {
        return;
    };
    // In each case, one for each pass's probe, and one for the separate backward pass.
    assert_eq!(launches(&log, "activation").len(), 3 * cases.len());
}

#[test]
fn fprop_and_dgrad_write_the_transposes_that_wgrad_reads() {
    let Some(log) = interpreter_log_of("sm_90", TWO_SMS, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        let linear = Linear::builder(144, 48).build(Scope::new(gpu, 0).with_dtype(DType::BF16))?;
        let operand = |columns| ops::cast(&random(gpu, &[21, columns], 0), DType::BF16);
        let (input, grad_output) = (operand(144)?, operand(48)?);
        let autocast = Autocast::new(gpu, delayed())?;
        for _ in 0..3 {
            autocast.step(&linear, |cx| forward_backward(cx, &linear, &input, &grad_output))?;
        }
        Ok(())
    }) else {
        return;
    };
    // The earlier steps also ran the probes.
    let last_step = log.rsplit("\"kernel\":\"next_step").nth(1).unwrap();
    assert_eq!([launches(last_step, "tiles_").len(), launches(last_step, "transpose").len()], [3, 0]);
}

#[test]
fn the_blocks_of_a_cluster_load_b_once() {
    let [m, n, k] = [256, 512, 320];
    let Some(log) = interpreter_log_of("sm_90", TWO_SMS, |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        assert_like_cpu(gpu, 1e-3, "a product", |device| {
            let operand = |rows| uneven_matrix(device, rows, k, DType::BF16).map(ottava::Operand::from);
            Ok(vec![ops::matmul(&operand(m)?, &operand(n)?)?])
        });
        Ok(())
    }) else {
        return;
    };
    let [_probe, product] = launches(&log, "tiles_256")[..] else { panic!("{log}") };
    // A is read once for each column of tiles.
    assert_eq!(log_counter(product, "global_bytes") as usize, 2 * (n / 256 * m * k + n * k + m * n));
}

#[test]
fn a_gemm_leaves_sms_free_while_nccl_runs() {
    let Some(log) = interpreter_log_of("sm_90", &[("PTX_SIM_PROCESSORS", "16")], |gpu| {
        Mesh::run(gpu, &[("all", 2)], |mesh| {
            let device = mesh.device();
            device.pin_gemm(Some(GemmKernel::Hopper))?;
            let operand = |rows| ops::cast(&random(device, &[rows, 16], 0), DType::BF16).map(ottava::Operand::from);
            let (a, b) = (operand(16 * 128)?, operand(8)?);
            let before = ops::matmul(&a, &b)?;
            let pending = mesh.group("all")?.all_reduce(&full(device, &[4], 1.0), Reduction::Sum)?;
            let during = ops::matmul(&a, &b)?;
            pending.wait()?;
            assert_identical(&[during, ops::matmul(&a, &b)?], &[before.clone(), before]);
            Ok::<_, Error>(())
        })
        .map(drop)
    }) else {
        return;
    };
    let on_first_gpu = launches(&log, "tiles_").into_iter().filter(|line| log_counter(line, "device") == 0);
    // The first is the probe.
    assert_eq!(on_first_gpu.map(|line| log_counter(line, "blocks")).collect::<Vec<_>>()[1..], [16, 14, 16]);
}

fn small_layer(device: &Device) -> Result<Vec<Tensor>> {
    let layer = TransformerLayer::builder(64, 64, 1).build(Scope::new(device, 0).with_dtype(DType::F16))?;
    let input = ops::cast(&random(device, &[9, 1, 64], 0), DType::F16)?;
    Ok(vec![layer.forward(&Context::inference(device, None)?, &input)?.0])
}

fn small_product(device: &Device) -> Result<Vec<Tensor>> {
    let operand =
        Quantizer::standalone(Recipe::current(Format::Hybrid), Role::Input)?.quantize(&random(device, &[16, 32], 0))?;
    Ok(vec![ops::matmul(&operand, &operand)?])
}

/// One line for each rejected kernel, with the cause.
fn rejections(gpu: &Device) -> String {
    gpu.rejections().iter().map(|rejection| format!("{}: {}\n", rejection.kernel, rejection.cause)).collect()
}

fn check_that_the_kernels_are_rejected(fault: &str, words: &[&str]) {
    interpreter_log_of("sm_90", &[("PTX_SIM_FAULT", fault)], |gpu| {
        gpu.warmup(|| assert_like_cpu(gpu, 2e-6, "a product", small_product));
        assert_like_cpu(gpu, 2e-3, "a layer", small_layer);
        let rejected = gpu.rejected_kernels().join("\n");
        assert!(rejected.contains("hopper attention float16 64"), "{rejected}");
        assert!(rejected.contains("hopper forward e4m3"), "{rejected}");
        for rejection in gpu.rejections().iter().filter(|rejection| rejection.kernel.starts_with("hopper")) {
            assert!(words.iter().all(|word| rejection.cause.contains(word)), "{rejection:?}");
        }
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        assert_refused(small_product(gpu), &[&["hopper was chosen, but disagrees"], words].concat());
        Ok(())
    });
}

#[test]
fn kernels_that_disagree_are_never_used() {
    check_that_the_kernels_are_rejected("wgmma", &["[0, ", ", but the ", " gives "]);
}

#[test]
fn kernels_that_do_not_compile_keep_the_log() {
    check_that_the_kernels_are_rejected("compiler", &["CUDA_ERROR_INVALID_PTX", "ptxas fatal: a planted fault"]);
}

fn check_that_the_ptx_takes_over(fault: &str, words: &[&str]) {
    let Some(log) = interpreter_log_of("sm_90", &[("PTX_SIM_FAULT", fault)], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        assert_like_cpu(gpu, tensor_core_allowance(gpu, delayed(), 32), "a product", small_product);
        let rejections = rejections(gpu);
        assert!(words.iter().all(|word| rejections.contains(word)), "{rejections}");
        assert_eq!(rejections.lines().count(), 1, "{rejections}");
        Ok(())
    }) else {
        return;
    };
    assert!(log.contains("\"file\":\"gemm_hopper.sm_90a\",\"machine_code\":false"));
}

#[test]
fn machine_code_that_is_wrong_gives_way_to_the_ptx() {
    check_that_the_ptx_takes_over("machine-code", &["the machine code of hopper forward", "portable kernel gives"]);
}

#[test]
fn machine_code_that_the_driver_refuses_gives_way_to_the_ptx() {
    check_that_the_ptx_takes_over("cubin", &["the machine code of gemm_hopper", "status 209"]);
}

#[test]
fn the_fixed_rule_takes_them_for_all_but_small_products() {
    let Some(log) = interpreter_log_of("sm_90", &[], |gpu| {
        let square = |size| Tensor::full(gpu, &[size, size], DType::BF16, 1.0).map(ottava::Operand::from);
        for size in [128, 256] {
            ops::matmul(&square(size)?, &square(size)?)?;
        }
        Ok(())
    }) else {
        return;
    };
    // Each kernel runs one of the GEMMs, and one side of the probe.
    assert_eq!([launches(&log, "bf16_").len(), launches(&log, "tiles_").len()], [1 + 1, 1 + 1]);
}

#[test]
fn a_pin_keeps_the_portable_kernels() {
    let Some(log) = interpreter_log_of("sm_90", &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Portable)).and(small_layer(gpu).map(drop))
    }) else {
        return;
    };
    assert!(launches(&log, "tiles_").is_empty());
    assert_eq!(launches(&log, "forward_float16_64").len(), 1);
    assert_refused(cpu().pin_gemm(Some(GemmKernel::Hopper)), &["cpu:0", "compute capability 9.0"]);
}
