//! Data parallelism: replicas of a model that each take a part of the batch.

use std::ops::Range;

use ottava::comm::Reduction;
use ottava::fp8::FirstScale;
use ottava::optim::{Averaging, reduce_gradients};
use ottava::train::Placement;

use crate::common::*;

/// Five positions of three samples, where -1 is ignored. Of two replicas, the first has eight valid tokens and the
/// second has one.
const TARGETS: [i32; 15] = [1, 2, 3, 4, 5, -1, 6, 7, -1, 8, -1, -1, 9, -1, -1];
const SAMPLES: usize = 3;

/// What three optimiser updates leave on one rank.
struct Trained {
    /// The gradient norm of each update.
    gradient_norms: Vec<Tensor>,
    weights: Vec<Tensor>,
    amax_histories: Vec<Vec<f32>>,
}

/// Trains a layer on the axes `data` and `tensor`, with `micro_batches` giving this rank's ranges of samples.
fn train(mesh: &Mesh, recipe: Option<Recipe>, dropout: f32, micro_batches: &[Range<usize>]) -> Result<Trained> {
    let device = mesh.device();
    let data = mesh.group("data")?;
    let parallel = Parallel::sequence(mesh.group("tensor")?);
    let builder = TransformerLayer::builder(16, 32, 2).hidden_dropout(dropout).attention_dropout(dropout);
    let layer = builder.parallel(parallel.clone()).build(Scope::new(device, 0))?;
    let autocast = Autocast::new(device, recipe)?.data_parallel(data.clone());
    let mut optimizer = AdamW::new([ParameterGroup::new(&layer).epsilon(1e-2)])?.clipping(0.5)?.data_parallel(data);
    let criterion = CrossEntropy::new().ignore_index(-1);

    let mut gradient_norms = Vec::new();
    for seed in 0..3 {
        let step = autocast.begin();
        let mut valid_tokens = 0;
        for samples in micro_batches {
            let cx = &step.context(Batch::default().first_sample(samples.start));
            let input = ops::narrow(&random(device, &[5, SAMPLES, 16], seed), 1, samples.clone())?;
            let targets = ops::narrow(&indices(device, &[5, SAMPLES], &TARGETS), 1, samples.clone())?;
            valid_tokens += targets.to_vec::<i32>()?.into_iter().filter(|&target| target >= 0).count() as u64;

            let (logits, layer_saved) = layer.forward(cx, &ops::scatter_sequence(cx, &parallel, &input)?)?;
            let (outputs, loss_saved) =
                criterion.forward(cx, &logits, &ops::scatter_sequence(cx, &parallel, &targets)?)?;
            let grad_logits = criterion.backward(cx, loss_saved, &full(device, outputs.loss.shape(), 1.0), None)?;
            layer.backward(cx, layer_saved, &grad_logits)?;
        }
        step.finish(&layer)?;
        gradient_norms.push(optimizer.step_with(0.01, Averaging::Tokens(valid_tokens))?);
    }
    Ok(Trained { gradient_norms, weights: weights(&layer), amax_histories: amax_histories(&layer) })
}

/// Asserts that two replicas of two ranks each agree to rounding with one rank that runs `micro_batches`.
fn assert_two_by_two_ranks_match_one(recipe: Option<Recipe>, dropout: f32, micro_batches: &[Range<usize>]) {
    let on_one_rank = |mesh: &Mesh| train(mesh, recipe, dropout, micro_batches);
    let on_each_replica = |mesh: &Mesh| train(mesh, recipe, dropout, &[mesh.group("data")?.shard(SAMPLES)]);
    let expected = Mesh::run(&cpu(), &[("data", 1), ("tensor", 1)], on_one_rank).unwrap().remove(0);
    let by_rank = Mesh::run(&cpu(), &[("data", 2), ("tensor", 2)], on_each_replica).unwrap();

    let first = &by_rank[0];
    assert_all_close(&first.gradient_norms, &expected.gradient_norms, 2e-5, recipe);
    assert_all_close(&first.weights, &expected.weights, 2e-5, recipe);
    for (found, expected) in first.amax_histories.iter().zip(&expected.amax_histories) {
        approx::assert_relative_eq!(found[..], expected[..], max_relative = 2e-5, epsilon = 0.0);
    }
    // No sum over ranks comes before the first operand's oldest amax, so that one is exact.
    assert_eq!(first.amax_histories[0].last(), expected.amax_histories[0].last());

    for other in &by_rank[1..] {
        assert_identical(&other.gradient_norms, &first.gradient_norms);
        assert_identical(&other.weights, &first.weights);
        assert_eq!(other.amax_histories, first.amax_histories);
    }
}

/// With a fixed first scale, every cast has the same scale on any number of replicas.
#[test]
fn two_by_two_ranks_with_unequal_valid_tokens_match_one_on_the_joined_batch() {
    let fixed_first_scale = DelayedScaling::new(Format::Hybrid).first_scale(FirstScale::One);
    let joined_batch = 0..SAMPLES;
    for recipe in [None, Some(fixed_first_scale.into())] {
        assert_two_by_two_ranks_match_one(recipe, 0.1, std::slice::from_ref(&joined_batch));
    }
}

/// Replicas share their amaxes only at the end of a step, so each measures its first scales from its own samples. Its
/// FP8 roundings are then unrelated to those of the joined batch, and the results differ by FP8's whole error. The run
/// that they must match is one rank that takes the same samples as two micro-batches, which measure their own first
/// scales too. Dropout is off, since its masks are keyed by the micro-batch.
#[test]
fn replicas_that_measure_their_first_scales_match_one_rank_with_two_micro_batches() {
    assert_two_by_two_ranks_match_one(Some(delayed()), 0.0, &[0..2, 2..SAMPLES]);
}

#[test]
fn a_module_that_only_one_copy_ran_gets_its_amax_and_half_its_gradient_on_both() {
    let results = Mesh::run(&cpu(), &[("data", 2)], |mesh| {
        let device = mesh.device();
        let data = mesh.group("data")?;
        let linear = linear(mesh.device(), 4, 4);
        let run = |cx: &Context| {
            forward_backward(cx, &linear, &full(device, &[2, 4], 3.5), &full(device, &[2, 4], 1.0)).map(drop)
        };
        Autocast::new(device, delayed())?
            .data_parallel(data.clone())
            .step(&linear, |cx| if data.rank() == 1 { run(cx) } else { Ok(()) })?;
        reduce_gradients(&linear, &data, Averaging::Mean)?;
        Ok::<_, Error>((amax_histories(&linear).remove(0), values(&gradients(&linear)[1])))
    });
    assert_eq!(results.unwrap(), vec![(vec![3.5], vec![1.0; 4]); 2]);
}

#[test]
fn gradients_travel_in_buckets() {
    let calls = Mesh::run(&cpu(), &[("data", 2)], |mesh| {
        let device = mesh.device();
        let data = mesh.group("data")?;
        let scope = Scope::new(mesh.device(), 0);
        let sizes = [vec![100; 50], vec![9 << 20, 5 << 20, 7]].concat();
        let build = |&size: &usize| scope.parameter("weight", &[size], Init::Constant(0.0), Placement::default());
        let parameters = sizes.iter().map(build).collect::<Result<Vec<_>>>()?;
        for (index, parameter) in parameters.iter().enumerate() {
            parameter.set_gradient(&full(device, parameter.shape(), (index + 2 * data.rank()) as f32))?;
        }
        reduce_gradients(&parameters, &data, Averaging::Mean)?;
        let calls = data.traffic().all_reduce.calls;
        assert!(
            (1..)
                .zip(gradients(&parameters))
                .all(|(mean, gradient)| values(&gradient).iter().all(|&element| element == mean as f32))
        );
        data.all_reduce(&full(device, &[], calls as f32), Reduction::Max)?.wait()?.to_scalar()
    });
    assert_eq!(calls.unwrap(), [3.0; 2]);
}
