//! The next-token cross-entropy of a batch, and the options that say how it is computed.

use super::Tokens;
use super::model::NAME;
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::modules::setters;
use crate::tensor::Tensor;
#[cfg(doc)]
use {super::Model, crate::modules::CrossEntropy};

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

    pub(super) fn from_token_losses(token_losses: &Tensor, targets: &[i32]) -> Result<Self> {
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
    pub(super) fn divisor(self, token_count: usize) -> Result<usize> {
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
