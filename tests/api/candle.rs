//! Layers inside candle's autograd.

use candle_core::backprop::GradStore;
use candle_core::{Device::Cpu, Var};
use ottava::interop::candle_0_11::{Bridge, from_candle, to_candle};
use ottava::train::Recomputed;

use crate::common::*;

fn theirs(tensor: &Tensor) -> candle_core::Tensor {
    to_candle(tensor.clone(), &Cpu).unwrap()
}

fn ours(tensor: &candle_core::Tensor) -> Tensor {
    from_candle(tensor, &cpu()).unwrap()
}

/// The gradients of the sum of `output * gradient`.
fn pull(output: &candle_core::Tensor, gradient: &Tensor) -> candle_core::Result<GradStore> {
    (output * theirs(gradient))?.sum_all()?.backward()
}

fn of_vars(bridge: &Bridge, store: &GradStore) -> Vec<Tensor> {
    bridge.vars().iter().map(|var| ours(store.get(var).expect("a gradient"))).collect()
}

#[track_caller]
fn assert_fails<T>(result: candle_core::Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words) && !message.contains("candle: candle"), "{message}");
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
        let [plain, autocast] = [(); 2].map(|()| Autocast::new(&device, recipe).unwrap());
        let bridge = Bridge::new(&bridged, &Cpu)?;
        for given in [theirs(&input), Var::from_tensor(&theirs(&input))?.into_inner()] {
            native.clear_gradients();
            let [output, of_input] = train_step(&plain, &native, &input, &gradient);
            let step = autocast.begin();
            let found = bridge.forward(&step.context(Batch::default()), &bridged, &given)?;
            let store = pull(&found, &gradient)?;
            step.finish(&bridged)?;
            assert_identical(&[ours(&found)], &[output]);
            assert_identical(&of_vars(&bridge, &store), &gradients(&native));
            assert_eq!(store.get(&given).is_some(), given.is_variable());
            store.get(&given).inspect(|found| assert_identical(&[ours(found)], &[of_input]));
            assert_eq!(amax_histories(&bridged), amax_histories(&native));
            assert!(bridged.parameters().iter().all(|each| each.gradient().unwrap().is_none()));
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
    let [first, late] = [(); 2].map(|()| bridge.forward(&step.context(Batch::default()), &linear, &theirs(&input)));
    let first = first?;
    pull(&first, &input)?;
    assert_fails(pull(&first, &input), "a second backward");
    step.finish(&linear)?;
    assert_fails(pull(&late?, &input), "this step has ended");
    Ok(())
}

#[test]
fn a_recomputed_layer_that_runs_twice_sums_its_gradients_and_a_frozen_parameter_gets_none() -> candle_core::Result<()> {
    let once = Recomputed(linear(&cpu(), 4, 4));
    let input = random(&cpu(), &[3, 4], 0);
    once.0.bias().unwrap().set_frozen(true);
    let bridge = Bridge::new(&once, &Cpu)?;
    let autocast = Autocast::new(&cpu(), None)?;
    let step = autocast.begin();
    let cx = step.context(Batch::default());
    let store = pull(&bridge.forward(&cx, &once, &bridge.forward(&cx, &once, &theirs(&input))?)?, &input)?;
    step.finish(&once)?;
    train_step(&autocast, &(&once, &once), &input, &input);
    let [weight, bias] = &bridge.vars()[..] else { panic!("two parameters") };
    assert_close(&ours(store.get(weight).unwrap()), &once.0.weight().gradient()?.unwrap(), 1e-6);
    assert!(store.get(bias).is_none());
    Ok(())
}

#[test]
fn whichever_side_was_written_reaches_the_other() -> candle_core::Result<()> {
    let device = cpu();
    let linear = linear(&cpu(), 2, 1);
    let bridge = Bridge::new(&linear, &Cpu)?;
    let cx = Context::inference(&device, None)?;
    let run = || bridge.forward(&cx, &linear, &theirs(&full(&device, &[1, 2], 1.0)));
    let (name, var) = bridge.named_vars().next().unwrap();
    var.set(&theirs(&tensor(&device, &[1, 2], &[3.0, 4.0])))?;
    assert_eq!((name, values(&ours(&run()?))), ("weight", vec![7.0]));

    let version = linear.weight().version();
    assert!(!run()?.track_op() && linear.weight().version() == version);

    linear.weight().set_value(&full(&device, &[1, 2], 5.0))?;
    assert_eq!((values(&ours(&run()?)), values(&ours(var))), (vec![10.0], vec![5.0; 2]));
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
        let store = pull(&bridge.forward(&cx, &layer, &theirs(&shard)).unwrap(), &shard).unwrap();
        step.finish(&layer)?;
        let both = layer.parameters().into_iter().zip(of_vars(&bridge, &store));
        both.map(|(parameter, own)| parameter.gather(&own.to_device(device)?)).collect::<Result<Vec<_>>>()
    };
    let expected = on_ranks(1, SequenceParallel, run).unwrap().remove(0);
    on_ranks(2, SequenceParallel, run)
        .unwrap()
        .iter()
        .for_each(|found| assert_all_close(found, &expected, 2e-5, "two ranks"));
}

#[test]
fn views_convert_and_what_does_not_fit_is_named() -> candle_core::Result<()> {
    let matrix = theirs(&tensor(&cpu(), &[3, 2], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]));
    assert_eq!(values(&ours(&matrix.narrow(0, 1, 1)?)), [2.0, 3.0]);
    assert_eq!(values(&ours(&matrix.narrow(1, 1, 1)?)), [1.0, 3.0, 5.0]);
    assert_eq!(*ours(&matrix.narrow(0, 3, 0)?).shape(), [0, 2]);
    assert_fails(from_candle(&matrix.to_dtype(candle_core::DType::F64)?, &cpu()), "the dtype is F64");

    let known = linear(&cpu(), 4, 4);
    let stranger = linear(&cpu(), 2, 2);
    let cx = Context::inference(&cpu(), None)?;
    let bridge = Bridge::new(&known, &Cpu)?;
    assert_fails(bridge.forward(&cx, &stranger, &matrix), "weight has no Var");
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
    let output = bridge.forward(&step.context(Batch::default()), &layers, &theirs(&full(&device, &[1, 1], 3.0)))?;
    let store = output.backward()?;
    let gradients = bridge.vars().into_iter().map(|var| store.get(&var).unwrap().sum_all()?.to_scalar());
    assert_eq!(gradients.collect::<candle_core::Result<Vec<f32>>>()?, [3.0, 1.0].repeat(10_000));
    Ok(())
}
