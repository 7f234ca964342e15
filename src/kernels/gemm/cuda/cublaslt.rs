//! Runs a GEMM on cuBLASLt.
//!
//! cuBLASLt is column-major, and so sees each of our matrices transposed. It therefore computes `Dᵀ = Bᵀ · Aᵀ`: its A
//! is our B, and its B is our A.

use super::GemmCall;
use super::probe::ProbeSize;
use crate::device::cublaslt::{ADDRESS_ALIGNMENT, DataType, Matmul, MatmulInput, MatrixLayout};
use crate::device::{GemmKernel, ProbeResult};
use crate::error::{Result, ensure};
use crate::kernels::OutputMode;
use crate::kernels::gemm::{Epilogue, Problem};
use crate::kernels::gemm_rule::MIN_CUBLASLT_FP8_CAPABILITY;
use crate::kernels::{elementwise, probe};
use crate::tensor::{DType, ScaleLayout, Tensor};

const PROBE_SIZE: ProbeSize = ProbeSize { m: 48, n: 80, k: 96 };
/// What the length of each row must be a multiple of, in bytes.
const ROW_ALIGNMENT: usize = 16;

/// A row-major matrix as cuBLASLt sees it, which is transposed.
fn column_major_layout(dtype: DType, rows: usize, columns: usize) -> MatrixLayout {
    let data_type = match dtype {
        DType::F16 => DataType::F16,
        DType::BF16 => DataType::Bf16,
        DType::E4M3 => DataType::E4M3,
        DType::E5M2 => DataType::E5M2,
        _ => DataType::F32,
    };
    MatrixLayout { data_type, rows: columns, columns: rows }
}

fn is_aligned(tensor: &Tensor) -> bool {
    let row_bytes = tensor.shape().columns() * tensor.dtype().size();
    tensor.address().is_multiple_of(ADDRESS_ALIGNMENT) && row_bytes.is_multiple_of(ROW_ALIGNMENT)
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
        let (Some(a_fp8), Some(b_fp8)) = (a.fp8(), b.fp8()) else {
            return a_dtype == b_dtype && (output_dtype == a_dtype || output_dtype == DType::F32);
        };
        self.cuda.gpu.capability >= MIN_CUBLASLT_FP8_CAPABILITY
            && a_fp8.layout == ScaleLayout::PerTensor
            && b_fp8.layout == ScaleLayout::PerTensor
            && !(a_dtype == DType::E5M2 && b_dtype == DType::E5M2)
            // With FP8 operands and an f32 output, it would take the bias only in bf16.
            && (self.epilogue.bias.is_none() || output_dtype != DType::F32)
    }

    /// Runs the GEMM and returns `true`, unless cuBLASLt turns out to have no kernel for it.
    pub(super) fn try_cublaslt(self, output: &mut Tensor) -> Result<bool> {
        let Self { cuda, problem, epilogue, .. } = self;
        let b = problem.b.for_tensor_cores(cuda)?;
        let a = problem.a.for_tensor_cores(cuda)?;
        let input = |elements: &Tensor, is_transposed: bool, scale: Option<&Tensor>| MatmulInput {
            address: elements.address(),
            layout: column_major_layout(elements.dtype(), elements.shape().rows(), elements.shape().columns()),
            is_transposed,
            scale: scale.map(Tensor::address),
        };
        let c = if self.accumulates_into_output() { Some(&*output) } else { epilogue.c };
        let matmul = Matmul {
            a: input(&b.elements, b.is_k_major, problem.b.fp8().map(|fp8| &fp8.scales)),
            b: input(&a.elements, !a.is_k_major, problem.a.fp8().map(|fp8| &fp8.scales)),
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
        gpu.probe_once(GemmKernel::CublasLt, &format!("cublaslt {signature}"), || {
            self.with_probe_call(PROBE_SIZE, output_dtype, |call, mut expected, mut found| {
                call.run_portable(&mut expected)?;
                ensure!(call.try_cublaslt(&mut found)?, Device, "cuBLASLt", "it has no kernel for this product");
                let tolerance = 0.0;
                probe::compare("output", &found, &expected, tolerance)
            })
        })
    }
}
