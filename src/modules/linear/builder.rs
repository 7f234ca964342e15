//! A linear's settings and parameters.

use super::cost::{LinearSizes, linear_cost};
use super::traffic::{Sharding, TrafficPlan, TrafficSettings};
use super::{Linear, OutputSegment};
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::fp8::{OwningLinear, Role, ScaleGroups, ScalingState};
use crate::modules::setters;
use crate::plan::{Cost, Workload};
use crate::tensor::Shape;
use crate::train::{FusedParameter, Init, Parameter, ParameterSpec, Placement, ReplicatedHeads, Scope, Spread};

/// The settings of a [`Linear`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LinearBuilder {
    pub(in crate::modules) in_features: usize,
    pub(in crate::modules) out_features: usize,
    pub(in crate::modules) bias: bool,
    pub(in crate::modules) returns_bias: bool,
    returns_input: bool,
    pub(in crate::modules) init: Init,
    sharding: Sharding,
    pub(in crate::modules) parallel: Parallel,
    segments: Vec<OutputSegment>,
    /// Whether each segment has parameters of its own.
    splits_parameters: bool,
    tied: Option<Parameter>,
    /// For a column-parallel linear. Its parts are the segments, if there are any.
    pub(in crate::modules) replicated_heads: Option<ReplicatedHeads>,
}

impl LinearBuilder {
    pub(super) fn new(in_features: usize, out_features: usize) -> Self {
        Self {
            in_features,
            out_features,
            bias: true,
            returns_bias: false,
            returns_input: false,
            init: Init::default(),
            sharding: Sharding::Replicated,
            parallel: Parallel::default(),
            segments: Vec::new(),
            splits_parameters: false,
            tied: None,
            replicated_heads: None,
        }
    }

    setters! {
        /// Whether there is a bias. Default: yes.
        bias: bool => bias;
        /// Whether the bias is returned instead of added. Default: no.
        return_bias: bool => returns_bias;
        /// Whether the input is returned over the whole sequence. The all-gather then moves it in high precision, and
        /// the cast comes after. Default: no.
        return_gathered_input: bool => returns_input;
        /// The weight's initial values. Default: normal with deviation 0.023.
        init: Init => init;
    }

    /// Shards the output features. With sequence parallelism, the input is all-gathered.
    pub fn column_parallel(self, parallel: Parallel) -> Self {
        Self { sharding: Sharding::Column, parallel, ..self }
    }

    /// Shards the input features. The output is all-reduced or, with sequence parallelism, reduce-scattered.
    pub fn row_parallel(self, parallel: Parallel) -> Self {
        Self { sharding: Sharding::Row, parallel, ..self }
    }

    /// Keeps the whole weight on each rank, for the tokens that the rank holds.
    pub fn replicated(self, parallel: Parallel) -> Self {
        Self { sharding: Sharding::Replicated, parallel, ..self }
    }

    /// Divides the output features into named segments, such as gate and up. Column parallelism shards each on its own.
    pub fn segments(self, segments: &[(&str, usize)]) -> Self {
        let segment = |&(name, features): &(&str, usize)| OutputSegment { name: name.to_owned(), features };
        Self { segments: segments.iter().map(segment).collect(), splits_parameters: false, ..self }
    }

    /// Like [`Self::segments`], with the parameters `NAME_weight` and `NAME_bias` for each. It is still one GEMM.
    pub fn split_parameters(self, segments: &[(&str, usize)]) -> Self {
        Self { splits_parameters: true, ..self.segments(segments) }
    }

    /// Uses an existing parameter as the weight, such as an embedding's. Its shape and placement must fit.
    pub fn tied_weight(self, weight: &Parameter) -> Self {
        Self { tied: Some(weight.clone()), ..self }
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<Linear> {
        let name = scope.module_name("Linear");
        self.check(&name)?;
        scope.transaction(|| self.create(&scope, &name))
    }

    fn create(&self, scope: &Scope, name: &str) -> Result<Linear> {
        let group = self.parallel.group();
        let plan = TrafficPlan::new(TrafficSettings {
            sharding: self.sharding,
            ranks: group.size(),
            is_sequence_parallel: self.parallel.shards_sequence(),
            has_overlap: self.parallel.has_overlap(),
            returns_input: self.returns_input,
        });

        let replicated = || Placement::beside(&self.parallel);
        let sharded = |axis| Placement::within(&self.parallel, Spread::Sharded(axis));
        let weight_placement = match plan.sharding {
            Sharding::Replicated => replicated(),
            Sharding::Column => sharded(0),
            Sharding::Row => sharded(1),
        };
        let bias_placement = if plan.sharding == Sharding::Column { sharded(0) } else { replicated() };

        let weight_specs = self.parameter_specs("weight", &[self.in_features], weight_placement)?;
        let weight = match &self.tied {
            Some(tied) => tie(name, scope, tied, &weight_specs)?,
            None => scope.fused_parameter(weight_specs, self.init)?,
        };
        let mut bias = None;
        if self.bias {
            let bias_specs = self.parameter_specs("bias", &[], bias_placement)?;
            bias = Some(scope.fused_parameter(bias_specs, Init::Constant(0.0))?);
        }

        let scale_groups = ScaleGroups { tensor: group.clone(), context: self.parallel.context().clone() };
        let owner = OwningLinear::new(scope.path());
        let scaling = |role, name| ScalingState::new(scope.claim_path(name), role, scale_groups.clone(), owner.clone());
        Ok(Linear {
            name: name.to_owned(),
            path: scope.path().to_owned(),
            segments: self.segments.clone(),
            replicated_heads: self.replicated_heads.clone(),
            _tie: self.tied.is_some().then(|| weight.tie()),
            adapters: Default::default(),
            weight,
            bias,
            returns_bias: self.returns_bias,
            output_dtype: scope.dtype(),
            plan,
            parallel: self.parallel.clone(),
            input_scaling: scaling(Role::Input, "input_scaling"),
            weight_scaling: scaling(Role::Weight, "weight_scaling"),
            gradient_scaling: scaling(Role::Gradient, "gradient_scaling"),
            rounding_key: scope.rng_key("stochastic_rounding"),
            first_forward: Default::default(),
            first_missing_gradient: Default::default(),
        })
    }

    /// The operations, memory and traffic that the linear would need, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        workload.check()?;
        self.check("Linear")?;
        let plan = self.traffic_plan_for(workload);
        let segments = if self.segments.is_empty() {
            vec![self.out_features]
        } else {
            self.segments.iter().map(|segment| segment.features).collect()
        };
        let replicated_heads = self.replicated_heads.clone();
        let sizes = LinearSizes { in_features: self.in_features, segments, has_bias: self.bias, replicated_heads };
        let cost = linear_cost(workload, &plan, &sizes);
        Ok(if self.tied.is_some() { cost.sharing_its_weight(workload) } else { cost })
    }

    pub(in crate::modules) fn traffic_plan_for(&self, workload: &Workload) -> TrafficPlan {
        let Workload { ranks, shards_sequence: is_sequence_parallel, has_overlap, .. } = *workload;
        let Self { sharding, returns_input, .. } = *self;
        TrafficPlan::new(TrafficSettings { sharding, ranks, is_sequence_parallel, has_overlap, returns_input })
    }

    fn check(&self, name: &str) -> Result<()> {
        let Self { in_features, out_features, .. } = *self;
        ensure!(
            in_features > 0 && out_features > 0,
            Config,
            name,
            "the size is {in_features} in and {out_features} out; use at least 1 for each"
        );
        if self.splits_parameters || !self.segments.is_empty() {
            let total = self.segments.iter().fold(0usize, |total, segment| total.saturating_add(segment.features));
            ensure!(
                total == out_features,
                Config,
                name,
                "the segments have {total} features, but the output has {out_features}"
            );
        }
        ensure!(self.bias || !self.returns_bias, Config, name, "return_bias needs a bias");
        if self.returns_input {
            let has_all_features = self.sharding != Sharding::Row;
            ensure!(has_all_features, Config, name, "a row-parallel linear has only a part of each input to return");
        }
        Ok(())
    }

    /// The parameters of one `kind`, weight or bias. Their shape is the output features followed by `other_axes`.
    fn parameter_specs(
        &self,
        kind: &str,
        other_axes: &[usize],
        mut placement: Placement,
    ) -> Result<Vec<ParameterSpec>> {
        let shape = |features| Shape::new(&[&[features], other_axes].concat());
        if self.splits_parameters {
            let mut specs = Vec::new();
            for (index, segment) in self.segments.iter().enumerate() {
                let name = format!("{}_{kind}", segment.name);
                let replicated_heads = self.replicated_heads.as_ref().and_then(|heads| heads.of_part(index));
                specs.push(ParameterSpec {
                    name,
                    global_shape: shape(segment.features)?,
                    placement: placement.clone().with_replicated_heads(replicated_heads),
                });
            }
            return Ok(specs);
        }
        for segment in &self.segments {
            placement = placement.segment(&segment.name, segment.features);
        }
        let placement = placement.with_replicated_heads(self.replicated_heads.clone());
        Ok(vec![ParameterSpec { name: kind.to_owned(), global_shape: shape(self.out_features)?, placement }])
    }
}

/// Takes `tied` as the weight, if it is just what the linear would have created from `needed`.
fn tie(name: &str, scope: &Scope, tied: &Parameter, needed: &[ParameterSpec]) -> Result<FusedParameter> {
    let path = tied.path();
    let ParameterSpec { global_shape: shape, placement, .. } = &needed[0];
    ensure!(needed.len() == 1, Config, name, "split parameters cannot be tied to {path}");
    ensure!(
        tied.global_shape() == shape,
        Shape,
        name,
        "the tied {path} has shape {}; expected {shape}",
        tied.global_shape()
    );
    ensure!(
        tied.dtype() == scope.dtype(),
        DType,
        name,
        "the tied {path} has dtype {}; expected {}",
        tied.dtype(),
        scope.dtype()
    );
    ensure!(
        tied.device() == scope.device(),
        Device,
        name,
        "the tied {path} is on device {}, not {}",
        tied.device(),
        scope.device()
    );
    ensure!(
        tied.placement().is_equivalent_to(placement),
        Config,
        name,
        "the tied {path} has {:?}; expected {placement:?}",
        tied.placement()
    );
    FusedParameter::single(tied.clone())
}
