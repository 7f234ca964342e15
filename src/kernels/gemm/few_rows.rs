//! The product of a few rows with a weight, which is read once, in order, and widened in registers.

use std::ops::Range;

use super::cpu::Finish;
use super::pack::Packer;
use super::{Problem, Stored};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::compress::blocks::{Block, BrainHalves, E4M3, Halves, Int4, Int8, Rows, Singles, vector_at};
use crate::kernels::cpu::{F, Lanes, carve, carved, dispatch, prefetch};
use crate::tensor::{BLOCK, CodeType, DType, Tensor};

pub const MOST_ROWS: usize = 8;
/// Rows that share each widened weight. A lone row goes by itself.
const TOGETHER: usize = 4;
/// Enough to outlast the handover to a thread, and few enough to share a small matrix evenly.
const WEIGHTS_PER_TASK: usize = 1 << 16;
/// The hardware's prefetcher stops at each page, and asks for too little to keep one core's share of memory busy.
const BYTES_AHEAD: usize = 2048;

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
    let (isa, Problem { rows, columns, depth, .. }) = (cpu.isa, problem);
    let (weights, lead) = match problem.right.stored {
        Stored::Dense(tensor) if depth.is_multiple_of(BLOCK) => (Weights::Dense(tensor.dtype(), tensor.host()), 0),
        Stored::Compressed(matrix) if matrix.compression.group.is_multiple_of(BLOCK) => {
            (Weights::Compressed(Rows::new(isa, matrix)), matrix.lead())
        }
        _ => (Weights::Widened, 0),
    };
    let (blocks, together) = ((lead + depth).div_ceil(BLOCK), if rows == 1 { 1 } else { TOGETHER });
    let groups = match weights {
        Weights::Compressed(rows) => {
            rows.matrix.groups().map(|run| (lead + run.start) / BLOCK..(lead + run.end).div_ceil(BLOCK)).collect()
        }
        _ => Vec::new(),
    };
    let product = Product { isa, weights, packer: Packer::new(isa, problem.right), depth, blocks, groups };
    let inputs = product.interleave(cpu, problem, lead, together)?;
    let per_task = WEIGHTS_PER_TASK.div_ceil(depth).min(columns);
    let lengths = [rows.next_multiple_of(together) * per_task, blocks * BLOCK, per_task];
    let (inputs, stride) = (inputs.host::<f32>(), inputs.shape().columns());
    cpu.for_each_with_scratch(
        columns * depth / 2,
        carved(&lengths),
        (0..columns).step_by(per_task),
        |first, scratch| {
            let ([sums, widened, room], lines) = (carve(scratch, lengths), first..columns.min(first + per_task));
            for (inputs, sums) in inputs.chunks(stride).zip(sums.chunks_mut(together * per_task)) {
                match together {
                    1 => product.run::<1>(lines.clone(), inputs, widened, sums),
                    _ => product.run::<TOGETHER>(lines.clone(), inputs, widened, sums),
                }
            }
            for (row, sums) in sums.chunks_mut(per_task).take(rows).enumerate() {
                // SAFETY: these columns belong to this task alone.
                unsafe { finish.run(row, first, &mut sums[..lines.len()], &mut room[..lines.len()]) };
            }
        },
    )
}

impl Product<'_> {
    /// For each set of rows: its blocks in turns, with zeros around them, and then each group's sums, in turns.
    fn interleave(&self, cpu: Cpu<'_>, problem: Problem<'_>, lead: usize, together: usize) -> Result<Tensor> {
        let (left, values) = (Packer::new(self.isa, problem.left), together * self.blocks * BLOCK);
        let stride = (values + together * self.groups.len()).next_multiple_of(BLOCK);
        let mut inputs = Tensor::zeros(cpu.device, &[problem.rows.div_ceil(together), stride], DType::F32)?;
        let (all, mut line) = (inputs.host_mut::<f32>()?, vec![0.0; self.blocks * BLOCK]);
        let has_offsets = matches!(self.weights, Weights::Compressed(rows) if rows.matrix.compression.asymmetric);
        for row in 0..problem.rows {
            let ((blocks, sums), turn) = (all[row / together * stride..].split_at_mut(values), row % together);
            left.read(row, 0, &mut line[lead..][..self.depth]);
            for (block, to) in line.chunks_exact(BLOCK).zip(blocks.chunks_exact_mut(together * BLOCK)) {
                to[turn * BLOCK..][..BLOCK].copy_from_slice(block);
            }
            for (index, group) in self.groups.iter().enumerate().filter(|_| has_offsets) {
                sums[index * together + turn] = line[group.start * BLOCK..group.end * BLOCK].iter().sum();
            }
        }
        Ok(inputs)
    }

    fn run<const ROWS: usize>(&self, lines: Range<usize>, inputs: &[f32], widened: &mut [f32], sums: &mut [f32]) {
        let stride = sums.len() / ROWS;
        macro_rules! each_line {
            (|$s:ident, $line:ident| $dots:expr) => {
                dispatch!(self.isa, |$s| for (index, $line) in lines.clone().enumerate() {
                    let dots: [f32; ROWS] = $dots;
                    (0..ROWS).for_each(|row| sums[row * stride + index] = dots[row]);
                })
            };
        }
        match self.weights {
            Weights::Dense(DType::F32, all) => {
                each_line!(|s, line| self.dense::<_, Singles, ROWS>(s, all, line, inputs))
            }
            Weights::Dense(DType::BF16, all) => {
                each_line!(|s, line| self.dense::<_, BrainHalves, ROWS>(s, all, line, inputs))
            }
            Weights::Dense(_, all) => each_line!(|s, line| self.dense::<_, Halves, ROWS>(s, all, line, inputs)),
            Weights::Compressed(rows) => match rows.matrix.compression.code {
                CodeType::E4M3 => each_line!(|s, line| self.grouped::<_, E4M3, ROWS>(s, rows.row(line), inputs)),
                CodeType::Int8 => each_line!(|s, line| self.grouped::<_, Int8, ROWS>(s, rows.row(line), inputs)),
                CodeType::Int4 => each_line!(|s, line| self.grouped::<_, Int4, ROWS>(s, rows.row(line), inputs)),
            },
            Weights::Widened => {
                widened[self.depth..].fill(0.0);
                each_line!(|s, line| {
                    self.packer.read(line, 0, &mut widened[..self.depth]);
                    self.dense::<_, Singles, ROWS>(s, bytemuck::cast_slice(widened), 0, inputs)
                });
            }
        }
    }

    #[inline(always)]
    fn dense<S: Lanes, B: Block, const ROWS: usize>(
        &self,
        s: S,
        all: &[u8],
        line: usize,
        inputs: &[f32],
    ) -> [f32; ROWS] {
        let (bytes, mut totals) = (self.blocks * B::BYTES, [0.0; ROWS]);
        for (total, lanes) in totals.iter_mut().zip(dots::<S, B, ROWS>(s, &all[line * bytes..][..bytes], inputs)) {
            *total = lanes.sum();
        }
        totals
    }

    #[inline(always)]
    fn grouped<S: Lanes, B: Block, const ROWS: usize>(
        &self,
        s: S,
        (codes, scales): (&[u8], &[f32]),
        inputs: &[f32],
    ) -> [f32; ROWS] {
        let (has_offsets, sums) = (scales.len() > self.groups.len(), &inputs[self.blocks * ROWS * BLOCK..]);
        let (mut lanes, mut totals) = ([F::all(s, 0.0); ROWS], [0.0; ROWS]);
        prefetch::<true, u8>(scales.as_ptr().cast::<u8>().wrapping_add(BYTES_AHEAD / 2));
        for (index, group) in self.groups.iter().enumerate() {
            let codes = &codes[group.start * B::BYTES..group.end * B::BYTES];
            let parts = dots::<S, B, ROWS>(s, codes, &inputs[group.start * ROWS * BLOCK..]);
            for row in 0..ROWS {
                lanes[row] = parts[row].mul_add(scales[index << usize::from(has_offsets)], lanes[row]);
                if has_offsets {
                    totals[row] += scales[2 * index + 1] * sums[index * ROWS + row];
                }
            }
        }
        for row in 0..ROWS {
            totals[row] += lanes[row].sum() * B::FACTOR;
        }
        totals
    }
}

/// Each row's products with `weights`, summed within lanes.
#[inline(always)]
fn dots<S: Lanes, B: Block, const ROWS: usize>(s: S, weights: &[u8], inputs: &[f32]) -> [F<S>; ROWS] {
    let (mut firsts, mut seconds) = ([F::all(s, 0.0); ROWS], [F::all(s, 0.0); ROWS]);
    for (block, inputs) in weights.chunks_exact(B::BYTES).zip(inputs.chunks_exact(ROWS * BLOCK)) {
        for line in 0..B::BYTES.div_ceil(64) {
            prefetch::<true, u8>(block.as_ptr().wrapping_add(BYTES_AHEAD + 64 * line));
        }
        for step in 0..BLOCK / 2 / S::F32_LANES {
            let (pair, places) = (B::pair(s, block, step * S::F32_LANES), B::places::<S>(step * S::F32_LANES));
            for row in 0..ROWS {
                firsts[row] = pair[0].mul_add(vector_at(s, row * BLOCK + places[0]).load(inputs), firsts[row]);
                seconds[row] = pair[1].mul_add(vector_at(s, row * BLOCK + places[1]).load(inputs), seconds[row]);
            }
        }
    }
    for row in 0..ROWS {
        firsts[row] += seconds[row];
    }
    firsts
}
