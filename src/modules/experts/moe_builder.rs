//! The settings and parameters of a mixture of experts.

use super::dense_branch::DenseBranch;
use super::{GroupedLinear, GroupedLinearBuilder, Moe, Router, RouterBuilder};
use crate::comm::{Group, Traffic};
use crate::error::{Result, ensure};
use crate::modules::projections::Projections;
use crate::modules::{Activation, Linear, LinearBuilder, Mlp, MlpBuilder, setters};
use crate::plan::{Cost, Workload, calls};
use crate::train::{Init, Scope};

/// How many experts a [`Moe`] has, how it chooses among them, and where they are.
#[derive(Clone, Debug)]
#[must_use]
pub struct Experts {
    count: usize,
    top_k: usize,
    normalizes: bool,
    has_dense_branch: bool,
    owners: Option<Group>,
}

impl Experts {
    /// Each token goes to `top_k` of `count` experts.
    pub fn new(count: usize, top_k: usize) -> Self {
        Self { count, top_k, normalizes: true, has_dense_branch: false, owners: None }
    }

    setters! {
        /// Whether each token's weights are divided by their sum. Default: yes.
        normalize: bool => normalizes;
        /// Whether an MLP of an expert's size, under `dense`, runs on every token too. The softmax of the linear `mix`
        /// then weighs the experts' output against its own. Default: no.
        dense_branch: bool => has_dense_branch;
        /// The ranks that share out the experts: the tensor-, context- or data-parallel ones. Default: the first.
        expert_parallel: Group => owners;
    }
}

/// The settings of a [`Moe`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MoeBuilder {
    pub(super) hidden: usize,
    pub(super) inner: usize,
    pub(super) experts: Experts,
    pub(super) activation: Activation,
    pub(in crate::modules) projections: Projections,
}

impl MoeBuilder {
    setters! {
        /// Default: GELU.
        activation: Activation => activation;
        /// Whether the experts have biases. Default: yes.
        bias: bool => projections.bias;
        /// The first values of the weights that read the input. Default: normal with deviation 0.023.
        init: Init => projections.init;
        /// Those of the weights that write the output. Default: normal with deviation 0.023.
        output_init: Init => projections.output_init;
        /// How the input is sharded. Each rank routes its own share of the tokens either way. Default: one rank.
        parallel: crate::comm::Parallel => projections.parallel;
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<Moe> {
        let name = scope.label("Moe");
        let parallel = &self.projections.parallel;
        let [fc1, fc2] = self.linears(&name)?;
        let branch = |(mlp, mix): (MlpBuilder, LinearBuilder)| {
            Ok(DenseBranch { mlp: mlp.build(scope.at("dense"))?, mix: mix.build(scope.at("mix"))? })
        };
        scope.building(|| {
            Ok(Moe {
                name: name.clone(),
                router: self.router().build(scope.at("router"))?,
                fc1: fc1.build(scope.prefixed("fc1_"))?,
                activation: self.activation,
                fc2: fc2.build(scope.prefixed("fc2_"))?,
                dense: self.dense_branch().map(branch).transpose()?,
                owners: self.owners(),
                sharing: if parallel.shards_sequence() { Group::default() } else { parallel.group().clone() },
            })
        })
    }

    /// What it would need, without building it, if the workload's ranks share out the experts and all are chosen alike.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        workload.check()?;
        let routed = workload.sequence_parallel(workload.ranks).packed(workload.is_packed || !workload.shards_sequence);
        let top_k = self.experts.top_k;
        let [fc1, fc2] = self.linears("Moe")?.map(|linear| linear.cost_with(&routed, top_k));
        let rows = top_k as f64 * routed.between(self.hidden);
        let inner = top_k as f64 * routed.between(self.inner);
        let before = if self.activation.is_gated() { 2.0 * inner } else { inner };
        let mut traffic = Traffic::default();
        if workload.ranks > 1 {
            traffic.all_to_all = calls(2, 2.0 * rows);
            if !workload.shards_sequence {
                traffic.all_gather = calls(1, workload.between(self.hidden));
            }
        }
        let moves =
            Cost { forward_traffic: traffic, backward_traffic: traffic, ..Cost::of_activations(rows, 2.0 * rows) };
        let cost = self
            .router()
            .cost(&routed)?
            .then(fc1?)
            .then(Cost::of_activations(before, inner + before))
            .then(fc2?)
            .then(moves);
        let Some((mlp, mix)) = self.dense_branch() else { return Ok(cost) };
        let outputs = 2.0 * workload.between(self.hidden);
        Ok(cost
            .then(mlp.cost(workload)?)
            .then(mix.cost(&workload.recipe(None))?)
            .then(Cost::of_activations(outputs, 2.0 * outputs)))
    }

    fn owners(&self) -> Group {
        self.experts.owners.clone().unwrap_or_else(|| self.projections.parallel.group().clone())
    }

    fn router(&self) -> RouterBuilder {
        let Experts { count, top_k, normalizes, .. } = &self.experts;
        let Projections { init, parallel, .. } = &self.projections;
        Router::builder(self.hidden, *count, *top_k)
            .normalize(*normalizes)
            .init(*init)
            .parallel(parallel.with_sequence(true))
    }

    fn linears(&self, name: &str) -> Result<[GroupedLinearBuilder; 2]> {
        let &Self { hidden, inner, activation, .. } = self;
        let Projections { bias, init, output_init, parallel, .. } = &self.projections;
        activation.check(name)?;
        ensure!(inner <= usize::MAX / 2, Memory, name, "the inner size {inner} overflows");
        let linear = |inputs, outputs, init: &Init| {
            let builder = GroupedLinear::builder(self.experts.count, inputs, outputs).bias(*bias).init(*init);
            builder.parallel(parallel.with_sequence(true)).expert_parallel(self.owners())
        };
        let mut fc1 = linear(hidden, if activation.is_gated() { 2 * inner } else { inner }, init);
        fc1.is_gated = activation.is_gated();
        Ok([fc1, linear(inner, hidden, output_init)])
    }

    fn dense_branch(&self) -> Option<(MlpBuilder, LinearBuilder)> {
        let Projections { bias, init, output_init, parallel, .. } = self.projections.clone();
        let mlp = Mlp::builder(self.hidden, self.inner)
            .activation(self.activation)
            .bias(bias)
            .init(init)
            .output_init(output_init);
        let mix = Linear::builder(self.hidden, 2).bias(bias).init(init).replicated(parallel.clone());
        self.experts.has_dense_branch.then(|| (mlp.parallel(parallel), mix))
    }
}
