//! Builds a case's module from Transformer Engine's keyword arguments.
//!
//! The builders have methods of the same names, but share no trait. So the options that several take are set by macros.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use ottava::blocks::{Branch, LatentAttention, LatentSizes, Taped};
use ottava::modules::{QkNorm, Window};
use ottava::plan::{Cost, Workload};
use ottava::prelude::*;
use serde_json::Value;

use super::case::Case;
use super::keywords::{
    ACTIVATIONS, BIAS_TYPES, LAYOUTS, MASK_TYPES, NORMS, PARALLEL_MODES, QK_NORMS, SCORINGS, SOFTMAXES,
};
use super::module::{BiasType, CallOptions, CaseModule, ParallelMode};
use super::options::Options;

/// Calls each builder method whose value is not `None`. The others keep the builder's defaults.
macro_rules! set_if_some {
    ($builder:expr, $($method:ident: $value:expr),+ $(,)?) => {{
        let mut builder = $builder;
        $(if let Some(value) = $value {
            builder = builder.$method(value);
        })+
        builder
    }};
}

macro_rules! set_norm_options {
    ($builder:expr, $reader:expr) => {
        set_if_some!($builder,
            normalization: $reader.options.choose("normalization", &NORMS)?,
            epsilon: $reader.epsilon()?,
            zero_centered_gamma: $reader.options.take("zero_centered_gamma")?,
            norm_bias: $reader.options.take("norm_bias")?,
        )
    };
}

macro_rules! set_mlp_options {
    ($builder:expr, $reader:expr) => {
        set_if_some!($builder.parallel($reader.parallel.clone()),
            bias: $reader.options.take("bias")?,
            activation: $reader.activation()?,
        )
    };
}

/// `$mask_key` is the name that the module has for its mask type.
macro_rules! set_core_attention_options {
    ($builder:expr, $reader:expr, $mask_key:literal) => {
        set_if_some!($builder,
            gqa_groups: $reader.options.take("num_gqa_groups")?,
            mask_type: $reader.options.choose($mask_key, &MASK_TYPES)?,
            window: $reader.window()?,
            softmax_scale: $reader.options.take("softmax_scale")?,
            soft_cap: $reader.options.take("soft_cap")?,
            alibi: Some($reader.bias_type()? == BiasType::Alibi),
            softmax: $reader.options.choose("softmax_type", &SOFTMAXES)?,
            attention_dropout: $reader.options.take("attention_dropout")?,
            parallel: Some($reader.parallel.clone()),
        )
    };
}

macro_rules! set_multihead_options {
    ($builder:expr, $reader:expr, $mask_key:literal) => {{
        let builder = set_core_attention_options!($builder, $reader, $mask_key);
        let builder = set_norm_options!(builder, $reader);
        set_if_some!(builder,
            kv_channels: $reader.optional_size("kv_channels")?,
            bias: $reader.options.take("bias")?,
            fuse_qkv_params: $reader.options.take("fuse_qkv_params")?,
            qkv_weight_interleaved: $reader.options.take("qkv_weight_interleaved")?,
            rope: $reader.rope()?,
            qk_norm: $reader.qk_norm()?,
            norm_output: Some($reader.norm_output()?),
        )
    }};
}

/// Builds this rank's shard of the module. An option that the module does not take is an error.
pub fn build_module(case: &Case, scope: Scope, parallel: &Parallel) -> Result<(CaseModule, CallOptions)> {
    let mut options = case.options.clone();
    let input_format = options.choose("attn_input_format", &LAYOUTS)?;
    let qkv_format = options.choose("qkv_format", &LAYOUTS)?;
    let call_options = CallOptions {
        layout: input_format.or(qkv_format).unwrap_or_default(),
        parallel_mode: None,
        norm_output: NormOutput::NotReturned,
        bias_type: BiasType::None,
    };

    let mut reader = OptionReader { case, options, parallel, call_options, window: None };
    let module = match case.module.as_str() {
        "Linear" => CaseModule::Linear(reader.linear(scope)?),
        "LayerNorm" => CaseModule::Norm(reader.norm(scope, Normalization::Layer)?),
        "RMSNorm" => CaseModule::Norm(reader.norm(scope, Normalization::Rms)?),
        "LayerNormLinear" => CaseModule::LayerNormLinear(reader.layer_norm_linear(scope)?),
        "MLP" => CaseModule::Mlp(reader.mlp(scope)?),
        "LayerNormMLP" => CaseModule::LayerNormMlp(reader.layer_norm_mlp(scope)?),
        "DotProductAttention" => CaseModule::DotProductAttention(reader.dot_product_attention(scope)?),
        "MultiheadAttention" => CaseModule::MultiheadAttention(Box::new(reader.multihead_attention(scope)?)),
        "TransformerLayer" => CaseModule::TransformerLayer(Box::new(reader.transformer_layer(scope)?)),
        "GroupedLinear" => reader.grouped_linear(scope)?,
        "MoE" => CaseModule::Moe(Box::new(reader.moe(scope)?)),
        "LatentAttention" => CaseModule::Block(Taped(Arc::new(reader.latent_attention(scope)?))),
        "Branch" => CaseModule::Block(Taped(Arc::new(reader.branch(scope)?))),
        other => bail!(
            "the module {other:?} is unknown; use Linear, LayerNorm, RMSNorm, LayerNormLinear, MLP, LayerNormMLP, \
             DotProductAttention, MultiheadAttention, TransformerLayer, GroupedLinear, MoE, LatentAttention or Branch"
        ),
    };
    reader.options.check_all_read()?;
    Ok((module, reader.call_options))
}

/// The workload for asking a builder how many parameters it would make, which no workload changes.
fn one_token() -> Workload {
    Workload::new(1, 1)
}

struct OptionReader<'a> {
    case: &'a Case,
    /// Those that have not been read yet.
    options: Options,
    parallel: &'a Parallel,
    /// Filled in as the options are read.
    call_options: CallOptions,
    /// `window_size`, once it has been read. A decoder needs it a second time.
    window: Option<Window>,
}

impl OptionReader<'_> {
    fn linear(&mut self, scope: Scope) -> Result<Linear> {
        let builder = Linear::builder(self.size("in_features")?, self.size("out_features")?);
        let builder = set_if_some!(builder, bias: self.options.take("bias")?);
        let builder = match self.parallel_mode()? {
            Some(ParallelMode::Column) => builder.column_parallel(self.parallel.clone()),
            Some(ParallelMode::Row) => builder.row_parallel(self.parallel.clone()),
            None => builder.replicated(self.parallel.clone()),
        };
        self.check_parameter_count(builder.cost(&one_token())?)?;
        Ok(builder.build(scope)?)
    }

    fn norm(&mut self, scope: Scope, kind: Normalization) -> Result<Norm> {
        let builder = Norm::builder(self.size("normalized_shape")?).normalization(kind).parallel(self.parallel.clone());
        let builder = set_if_some!(builder,
            epsilon: self.epsilon()?,
            zero_centered_gamma: self.options.take("zero_centered_gamma")?,
            norm_bias: self.options.take("norm_bias")?,
        );
        Ok(builder.build(scope)?)
    }

    fn layer_norm_linear(&mut self, scope: Scope) -> Result<LayerNormLinear> {
        let builder = LayerNormLinear::builder(self.size("in_features")?, self.size("out_features")?)
            .norm_output(self.norm_output()?);
        let builder = set_norm_options!(builder, self);
        let builder = set_if_some!(builder, bias: self.options.take("bias")?);
        let builder = match self.parallel_mode()? {
            Some(ParallelMode::Column) => builder.column_parallel(self.parallel.clone()),
            Some(ParallelMode::Row) => {
                bail!("the parallel_mode of a LayerNormLinear cannot be row, since its norm needs all features")
            }
            None => builder.replicated(self.parallel.clone()),
        };
        self.check_parameter_count(builder.cost(&one_token())?)?;
        Ok(builder.build(scope)?)
    }

    fn mlp(&mut self, scope: Scope) -> Result<Mlp> {
        let builder = Mlp::builder(self.size("hidden_size")?, self.size("ffn_hidden_size")?);
        let builder = set_mlp_options!(builder, self);
        self.check_parameter_count(builder.cost(&one_token())?)?;
        Ok(builder.build(scope)?)
    }

    fn layer_norm_mlp(&mut self, scope: Scope) -> Result<LayerNormMlp> {
        let builder = LayerNormMlp::builder(self.size("hidden_size")?, self.size("ffn_hidden_size")?)
            .norm_output(self.norm_output()?);
        let builder = set_norm_options!(builder, self);
        let builder = set_mlp_options!(builder, self);
        self.check_parameter_count(builder.cost(&one_token())?)?;
        Ok(builder.build(scope)?)
    }

    fn dot_product_attention(&mut self, scope: Scope) -> Result<DotProductAttention> {
        let builder = DotProductAttention::builder(self.size("num_attention_heads")?, self.size("kv_channels")?);
        let builder = set_core_attention_options!(builder, self, "attn_mask_type");
        Ok(builder.build(scope)?)
    }

    fn multihead_attention(&mut self, scope: Scope) -> Result<MultiheadAttention> {
        let builder = MultiheadAttention::builder(self.size("hidden_size")?, self.size("num_attention_heads")?);
        let builder = set_multihead_options!(builder, self, "attn_mask_type");
        let builder = builder.input_norm(self.options.flag("input_layernorm")?);
        let is_cross_attention = self.options.choose("attention_type", &[("self", false), ("cross", true)])?;
        let builder = set_if_some!(builder, cross_attention: is_cross_attention);
        self.check_parameter_count(builder.cost(&one_token())?)?;
        Ok(builder.build(scope)?)
    }

    fn transformer_layer(&mut self, scope: Scope) -> Result<TransformerLayer> {
        let builder = TransformerLayer::builder(
            self.size("hidden_size")?,
            self.size("ffn_hidden_size")?,
            self.size("num_attention_heads")?,
        );
        let is_decoder = self.options.choose("layer_type", &[("encoder", false), ("decoder", true)])?.unwrap_or(false);
        let builder = set_multihead_options!(builder.decoder(is_decoder), self, "self_attn_mask_type");
        let mut builder = set_if_some!(builder,
            activation: self.activation()?,
            experts: self.experts()?,
            hidden_dropout: self.options.take("hidden_dropout")?,
            drop_path_rate: self.options.take("drop_path_rate")?,
            residual_post_norm: self.options.take("apply_residual_connection_post_layernorm")?,
            output_layernorm: self.options.take("output_layernorm")?,
            parallel_attention_mlp: self.options.take("parallel_attention_mlp")?,
        );
        if is_decoder {
            // The reference gives self-attention and cross-attention the same window, and it never fuses the parameters
            // of cross-attention. So those are fused only if the case's tensors are.
            let has_fused_cross_kv = self.case.inputs.contains_key("param.inter_attention.key_value.weight");
            builder = set_if_some!(builder, cross_window: self.window).fuse_cross_params(has_fused_cross_kv);
        }
        self.check_parameter_count(builder.cost(&one_token())?)?;
        Ok(builder.build(scope)?)
    }

    fn grouped_linear(&mut self, scope: Scope) -> Result<CaseModule> {
        let groups: usize = self.options.require("num_gemms")?;
        let rows_per_group: Vec<u32> = self.options.require("m_splits")?;
        ensure!(
            rows_per_group.len() == groups && groups <= self.case.inputs.len(),
            "num_gemms is {groups}; give a weight and an entry of m_splits for each"
        );
        let mut offset = 0i32;
        let mut offsets = vec![offset];
        for rows in rows_per_group {
            offset = offset.checked_add_unsigned(rows).context("the sum of m_splits overflows")?;
            offsets.push(offset);
        }
        let offsets = Tensor::from_slice(scope.device(), &[groups + 1], &offsets)?;

        let builder = GroupedLinear::builder(groups, self.size("in_features")?, self.size("out_features")?)
            .parallel(self.parallel.clone());
        let builder = set_if_some!(builder, bias: self.options.take("bias")?);
        self.check_parameter_count(builder.cost(&one_token())?)?;
        Ok(CaseModule::GroupedLinear { module: Box::new(builder.build(scope)?), offsets })
    }

    fn moe(&mut self, scope: Scope) -> Result<Moe> {
        let experts = self.experts()?.context("the option num_experts is missing")?;
        let builder = Moe::builder(self.size("hidden_size")?, self.size("ffn_hidden_size")?, experts);
        let builder = set_mlp_options!(builder, self);
        self.check_parameter_count(builder.cost(&one_token())?)?;
        Ok(builder.build(scope)?)
    }

    fn latent_attention(&mut self, scope: Scope) -> Result<LatentAttention> {
        let sizes = LatentSizes {
            query_rank: self.optional_size("q_lora_rank")?,
            kv_rank: self.size("kv_lora_rank")?,
            plain_channels: self.size("qk_nope_head_dim")?,
            rope_channels: self.size("qk_rope_head_dim")?,
            value_channels: self.size("v_head_dim")?,
        };
        let builder = LatentAttention::builder(self.size("hidden_size")?, self.size("num_attention_heads")?, sizes);
        let builder = set_if_some!(builder.parallel(self.parallel.clone()),
            rope: self.rope()?,
            softmax_scale: self.options.take("softmax_scale")?,
            epsilon: self.epsilon()?,
            bias: self.options.take("bias")?,
        );
        self.check_parameter_count(builder.cost(&one_token())?)?;
        Ok(builder.build(scope)?)
    }

    /// A `LayerNormMLP`, and then a norm with the same options.
    fn branch(&mut self, scope: Scope) -> Result<Branch> {
        let options = self.options.clone();
        let norm = Norm::builder(self.size("hidden_size")?).parallel(self.parallel.clone());
        let output_norm = set_norm_options!(norm, self).build(scope.at("output_norm"))?;
        self.options = options;
        let mlp = self.layer_norm_mlp(scope)?;
        ensure!(self.call_options.norm_output == NormOutput::NotReturned, "a Branch cannot return its norm's output");
        Ok(Branch::new(mlp).output_norm(output_norm))
    }

    fn experts(&mut self) -> Result<Option<Experts>> {
        let Some(count) = self.optional_size("num_experts")? else { return Ok(None) };
        let mut experts = Experts::new(count, self.size("top_k")?);
        if let Some(groups) = self.optional_size("num_groups")? {
            experts = experts.group_limit(groups, self.size("group_topk")?);
        }
        Ok(Some(set_if_some!(experts,
            dense_branch: self.options.take("dense_branch")?,
            normalize: self.options.take("normalize_top_k")?,
            scoring: self.options.choose("score_function", &SCORINGS)?,
            scaling_factor: self.options.take("scaling_factor")?,
            selection_bias: self.options.take("selection_bias")?,
            router_bias: self.options.take("router_bias")?,
        )))
    }

    fn size(&mut self, key: &str) -> Result<usize> {
        self.optional_size(key)?.with_context(|| format!("the option {key} is missing"))
    }

    /// Reads a size, which may not exceed the longest axis of the case's tensors. So a mistyped one is refused before
    /// anything is allocated for it.
    fn optional_size(&mut self, key: &str) -> Result<Option<usize>> {
        let Some(value) = self.options.take::<Value>(key)? else { return Ok(None) };
        // `normalized_shape` may be a list with one size.
        let number = match &value {
            Value::Array(list) if list.len() == 1 => &list[0],
            number => number,
        };
        let size = number.as_u64().with_context(|| format!("the option {key} is {value}; use a whole number"))?;
        let axes = self.case.inputs.values().flat_map(|tensor| tensor.shape().iter().copied());
        let longest_axis = axes.max().unwrap_or(0);
        ensure!(
            size <= longest_axis as u64,
            "the option {key} is {size}, but no tensor has a shape with more than {longest_axis}"
        );
        Ok(Some(size as usize))
    }

    /// Refuses a module with far more parameters than the case holds. Sizes that are each plausible can still multiply
    /// to more memory than the machine has.
    fn check_parameter_count(&self, cost: Cost) -> Result<()> {
        // A module that is only a little too large is built, since loading it then names the parameter that differs.
        const SLACK: u64 = 1 << 22;
        let needed = cost.parameters;
        let parameters = self.case.inputs.iter().filter(|(name, _)| name.starts_with("param."));
        let stored: u64 = parameters.map(|(_, tensor)| tensor.shape().elements() as u64).sum();
        ensure!(
            needed <= 2 * stored + SLACK,
            "the options' sizes make {needed} parameters, but the shapes of the param. tensors hold {stored}"
        );
        Ok(())
    }

    fn epsilon(&mut self) -> Result<Option<f32>> {
        Ok(self.options.take("eps")?.or(self.options.take("layernorm_epsilon")?))
    }

    fn parallel_mode(&mut self) -> Result<Option<ParallelMode>> {
        self.call_options.parallel_mode = self.options.choose("parallel_mode", &PARALLEL_MODES)?;
        Ok(self.call_options.parallel_mode)
    }

    fn norm_output(&mut self) -> Result<NormOutput> {
        let is_returned = self.options.flag("return_layernorm_output")?;
        let is_gathered = self.options.flag("return_layernorm_output_gathered")?;
        if is_returned {
            self.call_options.norm_output = if is_gathered { NormOutput::Gathered } else { NormOutput::Ungathered };
        }
        Ok(self.call_options.norm_output)
    }

    fn bias_type(&mut self) -> Result<BiasType> {
        if let Some(bias_type) = self.options.choose("core_attention_bias_type", &BIAS_TYPES)? {
            self.call_options.bias_type = bias_type;
        }
        Ok(self.call_options.bias_type)
    }

    fn window(&mut self) -> Result<Option<Window>> {
        let sides = self.options.take::<[i64; 2]>("window_size")?;
        let Some([left, right]) = sides else { return Ok(None) };
        ensure!(left >= -1 && right >= -1, "the option window_size is {sides:?}; use -1 for no limit");
        self.window = Some(Window { behind: left.try_into().ok(), ahead: right.try_into().ok() });
        Ok(self.window)
    }

    fn activation(&mut self) -> Result<Option<Activation>> {
        let mut activation = self.options.choose("activation", &ACTIVATIONS)?;
        let mut parameters =
            Options::new("the activation parameter", self.options.take("activation_params")?.unwrap_or_default());
        if let Some(Activation::ClampedSwiGlu { limit, alpha, offset }) = &mut activation {
            *limit = parameters.take("limit")?.unwrap_or(*limit);
            *alpha = parameters.take("alpha")?.unwrap_or(*alpha);
            *offset = parameters.take("glu_linear_offset")?.unwrap_or(*offset);
        }
        parameters.check_all_read()?;
        Ok(activation)
    }

    fn rope(&mut self) -> Result<Option<Rope>> {
        let fraction = self.options.take("rotary_percent")?.unwrap_or(1.0);
        let is_interleaved = self.options.flag("rotary_pos_interleaved")?;
        let Some(base) = self.options.take("rotary_base")? else { return Ok(None) };
        Ok(Some(Rope::new(base).fraction(fraction).interleaved(is_interleaved)))
    }

    fn qk_norm(&mut self) -> Result<Option<QkNorm>> {
        let epsilon = self.options.take("qk_norm_eps")?;
        let is_before_rope = self.options.flag("qk_norm_before_rope")?;
        let is_across_heads = self.options.flag("qk_norm_across_heads")?;
        let is_zero_centered = self.options.flag("qk_norm_zero_centered_gamma")?;
        let Some(kind) = self.options.choose("qk_norm_type", &QK_NORMS)? else { return Ok(None) };
        let norm = QkNorm::new(kind).across_heads(is_across_heads).zero_centered_gamma(is_zero_centered);
        Ok(Some(set_if_some!(norm.before_rope(is_before_rope), epsilon: epsilon)))
    }
}
