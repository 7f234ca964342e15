//! The loss of predicting each token from the earlier ones of its sequence.

use super::model::NAME;
use super::{Architecture, Model, Tokens};
use crate::error::{Result, ensure};
use crate::modules::CrossEntropy;
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Context, Layer};

/// The target of a sequence's last token.
const NOTHING: i32 = -1;
/// Logits are large, so evaluation makes them for this many tokens at a time.
const ROWS_AT_A_TIME: usize = 512;

/// Cross-entropy in nats. Add those of several batches to get theirs together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Loss {
    /// Over all predicted tokens.
    pub sum: f64,
    /// How many were predicted: all but each sequence's first.
    pub tokens: usize,
}

impl Loss {
    /// Per predicted token. Its exponential is the perplexity.
    pub fn mean(self) -> f64 {
        self.sum / self.tokens as f64
    }

    fn of(losses: &Tensor, targets: &[i32]) -> Result<Self> {
        let tokens = targets.iter().filter(|&&target| target != NOTHING).count();
        Ok(Self { sum: losses.to_f32()?.into_iter().map(f64::from).sum(), tokens })
    }
}

impl std::ops::Add for Loss {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sum: self.sum + other.sum, tokens: self.tokens + other.tokens }
    }
}

fn targets(tokens: &Tokens) -> Vec<i32> {
    let next = |row: usize, end: usize| if row + 1 < end { tokens.ids[row + 1] as i32 } else { NOTHING };
    tokens.rows().flat_map(|rows| rows.clone().map(move |row| next(row, rows.end))).collect()
}

impl Model {
    fn criterion(&self) -> CrossEntropy {
        CrossEntropy::new()
            .ignore_index(NOTHING)
            .vocabulary_parallel(self.vocabulary.clone(), self.architecture.vocabulary_size)
    }

    /// The loss on `tokens`, without gradients.
    pub fn loss(&self, cx: &Context, tokens: &Tokens) -> Result<Loss> {
        let head = self.head()?;
        let plain = cx.with_recipe(None)?;
        let loss = self.criterion();
        let (hidden, _) = self.hidden_states(cx, tokens)?;
        targets(tokens).chunks(ROWS_AT_A_TIME).enumerate().try_fold(Loss::default(), |total, (chunk, targets)| {
            let first = chunk * ROWS_AT_A_TIME;
            let (logits, _) = head.forward(&plain, &ops::narrow(&hidden, 0, first..first + targets.len())?)?;
            let (outputs, _) =
                loss.forward(cx, &logits, &Tensor::from_slice(cx.device(), &[targets.len()], targets)?)?;
            Ok(total + Loss::of(&outputs.loss, targets)?)
        })
    }

    /// The loss on `tokens`, in a step. It adds the gradients of the mean, and those of any
    /// [balancing loss](Architecture::balancing_weight).
    pub fn learn(&self, cx: &Context, tokens: &Tokens) -> Result<Loss> {
        let targets = targets(tokens);
        let loss = self.criterion();
        cx.attempt(NAME, || {
            ensure!(
                targets.iter().any(|&target| target != NOTHING),
                Shape,
                NAME,
                "no sequence has a second token to predict"
            );
            self.head()
        })?;
        let (logits, saved) = self.forward_sharded(cx, tokens)?;
        let (outputs, of_loss) =
            loss.forward(cx, &logits, &Tensor::from_slice(cx.device(), &[targets.len()], &targets)?)?;
        drop(logits);
        let total = Loss::of(&outputs.loss, &targets)?;
        let weights = Tensor::full(cx.device(), &[targets.len()], DType::F32, 1.0 / total.tokens as f32)?;
        let Architecture { experts, experts_per_token, balancing_weight, layers, .. } = self.architecture;
        let weight = (balancing_weight * experts_per_token as f64 / layers as f64) as f32;
        let of_balance = experts.map(|_| Tensor::full(cx.device(), &[], DType::F32, weight)).transpose()?;
        self.backward_sharded(cx, saved, loss.backward(cx, of_loss, &weights, None)?, of_balance).map(|()| total)
    }
}
