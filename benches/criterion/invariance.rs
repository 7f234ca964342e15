//! The cost of batch invariance, on a model with the shapes of SmolLM2-135M. The throughput is in tokens.

use criterion::{Criterion, SamplingMode, Throughput};
use ottava::Result;
use ottava::models::{Architecture, Logits, Model, ModelOptions, Nonlinearity, Positions, Tokens};
use ottava::prelude::*;

use crate::support::{Benchmarks, time, usual_dtype};

const PROMPT_TOKENS: u32 = 64;
/// The sequences that decode together.
const BATCH: u64 = 4;

pub fn run(criterion: &mut Criterion, device: &Device) {
    let mut group = criterion.benchmark_group("batch_invariance");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    let usual = ModelOptions::default().dtype(usual_dtype(device));
    let decoding = [Workload::Decode { sequences: 1 }, Workload::Decode { sequences: BATCH }];
    let all = [decoding[0], decoding[1], Workload::Prefill, Workload::Train];
    bench_model(&mut group, device, "dense", &usual, &all);
    bench_model(&mut group, device, "bfloat16", &usual.clone().dtype(DType::BF16), &decoding[..1]);
    bench_model(&mut group, device, "int8", &usual.weights(Compression::int8()), &decoding[..1]);
}

#[derive(Clone, Copy)]
enum Workload {
    /// One token for each sequence, after its prompt.
    Decode {
        sequences: u64,
    },
    Prefill,
    /// The forward and the backward pass on the prompt.
    Train,
}

fn bench_model(
    group: &mut Benchmarks<'_>,
    device: &Device,
    name: &str,
    options: &ModelOptions,
    workloads: &[Workload],
) {
    // The model is large, so it is built only if a filter leaves one of its benchmarks.
    let mut model = None;
    for &workload in workloads {
        let (workload_name, tokens) = match workload {
            Workload::Decode { sequences } => (format!("decode_{sequences}"), sequences),
            Workload::Prefill => ("prefill".to_owned(), PROMPT_TOKENS.into()),
            Workload::Train => ("train".to_owned(), PROMPT_TOKENS.into()),
        };
        group.throughput(Throughput::Elements(tokens));
        for (mode, is_invariant) in [("default", false), ("invariant", true)] {
            let mut pass = None;
            group.bench_function(format!("{name}/{workload_name}/{mode}"), |bencher| {
                let model = model.get_or_insert_with(|| Model::new(smollm2_135m(), device, options).unwrap());
                let pass = pass.get_or_insert_with(|| Pass::new(model, device, workload, is_invariant).unwrap());
                bencher.iter_custom(|runs| time(device, runs, || pass.run(model)).unwrap());
            });
        }
    }
}

/// What the runs of one benchmark share.
struct Pass {
    workload: Workload,
    cx: Context,
    autocast: Autocast,
    cache: KvCache,
    prompt: Vec<u32>,
}

impl Pass {
    fn new(model: &Model, device: &Device, workload: Workload, is_invariant: bool) -> Result<Self> {
        let mut cx = Context::inference(device, None)?;
        let mut autocast = Autocast::new(device, None)?;
        if is_invariant {
            cx = cx.batch_invariant()?;
            autocast = autocast.batch_invariant()?;
        }
        let prompt: Vec<_> = (0..PROMPT_TOKENS).collect();
        let mut cache = model.cache()?;
        let sequences = if let Workload::Decode { sequences } = workload { sequences } else { 1 };
        for id in 0..sequences {
            cache.add(id)?;
            model.extend(&cx, &mut cache, &[(id, &prompt)], Logits::Last)?;
        }
        Ok(Self { workload, cx, autocast, cache, prompt })
    }

    fn run(&mut self, model: &Model) -> Result<()> {
        let Self { workload, cx, autocast, cache, prompt } = self;
        match *workload {
            Workload::Decode { sequences } => {
                let new_tokens: Vec<_> = (0..sequences).map(|id| (id, &prompt[..1])).collect();
                model.extend(cx, cache, &new_tokens, Logits::Last)?;
                (0..sequences).try_for_each(|id| cache.truncate(id, prompt.len()))
            }
            Workload::Prefill => {
                cache.truncate(0, 0)?;
                model.extend(cx, cache, &[(0, prompt)], Logits::Last).map(drop)
            }
            Workload::Train => autocast.step(model, |cx| model.learn(cx, &Tokens::new([&prompt]))).map(drop),
        }
    }
}

fn smollm2_135m() -> Architecture {
    let mut architecture = Architecture::default();
    architecture.vocabulary_size = 49152;
    architecture.hidden_size = 576;
    architecture.intermediate_size = Some(1536);
    architecture.layers = 30;
    architecture.heads = 9;
    architecture.kv_heads = Some(3);
    architecture.positions = Positions::Rotary;
    architecture.rms_norm = true;
    architecture.activation = Nonlinearity::Silu;
    architecture.gated = true;
    architecture.qkv_bias = false;
    architecture.proj_bias = false;
    architecture.mlp_bias = false;
    architecture
}
