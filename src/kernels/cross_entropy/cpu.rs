//! Softmax cross-entropy on the CPU.

use super::{Outputs, Problem, STATISTICS_PER_ROW};
use crate::device::{Cpu, Isa};
use crate::error::{Result, ensure};
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes, store, sum_in_blocks};
use crate::tensor::Tensor;

const ROWS_PER_TASK: usize = 8;
/// A block of a row that stays in the L1 cache, and whose sum is still accurate in f32.
const BLOCK_COLUMNS: usize = 2048;

type StoredStatistics = [f32; STATISTICS_PER_ROW];

/// The softmax of a logit is `exp(logit - max_logit) / sum_exp`.
#[derive(Clone, Copy)]
pub struct Softmax {
    pub max_logit: f32,
    pub sum_exp: f32,
}

impl Softmax {
    pub fn of(isa: Isa, logits: &[f32]) -> Self {
        dispatch!(isa, |s| {
            let mut lane_max = F::all(s, f32::MIN);
            let mut sum = F::all(s, 0.0);
            for_lanes!(s, logits.len(), |at| lane_max = lane_max.max(at.pad_with(at.load(logits), f32::MIN)));
            let max_logit = lane_max.largest();
            for_lanes!(s, logits.len(), |at| sum += at.pad_with((at.load(logits) - max_logit).exp(), 0.0));
            Self { max_logit, sum_exp: sum.sum() }
        })
    }
}

/// What is saved of one row.
#[derive(Clone, Copy)]
struct RowStatistics {
    max_logit: f32,
    sum_exp: f32,
    target_logit: f32,
    mean_logit: f32,
}

impl RowStatistics {
    fn from_stored(&[max_logit, sum_exp, target_logit, mean_logit]: &StoredStatistics) -> Self {
        Self { max_logit, sum_exp, target_logit, mean_logit }
    }

    fn to_stored(self) -> StoredStatistics {
        [self.max_logit, self.sum_exp, self.target_logit, self.mean_logit]
    }

    fn log_sum_exp(self) -> f32 {
        self.max_logit + self.sum_exp.ln()
    }
}

/// A logit's gradient is `exp(logit - max_logit) * factor - uniform_term`, and the target's is `target_term` less.
#[derive(Clone, Copy)]
struct RowGradient {
    max_logit: f32,
    factor: f32,
    uniform_term: f32,
    target_column: Option<usize>,
    target_term: f32,
}

impl RowGradient {
    /// Replaces the logits from `first_column` on by their gradients.
    fn apply(self, isa: Isa, first_column: usize, values: &mut [f32]) {
        dispatch!(isa, |s| for_lanes!(s, values.len(), |at| {
            let exponential = (at.load(values) - self.max_logit).exp();
            at.store(values, exponential * self.factor - self.uniform_term)
        }));
        if let Some(value) = self.target_column.and_then(|column| values.get_mut(column.checked_sub(first_column)?)) {
            *value -= self.target_term;
        }
    }
}

impl Problem {
    /// The row's target, unless it is ignored.
    fn target(&self, row: usize) -> Option<usize> {
        let target = self.targets.host::<i32>()[row];
        (Some(target) != self.ignore_index).then_some(target as usize)
    }

    /// The target's column, if it is in this shard.
    fn target_column(&self, row: usize) -> Option<usize> {
        self.target(row)?.checked_sub(self.first_class).filter(|&column| column < self.logits.shape().columns())
    }

    fn loss(&self, row: usize, statistics: RowStatistics) -> f32 {
        if self.target(row).is_none() {
            return 0.0;
        }
        let RowStatistics { max_logit, sum_exp, target_logit, mean_logit } = statistics;
        let mut loss = max_logit - target_logit + sum_exp.ln();
        // A term that is turned off must not be computed, since zero times infinity is NaN.
        if self.label_smoothing > 0.0 {
            let uniform_loss = max_logit - mean_logit + sum_exp.ln();
            loss = (1.0 - self.label_smoothing) * loss + self.label_smoothing * uniform_loss;
        }
        if self.z_loss > 0.0 {
            loss += self.z_loss * statistics.log_sum_exp() * statistics.log_sum_exp();
        }
        loss
    }

    /// The gradient of a row's logits, or `None` if it is zero whatever they are.
    fn row_gradient(
        &self,
        row: usize,
        statistics: RowStatistics,
        grad_loss: f32,
        mut grad_log_sum_exp: f32,
    ) -> Option<RowGradient> {
        let is_ignored = self.target(row).is_none();
        if is_ignored && grad_log_sum_exp == 0.0 {
            return None;
        }
        let grad_loss = if is_ignored { 0.0 } else { grad_loss };
        if self.z_loss > 0.0 {
            grad_log_sum_exp += grad_loss * 2.0 * self.z_loss * statistics.log_sum_exp();
        }
        Some(RowGradient {
            max_logit: statistics.max_logit,
            factor: (grad_loss + grad_log_sum_exp) / statistics.sum_exp,
            uniform_term: grad_loss * self.label_smoothing / self.total_classes as f32,
            target_column: self.target_column(row),
            target_term: grad_loss * (1.0 - self.label_smoothing),
        })
    }

    fn check_targets(&self) -> Result<()> {
        let classes = self.total_classes;
        for (row, target) in self.targets.host::<i32>().iter().enumerate() {
            let is_valid = self.target(row).is_none_or(|target| target < classes);
            ensure!(
                is_valid,
                Data,
                "CrossEntropy",
                "target {target} at position {row} is out of range; use 0..{classes} or ignore_index"
            );
        }
        Ok(())
    }
}

pub(super) fn forward(cpu: Cpu<'_>, problem: &Problem) -> Result<Outputs> {
    problem.check_targets()?;
    let shape = problem.logits.shape();
    let columns = shape.columns();
    let logits = Floats::of(cpu.isa, &problem.logits);

    let mut outputs = Outputs::allocate(cpu.device, problem)?;
    let losses = outputs.loss.host_mut::<f32>()?.chunks_mut(ROWS_PER_TASK);
    let log_sum_exps = outputs.log_sum_exp.host_mut::<f32>()?.chunks_mut(ROWS_PER_TASK);
    let stored = outputs.statistics.host_mut::<StoredStatistics>()?.chunks_mut(ROWS_PER_TASK);
    let tasks = losses.zip(log_sum_exps).zip(stored).enumerate();
    cpu.for_each_with_scratch(shape.elements(), columns, tasks, |(task, ((loss, log_sum_exp), stored)), scratch| {
        for index in 0..loss.len() {
            let row = task * ROWS_PER_TASK + index;
            let x = logits.get(row * columns, scratch);
            let Softmax { max_logit, sum_exp } = Softmax::of(cpu.isa, x);
            let target_logit = problem.target_column(row).map_or(0.0, |column| x[column]);
            let logit_sum = if problem.label_smoothing > 0.0 { sum_in_blocks(cpu.isa, x) } else { 0.0 };
            let mean_logit = (logit_sum / problem.total_classes as f64) as f32;
            let statistics = RowStatistics { max_logit, sum_exp, target_logit, mean_logit };
            stored[index] = statistics.to_stored();
            loss[index] = problem.loss(row, statistics);
            log_sum_exp[index] = statistics.log_sum_exp();
        }
    })?;
    Ok(outputs)
}

pub(super) fn merge(cpu: Cpu<'_>, problem: &Problem, shard_statistics: &Tensor) -> Result<Outputs> {
    let rows = problem.logits.shape().rows();
    let mut outputs = Outputs::allocate(cpu.device, problem)?;
    let stored = outputs.statistics.host_mut::<StoredStatistics>()?;
    let loss = outputs.loss.host_mut::<f32>()?;
    let log_sum_exp = outputs.log_sum_exp.host_mut::<f32>()?;
    for row in 0..rows {
        let shards = shard_statistics.host()[row..].iter().step_by(rows).map(RowStatistics::from_stored);
        let max_logit = shards.clone().map(|shard| shard.max_logit).fold(f32::MIN, f32::max);
        let merged = RowStatistics {
            max_logit,
            sum_exp: shards.clone().map(|shard| shard.sum_exp * (shard.max_logit - max_logit).exp()).sum(),
            target_logit: shards.clone().map(|shard| shard.target_logit).sum(),
            mean_logit: shards.map(|shard| shard.mean_logit).sum(),
        };
        stored[row] = merged.to_stored();
        loss[row] = problem.loss(row, merged);
        log_sum_exp[row] = merged.log_sum_exp();
    }
    Ok(outputs)
}

pub(super) fn backward(
    cpu: Cpu<'_>,
    mut problem: Problem,
    statistics: &Tensor,
    grad_loss: &Tensor,
    grad_log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    let isa = cpu.isa;
    let shape = *problem.logits.shape();
    let dtype = problem.logits.dtype();
    let gradient_of = |row: usize| {
        let grad_log_sum_exp = grad_log_sum_exp.map_or(0.0, |gradient| gradient.host::<f32>()[row]);
        let statistics = RowStatistics::from_stored(&statistics.host()[row]);
        problem.row_gradient(row, statistics, grad_loss.host::<f32>()[row], grad_log_sum_exp)
    };
    let gradients: Vec<_> = (0..shape.rows()).map(gradient_of).collect();

    // This copies the logits if they are shared.
    let rows = problem.logits.host_mut::<u8>()?.chunks_mut((shape.columns() * dtype.size()).max(1));
    cpu.for_each_with_scratch(shape.elements(), BLOCK_COLUMNS, rows.zip(gradients), |(row, gradient), scratch| {
        // The logits of padding may be anything, NaN included.
        let Some(gradient) = gradient else { return row.fill(0) };
        for (index, block) in row.chunks_mut(BLOCK_COLUMNS * dtype.size()).enumerate() {
            let values = &mut scratch[..block.len() / dtype.size()];
            Floats::new(isa, dtype, block).read(0, values);
            gradient.apply(isa, index * BLOCK_COLUMNS, values);
            store(isa, dtype, values, block);
        }
    })?;
    Ok(problem.logits)
}
