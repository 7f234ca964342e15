//! Making and reading [`CompressedTensor`]s. The host makes them, so every device gets the same bits.

pub(super) mod blocks;
mod cpu;
pub(super) mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::{copy, embedding};
use crate::tensor::{CompressedTensor, Compression, DType, Tensor};

/// Compresses a matrix whose first element is at `corner`, as row and column, of a larger one.
pub fn compress(
    operation: &str,
    input: &Tensor,
    compression: Compression,
    corner: [usize; 2],
) -> Result<CompressedTensor> {
    compression.check(operation)?;
    let host = input.device().host()?;
    let Backend::Cpu(cpu) = host.backend() else { unreachable!("the host is a CPU") };
    cpu::compress(cpu, operation, &input.to_device(&host)?, compression, corner)?.to_device(input.device())
}

/// The values, in the floating-point type `dtype`.
pub fn decompress(device: &Device, input: &CompressedTensor, dtype: DType) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::decompress(cpu, input, dtype),
        Backend::Cuda(cuda) => cuda::decompress(cuda, input, dtype),
    }
}

/// The rows of `parts`, which are compressed alike, one after another.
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
    let rows = table.with_rows(|part| embedding::gather(device, operation, part(table), indices))?;
    decompress(device, &rows, dtype)?.reshape(&[&indices.shape()[..], &table.shape[1..]].concat())
}
