//! The running sums of each row of a matrix on the CPU.

use super::Start;
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{Floats, dispatch, for_lanes};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::Tensor;

fn sum_in_place(isa: Isa, values: &mut [f32]) {
    let mut carry = 0.0f64;
    dispatch!(isa, |s| for_lanes!(s, values.len(), |at| {
        let sums = at.load(values).running_sums();
        at.store(values, sums + carry as f32);
        carry += f64::from(sums.last());
    }));
}

pub fn cumsum(cpu: Cpu<'_>, input: &Tensor, start: Start) -> Result<Tensor> {
    emit_rows(cpu, input.shape(), &Emit::dense(input.dtype()), 0, &|row| {
        Floats::of(cpu.isa, input).read(row.index * row.values.len(), row.values);
        if start == Start::Last {
            row.values.reverse();
        }
        sum_in_place(cpu.isa, row.values);
        if start == Start::Last {
            row.values.reverse();
        }
    })?
    .into_dense()
}
