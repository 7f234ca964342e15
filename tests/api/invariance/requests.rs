//! How far the request for batch invariance reaches, and what it refuses.

use ottava::modules::Recompute;
use ottava::ops::{LongRope, Rope, RopeScaling};
use ottava::optim::Schedule;

use super::*;
use crate::models::*;

#[test]
fn derived_contexts_keep_the_request_and_new_ones_do_not() -> Result<()> {
    let cx = invariant(&cpu(), None);
    assert!(cx.with_recipe(delayed())?.with_batch(Batch::default()).evaluating().is_batch_invariant());
    assert!(!Context::inference(cx.device(), None)?.is_batch_invariant());

    let autocast = Autocast::new(cx.device(), None)?;
    assert!(!autocast.is_batch_invariant());
    let autocast = autocast.batch_invariant()?.with_recipe(delayed())?;
    assert!(autocast.begin().context(Batch::default()).is_batch_invariant());
    Ok(())
}

#[test]
fn an_operation_without_a_context_follows_its_operand() -> Result<()> {
    let device = cpu();
    let (hidden, _) = linear(&device, 8, 300).forward(&invariant(&device, None), &random(&device, &[20, 8], 0))?;
    let weight = random(&device, &[16, 300], 1);
    let alone = ops::matmul(&ops::narrow(&hidden, 0, 4..5)?, &weight)?;
    assert!(have_same_bits(&alone, &ops::narrow(&ops::matmul(&hidden, &weight)?, 0, 4..5)?));
    Ok(())
}

#[test]
fn recomputation_follows_the_forward_pass() -> Result<()> {
    let device = cpu();
    let input = random(&device, &[3, 1, 48], 0);
    let gradients_with = |recompute| {
        let layer = TransformerLayer::builder(48, 96, 2).recompute(recompute).build(Scope::new(&device, 0))?;
        Autocast::new(&device, delayed())?.step(&layer, |cx| {
            let (output, saved) = layer.forward(&cx.batch_invariant()?, &input)?;
            layer.backward(cx, saved, &output)
        })?;
        Ok::<_, Error>(gradients(&layer))
    };
    assert_identical(&gradients_with(Recompute::Layer)?, &gradients_with(Recompute::Nothing)?);
    Ok(())
}

#[test]
fn per_tensor_recipes_cast_by_blocks_in_their_own_format() -> Result<()> {
    let device = cpu();
    let (input, gradient) = (random(&device, &[20, 200], 0), random(&device, &[20, 24], 1));
    let step = |autocast: Autocast| {
        let linear = linear(&device, 200, 24);
        linear.set_input_amax(0.01).unwrap();
        [train_step(&autocast, &linear, &input, &gradient).to_vec(), gradients(&linear)].concat()
    };
    for format in [Format::Hybrid, Format::E5M2] {
        let by_blocks = step(Autocast::new(&device, Recipe::block(format))?);
        for recipe in [Recipe::delayed(format), Recipe::current(format)] {
            assert_identical(&step(Autocast::new(&device, recipe)?.batch_invariant()?), &by_blocks);
        }
    }
    Ok(())
}

#[test]
fn a_trainer_learns_in_fp8_and_generation_then_repeats_its_logits() -> Result<()> {
    let device = cpu();
    let model = load("llama", &device);
    let examples = vec![Example::new(ids(12)), Example::new(vec![8, 1, 4, 9])];
    let batches = Batches::new(&examples, 2)?;
    let options = TrainerOptions::new(40, Schedule::cosine(1e-2)).recipe(delayed()).batch_invariant(true);
    let mut trainer = Trainer::new(&model, options)?;
    assert!(trainer.autocast().is_batch_invariant());
    let before = trainer.evaluate(&batches)?.mean();
    trainer.fit(&batches, |_| {})?;
    let after = trainer.evaluate(&batches)?.mean();
    assert!(after < 0.2 * before, "the loss went from {before} to {after}");
    Trial::new(&model, Some(delayed()), &[14, 3], &mut Rng::with_seed(0)).assert_invariant(&device, "after training");
    Ok(())
}

#[test]
fn rope_that_follows_the_length_is_refused_past_its_original_context() -> Result<()> {
    let device = cpu();
    let cx = invariant(&device, None);
    let dynamic = Rope::new(100.0).scaling(RopeScaling::Dynamic { factor: 2.0, original_positions: 8 });
    let builder = || MultiheadAttention::builder(8, 2);
    let long_rope = LongRope::new(&[1.0, 1.0], &[2.0, 4.0], 8);
    for builder in [builder().rope(dynamic), builder().rope(Rope::new(100.0)).long_rope(long_rope)] {
        let attention = builder.build(Scope::new(&device, 0))?;
        attention.forward(&cx, &random(&device, &[8, 1, 8], 0))?;
        assert_refused(attention.forward(&cx, &random(&device, &[9, 1, 8], 0)), &["batch invariance", "at most 8"]);
    }
    Ok(())
}

#[test]
fn ranks_that_disagree_on_it_get_an_error() {
    let result = on_ranks(2, TensorParallel, |device, parallel| {
        let linear = Linear::builder(8, 4).row_parallel(parallel.clone()).build(Scope::new(device, 0))?;
        let cx = if parallel.group().rank() == 0 { invariant(device, None) } else { Context::inference(device, None)? };
        linear.forward(&cx, &random(device, &[3, 4], 0)).map(drop)
    });
    assert_refused(result, &["batch invariance"]);
}
