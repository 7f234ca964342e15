//! Whole models: random architectures, and every family's fixture.

use ottava::modules::Recompute;
use ottava::{CpuOptions, InstructionSet};

use super::*;
use crate::models::*;

/// Some sequences, to be run through a model in every way.
pub struct Trial<'a> {
    pub model: &'a Model,
    pub recipe: Option<Recipe>,
    pub sequences: Vec<Vec<u32>>,
}

impl<'a> Trial<'a> {
    /// Random sequences of these lengths, or as long as the model can take with fixed RoPE frequencies.
    pub fn new(model: &'a Model, recipe: Option<Recipe>, lengths: &[usize], rng: &mut Rng) -> Self {
        let architecture = model.architecture();
        let limit = architecture.max_tokens().min(architecture.rope_original_positions.unwrap_or(usize::MAX));
        let mut sequence =
            |length: &usize| (0..limit.min(*length)).map(|_| rng.u32(..architecture.vocabulary_size as u32)).collect();
        Self { model, recipe, sequences: lengths.iter().map(&mut sequence).collect() }
    }

    #[track_caller]
    pub fn assert_invariant(&self, device: &Device, case: impl std::fmt::Debug) {
        let autocast = Autocast::new(device, self.recipe).unwrap().batch_invariant().unwrap();
        let ways = self.ways_that_differ(&invariant(device, self.recipe), &autocast).unwrap();
        assert!(ways.is_empty(), "{ways:?} differ from each sequence alone, under {:?} in {case:?}", self.recipe);
    }

    /// The ways of running the sequences whose outputs are not those of running each alone.
    fn ways_that_differ(&self, cx: &Context, autocast: &Autocast) -> Result<Vec<&'static str>> {
        let mut alone = Vec::new();
        for sequence in &self.sequences {
            alone.push(self.model.forward(cx, &Tokens::new([sequence]))?.0);
        }
        let alone = ops::concatenate(&alone, 0)?;
        assert!(values(&alone).iter().all(|value| value.is_finite()));

        // Training comes first, so that any scale that it changed would show in the other ways.
        let mut ways = vec![
            ("training", self.in_training(autocast)?),
            ("a batch", self.model.forward(cx, &Tokens::new(&self.sequences))?.0),
        ];
        if self.model.architecture().causal {
            ways.push(("prompts", self.through_cache(cx, self.model.cache()?, |_| usize::MAX)?));
            // The first sequence goes token by token: among the others' chunks, and then alone.
            ways.push(("decoding", self.through_cache(cx, self.model.cache()?, |sequence| 1 + 6 * sequence)?));
        }
        Ok(ways.into_iter().filter(|(_, output)| !have_same_bits(output, &alone)).map(|(way, _)| way).collect())
    }

    fn in_training(&self, autocast: &Autocast) -> Result<Tensor> {
        let Architecture { embedding_dropout, hidden_dropout, attention_dropout, .. } = *self.model.architecture();
        let has_dropout = embedding_dropout + hidden_dropout + attention_dropout > 0.0;
        autocast.step(self.model, |cx| {
            let cx = if has_dropout { &cx.evaluating() } else { cx };
            Ok(self.model.forward(cx, &Tokens::new(&self.sequences))?.0)
        })
    }

    /// The logits of all sequences, if each call adds `chunk_length(index)` tokens to each that has any left.
    fn through_cache(&self, cx: &Context, mut cache: KvCache, chunk_length: impl Fn(usize) -> usize) -> Result<Tensor> {
        let mut unread: Vec<_> = self.sequences.iter().map(Vec::as_slice).collect();
        let mut logits_by_sequence = vec![Vec::new(); unread.len()];
        for id in 0..unread.len() {
            cache.add(id as u64)?;
        }
        loop {
            // They come in reverse, so that each has another place than in the other ways.
            let mut chunks = Vec::new();
            for (index, ids) in unread.iter_mut().enumerate().rev().filter(|(_, ids)| !ids.is_empty()) {
                chunks.push((index as u64, ids.split_off(..chunk_length(index).min(ids.len())).unwrap()));
            }
            if chunks.is_empty() {
                return ops::concatenate(&logits_by_sequence.concat(), 0);
            }
            let logits = self.model.extend(cx, &mut cache, &chunks, Logits::All)?;
            let lengths: Vec<_> = chunks.iter().map(|(_, ids)| ids.len()).collect();
            for (&(id, _), part) in chunks.iter().zip(ops::split(&logits, 0, &lengths)?) {
                logits_by_sequence[id as usize].push(part);
            }
        }
    }
}

/// A decoder whose heads and experts divide among two ranks.
pub fn random_architecture(rng: &mut Rng) -> Architecture {
    let mut architecture = Architecture::default();
    architecture.vocabulary_size = rng.usize(20..90);
    architecture.hidden_size = pick(rng, &[24, 50, 64, 136]);
    architecture.intermediate_size = Some(pick(rng, &[32, 70, 288]));
    architecture.layers = rng.usize(1..3);
    architecture.heads = pick(rng, &[2, 4]);
    architecture.kv_heads = Some(pick(rng, &[1, 2]));
    architecture.head_size = Some(pick(rng, &[8, 20]));
    architecture.max_positions = 256;
    architecture.positions = pick(rng, &[Positions::Learned, Positions::Rotary, Positions::Rotary]);
    architecture.rope_fraction = pick(rng, &[0.5, 1.0]);
    architecture.tied_head = rng.bool();
    architecture.parallel_residual = rng.u8(..4) == 0;
    architecture.rms_norm = rng.bool();
    architecture.activation = pick(rng, &[Nonlinearity::GeluTanh, Nonlinearity::Silu, Nonlinearity::Relu2]);
    architecture.gated = rng.bool();
    architecture.experts = (!architecture.parallel_residual && rng.u8(..3) == 0).then_some(4);
    architecture.experts_per_token = rng.usize(1..4);
    architecture.qkv_bias = rng.bool();
    architecture.mlp_bias = rng.bool();
    architecture.qkv_interleaved = rng.bool();
    architecture.qk_norm = rng.bool();
    architecture.sliding_window = pick(rng, &[None, Some(5), Some(40)]);
    architecture
}

fn random_options(rng: &mut Rng) -> ModelOptions {
    let recompute = pick(rng, &[Recompute::Nothing, Recompute::Layer]);
    let options = ModelOptions::default().dtype(random_dtype(rng)).recompute(recompute);
    match random_compression(rng) {
        Some(compression) => options.weights(compression),
        None => options.vocabulary_parallel(rng.bool()),
    }
}

fn assert_random_model_is_invariant(seed: u64, device: &Device, parallel: &Parallel) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let options = random_options(rng).parallel(parallel.clone()).seed(seed);
    let model = Model::new(random_architecture(rng), device, &options)?;
    let vectors: Vec<_> = model.parameters().into_iter().filter(|parameter| parameter.shape().len() == 1).collect();
    perturb_parameters(&vectors, 0.3);
    // The third sequence has more than one tile of keys.
    let lengths = [rng.usize(12..20), rng.usize(1..9), rng.usize(97..130), rng.usize(1..30)];
    let trial = Trial::new(&model, pick(rng, &every_recipe()), &lengths, rng);
    trial.assert_invariant(device, (seed, device.instruction_set()));
    Ok(())
}

#[test]
fn random_models_give_the_same_bits_in_all_four_ways() -> Result<()> {
    for (set, seeds) in InstructionSet::available().into_iter().zip((0..).step_by(100)) {
        for seed in seeds..seeds + 24 {
            let device = CpuOptions::default().instruction_set(set).threads(1 + seed as usize % 3).build()?;
            assert_random_model_is_invariant(seed, &device, &Parallel::default())?;
        }
    }
    Ok(())
}

#[test]
fn so_they_do_on_two_ranks() -> Result<()> {
    for seed in 1000..1016 {
        on_ranks(2, Parallelism::sequence_if(seed % 2 == 0), |device, parallel| {
            assert_random_model_is_invariant(seed, device, parallel)
        })?;
    }
    Ok(())
}

#[test]
fn so_does_every_fixture_with_and_without_adapters() -> Result<()> {
    let folders = std::fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().path());
    let mut folders: Vec<_> = folders.filter(|folder| folder.join("config.json").exists()).collect();
    folders.sort();
    assert!(folders.len() >= DECODERS.len());
    let device = cpu();
    for (seed, folder) in (0..).zip(folders) {
        let rng = &mut Rng::with_seed(seed);
        let model = Model::load(&folder, &device, &ModelOptions::default())?;
        Trial::new(&model, None, &[14, 3, 19], rng).assert_invariant(&device, &folder);

        let mut model = Model::load(&folder, &device, &ModelOptions::default().dtype(random_dtype(rng)))?;
        model.add_lora(Lora::builder(12), &["all-linear"], seed)?;
        perturb_adapters(&model);
        Trial::new(&model, pick(rng, &every_recipe()), &[14, 3, 19], rng).assert_invariant(&device, (&folder, "LoRA"));
    }
    Ok(())
}

/// One matrix of a new adapter is zero, which would hide its sums.
fn perturb_adapters(model: &Model) {
    let adapters: Vec<_> = model.parameters().into_iter().filter(|parameter| !parameter.is_frozen()).collect();
    perturb_parameters(&adapters, 0.1);
}

#[test]
fn so_do_adapters_on_the_tables_over_compressed_weights() -> Result<()> {
    let device = cpu();
    let mut model = Model::load(fixture("llama"), &device, &ModelOptions::default().weights(Compression::int4()))?;
    model.add_lora(Lora::builder(12), &["embed_tokens", "lm_head", "q_proj"], 0)?;
    perturb_adapters(&model);
    Trial::new(&model, None, &[14, 3, 19], &mut Rng::with_seed(0)).assert_invariant(&device, "tables");
    Ok(())
}

#[test]
fn an_fp8_cache_gives_the_same_bits_however_it_is_filled() -> Result<()> {
    let device = cpu();
    let model = load("mistral", &device);
    let trial = Trial::new(&model, None, &[14, 3, 37], &mut Rng::with_seed(0));
    let cx = invariant(&device, None);
    let by_prompt = trial.through_cache(&cx, model.cache()?.with_fp8(true), |_| usize::MAX)?;
    let by_token = trial.through_cache(&cx, model.cache()?.with_fp8(true), |sequence| 1 + 6 * sequence)?;
    assert!(have_same_bits(&by_prompt, &by_token));
    Ok(())
}

#[test]
fn without_the_option_the_bits_differ() -> Result<()> {
    let device = cpu();
    let model = load("llama", &device);
    let ways_that_differ = |recipe| {
        let trial = Trial::new(&model, recipe, &[14, 3, 19], &mut Rng::with_seed(0));
        trial.ways_that_differ(&Context::inference(&device, recipe)?, &Autocast::new(&device, recipe)?)
    };
    assert!(ways_that_differ(None)?.contains(&"decoding"));
    assert_eq!(
        ways_that_differ(Some(Recipe::current(Format::Hybrid)))?,
        ["training", "a batch", "prompts", "decoding"]
    );
    Ok(())
}

#[test]
fn with_it_the_logits_are_still_those_of_transformers() -> Result<()> {
    for name in ["gpt2", "mistral", "mixtral"] {
        let model = load(name, &cpu());
        let logits = logits_in_chunks(&model, &invariant(&cpu(), None), &ids(19), &[1, 3])?;
        assert_matches(&logits, &ops::narrow(&expected(name, "output"), 0, 0..19)?, name);
    }
    Ok(())
}
