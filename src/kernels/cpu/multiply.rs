//! The register-tiled f32 product and the transposition under both the GEMM and attention.

use super::{F, Lanes, MAX_LANES, dispatch};
use crate::device::Isa;

/// The rows of a register tile.
pub const TILE_ROWS: usize = 6;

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
}

impl<'a> Left<'a> {
    pub fn by_rows(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: stride, depth_stride: 1 }
    }

    pub fn transposed(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: 1, depth_stride: stride }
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
    isa: Isa,
    [rows, columns, depth]: [usize; 3],
    left: Left<'_>,
    (right, right_stride): (&[f32], usize),
    (out, out_stride): (&mut [f32], usize),
    accumulate: bool,
) {
    assert!(rows > 0 && depth > 0);
    assert!((rows - 1) * left.row_stride + (depth - 1) * left.depth_stride < left.values.len());
    assert!((depth - 1) * right_stride + columns <= right.len() && (rows - 1) * out_stride + columns <= out.len());
    let Left { values, row_stride, depth_stride } = left;
    let (left, right, out) = (values.as_ptr(), right.as_ptr(), out.as_mut_ptr());
    let pointers = Pointers { left, row_stride, depth_stride, right, right_stride, out, out_stride, depth, accumulate };
    // SAFETY: the assertions put every element of the three matrices inside its slice.
    dispatch!(isa, |s| unsafe { all_tiles(s, pointers, rows, columns) });
}

/// # Safety
/// `at` must be valid for `rows` and `columns`.
#[inline(always)]
unsafe fn all_tiles<S: Lanes>(s: S, mut at: Pointers, rows: usize, columns: usize) {
    assert!(columns.is_multiple_of(S::F32_LANES));
    let mut vectors = columns / S::F32_LANES;
    while vectors > 0 {
        // SAFETY: each strip is at most as wide as what is left.
        let done = unsafe {
            match vectors.min(tile_vectors(s)) {
                4 => strip::<S, 4>(s, at, rows),
                1 => strip::<S, 1>(s, at, rows),
                _ => strip::<S, 2>(s, at, rows),
            }
        };
        vectors -= done;
        at.right = at.right.wrapping_add(done * S::F32_LANES);
        at.out = at.out.wrapping_add(done * S::F32_LANES);
    }
}

/// # Safety
/// `at` must be valid for `rows` and `VECTORS`, which is returned.
#[inline(always)]
unsafe fn strip<S: Lanes, const VECTORS: usize>(s: S, mut at: Pointers, mut rows: usize) -> usize {
    while rows > 0 {
        // SAFETY: each tile is at most as tall as what is left.
        let done = unsafe {
            match rows {
                TILE_ROWS.. => tile::<S, TILE_ROWS, VECTORS>(s, at),
                4.. => tile::<S, 4, VECTORS>(s, at),
                2.. => tile::<S, 2, VECTORS>(s, at),
                _ => tile::<S, 1, VECTORS>(s, at),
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
unsafe fn tile<S: Lanes, const ROWS: usize, const VECTORS: usize>(s: S, at: Pointers) -> usize {
    let zero = F::all(s, 0.0);
    let mut sums = [[zero; VECTORS]; ROWS];
    // SAFETY: all offsets are within the tile, which the caller vouches for.
    unsafe {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                s.prefetch(at.out.add(row * at.out_stride + vector * S::F32_LANES));
            }
        }
        let (mut left, mut right) = (at.left, at.right);
        for _ in 0..at.depth {
            let mut factors = [zero; VECTORS];
            for vector in 0..VECTORS {
                factors[vector] = F(s, right.cast::<S::f32s>().add(vector).read_unaligned());
            }
            for row in 0..ROWS {
                let element = F::all(s, *left.add(row * at.row_stride));
                for vector in 0..VECTORS {
                    sums[row][vector] = element.mul_add(factors[vector], sums[row][vector]);
                }
            }
            left = left.wrapping_add(at.depth_stride);
            right = right.wrapping_add(at.right_stride);
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let out = at.out.add(row * at.out_stride).cast::<S::f32s>().add(vector);
                let sum =
                    if at.accumulate { sums[row][vector] + F(s, out.read_unaligned()) } else { sums[row][vector] };
                out.write_unaligned(sum.1);
            }
        }
    }
    ROWS
}

/// Writes the transpose of a `rows` by `columns` matrix. Both come with their row strides.
pub fn transpose(isa: Isa, [rows, columns]: [usize; 2], from: (&[f32], usize), to: (&mut [f32], usize)) {
    dispatch!(isa, |s| transpose_with(s, rows, columns, from, (&mut *to.0, to.1)));
}

#[inline(always)]
fn transpose_with<S: Lanes>(s: S, rows: usize, columns: usize, from: (&[f32], usize), to: (&mut [f32], usize)) {
    let ((from, from_stride), (to, to_stride), lanes) = (from, to, S::F32_LANES);
    let (whole_rows, whole_columns) = (rows - rows % lanes, columns - columns % lanes);
    for row in (0..whole_rows).step_by(lanes) {
        for column in (0..whole_columns).step_by(lanes) {
            let from = &from[row * from_stride + column..][..(lanes - 1) * from_stride + lanes];
            let to = &mut to[column * to_stride + row..][..(lanes - 1) * to_stride + lanes];
            let mut square = [s.splat_f32s(0.0); MAX_LANES];
            for (index, vector) in square[..lanes].iter_mut().enumerate() {
                // SAFETY: `from` was cut to hold `lanes` rows of a vector each.
                *vector = unsafe { from.as_ptr().add(index * from_stride).cast::<S::f32s>().read_unaligned() };
            }
            // Each round of zipping moves one bit of the row number into the column number.
            for _ in 0..lanes.ilog2() {
                let before = square;
                for index in 0..lanes / 2 {
                    [square[2 * index], square[2 * index + 1]] = s.zip(before[index], before[index + lanes / 2]);
                }
            }
            for (index, &vector) in square[..lanes].iter().enumerate() {
                // SAFETY: likewise for `to`.
                unsafe { to.as_mut_ptr().add(index * to_stride).cast::<S::f32s>().write_unaligned(vector) };
            }
        }
    }
    for row in 0..rows {
        for column in if row < whole_rows { whole_columns } else { 0 }..columns {
            to[column * to_stride + row] = from[row * from_stride + column];
        }
    }
}
