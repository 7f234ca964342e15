//! One rank's training loop, which starts from new weights or from a checkpoint.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use ottava::checkpoint::{Checkpoint, Stored, UserState};
use ottava::comm::Reduction;
use ottava::fp8::{Health, TensorHealth};
use ottava::optim::{Averaging, LossScaling};
use ottava::prelude::*;
use serde_json::{Map, Value};

use super::config::TrainConfig;
use super::model::ByteModel;
use super::progress::Progress;
use super::text::TokenBatch;
use crate::output::log;

/// The checkpoint's key for [`TrainConfig::settings`].
const SETTINGS_KEY: &str = "train/settings";
/// The checkpoint's key for the state of [`Trainer::rng`].
const DATA_RNG_KEY: &str = "train/data";
/// For float16. The loss is a sum over tokens, so its gradients start near one and need less scaling than a mean's.
const INITIAL_LOSS_SCALE: f32 = 256.0;
/// Only matrices decay. The weights of norms do not.
const WEIGHT_DECAY: f32 = 0.1;
const ADAM_BETA1: f32 = 0.9;
const ADAM_BETA2: f32 = 0.95;

pub struct TrainOutcome {
    /// The steps that the checkpoint of `--resume` had made.
    pub resumed_steps: usize,
    /// One for each step of this run. Only the last can be infinite or NaN, since that ends the run.
    pub losses: Vec<f32>,
    pub seconds: f64,
    pub skipped_updates: u64,
    pub peak_memory_bytes: usize,
    /// The FP8 tensors of the last step, with `--health`.
    pub health: Vec<TensorHealth>,
    /// The prompt and its continuation.
    pub sample: Vec<u8>,
}

/// [`ByteModel::forward_backward`] in the form that a [`Graph`] takes: from `[ids, targets, loss_scale]` to `[loss]`.
type ForwardBackward = Box<dyn Fn(&Context, &[Tensor]) -> ottava::Result<Vec<Tensor>>>;

pub struct Trainer<'a> {
    config: &'a TrainConfig<'a>,
    mesh: &'a Mesh,
    dp_group: Group,
    model: Arc<ByteModel>,
    forward_backward: ForwardBackward,
    /// The same passes as a CUDA graph, with `--graph`.
    graph: Option<Graph<'a>>,
    optimizer: AdamW,
    autocast: Autocast,
    /// Picks the windows of text, and then samples. Its state is the same on every rank.
    rng: fastrand::Rng,
}

fn build_optimizer(config: &TrainConfig<'_>, model: &ByteModel, dp_group: &Group) -> Result<AdamW> {
    let (matrices, vectors): (Vec<_>, Vec<_>) =
        model.parameters().into_iter().partition(|parameter| parameter.shape().len() > 1);
    let groups = [
        ParameterGroup::new(&matrices).betas(ADAM_BETA1, ADAM_BETA2).weight_decay(WEIGHT_DECAY),
        ParameterGroup::new(&vectors).betas(ADAM_BETA1, ADAM_BETA2).weight_decay(0.0),
    ];
    let mut optimizer = AdamW::new(groups)?.clipping(config.flags.clip)?.data_parallel(dp_group.clone());
    if config.numerics.dtype == DType::F16 {
        optimizer = optimizer.loss_scaling(LossScaling::default().initial(INITIAL_LOSS_SCALE))?;
    }
    Ok(optimizer)
}

impl<'a> Trainer<'a> {
    pub fn new(config: &'a TrainConfig<'a>, mesh: &'a Mesh, parallel: &Parallel) -> Result<Self> {
        let flags = config.flags;
        let dp_group = mesh.group("data")?;
        let scope = Scope::new(mesh.device(), config.seed).with_dtype(config.numerics.dtype).with_f32_gradients(true);
        let model = Arc::new(flags.model.build(scope, parallel, flags.recompute.into())?);
        let optimizer = build_optimizer(config, &model, &dp_group)?;
        let autocast = Autocast::new(mesh.device(), config.numerics.recipe)?.data_parallel(dp_group.clone());

        let first_sample = dp_group.shard(flags.batch_size).start;
        let batch = Batch::default().sequence_length(flags.seq_len).first_sample(first_sample);
        let forward_backward = {
            let model = Arc::clone(&model);
            move |cx: &Context, inputs: &[Tensor]| {
                let [ids, targets, loss_scale] = inputs else { unreachable!("a step has three inputs") };
                Ok(vec![model.forward_backward(&cx.with_batch(batch.clone()), ids, targets, loss_scale)?])
            }
        };
        let graph = flags.graph.then(|| Graph::training(&autocast, Arc::clone(&model), forward_backward.clone()));
        Ok(Self {
            config,
            mesh,
            dp_group,
            model,
            forward_backward: Box::new(forward_backward),
            graph,
            optimizer,
            autocast,
            rng: fastrand::Rng::with_seed(config.seed),
        })
    }

    pub fn train(mut self) -> Result<TrainOutcome> {
        let flags = self.config.flags;
        if let Some(folder) = &flags.resume {
            self.resume(folder)?;
        }
        if let Some(folder) = &flags.save {
            // A folder that cannot be written should fail the run before its first step.
            self.checkpoint().prepare(folder).context("--save")?;
        }

        let resumed_steps = self.autocast.steps() as usize;
        let health = Health::default();
        let progress = self.start_progress(resumed_steps)?;
        let start = Instant::now();
        let losses = self.run_steps(resumed_steps + 1, &health, progress.as_ref())?;
        let seconds = start.elapsed().as_secs_f64();
        let peak_memory_bytes = self.mesh.device().memory().peak;
        drop(progress);

        if losses.last().is_none_or(|loss| loss.is_finite()) {
            self.save()?;
        }
        let sample = self.sample()?;
        let skipped_updates = self.optimizer.skipped_updates()?;
        let health = health.take_across(self.mesh)?;
        Ok(TrainOutcome { resumed_steps, losses, seconds, skipped_updates, peak_memory_bytes, health, sample })
    }

    /// Only rank 0 shows progress.
    fn start_progress(&self, resumed_steps: usize) -> Result<Option<Progress>> {
        if self.mesh.rank() != 0 {
            return Ok(None);
        }
        let parameters = self.model.parameters();
        let parameter_count: usize = parameters.iter().map(|parameter| parameter.global_shape().elements()).sum();
        log(format_args!("Training {parameter_count} parameters {}", self.config.description));
        Ok(Some(Progress::start(resumed_steps, self.config.flags.steps)?))
    }

    /// Trains up to `--steps`, or until the loss is not finite. Returns each step's loss.
    fn run_steps(&mut self, first_step: usize, health: &Health, progress: Option<&Progress>) -> Result<Vec<f32>> {
        let flags = self.config.flags;
        let mut losses = Vec::new();
        for step in first_step..=flags.steps {
            let is_last = step == flags.steps;
            let monitor = if flags.health && is_last { Some(health) } else { None };
            let loss = self.step(step, monitor)?;
            let was_skipped = self.optimizer.was_skipped()?;
            if let Some(progress) = progress {
                progress.show(step, loss, was_skipped);
            }
            losses.push(loss);
            if !loss.is_finite() {
                break;
            }
            if !is_last && flags.save_every.is_some_and(|interval| step.is_multiple_of(interval)) {
                self.save()?;
            }
        }
        Ok(losses)
    }

    /// Makes one update, and returns the mean loss over the tokens of all ranks.
    fn step(&mut self, step: usize, monitor: Option<&Health>) -> Result<f32> {
        let TrainConfig { flags, text, .. } = self.config;
        // Every replica picks all the windows and keeps its shard, so the data does not depend on their number.
        let starts = text.random_offsets(&mut self.rng, flags.batch_size);
        let local_starts = &starts[self.dp_group.shard(flags.batch_size)];
        let TokenBatch { ids, targets } = text.windows(self.mesh.device(), local_starts, flags.seq_len)?;
        let local_tokens = ids.shape().elements() as u64;

        let inputs = [ids, targets, self.optimizer.loss_scale()];
        let outputs = if let Some(health) = monitor {
            // A graph would replay its kernels without the monitor.
            self.autocast.step(&self.model, |cx| (self.forward_backward)(&cx.monitored(health), &inputs))?
        } else if let Some(graph) = &mut self.graph {
            graph.run(&inputs)?
        } else {
            self.autocast.step(&self.model, |cx| (self.forward_backward)(cx, &inputs))?
        };

        let pending_loss_sum = self.dp_group.all_reduce(&outputs[0], Reduction::Sum)?;
        // The optimiser divides by the number of tokens, in f32. Doing so earlier would underflow 16-bit gradients.
        self.optimizer.step_with(self.config.learning_rate(step), Averaging::Tokens(local_tokens))?;
        Ok(pending_loss_sum.wait()?.to_scalar()? / self.config.tokens_per_step() as f32)
    }

    fn sample(&mut self) -> Result<Vec<u8>> {
        let TrainConfig { flags, text, numerics, .. } = self.config;
        let cx = Context::inference(self.mesh.device(), numerics.recipe)?;
        let prompt = flags.prompt.as_ref().map_or_else(|| text.default_prompt(), String::as_bytes);
        self.model.sample(&cx, prompt, flags.sample_length, flags.seq_len, &mut self.rng)
    }

    fn checkpoint(&mut self) -> Checkpoint<'_> {
        Checkpoint::new(&self.model)
            .optimizer(&mut self.optimizer)
            .autocast(&self.autocast)
            .mesh(self.mesh)
            .max_file_bytes(self.config.flags.file_size.max_bytes())
    }

    /// Does nothing without `--save`.
    fn save(&mut self) -> Result<()> {
        let Some(folder) = &self.config.flags.save else { return Ok(()) };
        let user_state = UserState::default()
            .global(SETTINGS_KEY, Value::from(self.config.settings()).to_string())
            .global(DATA_RNG_KEY, self.rng.get_seed().to_le_bytes());
        self.checkpoint().save(folder, &user_state).context("--save")
    }

    fn resume(&mut self, folder: &Path) -> Result<()> {
        let stored = Stored::open(folder, self.mesh).context("--resume")?;
        if let Some(settings) = stored.global(SETTINGS_KEY)? {
            let settings = serde_json::from_slice(&settings).context("--resume: its settings are damaged")?;
            self.compare_settings(&settings)?;
        }

        let loaded = self.checkpoint().load_from(&stored).context("--resume")?;
        let resumed_steps = self.autocast.steps();
        let steps = self.config.flags.steps;
        ensure!(
            resumed_steps <= steps as u64,
            "--steps is {steps}, but the checkpoint has made {resumed_steps}; it counts those too"
        );
        if let Some(rng_state) = loaded.global(DATA_RNG_KEY) {
            let rng_state = rng_state.try_into().context("--resume: its place in the text is damaged")?;
            self.rng.seed(u64::from_le_bytes(rng_state));
        }

        if self.mesh.rank() == 0 {
            let is_partial = !loaded.missing.is_empty();
            let note = if is_partial { ". It has only a part of the state, so the rest starts afresh" } else { "" };
            log(format_args!("Resuming {} after step {resumed_steps}{note}", folder.display()));
        }
        Ok(())
    }

    /// Fails if a size of the model has changed, and logs any other change. Loading alone would not catch another
    /// number of heads, since the weights' shapes do not depend on it.
    fn compare_settings(&self, saved_settings: &Map<String, Value>) -> Result<()> {
        let model_sizes = self.config.flags.model.sizes();
        for (flag, current) in self.config.settings() {
            let Some(saved) = saved_settings.get(&flag).filter(|saved| **saved != current) else { continue };
            let is_model_size = model_sizes.iter().any(|(size_flag, _)| *size_flag == flag);
            ensure!(!is_model_size, "--resume: the checkpoint has --{flag} {saved}, but this run has {current}");
            if self.mesh.rank() == 0 {
                log(format_args!("Note: --{flag} was {saved} in the checkpoint, and is now {current}"));
            }
        }
        Ok(())
    }
}
