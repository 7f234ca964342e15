//! Step times of a whole model with a classifier on one token, on random data.

use anyhow::{Result, ensure};
use clap::Args;
use ottava::models::{Architecture, Model, ModelOptions, Tokens};
use ottava::plan::Cost;
use ottava::prelude::*;

use super::report::Results;
use super::steps::{Steps, Variant};
use super::timing::{Benchmark, Measured, Place, Subject, Timing};
use crate::flags::{at_least_one, check_batch, name_of};
use crate::presets::Preset;
use crate::ranks::Shared;

const LEARNING_RATE: f32 = 1e-5;

#[derive(Args)]
pub struct ModelBench {
    /// The preset, whose sizes the flags below override
    #[arg(long, ignore_case = true, default_value = "gpt2-small")]
    model: Preset,
    #[command(flatten)]
    steps: Steps,
    /// The width between layers
    #[arg(long, value_parser = at_least_one)]
    hidden_size: Option<usize>,
    /// Transformer layers
    #[arg(long, value_parser = at_least_one)]
    num_hidden_layers: Option<usize>,
    /// Query heads
    #[arg(long, value_parser = at_least_one)]
    num_attention_heads: Option<usize>,
    /// Key and value heads
    #[arg(long, value_parser = at_least_one)]
    num_key_value_heads: Option<usize>,
    /// The MLP's inner width
    #[arg(long, value_parser = at_least_one)]
    intermediate_size: Option<usize>,
    /// The classifier's outputs
    #[arg(long, default_value_t = 100, value_parser = at_least_one)]
    num_classes: usize,
    /// The random samples, which are rounded up to whole batches and repeat
    #[arg(long, default_value_t = 1024, value_parser = at_least_one)]
    sample_count: usize,
    /// Copies of the model, each on its own --ranks
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    pub data_parallel: usize,
    #[command(flatten)]
    timing: Timing,
}

pub struct Case {
    variant: Variant,
    architecture: Architecture,
    /// A preset's layers are all alike.
    layer: Cost,
}

impl ModelBench {
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        let Steps { seq_len, batch_size, .. } = self.steps;
        check_batch(seq_len, batch_size)?;
        ensure!(i32::try_from(self.num_classes).is_ok(), "--num_classes is too large; the limit is {}", i32::MAX);
        let mut architecture = self.model.architecture()?;
        architecture.hidden_size = self.hidden_size.unwrap_or(architecture.hidden_size);
        architecture.layers = self.num_hidden_layers.unwrap_or(architecture.layers);
        architecture.heads = self.num_attention_heads.unwrap_or(architecture.heads);
        architecture.intermediate_size = self.intermediate_size.or(architecture.intermediate_size);
        architecture.kv_heads = self.num_key_value_heads.or(architecture.kv_heads);
        // The head never runs, so tying it saves its memory.
        (architecture.max_positions, architecture.tied_head) = (architecture.max_positions.max(seq_len), true);
        let layer = architecture.layer(0)?.cost(&self.steps.workload())?;
        let case = |variant| Case { variant, architecture: architecture.clone(), layer };
        self.timing.run(self, &self.steps.variants(&shared.device)?.into_iter().map(case).collect::<Vec<_>>(), shared)
    }

    /// The tokens and the labels of one batch of one copy.
    fn batch(&self, vocabulary: usize, seed: u64, number: usize) -> (Tokens, Vec<i32>) {
        let Steps { seq_len, batch_size, .. } = self.steps;
        let mut random =
            fastrand::Rng::with_seed(seed.wrapping_add((number % self.sample_count.div_ceil(batch_size)) as u64));
        let labels = (0..batch_size).map(|_| random.i32(0..self.num_classes as i32)).collect();
        let ids: Vec<_> = (0..seq_len * batch_size).map(|_| random.u32(..vocabulary as u32)).collect();
        (Tokens::new(ids.chunks(seq_len)), labels)
    }
}

impl Benchmark for ModelBench {
    type Case = Case;
    const UNIT: &str = "tokens/s";

    fn title(&self) -> (String, &'static str) {
        (format!("ottava-{}", name_of(&self.model)), "model")
    }

    fn name(&self, case: &Case) -> String {
        case.variant.name()
    }

    fn subject<'a>(&'a self, Case { variant, architecture, layer }: &Case, place: Place<'a>) -> Result<Subject<'a>> {
        let device = place.mesh.device();
        let data = place.mesh.group("data")?;
        let dtype = variant.numerics.dtype;
        let trains = variant.trains();
        // Refused now, so that it does not first fill the memory layer by layer.
        let weights = architecture.layers as f64 * layer.parameters as f64 / place.parallel.group().size() as f64;
        let needed = weights * if trains { 16.0 } else { dtype.size() as f64 };
        let limit = device.memory().limit as f64;
        ensure!(needed <= limit, "out of memory: the layers need {needed:.3e} bytes, and {device} has {limit:.3e}");
        let options = ModelOptions::default().dtype(dtype).seed(place.seed).parallel(place.parallel.clone());
        let model = (
            Model::new(architecture.clone(), device, &options)?,
            Linear::builder(architecture.hidden_size, self.num_classes).build(place.scope(dtype).at("classifier"))?,
        );
        let &Steps { seq_len, batch_size, .. } = &self.steps;
        let vocabulary = architecture.vocabulary_size;
        let read: Vec<_> = (0..batch_size)
            .map(|sample| (sample * seq_len + if architecture.causal { seq_len - 1 } else { 0 }) as i32)
            .collect();
        let read = Tensor::from_slice(device, &[batch_size], &read)?;
        let weights = Tensor::full(device, &[batch_size], DType::F32, 1.0 / batch_size as f32)?;
        let autocast = Autocast::new(device, variant.numerics.recipe)?.data_parallel(data.clone());
        let mut optimizer = AdamW::new([ParameterGroup::new(&model)])?.data_parallel(data.clone());
        let seed = place.seed ^ (data.rank() as u64) << 32;
        let mut number = 0;
        let step = move || {
            let (tokens, labels) = self.batch(vocabulary, seed, number);
            let (body, classifier) = &model;
            let loss = CrossEntropy::new();
            number += 1;
            let forward = |cx: &Context| {
                let (hidden, of_body) = body.hidden_states(cx, &tokens)?;
                classifier.forward(&cx.with_recipe(None)?, &ops::gather_rows(&hidden, &read)?).map(|own| (own, of_body))
            };
            if !trains {
                return forward(&Context::inference(device, autocast.recipe())?).map(drop);
            }
            autocast.step(&model, |cx| {
                let cx = &cx.with_batch(Batch::default().first_sample(data.rank() * batch_size));
                let ((logits, of_classifier), of_body) = forward(cx)?;
                let (_, of_loss) = loss.forward(cx, &logits, &Tensor::from_slice(device, &[batch_size], &labels)?)?;
                let gradient = classifier.backward(cx, of_classifier, &loss.backward(cx, of_loss, &weights, None)?)?;
                body.backward(cx, of_body, &ops::gather_rows_backward(&gradient, &read, batch_size * seq_len)?)
            })?;
            optimizer.step(LEARNING_RATE).map(drop)
        };
        Ok(Subject::new(variant.limit(), step))
    }

    fn results(&self, Case { variant, architecture, layer }: &Case, measured: &Measured, shared: &Shared) -> Results {
        self.steps.results(*variant, measured, architecture.layers * shared.replicas, layer)
    }
}
