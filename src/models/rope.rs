//! The rotary embedding that an [`Architecture`] describes, and the context that its scaling gives a model.

use super::architecture::NAME;
use super::{Architecture, Positions, RopeType};
use crate::error::{Result, ensure, error};
use crate::modules::TransformerLayerBuilder;
use crate::ops::{LongRope, Rope, RopeScaling, Yarn};

impl Architecture {
    /// Gives `layer`, which is at `index`, its rotary embedding, if the model has one.
    pub(super) fn with_rope(&self, index: usize, layer: TransformerLayerBuilder) -> Result<TransformerLayerBuilder> {
        if self.positions != Positions::Rotary {
            return Ok(layer);
        }
        let layer = layer.rope(self.rope(index)?.fraction(self.rotated_fraction()?));
        let has_long_rope = self.rope_type == RopeType::LongRope && self.unscaled_base(index).is_none();
        Ok(if has_long_rope { layer.long_rope(self.long_rope()?) } else { layer })
    }

    /// The rotary embedding of the layer at `index`, for channels that are all rotated.
    pub(super) fn rope(&self, index: usize) -> Result<Rope> {
        let rope = match self.unscaled_base(index) {
            Some(base) => Rope::new(base),
            None => Rope::new(self.rope_base).scaling(self.rope_scaling()?),
        };
        Ok(rope.interleaved(self.rope_interleaved))
    }

    /// The base of the layer at `index`, if it has one of its own.
    fn unscaled_base(&self, index: usize) -> Option<f64> {
        self.sliding_rope_base.filter(|_| self.is_sliding(index))
    }

    fn rotated_fraction(&self) -> Result<f64> {
        let Some(channels) = self.rope_channels else { return Ok(self.rope_fraction) };
        let head_dim = self.head_dim();
        ensure!(channels <= head_dim, Config, NAME, "RoPE rotates {channels} channels, but a head has {head_dim}");
        // `Rope` rounds down, so the half keeps the quotient's own rounding from losing a channel.
        Ok(((channels as f64 + 0.5) / head_dim as f64).min(1.0))
    }

    /// What latent attention multiplies its scores by, so that YaRN's `mscale_all_dim` also reaches the channels that
    /// are not rotated.
    pub(super) fn latent_score_factor(&self) -> f64 {
        match self.rope_mscale_all_dim {
            Some(mscale) if self.rope_type != RopeType::Default => {
                Yarn::mscale(self.factor_or_ratio_of_contexts(), mscale).powi(2)
            }
            _ => 1.0,
        }
    }

    /// The positions that RoPE scaling stretches the context to. It is zero if `max_positions` already counts them.
    pub(super) fn stretched_positions(&self) -> usize {
        let original_positions = match self.applied_rope_type() {
            RopeType::Default | RopeType::Llama3 => return 0,
            RopeType::Dynamic => return usize::MAX,
            RopeType::Linear => self.max_positions,
            RopeType::Yarn | RopeType::LongRope => self.original_positions(),
        };
        (self.rope_factor.unwrap_or(0.0) * original_positions as f64) as usize
    }

    /// The length of the longest sequence beyond which RoPE's frequencies change, if they depend on it.
    pub(super) fn rope_switch_length(&self) -> Option<usize> {
        match self.applied_rope_type() {
            RopeType::Dynamic => Some(self.max_positions),
            RopeType::LongRope => Some(self.original_positions()),
            _ => None,
        }
    }

    fn applied_rope_type(&self) -> RopeType {
        if self.positions == Positions::Rotary { self.rope_type } else { RopeType::Default }
    }

    fn original_positions(&self) -> usize {
        self.rope_original_positions.unwrap_or(self.max_positions)
    }

    /// The factor of YaRN and LongRoPE, which may be left to follow from the two contexts.
    fn factor_or_ratio_of_contexts(&self) -> f64 {
        self.rope_factor.unwrap_or(self.max_positions as f64 / self.original_positions() as f64)
    }

    fn require<T>(&self, key: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| error!(Config, NAME, "{:?} RoPE scaling needs its {key}", self.rope_type))
    }

    fn rope_scaling(&self) -> Result<RopeScaling> {
        let factor = || self.require("factor", self.rope_factor);
        Ok(match self.rope_type {
            RopeType::Default | RopeType::LongRope => RopeScaling::None,
            RopeType::Linear => RopeScaling::Linear(factor()?),
            RopeType::Llama3 => RopeScaling::Llama3 {
                factor: factor()?,
                low_frequency_factor: self.require("low_freq_factor", self.rope_low_frequency_factor)?,
                high_frequency_factor: self.require("high_freq_factor", self.rope_high_frequency_factor)?,
                original_positions: self.original_positions(),
            },
            RopeType::Dynamic => RopeScaling::Dynamic { factor: factor()?, original_positions: self.max_positions },
            RopeType::Yarn => RopeScaling::Yarn(self.yarn()),
        })
    }

    fn yarn(&self) -> Yarn {
        // `transformers` takes a zero for a setting that was left out.
        let nonzero = |setting: Option<f64>| setting.filter(|&value| value != 0.0);
        let factor = self.factor_or_ratio_of_contexts();
        let mut yarn = Yarn::new(factor, self.original_positions()).truncate(self.rope_truncate);
        if let Some(turns) = nonzero(self.rope_beta_fast) {
            yarn = yarn.beta_fast(turns);
        }
        if let Some(turns) = nonzero(self.rope_beta_slow) {
            yarn = yarn.beta_slow(turns);
        }
        match (self.rope_attention_factor, nonzero(self.rope_mscale), nonzero(self.rope_mscale_all_dim)) {
            (Some(attention_factor), _, _) => yarn.attention_factor(attention_factor),
            (None, Some(mscale), Some(mscale_all_dim)) => {
                yarn.attention_factor(Yarn::mscale(factor, mscale) / Yarn::mscale(factor, mscale_all_dim))
            }
            _ => yarn,
        }
    }

    fn long_rope(&self) -> Result<LongRope> {
        let short_factors = self.require("short_factor", self.rope_short_factors.as_deref())?;
        let long_factors = self.require("long_factor", self.rope_long_factors.as_deref())?;
        let original_positions = self.original_positions();
        let factor = self.factor_or_ratio_of_contexts().max(1.0);
        let proposed_attention_factor = (1.0 + factor.ln() / (original_positions as f64).ln()).sqrt();
        Ok(LongRope::new(short_factors, long_factors, original_positions)
            .attention_factor(self.rope_attention_factor.unwrap_or(proposed_attention_factor)))
    }
}
