//! QK norm and RoPE, which queries and keys go through between their projection and attention.

use crate::comm::Parallel;
use crate::error::Result;
use crate::kernels::rope::{self, Rotation};
use crate::modules::norm::NormSettings;
use crate::modules::{Norm, NormSaved, Normalization};
use crate::ops::{LongRope, Rope};
use crate::plan::{Cost, Workload};
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Scope, Visitor};

/// What the cost model counts for the mean and the inverse standard deviation of one normalised row.
const STATISTICS_BYTES_PER_ROW: f64 = 8.0;

/// The settings of a norm over each head of the queries and of the keys. Its parameters are under `q_norm` and
/// `k_norm`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct QkNorm {
    kind: Normalization,
    epsilon: f32,
    is_before_rope: bool,
}

impl QkNorm {
    /// A norm of this `kind`, with the default settings.
    pub fn new(kind: Normalization) -> Self {
        Self { kind, epsilon: 1e-6, is_before_rope: false }
    }

    /// The constant that the norm adds under its square root. Default: 1e-6.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Whether the norm comes before the rotary embedding. Default: after it, as in Transformer Engine.
    pub fn before_rope(self, before_rope: bool) -> Self {
        Self { is_before_rope: before_rope, ..self }
    }

    /// The cost of normalising either the queries or the keys, which have `heads` heads over all ranks.
    pub(super) fn cost(self, workload: &Workload, heads: usize, head_dim: usize) -> Cost {
        let is_gradient_summed = true;
        let parameters = workload.parameter(head_dim as f64 * self.kind.parameter_count() as f64, is_gradient_summed);

        let local_heads = workload.largest_shard(heads);
        let input_bytes = workload.full_activation_bytes(local_heads * head_dim as f64);
        let statistics_bytes = STATISTICS_BYTES_PER_ROW * workload.tokens() * local_heads;
        parameters.then(Cost::from_activation_bytes(input_bytes + statistics_bytes, 2.0 * input_bytes))
    }
}

/// The optional norm and the optional RoPE of either the queries or the keys.
#[derive(Clone, Debug)]
pub(super) struct QkTransform {
    norm: Option<Norm>,
    is_norm_before_rope: bool,
    rope: Option<Rope>,
    long_rope: Option<LongRope>,
}

#[derive(Debug)]
pub(super) struct QkTransformSaved {
    norm: Option<NormSaved>,
    rotation: Option<Rotation>,
}

impl QkTransform {
    pub fn new(
        scope: &Scope,
        head_dim: usize,
        qk_norm: Option<QkNorm>,
        rope: Option<Rope>,
        long_rope: Option<LongRope>,
        parallel: &Parallel,
    ) -> Result<Self> {
        if let Some(rope) = rope {
            // This checks RoPE's settings against the head dimension.
            rope.checked_pairs(head_dim, long_rope.as_ref())?;
        }
        let Some(QkNorm { kind, epsilon, is_before_rope }) = qk_norm else {
            return Ok(Self { norm: None, is_norm_before_rope: false, rope, long_rope });
        };

        // Each rank sees only its own heads, so the norm's gradients must be summed as under sequence parallelism.
        let parallel = parallel.with_sequence_parallel();
        let norm = NormSettings { kind, epsilon, zero_centered_gamma: false }.build(scope, head_dim, &parallel)?;
        Ok(Self { norm: Some(norm), is_norm_before_rope: is_before_rope, rope, long_rope })
    }

    pub fn has_norm(&self) -> bool {
        self.norm.is_some()
    }

    /// RoPE for `states`, which are `[tokens.., heads, head_dim]`, if there is any.
    pub fn rotation(&self, cx: &Context, states: &Tensor) -> Result<Option<Rotation>> {
        self.rope.map(|rope| rope.rotation(cx, states, self.long_rope.as_ref())).transpose()
    }

    /// Transforms `states`, which are `[tokens.., heads, head_dim]`.
    pub fn forward(&self, cx: &Context, mut states: Tensor) -> Result<(Tensor, QkTransformSaved)> {
        let rotation = self.rotation(cx, &states)?;
        let is_inverse = false;

        if !self.is_norm_before_rope {
            states = apply_rope(cx, rotation.as_ref(), states, is_inverse)?;
        }
        let mut norm_saved = None;
        if let Some(norm) = &self.norm {
            let (normalized, saved) = norm.forward(cx, &states)?;
            states = normalized;
            norm_saved = Some(saved);
        }
        if self.is_norm_before_rope {
            states = apply_rope(cx, rotation.as_ref(), states, is_inverse)?;
        }
        Ok((states, QkTransformSaved { norm: norm_saved, rotation }))
    }

    pub fn backward(&self, cx: &Context, saved: QkTransformSaved, mut gradient: Tensor) -> Result<Tensor> {
        // The backward of a rotation is its inverse.
        let is_inverse = true;

        if self.is_norm_before_rope {
            gradient = apply_rope(cx, saved.rotation.as_ref(), gradient, is_inverse)?;
        }
        if let Some((norm, norm_saved)) = self.norm.as_ref().zip(saved.norm) {
            gradient = norm.backward(cx, norm_saved, &gradient)?;
        }
        if !self.is_norm_before_rope {
            gradient = apply_rope(cx, saved.rotation.as_ref(), gradient, is_inverse)?;
        }
        Ok(gradient)
    }
}

fn apply_rope(cx: &Context, rotation: Option<&Rotation>, input: Tensor, is_inverse: bool) -> Result<Tensor> {
    match rotation {
        Some(rotation) => rope::rotate(cx.device(), rotation, &input, is_inverse),
        None => Ok(input),
    }
}

impl Module for QkTransform {
    fn visit(&self, visitor: &mut Visitor) {
        self.norm.visit(visitor);
    }
}
