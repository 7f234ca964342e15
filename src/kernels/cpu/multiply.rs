//! The register-tiled product under both the GEMM and attention.

use std::slice::Iter;

use pulp::Simd;

use super::prefetch::prefetch;
use super::{Arithmetic, F, Lanes, Multiplier, dispatch, dispatch_multiplier};
use crate::device::Isa;

/// The rows of a register tile.
pub const TILE_ROWS: usize = 6;

/// The steps of depth that are unrolled together.
pub const STEPS_PER_FETCH: usize = 4;

/// Six rows of accumulators, one row of the right operand and a broadcast must fit the registers.
const fn tile_vectors<S: Lanes>(_: S) -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The columns of a register tile.
pub fn tile_columns(isa: Isa) -> usize {
    dispatch!(isa, |s| tile_vectors(s) * super::Span::<_, true>::lanes(s))
}

/// A left operand. Its elements are broadcast one by one, so it may be stored either way round.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    values: &'a [f32],
    row_stride: usize,
    depth_stride: usize,
    upcoming: &'a [usize],
}

impl<'a> Left<'a> {
    pub fn by_rows(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: stride, depth_stride: 1, upcoming: &[] }
    }

    pub fn transposed(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: 1, depth_stride: stride, upcoming: &[] }
    }

    /// Has the product fetch the cache lines at these addresses as it goes, one per [`STEPS_PER_FETCH`] of each tile.
    pub fn fetching(self, upcoming: &'a [usize]) -> Self {
        Self { upcoming, ..self }
    }
}

/// Where one product's operands are. All of `[rows, columns, depth]` may be read through it.
#[derive(Clone, Copy)]
struct Pointers {
    left: *const f32,
    row_stride: usize,
    depth_stride: usize,
    right: *const f32,
    right_stride: usize,
    out: *mut f32,
    out_stride: usize,
    depth: usize,
    accumulate: bool,
}

/// `out (+)= left · right`. `right` and `out` come with their row strides; `columns` fills whole vectors.
///
/// Each element is summed in order of depth, so its bits do not depend on where it lies in a tile.
pub fn multiply(
    arithmetic: Arithmetic,
    [rows, columns, depth]: [usize; 3],
    left: Left<'_>,
    (right, right_stride): (&[f32], usize),
    (out, out_stride): (&mut [f32], usize),
    accumulate: bool,
) {
    assert!(rows > 0 && depth > 0);
    assert!((rows - 1) * left.row_stride + (depth - 1) * left.depth_stride < left.values.len());
    assert!((depth - 1) * right_stride + columns <= right.len() && (rows - 1) * out_stride + columns <= out.len());
    let Left { values, row_stride, depth_stride, upcoming } = left;
    let left = values.as_ptr();
    let right = right.as_ptr();
    let out = out.as_mut_ptr();
    let pointers = Pointers { left, row_stride, depth_stride, right, right_stride, out, out_stride, depth, accumulate };
    // SAFETY: the assertions put every element of the three matrices inside its slice.
    dispatch_multiplier!(arithmetic, |m| unsafe {
        // One of the strides is one, and the addressing is cheaper where the compiler knows which.
        match depth_stride {
            1 => all_tiles(m, Pointers { depth_stride: 1, ..pointers }, rows, columns, &mut upcoming.iter()),
            _ => all_tiles(m, Pointers { row_stride: 1, ..pointers }, rows, columns, &mut upcoming.iter()),
        }
    });
}

/// # Safety
/// `at` must be valid for `rows` and `columns`.
#[inline(always)]
unsafe fn all_tiles<M: Multiplier>(
    m: M,
    mut at: Pointers,
    rows: usize,
    columns: usize,
    upcoming: &mut Iter<'_, usize>,
) {
    assert!(columns.is_multiple_of(M::Lanes::F32_LANES));
    let mut vectors = columns / M::Lanes::F32_LANES;
    while vectors > 0 {
        // SAFETY: each strip is at most as wide as what is left.
        let done = unsafe {
            match vectors.min(tile_vectors(m.lanes())) {
                4 => strip::<M, 4>(m, at, rows, upcoming),
                1 => strip::<M, 1>(m, at, rows, upcoming),
                _ => strip::<M, 2>(m, at, rows, upcoming),
            }
        };
        vectors -= done;
        at.right = at.right.wrapping_add(done * M::Lanes::F32_LANES);
        at.out = at.out.wrapping_add(done * M::Lanes::F32_LANES);
    }
}

/// # Safety
/// `at` must be valid for `rows` and `VECTORS`, which is returned.
#[inline(always)]
unsafe fn strip<M: Multiplier, const VECTORS: usize>(
    m: M,
    mut at: Pointers,
    mut rows: usize,
    upcoming: &mut Iter<'_, usize>,
) -> usize {
    while rows > 0 {
        // SAFETY: each tile is at most as tall as what is left.
        let done = unsafe {
            match rows {
                TILE_ROWS.. => tile::<M, TILE_ROWS, VECTORS>(m, at, upcoming),
                4.. => tile::<M, 4, VECTORS>(m, at, upcoming),
                2.. => tile::<M, 2, VECTORS>(m, at, upcoming),
                _ => tile::<M, 1, VECTORS>(m, at, upcoming),
            }
        };
        rows -= done;
        at.left = at.left.wrapping_add(done * at.row_stride);
        at.out = at.out.wrapping_add(done * at.out_stride);
    }
    VECTORS
}

/// # Safety
/// `at` must be valid for `ROWS`, which is returned, and `VECTORS`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // the indices are what lets the arrays live in registers
unsafe fn tile<M: Multiplier, const ROWS: usize, const VECTORS: usize>(
    m: M,
    mut at: Pointers,
    upcoming: &mut Iter<'_, usize>,
) -> usize {
    let s = m.lanes();
    let mut sums = [[F::all(s, 0.0); VECTORS]; ROWS];
    // SAFETY: all offsets are within the tile, which the caller vouches for.
    unsafe {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                prefetch::<true, _>(at.out.add(row * at.out_stride + vector * M::Lanes::F32_LANES));
            }
        }
        for _ in 0..at.depth / STEPS_PER_FETCH {
            if let Some(&address) = upcoming.next() {
                prefetch::<false, u8>(std::ptr::without_provenance(address));
            }
            for _ in 0..STEPS_PER_FETCH {
                step(m, &mut at, &mut sums);
            }
        }
        for _ in 0..at.depth % STEPS_PER_FETCH {
            step(m, &mut at, &mut sums);
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let out = at.out.add(row * at.out_stride).cast::<<M::Lanes as Simd>::f32s>().add(vector);
                let sum =
                    if at.accumulate { sums[row][vector] + F(s, out.read_unaligned()) } else { sums[row][vector] };
                out.write_unaligned(sum.1);
            }
        }
    }
    ROWS
}

/// Adds one outer product, and moves `at` one step deeper.
///
/// # Safety
/// `at` must be valid for `ROWS`, `VECTORS` and one step.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn step<M: Multiplier, const ROWS: usize, const VECTORS: usize>(
    m: M,
    at: &mut Pointers,
    sums: &mut [[F<M::Lanes>; VECTORS]; ROWS],
) {
    let s = m.lanes();
    let mut factors = [F::all(s, 0.0); VECTORS];
    for vector in 0..VECTORS {
        // SAFETY: the caller's promise.
        factors[vector] = F(s, unsafe { at.right.cast::<<M::Lanes as Simd>::f32s>().add(vector).read_unaligned() });
    }
    for row in 0..ROWS {
        // SAFETY: likewise.
        let element = F::all(s, unsafe { *at.left.add(row * at.row_stride) });
        for vector in 0..VECTORS {
            sums[row][vector] = m.multiply_add([element, factors[vector]], sums[row][vector]);
        }
    }
    at.left = at.left.wrapping_add(at.depth_stride);
    at.right = at.right.wrapping_add(at.right_stride);
}
