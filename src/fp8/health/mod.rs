//! How well each tensor fits its FP8 range, and what to change if it does not.
//!
//! `statistics.rs` counts what a cast did, `verdict.rs` judges the counts, and `remedies.rs` finds the advice.

mod remedies;
mod statistics;
mod verdict;

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex};

use super::{RecipeQuantizer, Role, natural_order};
use crate::comm::Mesh;
use crate::error::Result;
use crate::sync::lock;
use crate::tensor::{DType, Operand, RowForm};
pub use remedies::Advice;
use statistics::CastStatistics;
pub use verdict::Verdict;

/// Collects what the casts of a [monitored](crate::train::Context::monitored) context do. Cloning shares it.
///
/// ```
/// use ottava::fp8::{Advice, Health, TensorHealth, Verdict};
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let linear = Linear::builder(32, 64).build(Scope::new(&device, 0))?;
/// linear.set_input_amax(1.0)?;
/// let health = Health::default();
/// let cx = Context::inference(&device, Recipe::delayed(Format::Hybrid))?.monitored(&health);
/// linear.forward(&cx, &Tensor::full(&device, &[5, 32], DType::F32, 7.0)?)?;
///
/// let mut tensors = health.take();
/// tensors.sort_by(TensorHealth::worst_first);
/// assert_eq!(tensors[0].verdict, Verdict::Clipping);
/// assert_eq!(tensors[0].advice, Some(Advice::Margin(3)));
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Health(Arc<Mutex<BTreeMap<String, CastStatistics>>>);

/// One operand of one linear, over all its casts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorHealth {
    /// The path of its [`ScalingState`](super::ScalingState).
    pub path: String,
    /// The path of its linear, as [`keep_out_of_fp8`](crate::train::keep_out_of_fp8) takes it.
    pub linear: String,
    /// Which of the linear's operands it is.
    pub role: Role,
    /// The type that it was cast to.
    pub format: DType,
    /// The smallest scale that its values were multiplied by. It is absent if each block has its own.
    pub scale: Option<f32>,
    /// The largest finite magnitude.
    pub amax: f32,
    /// The largest ratio of a cast's amax to the most that its scale could hold. Above 1, values were clipped. It is
    /// absent if each block has its own scale.
    pub range_used: Option<f32>,
    /// The share of finite values that were too large for the scale.
    pub clipped: f64,
    /// The share that were not zero, and became zero.
    pub flushed: f64,
    /// The share of NaNs and infinities.
    pub not_finite: f64,
    /// Whether the casts lost more than rounding does, and how.
    pub verdict: Verdict,
    /// How much they lost, as a multiple of what is tolerated for its role. It is at most 1 if the tensor is healthy,
    /// and infinite if it is not finite.
    pub severity: f64,
    /// What to change, unless it is healthy.
    pub advice: Option<Advice>,
}

impl TensorHealth {
    /// The order of a report, for `sort_by`: by falling severity, and then by path, with layer 2 before layer 10.
    pub fn worst_first(&self, other: &Self) -> Ordering {
        other.severity.total_cmp(&self.severity).then_with(|| natural_order(&self.path, &other.path))
    }

    fn new(path: String, statistics: CastStatistics) -> Self {
        let share = |count: u64| count as f64 / statistics.elements.max(1) as f64;
        Self {
            path,
            role: statistics.role,
            format: statistics.format.dtype(statistics.role),
            scale: statistics.smallest_scale,
            amax: statistics.amax,
            range_used: statistics.range_used,
            clipped: share(statistics.clipped),
            flushed: share(statistics.flushed),
            not_finite: share(statistics.not_finite),
            verdict: statistics.verdict(),
            severity: statistics.severity(),
            advice: statistics.advice(),
            linear: statistics.linear,
        }
    }
}

impl Health {
    /// The tensors that this rank has cast since the last call, sorted by path. [`TensorHealth::worst_first`] is the
    /// order to read them in.
    pub fn take(&self) -> Vec<TensorHealth> {
        report(std::mem::take(&mut lock(&self.0)))
    }

    /// Like [`Self::take`], with the counts of all ranks added up. Every rank must call it.
    pub fn take_across(&self, mesh: &Mesh) -> Result<Vec<TensorHealth>> {
        let local = std::mem::take(&mut *lock(&self.0));
        let mut totals = BTreeMap::new();
        for (path, statistics) in mesh.all_gather_object("FP8 health", &local)?.into_iter().flatten() {
            add(&mut totals, path, statistics);
        }
        Ok(report(totals))
    }

    /// Counts what a cast by `quantizer` did. `operand` holds both the values and their codes.
    pub(super) fn observe(&self, quantizer: &RecipeQuantizer, operand: &Operand) -> Result<()> {
        let codes = operand.quantized().and_then(|fp8| fp8.rowwise().or(fp8.columnwise()));
        // A padded copy cannot be compared with the values. The same values get a row-wise cast as well.
        let codes = codes.filter(|codes| codes.row_form == RowForm::Unchanged);
        let Some((values, codes)) = operand.dense().zip(codes) else { return Ok(()) };
        let mut statistics = CastStatistics::of(quantizer, values, codes)?;
        if statistics.is_out_of_range() {
            statistics.try_remedies(quantizer.recipe, values)?;
        }
        add(&mut lock(&self.0), quantizer.state.path().to_owned(), statistics);
        Ok(())
    }
}

fn add(by_path: &mut BTreeMap<String, CastStatistics>, path: String, statistics: CastStatistics) {
    match by_path.entry(path) {
        Entry::Occupied(mut total) => total.get_mut().add(&statistics),
        Entry::Vacant(first) => {
            first.insert(statistics);
        }
    }
}

fn report(by_path: BTreeMap<String, CastStatistics>) -> Vec<TensorHealth> {
    by_path.into_iter().map(|(path, statistics)| TensorHealth::new(path, statistics)).collect()
}
