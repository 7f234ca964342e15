//! The CPU back end on different machines: instruction sets agree within rounding, and thread counts exactly.

use ottava::{CpuOptions, InstructionSet};

use crate::common::*;
use crate::random_layer::RandomLayer;

fn scalar() -> Device {
    CpuOptions::default().instruction_set(InstructionSet::Scalar).build().unwrap()
}

#[test]
fn random_layers_match_scalar_on_every_instruction_set() {
    for seed in 200..224 {
        let mut case = RandomLayer::new(seed, 1, if seed % 4 == 0 { 160 } else { 40 });
        let (dtype, tolerance) = [(DType::F32, 2e-5), (DType::BF16, 3e-2), (DType::F16, 4e-3)][seed as usize % 3];
        case.dtype = dtype;
        let expected = case.two_steps(&scalar(), &Parallel::default(), None).unwrap();
        for device in every_cpu().skip(1) {
            assert_all_close(
                &case.two_steps(&device, &Parallel::default(), None).unwrap(),
                &expected,
                tolerance,
                (device.instruction_set(), &case),
            );
        }
    }
}

/// A lone linear casts given values, so its codes are the same everywhere.
#[test]
fn fp8_linears_match_scalar_on_every_instruction_set() {
    let mut rng = Rng::with_seed(0);
    for recipe in every_recipe_to_nearest().into_iter().cycle().take(20) {
        let [tokens, in_features, out_features] = [(); 3].map(|()| rng.usize(1..300));
        let case = (recipe, tokens, in_features, out_features);
        let step = |device: &Device| LinearStep {
            linear: linear(device, in_features, out_features),
            recipe,
            input: random(device, &[tokens, in_features], 0),
            grad_output: random(device, &[tokens, out_features], 1),
        };
        let on_scalar = step(&scalar());
        let exact = on_scalar.exact().unwrap();
        let expected = on_scalar.run();
        exact.assert_bounds(&expected, case);
        for device in every_cpu().skip(1) {
            let found = step(&device).run();
            exact.assert_bounds(&found, case);
            assert_all_close(&found, &expected, 2e-6, case);
        }
    }
}

#[test]
fn the_other_kernels_match_scalar_on_every_instruction_set() {
    use Activation::*;
    let run = |device: Device| -> Result<Vec<Tensor>> {
        let x = scaled(&random(&device, &[9, 74], 0), 12.0);
        let cx = Autocast::new(&device, None)?.begin().context(Batch::default());
        let mut results = vec![ops::sum(&x, 0)?, ops::mean(&x, 1)?];
        for activation in [
            Gelu,
            GeluErf,
            QGelu,
            Relu,
            SRelu,
            Silu,
            GeGlu,
            GeGluErf,
            QGeGlu,
            ReGlu,
            SReGlu,
            SwiGlu,
            Glu,
            Activation::CLAMPED_SWIGLU,
        ] {
            let output = ops::activation(activation, &x, &Quantizer::none())?.into_dense()?;
            results.extend([ops::activation_backward(activation, &x, &random(&device, output.shape(), 1))?, output]);
        }
        let (outputs, saved) =
            CrossEntropy::new().forward(&cx, &x, &indices(&device, &[9], &[0, 1, 2, 3, 40, 50, 60, 70, 73]))?;
        results.extend([
            CrossEntropy::new().backward(&cx, saved, &outputs.loss, Some(&outputs.log_sum_exp))?,
            outputs.loss,
        ]);
        let linear = linear(&device, 74, 9);
        linear.weight().set_gradient(&x)?;
        results
            .extend([AdamW::new([ParameterGroup::new(&linear)])?.clipping(1.0)?.step(0.1)?, linear.weight().value()?]);
        Ok(results)
    };
    let expected = run(scalar()).unwrap();
    for device in every_cpu().skip(1) {
        for (found, expected) in run(device).unwrap().iter().zip(&expected) {
            assert_close(found, expected, 2e-6);
        }
    }
}

#[test]
fn the_thread_count_changes_no_bit() {
    for (seed, recipe) in (300..310).zip(every_recipe().into_iter().cycle()) {
        let case = RandomLayer::new(seed, 1, 400);
        let [one, five] = [1, 5].map(|threads| {
            case.two_steps(&CpuOptions::default().threads(threads).build().unwrap(), &Parallel::default(), recipe)
                .unwrap()
        });
        assert_identical(&five, &one);
    }
}

#[test]
fn threads_share_a_model_for_inference() {
    let device = cpu();
    let layer = TransformerLayer::builder(32, 64, 4).build(Scope::new(&device, 0)).unwrap();
    let input = random(&device, &[20, 2, 32], 0);
    let outputs = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| infer(&layer, delayed(), &input))).map(|thread| thread.join().unwrap())
    });
    assert_identical(&outputs, &vec![infer(&layer, delayed(), &input); 3]);
    assert!(amax_histories(&layer).iter().all(Vec::is_empty));
}

/// An odd `k` leaves half a pair of bf16 values, and these sizes cross every block boundary.
#[test]
fn bf16_and_fp8_products_match_scalar_across_blocks() {
    for [tokens, in_features, out_features] in [[1101, 21, 9], [13, 1101, 30], [55, 518, 1071], [9, 1, 1]] {
        for recipe in every_recipe_to_nearest() {
            let case = (recipe, tokens, in_features, out_features);
            let dtype = if recipe.is_some() { DType::F32 } else { DType::BF16 };
            let tolerance = if recipe.is_some() { 2e-6 } else { 1.0 / 128.0 };
            let step = |device: &Device| {
                let scope = Scope::new(device, 0).with_dtype(dtype);
                let matrix = |width, seed| ops::cast(&random(device, &[tokens, width], seed), dtype).unwrap();
                LinearStep {
                    linear: Linear::builder(in_features, out_features).build(scope).unwrap(),
                    recipe,
                    input: matrix(in_features, 0),
                    grad_output: matrix(out_features, 1),
                }
            };
            let found = step(&every_cpu().last().unwrap()).run();
            let on_scalar = step(&scalar());
            on_scalar.exact().unwrap().assert_bounds(&found, case);
            assert_all_close(&found, &on_scalar.run(), tolerance, case);
        }
    }
}
