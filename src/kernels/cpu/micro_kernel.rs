//! The GEMM micro-kernel, which keeps a tile of the output in registers. Both the GEMM and attention are built on it.

use std::slice::Iter;

use pulp::Simd;

use super::prefetch::prefetch;
use super::{Arithmetic, F, Lanes, Multiplier, Strided, dispatch, dispatch_multiplier};
use crate::device::Isa;
use crate::kernels::OutputMode;

/// The rows of a register tile.
pub const MR: usize = 6;

/// The steps along `k` that are unrolled together. One cache line is prefetched for each such group.
pub const K_STEPS_PER_PREFETCH: usize = 4;

/// The vectors in a row of a register tile. [`MR`] rows of accumulators, one row of B and a broadcast element of A must
/// fit the registers.
const fn tile_vectors<S: Lanes>(_: S) -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The columns of a register tile: `nr`.
pub fn tile_width(isa: Isa) -> usize {
    dispatch!(isa, |s| tile_vectors(s) * super::Span::<_, true>::lanes(s))
}

/// The sizes of `C[m, n] = A[m, k] · B[k, n]`.
#[derive(Clone, Copy)]
pub struct GemmSize {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// The A operand. Its elements are broadcast one by one, so either of its axes may be the contiguous one.
#[derive(Clone, Copy)]
pub struct MatrixA<'a> {
    values: &'a [f32],
    m_stride: usize,
    k_stride: usize,
    prefetch_addresses: &'a [usize],
}

impl<'a> MatrixA<'a> {
    /// For values that are stored as `[m, k]`, with rows `stride` apart.
    pub fn k_major(values: &'a [f32], stride: usize) -> Self {
        Self { values, m_stride: stride, k_stride: 1, prefetch_addresses: &[] }
    }

    /// For values that are stored as `[k, m]`, with rows `stride` apart.
    pub fn m_major(values: &'a [f32], stride: usize) -> Self {
        Self { values, m_stride: 1, k_stride: stride, prefetch_addresses: &[] }
    }

    /// Has the micro-kernel prefetch these cache lines as it runs, one per [`K_STEPS_PER_PREFETCH`] of each tile.
    pub fn with_prefetches(self, prefetch_addresses: &'a [usize]) -> Self {
        Self { prefetch_addresses, ..self }
    }
}

/// Where the current tile starts in A, B and C, and how to step through them. Strides are in elements.
#[derive(Clone, Copy)]
struct Cursor {
    a: *const f32,
    a_m_stride: usize,
    a_k_stride: usize,
    b: *const f32,
    b_stride: usize,
    c: *mut f32,
    c_stride: usize,
    k: usize,
    should_accumulate: bool,
}

/// Writes `A · B` to C, or adds it to C. `n` must be a multiple of the vector width.
///
/// Each element is summed in the order of `k`, so its bits do not depend on where it lies in a tile.
pub fn micro_gemm(
    arithmetic: Arithmetic,
    GemmSize { m, n, k }: GemmSize,
    a: MatrixA<'_>,
    b: Strided<&[f32]>,
    c: Strided<&mut [f32]>,
    mode: OutputMode,
) {
    assert!(m > 0 && k > 0);
    assert!((m - 1) * a.m_stride + (k - 1) * a.k_stride < a.values.len());
    assert!((k - 1) * b.stride + n <= b.values.len() && (m - 1) * c.stride + n <= c.values.len());
    let cursor = Cursor {
        a: a.values.as_ptr(),
        a_m_stride: a.m_stride,
        a_k_stride: a.k_stride,
        b: b.values.as_ptr(),
        b_stride: b.stride,
        c: c.values.as_mut_ptr(),
        c_stride: c.stride,
        k,
        should_accumulate: mode == OutputMode::Accumulate,
    };
    let MatrixA { k_stride, prefetch_addresses, .. } = a;
    // SAFETY: the assertions put every element of the three matrices inside its slice.
    dispatch_multiplier!(arithmetic, |multiplier| unsafe {
        // One of A's strides is one, and the addressing is cheaper where the compiler knows which.
        match k_stride {
            1 => compute_panels(multiplier, Cursor { a_k_stride: 1, ..cursor }, m, n, &mut prefetch_addresses.iter()),
            _ => compute_panels(multiplier, Cursor { a_m_stride: 1, ..cursor }, m, n, &mut prefetch_addresses.iter()),
        }
    });
}

/// Computes all of C, as panels of columns that are each one tile wide.
///
/// # Safety
/// `cursor` must be valid for `m` rows and `n` columns.
#[inline(always)]
unsafe fn compute_panels<M: Multiplier>(
    multiplier: M,
    mut cursor: Cursor,
    m: usize,
    n: usize,
    prefetches: &mut Iter<'_, usize>,
) {
    assert!(n.is_multiple_of(M::Lanes::F32_LANES));
    let mut vectors_left = n / M::Lanes::F32_LANES;
    while vectors_left > 0 {
        // SAFETY: each panel is at most as wide as what is left.
        let vectors_done = unsafe {
            match vectors_left.min(tile_vectors(multiplier.lanes())) {
                4 => compute_panel::<M, 4>(multiplier, cursor, m, prefetches),
                1 => compute_panel::<M, 1>(multiplier, cursor, m, prefetches),
                _ => compute_panel::<M, 2>(multiplier, cursor, m, prefetches),
            }
        };
        vectors_left -= vectors_done;
        cursor.b = cursor.b.wrapping_add(vectors_done * M::Lanes::F32_LANES);
        cursor.c = cursor.c.wrapping_add(vectors_done * M::Lanes::F32_LANES);
    }
}

/// Computes one panel of C, tile by tile from the top. It returns `VECTORS`, the panel's width.
///
/// # Safety
/// `cursor` must be valid for `rows_left` rows and `VECTORS` vectors.
#[inline(always)]
unsafe fn compute_panel<M: Multiplier, const VECTORS: usize>(
    multiplier: M,
    mut cursor: Cursor,
    mut rows_left: usize,
    prefetches: &mut Iter<'_, usize>,
) -> usize {
    while rows_left > 0 {
        // SAFETY: each tile is at most as tall as what is left.
        let rows_done = unsafe {
            match rows_left {
                MR.. => compute_tile::<M, MR, VECTORS>(multiplier, cursor, prefetches),
                4.. => compute_tile::<M, 4, VECTORS>(multiplier, cursor, prefetches),
                2.. => compute_tile::<M, 2, VECTORS>(multiplier, cursor, prefetches),
                _ => compute_tile::<M, 1, VECTORS>(multiplier, cursor, prefetches),
            }
        };
        rows_left -= rows_done;
        cursor.a = cursor.a.wrapping_add(rows_done * cursor.a_m_stride);
        cursor.c = cursor.c.wrapping_add(rows_done * cursor.c_stride);
    }
    VECTORS
}

/// Computes one tile of C in registers, and stores it. It returns `ROWS`, the tile's height.
///
/// # Safety
/// `cursor` must be valid for `ROWS` rows and `VECTORS` vectors.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // the indices are what lets the arrays live in registers
unsafe fn compute_tile<M: Multiplier, const ROWS: usize, const VECTORS: usize>(
    multiplier: M,
    mut cursor: Cursor,
    prefetches: &mut Iter<'_, usize>,
) -> usize {
    let s = multiplier.lanes();
    let mut accumulators = [[F::all(s, 0.0); VECTORS]; ROWS];
    // SAFETY: all offsets are within the tile, for which the caller guarantees that `cursor` is valid.
    unsafe {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                prefetch::<true, _>(cursor.c.add(row * cursor.c_stride + vector * M::Lanes::F32_LANES));
            }
        }

        for _ in 0..cursor.k / K_STEPS_PER_PREFETCH {
            if let Some(&address) = prefetches.next() {
                prefetch::<false, u8>(std::ptr::without_provenance(address));
            }
            for _ in 0..K_STEPS_PER_PREFETCH {
                k_step(multiplier, &mut cursor, &mut accumulators);
            }
        }
        for _ in 0..cursor.k % K_STEPS_PER_PREFETCH {
            k_step(multiplier, &mut cursor, &mut accumulators);
        }

        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let c = cursor.c.add(row * cursor.c_stride).cast::<<M::Lanes as Simd>::f32s>().add(vector);
                let F(_, sum) = if cursor.should_accumulate {
                    accumulators[row][vector] + F(s, c.read_unaligned())
                } else {
                    accumulators[row][vector]
                };
                c.write_unaligned(sum);
            }
        }
    }
    ROWS
}

/// Adds the outer product of a column of A and a row of B, and moves `cursor` one step along `k`.
///
/// # Safety
/// `cursor` must be valid for `ROWS` rows, `VECTORS` vectors and one step.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn k_step<M: Multiplier, const ROWS: usize, const VECTORS: usize>(
    multiplier: M,
    cursor: &mut Cursor,
    accumulators: &mut [[F<M::Lanes>; VECTORS]; ROWS],
) {
    let s = multiplier.lanes();
    let mut b_row = [F::all(s, 0.0); VECTORS];
    for vector in 0..VECTORS {
        // SAFETY: the caller guarantees that this row of B has `VECTORS` vectors.
        b_row[vector] = F(s, unsafe { cursor.b.cast::<<M::Lanes as Simd>::f32s>().add(vector).read_unaligned() });
    }
    for row in 0..ROWS {
        // SAFETY: the caller guarantees that this column of A has `ROWS` elements.
        let a_element = F::all(s, unsafe { *cursor.a.add(row * cursor.a_m_stride) });
        for vector in 0..VECTORS {
            accumulators[row][vector] = multiplier.multiply_add(a_element, b_row[vector], accumulators[row][vector]);
        }
    }
    cursor.a = cursor.a.wrapping_add(cursor.a_k_stride);
    cursor.b = cursor.b.wrapping_add(cursor.b_stride);
}
