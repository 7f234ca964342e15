//! Transposing f32 matrices, one square tile of vectors at a time.

use super::{Lanes, MAX_LANES, Strided, dispatch};
use crate::device::Isa;

/// Writes the transpose of `from`, which is `[rows, columns]`, to `to`.
pub fn transpose(isa: Isa, rows: usize, columns: usize, from: Strided<&[f32]>, to: Strided<&mut [f32]>) {
    dispatch!(isa, |s| transpose_with(s, rows, columns, from, Strided { values: &mut *to.values, stride: to.stride }));
}

#[inline(always)]
fn transpose_with<S: Lanes>(s: S, rows: usize, columns: usize, from: Strided<&[f32]>, to: Strided<&mut [f32]>) {
    let Strided { values: from, stride: from_stride } = from;
    let Strided { values: to, stride: to_stride } = to;
    let lanes = S::F32_LANES;
    let tiled_rows = rows - rows % lanes;
    let tiled_columns = columns - columns % lanes;
    for row in (0..tiled_rows).step_by(lanes) {
        for column in (0..tiled_columns).step_by(lanes) {
            let from = &from[row * from_stride + column..][..(lanes - 1) * from_stride + lanes];
            let to = &mut to[column * to_stride + row..][..(lanes - 1) * to_stride + lanes];
            let mut tile = [s.splat_f32s(0.0); MAX_LANES];
            for (index, vector) in tile[..lanes].iter_mut().enumerate() {
                // SAFETY: `from` was cut to hold `lanes` rows of a vector each.
                *vector = unsafe { from.as_ptr().add(index * from_stride).cast::<S::f32s>().read_unaligned() };
            }
            // Each round of zipping moves one bit of the row number into the column number.
            for _ in 0..lanes.ilog2() {
                let before = tile;
                for index in 0..lanes / 2 {
                    [tile[2 * index], tile[2 * index + 1]] = s.zip(before[index], before[index + lanes / 2]);
                }
            }
            for (index, &vector) in tile[..lanes].iter().enumerate() {
                // SAFETY: `to` was cut to hold `lanes` rows of a vector each.
                unsafe { to.as_mut_ptr().add(index * to_stride).cast::<S::f32s>().write_unaligned(vector) };
            }
        }
    }

    // The right and bottom edges, which fill no tile, go element by element.
    for row in 0..rows {
        let first_column = if row < tiled_rows { tiled_columns } else { 0 };
        for column in first_column..columns {
            to[column * to_stride + row] = from[row * from_stride + column];
        }
    }
}
