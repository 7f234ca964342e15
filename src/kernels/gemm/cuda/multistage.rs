//! Launches `cuda/gemm_multistage.cu`, our GEMM on `mma.sync` for large problems with aligned rows.
//!
//! Its main loop neither transposes nor widens. FP8 and FP4 operands that would need that are copied first. On sm_120,
//! `cuda/gemm_blackwell.cu` has a main loop whose tensor cores apply the scales of MXFP8, MXFP4 and NVFP4.

use super::portable::{MMA_TILE_SIZE, NATIVE_FP8_TARGET};
use super::probe::ProbeSize;
use super::{Gemm, GemmCall, GemmInput, widen};
use crate::device::{GemmKernel, Launch, ProbeResult};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array, Matrix};
use crate::kernels::cuda::kernel_argument;
use crate::kernels::gemm::{Epilogue, GemmOperand, Problem};
use crate::kernels::gemm_rule::{
    BLOCK_SCALED_MMA_CAPABILITY, MIN_COPYING_MULTISTAGE_MN, MIN_COPYING_MULTISTAGE_MNK, NATIVE_FP8_CAPABILITIES,
};
use crate::kernels::groups::Groups;
use crate::kernels::probe;
use crate::kernels::quantize::scale_layouts::{Arrangement, SCALE_TILE_BLOCKS, SCALE_TILE_LINES};
use crate::tensor::{DType, ScaleLayout, Tensor};

// As in `cuda/gemm_multistage*`.
const BLOCK_M: usize = 128;
const BLOCK_N: usize = 256;
const WARP_M: usize = 64;
const STAGE_BYTES: usize = (BLOCK_M + BLOCK_N) * 64;
const UNSCALED_SHARED_BYTES: usize = 4 * STAGE_BYTES;
/// Three stages, and two sets of scales.
const BLOCK_SCALED_SHARED_BYTES: usize = 3 * STAGE_BYTES + (8 << 10);
/// Three stages, each with up to six tiles of swizzled scales.
const BLACKWELL_SHARED_BYTES: usize = 3 * (STAGE_BYTES + 6 * SCALE_TILE_LINES * SCALE_TILE_BLOCKS);
/// The kernel holds sizes in 32 bits.
const MAX_SIZE: usize = 1 << 28;

/// Every warp has outputs, no size is a multiple of the tile, and the ring of stages wraps around.
const PROBE_SIZE: ProbeSize = ProbeSize { m: 136, n: 208, k: 4 * 64 + 16 };
/// A stage holds twice as many values, and `k` is whole blocks of MXFP4.
const FP4_PROBE_SIZE: ProbeSize = ProbeSize { k: 3 * 128 + 32, ..PROBE_SIZE };

// `cuda/gemm_multistage.cuh` describes the fields.
kernel_argument! {
    struct ReadyOperand {
        elements: Array,
        row_bytes: usize,
    }

    struct MultistageGemm {
        gemm: Gemm,
        a: ReadyOperand,
        b: ReadyOperand,
        groups: args::Groups,
    }

    struct SwizzledOperand {
        scales: Array,
        line_tiles: usize,
        k_tiles: usize,
    }

    struct BlockScaledGemm {
        multistage: MultistageGemm,
        a: SwizzledOperand,
        b: SwizzledOperand,
    }
}

impl From<&Tensor> for SwizzledOperand {
    fn from(scales: &Tensor) -> Self {
        let shape = scales.shape();
        Self { scales: scales.into(), line_tiles: shape[0] / SCALE_TILE_LINES, k_tiles: shape[1] / SCALE_TILE_BLOCKS }
    }
}

impl From<&Tensor> for ReadyOperand {
    fn from(elements: &Tensor) -> Self {
        Self { elements: elements.into(), row_bytes: elements.shape().columns() * elements.dtype().size() }
    }
}

/// How the operands reach the tensor cores.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Route {
    /// 16-bit operands are read as they are.
    HalfPrecision,
    /// FP8 operands are read K-major, from a transposed copy if need be.
    NativeFp8(Summation),
    /// MXFP8 or FP4 operands are read K-major too, and the tensor cores apply their block scales.
    Blackwell,
    /// FP8 or FP4 operands are widened to bf16 first.
    WidenedFp8,
}

/// As CUDA's `enum Summation`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Summation {
    InTensorCores,
    Promoted,
    BlockScaled2d,
    BlockScaled1d,
    MxScaled,
}

impl Summation {
    fn name(self) -> &'static str {
        match self {
            Self::InTensorCores => "fast",
            Self::Promoted => "promoted",
            Self::BlockScaled2d => "block_2d",
            Self::BlockScaled1d => "block_1d",
            Self::MxScaled => "mx",
        }
    }
}

/// Whether its rows can be read eight elements at a time.
fn has_aligned_rows(tensor: &Tensor) -> bool {
    tensor.address().is_multiple_of(16) && tensor.shape().columns().is_multiple_of(8)
}

/// A GEMM that the multistage kernel can run.
#[derive(Clone, Copy)]
pub(super) struct MultistageCall<'a> {
    call: GemmCall<'a>,
    route: Route,
}

impl<'a> MultistageCall<'a> {
    /// `None` if the kernel cannot run it.
    pub fn new(call: GemmCall<'a>, output: &Tensor) -> Option<Self> {
        let Problem { a, b, m, n, k, groups, .. } = call.problem;
        let Epilogue { c, bias, residual, .. } = call.epilogue;
        let weight_count = groups.map_or(1, Groups::count);
        let has_suitable_shape = !call.is_small_m_fprop()
            && [m, n, k].iter().all(|&size| size > 0 && size.saturating_mul(weight_count) < MAX_SIZE)
            && n.is_multiple_of(8)
            && [Some(output), c, bias, residual].into_iter().flatten().all(|tensor| tensor.address() % 16 == 0);
        let are_operands_aligned = has_aligned_rows(a.elements()) && has_aligned_rows(b.elements());
        let route = if let (Some(a_fp8), Some(b_fp8)) = (a.scaled_codes(), b.scaled_codes()) {
            let can_widen = if call.problem.is_fp4() {
                a_fp8.columns.is_multiple_of(8) && b_fp8.columns.is_multiple_of(8)
            } else {
                are_operands_aligned && !a_fp8.is_only_transposed() && !b_fp8.is_only_transposed()
            };
            native_route(call).or(can_widen.then_some(Route::WidenedFp8))
        } else {
            let dtype = a.elements().dtype();
            let is_half_precision = matches!(dtype, DType::BF16 | DType::F16) && b.elements().dtype() == dtype;
            (is_half_precision && are_operands_aligned).then_some(Route::HalfPrecision)
        };
        Some(Self { call, route: route.filter(|_| has_suitable_shape)? })
    }

    /// Whether the default heuristic prefers it to the portable kernel.
    pub fn is_large(self) -> bool {
        let Problem { b, m, n, k, groups, .. } = self.call.problem;
        if self.call.problem.is_fp4() {
            // The portable kernel would widen it too, and then use no tensor cores.
            return true;
        }
        let group_count = groups.map_or(1, Groups::count);
        let group_m = if self.is_wgrad() { m } else { m / group_count };
        let needs_copies = match self.route {
            Route::HalfPrecision => false,
            Route::NativeFp8(_) | Route::Blackwell => !b.is_k_major,
            Route::WidenedFp8 => true,
        };
        if needs_copies {
            return group_m.min(n) >= MIN_COPYING_MULTISTAGE_MN
                && (m * n).saturating_mul(k) >= MIN_COPYING_MULTISTAGE_MNK;
        }
        // Until the portable kernel's smaller tiles fill the GPU, they put more of it to work.
        let portable_tiles = group_count * group_m.div_ceil(MMA_TILE_SIZE) * n.div_ceil(MMA_TILE_SIZE);
        group_m > WARP_M && portable_tiles > self.call.cuda.gpu.sm_count
    }

    fn is_wgrad(self) -> bool {
        !self.call.problem.a.is_k_major
    }

    fn kernel_name(self) -> String {
        let problem = self.call.problem;
        let kind = problem.kind_name();
        let [a_dtype, b_dtype] = [problem.a, problem.b].map(|operand| operand.elements().dtype());
        match self.route {
            Route::HalfPrecision if a_dtype == DType::F16 => format!("multistage_f16_{kind}"),
            Route::HalfPrecision | Route::WidenedFp8 => format!("multistage_bf16_{kind}"),
            Route::NativeFp8(summation) => format!("multistage_{a_dtype}_{b_dtype}_{}", summation.name()),
            Route::Blackwell => {
                let scale_dtype = problem.b.scaled_codes().expect("it has block scales").scales.dtype();
                format!("block_scaled_{a_dtype}_{b_dtype}_{scale_dtype}")
            }
        }
    }

    /// `output` is written in place, so no other tensor may share its memory.
    pub fn run(self, output: &Tensor) -> Result<()> {
        let GemmCall { cuda, problem, .. } = self.call;
        let [a, b] = match self.route {
            Route::WidenedFp8 => widen::widen_operands(cuda, problem)?,
            _ => [problem.a.for_tensor_cores(cuda)?.elements, problem.b.for_tensor_cores(cuda)?.elements],
        };
        let mut arguments = MultistageGemm {
            gemm: Gemm {
                a: self.scales_of(problem.a),
                b: self.scales_of(problem.b),
                ..self.call.argument(Some(output))
            },
            a: ReadyOperand::from(&a),
            b: ReadyOperand::from(&b),
            groups: Groups::optional_argument(problem.groups, cuda),
        };

        let m_tiles = match problem.groups {
            Some(groups) if self.is_wgrad() => groups.count() * problem.m.div_ceil(BLOCK_M),
            Some(groups) => groups.max_row_tiles(BLOCK_M),
            None => problem.m.div_ceil(BLOCK_M),
        };
        let name = self.kernel_name();
        let mut launch = Launch::new("gemm_multistage", &name, m_tiles * problem.n.div_ceil(BLOCK_N));
        if self.route == Route::Blackwell {
            let a_scales = problem.a.arranged_scales(cuda, problem.m, Arrangement::Swizzled)?;
            let b_scales = problem.b.arranged_scales(cuda, problem.n, Arrangement::Swizzled)?;
            // This kernel counts `k` in bytes.
            arguments.gemm.k = arguments.a.row_bytes;
            let arguments = BlockScaledGemm { multistage: arguments, a: (&a_scales).into(), b: (&b_scales).into() };
            let launch = Launch { file: "gemm_blackwell", target: BLOCK_SCALED_MMA_CAPABILITY, ..launch };
            return cuda.launch(Launch { shared_bytes: BLACKWELL_SHARED_BYTES, ..launch }, &arguments);
        }
        launch.shared_bytes = UNSCALED_SHARED_BYTES;
        if let Route::NativeFp8(summation) = self.route {
            launch.target = NATIVE_FP8_TARGET;
            if !matches!(summation, Summation::InTensorCores | Summation::Promoted) {
                launch.shared_bytes = BLOCK_SCALED_SHARED_BYTES;
            }
        }
        cuda.launch(launch, &arguments)
    }

    /// The scales that are left for the main loop or the epilogue. Widening and Blackwell's tensor cores apply those of
    /// blocks, which leaves only NVFP4's tensor scale.
    fn scales_of(self, operand: GemmOperand<'_>) -> GemmInput {
        let input = operand.argument(self.call.problem.k);
        let are_applied = matches!(self.route, Route::WidenedFp8 | Route::Blackwell) && input.matrix.tile_rows > 0;
        if !are_applied {
            return input;
        }
        let tensor_scale = operand.scaled_codes().and_then(|copy| copy.tensor_scale.as_ref());
        GemmInput { matrix: Matrix { scales: tensor_scale.into(), ..Matrix::default() }, ..input }
    }

    /// Probes GEMMs of this signature, on the same route.
    pub fn probe(self, signature: &str, output_dtype: DType) -> Result<ProbeResult> {
        let scale_layout = self.call.problem.b.scaled_codes().map(|fp8| fp8.layout);
        let name = format!("multistage {signature}, {:?}, scales {scale_layout:?}", self.route);
        self.call.cuda.gpu.probe_once(GemmKernel::Multistage, &name, || {
            let size = if self.call.problem.is_fp4() { FP4_PROBE_SIZE } else { PROBE_SIZE };
            self.call.with_probe_call(size, output_dtype, |call, mut expected, found| {
                call.run(GemmKernel::Portable, &mut expected)?;
                MultistageCall { call, route: self.route }.run(&found)?;
                let tolerance = 0.0;
                probe::compare("output", &found, &expected, tolerance)
            })
        })
    }
}

/// `None` unless this GPU's FP8 or FP4 tensor cores can take both operands.
fn native_route(call: GemmCall<'_>) -> Option<Route> {
    let Problem { a, b, has_fast_accum, groups, .. } = call.problem;
    let (a_fp8, b_fp8) = (a.scaled_codes()?, b.scaled_codes()?);
    // A transposed copy is always aligned.
    let is_aligned = |operand: GemmOperand<'_>| {
        let codes = operand.elements();
        !operand.is_k_major || (codes.address().is_multiple_of(16) && codes.shape().columns().is_multiple_of(16))
    };
    // Groups and shards start anywhere along wgrad's k, so neither their rows nor their scales would be aligned.
    let is_k_divided = (groups.is_some() && !a.is_k_major) || a_fp8.shard_rows.is_some() || b_fp8.shard_rows.is_some();
    let has_kernel = !(a_fp8.codes.dtype() == DType::E4M3 && b_fp8.codes.dtype() == DType::E5M2);
    let is_native = NATIVE_FP8_CAPABILITIES.contains(&call.cuda.gpu.capability);
    if !is_native || !has_kernel || is_k_divided || !is_aligned(a) || !is_aligned(b) {
        return None;
    }
    if call.cuda.gpu.capability == BLOCK_SCALED_MMA_CAPABILITY && call.problem.has_tensor_core_scales() {
        return Some(Route::Blackwell);
    }
    if call.problem.is_fp4() {
        return None;
    }
    Some(Route::NativeFp8(match b_fp8.layout {
        ScaleLayout::PerTensor if has_fast_accum && a_fp8.codes.dtype() == b_fp8.codes.dtype() => {
            Summation::InTensorCores
        }
        ScaleLayout::PerTensor => Summation::Promoted,
        ScaleLayout::Tiles { .. } if b_fp8.scales.dtype() == DType::E8M0 => Summation::MxScaled,
        ScaleLayout::Tiles { rows, columns } if rows == columns => Summation::BlockScaled2d,
        ScaleLayout::Tiles { .. } => Summation::BlockScaled1d,
    }))
}
