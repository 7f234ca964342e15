//! The scales that a quantised checkpoint stores beside its weights.

use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::files::tensors::{SafetensorsFiles, TensorEntry};
use crate::kernels::quantize::codec::e8m0;
use crate::tensor::DType;

/// The endings of the names of scales for an FP8 KV cache or FP8 attention, and of FBGEMM's bound on input scales. Also
/// of the static scales of inputs whose amax ottava measures: those in NVFP4, and those of experts.
const OPTIONAL_SCALES: [&str; 15] = [
    ".input_global_scale",
    ".input_scale",
    ".kv_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".prob_scale",
    ".prob_output_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
    ".q_proj.output_scale",
    ".k_proj.output_scale",
    ".v_proj.output_scale",
    ".input_scale_ub",
];
const E4M3_MAX: f32 = 448.0;

/// Whether the tensor `name` is a scale that a load may leave unread.
pub fn is_optional_scale(name: &str) -> bool {
    OPTIONAL_SCALES.iter().any(|ending| name.ends_with(ending))
}

/// The amax that corresponds to the static input scale of `hf_module`, if the checkpoint has one.
pub fn static_input_amax(host: &Device, tensors: &SafetensorsFiles, hf_module: &str) -> Result<Option<f32>> {
    let find = |name: &str| tensors.find(&format!("{hf_module}.{name}"));
    let Some(entry) = find("input_scale").or_else(|| find("activation_scale")) else { return Ok(None) };
    let is_for_nvfp4 = find("weight_scale_2").is_some();
    if is_for_nvfp4 {
        return Ok(None);
    }
    Ok(Some(E4M3_MAX * read_single_scale(host, tensors, entry)?))
}

/// Reads a tensor of scales as f32. It may be stored in high precision, or as E8M0 under that type or as plain bytes.
pub fn read_scales(host: &Device, tensors: &SafetensorsFiles, entry: &TensorEntry) -> Result<Vec<f32>> {
    let stored = tensors.read_tensor(host, entry)?;
    ensure!(stored.dtype() != DType::E4M3, DType, entry.name, "a scale cannot be FP8");
    let scales: Vec<f32> = if matches!(stored.dtype(), DType::E8M0 | DType::U8) {
        stored.host().iter().copied().map(e8m0).collect()
    } else {
        stored.to_f32()?
    };
    let is_finite = scales.iter().all(|scale| (scale * E4M3_MAX).is_finite());
    ensure!(is_finite, Data, entry.name, "it holds NaN or infinity, or a scale under which codes overflow");
    Ok(scales)
}

/// Reads a tensor that holds one scale.
pub fn read_single_scale(host: &Device, tensors: &SafetensorsFiles, entry: &TensorEntry) -> Result<f32> {
    match read_scales(host, tensors, entry)?[..] {
        [scale] if scale.is_normal() && scale > 0.0 => Ok(scale),
        _ => Err(error!(Data, entry.name, "a static scale must be one positive number")),
    }
}

/// What the codes of `weight`, which belongs to `hf_module`, are multiplied by.
pub fn find_weight_scales<'a>(
    tensors: &'a SafetensorsFiles,
    hf_module: &str,
    weight: &TensorEntry,
) -> Result<&'a TensorEntry> {
    // Despite its name, `weight_scale_inv` holds the same.
    if let Some(entry) = tensors.find(&format!("{hf_module}.weight_scale_inv")) {
        return Ok(entry);
    }
    let name_in_error = format!("{0}_scale or {0}_scale_inv", weight.name.trim_end_matches("_packed"));
    tensors.require(&format!("{hf_module}.weight_scale"), &name_in_error)
}
