use super::Problem;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cuda::{emit_with, over_tiles};
use crate::tensor::{DType, Tensor};

fn arguments(
    cuda: Cuda<'_>,
    problem: &Problem,
    statistics: &Tensor,
    loss: &Tensor,
    log_sum_exp: Option<&Tensor>,
) -> Vec<u64> {
    // No 32-bit target equals the stand-in for none.
    let ignored = problem.ignore_index.map_or(i64::MAX, i64::from) as u64;
    words![problem.logits, problem.targets, statistics, loss, log_sum_exp, ignored, cuda]
}

pub fn forward(cuda: Cuda<'_>, problem: &Problem) -> Result<[Tensor; 3]> {
    let (shape, floats) = (problem.logits.shape(), |shape: &[usize]| Tensor::empty(cuda.device, shape, DType::F32));
    let (loss, log_sum_exp, statistics) =
        (floats(shape.leading())?, floats(shape.leading())?, floats(&[shape.rows(), 2])?);
    let (launch, nothing) = (
        Launch::warp_per_item("cross_entropy", "forward", shape.rows()),
        Emit { dense: false, ..Emit::dense(DType::F32) },
    );
    emit_with(cuda, launch, shape, &nothing, arguments(cuda, problem, &statistics, &loss, Some(&log_sum_exp)))?;
    Ok([loss, log_sum_exp, statistics])
}

pub fn backward(
    cuda: Cuda<'_>,
    problem: &Problem,
    statistics: &Tensor,
    loss: &Tensor,
    log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    let (shape, arguments) = (problem.logits.shape(), arguments(cuda, problem, statistics, loss, log_sum_exp));
    emit_with(
        cuda,
        over_tiles("cross_entropy", "backward", shape),
        shape,
        &Emit::dense(problem.logits.dtype()),
        arguments,
    )?
    .into_dense()
}
