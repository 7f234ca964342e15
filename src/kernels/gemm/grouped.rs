//! The products of many linears at once. Each takes a group of the input's rows, and their weights lie one after another.
//!
//! A GPU runs all in one launch. A CPU takes them in turn, each on all its threads.

use super::{Epilogue, Problem, Product, cpu, cuda};
use crate::device::{Backend, Device};
use crate::error::{Result, ensure};
use crate::kernels::compress;
use crate::kernels::groups::{Groups, Run};
use crate::tensor::{Operand, Tensor, Window};

/// [`Product::Forward`] or [`Product::InputGradient`] on matrices. The biases too lie one after another.
pub fn gemm(
    device: &Device,
    product: Product,
    [left, weights]: [&Operand; 2],
    groups: &Groups,
    biases: Option<&Tensor>,
) -> Result<Tensor> {
    let problem = Problem::stacked(product, left, weights, groups.count())?;
    let height = weights.shape.rows() / groups.count();
    let mut output = Tensor::empty(device, &[problem.rows, problem.columns], left.dtype)?;
    match (device.backend(), &weights.compressed) {
        (Backend::Cuda(_), Some(weights)) => {
            ensure!(
                left.quantized.is_none(),
                Config,
                "gemm",
                "on a GPU, compressed experts cannot run under an FP8 recipe"
            );
            return gemm(
                device,
                product,
                [left, &compress::decompress(device, weights, left.dtype)?.into()],
                groups,
                biases,
            );
        }
        (Backend::Cuda(cuda), None) => cuda::grouped(cuda, problem, groups, biases, &output, false)?,
        (Backend::Cpu(cpu), _) => {
            for run in groups.runs()?.into_iter().filter(|run| !run.rows.is_empty()) {
                let rows = run.index * height..(run.index + 1) * height;
                let bias = biases.map(|all| all.leading_rows(rows.clone())).transpose()?;
                let left = run.of(left)?;
                let weight = Run { rows, ..run }.of(weights)?;
                let window = Window {
                    tensor: &mut output,
                    elements: run.rows.start * problem.columns..run.rows.end * problem.columns,
                };
                let epilogue = Epilogue { bias: bias.as_ref(), ..Default::default() };
                cpu::gemm(cpu, Problem::new(product, &left, &weight)?, epilogue, window, false)?;
            }
        }
    }
    Ok(output)
}

/// Each group's [`Product::WeightGradient`], one after another, written to `output` or added to it.
pub fn weight_gradient(
    device: &Device,
    [gradient, input]: [&Operand; 2],
    groups: &Groups,
    output: &mut Tensor,
    accumulate: bool,
) -> Result<()> {
    let problem = Problem::new(Product::WeightGradient, gradient, input)?;
    let size = problem.rows * problem.columns;
    assert_eq!(output.shape().elements(), groups.count() * size);
    match device.backend() {
        Backend::Cuda(cuda) => {
            cuda::grouped(cuda, problem, groups, None, &output.whole_window().writable()?, accumulate)
        }
        Backend::Cpu(cpu) => groups.runs()?.into_iter().try_for_each(|run| {
            let gradient = run.of(gradient)?;
            let input = run.of(input)?;
            let elements = run.index * size..(run.index + 1) * size;
            let problem = Problem::new(Product::WeightGradient, &gradient, &input)?;
            cpu::gemm(cpu, problem, Epilogue::default(), Window { tensor: output, elements }, accumulate)
        }),
    }
}
