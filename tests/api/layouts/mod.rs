//! Training with sharded state, offload and pipelines, against one rank.

mod checkpoints;
mod memory;
mod misuse;
mod mixes;
pub mod optimizers;
mod pipelines;
mod sharding;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use ottava::comm::ContextExchange;
use ottava::models::{Architecture, Batches, Example, Model, ModelOptions, Trainer, TrainerOptions, Update};
pub use ottava::optim::MomentType;
use ottava::optim::Schedule;
pub use ottava::parallel::{Offload, Pipeline, PipelineSchedule, ShardLevel, Sharding};

use crate::common::*;
use crate::models::fixture;

pub const LEVELS: [ShardLevel; 3] = [ShardLevel::Optimizer, ShardLevel::Gradients, ShardLevel::Parameters];
pub const SCHEDULES: [PipelineSchedule; 3] =
    [PipelineSchedule::OneForwardOneBackward, PipelineSchedule::Interleaved(2), PipelineSchedule::ZeroBubble];
const LEARNING_RATE: f32 = 1e-3;

/// How a run is spread over ranks and host memory. It should change no result beyond rounding.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub pipeline: usize,
    pub data: usize,
    pub context: usize,
    pub tensor: usize,
    pub parallelism: Parallelism,
    pub exchange: ContextExchange,
    pub level: ShardLevel,
    pub shard_within: Option<usize>,
    pub schedule: PipelineSchedule,
    pub offloads_optimizer: bool,
    pub offloads_parameters: bool,
    pub offloads_activations: bool,
    pub offload_budget: usize,
    pub recompute: Recompute,
}

pub const ONE_RANK: Layout = Layout {
    pipeline: 1,
    data: 1,
    context: 1,
    tensor: 1,
    parallelism: TensorParallel,
    exchange: ContextExchange::AllToAll,
    level: ShardLevel::Nothing,
    shard_within: None,
    schedule: PipelineSchedule::OneForwardOneBackward,
    offloads_optimizer: false,
    offloads_parameters: false,
    offloads_activations: false,
    offload_budget: 1 << 30,
    recompute: Recompute::Nothing,
};

pub const OFFLOADED: Layout =
    Layout { offloads_optimizer: true, offloads_parameters: true, offloads_activations: true, ..ONE_RANK };

pub fn sharded(data: usize, level: ShardLevel) -> Layout {
    Layout { data, level, ..ONE_RANK }
}

pub fn pipelined(pipeline: usize, schedule: PipelineSchedule) -> Layout {
    Layout { pipeline, schedule, ..ONE_RANK }
}

/// What is trained, and how.
#[derive(Clone, Debug)]
pub struct Job {
    /// A fixture to load, or else `architecture` is initialised.
    pub fixture: Option<&'static str>,
    pub architecture: Architecture,
    pub options: ModelOptions,
    pub lora_targets: &'static [&'static str],
    pub recipe: Option<Recipe>,
    pub moment_type: MomentType,
    pub one_bit_warmup: Option<u32>,
    pub steps: usize,
    pub batch_size: usize,
    pub micro_batch_size: usize,
    pub resume: Option<PathBuf>,
    pub save: Option<PathBuf>,
}

/// One rank's groups.
pub struct Rank {
    pub mesh: Mesh,
    pub parallel: Parallel,
    pub sharding: Sharding,
    pub pipeline: Pipeline,
    pub offload: Offload,
    layout: Layout,
}

pub struct Trained {
    pub updates: Vec<Update>,
    /// The unsharded weights by path, on the CPU.
    pub weights: BTreeMap<String, Tensor>,
}

impl Layout {
    pub fn run<T: Send>(self, device: &Device, work: impl Fn(&Rank) -> Result<T> + Sync) -> Result<Vec<T>> {
        let axes =
            [("pipeline", self.pipeline), ("data", self.data), ("context", self.context), ("tensor", self.tensor)];
        Mesh::run(device, &axes, |mesh| {
            let offload = Offload::new(mesh.device(), self.offload_budget);
            let mut sharding =
                Sharding::new(&mesh.group("data")?, self.level).within(self.shard_within.unwrap_or(self.data))?;
            if self.offloads_parameters {
                sharding = sharding.offloading(&offload);
            }
            let parallel = self.parallelism.over(mesh.group("tensor")?).with_context(mesh.group("context")?)?;
            let parallel = parallel.with_context_exchange(self.exchange);
            let pipeline = Pipeline::new(&mesh.group("pipeline")?, self.schedule)?;
            work(&Rank { mesh: mesh.clone(), parallel, sharding, pipeline, offload, layout: self })
        })
    }
}

impl Job {
    /// A Llama of four layers with tied embeddings, biases and dropout. Its sizes divide by few counts of ranks.
    pub fn small() -> Self {
        let mut architecture = Architecture::load(fixture("llama_tied"), &ModelOptions::default()).unwrap();
        architecture.layers = 4;
        architecture.hidden_size = 32;
        architecture.heads = 4;
        architecture.kv_heads = Some(2);
        architecture.head_size = None;
        architecture.intermediate_size = Some(44);
        architecture.vocabulary_size = 53;
        architecture.hidden_dropout = 0.1;
        architecture.attention_dropout = 0.1;
        Self {
            fixture: None,
            architecture,
            options: ModelOptions::default().f32_gradients(true),
            lora_targets: &[],
            recipe: None,
            moment_type: MomentType::F32,
            one_bit_warmup: None,
            steps: 3,
            batch_size: 5,
            micro_batch_size: 1,
            resume: None,
            save: None,
        }
    }

    pub fn of_fixture(name: &'static str) -> Self {
        Self { fixture: Some(name), ..Self::small() }
    }

    pub fn model(&self, rank: &Rank) -> Result<Model> {
        let options = self.options.clone().parallel(rank.parallel.clone()).recompute(rank.layout.recompute);
        let options = options.sharding(rank.sharding.clone()).pipeline(rank.pipeline.clone());
        let mut model = match self.fixture {
            Some(name) => Model::load(fixture(name), rank.mesh.device(), &options)?,
            None => Model::new(self.architecture.clone(), rank.mesh.device(), &options)?,
        };
        if !self.lora_targets.is_empty() {
            model.add_lora(Lora::builder(2), self.lora_targets, 0)?;
        }
        Ok(model)
    }

    pub fn trainer<'a>(&self, rank: &Rank, model: &'a Model) -> Result<Trainer<'a, Model>> {
        // The limit is low enough to clip every update.
        let mut options =
            TrainerOptions::new(self.steps, Schedule::constant(LEARNING_RATE)).clipping(0.1).weight_decay(0.1);
        options =
            options.recipe(self.recipe).moment_type(self.moment_type).data_parallel(rank.sharding.replicas().clone());
        if let Some(updates) = self.one_bit_warmup {
            options = options.one_bit_warmup(updates);
        }
        if rank.layout.offloads_optimizer {
            options = options.optimizer_offload(rank.offload.clone());
        }
        if rank.layout.offloads_activations {
            options = options.activation_offload(rank.offload.clone());
        }
        Trainer::new(model, options)?.loss_options(ottava::models::LossOptions::default().balancing_weight(0.1))
    }

    pub fn train(&self, layout: Layout) -> Trained {
        self.train_on(&cpu(), layout)
    }

    pub fn train_on(&self, device: &Device, layout: Layout) -> Trained {
        let by_rank =
            layout.run(device, |rank| self.train_rank(rank)).unwrap_or_else(|cause| panic!("{layout:?}: {cause}"));
        let mut by_rank = by_rank.into_iter();
        let mut trained = by_rank.next().unwrap();
        for Trained { updates, weights } in by_rank {
            assert_eq!(updates, trained.updates, "{layout:?}");
            for (path, weight) in weights {
                // Replicas, and the stages that share an embedding, must keep the same bits.
                let first = trained.weights.entry(path.clone()).or_insert_with(|| weight.clone());
                assert!(values(first) == values(&weight), "the copies of {path} differ in {layout:?}");
            }
        }
        trained
    }

    fn train_rank(&self, rank: &Rank) -> Result<Trained> {
        let examples = examples();
        let batches = Batches::new(&examples, self.batch_size)?.micro_batch_size(self.micro_batch_size);
        let model = self.model(rank)?;
        let mut trainer = self.trainer(rank, &model)?;
        if let Some(folder) = &self.resume {
            trainer.checkpoint().mesh(&rank.mesh).load(folder)?;
        }
        let mut updates = Vec::new();
        trainer.fit(&batches, |update| updates.push(*update))?;
        if let Some(folder) = &self.save {
            trainer.checkpoint().mesh(&rank.mesh).save(folder, &Default::default())?;
        }
        let mut weights = BTreeMap::new();
        for parameter in model.parameters() {
            weights.insert(parameter.path().to_owned(), parameter.gather(&parameter.value()?)?.to_device(&cpu())?);
        }
        Ok(Trained { updates, weights })
    }
}

/// Sequences of different lengths, in which each token follows from the one before.
pub fn examples() -> Vec<Example> {
    (0..12)
        .map(|index| Example::new((0..5 + index % 7).map(|position| (3 * index + 7 * position) % 40 + 3).collect()))
        .collect()
}

impl Trained {
    pub fn assert_identical(&self, expected: &Self, case: impl std::fmt::Debug) {
        assert_eq!(self.updates, expected.updates[expected.updates.len() - self.updates.len()..], "{case:?}");
        assert!(self.weights.keys().eq(expected.weights.keys()), "{case:?}");
        for (path, weight) in &self.weights {
            assert!(values(weight) == values(&expected.weights[path]), "{path} differs in {case:?}");
        }
    }

    pub fn assert_within_rounding(&self, expected: &Self, case: impl std::fmt::Debug) {
        self.assert_near(expected, 1e-5, 2e-3, case);
    }

    /// Compares the last losses and gradient norms within `relative`. The weights' root mean square difference must be
    /// within `steps` of the learning rate, which is about how far Adam moves each in an update.
    pub fn assert_near(&self, expected: &Self, relative: f64, steps: f64, case: impl std::fmt::Debug) {
        assert!(!self.updates.is_empty());
        for (found, expected) in self.updates.iter().rev().zip(expected.updates.iter().rev()) {
            let is_near = |a: f64, b: f64, relative: f64| (a - b).abs() <= relative * b.abs();
            let has_near_norm = is_near(found.gradient_norm.into(), expected.gradient_norm.into(), 10.0 * relative);
            assert!(
                is_near(found.loss, expected.loss, relative) && has_near_norm,
                "{found:?}, not {expected:?} in {case:?}"
            );
            assert_eq!((found.step, found.predicted_tokens), (expected.step, expected.predicted_tokens));
        }
        assert!(self.weights.keys().eq(expected.weights.keys()), "{case:?}");
        // Adam turns the rounding noise of a gradient that should be zero, such as a key bias's, into whole steps.
        for (path, weight) in self.weights.iter().filter(|(path, _)| !path.ends_with("bias")) {
            let pairs = values(weight).into_iter().zip(values(&expected.weights[path]));
            let squares: f64 = pairs.map(|(a, b)| f64::from(a - b).powi(2)).sum();
            let difference = (squares / weight.shape().elements() as f64).sqrt() / f64::from(LEARNING_RATE);
            assert!(difference <= steps, "{path} is {difference} steps off in {case:?}");
        }
    }
}
