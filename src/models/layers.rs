//! The layers that an [`Architecture`] describes: each one's settings, and whether a `TransformerLayer` can hold them.

use std::sync::Arc;

use super::architecture::NAME;
use super::{Architecture, LayerType, Nonlinearity, NormPlacement};
use crate::blocks::Block;
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::modules::{
    Activation, Experts, MaskType, Norm, NormBuilder, Normalization, QkNorm, Recompute, Scoring, Softmax,
    TransformerLayer, TransformerLayerBuilder, Window,
};
use crate::plan::{Cost, Workload};
use crate::train::Scope;

impl Architecture {
    /// Returns a builder for the layer at `index`, for instance to build one stage of a pipeline. A
    /// [`Model`](super::Model) builds that layer at the path `layers.INDEX`.
    ///
    /// It fails if the layer is no `TransformerLayer`, as in Gemma 2. [`Self::block`] builds any layer.
    pub fn layer(&self, index: usize) -> Result<TransformerLayerBuilder> {
        let builder = self.nearest_transformer_layer(index)?;
        ensure!(
            !self.is_composed(index),
            Config,
            NAME,
            "layer {index} is composed of parts that a TransformerLayer lacks; build it with Architecture::block"
        );
        Ok(builder)
    }

    /// Builds the layer at `index`, with its parameters in `scope`. It is a [`TransformerLayer`] if that can hold it,
    /// and is otherwise composed of [parts](crate::blocks).
    pub fn block(
        &self,
        index: usize,
        scope: Scope,
        parallel: &Parallel,
        recompute: Recompute,
    ) -> Result<Arc<dyn Block>> {
        let layer = self.nearest_transformer_layer(index)?.parallel(parallel.clone());
        if self.is_composed(index) {
            return self.composed_layer(index, &layer, parallel)?.build(&scope, recompute);
        }
        Ok(Arc::new(layer.recompute(recompute).build(scope)?))
    }

    /// The cost of what [`Self::block`] builds.
    pub(super) fn block_cost(&self, index: usize, workload: &Workload, recompute: Recompute) -> Result<Cost> {
        let layer = self.nearest_transformer_layer(index)?;
        if self.is_composed(index) {
            return self.composed_layer(index, &layer, &Parallel::default())?.cost(workload, recompute);
        }
        layer.recompute(recompute).cost(workload)
    }

    fn is_composed(&self, index: usize) -> bool {
        let has_other_norms = self.norm_placement != NormPlacement::Before || !self.has_attention_norm(index);
        let has_other_dropout =
            self.activation_dropout != 0.0 || self.attention_output_dropout.is_some_and(|p| p != self.hidden_dropout);
        let has_shared_expert = self.has_experts(index) && self.shared_expert_width() > 0;
        has_other_norms || has_other_dropout || has_shared_expert || self.kv_rank.is_some()
    }

    /// The layer at `index`, without what a `TransformerLayer` has no option for.
    fn nearest_transformer_layer(&self, index: usize) -> Result<TransformerLayerBuilder> {
        self.check()?;
        ensure!(index < self.layers, Config, NAME, "there is no layer {index}; use 0..{}", self.layers);
        let mut layer = TransformerLayer::builder(self.hidden_size, self.ffn_hidden_size(index), self.heads)
            .gqa_groups(self.kv_heads.unwrap_or(self.heads))
            .fuse_qkv_params(true)
            .qkv_weight_interleaved(self.qkv_interleaved)
            .bias(self.qkv_bias)
            .proj_bias(self.proj_bias)
            .mlp_bias(self.mlp_bias)
            .normalization(self.normalization())
            .epsilon(self.epsilon as f32)
            .zero_centered_gamma(self.zero_centered_gamma)
            .norm_bias(self.norm_bias)
            .activation(self.mlp_activation()?)
            .mask_type(self.mask_type())
            .window(self.window(index)?)
            .softmax_scale(self.softmax_scale(index))
            .softmax(if self.attention_sinks { Softmax::Learnable } else { Softmax::Vanilla })
            .output_layernorm(self.post_norm)
            .residual_post_norm(self.post_norm)
            .parallel_attention_mlp(self.parallel_residual)
            .hidden_dropout(self.hidden_dropout as f32)
            .attention_dropout(self.attention_dropout as f32);
        if let Some(head_dim) = self.head_size {
            layer = layer.kv_channels(head_dim);
        }
        if let Some(cap) = self.attention_soft_cap {
            layer = layer.soft_cap(cap as f32);
        }
        if let Some(experts) = self.layer_experts(index) {
            layer = layer.experts(experts);
        }
        if self.qk_norm {
            let qk_norm = QkNorm::new(Normalization::Rms)
                .epsilon(self.epsilon as f32)
                .zero_centered_gamma(self.zero_centered_gamma)
                .across_heads(self.qk_norm_across_heads)
                .before_rope(true);
            layer = layer.qk_norm(qk_norm);
        }
        self.with_rope(index, layer)
    }

    pub(super) fn normalization(&self) -> Normalization {
        if self.rms_norm { Normalization::Rms } else { Normalization::Layer }
    }

    /// A norm of the hidden states.
    pub(super) fn norm(&self) -> NormBuilder {
        Norm::builder(self.hidden_size)
            .normalization(self.normalization())
            .epsilon(self.epsilon as f32)
            .zero_centered_gamma(self.zero_centered_gamma)
            .norm_bias(self.norm_bias)
    }

    /// False for the one layer whose attention reads the embeddings' norm in place of its own.
    pub(super) fn has_attention_norm(&self, index: usize) -> bool {
        index > 0 || self.first_attention_norm
    }

    pub(super) fn mask_type(&self) -> MaskType {
        if self.causal { MaskType::Causal } else { MaskType::NoMask }
    }

    /// The channels of a query or a key.
    pub(super) fn head_dim(&self) -> usize {
        match self.kv_rank {
            Some(_) => self.plain_channels + self.rope_channels.unwrap_or(0),
            None => self.head_size.unwrap_or(self.hidden_size / self.heads.max(1)),
        }
    }

    pub(super) fn softmax_scale(&self, layer_index: usize) -> f32 {
        let size = self.score_scalar.unwrap_or(self.head_dim()) as f64;
        let mut scale = if self.scales_scores { size.powf(-0.5) } else { 1.0 };
        if self.scales_by_depth {
            scale /= layer_index as f64 + 1.0;
        }
        if self.kv_rank.is_some() {
            scale *= self.latent_score_factor();
        }
        scale as f32
    }

    /// The width of the layer's MLP, or of each of its experts.
    pub(super) fn ffn_hidden_size(&self, index: usize) -> usize {
        if self.has_experts(index) { self.expert_width() } else { self.mlp_width() }
    }

    fn mlp_width(&self) -> usize {
        self.intermediate_size.unwrap_or(self.hidden_size.saturating_mul(4))
    }

    fn expert_width(&self) -> usize {
        self.expert_size.unwrap_or(self.mlp_width())
    }

    /// The width of all shared experts together.
    pub(super) fn shared_expert_width(&self) -> usize {
        self.shared_experts.saturating_mul(self.shared_expert_size.unwrap_or(self.expert_width()))
    }

    fn has_experts(&self, index: usize) -> bool {
        let is_listed_as_dense = self.dense_layers.as_ref().is_some_and(|layers| layers.contains(&index));
        let is_in_turn = index >= self.first_expert_layer && (index + 1).is_multiple_of(self.expert_layer_period);
        self.experts.is_some() && is_in_turn && !is_listed_as_dense
    }

    /// The experts of the layer at `index`, unless it is dense.
    pub(super) fn layer_experts(&self, index: usize) -> Option<Experts> {
        let count = self.experts.filter(|_| self.has_experts(index))?;
        let experts = Experts::new(count, self.experts_per_token)
            .normalize(self.normalizes_routing)
            .scoring(if self.sigmoid_routing { Scoring::Sigmoid } else { Scoring::Softmax })
            .selection_bias(self.selection_bias)
            .scaling_factor(self.routing_scale as f32)
            .router_bias(self.router_bias);
        Some(match self.expert_groups.zip(self.groups_per_token) {
            Some((groups, top_groups)) if groups != top_groups => experts.group_limit(groups, top_groups),
            _ => experts,
        })
    }

    pub(super) fn mlp_activation(&self) -> Result<Activation> {
        if let Some(limit) = self.swiglu_limit {
            let is_swiglu = self.gated && self.activation == Nonlinearity::Silu;
            ensure!(is_swiglu, Config, NAME, "swiglu_limit needs a gated MLP whose activation is silu");
            return Ok(Activation::ClampedSwiGlu { limit: limit as f32, alpha: self.swiglu_alpha as f32, offset: 1.0 });
        }
        let (ungated, gated) = match self.activation {
            Nonlinearity::GeluErf => (Activation::GeluErf, Activation::GeGluErf),
            Nonlinearity::GeluTanh => (Activation::Gelu, Activation::GeGlu),
            Nonlinearity::QuickGelu => (Activation::QGelu, Activation::QGeGlu),
            Nonlinearity::Relu => (Activation::Relu, Activation::ReGlu),
            Nonlinearity::Relu2 => (Activation::SRelu, Activation::SReGlu),
            Nonlinearity::Silu => (Activation::Silu, Activation::SwiGlu),
        };
        Ok(if self.gated { gated } else { ungated })
    }

    /// How many tokens a token sees in a sliding layer on each side that it looks at, itself included.
    fn window_size(&self) -> Option<usize> {
        let size = self.centered_window.map(|width| width / 2 + 1).or(self.sliding_window);
        size.filter(|_| self.uses_sliding_window)
    }

    pub(super) fn is_sliding(&self, index: usize) -> bool {
        if let Some(types) = &self.layer_types {
            return types[index] == LayerType::SlidingAttention;
        }
        let number = if self.starts_with_full_attention { index } else { index + 1 };
        let is_full_in_turn = self.full_attention_period.is_some_and(|period| number.is_multiple_of(period));
        let sliding_layers = self.first_sliding_layer..self.sliding_layers_end.unwrap_or(usize::MAX);
        self.window_size().is_some() && sliding_layers.contains(&index) && !is_full_in_turn
    }

    pub(super) fn window(&self, index: usize) -> Result<Window> {
        if !self.is_sliding(index) {
            return Ok(Window::default());
        }
        let window_size = self.window_size().unwrap_or(0);
        ensure!(
            window_size > 0,
            Config,
            NAME,
            "layer {index} has a sliding window, so sliding_window must be at least 1"
        );

        // `sliding_window` counts the token itself, and `Window` does not.
        let neighbours = Some(window_size - 1);
        Ok(Window { behind: neighbours, ahead: neighbours })
    }
}
