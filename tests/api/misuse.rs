//! Mistakes that would train on without a word. They are errors, or warnings if a right program may look the same.

use ottava::checkpoint::{Checkpoint, UserState};
use ottava::modules::LinearGradients;
use ottava::optim::{Averaging, LossScaling, clip_gradients, reduce_gradients};

use crate::common::*;

fn optimizer_of(model: &impl Module) -> AdamW {
    AdamW::new([ParameterGroup::new(model)]).unwrap()
}

/// One step of a linear with four features on each side.
fn learn(autocast: &Autocast, linear: &Linear) {
    let x = random(linear.weight().device(), &[2, 4], 0);
    train_step(autocast, linear, &x, &x);
}

#[test]
fn a_first_update_without_gradients_is_refused() -> Result<()> {
    let device = cpu();
    let linear = linear(&device, 4, 4);
    let mut optimizer = optimizer_of(&linear);
    assert_refused(optimizer.step(0.1), &["no parameter has a gradient"]);
    Autocast::new(&device, None)?.step(&linear, |cx| linear.forward(cx, &full(&device, &[4], 1.0)))?;
    assert_refused(optimizer.update(0.1), &["no parameter has a gradient"]);

    let on_all_ranks = Mesh::run(&device, &[("data", 2)], |mesh| {
        let mut optimizer =
            optimizer_of(&crate::common::linear(mesh.device(), 4, 4)).data_parallel(mesh.group("data")?);
        assert_refused(optimizer.step(0.1), &["no parameter has a gradient"]);
        Ok(())
    });
    on_all_ranks.map(drop)
}

#[test]
fn an_update_without_gradients_that_may_be_meant_is_warned_of_once() {
    assert_warns(&["no parameter has a gradient"; 3], || {
        let device = cpu();
        let autocast = Autocast::new(&device, None)?;
        let [trained, frozen, idle] = [(); 3].map(|()| linear(&device, 4, 4));
        frozen.set_frozen(true);
        autocast.step(&idle, |_| Ok(()))?;
        learn(&autocast, &trained);
        for mut optimizer in [&trained, &frozen, &idle].map(optimizer_of) {
            for _ in 0..3 {
                optimizer.step(0.1)?;
            }
        }
        Ok(())
    });
}

#[test]
fn gradients_on_only_some_parameters_or_ranks_are_no_mistake() {
    assert_warns(&[], || {
        optimizer_of(&linear(&cpu(), 4, 4)).allow_no_gradients(true).step(0.1)?;
        let run = |mesh: &Mesh| {
            let data = mesh.group("data")?;
            let model = [(); 2].map(|()| linear(mesh.device(), 4, 4));
            if data.rank() == 1 {
                learn(&Autocast::new(mesh.device(), None)?, &model[0]);
            }
            optimizer_of(&model).data_parallel(data).step(0.1)
        };
        Mesh::run(&cpu(), &[("data", 2)], run).map(drop)
    });
}

#[test]
fn a_returned_norm_output_without_a_gradient_is_warned_of_once() {
    let modules = ["LayerNormLinear", "LayerNormMLP", "MultiheadAttention"];
    let expected = [&modules[..], &modules, &["the gathered input"]].concat();
    assert_warns(&expected, || {
        let device = cpu();
        let x = random(&device, &[3, 1, 8], 0);
        let scope = || Scope::new(&device, 0);
        let step = Autocast::new(&device, None)?.begin();
        let cx = &step.context(Batch::default());
        for form in [NormOutput::Ungathered, NormOutput::Gathered] {
            let linear = LayerNormLinear::builder(8, 8).norm_output(form).build(scope())?;
            let mlp = LayerNormMlp::builder(8, 8).norm_output(form).build(scope())?;
            let layer = TransformerLayer::builder(8, 8, 2).norm_output(form).build(scope())?;
            for _ in 0..2 {
                linear.backward(cx, linear.forward_with(cx, &x)?.1, &x)?;
                mlp.backward_with(cx, mlp.forward_with(cx, &x, None)?.1, OutputGradients::new(&x))?;
                layer.backward(cx, layer.forward_with(cx, &x, &AttentionInputs::default())?.1, &x)?;
            }
        }
        let linear = Linear::builder(8, 8).return_gathered_input(true).build(scope())?;
        for _ in 0..2 {
            linear.backward(cx, linear.forward_with(cx, &x, Epilogue::default())?.1, &x)?;
        }
        Ok(())
    });
}

#[test]
fn a_norm_output_that_has_a_gradient_or_is_said_to_be_unused_is_no_mistake() {
    assert_warns(&[], || {
        let device = cpu();
        let x = random(&device, &[3, 1, 8], 0);
        let step = Autocast::new(&device, None)?.begin();
        let cx = &step.context(Batch::default());
        for form in [NormOutput::Ungathered, NormOutput::Gathered] {
            let linear = LayerNormLinear::builder(8, 8).norm_output(form).build(Scope::new(&device, 0))?;
            let layer = TransformerLayer::builder(8, 8, 2).norm_output(form).build(Scope::new(&device, 0))?;
            for gradients in [OutputGradients::new(&x).norm_output(&x), OutputGradients::new(&x).unused_norm_output()] {
                linear.backward_with(cx, linear.forward_with(cx, &x)?.1, gradients.clone())?;
                layer.backward_with(cx, layer.forward_with(cx, &x, &AttentionInputs::default())?.1, gradients)?;
            }
        }
        let linear = Linear::builder(8, 8).return_gathered_input(true).build(Scope::new(&device, 0))?;
        let (_, saved) = linear.forward_with(cx, &x, Epilogue::default())?;
        linear.backward_with(cx, saved, LinearGradients::new(&x).unused_gathered_input()).map(drop)
    });
}

#[test]
fn an_unsharded_input_under_sequence_parallelism_is_warned_of_once_or_refused() {
    assert_warns(&["seems unsharded"; 2], || {
        let run = |device: &Device, parallel: &Parallel| {
            let build = || LayerNormMlp::builder(8, 8).parallel(parallel.clone()).build(Scope::new(device, 0));
            let x = random(device, &[6, 1, 8], 0);
            for recipe in [None, Some(Recipe::current(Format::E4M3))] {
                let cx = Context::inference(device, recipe)?;
                build()?.forward(&cx, &ops::scatter_sequence(&cx, parallel, &x)?)?;
                // Equal shards are right if the batch says so.
                build()?.forward(&cx.with_batch(Batch::default().sequence_length(12)), &x)?;
                let mlp = build()?;
                mlp.forward(&cx, &x)?;
                mlp.forward(&cx, &x)?;
                assert_refused(mlp.forward(&cx.with_batch(Batch::default().sequence_length(6)), &x), &["share"]);
            }
            Ok(())
        };
        on_ranks(2, SequenceParallel, run).map(drop)
    });
}

#[test]
fn an_unsharded_input_under_context_parallelism_is_warned_of() {
    assert_warns(&["seems unsharded", "share of the batch's 6 is 3", "share of the batch's 6 is 3"], || {
        let run = |mesh: &Mesh| {
            let parallel = Parallel::default().with_context(mesh.group("context")?)?;
            let build =
                || MultiheadAttention::builder(8, 2).parallel(parallel.clone()).build(Scope::new(mesh.device(), 0));
            let x = random(mesh.device(), &[6, 1, 8], 0);
            for batch in [Batch::default(), Batch::default().sequence_length(6)] {
                let cx = Context::inference(mesh.device(), None)?.with_batch(batch);
                build()?.forward(&cx, &ops::scatter_sequence(&cx, &parallel, &x)?)?;
                let attention = build()?;
                attention.forward(&cx, &x)?;
                attention.forward(&cx, &x)?;
            }
            Ok(())
        };
        Mesh::run(&cpu(), &[("context", 2)], run).map(drop)
    });
}

/// Only the last rank of a mesh of four differs, so the others must hear of it along both axes.
#[test]
fn a_rank_with_other_settings_or_another_seed_fails_the_update_on_all() {
    let mistakes =
        ["learning rate", "clipping limit", "loss scaling", "factor", "beta", "epsilon", "weight decay", "same seed"];
    for mistake in mistakes {
        let run = |mesh: &Mesh| {
            let value = |name, right, wrong| if mesh.rank() == 3 && name == mistake { wrong } else { right };
            let scope = Scope::new(mesh.device(), value("same seed", 0.0, 1.0) as u64);
            let linear = Linear::builder(4, 4).column_parallel(Parallel::tensor(mesh.group("tensor")?)).build(scope)?;
            let group = ParameterGroup::new(&linear)
                .learning_rate_factor(value("factor", 1.0, 0.5))
                .betas(0.9, value("beta", 0.99, 0.95))
                .epsilon(value("epsilon", 1e-8, 1e-6))
                .weight_decay(value("weight decay", 0.1, 0.0));
            let mut optimizer = AdamW::new([group])?
                .clipping(value("clipping limit", 1.0, 2.0))?
                .loss_scaling(LossScaling::default().initial(value("loss scaling", 1.0, 2.0)))?
                .data_parallel(mesh.group("data")?);

            linear.weight().set_gradient(&full(mesh.device(), &[2, 4], 1.0))?;
            let before = weights(&linear);
            assert_refused(optimizer.step(value("learning rate", 0.1, 0.2)), &[mistake]);
            assert_identical(&weights(&linear), &before);
            Ok::<_, Error>(())
        };
        Mesh::run(&cpu(), &[("data", 2), ("tensor", 2)], run).unwrap();
    }
}

#[test]
fn replicas_with_different_seeds_are_refused_without_an_optimizer_too() {
    let run = |mesh: &Mesh| {
        let linear = Linear::builder(4, 4).build(Scope::new(mesh.device(), mesh.rank() as u64))?;
        reduce_gradients(&linear, &mesh.group("data")?, Averaging::Mean)
    };
    assert_refused(Mesh::run(&cpu(), &[("data", 2)], run), &["same seed"]);
}

#[test]
fn tensor_parallel_ranks_must_agree_on_replicated_weights_and_on_clipping() {
    let run = |device: &Device, parallel: &Parallel| {
        let rank = parallel.group().rank();
        let linear = Linear::builder(4, 4).replicated(parallel.clone()).build(Scope::new(device, rank as u64))?;
        learn(&Autocast::new(device, None)?, &linear);
        assert_refused(clip_gradients(&linear, 1.0 + rank as f32), &["the limit is 1", "2 on rank 1"]);
        let mut optimizer = optimizer_of(&linear);
        assert_refused(optimizer.step(0.1), &["initial values of weight", "same seed"]);

        // The seed does not matter once the weights are the same.
        linear.weight().set_value(&parallel.group().broadcast(&linear.weight().value()?, 0)?.wait()?)?;
        optimizer.step(0.1)
    };
    on_ranks(2, TensorParallel, run).unwrap();
}

#[test]
fn ranks_with_other_recipes_step_counts_or_dropout_seeds_are_warned_of_once() {
    assert_warns(&["different dropout masks", "has the recipe none", "has finished 0 steps"], || {
        on_ranks(2, TensorParallel, |device, parallel| {
            let scope = Scope::new(device, parallel.group().rank() as u64);
            let layer = TransformerLayer::builder(8, 8, 2).parallel(parallel.clone()).build(scope)?;
            let autocast = Autocast::new(device, None)?;
            let x = random(device, &[3, 1, 8], 0);
            for _ in 0..2 {
                train_step(&autocast, &layer, &x, &x);
            }
            Ok(())
        })?;
        let run = |mesh: &Mesh| {
            let linear = linear(mesh.device(), 4, 4);
            let autocast = Autocast::new(mesh.device(), (mesh.rank() == 1).then(|| Recipe::current(Format::E4M3)))?;
            if mesh.rank() == 0 {
                // A load counts as an attempt at a step, and the ranks' attempts must match.
                drop(autocast.begin());
            } else {
                resume_after_one_step(&autocast, &linear)?;
            }
            let autocast = autocast.data_parallel(mesh.group("data")?);
            for _ in 0..2 {
                learn(&autocast, &linear);
            }
            Ok(())
        };
        Mesh::run(&cpu(), &[("data", 2)], run).map(drop)
    });
}

fn resume_after_one_step(autocast: &Autocast, linear: &Linear) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let earlier = Autocast::new(linear.weight().device(), None)?;
    earlier.step(linear, |_| Ok(()))?;
    Checkpoint::new(linear).autocast(&earlier).save(&folder, &UserState::default())?;
    Checkpoint::new(linear).autocast(autocast).load(&folder).map(drop)
}

#[test]
fn replicas_that_do_not_average_their_gradients_are_warned_of_once() {
    assert_warns(&["is not averaged"; 2], || {
        let run = |mesh: &Mesh| {
            let data = mesh.group("data")?;
            let linear = linear(mesh.device(), 4, 4);
            let autocast = Autocast::new(mesh.device(), None)?.data_parallel(data.clone());
            learn(&autocast, &linear);
            optimizer_of(&linear).data_parallel(data.clone()).step(0.1)?;
            learn(&autocast, &linear);
            reduce_gradients(&linear, &data, Averaging::Mean)?;
            optimizer_of(&linear).step(0.1)?;

            let mut forgetful = optimizer_of(&linear);
            for _ in 0..2 {
                learn(&autocast, &linear);
                forgetful.step(0.1)?;
            }
            Ok(())
        };
        Mesh::run(&cpu(), &[("data", 2)], run).map(drop)
    });
}
