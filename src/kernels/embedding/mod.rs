//! The embedding lookup and its backward pass. Indices are `I32`; one out of range is a data error.

pub(super) mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor};

/// Fails unless `indices`, which errors call `name`, are `I32` and on `device`.
pub fn check_indices(operation: &str, name: &str, device: &Device, indices: &Tensor) -> Result<()> {
    ensure!(indices.dtype() == DType::I32, DType, operation, "{name} have dtype {}; use int32", indices.dtype());
    indices.check_device(operation, name, device)
}

/// Which rows of a sharded table this rank has. The others read as zeros, and what is added to them is dropped.
#[derive(Clone, Copy, Debug)]
pub struct TableShard {
    /// The index of the first row in this shard.
    pub first_row: usize,
    /// The number of rows in all shards.
    pub total_rows: usize,
}

impl TableShard {
    /// For a table that is not sharded.
    pub fn unsharded(table: &Tensor) -> Self {
        Self { first_row: 0, total_rows: table.shape().rows() }
    }
}

/// The rows of the matrix `table` at `indices`, as `[indices.., columns]`.
pub fn gather(device: &Device, operation: &str, table: &Tensor, shard: TableShard, indices: &Tensor) -> Result<Tensor> {
    let mut output =
        Tensor::empty(device, &[&indices.shape()[..], &[table.shape().columns()]].concat(), table.dtype())?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::gather(cpu, operation, table, shard, indices, &mut output)?,
        Backend::Cuda(cuda) => cuda::gather(cuda, table, shard, indices, &output)?,
    }
    Ok(output)
}

/// Adds each of `rows` to its row of `table`. Rows with one index are first summed in f32, in their order.
///
/// Rows whose index is `padding_index` are dropped.
pub fn scatter_add(
    device: &Device,
    operation: &str,
    table: &mut Tensor,
    shard: TableShard,
    indices: &Tensor,
    rows: &Tensor,
    padding_index: Option<usize>,
) -> Result<()> {
    let padding_row = padding_index.and_then(|index| index.checked_sub(shard.first_row));
    match device.backend() {
        Backend::Cpu(cpu) => cpu::scatter_add(cpu, operation, table, shard, indices, rows, padding_row),
        Backend::Cuda(cuda) => cuda::scatter_add(cuda, table, shard, indices, rows, padding_row),
    }
}
