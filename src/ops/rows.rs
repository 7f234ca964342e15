//! Gathering and scattering the rows of a matrix by `I32` indices.

use crate::error::{Result, ensure};
use crate::kernels::embedding::{self, TableShard};
use crate::tensor::Tensor;

/// The rows of `table` at `indices`, with the shape `[indices.., columns]`.
pub fn gather_rows(table: &Tensor, indices: &Tensor) -> Result<Tensor> {
    ensure!(table.shape().len() == 2, Shape, "gather_rows", "the table has shape {}; use a matrix", table.shape());
    embedding::check_indices("gather_rows", "the indices", table.device(), indices)?;
    embedding::gather(table.device(), "gather_rows", table, TableShard::unsharded(table), indices)
}

/// The gradient of [`gather_rows`]'s table, which had `rows` rows.
pub fn gather_rows_backward(gradient: &Tensor, indices: &Tensor, rows: usize) -> Result<Tensor> {
    scatter_rows(gradient, indices, rows)
}

/// A matrix of `rows` rows, each the sum of the rows of `values` that `indices` sends there.
pub fn scatter_rows(values: &Tensor, indices: &Tensor, rows: usize) -> Result<Tensor> {
    const NAME: &str = "scatter_rows";
    let device = values.device();
    let columns = values.shape().columns();
    values.check_float(NAME, "the tensor of values", device)?;
    embedding::check_indices(NAME, "the indices", device, indices)?;
    values.check(NAME, "the tensor of values", device, &[&indices.shape()[..], &[columns]].concat(), values.dtype())?;
    let mut table = Tensor::zeros(device, &[rows, columns], values.dtype())?;
    let shard = TableShard::unsharded(&table);
    let padding_index = None;
    embedding::scatter_add(device, NAME, &mut table, shard, indices, values, padding_index)?;
    Ok(table)
}

/// The gradient of [`scatter_rows`]'s values.
pub fn scatter_rows_backward(gradient: &Tensor, indices: &Tensor) -> Result<Tensor> {
    gather_rows(gradient, indices)
}
