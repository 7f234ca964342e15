//! The KV cache: a text gives the same logits in one pass, in chunks and token by token.

use ottava::modules::Softmax;
use ottava::train::calibrate;

use super::*;

/// Feeds `ids` through a cache in chunks of `lengths`, which repeat until all are read.
pub fn logits_in_chunks(model: &Model, cx: &Context, ids: &[u32], lengths: &[usize]) -> Result<Tensor> {
    let mut cache = model.cache()?;
    let mut unread = ids;
    let mut parts = Vec::new();
    cache.add(7)?;
    for &length in lengths.iter().cycle() {
        let Some(chunk) = unread.split_off(..length.min(unread.len())).filter(|chunk| !chunk.is_empty()) else { break };
        parts.push(model.extend(cx, &mut cache, &[(7, chunk)], Logits::All)?);
    }
    ops::concatenate(&parts, 0)
}

fn logits_without_cache(model: &Model, cx: &Context, ids: &[u32]) -> Tensor {
    model.forward(cx, &Tokens::new([ids])).unwrap().0
}

fn inference() -> Context {
    Context::inference(&cpu(), None).unwrap()
}

#[test]
fn r26_whole_chunked_and_token_by_token_agree_in_every_family() {
    on_every_layout(|device, options| {
        for (name, dtype, tolerance) in
            DECODERS.map(|name| (name, DType::F32, 5e-6)).into_iter().chain([("qwen3", DType::BF16, 3e-2)])
        {
            let model = Model::load(fixture(name), device, &options.clone().dtype(dtype))?;
            let cx = Context::inference(device, None)?;
            let found =
                [&[40][..], &[5, 4, 3], &[1]].map(|lengths| logits_in_chunks(&model, &cx, &ids(37), lengths).unwrap());
            assert_all_close(&found, &vec![logits_without_cache(&model, &cx, &ids(37)); 3], tolerance, name);
        }
        Ok(())
    });
}

#[test]
fn r26_static_scales_and_compressed_weights_keep_that_so() {
    for device in every_cpu() {
        for format in [Compression::fp8(), Compression::int4(), Compression::q4()] {
            let model = Model::load(fixture("llama"), &device, &ModelOptions::default().weights(format)).unwrap();
            calibrate(&device, &model, |cx| model.loss(cx, &tokens(&model))).unwrap();
            let cx = Context::inference(&device, delayed()).unwrap();
            assert_close(
                &logits_in_chunks(&model, &cx, &ids(12), &[1, 5]).unwrap(),
                &logits_without_cache(&model, &cx, &ids(12)),
                1e-5,
            );
        }
    }
}

#[test]
fn calibration_keeps_the_largest_amax_in_memory_that_does_not_grow() -> Result<()> {
    let device = cpu();
    let linear = linear(&device, 4, 4);
    let mut live_bytes = Vec::new();
    calibrate(&device, &linear, |cx| {
        for value in [1.0, 2.0, -7.0, 3.0, 4.0] {
            linear.forward(cx, &full(&device, &[1, 4], value))?;
            live_bytes.push(device.memory().in_use);
        }
        Ok(())
    })?;
    assert_eq!(linear.scaling(ottava::fp8::Role::Input).amax()?, Some(7.0));
    assert_eq!(live_bytes[1..], [live_bytes[1]; 4]);
    Ok(())
}

#[test]
fn r25_a_sequence_grows_past_1024_tokens_and_stops_at_its_limit() {
    let model = load("llama_tied", &cpu());
    let cx = inference();
    let long = ids(1174);
    let expected = logits_without_cache(&model, &cx, &long);
    for lengths in [&[1174][..], &[1000, 30, 1, 1], &[1]] {
        assert_close(&logits_in_chunks(&model, &cx, &long, lengths).unwrap(), &expected, 5e-6);
    }
    let mut cache = KvCache::new(16).unwrap();
    cache.add(0).unwrap();
    cache.add(1).unwrap();
    let mut feed = |new: &[(u64, &[u32])]| model.extend(&cx, &mut cache, new, Logits::Last);
    assert_refused(feed(&[(0, &long[..17])]), &["from 0 to 17", "limit is 16"]);
    feed(&[(0, &long[..10])]).unwrap();
    assert_refused(feed(&[(1, &long[..3]), (0, &long[10..17])]), &["from 10 to 17", "limit is 16"]);
    assert_refused(feed(&[(0, &[5]), (1, &[VOCABULARY])]), &["token id 61"]);
    assert_refused(feed(&[(0, &[5]), (0, &[5])]), &["twice"]);
    assert_refused(feed(&[(2, &[5])]), &["no sequence 2"]);
    assert_close(
        &feed(&[(0, &long[10..16])]).unwrap(),
        &ops::narrow(&logits_without_cache(&model, &cx, &long[..16]), 0, 15..16).unwrap(),
        5e-6,
    );
    assert_refused(load("llama_tied", &cpu()).extend(&cx, &mut cache, &[(0, &[])], Logits::All), &["other layers"]);
    assert_refused(cache.truncate(0, 17), &["16 tokens"]);
    assert_refused(cache.add(0), &["exists"]);
    assert_eq!([0, 1].map(|id| cache.length(id).unwrap()), [16, 0]);
    cache.free(0).unwrap();
    cache.free(1).unwrap();
    assert_eq!(cache.byte_len(), 0);
    assert_eq!(cache.ids().count(), 0);
}

#[test]
fn sequences_that_join_leave_and_are_cut_do_not_touch_the_others() {
    for (seed, name) in (0..).zip(["gpt2", "mistral", "gpt_neox"]) {
        let model = load(name, &cpu());
        let cx = inference();
        let mut rng = Rng::with_seed(seed);
        let mut cache = model.cache().unwrap();
        let mut texts = BTreeMap::<u64, Vec<u32>>::new();
        for _ in 0..60 {
            let id = rng.u64(..5);
            match texts.get_mut(&id) {
                None => {
                    cache.add(id).unwrap();
                    texts.insert(id, Vec::new());
                }
                Some(_) if rng.bool() => {
                    cache.free(id).unwrap();
                    texts.remove(&id);
                }
                Some(text) => {
                    text.truncate(text.len() / 2);
                    cache.truncate(id, text.len()).unwrap();
                }
            }

            // Some of the sequences, in any order, get none, one or six more tokens, up to the models' 40 positions.
            let mut additions = Vec::new();
            for (&id, text) in &texts {
                let count = [0, 1, 1, 6][rng.usize(..4)].min(40 - text.len());
                additions.push((id, (0..count).map(|_| rng.u32(..VOCABULARY)).collect::<Vec<_>>()));
            }
            rng.shuffle(&mut additions);
            additions.truncate(rng.usize(..5));

            let chunks: Vec<_> = additions.iter().map(|(id, ids)| (*id, &ids[..])).collect();
            let lengths: Vec<_> = additions.iter().map(|(_, ids)| ids.len()).collect();
            let logits = model.extend(&cx, &mut cache, &chunks, Logits::All).unwrap();
            for ((id, ids), found) in additions.iter().zip(ops::split(&logits, 0, &lengths).unwrap()) {
                let text = texts.get_mut(id).unwrap();
                text.extend(ids);
                assert_close(
                    &found,
                    &ops::narrow(&logits_without_cache(&model, &cx, text), 0, text.len() - ids.len()..text.len())
                        .unwrap(),
                    5e-6,
                );
            }
        }
    }
}

#[test]
fn r24_padded_rows_decode_as_they_do_alone() {
    let cx = inference();
    let prompts = [vec![9, 8, 7], ids(7)];
    for (model, pads_left) in
        [(load("gpt2", &cpu()), true), (load("llama", &cpu()), true), (load("gpt2", &cpu()), false)]
    {
        let pad = |row: &[u32], map_id: &dyn Fn(u32) -> u32| {
            let mut row: Vec<_> = row.iter().map(|&id| map_id(id)).chain([0; 8]).take(8).collect();
            let padding = row.iter().rev().take_while(|&&id| id == 0).count();
            row.rotate_right(if pads_left { padding } else { 0 });
            row
        };
        let rows = |map_id: &dyn Fn(u32) -> u32| prompts.iter().flat_map(|row| pad(row, map_id)).collect::<Vec<_>>();
        let tokens = Tokens::padded(&rows(&|id| id), &rows(&|_| 1), 8).unwrap();
        let mut cache = model.cache().unwrap();
        let mut unread = tokens.rows().map(|rows| tokens.ids()[rows].to_vec()).collect::<Vec<_>>();
        let mut found = [vec![], vec![]];
        cache.add(0).unwrap();
        cache.add(1).unwrap();
        for _ in 0..5 {
            let logits =
                values(&model.extend(&cx, &mut cache, &[(0, &unread[0]), (1, &unread[1])], Logits::Last).unwrap());
            for (row, logits) in logits.chunks(VOCABULARY as usize).enumerate() {
                unread[row] = vec![Sampler::new(Sampling::greedy()).unwrap().pick(logits).unwrap()];
                found[row].push(unread[row][0]);
            }
        }
        let one_rank = |prompt: &Vec<u32>| {
            model.generate(&cx, prompt, Sampling::greedy())?.stop_tokens(&[]).take(5).collect::<Result<Vec<_>>>()
        };
        assert_eq!(found, prompts.each_ref().map(|prompt| one_rank(prompt).unwrap()));
    }
}

#[test]
fn r27_slots_past_the_length_are_never_read() {
    let device = cpu();
    let cx = inference();
    for builder in
        [MultiheadAttention::builder(8, 2), MultiheadAttention::builder(8, 2).alibi(true).softmax(Softmax::OffByOne)]
    {
        let attention = builder.build(Scope::new(&device, 0)).unwrap();
        let x = random(&device, &[4, 8], 0);
        let mut cache = KvCache::new(9).unwrap();
        let feed = |cache: &mut KvCache, x: Tensor| {
            cache
                .extend(&cx, &[(0, x.shape()[0])], |cx, inputs| attention.forward_with(cx, &x, inputs, None))
                .unwrap()
                .0
                .output
        };
        cache.add(0).unwrap();
        let first = feed(&mut cache, ops::narrow(&x, 0, 0..1).unwrap());
        assert!(values(&feed(&mut cache, full(&device, &[8, 8], f32::NAN))).iter().all(|value| value.is_nan()));
        cache.truncate(0, 1).unwrap();
        let later = [1..2, 2..4].map(|rows| feed(&mut cache, ops::narrow(&x, 0, rows).unwrap()));
        let expected = infer(&attention, None, &x.reshape(&[4, 1, 8]).unwrap()).reshape(&[4, 8]).unwrap();
        assert_close(&ops::concatenate(&[&[first], &later[..]].concat(), 0).unwrap(), &expected, 2e-6);
        assert_refused(cache.extend(&cx, &[(0, 1)], |_, _| Ok(())), &["0 layers ran, but it holds 1"]);
        assert_refused(
            cache.extend(&cx, &[(0, 1)], |cx, inputs| attention.forward_with(cx, &x, inputs, None)),
            &["shape"],
        );
    }
}

#[test]
fn threads_share_one_model_and_a_generation_ends_where_it_must() {
    let model = load("gpt2", &cpu());
    let cx = inference();
    let run = |seed, stop: &[u32]| {
        model
            .generate(&cx, &ids(30), Sampling::seeded(seed))
            .unwrap()
            .stop_tokens(stop)
            .collect::<Result<Vec<_>>>()
            .unwrap()
    };
    let found = std::thread::scope(|scope| {
        [0, 1, 2].map(|seed| scope.spawn(move || run(seed, &[]))).map(|thread| thread.join().unwrap())
    });
    assert!(found == [0, 1, 2].map(|seed| run(seed, &[])));
    assert!(found[0] != found[1]);
    // The last position still predicts a token.
    assert_eq!(found[0].len(), 11);
    assert_eq!(run(0, &found[0][..1]), found[0][..1]);
}
