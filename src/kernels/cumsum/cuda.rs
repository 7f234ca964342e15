//! Launches `cuda/cumsum.cu` on the rows of a matrix.

use super::Start;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::kernel_argument;
use crate::tensor::Tensor;

kernel_argument! {
    struct CumulativeSum {
        input: Array,
        output: Array,
        columns: usize,
        is_reversed: bool,
    }
}

pub fn cumsum(cuda: Cuda<'_>, input: &Tensor, start: Start) -> Result<Tensor> {
    let columns = input.shape().columns();
    let output = Tensor::empty(cuda.device, input.shape(), input.dtype())?;
    let arguments =
        CumulativeSum { input: input.into(), output: Array::from(&output), columns, is_reversed: start == Start::Last };
    cuda.launch(Launch::block_per_row("cumsum", "cumsum", input.shape().rows(), columns), &arguments)?;
    Ok(output)
}
