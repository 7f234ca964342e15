//! Training steps, which end whole or not at all.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::parameter::ReducedGradients;
use super::{Batch, Context, Module, Parameter, Visitor};
use crate::comm::Group;
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};
use crate::fp8::{AmaxLog, Recipe};
use crate::kernels::random;
use crate::sync::{lock, unique_id};
use crate::tensor::Tensor;

/// Runs training steps under one recipe, and counts them for dropout. Cloning shares the count.
#[derive(Clone)]
pub struct Autocast {
    recipe: Option<Recipe>,
    device: Device,
    replicas: Group,
    progress: Arc<Mutex<Progress>>,
}

struct Progress {
    /// Steps begun, failed ones included.
    attempts: u64,
    finished: u64,
    /// `finished` on the device.
    counter: Tensor,
}

impl Autocast {
    /// Linears will cast their operands by `recipe`, or keep their own dtype if that is `None`.
    pub fn new(device: &Device, recipe: impl Into<Option<Recipe>>) -> Result<Self> {
        let progress = Progress { attempts: 0, finished: 0, counter: random::step_counter(device, 0)? };
        Ok(Self {
            recipe: recipe.into().map(Recipe::check).transpose()?,
            device: device.clone(),
            replicas: Group::default(),
            progress: Arc::new(Mutex::new(progress)),
        })
    }

    /// Goes on from the same step under another recipe, or none.
    pub fn with_recipe(&self, recipe: impl Into<Option<Recipe>>) -> Result<Self> {
        Ok(Self { recipe: recipe.into().map(Recipe::check).transpose()?, ..self.clone() })
    }

    /// Makes the data-parallel ranks of `group` share their amax histories, and finish each step together or not at all.
    #[must_use]
    pub fn data_parallel(self, group: Group) -> Self {
        Self { replicas: group, ..self }
    }

    /// The FP8 recipe, if there is one.
    pub fn recipe(&self) -> Option<Recipe> {
        self.recipe
    }

    /// The steps that have finished.
    pub fn steps(&self) -> u64 {
        lock(&self.progress).finished
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn replicas(&self) -> &Group {
        &self.replicas
    }

    pub(super) fn counter(&self) -> Tensor {
        lock(&self.progress).counter.clone()
    }

    /// Goes on after `steps` steps, which `counter` holds too. An open step can no longer finish.
    pub(crate) fn restore(&self, steps: u64, counter: Tensor) {
        let mut progress = lock(&self.progress);
        *progress = Progress { attempts: progress.attempts + 1, finished: steps, counter };
    }

    /// Starts a step. An earlier one that is still open can no longer finish.
    pub fn begin(&self) -> Step {
        let mut progress = lock(&self.progress);
        progress.attempts += 1;
        Step(Arc::new(Inner {
            id: unique_id(),
            autocast: self.clone(),
            attempt: progress.attempts,
            counter: progress.counter.clone(),
            amaxes: Arc::default(),
            record: Mutex::default(),
        }))
    }

    /// One step of one micro-batch: [`Self::begin`], `work` with the default [`Batch`], and [`Step::finish`].
    pub fn step<T>(&self, model: &(impl Module + ?Sized), work: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
        let step = self.begin();
        let cx = step.context(Batch::default());
        let result = cx.attempt("step", || work(&cx));
        let finished = step.finish(model);
        result.and_then(|value| finished.map(|()| value))
    }
}

/// A training step of any number of micro-batches. It is owned and cheap to clone, so a callback can hold it.
///
/// A step that fails or is dropped leaves weights, scales and the random position as they were. Optimisers refuse the
/// gradients that it touched until they are cleared.
#[derive(Clone)]
#[must_use]
pub struct Step(Arc<Inner>);

struct Inner {
    id: u64,
    autocast: Autocast,
    attempt: u64,
    counter: Tensor,
    amaxes: Arc<AmaxLog>,
    record: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    micro_batches: u64,
    ended: bool,
    failure: Option<Error>,
    used: HashMap<u64, Parameter>,
}

impl Step {
    /// The context of the next micro-batch.
    pub fn context(&self, batch: Batch) -> Context {
        let mut record = lock(&self.0.record);
        record.micro_batches += 1;
        Context::training(self.clone(), record.micro_batches, self.0.autocast.recipe, batch)
    }

    /// Sums the gradients that ranks computed in parts, and updates every delayed scale.
    ///
    /// `model` must visit every module that ran. If the step failed on any rank of its groups, it fails on all.
    pub fn finish(&self, model: &(impl Module + ?Sized)) -> Result<()> {
        let open = self.check_open("finish");
        let (over, used) = {
            let mut record = lock(&self.0.record);
            // After a failed collective the other ranks know, and will not come to agree.
            let known = matches!(record.failure, Some(Error::Communication(_)));
            (std::mem::replace(&mut record.ended, true) || known, std::mem::take(&mut record.used))
        };
        if over {
            return open;
        }
        let visitor = Visitor::of(model);
        let groups: Vec<_> = visitor.groups().iter().map(|group| group.in_step(self.0.attempt)).collect();
        let local = open.and_then(|()| self.check_reached(&visitor, &used));
        let replicas = self.0.autocast.replicas.in_step(self.0.attempt);
        Group::all_agree(&Group::distinct(groups.iter().chain([&replicas])), "finish", local)?;

        let gradients = ReducedGradients::all_reduce(&visitor.parameters, &groups, self.id())?;
        let scales = self.0.amaxes.updates(self.device(), self.0.attempt, &replicas, &visitor.scaling_states)?;
        let counter = random::next_step(self.device(), &self.0.counter)?;

        // Nothing below can fail.
        gradients.commit();
        for parameter in used.values() {
            parameter.mark_step_finished(self.id());
        }
        scales.commit();
        let mut progress = lock(&self.0.autocast.progress);
        (progress.finished, progress.counter) = (progress.finished.wrapping_add(1), counter);
        Ok(())
    }

    fn check_reached(&self, visitor: &Visitor, used: &HashMap<u64, Parameter>) -> Result<()> {
        let missed = used.values().filter(|parameter| !visitor.has_seen(parameter.id())).map(Parameter::path).min();
        ensure!(
            missed.is_none(),
            State,
            "finish",
            "{} was used in this step, but the model does not visit it",
            missed.unwrap_or_default()
        );
        self.0.amaxes.check_reached(|id| visitor.has_seen(id))
    }

    pub(super) fn check_open(&self, operation: &str) -> Result<()> {
        let newest = lock(&self.0.autocast.progress).attempts == self.0.attempt;
        let record = lock(&self.0.record);
        if let Some(cause) = &record.failure {
            return Err(error!(State, operation, "this step has failed, so begin another: {cause}"));
        }
        ensure!(!record.ended, State, operation, "this step has ended; begin another");
        ensure!(newest, State, operation, "a newer step has begun; finish each step before the next");
        Ok(())
    }

    pub(super) fn fail(&self, cause: &Error) {
        lock(&self.0.record).failure.get_or_insert_with(|| cause.clone());
    }

    pub(super) fn record_use(&self, parameter: &Parameter) {
        lock(&self.0.record).used.entry(parameter.id()).or_insert_with(|| parameter.clone());
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(super) fn attempt(&self) -> u64 {
        self.0.attempt
    }

    pub(super) fn device(&self) -> &Device {
        &self.0.autocast.device
    }

    pub(super) fn counter(&self) -> &Tensor {
        &self.0.counter
    }

    pub(crate) fn amax_log(&self) -> Arc<AmaxLog> {
        Arc::clone(&self.0.amaxes)
    }
}

impl fmt::Debug for Autocast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Autocast")
            .field("device", &self.device)
            .field("recipe", &self.recipe)
            .field("steps", &self.steps())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("autocast", &self.0.autocast).finish_non_exhaustive()
    }
}
