//! The ways to stretch a rotary position embedding over a longer context than the model was first trained on.
//!
//! Each divides the frequency of every pair of channels by a factor of its own. The formulas are those of
//! `transformers`.

use std::f64::consts::TAU;
use std::sync::Arc;

/// How a rotary embedding is stretched over a longer context. See also [`LongRope`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Not at all.
    #[default]
    None,
    /// Every pair turns slower by this factor.
    Linear(f64),
    /// As in Llama 3: slow pairs turn slower by `factor`, fast ones as before, and those between by a blend.
    Llama3 {
        /// For the slow pairs.
        factor: f64,
        /// A pair is slow if it makes fewer turns than this within the original context.
        low_frequency_factor: f64,
        /// It is fast if it makes more than this.
        high_frequency_factor: f64,
        /// The context that the model was first trained on.
        original_positions: usize,
    },
    /// Dynamic NTK scaling: the base grows with the batch's [longest sequence](crate::train::Batch::longest_sequence),
    /// once that passes the original context.
    Dynamic {
        /// How fast the base grows.
        factor: f64,
        /// The context that the model was first trained on.
        original_positions: usize,
    },
    /// YaRN.
    Yarn(Yarn),
}

/// The settings of YaRN. Slow pairs turn slower by a factor, fast ones as before, and those between by a blend.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Yarn {
    factor: f64,
    original_positions: usize,
    beta_fast: f64,
    beta_slow: f64,
    truncates: bool,
    attention_factor: f64,
}

/// The settings of LongRoPE, which gives each pair of channels a factor of its own.
///
/// It is no [`RopeScaling`], because a [`Rope`](super::Rope) is `Copy` and cannot hold lists.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct LongRope {
    short_factors: Arc<[f64]>,
    long_factors: Arc<[f64]>,
    original_positions: usize,
    attention_factor: f64,
}

/// One pair of channels of an unscaled rotary embedding.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub index: usize,
    /// The number of pairs that rotate.
    pub count: usize,
    pub base: f64,
    /// Its frequency.
    pub turns_per_position: f64,
}

fn is_positive(number: f64) -> bool {
    number.is_finite() && number > 0.0
}

impl RopeScaling {
    pub(super) fn is_valid(self) -> bool {
        match self {
            Self::None => true,
            Self::Linear(factor) => factor > 0.0,
            Self::Llama3 { factor, low_frequency_factor: low, high_frequency_factor: high, .. } => {
                factor > 0.0 && 0.0 < low && low < high
            }
            Self::Dynamic { factor, original_positions } => is_positive(factor) && original_positions > 0,
            Self::Yarn(Yarn { factor, original_positions, beta_fast, beta_slow, attention_factor, .. }) => {
                let are_positive = [factor, beta_fast, beta_slow, attention_factor].into_iter().all(is_positive);
                are_positive && beta_slow <= beta_fast && original_positions > 0
            }
        }
    }

    /// The scaled frequency of `pair`. Only dynamic scaling reads the length of the `longest_sequence`.
    pub(super) fn turns_per_position(self, pair: Pair, longest_sequence: usize) -> f64 {
        let turns = pair.turns_per_position;
        let blend = |factor: f64, unscaled_share: f64| turns * (unscaled_share + (1.0 - unscaled_share) / factor);
        match self {
            Self::None => turns,
            Self::Linear(factor) => turns / factor,
            Self::Llama3 { factor, low_frequency_factor: low, high_frequency_factor: high, original_positions } => {
                blend(factor, ((turns * original_positions as f64 - low) / (high - low)).clamp(0.0, 1.0))
            }
            Self::Dynamic { factor, original_positions } => {
                let excess = longest_sequence.saturating_sub(original_positions) as f64 / original_positions as f64;
                // The base grows so that the last pair slows by this factor, and the first not at all.
                let last_pair_factor = 1.0 + factor * excess;
                turns / last_pair_factor.powf(pair.index as f64 / (pair.count - 1).max(1) as f64)
            }
            Self::Yarn(yarn) => blend(yarn.factor, 1.0 - yarn.scaled_share(pair)),
        }
    }

    /// The length past which the frequencies depend on the longest sequence, if they ever do.
    pub(super) fn switch_length(self) -> Option<usize> {
        if let Self::Dynamic { original_positions, .. } = self { Some(original_positions) } else { None }
    }

    /// What the rotated channels are multiplied by.
    pub(super) fn attention_factor(self) -> f64 {
        match self {
            Self::Yarn(yarn) => yarn.attention_factor,
            _ => 1.0,
        }
    }
}

impl Yarn {
    /// Stretches a context of `original_positions` by `factor`.
    pub fn new(factor: f64, original_positions: usize) -> Self {
        let attention_factor = Self::mscale(factor, 1.0);
        Self { factor, original_positions, beta_fast: 32.0, beta_slow: 1.0, truncates: true, attention_factor }
    }

    /// A pair is fast if it makes more turns than this within the original context. Default: 32.
    pub fn beta_fast(self, beta_fast: f64) -> Self {
        Self { beta_fast, ..self }
    }

    /// A pair is slow if it makes fewer turns than this within the original context. Default: 1.
    pub fn beta_slow(self, beta_slow: f64) -> Self {
        Self { beta_slow, ..self }
    }

    /// Whether the blend starts and ends at a whole pair. Default: yes.
    pub fn truncate(self, truncates: bool) -> Self {
        Self { truncates, ..self }
    }

    /// What the rotated channels of queries and keys are multiplied by. Default: `1 + 0.1 ln(factor)`.
    pub fn attention_factor(self, attention_factor: f64) -> Self {
        Self { attention_factor, ..self }
    }

    /// The attention factor that the paper proposes, with its logarithm weighted by `weight`.
    pub(crate) fn mscale(factor: f64, weight: f64) -> f64 {
        1.0 + 0.1 * weight * factor.max(1.0).ln()
    }

    /// Zero for a fast pair, one for a slow pair, and linear in the index between them.
    fn scaled_share(self, pair: Pair) -> f64 {
        let index_of_pair_making =
            |turns: f64| pair.count as f64 * (self.original_positions as f64 / (turns * TAU)).ln() / pair.base.ln();
        let mut last_fast = index_of_pair_making(self.beta_fast);
        let mut first_slow = index_of_pair_making(self.beta_slow);
        if self.truncates {
            last_fast = last_fast.floor();
            first_slow = first_slow.ceil();
        }
        last_fast = last_fast.max(0.0);
        // The published code limits it to the last channel, and not to the last pair.
        first_slow = first_slow.min(2.0 * pair.count as f64 - 1.0);

        let width = if first_slow == last_fast { 0.001 } else { first_slow - last_fast };
        ((pair.index as f64 - last_fast) / width).clamp(0.0, 1.0)
    }
}

impl LongRope {
    /// Each pair turns slower by its entry of `long_factors` if the batch's
    /// [longest sequence](crate::train::Batch::longest_sequence) passes `original_positions`, and otherwise by its
    /// entry of `short_factors`.
    pub fn new(short_factors: &[f64], long_factors: &[f64], original_positions: usize) -> Self {
        Self {
            short_factors: short_factors.into(),
            long_factors: long_factors.into(),
            original_positions,
            attention_factor: 1.0,
        }
    }

    /// What the rotated channels of queries and keys are multiplied by. Default: 1.
    pub fn attention_factor(self, attention_factor: f64) -> Self {
        Self { attention_factor, ..self }
    }

    pub(super) fn is_valid_for(&self, pairs: usize) -> bool {
        let fits = |factors: &[f64]| factors.len() == pairs && factors.iter().copied().all(is_positive);
        fits(&self.short_factors) && fits(&self.long_factors) && is_positive(self.attention_factor)
    }

    /// The length past which the long factors apply.
    pub(super) fn switch_length(&self) -> usize {
        self.original_positions
    }

    pub(super) fn factors(&self, longest_sequence: usize) -> &[f64] {
        if longest_sequence > self.original_positions { &self.long_factors } else { &self.short_factors }
    }

    pub(super) fn magnitude(&self) -> f64 {
        self.attention_factor
    }
}
