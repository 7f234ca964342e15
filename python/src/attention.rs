//! The arguments of one attention call. `ottava/pytorch/attention/_call.py` has checked and filled them.

use ottava::modules::Window;
use ottava::ops::RopeAngles;
use ottava::prelude::*;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::runtime::Runtime;
use crate::tensors::TorchTensor;

#[derive(FromPyObject)]
pub struct AttentionCall<'py> {
    qkv_format: PyBackedStr,
    masking: Masking<'py>,
    /// That of a decoder layer's cross-attention.
    cross_masking: Option<Masking<'py>>,
    bias_type: PyBackedStr,
    alibi_slopes: Option<TorchTensor<'py>>,
    rotary: Option<Rotary<'py>>,
    /// These two are given for `thd` alone.
    cu_seqlens_q: Option<TorchTensor<'py>>,
    cu_seqlens_kv: Option<TorchTensor<'py>>,
}

/// Which keys each query of one attention sees.
#[derive(FromPyObject)]
struct Masking<'py> {
    mask_type: PyBackedStr,
    window_left: Option<usize>,
    window_right: Option<usize>,
    bottom_right_diagonal: Option<bool>,
    mask: Option<TorchTensor<'py>>,
    query_padding: Option<TorchTensor<'py>>,
}

#[derive(FromPyObject)]
struct Rotary<'py> {
    query_angles: TorchTensor<'py>,
    key_angles: Option<TorchTensor<'py>>,
    interleaved: bool,
}

impl AttentionCall<'_> {
    pub fn batch(&self, runtime: &Runtime) -> PyResult<Batch> {
        let Some(cu_seqlens) = &self.cu_seqlens_q else {
            return Ok(Batch::new(if self.qkv_format == "bshd" { Layout::BatchFirst } else { Layout::SequenceFirst }));
        };
        let batch = Batch::packed(&runtime.borrow(cu_seqlens)?);
        Ok(match &self.cu_seqlens_kv {
            Some(cu_seqlens) => batch.key_cu_seqlens(&runtime.borrow(cu_seqlens)?),
            None => batch,
        })
    }

    pub fn inputs(&self, runtime: &Runtime, bias: Option<&Tensor>) -> PyResult<AttentionInputs> {
        let slopes = runtime.borrow_optional(self.alibi_slopes.as_ref())?;
        // As in Transformer Engine, both attentions of a decoder layer get the bias.
        let with_bias = |inputs: AttentionInputs| match (&*self.bias_type, bias, &slopes) {
            ("pre_scale_bias", Some(bias), _) => inputs.pre_scale_bias(bias),
            ("post_scale_bias", Some(bias), _) => inputs.bias(bias),
            ("alibi", _, Some(slopes)) => inputs.alibi_slopes(slopes),
            ("alibi", _, None) => inputs.alibi(true),
            _ => inputs,
        };

        let mut inputs = with_bias(self.masking.inputs(runtime)?);
        if let Some(masking) = &self.cross_masking {
            inputs = inputs.cross_attention(with_bias(masking.inputs(runtime)?));
        }
        if let Some(rotary) = &self.rotary {
            let mut angles = RopeAngles::new(&runtime.borrow(&rotary.query_angles)?).interleaved(rotary.interleaved);
            if let Some(key_angles) = &rotary.key_angles {
                angles = angles.keys(&runtime.borrow(key_angles)?);
            }
            inputs = inputs.rope_angles(angles);
        }
        Ok(inputs)
    }
}

impl Masking<'_> {
    fn inputs(&self, runtime: &Runtime) -> PyResult<AttentionInputs> {
        let mask_type = match &*self.mask_type {
            "no_mask" => MaskType::NoMask,
            "causal" => MaskType::Causal,
            "causal_bottom_right" => MaskType::CausalBottomRight,
            "padding" => MaskType::Padding,
            "padding_causal" => MaskType::PaddingCausal,
            "padding_causal_bottom_right" => MaskType::PaddingCausalBottomRight,
            "arbitrary" => MaskType::Arbitrary,
            other => return Err(PyValueError::new_err(format!("there is no mask type {other:?}"))),
        };
        let window = Window { behind: self.window_left, ahead: self.window_right };
        let mut inputs = AttentionInputs::default().mask_type(mask_type).window(window);
        if let Some(is_bottom_right) = self.bottom_right_diagonal {
            inputs = inputs.bottom_right_diagonal(is_bottom_right);
        }
        if let Some(mask) = &self.mask {
            inputs = inputs.mask(&runtime.borrow(mask)?);
        }
        if let Some(padding) = &self.query_padding {
            inputs = inputs.query_padding(&runtime.borrow(padding)?);
        }
        Ok(inputs)
    }
}
