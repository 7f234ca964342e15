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

/// A copy from `[outer, first, between, second, inner]` to `[outer, second, between, first, inner]`, by those sizes.
///
/// An item is one pass along `inner`, and a row of the output is one pass along `first`.
#[derive(Clone, Copy)]
struct AxisSwap {
    first: usize,
    between: usize,
    second: usize,
}

impl AxisSwap {
    /// The input's item with which the output's `row` starts.
    fn row_start(self, row: usize) -> usize {
        let between_index = row % self.between;
        let second_index = row / self.between % self.second;
        let outer_index = row / self.between / self.second;
        (outer_index * self.first * self.between + between_index) * self.second + second_index
    }

    /// The distance in the input between neighbouring items of a row.
    fn stride(self) -> usize {
        self.between * self.second
    }

    /// For items much smaller than a cache line. It works in tiles, so that several rows share each line that is read.
    fn copy_small_items<const BYTES: usize>(self, cpu: Cpu<'_>, from: &[u8], to: &mut [u8]) {
        const TILE: usize = 64;
        let (from, _) = from.as_chunks::<BYTES>();
        let (to, _) = to.as_chunks_mut::<BYTES>();
        let rows_per_task = BYTES_PER_TASK.div_ceil(self.first * BYTES).max(TILE);
        cpu.for_each(from.len(), to.chunks_mut(rows_per_task * self.first).enumerate(), |(task, rows)| {
            for first_column in (0..self.first).step_by(TILE) {
                for (row, items) in (task * rows_per_task..).zip(rows.chunks_mut(self.first)) {
                    let source = &from[self.row_start(row) + first_column * self.stride()..];
                    for (column, item) in items[first_column..].iter_mut().take(TILE).enumerate() {
                        *item = source[column * self.stride()];
                    }
                }
            }
        });
    }
}

pub fn swap_axes(cpu: Cpu<'_>, input: &Tensor, first: usize, second: usize, output: &mut Tensor) -> Result<()> {
    let shape = input.shape();
    let from = input.host::<u8>();
    let item_bytes = shape.inner_size(second) * input.dtype().size();
    let between = shape[first + 1..second].iter().product();
    let swap = AxisSwap { first: shape[first], between, second: shape[second] };
    match item_bytes {
        _ if from.is_empty() => {}
        1 => swap.copy_small_items::<1>(cpu, from, output.host_mut()?),
        2 => swap.copy_small_items::<2>(cpu, from, output.host_mut()?),
        4 => swap.copy_small_items::<4>(cpu, from, output.host_mut()?),
        _ => for_each_row(cpu, output, swap.first * item_bytes, |row, to| {
            let start = swap.row_start(row);
            for (column, item) in to.chunks_mut(item_bytes).enumerate() {
                item.copy_from_slice(&from[(start + column * swap.stride()) * item_bytes..][..item_bytes]);
            }
        })?,
    }
    Ok(())
}
