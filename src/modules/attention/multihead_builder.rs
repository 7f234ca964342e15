//! The settings and parameters of multi-head attention.

use super::multihead::HeadLayout;
use super::positional::HeadTransform;
use super::settings::AttentionSettings;
use super::{DotProductAttentionBuilder, MultiheadAttention, QkNorm, attention_setters};
use crate::error::{Result, ensure};
use crate::modules::input_norm::InputNorm;
use crate::modules::norm::{NormSettings, norm_setters};
use crate::modules::projections::{Projections, projection_setters};
use crate::modules::{LinearBuilder, NormOutput, setters};
use crate::ops::Rope;
use crate::plan::{Cost, Workload};
use crate::tensor::Shape;
use crate::train::Scope;

/// The settings of a [`MultiheadAttention`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MultiheadAttentionBuilder {
    pub(in crate::modules) hidden: usize,
    pub(in crate::modules) channels: Option<usize>,
    pub(in crate::modules) attention: AttentionSettings,
    pub(in crate::modules) projections: Projections,
    pub(in crate::modules) norm: NormSettings,
    pub(in crate::modules) norm_output: NormOutput,
    pub(in crate::modules) fused: bool,
    pub(in crate::modules) interleaved: bool,
    pub(in crate::modules) rope: Option<Rope>,
    pub(in crate::modules) qk_norm: Option<QkNorm>,
    pub(in crate::modules) input_norm: bool,
    pub(in crate::modules) cross: bool,
    pub(in crate::modules) proj_bias: Option<bool>,
}

macro_rules! multihead_setters {
    ($($field:ident)?) => {
        $crate::modules::setters! {
            /// The channels of a head. Default: the hidden size over the heads.
            kv_channels: usize => $($field.)?channels;
            /// Whether queries, keys and values share one `weight`, instead of having `query_weight` and so on. They
            /// share one GEMM either way. Default: no.
            fuse_qkv_params: bool => $($field.)?fused;
            /// Whether a fused weight keeps each key/value group's rows together, instead of all queries first.
            /// Default: yes.
            qkv_weight_interleaved: bool => $($field.)?interleaved;
            /// Whether the output projection has a bias. Default: as the other linears.
            proj_bias: bool => $($field.)?proj_bias;
            /// Turns the queries and keys of self-attention. Default: none.
            rope: $crate::ops::Rope => $($field.)?rope;
            /// Default: none.
            qk_norm: $crate::modules::QkNorm => $($field.)?qk_norm;
            /// Whether the output of the norm before self-attention is returned. Default: no.
            norm_output: $crate::modules::NormOutput => $($field.)?norm_output;
        }
    };
}
pub(in crate::modules) use multihead_setters;

impl MultiheadAttentionBuilder {
    pub(super) fn new(hidden: usize, heads: usize) -> Self {
        Self {
            hidden,
            channels: None,
            attention: AttentionSettings::new(heads, 0.1),
            projections: Projections::default(),
            norm: NormSettings::default(),
            norm_output: NormOutput::NotReturned,
            fused: false,
            interleaved: true,
            rope: None,
            qk_norm: None,
            input_norm: false,
            cross: false,
            proj_bias: None,
        }
    }

    multihead_setters!();
    attention_setters!(attention);
    projection_setters!(projections);
    norm_setters!(norm);
    setters! {
        /// Whether a norm comes first. Default: no.
        input_norm: bool => input_norm;
        /// Whether keys and values come from an encoder output, which is not normalised. Default: no.
        cross_attention: bool => cross;
        /// Whether `proj.bias` is returned instead of added. Default: no.
        return_bias: bool => projections.return_bias;
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<MultiheadAttention> {
        let name = scope.label("MultiheadAttention");
        let parallel = &self.projections.parallel;
        let hidden = self.hidden;
        let channels = self.channels(&name)?;
        let heads = self.attention.heads;
        let groups = self.attention.groups();
        ensure!(
            !self.cross || self.rope.is_none(),
            Config,
            name,
            "rotary embeddings are for self-attention, not cross-attention"
        );
        let all = [("query", heads), ("key", groups), ("value", groups)];
        let (from_input, from_encoder) = all.split_at(if self.cross { 1 } else { 3 });
        let first = scope.at(match (self.cross, self.input_norm) {
            (false, true) => "layernorm_qkv",
            (false, false) => "qkv",
            (true, true) => "layernorm_query",
            (true, false) => "query_layer",
        });
        scope.building(|| {
            let norm = InputNorm::new(
                &name,
                &first,
                hidden,
                self.input_norm.then_some(self.norm),
                self.norm_output,
                parallel,
            )?;
            let (linear, layout) =
                self.projection(from_input, channels, self.fused || (self.cross && !self.input_norm));
            let input =
                (linear.return_gathered_input(self.norm_output == NormOutput::Gathered).build(first.clone())?, layout);
            let encoder = self.cross.then(|| self.projection(from_encoder, channels, self.fused));
            let transform = |name| HeadTransform::new(&scope.at(name), channels, self.qk_norm, self.rope, parallel);
            let core =
                DotProductAttentionBuilder { attention: self.attention.clone(), channels, parallel: parallel.clone() };
            Ok(MultiheadAttention {
                norm,
                input,
                encoder: encoder
                    .map(|(linear, layout)| linear.build(scope.at("key_value")).map(|linear| (linear, layout)))
                    .transpose()?,
                transforms: [transform("q_norm")?, transform("k_norm")?],
                core: core.build(scope.at("core_attention"))?,
                proj: self.output_projection(channels).build(scope.at("proj"))?,
            })
        })
    }

    /// What it would need, without building it. An encoder output counts as long as the input.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        let channels = self.channels("MultiheadAttention")?;
        let heads = self.attention.heads;
        let groups = self.attention.groups();
        let mut core = self.attention.cost(workload, channels)?;
        if workload.recipe.is_none() {
            // The output projection keeps the same tensor.
            let output = workload.whole(workload.share(heads) * channels as f64);
            core = Cost { saved_bytes: core.saved_bytes.saturating_sub(output as u64), ..core }.holding(output);
        }
        let all = [("query", heads), ("key", groups), ("value", groups)];
        let (from_input, from_encoder) = all.split_at(if self.cross { 1 } else { 3 });
        let linear = |parts| self.projection(parts, channels, false).0;
        let parts = [
            self.input_norm.then(|| workload.norm(self.hidden, self.norm.kind.vectors())),
            Some(linear(from_input).return_gathered_input(self.norm_output == NormOutput::Gathered).cost(workload)?),
            self.cross.then(|| linear(from_encoder).cost(workload)).transpose()?,
            self.qk_norm.map(|norm| norm.cost(workload, heads, channels).then(norm.cost(workload, groups, channels))),
            Some(core.then(self.output_projection(channels).cost(workload)?)),
        ];
        Ok(parts.into_iter().flatten().fold(Cost::default(), Cost::then))
    }

    fn output_projection(&self, channels: usize) -> LinearBuilder {
        let linear = self.projections.outward(self.attention.heads * channels, self.hidden);
        linear.bias(self.proj_bias.unwrap_or(self.projections.bias))
    }

    fn channels(&self, name: &str) -> Result<usize> {
        self.attention.check(name, self.projections.parallel.attention_ranks())?;
        let hidden = self.hidden;
        let heads = self.attention.heads;
        let divides = self.channels.is_some() || hidden.is_multiple_of(heads);
        ensure!(
            divides,
            Config,
            name,
            "{heads} heads do not divide the hidden size {hidden}; change either, or set kv_channels"
        );
        let channels = self.channels.unwrap_or(hidden / heads);
        ensure!(channels > 0, Config, name, "a head has 0 channels; use at least 1");
        Shape::new(&[3, heads, channels])?;
        Ok(channels)
    }

    /// The linear that makes these named numbers of heads, and how they lie in its output on this rank.
    fn projection(&self, parts: &[(&str, usize)], channels: usize, fused: bool) -> (LinearBuilder, HeadLayout) {
        let segments: Vec<_> = parts.iter().map(|&(name, heads)| (name, heads * channels)).collect();
        let linear = self.projections.inward(self.hidden, segments.iter().map(|segment| segment.1).sum());
        let ranks = self.projections.parallel.group().size();
        let (linear, blocks) = match (fused, self.interleaved) {
            (false, _) => (linear.split_parameters(&segments), 1),
            (true, false) => (linear.segments(&segments), 1),
            (true, true) => (linear, self.attention.groups() / ranks),
        };
        (linear, HeadLayout { blocks, heads: parts.iter().map(|part| part.1 / ranks / blocks).collect(), channels })
    }
}
