//! Counting what the casts of one operand did.

use serde::{Deserialize, Serialize};

use super::remedies::Remedy;
use crate::error::Result;
use crate::fp8::{FirstScale, Format, RecipeQuantizer, Role};
use crate::kernels::{cast_statistics, quantize};
use crate::tensor::{DType, ScaleLayout, ScaledCodes, Tensor};

/// What has been counted for one operand so far. Ranks exchange it as JSON, so its numbers are all finite.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct CastStatistics {
    pub linear: String,
    #[serde(with = "SerializedRole")]
    pub role: Role,
    #[serde(with = "SerializedFormat")]
    pub format: Format,
    /// Present if the scale came from an amax history.
    pub margin: Option<i32>,
    /// Whether the values were float16, which overflows long before the other dtypes.
    pub is_float16: bool,

    pub smallest_scale: Option<f32>,
    pub amax: f32,
    /// See [`super::TensorHealth::range_used`].
    pub range_used: Option<f32>,
    pub elements: u64,
    /// The finite values other than zero, which are all that a cast can clip or flush.
    pub nonzero: u64,
    pub clipped: u64,
    pub flushed: u64,
    pub not_finite: u64,
    /// What each [`Remedy`] would have flushed. For a cast on which it was not tried, that is taken to be `flushed`.
    pub flushed_under: [u64; Remedy::ALL.len()],
}

// These keep serde out of the public API.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Role")]
enum SerializedRole {
    Input,
    Weight,
    Gradient,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Format")]
enum SerializedFormat {
    Hybrid,
    E4M3,
    E5M2,
    E2M1,
}

impl CastStatistics {
    /// The statistics of one cast of `values` to `codes`.
    pub fn of(quantizer: &RecipeQuantizer, values: &Tensor, codes: &ScaledCodes) -> Result<Self> {
        // A block's scale always fits its own amax, so only a per-tensor scale can clip.
        let mut scale = None;
        let mut clip_limit = f32::INFINITY;
        if codes.layout == ScaleLayout::PerTensor {
            let inverse_scale = codes.scales.to_scalar()?;
            let largest_code = codes.codes.dtype().fp8_max().expect("codes have an FP8 type");
            // The amax that gave the scale may come back a rounding or two larger than the limit.
            clip_limit = inverse_scale * largest_code * (1.0 + 4.0 * f32::EPSILON);
            scale = Some(inverse_scale.recip().min(f32::MAX));
        }
        let counts = Counts::of_cast(values, codes, clip_limit)?;
        let range_used = (counts.amax / clip_limit.max(f32::MIN_POSITIVE)).min(f32::MAX);

        // A first scale of one ignores the margin.
        let has_history = quantizer.state.scale_amax().is_some();
        let history = quantizer.description().history();
        let history = history.filter(|settings| has_history || settings.first_scale == FirstScale::Measured);
        Ok(Self {
            linear: quantizer.state.linear_path().to_owned(),
            role: quantizer.state.role(),
            format: quantizer.recipe.format(),
            margin: history.map(|settings| settings.margin),
            is_float16: values.dtype() == DType::F16,
            smallest_scale: scale,
            amax: counts.amax,
            range_used: scale.map(|_| range_used),
            elements: values.shape().elements() as u64,
            nonzero: Counts::new(values, values, 0.0)?.above_limit,
            clipped: counts.above_limit,
            flushed: counts.flushed,
            not_finite: counts.not_finite,
            flushed_under: Remedy::ALL.map(|_| counts.flushed),
        })
    }

    pub fn add(&mut self, other: &Self) {
        self.margin = self.margin.and(other.margin);
        self.smallest_scale = self.smallest_scale.into_iter().chain(other.smallest_scale).reduce(f32::min);
        self.amax = self.amax.max(other.amax);
        self.range_used = self.range_used.into_iter().chain(other.range_used).reduce(f32::max);
        self.elements += other.elements;
        self.nonzero += other.nonzero;
        self.clipped += other.clipped;
        self.flushed += other.flushed;
        self.not_finite += other.not_finite;
        for (total, flushed) in self.flushed_under.iter_mut().zip(other.flushed_under) {
            *total += flushed;
        }
    }
}

/// The results of [`cast_statistics::cast_statistics`] for a whole tensor.
#[derive(Default)]
pub(super) struct Counts {
    amax: f32,
    above_limit: u64,
    pub flushed: u64,
    not_finite: u64,
}

impl Counts {
    pub fn of_cast(values: &Tensor, codes: &ScaledCodes, limit: f32) -> Result<Self> {
        Self::new(values, &quantize::dequantize(values.device(), codes, DType::F32)?, limit)
    }

    fn new(values: &Tensor, restored: &Tensor, limit: f32) -> Result<Self> {
        let partial_results = cast_statistics::cast_statistics(values.device(), values, restored, limit)?.to_f32()?;
        let mut counts = Self::default();
        for &[amax, above_limit, flushed, not_finite] in partial_results.as_chunks().0 {
            counts.amax = counts.amax.max(amax);
            counts.above_limit += above_limit as u64;
            counts.flushed += flushed as u64;
            counts.not_finite += not_finite as u64;
        }
        Ok(counts)
    }
}
