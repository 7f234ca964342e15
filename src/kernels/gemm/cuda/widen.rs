//! Widens both FP8 or FP4 operands of a GEMM, for a kernel that cannot take them as they are.

use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array, Matrix};
use crate::kernels::cuda::kernel_argument;
use crate::kernels::gemm::Problem;
use crate::kernels::groups::RowParts;
use crate::kernels::quantize::dequantize;
use crate::kernels::quantize::fp4::cuda_widen;
use crate::tensor::{DType, ScaledCodes, Tensor};

/// The rows and columns of the tile that one block takes.
const TILE: usize = 128;

kernel_argument! {
    struct WidenedOperand {
        input: Matrix,
        output: Array,
        parts: args::RowParts,
    }

    struct Widen {
        operands: [WidenedOperand; 2],
    }
}

/// One operand, and the parts at which its scaling blocks restart.
#[derive(Clone, Copy)]
struct Codes<'a> {
    copy: &'a ScaledCodes,
    parts: RowParts<'a>,
}

fn codes_of(problem: Problem<'_>) -> [Codes<'_>; 2] {
    let [a, b] = [problem.a, problem.b].map(|operand| operand.scaled_codes().expect("only codes are widened"));
    let a_parts = problem.groups.map_or(RowParts::Weights(1), RowParts::Groups);
    let is_wgrad = !problem.a.is_k_major;
    let b_parts = match problem.groups {
        Some(groups) if !is_wgrad => RowParts::Weights(groups.count()),
        _ => a_parts,
    };
    [Codes { copy: a, parts: a_parts }, Codes { copy: b, parts: b_parts }]
}

/// A and B in bf16, with their block scales applied but not their per-tensor scales.
pub(super) fn widen_operands(cuda: Cuda<'_>, problem: Problem<'_>) -> Result<[Tensor; 2]> {
    let [a, b] = codes_of(problem);
    if a.copy.is_fp4() {
        let widen = |codes: Codes<'_>| cuda_widen::widen(cuda, codes.copy, codes.parts, None, DType::BF16);
        return Ok([widen(a)?, widen(b)?]);
    }
    // Only the general cast can look up the scales of blocks that restart at each shard.
    if a.copy.shard_rows.is_some() || b.copy.shard_rows.is_some() {
        return Ok([dequantize(cuda.device, a.copy, DType::BF16)?, dequantize(cuda.device, b.copy, DType::BF16)?]);
    }

    let widened_a = Tensor::empty(cuda.device, a.copy.codes.shape(), DType::BF16)?;
    let widened_b = Tensor::empty(cuda.device, b.copy.codes.shape(), DType::BF16)?;
    let operand = |codes: Codes<'_>, output: &Tensor| WidenedOperand {
        input: codes.copy.into(),
        output: output.into(),
        parts: codes.parts.argument(cuda, output.shape().rows()),
    };
    let operands = [operand(a, &widened_a), operand(b, &widened_b)];
    let blocks = a.parts.max_tiles(widened_a.shape(), TILE).max(b.parts.max_tiles(widened_b.shape(), TILE));
    cuda.launch(Launch { blocks_y: 2, ..Launch::new("gemm_widen", "widen_fp8", blocks) }, &Widen { operands })?;
    Ok([widened_a, widened_b])
}

/// A and B, which must be FP4, in f32 and with all their scales.
pub(super) fn dequantize_fp4(cuda: Cuda<'_>, problem: Problem<'_>) -> Result<[Tensor; 2]> {
    let [a, b] = codes_of(problem);
    let dequantize =
        |Codes { copy, parts }| cuda_widen::widen(cuda, copy, parts, copy.tensor_scale.as_ref(), DType::F32);
    Ok([dequantize(a)?, dequantize(b)?])
}
