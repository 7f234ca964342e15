//! Our products in cuBLASLt's terms.
//!
//! It is column-major, so its A is our right operand and its D our output transposed.

use super::Call;
use crate::device::cublaslt::{ALIGNMENT, Matmul, MatrixLayout};
use crate::error::Result;
use crate::kernels::elementwise;
use crate::kernels::gemm::{Epilogue, Problem};
use crate::kernels::gemm_rule::OLDEST_FOR_LIBRARY_FP8;
use crate::tensor::{DType, ScaleLayout, Tensor};

fn layout(tensor: &Tensor, [rows, columns]: [usize; 2]) -> MatrixLayout {
    let data_type = match tensor.dtype() {
        DType::F16 => 2,
        DType::BF16 => 14,
        DType::E4M3 => 28,
        DType::E5M2 => 29,
        _ => 0,
    };
    MatrixLayout { data_type, rows: columns, columns: rows }
}

impl Call<'_> {
    pub(super) fn suits_cublaslt(self, output: &Tensor) -> bool {
        let Problem { a: left, b: right, k: depth, .. } = self.problem;
        let Epilogue { accumulate: addend, bias, .. } = self.epilogue;
        let dtypes = [left, right].map(|factor| factor.tensor().dtype());
        let types_suit = match left.codes().zip(right.codes()) {
            Some((a, b)) => {
                self.cuda.gpu.capability >= OLDEST_FOR_LIBRARY_FP8
                    && [a.layout, b.layout] == [ScaleLayout::PerTensor; 2]
                    && dtypes != [DType::E5M2; 2]
                    // Beside an f32 result it would take the bias only in bf16.
                    && (bias.is_none() || output.dtype() != DType::F32)
            }
            None => dtypes[0] == dtypes[1] && [dtypes[0], DType::F32].contains(&output.dtype()),
        };
        let mut all = [left.tensor(), right.tensor(), output].into_iter().chain(addend).chain(bias);
        types_suit
            && depth > 0
            && !(self.accumulate && addend.is_some())
            && addend.iter().chain(&bias).all(|tensor| tensor.dtype() == output.dtype())
            && all.all(|tensor| {
                tensor.address().is_multiple_of(ALIGNMENT)
                    && (tensor.shape().columns() * tensor.dtype().size()).is_multiple_of(16)
            })
    }

    /// Whether the library had a kernel for it.
    pub(super) fn run_cublaslt(self, output: &mut Tensor) -> Result<bool> {
        let cuda = self.cuda;
        let Problem { a: left, b: right, m: rows, n: columns, .. } = self.problem;
        let (a, a_is_rowwise) = right.for_tensor_cores(cuda)?;
        let (b, b_is_rowwise) = left.for_tensor_cores(cuda)?;
        let as_stored = |tensor: &Tensor| layout(tensor, [tensor.shape().rows(), tensor.shape().columns()]);
        let matmul = Matmul {
            layouts: [as_stored(&a), as_stored(&b), layout(output, [rows, columns])],
            addresses: [&a, &b, output].map(Tensor::address),
            transposes: [a_is_rowwise, !b_is_rowwise],
            scales: right.codes().zip(left.codes()).map(|(a, b)| [a.scales.address(), b.scales.address()]),
            c: self.accumulate.then_some(&*output).or(self.epilogue.accumulate).map(Tensor::address),
            bias: self.epilogue.bias.map(Tensor::address),
            is_fast: self.problem.has_fast_accum,
        };
        let ran = cuda.gpu.cublaslt()?.run(cuda.gpu, &matmul)?;
        if let Some(residual) = self.epilogue.residual.filter(|_| ran) {
            elementwise::accumulate(cuda.device, output.whole_window(), residual, true)?;
        }
        Ok(ran)
    }
}
