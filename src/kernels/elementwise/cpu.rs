//! Element-wise sums and products on the CPU.

use super::Operation;
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::broadcast::Broadcast;
use crate::kernels::cpu::{Floats, dispatch, for_lanes, store};
use crate::kernels::quantize::cpu::emit_rows;
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{Shape, SliceMut, Tensor};

/// The elements that a task widens to f32 at a time.
const CHUNK: usize = 1024;
const CHUNKS_PER_TASK: usize = 16;

/// `values += other` or `values *= other`.
fn apply(isa: Isa, operation: Operation, values: &mut [f32], other: &[f32]) {
    dispatch!(isa, |s| match operation {
        Operation::Add => for_lanes!(s, values.len(), |at| at.add_to(values, at.load(other))),
        Operation::Multiply => for_lanes!(s, values.len(), |at| at.store(values, at.load(values) * at.load(other))),
    });
}

pub fn binary(
    cpu: Cpu<'_>,
    operation: Operation,
    a: &Tensor,
    b: &Tensor,
    shape: &Shape,
    emit: &Emit,
) -> Result<Emitted> {
    let a_broadcast = Broadcast::new(a.shape(), shape)?;
    let b_broadcast = Broadcast::new(b.shape(), shape)?;
    let a = Floats::of(cpu.isa, a);
    let b = Floats::of(cpu.isa, b);
    let columns = shape.columns();
    emit_rows(cpu, shape, emit, columns, &|row| {
        a_broadcast.read(row.index * columns, row.values, |offset, to| a.read(offset, to));
        b_broadcast.read(row.index * columns, row.scratch, |offset, to| b.read(offset, to));
        apply(cpu.isa, operation, row.values, row.scratch);
    })
}

/// Adds `other` to `target`, or multiplies by it. It is a scalar, or as long as `target`.
pub fn in_place(cpu: Cpu<'_>, operation: Operation, target: SliceMut<'_>, other: &Tensor) -> Result<()> {
    let isa = cpu.isa;
    let dtype = target.tensor.dtype();
    let elements = target.elements.len();
    let is_scalar = other.shape().elements() == 1;
    let other = Floats::of(isa, other);
    let tasks = target.host_bytes()?.chunks_mut(CHUNKS_PER_TASK * CHUNK * dtype.size()).enumerate();
    cpu.for_each(elements, tasks, |(task, bytes)| {
        let mut values = [0.0; CHUNK];
        // A scalar stays in this buffer for all chunks.
        let mut other_buffer = [other.at(0); CHUNK];
        for (chunk, bytes) in (task * CHUNKS_PER_TASK..).zip(bytes.chunks_mut(CHUNK * dtype.size())) {
            let values = &mut values[..bytes.len() / dtype.size()];
            let other_buffer = &mut other_buffer[..bytes.len() / dtype.size()];
            Floats::new(isa, dtype, bytes).read(0, values);
            apply(
                isa,
                operation,
                values,
                if is_scalar { other_buffer } else { other.get(chunk * CHUNK, other_buffer) },
            );
            store(isa, dtype, values, bytes);
        }
    });
    Ok(())
}
