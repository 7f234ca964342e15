//! Grouped GEMM: the GEMMs of many linears at once, as in a mixture of experts.
//!
//! Each linear takes one group of the input's rows. Their weights are stacked along the rows of one tensor, as are
//! their biases. A GPU runs all groups in one launch. A CPU takes them in turn, each on all its threads.

use super::{Epilogue, GemmKind, Problem, cpu, cuda};
use crate::device::{Backend, Device};
use crate::error::{Result, ensure};
use crate::kernels::OutputMode;
use crate::kernels::compress;
use crate::kernels::groups::{Group, Groups};
use crate::kernels::quantize::fp4::cuda_widen::pad_groups;
use crate::tensor::{Operand, ScaledCodes, SliceMut, Tensor};

/// Runs each group's fprop or dgrad. `a` must be a matrix.
pub fn gemm(
    device: &Device,
    kind: GemmKind,
    a: &Operand,
    weights: &Operand,
    groups: &Groups,
    biases: Option<&Tensor>,
) -> Result<Tensor> {
    let problem = Problem::with_stacked_b(kind, a, weights, groups.count())?;
    let mut output = Tensor::empty(device, &[problem.m, problem.n], a.dtype)?;
    match device.backend() {
        Backend::Cuda(cuda) => {
            if let Some(compressed) = &weights.compressed {
                ensure!(
                    a.quantized.is_none(),
                    Config,
                    "gemm",
                    "on a GPU, compressed experts cannot run under an FP8 recipe"
                );
                let dense_weights = compress::decompress(device, compressed, a.dtype)?.into();
                return gemm(device, kind, a, &dense_weights, groups, biases);
            }
            let problem = Problem { groups: Some(groups), ..problem };
            cuda::grouped_gemm(cuda, problem, biases, output.clone(), OutputMode::Overwrite)?;
        }
        Backend::Cpu(cpu) => {
            let rows_per_weight = weights.shape.rows() / groups.count();
            for group in groups.to_host()? {
                if group.rows.is_empty() {
                    continue;
                }
                let weight_rows = group.index * rows_per_weight..(group.index + 1) * rows_per_weight;
                let bias = biases.map(|biases| biases.leading_rows(weight_rows.clone())).transpose()?;
                let group_a = group.slice(a)?;
                let weight = Group { rows: weight_rows, ..group }.slice(weights)?;

                let group_problem = Problem::new(kind, &group_a, &weight)?;
                let epilogue = Epilogue { bias: bias.as_ref(), ..Default::default() };
                let elements = group.rows.start * problem.n..group.rows.end * problem.n;
                let group_output = SliceMut { tensor: &mut output, elements };
                cpu::gemm(cpu, group_problem, epilogue, group_output, OutputMode::Overwrite)?;
            }
        }
    }
    Ok(output)
}

/// Runs each group's wgrad, and writes it to that group's part of `output` or adds it to that.
pub fn wgrad(
    device: &Device,
    grad_output: &Operand,
    input: &Operand,
    groups: &Groups,
    output: &mut Tensor,
    mode: OutputMode,
) -> Result<()> {
    let problem = Problem::new(GemmKind::Wgrad, grad_output, input)?;
    let weight_elements = problem.m * problem.n;
    assert_eq!(output.shape().elements(), groups.count() * weight_elements);
    match device.backend() {
        Backend::Cuda(cuda) => {
            let padded_tile_rows = problem.a.scaled_codes().and_then(ScaledCodes::padded_tile_rows);
            let padded_groups = padded_tile_rows.map(|height| pad_groups(cuda, groups, height)).transpose()?;
            let problem = Problem { groups: padded_groups.as_ref().or(Some(groups)), ..problem };
            let stacked = output.as_slice_mut().writable()?.reshape(&[groups.count() * problem.m, problem.n])?;
            cuda::grouped_gemm(cuda, problem, None, stacked, mode)
        }
        Backend::Cpu(cpu) => {
            for group in groups.to_host()? {
                let group_grad_output = group.slice(grad_output)?;
                let group_input = group.slice(input)?;
                let group_problem = Problem::new(GemmKind::Wgrad, &group_grad_output, &group_input)?;
                let elements = group.index * weight_elements..(group.index + 1) * weight_elements;
                cpu::gemm(cpu, group_problem, Epilogue::default(), SliceMut { tensor: output, elements }, mode)?;
            }
            Ok(())
        }
    }
}
