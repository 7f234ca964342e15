//! A model's sizes and options, independent of how its family's `config.json` spells them.

use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{Result, ensure, error};
use crate::kernels::attention::MAX_SEQUENCE_LENGTH;
use crate::modules::{
    Activation, Experts, MaskType, Normalization, QkNorm, TransformerLayer, TransformerLayerBuilder, Window,
};

pub(super) const NAME: &str = "Architecture";
/// The limit on widths and head counts. It is far above those of any model, so that only a mistyped size is refused.
const MAX_WIDTH: usize = 1 << 24;

/// The sizes and options of a [`Model`](super::Model). The default is the smallest GPT-2, without dropout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Architecture {
    /// The number of token ids.
    pub vocabulary_size: usize,
    /// The width of the hidden states between layers.
    pub hidden_size: usize,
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
    /// The number of positions, as in `max_position_embeddings`. See also [`Self::max_tokens`].
    pub max_positions: usize,
    /// The kind of position embedding.
    pub positions: Positions,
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
    /// Whether norms follow the embeddings and each residual add, as in BERT, instead of preceding each module.
    pub post_norm: bool,
    /// Whether attention and the MLP both read a layer's input, as in GPT-NeoX.
    pub parallel_residual: bool,
    /// Whether the norms are RMSNorm instead of LayerNorm.
    pub rms_norm: bool,
    /// The constant that each norm adds under its square root.
    pub epsilon: f64,
    /// The MLP's activation function.
    pub activation: Nonlinearity,
    /// Whether the activation gates a second projection, as in SwiGLU.
    pub gated: bool,
    /// The number of experts in each layer, each an MLP of `intermediate_size`. `None` is a dense MLP without a router.
    pub experts: Option<usize>,
    /// How many experts each token is routed to.
    pub experts_per_token: usize,
    /// The coefficient of the [load-balancing loss](super::Loss::balancing), like `router_aux_loss_coef` in
    /// `transformers`.
    pub balancing_weight: f64,
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub proj_bias: bool,
    /// Whether the MLP's linears have biases.
    pub mlp_bias: bool,
    /// Whether the fused QKV weight keeps each head's query, key and value together.
    pub qkv_interleaved: bool,
    /// Whether each head's queries and keys go through an RMSNorm before RoPE.
    pub qk_norm: bool,
    /// Whether attention scores are divided by the square root of the head dimension.
    pub scales_scores: bool,
    /// Whether attention scores are also divided by the layer's number, counted from one.
    pub scales_by_depth: bool,
    /// How many tokens each token attends to in a sliding-window layer, itself included.
    pub sliding_window: Option<usize>,
    /// Whether `sliding_window` applies at all.
    pub uses_sliding_window: bool,
    /// The index of the first layer with a sliding window. It is ignored if there are `layer_types`.
    pub first_sliding_layer: usize,
    /// For each layer, whether it has a sliding window.
    pub layer_types: Option<Vec<LayerType>>,
    /// RoPE's base, `rope_theta`. See [`Rope::new`](crate::ops::Rope::new).
    pub rope_base: f64,
    /// The fraction of each head that RoPE rotates. See [`Rope::fraction`](crate::ops::Rope::fraction).
    pub rope_fraction: f64,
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

/// The activation function of a model's MLP. In JSON, each variant has the name that `transformers` gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Nonlinearity {
    /// [`Activation::GeluErf`]
    #[serde(rename = "gelu", alias = "gelu_python")]
    GeluErf,
    /// [`Activation::Gelu`]
    #[serde(rename = "gelu_new", alias = "gelu_fast", alias = "gelu_pytorch_tanh", alias = "gelu_accurate")]
    GeluTanh,
    /// [`Activation::QGelu`]
    QuickGelu,
    /// [`Activation::Relu`]
    Relu,
    /// [`Activation::SRelu`]
    Relu2,
    /// [`Activation::Silu`]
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
            intermediate_size: None,
            layers: 12,
            heads: 12,
            kv_heads: None,
            head_size: None,
            max_positions: 1024,
            positions: Positions::Learned,
            positions_after_padding: None,
            padding_token: None,
            token_types: 0,
            causal: true,
            tied_head: true,
            post_norm: false,
            parallel_residual: false,
            rms_norm: false,
            epsilon: 1e-5,
            activation: Nonlinearity::GeluTanh,
            gated: false,
            experts: None,
            experts_per_token: 2,
            balancing_weight: 0.0,
            qkv_bias: true,
            proj_bias: true,
            mlp_bias: true,
            qkv_interleaved: false,
            qk_norm: false,
            scales_scores: true,
            scales_by_depth: false,
            sliding_window: None,
            uses_sliding_window: true,
            first_sliding_layer: 0,
            layer_types: None,
            rope_base: 10_000.0,
            rope_fraction: 1.0,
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
        Ok(())
    }

    pub(super) fn normalization(&self) -> Normalization {
        if self.rms_norm { Normalization::Rms } else { Normalization::Layer }
    }

    /// Returns a builder for the layer at `index`, for instance to build one stage of a pipeline. A
    /// [`Model`](super::Model) builds that layer at the path `layers.INDEX`.
    pub fn layer(&self, index: usize) -> Result<TransformerLayerBuilder> {
        self.check()?;
        ensure!(index < self.layers, Config, NAME, "there is no layer {index}; use 0..{}", self.layers);
        let ffn_hidden_size = self.intermediate_size.unwrap_or(self.hidden_size.saturating_mul(4));
        let mut layer = TransformerLayer::builder(self.hidden_size, ffn_hidden_size, self.heads)
            .gqa_groups(self.kv_heads.unwrap_or(self.heads))
            .fuse_qkv_params(true)
            .qkv_weight_interleaved(self.qkv_interleaved)
            .bias(self.qkv_bias)
            .proj_bias(self.proj_bias)
            .mlp_bias(self.mlp_bias)
            .normalization(self.normalization())
            .epsilon(self.epsilon as f32)
            .activation(self.mlp_activation()?)
            .mask_type(if self.causal { MaskType::Causal } else { MaskType::NoMask })
            .window(self.window(index)?)
            .softmax_scale(self.softmax_scale(index))
            .output_layernorm(self.post_norm)
            .residual_post_norm(self.post_norm)
            .parallel_attention_mlp(self.parallel_residual)
            .hidden_dropout(self.hidden_dropout as f32)
            .attention_dropout(self.attention_dropout as f32);
        if let Some(head_dim) = self.head_size {
            layer = layer.kv_channels(head_dim);
        }
        if let Some(count) = self.experts {
            layer = layer.experts(Experts::new(count, self.experts_per_token));
        }
        if self.qk_norm {
            layer = layer.qk_norm(QkNorm::new(Normalization::Rms).epsilon(self.epsilon as f32).before_rope(true));
        }
        self.with_rope(layer)
    }

    fn softmax_scale(&self, layer_index: usize) -> f32 {
        let head_dim = self.head_size.unwrap_or(self.hidden_size / self.heads.max(1));
        let mut scale = if self.scales_scores { (head_dim as f64).powf(-0.5) } else { 1.0 };
        if self.scales_by_depth {
            scale /= layer_index as f64 + 1.0;
        }
        scale as f32
    }

    fn mlp_activation(&self) -> Result<Activation> {
        let (ungated, gated) = match self.activation {
            Nonlinearity::GeluErf => (Activation::GeluErf, None),
            Nonlinearity::GeluTanh => (Activation::Gelu, Some(Activation::GeGlu)),
            Nonlinearity::QuickGelu => (Activation::QGelu, Some(Activation::QGeGlu)),
            Nonlinearity::Relu => (Activation::Relu, Some(Activation::ReGlu)),
            Nonlinearity::Relu2 => (Activation::SRelu, Some(Activation::SReGlu)),
            Nonlinearity::Silu => (Activation::Silu, Some(Activation::SwiGlu)),
        };
        if !self.gated {
            return Ok(ungated);
        }
        gated.ok_or_else(|| {
            error!(Config, NAME, "the activation gelu is not supported in a gated MLP; its tanh form is")
        })
    }

    fn window(&self, index: usize) -> Result<Window> {
        let window_size = if self.uses_sliding_window { self.sliding_window } else { None };
        let is_sliding = match &self.layer_types {
            Some(types) => types[index] == LayerType::SlidingAttention,
            None => window_size.is_some() && index >= self.first_sliding_layer,
        };
        if !is_sliding {
            return Ok(Window::default());
        }
        let window_size = window_size.unwrap_or(0);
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
