use std::ops::Range;

use super::Reduction;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{MAX_GRID_STRIDE_BLOCKS, padded, words};
use crate::tensor::{DType, Tensor};

pub fn sum_axis(cuda: Cuda<'_>, input: &Tensor, axis: usize, factor: f32, dtype: DType) -> Result<Tensor> {
    let (outer, inner) = input.shape().around(axis);
    let output = Tensor::empty(cuda.device, &[outer, inner], dtype)?;
    Launch::new("reduce", "sum_axis", outer * inner.div_ceil(32))
        .run(cuda, words![input, output, input.shape()[axis], inner, factor])
        .map(|()| output)
}

pub fn across(
    cuda: Cuda<'_>,
    reduction: Reduction,
    inputs: &[&Tensor],
    period: usize,
    run: Range<usize>,
    output: &Tensor,
) -> Result<()> {
    const MOST_INPUTS: usize = 8;
    let periods = output.shape().elements() / run.len().max(1);
    let launches = inputs.len().div_ceil(MOST_INPUTS);
    let so_far = (launches > 1).then(|| Tensor::empty(cuda.device, output.shape(), DType::F32)).transpose()?;
    inputs.chunks(MOST_INPUTS).enumerate().try_for_each(|(index, inputs)| {
        let from = so_far.as_ref().filter(|_| index > 0);
        let to = so_far.as_ref().filter(|_| index + 1 < launches);
        let sizes = words![periods, period, run.start, run.len(), reduction == Reduction::Max, inputs.len()];
        Launch::grid_stride("reduce", "across", periods * run.len().div_ceil(4))
            .run(cuda, words![from, to.unwrap_or(output), sizes, padded(words![inputs.to_vec()], 2 * MOST_INPUTS)])
    })
}

pub fn euclidean_norm(cuda: Cuda<'_>, inputs: &[Tensor]) -> Result<Tensor> {
    // An f64 for each block.
    let totals = Tensor::zeros(cuda.device, &[MAX_GRID_STRIDE_BLOCKS, 2], DType::I32)?;
    let norm = Tensor::empty(cuda.device, &[], DType::F32)?;
    for input in inputs {
        let elements = input.shape().elements();
        Launch::grid_stride("reduce", "add_squares", elements.div_ceil(4))
            .run(cuda, words![input, totals, elements])?;
    }
    Launch::new("reduce", "root_of_sum", 1).run(cuda, words![totals, norm, MAX_GRID_STRIDE_BLOCKS]).map(|()| norm)
}

pub fn clipping_factor(cuda: Cuda<'_>, norm: &Tensor, limit: f32) -> Result<Tensor> {
    let factor = Tensor::empty(cuda.device, &[], DType::F32)?;
    Launch::one_thread("reduce", "clipping_factor").run(cuda, words![norm, factor, limit]).map(|()| factor)
}
