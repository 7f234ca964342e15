//! Each portable GPU kernel against the CPU's.

use ottava::fp8::{self, Role};
use ottava::modules::{Softmax, Window};

use super::{EVERY_GPU, ONE_GPU, assert_like_cpu, code_and_scale_bytes, on_gpu, tensor_core_allowance};
use crate::common::*;

#[test]
fn casts_have_the_cpus_bits() {
    on_gpu(&["sm_80", "sm_89"], |gpu| {
        let patterns: Vec<_> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
        for (dtype, fp8, scale) in [
            (DType::BF16, DType::E4M3, 1.0),
            (DType::BF16, DType::E5M2, 0.37),
            (DType::F16, DType::E4M3, 0.37),
            (DType::F16, DType::E5M2, 1.0),
        ] {
            let cast =
                |device: &Device| fp8::cast(&Tensor::from_bytes(device, &[256, 256], dtype, &patterns)?, fp8, scale);
            let found = cast(gpu)?;
            let expected = cast(&cpu())?;
            assert!(code_and_scale_bytes(&found) == code_and_scale_bytes(&expected), "{dtype} to {fp8}");
            let [found, expected] = [found, expected].map(|cast| values(&fp8::dequantize(&cast, DType::F32).unwrap()));
            assert!(found.iter().zip(expected).all(|(a, b)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())));
        }
        let mut rng = Rng::with_seed(0);
        let mut inputs: Vec<_> = (0..161 * 259).map(|index| (rng.f32() - 0.5) * 2f32.powi(index / 700 - 30)).collect();
        inputs[5] = f32::NAN;
        inputs[30_000] = f32::NEG_INFINITY;
        inputs[41_000] = 1e38;
        for (recipe, role) in
            every_recipe().into_iter().flatten().flat_map(|recipe| [(recipe, Role::Weight), (recipe, Role::Gradient)])
        {
            let [found, expected] = [gpu.clone(), cpu()].map(|device| {
                let operand = Quantizer::standalone(recipe, role)
                    .unwrap()
                    .quantize(&tensor(&device, &[161, 259], &inputs))
                    .unwrap();
                [operand.quantized().unwrap().rowwise(), operand.quantized().unwrap().columnwise()]
                    .map(|cast| code_and_scale_bytes(cast.unwrap()))
            });
            assert!(found == expected, "{recipe:?} {role:?}");
        }
        Ok(())
    });
}

#[test]
fn an_addition_casts_its_result_as_on_the_cpu() {
    on_gpu(&["sm_90"], |gpu| {
        // Its scale is known beforehand, so the cast needs no second pass.
        let unscaled = DelayedScaling::new(Format::Hybrid).first_scale(fp8::FirstScale::One);
        for recipe in every_recipe().into_iter().flatten().chain([unscaled.into()]) {
            let [found, expected] = [gpu.clone(), cpu()].map(|device| {
                let linear = Linear::builder(8, 264).build(Scope::new(&device, 0))?;
                // A gradient's cast also writes the transposed codes, where a GEMM will want those.
                let epilogue = Epilogue::default()
                    .activation(Activation::Relu)
                    .residual(&random(&device, &[264, 264], 0))
                    .next(Quantizer::standalone(recipe, Role::Gradient)?);
                // The product is zero, so both devices cast the same values.
                let zeros = full(&device, &[264, 8], 0.0);
                let output = linear.forward_with(&Context::inference(&device, None)?, &zeros, epilogue)?.0.output;
                let cast = output.quantized().unwrap();
                Ok::<_, Error>([cast.rowwise().map(code_and_scale_bytes), cast.columnwise().map(code_and_scale_bytes)])
            });
            assert!(found? == expected?, "{recipe:?}");
        }
        Ok(())
    });
}

#[test]
fn dropout_masks_and_initial_weights_have_the_cpus_bits() {
    on_gpu(ONE_GPU, |gpu| {
        assert_like_cpu(gpu, 0.0, "masks", |device| {
            let dropout = Dropout::new(Scope::new(device, 5), 0.3)?.drop_path(0.2)?;
            let autocast = Autocast::new(device, None)?;
            let mut results = weights(&linear(device, 33, 7));
            for batch in [
                Batch::default().first_sample(3),
                Batch::new(Layout::BatchFirst),
                Batch::packed(&indices(device, &[4], &[0, 2, 2, 9])),
            ] {
                let input = random(device, &[9, 5, 141], 0);
                let residual = random(device, &[9, 5, 141], 1);
                results.push(
                    autocast.step(&dropout, |cx| dropout.forward_add(&cx.with_batch(batch), &input, &residual))?.0,
                );
            }
            Ok(results)
        });
        Ok(())
    });
}

#[test]
fn gemms_match_the_cpu_across_ragged_tiles() {
    on_gpu(EVERY_GPU, |gpu| {
        let fp8 = [
            Recipe::current(Format::Hybrid),
            Recipe::current(Format::E5M2),
            Recipe::block(Format::E4M3),
            Recipe::mxfp8(Format::Hybrid),
        ];
        let dense = [(DType::F32, 2e-6), (DType::BF16, 1e-3), (DType::F16, 2e-4)]
            .map(|(dtype, tolerance)| (None, dtype, tolerance));
        // The first size is aligned for asynchronous copies, the second is not, and the third has few rows.
        for [tokens, in_features, out_features] in [[150, 272, 144], [131, 67, 133], [3, 261, 20], [0, 16, 16]] {
            // Rows grow along the matrix, and so do their block scales.
            let row_sizes: Vec<_> = (0..tokens).map(|row| 1.5f32.powi(row as i32 / 20)).collect();
            for (recipe, dtype, tolerance) in
                dense.into_iter().chain(fp8.map(|recipe| (Some(recipe), DType::F32, 2e-6)))
            {
                let tolerance = tolerance + tensor_core_allowance(gpu, recipe, in_features.max(tokens));
                assert_linear_step_on_gpu(gpu, tolerance, (recipe, dtype, tokens), |device| {
                    let scope = Scope::new(device, 0).with_dtype(dtype);
                    let row_sizes = tensor(device, &[tokens, 1], &row_sizes);
                    let matrix =
                        |width| ops::cast(&ops::multiply(&random(device, &[tokens, width], 1), &row_sizes)?, dtype);
                    Ok(LinearStep {
                        linear: Linear::builder(in_features, out_features).build(scope)?,
                        recipe,
                        input: matrix(in_features)?,
                        grad_output: matrix(out_features)?,
                    })
                });
            }
        }
        Ok(())
    });
}

#[test]
fn attention_matches_the_cpu_across_ragged_tiles() {
    on_gpu(EVERY_GPU, |gpu| {
        let windowed = Window { behind: Some(37), ahead: Some(5) };
        for (dtype, channels, value_channels, mask_type, window) in [
            (DType::BF16, 64, 64, MaskType::Causal, Window::default()),
            (DType::F16, 100, 21, MaskType::Arbitrary, windowed),
            (DType::BF16, 256, 200, MaskType::CausalBottomRight, windowed),
            (DType::F32, 36, 130, MaskType::NoMask, windowed),
        ] {
            let tolerance = if dtype == DType::F32 {
                2e-5
            } else if dtype == DType::F16 {
                4e-3
            } else {
                3e-2
            };
            assert_like_cpu(gpu, tolerance, (dtype, channels), |device| {
                let builder = DotProductAttention::builder(2, channels)
                    .gqa_groups(1)
                    .mask_type(mask_type)
                    .window(window)
                    .alibi(true);
                let module = builder
                    .softmax(Softmax::Learnable)
                    .attention_dropout(0.2)
                    .build(Scope::new(device, 0).with_dtype(dtype))?;
                let random_operand =
                    |shape: &[usize], seed| ops::cast(&scaled(&random(device, shape, seed), 2.0), dtype);
                let query = random_operand(&[83, 1, 2, channels], 0)?;
                let key = random_operand(&[70, 1, 1, channels], 1)?;
                let value = random_operand(&[70, 1, 1, value_channels], 2)?;
                let mask = Tensor::from_slice(
                    device,
                    &[83, 70],
                    &(0..83 * 70).map(|index| index % 11 == 3).collect::<Vec<_>>(),
                )?;
                let inputs = AttentionInputs::default().mask(&mask).pre_scale_bias(&random_operand(&[2, 1, 70], 3)?);
                let results = Autocast::new(device, None)?.step(&module, |cx| {
                    let (output, saved) = module.forward(cx, [&query, &key, &value], &inputs)?;
                    let found = module.backward(cx, saved, &random_operand(output.shape(), 4)?)?;
                    Ok(vec![output, found.query, found.key, found.value, found.bias.unwrap()])
                })?;
                Ok([results, gradients(&module)].concat())
            });
        }
        Ok(())
    });
}

/// A block then has no tile to wait for, but its own copies are under way.
#[test]
fn attention_copes_with_a_block_of_queries_that_see_no_key() {
    on_gpu(ONE_GPU, |gpu| {
        for (dtype, tolerance) in [(DType::F32, 2e-5), (DType::BF16, 3e-2), (DType::F16, 4e-3)] {
            for channels in [8, 72, 136] {
                assert_like_cpu(gpu, tolerance, (dtype, channels), |device| {
                    let builder = DotProductAttention::builder(1, channels).mask_type(MaskType::CausalBottomRight);
                    let module = builder.build(Scope::new(device, 0).with_dtype(dtype))?;
                    let random_operand = |shape: &[usize], seed| ops::cast(&random(device, shape, seed), dtype);
                    let query = random_operand(&[70, 1, 1, channels], 0)?;
                    let key = random_operand(&[2, 1, 1, channels], 1)?;
                    Autocast::new(device, None)?.step(&module, |cx| {
                        let (output, saved) = module.forward(cx, [&query, &key, &key], &AttentionInputs::default())?;
                        let found = module.backward(cx, saved, &random_operand(output.shape(), 2)?)?;
                        Ok(vec![output, found.query, found.key, found.value])
                    })
                });
            }
        }
        Ok(())
    });
}

#[test]
fn norms_match_the_cpu_on_tall_and_on_long_rows() {
    on_gpu(ONE_GPU, |gpu| {
        // The last rows fit shared memory in neither pass.
        for (rows, columns) in [(1030, 7), (3, 2390), (2, 4099), (2, 9001)] {
            assert_like_cpu(gpu, 5e-6, columns, |device| {
                let norm = LayerNorm::builder(columns).build(Scope::new(device, 0))?;
                let x = random(device, &[rows, columns], 0);
                perturb_parameters(&norm, 0.5);
                let results =
                    train_step(&Autocast::new(device, None)?, &norm, &x, &random(device, &[rows, columns], 1));
                Ok([results.to_vec(), gradients(&norm)].concat())
            });
        }
        Ok(())
    });
}

#[test]
fn tensor_operations_the_loss_and_the_optimiser_match_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        for (dtype, tolerance) in [(DType::F32, 2e-6), (DType::BF16, 4e-3)] {
            assert_like_cpu(gpu, tolerance, dtype, |device| {
                let x = ops::cast(&scaled(&random(device, &[2, 35, 134], 0), 3.0), dtype)?;
                let cx = Autocast::new(device, None)?.begin().context(Batch::default());
                let ids = indices(device, &[2, 35], &(0..70).map(|index| index * 7 % 11).collect::<Vec<_>>());
                let sums = ops::sum(&x, 0)?;
                let table = ops::scatter_rows(&x, &ids, 12)?;
                let (outputs, saved) = CrossEntropy::new().ignore_index(3).forward(&cx, &x, &ids)?;
                let grad_logits =
                    CrossEntropy::new().backward(&cx, saved, &outputs.loss, Some(&outputs.log_sum_exp))?;
                let linear = Linear::builder(134, 35)
                    .bias(false)
                    .init(Init::Normal(1.0))
                    .build(Scope::new(device, 0).with_dtype(dtype))?;
                let mut optimizer = AdamW::new([ParameterGroup::new(&linear)])?.clipping(1.0)?;
                let mut results = vec![outputs.loss, grad_logits];
                for size in [1.0, f32::NAN, -0.001] {
                    linear.weight().set_gradient(&scaled(&sums, size))?;
                    let norm = optimizer.step(0.1)?;
                    if !size.is_nan() {
                        results.push(norm);
                    }
                    results.push(linear.weight().value()?);
                }
                results.extend([
                    ops::mean(&x, 2)?,
                    ops::transpose(&x, 0, 2)?,
                    ops::narrow(&x, 2, 3..70)?,
                    ops::multiply(&x, &sums)?,
                    ops::gather_rows(&table, &ids)?,
                ]);
                Ok(results)
            });
        }
        Ok(())
    });
}

#[test]
fn rope_long_embeddings_and_many_ranks_match_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        assert_like_cpu(gpu, 2e-6, "sizes that are no multiple of four", |device| {
            let cx = Context::inference(device, None)?;
            let x = random(device, &[7, 2, 3, 21], 0);
            let rotate = |interleaved| ops::rope(&cx, Rope::new(1e4).interleaved(interleaved).fraction(0.5), &x);
            let ids = indices(device, &[300], &(0..300).map(|index| index * index % 41).collect::<Vec<_>>());
            let mut results = Mesh::run(device, &[("tensor", 10)], |mesh| {
                let group = mesh.group("tensor")?;
                group.reduce_scatter(&random(mesh.device(), &[2, 23, 3], group.rank() as u64), 1)?.wait()
            })?;
            results.extend([
                rotate(false)?,
                rotate(true)?,
                ops::scatter_rows(&random(device, &[300, 650], 1), &ids, 41)?,
            ]);
            Ok(results)
        });
        Ok(())
    });
}

#[test]
fn bad_data_is_reported_once_by_the_next_read() {
    on_gpu(ONE_GPU, |gpu| {
        let cx = Context::inference(gpu, None)?;
        let table = full(gpu, &[2, 5], 1.0);
        let ids = indices(gpu, &[2], &[0, 7]);
        assert_refused(ops::gather_rows(&table, &ids)?.to_f32(), &["index 7 at position 1", "0..2"]);
        assert_refused(
            CrossEntropy::new().forward(&cx, &table, &ids)?.0.loss.to_f32(),
            &["target 7 at position 1", "0..5"],
        );
        let attention = MultiheadAttention::builder(5, 1).build(Scope::new(gpu, 0))?;
        attention.forward(&cx.with_batch(Batch::packed(&ids)), &table)?;
        assert_refused(gpu.synchronize(), &["cu_seqlens has 7", "2 tokens"]);
        assert_eq!(values(&table), [1.0; 10]);

        assert_refused(ops::add(&table, &table.to_device(&cpu())?), &["cpu:0", "cuda:0"]);
        assert_refused(Tensor::zeros(gpu, &[1 << 45], DType::F32), &["out of memory"]);
        let wide = MultiheadAttention::builder(5, 1).kv_channels(257).build(Scope::new(gpu, 0))?;
        assert_refused(wide.forward(&cx, &full(gpu, &[1, 1, 5], 1.0)), &["257 channels", "256"]);
        Ok(())
    });
}

#[test]
fn a_norms_outlying_first_element_costs_no_precision() {
    on_gpu(ONE_GPU, |gpu| {
        crate::norms::assert_an_outlier_costs_no_precision(gpu);
        Ok(())
    });
}
