//! The product of a few rows with a weight, which is read once, in order, and widened in registers.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use super::finish::Finish;
use super::pack::Packer;
use super::{Problem, Stored};
use crate::device::{CACHE_LINE, Cpu, Isa};
use crate::error::Result;
use crate::kernels::compress::blocks::{Block, BrainHalves, E4M3, Halves, Int4, Int8, Rows, Singles, vector_at};
use crate::kernels::cpu::{F, Lanes, carve, carved, dispatch, for_lanes, prefetch};
use crate::tensor::{BLOCK, CodeType, DType, Tensor};

pub const MOST_ROWS: usize = 8;
/// Rows that share each widened weight. A lone row goes by itself.
const TOGETHER: usize = 4;
/// A core's share of memory grows with the pages that it reads at once, so a task takes far-apart lines in step.
const STREAMS: usize = 8;
/// With several rows, fewer lines fit the registers.
const STREAMS_TOGETHER: usize = 4;
/// Long enough for the hardware's prefetcher to get going on each stream.
const WEIGHTS_PER_TASK: usize = 1 << 20;
const BYTES_AHEAD: usize = 512;

/// The weight's rows as blocks.
#[derive(Clone, Copy)]
enum Weights<'a> {
    Dense(DType, &'a [u8]),
    Compressed(Rows<'a>),
    /// Anything else is widened to f32 a row at a time.
    Widened,
}

struct Product<'a> {
    isa: Isa,
    weights: Weights<'a>,
    packer: Packer<'a>,
    depth: usize,
    blocks: usize,
    /// Each group's blocks.
    groups: Vec<Range<usize>>,
}

pub fn gemm(cpu: Cpu<'_>, problem: Problem<'_>, finish: &Finish<'_>) -> Result<()> {
    let isa = cpu.isa;
    let Problem { rows, columns, depth, .. } = problem;
    let (weights, lead) = match problem.right.stored {
        Stored::Dense(tensor) if depth.is_multiple_of(BLOCK) => (Weights::Dense(tensor.dtype(), tensor.host()), 0),
        Stored::Compressed(matrix) if matrix.compression.group.is_multiple_of(BLOCK) => {
            (Weights::Compressed(Rows::new(isa, matrix)), matrix.lead())
        }
        _ => (Weights::Widened, 0),
    };
    let blocks = (lead + depth).div_ceil(BLOCK);
    let together = if rows == 1 { 1 } else { TOGETHER };
    let groups = match weights {
        Weights::Compressed(rows) => {
            rows.matrix.groups().map(|run| (lead + run.start) / BLOCK..(lead + run.end).div_ceil(BLOCK)).collect()
        }
        _ => Vec::new(),
    };
    let product = Product { isa, weights, packer: Packer::new(isa, problem.right), depth, blocks, groups };
    let inputs = product.interleave(cpu, problem, lead, together)?;
    let shifts = product.shifts(problem);
    let work = columns * depth / 2;
    let threads = cpu.threads_for(columns * depth / 2);
    let per_task = columns.div_ceil((columns * depth).div_ceil(WEIGHTS_PER_TASK).next_multiple_of(threads));
    let lengths = [rows.next_multiple_of(together) * per_task, STREAMS * blocks * BLOCK, per_task];
    let (inputs, stride) = (inputs.host::<f32>(), inputs.shape().columns());
    cpu.for_each_with_scratch(work, carved(&lengths), (0..columns).step_by(per_task), |first, scratch| {
        let [sums, widened, room] = carve(scratch, lengths);
        let lines = first..columns.min(first + per_task);
        for (inputs, sums) in inputs.chunks(stride).zip(sums.chunks_mut(together * per_task)) {
            match together {
                1 => product.run::<1, STREAMS>(lines.clone(), inputs, widened, sums),
                _ => product.run::<TOGETHER, STREAMS_TOGETHER>(lines.clone(), inputs, widened, sums),
            }
        }
        for (shift, sums) in shifts.iter().zip(sums.chunks_mut(per_task)) {
            sums.iter_mut().for_each(|sum| *sum += shift);
        }
        // SAFETY: these columns belong to this task alone.
        unsafe { finish.run(0..rows, lines, (sums, per_task), room) };
    })
}

impl Product<'_> {
    /// Each row's product with the weight's centre, if the codes leave one out.
    fn shifts(&self, problem: Problem<'_>) -> Vec<f32> {
        let Weights::Compressed(weights) = self.weights else { return Vec::new() };
        let Some(center) = &weights.matrix.center else { return Vec::new() };
        let left = Packer::new(self.isa, problem.left);
        let mut line = vec![0.0; self.depth];
        let shift = |row| {
            left.read(row, 0, &mut line);
            line.iter().zip(center.host::<f32>()).map(|(&a, &b)| f64::from(a * b)).sum::<f64>() as f32
        };
        (0..problem.rows).map(shift).collect()
    }

    /// For each set of rows: its blocks in turns, with zeros around them, and then each row's sum over each group.
    /// Those are laid out like a line's scales and offsets, with zeros against the scales.
    fn interleave(&self, cpu: Cpu<'_>, problem: Problem<'_>, lead: usize, together: usize) -> Result<Tensor> {
        let left = Packer::new(self.isa, problem.left);
        let values = together * self.blocks * BLOCK;
        let stride = (values + together * 2 * self.groups.len()).next_multiple_of(BLOCK);
        let mut inputs = Tensor::zeros(cpu.device, &[problem.rows.div_ceil(together), stride], DType::F32)?;
        let all = inputs.host_mut::<f32>()?;
        let mut line = vec![0.0; self.blocks * BLOCK];
        let has_offsets = matches!(self.weights, Weights::Compressed(rows) if rows.matrix.compression.asymmetric);
        for row in 0..problem.rows {
            let (blocks, sums) = all[row / together * stride..].split_at_mut(values);
            let turn = row % together;
            left.read(row, 0, &mut line[lead..][..self.depth]);
            for (block, to) in line.chunks_exact(BLOCK).zip(blocks.chunks_exact_mut(together * BLOCK)) {
                to[turn * BLOCK..][..BLOCK].copy_from_slice(block);
            }
            for (index, group) in self.groups.iter().enumerate().filter(|_| has_offsets) {
                sums[2 * (turn * self.groups.len() + index) + 1] =
                    line[group.start * BLOCK..group.end * BLOCK].iter().sum();
            }
        }
        Ok(inputs)
    }

    fn run<const ROWS: usize, const LINES: usize>(
        &self,
        lines: Range<usize>,
        inputs: &[f32],
        widened: &mut [f32],
        sums: &mut [f32],
    ) {
        let stride = sums.len() / ROWS;
        let apart = lines.len().div_ceil(LINES);
        macro_rules! in_step {
            (|$s:ident, $lines:ident| $dots:expr) => {
                dispatch!(self.isa, |$s| for turn in 0..apart {
                    // A stream that has run out repeats the last line.
                    let $lines: [usize; LINES] =
                        from_fn(|stream| (lines.start + stream * apart + turn).min(lines.end - 1));
                    for (line, dots) in $lines.into_iter().zip($dots) {
                        (0..ROWS).for_each(|row| sums[row * stride + line - lines.start] = dots[row]);
                    }
                })
            };
        }
        match self.weights {
            Weights::Dense(DType::F32, all) => {
                in_step!(|s, at| self.dense::<_, Singles, ROWS, LINES>(s, all, at, inputs))
            }
            Weights::Dense(DType::BF16, all) => {
                in_step!(|s, at| self.dense::<_, BrainHalves, ROWS, LINES>(s, all, at, inputs))
            }
            Weights::Dense(_, all) => in_step!(|s, at| self.dense::<_, Halves, ROWS, LINES>(s, all, at, inputs)),
            Weights::Compressed(rows) => match rows.matrix.compression.code {
                CodeType::E4M3 => in_step!(|s, at| self.grouped::<_, E4M3, ROWS, LINES>(s, rows, at, inputs)),
                CodeType::Int8 => in_step!(|s, at| self.grouped::<_, Int8, ROWS, LINES>(s, rows, at, inputs)),
                CodeType::Int4 => in_step!(|s, at| self.grouped::<_, Int4, ROWS, LINES>(s, rows, at, inputs)),
            },
            Weights::Widened => {
                widened.fill(0.0);
                in_step!(|s, at| {
                    for (line, to) in at.into_iter().zip(widened.chunks_mut(self.blocks * BLOCK)) {
                        self.packer.read(line, 0, &mut to[..self.depth]);
                    }
                    self.dense::<_, Singles, ROWS, LINES>(
                        s,
                        bytemuck::cast_slice(widened),
                        from_fn(|line| line),
                        inputs,
                    )
                });
            }
        }
    }

    #[inline(always)]
    fn dense<S: Lanes, B: Block, const ROWS: usize, const LINES: usize>(
        &self,
        s: S,
        all: &[u8],
        lines: [usize; LINES],
        inputs: &[f32],
    ) -> [[f32; ROWS]; LINES] {
        let bytes = self.blocks * B::BYTES;
        let mut totals = [[0.0; ROWS]; LINES];
        let lanes = dots::<S, B, ROWS, LINES>(s, Lines::new(all, bytes, lines), 0..self.blocks, inputs);
        for (total, lanes) in totals.as_flattened_mut().iter_mut().zip(lanes.as_flattened()) {
            *total = lanes.sum();
        }
        totals
    }

    #[inline(always)]
    fn grouped<S: Lanes, B: Block, const ROWS: usize, const LINES: usize>(
        &self,
        s: S,
        rows: Rows<'_>,
        lines: [usize; LINES],
        inputs: &[f32],
    ) -> [[f32; ROWS]; LINES] {
        let codes = Lines::new(rows.codes, rows.strides[0], lines);
        let scales = Lines::new(rows.scales, rows.strides[1], lines);
        let has_offsets = rows.matrix.compression.asymmetric;
        let sums = &inputs[self.blocks * ROWS * BLOCK..];
        let mut lanes = [[F::all(s, 0.0); ROWS]; LINES];
        let mut totals = [[0.0; ROWS]; LINES];
        for (index, group) in self.groups.iter().enumerate() {
            let parts = dots::<S, B, ROWS, LINES>(s, codes, group.clone(), inputs);
            let factors = scales.runs(index << usize::from(has_offsets), 1);
            for line in 0..LINES {
                for row in 0..ROWS {
                    lanes[line][row] = parts[line][row].mul_add(factors[line][0], lanes[line][row]);
                }
            }
        }
        for line in 0..LINES {
            let numbers = &rows.scales[lines[line] * rows.strides[1]..][..rows.strides[1]];
            prefetch::<true, f32>(numbers.as_ptr().wrapping_add(2 * numbers.len()));
            for row in 0..ROWS {
                let mut total = lanes[line][row] * B::FACTOR;
                if has_offsets {
                    let sums = &sums[row * numbers.len()..];
                    for_lanes!(s, numbers.len(), |at| total = at.load(numbers).mul_add(at.load(sums), total));
                }
                totals[line][row] = total.sum();
            }
        }
        totals
    }
}

/// Rows of equal length, so that one check of an index covers all.
#[derive(Clone, Copy)]
struct Lines<'a, T, const LINES: usize> {
    starts: [*const T; LINES],
    length: usize,
    matrix: PhantomData<&'a [T]>,
}

impl<'a, T, const LINES: usize> Lines<'a, T, LINES> {
    #[inline(always)]
    fn new(matrix: &'a [T], length: usize, lines: [usize; LINES]) -> Self {
        let mut starts = [matrix.as_ptr(); LINES];
        for (start, line) in starts.iter_mut().zip(lines) {
            *start = matrix[line * length..][..length].as_ptr();
        }
        Self { starts, length, matrix: PhantomData }
    }

    /// `count` elements from `first` on, of each.
    #[inline(always)]
    fn runs(&self, first: usize, count: usize) -> [&'a [T]; LINES] {
        assert!(first <= self.length && count <= self.length - first);
        let mut runs = [&[][..]; LINES];
        for (run, start) in runs.iter_mut().zip(self.starts) {
            // SAFETY: each start is that of `length` elements of the borrowed matrix, and the run lies within those.
            *run = unsafe { std::slice::from_raw_parts(start.add(first), count) };
        }
        runs
    }
}

/// The products of each line's `blocks` with each row's, summed within lanes.
#[inline(always)]
fn dots<S: Lanes, B: Block, const ROWS: usize, const LINES: usize>(
    s: S,
    weights: Lines<'_, u8, LINES>,
    blocks: Range<usize>,
    inputs: &[f32],
) -> [[F<S>; ROWS]; LINES] {
    let mut sums = [[F::all(s, 0.0); ROWS]; LINES];
    for index in blocks {
        let blocks = weights.runs(index * B::BYTES, B::BYTES);
        let inputs = &inputs[index * ROWS * BLOCK..][..ROWS * BLOCK];
        for line in 0..LINES {
            for part in 0..B::BYTES.div_ceil(CACHE_LINE) {
                prefetch::<true, u8>(blocks[line].as_ptr().wrapping_add(BYTES_AHEAD + CACHE_LINE * part));
            }
            for step in 0..BLOCK / 2 / S::F32_LANES {
                let pair = B::pair(s, blocks[line], step * S::F32_LANES);
                let places = B::places::<S>(step * S::F32_LANES);
                for (row, sum) in sums[line].iter_mut().enumerate() {
                    *sum = pair[0].mul_add(vector_at(s, row * BLOCK + places[0]).load(inputs), *sum);
                    *sum = pair[1].mul_add(vector_at(s, row * BLOCK + places[1]).load(inputs), *sum);
                }
            }
        }
    }
    sums
}
