//! A model's LM head and loss in chunks: their results and their memory.

use super::*;

/// The loss and the gradients of the mean, from the whole logits of `Model::forward`.
fn learn_from_whole_logits(model: &Model, ids: &[u32], mask: &[bool], criterion: CrossEntropy) -> Result<Vec<Tensor>> {
    let device = &cpu();
    let mut targets: Vec<_> = (1..ids.len()).map(|next| if mask[next] { ids[next] as i32 } else { -100 }).collect();
    targets.push(-100);
    let weight = 1.0 / targets.iter().filter(|&&target| target >= 0).count() as f32;
    let loss = Autocast::new(device, None)?.step(model, |cx| {
        let (logits, saved) = model.forward(cx, &Tokens::new([ids]))?;
        let (outputs, loss_saved) = criterion.forward(cx, &logits, &indices(device, &[ids.len()], &targets))?;
        model.backward(cx, saved, &criterion.backward(cx, loss_saved, &full(device, &[ids.len()], weight), None)?)?;
        ops::sum(&outputs.loss, None)
    })?;
    Ok([vec![scaled(&loss, weight)], trained_gradients(model)].concat())
}

fn trained_gradients(model: &Model) -> Vec<Tensor> {
    gradients(&model.parameters().into_iter().filter(|parameter| !parameter.is_frozen()).collect::<Vec<_>>())
}

#[test]
fn learning_in_chunks_with_smoothing_and_z_loss_matches_whole_logits() -> Result<()> {
    let ids = ids(23);
    let mask: Vec<_> = (0..23).map(|index| index > 5 && index % 4 != 0).collect();
    let tokens = Tokens::new([&ids]).loss_mask(&mask)?;
    for (name, has_lora) in [("llama_tied", false), ("llama", false), ("llama_tied", true)] {
        let load = |device: &Device, options: ModelOptions| -> Result<Model> {
            let mut model = Model::load(fixture(name), device, &options.head_chunk_bytes(500))?;
            if has_lora {
                model.add_lora(Lora::builder(2), &["lm_head", "q_proj"], 0)?;
                perturb_parameters(&model, 0.05);
            }
            Ok(model)
        };
        let whole = |criterion: CrossEntropy| {
            learn_from_whole_logits(&load(&cpu(), ModelOptions::default())?, &ids, &mask, criterion.ignore_index(-100))
        };
        let expected = whole(CrossEntropy::new().label_smoothing(0.1).z_loss(0.01))?;
        let plain_loss = &whole(CrossEntropy::new())?[0];

        on_every_layout(|device, options| {
            let model = load(device, options.vocabulary_parallel(true))?;
            let loss_options = LossOptions::default().label_smoothing(0.1).z_loss(0.01);
            let loss = Autocast::new(device, None)?.step(&model, |cx| model.learn_with(cx, &tokens, loss_options))?;
            let found = [vec![full(device, &[], loss.mean() as f32)], trained_gradients(&model)].concat();
            assert_all_close(&found, &expected, 2e-5, (name, has_lora));
            let evaluated = model.loss(&Context::inference(device, None)?, &tokens)?;
            assert_close(&full(device, &[], evaluated.mean() as f32), plain_loss, 2e-6);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn a_batch_in_which_no_token_counts_gives_gradients_of_zero() {
    for name in ["llama", "mixtral"] {
        on_every_layout(|device, options| {
            let model = Model::load(fixture(name), device, &options.vocabulary_parallel(true))?;
            let tokens = Tokens::new([ids(4)]).loss_mask(&[false; 4])?;
            for reduction in [LossReduction::Sum, LossReduction::MeanOver(3)] {
                let loss = Autocast::new(device, None)?.step(&model, |cx| model.learn_with(cx, &tokens, reduction))?;
                assert_eq!(loss, Loss::new(0.0, 0));
            }
            assert!(gradients(&model).iter().all(|gradient| l2_norm(gradient) == 0.0));
            assert_eq!(model.loss(&Context::inference(device, None)?, &tokens)?, Loss::default());
            Ok(())
        });
    }
}

#[test]
fn loss_options_out_of_range_are_named() {
    let model = load("qwen3", &cpu());
    let learn =
        |options| Autocast::new(&cpu(), None)?.step(&model, |cx| model.learn_with(cx, &tokens(&model), options));
    assert_refused(learn(LossOptions::default().label_smoothing(2.0)), &["label smoothing is 2"]);
    assert_refused(learn(LossOptions::default().z_loss(-1.0)), &["z-loss coefficient is -1"]);
}

/// A model that is nearly all head.
fn large_vocabulary() -> Architecture {
    let mut architecture = Architecture::default();
    architecture.vocabulary_size = 150_000;
    architecture.hidden_size = 8;
    architecture.layers = 1;
    architecture.heads = 2;
    architecture.max_positions = 2048;
    architecture
}

/// The first rank's peak memory while it learns and evaluates `tokens`.
fn peak_bytes(tokens: &Tokens, dtype: DType, ranks: usize, has_lora: bool) -> usize {
    let peaks = on_ranks(ranks, TensorParallel, |device, parallel| {
        let options = ModelOptions::default().dtype(dtype).parallel(parallel.clone()).vocabulary_parallel(true);
        let mut model = Model::new(large_vocabulary(), device, &options.family(Family::built_in("gpt2")?))?;
        if has_lora {
            model.add_lora(Lora::builder(2), &["lm_head"], 0)?;
        }
        Autocast::new(device, None)?.step(&model, |cx| model.learn(cx, tokens))?;
        model.loss(&Context::inference(device, None)?, tokens)?;
        Ok(device.memory().peak)
    });
    peaks.unwrap()[0]
}

#[test]
fn ten_times_the_tokens_add_under_100_mb_with_a_vocabulary_of_150_000() {
    // The growth is largest if the longer batch just fills one chunk, as in all cases but the second.
    let cases = [
        (14, DType::F32, 1, false),
        (100, DType::F32, 1, false),
        (28, DType::BF16, 1, false),
        (28, DType::F32, 2, false),
        (7, DType::F32, 1, true),
    ];
    for case @ (length, dtype, ranks, has_lora) in cases {
        let [short, long] =
            [length, 10 * length].map(|length| peak_bytes(&Tokens::new([ids(length)]), dtype, ranks, has_lora));
        println!("{case:?}: from {short} to {long} bytes");
        assert!(long - short < 100_000_000, "{case:?}: from {short} to {long} bytes");
    }
}

#[test]
fn masked_tokens_get_no_logits() -> Result<()> {
    let mask: Vec<_> = (0..200).map(|index| index >= 196).collect();
    let peak = peak_bytes(&Tokens::new([ids(200)]).loss_mask(&mask)?, DType::F32, 1, false);
    // The weight and its gradient take 9.6 MB, and the logits of a chunk of 100 tokens would take 60 MB.
    assert!(peak < 20_000_000, "{peak}");
    Ok(())
}
