//! A linear's settings and parameters.

use super::{Linear, Sharding};
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::fp8::{Role, ScalingState};
use crate::modules::setters;
use crate::plan::{Cost, LinearShape, Workload};
use crate::tensor::Shape;
use crate::train::{FusedParameter, Init, Parameter, ParameterSpec, Placement, Scope, Spread};

/// The settings of a [`Linear`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LinearBuilder {
    pub(in crate::modules) in_features: usize,
    out_features: usize,
    pub(in crate::modules) bias: bool,
    pub(in crate::modules) returns_bias: bool,
    returns_input: bool,
    pub(in crate::modules) init: Init,
    sharding: Sharding,
    pub(in crate::modules) parallel: Parallel,
    segments: Vec<(String, usize)>,
    split: bool,
    tied: Option<Parameter>,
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
            split: false,
            tied: None,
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
        /// The weight's first values. Default: normal with deviation 0.023.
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

    /// Names consecutive runs of output features, such as gate and up. Column parallelism shards each on its own.
    pub fn segments(self, segments: &[(&str, usize)]) -> Self {
        Self { segments: segments.iter().map(|&(name, rows)| (name.to_owned(), rows)).collect(), split: false, ..self }
    }

    /// Like [`Self::segments`], with the parameters `NAME_weight` and `NAME_bias` for each. It is still one GEMM.
    pub fn split_parameters(self, segments: &[(&str, usize)]) -> Self {
        Self { split: true, ..self.segments(segments) }
    }

    /// Uses an existing parameter as the weight, such as an embedding's. Its shape and placement must fit.
    pub fn tied_weight(self, weight: &Parameter) -> Self {
        Self { tied: Some(weight.clone()), ..self }
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<Linear> {
        let name = scope.label("Linear");
        self.check(&name)?;
        scope.building(|| {
            let group = self.parallel.group();
            let sharding = if group.size() > 1 { self.sharding } else { Sharding::Replicated };
            let beside = Placement::beside(&self.parallel);
            let sharded = |axis| Placement::within(&self.parallel, Spread::Sharded(axis));
            let (of_weight, of_bias) = match sharding {
                Sharding::Replicated => (beside.clone(), beside),
                Sharding::Column => (sharded(0), sharded(0)),
                Sharding::Row => (sharded(1), beside),
            };
            let weights = self.parts("weight", &[self.in_features], &of_weight)?;
            let weight = match &self.tied {
                Some(tied) => tie(&name, &scope, tied, &weights)?,
                None => scope.fused_parameter(weights, self.init)?,
            };
            let bias = self
                .bias
                .then(|| scope.fused_parameter(self.parts("bias", &[], &of_bias)?, Init::Constant(0.0)))
                .transpose()?;
            let sharing = [group.clone(), self.parallel.context().clone()];
            let scaling = |role, operand| ScalingState::new(scope.claim(operand), role, sharing.clone());
            Ok(Linear {
                name: name.clone(),
                path: scope.path().to_owned(),
                segments: self.segments.clone(),
                _tie: self.tied.is_some().then(|| weight.tie()),
                adapters: Default::default(),
                weight,
                bias,
                returns_bias: self.returns_bias,
                returns_input: self.returns_input,
                sharding,
                parallel: self.parallel.clone(),
                input_scaling: scaling(Role::Input, "input_scaling"),
                weight_scaling: scaling(Role::Weight, "weight_scaling"),
                gradient_scaling: scaling(Role::Gradient, "gradient_scaling"),
            })
        })
    }

    /// What it would need, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        workload.check()?;
        self.check("Linear")?;
        let runs = self.segments.iter().map(|segment| segment.1);
        let cost = workload.linear(&LinearShape {
            inputs: self.in_features,
            outputs: if self.segments.is_empty() { vec![self.out_features] } else { runs.collect() },
            sharding: self.sharding,
            bias: self.bias,
            returns_input: self.returns_input,
        });
        Ok(self.tied.as_ref().map_or(cost, |_| cost.sharing_its_weight(workload)))
    }

    fn check(&self, name: &str) -> Result<()> {
        let inputs = self.in_features;
        let outputs = self.out_features;
        ensure!(
            inputs > 0 && outputs > 0,
            Config,
            name,
            "the size is {inputs} in and {outputs} out; use at least 1 for each"
        );
        let rows = self.segments.iter().fold(0usize, |rows, segment| rows.saturating_add(segment.1));
        let covered = rows == outputs || (self.segments.is_empty() && !self.split);
        ensure!(covered, Config, name, "the segments have {rows} features, but the output has {outputs}");
        ensure!(self.bias || !self.returns_bias, Config, name, "return_bias needs a bias");
        let has_whole_input = self.sharding != Sharding::Row || !self.returns_input;
        ensure!(has_whole_input, Config, name, "a row-parallel linear has only a part of each input to return");
        Ok(())
    }

    /// The name, global shape and placement of each parameter of one `kind`.
    fn parts(&self, kind: &str, columns: &[usize], placement: &Placement) -> Result<Vec<ParameterSpec>> {
        let shape = |rows| Shape::new(&[&[rows], columns].concat());
        if self.split {
            return self
                .segments
                .iter()
                .map(|(name, rows)| {
                    Ok(ParameterSpec {
                        name: format!("{name}_{kind}"),
                        global_shape: shape(*rows)?,
                        placement: placement.clone(),
                    })
                })
                .collect();
        }
        let placement =
            self.segments.iter().fold(placement.clone(), |placement, (name, rows)| placement.segment(name, *rows));
        Ok(vec![ParameterSpec { name: kind.to_owned(), global_shape: shape(self.out_features)?, placement }])
    }
}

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
        tied.placement().is_like(placement),
        Config,
        name,
        "the tied {path} has {:?}; expected {placement:?}",
        tied.placement()
    );
    FusedParameter::single(tied.clone())
}
