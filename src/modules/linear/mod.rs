//! The one linear layer, which holds all FP8 and parallel logic.

mod adapter;
mod backward;
mod builder;
mod epilogue;
mod forward;

use std::sync::{Arc, Mutex};

use super::InputGradients;
use crate::comm::{Group, Parallel};
use crate::error::{Result, ensure};
use crate::fp8::{AmaxLog, Quantizer, Recipe, Role, ScalingState, Use};
use crate::plan::Sharding;
use crate::tensor::{Operand, Shape, Tensor};
use crate::train::{Context, FusedParameter, Layer, Module, Parameter, TieGuard, Visitor};
pub use adapter::AdapterSite;
pub use builder::LinearBuilder;
pub use epilogue::Epilogue;

/// `input · weightᵀ + bias`, with the parameters `weight` of `[out, in]` and `bias`.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let linear = Linear::builder(32, 64).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
/// Autocast::new(&device, Recipe::delayed(Format::Hybrid))?.step(&linear, |cx| {
///     let (output, saved) = linear.forward(cx, &input)?;
///     linear.backward(cx, saved, &output)
/// })?;
/// assert_eq!(*linear.weight().gradient()?.unwrap().shape(), [64, 32]);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    name: String,
    path: String,
    segments: Vec<(String, usize)>,
    _tie: Option<TieGuard>,
    adapters: Arc<Mutex<Vec<adapter::Attached>>>,
    weight: FusedParameter,
    bias: Option<FusedParameter>,
    returns_bias: bool,
    returns_input: bool,
    /// On one rank, a linear is always replicated.
    sharding: Sharding,
    parallel: Parallel,
    input_scaling: ScalingState,
    weight_scaling: ScalingState,
    gradient_scaling: ScalingState,
}

/// The results of [`Linear::forward_with`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinearOutputs {
    /// In the form that the epilogue's quantiser asked for.
    pub output: Operand,
    /// The bias, if it is returned instead of added.
    pub bias: Option<Tensor>,
    /// The input over the whole sequence, if that is returned.
    pub gathered_input: Option<Tensor>,
}

/// The gradients of [`LinearOutputs`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LinearGradients {
    pub(super) output: Tensor,
    pub(super) bias: Option<Tensor>,
    pub(super) gathered_input: Option<Tensor>,
}

impl LinearGradients {
    /// The output's gradient.
    pub fn new(output: &Tensor) -> Self {
        Self { output: output.clone(), bias: None, gathered_input: None }
    }

    /// A returned bias's gradient from this rank's tokens. It is required unless the bias is frozen.
    pub fn bias(self, gradient: &Tensor) -> Self {
        Self { bias: Some(gradient.clone()), ..self }
    }

    /// This rank's contribution to the gathered input's gradient.
    pub fn gathered_input(self, contribution: &Tensor) -> Self {
        Self { gathered_input: Some(contribution.clone()), ..self }
    }
}

/// What a [`Linear`] keeps for backward: this rank's shard of the input as it was cast, and the cast weight.
#[derive(Debug)]
pub struct LinearSaved(Option<Box<Kept>>);

#[derive(Debug)]
struct Kept {
    /// Identifies the linear.
    owner: u64,
    recipe: Option<Recipe>,
    training: bool,
    /// Absent if the weight is frozen.
    input: Option<Operand>,
    weight: Operand,
    sequence: Sequence,
    /// The shape of the input over the whole sequence.
    gathered_shape: Shape,
    output_shape: Shape,
    epilogue: epilogue::Kept,
    adapters: adapter::Kept,
}

/// The sequence's axis, and its whole length if this linear gathers or scatters it.
#[derive(Clone, Copy, Debug)]
struct Sequence {
    axis: usize,
    length: usize,
}

impl Linear {
    /// The sizes are those over all ranks.
    pub fn builder(in_features: usize, out_features: usize) -> LinearBuilder {
        LinearBuilder::new(in_features, out_features)
    }

    /// Where it was built, such as `layers.0.layernorm_mlp.fc1`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Fixes the amax that delayed scaling takes the input's scale from, as [`calibrate`](crate::train::calibrate) does.
    pub fn set_input_amax(&self, amax: f32) -> Result<()> {
        self.input_scaling.set_amax(self.weight().device(), amax)
    }

    /// The weight, or its first part if it is split.
    pub fn weight(&self) -> &Parameter {
        &self.weight.parts()[0]
    }

    /// The bias, or its first part if it is split.
    pub fn bias(&self) -> Option<&Parameter> {
        self.bias.as_ref().map(|bias| &bias.parts()[0])
    }

    /// The scaling state of one operand.
    pub fn scaling(&self, role: Role) -> &ScalingState {
        match role {
            Role::Input => &self.input_scaling,
            Role::Weight => &self.weight_scaling,
            Role::Gradient => &self.gradient_scaling,
        }
    }

    /// What to hand the producer of this linear's next input.
    pub fn input_quantizer(&self, cx: &Context) -> Quantizer {
        if self.returns_input && self.gathers_input() {
            return Quantizer::none();
        }
        let quantizer = Quantizer::of(self.input_use(cx));
        if self.returns_input || self.has_adapter() { quantizer.keeping_dense() } else { quantizer }
    }

    fn input_use(&self, cx: &Context) -> Option<Use> {
        self.usage(cx, Role::Input, cx.recipe(), cx.amax_log(), cx.saves() && !self.weight.is_frozen())
    }

    fn usage(
        &self,
        cx: &Context,
        role: Role,
        recipe: Option<Recipe>,
        log: Option<Arc<AmaxLog>>,
        columnwise: bool,
    ) -> Option<Use> {
        let by_sequence = self.parallel.shards_sequence();
        let (sharded, gathered) = match (role, self.sharding) {
            (Role::Weight, sharding) => (sharding != Sharding::Replicated, false),
            (Role::Input, Sharding::Column) | (Role::Gradient, Sharding::Row) => (by_sequence, by_sequence),
            (_, Sharding::Replicated) => (by_sequence, false),
            _ => (true, false),
        };
        let sharded_over = if sharded { cx.group(self.parallel.group()) } else { Group::default() };
        Some(Use {
            recipe: recipe?,
            state: self.scaling(role).clone(),
            log,
            health: cx.health().cloned(),
            sharded_over,
            context: if role == Role::Weight { Group::default() } else { cx.group(self.parallel.context()) },
            gathered,
            rowwise: true,
            columnwise,
        })
    }

    fn gathers_input(&self) -> bool {
        self.sharding == Sharding::Column && self.parallel.shards_sequence()
    }

    fn scatters_output(&self) -> bool {
        self.sharding == Sharding::Row && self.parallel.shards_sequence()
    }
}

impl LinearOutputs {
    pub(super) fn only_output(self, operation: &str) -> Result<Tensor> {
        let alone = self.bias.is_none() && self.gathered_input.is_none();
        ensure!(alone, Config, operation, "this module returns its bias or its gathered input; call forward_with");
        self.output.into_dense()
    }
}

impl Module for Linear {
    fn visit(&self, visitor: &mut Visitor) {
        if !visitor.has_seen(self.input_scaling.id()) {
            visitor.note(self.clone());
        }
        (self.weight.parts(), self.bias.as_ref().map(FusedParameter::parts), self.attached()).visit(visitor);
        [&self.input_scaling, &self.weight_scaling, &self.gradient_scaling].visit(visitor);
    }
}

impl Layer for Linear {
    type Saved = LinearSaved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, LinearSaved)> {
        let (outputs, saved) = self.forward_with(cx, input, Epilogue::default())?;
        Ok((cx.attempt(&self.name, || outputs.only_output(&self.name))?, saved))
    }

    fn backward(&self, cx: &Context, saved: LinearSaved, gradient: &Tensor) -> Result<Tensor> {
        let gradients: InputGradients = self.backward_with(cx, saved, LinearGradients::new(gradient))?;
        cx.attempt(&self.name, || gradients.only_input(&self.name))
    }
}
