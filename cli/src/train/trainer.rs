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
use super::model::{ByteModel, VOCABULARY_SIZE};
use super::progress::Progress;
use super::saving::{NotFinite, Resumable, SaveReason, SavedCheckpoints, Saver};
use super::text::TokenBatch;
use crate::output::log;
use crate::signals::{Signal, StopSignals};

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

/// Why a run has ended early.
pub enum Interruption {
    Diverged(NotFinite),
    Stopped(Signal),
}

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
    /// The prompt and its continuation, which a signal cuts short.
    pub sample: Vec<u8>,
    pub interruption: Option<Interruption>,
    pub checkpoints: SavedCheckpoints,
}

impl TrainOutcome {
    pub fn stopped_by(&self) -> Option<Signal> {
        if let Some(Interruption::Stopped(signal)) = self.interruption { Some(signal) } else { None }
    }
}

/// What [`Trainer::run_steps`] did.
struct StepsMade {
    losses: Vec<f32>,
    interruption: Option<Interruption>,
}

/// [`ByteModel::forward_backward`] in the form that a [`Graph`] takes: from `[ids, targets, loss_scale]` to `[loss]`.
type ForwardBackward = Box<dyn Fn(&Context, &[Tensor]) -> ottava::Result<Vec<Tensor>>>;

pub struct Trainer<'a> {
    config: &'a TrainConfig<'a>,
    mesh: &'a Mesh,
    signals: &'a StopSignals,
    /// Whether the resumed checkpoint was trained on another text.
    has_new_text: bool,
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
    pub fn new(
        config: &'a TrainConfig<'a>,
        mesh: &'a Mesh,
        parallel: &Parallel,
        signals: &'a StopSignals,
    ) -> Result<Self> {
        let flags = config.flags;
        let dp_group = mesh.group("data")?;
        let scope = Scope::new(mesh.device(), config.seed).with_dtype(config.numerics.dtype).with_f32_gradients(true);
        let model = Arc::new(flags.model.build(scope, parallel, flags.recompute.into())?);
        flags.keep_out.apply(&model, config.numerics)?;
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
            signals,
            has_new_text: false,
            dp_group,
            model,
            forward_backward: Box::new(forward_backward),
            graph,
            optimizer,
            autocast,
            rng: fastrand::Rng::with_seed(config.seed),
        })
    }

    pub fn train(mut self, mut saver: Saver<'_>) -> Result<TrainOutcome> {
        saver.start(&mut self)?;

        let resumed_steps = self.steps();
        let health = Health::default();
        let progress = self.start_progress(resumed_steps)?;
        let start = Instant::now();
        let StepsMade { losses, mut interruption } = self.run_steps(&mut saver, &health, progress.as_ref())?;
        let seconds = start.elapsed().as_secs_f64();
        let peak_memory_bytes = self.mesh.device().memory().peak;
        drop(progress);

        let has_diverged = matches!(interruption, Some(Interruption::Diverged(_)));
        if !has_diverged && let Some(not_finite) = saver.save(&mut self, SaveReason::Last)? {
            interruption = Some(Interruption::Diverged(not_finite));
        }
        let sample = self.sample()?;
        if interruption.is_none() {
            interruption = self.signals.received_by_any(self.mesh)?.map(Interruption::Stopped);
        }
        Ok(TrainOutcome {
            resumed_steps,
            losses,
            seconds,
            skipped_updates: self.optimizer.skipped_updates()?,
            peak_memory_bytes,
            health: health.take_across(self.mesh)?,
            sample,
            interruption,
            checkpoints: saver.checkpoints().clone(),
        })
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

    /// Trains up to `--steps`, or until the run diverges or gets a signal. The last step is left to save.
    fn run_steps(&mut self, saver: &mut Saver<'_>, health: &Health, progress: Option<&Progress>) -> Result<StepsMade> {
        let flags = self.config.flags;
        let mut losses = Vec::new();
        for step in self.steps() + 1..=flags.steps {
            let is_last = step == flags.steps;
            let monitor = if flags.health && is_last { Some(health) } else { None };
            let loss = self.step(step, monitor)?;
            let was_skipped = self.optimizer.was_skipped()?;
            if let Some(progress) = progress {
                progress.show(step, loss, was_skipped);
            }
            losses.push(loss);
            if let Some(interruption) = self.end_step(step, loss, saver)? {
                return Ok(StepsMade { losses, interruption: Some(interruption) });
            }
        }
        Ok(StepsMade { losses, interruption: None })
    }

    /// Saves if that is due, and returns any reason not to go on.
    fn end_step(&mut self, step: usize, loss: f32, saver: &mut Saver<'_>) -> Result<Option<Interruption>> {
        let flags = self.config.flags;
        if !loss.is_finite() {
            return Ok(Some(Interruption::Diverged(NotFinite { what: "the loss".to_owned() })));
        }
        let is_save_due = step < flags.steps && flags.saving.is_due_after(step);
        if is_save_due && let Some(not_finite) = saver.save(self, SaveReason::Periodic)? {
            return Ok(Some(Interruption::Diverged(not_finite)));
        }
        // This comes after the save, so that a signal during one costs no further step.
        Ok(self.signals.received_by_any(self.mesh)?.map(Interruption::Stopped))
    }

    /// Every replica picks all the windows and keeps its shard, so the data does not depend on their number.
    fn local_windows(&self, starts: &[usize]) -> Result<TokenBatch> {
        let local_starts = &starts[self.dp_group.shard(starts.len())];
        self.config.text.windows(self.mesh.device(), local_starts, self.config.flags.seq_len)
    }

    /// Makes one update, and returns the mean loss over the tokens of all ranks.
    fn step(&mut self, step: usize, monitor: Option<&Health>) -> Result<f32> {
        let starts = self.config.text.random_offsets(&mut self.rng, self.config.flags.batch_size);
        let TokenBatch { ids, targets } = self.local_windows(&starts)?;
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

    /// The prompt, and `--sample-length` more bytes unless a signal comes first.
    fn sample(&mut self) -> Result<Vec<u8>> {
        let TrainConfig { flags, numerics, .. } = self.config;
        let cx = Context::inference(self.mesh.device(), numerics.recipe)?;
        // Each replica samples by itself.
        let replica = Mesh::new(self.mesh.device(), vec![self.mesh.group("tensor")?])?;
        let mut text = self.config.prompt().to_vec();
        for _ in 0..flags.sample_length {
            if self.signals.received_by_any(&replica)?.is_some() {
                break;
            }
            let window = &text[text.len().saturating_sub(flags.seq_len)..];
            text.push(self.model.sample_byte(&cx, window, &mut self.rng)?);
        }
        Ok(text)
    }

    /// Fails if a size of the model has changed, and logs any other change. Loading alone would not catch another
    /// number of heads, since the weights' shapes do not depend on it.
    fn compare_settings(&mut self, saved_settings: &Map<String, Value>) -> Result<()> {
        let model_sizes = self.config.flags.model.sizes();
        for (flag, current) in self.config.settings() {
            let Some(saved) = saved_settings.get(&flag).filter(|saved| **saved != current) else { continue };
            if flag == "text" && self.config.is_size_of_text(saved) {
                continue;
            }
            self.has_new_text |= flag == "text";
            let is_model_size = model_sizes.iter().any(|(size_flag, _)| *size_flag == flag);
            ensure!(!is_model_size, "--resume: the checkpoint has --{flag} {saved}, but this run has {current}");
            if self.mesh.rank() == 0 {
                log(format_args!("Note: --{flag} was {saved} in the checkpoint, and is now {current}"));
            }
        }
        Ok(())
    }
}

impl Resumable for Trainer<'_> {
    fn steps(&self) -> usize {
        self.autocast.steps() as usize
    }

    fn checkpoint(&mut self) -> Checkpoint<'_> {
        Checkpoint::new(&self.model)
            .optimizer(&mut self.optimizer)
            .autocast(&self.autocast)
            .mesh(self.mesh)
            .max_file_bytes(self.config.flags.saving.file_size.max_bytes())
    }

    fn user_state(&self) -> UserState {
        UserState::default()
            .global(SETTINGS_KEY, Value::from(self.config.settings()).to_string())
            .global(DATA_RNG_KEY, self.rng.get_seed().to_le_bytes())
    }

    fn restore(&mut self, stored: &Stored, path: &Path) -> Result<()> {
        if let Some(settings) = stored.global(SETTINGS_KEY)? {
            let settings = serde_json::from_slice(&settings).context("--resume: its settings are damaged")?;
            self.compare_settings(&settings)?;
        }

        let loaded = self.checkpoint().load_from(stored).context("--resume")?;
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
            log(format_args!("Resuming {} after step {resumed_steps}{note}", path.display()));
        }
        Ok(())
    }

    fn has_new_data(&self) -> bool {
        self.has_new_text
    }

    fn fixed_batch_loss(&self) -> Result<f32> {
        let TrainConfig { flags, text, seed, .. } = self.config;
        // The run's own seed would pick the batch of step 1, which one huge update can learn at the cost of all others.
        let starts = text.random_offsets(&mut fastrand::Rng::with_seed(!seed), flags.batch_size);
        let TokenBatch { ids, targets } = self.local_windows(&starts)?;
        // Delayed scales would clip weights that have just exploded, and so hide them.
        let cx = Context::inference(self.mesh.device(), None)?;
        let cx = cx.with_batch(Batch::default().sequence_length(flags.seq_len));
        let loss_sum = self.dp_group.all_reduce(&self.model.loss(&cx, &ids, &targets)?, Reduction::Sum)?.wait()?;
        Ok(loss_sum.to_scalar()? / self.config.tokens_per_step() as f32)
    }

    fn vocabulary_size(&self) -> usize {
        VOCABULARY_SIZE
    }
}
