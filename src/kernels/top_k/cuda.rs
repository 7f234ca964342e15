//! Launches `cuda/top_k.cu` on the rows of a matrix.

use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::kernel_argument;
use crate::tensor::{DType, Tensor};

kernel_argument! {
    struct TopKColumns {
        input: Array,
        keys: Array,
        output: Array,
        columns: usize,
        k: usize,
        column_bits: u32,
        value_bits: u32,
    }
}

pub fn columns(cuda: Cuda<'_>, input: &Tensor, output: &Tensor) -> Result<()> {
    const SIGN_AND_EXPONENT_BITS: u32 = 9;
    let rows = input.shape().rows();
    let columns = input.shape().columns();
    let k = output.shape().columns();
    let mantissa_bits = match input.dtype() {
        DType::BF16 => 7,
        DType::F16 => 10,
        _ => 23,
    };
    // A u64 for each result, which no `DType` stands for.
    let keys = Tensor::empty(cuda.device, &[rows, k, 2], DType::I32)?;
    let arguments = TopKColumns {
        input: input.into(),
        keys: Array::from(&keys),
        output: output.into(),
        columns,
        k,
        column_bits: columns.next_power_of_two().ilog2(),
        value_bits: SIGN_AND_EXPONENT_BITS + mantissa_bits,
    };
    cuda.launch(Launch::block_per_row("top_k", "top_k", rows, columns), &arguments)
}
