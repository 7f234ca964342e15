//! What a network is made of, whatever its family calls that.

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure, error};
use crate::modules::{
    Activation, Experts, MaskType, Normalization, QkNorm, TransformerLayer, TransformerLayerBuilder, Window,
};
use crate::ops::{Rope, RopeScaling};

const NAME: &str = "Architecture";
/// Far more than any model has, so that only a mistyped size is refused.
const MAX_WIDTH: usize = 1 << 24;

/// The sizes and options of a [`Model`](super::Model). The default is GPT-2's smallest, without dropout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Architecture {
    /// Token ids are below this.
    pub vocabulary_size: usize,
    /// The width between layers.
    pub hidden_size: usize,
    /// The MLP's inner width. `None` is four times the hidden size.
    pub intermediate_size: Option<usize>,
    /// At most [`Self::MAX_LAYERS`].
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// `None` is one for each query head.
    pub kv_heads: Option<usize>,
    /// `None` is the hidden size over the heads.
    pub head_size: Option<usize>,
    /// The positions that the model knows.
    pub max_positions: usize,
    /// How it knows them.
    pub positions: Positions,
    /// RoBERTa's rule: this token has this position, and the others count from the next.
    pub positions_after_padding: Option<u32>,
    /// The rows of a table of segment vectors, or zero for none.
    pub token_types: usize,
    /// Whether tokens see only earlier ones, and a head predicts the next. Otherwise the output is hidden states.
    pub causal: bool,
    /// Whether the head is the embedding.
    pub tied_head: bool,
    /// Whether norms follow the embedding and each skip connection, as in BERT.
    pub post_norm: bool,
    /// Whether attention and the MLP both read a layer's input.
    pub parallel_residual: bool,
    /// Whether norms divide by the root mean square, and have no bias.
    pub rms_norm: bool,
    /// Added under each norm's square root.
    pub epsilon: f64,
    /// The MLP's curve.
    pub activation: Nonlinearity,
    /// Whether the curve gates a second projection.
    pub gated: bool,
    /// How many MLPs of that size each layer has to choose from. `None` is one for all tokens, without a router.
    pub experts: Option<usize>,
    /// How many of those a token goes to.
    pub experts_per_token: usize,
    /// [`Model::learn`](super::Model::learn) adds the layers' mean balancing loss times this and `experts_per_token`,
    /// which is the scale of `transformers`.
    pub balancing_weight: f64,
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    /// Whether attention's output projection has.
    pub proj_bias: bool,
    /// Whether the MLP has.
    pub mlp_bias: bool,
    /// Whether the fused projection keeps each head's query, key and value together.
    pub qkv_interleaved: bool,
    /// Whether each head's queries and keys go through an RMS norm before they turn.
    pub qk_norm: bool,
    /// Whether scores are divided by the square root of the head size.
    pub scales_scores: bool,
    /// Whether they are also divided by the layer's number, counted from one.
    pub scales_by_depth: bool,
    /// How many tokens a token sees in a sliding layer, itself included.
    pub sliding_window: Option<usize>,
    /// If not, there is no window.
    pub uses_sliding_window: bool,
    /// The layers from this one on slide, unless `layer_types` says which do.
    pub first_sliding_layer: usize,
    /// One for each layer.
    pub layer_types: Option<Vec<LayerType>>,
    /// See [`Rope::new`].
    pub rope_base: f64,
    /// See [`Rope::fraction`].
    pub rope_fraction: f64,
    /// Which [`RopeScaling`] the four fields below describe.
    pub rope_type: RopeType,
    /// For both kinds of scaling.
    pub rope_factor: Option<f64>,
    /// For Llama 3's.
    pub rope_low_frequency_factor: Option<f64>,
    /// For Llama 3's.
    pub rope_high_frequency_factor: Option<f64>,
    /// For Llama 3's. `None` is `max_positions`.
    pub rope_original_positions: Option<usize>,
    /// In training, after the embeddings.
    pub embedding_dropout: f64,
    /// In training, before each skip connection.
    pub hidden_dropout: f64,
    /// In training, of attention weights.
    pub attention_dropout: f64,
}

/// How a model knows a token's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Positions {
    /// A table of vectors joins the embedding.
    Learned,
    /// Queries and keys turn.
    Rotary,
}

/// An MLP's curve. In JSON, each has its name in `transformers`.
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

/// What one layer attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LayerType {
    /// All tokens.
    FullAttention,
    /// Those in the window.
    SlidingAttention,
}

/// A kind of [`RopeScaling`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RopeType {
    /// [`RopeScaling::None`]
    Default,
    /// [`RopeScaling::Linear`]
    Linear,
    /// [`RopeScaling::Llama3`]
    Llama3,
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
            embedding_dropout: 0.0,
            hidden_dropout: 0.0,
            attention_dropout: 0.0,
        }
    }
}

impl Architecture {
    /// The most layers that a model may have.
    pub const MAX_LAYERS: usize = 4096;

    /// The most tokens in one sequence.
    pub fn max_tokens(&self) -> usize {
        let reserved = self.positions_after_padding.map_or(0, |padding| padding as usize + 1);
        self.max_positions.saturating_sub(reserved).min(crate::kernels::attention::MAX_SEQUENCE)
    }

    /// Each size on its own. `name` is what errors start with.
    pub(super) fn check_sizes(&self, name: &str) -> Result<()> {
        let layers = self.layers;
        let most = Self::MAX_LAYERS;
        ensure!((1..=most).contains(&layers), Config, name, "there are {layers} layers; use 1 to {most}");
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

    /// The settings of one layer, as for a stage of a pipeline. A model builds it at `layers.INDEX`.
    pub fn layer(&self, index: usize) -> Result<TransformerLayerBuilder> {
        self.check()?;
        ensure!(index < self.layers, Config, NAME, "there is no layer {index}; use 0..{}", self.layers);
        let inner = self.intermediate_size.unwrap_or(self.hidden_size.saturating_mul(4));
        let channels = self.head_size.unwrap_or(self.hidden_size / self.heads.max(1));
        let scale = if self.scales_scores { (channels as f64).powf(-0.5) } else { 1.0 };
        let mut layer = TransformerLayer::builder(self.hidden_size, inner, self.heads)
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
            .softmax_scale((scale / if self.scales_by_depth { index as f64 + 1.0 } else { 1.0 }) as f32)
            .output_layernorm(self.post_norm)
            .residual_post_norm(self.post_norm)
            .parallel_attention_mlp(self.parallel_residual)
            .hidden_dropout(self.hidden_dropout as f32)
            .attention_dropout(self.attention_dropout as f32);
        if let Some(channels) = self.head_size {
            layer = layer.kv_channels(channels);
        }
        if let Some(count) = self.experts {
            layer = layer.experts(Experts::new(count, self.experts_per_token));
        }
        if self.qk_norm {
            layer = layer.qk_norm(QkNorm::new(Normalization::Rms).epsilon(self.epsilon as f32).before_rope(true));
        }
        if self.positions == Positions::Rotary {
            layer = layer.rope(Rope::new(self.rope_base).fraction(self.rope_fraction).scaling(self.rope_scaling()?));
        }
        Ok(layer)
    }

    fn mlp_activation(&self) -> Result<Activation> {
        let (plain, gated) = match self.activation {
            Nonlinearity::GeluErf => (Activation::GeluErf, None),
            Nonlinearity::GeluTanh => (Activation::Gelu, Some(Activation::GeGlu)),
            Nonlinearity::QuickGelu => (Activation::QGelu, Some(Activation::QGeGlu)),
            Nonlinearity::Relu => (Activation::Relu, Some(Activation::ReGlu)),
            Nonlinearity::Relu2 => (Activation::SRelu, Some(Activation::SReGlu)),
            Nonlinearity::Silu => (Activation::Silu, Some(Activation::SwiGlu)),
        };
        if self.gated { gated } else { Some(plain) }.ok_or_else(|| {
            error!(Config, NAME, "the activation gelu is not supported in a gated MLP; its tanh form is")
        })
    }

    fn window(&self, index: usize) -> Result<Window> {
        let size = self.sliding_window.filter(|_| self.uses_sliding_window);
        let slides = match &self.layer_types {
            Some(types) => types[index] == LayerType::SlidingAttention,
            None => size.is_some() && index >= self.first_sliding_layer,
        };
        let reach = size.and_then(|size| size.checked_sub(1));
        ensure!(!slides || reach.is_some(), Config, NAME, "layer {index} slides, so sliding_window must be at least 1");
        let reach = reach.filter(|_| slides);
        Ok(Window { behind: reach, ahead: reach })
    }

    fn rope_scaling(&self) -> Result<RopeScaling> {
        let kind = self.rope_type;
        let given = |name: &str, value: Option<f64>| {
            value.ok_or_else(|| error!(Config, NAME, "{kind:?} RoPE scaling needs its {name}"))
        };
        Ok(match kind {
            RopeType::Default => RopeScaling::None,
            RopeType::Linear => RopeScaling::Linear(given("factor", self.rope_factor)?),
            RopeType::Llama3 => RopeScaling::Llama3 {
                factor: given("factor", self.rope_factor)?,
                low_frequency_factor: given("low_freq_factor", self.rope_low_frequency_factor)?,
                high_frequency_factor: given("high_freq_factor", self.rope_high_frequency_factor)?,
                original_positions: self.rope_original_positions.unwrap_or(self.max_positions),
            },
        })
    }
}
