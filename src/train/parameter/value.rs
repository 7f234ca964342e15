//! A parameter's values, in high precision or compressed.

use std::ops::Range;
use std::sync::Arc;

use crate::device::Device;
use crate::error::{Result, error};
use crate::kernels::{compress, copy};
use crate::tensor::{CompressedTensor, DType, Operand, Shape, Tensor};

/// The values of one store.
#[derive(Clone)]
pub(super) enum Value {
    Dense(Tensor),
    /// A frozen matrix that exists only as codes and scales.
    Compressed(Arc<CompressedTensor>),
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

        let compression = |part: &Self| part.compressed().map(CompressedTensor::compression);
        let first_compression = compression(&parts[0]);
        if first_compression.is_some() && parts.iter().all(|part| compression(part) == first_compression) {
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
        }
    }

    pub fn shape(&self) -> &Shape {
        match self {
            Self::Dense(tensor) => tensor.shape(),
            Self::Compressed(matrix) => matrix.shape(),
        }
    }

    pub fn compressed(&self) -> Option<&CompressedTensor> {
        match self {
            Self::Dense(_) => None,
            Self::Compressed(matrix) => Some(matrix),
        }
    }

    /// The tensor whose address a kernel is given: the values, or the codes.
    pub fn storage(&self) -> &Tensor {
        match self {
            Self::Dense(tensor) => tensor,
            Self::Compressed(matrix) => &matrix.codes,
        }
    }

    /// Compressed values are decompressed to `dtype`, which dense ones already have.
    pub fn into_dense(self, dtype: DType) -> Result<Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Compressed(matrix) => compress::decompress(matrix.device(), &matrix, dtype),
        }
    }

    /// Compressed values stay compressed, and stand for values of `dtype`.
    pub fn into_operand(self, dtype: DType) -> Operand {
        match self {
            Self::Dense(tensor) => tensor.into(),
            Self::Compressed(matrix) => Operand::of_compressed(matrix, dtype),
        }
    }

    /// The tensor to update in place. `path` names the parameter in the error.
    pub fn dense_mut(&mut self, path: &str) -> Result<&mut Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Compressed(_) => Err(error!(State, path, "a compressed weight cannot be updated; decompress it")),
        }
    }

    /// A range of whole rows, without a copy.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        match self {
            Self::Dense(tensor) => tensor.leading_rows(rows).map(Self::Dense),
            Self::Compressed(matrix) => {
                matrix.with_rows(|field| field(matrix).leading_rows(rows.clone())).map(Self::from)
            }
        }
    }
}
