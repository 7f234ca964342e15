//! fprop with a small `m` that gives the bits of the blocked GEMM, for decoding under batch invariance.
//!
//! The blocked GEMM gives each output a SIMD lane, and sums it in the order of `k`, `kc` steps at a time. So does this
//! kernel, with the same instructions on the same widened values. But it writes no panels of B. It transposes four
//! lanes of `k` at a time in registers, and multiplies them at once.

use std::ops::Range;

use crate::device::{CACHE_LINE, Cpu};
use crate::error::Result;
use crate::kernels::cpu::{
    F, Lanes, MAX_LANES, Multiplier, QUAD, Span, Strided, dispatch, dispatch_multiplier, prefetch, scratch_length,
    split_scratch,
};
use crate::kernels::gemm::cpu::BlockedGemm;
use crate::kernels::gemm::cpu::pack::padded_stride;
use crate::tensor::{DType, Tensor};

/// The vectors of outputs in a row of a register tile. Each is a chain of dependent multiply-adds, so one alone would
/// leave the core waiting.
const TILE_VECTORS: usize = 2;
/// The rows of a register tile, unless `m` is one.
const BATCHED_MR: usize = 4;
/// The values of B in one task.
const WEIGHTS_PER_TASK: usize = 1 << 18;

pub(in crate::kernels::gemm::cpu) fn gemm(cpu: Cpu<'_>, gemm: &BlockedGemm<'_>, m: usize, n: usize) -> Result<()> {
    let mr = if m == 1 { 1 } else { BATCHED_MR };
    let packed_a = pack_a(cpu, gemm, m, mr)?;
    let a_panels = packed_a.host::<f32>();
    let nr = TILE_VECTORS * dispatch!(gemm.isa, |s| Span::whole(s, 0).length);

    let work = n * gemm.k / 2;
    let tasks = (n * gemm.k).div_ceil(WEIGHTS_PER_TASK).next_multiple_of(cpu.threads_for(work));
    let task_n = n.div_ceil(tasks).next_multiple_of(nr);
    let scratch_lengths = [m.next_multiple_of(mr) * task_n, nr * padded_stride(gemm.sizes.kc), task_n];
    cpu.for_each_with_scratch(work, scratch_length(&scratch_lengths), (0..n).step_by(task_n), |n_start, scratch| {
        let [accumulators, staging, row_buffer] = split_scratch(scratch, scratch_lengths);
        let n_range = n_start..n.min(n_start + task_n);
        for first_row in n_range.clone().step_by(nr) {
            for k_start in (0..gemm.k).step_by(gemm.sizes.kc) {
                let k_block = k_start..gemm.k.min(k_start + gemm.sizes.kc);
                let b = BlockOfB::new(gemm, first_row..n.min(first_row + nr), k_block.clone(), staging);
                for (a_panel, totals) in a_panels.chunks(gemm.k * mr).zip(accumulators.chunks_mut(mr * task_n)) {
                    let tile = Tile {
                        a: &a_panel[k_block.start * mr..k_block.end * mr],
                        totals: Strided { values: &mut totals[first_row - n_start..], stride: task_n },
                        is_first_block: k_start == 0,
                    };
                    if mr == 1 { b.multiply::<1>(gemm, tile) } else { b.multiply::<BATCHED_MR>(gemm, tile) }
                }
            }
        }
        // SAFETY: these columns of the output belong to this task alone.
        unsafe { gemm.epilogue.store(0..m, n_range, accumulators, task_n, row_buffer) };
    })
}

/// A as panels of `[k, mr]`, with zeros for the rows that the last one lacks.
fn pack_a(cpu: Cpu<'_>, gemm: &BlockedGemm<'_>, m: usize, mr: usize) -> Result<Tensor> {
    let mut packed = Tensor::zeros(cpu.device, &[m.div_ceil(mr), gemm.k, mr], DType::F32)?;
    let panels = packed.host_mut::<f32>()?;
    let mut buffer = vec![0.0; gemm.sizes.kc];
    for row in 0..m {
        for k_start in (0..gemm.k).step_by(gemm.sizes.kc) {
            let k_block = k_start..gemm.k.min(k_start + gemm.sizes.kc);
            let lanes = gemm.a.borrow_or_read_block(row..row + 1, k_block.clone(), &mut buffer).values;
            for (k, &lane) in k_block.zip(lanes) {
                panels[(row / mr * gemm.k + k) * mr + row % mr] = lane;
            }
        }
    }
    Ok(packed)
}

/// The rows of B for one register tile, over one block of `k`.
#[derive(Clone, Copy)]
struct BlockOfB<'a> {
    lanes: Strided<&'a [f32]>,
    rows: usize,
    /// The lanes of each row.
    length: usize,
    /// Whether each lane holds two bf16 values, which f32 arithmetic takes in two steps.
    needs_widening: bool,
    /// The stored bytes to prefetch meanwhile. The rows are too short for the hardware's prefetcher.
    upcoming: &'a [u8],
}

/// The other operand and the result of one register tile, over one block of `k`.
struct Tile<'a> {
    /// `[k, MR]`
    a: &'a [f32],
    totals: Strided<&'a mut [f32]>,
    is_first_block: bool,
}

impl<'a> BlockOfB<'a> {
    fn new(gemm: &BlockedGemm<'a>, rows: Range<usize>, k_block: Range<usize>, staging: &'a mut [f32]) -> Self {
        // The next tile's rows follow these in memory, and each block of `k` prefetches its share of them.
        let next_rows = gemm.b.stored_rows(rows.end..rows.end + rows.len());
        let share_before = |k: usize| next_rows.len() * k / gemm.k;
        let upcoming = &next_rows[share_before(k_block.start)..share_before(k_block.end)];
        let row_count = rows.len();
        if let Some(lanes) = gemm.b.borrow_bf16_block(rows.start, k_block.start) {
            return Self { lanes, rows: row_count, length: k_block.len() / 2, needs_widening: true, upcoming };
        }
        let length = k_block.len();
        let lanes = gemm.b.borrow_or_read_block(rows, k_block, staging);
        Self { lanes, rows: row_count, length, needs_widening: false, upcoming }
    }

    fn multiply<const MR: usize>(self, gemm: &BlockedGemm<'_>, tile: Tile<'_>) {
        if self.needs_widening {
            dispatch!(gemm.isa, |s| self.multiply_with::<_, MR, true>(s, tile))
        } else {
            dispatch_multiplier!(gemm.arithmetic, |multiplier| self.multiply_with::<_, MR, false>(multiplier, tile))
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // the indices are what lets the arrays live in registers
    fn multiply_with<M: Multiplier, const MR: usize, const WIDENS: bool>(self, multiplier: M, tile: Tile<'_>) {
        let s = multiplier.lanes();
        let width = Span::whole(s, 0).length;
        let a_per_lane = if WIDENS { 2 * MR } else { MR };
        let Strided { values, stride } = self.lanes;
        let mut sums = [[F::all(s, 0.0); MR]; TILE_VECTORS];

        // Whole quads, if the tile has all its rows.
        let quads = if self.rows == TILE_VECTORS * width { self.length / QUAD } else { 0 };
        assert!((self.rows - 1) * stride + self.length <= values.len());
        let lines_per_quad = self.upcoming.len().div_ceil(CACHE_LINE * quads.max(1));
        let mut upcoming = self.upcoming.as_ptr();
        let mut corner = values.as_ptr();
        let vector_stride = width * stride;
        for a in tile.a[..quads * QUAD * a_per_lane].chunks_exact(QUAD * a_per_lane) {
            for _ in 0..lines_per_quad {
                prefetch::<false, u8>(upcoming);
                upcoming = upcoming.wrapping_add(CACHE_LINE);
            }
            // A loop over the two vectors would not be unrolled, and would then keep their sums in memory.
            // SAFETY: the quad lies within each of the block's rows, which the assertion puts inside `values`.
            let (low, high) = unsafe {
                (load_columns(s, corner, stride), load_columns(s, corner.wrapping_add(vector_stride), stride))
            };
            for lane in 0..QUAD {
                let a = &a[lane * a_per_lane..];
                add_products::<M, MR, WIDENS>(multiplier, a, F(s, low[lane]), &mut sums[0]);
                add_products::<M, MR, WIDENS>(multiplier, a, F(s, high[lane]), &mut sums[1]);
            }
            corner = corner.wrapping_add(QUAD);
        }

        // The edges go lane by lane.
        for lane in quads * QUAD..self.length {
            let mut column = [0.0; TILE_VECTORS * MAX_LANES];
            for row in 0..self.rows {
                column[row] = values[row * stride + lane];
            }
            for vector in 0..TILE_VECTORS {
                let b = Span::whole(s, vector * width).load(&column);
                add_products::<M, MR, WIDENS>(multiplier, &tile.a[lane * a_per_lane..], b, &mut sums[vector]);
            }
        }

        for vector in 0..TILE_VECTORS {
            for row in 0..MR {
                let at = Span::whole(s, row * tile.totals.stride + vector * width);
                let sum = sums[vector][row];
                let total = if tile.is_first_block { sum } else { sum + at.load(tile.totals.values) };
                at.store(tile.totals.values, total);
            }
        }
    }
}

/// The [`QUAD`] columns from `corner` on, of one row for each lane.
///
/// # Safety
/// `corner` must be valid for that many rows, `stride` apart, and columns.
#[inline(always)]
unsafe fn load_columns<S: Lanes>(s: S, mut corner: *const f32, stride: usize) -> [S::f32s; QUAD] {
    let mut rows = [[0.0; QUAD]; MAX_LANES];
    for row in &mut rows[..S::F32_LANES] {
        // SAFETY: the caller guarantees that this row has a quad here.
        *row = unsafe { *corner.cast::<[f32; QUAD]>() };
        corner = corner.wrapping_add(stride);
    }
    s.transpose_quads(&rows[..S::F32_LANES])
}

/// Adds the products of one lane of each row of B with each row of A. `a` starts at that lane's values.
#[inline(always)]
fn add_products<M: Multiplier, const MR: usize, const WIDENS: bool>(
    multiplier: M,
    a: &[f32],
    b: F<M::Lanes>,
    sums: &mut [F<M::Lanes>; MR],
) {
    let s = multiplier.lanes();
    let first = if WIDENS { (b.bits() << 16).floats() } else { b };
    for (row, sum) in sums.iter_mut().enumerate() {
        *sum = multiplier.multiply_add(F::all(s, a[row]), first, *sum);
        if WIDENS {
            *sum = multiplier.multiply_add(F::all(s, a[MR + row]), (b.bits() & 0xffff_0000).floats(), *sum);
        }
    }
}
