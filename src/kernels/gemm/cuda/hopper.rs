//! Launches `cuda/gemm_hopper.cu`, our GEMM for sm_90a, which can also fuse the activation and the next cast.

use super::probe::ProbeSize;
use super::tiling::{Tiling, WIDE_TILE_N};
use super::{Gemm, GemmCall, TensorCoreOperand};
use crate::device::{Cuda, GemmKernel, HOPPER, Launch, ProbeResult, TensorMap, TensorMapSizes, TmaBox};
use crate::error::Result;
use crate::kernels::cuda::{args, kernel_argument, suits_tma};
use crate::kernels::gemm::{Epilogue, GemmOperand, GemmOutput, Problem, activate_and_cast};
use crate::kernels::probe;
use crate::kernels::quantize::cuda::{PreparedEmit, prepare, transposed};
use crate::kernels::quantize::{Cast, Emit, Emitted, Scaling};
use crate::tensor::{DType, Operand, ScaleLayout, Tensor};

/// `m` and `k` are not multiples of the tile, and `n` is the smallest that a gated activation allows. The probe gives
/// all tiles to one thread block, so that its ring of shared-memory stages wraps around.
const PROBE_SIZE: ProbeSize = ProbeSize { m: 136, n: 256, k: 4 * 128 + 16 };

// `cuda/gemm_hopper.cuh` describes the fields.
kernel_argument! {
    struct HopperGemm {
        a_map: TensorMap,
        b_map: TensorMap,
        d_map: TensorMap,
        activated_map: TensorMap,
        fp8_map: TensorMap,
        gemm: Gemm,
        emit: args::Emit,
        has_activation: i64,
        activation: args::Formula,
        accumulation: i64,
        stages: usize,
    }
}

/// How the main loop accumulates. The variants are in the order of CUDA's `enum Accumulation`.
#[derive(Clone, Copy, PartialEq)]
enum Accumulation {
    HalfPrecision,
    Fp8FastAccum,
    Fp8Promoted,
    Fp8BlockScaled,
}

/// The kinds of operand that the kernel can read. A and B must be of the same kind.
#[derive(Clone, Copy, PartialEq)]
enum OperandFormat {
    HalfPrecision,
    Fp8PerTensor,
    Fp8BlockScaled,
}

impl GemmOperand<'_> {
    /// `None` if the kernel cannot read it.
    fn hopper_format(self) -> Option<OperandFormat> {
        let Some(fp8) = self.fp8() else {
            let is_half_precision = matches!(self.elements().dtype(), DType::BF16 | DType::F16);
            return (is_half_precision && suits_tma(self.elements())).then_some(OperandFormat::HalfPrecision);
        };
        // An MN-major operand is read from a transposed copy, which is always aligned.
        let is_aligned = !self.is_k_major || suits_tma(&fp8.codes);
        // In an operand that was gathered, scale blocks restart at each shard, which this kernel cannot index.
        if fp8.shard_rows.is_some() || !is_aligned {
            return None;
        }
        let ScaleLayout::Tiles { rows, columns } = fp8.layout else { return Some(OperandFormat::Fp8PerTensor) };
        let block_mn = if self.is_k_major { rows } else { columns };
        let block_k = if self.is_k_major { columns } else { rows };
        let has_supported_scales = matches!(block_mn, 1 | 128) && block_k == 128 && fp8.scales.dtype() == DType::F32;
        has_supported_scales.then_some(OperandFormat::Fp8BlockScaled)
    }
}

impl GemmCall<'_> {
    pub(super) fn suits_hopper(self, output: &Tensor) -> bool {
        let Problem { a, b, n, k, .. } = self.problem;
        let Epilogue { c, bias, residual, .. } = self.epilogue;
        let format = a.hopper_format();
        let are_both_fp8 = a.fp8().is_some() && b.fp8().is_some();
        self.cuda.gpu.capability == HOPPER
            && !self.problem.is_small_m_fprop()
            && (1..1 << 30).contains(&k)
            && n.is_multiple_of(8)
            && format.is_some()
            && format == b.hopper_format()
            && (are_both_fp8 || a.elements().dtype() == b.elements().dtype())
            && [Some(output), c, bias, residual].into_iter().flatten().all(suits_tma)
    }

    /// Whether there is an activation, a cast or an amax to fuse, and the kernel can write all that `emit` asks for.
    pub(super) fn has_fusable_epilogue(self, emit: &Emit) -> bool {
        let Epilogue { activation, residual, .. } = self.epilogue;
        let has_work_to_fuse = activation.is_some() || emit.cast.is_some() || emit.amax;
        let has_residual_after_activation = activation.is_some() && residual.is_some();
        let has_block_scales = emit.cast.as_ref().is_some_and(Cast::has_block_scales);
        // A gated activation needs whole wide tiles, each of which holds gates and their linear values.
        // Otherwise TMA needs rows of a multiple of 16 bytes, in FP8 or in 16 bits.
        let n_alignment = if self.is_gated() {
            WIDE_TILE_N
        } else if emit.cast.is_some() {
            16
        } else {
            8
        };
        has_work_to_fuse
            && !has_residual_after_activation
            && self.epilogue.activation_backward.is_none()
            && !has_block_scales
            && !emit.column_sums
            && emit.dtype != DType::F32
            && self.problem.n.is_multiple_of(n_alignment)
    }

    fn is_gated(self) -> bool {
        self.epilogue.activation.is_some_and(|activation| activation.is_gated())
    }

    fn accumulation(self) -> Accumulation {
        match self.problem.a.hopper_format() {
            Some(OperandFormat::Fp8BlockScaled) => Accumulation::Fp8BlockScaled,
            Some(OperandFormat::Fp8PerTensor) if self.problem.has_fast_accum => Accumulation::Fp8FastAccum,
            Some(OperandFormat::Fp8PerTensor) => Accumulation::Fp8Promoted,
            Some(OperandFormat::HalfPrecision) | None => Accumulation::HalfPrecision,
        }
    }

    fn tile_n(self) -> usize {
        // A gated tile holds 128 gates, and the 128 linear values that they multiply.
        if self.is_gated() {
            return WIDE_TILE_N;
        }
        Tiling::best_tile_n(self.problem.m, self.problem.n, self.cuda.gpu.sm_count)
    }

    fn tiling(self, tile_n: usize, sm_count: usize) -> Tiling {
        let has_block_scales = self.accumulation() == Accumulation::Fp8BlockScaled;
        Tiling::new(self.problem.m, self.problem.n, tile_n, has_block_scales, sm_count)
    }

    /// Runs the GEMM into `output`, and the fused epilogue into the results of `emit`.
    ///
    /// `output` is written in place, so no other tensor may share its memory.
    pub(super) fn run_hopper(self, output: &Tensor, emit: &Emit) -> Result<GemmOutput> {
        self.launch_hopper(self.tiling(self.tile_n(), self.cuda.gpu.sm_count), output, emit)
    }

    fn launch_hopper(self, tiling: Tiling, output: &Tensor, emit: &Emit) -> Result<GemmOutput> {
        let Self { cuda, problem, .. } = self;
        let activation = self.epilogue.activation;

        // With an activation, D is its input and the dense result is a new tensor. Without one, D is the dense result.
        let d = if emit.dense || activation.is_some() { Some(output) } else { None };
        let result_shape = match activation {
            Some(activation) => activation.output_shape(output.shape())?,
            None => *output.shape(),
        };
        let emit_besides_d = Emit { dense: emit.dense && activation.is_some(), ..emit.clone() };
        let wants_transposed = false;
        let PreparedEmit { mut emitted, outputs: emit_argument } =
            prepare(cuda, &result_shape, &emit_besides_d, wants_transposed)?;

        let a = problem.a.for_tensor_cores(cuda)?;
        let b = problem.b.for_tensor_cores(cuda)?;
        // The kernel stores an f32 D from registers, without TMA.
        let d_by_tma = if emit.dtype == DType::F32 { None } else { d };
        let arguments = HopperGemm {
            a_map: operand_map(cuda, &a)?,
            b_map: operand_map(cuda, &b)?,
            d_map: output_map(cuda, d_by_tma)?,
            activated_map: output_map(cuda, emitted.operand.dense())?,
            fp8_map: output_map(cuda, fp8_codes(&emitted.operand))?,
            gemm: self.argument(d),
            emit: emit_argument,
            has_activation: activation.is_some().into(),
            activation: activation.map(args::Formula::from).unwrap_or_default(),
            accumulation: self.accumulation() as i64,
            stages: tiling.stages,
        };
        let kernel = format!("tiles_{}", tiling.tile_n);
        cuda.launch(Launch::on_hopper("gemm_hopper", &kernel, tiling.blocks, tiling.shared_bytes), &arguments)?;

        let transposed_a = self.codes_to_transpose().map(|fp8| transposed(cuda, fp8)).transpose()?;
        if activation.is_some() {
            return Ok(GemmOutput { emitted, preactivation: Some(output.clone()), transposed_a });
        }
        emitted.operand.dense = d.cloned();
        Ok(GemmOutput { emitted, preactivation: None, transposed_a })
    }

    /// Probes GEMMs of this signature at the tile size that this one would take.
    ///
    /// The probe writes the dense result, its amax unless it is f32, and a cast with scale one if `emit` has a cast.
    pub(super) fn probe_hopper(self, signature: &str, emit: &Emit) -> Result<ProbeResult> {
        let tile_n = self.tile_n();
        let unit_scale = Scaling::PerTensor { amax: None, target_max: 1.0 };
        let cast = emit.cast.clone().map(|cast| Cast { scaling: unit_scale, ..cast });

        let scale_layout = self.problem.b.fp8().map(|fp8| fp8.layout);
        let activation = self.epilogue.activation;
        let fp8_dtype = cast.as_ref().map(|cast| cast.format.element);
        let name = format!(
            "hopper {signature}, {tile_n} wide, scales {scale_layout:?}, then {activation:?} and {fp8_dtype:?}"
        );

        let emit = Emit { amax: emit.dtype != DType::F32, cast, ..Emit::dense(emit.dtype) };
        self.cuda.gpu.probe_once(GemmKernel::Hopper, &name, || {
            self.with_probe_call(PROBE_SIZE, emit.dtype, |call, mut portable_output, hopper_output| {
                call.run_portable(&mut portable_output)?;
                let expected = activate_and_cast(portable_output, call.epilogue, &emit)?;
                let sm_count = 1;
                let found = call.launch_hopper(call.tiling(tile_n, sm_count), &hopper_output, &emit)?;
                for ((name, found), (_, expected)) in named_results(found).zip(named_results(expected)) {
                    probe::compare_bits(name, &found, &expected)?;
                }
                Ok(())
            })
        })
    }
}

fn tensor_map(cuda: Cuda<'_>, tensor: &Tensor, box_columns: usize, box_rows: usize) -> Result<TensorMap> {
    let sizes = TensorMapSizes { columns: tensor.shape().columns(), rows: tensor.shape().rows(), planes: 1 };
    cuda.gpu.tensor_map(tensor.address(), tensor.dtype().size(), sizes, TmaBox { columns: box_columns, rows: box_rows })
}

/// A box is 128 bytes wide. It has 128 rows along `m` or `n` if the operand is K-major, and else 64 along `k`.
fn operand_map(cuda: Cuda<'_>, operand: &TensorCoreOperand) -> Result<TensorMap> {
    let box_columns = 128 / operand.elements.dtype().size();
    let box_rows = if operand.is_k_major { 128 } else { 64 };
    tensor_map(cuda, &operand.elements, box_columns, box_rows)
}

/// A box is what one warp's epilogue stores at a time. An absent tensor gets an empty map.
fn output_map(cuda: Cuda<'_>, tensor: Option<&Tensor>) -> Result<TensorMap> {
    const BOX_COLUMNS: usize = 64;
    const BOX_ROWS: usize = 16;
    match tensor {
        Some(tensor) => tensor_map(cuda, tensor, BOX_COLUMNS, BOX_ROWS),
        None => Ok(TensorMap::default()),
    }
}

/// The codes of a per-tensor cast, which its rowwise and columnwise copies share.
fn fp8_codes(operand: &Operand) -> Option<&Tensor> {
    let quantized = operand.quantized()?;
    Some(&quantized.rowwise().or(quantized.columnwise())?.codes)
}

/// The results that exist, in the order in which they are computed, so that the first wrong one is the cause of the
/// others.
fn named_results(multiplied: GemmOutput) -> impl Iterator<Item = (&'static str, Tensor)> {
    let GemmOutput { emitted: Emitted { operand, amax, .. }, preactivation, .. } = multiplied;
    let codes = fp8_codes(&operand).cloned();
    let results = [("preactivation", preactivation), ("output", operand.dense), ("code", codes), ("amax", amax)];
    results.into_iter().filter_map(|(name, tensor)| Some((name, tensor?)))
}
