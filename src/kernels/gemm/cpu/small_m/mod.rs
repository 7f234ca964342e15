//! fprop with a small `m`, as in decoding, where the time goes into reading the weight.
//!
//! B is not packed. Each of its rows is read once, in order, and widened in registers, in blocks of [`BLOCK`] values
//! along `k`. The micro-kernel computes the dot products of `MR` rows of A with `NR` rows of B.

#[cfg(target_arch = "x86_64")]
mod int16;
pub mod ordered;
mod tiles;

use std::array::from_fn;
use std::ops::Range;

use self::tiles::{block_scaled_tile, q4_tile};
use super::epilogue::CpuEpilogue;
use super::pack::Packer;
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::compress::blocks::{Bf16, CompressedRows, E2M1, E4M3, F16, F32, Int4, Int8};
use crate::kernels::cpu::{dispatch, scratch_length, split_scratch};
use crate::kernels::gemm::{Problem, Storage};
use crate::tensor::{BLOCK, CodeType, DType, Tensor};

/// The largest `m` that this kernel takes.
pub const MAX_M: usize = 8;
/// The rows of B in a tile. More would not leave AVX2 the registers to widen them.
const NR: usize = 4;
/// A core's share of the memory bandwidth grows with the pages that it reads at once. So a task cuts its rows of B into
/// this many streams, and its tiles take rows from them in turn.
const STREAMS: usize = 2 * NR;
/// `MR` unless `m` is one: the rows of A that share each widened value of B.
const BATCHED_MR: usize = 4;
/// The values of B in one task: enough for the hardware's prefetcher to get going on each stream of rows.
const WEIGHTS_PER_TASK: usize = 1 << 20;
const PREFETCH_DISTANCE_BYTES: usize = 512;

/// How the micro-kernel reads B.
#[derive(Clone, Copy)]
enum Weights<'a> {
    /// In place, as `k` is a multiple of [`BLOCK`].
    Dense(DType, &'a [u8]),
    /// In place, as each quantization group is a multiple of [`BLOCK`], or NVFP4's half of one.
    Compressed(CompressedRows<'a>),
    /// From a buffer, into which each row is first widened to f32.
    Widened,
}

/// What all tasks of one GEMM share.
struct SmallMGemm<'a> {
    isa: Isa,
    weights: Weights<'a>,
    b_packer: Packer<'a>,
    k: usize,
    /// The blocks in one row of B.
    k_blocks: usize,
    /// The blocks of each quantization group, if B is compressed.
    groups: Vec<Range<usize>>,
}

pub fn gemm(cpu: Cpu<'_>, problem: Problem<'_>, epilogue: &CpuEpilogue<'_>) -> Result<()> {
    let isa = cpu.isa;
    let Problem { m, n, k, .. } = problem;
    let weights = match problem.b.storage {
        Storage::Dense(tensor) if k.is_multiple_of(BLOCK) => Weights::Dense(tensor.dtype(), tensor.host()),
        Storage::Compressed(matrix)
            if matrix.compression.is_block_scaled() || matrix.compression.group.is_multiple_of(BLOCK) =>
        {
            Weights::Compressed(CompressedRows::new(isa, matrix))
        }
        _ => Weights::Widened,
    };
    // A shard of a compressed weight may start inside a block, and then its rows begin with this much padding.
    let mut k_padding = 0;
    let mut groups = Vec::new();
    if let Weights::Compressed(CompressedRows { matrix, .. }) = weights {
        k_padding = matrix.left_padding();
        let blocks_of =
            |group: Range<usize>| (k_padding + group.start) / BLOCK..(k_padding + group.end).div_ceil(BLOCK);
        groups = matrix.groups().map(blocks_of).collect();
    }
    let k_blocks = (k_padding + k).div_ceil(BLOCK);
    let gemm = SmallMGemm { isa, weights, b_packer: Packer::new(isa, problem.b), k, k_blocks, groups };

    let mr = if m == 1 { 1 } else { BATCHED_MR };
    let packed_a = gemm.pack_a(cpu, problem, k_padding, mr)?;
    let a_panel_length = packed_a.shape().columns();
    let packed_a = packed_a.host::<f32>();
    let center_terms = gemm.center_terms(problem);
    #[cfg(target_arch = "x86_64")]
    let int16_row = if m == 1 && cpu.has_int16_decoding { int16::Row::new(&gemm, packed_a) } else { None };

    let work = n * k / 2;
    let tasks = (n * k).div_ceil(WEIGHTS_PER_TASK).next_multiple_of(cpu.threads_for(work));
    let task_n = n.div_ceil(tasks);
    let scratch_lengths = [m.next_multiple_of(mr) * task_n, NR * k_blocks * BLOCK, task_n];
    cpu.for_each_with_scratch(work, scratch_length(&scratch_lengths), (0..n).step_by(task_n), |n_start, scratch| {
        let [accumulators, widened_b, row_buffer] = split_scratch(scratch, scratch_lengths);
        let n_range = n_start..n.min(n_start + task_n);
        for (a_panel, accumulators) in packed_a.chunks(a_panel_length).zip(accumulators.chunks_mut(mr * task_n)) {
            #[cfg(target_arch = "x86_64")]
            if let Some(row) = &int16_row {
                row.multiply(n_range.clone(), accumulators);
                continue;
            }
            if mr == 1 {
                gemm.multiply_panel::<1>(n_range.clone(), a_panel, widened_b, accumulators);
            } else {
                gemm.multiply_panel::<BATCHED_MR>(n_range.clone(), a_panel, widened_b, accumulators);
            }
        }
        for (center_term, row) in center_terms.iter().zip(accumulators.chunks_mut(task_n)) {
            for sum in row {
                *sum += center_term;
            }
        }
        // SAFETY: these columns of the output belong to this task alone.
        unsafe { epilogue.store(0..m, n_range, accumulators, task_n, row_buffer) };
    })
}

/// The rows of B in each tile of a task.
#[inline(always)]
fn tile_rows(n_range: &Range<usize>) -> impl Iterator<Item = [usize; NR]> + use<> {
    const TILES_PER_STEP: usize = STREAMS / NR;
    let Range { start, end } = *n_range;
    let stream_length = n_range.len().div_ceil(STREAMS);
    (0..stream_length * TILES_PER_STEP).map(move |tile| {
        let first_row = start + tile % TILES_PER_STEP * NR * stream_length + tile / TILES_PER_STEP;
        // A stream that has run out repeats the last row.
        from_fn(|stream| (first_row + stream * stream_length).min(end - 1))
    })
}

impl SmallMGemm<'_> {
    /// The dot product of each row of A with B's center, a vector that compression may have subtracted from every row
    /// of B. Without a center the result is empty.
    fn center_terms(&self, problem: Problem<'_>) -> Vec<f32> {
        let Weights::Compressed(weights) = self.weights else { return Vec::new() };
        let Some(center) = &weights.matrix.center else { return Vec::new() };
        let a = Packer::new(self.isa, problem.a);
        let mut a_row = vec![0.0; self.k];
        let mut terms = Vec::with_capacity(problem.m);
        for row in 0..problem.m {
            a.read_row(row, &mut a_row);
            let term: f64 = a_row.iter().zip(center.host::<f32>()).map(|(&a, &b)| f64::from(a * b)).sum();
            terms.push(term as f32);
        }
        terms
    }

    /// Packs A as f32 panels of `mr` rows. Each row of the result is one panel, which holds in turn:
    ///
    /// - `[k_blocks, mr, BLOCK]`: the values, padded with zeros to line up with B's blocks.
    /// - `[mr, groups, 2]`: zero, and the row's sum over that group. This matches the (scale, offset) pairs of a row of
    ///   B, so one dot product with those gives what the offsets add.
    fn pack_a(&self, cpu: Cpu<'_>, problem: Problem<'_>, k_padding: usize, mr: usize) -> Result<Tensor> {
        let a = Packer::new(self.isa, problem.a);
        let values_length = mr * self.k_blocks * BLOCK;
        let panel_length = (values_length + mr * 2 * self.groups.len()).next_multiple_of(BLOCK);
        let has_offsets = matches!(self.weights, Weights::Compressed(rows) if rows.matrix.compression.asymmetric);

        let mut packed = Tensor::zeros(cpu.device, &[problem.m.div_ceil(mr), panel_length], DType::F32)?;
        let panels = packed.host_mut::<f32>()?;
        let mut a_row = vec![0.0; self.k_blocks * BLOCK];
        for row in 0..problem.m {
            let (values, group_sums) = panels[row / mr * panel_length..].split_at_mut(values_length);
            let row_in_panel = row % mr;
            a.read_row(row, &mut a_row[k_padding..][..self.k]);
            for (block, panel_blocks) in a_row.chunks_exact(BLOCK).zip(values.chunks_exact_mut(mr * BLOCK)) {
                panel_blocks[row_in_panel * BLOCK..][..BLOCK].copy_from_slice(block);
            }
            if has_offsets {
                for (index, group) in self.groups.iter().enumerate() {
                    group_sums[2 * (row_in_panel * self.groups.len() + index) + 1] =
                        a_row[group.start * BLOCK..group.end * BLOCK].iter().sum();
                }
            }
        }
        Ok(packed)
    }

    /// Multiplies one panel of A by the rows `n_range` of B, into the `MR` rows of `accumulators`.
    fn multiply_panel<const MR: usize>(
        &self,
        n_range: Range<usize>,
        a_panel: &[f32],
        widened_b: &mut [f32],
        accumulators: &mut [f32],
    ) {
        let stride = accumulators.len() / MR;
        // This is a macro so that each format's loop is compiled as a function of its own.
        macro_rules! for_each_tile {
            (|$s:ident, $b_rows:ident| $tile:expr) => {
                dispatch!(self.isa, |$s| for $b_rows in tile_rows(&n_range) {
                    for (b_row, dots) in $b_rows.into_iter().zip($tile) {
                        (0..MR).for_each(|i| accumulators[i * stride + b_row - n_range.start] = dots[i]);
                    }
                })
            };
        }
        match self.weights {
            Weights::Dense(DType::F32, b) => {
                for_each_tile!(|s, b_rows| self.dense_tile::<_, F32, MR>(s, b, b_rows, a_panel))
            }
            Weights::Dense(DType::BF16, b) => {
                for_each_tile!(|s, b_rows| self.dense_tile::<_, Bf16, MR>(s, b, b_rows, a_panel))
            }
            Weights::Dense(_, b) => {
                for_each_tile!(|s, b_rows| self.dense_tile::<_, F16, MR>(s, b, b_rows, a_panel))
            }
            Weights::Compressed(b) => match b.matrix.compression.code {
                CodeType::E2M1 => {
                    for_each_tile!(|s, b_rows| block_scaled_tile::<_, E2M1, MR>(s, b, b_rows, a_panel))
                }
                CodeType::E4M3 if b.matrix.compression.is_block_scaled() => {
                    for_each_tile!(|s, b_rows| block_scaled_tile::<_, E4M3, MR>(s, b, b_rows, a_panel))
                }
                CodeType::E4M3 => {
                    for_each_tile!(|s, b_rows| self.compressed_tile::<_, E4M3, MR>(s, b, b_rows, a_panel))
                }
                CodeType::Int8 => {
                    for_each_tile!(|s, b_rows| self.compressed_tile::<_, Int8, MR>(s, b, b_rows, a_panel))
                }
                CodeType::Int4 => {
                    for_each_tile!(|s, b_rows| self.compressed_tile::<_, Int4, MR>(s, b, b_rows, a_panel))
                }
                CodeType::Q4 => for_each_tile!(|s, b_rows| q4_tile::<_, MR>(s, b, b_rows, a_panel)),
            },
            Weights::Widened => {
                widened_b.fill(0.0);
                for_each_tile!(|s, b_rows| {
                    for (b_row, widened_row) in b_rows.into_iter().zip(widened_b.chunks_mut(self.k_blocks * BLOCK)) {
                        self.b_packer.read_row(b_row, &mut widened_row[..self.k]);
                    }
                    let b = bytemuck::cast_slice(widened_b);
                    self.dense_tile::<_, F32, MR>(s, b, from_fn(|row| row), a_panel)
                });
            }
        }
    }
}
