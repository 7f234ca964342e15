//! Building a layer from the options of a Python module. They come as JSON, under Transformer Engine's names.

use ottava::Result;
use ottava::modules::{QkNorm, Softmax};
use ottava::prelude::*;
use serde::Deserialize;

use crate::layer::Layer;

#[derive(Deserialize)]
#[serde(tag = "module", deny_unknown_fields)]
pub enum Options {
    Norm { size: usize, norm: NormOptions },
    Linear { linear: LinearOptions },
    LayerNormLinear { norm: NormOptions, linear: LinearOptions, norm_output: NormOutputName },
    LayerNormMlp { norm: NormOptions, mlp: MlpOptions, norm_output: NormOutputName, return_bias: bool },
    GroupedLinear { num_gemms: usize, in_features: usize, out_features: usize, bias: bool },
    DotProductAttention { core: CoreOptions },
    MultiheadAttention { attention: AttentionOptions, input_layernorm: bool, is_cross_attention: bool, proj_bias: bool },
    TransformerLayer { attention: AttentionOptions, mlp: MlpOptions, layer: LayerOptions },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NormOptions {
    #[serde(with = "NormalizationName")]
    normalization: Normalization,
    eps: f32,
    zero_centered_gamma: bool,
    bias: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LinearOptions {
    in_features: usize,
    out_features: usize,
    bias: bool,
    parallel_mode: Option<ParallelMode>,
    /// The name and the output features of each part.
    parameters_split: Option<Vec<(String, usize)>>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum ParallelMode {
    Column,
    Row,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MlpOptions {
    hidden_size: usize,
    ffn_hidden_size: usize,
    #[serde(with = "ActivationName")]
    activation: Activation,
    bias: bool,
}

/// Masks and windows are not here, since each call gives its own.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CoreOptions {
    num_attention_heads: usize,
    num_gqa_groups: usize,
    kv_channels: usize,
    attention_dropout: f32,
    softmax_scale: Option<f32>,
    #[serde(with = "SoftmaxName")]
    softmax_type: Softmax,
    soft_cap: Option<f32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionOptions {
    hidden_size: usize,
    core: CoreOptions,
    norm: NormOptions,
    norm_output: NormOutputName,
    bias: bool,
    fuse_qkv_params: bool,
    qkv_weight_interleaved: bool,
    qk_norm: Option<QkNormOptions>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct QkNormOptions {
    #[serde(with = "NormalizationName")]
    normalization: Normalization,
    eps: f32,
    zero_centered_gamma: bool,
    before_rope: bool,
    across_heads: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerOptions {
    hidden_dropout: f32,
    drop_path_rate: f32,
    is_decoder: bool,
    apply_residual_connection_post_layernorm: bool,
    output_layernorm: bool,
    parallel_attention_mlp: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NormOutputName {
    NotReturned,
    Ungathered,
    Gathered,
}

impl From<NormOutputName> for NormOutput {
    fn from(name: NormOutputName) -> Self {
        match name {
            NormOutputName::NotReturned => Self::NotReturned,
            NormOutputName::Ungathered => Self::Ungathered,
            NormOutputName::Gathered => Self::Gathered,
        }
    }
}

#[derive(Deserialize)]
#[serde(remote = "Normalization")]
enum NormalizationName {
    #[serde(rename = "LayerNorm")]
    Layer,
    #[serde(rename = "RMSNorm")]
    Rms,
    #[serde(rename = "L2Normalization")]
    L2,
}

#[derive(Deserialize)]
#[serde(remote = "Softmax", rename_all = "kebab-case")]
enum SoftmaxName {
    Vanilla,
    OffByOne,
    Learnable,
}

#[derive(Deserialize)]
#[serde(remote = "Activation", rename_all = "lowercase", deny_unknown_fields)]
enum ActivationName {
    Gelu,
    #[serde(rename = "gelu_erf")]
    GeluErf,
    QGelu,
    Relu,
    SRelu,
    Silu,
    GeGlu,
    #[serde(rename = "geglu_erf")]
    GeGluErf,
    QGeGlu,
    ReGlu,
    SReGlu,
    SwiGlu,
    Glu,
    #[serde(rename = "clamped_swiglu")]
    ClampedSwiGlu {
        limit: f32,
        alpha: f32,
        #[serde(rename = "glu_linear_offset")]
        offset: f32,
    },
}

// The builders share these methods by name, and not through a trait.

macro_rules! with_norm {
    ($builder:expr, $norm:expr) => {
        $builder
            .normalization($norm.normalization)
            .epsilon($norm.eps)
            .zero_centered_gamma($norm.zero_centered_gamma)
            .norm_bias($norm.bias)
    };
}

macro_rules! with_linear {
    ($builder:expr, $linear:expr, $parallel:expr) => {{
        let mut builder = $builder.bias($linear.bias);
        if let Some(parts) = &$linear.parameters_split {
            let parts: Vec<_> = parts.iter().map(|(name, features)| (name.as_str(), *features)).collect();
            builder = builder.split_parameters(&parts);
        }
        if $linear.parallel_mode == Some(ParallelMode::Column) { builder.column_parallel($parallel) } else { builder }
    }};
}

macro_rules! with_core {
    ($builder:expr, $core:expr, $parallel:expr) => {{
        let mut builder = $builder
            .gqa_groups($core.num_gqa_groups)
            .attention_dropout($core.attention_dropout)
            .softmax($core.softmax_type)
            .parallel($parallel);
        if let Some(scale) = $core.softmax_scale {
            builder = builder.softmax_scale(scale);
        }
        if let Some(cap) = $core.soft_cap {
            builder = builder.soft_cap(cap);
        }
        builder
    }};
}

macro_rules! with_attention {
    ($builder:expr, $attention:expr, $parallel:expr) => {{
        let builder = with_norm!(with_core!($builder, $attention.core, $parallel), $attention.norm)
            .kv_channels($attention.core.kv_channels)
            .norm_output($attention.norm_output.into())
            .bias($attention.bias)
            .fuse_qkv_params($attention.fuse_qkv_params)
            .qkv_weight_interleaved($attention.qkv_weight_interleaved);
        match &$attention.qk_norm {
            Some(options) => builder.qk_norm(options.settings()),
            None => builder,
        }
    }};
}

impl QkNormOptions {
    fn settings(&self) -> QkNorm {
        QkNorm::new(self.normalization)
            .epsilon(self.eps)
            .zero_centered_gamma(self.zero_centered_gamma)
            .before_rope(self.before_rope)
            .across_heads(self.across_heads)
    }
}

impl Options {
    /// Whether the input has all tokens even under sequence parallelism.
    pub fn takes_whole_sequence(&self) -> bool {
        matches!(self, Self::Linear { linear } if linear.parallel_mode == Some(ParallelMode::Row))
    }

    pub fn build(&self, scope: Scope, parallel: Parallel) -> Result<Layer> {
        Ok(match self {
            Self::Norm { size, norm } => Layer::Norm(with_norm!(Norm::builder(*size), norm).build(scope)?),
            Self::Linear { linear } => {
                let builder = Linear::builder(linear.in_features, linear.out_features);
                let mut builder = with_linear!(builder, linear, parallel.clone());
                if linear.parallel_mode == Some(ParallelMode::Row) {
                    builder = builder.row_parallel(parallel);
                }
                Layer::Linear(builder.build(scope)?)
            }
            Self::LayerNormLinear { norm, linear, norm_output } => {
                let builder = LayerNormLinear::builder(linear.in_features, linear.out_features);
                let builder = with_norm!(with_linear!(builder, linear, parallel), norm);
                Layer::LayerNormLinear(builder.norm_output((*norm_output).into()).build(scope)?)
            }
            Self::LayerNormMlp { norm, mlp, norm_output, return_bias } => {
                let builder = with_norm!(LayerNormMlp::builder(mlp.hidden_size, mlp.ffn_hidden_size), norm)
                    .activation(mlp.activation)
                    .bias(mlp.bias)
                    .return_bias(*return_bias)
                    .norm_output((*norm_output).into())
                    .parallel(parallel);
                Layer::LayerNormMlp(builder.build(scope)?)
            }
            Self::GroupedLinear { num_gemms, in_features, out_features, bias } => Layer::GroupedLinear(
                GroupedLinear::builder(*num_gemms, *in_features, *out_features).bias(*bias).build(scope)?,
            ),
            Self::DotProductAttention { core } => {
                let builder = DotProductAttention::builder(core.num_attention_heads, core.kv_channels);
                Layer::DotProductAttention(with_core!(builder, core, parallel).build(scope)?)
            }
            Self::MultiheadAttention { attention, input_layernorm, is_cross_attention, proj_bias } => {
                let builder = MultiheadAttention::builder(attention.hidden_size, attention.core.num_attention_heads);
                let builder = with_attention!(builder, attention, parallel)
                    .input_norm(*input_layernorm)
                    .cross_attention(*is_cross_attention)
                    .proj_bias(*proj_bias);
                Layer::MultiheadAttention(builder.build(scope)?)
            }
            Self::TransformerLayer { attention, mlp, layer } => {
                let builder =
                    TransformerLayer::builder(mlp.hidden_size, mlp.ffn_hidden_size, attention.core.num_attention_heads);
                let builder = with_attention!(builder, attention, parallel)
                    .activation(mlp.activation)
                    .mlp_bias(mlp.bias)
                    .hidden_dropout(layer.hidden_dropout)
                    .drop_path_rate(layer.drop_path_rate)
                    .decoder(layer.is_decoder)
                    .residual_post_norm(layer.apply_residual_connection_post_layernorm)
                    .output_layernorm(layer.output_layernorm)
                    .parallel_attention_mlp(layer.parallel_attention_mlp);
                Layer::TransformerLayer(builder.build(scope)?)
            }
        })
    }
}
