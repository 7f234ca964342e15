//! Launches `cuda/gemm_widen.cu`, which widens both FP8 operands of a GEMM to bf16.

use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array, Matrix};
use crate::kernels::cuda::kernel_argument;
use crate::kernels::gemm::Problem;
use crate::kernels::groups::Groups;
use crate::kernels::quantize::dequantize;
use crate::tensor::{DType, Tensor};

/// The rows and columns of the tile that one block takes.
const TILE: usize = 128;

kernel_argument! {
    struct WidenedOperand {
        input: Matrix,
        output: Array,
        groups: args::Groups,
        rows_per_weight: usize,
    }

    struct Widen {
        operands: [WidenedOperand; 2],
    }
}

/// A and B in bf16, with their block scales applied but not their per-tensor scales. Both must be FP8.
pub(super) fn widen_operands(cuda: Cuda<'_>, problem: Problem<'_>) -> Result<[Tensor; 2]> {
    let groups = problem.groups;
    let [a, b] = [problem.a, problem.b].map(|operand| operand.fp8().expect("only FP8 is widened"));
    // Only the general cast can look up the scales of blocks that restart at each shard.
    if a.shard_rows.is_some() || b.shard_rows.is_some() {
        return Ok([dequantize(cuda.device, a, DType::BF16)?, dequantize(cuda.device, b, DType::BF16)?]);
    }

    let widened_a = Tensor::empty(cuda.device, a.codes.shape(), DType::BF16)?;
    let widened_b = Tensor::empty(cuda.device, b.codes.shape(), DType::BF16)?;
    let operand = |input: Matrix, output: &Tensor, groups: Option<&Groups>, weight_count: usize| WidenedOperand {
        input,
        output: output.into(),
        groups: Groups::optional_argument(groups, cuda),
        rows_per_weight: input.rows / weight_count,
    };
    let is_wgrad = !problem.a.is_k_major;
    let group_count = groups.map_or(1, Groups::count);
    let operands = [
        operand(a.into(), &widened_a, groups, 1),
        if is_wgrad {
            operand(b.into(), &widened_b, groups, 1)
        } else {
            operand(b.into(), &widened_b, None, group_count)
        },
    ];

    // Each group or weight may end in a partial tile.
    let tiles = |input: Matrix| (input.rows / TILE + group_count) * input.columns.div_ceil(TILE);
    let blocks = tiles(operands[0].input).max(tiles(operands[1].input));
    cuda.launch(Launch { blocks_y: 2, ..Launch::new("gemm_widen", "widen_fp8", blocks) }, &Widen { operands })?;
    Ok([widened_a, widened_b])
}
