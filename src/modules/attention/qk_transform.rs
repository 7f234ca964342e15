//! QK norm and RoPE, which queries and keys go through between their projection and attention.

use super::qk_norm::{HeadNorm, QkNorm};
use crate::comm::Parallel;
use crate::error::Result;
use crate::kernels::rope::{self, Rotation};
use crate::modules::NormSaved;
use crate::ops::{LongRope, Rope, RopeAngles};
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Scope, Visitor};

/// The optional norm and the optional RoPE of either the queries or the keys.
#[derive(Clone, Debug)]
pub(super) struct QkTransform {
    norm: Option<HeadNorm>,
    is_norm_before_rope: bool,
    rope: Option<Rope>,
    long_rope: Option<LongRope>,
}

#[derive(Clone, Debug)]
pub(super) struct QkTransformSaved {
    norm: Option<NormSaved>,
    rotation: Option<Rotation>,
}

crate::impl_visit_tensors!(QkTransformSaved { norm, rotation });

impl QkTransform {
    pub fn new(
        scope: &Scope,
        heads: usize,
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
        let norm = qk_norm.map(|qk_norm| qk_norm.build(scope, heads, head_dim, parallel)).transpose()?;
        let is_norm_before_rope = qk_norm.is_some_and(|qk_norm| qk_norm.is_before_rope);
        Ok(Self { norm, is_norm_before_rope, rope, long_rope })
    }

    pub fn has_norm(&self) -> bool {
        self.norm.is_some()
    }

    pub fn has_rope(&self) -> bool {
        self.rope.is_some()
    }

    /// RoPE for `states`, which are `[tokens.., heads, head_dim]`, if there is any: the call's `angles`, or its own.
    pub fn rotation(&self, cx: &Context, states: &Tensor, angles: Option<&RopeAngles>) -> Result<Option<Rotation>> {
        if let Some(angles) = angles {
            return angles.rotation(cx, states).map(Some);
        }
        self.rope.map(|rope| rope.rotation(cx, states, self.long_rope.as_ref())).transpose()
    }

    /// Transforms `states`, which are `[tokens.., heads, head_dim]`.
    pub fn forward(
        &self,
        cx: &Context,
        mut states: Tensor,
        angles: Option<&RopeAngles>,
    ) -> Result<(Tensor, QkTransformSaved)> {
        let rotation = self.rotation(cx, &states, angles)?;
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
        // The backward of a rotation is its transpose.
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
