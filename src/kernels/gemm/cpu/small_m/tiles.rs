//! The tiles of the small-`m` GEMM in f32: the dot products of `MR` rows of A with [`NR`] rows of B, in each format.

use std::marker::PhantomData;
use std::ops::Range;

use super::{NR, PREFETCH_DISTANCE_BYTES, SmallMGemm};
use crate::device::CACHE_LINE;
use crate::kernels::compress::blocks::{BlockFormat, CompressedRows, Q4};
use crate::kernels::cpu::{F, Lanes, Span, for_lanes, prefetch};
use crate::kernels::quantize::codec::byte_scales;
use crate::tensor::{BLOCK, q4};

impl SmallMGemm<'_> {
    /// The dot products of `b_rows` of a dense B, whose bytes are `b`, with each row of `a_panel`.
    #[inline(always)]
    pub(super) fn dense_tile<S: Lanes, B: BlockFormat, const MR: usize>(
        &self,
        s: S,
        b: &[u8],
        b_rows: [usize; NR],
        a_panel: &[f32],
    ) -> [[f32; MR]; NR] {
        let rows = RowSet::new(b, self.k_blocks * B::BYTES, b_rows);
        let mut tile = [[0.0; MR]; NR];
        let lane_sums = micro_kernel::<S, B, MR>(s, rows, 0..self.k_blocks, a_panel);
        for (dot, lanes) in tile.as_flattened_mut().iter_mut().zip(lane_sums.as_flattened()) {
            *dot = lanes.sum();
        }
        tile
    }

    /// The same for a compressed B. Each group's codes are multiplied as they are, and its scale is applied to their
    /// sum.
    #[inline(always)]
    pub(super) fn compressed_tile<S: Lanes, B: BlockFormat, const MR: usize>(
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
            let unscaled = micro_kernel::<S, B, MR>(s, codes, group.clone(), a_panel);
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
pub fn block_scaled_tile<S: Lanes, B: BlockFormat, const MR: usize>(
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
                        *sum = weights.mul_add(Span::whole(s, i * BLOCK + k_offset).load(a_blocks), *sum);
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
pub fn q4_tile<S: Lanes, const MR: usize>(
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
                let at = Span::whole(s, vector * S::F32_LANES);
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
struct RowSet<'a, T> {
    starts: [*const T; NR],
    length: usize,
    matrix: PhantomData<&'a [T]>,
}

impl<'a, T> RowSet<'a, T> {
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
fn micro_kernel<S: Lanes, B: BlockFormat, const MR: usize>(
    s: S,
    b_rows: RowSet<'_, u8>,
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
                    *sum = b_vectors[0].mul_add(Span::whole(s, i * BLOCK + k_offsets[0]).load(a_blocks), *sum);
                    *sum = b_vectors[1].mul_add(Span::whole(s, i * BLOCK + k_offsets[1]).load(a_blocks), *sum);
                }
            }
        }
    }
    sums
}
