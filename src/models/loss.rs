//! The next-token cross-entropy loss of a causal model, for evaluation and for training.

use std::sync::Mutex;

use super::import::Origin;
use super::model::NAME;
use super::{Architecture, Model, Tokens};
use crate::autograd::{PooledBalancingLoss, Tape, Var};
use crate::comm::Group;
use crate::error::{Result, ensure, warn};
use crate::modules::{CrossEntropy, LinearCrossEntropy, LinearCrossEntropyOutputs, setters};
use crate::ops;
use crate::parallel::{StageInput, StageOutput};
use crate::sync::lock;
use crate::tensor::{DType, Tensor};
use crate::train::{Context, FirstCall, Module, Parameter, SharedLossScale};

/// The next-token cross-entropy of a batch, in nats. Add the losses of several batches to get the loss over all of
/// them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Loss {
    /// The sum of the losses of all predicted tokens, with any [label smoothing and z-loss](LossOptions).
    pub sum: f64,
    /// The number of [predicted tokens](Tokens::predicted_count).
    pub tokens: usize,
    /// Each batch's load-balancing loss times its predicted tokens.
    pub(super) balancing_sum: f64,
}

/// How [`Model::learn_with`] makes one loss from those of a micro-batch's tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LossReduction {
    /// Their mean. If gradients accumulate, each micro-batch then counts the same, however few tokens it has.
    #[default]
    Mean,
    /// Their sum over this number, which is the [predicted tokens](Tokens::predicted_count) of all micro-batches of the
    /// update. The gradients then add up to those of one large batch. It is `num_items_in_batch` in `transformers`.
    /// With data parallelism, use [`Self::Sum`] instead.
    MeanOver(usize),
    /// Their sum. [`Averaging::Tokens`](crate::optim::Averaging::Tokens) divides it at the update, by the tokens of all
    /// data-parallel ranks.
    Sum,
}

/// The loss that [`Model::learn_with`] learns from. The default is the mean of the plain cross-entropy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct LossOptions {
    pub(super) reduction: LossReduction,
    pub(super) label_smoothing: f32,
    pub(super) z_loss: f32,
    pub(super) balancing_weight: Option<f64>,
}

impl LossOptions {
    setters! {
        /// How the tokens' losses become one. Default: their mean.
        reduction: LossReduction => reduction;
        /// The share of each target that is [spread over the vocabulary](CrossEntropy::label_smoothing), from 0 to 1.
        /// Default: 0.
        label_smoothing: f32 => label_smoothing;
        /// The coefficient of the [squared log-sum-exp](CrossEntropy::z_loss) in each token's loss. Default: 0.
        z_loss: f32 => z_loss;
        /// The coefficient of the [load-balancing loss](Loss::balancing), if the model has experts. Default:
        /// [the model's](super::Architecture::balancing_weight).
        balancing_weight: f64 => balancing_weight;
    }
}

impl From<LossReduction> for LossOptions {
    fn from(reduction: LossReduction) -> Self {
        Self::default().reduction(reduction)
    }
}

/// What the LM head needs for one micro-batch.
struct Objective {
    criterion: LinearCrossEntropy,
    targets: Vec<i32>,
    /// The gradient of each predicted token's loss.
    token_weight: Tensor,
}

/// What a model remembers of its calls of [`Model::learn`], in order to warn only once.
#[derive(Debug, Default)]
pub(super) struct LearningHistory {
    /// The predicted tokens of the last call.
    last_token_count: Mutex<Option<usize>>,
    first_with_unequal_counts: FirstCall,
    first_with_experts: FirstCall,
}

impl Loss {
    /// The loss of `tokens` predicted tokens whose losses add up to `sum`, without a load-balancing loss.
    pub fn new(sum: f64, tokens: usize) -> Self {
        Self { sum, tokens, balancing_sum: 0.0 }
    }

    /// The loss per predicted token. Its exponential is the perplexity.
    pub fn mean(self) -> f64 {
        self.sum / self.tokens as f64
    }

    /// The load-balancing loss of a model with experts, which is `aux_loss` in `transformers`. It is not a part of
    /// [`Self::mean`], and only [`Model::learn`] and [`Model::learn_with`] compute it.
    ///
    /// It pools the tokens of all layers, and equals `experts_per_token` if the load is even.
    pub fn balancing(self) -> f64 {
        self.balancing_sum / self.tokens as f64
    }

    /// The sum of the losses of all ranks of `group`, which must all call it.
    pub fn sum_over(self, group: &Group) -> Result<Self> {
        // The message is JSON, which has no NaN, so the sums travel as their bits.
        let messages = group
            .all_gather_object("the loss", &[self.sum.to_bits(), self.tokens as u64, self.balancing_sum.to_bits()])?;
        let read = |[sum, tokens, balancing_sum]: [u64; 3]| Self {
            sum: f64::from_bits(sum),
            tokens: tokens as usize,
            balancing_sum: f64::from_bits(balancing_sum),
        };
        Ok(messages.into_iter().map(read).fold(Self::default(), |total, loss| total + loss))
    }

    fn from_token_losses(token_losses: &Tensor, targets: &[i32]) -> Result<Self> {
        let tokens = targets.iter().filter(|&&target| target != Tokens::IGNORED_LABEL).count();
        Ok(Self::new(token_losses.to_f32()?.into_iter().map(f64::from).sum(), tokens))
    }
}

impl std::ops::Add for Loss {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sum: self.sum + other.sum,
            tokens: self.tokens + other.tokens,
            balancing_sum: self.balancing_sum + other.balancing_sum,
        }
    }
}

impl LossReduction {
    /// What the sum of the losses of `token_count` tokens is divided by.
    fn divisor(self, token_count: usize) -> Result<usize> {
        match self {
            Self::Mean => {
                ensure!(token_count > 0, Shape, NAME, "no sequence has a second token to predict, or all are masked");
                Ok(token_count)
            }
            Self::MeanOver(total) => {
                ensure!(
                    total >= token_count.max(1),
                    Config,
                    NAME,
                    "the loss is a mean over {total} tokens, but this micro-batch alone predicts {token_count}; count \
                     those of the whole update, which needs at least one"
                );
                Ok(total)
            }
            Self::Sum => Ok(1),
        }
    }
}

impl Architecture {
    /// `cross_entropy` behind this model's LM head.
    pub(super) fn criterion(&self, cross_entropy: CrossEntropy) -> LinearCrossEntropy {
        let criterion = LinearCrossEntropy::new(cross_entropy);
        match self.logit_soft_cap {
            Some(cap) => criterion.soft_cap(cap as f32),
            None => criterion,
        }
    }
}

impl Model {
    /// Computes the plain cross-entropy on `tokens`, without gradients.
    pub fn loss(&self, cx: &Context, tokens: &Tokens) -> Result<Loss> {
        let head = self.head()?;
        let criterion = cx.attempt(NAME, || self.criterion(LossOptions::default()))?;
        let targets = cx.attempt(NAME, || self.checked_targets(tokens))?;
        let token_losses = self.through_all_stages(&Tape::new(cx), tokens, |hidden_states| {
            criterion.loss(cx, head, hidden_states.value(), &targets).map(Var::from)
        })?;
        Loss::from_token_losses(token_losses.value(), &targets)
    }

    /// [`Self::learn_with`] for the [mean](LossReduction::Mean) loss of `tokens`.
    ///
    /// It warns if its gradients add to those of a micro-batch with another number of tokens, since the two then weigh
    /// their tokens differently.
    pub fn learn(&self, cx: &Context, tokens: &Tokens) -> Result<Loss> {
        self.warn_of_unequal_micro_batches(tokens.predicted_count());
        self.learn_with(cx, tokens, LossReduction::Mean)
    }

    /// Runs the forward and the backward pass on `tokens` inside a training step, and returns the loss. `options` may
    /// be just a [`LossReduction`]. The LM head runs [in chunks](LinearCrossEntropy), on the predicted tokens only.
    ///
    /// It adds the gradients of the reduced loss to the parameters' gradients. Each predicted token's loss includes the
    /// [weighted](super::Architecture::balancing_weight) load-balancing loss, if there are experts. If the parameters'
    /// optimiser has [loss scaling](crate::optim::AdamW::loss_scaling), the gradients are multiplied by its scale.
    pub fn learn_with(&self, cx: &Context, tokens: &Tokens, options: impl Into<LossOptions>) -> Result<Loss> {
        self.learn_micro_batches(std::slice::from_ref(cx), std::slice::from_ref(tokens), options)
    }

    /// [`Self::learn_with`] for each of `micro_batches`, in the context with the same index. A pipeline overlaps them
    /// by its schedule. It returns the sum of their losses.
    pub fn learn_micro_batches(
        &self,
        contexts: &[Context],
        micro_batches: &[Tokens],
        options: impl Into<LossOptions>,
    ) -> Result<Loss> {
        let options = options.into();
        let count = micro_batches.len();
        ensure!(
            contexts.len() == count,
            Config,
            NAME,
            "there are {} contexts for {count} micro-batches",
            contexts.len()
        );
        // Every stage checks before any sends, so that all fail alike.
        let mut objectives = Vec::new();
        for (cx, tokens) in contexts.iter().zip(micro_batches) {
            objectives.push(cx.attempt(NAME, || self.objective(cx, tokens, options))?);
        }

        let pipeline = &self.stages.pipeline;
        // The load-balancing loss pools the routers of all layers, so their load goes along with the hidden states.
        let has_experts = self.architecture.experts.is_some();
        let mut total = Loss::default();
        pipeline.learn(
            contexts,
            if has_experts { 3 } else { 1 },
            |StageInput { stage, micro_batch, tape, mut activations }| {
                if let Ok(load) = activations.split_off(activations.len().min(1)).try_into() {
                    tape.note_earlier_load(load, self.architecture.experts_per_token);
                }
                let hidden_states = self.forward_stage(&tape, &micro_batches[micro_batch], stage, activations.pop())?;
                if stage == pipeline.last_stage() {
                    return self.start_backward(&tape, hidden_states, &objectives[micro_batch], options, &mut total);
                }
                let load = tape.load_to_hand_on()?;
                let is_known = has_experts || load[0].shape().elements() == 0;
                ensure!(
                    is_known,
                    Config,
                    NAME,
                    "a block has a router, so in a pipeline the architecture must have experts"
                );
                Ok(StageOutput::Activations(
                    [hidden_states].into_iter().chain(load.into_iter().filter(|_| has_experts)).collect(),
                ))
            },
        )?;
        match contexts.first() {
            Some(cx) if pipeline.group().size() > 1 => cx.attempt(NAME, || total.sum_over(&cx.group(pipeline.group()))),
            _ => Ok(total),
        }
    }

    fn objective(&self, cx: &Context, tokens: &Tokens, options: LossOptions) -> Result<Objective> {
        self.head()?;
        Ok(Objective {
            criterion: self.criterion(options)?,
            targets: self.checked_targets(tokens)?,
            token_weight: self.token_weight(cx, options.reduction.divisor(tokens.predicted_count())?)?,
        })
    }

    /// Runs the LM head forward and backward, and adds its loss to `total`.
    fn start_backward(
        &self,
        tape: &Tape,
        hidden_states: Var,
        objective: &Objective,
        options: LossOptions,
        total: &mut Loss,
    ) -> Result<StageOutput> {
        let Objective { criterion, targets, token_weight } = objective;
        let LinearCrossEntropyOutputs { loss: token_losses, grad_input } =
            criterion.forward_backward(tape.context(), self.head()?, hidden_states.value(), targets, token_weight)?;
        let mut loss = Loss::from_token_losses(&token_losses, targets)?;
        let mut gradients = vec![(hidden_states, grad_input)];
        gradients.extend(self.balance_experts(tape, options, token_weight, &mut loss)?);
        *total = *total + loss;
        Ok(StageOutput::Gradients(gradients))
    }

    /// Adds the load-balancing loss of all routers on `tape` to `loss`, and returns it with its gradient.
    fn balance_experts(
        &self,
        tape: &Tape,
        options: LossOptions,
        token_weight: &Tensor,
        loss: &mut Loss,
    ) -> Result<Option<(Var, Tensor)>> {
        let Some(PooledBalancingLoss { loss: balancing, top_k }) = tape.pooled_balancing_loss()? else {
            return Ok(None);
        };
        if options.balancing_weight.is_none() {
            self.warn_if_transformers_omits_balancing();
        }
        let balancing_weight = options.balancing_weight.unwrap_or(self.architecture.balancing_weight);

        // `transformers` lets the experts' shares of the tokens add up to `top_k`, and a router to one.
        let multiplier = (top_k * loss.tokens) as f64;
        loss.balancing_sum = multiplier * f64::from(balancing.value().to_scalar()?);
        let gradient = ops::scale(token_weight, (multiplier * balancing_weight) as f32)?;
        Ok(Some((balancing, gradient)))
    }

    /// The gradient of each predicted token's loss, as an f32 scalar.
    fn token_weight(&self, cx: &Context, divisor: usize) -> Result<Tensor> {
        let weight = Tensor::full(cx.device(), &[], DType::F32, 1.0 / divisor as f32)?;
        match SharedLossScale::of(NAME, &self.parameters())? {
            Some(loss_scale) => ops::multiply(&weight, &loss_scale),
            None => Ok(weight),
        }
    }

    /// What each token predicts. Labels are checked on the host, like ids, so that the error can name them.
    fn checked_targets(&self, tokens: &Tokens) -> Result<Vec<i32>> {
        let classes = self.architecture.vocabulary_size;
        let ignored = Tokens::IGNORED_LABEL;
        for &label in tokens.labels.iter().flatten() {
            let is_valid = label == ignored || usize::try_from(label).is_ok_and(|label| label < classes);
            ensure!(is_valid, Data, NAME, "the label {label} is out of range; use 0..{classes}, or {ignored} for none");
        }
        Ok(tokens.targets())
    }

    fn criterion(&self, options: LossOptions) -> Result<LinearCrossEntropy> {
        if let Some(weight) = options.balancing_weight {
            ensure!(
                weight.is_finite() && weight >= 0.0,
                Config,
                NAME,
                "the balancing weight is {weight}; use 0 or more"
            );
        }
        let cross_entropy = CrossEntropy::new()
            .ignore_index(Tokens::IGNORED_LABEL)
            .label_smoothing(options.label_smoothing)
            .z_loss(options.z_loss);
        let criterion = self.architecture.criterion(cross_entropy).chunk_bytes(self.options.head_chunk_bytes);
        criterion.check()?;
        Ok(criterion)
    }

    fn warn_of_unequal_micro_batches(&self, token_count: usize) {
        let history = &self.learning_history;
        let Some(last_count) = lock(&history.last_token_count).replace(token_count) else { return };
        if last_count == token_count || !self.is_first_rank() {
            return;
        }
        let is_accumulating = self.parameters().iter().any(Parameter::has_gradient);
        if is_accumulating && history.first_with_unequal_counts.take() {
            warn(
                NAME,
                format_args!(
                    "learn gives micro-batches of {last_count} and {token_count} predicted tokens the same weight; to \
                     weigh them by their tokens, call learn_with and LossReduction::MeanOver"
                ),
            );
        }
    }

    /// `transformers` adds the load-balancing loss only if the config sets `output_router_logits`.
    pub(super) fn balancing_weight_in_transformers(&self) -> f64 {
        let is_added = |origin: &Origin| origin.config.get("output_router_logits").is_some_and(|value| value == true);
        if self.origin.as_ref().is_none_or(is_added) { self.architecture.balancing_weight } else { 0.0 }
    }

    fn warn_if_transformers_omits_balancing(&self) {
        let is_first_call = self.learning_history.first_with_experts.take();
        let is_omitted = self.balancing_weight_in_transformers() < self.architecture.balancing_weight;
        if is_omitted && is_first_call && self.is_first_rank() {
            warn(
                NAME,
                "learning includes the load-balancing loss, which transformers adds only if output_router_logits is \
                 true; set that in the config, or set router_aux_loss_coef to 0",
            );
        }
    }
}
