//! Launches `cuda/softmax.cu` on the rows of a matrix.

use super::SoftmaxOutput;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::kernel_argument;
use crate::tensor::Tensor;

kernel_argument! {
    struct SoftmaxForward {
        input: Array,
        output: Array,
        columns: usize,
        is_logarithmic: bool,
    }

    struct SoftmaxBackward {
        output: Array,
        grad_output: Array,
        grad_input: Array,
        columns: usize,
        is_logarithmic: bool,
    }
}

pub fn forward(cuda: Cuda<'_>, kind: SoftmaxOutput, input: &Tensor) -> Result<Tensor> {
    let shape = input.shape();
    let output = Tensor::empty(cuda.device, shape, input.dtype())?;
    let arguments = SoftmaxForward {
        input: input.into(),
        output: Array::from(&output),
        columns: shape.columns(),
        is_logarithmic: kind == SoftmaxOutput::LogProbabilities,
    };
    cuda.launch(Launch::block_per_row("softmax", "softmax", shape.rows(), shape.columns()), &arguments)?;
    Ok(output)
}

pub fn backward(cuda: Cuda<'_>, kind: SoftmaxOutput, output: &Tensor, grad_output: &Tensor) -> Result<Tensor> {
    let shape = output.shape();
    let grad_input = Tensor::empty(cuda.device, shape, output.dtype())?;
    let arguments = SoftmaxBackward {
        output: output.into(),
        grad_output: grad_output.into(),
        grad_input: Array::from(&grad_input),
        columns: shape.columns(),
        is_logarithmic: kind == SoftmaxOutput::LogProbabilities,
    };
    cuda.launch(Launch::block_per_row("softmax", "softmax_backward", shape.rows(), shape.columns()), &arguments)?;
    Ok(grad_input)
}
