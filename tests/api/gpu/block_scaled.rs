//! FP4 on every GPU, and the GEMMs whose tensor cores or library apply block scales.

use ottava::GemmKernel;
use ottava::fp8::{Mxfp4Scaling, Nvfp4Scaling, Role};

use super::{assert_like_cpu, code_and_scale_bytes, interpreter_log_of, launches, on_gpu, tensor_core_allowance};
use crate::common::*;
use crate::fp4::{assert_casts_match_the_references, both_recipes, linear_steps};
use crate::models::{self, STORED_BLOCK_SCALED};

/// Tokens of two samples, input features and output features. Each GEMM has several tiles and stages, and ragged ones.
const SIZES: [usize; 3] = [80, 416, 288];

#[test]
fn casts_are_those_of_transformer_engine_and_torchao() {
    on_gpu(&["sm_80", "sm_120"], assert_casts_match_the_references);
}

#[test]
fn casts_of_any_shape_round_as_on_the_cpu() {
    let recipes = [
        Recipe::nvfp4(),
        Recipe::mxfp4(),
        Nvfp4Scaling::default().hadamard_transform(false).square_weight_tiles(false).into(),
        Mxfp4Scaling::default().square_weight_tiles(true).into(),
    ];
    on_gpu(&["sm_120"], |gpu| {
        for (recipe, role) in recipes.into_iter().flat_map(|recipe| [(recipe, Role::Weight), (recipe, Role::Gradient)])
        {
            for (shape, dtype) in [([1, 1], DType::F32), ([137, 75], DType::F16), ([40, 288], DType::BF16)] {
                let mut elements = values(&random(&cpu(), &shape, 0));
                if let Some(element) = elements.get_mut(100) {
                    *element = f32::INFINITY;
                }
                let [found, expected] = [gpu, &cpu()].map(|device| {
                    let input = ops::cast(&tensor(device, &shape, &elements), dtype).unwrap();
                    let operand = Quantizer::standalone(recipe, role).unwrap().seeded(3).quantize(&input).unwrap();
                    let cast = operand.quantized().unwrap();
                    [cast.rowwise(), cast.columnwise()].map(|copy| code_and_scale_bytes(copy.unwrap()))
                });
                assert!(found == expected, "{recipe:?} {role:?} {shape:?}");
            }
        }
        Ok(())
    });
}

fn assert_steps_like_cpu(gpu: &Device, recipe: Recipe, sizes: [usize; 3]) {
    let tolerance = 2e-6 + tensor_core_allowance(gpu, recipe, sizes[1]);
    assert_like_cpu(gpu, tolerance, (recipe, sizes), |device| {
        linear_steps(device, &Parallel::default(), Some(recipe), true, sizes)
    });
}

#[test]
fn sm_120_multiplies_every_format_in_its_tensor_cores_on_the_scales_that_the_casts_wrote() {
    let Some(log) = interpreter_log_of("sm_120", &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Multistage))?;
        for recipe in [Recipe::nvfp4(), Recipe::mxfp4(), Recipe::mxfp8(Format::Hybrid)] {
            assert_steps_like_cpu(gpu, recipe, SIZES);
            assert_steps_like_cpu(gpu, recipe, [16, 32, 64]);
        }
        assert!(gpu.rejections().is_empty());
        Ok(())
    }) else {
        return;
    };
    for types in ["e2m1x2_e2m1x2_e4m3", "e2m1x2_e2m1x2_e8m0", "e4m3_e4m3_e8m0", "e5m2_e4m3_e8m0"] {
        assert!(launches(&log, &format!("block_scaled_{types}")).len() > 2, "{types}");
    }
    // Each step ends by counting itself. Probes run only in the first two of each recipe's four.
    let steps: Vec<_> = log.split("\"kernel\":\"next_step").collect();
    assert_eq!(steps.len(), 13);
    for step in steps.into_iter().skip(3).step_by(4) {
        assert_eq!(launches(step, "block_scaled").len(), 3);
        assert_eq!([launches(step, "arrange_scales"), launches(step, "transpose_fp4")].concat(), [""; 0]);
    }
}

#[test]
fn fp4_of_any_shape_matches_the_cpu_on_every_gpu() {
    on_gpu(&["sm_80", "sm_120"], |gpu| {
        for recipe in both_recipes() {
            for sizes in [[1, 1, 1], [19, 75, 33], [9, 72, 40], [35, 96, 64]] {
                assert_steps_like_cpu(gpu, recipe, sizes);
            }
        }
        assert!(gpu.rejections().is_empty());
        Ok(())
    });
}

#[test]
fn ragged_shards_of_fp4_match_the_cpu() {
    on_gpu(&["sm_80", "sm_120"], |gpu| {
        for (recipe, is_column_parallel) in both_recipes().into_iter().zip([true, false]) {
            assert_like_cpu(gpu, 2e-6 + tensor_core_allowance(gpu, recipe, 128), recipe, |device| {
                let options = ottava::comm::MeshOptions::default().transport(ottava::comm::Transport::Threads);
                let by_rank = Mesh::run_with(&options, device, &[("tensor", 2)], |mesh| {
                    let parallel = Parallel::sequence(mesh.group("tensor")?);
                    linear_steps(mesh.device(), &parallel, Some(recipe), is_column_parallel, [21, 64, 64])
                });
                Ok(by_rank?.concat())
            });
        }
        Ok(())
    });
}

/// Checks `recipes` with cuBLASLt pinned, and counts the GEMMs that it ran in each of its scale modes.
fn check_cublaslt(model: &str, recipes: &[Recipe], modes: &[(&str, usize)]) {
    let Some(log) = interpreter_log_of(model, &[("PTX_SIM_CUBLASLT", "right")], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::CublasLt))?;
        for &recipe in recipes {
            // It takes no bias with an f32 output, so that GEMM is ours.
            assert_steps_like_cpu(gpu, recipe, [80, 288, 192]);
        }
        Ok(())
    }) else {
        return;
    };
    for &(mode, count) in modes {
        let gemms = log.lines().filter(|line| line.contains(mode) && !line.contains("\"rows\":160,\"columns\":160"));
        assert_eq!(gemms.count(), count, "{mode}");
    }
}

#[test]
fn cublaslt_takes_mxfp8_and_nvfp4_on_blackwell() {
    let recipes = [Recipe::current(Format::Hybrid), Recipe::mxfp8(Format::Hybrid), Recipe::nvfp4(), Recipe::mxfp4()];
    check_cublaslt("sm_100", &recipes, &[("Vec32E8M0", 4), ("Vec16E4M3", 4)]);
}

#[test]
fn cublaslt_takes_block_scaling_on_hopper() {
    check_cublaslt("sm_90", &[Recipe::block(Format::Hybrid)], &[("Block128x128F32", 2), ("Vec128F32", 2)]);
}

#[test]
fn a_cublaslt_that_misreads_block_scales_fails_its_probe() {
    interpreter_log_of("sm_100", &[("PTX_SIM_CUBLASLT", "wrong")], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::CublasLt))?;
        let linear = Linear::builder(32, 32).bias(false).build(Scope::new(gpu, 0))?;
        for (recipe, types) in [(Recipe::nvfp4(), "e2m1x2 e2m1x2"), (Recipe::mxfp8(Format::E4M3), "e4m3 e4m3")] {
            let cx = Context::inference(gpu, recipe)?;
            assert_refused(linear.forward(&cx, &random(gpu, &[32, 32], 0)), &["disagrees", types]);
        }
        Ok(())
    });
}

#[test]
fn block_scaled_checkpoints_give_their_logits() {
    on_gpu(&["sm_80"], |gpu| {
        for name in STORED_BLOCK_SCALED {
            let model = models::load(name, gpu);
            let expected = models::expected(name, "output");
            models::assert_matches(&models::output(&model), &expected, name);
            models::assert_decoding_matches(&model, &expected, name)?;
        }
        Ok(())
    });
}

#[test]
fn stored_weights_reach_the_tensor_cores_as_they_are_under_their_own_recipe() {
    let Some(log) = interpreter_log_of("sm_120", &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Multistage))?;
        for (format, recipe) in [
            (Compression::nvfp4(), Recipe::nvfp4()),
            (Compression::mxfp4(), Recipe::mxfp4()),
            (Compression::mxfp8(), Recipe::mxfp8(Format::E4M3)),
        ] {
            assert_like_cpu(gpu, 2e-6, format, |device| {
                let linear = linear(device, 96, 40);
                linear.weight().compress(format)?;
                Ok(vec![infer(&linear, recipe, &random(device, &[19, 96], 0))])
            });
        }
        Ok(())
    }) else {
        return;
    };
    // Each has a probe too.
    assert_eq!(launches(&log, "block_scaled").len(), 2 * 3);
    assert!(launches(&log, "decompress").is_empty());
}
