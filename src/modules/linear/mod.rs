//! The one linear layer, which holds all FP8 and parallel logic.
//!
//! Start with `traffic.rs`, which decides what is gathered and reduced. `forward.rs` and `backward.rs` carry that out.

mod adapter;
mod backward;
mod builder;
pub(super) mod casts;
mod chunked;
pub(super) mod cost;
mod epilogue;
mod forward;
mod fused_backward;
mod overlap;
pub(super) mod saved_weight;
pub(super) mod traffic;

use std::sync::{Arc, Mutex};

use super::InputGradients;
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::fp8::{Quantizer, RecipeQuantizer, Role, ScalingState};
use crate::kernels::random::Key;
use crate::tensor::{DType, Operand, Shape, Tensor};
use crate::train::{Context, FirstCall, FusedParameter, Layer, Module, Parameter, ReplicatedHeads, TieGuard, Visitor};
pub use adapter::AdapterSite;
use adapter::{AdaptersSaved, AttachedAdapter};
pub use builder::LinearBuilder;
use casts::{CastSettings, SavedCastSettings};
pub(super) use chunked::ChunkedLinear;
pub use epilogue::Epilogue;
use epilogue::EpilogueSaved;
use saved_weight::SavedWeight;
use traffic::{Gather, ReturnedInput, SequenceAxis, TrafficPlan};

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
    /// What errors and timings call it.
    name: String,
    path: String,
    /// Empty if the output features are not divided.
    segments: Vec<OutputSegment>,
    /// Present in a QKV projection with fewer key/value heads than ranks.
    replicated_heads: Option<ReplicatedHeads>,
    _tie: Option<TieGuard>,
    /// Clones share these, so that an adapter can be attached to a linear that was found inside a model.
    adapters: Arc<Mutex<Vec<AttachedAdapter>>>,
    weight: FusedParameter,
    bias: Option<FusedParameter>,
    returns_bias: bool,
    /// The weight's, unless [`Self::with_f32_output`] has changed it.
    output_dtype: DType,
    plan: TrafficPlan,
    parallel: Parallel,
    input_scaling: ScalingState,
    weight_scaling: ScalingState,
    gradient_scaling: ScalingState,
    /// For stochastic rounding.
    rounding_key: Key,
    first_forward: FirstCall,
    /// The first backward pass that lacks the returned input's gradient.
    first_missing_gradient: FirstCall,
}

/// Consecutive output features that belong together, such as Q in a fused QKV projection.
#[derive(Clone, Debug)]
struct OutputSegment {
    name: String,
    /// Over all ranks.
    features: usize,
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
    pub(crate) output: Tensor,
    pub(crate) bias: Option<Tensor>,
    pub(crate) gathered_input: Option<Tensor>,
    /// Whether the caller has said that the gathered input has no gradient.
    pub(crate) is_gathered_input_unused: bool,
}

impl LinearGradients {
    /// The output's gradient.
    pub fn new(output: &Tensor) -> Self {
        Self { output: output.clone(), bias: None, gathered_input: None, is_gathered_input_unused: false }
    }

    /// A returned bias's gradient from this rank's tokens. It is required unless the bias is frozen.
    pub fn bias(self, gradient: &Tensor) -> Self {
        Self { bias: Some(gradient.clone()), ..self }
    }

    /// This rank's contribution to the gathered input's gradient.
    pub fn gathered_input(self, contribution: &Tensor) -> Self {
        Self { gathered_input: Some(contribution.clone()), ..self }
    }

    /// Says that the loss does not depend on the gathered input. Without this or its gradient, the linear warns once.
    pub fn unused_gathered_input(self) -> Self {
        Self { is_gathered_input_unused: true, ..self }
    }
}

/// What a [`Linear`] saves for its backward pass: this rank's shard of the input as it was cast, and the cast weight.
#[derive(Clone, Debug)]
pub struct LinearSaved(Option<Box<SavedForBackward>>);

crate::impl_visit_tensors!(LinearSaved(saved));

#[derive(Clone, Debug)]
struct SavedForBackward {
    linear_id: u64,
    cast_settings: SavedCastSettings,
    /// For wgrad. It is absent if the weight was frozen.
    input: Option<Operand>,
    /// For dgrad.
    weight: SavedWeight,
    sequence: SequenceAxis,
    returned_input_shape: Shape,
    output_shape: Shape,
    epilogue: EpilogueSaved,
    adapters: AdaptersSaved,
}

crate::impl_visit_tensors!(SavedForBackward {
    input,
    weight,
    epilogue,
    linear_id: _,
    cast_settings: _,
    sequence: _,
    returned_input_shape: _,
    output_shape: _,
    adapters: _,
});

impl Linear {
    /// The sizes are global: under tensor parallelism, each rank holds a shard.
    pub fn builder(in_features: usize, out_features: usize) -> LinearBuilder {
        LinearBuilder::new(in_features, out_features)
    }

    /// Leaves the GEMM's f32 sums unrounded, for a router's logits. The output's gradient keeps the weight's dtype.
    pub(super) fn with_f32_output(self) -> Self {
        Self { output_dtype: DType::F32, ..self }
    }

    /// Its path in the model, such as `layers.0.layernorm_mlp.fc1`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Fixes the amax that delayed scaling takes the input's scale from, as [`calibrate`](crate::train::calibrate)
    /// does.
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

    /// The quantiser to hand to whatever computes this linear's next input, so that it casts in the same pass.
    pub fn input_quantizer(&self, cx: &Context) -> Quantizer {
        if self.plan.input_gather == Gather::BeforeCast {
            return Quantizer::none();
        }
        let casts = CastSettings::forward(cx, &self.input_scaling, self.weight.is_frozen());
        let quantizer = Quantizer::new(self.recipe_quantizer(&casts, Role::Input));
        if self.returns_input() || self.has_adapter() { quantizer.keeping_dense() } else { quantizer }
    }

    fn recipe_quantizer(&self, casts: &CastSettings<'_>, role: Role) -> Option<RecipeQuantizer> {
        casts.quantizer(self.scaling(role), &self.plan, &self.parallel)
    }

    /// Clones share it.
    fn id(&self) -> u64 {
        self.input_scaling.id()
    }

    fn returns_input(&self) -> bool {
        self.plan.returned_input != ReturnedInput::None
    }

    /// The output features of each segment over all ranks. Column parallelism shards each segment on its own.
    fn segment_sizes(&self) -> Vec<usize> {
        // The weight's placement cannot say, since a tied weight has the segments of the module that created it.
        if self.segments.is_empty() {
            return vec![self.weight().global_shape()[0]];
        }
        self.segments.iter().map(|segment| segment.features).collect()
    }
}

impl LinearOutputs {
    pub(super) fn into_output(self, operation: &str) -> Result<Tensor> {
        let has_only_output = self.bias.is_none() && self.gathered_input.is_none();
        ensure!(
            has_only_output,
            Config,
            operation,
            "this module returns its bias or its gathered input; call forward_with"
        );
        self.output.into_dense()
    }
}

impl Module for Linear {
    fn visit(&self, visitor: &mut Visitor) {
        if !visitor.has_seen(self.id()) {
            visitor.register_module(self.clone());
        }
        self.weight.parts().visit(visitor);
        self.bias.as_ref().map(FusedParameter::parts).visit(visitor);
        self.attached_adapters().visit(visitor);
        self.input_scaling.visit(visitor);
        self.weight_scaling.visit(visitor);
        self.gradient_scaling.visit(visitor);
    }
}

impl Layer for Linear {
    type Saved = LinearSaved;

    fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
        crate::VisitTensors::visit_tensors(saved, visit);
    }

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, LinearSaved)> {
        let (outputs, saved) = self.forward_with(cx, input, Epilogue::default())?;
        Ok((cx.attempt(&self.name, || outputs.into_output(&self.name))?, saved))
    }

    fn backward(&self, cx: &Context, saved: LinearSaved, gradient: &Tensor) -> Result<Tensor> {
        let gradients: InputGradients = self.backward_with(cx, saved, LinearGradients::new(gradient))?;
        cx.attempt(&self.name, || gradients.into_grad_input(&self.name))
    }
}
