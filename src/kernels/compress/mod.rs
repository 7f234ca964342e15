//! Making and reading [`CompressedTensor`]s. The host makes them, so every device gets the same bits.

pub(super) mod blocks;
mod cpu;
pub(super) mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::{copy, embedding};
use crate::tensor::{CompressedTensor, Compression, DType, Tensor};

/// Compresses a matrix whose first element is at `corner`, as row and column, of a larger one.
///
/// If it is to be centred, that is on `center`, or else on its own mean.
pub fn compress(
    operation: &str,
    input: &Tensor,
    compression: Compression,
    corner: [usize; 2],
    center: Option<&Tensor>,
) -> Result<CompressedTensor> {
    compression.check(operation)?;
    let host = input.device().host()?;
    let Backend::Cpu(cpu) = host.backend() else { unreachable!("the host is a CPU") };
    let values = input.to_device(&host)?;
    let center = compression.centered.then(|| match center {
        Some(center) => center.to_device(&host),
        None => mean_row(&host, values.shape().columns(), std::iter::once(Ok(values.clone()))),
    });
    cpu::compress(cpu, operation, &values, compression, corner, center.transpose()?)?.to_device(input.device())
}

/// The mean of all rows of `blocks`, in f32. It has the same bits however they are cut, and passes over bad values.
pub fn mean_row(host: &Device, columns: usize, blocks: impl Iterator<Item = Result<Tensor>>) -> Result<Tensor> {
    let mut sums = vec![0.0f64; columns];
    let mut rows = 0;
    for block in blocks {
        for row in block?.to_f32()?.chunks(columns.max(1)) {
            sums.iter_mut()
                .zip(row)
                .for_each(|(sum, &value)| *sum += if value.is_finite() { value.into() } else { 0.0 });
            rows += 1;
        }
    }
    Tensor::from_slice(host, &[columns], &sums.iter().map(|sum| (sum / rows.max(1) as f64) as f32).collect::<Vec<_>>())
}

/// The values, in the floating-point type `dtype`.
pub fn decompress(device: &Device, input: &CompressedTensor, dtype: DType) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::decompress(cpu, input, dtype),
        Backend::Cuda(cuda) => cuda::decompress(cuda, input, dtype),
    }
}

/// The rows of `parts`, which are compressed alike and share any centre, one after another.
pub fn concatenate(parts: &[CompressedTensor]) -> Result<CompressedTensor> {
    match parts {
        [only] => Ok(only.clone()),
        _ => parts[0]
            .with_rows(|part| copy::concatenate(parts[0].device(), 0, &parts.iter().map(part).collect::<Vec<_>>())),
    }
}

/// The values of the rows at `indices`, in the shape of those.
pub fn gather(
    device: &Device,
    operation: &str,
    table: &CompressedTensor,
    indices: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    let rows = table.with_rows(|part| {
        embedding::gather(device, operation, part(table), embedding::Held::whole(part(table)), indices)
    })?;
    decompress(device, &rows, dtype)?.reshape(&[&indices.shape()[..], &table.shape[1..]].concat())
}
