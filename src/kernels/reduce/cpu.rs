use std::ops::Range;

use super::Reduction;
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, add_to, dispatch, for_lanes, store};
use crate::tensor::{DType, Tensor};

/// Elements that are widened, or summed in f32, at a time.
const RUN: usize = 1024;
/// Rows that are summed before they join the total, which keeps long sums accurate.
const ROWS_PER_PARTIAL: usize = 256;

/// Cuts rows of `columns` elements into runs, each with its row and first column.
fn runs(bytes: &mut [u8], columns: usize, size: usize) -> impl Iterator<Item = (usize, usize, &mut [u8])> + Send {
    let rows = bytes.chunks_mut((columns * size).max(1)).enumerate();
    rows.flat_map(move |(row, bytes)| {
        bytes.chunks_mut(RUN * size).enumerate().map(move |(run, bytes)| (row, run * RUN, bytes))
    })
}

/// Sums `term` of each run of `elements` in f64.
fn sum_runs(from: Floats<'_>, elements: Range<usize>, term: impl Fn(&[f32]) -> f64) -> f64 {
    let mut room = [0.0; RUN];
    elements.clone().step_by(RUN).map(|first| term(from.get(first, &mut room[..RUN.min(elements.end - first)]))).sum()
}

fn sum_of(isa: Isa, values: &[f32], squared: bool) -> f64 {
    dispatch!(isa, |s| {
        let mut sum = F::all(s, 0.0);
        for_lanes!(s, values.len(), |at| sum +=
            if squared { at.load(values) * at.load(values) } else { at.load(values) });
        sum.sum().into()
    })
}

pub fn sum_axis(cpu: Cpu<'_>, input: &Tensor, axis: usize, factor: f32, dtype: DType) -> Result<Tensor> {
    let isa = cpu.isa;
    let from = Floats::of(cpu.isa, input);
    let length = input.shape()[axis];
    let (outer, inner) = input.shape().around(axis);
    let mut output = Tensor::empty(cpu.device, &[outer, inner], dtype)?;
    cpu.for_each(input.shape().elements(), runs(output.host_mut()?, inner, dtype.size()), |(index, column, bytes)| {
        if inner == 1 {
            let sum = sum_runs(from, index * length..(index + 1) * length, |values| sum_of(isa, values, false));
            return store(isa, dtype, &[(sum * f64::from(factor)) as f32], bytes);
        }
        let mut buffers = [[0.0; RUN]; 3];
        let [total, partial, room] = buffers.each_mut().map(|buffer| &mut buffer[..bytes.len() / dtype.size()]);
        for first in (0..length).step_by(ROWS_PER_PARTIAL) {
            partial.fill(0.0);
            for row in first..length.min(first + ROWS_PER_PARTIAL) {
                add_to(isa, partial, from.get((index * length + row) * inner + column, room));
            }
            add_to(isa, total, partial);
        }
        total.iter_mut().for_each(|sum| *sum *= factor);
        store(isa, dtype, total, bytes);
    });
    Ok(output)
}

/// Combines `run` of every `period` elements.
pub fn across(
    cpu: Cpu<'_>,
    reduction: Reduction,
    inputs: &[&Tensor],
    period: usize,
    run: Range<usize>,
    output: &mut Tensor,
) -> Result<()> {
    let isa = cpu.isa;
    let dtype = output.dtype();
    let work = output.shape().elements() * inputs.len();
    cpu.for_each(work, runs(output.host_mut()?, run.len(), dtype.size()), |(index, column, bytes)| {
        let first = index * period + run.start + column;
        let mut buffers = [[0.0; RUN]; 2];
        let [total, room] = buffers.each_mut().map(|buffer| &mut buffer[..bytes.len() / dtype.size()]);
        Floats::of(isa, inputs[0]).read(first, total);
        for input in &inputs[1..] {
            let values = Floats::of(isa, input).get(first, room);
            match reduction {
                Reduction::Sum => add_to(isa, total, values),
                Reduction::Max => dispatch!(isa, |s| for_lanes!(s, total.len(), |at| {
                    let old = at.load(total);
                    let new = at.load(values);
                    at.store(total, new.eq(new).select(new.gt(old).select(new, old), new));
                })),
            }
        }
        store(isa, dtype, total, bytes);
    });
    Ok(())
}

pub fn euclidean_norm(cpu: Cpu<'_>, inputs: &[Tensor]) -> Result<Tensor> {
    const PIECE: usize = 64 * RUN;
    let squares = |values: &[f32]| match sum_of(cpu.isa, values, true) {
        sum if (1e-30..1e38).contains(&sum) => sum,
        _ => values.iter().map(|&value| f64::from(value).powi(2)).sum(),
    };
    let mut pieces = Vec::new();
    for input in inputs {
        let elements = input.shape().elements();
        pieces.extend((0..elements).step_by(PIECE).map(|first| (input, first..elements.min(first + PIECE), 0.0)));
    }
    let work = inputs.iter().map(|input| input.shape().elements()).sum();
    cpu.for_each(work, pieces.iter_mut(), |(input, elements, sum)| {
        *sum = sum_runs(Floats::of(cpu.isa, input), elements.clone(), squares)
    });
    let total = pieces.iter().fold(0.0, |total: f64, piece| total + piece.2);
    Tensor::from_slice(cpu.device, &[], &[total.sqrt() as f32])
}
