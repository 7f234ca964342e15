//! What queries and keys go through between their projection and the scores.

use crate::comm::Parallel;
use crate::error::Result;
use crate::kernels::rope::{self, Rotation};
use crate::modules::norm::NormSettings;
use crate::modules::{Norm, NormSaved, Normalization};
use crate::ops::Rope;
use crate::plan::{Cost, Workload};
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Scope, Visitor};

/// A norm over each head of the queries and of the keys. Its parameters are in `q_norm` and `k_norm`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct QkNorm {
    kind: Normalization,
    epsilon: f32,
    before_rope: bool,
}

impl QkNorm {
    /// The defaults for `kind`.
    pub fn new(kind: Normalization) -> Self {
        Self { kind, epsilon: 1e-6, before_rope: false }
    }

    /// Default: 1e-6.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Whether it comes before the rotary embedding. Default: after, as in Transformer Engine.
    pub fn before_rope(self, before_rope: bool) -> Self {
        Self { before_rope, ..self }
    }

    /// For the queries or the keys, with this many `heads` over all ranks.
    pub(super) fn cost(self, workload: &Workload, heads: usize, channels: usize) -> Cost {
        let heads = workload.share(heads);
        let parameters = channels as f64 * self.kind.vectors() as f64;
        let input = workload.whole(heads * channels as f64);
        workload
            .parameter(parameters, true)
            .then(Cost::of_activations(input + 8.0 * workload.tokens() * heads, 2.0 * input))
    }
}

/// The norm and the rotation of either the queries or the keys.
#[derive(Clone, Debug)]
pub(super) struct HeadTransform {
    norm: Option<Norm>,
    norm_first: bool,
    rope: Option<Rope>,
}

#[derive(Debug)]
pub(super) struct HeadTransformSaved(Option<NormSaved>, Option<Rotation>);

impl HeadTransform {
    pub fn new(
        scope: &Scope,
        channels: usize,
        norm: Option<QkNorm>,
        rope: Option<Rope>,
        parallel: &Parallel,
    ) -> Result<Self> {
        rope.map(|rope| rope.width(channels)).transpose()?;
        // Each rank sees only its own heads, so the gradients are partial as if the sequence were sharded.
        let partial = parallel.with_sequence(true);
        let build = |QkNorm { kind, epsilon, .. }| {
            NormSettings { kind, epsilon, zero_centered: false }.build(scope, channels, &partial)
        };
        Ok(Self { norm: norm.map(build).transpose()?, norm_first: norm.is_some_and(|norm| norm.before_rope), rope })
    }

    pub fn forward(&self, cx: &Context, input: Tensor) -> Result<(Tensor, HeadTransformSaved)> {
        let rotation = self.rope.map(|rope| rope.rotation(cx, &input)).transpose()?;
        let turn_if = |now: bool, x| turn(cx, rotation.as_ref().filter(|_| now), x, false);
        let input = turn_if(!self.norm_first, input)?;
        let (normed, saved) = self.norm.as_ref().map(|norm| norm.forward(cx, &input)).transpose()?.unzip();
        Ok((turn_if(self.norm_first, normed.unwrap_or(input))?, HeadTransformSaved(saved, rotation)))
    }

    pub fn backward(
        &self,
        cx: &Context,
        HeadTransformSaved(saved, rotation): HeadTransformSaved,
        gradient: Tensor,
    ) -> Result<Tensor> {
        let turn_if = |now: bool, x| turn(cx, rotation.as_ref().filter(|_| now), x, true);
        let gradient = turn_if(self.norm_first, gradient)?;
        let through =
            self.norm.as_ref().zip(saved).map(|(norm, saved)| norm.backward(cx, saved, &gradient)).transpose()?;
        turn_if(!self.norm_first, through.unwrap_or(gradient))
    }
}

fn turn(cx: &Context, rotation: Option<&Rotation>, input: Tensor, inverse: bool) -> Result<Tensor> {
    match rotation {
        Some(rotation) => rope::rotate(cx.device(), rotation, &input, inverse),
        None => Ok(input),
    }
}

impl Module for HeadTransform {
    fn visit(&self, visitor: &mut Visitor) {
        self.norm.visit(visitor);
    }
}
