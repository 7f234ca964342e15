//! Making and reading [`CompressedTensor`]s. The host makes them, so every device gets the same bits.

pub(super) mod blocks;
mod cpu;
mod cuda;
mod q4_search;

pub use self::cpu::Position;
use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::{copy, embedding};
use crate::tensor::{CompressedTensor, Compression, DType, Tensor};

/// Compresses a matrix, or a shard of one whose first element is at `origin`.
///
/// A centred compression first subtracts `center` from every row. Without one, it subtracts the input's mean row.
pub fn compress(
    operation: &str,
    input: &Tensor,
    compression: Compression,
    origin: Position,
    center: Option<&Tensor>,
) -> Result<CompressedTensor> {
    compress_by_importance(operation, input, compression, origin, center, None)
}

/// Like [`compress`]. In q4, the squared error of each column of the unsharded matrix is weighted by its `importance`.
pub fn compress_by_importance(
    operation: &str,
    input: &Tensor,
    compression: Compression,
    origin: Position,
    center: Option<&Tensor>,
    importance: Option<&[f32]>,
) -> Result<CompressedTensor> {
    compression.check(operation)?;
    let host = input.device().host()?;
    let Backend::Cpu(cpu) = host.backend() else { unreachable!("the host is a CPU") };
    let values = input.to_device(&host)?;
    let center = match center {
        _ if !compression.centered => None,
        Some(center) => Some(center.to_device(&host)?),
        None => Some(mean_row(&host, values.shape().columns(), std::iter::once(Ok(values.clone())))?),
    };
    cpu::compress(cpu, operation, &values, compression, origin, center, importance)?.to_device(input.device())
}

/// The mean of all rows of `blocks`, in f32, with the same bits however the rows are divided into blocks.
///
/// Values that are not finite count as zero.
pub fn mean_row(host: &Device, columns: usize, blocks: impl Iterator<Item = Result<Tensor>>) -> Result<Tensor> {
    let mut sums = vec![0.0f64; columns];
    let mut rows = 0;
    for block in blocks {
        for row in block?.to_f32()?.chunks(columns.max(1)) {
            for (sum, &value) in sums.iter_mut().zip(row) {
                *sum += if value.is_finite() { value.into() } else { 0.0 };
            }
            rows += 1;
        }
    }
    let means: Vec<_> = sums.iter().map(|sum| (sum / rows.max(1) as f64) as f32).collect();
    Tensor::from_slice(host, &[columns], &means)
}

/// The values, in the floating-point type `dtype`.
pub fn decompress(device: &Device, input: &CompressedTensor, dtype: DType) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::decompress(cpu, input, dtype),
        Backend::Cuda(cuda) => cuda::decompress(cuda, input, dtype),
    }
}

/// Concatenates the rows of `parts`, which must have the same compression and the same centre.
pub fn concatenate(parts: &[CompressedTensor]) -> Result<CompressedTensor> {
    if let [only] = parts {
        return Ok(only.clone());
    }
    parts[0].with_rows(|select_tensor| {
        let tensors: Vec<_> = parts.iter().map(select_tensor).collect();
        copy::concatenate(parts[0].device(), 0, &tensors)
    })
}

/// The decompressed rows at `indices`, as `[indices.., columns]`.
pub fn gather(
    device: &Device,
    operation: &str,
    table: &CompressedTensor,
    indices: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    let rows = table.with_rows(|select_tensor| {
        let tensor = select_tensor(table);
        embedding::gather(device, operation, tensor, embedding::TableShard::unsharded(tensor), indices)
    })?;
    decompress(device, &rows, dtype)?.reshape(&[&indices.shape()[..], &table.shape[1..]].concat())
}
