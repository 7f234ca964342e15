//! Element-wise sums and products on the CPU.

use super::{Operation, broadcast_strides};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{Floats, dispatch, for_lanes, store};
use crate::kernels::quantize::cpu::emit_rows;
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{Shape, SliceMut, Tensor};

/// The elements that a task widens to f32 at a time.
const CHUNK: usize = 1024;
const CHUNKS_PER_TASK: usize = 16;

/// A tensor that is read as if it had the output's `shape`.
struct Broadcast<'a> {
    floats: Floats<'a>,
    shape: &'a Shape,
    strides: [usize; Shape::MAX_AXES],
}

impl<'a> Broadcast<'a> {
    fn new(isa: Isa, tensor: &'a Tensor, shape: &'a Shape) -> Result<Self> {
        Ok(Self { floats: Floats::of(isa, tensor), shape, strides: broadcast_strides(tensor, shape)? })
    }

    /// Fills `to` with one row of the broadcast tensor.
    fn read(&self, mut row: usize, to: &mut [f32]) {
        let leading = self.shape.leading();
        let mut first = 0;
        for (size, stride) in leading.iter().zip(self.strides).rev() {
            first += row % size * stride;
            row /= size;
        }
        if self.strides[leading.len()] == 0 { to.fill(self.floats.at(first)) } else { self.floats.read(first, to) }
    }
}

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
    let a = Broadcast::new(cpu.isa, a, shape)?;
    let b = Broadcast::new(cpu.isa, b, shape)?;
    emit_rows(cpu, shape, emit, shape.columns(), &|row| {
        a.read(row.index, row.values);
        b.read(row.index, row.scratch);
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
