//! Launches `cuda/take_along_axis.cu`.

use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{Array, Fault};
use crate::kernels::cuda::kernel_argument;
use crate::tensor::{DType, Tensor};

kernel_argument! {
    struct AxisIndices {
        indices: Array,
        count: usize,
        length: usize,
        inner: usize,
        fault: Fault,
    }

    struct TakeAlongAxis {
        input: Array,
        lookup: AxisIndices,
        output: Array,
        elements: usize,
        element_bytes: usize,
    }

    struct AddAlongAxis {
        terms: Array,
        lookup: AxisIndices,
        keys: Array,
        sums: Array,
    }
}

impl AxisIndices {
    fn new(cuda: Cuda<'_>, indices: &Tensor, axis: usize, length: usize) -> Self {
        let shape = indices.shape();
        Self { indices: indices.into(), count: shape[axis], length, inner: shape.inner_size(axis), fault: cuda.into() }
    }
}

pub fn take(cuda: Cuda<'_>, input: &Tensor, indices: &Tensor, axis: usize, output: &Tensor) -> Result<()> {
    let elements = indices.shape().elements();
    let arguments = TakeAlongAxis {
        input: input.into(),
        lookup: AxisIndices::new(cuda, indices, axis, input.shape()[axis]),
        output: output.into(),
        elements,
        element_bytes: input.dtype().size(),
    };
    cuda.launch(Launch::grid_stride("take_along_axis", "take_along_axis", elements), &arguments)
}

pub fn add(cuda: Cuda<'_>, terms: &Tensor, indices: &Tensor, axis: usize, length: usize) -> Result<Tensor> {
    let elements = indices.shape().elements();
    let lookup = AxisIndices::new(cuda, indices, axis, length);
    let sums = Tensor::zeros(cuda.device, &terms.shape().with(axis, length)?, terms.dtype())?;
    // A u64 for each term, which no `DType` stands for.
    let keys = Tensor::empty(cuda.device, &[elements, 2], DType::I32)?;
    let arguments = AddAlongAxis { terms: terms.into(), lookup, keys: Array::from(&keys), sums: Array::from(&sums) };
    let launch = Launch::block_per_row("take_along_axis", "add_along_axis", elements / lookup.count, lookup.count);
    cuda.launch(launch, &arguments)?;
    Ok(sums)
}
