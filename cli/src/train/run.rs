//! One rank's training, from its first step or from a checkpoint.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use ottava::checkpoint::{Checkpoint, Stored, UserState};
use ottava::comm::Reduction;
use ottava::fp8::{Health, TensorHealth};
use ottava::optim::{Averaging, LossScaling};
use ottava::prelude::*;
use serde_json::{Map, Value};

use super::Train;
use super::model::Model;
use super::progress::Progress;
use super::text::Text;
use crate::flags::Numerics;
use crate::output::log;

const SETTINGS: &str = "train/settings";
const DATA_POSITION: &str = "train/data";
/// The loss is a sum over tokens, so its gradient starts near one and needs less than a mean's.
const FIRST_LOSS_SCALE: f32 = 256.0;

/// What all ranks share.
pub struct Plan<'a> {
    pub flags: &'a Train,
    pub text: Text,
    pub numerics: Numerics,
    pub seed: u64,
    pub banner: String,
}

pub struct Outcome {
    /// The steps that a checkpoint had made.
    pub resumed: usize,
    pub losses: Vec<f32>,
    pub seconds: f64,
    pub skipped_updates: u64,
    pub peak_memory: usize,
    /// Of the last step.
    pub health: Vec<TensorHealth>,
    pub sample: Vec<u8>,
}

/// [`Model::learn`] on this rank's windows, as a graph takes it.
type Learn = Box<dyn Fn(&Context, &[Tensor]) -> ottava::Result<Vec<Tensor>>>;

pub struct Run<'a> {
    plan: &'a Plan<'a>,
    mesh: &'a Mesh,
    replicas: Group,
    model: Arc<Model>,
    learn: Learn,
    graph: Option<Graph<'a>>,
    optimizer: AdamW,
    autocast: Autocast,
    random: fastrand::Rng,
}

impl<'a> Run<'a> {
    pub fn new(plan: &'a Plan<'a>, mesh: &'a Mesh, parallel: &Parallel) -> Result<Self> {
        let Plan { flags, numerics, seed, .. } = plan;
        let device = mesh.device();
        let replicas = mesh.group("data")?;
        let scope = Scope::new(device, *seed).with_dtype(numerics.dtype).with_f32_gradients(true);
        let model = Arc::new(flags.architecture.build(scope, parallel, flags.recompute.into())?);
        let (matrices, vectors): (Vec<_>, Vec<_>) =
            model.parameters().into_iter().partition(|parameter| parameter.shape().len() > 1);
        let groups = [(matrices, 0.1), (vectors, 0.0)]
            .map(|(parameters, decay)| ParameterGroup::new(&parameters).betas(0.9, 0.95).weight_decay(decay));
        let mut optimizer = AdamW::new(groups)?.clipping(flags.clip)?.data_parallel(replicas.clone());
        if numerics.dtype == DType::F16 {
            optimizer = optimizer.loss_scaling(LossScaling::default().initial(FIRST_LOSS_SCALE))?;
        }
        let autocast = Autocast::new(device, numerics.recipe)?.data_parallel(replicas.clone());
        let batch =
            Batch::default().sequence_length(flags.seq_len).first_sample(replicas.shard(flags.batch_size).start);
        let learner = Arc::clone(&model);
        let work = move |cx: &Context, inputs: &[Tensor]| {
            Ok(vec![learner.learn(&cx.with_batch(batch.clone()), &inputs[0], &inputs[1], &inputs[2])?])
        };
        let graph = flags.graph.then(|| Graph::training(&autocast, Arc::clone(&model), work.clone()));
        let learn = Box::new(work);
        let random = fastrand::Rng::with_seed(*seed);
        Ok(Self { plan, mesh, replicas, model, learn, graph, optimizer, autocast, random })
    }

    pub fn train(mut self) -> Result<Outcome> {
        let Plan { flags, text, numerics, banner, .. } = self.plan;
        let device = self.mesh.device();
        self.resume()?;
        flags.save.iter().try_for_each(|folder| self.checkpoint().prepare(folder)).context("--save")?;
        let resumed = self.autocast.steps() as usize;
        let health = Health::default();
        let progress =
            (self.mesh.rank() == 0).then(|| Progress::start(&self.model, banner, resumed..flags.steps)).transpose()?;

        let start = Instant::now();
        let mut losses = Vec::new();
        for step in resumed + 1..=flags.steps {
            let loss = self.step(step, (flags.health && step == flags.steps).then_some(&health))?;
            let was_skipped = self.optimizer.was_skipped()?;
            progress.as_ref().inspect(|progress| progress.show(step, loss, was_skipped));
            losses.push(loss);
            if !loss.is_finite() {
                break;
            }
            if step < flags.steps && flags.save_every.is_some_and(|steps| step.is_multiple_of(steps)) {
                self.save()?;
            }
        }
        let seconds = start.elapsed().as_secs_f64();
        let peak_memory = device.memory().peak;
        drop(progress);
        if losses.last().is_none_or(|loss| loss.is_finite()) {
            self.save()?;
        }
        let cx = Context::inference(device, numerics.recipe)?;
        let prompt = flags.prompt.as_ref().map_or_else(|| text.opening(), String::as_bytes);
        let sample = self.model.sample(&cx, prompt, flags.sample_length, flags.seq_len, &mut self.random)?;
        let skipped_updates = self.optimizer.skipped_updates()?;
        let health = health.take_across(self.mesh)?;
        Ok(Outcome { resumed, losses, seconds, skipped_updates, peak_memory, health, sample })
    }

    /// The mean loss over all ranks' windows.
    fn step(&mut self, number: usize, health: Option<&Health>) -> Result<f32> {
        let Plan { flags, text, .. } = self.plan;
        let device = self.mesh.device();
        let own = self.replicas.shard(flags.batch_size);
        let (ids, targets) = text.batch(device, &mut self.random, flags.seq_len, flags.batch_size, own)?;
        let tokens = ids.shape().elements() as u64;
        let inputs = [ids, targets, self.optimizer.loss_scale()];
        let outputs = match (health, &mut self.graph) {
            (Some(health), _) => self.autocast.step(&self.model, |cx| (self.learn)(&cx.monitored(health), &inputs)),
            (None, Some(graph)) => graph.run(&inputs),
            (None, None) => self.autocast.step(&self.model, |cx| (self.learn)(cx, &inputs)),
        }?;
        let total = self.replicas.all_reduce(&outputs[0], Reduction::Sum)?;
        // Dividing only now, in f32, keeps the gradients of 16-bit activations from underflowing.
        self.optimizer.step_with(flags.learning_rate_at(number), Averaging::Tokens(tokens))?;
        Ok(total.wait()?.to_scalar()? / (flags.seq_len * flags.batch_size) as f32)
    }

    fn checkpoint(&mut self) -> Checkpoint<'_> {
        let checkpoint = Checkpoint::new(&self.model).optimizer(&mut self.optimizer).autocast(&self.autocast);
        checkpoint.mesh(self.mesh).max_file_bytes(self.plan.flags.files.bytes())
    }

    fn save(&mut self) -> Result<()> {
        let Some(folder) = &self.plan.flags.save else { return Ok(()) };
        let settings = Value::from(self.plan.settings()).to_string();
        let own =
            UserState::default().global(SETTINGS, settings).global(DATA_POSITION, self.random.get_seed().to_le_bytes());
        self.checkpoint().save(folder, &own).context("--save")
    }

    fn resume(&mut self) -> Result<()> {
        let Some(folder) = &self.plan.flags.resume else { return Ok(()) };
        let stored = Stored::open(folder, self.mesh).context("--resume")?;
        if let Some(settings) = stored.global(SETTINGS)? {
            self.compare_settings(&serde_json::from_slice(&settings).context("--resume: its settings are damaged")?)?;
        }
        let loaded = self.checkpoint().load_from(&stored).context("--resume")?;
        let done = self.autocast.steps();
        let steps = self.plan.flags.steps;
        ensure!(done <= steps as u64, "--steps is {steps}, but the checkpoint has made {done}; it counts those too");
        if let Some(position) = loaded.global(DATA_POSITION) {
            self.random
                .seed(u64::from_le_bytes(position.try_into().context("--resume: its place in the text is damaged")?));
        }
        if self.mesh.rank() == 0 {
            let fresh = if loaded.missing.is_empty() {
                ""
            } else {
                ". It has only a part of the state, so the rest starts afresh"
            };
            log(format_args!("Resuming {} after step {done}{fresh}", folder.display()));
        }
        Ok(())
    }

    /// The weights' shapes would not show another number of heads.
    fn compare_settings(&self, saved: &Map<String, Value>) -> Result<()> {
        let sizes = self.plan.flags.architecture.sizes();
        for (flag, now) in self.plan.settings() {
            let Some(then) = saved.get(&flag).filter(|then| **then != now) else { continue };
            ensure!(
                sizes.iter().all(|size| size.0 != flag),
                "--resume: the checkpoint has --{flag} {then}, but this run has {now}"
            );
            if self.mesh.rank() == 0 {
                log(format_args!("Note: --{flag} was {then} in the checkpoint, and is now {now}"));
            }
        }
        Ok(())
    }
}
