//! Our GEMM for sm_90a, `cuda/gemm_hopper.cu`: which GEMMs it takes, what it can fuse into them, and in which tiles.

mod launch;
mod probe;
mod tiling;

use super::GemmCall;
use crate::device::HOPPER;
use crate::error::Result;
use crate::kernels::cuda::suits_tma;
use crate::kernels::gemm::{Epilogue, GemmOperand, GemmOutput, Problem};
use crate::kernels::quantize::{Cast, Emit};
use crate::tensor::{DType, ScaleLayout, Tensor};
use tiling::{NARROW_TILE_N, TILE_M, TiledOutput, Tiling, WIDE_TILE_N};

/// The kinds of operand that the kernel can read. A and B must be of the same kind.
#[derive(Clone, Copy, PartialEq)]
enum OperandFormat {
    HalfPrecision,
    Fp8PerTensor,
    Fp8BlockScaled,
    Mxfp8,
}

impl GemmOperand<'_> {
    /// `None` if the kernel cannot read it.
    fn hopper_format(self) -> Option<OperandFormat> {
        let Some(fp8) = self.scaled_codes() else {
            let is_half_precision = matches!(self.elements().dtype(), DType::BF16 | DType::F16);
            return (is_half_precision && suits_tma(self.elements())).then_some(OperandFormat::HalfPrecision);
        };
        // An MN-major operand is read from a transposed copy, which is always aligned.
        let is_aligned = !self.is_k_major || suits_tma(&fp8.codes);
        // In an operand that was gathered, scale blocks restart at each shard, which this kernel cannot index.
        if fp8.shard_rows.is_some() || !is_aligned || fp8.is_fp4() {
            return None;
        }
        let ScaleLayout::Tiles { rows, columns } = fp8.layout else { return Some(OperandFormat::Fp8PerTensor) };
        let block_mn = if self.is_k_major { rows } else { columns };
        let block_k = if self.is_k_major { columns } else { rows };
        match (block_mn, block_k, fp8.scales.dtype()) {
            (1 | 128, 128, DType::F32) => Some(OperandFormat::Fp8BlockScaled),
            (1, 32, DType::E8M0) => Some(OperandFormat::Mxfp8),
            _ => None,
        }
    }
}

impl GemmCall<'_> {
    pub(super) fn suits_hopper(self, output: &Tensor) -> bool {
        let Problem { a, b, n, k, groups, .. } = self.problem;
        let Epilogue { c, residual, .. } = self.epilogue;
        let format = a.hopper_format();
        let are_both_fp8 = a.scaled_codes().is_some() && b.scaled_codes().is_some();
        let is_like_output = |tensor: &Tensor| tensor.dtype() == output.dtype() && suits_tma(tensor);
        self.cuda.gpu.capability == HOPPER
            && !self.is_small_m_fprop()
            && (1..1 << 30).contains(&k)
            && n.is_multiple_of(8)
            && format.is_some()
            && format == b.hopper_format()
            && (are_both_fp8 || a.elements().dtype() == b.elements().dtype())
            && [Some(output), c, residual].into_iter().flatten().all(is_like_output)
            // The kernel that transposes groups reads whole chunks too.
            && (groups.is_none() || (suits_tma(a.elements()) && suits_tma(b.elements())))
    }

    /// Whether either pass of an activation, a cast or an amax follows, and the kernel can write all that `emit` asks
    /// for.
    pub(super) fn has_fusable_epilogue(self, emit: &Emit) -> bool {
        let Epilogue { activation, activation_backward, residual, .. } = self.epilogue;
        let has_work_to_fuse =
            activation.is_some() || activation_backward.is_some() || emit.cast.is_some() || emit.amax;
        let has_residual_after_activation = activation.is_some() && residual.is_some();
        let can_sum_and_differentiate = match activation_backward {
            Some(step) => !step.activation.is_gated() && suits_tma(step.preactivation),
            None => !emit.column_sums,
        };
        // Each half of a gated activation must be whole chunks of 16 bytes.
        let n_alignment = if self.is_gated() { 16 } else { 8 };
        has_work_to_fuse
            && !has_residual_after_activation
            && can_sum_and_differentiate
            // Loading an operand's block scales leaves only one warp for the epilogue.
            && !self.has_block_scaled_operands()
            && !emit.cast.as_ref().is_some_and(Cast::has_block_scales)
            && emit.dtype != DType::F32
            && self.problem.n.is_multiple_of(n_alignment)
    }

    fn is_gated(self) -> bool {
        self.epilogue.activation.is_some_and(|activation| activation.is_gated())
    }

    fn has_block_scaled_operands(self) -> bool {
        matches!(self.problem.a.hopper_format(), Some(OperandFormat::Fp8BlockScaled | OperandFormat::Mxfp8))
    }

    fn tiled_output(self) -> TiledOutput {
        let Problem { a, m, n, groups, .. } = self.problem;
        let m_tiles = match groups {
            // Only the GPU knows the groups' lengths, so this is an upper bound.
            Some(groups) if a.is_k_major => groups.max_row_tiles(TILE_M),
            Some(groups) => groups.count() * m.div_ceil(TILE_M),
            None => m.div_ceil(TILE_M),
        };
        TiledOutput { m_tiles, n }
    }

    fn tile_n(self) -> usize {
        // A gated tile holds 128 gates, and the 128 linear values that they multiply.
        if self.is_gated() {
            return WIDE_TILE_N;
        }
        // The stages of a wide tile leave no room for so many scales.
        if self.problem.a.hopper_format() == Some(OperandFormat::Mxfp8) {
            return NARROW_TILE_N;
        }
        self.tiled_output().best_tile_n(self.cuda.gpu.sm_count)
    }

    /// It does not depend on the SMs that NCCL takes, so that an overlapped GEMM needs no probe of its own.
    fn tiling(self) -> Tiling {
        let tile_n = self.tile_n();
        // Tiles that lie below each other may belong to different groups.
        if self.problem.groups.is_some() {
            return Tiling { tile_n, multicasts: false };
        }
        self.tiled_output().best_tiling(tile_n, self.cuda.gpu.sm_count)
    }

    /// Runs the GEMM into `output`, and the fused epilogue into the results of `emit`.
    ///
    /// `output` is written in place, so no other tensor may share its memory.
    pub(super) fn run_hopper(self, output: &Tensor, emit: &Emit) -> Result<GemmOutput> {
        self.launch_hopper(self.tiling(), self.cuda.gpu.available_sm_count(), output, emit)
    }
}
