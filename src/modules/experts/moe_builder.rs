//! The settings of a mixture of experts, and how they become its parameters and its cost.

use super::dense_branch::DenseBranch;
use super::settings::{RoutingSettings, routing_setters};
use super::{GroupedLinear, GroupedLinearBuilder, Moe, RouterBuilder};
use crate::comm::{Group, Parallel, Traffic};
use crate::error::{Result, ensure};
use crate::modules::projections::ProjectionSettings;
use crate::modules::{Activation, Linear, LinearBuilder, Mlp, MlpBuilder, setters};
use crate::plan::{Cost, Workload, calls};
use crate::train::{Init, Scope};

/// How many experts a [`Moe`] has, how it routes tokens to them, and which ranks hold them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Experts {
    routing: RoutingSettings,
    has_dense_branch: bool,
    expert_group: Option<Group>,
}

impl Experts {
    /// Routes each token to `top_k` of `count` experts.
    pub fn new(count: usize, top_k: usize) -> Self {
        Self { routing: RoutingSettings::new(count, top_k), has_dense_branch: false, expert_group: None }
    }

    routing_setters!();
    setters! {
        /// Whether the router adds the trained parameter `bias` to its logits, as in gpt-oss. Default: no.
        router_bias: bool => routing.has_bias;
        /// Whether every token also goes through a dense MLP of an expert's size, whose parameters are under `dense`. A
        /// softmax over the two outputs of the linear `mix` then weighs the experts' output against that MLP's.
        /// Default: no.
        dense_branch: bool => has_dense_branch;
        /// The ranks that shard the experts, which may be the tensor-, context- or data-parallel group. Default: the
        /// tensor-parallel group.
        expert_parallel: Group => expert_group;
    }
}

/// The settings of a [`Moe`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MoeBuilder {
    pub(super) hidden_size: usize,
    pub(super) ffn_hidden_size: usize,
    pub(super) experts: Experts,
    pub(super) activation: Activation,
    pub(in crate::modules) projections: ProjectionSettings,
}

impl MoeBuilder {
    setters! {
        /// The activation in each expert's MLP. Default: GELU.
        activation: Activation => activation;
        /// Whether the experts have biases. Default: yes.
        bias: bool => projections.has_bias;
        /// How the weights of the router and of `fc1` are initialised. Default: normal with standard deviation 0.023.
        init: Init => projections.init;
        /// How the weights of `fc2` are initialised. Default: normal with standard deviation 0.023.
        output_init: Init => projections.output_init;
        /// How the input is sharded. Each rank routes only its share of the tokens, even if the input is replicated.
        /// Default: one rank.
        parallel: Parallel => projections.parallel;
    }

    /// Builds the module, with its parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<Moe> {
        let name = scope.module_name("Moe");
        self.check(&name)?;
        scope.transaction(|| {
            let router = self.router().build(scope.at("router"))?;
            let fc1 = self.fc1().build(scope.prefixed("fc1_"))?;
            let fc2 = self.fc2().build(scope.prefixed("fc2_"))?;
            let mut dense_branch = None;
            if self.experts.has_dense_branch {
                let mlp = self.dense_mlp().build(scope.at("dense"))?;
                let mix = self.mix_linear().build(scope.at("mix"))?;
                dense_branch = Some(DenseBranch { mlp, mix });
            }

            let parallel = &self.projections.parallel;
            let is_input_replicated = !parallel.shards_sequence();
            Ok(Moe {
                name,
                router,
                fc1,
                activation: self.activation,
                fc2,
                dense_branch,
                expert_group: self.expert_group(),
                replicated_input_group: if is_input_replicated { parallel.group().clone() } else { Group::default() },
            })
        })
    }

    /// Estimates the module's FLOPs, memory and communication under `workload`, without building it.
    ///
    /// It assumes that the workload's ranks shard the experts, and that all experts get equally many tokens.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        workload.check()?;
        self.check("Moe")?;
        let top_k = self.experts.routing.rule.top_k;
        // Each rank routes a shard of the tokens. A replicated input is flattened before it is sharded, as if packed.
        let routed = workload.sequence_parallel(workload.ranks).packed(workload.is_packed || !workload.shards_sequence);
        let router = self.router().cost(&routed)?;
        let fc1 = self.fc1().cost_with(&routed, top_k)?;
        let fc2 = self.fc2().cost_with(&routed, top_k)?;

        let act_out_bytes = top_k as f64 * routed.local_activation_bytes(self.ffn_hidden_size);
        let fc1_out_bytes = if self.activation.is_gated() { 2.0 * act_out_bytes } else { act_out_bytes };
        let activation = Cost::from_activation_bytes(fc1_out_bytes, act_out_bytes + fc1_out_bytes);

        let permuted_bytes = top_k as f64 * routed.local_activation_bytes(self.hidden_size);
        let mut traffic = Traffic::default();
        if workload.ranks > 1 {
            traffic.all_to_all = calls(2, 2.0 * permuted_bytes);
            if !workload.shards_sequence {
                traffic.all_gather = calls(1, workload.local_activation_bytes(self.hidden_size));
            }
        }
        let dispatch_and_combine = Cost {
            forward_traffic: traffic,
            backward_traffic: traffic,
            ..Cost::from_activation_bytes(permuted_bytes, 2.0 * permuted_bytes)
        };

        let mut cost = router.then(fc1).then(activation).then(fc2).then(dispatch_and_combine);
        if self.experts.has_dense_branch {
            let mlp = self.dense_mlp().cost(workload)?;
            let mix = self.mix_linear().cost(&workload.recipe(None))?;
            // The weighted sum saves both of the outputs that it mixes.
            let outputs_bytes = 2.0 * workload.local_activation_bytes(self.hidden_size);
            cost = cost.then(mlp).then(mix).then(Cost::from_activation_bytes(outputs_bytes, 2.0 * outputs_bytes));
        }
        Ok(cost)
    }

    fn check(&self, name: &str) -> Result<()> {
        let size = self.ffn_hidden_size;
        self.activation.check(name)?;
        ensure!(size <= usize::MAX / 2, Memory, name, "the FFN hidden size {size} overflows");
        Ok(())
    }

    fn expert_group(&self) -> Group {
        self.experts.expert_group.clone().unwrap_or_else(|| self.projections.parallel.group().clone())
    }

    /// The router and the experts see only this rank's tokens, with or without sequence parallelism.
    fn routed_parallel(&self) -> Parallel {
        self.projections.parallel.with_sequence_parallel()
    }

    fn router(&self) -> RouterBuilder {
        RouterBuilder::new(self.hidden_size, self.experts.routing.clone())
            .init(self.projections.init)
            .parallel(self.routed_parallel())
    }

    fn fc1(&self) -> GroupedLinearBuilder {
        let is_gated = self.activation.is_gated();
        let out_features = if is_gated { 2 * self.ffn_hidden_size } else { self.ffn_hidden_size };
        let mut fc1 = self.expert_linear(self.hidden_size, out_features).init(self.projections.init);
        fc1.is_gated = is_gated;
        fc1
    }

    fn fc2(&self) -> GroupedLinearBuilder {
        self.expert_linear(self.ffn_hidden_size, self.hidden_size).init(self.projections.output_init)
    }

    fn expert_linear(&self, in_features: usize, out_features: usize) -> GroupedLinearBuilder {
        GroupedLinear::builder(self.experts.routing.experts, in_features, out_features)
            .bias(self.projections.has_bias)
            .parallel(self.routed_parallel())
            .expert_parallel(self.expert_group())
    }

    fn dense_mlp(&self) -> MlpBuilder {
        let ProjectionSettings { has_bias, init, output_init, parallel, .. } = self.projections.clone();
        Mlp::builder(self.hidden_size, self.ffn_hidden_size)
            .activation(self.activation)
            .bias(has_bias)
            .init(init)
            .output_init(output_init)
            .parallel(parallel)
    }

    /// The linear with one logit for the experts' output and one for the dense MLP's.
    fn mix_linear(&self) -> LinearBuilder {
        let ProjectionSettings { has_bias, init, parallel, .. } = self.projections.clone();
        Linear::builder(self.hidden_size, 2).bias(has_bias).init(init).replicated(parallel)
    }
}
