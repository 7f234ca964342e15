//! Runs a GEMM on cuBLASLt.
//!
//! cuBLASLt is column-major, and so sees each of our matrices transposed. It therefore computes `Dᵀ = Bᵀ · Aᵀ`: its A
//! is our B, and its B is our A.

use super::GemmCall;
use super::probe::ProbeSize;
use crate::device::cublaslt::{
    ADDRESS_ALIGNMENT, DataType, DeviceFactors, Matmul, MatmulInput, MatrixLayout, ScaleMode,
};
use crate::device::{Cuda, GemmKernel, HOPPER, ProbeResult};
use crate::error::{Result, ensure};
use crate::kernels::OutputMode;
use crate::kernels::gemm::{Epilogue, GemmOperand, Problem};
use crate::kernels::gemm_rule::{BLACKWELL, MIN_CUBLASLT_FP8_CAPABILITY};
use crate::kernels::quantize::scale_layouts::{Arrangement, alpha_and_beta};
use crate::kernels::{elementwise, probe};
use crate::tensor::{DType, ScaleLayout, Tensor};

const PROBE_SIZE: ProbeSize = ProbeSize { m: 48, n: 80, k: 96 };
/// Every layout of block scales then has several tiles along each axis, and padding.
const BLOCK_SCALED_PROBE_SIZE: ProbeSize = ProbeSize { m: 160, n: 160, k: 160 };
/// Up to 12.8.3, the heuristic's cache could mistake a GEMM in MXFP8 for one with per-tensor scales.
const MIN_BLACKWELL_SCALES_VERSION: usize = 12_08_04;
const MIN_HOPPER_SCALES_VERSION: usize = 12_09_00;
/// What the length of each row must be a multiple of, in bytes.
const ROW_ALIGNMENT: usize = 16;

/// A row-major matrix as cuBLASLt sees it, which is transposed.
fn column_major_layout(dtype: DType, rows: usize, columns: usize) -> MatrixLayout {
    let data_type = match dtype {
        DType::F16 => DataType::F16,
        DType::BF16 => DataType::Bf16,
        DType::E4M3 => DataType::E4M3,
        DType::E5M2 => DataType::E5M2,
        DType::E2M1X2 => return MatrixLayout { data_type: DataType::E2M1, rows: 2 * columns, columns: rows },
        _ => DataType::F32,
    };
    MatrixLayout { data_type, rows: columns, columns: rows }
}

fn is_aligned(tensor: &Tensor) -> bool {
    let row_bytes = tensor.shape().columns() * tensor.dtype().size();
    tensor.address().is_multiple_of(ADDRESS_ALIGNMENT) && row_bytes.is_multiple_of(ROW_ALIGNMENT)
}

impl GemmOperand<'_> {
    /// `None` if cuBLASLt has no mode for its scales, as for those of MXFP4.
    fn scale_mode(self) -> Option<ScaleMode> {
        let Some(copy) = self.scaled_codes() else { return Some(ScaleMode::Scalar) };
        let ScaleLayout::Tiles { rows, columns } = copy.layout else { return Some(ScaleMode::Scalar) };
        match copy.scales.dtype() {
            // Its scales cannot restart at each shard.
            _ if copy.shard_rows.is_some() => None,
            DType::E4M3 => Some(ScaleMode::Vec16E4M3),
            DType::E8M0 => (!copy.is_fp4()).then_some(ScaleMode::Vec32E8M0),
            _ if rows == columns => Some(ScaleMode::Block128x128F32),
            _ => Some(ScaleMode::Vec128F32),
        }
    }

    /// Its scales as their mode lays them out, if it has this many rows of A or columns of B.
    fn cublaslt_scales(self, cuda: Cuda<'_>, lines: usize) -> Result<Option<Tensor>> {
        let arrangement = match self.scale_mode() {
            None | Some(ScaleMode::Scalar) => return Ok(self.scaled_codes().map(|fp8| fp8.scales.clone())),
            Some(ScaleMode::Vec16E4M3 | ScaleMode::Vec32E8M0) => Arrangement::Swizzled,
            Some(ScaleMode::Vec128F32) => Arrangement::LinesContiguous,
            Some(ScaleMode::Block128x128F32) => Arrangement::BlocksContiguous,
        };
        self.arranged_scales(cuda, lines, arrangement).map(Some)
    }
}

impl GemmCall<'_> {
    pub(super) fn suits_cublaslt(self, output: &Tensor) -> bool {
        let Problem { a, b, k, .. } = self.problem;
        let Epilogue { c, bias, .. } = self.epilogue;
        // It has one C matrix, which is either ours or the output's previous values.
        let needs_two_c_matrices = self.accumulates_into_output() && c.is_some();
        self.cublaslt_supports_dtypes(output.dtype())
            && k > 0
            && self.problem.groups.is_none()
            && !needs_two_c_matrices
            && [c, bias].into_iter().flatten().all(|addend| addend.dtype() == output.dtype() && is_aligned(addend))
            && [a.elements(), b.elements(), output].into_iter().all(is_aligned)
    }

    fn cublaslt_supports_dtypes(self, output_dtype: DType) -> bool {
        let Problem { a, b, .. } = self.problem;
        let a_dtype = a.elements().dtype();
        let b_dtype = b.elements().dtype();
        if a.scaled_codes().is_none() || b.scaled_codes().is_none() {
            return a_dtype == b_dtype && (output_dtype == a_dtype || output_dtype == DType::F32);
        }
        self.cublaslt_supports_scales()
            && !(a_dtype == DType::E5M2 && b_dtype == DType::E5M2)
            // With FP8 operands and an f32 output, it would take the bias only in bf16.
            && (self.epilogue.bias.is_none() || output_dtype != DType::F32)
    }

    fn cublaslt_supports_scales(self) -> bool {
        let Problem { a, b, m, n, .. } = self.problem;
        let gpu = self.cuda.gpu;
        let has_version = |version| gpu.cublaslt().is_ok_and(|library| library.version >= version);
        match (a.scale_mode(), b.scale_mode()) {
            (Some(ScaleMode::Scalar), Some(ScaleMode::Scalar)) => gpu.capability >= MIN_CUBLASLT_FP8_CAPABILITY,
            (Some(ScaleMode::Vec16E4M3 | ScaleMode::Vec32E8M0), Some(_)) => {
                gpu.capability >= BLACKWELL && has_version(MIN_BLACKWELL_SCALES_VERSION)
            }
            // It cannot multiply squares by squares, and A has those only if a user cast it as a weight.
            (Some(ScaleMode::Vec128F32), Some(_)) => {
                let has_whole_quads = m.is_multiple_of(4) && n.is_multiple_of(4);
                gpu.capability == HOPPER && has_whole_quads && has_version(MIN_HOPPER_SCALES_VERSION)
            }
            _ => false,
        }
    }

    /// Runs the GEMM and returns `true`, unless cuBLASLt turns out to have no kernel for it.
    pub(super) fn try_cublaslt(self, output: &mut Tensor) -> Result<bool> {
        let Self { cuda, problem, epilogue, .. } = self;
        let b = problem.b.for_tensor_cores(cuda)?;
        let a = problem.a.for_tensor_cores(cuda)?;
        let b_scales = problem.b.cublaslt_scales(cuda, problem.n)?;
        let a_scales = problem.a.cublaslt_scales(cuda, problem.m)?;
        let input =
            |operand: GemmOperand<'_>, elements: &Tensor, is_transposed: bool, scales: Option<&Tensor>| MatmulInput {
                address: elements.address(),
                layout: column_major_layout(elements.dtype(), elements.shape().rows(), elements.shape().columns()),
                is_transposed,
                scale: scales.map(Tensor::address),
                scale_mode: operand.scale_mode().expect("it suits"),
            };
        let c = if self.accumulates_into_output() { Some(&*output) } else { epilogue.c };

        let mut factors = None;
        if let [Some(a_scale), Some(b_scale)] =
            [problem.a, problem.b].map(|operand| operand.scaled_codes()?.tensor_scale.as_ref())
        {
            factors = Some(alpha_and_beta(cuda, a_scale, b_scale, if c.is_some() { 1.0 } else { 0.0 })?);
        }
        let addresses = |factors: &Tensor| DeviceFactors {
            alpha: factors.address(),
            beta: factors.address() + factors.byte_len() as u64 / 2,
        };

        let matmul = Matmul {
            a: input(problem.b, &b.elements, b.is_k_major, b_scales.as_ref()),
            b: input(problem.a, &a.elements, !a.is_k_major, a_scales.as_ref()),
            factors: factors.as_ref().map(addresses),
            c: c.map(Tensor::address),
            d: output.address(),
            d_layout: column_major_layout(output.dtype(), problem.m, problem.n),
            bias: epilogue.bias.map(Tensor::address),
            has_fast_accum: problem.has_fast_accum,
        };
        if !cuda.gpu.cublaslt()?.try_matmul(cuda.gpu, &matmul)? {
            return Ok(false);
        }

        // The residual is added after the rounding, which cuBLASLt's epilogue cannot do.
        if let Some(residual) = epilogue.residual {
            elementwise::accumulate(cuda.device, output.as_slice_mut(), residual, OutputMode::Accumulate)?;
        }
        Ok(true)
    }

    pub(super) fn probe_cublaslt(self, signature: &str, output_dtype: DType) -> Result<ProbeResult> {
        let gpu = self.cuda.gpu;
        if let Err(cause) = gpu.cublaslt() {
            return Ok(ProbeResult::Failed(cause.to_string()));
        }
        let (name, size) = match self.problem.b.scale_mode() {
            None | Some(ScaleMode::Scalar) => (format!("cublaslt {signature}"), PROBE_SIZE),
            Some(mode) => (format!("cublaslt {signature}, scales {mode:?}"), BLOCK_SCALED_PROBE_SIZE),
        };
        gpu.probe_once(GemmKernel::CublasLt, &name, || {
            self.with_probe_call(size, output_dtype, |call, mut expected, mut found| {
                call.run_any_portable(&mut expected)?;
                ensure!(call.try_cublaslt(&mut found)?, Device, "cuBLASLt", "it has no kernel for this product");
                let tolerance = 0.0;
                probe::compare("output", &found, &expected, tolerance)
            })
        })
    }
}
