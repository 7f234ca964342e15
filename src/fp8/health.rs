//! How well each tensor fits its FP8 range.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::comm::Mesh;
use crate::error::Result;
use crate::kernels::{cast_statistics, quantize};
use crate::sync::lock;
use crate::tensor::{DType, Operand, ScaleLayout};

/// Collects what the casts of a [monitored](crate::train::Context::monitored) context do. Cloning shares it.
#[derive(Clone, Debug, Default)]
pub struct Health(Arc<Mutex<BTreeMap<String, CastStatistics>>>);

/// One operand of one linear, over all its casts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorHealth {
    /// The path of its [`ScalingState`](super::ScalingState).
    pub path: String,
    /// The smallest scale that its values were multiplied by. It is absent if each block has its own.
    pub scale: Option<f32>,
    /// The largest finite magnitude.
    pub amax: f32,
    /// The share of finite values that were too large for the scale.
    pub clipped: f64,
    /// The share that were not zero, and became zero.
    pub flushed: f64,
    /// The share of NaNs and infinities.
    pub not_finite: f64,
}

/// What has been counted for one operand so far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct CastStatistics {
    smallest_scale: Option<f32>,
    amax: f32,
    elements: u64,
    clipped: u64,
    flushed: u64,
    not_finite: u64,
}

impl CastStatistics {
    fn add(&mut self, other: Self) {
        self.smallest_scale = self.smallest_scale.into_iter().chain(other.smallest_scale).reduce(f32::min);
        self.amax = self.amax.max(other.amax);
        self.elements += other.elements;
        self.clipped += other.clipped;
        self.flushed += other.flushed;
        self.not_finite += other.not_finite;
    }

    fn report(self, path: String) -> TensorHealth {
        let share = |count: u64| count as f64 / self.elements.max(1) as f64;
        TensorHealth {
            path,
            scale: self.smallest_scale,
            amax: self.amax,
            clipped: share(self.clipped),
            flushed: share(self.flushed),
            not_finite: share(self.not_finite),
        }
    }
}

impl Health {
    /// The tensors that this rank has cast since the last call, sorted by path.
    pub fn take(&self) -> Vec<TensorHealth> {
        report(std::mem::take(&mut lock(&self.0)))
    }

    /// Like [`Self::take`], with the counts of all ranks added up. Every rank must call it.
    pub fn take_across(&self, mesh: &Mesh) -> Result<Vec<TensorHealth>> {
        let local = std::mem::take(&mut *lock(&self.0));
        let mut totals = BTreeMap::<String, CastStatistics>::new();
        for (path, statistics) in mesh.all_gather_object("FP8 health", &local)?.into_iter().flatten() {
            totals.entry(path).or_default().add(statistics);
        }
        Ok(report(totals))
    }

    /// Counts what a cast did. `operand` holds both the values and their codes.
    pub(super) fn observe(&self, path: &str, operand: &Operand) -> Result<()> {
        let codes = operand.quantized().and_then(|fp8| fp8.rowwise().or(fp8.columnwise()));
        let Some((values, codes)) = operand.dense().zip(codes) else { return Ok(()) };
        let device = values.device();
        let mut statistics = CastStatistics { elements: values.shape().elements() as u64, ..Default::default() };

        // A block's scale always fits its own amax, so only a per-tensor scale can clip.
        let mut clip_limit = f32::INFINITY;
        if codes.layout == ScaleLayout::PerTensor {
            let inverse_scale = codes.scales.to_scalar()?;
            let largest_code = codes.codes.dtype().fp8_max().expect("codes have an FP8 type");
            // The amax that gave the scale may come back a rounding or two larger than the limit.
            clip_limit = inverse_scale * largest_code * (1.0 + 4.0 * f32::EPSILON);
            statistics.smallest_scale = Some(inverse_scale.recip().min(f32::MAX));
        }

        let dequantized = quantize::dequantize(device, codes, DType::F32)?;
        let partial_results = cast_statistics::cast_statistics(device, values, &dequantized, clip_limit)?.to_f32()?;
        for &[amax, clipped, flushed, not_finite] in partial_results.as_chunks().0 {
            statistics.amax = statistics.amax.max(amax);
            statistics.clipped += clipped as u64;
            statistics.flushed += flushed as u64;
            statistics.not_finite += not_finite as u64;
        }
        lock(&self.0).entry(path.to_owned()).or_default().add(statistics);
        Ok(())
    }
}

fn report(by_path: BTreeMap<String, CastStatistics>) -> Vec<TensorHealth> {
    by_path.into_iter().map(|(path, statistics)| statistics.report(path)).collect()
}
