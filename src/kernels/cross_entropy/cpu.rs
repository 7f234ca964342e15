use super::{Problem, Statistics};
use crate::device::{Cpu, Isa};
use crate::error::{Result, ensure};
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::Tensor;

const ROWS_PER_TASK: usize = 8;

impl Problem {
    fn target(&self, row: usize) -> Option<usize> {
        let target = self.targets.host::<i32>()[row];
        (Some(target) != self.ignore_index).then_some(target as usize)
    }

    /// The target's column, if it is among these logits.
    fn column(&self, row: usize) -> Option<usize> {
        self.target(row)?.checked_sub(self.first_class).filter(|&column| column < self.logits.shape().columns())
    }

    /// The loss and the log-sum-exp.
    fn finish(&self, row: usize, [largest, sum, of_target, _]: Statistics) -> (f32, f32) {
        (self.target(row).map_or(0.0, |_| largest - of_target + sum.ln()), largest + sum.ln())
    }
}

/// The largest logit, and the sum of the exponentials under it.
pub fn softmax_terms(isa: Isa, logits: &[f32]) -> [f32; 2] {
    dispatch!(isa, |s| {
        let mut largest = F::all(s, f32::MIN);
        let mut sum = F::all(s, 0.0);
        for_lanes!(s, logits.len(), |at| largest = largest.max(at.or(at.load(logits), f32::MIN)));
        let largest = largest.largest();
        for_lanes!(s, logits.len(), |at| sum += at.or((at.load(logits) - largest).exp(), 0.0));
        [largest, sum.sum()]
    })
}

pub fn forward(cpu: Cpu<'_>, problem: &Problem) -> Result<[Tensor; 3]> {
    let shape = problem.logits.shape();
    let logits = Floats::of(cpu.isa, &problem.logits);
    let columns = shape.columns();
    let classes = problem.classes;
    for (row, target) in problem.targets.host::<i32>().iter().enumerate() {
        let valid = problem.target(row).is_none_or(|target| target < classes);
        ensure!(
            valid,
            Data,
            "CrossEntropy",
            "target {target} at position {row} is out of range; use 0..{classes} or ignore_index"
        );
    }
    let [mut loss, mut log_sum_exp, mut statistics] = problem.results(cpu.device)?;
    let tasks =
        loss.host_mut::<f32>()?.chunks_mut(ROWS_PER_TASK).zip(log_sum_exp.host_mut::<f32>()?.chunks_mut(ROWS_PER_TASK));
    let tasks = tasks.zip(statistics.host_mut::<Statistics>()?.chunks_mut(ROWS_PER_TASK)).enumerate();
    cpu.for_each_with_scratch(shape.elements(), columns, tasks, |(task, ((loss, log_sum_exp), statistics)), room| {
        for (index, row) in (task * ROWS_PER_TASK..).take(loss.len()).enumerate() {
            let x = logits.get(row * columns, room);
            let [largest, sum] = softmax_terms(cpu.isa, x);
            statistics[index] = [largest, sum, problem.column(row).map_or(0.0, |column| x[column]), 0.0];
            (loss[index], log_sum_exp[index]) = problem.finish(row, statistics[index]);
        }
    })?;
    Ok([loss, log_sum_exp, statistics])
}

pub fn merge(cpu: Cpu<'_>, problem: &Problem, of_runs: &Tensor) -> Result<[Tensor; 3]> {
    let [mut loss, mut log_sum_exp, mut statistics] = problem.results(cpu.device)?;
    let rows = problem.logits.shape().rows();
    let results = loss.host_mut::<f32>()?.iter_mut().zip(log_sum_exp.host_mut::<f32>()?);
    for (row, (merged, (loss, log_sum_exp))) in statistics.host_mut::<Statistics>()?.iter_mut().zip(results).enumerate()
    {
        let runs = of_runs.host::<Statistics>()[row..].iter().step_by(rows);
        let largest = runs.clone().fold(f32::MIN, |largest, run| largest.max(run[0]));
        let sum = runs.clone().map(|run| run[1] * (run[0] - largest).exp()).sum();
        *merged = [largest, sum, runs.map(|run| run[2]).sum(), 0.0];
        (*loss, *log_sum_exp) = problem.finish(row, *merged);
    }
    Ok([loss, log_sum_exp, statistics])
}

pub fn backward(
    cpu: Cpu<'_>,
    problem: &Problem,
    statistics: &Tensor,
    loss: &Tensor,
    log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    let logits = &problem.logits;
    let classes = problem.logits.shape().columns();
    let emitted = emit_rows(cpu, logits.shape(), &Emit::dense(logits.dtype()), classes, &|row| {
        let target = problem.target(row.index);
        let [largest, sum, ..] = statistics.host::<Statistics>()[row.index];
        let from_loss = target.map_or(0.0, |_| loss.host::<f32>()[row.index]);
        let from_sum = log_sum_exp.map_or(0.0, |gradient| gradient.host::<f32>()[row.index]);
        if target.is_none() && from_sum == 0.0 {
            // The logits of padding may be anything, NaN included.
            return row.values.fill(0.0);
        }
        let x = Floats::of(cpu.isa, logits).get(row.index * classes, row.scratch);
        let factor = (from_loss + from_sum) / sum;
        dispatch!(cpu.isa, |s| for_lanes!(s, classes, |at| at
            .store(row.values, (at.load(x) - largest).exp() * factor)));
        if let Some(column) = problem.column(row.index) {
            row.values[column] -= from_loss;
        }
    });
    emitted?.into_dense()
}
