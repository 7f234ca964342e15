//! The tensors that steer one attention call.

use std::sync::{Arc, Mutex};

use super::MaskType;
use super::pass::Pass;
use crate::error::{Result, ensure, error};
use crate::kernels::attention::Problem;
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::Layout;

/// Masks, a bias and the encoder output for one call. Masks and the bias cover the whole sequence, and broadcast to
/// `[batch, this rank's heads, queries, keys]`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionInputs {
    pub(in crate::modules) mask: Option<Tensor>,
    pub(in crate::modules) query_padding: Option<Tensor>,
    /// With whether it is added before the scale.
    pub(in crate::modules) bias: Option<(Tensor, bool)>,
    pub(in crate::modules) encoder_output: Option<Tensor>,
    pub(in crate::modules) encoder_mask: Option<Tensor>,
    pub(in crate::modules) cache: Option<Arc<Mutex<Pass>>>,
}

impl AttentionInputs {
    /// A `Bool` mask in which true hides. For padding it is `[batch, 1, 1, keys]`. It adds to any mask type.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// The queries' padding as `[batch, 1, 1, queries]`, where that is not the keys'.
    pub fn query_padding(self, mask: &Tensor) -> Self {
        Self { query_padding: Some(mask.clone()), ..self }
    }

    /// Added to the scores after their scale.
    pub fn bias(self, bias: &Tensor) -> Self {
        Self { bias: Some((bias.clone(), false)), ..self }
    }

    /// Added to the scores before their scale.
    pub fn pre_scale_bias(self, bias: &Tensor) -> Self {
        Self { bias: Some((bias.clone(), true)), ..self }
    }

    /// What cross-attention takes its keys and values from. Sequence parallelism shards it like the input.
    pub fn encoder_output(self, encoder_output: &Tensor) -> Self {
        Self { encoder_output: Some(encoder_output.clone()), ..self }
    }

    /// The mask for a decoder layer's cross-attention.
    pub fn encoder_mask(self, mask: &Tensor) -> Self {
        Self { encoder_mask: Some(mask.clone()), ..self }
    }

    /// Gives `problem` the masks and the bias. Unless `cross`, as many queries as keys are the same tokens.
    pub(super) fn apply(&self, name: &str, mask_type: MaskType, cross: bool, problem: &mut Problem) -> Result<()> {
        ensure!(self.encoder_mask.is_none(), Config, name, "only a decoder layer takes an encoder mask; use mask");
        if problem.layout == Layout::Packed {
            let plain = self.mask.is_none()
                && self.query_padding.is_none()
                && self.bias.is_none()
                && mask_type != MaskType::Arbitrary;
            ensure!(
                plain,
                Config,
                name,
                "packed tokens take no mask and no bias; cu_seqlens tells their documents apart"
            );
            return Ok(());
        }
        let needs_mask = mask_type.has_padding() || mask_type == MaskType::Arbitrary;
        ensure!(self.mask.is_some() || !needs_mask, Config, name, "the mask type {mask_type:?} needs a mask");
        let scores = problem.scores_shape();
        let device = problem.query.device().clone();
        let fit = |what, tensor: &Tensor, dtype| {
            let shape = tensor.shape();
            tensor.check(name, what, &device, shape, dtype)?;
            shape.broadcast_strides(&scores).map(|_| tensor.clone()).ok_or_else(|| {
                error!(
                    Shape,
                    name,
                    "{what} has shape {shape}, which does not broadcast to [batch, heads, queries, keys] = {scores:?}"
                )
            })
        };
        let shares_padding = mask_type.has_padding() && !cross && scores[2] == scores[3];
        problem.masks.extend(self.mask.as_ref().map(|mask| fit("the mask", mask, DType::Bool)).transpose()?);
        if let Some(padding) = self.query_padding.as_ref().or(self.mask.as_ref().filter(|_| shares_padding)) {
            let shape = padding.shape();
            let padding = padding.reshape(&[&[1; 2][shape.len().min(2)..], &shape[..]].concat())?;
            let last = padding.shape().len() - 1;
            problem.masks.push(fit("the queries' padding", &ops::transpose(&padding, last - 1, last)?, DType::Bool)?);
        }
        if let Some((bias, before_scale)) = &self.bias {
            problem.bias = Some((
                fit("the attention bias", bias, problem.query.dtype())?,
                if *before_scale { problem.scale } else { 1.0 },
            ));
        }
        Ok(())
    }
}
