//! The value that carries precision, training mode and the random stream to a module.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::{Batch, Step, Timings};
use crate::comm::{Group, Parallel};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::fp8::{AmaxLog, Health, Recipe};
use crate::kernels::random::{Draw, Key};
use crate::sync::lock;
use crate::tensor::Tensor;

/// How modules run on one micro-batch. It comes from a [`Step`], or from [`Context::inference`]. Cloning is cheap.
#[derive(Clone)]
pub struct Context {
    device: Device,
    recipe: Option<Recipe>,
    batch: Arc<Batch>,
    micro_batch: Option<Arc<MicroBatch>>,
    training: bool,
    timings: Option<Timings>,
    health: Option<Health>,
    calibration: Option<Arc<AmaxLog>>,
}

struct MicroBatch {
    step: Step,
    draws: Mutex<Draws>,
}

/// What decides a micro-batch's next random numbers.
#[derive(Clone)]
struct Draws {
    /// The step's.
    counter: Tensor,
    micro_batch: u64,
    /// How often each module has drawn.
    calls: HashMap<Key, u64>,
}

/// All that a forward pass takes from its context, but the step.
pub(super) struct Position {
    recipe: Option<Recipe>,
    batch: Arc<Batch>,
    training: bool,
    draws: Draws,
}

impl Context {
    /// Runs modules in `recipe`, or in their own dtype if that is `None`, without dropout. Nothing is saved or changed.
    pub fn inference(device: &Device, recipe: impl Into<Option<Recipe>>) -> Result<Self> {
        Self {
            device: device.clone(),
            recipe: None,
            batch: Arc::default(),
            micro_batch: None,
            training: false,
            timings: None,
            health: None,
            calibration: None,
        }
        .with_recipe(recipe)
    }

    pub(super) fn training(step: Step, number: u64, recipe: Option<Recipe>, batch: Batch) -> Self {
        let device = step.device().clone();
        let draws = Mutex::new(Draws { counter: step.counter().clone(), micro_batch: number, calls: HashMap::new() });
        let micro_batch = Some(Arc::new(MicroBatch { step, draws }));
        Self {
            device,
            recipe,
            batch: Arc::new(batch),
            micro_batch,
            training: true,
            timings: None,
            health: None,
            calibration: None,
        }
    }

    /// This context under another recipe, or none, for a part of a model. Backward follows its forward's recipe.
    pub fn with_recipe(&self, recipe: impl Into<Option<Recipe>>) -> Result<Self> {
        let recipe = recipe.into().map(Recipe::check).transpose()?;
        // Calibration measures inputs, which a producer under a recipe would already have cast.
        Ok(Self { recipe: recipe.filter(|_| self.calibration.is_none()), ..self.clone() })
    }

    /// This context with another description of the batch.
    #[must_use]
    pub fn with_batch(&self, batch: Batch) -> Self {
        Self { batch: Arc::new(batch), ..self.clone() }
    }

    /// This context without dropout, and without effect on scales. In a step, backward still works.
    #[must_use]
    pub fn evaluating(&self) -> Self {
        Self { training: false, ..self.clone() }
    }

    /// This context with each module's time added to `timings`. The host then waits for the device around each.
    #[must_use]
    pub fn timed(&self, timings: &Timings) -> Self {
        Self { timings: Some(timings.clone()), ..self.clone() }
    }

    /// This context with each FP8 cast counted in `health`. Results stay the same, but the host waits for each count.
    #[must_use]
    pub fn monitored(&self, health: &Health) -> Self {
        Self { health: Some(health.clone()), ..self.clone() }
    }

    pub(crate) fn health(&self) -> Option<&Health> {
        self.health.as_ref()
    }

    pub(super) fn calibrating(self, log: &Arc<AmaxLog>) -> Self {
        Self { calibration: Some(Arc::clone(log)), ..self }
    }

    pub(crate) fn calibration(&self) -> Option<&AmaxLog> {
        self.calibration.as_deref()
    }

    /// Where modules run.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The FP8 recipe, if there is one.
    pub fn recipe(&self) -> Option<Recipe> {
        self.recipe
    }

    /// The micro-batch.
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// Whether dropout is on and amaxes are recorded.
    pub fn is_training(&self) -> bool {
        self.training
    }

    /// Whether a forward pass keeps what its backward needs.
    pub fn saves(&self) -> bool {
        self.micro_batch.is_some()
    }

    /// Runs a module's `work` if the step is still open, and fails the step if `work` fails.
    pub fn attempt<T>(&self, operation: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let work = || match &self.timings {
            Some(timings) => timings.measure(&self.device, operation, work),
            None => work(),
        };
        let Some(micro_batch) = &self.micro_batch else { return work() };
        micro_batch.step.check_open(operation)?;
        work().inspect_err(|cause| micro_batch.step.fail(cause))
    }

    /// `group`, with calls that only match those of the same step on the other ranks.
    pub fn group(&self, group: &Group) -> Group {
        group.in_step(self.micro_batch.as_ref().map_or(0, |micro_batch| micro_batch.step.attempt()))
    }

    pub(crate) fn step(&self, operation: &str) -> Result<&Step> {
        let micro_batch = self.micro_batch.as_ref();
        Ok(&micro_batch
            .ok_or_else(|| error!(State, operation, "backward needs a context from a step, not one for inference"))?
            .step)
    }

    /// Opens what a forward pass saved, for a backward pass in this context.
    pub(crate) fn restore<T>(&self, operation: &str, saved: Option<T>) -> Result<T> {
        self.step(operation)?;
        saved.ok_or_else(|| {
            error!(State, operation, "the forward pass ran for inference and saved nothing; run it in a step")
        })
    }

    pub(crate) fn training_step(&self) -> Option<&Step> {
        self.micro_batch.as_ref().filter(|_| self.training).map(|micro_batch| &micro_batch.step)
    }

    pub(crate) fn amax_log(&self) -> Option<Arc<AmaxLog>> {
        self.training_step().map(Step::amax_log)
    }

    /// The next random numbers of the module with `key`, if this context trains.
    pub(crate) fn draw(&self, key: Key) -> Option<Draw> {
        let micro_batch = self.micro_batch.as_ref().filter(|_| self.training)?;
        let Draws { counter, micro_batch, calls } = &mut *lock(&micro_batch.draws);
        let call = calls.entry(key).or_default();
        *call += 1;
        Some(Draw { key: key.with(*micro_batch).with(*call), step: counter.clone() })
    }

    /// Where a step's context stands now.
    pub(super) fn position(&self) -> Option<Position> {
        let draws = lock(&self.micro_batch.as_ref()?.draws).clone();
        Some(Position { recipe: self.recipe, batch: Arc::clone(&self.batch), training: self.training, draws })
    }

    /// A context in this one's step that stands at `position`. What it draws leaves this one's draws alone.
    pub(super) fn returning_to(&self, operation: &str, position: Position) -> Result<Self> {
        let Position { recipe, batch, training, draws } = position;
        let micro_batch = Some(Arc::new(MicroBatch { step: self.step(operation)?.clone(), draws: Mutex::new(draws) }));
        Ok(Self { recipe, batch, training, micro_batch, ..self.clone() })
    }

    /// This context with the encoder output as its sequence.
    pub(crate) fn for_encoder(&self) -> Self {
        self.with_batch(Batch { sequence_length: self.batch.encoder_length, ..Batch::clone(&self.batch) })
    }

    /// The length of what the tensor-parallel ranks hold together, of which this one holds `local` positions.
    pub(crate) fn gathered_length(&self, operation: &str, parallel: &Parallel, local: usize) -> Result<usize> {
        let known = self.batch.sequence_length.map(|whole| parallel.context().shard(whole).len());
        self.joined_length(operation, parallel.group(), known, local)
    }

    /// The length of the whole sequence, of which this context-parallel rank works on `gathered` positions.
    pub(crate) fn whole_length(&self, operation: &str, parallel: &Parallel, gathered: usize) -> Result<usize> {
        self.joined_length(operation, parallel.context(), self.batch.sequence_length, gathered)
    }

    fn joined_length(&self, operation: &str, group: &Group, known: Option<usize>, local: usize) -> Result<usize> {
        if let Some(whole) = known {
            let rank = group.rank();
            let share = group.shard(whole).len();
            ensure!(
                local == share,
                Shape,
                operation,
                "the shape has a sequence of {local}; rank {rank}'s share of the batch's {whole} is {share}"
            );
            return Ok(whole);
        }
        let messages = self.group(group).exchange("the sequence's length", &(local as u64).to_le_bytes())?;
        let lengths: Vec<_> =
            messages.into_iter().map(|bytes| bytes.try_into().map_or(0, u64::from_le_bytes) as usize).collect();
        let whole = lengths.iter().fold(0usize, |sum, &length| sum.saturating_add(length));
        let shares = group.lengths(whole);
        ensure!(
            lengths == shares,
            Shape,
            operation,
            "the ranks hold sequences of {lengths:?}; comm::split divides {whole} as {shares:?}"
        );
        Ok(whole)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({}, {:?}, training: {})", self.device, self.recipe, self.training)
    }
}
