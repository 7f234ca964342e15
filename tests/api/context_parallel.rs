//! Context parallelism: each rank has a part of the sequence, and an all-to-all swaps that for a part of the heads
//! around attention.

use ottava::checkpoint::{Checkpoint, UserState};
use ottava::modules::Softmax;

use crate::common::*;
use crate::models::{self, Model, ModelOptions};
use crate::random_layer::{RandomLayer, total_distance};

/// Runs `work` on a mesh of `context` by `tensor` ranks, and returns the results by rank.
pub fn on_mesh<T: Send>(
    device: &Device,
    [context, tensor]: [usize; 2],
    parallelism: Parallelism,
    work: impl Fn(&Mesh, &Parallel) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    Mesh::run(device, &[("context", context), ("tensor", tensor)], |mesh| {
        work(mesh, &parallelism.over(mesh.group("tensor")?).with_context(mesh.group("context")?)?)
    })
}

#[test]
fn random_layers_with_dropout_match_one_rank() {
    for (seed, ranks) in (200..236).zip([[2, 1], [3, 1], [2, 2], [3, 2], [2, 3]].into_iter().cycle()) {
        let recompute = [Recompute::Nothing, Recompute::Attention, Recompute::Layer][seed as usize % 3];
        let case = RandomLayer::new(seed, ranks[0] * ranks[1], 20).recompute(recompute);
        let one_rank = case.two_steps(&cpu(), &Parallel::default(), None).unwrap();
        let run = |mesh: &Mesh, parallel: &Parallel| case.two_steps(mesh.device(), parallel, None);
        for results in on_mesh(&cpu(), ranks, Parallelism::sequence_if(seed % 2 == 0), run).unwrap() {
            assert_all_close(&results, &one_rank, 2e-5, &case);
        }
    }
}

#[test]
fn fp8_is_as_near_to_exact_as_on_one_rank_and_all_ranks_share_their_scales() {
    for (seed, recipe) in (300..316).zip(every_recipe().into_iter().flatten().cycle()) {
        let ranks = [2, 1 + seed as usize / 4 % 2];
        let case = RandomLayer::new(seed, ranks[0] * ranks[1], 70);
        let [exact, one_rank] =
            [None, Some(recipe)].map(|recipe| case.two_steps(&cpu(), &Parallel::default(), recipe).unwrap());
        let one_rank_error = total_distance(&one_rank, &exact);
        let by_rank = on_mesh(&cpu(), ranks, SequenceParallel, |mesh, parallel| {
            let built = case.build(mesh.device(), parallel);
            Ok((case.two_steps_of(&built, Some(recipe))?, amax_histories(&built.layer)))
        })
        .unwrap();
        let (_, first_histories) = &by_rank[0];
        for (results, histories) in &by_rank {
            let error = total_distance(results, &exact);
            assert!(error > 0.0 && error < 1.5 * one_rank_error, "{recipe:?} {case:?}");
            assert_eq!(histories, first_histories);
        }
    }
}

#[test]
fn attention_alone_moves_each_tensor_once_each_way() {
    let run = |mesh: &Mesh, parallel: &Parallel| {
        let device = mesh.device();
        let builder = DotProductAttention::builder(4, 8).gqa_groups(2).alibi(true);
        let attention = builder.softmax(Softmax::Learnable).parallel(parallel.clone()).build(Scope::new(device, 0))?;
        let mut results = Autocast::new(device, None)?.step(&attention, |cx| {
            let shard =
                |heads: usize, seed| ops::scatter_sequence(cx, parallel, &random(device, &[10, 3, heads, 8], seed));
            let (output, saved) =
                attention.forward(cx, [&shard(4, 0)?, &shard(2, 1)?, &shard(2, 2)?], &AttentionInputs::default())?;
            let found = attention.backward(cx, saved, &output)?;
            [output, found.query, found.key, found.value]
                .iter()
                .map(|shard| ops::gather_sequence(cx, parallel, shard))
                .collect::<Result<Vec<_>>>()
        })?;
        results.extend(gradients(&attention));
        Ok((results, parallel.context().traffic().all_to_all))
    };
    let (one_rank, _) = on_mesh(&cpu(), [1, 1], TensorParallel, run).unwrap().remove(0);
    for (results, all_to_all) in on_mesh(&cpu(), [2, 1], TensorParallel, run).unwrap() {
        assert_all_close(&results, &one_rank, 1e-5, "attention");
        // Query, key, value and output cross once in each pass, as 5 positions of 3 samples with heads of 8 floats.
        assert_eq!(all_to_all.calls, 8);
        assert_eq!(all_to_all.bytes, 2 * 5 * 3 * (4 + 2 + 2 + 4) * 8 * 4);
    }
}

#[test]
fn a_model_with_adapters_learns_saves_and_decodes_as_on_one_rank() {
    let run = |ranks| {
        let folder = tempfile::tempdir().unwrap();
        on_mesh(&cpu(), ranks, SequenceParallel, |mesh, parallel| {
            let device = mesh.device();
            let options = ModelOptions::default().parallel(parallel.clone());
            let model = Model::load(models::fixture("gpt2"), device, &options)?;
            let decoded = model.generate(&Context::inference(device, None)?, &[3, 1, 4], models::Sampling::greedy())?;
            let decoded = decoded.take(5).collect::<Result<Vec<_>>>()?;
            model.export(folder.path().join("exported"))?;
            for linear in Linear::all_in(&model).iter().filter(|linear| linear.path().starts_with("layers")) {
                perturb_parameters(&Lora::builder(2).dropout(0.3).attach(linear, None, Scope::new(device, 1))?, 0.1);
            }
            let autocast = Autocast::new(device, None)?;
            let tokens = models::tokens(&model);
            autocast.step(&model, |cx| model.learn(cx, &tokens))?;
            Checkpoint::new(&model).mesh(mesh).save(folder.path().join("saved"), &UserState::default())?;
            Ok((gradients(&model), decoded))
        })
        .unwrap()
    };
    let (one_rank, tokens) = run([1, 1]).remove(0);
    for (found, decoded) in run([2, 1]) {
        assert_all_close(&found, &one_rank, 2e-5, "gradients");
        assert_eq!(decoded, tokens);
    }
}

#[test]
fn what_the_ranks_cannot_share_is_refused() {
    let attention = |mesh: &Mesh, parallel: &Parallel, heads| {
        MultiheadAttention::builder(12, heads).parallel(parallel.clone()).build(Scope::new(mesh.device(), 0))
    };
    assert_refused(
        on_mesh(&cpu(), [2, 2], SequenceParallel, |mesh, parallel| attention(mesh, parallel, 2)),
        &["2 heads", "4 ranks"],
    );
    assert_refused(
        on_ranks(2, TensorParallel, |_, parallel| parallel.clone().with_context(parallel.group().clone())),
        &["another axis"],
    );
    let uneven = on_mesh(&cpu(), [2, 1], TensorParallel, |mesh, parallel| {
        let input = random(mesh.device(), &[1 + 4 * mesh.rank(), 1, 12], 0);
        attention(mesh, parallel, 2)?.forward(&Context::inference(mesh.device(), None)?, &input).map(drop)
    });
    assert_refused(uneven, &["[1, 5]", "[3, 3]"]);
}
