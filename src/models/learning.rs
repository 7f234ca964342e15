//! A causal model's passes through its next-token loss, for evaluation and for training.

use std::sync::Mutex;

use super::import::Origin;
use super::model::NAME;
use super::{Architecture, Loss, LossOptions, LossReduction, Model, Tokens};
use crate::autograd::{PooledBalancingLoss, Tape, Var};
use crate::error::{Result, ensure, warn};
use crate::modules::{CrossEntropy, LinearCrossEntropy, LinearCrossEntropyOutputs};
use crate::ops;
use crate::parallel::{StageInput, StageOutput};
use crate::sync::lock;
use crate::tensor::{DType, Tensor};
use crate::train::{Context, FirstCall, Module, Parameter, SharedLossScale};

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
