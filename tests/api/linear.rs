//! The linear: its GEMMs at any shape, empty batches, the epilogue, returned biases and the gradients' dtype.

use ottava::modules::LinearGradients;

use crate::common::*;

/// A step of a linear on `device`, with random inputs.
fn random_step(device: &Device, recipe: Option<Recipe>, [tokens, in_features, out_features]: [usize; 3]) -> LinearStep {
    LinearStep {
        linear: linear(device, in_features, out_features),
        recipe,
        input: random(device, &[tokens, in_features], 0),
        grad_output: random(device, &[tokens, out_features], 1),
    }
}

#[test]
fn r01_any_shape_works_in_every_recipe() -> Result<()> {
    let device = cpu();
    for sizes in [[1, 712, 24], [50, 712, 24], [3, 17, 5]] {
        let without_casts = random_step(&device, None, sizes).exact()?;
        for recipe in every_recipe_to_nearest() {
            let step = random_step(&device, recipe, sizes);
            let exact = step.exact()?;
            let found = step.run();
            exact.assert_bounds(&found, (recipe, sizes));
            let tolerance = match recipe.map(Recipe::format) {
                None => 1e-6,
                Some(Format::E2M1) => 0.3,
                Some(_) => 0.1,
            };
            assert_all_close(&found, &without_casts.to_tensors_like(&found), tolerance, (recipe, sizes));
        }
    }
    Ok(())
}

#[test]
fn products_cross_every_block_boundary() -> Result<()> {
    for sizes in [[1100, 20, 9], [7, 1100, 30], [55, 260, 1070], [1, 1, 1], [30, 2100, 270]] {
        let exact = random_step(&cpu(), None, sizes).exact()?;
        for device in every_cpu() {
            let case = (device.instruction_set(), sizes);
            let found = random_step(&device, None, sizes).run();
            exact.assert_bounds(&found, case);
            assert_all_close(&found, &exact.to_tensors_like(&found), 1e-6, case);
        }
    }
    Ok(())
}

fn assert_empty_batch_changes_nothing(layer: &impl Layer, device: &Device, recipe: Option<Recipe>, outputs: usize) {
    let autocast = Autocast::new(device, recipe).unwrap();
    let step =
        |rows| train_step(&autocast, layer, &random(device, &[rows, 16], 0), &random(device, &[rows, outputs], 1));
    step(9);
    let before = gradients(layer);
    let amaxes = |layer| Module::scaling_states(layer).iter().map(|state| state.amax().unwrap()).collect::<Vec<_>>();
    let scales = amaxes(layer);
    assert_eq!(step(0).map(|result| result.shape().to_vec()), [[0, outputs], [0, 16]]);
    assert_identical(&gradients(layer), &before);
    layer.clear_gradients();
    step(0);
    assert_identical(&gradients(layer), &before.iter().map(|gradient| scaled(gradient, 0.0)).collect::<Vec<_>>());
    assert_eq!(amaxes(layer), scales);
}

#[test]
fn r03_zero_rows_give_zero_gradients_and_leave_scales() {
    let device = cpu();
    for recipe in every_recipe() {
        assert_empty_batch_changes_nothing(&linear(&device, 16, 32), &device, recipe, 32);
        assert_empty_batch_changes_nothing(
            &LayerNormMlp::builder(16, 32).build(Scope::new(&device, 0)).unwrap(),
            &device,
            recipe,
            16,
        );
    }
}

#[test]
fn r03_an_empty_rank_joins_every_collective() {
    for (recipe, length) in every_fp8_recipe().into_iter().flat_map(|recipe| [(recipe, 1), (recipe, 0)]) {
        let run = |device: &Device, parallel: &Parallel| {
            let layer = TransformerLayer::builder(16, 32, 2)
                .rope(Rope::new(1e4))
                .parallel(parallel.clone())
                .build(Scope::new(device, 0))?;
            let input = ops::scatter_sequence(
                &Context::inference(device, None)?,
                parallel,
                &random(device, &[length, 3, 16], 0),
            )?;
            assert_eq!(train_step(&Autocast::new(device, recipe)?, &layer, &input, &input)[0].shape(), input.shape());
            Ok(gradients(&layer))
        };
        // The wgrad sums run over just three tokens.
        assert_all_close(
            &on_ranks(2, SequenceParallel, run).unwrap()[1],
            &run(&cpu(), &Parallel::default()).unwrap(),
            Tolerance::with_fp8_flips(0.02, recipe, 3),
            recipe,
        );
    }
}

#[test]
fn the_epilogue_equals_separate_operations() {
    let run = |device: &Device, parallel: &Parallel, is_row_parallel: bool, is_fused: bool| {
        let scope = Scope::new(device, 0);
        let group = parallel.group();
        let builder = Linear::builder(10, 12).init(Init::Normal(0.5)).segments(&[("gate", 6), ("up", 6)]);
        let linear = if is_row_parallel {
            builder.row_parallel(parallel.clone())
        } else {
            builder.column_parallel(parallel.clone())
        }
        .build(scope.clone())?;
        let dropout = Dropout::new(scope.clone(), 0.3)?;
        // Tokens are sharded on one side of the linear, and features on the other.
        let axis = |is_input: bool| usize::from(is_input == is_row_parallel);
        let shard = |is_input, width, seed| {
            ops::narrow(&random(device, &[5, width], seed), axis(is_input), group.shard([5, width][axis(is_input)]))
        };
        let input = shard(true, 10, 0)?;
        let residual = shard(false, 6, 1)?;
        let gradient = shard(false, 6, 2)?;
        let addend = ops::concatenate(&[shard(false, 6, 3)?, shard(false, 6, 4)?], 1)?;
        let (output, grad_input, grad_addend) = Autocast::new(device, None)?.step(&linear, |cx| {
            if is_fused {
                let epilogue = Epilogue::default()
                    .accumulate(&addend)
                    .activation(Activation::SwiGlu)
                    .dropout(&dropout)
                    .residual(&residual);
                let (outputs, saved) = linear.forward_with(cx, &input, epilogue)?;
                let found = linear.backward_with(cx, saved, LinearGradients::new(&gradient))?;
                return Ok((outputs.output.into_dense()?, found.input, found.accumulated.unwrap()));
            }
            let (product, saved) = linear.forward(cx, &input)?;
            let sum = ops::add(&product, &addend)?;
            let (output, mask) = dropout.forward_add(
                cx,
                &ops::activation(Activation::SwiGlu, &sum, &Quantizer::none())?.into_dense()?,
                &residual,
            )?;
            let grad_sum = ops::activation_backward(Activation::SwiGlu, &sum, &dropout.backward(cx, mask, &gradient)?)?;
            Ok((output, linear.backward(cx, saved, &grad_sum)?, grad_sum))
        })?;
        let gather =
            |is_input, width, part: &Tensor| group.all_gather(part, axis(is_input), [5, width][axis(is_input)])?.wait();
        let grad_gate = ops::narrow(&grad_addend, 1, 0..grad_addend.shape()[1] / 2)?;
        Ok([
            vec![gather(false, 6, &output)?, gather(true, 10, &grad_input)?, gather(false, 6, &grad_gate)?],
            gradients(&linear),
        ]
        .concat())
    };
    let separate = run(&cpu(), &Parallel::default(), false, false).unwrap();
    for (ranks, is_row_parallel) in [(1, false), (2, false), (2, true)] {
        assert_all_close(
            &on_ranks(ranks, SequenceParallel, |device, parallel| run(device, parallel, is_row_parallel, true))
                .unwrap()[0],
            &separate,
            1e-6,
            (ranks, is_row_parallel),
        );
    }
}

#[test]
fn a_returned_bias_is_left_out_and_takes_its_gradient_from_the_caller() {
    let run = |device: &Device, parallel: &Parallel, returns_bias: bool| {
        let mlp = LayerNormMlp::builder(8, 12)
            .return_bias(returns_bias)
            .parallel(parallel.clone())
            .build(Scope::new(device, 0))?;
        perturb_parameters(&mlp, 0.3);
        let output = Autocast::new(device, None)?.step(&mlp, |cx| {
            let input = ops::scatter_sequence(cx, parallel, &random(device, &[5, 8], 0))?;
            let (outputs, saved) = mlp.forward_with(cx, &input, None)?;
            assert_eq!(outputs.bias.is_some(), returns_bias);
            let mut output = outputs.output;
            let mut grad_output = OutputGradients::new(&input);
            if let Some(bias) = outputs.bias {
                output = ops::add(&output, &bias)?;
                grad_output = grad_output.bias(&ops::add_backward(&input, bias.shape())?);
            }
            mlp.backward_with(cx, saved, grad_output)?;
            ops::gather_sequence(cx, parallel, &output)
        })?;
        Ok([vec![output], gradients(&mlp)].concat())
    };
    let added = run(&cpu(), &Parallel::default(), false).unwrap();
    for parallelism in Parallelism::BOTH {
        assert_all_close(
            &on_ranks(2, parallelism, |device, parallel| run(device, parallel, true)).unwrap()[1],
            &added,
            1e-5,
            parallelism,
        );
    }
}

#[test]
fn f32_gradients_keep_what_16_bits_would_round_away() {
    let device = cpu();
    for (f32_gradients, total) in [(true, 300.0), (false, 256.0)] {
        let linear = Linear::builder(1, 1)
            .build(Scope::new(&device, 0).with_dtype(DType::BF16).with_f32_gradients(f32_gradients))
            .unwrap();
        let autocast = Autocast::new(&device, None).unwrap();
        let one = Tensor::full(&device, &[1, 1], DType::BF16, 1.0).unwrap();
        // In bf16, 256 + 1 rounds back to 256.
        for _ in 0..300 {
            train_step(&autocast, &linear, &one, &one);
        }
        assert_eq!(gradients(&linear).iter().map(values).collect::<Vec<_>>(), [[total], [total]]);
    }
}

#[test]
fn one_part_of_a_split_weight_can_be_frozen_or_cleared() {
    let device = cpu();
    let linear = Linear::builder(4, 5)
        .split_parameters(&[("a", 2), ("b", 3)])
        .bias(false)
        .build(Scope::new(&device, 0))
        .unwrap();
    let parts = linear.parameters();
    let autocast = Autocast::new(&device, None).unwrap();
    let step = || train_step(&autocast, &linear, &full(&device, &[1, 4], 1.0), &full(&device, &[1, 5], 1.0));
    let sums =
        || parts.iter().map(|part| part.gradient().unwrap().map(|gradient| values(&gradient)[0])).collect::<Vec<_>>();
    assert_eq!([parts[0].path(), parts[1].path()], ["a_weight", "b_weight"]);
    parts[0].set_frozen(true);
    step();
    assert_eq!(sums(), [None, Some(1.0)]);
    parts[0].set_frozen(false);
    step();
    assert_eq!(sums(), [Some(1.0), Some(2.0)]);
    parts[1].clear_gradient();
    step();
    assert_eq!(sums(), [Some(2.0), Some(1.0)]);
}
