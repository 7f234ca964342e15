//! The limits on an [`Architecture`]'s sizes, and the options that exclude each other.

use super::architecture::NAME;
use super::{Architecture, NormPlacement, Positions, RopeType};
use crate::error::{Result, ensure};

/// The limit on widths and head counts. It is far above those of any model, so that only a mistyped size is refused.
const MAX_WIDTH: usize = 1 << 24;

impl Architecture {
    /// Checks each size against its limit, but not against the other sizes. Errors start with `name`.
    pub(super) fn check_sizes(&self, name: &str) -> Result<()> {
        let layers = self.layers;
        let limit = Self::MAX_LAYERS;
        ensure!((1..=limit).contains(&layers), Config, name, "there are {layers} layers; use 1 to {limit}");
        let rows = self.vocabulary_size.max(self.token_types);
        ensure!(i32::try_from(rows).is_ok(), Config, name, "a table has {rows} rows; the limit is {}", i32::MAX);
        for (field, size) in [
            ("hidden_size", Some(self.hidden_size)),
            ("intermediate_size", self.intermediate_size),
            ("heads", Some(self.heads)),
            ("kv_heads", self.kv_heads),
            ("head_size", self.head_size),
            ("embedding_size", self.embedding_size),
            ("position_offset", Some(self.position_offset)),
            ("kv_rank", self.kv_rank),
            ("query_rank", self.query_rank),
            ("plain_channels", Some(self.plain_channels)),
            ("rope_channels", self.rope_channels),
            ("value_channels", self.value_channels),
            ("expert_size", self.expert_size),
            ("shared_experts", Some(self.shared_experts)),
            ("shared_expert_size", self.shared_expert_size),
        ] {
            let size = size.unwrap_or(0);
            ensure!(size <= MAX_WIDTH, Config, name, "{field} is {size}; the limit is {MAX_WIDTH}");
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        self.check_sizes(NAME)?;
        let layers = self.layers;
        let listed = self.layer_types.as_ref().map_or(layers, Vec::len);
        ensure!(listed == layers, Config, NAME, "layer_types lists {listed} layers, but there are {layers}");
        ensure!(
            self.max_tokens() > 0,
            Config,
            NAME,
            "max_positions is {}, which leaves no position for a token",
            self.max_positions
        );
        let weight = self.balancing_weight;
        ensure!((0.0..1e30).contains(&weight), Config, NAME, "balancing_weight is {weight}; use zero or more");
        for (field, value) in [
            ("logit_soft_cap", self.logit_soft_cap),
            ("score_scalar", self.score_scalar.map(|scalar| scalar as f64)),
            ("expert_layer_period", Some(self.expert_layer_period as f64)),
            ("full_attention_period", self.full_attention_period.map(|period| period as f64)),
        ] {
            let value = value.unwrap_or(1.0);
            ensure!((1e-30..1e30).contains(&value), Config, NAME, "{field} is {value}; use a positive number");
        }
        let numbers_from_offset = self.positions == Positions::Learned && self.positions_after_padding.is_none();
        ensure!(
            self.position_offset == 0 || numbers_from_offset,
            Config,
            NAME,
            "position_offset needs learned positions, without positions_after_padding"
        );
        let has_attention_norms = matches!(self.norm_placement, NormPlacement::Before | NormPlacement::Around);
        ensure!(
            self.first_attention_norm || has_attention_norms,
            Config,
            NAME,
            "first_attention_norm can be left out only where attention has a norm of its own before it"
        );
        if self.kv_rank.is_some() {
            self.check_latent_attention()?;
        }
        Ok(())
    }

    fn check_latent_attention(&self) -> Result<()> {
        for (field, is_set) in [
            ("kv_heads", self.kv_heads.is_some_and(|kv_heads| kv_heads != self.heads)),
            ("head_size", self.head_size.is_some()),
            ("rope_fraction", self.rope_fraction != 1.0),
            ("a proj_bias other than qkv_bias", self.proj_bias != self.qkv_bias),
            ("qk_norm", self.qk_norm),
            ("attention_sinks", self.attention_sinks),
            ("attention_soft_cap", self.attention_soft_cap.is_some()),
            ("learned positions", self.positions != Positions::Rotary),
            ("LongRoPE", self.rope_type == RopeType::LongRope),
        ] {
            ensure!(!is_set, Config, NAME, "latent attention cannot have {field}");
        }
        Ok(())
    }
}
