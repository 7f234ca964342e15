//! Running a kernel that works on rows along any axis, so that every axis gives the same bits.

use super::copy;
use crate::error::Result;
use crate::tensor::Tensor;

/// Calls `kernel` with `inputs` as matrices whose rows lie along `axis`, and turns its result back.
///
/// The inputs agree in their other axes. The result has the same rows, of any length.
pub fn along_axis<const N: usize>(
    axis: usize,
    inputs: [&Tensor; N],
    kernel: impl FnOnce(&[Tensor; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    let shape = inputs[0].shape();
    let outer = shape.outer_size(axis);
    let inner = shape.inner_size(axis);
    let mut matrices = inputs.map(Tensor::clone);
    for matrix in &mut matrices {
        let length = matrix.shape()[axis];
        *matrix = transpose_each(matrix, outer, length, inner)?.reshape(&[outer * inner, length])?;
    }
    let result = kernel(&matrices)?;
    let length = result.shape().columns();
    transpose_each(&result, outer, inner, length)?.reshape(&shape.with(axis, length)?)
}

/// The elements of `count` matrices of `[rows, columns]`, in the order of their transposes.
fn transpose_each(matrices: &Tensor, count: usize, rows: usize, columns: usize) -> Result<Tensor> {
    if rows == 1 || columns == 1 {
        return Ok(matrices.clone());
    }
    copy::swap_axes(matrices.device(), &matrices.reshape(&[count, rows, columns])?, 1, 2)
}
