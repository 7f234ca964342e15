//! Concatenation and transposition on the CPU, as copies of contiguous bytes.

use std::ops::Range;

use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::take;
use crate::tensor::Tensor;

const BYTES_PER_TASK: usize = 1 << 16;

/// Sees `output` as rows of `row_bytes`, and calls `fill` in parallel with each one's index and bytes.
fn for_each_row(
    cpu: Cpu<'_>,
    output: &mut Tensor,
    row_bytes: usize,
    fill: impl Fn(usize, &mut [u8]) + Sync,
) -> Result<()> {
    let row_bytes = row_bytes.max(1);
    let work = output.byte_len() / 8;
    let rows_per_task = BYTES_PER_TASK.div_ceil(row_bytes);
    cpu.for_each(work, output.host_mut()?.chunks_mut(rows_per_task * row_bytes).enumerate(), |(task, bytes)| {
        for (index, row) in (task * rows_per_task..).zip(bytes.chunks_mut(row_bytes)) {
            fill(index, row);
        }
    });
    Ok(())
}

pub fn join(cpu: Cpu<'_>, axis: usize, pieces: &[(&Tensor, Range<usize>)], output: &mut Tensor) -> Result<()> {
    let inner = output.shape().inner_size(axis);
    let inner_bytes = inner * output.dtype().size();
    for_each_row(cpu, output, output.shape()[axis] * inner_bytes, |outer, mut to| {
        for (tensor, range) in pieces {
            let first = outer * tensor.shape()[axis] + range.start;
            let from = &tensor.host()[first * inner_bytes..][..range.len() * inner_bytes];
            take(&mut to, from.len()).copy_from_slice(from);
        }
    })
}

/// Copies `[outer, first, between, second, inner]` to `[outer, second, between, first, inner]`.
pub fn swap_axes(cpu: Cpu<'_>, input: &Tensor, first: usize, second: usize, output: &mut Tensor) -> Result<()> {
    let shape = input.shape();
    let from = input.host::<u8>();
    let inner = shape.inner_size(second);
    let inner_bytes = inner * input.dtype().size();
    let between = shape[first + 1..second].iter().product::<usize>();
    for_each_row(cpu, output, shape[first] * inner_bytes, |row, to| {
        let between_index = row % between;
        let second_index = row / between % shape[second];
        let outer_index = row / between / shape[second];
        for (first_index, to) in to.chunks_mut(inner_bytes).enumerate() {
            let index =
                ((outer_index * shape[first] + first_index) * between + between_index) * shape[second] + second_index;
            to.copy_from_slice(&from[index * inner_bytes..][..inner_bytes]);
        }
    })
}
