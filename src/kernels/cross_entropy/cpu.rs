//! Softmax cross-entropy on the CPU.

use super::{Outputs, Problem, STATISTICS_PER_ROW};
use crate::device::{Cpu, Isa};
use crate::error::{Result, ensure};
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::Tensor;

const ROWS_PER_TASK: usize = 8;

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
}

impl RowStatistics {
    fn from_stored(&[max_logit, sum_exp, target_logit, _]: &StoredStatistics) -> Self {
        Self { max_logit, sum_exp, target_logit }
    }

    fn to_stored(self) -> StoredStatistics {
        [self.max_logit, self.sum_exp, self.target_logit, 0.0]
    }

    fn log_sum_exp(self) -> f32 {
        self.max_logit + self.sum_exp.ln()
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

    fn loss(&self, row: usize, RowStatistics { max_logit, sum_exp, target_logit }: RowStatistics) -> f32 {
        if self.target(row).is_some() { max_logit - target_logit + sum_exp.ln() } else { 0.0 }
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
            let statistics = RowStatistics { max_logit, sum_exp, target_logit };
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
            target_logit: shards.map(|shard| shard.target_logit).sum(),
        };
        stored[row] = merged.to_stored();
        loss[row] = problem.loss(row, merged);
        log_sum_exp[row] = merged.log_sum_exp();
    }
    Ok(outputs)
}

pub(super) fn backward(
    cpu: Cpu<'_>,
    problem: &Problem,
    statistics: &Tensor,
    grad_loss: &Tensor,
    grad_log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    let logits = &problem.logits;
    let columns = logits.shape().columns();
    let emitted = emit_rows(cpu, logits.shape(), &Emit::dense(logits.dtype()), columns, &|row| {
        let is_ignored = problem.target(row.index).is_none();
        let grad_loss = if is_ignored { 0.0 } else { grad_loss.host::<f32>()[row.index] };
        let grad_log_sum_exp = grad_log_sum_exp.map_or(0.0, |gradient| gradient.host::<f32>()[row.index]);
        if is_ignored && grad_log_sum_exp == 0.0 {
            // The logits of padding may be anything, NaN included.
            return row.values.fill(0.0);
        }

        let RowStatistics { max_logit, sum_exp, .. } = RowStatistics::from_stored(&statistics.host()[row.index]);
        let x = Floats::of(cpu.isa, logits).get(row.index * columns, row.scratch);
        let factor = (grad_loss + grad_log_sum_exp) / sum_exp;
        dispatch!(cpu.isa, |s| for_lanes!(s, columns, |at| {
            let exponential = (at.load(x) - max_logit).exp();
            at.store(row.values, exponential * factor)
        }));
        if let Some(column) = problem.target_column(row.index) {
            row.values[column] -= grad_loss;
        }
    });
    emitted?.into_dense()
}
