//! The optional inputs of one attention call: masks, a bias and the encoder output.

use std::sync::{Arc, Mutex};

use super::MaskType;
use super::cache::CachedForward;
use crate::error::{Result, ensure};
use crate::kernels::attention::{Bias, Problem};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::Layout;

/// The optional inputs of one attention call: masks, a bias and the encoder output.
///
/// Masks and the bias cover the whole sequence, even if that is sharded. They must broadcast to
/// `[batch, this rank's heads, queries, keys]`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionInputs {
    pub(in crate::modules) mask: Option<Tensor>,
    pub(in crate::modules) query_padding: Option<Tensor>,
    pub(in crate::modules) bias: Option<AttentionBias>,
    pub(in crate::modules) encoder_output: Option<Tensor>,
    pub(in crate::modules) encoder_mask: Option<Tensor>,
    /// Set by `KvCache::extend`, so that attention reads and extends the cached keys and values.
    pub(in crate::modules) cache: Option<Arc<Mutex<CachedForward>>>,
}

#[derive(Clone, Debug)]
pub(in crate::modules) struct AttentionBias {
    values: Tensor,
    /// Whether it is added to the scores before they are multiplied by the softmax scale.
    is_pre_scale: bool,
}

/// Whether the keys and values come from the same tokens as the queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AttentionType {
    SelfAttention,
    CrossAttention,
    /// A `DotProductAttention` on its own is not told, so it goes by the shapes and by the batch's `key_cu_seqlens`.
    Unknown,
}

impl AttentionInputs {
    /// Sets a `Bool` mask, in which true hides a key from a query. It applies on top of any [`MaskType`].
    ///
    /// A padding mask is `[batch, 1, 1, keys]`.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Sets the queries' padding mask, `[batch, 1, 1, queries]`, for when it differs from that of the keys.
    pub fn query_padding(self, mask: &Tensor) -> Self {
        Self { query_padding: Some(mask.clone()), ..self }
    }

    /// Sets a bias that is added to the scores after the softmax scale, like Transformer Engine's `post_scale_bias`.
    pub fn bias(self, bias: &Tensor) -> Self {
        Self { bias: Some(AttentionBias { values: bias.clone(), is_pre_scale: false }), ..self }
    }

    /// Sets a bias that is added to the scores before the softmax scale.
    pub fn pre_scale_bias(self, bias: &Tensor) -> Self {
        Self { bias: Some(AttentionBias { values: bias.clone(), is_pre_scale: true }), ..self }
    }

    /// Sets the tensor from which cross-attention projects its keys and values. Under sequence parallelism it is
    /// sharded like the input.
    pub fn encoder_output(self, encoder_output: &Tensor) -> Self {
        Self { encoder_output: Some(encoder_output.clone()), ..self }
    }

    /// Sets the mask for a decoder layer's cross-attention.
    pub fn encoder_mask(self, mask: &Tensor) -> Self {
        Self { encoder_mask: Some(mask.clone()), ..self }
    }

    pub(crate) fn has_cache(&self) -> bool {
        self.cache.is_some()
    }

    /// Checks the masks and the bias, and adds them to `problem`.
    pub(super) fn add_to_problem(
        &self,
        name: &str,
        mask_type: MaskType,
        attention_type: AttentionType,
        problem: &mut Problem,
    ) -> Result<()> {
        ensure!(self.encoder_mask.is_none(), Config, name, "only a decoder layer takes an encoder mask; use mask");
        if problem.layout == Layout::Packed {
            let has_mask = self.mask.is_some() || self.query_padding.is_some() || mask_type == MaskType::Arbitrary;
            ensure!(
                !has_mask && self.bias.is_none(),
                Config,
                name,
                "packed tokens take no mask and no bias; cu_seqlens tells their documents apart"
            );
            return Ok(());
        }
        let needs_mask = mask_type.has_padding() || mask_type == MaskType::Arbitrary;
        ensure!(self.mask.is_some() || !needs_mask, Config, name, "the mask type {mask_type:?} needs a mask");

        if let Some(mask) = &self.mask {
            check_broadcasts_to_scores(name, "the mask", mask, DType::Bool, problem)?;
            problem.mask = Some(mask.clone());
        }

        // Outside cross-attention, equally many queries and keys are the same tokens, so one mask pads both.
        let [_, _, queries, keys] = problem.scores_shape();
        let is_padding_shared =
            mask_type.has_padding() && attention_type != AttentionType::CrossAttention && queries == keys;
        let query_padding = match &self.query_padding {
            None if is_padding_shared => &self.mask,
            query_padding => query_padding,
        };
        if let Some(query_padding) = query_padding {
            let mask = move_to_query_axis(query_padding)?;
            check_broadcasts_to_scores(name, "the queries' padding", &mask, DType::Bool, problem)?;
            problem.query_padding = Some(mask);
        }

        if let Some(AttentionBias { values, is_pre_scale }) = &self.bias {
            check_broadcasts_to_scores(name, "the attention bias", values, problem.query.dtype(), problem)?;
            // The kernel adds the bias to scores that are already scaled.
            let scale = if *is_pre_scale { problem.softmax_scale } else { 1.0 };
            problem.bias = Some(Bias { values: values.clone(), scale });
        }
        Ok(())
    }
}

fn check_broadcasts_to_scores(name: &str, what: &str, tensor: &Tensor, dtype: DType, problem: &Problem) -> Result<()> {
    let shape = tensor.shape();
    let scores = problem.scores_shape();
    tensor.check(name, what, problem.query.tensor.device(), shape, dtype)?;
    ensure!(
        shape.broadcast_strides(&scores).is_some(),
        Shape,
        name,
        "{what} has shape {shape}, which does not broadcast to [batch, heads, queries, keys] = {scores:?}"
    );
    Ok(())
}

/// Turns a padding mask of `[.., 1, tokens]` into `[.., tokens, 1]`, so that it hides queries instead of keys.
fn move_to_query_axis(padding: &Tensor) -> Result<Tensor> {
    let mut shape = padding.shape().to_vec();
    while shape.len() < 2 {
        shape.insert(0, 1);
    }
    let last_axis = shape.len() - 1;
    ops::transpose(&padding.reshape(&shape)?, last_axis - 1, last_axis)
}
