//! fprop with a small `m`, as in decoding, where the time goes into reading the weight.
//!
//! B is not packed. Each of its rows is read once, in order, and widened in registers, in blocks of [`BLOCK`] values
//! along `k`. The micro-kernel computes the dot products of `MR` rows of A with `NR` rows of B.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use super::epilogue::CpuEpilogue;
use super::pack::Packer;
use crate::device::{CACHE_LINE, Cpu, Isa};
use crate::error::Result;
use crate::kernels::compress::blocks::{
    Bf16, BlockFormat, CompressedRows, E2M1, E4M3, F16, F32, Int4, Int8, Q4, vector_at,
};
use crate::kernels::cpu::{F, Lanes, dispatch, for_lanes, prefetch, scratch_length, split_scratch};
use crate::kernels::gemm::{Problem, Storage};
use crate::kernels::quantize::codec::byte_scales;
use crate::tensor::{BLOCK, CodeType, DType, Tensor, q4};

/// The largest `m` that this kernel takes.
pub const MAX_M: usize = 8;
/// `NR` when `m` is one. A core's share of the memory bandwidth grows with the pages that it reads at once, so a task
/// reads this many far-apart rows of B in step.
const GEMV_NR: usize = 8;
/// `MR` for a larger `m`: the rows of A that share each widened value of B.
const BATCHED_MR: usize = 4;
/// `NR` for a larger `m`, which leaves registers for fewer rows of B.
const BATCHED_NR: usize = 4;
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

    let work = n * k / 2;
    let tasks = (n * k).div_ceil(WEIGHTS_PER_TASK).next_multiple_of(cpu.threads_for(work));
    let task_n = n.div_ceil(tasks);
    let scratch_lengths = [m.next_multiple_of(mr) * task_n, GEMV_NR * k_blocks * BLOCK, task_n];
    cpu.for_each_with_scratch(work, scratch_length(&scratch_lengths), (0..n).step_by(task_n), |n_start, scratch| {
        let [accumulators, widened_b, row_buffer] = split_scratch(scratch, scratch_lengths);
        let n_range = n_start..n.min(n_start + task_n);
        for (a_panel, accumulators) in packed_a.chunks(a_panel_length).zip(accumulators.chunks_mut(mr * task_n)) {
            if mr == 1 {
                gemm.multiply_panel::<1, GEMV_NR>(n_range.clone(), a_panel, widened_b, accumulators);
            } else {
                gemm.multiply_panel::<BATCHED_MR, BATCHED_NR>(n_range.clone(), a_panel, widened_b, accumulators);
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
    fn multiply_panel<const MR: usize, const NR: usize>(
        &self,
        n_range: Range<usize>,
        a_panel: &[f32],
        widened_b: &mut [f32],
        accumulators: &mut [f32],
    ) {
        let stride = accumulators.len() / MR;
        // `n_range` is cut into `NR` streams of consecutive rows, and each step takes one row from every stream.
        let stream_length = n_range.len().div_ceil(NR);
        // This is a macro so that each format's loop is compiled as a function of its own.
        macro_rules! for_each_step {
            (|$s:ident, $b_rows:ident| $tile:expr) => {
                dispatch!(self.isa, |$s| for step in 0..stream_length {
                    // A stream that has run out repeats the last row.
                    let $b_rows: [usize; NR] =
                        from_fn(|stream| (n_range.start + stream * stream_length + step).min(n_range.end - 1));
                    for (b_row, dots) in $b_rows.into_iter().zip($tile) {
                        (0..MR).for_each(|i| accumulators[i * stride + b_row - n_range.start] = dots[i]);
                    }
                })
            };
        }
        match self.weights {
            Weights::Dense(DType::F32, b) => {
                for_each_step!(|s, b_rows| self.dense_tile::<_, F32, MR, NR>(s, b, b_rows, a_panel))
            }
            Weights::Dense(DType::BF16, b) => {
                for_each_step!(|s, b_rows| self.dense_tile::<_, Bf16, MR, NR>(s, b, b_rows, a_panel))
            }
            Weights::Dense(_, b) => {
                for_each_step!(|s, b_rows| self.dense_tile::<_, F16, MR, NR>(s, b, b_rows, a_panel))
            }
            Weights::Compressed(b) => match b.matrix.compression.code {
                CodeType::E2M1 => {
                    for_each_step!(|s, b_rows| block_scaled_tile::<_, E2M1, MR, NR>(s, b, b_rows, a_panel))
                }
                CodeType::E4M3 if b.matrix.compression.is_block_scaled() => {
                    for_each_step!(|s, b_rows| block_scaled_tile::<_, E4M3, MR, NR>(s, b, b_rows, a_panel))
                }
                CodeType::E4M3 => {
                    for_each_step!(|s, b_rows| self.compressed_tile::<_, E4M3, MR, NR>(s, b, b_rows, a_panel))
                }
                CodeType::Int8 => {
                    for_each_step!(|s, b_rows| self.compressed_tile::<_, Int8, MR, NR>(s, b, b_rows, a_panel))
                }
                CodeType::Int4 => {
                    for_each_step!(|s, b_rows| self.compressed_tile::<_, Int4, MR, NR>(s, b, b_rows, a_panel))
                }
                CodeType::Q4 => for_each_step!(|s, b_rows| q4_tile::<_, MR, NR>(s, b, b_rows, a_panel)),
            },
            Weights::Widened => {
                widened_b.fill(0.0);
                for_each_step!(|s, b_rows| {
                    for (b_row, widened_row) in b_rows.into_iter().zip(widened_b.chunks_mut(self.k_blocks * BLOCK)) {
                        self.b_packer.read_row(b_row, &mut widened_row[..self.k]);
                    }
                    let b = bytemuck::cast_slice(widened_b);
                    self.dense_tile::<_, F32, MR, NR>(s, b, from_fn(|row| row), a_panel)
                });
            }
        }
    }

    /// The dot products of `b_rows` of a dense B, whose bytes are `b`, with each row of `a_panel`.
    #[inline(always)]
    fn dense_tile<S: Lanes, B: BlockFormat, const MR: usize, const NR: usize>(
        &self,
        s: S,
        b: &[u8],
        b_rows: [usize; NR],
        a_panel: &[f32],
    ) -> [[f32; MR]; NR] {
        let rows = RowSet::new(b, self.k_blocks * B::BYTES, b_rows);
        let mut tile = [[0.0; MR]; NR];
        let lane_sums = micro_kernel::<S, B, MR, NR>(s, rows, 0..self.k_blocks, a_panel);
        for (dot, lanes) in tile.as_flattened_mut().iter_mut().zip(lane_sums.as_flattened()) {
            *dot = lanes.sum();
        }
        tile
    }

    /// The same for a compressed B. Each group's codes are multiplied as they are, and its scale is applied to their
    /// sum.
    #[inline(always)]
    fn compressed_tile<S: Lanes, B: BlockFormat, const MR: usize, const NR: usize>(
        &self,
        s: S,
        b: CompressedRows<'_>,
        b_rows: [usize; NR],
        a_panel: &[f32],
    ) -> [[f32; MR]; NR] {
        let codes = RowSet::new(b.codes, b.row_bytes, b_rows);
        let scales = RowSet::new(b.scales, b.row_scales, b_rows);
        let has_offsets = b.matrix.compression.asymmetric;
        let a_group_sums = &a_panel[self.k_blocks * MR * BLOCK..];

        let mut lane_sums = [[F::all(s, 0.0); MR]; NR];
        let mut tile = [[0.0; MR]; NR];
        for (index, group) in self.groups.iter().enumerate() {
            let unscaled = micro_kernel::<S, B, MR, NR>(s, codes, group.clone(), a_panel);
            // Where there are offsets, each follows its group's scale.
            let group_scales = scales.slices(index << usize::from(has_offsets), 1);
            for j in 0..NR {
                for i in 0..MR {
                    lane_sums[j][i] = unscaled[j][i].mul_add(group_scales[j][0], lane_sums[j][i]);
                }
            }
        }

        for j in 0..NR {
            let row_scales = &b.scales[b_rows[j] * b.row_scales..][..b.row_scales];
            prefetch::<true, f32>(row_scales.as_ptr().wrapping_add(2 * row_scales.len()));
            for i in 0..MR {
                let mut total = lane_sums[j][i] * B::SCALE;
                if has_offsets {
                    let group_sums = &a_group_sums[i * row_scales.len()..];
                    for_lanes!(s, row_scales.len(), |at| {
                        total = at.load(row_scales).mul_add(at.load(group_sums), total)
                    });
                }
                tile[j][i] = total.sum();
            }
        }
        tile
    }
}

/// The dot products of `b_rows` of a B in NVFP4, MXFP4 or MXFP8 with each row of `a_panel`.
///
/// Its groups are as short as a vector or two, so each widened vector is scaled, and not each group's sum.
#[inline(always)]
fn block_scaled_tile<S: Lanes, B: BlockFormat, const MR: usize, const NR: usize>(
    s: S,
    b: CompressedRows<'_>,
    b_rows: [usize; NR],
    a_panel: &[f32],
) -> [[f32; MR]; NR] {
    let codes = RowSet::new(b.codes, b.row_bytes, b_rows);
    let scales = RowSet::new(b.scale_bytes, b.row_scales, b_rows);
    let scale_values = byte_scales(b.matrix.scales.dtype());
    let scales_per_block = BLOCK / b.matrix.compression.group;

    let mut sums = [[F::all(s, 0.0); MR]; NR];
    for k_block in 0..b.row_bytes / B::BYTES {
        let b_blocks = codes.slices(k_block * B::BYTES, B::BYTES);
        // Those of each half of the block. In the MX formats they are the same.
        let first_scales = scales.slices(k_block * scales_per_block, 1);
        let last_scales = scales.slices((k_block + 1) * scales_per_block - 1, 1);
        let a_blocks = &a_panel[k_block * MR * BLOCK..][..MR * BLOCK];
        for j in 0..NR {
            prefetch::<true, u8>(b_blocks[j].as_ptr().wrapping_add(PREFETCH_DISTANCE_BYTES));
            let halves = [scale_values[usize::from(first_scales[j][0])], scale_values[usize::from(last_scales[j][0])]];
            for step in 0..BLOCK / 2 / S::F32_LANES {
                let b_vectors = B::widen_pair(s, b_blocks[j], step * S::F32_LANES);
                for (b_vector, k_offset) in b_vectors.into_iter().zip(B::pair_offsets::<S>(step * S::F32_LANES)) {
                    let weights = b_vector * halves[2 * k_offset / BLOCK];
                    for (i, sum) in sums[j].iter_mut().enumerate() {
                        *sum = weights.mul_add(vector_at(s, i * BLOCK + k_offset).load(a_blocks), *sum);
                    }
                }
            }
        }
    }

    let mut tile = [[0.0; MR]; NR];
    for j in 0..NR {
        let factor = B::SCALE * b.matrix.tensor_scale(b_rows[j]);
        for i in 0..MR {
            tile[j][i] = sums[j][i].sum() * factor;
        }
    }
    tile
}

/// The dot products of `b_rows` of a B in q4 with each row of `a_panel`. Each block's scale is applied to its sum.
///
/// It takes one row at a time. Only a block's last multiply-add depends on the block before, so one row keeps the core
/// busy, and looking up the levels leaves no registers for more.
#[inline(always)]
fn q4_tile<S: Lanes, const MR: usize, const NR: usize>(
    s: S,
    b: CompressedRows<'_>,
    b_rows: [usize; NR],
    a_panel: &[f32],
) -> [[f32; MR]; NR] {
    let mut tile = [[0.0; MR]; NR];
    for (dots, b_row) in tile.iter_mut().zip(b_rows) {
        let (b_blocks, _) = b.codes[b_row * b.row_bytes..][..b.row_bytes].as_chunks::<{ q4::BLOCK_BYTES }>();
        let (a_blocks, _) = a_panel.as_chunks::<BLOCK>().0.as_chunks::<MR>();
        let mut lane_sums = [F::all(s, 0.0); MR];
        for (b_block, a_blocks) in b_blocks.iter().zip(a_blocks) {
            prefetch::<true, u8>(b_block.as_ptr().wrapping_add(PREFETCH_DISTANCE_BYTES));
            let b_block = Q4::new(b_block);
            let mut unscaled = [F::all(s, 0.0); MR];
            for vector in 0..BLOCK / S::F32_LANES {
                let at = vector_at(s, vector * S::F32_LANES);
                let levels = b_block.levels(s, at.start);
                for i in 0..MR {
                    unscaled[i] = levels.mul_add(at.load(&a_blocks[i]), unscaled[i]);
                }
            }
            for i in 0..MR {
                lane_sums[i] = unscaled[i].mul_add(b_block.factor, lane_sums[i]);
            }
        }
        for i in 0..MR {
            dots[i] = lane_sums[i].sum();
        }
    }
    tile
}

/// `NR` rows of one matrix. They have the same length, so one bounds check covers them all.
#[derive(Clone, Copy)]
struct RowSet<'a, T, const NR: usize> {
    starts: [*const T; NR],
    length: usize,
    matrix: PhantomData<&'a [T]>,
}

impl<'a, T, const NR: usize> RowSet<'a, T, NR> {
    #[inline(always)]
    fn new(matrix: &'a [T], length: usize, rows: [usize; NR]) -> Self {
        let mut starts = [matrix.as_ptr(); NR];
        for (start, row) in starts.iter_mut().zip(rows) {
            *start = matrix[row * length..][..length].as_ptr();
        }
        Self { starts, length, matrix: PhantomData }
    }

    /// The `count` elements from `first` on, in each row.
    #[inline(always)]
    fn slices(&self, first: usize, count: usize) -> [&'a [T]; NR] {
        assert!(first <= self.length && count <= self.length - first);
        let mut slices = [&[][..]; NR];
        for (slice, start) in slices.iter_mut().zip(self.starts) {
            // SAFETY: each start is that of `length` elements of the borrowed matrix, and the slice lies within those.
            *slice = unsafe { std::slice::from_raw_parts(start.add(first), count) };
        }
        slices
    }
}

/// The dot products over `k_blocks` of each row of B with each row of A. The caller still has to sum across the lanes.
#[inline(always)]
fn micro_kernel<S: Lanes, B: BlockFormat, const MR: usize, const NR: usize>(
    s: S,
    b_rows: RowSet<'_, u8, NR>,
    k_blocks: Range<usize>,
    a_panel: &[f32],
) -> [[F<S>; MR]; NR] {
    let mut sums = [[F::all(s, 0.0); MR]; NR];
    for k_block in k_blocks {
        let b_blocks = b_rows.slices(k_block * B::BYTES, B::BYTES);
        let a_blocks = &a_panel[k_block * MR * BLOCK..][..MR * BLOCK];
        for j in 0..NR {
            for line in 0..B::BYTES.div_ceil(CACHE_LINE) {
                prefetch::<true, u8>(b_blocks[j].as_ptr().wrapping_add(PREFETCH_DISTANCE_BYTES + CACHE_LINE * line));
            }
            // Each step widens two vectors of B, whose places in the block depend on the format.
            for step in 0..BLOCK / 2 / S::F32_LANES {
                let b_vectors = B::widen_pair(s, b_blocks[j], step * S::F32_LANES);
                let k_offsets = B::pair_offsets::<S>(step * S::F32_LANES);
                for (i, sum) in sums[j].iter_mut().enumerate() {
                    *sum = b_vectors[0].mul_add(vector_at(s, i * BLOCK + k_offsets[0]).load(a_blocks), *sum);
                    *sum = b_vectors[1].mul_add(vector_at(s, i * BLOCK + k_offsets[1]).load(a_blocks), *sum);
                }
            }
        }
    }
    sums
}
