//! The casts, activations, dropout and norms for aligned bf16 and f16, against the CPU's.

use ottava::GemmKernel;
use ottava::fp8::{FirstScale, Role};

use super::{assert_like_cpu, code_and_scale_bytes, interpreter_log_of, on_gpu};
use crate::common::*;

/// The first casts to FP8 in software, and the second in hardware.
const BOTH_BUILDS: &[&str] = &["sm_80", "sm_89"];

struct HalfType {
    dtype: DType,
    /// Of the relative L2 error.
    tolerance: f64,
}

const HALF_TYPES: [HalfType; 2] =
    [HalfType { dtype: DType::BF16, tolerance: 1e-3 }, HalfType { dtype: DType::F16, tolerance: 2e-4 }];

fn random_halves(device: &Device, shape: &[usize], dtype: DType, seed: u64) -> Result<Tensor> {
    ops::cast(&scaled(&random(device, shape, seed), 4.0), dtype)
}

#[test]
fn every_value_is_cast_as_on_the_cpu_in_every_recipe() {
    on_gpu(BOTH_BUILDS, |gpu| {
        let in_order: Vec<_> = (0..=u16::MAX).cycle().take(250 * 264).collect();
        // In this order, infinities and NaN lie among finite values.
        let mixed: Vec<_> = in_order.iter().map(|pattern| pattern.wrapping_mul(40_503)).collect();
        for (patterns, dtype) in [(&in_order, DType::BF16), (&in_order, DType::F16), (&mixed, DType::BF16)] {
            let bytes: Vec<_> = patterns.iter().flat_map(|pattern| pattern.to_ne_bytes()).collect();
            for recipe in every_recipe().into_iter().flatten() {
                for role in [Role::Weight, Role::Gradient] {
                    let [found, expected] = [gpu.clone(), cpu()].map(|device| {
                        let input = Tensor::from_bytes(&device, &[250, 264], dtype, &bytes)?;
                        let operand = Quantizer::standalone(recipe, role)?.quantize(&input)?;
                        let cast = operand.quantized().unwrap();
                        Ok::<_, Error>([cast.rowwise(), cast.columnwise()].map(|copy| copy.map(code_and_scale_bytes)))
                    });
                    assert!(found? == expected?, "{recipe:?} {role:?} {dtype}");
                }
            }
        }
        Ok(())
    });
}

#[test]
fn activations_match_the_cpu() {
    use Activation::*;
    on_gpu(BOTH_BUILDS, |gpu| {
        for HalfType { dtype, tolerance } in HALF_TYPES {
            for (activation, columns) in [
                (Gelu, 136),
                (GeluErf, 8),
                (Relu, 8),
                (SReGlu, 256),
                (GeGluErf, 256),
                (SwiGlu, 272),
                (Activation::CLAMPED_SWIGLU, 512),
            ] {
                assert_like_cpu(gpu, tolerance, (dtype, activation), |device| {
                    let x = random_halves(device, &[139, columns], dtype, 0)?;
                    let output = ops::activation(activation, &x, &Quantizer::none())?.into_dense()?;
                    let grad_output = random_halves(device, output.shape(), dtype, 1)?;
                    Ok(vec![ops::activation_backward(activation, &x, &grad_output)?, output])
                });
            }
        }
        Ok(())
    });
}

#[test]
fn dropout_has_the_cpus_bits() {
    on_gpu(BOTH_BUILDS, |gpu| {
        for HalfType { dtype, .. } in HALF_TYPES {
            assert_like_cpu(gpu, 0.0, dtype, |device| {
                let dropout = Dropout::new(Scope::new(device, 5), 0.3)?.drop_path(0.2)?;
                let autocast = Autocast::new(device, None)?;
                let input = random_halves(device, &[27, 5, 136], dtype, 0)?;
                let residual = random_halves(device, &[27, 5, 136], dtype, 1)?;
                let documents = indices(device, &[4], &[0, 2, 2, 27]);
                let mut results = Vec::new();
                for batch in
                    [Batch::default().first_sample(3), Batch::new(Layout::BatchFirst), Batch::packed(&documents)]
                {
                    results.extend(autocast.step(&dropout, |cx| {
                        let cx = cx.with_batch(batch);
                        let (output, saved) = dropout.forward_add(&cx, &input, &residual)?;
                        Ok([output, dropout.backward(&cx, saved, &residual)?])
                    })?);
                }
                Ok(results)
            });
        }
        Ok(())
    });
}

#[test]
fn norms_match_the_cpu_at_every_number_of_threads_per_row() {
    use Normalization::*;
    for arch in BOTH_BUILDS {
        // With one SM, each block takes several turns of rows.
        interpreter_log_of(arch, &[("PTX_SIM_PROCESSORS", "1")], |gpu| {
            for HalfType { dtype, tolerance } in HALF_TYPES {
                for (kind, shape) in [
                    (Layer, [1100, 8]),
                    (L2, [300, 128]),
                    (Layer, [39, 520]),
                    (Rms, [19, 2048]),
                    (Layer, [7, 4104]),
                    (Rms, [5, 8192]),
                    (Layer, [0, 64]),
                ] {
                    assert_like_cpu(gpu, tolerance, (dtype, kind, shape), |device| {
                        let builder = Norm::builder(shape[1]).normalization(kind).zero_centered_gamma(kind == Rms);
                        let norm = builder.build(Scope::new(device, 0).with_dtype(dtype))?;
                        perturb_parameters(&norm, 0.5);
                        let [x, grad_output, grad_residual] =
                            [0, 1, 2].map(|seed| random_halves(device, &shape, dtype, seed));
                        let results = Autocast::new(device, None)?.step(&norm, |cx| {
                            let (output, saved) = norm.forward(cx, &x?)?;
                            Ok(vec![output, norm.backward_with(cx, saved, &grad_output?, Some(&grad_residual?))?])
                        })?;
                        Ok([results, gradients(&norm)].concat())
                    });
                }
            }
            Ok(())
        });
    }
}

#[test]
fn a_norm_measures_the_amax_of_its_output() {
    on_gpu(BOTH_BUILDS, |gpu| {
        let recipe = Recipe::current(Format::E4M3);
        for HalfType { dtype, tolerance } in HALF_TYPES {
            assert_like_cpu(gpu, tolerance + ottava::fp8::sum_error(gpu, recipe, 64), dtype, |device| {
                let module = LayerNormLinear::builder(64, 16).build(Scope::new(device, 0).with_dtype(dtype))?;
                let input = random_halves(device, &[139, 1, 64], dtype, 0)?;
                Ok(vec![Autocast::new(device, recipe)?.step(&module, |cx| module.forward(cx, &input))?.0])
            });
        }
        Ok(())
    });
}

/// The cast's scratch memory takes the residual's place in shared memory.
#[test]
fn dropout_adds_a_residual_and_casts_with_the_cpus_bits() {
    on_gpu(BOTH_BUILDS, |gpu| {
        for HalfType { dtype, .. } in HALF_TYPES {
            for recipe in [Recipe::current(Format::E4M3), Recipe::block(Format::E4M3)] {
                let [found, expected] = [gpu.clone(), cpu()].map(|device| {
                    let scope = Scope::new(&device, 0).with_dtype(dtype);
                    let linear = Linear::builder(8, 136).build(scope.clone())?;
                    let dropout = Dropout::new(scope, 0.5)?;
                    perturb_parameters(&linear, 1.0);
                    // Dropout then sees the bias alone, and so the same bits on both devices.
                    let input = Tensor::zeros(&device, &[139, 1, 8], dtype)?;
                    let epilogue = Epilogue::default()
                        .dropout(&dropout)
                        .residual(&random_halves(&device, &[139, 1, 136], dtype, 0)?)
                        .next(Quantizer::standalone(recipe, Role::Gradient)?);
                    let (outputs, _) =
                        Autocast::new(&device, None)?.step(&linear, |cx| linear.forward_with(cx, &input, epilogue))?;
                    let cast = outputs.output.quantized().unwrap();
                    Ok::<_, Error>([cast.rowwise(), cast.columnwise()].map(|copy| copy.map(code_and_scale_bytes)))
                });
                assert!(found? == expected?, "{recipe:?} {dtype}");
            }
        }
        Ok(())
    });
}

/// The casts' transposed copies and column sums show only in the gradients of the weights and of the biases.
fn check_gated_linear_with_dropout(gpu: &Device, dtype: DType, tolerance: f64) {
    let unscaled = DelayedScaling::new(Format::Hybrid).first_scale(FirstScale::One).into();
    for recipe in [unscaled, Recipe::current(Format::E4M3), Recipe::block(Format::E4M3), Recipe::mxfp8(Format::E4M3)] {
        let tolerance = tolerance + ottava::fp8::sum_error(gpu, recipe, 256);
        assert_like_cpu(gpu, tolerance, (dtype, recipe), |device| {
            let scope = Scope::new(device, 0).with_dtype(dtype);
            let linear = Linear::builder(48, 256).build(scope.clone())?;
            let dropout = Dropout::new(scope, 0.5)?;
            perturb_parameters(&linear, 1.0);
            let input = random_halves(device, &[139, 1, 48], dtype, 0)?;
            let mut results = Vec::new();
            for is_gated in [false, true] {
                let mut epilogue = Epilogue::default().dropout(&dropout);
                if is_gated {
                    // The activation then sees the bias alone, and so the same bits on both devices.
                    linear.weight().set_value(&Tensor::zeros(device, &[256, 48], dtype)?)?;
                    epilogue = epilogue.activation(Activation::ReGlu);
                }
                results.push(Autocast::new(device, recipe)?.step(&linear, |cx| {
                    let (outputs, saved) = linear.forward_with(cx, &input, epilogue)?;
                    let gradient = random_halves(device, outputs.output.shape(), dtype, 1)?;
                    linear.backward(cx, saved, &gradient)
                })?);
                results.extend(gradients(&linear));
            }
            Ok(results)
        });
    }
}

#[test]
fn a_gated_linear_with_dropout_trains_as_on_the_cpu_in_every_recipe() {
    for arch in ["sm_80", "sm_90"] {
        let Some(log) = interpreter_log_of(arch, &[], |gpu| {
            if gpu.compute_capability() == Some(90) {
                gpu.pin_gemm(Some(GemmKernel::Hopper))?;
            }
            for HalfType { dtype, tolerance } in HALF_TYPES {
                check_gated_linear_with_dropout(gpu, dtype, tolerance);
            }
            // Float32 takes the general kernels.
            check_gated_linear_with_dropout(gpu, DType::F32, 1e-5);
            Ok(())
        }) else {
            return;
        };
        for kernel in ["activation", "dropout", "convert"] {
            assert!(log.contains(&format!("\"{kernel}_bfloat16\"")) && log.contains(&format!("\"{kernel}_float16\"")));
        }
    }
}
