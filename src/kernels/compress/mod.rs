//! Making and reading [`CompressedTensor`]s. The host makes them, so every device gets the same bits.

mod block_scaled;
pub(super) mod blocks;
mod cpu;
mod cuda;
mod q4_search;

pub use self::block_scaled::{UnpackedMatrix, first_invalid_row};
pub use self::cpu::Position;
use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::{copy, embedding};
use crate::tensor::{CompressedTensor, Compression, DType, Tensor, TensorScales};

/// What a compression takes from more rows than it is given at once.
#[derive(Default)]
pub struct WholeMatrix<'a> {
    /// What a centred compression subtracts from every row, on the host.
    pub center: Option<Tensor>,
    /// The largest magnitude without that centre, from which NVFP4 takes its tensor scale.
    pub amax: f32,
    /// In q4, the weight of each column's squared error. It covers the columns of the unsharded matrix.
    pub importance: Option<&'a [f32]>,
}

impl WholeMatrix<'_> {
    /// What `compression` needs to know of `values`. A centred one takes their mean row, unless it is given a `center`.
    pub fn measure(compression: Compression, values: &Tensor, center: Option<&Tensor>) -> Result<Self> {
        let host = values.device().host()?;
        let all_rows = || std::iter::once(Ok(values.clone()));
        let center = match center {
            _ if !compression.centered => None,
            Some(center) => Some(center.to_device(&host)?),
            None => Some(mean_row(&host, values.shape().columns(), all_rows())?),
        };
        let amax = tensor_amax(compression, center.as_ref(), all_rows())?;
        Ok(Self { center, amax, importance: None })
    }
}

/// Compresses a matrix, or a shard of one whose first element is at `origin`.
pub fn compress(
    operation: &str,
    input: &Tensor,
    compression: Compression,
    origin: Position,
    whole: &WholeMatrix<'_>,
) -> Result<CompressedTensor> {
    compression.check(operation)?;
    let host = input.device().host()?;
    let Backend::Cpu(cpu) = host.backend() else { unreachable!("the host is a CPU") };
    cpu::compress(cpu, operation, &input.to_device(&host)?, compression, origin, whole)?.to_device(input.device())
}

/// The largest finite magnitude of all rows of `blocks`, less any `center`. It reads nothing unless `compression` has a
/// tensor scale.
pub fn tensor_amax(
    compression: Compression,
    center: Option<&Tensor>,
    blocks: impl Iterator<Item = Result<Tensor>>,
) -> Result<f32> {
    let mut amax = 0f32;
    if compression.scale_dtype != DType::E4M3 {
        return Ok(amax);
    }
    let center = center.map_or(&[0.0][..], Tensor::host);
    for block in blocks {
        let magnitudes =
            block?.to_f32()?.into_iter().zip(center.iter().cycle()).map(|(value, mean)| (value - mean).abs());
        amax = magnitudes.filter(|magnitude| magnitude.is_finite()).fold(amax, f32::max);
    }
    Ok(amax)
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
    let device = parts[0].device();
    let mut joined = parts[0].with_rows(|select_tensor| {
        let tensors: Vec<_> = parts.iter().map(select_tensor).collect();
        copy::concatenate(device, 0, &tensors)
    })?;
    if joined.tensor_scales.is_some() {
        let by_row = parts.iter().flat_map(|part| (0..part.shape[0]).map(|row| part.tensor_scale(row)));
        joined.tensor_scales = Some(TensorScales::of_rows(by_row).to_device(device)?);
    }
    Ok(joined)
}

/// The decompressed rows at `indices`, as `[indices.., columns]`.
pub fn gather(
    device: &Device,
    operation: &str,
    table: &CompressedTensor,
    indices: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    if table.tensor_scales.as_ref().is_some_and(|scales| scales.count() > 1) {
        // Gathered codes would lose their rows' tensor scales. Only a table that is tied to a fused weight has several.
        let table = decompress(device, table, dtype)?;
        return embedding::gather(device, operation, &table, embedding::TableShard::unsharded(&table), indices);
    }
    let rows = table.with_rows(|select_tensor| {
        let tensor = select_tensor(table);
        embedding::gather(device, operation, tensor, embedding::TableShard::unsharded(tensor), indices)
    })?;
    decompress(device, &rows, dtype)?.reshape(&[&indices.shape()[..], &table.shape[1..]].concat())
}
