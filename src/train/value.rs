//! A parameter's values, in high precision or compressed.

use std::ops::Range;
use std::sync::Arc;

use crate::device::Device;
use crate::error::{Result, error};
use crate::kernels::{compress, copy};
use crate::tensor::{CompressedTensor, DType, Operand, Shape, Tensor};

#[derive(Clone)]
pub(crate) enum Value {
    Dense(Tensor),
    Compressed(Arc<CompressedTensor>),
}

impl From<CompressedTensor> for Value {
    fn from(matrix: CompressedTensor) -> Self {
        Self::Compressed(Arc::new(matrix))
    }
}

impl Value {
    pub fn shape(&self) -> &Shape {
        match self {
            Self::Dense(tensor) => tensor.shape(),
            Self::Compressed(matrix) => matrix.shape(),
        }
    }

    pub fn compressed(&self) -> Option<&CompressedTensor> {
        if let Self::Compressed(matrix) = self { Some(matrix) } else { None }
    }

    /// What a kernel would be given.
    pub fn memory(&self) -> &Tensor {
        match self {
            Self::Dense(tensor) => tensor,
            Self::Compressed(matrix) => &matrix.codes,
        }
    }

    pub fn into_dense(self, dtype: DType) -> Result<Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Compressed(matrix) => compress::decompress(matrix.device(), &matrix, dtype),
        }
    }

    pub fn into_operand(self, dtype: DType) -> Operand {
        match self {
            Self::Dense(tensor) => tensor.into(),
            Self::Compressed(matrix) => Operand::of_compressed(matrix, dtype),
        }
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        match self {
            Self::Dense(tensor) => tensor.to_device(device).map(Self::Dense),
            Self::Compressed(matrix) => matrix.to_device(device).map(Self::from),
        }
    }

    pub fn dense_mut(&mut self, path: &str) -> Result<&mut Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Compressed(_) => Err(error!(State, path, "a compressed weight cannot be updated; decompress it")),
        }
    }

    /// A run of whole rows, without a copy.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let view = |all: &Tensor| all.leading_rows(rows.clone());
        match self {
            Self::Dense(tensor) => view(tensor).map(Self::Dense),
            Self::Compressed(matrix) => matrix.with_rows(|part| view(part(matrix))).map(Self::from),
        }
    }

    /// The rows of all `parts`. They stay compressed only if all are compressed alike.
    pub fn stack(device: &Device, parts: Vec<Self>, dtype: DType) -> Result<Self> {
        if let [only] = &parts[..] {
            return Ok(only.clone());
        }
        let first = parts[0].compressed().map(CompressedTensor::compression);
        let alike = |part: &Self| part.compressed().filter(|part| Some(part.compression()) == first).cloned();
        if let Some(matrices) = parts.iter().map(alike).collect::<Option<Vec<_>>>() {
            return compress::concatenate(&matrices).map(Self::from);
        }
        let tensors = parts.into_iter().map(|part| part.into_dense(dtype)).collect::<Result<Vec<_>>>()?;
        copy::concatenate(device, 0, &tensors.iter().collect::<Vec<_>>()).map(Self::Dense)
    }
}
