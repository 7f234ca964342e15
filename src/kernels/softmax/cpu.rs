//! The softmax of each row of a matrix on the CPU.

use super::SoftmaxOutput;
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes, scratch_length, split_scratch, sum_in_blocks};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::Tensor;

pub fn forward(cpu: Cpu<'_>, kind: SoftmaxOutput, input: &Tensor) -> Result<Tensor> {
    let isa = cpu.isa;
    let columns = input.shape().columns();
    emit_rows(cpu, input.shape(), &Emit::dense(input.dtype()), columns, &|row| {
        let x = Floats::of(isa, input).get(row.index * columns, row.scratch);
        let y = row.values;
        // Whatever a NaN does to this, it makes the sum NaN.
        let largest = dispatch!(isa, |s| {
            let mut lane_max = F::all(s, f32::NEG_INFINITY);
            for_lanes!(s, columns, |at| lane_max = lane_max.max(at.pad_with(at.load(x), f32::NEG_INFINITY)));
            let largest = lane_max.largest();
            for_lanes!(s, columns, |at| at.store(y, (at.load(x) - largest).full_range_exp()));
            largest
        });
        let sum = sum_in_blocks(isa, y);
        match kind {
            SoftmaxOutput::Probabilities => {
                let inverse_sum = sum.recip() as f32;
                dispatch!(isa, |s| for_lanes!(s, columns, |at| at.store(y, at.load(y) * inverse_sum)));
            }
            SoftmaxOutput::LogProbabilities => {
                let log_sum = sum.ln() as f32;
                dispatch!(isa, |s| for_lanes!(s, columns, |at| at.store(y, at.load(x) - largest - log_sum)));
            }
        }
    })?
    .into_dense()
}

pub fn backward(cpu: Cpu<'_>, kind: SoftmaxOutput, output: &Tensor, grad_output: &Tensor) -> Result<Tensor> {
    let isa = cpu.isa;
    let columns = output.shape().columns();
    emit_rows(cpu, output.shape(), &Emit::dense(output.dtype()), scratch_length(&[columns; 2]), &|row| {
        let [y_buffer, dy_buffer] = split_scratch(row.scratch, [columns; 2]);
        let y = Floats::of(isa, output).get(row.index * columns, y_buffer);
        let dy = Floats::of(isa, grad_output).get(row.index * columns, dy_buffer);
        let dx = row.values;
        match kind {
            SoftmaxOutput::Probabilities => {
                dispatch!(isa, |s| for_lanes!(s, columns, |at| at.store(dx, at.load(y) * at.load(dy))));
                let dot = sum_in_blocks(isa, dx) as f32;
                dispatch!(isa, |s| for_lanes!(s, columns, |at| at.store(dx, at.load(y) * (at.load(dy) - dot))));
            }
            SoftmaxOutput::LogProbabilities => {
                let sum = sum_in_blocks(isa, dy) as f32;
                dispatch!(isa, |s| for_lanes!(s, columns, |at| {
                    at.store(dx, at.load(dy) - at.load(y).full_range_exp() * sum)
                }));
            }
        }
    })?
    .into_dense()
}
