use super::Problem;
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::tensor::Tensor;

/// `tensors` are the statistics, the loss, the log-sum-exp, and the logits' gradient or the runs' statistics.
fn arguments(cuda: Cuda<'_>, problem: &Problem, tensors: [Option<&Tensor>; 4], runs: usize) -> Vec<u64> {
    // No 32-bit target equals the stand-in for none.
    let shape = problem.logits.shape();
    let ignored = problem.ignore_index.map_or(i64::MAX, i64::from) as u64;
    let sizes = vec![shape.rows(), shape.columns(), problem.first_class, problem.classes, runs];
    words![problem.logits, problem.targets, tensors.to_vec(), sizes, ignored, cuda]
}

fn run(cuda: Cuda<'_>, kernel: &str, problem: &Problem, tensors: [Option<&Tensor>; 4]) -> Result<()> {
    Launch::warp_per_item("cross_entropy", kernel, problem.logits.shape().rows())
        .run(cuda, arguments(cuda, problem, tensors, 0))
}

pub fn forward(cuda: Cuda<'_>, problem: &Problem) -> Result<[Tensor; 3]> {
    let [loss, log_sum_exp, statistics] = problem.results(cuda.device)?;
    run(cuda, "forward", problem, [Some(&statistics), Some(&loss), Some(&log_sum_exp), None])?;
    Ok([loss, log_sum_exp, statistics])
}

pub fn merge(cuda: Cuda<'_>, problem: &Problem, of_runs: &Tensor, runs: usize) -> Result<[Tensor; 3]> {
    let [loss, log_sum_exp, statistics] = problem.results(cuda.device)?;
    let arguments = arguments(cuda, problem, [&statistics, &loss, &log_sum_exp, of_runs].map(Some), runs);
    Launch::new("cross_entropy", "merge", problem.logits.shape().rows().div_ceil(256)).run(cuda, arguments)?;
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
