//! The KV cache's pages: sharing, limits, waste and FP8, and what the decode kernel computes from them.

use ottava::modules::{CacheUsage, Softmax, Window};

use super::*;

const PAGE: usize = KvCache::PAGE_TOKENS;

/// The head sizes of a layer's keys and of its values.
#[derive(Clone, Copy, Debug)]
struct HeadSizes {
    key: usize,
    value: usize,
}

/// Attention layers that differ in all that a cache's layers may, on inputs that depend only on the tokens.
pub struct MixedLayers {
    layers: Vec<(DotProductAttention, HeadSizes, usize)>,
    cx: Context,
    dtype: DType,
}

impl MixedLayers {
    const HEADS: usize = 4;

    pub fn new(device: &Device, dtype: DType) -> Result<Self> {
        let builder = |head_size| DotProductAttention::builder(Self::HEADS, head_size);
        let window = Window { behind: Some(18), ahead: None };
        let settings = [
            (builder(192).soft_cap(1.5), HeadSizes { key: 192, value: 128 }, 1),
            (builder(7).window(window).softmax(Softmax::Learnable), HeadSizes { key: 7, value: 21 }, 2),
            (builder(256).alibi(true).soft_cap(3.0), HeadSizes { key: 256, value: 256 }, 1),
            (builder(16).alibi(true).softmax(Softmax::OffByOne), HeadSizes { key: 16, value: 16 }, 4),
        ];
        let mut layers = Vec::new();
        for (builder, sizes, kv_heads) in settings {
            let attention = builder.gqa_groups(kv_heads).build(Scope::new(device, 0).with_dtype(dtype))?;
            for sinks in attention.parameters() {
                sinks.set_value(&Tensor::from_f32(device, &[Self::HEADS], sinks.dtype(), &[-1.0, 0.5, 2.0, 9.0])?)?;
            }
            layers.push((attention, sizes, kv_heads));
        }
        Ok(Self { layers, cx: Context::inference(device, None)?, dtype })
    }

    /// Each token's values have a magnitude of their own, which one scale for all tokens could not follow.
    fn project(&self, ids: &[u32], heads: usize, channels: usize, role: u64) -> Result<Tensor> {
        let mut values = Vec::new();
        for &id in ids {
            let mut rng = Rng::with_seed(3 * u64::from(id) + role);
            let magnitude = if role == 2 { 0.1f32.powi(id as i32 % 3) } else { 2.0 };
            values.extend((0..heads * channels).map(|_| magnitude * (2.0 * rng.f32() - 1.0)));
        }
        Tensor::from_f32(self.cx.device(), &[ids.len(), heads, channels], self.dtype, &values)
    }

    /// All layers' outputs, side by side.
    fn forward(&self, cx: &Context, ids: &[u32], inputs: &AttentionInputs) -> Result<Tensor> {
        let mut outputs = Vec::new();
        for (attention, sizes, kv_heads) in &self.layers {
            let query = self.project(ids, Self::HEADS, sizes.key, 0)?;
            let key = self.project(ids, *kv_heads, sizes.key, 1)?;
            let value = self.project(ids, *kv_heads, sizes.value, 2)?;
            outputs.push(attention.forward(cx, [&query, &key, &value], inputs)?.0);
        }
        ops::concatenate(&outputs, 1)
    }

    pub fn extend(&self, cache: &mut KvCache, new_tokens: &[(u64, &[u32])]) -> Result<Tensor> {
        let counts: Vec<_> = new_tokens.iter().map(|(id, ids)| (*id, ids.len())).collect();
        let ids: Vec<_> = new_tokens.iter().flat_map(|(_, ids)| ids.iter().copied()).collect();
        cache.extend(&self.cx, &counts, |cx, inputs| self.forward(cx, &ids, inputs))
    }

    fn without_cache(&self, ids: &[u32]) -> Result<Tensor> {
        let batch = Batch::packed(&indices(self.cx.device(), &[2], &[0, ids.len() as i32]));
        self.forward(&self.cx.with_batch(batch), ids, &AttentionInputs::default())
    }

    fn in_chunks(&self, is_fp8: bool, ids: &[u32], length: usize) -> Result<Tensor> {
        let mut cache = KvCache::new(ids.len())?.with_fp8(is_fp8);
        cache.add(0)?;
        let outputs = ids.chunks(length).map(|chunk| self.extend(&mut cache, &[(0, chunk)]));
        ops::concatenate(&outputs.collect::<Result<Vec<_>>>()?, 0)
    }
}

#[track_caller]
fn assert_little_waste(cache: &KvCache) -> CacheUsage {
    let usage = cache.usage();
    assert!(usage.unused_slots <= usage.sequences * (PAGE - 1), "{usage:?}");
    assert!(usage.pages * PAGE - usage.unused_slots <= usage.tokens, "{usage:?}");
    assert_eq!(usage.bytes, cache.byte_len());
    usage
}

#[test]
fn layers_of_any_shape_decode_as_the_training_kernel_attends() -> Result<()> {
    for device in every_cpu() {
        for (dtype, tolerance) in [(DType::F32, 3e-6), (DType::BF16, 1e-2), (DType::F16, 2e-3)] {
            let layers = MixedLayers::new(&device, dtype)?;
            let found = [layers.in_chunks(false, &ids(37), 1)?, layers.in_chunks(false, &ids(37), 9)?];
            assert_all_close(&found, &vec![layers.without_cache(&ids(37))?; 2], tolerance, dtype);
        }
    }
    Ok(())
}

#[test]
fn an_fp8_cache_rounds_a_token_alike_by_prompt_and_by_decoding() -> Result<()> {
    for device in every_cpu() {
        let layers = MixedLayers::new(&device, DType::F32)?;
        let by_prompt = layers.in_chunks(true, &ids(37), 37)?;
        assert_close(&layers.in_chunks(true, &ids(37), 1)?, &by_prompt, 3e-6);
        let exact = layers.without_cache(&ids(37))?;
        let error = distance(&by_prompt, &exact) / l2_norm(&exact);
        assert!((5e-3..6e-2).contains(&error), "{error}");
    }
    Ok(())
}

#[test]
fn an_fp8_cache_is_batch_invariant_and_takes_a_byte_for_each_value_and_scale() -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        let mut layers = MixedLayers::new(&cpu(), dtype)?;
        layers.cx = layers.cx.batch_invariant()?;
        let by_prompt = layers.in_chunks(true, &ids(37), 37)?;
        assert_identical(&[layers.in_chunks(true, &ids(37), 1)?], std::slice::from_ref(&by_prompt));

        let mut cache = KvCache::new(64)?.with_fp8(true);
        (0..2).try_for_each(|id| cache.add(id))?;
        let together = layers.extend(&mut cache, &[(1, &[4, 5, 6]), (0, &ids(37))])?;
        assert_identical(&[ops::narrow(&together, 0, 3..40)?], &[by_prompt]);
        let token_bytes: usize =
            layers.layers.iter().map(|(_, sizes, heads)| heads * (sizes.key + sizes.value + 2)).sum();
        assert_eq!(cache.byte_len(), 4 * PAGE * token_bytes);
    }
    Ok(())
}

#[test]
fn forks_cuts_and_refusals_in_any_order_leave_every_sequence_right() -> Result<()> {
    const MAX_PAGES: usize = 12;
    let device = cpu();
    let model = load("llama_tied", &device);
    let cx = Context::inference(&device, None)?;
    let mut refusals = 0;
    let mut most_shared_pages = 0;
    for seed in 0..4 {
        let mut rng = Rng::with_seed(seed);
        let mut cache = model.cache()?.with_max_pages(MAX_PAGES);
        let mut texts = BTreeMap::<u64, Vec<u32>>::new();
        let memory_before = device.memory().in_use;
        for _ in 0..60 {
            let id = rng.u64(..6);
            let source = rng.u64(..6);
            if !texts.contains_key(&id) {
                let text = texts.get(&source).cloned();
                if text.is_some() {
                    cache.fork(source, id)?
                } else {
                    cache.add(id)?
                }
                texts.insert(id, text.unwrap_or_default());
            } else if rng.bool() {
                cache.free(id)?;
                texts.remove(&id);
            } else if let Some(text) = texts.get_mut(&id) {
                text.truncate(rng.usize(..=text.len()));
                cache.truncate(id, text.len())?;
            }
            let usage_before = assert_little_waste(&cache);
            assert_eq!(device.memory().in_use - memory_before, usage_before.bytes);
            most_shared_pages = usage_before.shared_pages.max(most_shared_pages);

            let mut random_ids = || (0..[0, 1, 1, 1, 19][rng.usize(..5)]).map(|_| rng.u32(..VOCABULARY)).collect();
            let additions: Vec<(u64, Vec<u32>)> = texts.keys().map(|&id| (id, random_ids())).collect();
            let chunks: Vec<_> = additions.iter().map(|(id, ids)| (*id, &ids[..])).collect();
            let logits = match model.extend(&cx, &mut cache, &chunks, Logits::All) {
                Err(Error::Memory(cause)) => {
                    assert!(cause.message.contains("limit of 12"), "{cause}");
                    assert_eq!(cache.usage(), usage_before);
                    refusals += 1;
                    continue;
                }
                logits => logits?,
            };
            assert!(assert_little_waste(&cache).pages <= MAX_PAGES);
            let lengths: Vec<_> = additions.iter().map(|(_, ids)| ids.len()).collect();
            for ((id, ids), found) in additions.iter().zip(ops::split(&logits, 0, &lengths)?) {
                let text = texts.get_mut(id).unwrap();
                text.extend(ids);
                let whole = model.forward(&cx, &Tokens::new([&text]))?.0;
                assert_close(&found, &ops::narrow(&whole, 0, text.len() - ids.len()..text.len())?, 5e-6);
            }
        }
    }
    assert!(refusals > 0 && most_shared_pages > 1);
    Ok(())
}

#[test]
fn a_fork_copies_only_the_page_that_it_writes_to_and_a_failed_pass_undoes_that() -> Result<()> {
    let layers = MixedLayers::new(&cpu(), DType::F32)?;
    let mut cache = KvCache::new(99)?;
    cache.add(0)?;
    layers.extend(&mut cache, &[(0, &ids(40))])?;
    cache.fork(0, 1)?;
    let forked = cache.usage();
    assert_eq!([forked.tokens, forked.pages, forked.shared_pages, forked.unused_slots], [80, 3, 3, 8]);

    let failing = |cx: &Context, inputs: &AttentionInputs| {
        layers.forward(cx, &ids(21), inputs)?;
        Tensor::zeros(cx.device(), &[2], DType::F32)?.reshape(&[3])
    };
    assert_refused(cache.extend(&layers.cx, &[(0, 1), (1, 20)], failing), &["reshape"]);
    assert_eq!(cache.usage(), forked);

    layers.extend(&mut cache, &[(1, &[9])])?;
    let written = cache.usage();
    assert_eq!([written.pages, written.shared_pages, written.unused_slots], [4, 2, 8 + 7]);
    assert_refused(cache.fork(0, 1), &["sequence 1 exists"]);
    assert_refused(cache.fork(5, 6), &["no sequence 5"]);
    Ok(())
}

#[test]
fn a_limit_in_bytes_holds_from_the_first_pass() -> Result<()> {
    let layers = MixedLayers::new(&cpu(), DType::F32)?;
    let mut unlimited = KvCache::new(99)?;
    unlimited.add(0)?;
    layers.extend(&mut unlimited, &[(0, &[1])])?;

    let mut cache = KvCache::new(99)?.with_max_bytes(3 * unlimited.byte_len() - 1);
    cache.add(0)?;
    assert_refused(layers.extend(&mut cache, &[(0, &ids(33))]), &["out of pages", "bytes"]);
    assert_eq!(cache.usage().peak_bytes, 0);
    layers.extend(&mut cache, &[(0, &ids(32))])?;
    assert_refused(layers.extend(&mut cache, &[(0, &[1])]), &["out of pages", "raise the limit"]);
    assert_eq!(cache.length(0)?, 32);
    Ok(())
}

#[test]
fn two_models_keep_their_own_sequences_in_one_cache() -> Result<()> {
    let cx = Context::inference(&cpu(), None)?;
    let models = [load("gpt2", &cpu()), load("llama", &cpu())];
    let mut cache = KvCache::new(40)?;
    (0..2).try_for_each(|id| cache.add(id))?;
    for rows in [0..20, 20..21] {
        for (id, model) in (0..).zip(&models) {
            let found = model.extend(&cx, &mut cache, &[(id, &ids(21)[rows.clone()])], Logits::All)?;
            assert_close(&found, &ops::narrow(&model.forward(&cx, &Tokens::new([ids(21)]))?.0, 0, rows.clone())?, 5e-6);
        }
    }
    assert_refused(models[0].extend(&cx, &mut cache, &[(0, &[1]), (1, &[1])], Logits::All), &["other layers"]);
    Ok(())
}
