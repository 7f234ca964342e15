//! Many linears of one size, each for its own group of rows, as the experts of a mixture are.

use std::ops::Range;

use crate::comm::{Group, Parallel, split};
use crate::error::{Result, ensure};
use crate::fp8::{GroupedQuantizer, OwningLinear, Role, ScaleGroups, ScalingState};
use crate::kernels::gemm::{GemmKind, grouped};
use crate::kernels::groups::Groups;
use crate::kernels::quantize::fp4::{RandomNumbers, RowIdentity};
use crate::kernels::random::Key;
use crate::modules::linear::casts::{CastSettings, SavedCastSettings};
use crate::modules::linear::cost::{GroupedLinearSizes, grouped_linear_cost};
use crate::modules::linear::saved_weight::SavedWeight;
use crate::modules::linear::traffic::TrafficPlan;
use crate::modules::setters;
use crate::ops::Permutation;
use crate::plan::{Cost, Workload};
use crate::tensor::{DType, Operand, Shape, Tensor, Usage};
use crate::train::{
    Context, FusedParameter, Init, Module, Parameter, ParameterSpec, Placement, Scope, Spread, Visitor, Weight,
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
    /// These three have one state for each group of every rank.
    input_scaling: Vec<ScalingState>,
    weight_scaling: Vec<ScalingState>,
    gradient_scaling: Vec<ScalingState>,
    /// The indices of the groups that this rank holds.
    local_groups: Range<usize>,
    /// This rank's weights, as groups of the rows of one matrix.
    weight_groups: Groups,
    /// For stochastic rounding.
    rounding_key: Key,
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
    expert_group: Group,
    /// Whether the output is the two halves of a gated activation's input, which the placement then names.
    pub(super) is_gated: bool,
}

/// What a [`GroupedLinear`] saves for its backward pass: its input and its weights, as they were cast.
#[derive(Clone, Debug)]
pub struct GroupedLinearSaved(Option<Box<SavedForBackward>>);

crate::impl_visit_tensors!(GroupedLinearSaved(saved));

#[derive(Clone, Debug)]
struct SavedForBackward {
    linear_id: u64,
    cast_settings: SavedCastSettings,
    groups: Groups,
    /// For wgrad. It is absent if the weights were frozen.
    input: Option<Operand>,
    /// For dgrad.
    weights: SavedWeight,
}

crate::impl_visit_tensors!(SavedForBackward { groups, input, weights, linear_id: _, cast_settings: _ });

impl GroupedLinearBuilder {
    setters! {
        /// Whether there are biases. Default: yes.
        bias: bool => bias;
        /// The weights' initial values. Default: normal with deviation 0.023.
        init: Init => init;
        /// How the tokens are sharded, so that the gradients of weights that several ranks hold are summed.
        /// Default: one rank.
        parallel: Parallel => parallel;
        /// Each of these ranks holds only its [`split`] of the groups, and is given only their rows. Default: one rank.
        expert_parallel: Group => expert_group;
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<GroupedLinear> {
        let name = scope.module_name("GroupedLinear");
        self.check(&name, self.expert_group.size())?;
        scope.transaction(|| self.create(&scope, &name))
    }

    fn create(&self, scope: &Scope, name: &str) -> Result<GroupedLinear> {
        let weights = scope.fused_parameter(self.parameter_specs("weight", &[self.in_features])?, self.init)?;
        let mut biases = None;
        if self.bias {
            biases = Some(scope.fused_parameter(self.parameter_specs("bias", &[])?, Init::Constant(0.0))?);
        }

        let scale_groups = ScaleGroups::new(&self.parallel);
        let owner = OwningLinear::new(scope.path());
        let scaling = |role, name: &str| -> Vec<ScalingState> {
            let paths = (0..self.groups).map(|index| scope.claim_path(&format!("{name}{index}")));
            paths.map(|path| ScalingState::new(path, role, scale_groups.clone(), owner.clone())).collect()
        };
        let input_scaling = scaling(Role::Input, "input_scaling");
        let weight_scaling = scaling(Role::Weight, "weight_scaling");
        let gradient_scaling = scaling(Role::Gradient, "gradient_scaling");

        let local_groups = self.expert_group.shard(self.groups);
        let offsets: Vec<_> = (0..=local_groups.len()).map(|index| (index * self.out_features) as i32).collect();
        let weight_groups = Groups {
            offsets: Tensor::from_slice(scope.device(), &[offsets.len()], &offsets)?,
            rows: local_groups.len() * self.out_features,
        };
        let name = name.to_owned();
        Ok(GroupedLinear {
            name,
            weights,
            biases,
            input_scaling,
            weight_scaling,
            gradient_scaling,
            local_groups,
            weight_groups,
            rounding_key: scope.rng_key("stochastic_rounding"),
        })
    }

    /// Each group's parameter of one `kind`, weight or bias. Its shape is the output features followed by `other_axes`.
    fn parameter_specs(&self, kind: &str, other_axes: &[usize]) -> Result<Vec<ParameterSpec>> {
        let global_shape = Shape::new(&[&[self.out_features], other_axes].concat())?;
        let mut placement = Placement::beside(&self.parallel);
        if self.is_gated {
            placement = placement.segment("gate", self.out_features / 2).segment("up", self.out_features / 2);
        }
        let ranks = self.expert_group.size();
        let mut specs = Vec::new();
        for rank in 0..ranks {
            for index in split(self.groups, ranks, rank) {
                let placement = placement.clone().along(&self.expert_group, Spread::Owned(rank));
                specs.push(ParameterSpec { name: format!("{kind}{index}"), global_shape, placement });
            }
        }
        Ok(specs)
    }

    /// The operations and memory that it would need, without building it. The workload's ranks share out the groups,
    /// and each token is one row.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        self.cost_with(workload, 1)
    }

    pub(super) fn cost_with(&self, workload: &Workload, rows_per_token: usize) -> Result<Cost> {
        workload.check()?;
        self.check("GroupedLinear", workload.ranks)?;
        let Self { groups, in_features, out_features, bias: has_bias, .. } = *self;
        let sizes = GroupedLinearSizes { groups, in_features, out_features, has_bias, rows_per_token };
        Ok(grouped_linear_cost(workload, &sizes))
    }

    fn check(&self, name: &str, ranks: usize) -> Result<()> {
        let &Self { groups, in_features, out_features, .. } = self;
        let max_groups = Permutation::MAX_EXPERTS;
        ensure!(
            (ranks..=max_groups).contains(&groups),
            Config,
            name,
            "there are {groups} groups on {ranks} ranks; use {ranks} to {max_groups}"
        );
        ensure!(
            in_features > 0 && out_features > 0,
            Config,
            name,
            "the size is {in_features} in and {out_features} out; use at least 1 for each"
        );
        let rows = groups.div_ceil(ranks).saturating_mul(out_features);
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
    /// `groups` is the number of groups over all ranks.
    pub fn builder(groups: usize, in_features: usize, out_features: usize) -> GroupedLinearBuilder {
        GroupedLinearBuilder {
            groups,
            in_features,
            out_features,
            bias: true,
            init: Init::default(),
            parallel: Parallel::default(),
            expert_group: Group::default(),
            is_gated: false,
        }
    }

    /// One weight for each group. Those that other ranks hold have no rows here.
    pub fn weights(&self) -> &[Parameter] {
        self.weights.parts()
    }

    /// The forward pass on `[rows, in]`. The `I32` `offsets` rise from zero to the number of rows, and have one entry
    /// more than this rank has groups.
    pub fn forward(&self, cx: &Context, input: &Tensor, offsets: &Tensor) -> Result<(Tensor, GroupedLinearSaved)> {
        cx.attempt(&self.name, || self.run_forward(cx, input, offsets))
    }

    /// Adds to the parameters' gradients, and returns the input's. An empty group adds zeros.
    pub fn backward(&self, cx: &Context, saved: GroupedLinearSaved, gradient: &Tensor) -> Result<Tensor> {
        cx.attempt(&self.name, || self.run_backward(cx, *cx.unwrap_saved(&self.name, saved.0)?, gradient))
    }

    fn run_forward(&self, cx: &Context, input: &Tensor, offsets: &Tensor) -> Result<(Tensor, GroupedLinearSaved)> {
        let device = cx.device();
        let weights = self.weights.read(cx)?;
        let biases = match &self.biases {
            Some(biases) => Some(biases.read_dense(cx)?),
            None => None,
        };

        let input_shape = [input.shape().rows(), self.weights.shape()[1]];
        input.check(&self.name, "the input", device, &input_shape, weights.operand.dtype())?;
        offsets.check(&self.name, "the tensor of offsets", device, &[self.local_groups.len() + 1], DType::I32)?;
        let groups = Groups { offsets: offsets.clone(), rows: input.shape()[0] };
        if let Some(log) = cx.importance_log() {
            for (weight, group) in self.weights.parts().chunks(1).zip(groups.to_host()?) {
                log.record(weight, &input.leading_rows(group.rows)?)?;
            }
        }

        let casts = CastSettings::forward(cx, &self.input_scaling[0], self.weights.is_frozen());
        let weights = self.cast_weights(&casts, &self.weight_scaling, weights)?;
        let input = self.cast(&casts, &self.input_scaling, input, &groups)?;

        let output = grouped::gemm(device, GemmKind::Fprop, &input, &weights.operand, &groups, biases.as_ref())?;

        let saved = cx.saves().then(|| SavedForBackward {
            linear_id: self.id(),
            cast_settings: casts.saved(self.draw_random_numbers(cx, &casts)),
            groups,
            input: casts.needs_wgrad.then(|| input.with_usage(Usage::COLUMNWISE)),
            weights: SavedWeight::new(&casts, &weights, &self.weight_scaling),
        });
        Ok((output, GroupedLinearSaved(saved.map(Box::new))))
    }

    fn run_backward(&self, cx: &Context, saved: SavedForBackward, gradient: &Tensor) -> Result<Tensor> {
        self.check_gradient(cx, &saved, gradient)?;
        let SavedForBackward { cast_settings, groups, input, weights, .. } = saved;
        let device = cx.device();

        let casts = CastSettings::backward(cx, &self.name, &cast_settings, self.weights.is_frozen())?;
        let grad_output = self.cast(&casts, &self.gradient_scaling, gradient, &groups)?;

        let wgrad = |parameter: &FusedParameter, grad_output: &Operand, input: &Operand| {
            let operands = [grad_output, input].map(|operand| operand.with_usage(Usage::COLUMNWISE));
            let device = device.clone();
            let groups = groups.clone();
            parameter.write_gradient_or_defer(cx, move |target| {
                let [grad_output, input] = &operands;
                grouped::wgrad(&device, grad_output, input, &groups, target.buffer, target.mode)
            })
        };
        if let Some(input) = input
            && casts.needs_wgrad
        {
            wgrad(&self.weights, &grad_output, &input)?;
        }
        if let Some(biases) = &self.biases
            && !biases.is_frozen()
        {
            // A bias is the weight of an input that is always one.
            let ones = Tensor::full(device, &[groups.rows, 1], gradient.dtype(), 1.0)?;
            wgrad(biases, &ones.into(), &gradient.into())?;
        }

        let weights = match weights {
            SavedWeight::Kept(weights) => weights,
            SavedWeight::Reread(reread) => {
                let weights = self.weights.read(cx)?;
                reread.check(&self.name, &weights)?;
                self.cast_weights(&casts.without_recording(), &reread.states, weights)?
                    .operand
                    .with_usage(Usage::COLUMNWISE)
            }
        };
        grouped::gemm(device, GemmKind::Dgrad, &grad_output, &weights, &groups, None)
    }

    /// A routed row no longer says which token it is, so its numbers go by its place in its group. The key tells the
    /// slices of a batch apart.
    fn draw_random_numbers(&self, cx: &Context, casts: &CastSettings<'_>) -> Option<RandomNumbers> {
        let numbers = casts.draw_random_numbers(self.rounding_key)?;
        let batch = cx.batch();
        let key = numbers.key.with(batch.first_token.unwrap_or(batch.first_sample) as u64);
        Some(RandomNumbers { key, rows: RowIdentity::InGroup { first_group: self.local_groups.start }, ..numbers })
    }

    fn cast_weights(&self, casts: &CastSettings<'_>, states: &[ScalingState], weights: Weight) -> Result<Weight> {
        let Some((dense, quantizer)) = weights.operand.dense().zip(self.quantizer(casts, states)) else {
            // Either there is no recipe, or the weights are compressed and the GEMM reads their codes as they are.
            return Ok(weights);
        };
        Ok(Weight { operand: quantizer.weights(dense, &self.weight_groups, weights.residence.cache_key())?, ..weights })
    }

    fn check_gradient(&self, cx: &Context, saved: &SavedForBackward, gradient: &Tensor) -> Result<()> {
        let name = &self.name;
        ensure!(saved.linear_id == self.id(), State, name, "the saved value is another module's");
        ensure!(
            saved.input.is_some() || self.weights.is_frozen(),
            State,
            name,
            "the weights were frozen in the forward pass, which kept no input"
        );
        saved.groups.offsets.check_device(name, "the saved value", cx.device())?;
        let output_shape = [saved.groups.rows, self.weights()[0].global_shape()[0]];
        gradient.check(name, "the gradient", cx.device(), &output_shape, self.weights()[0].dtype())
    }

    /// Clones share it.
    fn id(&self) -> u64 {
        self.input_scaling[0].id()
    }

    /// The quantiser for the operand that `states` belong to, or nothing if the pass runs in high precision.
    fn quantizer(&self, casts: &CastSettings<'_>, states: &[ScalingState]) -> Option<GroupedQuantizer> {
        // Each group's rows are all on one rank, so nothing is gathered and no amax is shared during a pass.
        let one_rank = Parallel::default();
        let quantizers = states.iter().map(|state| casts.quantizer(state, &TrafficPlan::LOCAL, &one_rank));
        Some(GroupedQuantizer {
            quantizers: quantizers.collect::<Option<_>>()?,
            local_groups: self.local_groups.clone(),
        })
    }

    fn cast(
        &self,
        casts: &CastSettings<'_>,
        states: &[ScalingState],
        tensor: &Tensor,
        groups: &Groups,
    ) -> Result<Operand> {
        match self.quantizer(casts, states) {
            Some(quantizer) => quantizer.quantize(tensor, groups),
            None => Ok(tensor.into()),
        }
    }
}

impl Module for GroupedLinear {
    fn visit(&self, visitor: &mut Visitor) {
        self.weights().visit(visitor);
        self.biases.as_ref().map(FusedParameter::parts).visit(visitor);
        self.input_scaling.visit(visitor);
        self.weight_scaling.visit(visitor);
        self.gradient_scaling.visit(visitor);
    }
}
