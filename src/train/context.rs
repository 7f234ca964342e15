//! The value that carries precision, training mode and the random stream to a module.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::offloaded_activations::ActivationOffload;
use super::parameter::PartialSumsQueue;
use super::{Batch, DeferredWgrads, ImportanceLog, Step, Timings};
use crate::comm::Group;
use crate::device::Device;
use crate::error::{Error, Result, error};
use crate::fp8::{AmaxLog, Fp8Attention, Health, Recipe, ScalingState};
use crate::kernels::random::{Key, PhiloxState};
use crate::sync::lock;
use crate::tensor::{Offload, Tensor};

/// How modules run on one micro-batch. It comes from a [`Step`], or from [`Context::inference`]. Cloning is cheap.
#[derive(Clone)]
pub struct Context {
    /// Its handle carries the request for batch invariance.
    device: Device,
    recipe: Option<Recipe>,
    batch: Arc<Batch>,
    /// Absent in inference.
    micro_batch: Option<Arc<MicroBatch>>,
    is_training: bool,
    /// See [`Self::recasting_borrowed_weights`].
    recasts_borrowed_weights: bool,
    timings: Option<Timings>,
    health: Option<Health>,
    /// Present during [`calibrate`](super::calibrate), for linears to record their inputs' amaxes in.
    calibration: Option<Arc<AmaxLog>>,
    /// Present while q4 is calibrated, for linears to record their inputs in.
    importance: Option<Arc<ImportanceLog>>,
    /// Present within [`Self::batching_partial_sums`].
    partial_sums: Option<Arc<PartialSumsQueue>>,
    /// See [`Self::offloading`].
    activation_offload: Option<Arc<ActivationOffload>>,
    /// Present in a backward pass whose wgrad GEMMs are put off.
    deferred_wgrads: Option<DeferredWgrads>,
    /// Whether the forward pass is a recomputation, which its backward pass follows at once.
    is_replay: bool,
}

/// What all the contexts of one micro-batch share.
struct MicroBatch {
    step: Step,
    rng_state: Mutex<RngState>,
}

/// What decides a micro-batch's next random numbers, together with each module's key.
#[derive(Clone)]
struct RngState {
    /// The number of finished steps, on the device.
    step_counter: Tensor,
    /// Counted from one in each step, or another framework's seed. Without one there is no dropout.
    micro_batch_number: Option<u64>,
    /// How often each module, known by its key, has asked for random numbers in this micro-batch.
    call_counts: HashMap<Key, u64>,
}

/// All that a forward pass takes from its context, apart from the step. It is what recomputation needs.
#[derive(Clone)]
pub(super) struct ContextSnapshot {
    recipe: Option<Recipe>,
    batch: Arc<Batch>,
    is_training: bool,
    is_batch_invariant: bool,
    rng_state: RngState,
}

impl Context {
    /// Runs modules in `recipe`, or in their own dtype if that is `None`, without dropout. Nothing is saved or changed.
    pub fn inference(device: &Device, recipe: impl Into<Option<Recipe>>) -> Result<Self> {
        Self::plain(device.with_batch_invariance(false)).with_recipe(recipe)
    }

    pub(super) fn training(step: Step, micro_batch_number: Option<u64>, recipe: Option<Recipe>, batch: Batch) -> Self {
        let device = step.device().clone();
        let rng_state =
            RngState { step_counter: step.counter().clone(), micro_batch_number, call_counts: HashMap::new() };
        let micro_batch = Some(Arc::new(MicroBatch { step, rng_state: Mutex::new(rng_state) }));
        Self { recipe, batch: Arc::new(batch), micro_batch, is_training: true, ..Self::plain(device) }
    }

    /// For inference without a recipe.
    fn plain(device: Device) -> Self {
        Self {
            device,
            recipe: None,
            batch: Arc::default(),
            micro_batch: None,
            is_training: false,
            recasts_borrowed_weights: false,
            timings: None,
            health: None,
            calibration: None,
            importance: None,
            partial_sums: None,
            activation_offload: None,
            deferred_wgrads: None,
            is_replay: false,
        }
    }

    /// This context under another recipe, or none, for a part of a model. Backward follows its forward's recipe.
    pub fn with_recipe(&self, recipe: impl Into<Option<Recipe>>) -> Result<Self> {
        let recipe = recipe.into().map(Recipe::check).transpose()?;
        // Calibration measures inputs, which a producer under a recipe would already have cast.
        let recipe = if self.calibration.is_some() { None } else { recipe };
        Ok(Self { recipe, ..self.clone() })
    }

    /// This context for the attention between `projections`. It stays out of FP8 if they are all kept out.
    pub(crate) fn for_attention_between<'a>(&self, mut projections: impl Iterator<Item = &'a ScalingState>) -> Self {
        let mut recipe = self.recipe;
        if projections.all(ScalingState::is_kept_out_of_fp8) {
            recipe = recipe.map(|recipe| recipe.with_fp8_attention(Fp8Attention::Off));
        }
        Self { recipe, ..self.clone() }
    }

    /// This context with another description of the batch.
    #[must_use]
    pub fn with_batch(&self, batch: Batch) -> Self {
        Self { batch: Arc::new(batch), ..self.clone() }
    }

    /// This context without dropout, and without effect on scales. In a step, backward still works.
    #[must_use]
    pub fn evaluating(&self) -> Self {
        Self { is_training: false, ..self.clone() }
    }

    /// This context with answers that do not depend on the batch: a sequence's outputs have the same bits alone, in any
    /// batch, by prompt or token by token, and in the forward pass of a training step without dropout.
    ///
    /// Delayed and current scaling then cast as [block scaling](Recipe::Block) does, in their own format. NVFP4 casts
    /// as MXFP4 does, and attention stays out of FP8. It fails if cuBLASLt is [pinned](Device::pin_gemm). For
    /// training, see [`Autocast::batch_invariant`](super::Autocast::batch_invariant).
    ///
    /// ```
    /// # use ottava::prelude::*;
    /// # let device = Device::cpu()?;
    /// let linear = Linear::builder(300, 16).build(Scope::new(&device, 0))?;
    /// let batch = ops::random_normal(&device, &[20, 300], DType::F32, 0)?;
    /// let cx = Context::inference(&device, Recipe::current(Format::E4M3))?.batch_invariant()?;
    /// let (together, _) = linear.forward(&cx, &batch)?;
    /// let (alone, _) = linear.forward(&cx, &ops::narrow(&batch, 0, 0..1)?)?;
    /// assert_eq!(alone.to_f32()?, together.to_f32()?[..16]);
    /// # Ok::<(), ottava::Error>(())
    /// ```
    pub fn batch_invariant(&self) -> Result<Self> {
        self.device.check_batch_invariance()?;
        Ok(Self { device: self.device.with_batch_invariance(true), ..self.clone() })
    }

    /// Whether it is [batch-invariant](Self::batch_invariant).
    pub fn is_batch_invariant(&self) -> bool {
        self.device.is_batch_invariant()
    }

    /// This context with no FP8 cast of a [borrowed](super::Parameter::borrow_values) weight saved for backward, which
    /// casts it again to the same bytes. Casts that waited for backward would undo the sharding of parameters.
    #[must_use]
    pub fn recasting_borrowed_weights(&self) -> Self {
        Self { recasts_borrowed_weights: true, ..self.clone() }
    }

    pub(crate) fn recasts_borrowed_weights(&self) -> bool {
        self.recasts_borrowed_weights
    }

    /// This context with what modules save on a [tape](crate::autograd::Tape) moved to host memory until their backward
    /// pass. The device keeps what the last two have saved. Call it once for each micro-batch.
    #[must_use]
    pub fn offloading(&self, offload: &Offload) -> Self {
        Self { activation_offload: Some(Arc::new(ActivationOffload::new(offload))), ..self.clone() }
    }

    /// This context for a part of the micro-batch whose backward pass runs on its own, as a pipeline stage's does.
    pub(crate) fn with_own_offload_order(&self) -> Self {
        self.activation_offload().map_or_else(|| self.clone(), |activations| self.offloading(&activations.offload))
    }

    pub(super) fn activation_offload(&self) -> Option<&ActivationOffload> {
        self.activation_offload.as_deref()
    }

    /// This context with nothing offloaded, for a pass whose saved values are dropped at once.
    pub(crate) fn without_offloading(&self) -> Self {
        Self { activation_offload: None, ..self.clone() }
    }

    /// This context with the wgrad GEMMs of its backward passes left in `deferred`.
    pub(crate) fn deferring_wgrads(&self, deferred: &DeferredWgrads) -> Self {
        Self { deferred_wgrads: Some(deferred.clone()), ..self.clone() }
    }

    pub(super) fn deferred_wgrads(&self) -> Option<&DeferredWgrads> {
        self.deferred_wgrads.as_ref()
    }

    /// Whether the forward pass is a recomputation, which its backward pass follows at once.
    pub(crate) fn is_replay(&self) -> bool {
        self.is_replay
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
        Self { calibration: Some(Arc::clone(log)), recipe: None, ..self }
    }

    pub(crate) fn measuring_importance(self, log: &Arc<ImportanceLog>) -> Self {
        Self { importance: Some(Arc::clone(log)), ..self }
    }

    pub(crate) fn importance_log(&self) -> Option<&ImportanceLog> {
        self.importance.as_deref()
    }

    pub(crate) fn calibration(&self) -> Option<&AmaxLog> {
        self.calibration.as_deref()
    }

    /// Runs a backward pass, and then adds up the gradients of all its biases and norms in one launch. If such calls
    /// are nested, the outermost does that.
    pub(crate) fn batching_partial_sums<T>(&self, backward: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        // A CPU has no launches to save.
        if self.partial_sums.is_some() || !self.device.is_gpu() {
            return backward(self);
        }
        let queue = Arc::new(PartialSumsQueue::open());
        let result = backward(&Self { partial_sums: Some(Arc::clone(&queue)), ..self.clone() })?;
        queue.close().inspect_err(|error| self.fail_step(error))?;
        Ok(result)
    }

    pub(super) fn partial_sums_queue(&self) -> Option<&PartialSumsQueue> {
        self.partial_sums.as_deref()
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
        self.is_training
    }

    /// Whether a forward pass saves what its backward needs.
    pub fn saves(&self) -> bool {
        self.micro_batch.is_some()
    }

    /// Runs a module's `work` once, if the step is still open. If `work` fails, so does the step; nothing is retried.
    pub fn attempt<T>(&self, operation: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // This is compiled once for each caller, so all that does not depend on `T` is in the two functions below.
        let start = self.begin_attempt(operation)?;
        let result = work();
        self.end_attempt(operation, start, result.as_ref().err())?;
        result
    }

    /// Fails unless the step is open. In a timed context it waits for the device, and returns the time.
    fn begin_attempt(&self, operation: &str) -> Result<Option<Instant>> {
        if let Some(micro_batch) = &self.micro_batch {
            micro_batch.step.check_open(operation)?;
        }
        if self.timings.is_none() {
            return Ok(None);
        }
        self.synchronize_or_fail_step()?;
        Ok(Some(Instant::now()))
    }

    /// Fails the step if the work gave an `error`. Otherwise a timed context waits for the device, and records the
    /// time.
    fn end_attempt(&self, operation: &str, start: Option<Instant>, error: Option<&Error>) -> Result<()> {
        if let Some(error) = error {
            self.fail_step(error);
        } else if let (Some(timings), Some(start)) = (&self.timings, start) {
            self.synchronize_or_fail_step()?;
            timings.add(operation, start.elapsed());
        }
        Ok(())
    }

    fn synchronize_or_fail_step(&self) -> Result<()> {
        self.device.synchronize().inspect_err(|error| self.fail_step(error))
    }

    /// Does nothing in inference, which has no step.
    fn fail_step(&self, error: &Error) {
        if let Some(micro_batch) = &self.micro_batch {
            micro_batch.step.fail(error);
        }
    }

    /// `group`, with calls that only match those of the same step on the other ranks. Under batch invariance, its sums
    /// go in rank order on every transport.
    pub fn group(&self, group: &Group) -> Group {
        let step = self.micro_batch.as_ref().map_or(0, |micro_batch| micro_batch.step.attempt());
        group.in_step(step).summing_in_rank_order(self.is_batch_invariant())
    }

    /// The step, which a backward pass needs.
    pub(crate) fn step(&self, operation: &str) -> Result<&Step> {
        match &self.micro_batch {
            Some(micro_batch) => Ok(&micro_batch.step),
            None => Err(error!(State, operation, "backward needs a context from a step, not one for inference")),
        }
    }

    /// Unwraps what a forward pass saved for backward. It fails if either pass is for inference.
    pub(crate) fn unwrap_saved<T>(&self, operation: &str, saved: Option<T>) -> Result<T> {
        self.step(operation)?;
        saved.ok_or_else(|| {
            error!(State, operation, "the forward pass ran for inference and saved nothing; run it in a step")
        })
    }

    /// The step, unless this context is for inference or evaluation.
    pub(super) fn training_step(&self) -> Option<&Step> {
        self.training_micro_batch().map(|micro_batch| &micro_batch.step)
    }

    fn training_micro_batch(&self) -> Option<&MicroBatch> {
        if self.is_training { self.micro_batch.as_deref() } else { None }
    }

    /// Where casts record their amaxes for delayed scaling, if this context trains.
    pub(crate) fn amax_log(&self) -> Option<Arc<AmaxLog>> {
        self.training_step().map(Step::amax_log)
    }

    /// The Philox state for the next random numbers of the module with `key`, if this context trains.
    pub(crate) fn next_philox_state(&self, key: Key) -> Option<PhiloxState> {
        let micro_batch = self.training_micro_batch()?;
        let rng_state = &mut *lock(&micro_batch.rng_state);
        let micro_batch_number = rng_state.micro_batch_number?;
        micro_batch.step.record_dropout(key);
        let call_count = rng_state.call_counts.entry(key).or_default();
        *call_count += 1;
        // The slices of one batch differ by their samples instead.
        let micro_batch_number = if self.batch.is_slice { 1 } else { micro_batch_number };
        let key = key.with(micro_batch_number).with(*call_count);
        Some(PhiloxState { key, step: rng_state.step_counter.clone() })
    }

    /// The present state of a step's context, or `None` in inference.
    pub(super) fn snapshot(&self) -> Option<ContextSnapshot> {
        let rng_state = lock(&self.micro_batch.as_ref()?.rng_state).clone();
        Some(ContextSnapshot {
            recipe: self.recipe,
            batch: Arc::clone(&self.batch),
            is_training: self.is_training,
            is_batch_invariant: self.is_batch_invariant(),
            rng_state,
        })
    }

    /// A context in this one's step, with the state of `snapshot`. Its random numbers do not advance this one's.
    pub(super) fn rewound_to(&self, operation: &str, snapshot: ContextSnapshot) -> Result<Self> {
        let ContextSnapshot { recipe, batch, is_training, is_batch_invariant, rng_state } = snapshot;
        let device = self.device.with_batch_invariance(is_batch_invariant);
        let micro_batch = MicroBatch { step: self.step(operation)?.clone(), rng_state: Mutex::new(rng_state) };
        let micro_batch = Some(Arc::new(micro_batch));
        Ok(Self { device, recipe, batch, is_training, micro_batch, is_replay: true, ..self.without_offloading() })
    }

    /// The context for the backward pass of what ran in `forward`: that one's recipe and batch, in this one's step.
    pub(crate) fn for_backward_of(&self, forward: &Self) -> Self {
        Self {
            micro_batch: self.micro_batch.clone(),
            is_training: self.is_training && forward.is_training,
            timings: self.timings.clone().or_else(|| forward.timings.clone()),
            health: self.health.clone().or_else(|| forward.health.clone()),
            partial_sums: self.partial_sums.clone(),
            deferred_wgrads: self.deferred_wgrads.clone(),
            ..forward.clone()
        }
    }

    /// This context with the encoder output as its sequence.
    pub(crate) fn for_encoder(&self) -> Self {
        self.with_batch(Batch { sequence_length: self.batch.encoder_length, ..Batch::clone(&self.batch) })
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({}, {:?}, training: {})", self.device, self.recipe, self.is_training)
    }
}
