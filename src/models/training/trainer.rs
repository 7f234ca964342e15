//! `Trainer`: the updates of any model whose loss is a sum over tokens.

use std::fmt;

use super::{NAME, TrainerOptions};
use crate::checkpoint::Checkpoint;
use crate::comm::Group;
use crate::error::{Result, ensure, warn};
use crate::fp8::Health;
use crate::models::{Loss, LossOptions};
use crate::optim::{AdamW, Averaging, Schedule};
use crate::parallel::{Offload, ShardLevel};
use crate::tensor::{DType, Tensor};
use crate::train::{Autocast, Batch, Context, FirstCall, Module, Parameter, Step};

/// The training loop. Each update accumulates the gradients of its micro-batches, divides them by the tokens of all
/// data-parallel ranks, clips them, and runs AdamW at the schedule's rate. All ranks must make each call.
///
/// A [`Model`](crate::models::Model) has [`Self::fit`]. Any other module gives its passes to [`Self::update`].
///
/// ```
/// use ottava::models::{Batches, Example, Model, ModelOptions, Trainer, TrainerOptions};
/// use ottava::optim::Schedule;
/// use ottava::prelude::*;
///
/// # let folder = "tests/models/fixtures/llama";
/// let model = Model::load(folder, &Device::auto()?, &ModelOptions::default())?;
/// let examples = vec![Example::new(vec![5, 17, 3]), Example::new(vec![8, 1, 4, 9])];
/// let batches = Batches::new(&examples, 2)?;
///
/// let options = TrainerOptions::new(10, Schedule::cosine(1e-3)).recipe(Recipe::delayed(Format::Hybrid));
/// let mut trainer = Trainer::new(&model, options)?;
/// let before = trainer.evaluate(&batches)?.mean();
/// trainer.fit(&batches, |update| println!("step {}: {:.3}", update.step, update.loss))?;
/// assert!(trainer.evaluate(&batches)?.mean() < before);
/// # Ok::<(), ottava::Error>(())
/// ```
pub struct Trainer<'a, M: ?Sized> {
    model: &'a M,
    pub(super) replicas: Group,
    /// For the passes of a [`Model`](crate::models::Model).
    pub(super) loss_options: LossOptions,
    total_steps: usize,
    schedule: Schedule,
    optimizer: AdamW,
    autocast: Autocast,
    health: Option<Health>,
    activation_offload: Option<Offload>,
    first_accumulation: FirstCall,
}

/// What one update did. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// Its number, counted from one.
    pub step: usize,
    /// The mean loss of its predicted tokens, before the weights changed.
    pub loss: f64,
    /// The tokens that count in that loss.
    pub predicted_tokens: usize,
    /// The schedule's rate.
    pub learning_rate: f32,
    /// The norm of the gradients before clipping.
    pub gradient_norm: f32,
    /// Whether the weights stayed as they were, because a gradient was not finite.
    pub was_skipped: bool,
}

impl<'a, M: Module + ?Sized> Trainer<'a, M> {
    /// Trains those parameters of `model` that are not frozen. Add any adapter first.
    pub fn new(model: &'a M, options: TrainerOptions) -> Result<Self> {
        options.schedule.check()?;
        let optimizer = options.optimizer(model.parameters())?;
        let device = optimizer.parameters()[0].device();
        let autocast = Autocast::new(device, options.recipe)?.data_parallel(options.replicas.clone());
        Ok(Self {
            model,
            autocast: if options.is_batch_invariant { autocast.batch_invariant()? } else { autocast },
            optimizer,
            replicas: options.replicas,
            loss_options: LossOptions::default(),
            total_steps: options.steps,
            schedule: options.schedule,
            health: None,
            activation_offload: options.activation_offload,
            first_accumulation: FirstCall::default(),
        })
    }

    /// What it trains.
    pub fn model(&self) -> &'a M {
        self.model
    }

    /// The updates that have been made, resumed ones included.
    pub fn steps(&self) -> usize {
        self.autocast.steps() as usize
    }

    /// The updates of the whole run.
    pub fn total_steps(&self) -> usize {
        self.total_steps
    }

    /// What runs the steps.
    pub fn autocast(&self) -> &Autocast {
        &self.autocast
    }

    /// What updates the weights.
    pub fn optimizer(&self) -> &AdamW {
        &self.optimizer
    }

    /// Has `health` count the casts of the following updates, or ends that with `None`.
    pub fn monitor(&mut self, health: Option<&Health>) {
        self.health = health.cloned();
    }

    /// All that a resumed run needs to repeat this one bit for bit. With several ranks, add their
    /// [mesh](Checkpoint::mesh).
    ///
    /// It includes frozen weights, unless you [leave them out](Checkpoint::without_frozen).
    pub fn checkpoint(&mut self) -> Checkpoint<'_> {
        Checkpoint::new(self.model).optimizer(&mut self.optimizer).autocast(&self.autocast)
    }

    /// Makes one update from this rank's `micro_batches`, of which it may have none unless
    /// [its gradients are sharded](Self::passes_for).
    ///
    /// `learn` runs the forward and the backward pass of one, and returns its loss. Its last argument is the loss
    /// scale. It must add the gradients of that scale times the **sum** of the tokens' losses.
    pub fn update<B>(
        &mut self,
        micro_batches: impl IntoIterator<Item = B>,
        mut learn: impl FnMut(&Context, B, &Tensor) -> Result<Loss>,
    ) -> Result<Update> {
        let micro_batches: Vec<_> = micro_batches.into_iter().collect();
        self.update_together(micro_batches.len(), |contexts, loss_scale| {
            contexts.iter().zip(micro_batches).try_fold(Loss::default(), |total, (cx, micro_batch)| {
                Ok(total + cx.attempt(NAME, || learn(cx, micro_batch, loss_scale))?)
            })
        })
    }

    /// Like [`Self::update`], but `learn` gets the contexts of all micro-batches at once, as a
    /// [`Pipeline`](crate::parallel::Pipeline) needs them. It returns the sum of their losses, on every stage.
    pub fn update_together(
        &mut self,
        micro_batch_count: usize,
        learn: impl FnOnce(&[Context], &Tensor) -> Result<Loss>,
    ) -> Result<Update> {
        let step = self.autocast.begin();
        let contexts: Vec<_> = (0..micro_batch_count).map(|_| self.context_in(&step)).collect();
        let work = || learn(&contexts, &self.optimizer.loss_scale());
        let loss = match contexts.first() {
            Some(cx) => cx.attempt(NAME, work),
            None => work(),
        };
        drop(contexts);
        // Even after a failure, since that is how the other ranks learn of it.
        let finished = step.finish(self.model);
        if micro_batch_count > 1 && self.first_accumulation.take() {
            warn_of_16_bit_gradients(self.optimizer.parameters());
        }
        self.finish_update(loss.and_then(|loss| finished.map(|()| loss)))
    }

    fn context_in(&self, step: &Step) -> Context {
        let mut cx = step.context(Batch::default());
        if let Some(health) = &self.health {
            cx = cx.monitored(health);
        }
        if let Some(offload) = &self.activation_offload {
            cx = cx.offloading(offload);
        }
        cx
    }

    /// How many passes this rank must run, if it has `micro_batch_count` micro-batches.
    ///
    /// With sharded gradients or weights, the replicas take part in each other's passes. So all must run as many as any
    /// has, and the rest on micro-batches without tokens.
    pub fn passes_for(&self, micro_batch_count: usize) -> Result<usize> {
        let mut parameters = self.optimizer.parameters().iter();
        if !parameters.any(|parameter| parameter.sharding().level() >= ShardLevel::Gradients) {
            return Ok(micro_batch_count);
        }
        Ok(self
            .replicas
            .all_gather_object("the count of micro-batches", &micro_batch_count)?
            .into_iter()
            .max()
            .unwrap_or(0))
    }

    /// Like [`Self::update`], but `run_step` runs one whole step of [`Self::autocast`], as a
    /// [`Graph`](crate::train::Graph) does. It is given the loss scale, and is not [monitored](Self::monitor).
    pub fn update_with(&mut self, run_step: impl FnOnce(&Tensor) -> Result<Loss>) -> Result<Update> {
        let expected_steps = self.steps() + 1;
        let loss = run_step(&self.optimizer.loss_scale()).and_then(|loss| {
            ensure!(self.steps() == expected_steps, State, NAME, "an update must run one step of its autocast");
            Ok(loss)
        });
        self.finish_update(loss)
    }

    /// Runs the optimiser after a step that has given `local_loss`. A failure leaves no gradient behind.
    fn finish_update(&mut self, local_loss: Result<Loss>) -> Result<Update> {
        let update = local_loss.and_then(|local_loss| self.step_optimizer(local_loss));
        if update.is_err() {
            self.optimizer.clear_gradients();
        }
        update
    }

    fn step_optimizer(&mut self, local_loss: Loss) -> Result<Update> {
        let step = self.steps();
        let learning_rate = self.schedule.learning_rate(step, self.total_steps);
        // The optimiser divides by the number of tokens, in f32. Doing so earlier would underflow 16-bit gradients.
        let gradient_norm = self.optimizer.step_with(learning_rate, Averaging::Tokens(local_loss.tokens as u64))?;
        let loss = local_loss.sum_over(&self.replicas)?;
        Ok(Update {
            step,
            loss: loss.mean(),
            predicted_tokens: loss.tokens,
            learning_rate,
            gradient_norm: gradient_norm.to_scalar()?,
            was_skipped: self.optimizer.was_skipped()?,
        })
    }
}

fn warn_of_16_bit_gradients(parameters: &[Parameter]) {
    let has_16_bit_gradient =
        |parameter: &Parameter| parameter.has_gradient() && parameter.gradient_dtype() != DType::F32;
    if parameters.iter().any(has_16_bit_gradient) {
        warn(NAME, "the gradients of micro-batches add up in 16 bits; build the model with f32 gradients");
    }
}

impl<M: ?Sized> fmt::Debug for Trainer<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("total_steps", &self.total_steps)
            .field("schedule", &self.schedule)
            .field("autocast", &self.autocast)
            .finish_non_exhaustive()
    }
}
