//! Vocabulary parallelism: embeddings, heads and losses whose classes are sharded over the ranks.

use crate::common::*;
use crate::models::{self, Logits, Model, ModelOptions};

const CLASSES: usize = 37;

/// The losses, the vectors and the gradients of an embedding that is tied to its head.
pub fn tied_embedding_step(device: &Device, parallel: &Parallel) -> Result<Vec<Tensor>> {
    let scope = Scope::new(device, 0);
    let embedding = Embedding::builder(CLASSES, 12)
        .init(Init::Normal(2.0))
        .vocabulary_parallel(parallel.clone())
        .build(scope.at("table"))?;
    let head = Linear::builder(12, CLASSES)
        .column_parallel(parallel.clone())
        .tied_weight(embedding.weight())
        .build(scope.at("head"))?;
    let loss = CrossEntropy::new().ignore_index(-1).vocabulary_parallel(parallel.group().clone(), CLASSES);
    let ids = indices(device, &[5, 2], &[0, 36, 18, 19, 12, 13, 13, 24, 25, 0]);
    let targets = indices(device, &[5, 2], &[36, 0, -1, 18, 19, 12, 13, 24, 25, 7]);
    let results = Autocast::new(device, None)?.step(&(&embedding, &head), |cx| {
        let (vectors, table_saved) = embedding.forward(cx, &ids)?;
        let (logits, head_saved) = head.forward(cx, &vectors)?;
        let (outputs, loss_saved) = loss.forward(cx, &logits, &targets)?;
        let gradient = loss.backward(cx, loss_saved, &random(device, &[5, 2], 1), Some(&random(device, &[5, 2], 2)))?;
        embedding.backward(cx, table_saved, &head.backward(cx, head_saved, &gradient)?)?;
        Ok(vec![outputs.loss, outputs.log_sum_exp, ops::gather_sequence(cx, parallel, &vectors)?])
    })?;
    Ok([results, gradients(&(&embedding, &head))].concat())
}

#[test]
fn a_tied_table_and_its_loss_match_one_rank() {
    let one_rank = tied_embedding_step(&cpu(), &Parallel::default()).unwrap();
    for (ranks, parallelism) in
        [(2, TensorParallel), (2, SequenceParallel), (3, SequenceParallel), (7, SequenceParallel)]
    {
        for results in on_ranks(ranks, parallelism, tied_embedding_step).unwrap() {
            assert_all_close(&results, &one_rank, 1e-5, (ranks, parallelism));
        }
    }
}

#[test]
fn a_shard_of_masked_logits_adds_nothing() {
    let losses = on_ranks(2, TensorParallel, |device, parallel| {
        let logits = full(device, &[1, 2], if parallel.group().rank() == 0 { f32::NEG_INFINITY } else { 1e6 });
        let loss = CrossEntropy::new().vocabulary_parallel(parallel.group().clone(), 4);
        loss.forward(&Context::inference(device, None)?, &logits, &indices(device, &[1], &[3]))?.0.loss.to_f32()
    });
    assert_eq!(losses.unwrap(), [[2f32.ln()]; 2]);
}

#[test]
fn models_give_the_logits_and_gradients_of_one_rank() {
    for name in ["gpt2", "llama", "llama_tied"] {
        let run = |device: &Device, parallel: &Parallel| {
            let options = ModelOptions::default().parallel(parallel.clone()).vocabulary_parallel(true);
            let model = Model::load(models::fixture(name), device, &options)?;
            let cx = Context::inference(device, None)?;
            let tokens = models::tokens(&model);
            let mut cache = model.cache()?;
            let learnt = Autocast::new(device, None)?.step(&model, |cx| {
                let (logits, saved) = model.forward(cx, &tokens)?;
                model.backward(cx, saved, &scaled(&logits, 1e-2))?;
                model.learn(cx, &tokens)
            })?;
            cache.add(0)?;
            let losses = tensor(device, &[2], &[learnt, model.loss(&cx, &tokens)?].map(|loss| loss.mean() as f32));
            let results = vec![
                losses,
                models::output(&model),
                model.extend(&cx, &mut cache, &[(0, &[60, 2, 31])], Logits::Last)?,
            ];
            Ok([results, gradients(&model)].concat())
        };
        let one_rank = run(&cpu(), &Parallel::default()).unwrap();
        for results in on_ranks(3, Parallelism::sequence_if(name != "llama"), run).unwrap() {
            assert_all_close(&results, &one_rank, 2e-5, name);
        }
    }
}

#[test]
fn bad_ids_shares_and_options_are_refused() {
    let refused = |words: &[&str], work: &(dyn Fn(&Context, &Parallel) -> Result<()> + Sync)| {
        assert_refused(
            on_ranks(2, TensorParallel, |device, parallel| work(&Context::inference(device, None)?, parallel)),
            words,
        );
    };
    let embedding = |cx: &Context, parallel: &Parallel, rows| {
        Embedding::builder(rows, 4).vocabulary_parallel(parallel.clone()).build(Scope::new(cx.device(), 0))
    };
    let loss = |cx: &Context, parallel: &Parallel, columns: usize, target: i32| {
        let logits = full(cx.device(), &[1, columns], 0.0);
        let targets = indices(cx.device(), &[1], &[target]);
        CrossEntropy::new().vocabulary_parallel(parallel.group().clone(), 6).forward(cx, &logits, &targets).map(drop)
    };
    refused(&["index 6", "0..6"], &|cx, parallel| {
        embedding(cx, parallel, 6)?.forward(cx, &indices(cx.device(), &[1], &[6])).map(drop)
    });
    refused(&["1 rows", "2 ranks"], &|cx, parallel| embedding(cx, parallel, 1).map(drop));
    refused(&["target 6", "0..6"], &|cx, parallel| loss(cx, parallel, 3, 6));
    refused(&["share of 6 classes is 3"], &|cx, parallel| loss(cx, parallel, 6, 0));
    let options = ModelOptions::default().vocabulary_parallel(true).weights(Compression::fp8());
    assert_refused(Model::load(models::fixture("gpt2"), &cpu(), &options), &["compressed", "vocabulary-parallel"]);
}
