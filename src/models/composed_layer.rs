//! A layer that is composed of parts, for the architectures that a `TransformerLayer` cannot hold.
//!
//! Its parameters have the paths of a `TransformerLayer`'s wherever that has the same part.

use std::sync::Arc;

use super::architecture::NAME;
use super::{Architecture, NormPlacement};
use crate::autograd::{Inputs, Tape, Var};
use crate::blocks::{Block, Branch, LatentAttention, LatentAttentionBuilder, LatentSizes, MoeWithSharedExpert};
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::impl_module;
use crate::modules::{
    Activation, AttentionInputs, LayerNormMlp, LayerNormMlpBuilder, Linear, LinearBuilder, Mlp, MlpBuilder, Moe,
    MoeBuilder, MultiheadAttentionBuilder, Norm, NormBuilder, Recompute, TransformerLayerBuilder,
};
use crate::ops::Dropout;
use crate::plan::{Cost, Workload};
use crate::train::{Recomputed, Scope};

/// Attention and an MLP, each in a residual connection.
#[derive(Clone, Debug)]
struct ComposedLayer {
    /// The norm that both branches read, if they share one.
    shared_norm: Option<Norm>,
    attention: Arc<dyn Block>,
    mlp: Branch,
    /// Whether the MLP reads the layer's input, and not attention's result.
    has_parallel_branches: bool,
}

impl_module!(ComposedLayer { shared_norm, attention, mlp, has_parallel_branches: _ });

impl Block for ComposedLayer {
    fn forward_on(&self, tape: &Tape, input: &Var, attention: &AttentionInputs) -> Result<Var> {
        let branch_input = match &self.shared_norm {
            Some(norm) => tape.forward(norm, input)?,
            None => input.clone(),
        };
        let hidden_states = self.attention.forward_on(tape, &branch_input, attention)?.add(input)?;
        let mlp_input = if self.has_parallel_branches { &branch_input } else { &hidden_states };
        self.mlp.forward_on(tape, mlp_input, attention)?.add(&hidden_states)
    }
}

/// An MLP with dropout between its activation and its second linear.
struct MlpWithDropout {
    mlp: Mlp,
    activation: Activation,
    dropout: Dropout,
}

impl_module!(MlpWithDropout { mlp, activation: _, dropout });

impl Block for MlpWithDropout {
    fn forward_on(&self, tape: &Tape, input: &Var, _: &AttentionInputs) -> Result<Var> {
        let inputs = Inputs::new(input).activation(self.activation).dropout(&self.dropout);
        tape.forward(self.mlp.fc2(), tape.forward_with(self.mlp.fc1(), inputs)?.output)
    }
}

/// The settings of a [`ComposedLayer`].
pub(super) struct ComposedLayerBuilder {
    hidden_size: usize,
    shared_norm: Option<NormBuilder>,
    attention: BranchBuilder,
    mlp: BranchBuilder,
    has_parallel_branches: bool,
    parallel: Parallel,
}

struct BranchBuilder {
    /// `None` also if the body has the norm.
    input_norm: Option<NormBuilder>,
    body: Body,
    output_norm: Option<NormBuilder>,
    dropout: f64,
}

enum Body {
    Attention(Box<MultiheadAttentionBuilder>),
    LatentAttention(Box<LatentAttentionBuilder>),
    LayerNormMlp(LayerNormMlpBuilder),
    Mlp(MlpBuilder),
    MlpWithDropout { mlp: MlpBuilder, activation: Activation, probability: f64 },
    Moe(Box<MoeBuilder>),
    MoeWithSharedExpert { moe: Box<MoeBuilder>, shared_expert: MlpBuilder, gate: Option<Box<LinearBuilder>> },
}

impl Architecture {
    /// The layer at `index`. It takes its multi-head attention from `nearest`, the `TransformerLayer` most like it.
    pub(super) fn composed_layer(
        &self,
        index: usize,
        nearest: &TransformerLayerBuilder,
        parallel: &Parallel,
    ) -> Result<ComposedLayerBuilder> {
        ensure!(
            !self.post_norm,
            Config,
            NAME,
            "post_norm needs the plain layer of BERT, but layer {index} has other parts"
        );
        let has_shared_norm = self.norm_placement == NormPlacement::Shared;
        ensure!(self.parallel_residual || !has_shared_norm, Config, NAME, "a shared norm needs parallel_residual");
        let has_input_norms = matches!(self.norm_placement, NormPlacement::Before | NormPlacement::Around);
        let has_output_norms = matches!(self.norm_placement, NormPlacement::After | NormPlacement::Around);
        let norm = |exists: bool| exists.then(|| self.norm().parallel(parallel.clone()));

        let has_attention_norm = has_input_norms && self.has_attention_norm(index);
        let attention_body = match self.latent_attention(index, parallel)? {
            Some(latent) => Body::LatentAttention(Box::new(latent)),
            None => Body::Attention(Box::new(nearest.self_attention().input_norm(has_attention_norm))),
        };
        let attention = BranchBuilder {
            input_norm: norm(has_attention_norm && !matches!(attention_body, Body::Attention(_))),
            body: attention_body,
            output_norm: norm(has_output_norms),
            dropout: self.attention_output_dropout.unwrap_or(self.hidden_dropout),
        };

        let mlp_body = self.mlp_body(index, has_input_norms, parallel)?;
        let mlp = BranchBuilder {
            input_norm: norm(has_input_norms && !matches!(mlp_body, Body::LayerNormMlp(_))),
            body: mlp_body,
            output_norm: norm(has_output_norms),
            dropout: self.hidden_dropout,
        };
        Ok(ComposedLayerBuilder {
            hidden_size: self.hidden_size,
            shared_norm: norm(has_shared_norm),
            attention,
            mlp,
            has_parallel_branches: self.parallel_residual,
            parallel: parallel.clone(),
        })
    }

    fn latent_attention(&self, index: usize, parallel: &Parallel) -> Result<Option<LatentAttentionBuilder>> {
        let Some(kv_rank) = self.kv_rank else { return Ok(None) };
        let sizes = LatentSizes {
            query_rank: self.query_rank,
            kv_rank,
            plain_channels: self.plain_channels,
            rope_channels: self.rope_channels.unwrap_or(0),
            value_channels: self.value_channels.unwrap_or(self.head_dim()),
        };
        let builder = LatentAttention::builder(self.hidden_size, self.heads, sizes)
            .rope(self.rope(index)?)
            .softmax_scale(self.softmax_scale(index))
            .mask_type(self.mask_type())
            .window(self.window(index)?)
            .attention_dropout(self.attention_dropout as f32)
            .bias(self.qkv_bias)
            .parallel(parallel.clone());
        Ok(Some(builder))
    }

    fn mlp_body(&self, index: usize, has_input_norm: bool, parallel: &Parallel) -> Result<Body> {
        let &Self { hidden_size, mlp_bias, activation_dropout, .. } = self;
        let activation = self.mlp_activation()?;
        let width = self.ffn_hidden_size(index);
        let mlp =
            |width| Mlp::builder(hidden_size, width).activation(activation).bias(mlp_bias).parallel(parallel.clone());

        if let Some(experts) = self.layer_experts(index) {
            ensure!(activation_dropout == 0.0, Config, NAME, "experts cannot have activation_dropout");
            let moe = Moe::builder(hidden_size, width, experts).activation(activation).bias(mlp_bias);
            let moe = Box::new(moe.parallel(parallel.clone()));
            if self.shared_expert_width() == 0 {
                return Ok(Body::Moe(moe));
            }
            let gate = Box::new(Linear::builder(hidden_size, 1).bias(false).replicated(parallel.clone()));
            let gate = self.gates_shared_expert.then_some(gate);
            return Ok(Body::MoeWithSharedExpert { moe, shared_expert: mlp(self.shared_expert_width()), gate });
        }
        if activation_dropout != 0.0 {
            return Ok(Body::MlpWithDropout { mlp: mlp(width), activation, probability: activation_dropout });
        }
        if !has_input_norm {
            return Ok(Body::Mlp(mlp(width)));
        }
        let layer_norm_mlp = LayerNormMlp::builder(hidden_size, width)
            .normalization(self.normalization())
            .epsilon(self.epsilon as f32)
            .zero_centered_gamma(self.zero_centered_gamma)
            .norm_bias(self.norm_bias)
            .activation(activation)
            .bias(mlp_bias)
            .parallel(parallel.clone());
        Ok(Body::LayerNormMlp(layer_norm_mlp))
    }
}

impl ComposedLayerBuilder {
    pub fn build(self, scope: &Scope, recompute: Recompute) -> Result<Arc<dyn Block>> {
        scope.transaction(|| {
            let shared_norm = self.shared_norm.map(|norm| norm.build(scope.prefixed("layer_norm_"))).transpose()?;
            let attention = self.attention.build(&scope.at("self_attention"), &self.parallel)?;
            let layer = ComposedLayer {
                shared_norm,
                attention: recomputed_if(recompute == Recompute::Attention, attention),
                mlp: self.mlp.build(&scope.at("layernorm_mlp"), &self.parallel)?,
                has_parallel_branches: self.has_parallel_branches,
            };
            Ok(recomputed_if(recompute == Recompute::Layer, layer))
        })
    }

    pub fn cost(&self, workload: &Workload, recompute: Recompute) -> Result<Cost> {
        let input_bytes = workload.local_activation_bytes(self.hidden_size);
        let mut attention = self.attention.cost(workload)?;
        if recompute == Recompute::Attention {
            attention = attention.recomputed(input_bytes);
        }
        // The gradient of a residual connection, and that of its branch, are alive during the branch's backward.
        let cost = norm_cost(&self.shared_norm, workload)?
            .then(attention.with_extra_temporary(2.0 * input_bytes))
            .then(self.mlp.cost(workload)?.with_extra_temporary(2.0 * input_bytes));
        Ok(if recompute == Recompute::Layer { cost.recomputed(input_bytes) } else { cost })
    }
}

fn recomputed_if(should_recompute: bool, block: impl Block + Clone) -> Arc<dyn Block> {
    if should_recompute { Arc::new(Recomputed(block)) } else { Arc::new(block) }
}

fn norm_cost(norm: &Option<NormBuilder>, workload: &Workload) -> Result<Cost> {
    norm.as_ref().map_or(Ok(Cost::default()), |norm| norm.cost(workload))
}

impl BranchBuilder {
    fn build(self, scope: &Scope, parallel: &Parallel) -> Result<Branch> {
        let input_norm = self.input_norm.map(|norm| norm.build(scope.prefixed("layer_norm_"))).transpose()?;
        let dropout = Dropout::new(scope.clone(), self.dropout as f32)?.parallel(parallel.clone());
        let mut branch = self.body.build(scope)?.dropout(dropout);
        if let Some(norm) = input_norm {
            branch = branch.input_norm(norm);
        }
        if let Some(norm) = self.output_norm {
            branch = branch.output_norm(norm.build(scope.at("output_norm"))?);
        }
        Ok(branch)
    }

    fn cost(&self, workload: &Workload) -> Result<Cost> {
        let body = self.body.cost(workload)?;
        Ok(norm_cost(&self.input_norm, workload)?.then(body).then(norm_cost(&self.output_norm, workload)?))
    }
}

impl Body {
    fn build(self, scope: &Scope) -> Result<Branch> {
        Ok(match self {
            Self::Attention(attention) => Branch::new(attention.build(scope.clone())?),
            Self::LatentAttention(attention) => Branch::new(attention.build(scope.clone())?),
            Self::LayerNormMlp(mlp) => Branch::new(mlp.build(scope.clone())?),
            Self::Mlp(mlp) => Branch::new(mlp.build(scope.clone())?),
            Self::MlpWithDropout { mlp, activation, probability } => {
                let dropout = Dropout::new(scope.at("activation"), probability as f32)?;
                Branch::new(MlpWithDropout { mlp: mlp.build(scope.clone())?, activation, dropout })
            }
            Self::Moe(moe) => Branch::new(moe.build(scope.clone())?),
            Self::MoeWithSharedExpert { moe, shared_expert, gate } => {
                let shared_scope = scope.at("shared_expert");
                let mut body =
                    MoeWithSharedExpert::new(moe.build(scope.clone())?, shared_expert.build(shared_scope.clone())?);
                if let Some(gate) = gate {
                    // Under this name it stays in high precision when weights are compressed, as routers do.
                    body = body.gate(gate.build(shared_scope.at("router"))?);
                }
                Branch::new(body)
            }
        })
    }

    fn cost(&self, workload: &Workload) -> Result<Cost> {
        match self {
            Self::Attention(attention) => attention.cost(workload),
            Self::LatentAttention(attention) => attention.cost(workload),
            Self::LayerNormMlp(mlp) => mlp.cost(workload),
            Self::Mlp(mlp) | Self::MlpWithDropout { mlp, .. } => mlp.cost(workload),
            Self::Moe(moe) => moe.cost(workload),
            Self::MoeWithSharedExpert { moe, shared_expert, gate } => {
                let cost = moe.cost(workload)?.then(shared_expert.cost(workload)?);
                let Some(gate) = gate else { return Ok(cost) };
                Ok(cost.then(gate.cost(&workload.recipe(None))?))
            }
        }
    }
}
