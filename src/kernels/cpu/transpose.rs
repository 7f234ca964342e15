//! Transposing f32 matrices, a square of vectors at a time.

use super::{Lanes, MAX_LANES, dispatch};
use crate::device::Isa;

/// Writes the transpose of a `rows` by `columns` matrix. Both come with their row strides.
pub fn transpose(isa: Isa, [rows, columns]: [usize; 2], from: (&[f32], usize), to: (&mut [f32], usize)) {
    dispatch!(isa, |s| transpose_with(s, rows, columns, from, (&mut *to.0, to.1)));
}

#[inline(always)]
fn transpose_with<S: Lanes>(s: S, rows: usize, columns: usize, from: (&[f32], usize), to: (&mut [f32], usize)) {
    let (from, from_stride) = from;
    let (to, to_stride) = to;
    let lanes = S::F32_LANES;
    let whole_rows = rows - rows % lanes;
    let whole_columns = columns - columns % lanes;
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
