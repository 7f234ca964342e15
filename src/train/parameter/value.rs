//! A parameter's values, in high precision or compressed.

use std::ops::Range;
use std::sync::Arc;

use super::borrowed::Borrowed;
use super::streamed::Streamed;
use crate::device::Device;
use crate::error::{Result, error};
use crate::kernels::{compress, copy};
use crate::tensor::{CompressedTensor, Compression, DType, Offload, Offloaded, Operand, Shape, Tensor};

/// What errors call borrowed values whose path is not at hand.
const BORROWED: &str = "a borrowed parameter";

/// The values of one store.
#[derive(Clone)]
pub(super) enum Value {
    Dense(Tensor),
    /// A frozen matrix that exists only as codes and scales.
    Compressed(Arc<CompressedTensor>),
    /// A matrix that is read from its file for each use.
    Streamed(Streamed),
    /// Values that another library owns, if there are any at present.
    Borrowed(Borrowed),
    /// Dense or compressed values in host memory.
    Offloaded(OffloadedValue),
}

#[derive(Clone)]
pub(super) struct OffloadedValue {
    shape: Shape,
    compression: Option<Compression>,
    compressed_bytes: Option<usize>,
    value: Offloaded<Value>,
}

/// The values that a parameter starts with. Code outside this folder can make one, but cannot read it.
pub(crate) struct InitialValue(pub(super) Value);

impl From<Tensor> for InitialValue {
    fn from(tensor: Tensor) -> Self {
        Self(Value::Dense(tensor))
    }
}

impl From<CompressedTensor> for InitialValue {
    fn from(matrix: CompressedTensor) -> Self {
        Self(matrix.into())
    }
}

impl InitialValue {
    /// Concatenates the rows of `parts`. They stay compressed only if all have the same compression.
    pub fn concatenate(device: &Device, parts: Vec<Self>, dtype: DType) -> Result<Self> {
        let values = parts.into_iter().map(|Self(value)| value).collect();
        Value::concatenate(device, values, dtype).map(Self)
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let Self(value) = self;
        value.to_device(device).map(Self)
    }
}

impl From<CompressedTensor> for Value {
    fn from(matrix: CompressedTensor) -> Self {
        Self::Compressed(Arc::new(matrix))
    }
}

impl Value {
    /// Concatenates the rows of `parts`. They stay compressed only if all have the same compression.
    pub fn concatenate(device: &Device, parts: Vec<Self>, dtype: DType) -> Result<Self> {
        if let [only] = &parts[..] {
            return Ok(only.clone());
        }
        if matches!(parts[0], Self::Streamed(_)) {
            return Streamed::concatenate(device, parts, dtype).map(Self::Streamed);
        }

        if parts[0].is_borrowed() {
            return Borrowed::concatenate(&parts).map(Self::Borrowed);
        }

        let first_compression = parts[0].compression();
        if first_compression.is_some() && parts.iter().all(|part| part.compression() == first_compression) {
            let matrices: Vec<_> = parts.iter().filter_map(Self::compressed).cloned().collect();
            return compress::concatenate(&matrices).map(Self::from);
        }

        let tensors = parts.into_iter().map(|part| part.into_dense(dtype)).collect::<Result<Vec<_>>>()?;
        copy::concatenate(device, 0, &tensors.iter().collect::<Vec<_>>()).map(Self::Dense)
    }

    fn to_device(&self, device: &Device) -> Result<Self> {
        match self {
            Self::Dense(tensor) => tensor.to_device(device).map(Self::Dense),
            Self::Compressed(matrix) => matrix.to_device(device).map(Self::from),
            Self::Streamed(_) | Self::Offloaded(_) => self.clone().in_memory()?.to_device(device),
            Self::Borrowed(values) => values.joined(BORROWED)?.to_device(device).map(Self::Dense),
        }
    }

    /// Brings the values to the device if they are streamed or offloaded.
    pub fn in_memory(self) -> Result<Self> {
        match self {
            Self::Streamed(matrix) => matrix.read(),
            Self::Offloaded(offloaded) => offloaded.value.load(),
            held => Ok(held),
        }
    }

    /// Starts to move dense or compressed values to the host.
    pub fn offloaded(self, offload: &Offload) -> Result<Self> {
        let visit_tensors = |value: &mut Self, visit: &mut dyn FnMut(&mut Tensor)| match value {
            Self::Dense(tensor) => visit(tensor),
            Self::Compressed(matrix) => {
                let CompressedTensor { codes, scales, .. } = Arc::make_mut(matrix);
                visit(codes);
                visit(scales);
            }
            Self::Streamed(_) | Self::Borrowed(_) | Self::Offloaded(_) => {}
        };
        Ok(Self::Offloaded(OffloadedValue {
            shape: *self.shape(),
            compression: self.compression(),
            compressed_bytes: self.compressed_bytes(),
            value: offload.store(self, visit_tensors)?,
        }))
    }

    /// Starts the copy that [`Self::in_memory`] will wait for, if the values are offloaded.
    pub fn prefetched(mut self) -> Result<Self> {
        if let Self::Offloaded(offloaded) = &mut self {
            offloaded.value.prefetch()?;
        }
        Ok(self)
    }

    pub fn compression(&self) -> Option<Compression> {
        match self {
            Self::Offloaded(offloaded) => offloaded.compression,
            held => held.compressed().map(CompressedTensor::compression),
        }
    }

    /// The memory of the codes and scales, if the values are compressed.
    pub fn compressed_bytes(&self) -> Option<usize> {
        match self {
            Self::Offloaded(offloaded) => offloaded.compressed_bytes,
            held => held.compressed().map(CompressedTensor::byte_len),
        }
    }

    pub fn shape(&self) -> &Shape {
        match self {
            Self::Dense(tensor) => tensor.shape(),
            Self::Compressed(matrix) => matrix.shape(),
            Self::Streamed(matrix) => &matrix.shape,
            Self::Borrowed(values) => &values.shape,
            Self::Offloaded(offloaded) => &offloaded.shape,
        }
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(self, Self::Borrowed(_))
    }

    pub fn compressed(&self) -> Option<&CompressedTensor> {
        match self {
            Self::Dense(_) | Self::Streamed(_) | Self::Borrowed(_) | Self::Offloaded(_) => None,
            Self::Compressed(matrix) => Some(matrix),
        }
    }

    /// The address that a kernel is given: that of the values, or of the codes. It is zero if none lasts.
    pub fn address(&self) -> u64 {
        match self {
            Self::Dense(tensor) => tensor.address(),
            Self::Compressed(matrix) => matrix.codes.address(),
            Self::Streamed(_) | Self::Offloaded(_) => 0,
            Self::Borrowed(values) => values.address(),
        }
    }

    /// Compressed values are decompressed to `dtype`, which dense ones already have.
    pub fn into_dense(self, dtype: DType) -> Result<Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Compressed(matrix) => compress::decompress(matrix.device(), &matrix, dtype),
            Self::Streamed(_) | Self::Offloaded(_) => self.in_memory()?.into_dense(dtype),
            Self::Borrowed(values) => values.joined(BORROWED),
        }
    }

    /// Compressed values stay compressed, and stand for values of `dtype`.
    pub fn into_operand(self, dtype: DType) -> Result<Operand> {
        match self {
            Self::Dense(tensor) => Ok(tensor.into()),
            Self::Compressed(matrix) => Ok(Operand::of_compressed(matrix, dtype)),
            Self::Streamed(_) | Self::Offloaded(_) => self.in_memory()?.into_operand(dtype),
            Self::Borrowed(values) => Ok(values.joined(BORROWED)?.into()),
        }
    }

    /// The tensor to update in place. `path` names the parameter in the error.
    pub fn dense_mut(&mut self, path: &str) -> Result<&mut Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Compressed(_) => Err(error!(State, path, "a compressed weight cannot be updated; decompress it")),
            Self::Streamed(_) | Self::Offloaded(_) => Err(error!(State, path, "the weight is not on its device")),
            Self::Borrowed(_) => {
                Err(error!(State, path, "the values are borrowed, so only their owner can write them"))
            }
        }
    }

    /// A range of whole rows, without a copy.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        match self {
            Self::Dense(tensor) => tensor.leading_rows(rows).map(Self::Dense),
            Self::Compressed(matrix) => matrix.rows(rows).map(Self::from),
            Self::Streamed(_) | Self::Offloaded(_) => self.clone().in_memory()?.rows(rows),
            Self::Borrowed(values) => values.joined(BORROWED)?.leading_rows(rows).map(Self::Dense),
        }
    }
}
