//! Layers inside candle's autograd.

use candle_core::backprop::GradStore;
use candle_core::{Device::Cpu, Var};
use ottava::interop::candle_0_11::{Bridge, from_candle, to_candle};
use ottava::train::Recomputed;

use crate::common::*;

fn as_candle(tensor: &Tensor) -> candle_core::Tensor {
    to_candle(tensor.clone(), &Cpu).unwrap()
}

fn as_ottava(tensor: &candle_core::Tensor) -> Tensor {
    from_candle(tensor, &cpu()).unwrap()
}

/// The gradients of the sum of `output * gradient`.
fn backward_from(output: &candle_core::Tensor, gradient: &Tensor) -> candle_core::Result<GradStore> {
    (output * as_candle(gradient))?.sum_all()?.backward()
}

fn var_gradients(bridge: &Bridge, store: &GradStore) -> Vec<Tensor> {
    bridge.vars().iter().map(|var| as_ottava(store.get(var).expect("a gradient"))).collect()
}

#[track_caller]
fn assert_fails<T>(result: candle_core::Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
    assert!(!message.contains("candle: candle"), "{message}");
}

fn layer(scope: Scope, parallel: &Parallel) -> TransformerLayer {
    TransformerLayer::builder(16, 32, 4).parallel(parallel.clone()).build(scope).unwrap()
}

#[test]
fn candle_gets_the_bits_of_a_native_step_with_or_without_a_constant_input() -> candle_core::Result<()> {
    let device = cpu();
    for (recipe, dtype) in every_recipe().into_iter().zip([DType::F32, DType::BF16, DType::F16].into_iter().cycle()) {
        let [native, bridged] = [(); 2].map(|()| layer(Scope::new(&device, 0).with_dtype(dtype), &Parallel::default()));
        let [input, gradient] = [1, 2].map(|seed| ops::cast(&random(&device, &[5, 2, 16], seed), dtype).unwrap());
        let [native_autocast, autocast] = [(); 2].map(|()| Autocast::new(&device, recipe).unwrap());
        let bridge = Bridge::new(&bridged, &Cpu)?;
        for candle_input in [as_candle(&input), Var::from_tensor(&as_candle(&input))?.into_inner()] {
            native.clear_gradients();
            let [output, grad_input] = train_step(&native_autocast, &native, &input, &gradient);
            let step = autocast.begin();
            let found = bridge.forward(&step.context(Batch::default()), &bridged, &candle_input)?;
            let store = backward_from(&found, &gradient)?;
            step.finish(&bridged)?;
            assert_identical(&[as_ottava(&found)], &[output]);
            assert_identical(&var_gradients(&bridge, &store), &gradients(&native));
            assert_eq!(store.get(&candle_input).is_some(), candle_input.is_variable());
            if let Some(found) = store.get(&candle_input) {
                assert_identical(&[as_ottava(found)], &[grad_input]);
            }
            assert_eq!(amax_histories(&bridged), amax_histories(&native));
            assert!(bridged.parameters().iter().all(|parameter| parameter.gradient().unwrap().is_none()));
        }
    }
    Ok(())
}

#[test]
fn a_second_backward_and_one_after_the_step_are_errors() -> candle_core::Result<()> {
    let linear = linear(&cpu(), 4, 4);
    let input = random(&cpu(), &[3, 4], 0);
    let bridge = Bridge::new(&linear, &Cpu)?;
    let step = Autocast::new(&cpu(), delayed())?.begin();
    let [first, late] = [(); 2].map(|()| bridge.forward(&step.context(Batch::default()), &linear, &as_candle(&input)));
    let first = first?;
    backward_from(&first, &input)?;
    assert_fails(backward_from(&first, &input), "a second backward");
    step.finish(&linear)?;
    assert_fails(backward_from(&late?, &input), "this step has ended");
    Ok(())
}

#[test]
fn a_recomputed_layer_that_runs_twice_sums_its_gradients_and_a_frozen_parameter_gets_none() -> candle_core::Result<()> {
    let recomputed = Recomputed(linear(&cpu(), 4, 4));
    let input = random(&cpu(), &[3, 4], 0);
    recomputed.0.bias().unwrap().set_frozen(true);
    let bridge = Bridge::new(&recomputed, &Cpu)?;
    let autocast = Autocast::new(&cpu(), None)?;
    let step = autocast.begin();
    let cx = step.context(Batch::default());
    let store = backward_from(
        &bridge.forward(&cx, &recomputed, &bridge.forward(&cx, &recomputed, &as_candle(&input))?)?,
        &input,
    )?;
    step.finish(&recomputed)?;
    train_step(&autocast, &(&recomputed, &recomputed), &input, &input);
    let [weight, bias] = &bridge.vars()[..] else { panic!("two parameters") };
    assert_close(&as_ottava(store.get(weight).unwrap()), &recomputed.0.weight().gradient()?.unwrap(), 1e-6);
    assert!(store.get(bias).is_none());
    Ok(())
}

#[test]
fn whichever_side_was_written_reaches_the_other() -> candle_core::Result<()> {
    let device = cpu();
    let linear = linear(&cpu(), 2, 1);
    let bridge = Bridge::new(&linear, &Cpu)?;
    let cx = Context::inference(&device, None)?;
    let run = || bridge.forward(&cx, &linear, &as_candle(&full(&device, &[1, 2], 1.0)));
    let (name, var) = bridge.named_vars().next().unwrap();
    var.set(&as_candle(&tensor(&device, &[1, 2], &[3.0, 4.0])))?;
    assert_eq!(name, "weight");
    assert_eq!(values(&as_ottava(&run()?)), vec![7.0]);

    let version = linear.weight().version();
    assert!(!run()?.track_op());
    assert!(linear.weight().version() == version);

    linear.weight().set_value(&full(&device, &[1, 2], 5.0))?;
    assert_eq!(values(&as_ottava(&run()?)), vec![10.0]);
    assert_eq!(values(&as_ottava(var)), vec![5.0; 2]);
    var.set(&var.zeros_like()?)?;
    bridge.synchronize()?;
    assert_eq!(values(&linear.weight().value()?), [0.0; 2]);
    Ok(())
}

#[test]
fn gradients_that_ranks_compute_in_parts_come_whole() {
    let run = |device: &Device, parallel: &Parallel| {
        let layer = layer(Scope::new(device, 0), parallel);
        let step = Autocast::new(device, None)?.begin();
        let bridge = Bridge::new(&layer, &Cpu).unwrap();
        let cx = step.context(Batch::default());
        let shard = ops::scatter_sequence(&cx, parallel, &random(device, &[5, 2, 16], 0))?;
        let store = backward_from(&bridge.forward(&cx, &layer, &as_candle(&shard)).unwrap(), &shard).unwrap();
        step.finish(&layer)?;
        let pairs = layer.parameters().into_iter().zip(var_gradients(&bridge, &store));
        pairs.map(|(parameter, shard)| parameter.gather(&shard.to_device(device)?)).collect::<Result<Vec<_>>>()
    };
    let expected = on_ranks(1, SequenceParallel, run).unwrap().remove(0);
    for found in on_ranks(2, SequenceParallel, run).unwrap() {
        assert_all_close(&found, &expected, 2e-5, "two ranks");
    }
}

#[test]
fn views_convert_and_what_does_not_fit_is_named() -> candle_core::Result<()> {
    let matrix = as_candle(&tensor(&cpu(), &[3, 2], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]));
    assert_eq!(values(&as_ottava(&matrix.narrow(0, 1, 1)?)), [2.0, 3.0]);
    assert_eq!(values(&as_ottava(&matrix.narrow(1, 1, 1)?)), [1.0, 3.0, 5.0]);
    assert_eq!(*as_ottava(&matrix.narrow(0, 3, 0)?).shape(), [0, 2]);
    assert_fails(from_candle(&matrix.to_dtype(candle_core::DType::F64)?, &cpu()), "the dtype is F64");

    let known = linear(&cpu(), 4, 4);
    let unknown = linear(&cpu(), 2, 2);
    let cx = Context::inference(&cpu(), None)?;
    let bridge = Bridge::new(&known, &Cpu)?;
    assert_fails(bridge.forward(&cx, &unknown, &matrix), "weight has no Var");
    assert_fails(bridge.forward(&cx, &known, &matrix), "[3, 2]");
    Ok(())
}

#[test]
fn twenty_thousand_parameters_fit_on_the_stack() -> candle_core::Result<()> {
    let device = cpu();
    let scope = Scope::new(&cpu(), 0);
    let build = |index| Linear::builder(1, 1).init(Init::Constant(1.0)).build(scope.at(index));
    let layers = (0..10_000).map(build).collect::<Result<Vec<_>>>()?;
    let bridge = Bridge::new(&layers, &Cpu)?;
    let step = Autocast::new(&device, None)?.begin();
    let output = bridge.forward(&step.context(Batch::default()), &layers, &as_candle(&full(&device, &[1, 1], 3.0)))?;
    let store = output.backward()?;
    let gradients = bridge.vars().into_iter().map(|var| store.get(&var).unwrap().sum_all()?.to_scalar());
    assert_eq!(gradients.collect::<candle_core::Result<Vec<f32>>>()?, [3.0, 1.0].repeat(10_000));
    Ok(())
}
