//! The way from the projections' outputs to dot-product attention, and that of their gradients back.
//!
//! Attention reads the queries, keys and values where the projections wrote them, and RoPE rotates them there. QK norm,
//! context parallelism and the KV cache need separate tensors. All three are then copied, since one that stayed behind
//! would keep the whole output alive until the backward pass.

use super::qk_transform::QkTransformSaved;
use super::qkv_layout::QkvLayout;
use super::{AttentionInputs, MultiheadAttention};
use crate::error::Result;
use crate::kernels::heads::Heads;
use crate::kernels::rope::{self, Rotation};
use crate::tensor::Tensor;
use crate::train::Context;

/// The way that a forward pass took, with what it saved for backward.
#[derive(Debug)]
pub(super) enum QkvRoute {
    InPlace { rotation: Option<Rotation> },
    Split(Box<SplitSaved>),
}

#[derive(Debug)]
pub(super) struct SplitSaved {
    query: QkTransformSaved,
    key: QkTransformSaved,
}

impl MultiheadAttention {
    /// The layout of the input's projection, and in cross-attention that of the encoder output's.
    fn layouts(&self) -> impl Iterator<Item = &QkvLayout> {
        [&self.qkv].into_iter().chain(&self.key_value).map(|projection| &projection.layout)
    }

    /// Turns the output of each projection into the query, the key and the value that attention reads.
    pub(super) fn route_to_attention(
        &self,
        cx: &Context,
        projected: Vec<Tensor>,
        inputs: &AttentionInputs,
    ) -> Result<([Heads; 3], QkvRoute)> {
        if self.query_transform.has_norm() || self.core_attention.is_context_parallel() || inputs.cache.is_some() {
            return self.split_for_attention(cx, projected);
        }
        let mut by_heads =
            self.layouts().zip(projected).map(|(layout, mixed)| layout.by_heads(mixed)).collect::<Result<Vec<_>>>()?;
        let rotation = self.query_transform.rotation(cx, &by_heads[0])?;
        if let Some(rotation) = &rotation {
            let is_inverse = false;
            by_heads = self.rotate_queries_and_keys(cx, rotation, by_heads, is_inverse)?;
        }
        let mut qkv = Vec::new();
        for (layout, tensor) in self.layouts().zip(&by_heads) {
            qkv.extend(layout.select(tensor)?);
        }
        Ok((into_array(qkv), QkvRoute::InPlace { rotation }))
    }

    /// Only self-attention has RoPE, so there is one tensor, and its queries and keys are neighbours.
    fn rotate_queries_and_keys(
        &self,
        cx: &Context,
        rotation: &Rotation,
        by_heads: Vec<Tensor>,
        is_inverse: bool,
    ) -> Result<Vec<Tensor>> {
        let [qkv] = into_array(by_heads);
        let queries_and_keys = self.qkv.layout.selection(0..2);
        Ok(vec![rope::rotate_selected(cx.device(), rotation, qkv, queries_and_keys, is_inverse)?])
    }

    fn split_for_attention(&self, cx: &Context, projected: Vec<Tensor>) -> Result<([Heads; 3], QkvRoute)> {
        let mut qkv = Vec::new();
        for (layout, mixed) in self.layouts().zip(projected) {
            qkv.extend(layout.split(&mixed)?);
        }
        // Context parallelism reshards first, so that QK norm and RoPE see the whole sequence.
        let [query, key, value] = self.core_attention.shard_by_heads(cx, into_array(qkv))?;
        let (query, query_saved) = self.query_transform.forward(cx, query)?;
        let (key, key_saved) = self.key_transform.forward(cx, key)?;
        let saved = SplitSaved { query: query_saved, key: key_saved };
        Ok(([query, key, value].map(Heads::from), QkvRoute::Split(Box::new(saved))))
    }

    /// Turns the gradients of the tensors that attention read into that of each projection's output.
    pub(super) fn route_from_attention(
        &self,
        cx: &Context,
        route: QkvRoute,
        mut gradients: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        match route {
            QkvRoute::InPlace { rotation } => {
                if let Some(rotation) = &rotation {
                    let is_inverse = true;
                    gradients = self.rotate_queries_and_keys(cx, rotation, gradients, is_inverse)?;
                }
                self.layouts().zip(gradients).map(|(layout, gradient)| layout.by_features(gradient)).collect()
            }
            QkvRoute::Split(saved) => {
                let [grad_query, grad_key, grad_value] = into_array(gradients);
                let grad_query = self.query_transform.backward(cx, saved.query, grad_query)?;
                let grad_key = self.key_transform.backward(cx, saved.key, grad_key)?;
                let grad_qkv = self.core_attention.shard_by_tokens(cx, [grad_query, grad_key, grad_value])?;
                let (of_input, of_encoder_output) = grad_qkv.split_at(self.qkv.layout.tensor_count());
                self.layouts().zip([of_input, of_encoder_output]).map(|(layout, parts)| layout.join(parts)).collect()
            }
        }
    }
}

fn into_array<T: std::fmt::Debug, const N: usize>(items: Vec<T>) -> [T; N] {
    items.try_into().expect("the layouts decide how many tensors there are")
}
