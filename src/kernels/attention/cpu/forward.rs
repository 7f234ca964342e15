//! The online softmax: each tile rescales what the earlier ones summed.

use std::ops::Range;

use super::scores::Queries;
use super::{Heads, KEYS, QUERIES, STATISTICS, Sequence, blocks, sequences, work};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::attention::Problem;
use crate::kernels::cpu::{F, Left, SharedRows, carve, carved, dispatch, for_lanes, multiply};
use crate::tensor::{DType, Tensor};

/// A task widens all keys of its head, so it takes enough queries to pay for that.
const QUERIES_PER_TASK: usize = 8 * QUERIES;

pub fn forward(cpu: Cpu<'_>, problem: &Problem) -> Result<[Tensor; 2]> {
    let sequences = sequences(problem)?;
    let heads = problem.heads();
    let mut output = Tensor::empty(cpu.device, &problem.output_shape()?, problem.query.dtype())?;
    let mut statistics = Tensor::empty(cpu.device, &[output.shape().rows(), heads, STATISTICS], DType::F32)?;
    let [query, key, value] = [&problem.query, &problem.key, &problem.value].map(|tensor| Heads::of(cpu.isa, tensor));
    let pass = Pass {
        problem,
        query,
        key,
        value,
        output: SharedRows::new(&mut output)?,
        statistics: SharedRows::new(&mut statistics)?,
    };
    let keys = sequences.iter().map(|sequence| sequence.keys.length).max().unwrap_or(0);
    let widest = QUERIES * key.stride.max(value.stride);
    let lengths =
        [keys * key.stride, keys * value.stride, widest, QUERIES * key.stride, QUERIES * value.stride, KEYS * QUERIES];
    let tasks = sequences.iter().flat_map(|&sequence| {
        (0..heads).flat_map(move |head| {
            blocks(0..sequence.queries.length, QUERIES_PER_TASK).map(move |queries| (sequence, head, queries))
        })
    });
    cpu.for_each_with_scratch(
        work(problem, &sequences),
        carved(&lengths),
        tasks,
        |(sequence, head, queries), scratch| {
            pass.run(sequence, head, queries, carve(scratch, lengths));
        },
    )?;
    Ok([output, statistics])
}

struct Pass<'a> {
    problem: &'a Problem,
    query: Heads,
    key: Heads,
    value: Heads,
    output: SharedRows<'a>,
    statistics: SharedRows<'a>,
}

impl Pass<'_> {
    fn run(&self, sequence: Sequence, head: usize, positions: Range<usize>, scratch: [&mut [f32]; 6]) {
        let [key_rows, value_rows, rows, query_lanes, output_lanes, tile] = scratch;
        let Self { problem, query, key, value, .. } = *self;
        let isa = query.isa;
        let group = head / (query.count / key.count);
        let all_keys = sequence.keys.length;
        key.load(&problem.key, sequence.keys, group, 0..all_keys, &mut key_rows[..all_keys * key.stride]);
        value.load(&problem.value, sequence.keys, group, 0..all_keys, &mut value_rows[..all_keys * value.stride]);
        for positions in blocks(positions, QUERIES) {
            let queries = Queries { isa, problem, sequence, head, positions: positions.clone() };
            query.load(&problem.query, sequence.queries, head, positions.clone(), rows);
            rows.iter_mut().for_each(|value| *value *= problem.scale);
            query.to_lanes(rows, query_lanes);
            output_lanes.fill(0.0);
            let mut softmax = Softmax::new(isa, queries.lanes(), queries.sink());
            for keys in blocks(queries.visible_keys(), KEYS) {
                queries.scores(&keys, (key_rows, key.stride), query_lanes, tile);
                softmax.absorb(&mut tile[..keys.len() * QUERIES], output_lanes);
                queries.drop_out(&keys, tile);
                let values = Left::transposed(&value_rows[keys.start * value.stride..], value.stride);
                multiply(
                    isa.into(),
                    [value.channels, queries.lanes(), keys.len()],
                    values,
                    (tile, QUERIES),
                    (output_lanes, QUERIES),
                    true,
                );
            }
            softmax.normalise(output_lanes);
            value.to_rows(output_lanes, rows);
            // SAFETY: these positions of this head belong to this task alone.
            unsafe {
                Heads { count: query.count, ..value }.store(
                    rows,
                    &self.output,
                    sequence.queries,
                    head,
                    positions.clone(),
                )
            };
            for (lane, position) in positions.enumerate() {
                let first = (sequence.queries.token(position) * query.count + head) * STATISTICS;
                // SAFETY: likewise.
                let bytes = unsafe { self.statistics.run(first, STATISTICS) };
                bytes.copy_from_slice(bytemuck::bytes_of(&[softmax.largest[lane], softmax.sum[lane]]));
            }
        }
    }
}

struct Softmax {
    isa: Isa,
    lanes: usize,
    /// Finite even before any key is seen, so that a hidden score less this is minus infinity and not NaN.
    largest: [f32; QUERIES],
    sum: [f32; QUERIES],
}

impl Softmax {
    fn new(isa: Isa, lanes: usize, sink: Option<f32>) -> Self {
        let (largest, sum) = sink.filter(|&sink| sink != f32::NEG_INFINITY).map_or((f32::MIN, 0.0), |sink| (sink, 1.0));
        Self { isa, lanes, largest: [largest; QUERIES], sum: [sum; QUERIES] }
    }

    /// Turns the scores of `tile` into weights, and brings `output` to their scale.
    fn absorb(&mut self, tile: &mut [f32], output: &mut [f32]) {
        dispatch!(self.isa, |s| for_lanes!(s, self.lanes, |at| {
            let before = at.load(&self.largest);
            let mut largest = before;
            let mut sum = F::all(s, 0.0);
            for row in tile.chunks_exact(QUERIES) {
                largest = largest.max(at.load(row));
            }
            for row in tile.chunks_exact_mut(QUERIES) {
                let weight = (at.load(row) - largest).exp();
                at.store(row, weight);
                sum += weight;
            }
            let decay = (before - largest).exp();
            for row in output.chunks_exact_mut(QUERIES) {
                at.store(row, at.load(row) * decay);
            }
            at.store(&mut self.largest, largest);
            let total = at.load(&self.sum).mul_add(decay, sum);
            at.store(&mut self.sum, total);
        }));
    }

    /// Divides `output` by the sum, and leaves its inverse, or zero for a query that saw nothing.
    fn normalise(&mut self, output: &mut [f32]) {
        dispatch!(self.isa, |s| for_lanes!(s, self.lanes, |at| {
            let sum = at.load(&self.sum);
            let inverse = sum.eq(0.0).select(0.0, F::all(s, 1.0) / sum);
            at.store(&mut self.sum, inverse);
            for row in output.chunks_exact_mut(QUERIES) {
                at.store(row, at.load(row) * inverse);
            }
        }));
    }
}
