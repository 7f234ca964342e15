//! Passes for another framework, such as PyTorch, which owns the training loop, the gradients and the random stream.

use std::fmt;
use std::sync::Arc;

use super::{Autocast, Batch, Context, Module, Step};
use crate::comm::Group;
use crate::device::Device;
use crate::error::Result;
use crate::fp8::{AmaxLog, Recipe, ScalingState};

/// What stands for a [`Step`] when another framework runs the training: it only collects the amaxes of delayed scaling.
///
/// Each pass gets a context of its own, and fails on its own. A backward pass may belong to another `ExternalStep` than
/// its forward pass. After it, [take](super::Parameter::take_gradient) the gradients. Cloning shares the amaxes.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let linear = Linear::builder(32, 64).bias(false).build(Scope::new(&device, 0).without_values())?;
/// linear.weight().borrow_values(&ops::random_normal(&device, &[64, 32], DType::F32, 0)?)?;
/// let input = ops::random_normal(&device, &[5, 32], DType::F32, 1)?;
///
/// let step = ottava::train::ExternalStep::new(&device)?;
/// let cx = step.context(Recipe::delayed(Format::Hybrid), Batch::default(), None)?;
/// let (output, saved) = linear.forward(&cx, &input)?;
/// linear.backward(&cx, saved, &output)?;
/// assert!(linear.weight().take_gradient(&cx)?.is_some());
/// step.update_scales(&linear, &Group::default())?;
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone)]
pub struct ExternalStep {
    /// It never begins a step, so none of the passes overtakes another.
    autocast: Autocast,
    amax_log: Arc<AmaxLog>,
}

impl ExternalStep {
    /// One without amaxes.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { autocast: Autocast::new(device, None)?, amax_log: Arc::default() })
    }

    /// The context of one pass. Dropout is off without a `dropout_seed`, and the same seed gives the same masks.
    pub fn context(
        &self,
        recipe: impl Into<Option<Recipe>>,
        batch: Batch,
        dropout_seed: Option<u64>,
    ) -> Result<Context> {
        let step = Step::external(&self.autocast, &self.amax_log);
        Context::training(step, dropout_seed, None, batch).with_recipe(recipe)
    }

    /// `cx` in high precision, measuring each linear's input as [`calibrate`](super::calibrate) does.
    #[must_use]
    pub fn calibrating(&self, cx: &Context) -> Context {
        cx.clone().calibrating(&self.amax_log)
    }

    /// Forgets the amaxes of `state` so far.
    pub fn discard_amaxes(&self, state: &ScalingState) {
        self.amax_log.discard(state);
    }

    /// Adds the amaxes so far to the histories of `model`, and forgets them.
    ///
    /// The data-parallel ranks of `replicas` share their amaxes. They and the model's own ranks must all call it.
    pub fn update_scales(&self, model: &(impl Module + ?Sized), replicas: &Group) -> Result<()> {
        let states = model.scaling_states();
        // These collectives belong to no numbered step.
        let attempt = 0;
        self.amax_log.updates(self.autocast.device(), attempt, replicas, &states)?.commit();
        for state in &states {
            self.discard_amaxes(state);
        }
        Ok(())
    }
}

impl fmt::Debug for ExternalStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ExternalStep({})", self.autocast.device())
    }
}
