//! Reductions on the CPU. The tasks have fixed bounds, so the result does not depend on the thread count.

use std::ops::Range;

use super::Reduction;
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, add_to, dispatch, for_lanes, store};
use crate::tensor::{DType, Tensor};

/// The elements that are widened, or summed in f32, at a time.
const CHUNK: usize = 1024;
/// The rows that are summed before they join the total, which keeps long sums accurate.
const ROWS_PER_PARTIAL: usize = 256;

/// The part of one output row that a task writes.
struct OutputChunk<'a> {
    row: usize,
    first_column: usize,
    bytes: &'a mut [u8],
}

fn output_chunks(bytes: &mut [u8], columns: usize, dtype: DType) -> impl Iterator<Item = OutputChunk<'_>> + Send {
    let rows = bytes.chunks_mut((columns * dtype.size()).max(1)).enumerate();
    rows.flat_map(move |(row, bytes)| {
        let chunks = bytes.chunks_mut(CHUNK * dtype.size()).enumerate();
        chunks.map(move |(index, bytes)| OutputChunk { row, first_column: index * CHUNK, bytes })
    })
}

/// Applies `reduce_chunk` to each chunk of `elements`, and sums its results in f64.
fn sum_chunks(from: Floats<'_>, elements: Range<usize>, reduce_chunk: impl Fn(&[f32]) -> f64) -> f64 {
    let mut buffer = [0.0; CHUNK];
    let end = elements.end;
    elements.step_by(CHUNK).map(|first| reduce_chunk(from.get(first, &mut buffer[..CHUNK.min(end - first)]))).sum()
}

fn sum(isa: Isa, values: &[f32]) -> f64 {
    dispatch!(isa, |s| {
        let mut sum = F::all(s, 0.0);
        for_lanes!(s, values.len(), |at| sum += at.load(values));
        sum.sum().into()
    })
}

fn sum_of_squares(isa: Isa, values: &[f32]) -> f64 {
    let in_f32: f64 = dispatch!(isa, |s| {
        let mut sum = F::all(s, 0.0);
        for_lanes!(s, values.len(), |at| sum += at.load(values) * at.load(values));
        sum.sum().into()
    });
    // Outside this range the squares may have overflowed or underflowed, so they are summed again in f64.
    if (1e-30..1e38).contains(&in_f32) { in_f32 } else { values.iter().map(|&value| f64::from(value).powi(2)).sum() }
}

pub fn sum_axis(cpu: Cpu<'_>, input: &Tensor, axis: usize, factor: f32, dtype: DType) -> Result<Tensor> {
    let isa = cpu.isa;
    let from = Floats::of(cpu.isa, input);
    let length = input.shape()[axis];
    let outer = input.shape().outer_size(axis);
    let inner = input.shape().inner_size(axis);
    let mut output = Tensor::empty(cpu.device, &[outer, inner], dtype)?;
    let tasks = output_chunks(output.host_mut()?, inner, dtype);
    cpu.for_each(input.shape().elements(), tasks, |OutputChunk { row: outer_index, first_column, bytes }| {
        if inner == 1 {
            let total = sum_chunks(from, outer_index * length..(outer_index + 1) * length, |values| sum(isa, values));
            return store(isa, dtype, &[(total * f64::from(factor)) as f32], bytes);
        }
        let mut buffers = [[0.0; CHUNK]; 3];
        let [total, partial, input_buffer] = buffers.each_mut().map(|buffer| &mut buffer[..bytes.len() / dtype.size()]);
        for first in (0..length).step_by(ROWS_PER_PARTIAL) {
            partial.fill(0.0);
            for row in first..length.min(first + ROWS_PER_PARTIAL) {
                add_to(isa, partial, from.get((outer_index * length + row) * inner + first_column, input_buffer));
            }
            add_to(isa, total, partial);
        }
        for sum in total.iter_mut() {
            *sum *= factor;
        }
        store(isa, dtype, total, bytes);
    });
    Ok(output)
}

/// Combines `columns` of the inputs, which are seen as matrices with rows of `input_columns`.
pub fn reduce_tensors(
    cpu: Cpu<'_>,
    reduction: Reduction,
    inputs: &[&Tensor],
    input_columns: usize,
    columns: Range<usize>,
    output: &mut Tensor,
) -> Result<()> {
    let isa = cpu.isa;
    let dtype = output.dtype();
    let work = output.shape().elements() * inputs.len();
    let tasks = output_chunks(output.host_mut()?, columns.len(), dtype);
    cpu.for_each(work, tasks, |OutputChunk { row, first_column, bytes }| {
        let first = row * input_columns + columns.start + first_column;
        let mut buffers = [[0.0; CHUNK]; 2];
        let [total, input_buffer] = buffers.each_mut().map(|buffer| &mut buffer[..bytes.len() / dtype.size()]);
        Floats::of(isa, inputs[0]).read(first, total);
        for input in &inputs[1..] {
            let values = Floats::of(isa, input).get(first, input_buffer);
            match reduction {
                Reduction::Sum => add_to(isa, total, values),
                Reduction::Max => dispatch!(isa, |s| for_lanes!(s, total.len(), |at| {
                    let old = at.load(total);
                    let new = at.load(values);
                    // A NaN differs from itself, and replaces any other value.
                    at.store(total, new.eq(new).select(new.gt(old).select(new, old), new));
                })),
            }
        }
        store(isa, dtype, total, bytes);
    });
    Ok(())
}

/// The part of a tensor whose squares one task sums.
struct SquaresTask<'a> {
    input: &'a Tensor,
    elements: Range<usize>,
    sum: f64,
}

pub fn euclidean_norm(cpu: Cpu<'_>, inputs: &[Tensor]) -> Result<Tensor> {
    const ELEMENTS_PER_TASK: usize = 64 * CHUNK;
    let mut tasks = Vec::new();
    for input in inputs {
        let length = input.shape().elements();
        for first in (0..length).step_by(ELEMENTS_PER_TASK) {
            tasks.push(SquaresTask { input, elements: first..length.min(first + ELEMENTS_PER_TASK), sum: 0.0 });
        }
    }
    let work = inputs.iter().map(|input| input.shape().elements()).sum();
    cpu.for_each(work, tasks.iter_mut(), |task| {
        let input = Floats::of(cpu.isa, task.input);
        task.sum = sum_chunks(input, task.elements.clone(), |values| sum_of_squares(cpu.isa, values));
    });
    let total = tasks.iter().fold(0.0, |total: f64, task| total + task.sum);
    Tensor::from_slice(cpu.device, &[], &[total.sqrt() as f32])
}
