use super::Problem;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::tensor::{DType, Tensor};

/// `tensors` are the statistics, the loss, the log-sum-exp and the logits' gradient.
fn run(cuda: Cuda<'_>, kernel: &str, problem: &Problem, tensors: [Option<&Tensor>; 4]) -> Result<()> {
    // No 32-bit target equals the stand-in for none.
    let (shape, ignored) = (problem.logits.shape(), problem.ignore_index.map_or(i64::MAX, i64::from) as u64);
    Launch::warp_per_item("cross_entropy", kernel, shape.rows()).run(
        cuda,
        words![problem.logits, problem.targets, tensors.to_vec(), shape.rows(), shape.columns(), ignored, cuda],
    )
}

pub fn forward(cuda: Cuda<'_>, problem: &Problem) -> Result<[Tensor; 3]> {
    let (shape, floats) = (problem.logits.shape(), |shape: &[usize]| Tensor::empty(cuda.device, shape, DType::F32));
    let (loss, log_sum_exp, statistics) =
        (floats(shape.leading())?, floats(shape.leading())?, floats(&[shape.rows(), 2])?);
    run(cuda, "forward", problem, [Some(&statistics), Some(&loss), Some(&log_sum_exp), None])?;
    Ok([loss, log_sum_exp, statistics])
}

pub fn backward(
    cuda: Cuda<'_>,
    problem: &Problem,
    statistics: &Tensor,
    loss: &Tensor,
    log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    let gradient = Tensor::empty(cuda.device, problem.logits.shape(), problem.logits.dtype())?;
    run(cuda, "backward", problem, [Some(statistics), Some(loss), log_sum_exp, Some(&gradient)]).map(|()| gradient)
}
