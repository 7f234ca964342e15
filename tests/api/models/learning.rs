//! The loss that a model learns from: labels, masks, token counts, loss scaling, padding and load balancing.

use ottava::optim::{Averaging, LossScaling};
use serde_json::json;

use super::*;

/// The gradients of one step in which `model` learns each of `micro_batches`.
fn gradients_of(model: &Model, micro_batches: &[Tokens], reduction: LossReduction) -> Vec<Tensor> {
    model.clear_gradients();
    let step = Autocast::new(&cpu(), None).unwrap().begin();
    for tokens in micro_batches {
        model.learn_with(&step.context(Batch::default()), tokens, reduction).unwrap();
    }
    step.finish(model).unwrap();
    gradients(model)
}

#[test]
fn micro_batches_of_unequal_lengths_add_up_to_the_whole_batch() {
    let model = load("llama_tied", &cpu());
    let together = gradients_of(&model, &[Tokens::new([ids(4), ids(60)])], LossReduction::Mean);
    let all_masked = Tokens::new([ids(3)]).loss_mask(&[false; 3]).unwrap();
    let apart = [Tokens::new([ids(4)]), all_masked, Tokens::new([ids(60)])];
    let total = apart.iter().map(Tokens::predicted_count).sum();
    assert_eq!(total, 62);
    assert_all_close(&gradients_of(&model, &apart, LossReduction::MeanOver(total)), &together, 1e-5, "mean");

    gradients_of(&model, &apart, LossReduction::Sum);
    ottava::optim::reduce_gradients(&model, &Group::default(), Averaging::Tokens(total as u64)).unwrap();
    assert_all_close(&gradients(&model), &together, 1e-5, "sum");
}

#[test]
fn learn_warns_once_of_unequal_micro_batches_and_of_a_balancing_loss_that_transformers_omits() {
    assert_warns(&["output_router_logits", "micro-batches of 8 and 3"], || {
        let model = load("mixtral", &cpu());
        let learn =
            |length| Autocast::new(&cpu(), None)?.step(&model, |cx| model.learn(cx, &Tokens::new([ids(length)])));
        learn(5)?;
        model.clear_gradients();
        [9, 9, 4, 7].into_iter().try_for_each(|length| learn(length).map(drop))
    });
}

#[test]
fn labels_a_mask_and_the_balancing_loss_match_transformers() {
    on_every_layout(|device, options| {
        let model = Model::load(fixture("mixtral"), device, &options)?;
        let unlabelled = tokens(&model);
        let labels: Vec<_> = unlabelled.ids().iter().map(|id| ((id + 1) % VOCABULARY) as i32).collect();
        let mask: Vec<_> = unlabelled.ids().iter().map(|id| id % 3 != 0).collect();
        let masked_labels: Vec<_> =
            labels.iter().zip(&mask).map(|(&label, &counts)| if counts { label } else { -100 }).collect();

        for tokens in [unlabelled.clone().labels(&labels)?.loss_mask(&mask)?, unlabelled.labels(&masked_labels)?] {
            model.clear_gradients();
            let loss = Autocast::new(device, None)?.step(&model, |cx| model.learn(cx, &tokens))?;
            let losses = [loss.mean() + 0.5 * loss.balancing(), loss.balancing()].map(|loss| loss as f32);
            assert_matches(&tensor(device, &[2], &losses), &expected("variants/learning", "losses"), "losses");
            assert!((model.loss(&Context::inference(device, None)?, &tokens)?.mean() - loss.mean()).abs() < 1e-6);

            let router = Linear::find(&model, "layers.0.layernorm_mlp.router")?;
            assert_close(&gradients(&router)[0], &expected("variants/learning", "router_gradient"), 2e-5);
            assert_close(&gradients(&model)[0], &expected("variants/learning", "embedding_gradient"), 2e-5);
        }
        Ok(())
    });
}

#[test]
fn learning_follows_the_optimisers_loss_scale() -> Result<()> {
    let norms = |scaling: Option<LossScaling>| -> Result<Vec<Tensor>> {
        let model = load("mixtral", &cpu());
        let autocast = Autocast::new(&cpu(), None)?;
        let mut optimizer = AdamW::new([ParameterGroup::new(&model)])?;
        if let Some(scaling) = scaling {
            optimizer = optimizer.loss_scaling(scaling)?;
        }
        let mut step = || {
            autocast.step(&model, |cx| model.learn(cx, &tokens(&model)))?;
            optimizer.step(1e-3)
        };
        Ok(vec![step()?, step()?, step()?])
    };
    // The scale doubles after each update, and powers of two change no bit.
    assert_identical(&norms(Some(LossScaling::default().growth_interval(1)))?, &norms(None)?);
    Ok(())
}

#[test]
fn the_loss_scale_ends_with_its_optimiser_and_cannot_be_one_of_two() -> Result<()> {
    let model = load("qwen3", &cpu());
    let batch = [tokens(&model)];
    let unscaled = gradients_of(&model, &batch, LossReduction::Mean);
    let parameters = model.parameters();
    let scaled = AdamW::new([ParameterGroup::new(&parameters[..1])])?.loss_scaling(LossScaling::default())?;
    let _plain = AdamW::new([ParameterGroup::new(&parameters[1..])])?;
    assert_refused(Autocast::new(&cpu(), None)?.step(&model, |cx| model.learn(cx, &batch[0])), &["2 optimisers"]);
    drop(scaled);
    assert_identical(&gradients_of(&model, &batch, LossReduction::Mean), &unscaled);
    Ok(())
}

#[test]
fn the_padding_tokens_row_gets_no_gradient_on_any_shard() {
    for (padding_id, row) in
        [(json!(0), Some(0)), (json!(-1), Some(60)), (json!(61), None), (json!([0]), None), (Value::Null, None)]
    {
        let copy = FixtureCopy::of("qwen3").set_config("pad_token_id", padding_id);
        on_every_layout(|device, options| {
            let model = Model::load(copy.path(""), device, &options.vocabulary_parallel(true))?;
            Autocast::new(device, None)?.step(&model, |cx| model.learn(cx, &Tokens::new([[0, 60, 6, 7]])))?;
            let gradient = values(&gradients(&model)[0]);
            for id in [0, 60, 6] {
                assert_eq!(gradient[24 * id..][..24] == [0.0; 24], row == Some(id), "row {id}");
            }
            Ok(())
        });
    }
}

#[test]
fn robertas_padding_position_gets_no_gradient() -> Result<()> {
    let model = load("roberta", &cpu());
    Autocast::new(&cpu(), None)?.step(&model, |cx| {
        let (output, saved) = model.forward(cx, &Tokens::new([[9, 1, 30]]))?;
        model.backward(cx, saved, &random(&cpu(), output.shape(), 0))
    })?;
    let is_zero: Vec<_> = values(&gradients(&model)[1]).chunks(24).take(4).map(|row| row == [0.0; 24]).collect();
    assert_eq!(is_zero, [true, true, false, false]);
    Ok(())
}

#[test]
fn labels_and_counts_that_do_not_fit_are_named() {
    let model = load("qwen3", &cpu());
    let three = || Tokens::new([[5, 6, 7]]);
    let learn = |tokens: Tokens, reduction| {
        Autocast::new(&cpu(), None)?.step(&model, |cx| model.learn_with(cx, &tokens, reduction))
    };
    assert_refused(three().labels(&[1, 2]), &["2 labels for 3 tokens"]);
    assert_refused(three().loss_mask(&[true]), &["loss mask", "3 tokens"]);
    assert_refused(learn(three().labels(&[0, 61, 0]).unwrap(), LossReduction::Sum), &["label 61", "0..61"]);
    assert_refused(learn(three().labels(&[0, -1, 0]).unwrap(), LossReduction::Sum), &["label -1", "-100"]);
    assert_refused(learn(three().loss_mask(&[true, false, false]).unwrap(), LossReduction::Mean), &["masked"]);
    assert_refused(learn(three(), LossReduction::MeanOver(1)), &["over 1 tokens", "predicts 2"]);
    assert_refused(Embedding::builder(4, 2).padding_index(4).build(Scope::new(&cpu(), 0)), &["padding index is 4"]);
}

#[test]
fn the_backward_pass_ends_at_the_lowest_trained_layer() -> Result<()> {
    let learn = |trains_embedding: bool| {
        on_ranks(3, SequenceParallel, |device, parallel| {
            let model = Model::load(fixture("llama"), device, &ModelOptions::default().parallel(parallel.clone()))?;
            let last_layer = model.layers().last().unwrap();
            model.set_frozen(true);
            last_layer.set_frozen(false);
            model.parameters()[0].set_frozen(!trains_embedding);
            Autocast::new(device, None)?.step(&model, |cx| model.learn(cx, &tokens(&model)))?;
            Ok((parallel.group().traffic().reduce_scatter.calls, gradients(last_layer)))
        })
    };
    let (whole_calls, whole_gradients) = learn(true)?.remove(0);
    let (calls, gradients) = learn(false)?.remove(0);
    assert_identical(&gradients, &whole_gradients);
    // Each layer's backward pass has two.
    let skipped_layers = load("llama", &cpu()).layers().len() as u64 - 1;
    assert!(skipped_layers > 0);
    assert_eq!(whole_calls - calls, 2 * skipped_layers);
    Ok(())
}
