//! Instruction sets agree within rounding, and thread counts exactly.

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
        let share;
        (case.dtype, share) = [(DType::F32, 2e-5), (DType::BF16, 3e-2), (DType::F16, 4e-3)][seed as usize % 3];
        let expected = case.two_steps(&scalar(), &Parallel::default(), None).unwrap();
        for device in every_cpu().skip(1) {
            assert_all_close(
                &case.two_steps(&device, &Parallel::default(), None).unwrap(),
                &expected,
                share,
                (device.instruction_set(), &case),
            );
        }
    }
}

/// A lone linear casts given values, so its codes are the same everywhere.
#[test]
fn fp8_linears_match_scalar_on_every_instruction_set() {
    let mut rng = Rng::with_seed(0);
    for recipe in every_recipe().into_iter().cycle().take(20) {
        let [rows, inputs, outputs] = [(); 3].map(|()| rng.usize(1..300));
        let run = |device: Device| {
            let linear = linear(&device, inputs, outputs);
            let results = train(
                &Autocast::new(&device, recipe).unwrap(),
                &linear,
                &random(&device, &[rows, inputs], 0),
                &random(&device, &[rows, outputs], 1),
            );
            [results.to_vec(), gradients(&linear)].concat()
        };
        let expected = run(scalar());
        every_cpu()
            .skip(1)
            .for_each(|device| assert_all_close(&run(device), &expected, 2e-6, (recipe, rows, inputs, outputs)));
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
        run(device).unwrap().iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, 2e-6));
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
    assert!(histories(&layer).iter().all(Vec::is_empty));
}

/// Odd depths leave half a pair of bf16, and these sizes cross every block boundary.
#[test]
fn bf16_and_fp8_products_match_scalar_across_blocks() {
    let sizes = [[1101, 21, 9], [13, 1101, 30], [55, 518, 1071], [9, 1, 1]];
    for (recipe, [rows, inputs, outputs]) in every_recipe().into_iter().flat_map(|all| sizes.map(|size| (all, size))) {
        let (dtype, share) = if recipe.is_some() { (DType::F32, 2e-6) } else { (DType::BF16, 1.0 / 128.0) };
        let run = |device: Device| {
            let linear = Linear::builder(inputs, outputs).build(Scope::new(&device, 0).with_dtype(dtype)).unwrap();
            let draw = |width, seed| ops::cast(&random(&device, &[rows, width], seed), dtype).unwrap();
            let results = train(&Autocast::new(&device, recipe).unwrap(), &linear, &draw(inputs, 0), &draw(outputs, 1));
            [results.to_vec(), gradients(&linear)].concat()
        };
        assert_all_close(&run(every_cpu().last().unwrap()), &run(scalar()), share, (recipe, rows, inputs, outputs));
    }
}
