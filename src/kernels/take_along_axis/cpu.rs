//! Picking elements along an axis, and adding them back, on the CPU.

use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::axis::along_axis;
use crate::kernels::cpu::Floats;
use crate::kernels::embedding::cpu::check_range;
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::Tensor;

const ELEMENTS_PER_TASK: usize = 1 << 14;

pub fn take(
    cpu: Cpu<'_>,
    operation: &str,
    input: &Tensor,
    indices: &Tensor,
    axis: usize,
    output: &mut Tensor,
) -> Result<()> {
    check_range(operation, indices.host(), input.shape()[axis])?;
    let bytes = output.host_mut()?;
    match input.dtype().size() {
        4 => take_elements::<4>(cpu, input, indices, axis, bytes),
        2 => take_elements::<2>(cpu, input, indices, axis, bytes),
        _ => take_elements::<1>(cpu, input, indices, axis, bytes),
    }
    Ok(())
}

/// Reads `[outer, length, inner]` at indices of `[outer, count, inner]`.
fn take_elements<const BYTES: usize>(cpu: Cpu<'_>, input: &Tensor, indices: &Tensor, axis: usize, output: &mut [u8]) {
    let length = input.shape()[axis];
    let count = indices.shape()[axis];
    let inner = input.shape().inner_size(axis);
    let (from, _) = input.host::<u8>().as_chunks::<BYTES>();
    let (to, _) = output.as_chunks_mut::<BYTES>();
    let indices = indices.host::<i32>();
    let tasks = to.chunks_mut(ELEMENTS_PER_TASK).zip(indices.chunks(ELEMENTS_PER_TASK)).enumerate();
    cpu.for_each(indices.len(), tasks, |(task, (to, indices))| {
        // Counting up saves two divisions for each element.
        let first = task * ELEMENTS_PER_TASK;
        let mut outer = first / inner / count;
        let mut row = first / inner % count;
        let mut column = first % inner;
        for (element, &index) in to.iter_mut().zip(indices) {
            *element = from[(outer * length + index as usize) * inner + column];
            column += 1;
            if column == inner {
                column = 0;
                row += 1;
            }
            if row == count {
                row = 0;
                outer += 1;
            }
        }
    });
}

pub fn add(
    cpu: Cpu<'_>,
    operation: &str,
    terms: &Tensor,
    indices: &Tensor,
    axis: usize,
    length: usize,
) -> Result<Tensor> {
    check_range(operation, indices.host(), length)?;
    along_axis(axis, [terms, indices], |[terms, indices]| {
        let count = terms.shape().columns();
        emit_rows(cpu, &terms.shape().with_columns(length)?, &Emit::dense(terms.dtype()), count, &|row| {
            let terms = Floats::of(cpu.isa, terms).get(row.index * count, &mut row.scratch[..count]);
            row.values.fill(0.0);
            for (term, &index) in terms.iter().zip(&indices.host::<i32>()[row.index * count..]) {
                row.values[index as usize] += term;
            }
        })?
        .into_dense()
    })
}
