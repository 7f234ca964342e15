//! Many linears of one size, each for its own group of rows.

use std::ops::Range;
use std::sync::Arc;

use crate::comm::{Group, Parallel, split};
use crate::error::{Result, ensure};
use crate::fp8::{AmaxLog, GroupedUse, Recipe, Role, ScalingState, Use};
use crate::kernels::gemm::{Product, grouped};
use crate::kernels::groups::Groups;
use crate::modules::setters;
use crate::ops::Permutation;
use crate::plan::{Cost, Workload};
use crate::tensor::{DType, Operand, Shape, Tensor};
use crate::train::{
    Context, FusedParameter, Init, Module, Parameter, ParameterSpec, Placement, Scope, Spread, Visitor,
};

/// For each group `i` of consecutive rows, `rows · weightiᵀ + biasi`, with the parameters `weight0`, `bias0` and so on.
///
/// Each group has FP8 scales of its own, and may be empty. It runs no collective.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let linear = GroupedLinear::builder(3, 32, 16).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
/// let offsets = Tensor::from_slice(&device, &[4], &[0, 2, 2, 5])?;
/// assert_eq!(*linear.forward(&cx, &input, &offsets)?.0.shape(), [5, 16]);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GroupedLinear {
    name: String,
    weights: FusedParameter,
    biases: Option<FusedParameter>,
    /// Each group's, for the input, the weight and the gradient.
    scaling: [Vec<ScalingState>; 3],
    own: Range<usize>,
    /// This rank's weights, as groups of the rows of one matrix.
    weight_groups: Groups,
}

/// The settings of a [`GroupedLinear`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupedLinearBuilder {
    groups: usize,
    in_features: usize,
    out_features: usize,
    bias: bool,
    init: Init,
    parallel: Parallel,
    owners: Group,
    pub(super) is_gated: bool,
}

/// What a [`GroupedLinear`] keeps for backward: its input and its weights, as they were cast.
#[derive(Debug)]
pub struct GroupedLinearSaved(Option<Box<Kept>>);

#[derive(Debug)]
struct Kept {
    owner: u64,
    recipe: Option<Recipe>,
    training: bool,
    groups: Groups,
    /// Absent if the weights are frozen.
    input: Option<Operand>,
    weights: Operand,
}

impl GroupedLinearBuilder {
    setters! {
        /// Whether there are biases. Default: yes.
        bias: bool => bias;
        /// The weights' first values. Default: normal with deviation 0.023.
        init: Init => init;
        /// How the tokens are sharded, so that the gradients of weights that several ranks hold are summed.
        /// Default: one rank.
        parallel: Parallel => parallel;
        /// Each of these ranks holds only its [`split`] of the groups, and is given only their rows. Default: one rank.
        expert_parallel: Group => owners;
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<GroupedLinear> {
        let name = scope.label("GroupedLinear");
        let Self { groups, out_features: outputs, .. } = &self;
        let ranks = self.owners.size();
        self.check(&name, ranks)?;
        let parts = |kind: &str, columns: &[usize]| {
            let shape = Shape::new(&[&[*outputs], columns].concat())?;
            let mut placement = Placement::beside(&self.parallel);
            if self.is_gated {
                placement = placement.segment("gate", outputs / 2).segment("up", outputs / 2);
            }
            let owners = (0..ranks).flat_map(|rank| split(*groups, ranks, rank).map(move |index| (index, rank)));
            Ok(owners
                .map(|(index, rank)| ParameterSpec {
                    name: format!("{kind}{index}"),
                    global_shape: shape,
                    placement: placement.clone().along(&self.owners, Spread::Owned(rank)),
                })
                .collect())
        };
        let sharing = [self.parallel.group(), self.parallel.context()].map(Group::clone);
        let states = |(role, operand)| {
            (0..*groups)
                .map(|index| {
                    ScalingState::new(scope.claim(&format!("{operand}_scaling{index}")), role, sharing.clone())
                })
                .collect()
        };
        let own = self.owners.shard(*groups);
        let offsets: Vec<_> = (0..=own.len()).map(|index| (index * outputs) as i32).collect();
        scope.building(|| {
            Ok(GroupedLinear {
                name: name.clone(),
                weights: scope.fused_parameter(parts("weight", &[self.in_features])?, self.init)?,
                biases: self
                    .bias
                    .then(|| scope.fused_parameter(parts("bias", &[])?, Init::Constant(0.0)))
                    .transpose()?,
                scaling: [(Role::Input, "input"), (Role::Weight, "weight"), (Role::Gradient, "gradient")].map(states),
                weight_groups: Groups {
                    offsets: Tensor::from_slice(scope.device(), &[offsets.len()], &offsets)?,
                    rows: own.len() * outputs,
                },
                own: own.clone(),
            })
        })
    }

    /// What it would need, without building it, if the workload's ranks share out the groups and each gets one row for
    /// each of its tokens.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        self.cost_with(workload, 1)
    }

    pub(super) fn cost_with(&self, workload: &Workload, rows_per_token: usize) -> Result<Cost> {
        workload.check()?;
        self.check("GroupedLinear", workload.ranks)?;
        Ok(workload.grouped_linear(self.groups, [self.in_features, self.out_features], self.bias, rows_per_token))
    }

    fn check(&self, name: &str, ranks: usize) -> Result<()> {
        let &Self { groups, in_features: inputs, out_features: outputs, .. } = self;
        let most = Permutation::MAX_EXPERTS;
        ensure!(
            (ranks..=most).contains(&groups),
            Config,
            name,
            "there are {groups} groups on {ranks} ranks; use {ranks} to {most}"
        );
        ensure!(
            inputs > 0 && outputs > 0,
            Config,
            name,
            "the size is {inputs} in and {outputs} out; use at least 1 for each"
        );
        let rows = groups.div_ceil(ranks).saturating_mul(outputs);
        ensure!(
            i32::try_from(rows).is_ok(),
            Memory,
            name,
            "a rank's weights have {rows} rows; the limit is {}",
            i32::MAX
        );
        Ok(())
    }
}

impl GroupedLinear {
    /// For this many `groups` over all ranks.
    pub fn builder(groups: usize, in_features: usize, out_features: usize) -> GroupedLinearBuilder {
        let (init, parallel, owners) = Default::default();
        GroupedLinearBuilder { groups, in_features, out_features, bias: true, init, parallel, owners, is_gated: false }
    }

    /// One for each group. Those of other ranks have no rows here.
    pub fn weights(&self) -> &[Parameter] {
        self.weights.parts()
    }

    /// The forward pass on `[rows, in]`. The `I32` `offsets` rise from zero to the number of rows, and have one entry
    /// more than this rank has groups.
    pub fn forward(&self, cx: &Context, input: &Tensor, offsets: &Tensor) -> Result<(Tensor, GroupedLinearSaved)> {
        cx.attempt(&self.name, || {
            let device = cx.device();
            let dtype = self.weights()[0].dtype();
            let weights = self.weights.read(cx)?;
            let biases = self.biases.as_ref().map(|biases| biases.read_dense(cx)).transpose()?;
            input.check(&self.name, "the input", device, &[input.shape().rows(), self.weights.shape()[1]], dtype)?;
            offsets.check(&self.name, "the tensor of offsets", device, &[self.own.len() + 1], DType::I32)?;
            let groups = Groups { offsets: offsets.clone(), rows: input.shape()[0] };
            let keeps = cx.saves() && !self.weights.is_frozen();
            let usage = |role, columnwise| self.usage(cx, role, cx.recipe(), cx.amax_log(), columnwise);
            let weights = match (weights.operand.dense(), usage(Role::Weight, cx.saves())) {
                (Some(dense), Some(usage)) => usage.weights(dense, &self.weight_groups, weights.version)?,
                _ => weights.operand,
            };
            let input = cast(usage(Role::Input, keeps), input, &groups)?;
            let output = grouped::gemm(device, Product::Forward, [&input, &weights], &groups, biases.as_ref())?;
            let kept = || Kept {
                owner: self.scaling[0][0].id(),
                recipe: cx.recipe(),
                training: cx.is_training(),
                groups,
                input: keeps.then(|| input.only_columnwise()),
                weights: weights.only_columnwise(),
            };
            Ok((output, GroupedLinearSaved(cx.saves().then(kept).map(Box::new))))
        })
    }

    /// Adds to the parameters' gradients, zeros for an empty group, and returns the input's.
    pub fn backward(&self, cx: &Context, saved: GroupedLinearSaved, gradient: &Tensor) -> Result<Tensor> {
        cx.attempt(&self.name, || {
            let Kept { owner, recipe, training, groups, input, weights } = *cx.restore(&self.name, saved.0)?;
            let name = &self.name;
            let device = cx.device();
            let learns = !self.weights.is_frozen();
            ensure!(owner == self.scaling[0][0].id(), State, name, "the saved value is another module's");
            ensure!(
                input.is_some() || !learns,
                State,
                name,
                "the weights were frozen in the forward pass, which kept no input"
            );
            groups.offsets.check_device(name, "the saved value", device)?;
            gradient.check(
                name,
                "the gradient",
                device,
                &[groups.rows, self.weights()[0].global_shape()[0]],
                weights.dtype(),
            )?;
            let log = training.then(|| cx.step(name).map(|step| step.amax_log())).transpose()?;
            let operand = cast(self.usage(cx, Role::Gradient, recipe, log, learns), gradient, &groups)?;
            let add = |parameter: &FusedParameter, operands: [&Operand; 2]| {
                parameter.write_gradient(cx, |target| {
                    grouped::weight_gradient(device, operands, &groups, target.buffer, target.should_accumulate)
                })
            };
            if let Some(input) = input.filter(|_| learns) {
                add(&self.weights, [&operand, &input])?;
            }
            if let Some(biases) = self.biases.as_ref().filter(|biases| !biases.is_frozen()) {
                // A bias is the weight of an input that is always one.
                add(
                    biases,
                    [&Tensor::full(device, &[groups.rows, 1], gradient.dtype(), 1.0)?.into(), &gradient.into()],
                )?;
            }
            grouped::gemm(device, Product::InputGradient, [&operand, &weights], &groups, None)
        })
    }

    fn usage(
        &self,
        cx: &Context,
        role: Role,
        recipe: Option<Recipe>,
        log: Option<Arc<AmaxLog>>,
        columnwise: bool,
    ) -> Option<GroupedUse> {
        let recipe = recipe?;
        let states = self.scaling.iter().find(|states| states[0].role() == role)?;
        let usage = |state: &ScalingState| Use {
            log: log.clone(),
            health: cx.health().cloned(),
            columnwise,
            ..Use::alone(recipe, state.clone())
        };
        Some(GroupedUse { uses: states.iter().map(usage).collect(), own: self.own.clone() })
    }
}

fn cast(usage: Option<GroupedUse>, input: &Tensor, groups: &Groups) -> Result<Operand> {
    usage.map_or_else(|| Ok(input.into()), |usage| usage.quantize(input, groups))
}

impl Module for GroupedLinear {
    fn visit(&self, visitor: &mut Visitor) {
        (self.weights(), self.biases.as_ref().map(FusedParameter::parts), &self.scaling).visit(visitor);
    }
}
