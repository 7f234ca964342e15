//! How well each tensor fits its FP8 range.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::comm::Mesh;
use crate::error::Result;
use crate::kernels::{census, quantize};
use crate::sync::lock;
use crate::tensor::{DType, Operand, ScaleLayout};

/// Collects what the casts of a [monitored](crate::train::Context::monitored) context do. Cloning shares it.
#[derive(Clone, Debug, Default)]
pub struct Health(Arc<Mutex<BTreeMap<String, Tally>>>);

/// One operand of one linear, over all its casts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorHealth {
    /// That of its [`ScalingState`](super::ScalingState).
    pub path: String,
    /// The smallest factor that its values were multiplied by, unless each tile has its own.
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

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Tally {
    scale: Option<f32>,
    amax: f32,
    values: u64,
    counts: [u64; 3],
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.scale = self.scale.into_iter().chain(other.scale).reduce(f32::min);
        (self.amax, self.values) = (self.amax.max(other.amax), self.values + other.values);
        self.counts = std::array::from_fn(|kind| self.counts[kind] + other.counts[kind]);
    }
}

impl Health {
    /// This rank's tensors since the last call, by path.
    pub fn take(&self) -> Vec<TensorHealth> {
        report(std::mem::take(&mut lock(&self.0)))
    }

    /// Likewise over all ranks, which must all call it.
    pub fn take_across(&self, mesh: &Mesh) -> Result<Vec<TensorHealth>> {
        let own = std::mem::take(&mut *lock(&self.0));
        let mut all = BTreeMap::<String, Tally>::new();
        for (path, tally) in mesh.exchange_values("FP8 health", &own)?.into_iter().flatten() {
            all.entry(path).or_default().add(tally);
        }
        Ok(report(all))
    }

    /// `operand` holds both the values and their cast.
    pub(super) fn observe(&self, path: &str, operand: &Operand) -> Result<()> {
        let codes = operand.quantized().and_then(|fp8| fp8.rowwise().or(fp8.columnwise()));
        let Some((values, codes)) = operand.dense().zip(codes) else { return Ok(()) };
        let step = (codes.layout == ScaleLayout::PerTensor).then(|| codes.scales.to_scalar()).transpose()?;
        // The amax that gave the scale may come back a rounding or two larger than the limit.
        let limit = step
            .zip(codes.codes.dtype().fp8_max())
            .map_or(f32::INFINITY, |(step, most)| step * most * (1.0 + 4.0 * f32::EPSILON));
        let restored = quantize::dequantize(values.device(), codes, DType::F32)?;
        let scale = step.map(|step| step.recip().min(f32::MAX));
        let mut tally = Tally { scale, values: values.shape().elements() as u64, ..Tally::default() };
        for row in census::census(values.device(), values, &restored, limit)?.to_f32()?.chunks(4) {
            tally.add(Tally { amax: row[0], counts: [1, 2, 3].map(|kind| row[kind] as u64), ..Tally::default() });
        }
        lock(&self.0).entry(path.to_owned()).or_default().add(tally);
        Ok(())
    }
}

fn report(tallies: BTreeMap<String, Tally>) -> Vec<TensorHealth> {
    let describe = |(path, Tally { scale, amax, values, counts })| {
        let [clipped, flushed, not_finite] = counts.map(|count| count as f64 / values.max(1) as f64);
        TensorHealth { path, scale, amax, clipped, flushed, not_finite }
    };
    tallies.into_iter().map(describe).collect()
}
