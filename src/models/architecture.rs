//! A model's sizes and options, independent of how its family's `config.json` spells them.

use serde::{Deserialize, Deserializer, Serialize};

use crate::kernels::attention::MAX_SEQUENCE_LENGTH;

pub(super) const NAME: &str = "Architecture";

/// The sizes and options of a [`Model`](super::Model). The default is the smallest GPT-2, without dropout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Architecture {
    /// The number of token ids.
    pub vocabulary_size: usize,
    /// The width of the hidden states between layers.
    pub hidden_size: usize,
    /// The width of the token embedding and of the LM head's input. If it differs from the hidden size, a linear
    /// projects between the two at each end, as in OPT-350M. `None` is the hidden size.
    pub embedding_size: Option<usize>,
    /// Whether token embeddings are multiplied by the square root of the hidden size, as in Gemma.
    pub scales_embeddings: bool,
    /// The MLP's FFN hidden size. `None` is four times the hidden size.
    pub intermediate_size: Option<usize>,
    /// The number of transformer layers, at most [`Self::MAX_LAYERS`].
    pub layers: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key/value heads. `None` is one for each query head.
    pub kv_heads: Option<usize>,
    /// The head dimension. `None` is the hidden size over the number of heads.
    pub head_size: Option<usize>,
    /// The rank of the keys' and values' latent. If it is set, attention is [latent](crate::blocks::LatentAttention).
    pub kv_rank: Option<usize>,
    /// The rank of the queries' latent in latent attention. With `None`, one linear makes the queries.
    pub query_rank: Option<usize>,
    /// The channels of a key in latent attention that RoPE does not rotate. `rope_channels` has the others.
    pub plain_channels: usize,
    /// The channels of a value in latent attention. `None` is as many as a key has.
    pub value_channels: Option<usize>,
    /// The number of positions, as in `max_position_embeddings`. See also [`Self::max_tokens`].
    pub max_positions: usize,
    /// The kind of position embedding.
    pub positions: Positions,
    /// The row of the position embedding that the first token uses, which is 2 in OPT. The table has that many more
    /// rows.
    pub position_offset: usize,
    /// The id of the padding token, if positions follow RoBERTa's rule: a padding token's position is this id, and the
    /// other tokens are numbered from this id plus one.
    pub positions_after_padding: Option<u32>,
    /// The id of the padding token, as in `pad_token_id`. Its lookups add nothing to the token embedding's gradient. A
    /// negative id counts from the vocabulary's end. `None` is the id in `positions_after_padding`, if there is one.
    #[serde(deserialize_with = "integer_or_none")]
    pub padding_token: Option<i64>,
    /// The number of token type embeddings, as in BERT, or zero for none.
    pub token_types: usize,
    /// Whether attention is causal and an LM head predicts the next token. Otherwise the model is an encoder, whose
    /// output is its hidden states.
    pub causal: bool,
    /// Whether the LM head shares its weight with the token embedding.
    pub tied_head: bool,
    /// Whether the LM head has a bias.
    pub head_bias: bool,
    /// The [soft cap](crate::ops::soft_cap) of the LM head's logits.
    pub logit_soft_cap: Option<f64>,
    /// Whether norms follow the embeddings and each residual add, as in BERT, instead of preceding each module.
    pub post_norm: bool,
    /// Whether attention and the MLP both read a layer's input, as in GPT-NeoX.
    pub parallel_residual: bool,
    /// Where the norms of attention and of the MLP are, unless `post_norm` is set.
    pub norm_placement: NormPlacement,
    /// Whether a norm follows the embeddings. `None` is as `post_norm`.
    pub embedding_norm: Option<bool>,
    /// Whether the first layer has a norm before attention. ModernBERT's has none.
    pub first_attention_norm: bool,
    /// Whether a norm follows the last layer. With `post_norm`, none does.
    pub final_norm: bool,
    /// Whether the norms are RMSNorm instead of LayerNorm.
    pub rms_norm: bool,
    /// Whether all norms multiply by `1 + gamma`, as in Gemma.
    pub zero_centered_gamma: bool,
    /// Whether LayerNorms have a bias.
    pub norm_bias: bool,
    /// The constant that each norm adds under its square root.
    pub epsilon: f64,
    /// The MLP's activation function.
    pub activation: Nonlinearity,
    /// Whether the activation gates a second projection, as in SwiGLU.
    pub gated: bool,
    /// The limit of a [clamped SwiGLU](crate::modules::Activation::ClampedSwiGlu), as in gpt-oss. `None` is no clamp.
    pub swiglu_limit: Option<f64>,
    /// The steepness of its sigmoid.
    pub swiglu_alpha: f64,
    /// The number of routed experts in a layer. `None` is a dense MLP without a router.
    pub experts: Option<usize>,
    /// How many experts each token is routed to.
    pub experts_per_token: usize,
    /// An expert's FFN hidden size. `None` is `intermediate_size`.
    pub expert_size: Option<usize>,
    /// The index of the first layer that may have experts. The layers without have a dense MLP.
    pub first_expert_layer: usize,
    /// Only a layer whose number, counted from one, is a multiple of this has experts.
    pub expert_layer_period: usize,
    /// The indices of further layers without experts.
    pub dense_layers: Option<Vec<usize>>,
    /// The number of experts that every token goes through.
    pub shared_experts: usize,
    /// The FFN hidden size of each of those. `None` is that of a routed expert.
    pub shared_expert_size: Option<usize>,
    /// Whether a sigmoid gate weighs their output, as in Qwen2-MoE.
    pub gates_shared_expert: bool,
    /// Whether the weights of a token's experts are rescaled to sum to one.
    pub normalizes_routing: bool,
    /// What those weights are then multiplied by.
    pub routing_scale: f64,
    /// Whether an expert's score is a sigmoid, and not a softmax over all experts.
    pub sigmoid_routing: bool,
    /// Whether the router's logits have a bias.
    pub router_bias: bool,
    /// Whether a [bias](crate::modules::Experts::selection_bias) steers the choice of experts, but not their weights.
    pub selection_bias: bool,
    /// The number of groups in [group-limited routing](crate::modules::Experts::group_limit).
    pub expert_groups: Option<usize>,
    /// How many of those groups a token's experts come from. `None` is all.
    pub groups_per_token: Option<usize>,
    /// The coefficient of the [load-balancing loss](super::Loss::balancing), like `router_aux_loss_coef` in
    /// `transformers`.
    pub balancing_weight: f64,
    /// Whether the query, key and value projections have biases. In latent attention it is the down-projections and
    /// the output projection.
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub proj_bias: bool,
    /// Whether the MLP's linears have biases.
    pub mlp_bias: bool,
    /// Whether the fused QKV weight keeps each head's query, key and value together.
    pub qkv_interleaved: bool,
    /// Whether each head's queries and keys go through an RMSNorm before RoPE.
    pub qk_norm: bool,
    /// Whether that norm spans all heads of a token instead, as in OLMo 2.
    pub qk_norm_across_heads: bool,
    /// Whether each head has a [learned sink](crate::modules::Softmax::Learnable).
    pub attention_sinks: bool,
    /// The soft cap of the attention scores.
    pub attention_soft_cap: Option<f64>,
    /// Whether attention scores are divided by the square root of the head dimension.
    pub scales_scores: bool,
    /// The number that takes the head dimension's place there, which is Gemma's `query_pre_attn_scalar`.
    pub score_scalar: Option<usize>,
    /// Whether attention scores are also divided by the layer's number, counted from one.
    pub scales_by_depth: bool,
    /// How many tokens each token attends to in a sliding-window layer, itself included.
    pub sliding_window: Option<usize>,
    /// The width of a window that has the token in its middle, which is ModernBERT's `local_attention`. It takes the
    /// place of `sliding_window`.
    pub centered_window: Option<usize>,
    /// Whether `sliding_window` applies at all.
    pub uses_sliding_window: bool,
    /// The index of the first layer with a sliding window. It and the next three are ignored if there are
    /// `layer_types`.
    pub first_sliding_layer: usize,
    /// The index from which no layer has a window.
    pub sliding_layers_end: Option<usize>,
    /// One in this many layers has no window.
    pub full_attention_period: Option<usize>,
    /// Whether that is the first layer of each period, and not the last.
    pub starts_with_full_attention: bool,
    /// For each layer, whether it has a sliding window.
    pub layer_types: Option<Vec<LayerType>>,
    /// RoPE's base, `rope_theta`. See [`Rope::new`](crate::ops::Rope::new).
    pub rope_base: f64,
    /// The base in layers with a sliding window, which then have no RoPE scaling. `None` is the other layers' RoPE.
    pub sliding_rope_base: Option<f64>,
    /// The fraction of each head that RoPE rotates. See [`Rope::fraction`](crate::ops::Rope::fraction).
    pub rope_fraction: f64,
    /// How many channels of each head RoPE rotates. It takes the place of `rope_fraction`.
    pub rope_channels: Option<usize>,
    /// Whether RoPE's pairs are [neighbours](crate::ops::Rope::interleaved).
    pub rope_interleaved: bool,
    /// Which kind of RoPE scaling the fields below describe.
    pub rope_type: RopeType,
    /// The scaling's `factor`. For YaRN and LongRoPE, `None` is `max_positions` over `rope_original_positions`.
    pub rope_factor: Option<f64>,
    /// The `low_freq_factor` of Llama 3 scaling.
    pub rope_low_frequency_factor: Option<f64>,
    /// The `high_freq_factor` of Llama 3 scaling.
    pub rope_high_frequency_factor: Option<f64>,
    /// The `original_max_position_embeddings` of Llama 3 scaling, YaRN and LongRoPE. `None` is `max_positions`.
    pub rope_original_positions: Option<usize>,
    /// The `attention_factor` of YaRN and LongRoPE. `None` derives it from the factor, as their papers propose.
    pub rope_attention_factor: Option<f64>,
    /// YaRN's `beta_fast`. `None` is 32.
    pub rope_beta_fast: Option<f64>,
    /// YaRN's `beta_slow`. `None` is 1.
    pub rope_beta_slow: Option<f64>,
    /// YaRN's `truncate`.
    pub rope_truncate: bool,
    /// YaRN's `mscale`. Together with `rope_mscale_all_dim`, it gives the default attention factor as in DeepSeek-V2.
    pub rope_mscale: Option<f64>,
    /// YaRN's `mscale_all_dim`.
    pub rope_mscale_all_dim: Option<f64>,
    /// LongRoPE's `short_factor`, with one entry for each rotated pair.
    pub rope_short_factors: Option<Vec<f64>>,
    /// LongRoPE's `long_factor`, with one entry for each rotated pair.
    pub rope_long_factors: Option<Vec<f64>>,
    /// The dropout probability after the embeddings.
    pub embedding_dropout: f64,
    /// The dropout probability before each residual add.
    pub hidden_dropout: f64,
    /// The dropout probability of the attention weights.
    pub attention_dropout: f64,
    /// The dropout probability before attention's residual add. `None` is `hidden_dropout`.
    pub attention_output_dropout: Option<f64>,
    /// The dropout probability after the MLP's activation.
    pub activation_dropout: f64,
}

/// The kind of position embedding that a model uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Positions {
    /// A learned vector for each position is added to the token embedding.
    Learned,
    /// Queries and keys are rotated by their position (RoPE).
    Rotary,
}

/// Where a layer normalises its two branches, attention and the MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NormPlacement {
    /// Before each branch.
    Before,
    /// After each branch and before its residual add, as in OLMo 2.
    After,
    /// Both, as in Gemma 2.
    Around,
    /// Once before two parallel branches, as in GPT-J.
    Shared,
}

/// The activation function of a model's MLP. In JSON, each variant has the name that `transformers` gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Nonlinearity {
    /// [`Activation::GeluErf`](crate::modules::Activation::GeluErf)
    #[serde(rename = "gelu", alias = "gelu_python")]
    GeluErf,
    /// [`Activation::Gelu`](crate::modules::Activation::Gelu)
    #[serde(rename = "gelu_new", alias = "gelu_fast", alias = "gelu_pytorch_tanh", alias = "gelu_accurate")]
    GeluTanh,
    /// [`Activation::QGelu`](crate::modules::Activation::QGelu)
    QuickGelu,
    /// [`Activation::Relu`](crate::modules::Activation::Relu)
    Relu,
    /// [`Activation::SRelu`](crate::modules::Activation::SRelu)
    Relu2,
    /// [`Activation::Silu`](crate::modules::Activation::Silu)
    #[serde(alias = "swish")]
    Silu,
}

/// Whether a layer's attention has a sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LayerType {
    /// The layer has no window.
    FullAttention,
    /// The layer attends only within [`Architecture::sliding_window`].
    SlidingAttention,
}

/// A kind of [RoPE scaling](crate::ops::RopeScaling).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RopeType {
    /// No scaling.
    Default,
    /// Every pair turns slower by the factor.
    Linear,
    /// The scaling of Llama 3.
    Llama3,
    /// Dynamic NTK scaling, beyond [`Architecture::max_positions`].
    Dynamic,
    /// [YaRN](crate::ops::Yarn).
    Yarn,
    /// [LongRoPE](crate::ops::LongRope).
    #[serde(rename = "longrope")]
    LongRope,
}

/// Some configs have a list or a string for an id that only training uses, which must not keep them from loading.
fn integer_or_none<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    Ok(serde_json::Value::deserialize(deserializer)?.as_i64())
}

impl Default for Architecture {
    fn default() -> Self {
        Self {
            vocabulary_size: 50257,
            hidden_size: 768,
            embedding_size: None,
            scales_embeddings: false,
            intermediate_size: None,
            layers: 12,
            heads: 12,
            kv_heads: None,
            head_size: None,
            kv_rank: None,
            query_rank: None,
            plain_channels: 0,
            value_channels: None,
            max_positions: 1024,
            positions: Positions::Learned,
            position_offset: 0,
            positions_after_padding: None,
            padding_token: None,
            token_types: 0,
            causal: true,
            tied_head: true,
            head_bias: false,
            logit_soft_cap: None,
            post_norm: false,
            parallel_residual: false,
            norm_placement: NormPlacement::Before,
            embedding_norm: None,
            first_attention_norm: true,
            final_norm: true,
            rms_norm: false,
            zero_centered_gamma: false,
            norm_bias: true,
            epsilon: 1e-5,
            activation: Nonlinearity::GeluTanh,
            gated: false,
            swiglu_limit: None,
            swiglu_alpha: 1.702,
            experts: None,
            experts_per_token: 2,
            expert_size: None,
            first_expert_layer: 0,
            expert_layer_period: 1,
            dense_layers: None,
            shared_experts: 0,
            shared_expert_size: None,
            gates_shared_expert: false,
            normalizes_routing: true,
            routing_scale: 1.0,
            sigmoid_routing: false,
            router_bias: false,
            selection_bias: false,
            expert_groups: None,
            groups_per_token: None,
            balancing_weight: 0.0,
            qkv_bias: true,
            proj_bias: true,
            mlp_bias: true,
            qkv_interleaved: false,
            qk_norm: false,
            qk_norm_across_heads: false,
            attention_sinks: false,
            attention_soft_cap: None,
            scales_scores: true,
            score_scalar: None,
            scales_by_depth: false,
            sliding_window: None,
            centered_window: None,
            uses_sliding_window: true,
            first_sliding_layer: 0,
            sliding_layers_end: None,
            full_attention_period: None,
            starts_with_full_attention: false,
            layer_types: None,
            rope_base: 10_000.0,
            sliding_rope_base: None,
            rope_fraction: 1.0,
            rope_channels: None,
            rope_interleaved: false,
            rope_type: RopeType::Default,
            rope_factor: None,
            rope_low_frequency_factor: None,
            rope_high_frequency_factor: None,
            rope_original_positions: None,
            rope_attention_factor: None,
            rope_beta_fast: None,
            rope_beta_slow: None,
            rope_truncate: true,
            rope_mscale: None,
            rope_mscale_all_dim: None,
            rope_short_factors: None,
            rope_long_factors: None,
            embedding_dropout: 0.0,
            hidden_dropout: 0.0,
            attention_dropout: 0.0,
            attention_output_dropout: None,
            activation_dropout: 0.0,
        }
    }
}

impl Architecture {
    /// The largest number of layers that a model may have.
    pub const MAX_LAYERS: usize = 4096;

    /// The length of the longest sequence that the model takes. RoPE scaling may stretch it past `max_positions`.
    pub fn max_tokens(&self) -> usize {
        let reserved_positions = self.positions_after_padding.map_or(0, |padding_id| padding_id as usize + 1);
        let positions = self.max_positions.max(self.stretched_positions());
        positions.saturating_sub(reserved_positions).min(MAX_SEQUENCE_LENGTH)
    }

    /// The width of the token embedding and of the LM head's input.
    pub(super) fn embedding_width(&self) -> usize {
        self.embedding_size.unwrap_or(self.hidden_size)
    }

    pub(super) fn has_embedding_norm(&self) -> bool {
        self.embedding_norm.unwrap_or(self.post_norm)
    }

    pub(super) fn has_final_norm(&self) -> bool {
        self.final_norm && !self.post_norm
    }

    /// The rows of the position embedding, or zero if there is none.
    pub(super) fn position_rows(&self) -> usize {
        if self.positions == Positions::Learned { self.max_positions.saturating_add(self.position_offset) } else { 0 }
    }
}
