//! Delayed scales and the cached weight cast over several steps.

use ottava::fp8::{FirstScale, Role};

use crate::common::*;

fn history(linear: &Linear, role: Role) -> Vec<f32> {
    linear.scaling(role).history().unwrap()
}

/// The relative error of one step's output against float32.
fn step_error(autocast: &Autocast, linear: &Linear, input: &Tensor) -> f64 {
    let exact = infer(linear, None, input);
    distance(&train_step(autocast, linear, input, &exact)[0], &exact) / l2_norm(&exact)
}

#[test]
fn r06_a_bad_value_shows_but_never_enters_a_scale() {
    let device = cpu();
    for bad in [f32::NAN, f32::INFINITY] {
        let linear = linear(&device, 2, 3);
        let autocast = Autocast::new(&device, delayed()).unwrap();
        let [output, _] = train_step(
            &autocast,
            &linear,
            &tensor(&device, &[2, 2], &[1.0, bad, 1.0, 0.5]),
            &full(&device, &[2, 3], 1.0),
        );
        assert_eq!(
            values(&output).iter().map(|value| value.is_finite()).collect::<Vec<_>>(),
            [false, false, false, true, true, true]
        );
        assert_eq!(history(&linear, Role::Input), [1.0]);
        assert!(step_error(&autocast, &linear, &random(&device, &[9, 2], 0)) < 0.06);
    }
}

#[test]
fn r08_a_spike_saturates_and_its_true_amax_is_kept() {
    let device = cpu();
    let linear = linear(&device, 1, 1);
    let autocast = Autocast::new(&device, delayed()).unwrap();
    let one = full(&device, &[1, 1], 1.0);
    let outputs =
        [1.0, 1.0, 1.0, 1000.0].map(|size| train_step(&autocast, &linear, &scaled(&one, size), &one)[0].clone());
    assert_identical(&outputs[3..], &outputs[..1]);
    assert_eq!(history(&linear, Role::Input), [1000.0, 1.0, 1.0, 1.0]);
}

#[test]
fn r09_the_first_scale_is_measured() {
    let device = cpu();
    let weight_gradients = |recipe: Option<Recipe>| {
        let linear = Linear::builder(64, 64).init(Init::Normal(0.005)).build(Scope::new(&device, 0)).unwrap();
        let autocast = Autocast::new(&device, recipe).unwrap();
        [(); 6].map(|()| {
            linear.clear_gradients();
            train_step(&autocast, &linear, &random(&device, &[32, 64], 0), &full(&device, &[32, 64], 1e-6));
            gradients(&linear).remove(0)
        })
    };
    let measured = weight_gradients(Some(delayed()));
    assert_close(&measured[0], &weight_gradients(None)[0], 0.04);
    assert_identical(&measured[..1], &measured[5..]);
    assert_eq!(
        l2_norm(&weight_gradients(Some(DelayedScaling::new(Format::Hybrid).first_scale(FirstScale::One).into()))[0]),
        0.0
    );
}

#[test]
fn r10_a_cached_weight_keeps_its_scale_and_follows_updates() {
    let device = cpu();
    for recipe in every_fp8_recipe().into_iter().flatten() {
        let linear = linear(&device, 64, 64);
        let autocast = Autocast::new(&device, recipe).unwrap();
        let errors: Vec<_> =
            (0..5).map(|seed| step_error(&autocast, &linear, &random(&device, &[128, 64], seed))).collect();
        assert!(errors.iter().all(|&error| error < 0.05 && error < 1.1 * errors[0]), "{errors:?}");

        let step = autocast.begin();
        let input = random(&device, &[8, 64], 0);
        let forward = || linear.forward(&step.context(Batch::default()), &input).unwrap().0;
        let before = forward();
        let version = linear.weight().version();
        linear.weight().set_value(&scaled(&linear.weight().value().unwrap(), -1.0)).unwrap();
        assert!(linear.weight().version() > version);
        assert_identical(&[forward()], &[scaled(&before, -1.0)]);
    }
}

#[test]
fn a_weight_cast_for_inference_still_leaves_its_amax_in_training() {
    let device = cpu();
    let linear = linear(&device, 8, 8);
    let input = random(&device, &[4, 8], 0);
    infer(&linear, delayed(), &input);
    train_step(&Autocast::new(&device, delayed()).unwrap(), &linear, &input, &input);
    assert_eq!(
        history(&linear, Role::Weight),
        [values(&linear.weight().value().unwrap()).into_iter().map(f32::abs).fold(0.0, f32::max)]
    );
}

#[test]
fn r12_a_module_that_did_not_run_keeps_its_history() {
    let device = cpu();
    let linears = [(); 2].map(|()| linear(&device, 4, 4));
    let autocast = Autocast::new(&device, Recipe::from(DelayedScaling::new(Format::Hybrid).history_len(2))).unwrap();
    let step = |running: &[Linear], size| {
        let input = full(&device, &[2, 4], size);
        autocast
            .step(&linears, |cx| {
                for linear in running {
                    forward_backward(cx, linear, &input, &input)?;
                }
                Ok(())
            })
            .unwrap();
    };
    step(&linears, 9.0);
    let before = amax_histories(&linears[1]);
    for size in [1.0, 3.0, 2.0] {
        step(&linears[..1], size);
    }
    assert_eq!(amax_histories(&linears[1]), before);
    assert_eq!(linears[1].scaling(Role::Input).amax().unwrap(), Some(9.0));
    assert_eq!(history(&linears[0], Role::Input), vec![2.0, 3.0]);
    assert_eq!(linears[0].scaling(Role::Input).amax().unwrap(), Some(3.0));
}

#[test]
fn r13_a_module_runs_twice_in_a_step() {
    let device = cpu();
    let inputs = [1.0, 100.0].map(|size| scaled(&random(&device, &[8, 16], 0), size));
    let gradient = random(&device, &[8, 16], 1);
    let twice = linear(&device, 16, 16);
    let step = |cx: &Context| {
        let (_, first_saved) = twice.forward(cx, &inputs[0])?;
        let (_, second_saved) = twice.forward(cx, &inputs[1])?;
        twice.backward(cx, first_saved, &gradient)?;
        twice.backward(cx, second_saved, &gradient)
    };
    Autocast::new(&device, delayed()).unwrap().step(&twice, step).unwrap();
    let [(small_wgrad, _), (large_wgrad, large_history)] = inputs.map(|input| {
        let once = linear(&device, 16, 16);
        train_step(&Autocast::new(&device, delayed()).unwrap(), &once, &input, &gradient);
        (gradients(&once).remove(0), history(&once, Role::Input))
    });
    assert_close(&gradients(&twice)[0], &ops::add(&small_wgrad, &large_wgrad).unwrap(), 1e-6);
    assert_eq!(history(&twice, Role::Input), large_history);
}

#[test]
fn r16_gradients_pass_a_frozen_evaluating_layer_on_two_ranks() {
    let run = |device: &Device, parallel: &Parallel, recompute: bool| {
        let scope = Scope::new(device, 0);
        let builder = Linear::builder(16, 16).init(Init::Normal(0.3));
        let first = builder.clone().column_parallel(parallel.clone()).build(scope.at("first"))?;
        let frozen = builder.clone().row_parallel(parallel.clone()).build(scope.at("frozen"))?;
        let last = builder.replicated(parallel.clone()).build(scope.at("last"))?;
        frozen.set_frozen(true);
        Autocast::new(device, delayed())?.step(&(&first, &frozen, &last), |cx| {
            let (x, first_saved) =
                first.forward(cx, &ops::scatter_sequence(cx, parallel, &random(device, &[8, 16], 0))?)?;
            let (y, mut frozen_saved) = frozen.forward(&cx.evaluating(), &x)?;
            let [_, gradient] = forward_backward(cx, &last, &y, &y)?;
            if recompute {
                frozen_saved = frozen.forward(&cx.evaluating(), &x)?.1;
            }
            first.backward(cx, first_saved, &frozen.backward(cx, frozen_saved, &gradient)?)
        })?;
        assert!(frozen.parameters().iter().all(|parameter| parameter.gradient().unwrap().is_none()));
        assert!(amax_histories(&frozen).iter().all(Vec::is_empty));
        Ok(gradients(&first))
    };
    let one_rank = run(&cpu(), &Parallel::default(), false).unwrap();
    assert!(l2_norm(&one_rank[0]) > 1.0);
    for recompute in [false, true] {
        assert_all_close(
            &on_ranks(2, SequenceParallel, |device, parallel| run(device, parallel, recompute)).unwrap()[1],
            &one_rank,
            1e-5,
            recompute,
        );
    }
}

#[test]
fn r16_evaluation_leaves_training_bit_identical() {
    let device = cpu();
    let run = |evaluates: bool| {
        let layer = TransformerLayer::builder(16, 32, 2).build(Scope::new(&device, 0)).unwrap();
        let autocast = Autocast::new(&device, delayed()).unwrap();
        let step = |seed| {
            let input = random(&device, &[6, 2, 16], seed);
            autocast.step(&layer, |cx| {
                if evaluates && seed == 3 {
                    infer(&layer, delayed(), &scaled(&input, 1000.0));
                    layer.forward(&cx.evaluating(), &scaled(&input, 1000.0))?;
                }
                forward_backward(cx, &layer, &input, &input)
            })
        };
        ((0..6).flat_map(|seed| step(seed).unwrap()).collect::<Vec<_>>(), amax_histories(&layer))
    };
    let [(expected, expected_histories), (found, histories)] = [false, true].map(run);

    assert_identical(&found, &expected);
    assert_eq!(histories, expected_histories);
}

#[test]
fn r17_scales_follow_a_change_of_history_length_or_recipe() {
    let device = cpu();
    let with_history = |length| Recipe::from(DelayedScaling::new(Format::Hybrid).history_len(length));
    let linear = linear(&device, 16, 16);
    let autocast = Autocast::new(&device, None).unwrap();
    for (recipe, size, steps_to_follow) in [
        (with_history(16), 1.0, 0),
        (with_history(1), 50.0, 1),
        (Recipe::current(Format::Hybrid), 1e4, 0),
        (with_history(1), 1e-6, 1),
    ] {
        let autocast = autocast.with_recipe(recipe).unwrap();
        let input = scaled(&random(&device, &[16, 16], 0), size);
        let follows = [(); 3].map(|()| step_error(&autocast, &linear, &input) < 0.05);
        assert_eq!(follows, [0, 1, 2].map(|step| step >= steps_to_follow), "{recipe:?}");
    }
    assert_eq!(history(&linear, Role::Input).len(), 1);
}
