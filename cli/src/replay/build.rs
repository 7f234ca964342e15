//! From Transformer Engine's keywords to a module.

use anyhow::{Context as _, Result, bail, ensure};
use ottava::modules::{QkNorm, Softmax, Window};
use ottava::plan::Workload;
use ottava::prelude::*;
use serde_json::Value;

use super::case::Case;
use super::options::Options;

pub enum Subject {
    Linear(Linear),
    Norm(Norm),
    LayerNormLinear(LayerNormLinear),
    Mlp(Mlp),
    LayerNormMlp(LayerNormMlp),
    DotProductAttention(DotProductAttention),
    MultiheadAttention(Box<MultiheadAttention>),
    TransformerLayer(Box<TransformerLayer>),
    /// With its offsets.
    GroupedLinear(Box<GroupedLinear>, Tensor),
    Moe(Box<Moe>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sharded {
    Output,
    Input,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BiasType {
    None,
    Alibi,
    PreScale,
    PostScale,
}

/// What the options say about the calls, as opposed to the module.
pub struct Calls {
    pub layout: Layout,
    /// A lone linear's sharded features.
    pub features: Option<Sharded>,
    pub norm_output: NormOutput,
    pub bias_type: BiasType,
}

/// Calls each builder method whose value is not `None`.
macro_rules! set {
    ($builder:expr, $($method:ident: $value:expr),+ $(,)?) => {{
        let mut builder = $builder;
        $(if let Some(value) = $value {
            builder = builder.$method(value);
        })+
        builder
    }};
}

/// Builds a module, unless it would be far larger than the case.
macro_rules! build {
    ($builder:expr, $reader:expr, $scope:expr) => {{
        let builder = $builder;
        $reader.check_parameters(builder.cost(&Workload::new(1, 1))?.parameters)?;
        builder.build($scope)?
    }};
}

macro_rules! set_norm {
    ($builder:expr, $reader:expr) => {
        set!($builder,
            normalization: $reader.options.choose("normalization", &NORMS[..2])?,
            epsilon: $reader.epsilon()?,
            zero_centered_gamma: $reader.options.take("zero_centered_gamma")?,
        )
    };
}

macro_rules! set_attention {
    ($builder:expr, $reader:expr, $mask_key:literal) => {
        set!($builder,
            gqa_groups: $reader.options.take("num_gqa_groups")?,
            mask_type: $reader.options.choose($mask_key, &MASK_TYPES)?,
            window: $reader.window()?,
            softmax_scale: $reader.options.take("softmax_scale")?,
            alibi: Some($reader.bias_type()? == BiasType::Alibi),
            softmax: $reader.options.choose("softmax_type", &SOFTMAXES)?,
            attention_dropout: $reader.options.take("attention_dropout")?,
            parallel: Some($reader.parallel.clone()),
        )
    };
}

macro_rules! set_multihead {
    ($builder:expr, $reader:expr, $mask_key:literal) => {
        set!(set_norm!(set_attention!($builder, $reader, $mask_key), $reader),
            kv_channels: $reader.optional_size("kv_channels")?,
            bias: $reader.options.take("bias")?,
            fuse_qkv_params: $reader.options.take("fuse_qkv_params")?,
            qkv_weight_interleaved: $reader.options.take("qkv_weight_interleaved")?,
            rope: $reader.rope()?,
            qk_norm: $reader.qk_norm()?,
            norm_output: Some($reader.norm_output()?),
        )
    };
}

const NORMS: [(&str, Normalization); 3] =
    [("LayerNorm", Normalization::Layer), ("RMSNorm", Normalization::Rms), ("L2Normalization", Normalization::L2)];
const SOFTMAXES: [(&str, Softmax); 3] =
    [("vanilla", Softmax::Vanilla), ("off-by-one", Softmax::OffByOne), ("learnable", Softmax::Learnable)];
const LAYOUTS: [(&str, Layout); 3] =
    [("sbhd", Layout::SequenceFirst), ("bshd", Layout::BatchFirst), ("thd", Layout::Packed)];
const MASK_TYPES: [(&str, MaskType); 7] = [
    ("no_mask", MaskType::NoMask),
    ("causal", MaskType::Causal),
    ("causal_bottom_right", MaskType::CausalBottomRight),
    ("padding", MaskType::Padding),
    ("padding_causal", MaskType::PaddingCausal),
    ("padding_causal_bottom_right", MaskType::PaddingCausalBottomRight),
    ("arbitrary", MaskType::Arbitrary),
];
const ACTIVATIONS: [(&str, Activation); 13] = [
    ("gelu", Activation::Gelu),
    ("gelu_erf", Activation::GeluErf),
    ("qgelu", Activation::QGelu),
    ("relu", Activation::Relu),
    ("srelu", Activation::SRelu),
    ("silu", Activation::Silu),
    ("geglu", Activation::GeGlu),
    ("qgeglu", Activation::QGeGlu),
    ("reglu", Activation::ReGlu),
    ("sreglu", Activation::SReGlu),
    ("swiglu", Activation::SwiGlu),
    ("glu", Activation::Glu),
    ("clamped_swiglu", Activation::CLAMPED_SWIGLU),
];

struct Reader<'a> {
    case: &'a Case,
    options: Options,
    parallel: &'a Parallel,
    calls: Calls,
    window: Option<Window>,
}

pub fn build(case: &Case, scope: Scope, parallel: &Parallel) -> Result<(Subject, Calls)> {
    let calls = Calls {
        layout: Layout::SequenceFirst,
        features: None,
        norm_output: NormOutput::NotReturned,
        bias_type: BiasType::None,
    };
    let mut reader = Reader { case, options: case.options.clone(), parallel, calls, window: None };
    let layouts =
        [reader.options.choose("attn_input_format", &LAYOUTS)?, reader.options.choose("qkv_format", &LAYOUTS)?];
    reader.calls.layout = layouts[0].or(layouts[1]).unwrap_or_default();
    let subject = match case.module.as_str() {
        "Linear" => Subject::Linear(reader.linear(scope)?),
        "LayerNorm" => Subject::Norm(reader.norm(scope, Normalization::Layer)?),
        "RMSNorm" => Subject::Norm(reader.norm(scope, Normalization::Rms)?),
        "LayerNormLinear" => Subject::LayerNormLinear(reader.layer_norm_linear(scope)?),
        "MLP" => Subject::Mlp(reader.mlp(scope)?),
        "LayerNormMLP" => Subject::LayerNormMlp(reader.layer_norm_mlp(scope)?),
        "DotProductAttention" => Subject::DotProductAttention(reader.dot_product_attention(scope)?),
        "MultiheadAttention" => Subject::MultiheadAttention(Box::new(reader.multihead_attention(scope)?)),
        "TransformerLayer" => Subject::TransformerLayer(Box::new(reader.transformer_layer(scope)?)),
        "GroupedLinear" => reader.grouped_linear(scope)?,
        "MoE" => Subject::Moe(Box::new(reader.moe(scope)?)),
        other => bail!(
            "the module {other:?} is unknown; use Linear, LayerNorm, RMSNorm, LayerNormLinear, MLP, LayerNormMLP, \
             DotProductAttention, MultiheadAttention, TransformerLayer, GroupedLinear or MoE"
        ),
    };
    reader.options.finish().map(|()| (subject, reader.calls))
}

impl Reader<'_> {
    fn linear(&mut self, scope: Scope) -> Result<Linear> {
        let builder = set!(Linear::builder(self.size("in_features")?, self.size("out_features")?), bias: self.options.take("bias")?);
        let builder = match self.parallel_mode()? {
            Some(Sharded::Output) => builder.column_parallel(self.parallel.clone()),
            Some(Sharded::Input) => builder.row_parallel(self.parallel.clone()),
            None => builder.replicated(self.parallel.clone()),
        };
        Ok(build!(builder, self, scope))
    }

    fn norm(&mut self, scope: Scope, kind: Normalization) -> Result<Norm> {
        let builder = Norm::builder(self.size("normalized_shape")?).normalization(kind).parallel(self.parallel.clone());
        Ok(set!(builder, epsilon: self.epsilon()?, zero_centered_gamma: self.options.take("zero_centered_gamma")?)
            .build(scope)?)
    }

    fn layer_norm_linear(&mut self, scope: Scope) -> Result<LayerNormLinear> {
        let builder = LayerNormLinear::builder(self.size("in_features")?, self.size("out_features")?)
            .norm_output(self.norm_output()?);
        let builder = set!(set_norm!(builder, self), bias: self.options.take("bias")?);
        let builder = match self.parallel_mode()? {
            Some(Sharded::Output) => builder.column_parallel(self.parallel.clone()),
            Some(Sharded::Input) => {
                bail!("the parallel_mode of a LayerNormLinear cannot be row, since its norm needs all features")
            }
            None => builder.replicated(self.parallel.clone()),
        };
        Ok(build!(builder, self, scope))
    }

    fn mlp(&mut self, scope: Scope) -> Result<Mlp> {
        let builder =
            Mlp::builder(self.size("hidden_size")?, self.size("ffn_hidden_size")?).parallel(self.parallel.clone());
        Ok(build!(set!(builder, bias: self.options.take("bias")?, activation: self.activation()?), self, scope))
    }

    fn layer_norm_mlp(&mut self, scope: Scope) -> Result<LayerNormMlp> {
        let builder = LayerNormMlp::builder(self.size("hidden_size")?, self.size("ffn_hidden_size")?)
            .parallel(self.parallel.clone());
        let builder = set_norm!(builder.norm_output(self.norm_output()?), self);
        Ok(build!(set!(builder, bias: self.options.take("bias")?, activation: self.activation()?), self, scope))
    }

    fn dot_product_attention(&mut self, scope: Scope) -> Result<DotProductAttention> {
        let builder = DotProductAttention::builder(self.size("num_attention_heads")?, self.size("kv_channels")?);
        Ok(set_attention!(builder, self, "attn_mask_type").build(scope)?)
    }

    fn multihead_attention(&mut self, scope: Scope) -> Result<MultiheadAttention> {
        let builder = MultiheadAttention::builder(self.size("hidden_size")?, self.size("num_attention_heads")?);
        let builder = set_multihead!(builder, self, "attn_mask_type").input_norm(self.options.flag("input_layernorm")?);
        let is_cross = self.options.choose("attention_type", &[("self", false), ("cross", true)])?;
        Ok(build!(set!(builder, cross_attention: is_cross), self, scope))
    }

    fn transformer_layer(&mut self, scope: Scope) -> Result<TransformerLayer> {
        let builder = TransformerLayer::builder(
            self.size("hidden_size")?,
            self.size("ffn_hidden_size")?,
            self.size("num_attention_heads")?,
        );
        let decoder = self.options.choose("layer_type", &[("encoder", false), ("decoder", true)])?.unwrap_or(false);
        let builder = set!(set_multihead!(builder.decoder(decoder), self, "self_attn_mask_type"),
            activation: self.activation()?,
            experts: self.experts()?,
            hidden_dropout: self.options.take("hidden_dropout")?,
            drop_path_rate: self.options.take("drop_path_rate")?,
            residual_post_norm: self.options.take("apply_residual_connection_post_layernorm")?,
            output_layernorm: self.options.take("output_layernorm")?,
            parallel_attention_mlp: self.options.take("parallel_attention_mlp")?,
            // The reference gives both attentions one window, and never fuses the second one's parameters.
            cross_window: self.window.filter(|_| decoder),
            fuse_cross_params: decoder.then(|| self.case.given.contains_key("param.inter_attention.key_value.weight")),
        );
        Ok(build!(builder, self, scope))
    }

    fn grouped_linear(&mut self, scope: Scope) -> Result<Subject> {
        let groups = self.options.require::<usize>("num_gemms")?;
        let splits = self.options.require::<Vec<u32>>("m_splits")?;
        ensure!(
            splits.len() == groups && groups <= self.case.given.len(),
            "num_gemms is {groups}; give a weight and an entry of m_splits for each"
        );
        let mut offsets = vec![0i32];
        for rows in splits {
            offsets
                .push(offsets[offsets.len() - 1].checked_add_unsigned(rows).context("the sum of m_splits overflows")?);
        }
        let offsets = Tensor::from_slice(scope.device(), &[groups + 1], &offsets)?;
        let builder = GroupedLinear::builder(groups, self.size("in_features")?, self.size("out_features")?)
            .parallel(self.parallel.clone());
        let module = build!(set!(builder, bias: self.options.take("bias")?), self, scope);
        Ok(Subject::GroupedLinear(Box::new(module), offsets))
    }

    fn moe(&mut self, scope: Scope) -> Result<Moe> {
        let experts = self.experts()?.context("the option num_experts is missing")?;
        let builder = Moe::builder(self.size("hidden_size")?, self.size("ffn_hidden_size")?, experts)
            .parallel(self.parallel.clone());
        Ok(build!(set!(builder, bias: self.options.take("bias")?, activation: self.activation()?), self, scope))
    }

    fn experts(&mut self) -> Result<Option<Experts>> {
        let Some(count) = self.optional_size("num_experts")? else { return Ok(None) };
        let experts = Experts::new(count, self.size("top_k")?).dense_branch(self.options.flag("dense_branch")?);
        Ok(Some(set!(experts, normalize: self.options.take("normalize_top_k")?)))
    }

    fn size(&mut self, key: &str) -> Result<usize> {
        self.optional_size(key)?.with_context(|| format!("the option {key} is missing"))
    }

    /// A size that some tensor of the case could have, so that a mistyped one is refused before it is allocated.
    fn optional_size(&mut self, key: &str) -> Result<Option<usize>> {
        let Some(value) = self.options.take::<Value>(key)? else { return Ok(None) };
        let number = value.as_array().filter(|list| list.len() == 1).map_or(&value, |list| &list[0]);
        let size = number.as_u64().with_context(|| format!("the option {key} is {value}; use a whole number"))?;
        let longest = self.case.given.values().flat_map(|tensor| tensor.shape().iter().copied()).max().unwrap_or(0);
        ensure!(
            size <= longest as u64,
            "the option {key} is {size}, but no tensor has a shape with more than {longest}"
        );
        Ok(Some(size as usize))
    }

    /// Sizes that each pass may still multiply to more than the machine has.
    fn check_parameters(&self, described: u64) -> Result<()> {
        // A near miss is built, since the parameter that does not fit then names it better.
        const SLACK: u64 = 1 << 22;
        let given = self.case.given.iter().filter(|(name, _)| name.starts_with("param."));
        let held: u64 = given.map(|(_, tensor)| tensor.shape().elements() as u64).sum();
        ensure!(
            described <= 2 * held + SLACK,
            "the options' sizes make {described} parameters, but the shapes of the param. tensors hold {held}"
        );
        Ok(())
    }

    fn epsilon(&mut self) -> Result<Option<f32>> {
        Ok(self.options.take("eps")?.or(self.options.take("layernorm_epsilon")?))
    }

    fn parallel_mode(&mut self) -> Result<Option<Sharded>> {
        self.calls.features =
            self.options.choose("parallel_mode", &[("column", Sharded::Output), ("row", Sharded::Input)])?;
        Ok(self.calls.features)
    }

    fn norm_output(&mut self) -> Result<NormOutput> {
        self.calls.norm_output = match (
            self.options.flag("return_layernorm_output")?,
            self.options.flag("return_layernorm_output_gathered")?,
        ) {
            (false, _) => NormOutput::NotReturned,
            (true, false) => NormOutput::Ungathered,
            (true, true) => NormOutput::Gathered,
        };
        Ok(self.calls.norm_output)
    }

    fn bias_type(&mut self) -> Result<BiasType> {
        let types = [
            ("no_bias", BiasType::None),
            ("alibi", BiasType::Alibi),
            ("pre_scale_bias", BiasType::PreScale),
            ("post_scale_bias", BiasType::PostScale),
        ];
        self.calls.bias_type = self.options.choose("core_attention_bias_type", &types)?.unwrap_or(BiasType::None);
        Ok(self.calls.bias_type)
    }

    fn window(&mut self) -> Result<Option<Window>> {
        let sides = self.options.take::<[i64; 2]>("window_size")?;
        ensure!(
            sides.iter().flatten().all(|&side| side >= -1),
            "the option window_size is {sides:?}; use -1 for no limit"
        );
        self.window =
            sides.map(|[behind, ahead]| Window { behind: behind.try_into().ok(), ahead: ahead.try_into().ok() });
        Ok(self.window)
    }

    fn activation(&mut self) -> Result<Option<Activation>> {
        let mut activation = self.options.choose("activation", &ACTIVATIONS)?;
        let mut parameters =
            Options::new("the activation parameter", self.options.take("activation_params")?.unwrap_or_default());
        if let Some(Activation::ClampedSwiGlu { limit, alpha, offset }) = &mut activation {
            for (key, value) in [("limit", limit), ("alpha", alpha), ("glu_linear_offset", offset)] {
                *value = parameters.take(key)?.unwrap_or(*value);
            }
        }
        parameters.finish().map(|()| activation)
    }

    fn rope(&mut self) -> Result<Option<Rope>> {
        let fraction = self.options.take("rotary_percent")?.unwrap_or(1.0);
        let interleaved = self.options.flag("rotary_pos_interleaved")?;
        Ok(self.options.take("rotary_base")?.map(|base| Rope::new(base).fraction(fraction).interleaved(interleaved)))
    }

    fn qk_norm(&mut self) -> Result<Option<QkNorm>> {
        let epsilon = self.options.take("qk_norm_eps")?;
        let before_rope = self.options.flag("qk_norm_before_rope")?;
        Ok(self
            .options
            .choose("qk_norm_type", &NORMS)?
            .map(|kind| set!(QkNorm::new(kind).before_rope(before_rope), epsilon: epsilon)))
    }
}

impl Module for Subject {
    fn visit(&self, visitor: &mut Visitor) {
        match self {
            Self::Linear(module) => module.visit(visitor),
            Self::Norm(module) => module.visit(visitor),
            Self::LayerNormLinear(module) => module.visit(visitor),
            Self::Mlp(module) => module.visit(visitor),
            Self::LayerNormMlp(module) => module.visit(visitor),
            Self::DotProductAttention(module) => module.visit(visitor),
            Self::MultiheadAttention(module) => module.visit(visitor),
            Self::TransformerLayer(module) => module.visit(visitor),
            Self::GroupedLinear(module, _) => module.visit(visitor),
            Self::Moe(module) => module.visit(visitor),
        }
    }
}
