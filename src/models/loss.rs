//! The next-token cross-entropy loss of a causal model, for evaluation and for training.

use super::model::NAME;
use super::{Architecture, Model, Tokens};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::modules::CrossEntropy;
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Context, Layer};

/// The target of a sequence's last token, which has no next token to predict.
const IGNORE_INDEX: i32 = -1;
/// Logits are large, so evaluation computes them for this many tokens at a time.
const TOKENS_PER_CHUNK: usize = 512;

/// The next-token cross-entropy of a batch, in nats. Add the losses of several batches to get the loss over all of
/// them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Loss {
    /// The sum of the losses of all predicted tokens.
    pub sum: f64,
    /// The number of predicted tokens, which are all but the first of each sequence.
    pub tokens: usize,
}

impl Loss {
    /// The loss per predicted token. Its exponential is the perplexity.
    pub fn mean(self) -> f64 {
        self.sum / self.tokens as f64
    }

    fn from_token_losses(token_losses: &Tensor, targets: &[i32]) -> Result<Self> {
        let tokens = targets.iter().filter(|&&target| target != IGNORE_INDEX).count();
        Ok(Self { sum: token_losses.to_f32()?.into_iter().map(f64::from).sum(), tokens })
    }
}

impl std::ops::Add for Loss {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sum: self.sum + other.sum, tokens: self.tokens + other.tokens }
    }
}

/// For each token, the id of the next one in its sequence.
fn next_token_targets(tokens: &Tokens) -> Vec<i32> {
    let mut targets = Vec::with_capacity(tokens.ids.len());
    for rows in tokens.rows() {
        if let [_first, following @ ..] = &tokens.ids[rows] {
            targets.extend(following.iter().map(|&id| id as i32));
            targets.push(IGNORE_INDEX);
        }
    }
    targets
}

impl Model {
    /// Computes the loss on `tokens`, without gradients.
    pub fn loss(&self, cx: &Context, tokens: &Tokens) -> Result<Loss> {
        let head = self.head()?;
        let head_cx = cx.with_recipe(None)?;
        let cross_entropy = self.cross_entropy();
        let (hidden_states, _) = self.hidden_states(cx, tokens)?;

        let mut total = Loss::default();
        for (chunk, targets) in next_token_targets(tokens).chunks(TOKENS_PER_CHUNK).enumerate() {
            let first_row = chunk * TOKENS_PER_CHUNK;
            let rows = first_row..first_row + targets.len();
            let (logits, _) = head.forward(&head_cx, &ops::narrow(&hidden_states, 0, rows)?)?;
            let device_targets = Tensor::from_slice(cx.device(), &[targets.len()], targets)?;
            let (outputs, _) = cross_entropy.forward(cx, &logits, &device_targets)?;
            total = total + Loss::from_token_losses(&outputs.loss, targets)?;
        }
        Ok(total)
    }

    /// Runs the forward and the backward pass on `tokens` inside a training step, and returns the loss.
    ///
    /// It adds the gradients of the mean loss to the parameters' gradients, and those of any
    /// [load-balancing loss](Architecture::balancing_weight).
    pub fn learn(&self, cx: &Context, tokens: &Tokens) -> Result<Loss> {
        let targets = next_token_targets(tokens);
        cx.attempt(NAME, || {
            let has_target = targets.iter().any(|&target| target != IGNORE_INDEX);
            ensure!(has_target, Shape, NAME, "no sequence has a second token to predict");
            self.head()
        })?;

        let cross_entropy = self.cross_entropy();
        let (logits, model_saved) = self.forward_sharded(cx, tokens)?;
        let device_targets = Tensor::from_slice(cx.device(), &[targets.len()], &targets)?;
        let (outputs, loss_saved) = cross_entropy.forward(cx, &logits, &device_targets)?;
        // Only `loss_saved` holds them from here on, so they are freed before the layers' backward runs.
        drop(logits);
        drop(device_targets);
        let loss = Loss::from_token_losses(&outputs.loss, &targets)?;

        let grad_loss = Tensor::full(cx.device(), &[targets.len()], DType::F32, 1.0 / loss.tokens as f32)?;
        let grad_balancing_loss = self.grad_balancing_loss(cx.device())?;
        let grad_logits = cross_entropy.backward(cx, loss_saved, &grad_loss, None)?;
        self.backward_sharded(cx, model_saved, grad_logits, grad_balancing_loss)?;
        Ok(loss)
    }

    fn cross_entropy(&self) -> CrossEntropy {
        CrossEntropy::new()
            .ignore_index(IGNORE_INDEX)
            .vocabulary_parallel(self.vocabulary_group.clone(), self.architecture.vocabulary_size)
    }

    /// The coefficient of each layer's load-balancing loss in the total loss, if the layers have experts.
    fn grad_balancing_loss(&self, device: &Device) -> Result<Option<Tensor>> {
        let Architecture { experts, experts_per_token, balancing_weight, layers, .. } = self.architecture;
        if experts.is_none() {
            return Ok(None);
        }
        let coefficient = balancing_weight * experts_per_token as f64 / layers as f64;
        Ok(Some(Tensor::full(device, &[], DType::F32, coefficient as f32)?))
    }
}
