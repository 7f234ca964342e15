use super::Problem;
use crate::device::Cpu;
use crate::error::{Result, ensure};
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::{DType, Tensor};

const ROWS_PER_TASK: usize = 8;

impl Problem {
    fn target(&self, row: usize) -> Option<usize> {
        let target = self.targets.host::<i32>()[row];
        (Some(target) != self.ignore_index).then_some(target as usize)
    }
}

pub fn forward(cpu: Cpu<'_>, problem: &Problem) -> Result<[Tensor; 3]> {
    let (shape, logits) = (problem.logits.shape(), Floats::of(cpu.isa, &problem.logits));
    let classes = shape.columns();
    for (row, target) in problem.targets.host::<i32>().iter().enumerate() {
        let valid = problem.target(row).is_none_or(|target| target < classes);
        ensure!(
            valid,
            Data,
            "CrossEntropy",
            "target {target} at position {row} is out of range; use 0..{classes} or ignore_index"
        );
    }
    let per_token = || Tensor::empty(cpu.device, problem.targets.shape(), DType::F32);
    let (mut loss, mut log_sum_exp) = (per_token()?, per_token()?);
    // The largest logit and the sum under it stay apart, since their total loses the sum's digits when logits are large.
    let mut statistics = Tensor::empty(cpu.device, &[shape.rows(), 2], DType::F32)?;
    let tasks =
        loss.host_mut::<f32>()?.chunks_mut(ROWS_PER_TASK).zip(log_sum_exp.host_mut::<f32>()?.chunks_mut(ROWS_PER_TASK));
    let tasks = tasks.zip(statistics.host_mut::<[f32; 2]>()?.chunks_mut(ROWS_PER_TASK)).enumerate();
    cpu.for_each_with_scratch(shape.elements(), classes, tasks, |(task, ((loss, log_sum_exp), statistics)), room| {
        for (index, row) in (task * ROWS_PER_TASK..).take(loss.len()).enumerate() {
            let x = logits.get(row * classes, room);
            let [largest, sum] = dispatch!(cpu.isa, |s| {
                let (mut largest, mut sum) = (F::all(s, f32::MIN), F::all(s, 0.0));
                for_lanes!(s, classes, |at| largest = largest.max(at.or(at.load(x), f32::MIN)));
                let largest = largest.largest();
                for_lanes!(s, classes, |at| sum += at.or((at.load(x) - largest).exp(), 0.0));
                [largest, sum.sum()]
            });
            statistics[index] = [largest, sum];
            log_sum_exp[index] = largest + sum.ln();
            loss[index] = problem.target(row).map_or(0.0, |target| largest - x[target] + sum.ln());
        }
    })?;
    Ok([loss, log_sum_exp, statistics])
}

pub fn backward(
    cpu: Cpu<'_>,
    problem: &Problem,
    statistics: &Tensor,
    loss: &Tensor,
    log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    let (logits, classes) = (&problem.logits, problem.logits.shape().columns());
    let emitted = emit_rows(cpu, logits.shape(), &Emit::dense(logits.dtype()), classes, &|row| {
        let (target, [largest, sum]) = (problem.target(row.index), statistics.host::<[f32; 2]>()[row.index]);
        let from_loss = target.map_or(0.0, |_| loss.host::<f32>()[row.index]);
        let from_sum = log_sum_exp.map_or(0.0, |gradient| gradient.host::<f32>()[row.index]);
        if target.is_none() && from_sum == 0.0 {
            // The logits of padding may be anything, NaN included.
            return row.values.fill(0.0);
        }
        let (x, factor) =
            (Floats::of(cpu.isa, logits).get(row.index * classes, row.scratch), (from_loss + from_sum) / sum);
        dispatch!(cpu.isa, |s| for_lanes!(s, classes, |at| at
            .store(row.values, (at.load(x) - largest).exp() * factor)));
        if let Some(target) = target {
            row.values[target] -= from_loss;
        }
    });
    emitted?.into_dense()
}
