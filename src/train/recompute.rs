//! Running a forward pass again in the backward pass, instead of keeping what it saved.

use std::fmt;

use super::context::Position;
use super::{Context, Layer, Module, Visitor};
use crate::error::{Result, ensure};
use crate::fp8::is_same_basis;
use crate::tensor::Tensor;

const NAME: &str = "recompute";

/// The moment before a forward pass, from which that pass can be repeated bit for bit.
pub struct Replay {
    position: Position,
    /// Each parameter's identity and version.
    versions: Vec<(u64, u64)>,
    /// What each delayed scale came from.
    bases: Vec<Option<Tensor>>,
}

impl Replay {
    /// Call it just before the forward pass of `module`. An inference context saves nothing, and gives none.
    pub fn record(cx: &Context, module: &(impl Module + ?Sized)) -> Option<Self> {
        let position = cx.position()?;
        let Visitor { parameters, scaling_states, .. } = Visitor::of(module);
        Some(Self {
            position,
            versions: parameters.iter().map(|parameter| (parameter.id(), parameter.version())).collect(),
            bases: scaling_states.iter().map(|state| state.basis()).collect(),
        })
    }

    /// A context in the step of `cx` with the recorded recipe, batch and dropout masks.
    ///
    /// It fails if a weight or a scale of `module` has changed, since the pass would then give other values.
    pub fn context(self, cx: &Context, module: &(impl Module + ?Sized)) -> Result<Context> {
        cx.attempt(NAME, || {
            let Visitor { parameters, scaling_states, .. } = Visitor::of(module);
            let is_same = parameters.iter().map(|each| each.id()).eq(self.versions.iter().map(|each| each.0));
            ensure!(is_same, State, NAME, "the saved value is another module's");
            for (parameter, (_, version)) in parameters.iter().zip(self.versions) {
                ensure!(
                    parameter.version() == version,
                    State,
                    NAME,
                    "{} has changed since the forward pass",
                    parameter.path()
                );
            }
            for (state, basis) in scaling_states.iter().zip(self.bases) {
                let is_unchanged = is_same_basis(state.basis().as_ref(), basis.as_ref());
                ensure!(
                    is_unchanged,
                    State,
                    NAME,
                    "{} has changed since the forward pass; run both passes in one step",
                    state.path()
                );
            }
            cx.returning_to(NAME, self.position)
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

/// What a [`Recomputed`] keeps for backward.
#[derive(Debug)]
pub struct RecomputedSaved(Option<(Replay, Tensor)>);

impl<L: Module> Module for Recomputed<L> {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl<L: Layer> Layer for Recomputed<L> {
    type Saved = RecomputedSaved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, RecomputedSaved)> {
        let replay = Replay::record(cx, self);
        Ok((self.0.forward(cx, input)?.0, RecomputedSaved(replay.map(|replay| (replay, input.clone())))))
    }

    fn backward(&self, cx: &Context, saved: RecomputedSaved, gradient: &Tensor) -> Result<Tensor> {
        let (replay, input) = cx.attempt(NAME, || cx.restore(NAME, saved.0))?;
        let cx = replay.context(cx, self)?;
        let (_, saved) = self.0.forward(&cx, &input)?;
        self.0.backward(&cx, saved, gradient)
    }
}
