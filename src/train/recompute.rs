//! Activation recomputation: running a forward pass again in the backward pass, instead of keeping what it saved.

use std::fmt;

use super::context::ContextSnapshot;
use super::{Context, Layer, Module, Parameter, Visitor};
use crate::error::{Result, ensure};
use crate::fp8::{ScalingState, is_same_scale_amax};
use crate::tensor::Tensor;

const NAME: &str = "recompute";

/// The moment before a forward pass, from which that pass can be repeated bit for bit.
#[derive(Clone)]
pub struct Replay {
    context: ContextSnapshot,
    parameters: Vec<ParameterVersion>,
    /// One for each scaling state.
    casts: Vec<RecordedCast>,
}

#[derive(Clone)]
struct RecordedCast {
    /// The amax that its delayed scale came from.
    scale_amax: Option<Tensor>,
    is_kept_out_of_fp8: bool,
}

#[derive(Clone)]
struct ParameterVersion {
    id: u64,
    version: u64,
}

impl Replay {
    /// Call it just before the forward pass of `module`. An inference context saves nothing, and gives none.
    pub fn record(cx: &Context, module: &(impl Module + ?Sized)) -> Option<Self> {
        let context = cx.snapshot()?;
        let Visitor { parameters, scaling_states, .. } = Visitor::of(module);
        let version_of = |parameter: &Parameter| ParameterVersion { id: parameter.id(), version: parameter.version() };
        let cast_of = |state: &ScalingState| RecordedCast {
            scale_amax: state.scale_amax(),
            is_kept_out_of_fp8: state.is_kept_out_of_fp8(),
        };
        Some(Self {
            context,
            parameters: parameters.iter().map(version_of).collect(),
            casts: scaling_states.iter().map(cast_of).collect(),
        })
    }

    /// A context in the step of `cx` with the recorded recipe, batch and dropout masks.
    ///
    /// It fails if a weight or a scale of `module` has changed, since the pass would then give other values.
    pub fn context(self, cx: &Context, module: &(impl Module + ?Sized)) -> Result<Context> {
        cx.attempt(NAME, || {
            let Visitor { parameters, scaling_states, .. } = Visitor::of(module);
            let recorded_ids = self.parameters.iter().map(|recorded| recorded.id);
            let is_same_module = parameters.iter().map(Parameter::id).eq(recorded_ids);
            ensure!(is_same_module, State, NAME, "the saved value is another module's");

            for (parameter, recorded) in parameters.iter().zip(self.parameters) {
                ensure!(
                    parameter.version() == recorded.version,
                    State,
                    NAME,
                    "{} has changed since the forward pass",
                    parameter.path()
                );
            }
            for (state, recorded) in scaling_states.iter().zip(self.casts) {
                let is_unchanged = is_same_scale_amax(state.scale_amax().as_ref(), recorded.scale_amax.as_ref())
                    && state.is_kept_out_of_fp8() == recorded.is_kept_out_of_fp8;
                ensure!(
                    is_unchanged,
                    State,
                    NAME,
                    "{} has changed since the forward pass; run both passes in one step",
                    state.path()
                );
            }
            cx.rewound_to(NAME, self.context)
        })
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Replay")
    }
}

/// A layer that keeps only its input, and runs its forward pass again for its backward. The results are the same bits.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let mlp = ottava::train::Recomputed(Mlp::builder(32, 64).build(Scope::new(&device, 0))?);
/// let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
/// let gradient = Autocast::new(&device, Recipe::delayed(Format::Hybrid))?.step(&mlp, |cx| {
///     let (output, saved) = mlp.forward(cx, &input)?;
///     mlp.backward(cx, saved, &output)
/// })?;
/// assert_eq!(gradient.shape(), input.shape());
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Recomputed<L>(pub L);

/// What a [`Recomputed`] saves for backward.
#[derive(Clone, Debug)]
pub struct RecomputedSaved(Option<SavedInput>);

crate::impl_visit_tensors!(RecomputedSaved(input));

/// All that is needed to run a forward pass again.
#[derive(Clone, Debug)]
struct SavedInput {
    replay: Replay,
    input: Tensor,
}

crate::impl_visit_tensors!(SavedInput { input, replay: _ });

impl<L> Recomputed<L> {
    fn layer(&self) -> &L {
        &self.0
    }
}

impl<L: Module> Module for Recomputed<L> {
    fn visit(&self, visitor: &mut Visitor) {
        self.layer().visit(visitor);
    }
}

impl<L: Layer> Layer for Recomputed<L> {
    type Saved = RecomputedSaved;

    fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
        crate::VisitTensors::visit_tensors(saved, visit);
    }

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, RecomputedSaved)> {
        let replay = Replay::record(cx, self);
        let (output, _) = self.layer().forward(cx, input)?;
        Ok((output, RecomputedSaved(replay.map(|replay| SavedInput { replay, input: input.clone() }))))
    }

    fn backward(&self, cx: &Context, saved: RecomputedSaved, gradient: &Tensor) -> Result<Tensor> {
        let SavedInput { replay, input } = cx.attempt(NAME, || cx.unwrap_saved(NAME, saved.0))?;
        let cx = replay.context(cx, self)?;
        let (_, saved) = self.layer().forward(&cx, &input)?;
        self.layer().backward(&cx, saved, gradient)
    }
}
