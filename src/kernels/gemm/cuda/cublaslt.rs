//! Our products in cuBLASLt's terms, and the probe that admits it.
//!
//! It is column-major, so its A is our right operand and its D our output transposed.

use super::Call;
use crate::device::cublaslt::{ALIGNMENT, Matmul, MatrixLayout};
use crate::error::{Error, Result};
use crate::kernels::gemm::{Epilogue, Factor, Problem, Stored};
use crate::kernels::{elementwise, quantize};
use crate::sync::lock;
use crate::tensor::{DType, ScaleLayout, ScaledCodes, Tensor};

pub const OLDEST_FOR_FP8: u32 = 89;
/// Rows, columns and depth. Every sum of this many signs is exact in bf16, and on FP8 tensor cores.
const PROBE: [usize; 3] = [48, 80, 96];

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

impl<'a> Factor<'a> {
    fn tensor(self) -> &'a Tensor {
        match self.stored {
            Stored::Dense(tensor) => tensor,
            Stored::Fp8(codes) => &codes.codes,
            Stored::Compressed(matrix) => &matrix.codes,
        }
    }

    fn codes(self) -> Option<&'a ScaledCodes> {
        if let Stored::Fp8(codes) = self.stored { Some(codes) } else { None }
    }
}

impl Call<'_> {
    pub(super) fn suits_cublaslt(self, output: &Tensor) -> bool {
        let (Problem { left, right, depth, .. }, Epilogue { accumulate: addend, bias, .. }) =
            (self.problem, self.epilogue);
        let dtypes = [left, right].map(|factor| factor.tensor().dtype());
        let types_suit = match left.codes().zip(right.codes()) {
            Some((a, b)) => {
                self.cuda.card.capability >= OLDEST_FOR_FP8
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

    /// All that tells this product from another, but for its size.
    pub(super) fn kind(self, output: &Tensor) -> String {
        let [left, right] = [self.problem.left, self.problem.right].map(|factor| factor.tensor().dtype());
        let addend = if self.accumulate || self.epilogue.accumulate.is_some() { "+addend" } else { "" };
        let bias = if self.epilogue.bias.is_some() { "+bias" } else { "" };
        format!("{}{addend}{bias} {left} {right} {}", self.product_name(), output.dtype())
    }

    /// Whether the library had a kernel for it.
    pub(super) fn run_cublaslt(self, output: &mut Tensor) -> Result<bool> {
        let (cuda, Problem { left, right, rows, columns, .. }) = (self.cuda, self.problem);
        // Its FP8 kernels sum only along the rows of both operands.
        let stored = |factor: Factor<'_>| match factor.codes() {
            Some(codes) if !factor.rowwise => Ok::<_, Error>((quantize::cuda::transposed(cuda, codes)?, true)),
            _ => Ok((factor.tensor().clone(), factor.rowwise)),
        };
        let ((a, a_is_rowwise), (b, b_is_rowwise)) = (stored(right)?, stored(left)?);
        let as_stored = |tensor: &Tensor| layout(tensor, [tensor.shape().rows(), tensor.shape().columns()]);
        let matmul = Matmul {
            layouts: [as_stored(&a), as_stored(&b), layout(output, [rows, columns])],
            addresses: [&a, &b, output].map(Tensor::address),
            transposes: [a_is_rowwise, !b_is_rowwise],
            scales: right.codes().zip(left.codes()).map(|(a, b)| [a.scales.address(), b.scales.address()]),
            c: self.accumulate.then_some(&*output).or(self.epilogue.accumulate).map(Tensor::address),
            bias: self.epilogue.bias.map(Tensor::address),
        };
        let ran = cuda.card.cublaslt()?.run(cuda.card, &matmul)?;
        if let Some(residual) = self.epilogue.residual.filter(|_| ran) {
            elementwise::accumulate(cuda.device, output.whole_window(), residual, true)?;
        }
        Ok(ran)
    }

    /// Probes each kind of product once. A library that is missing does not agree.
    pub(super) fn cublaslt_agrees(self, kind: &str, dtype: DType) -> Result<bool> {
        let Ok(library) = self.cuda.card.cublaslt() else { return Ok(false) };
        if let Some(&agrees) = lock(&library.probes).get(kind) {
            return Ok(agrees);
        }
        let agrees = self.probe(dtype)?;
        lock(&library.probes).insert(kind.to_owned(), agrees);
        Ok(agrees)
    }

    fn probe(self, dtype: DType) -> Result<bool> {
        let (device, [rows, columns, depth]) = (self.cuda.device, PROBE);
        let signs = |shape: &[usize], dtype: DType, seed: usize| {
            let count = shape.iter().product::<usize>();
            let signs = (seed..seed + count).map(|index| (index * index / 7 % 3) as u8);
            let one = if dtype == DType::E4M3 { 0x38 } else { 0x3c };
            match dtype.is_float() {
                true => {
                    Tensor::from_f32(device, shape, dtype, &signs.map(|sign| f32::from(sign) - 1.0).collect::<Vec<_>>())
                }
                false => Tensor::from_bytes(
                    device,
                    shape,
                    dtype,
                    &signs.map(|sign| [one | 0x80, 0, one][usize::from(sign)]).collect::<Vec<_>>(),
                ),
            }
        };
        let like = |factor: Factor<'_>, lines: usize, scale: f32| {
            let tensor =
                signs(&if factor.rowwise { [lines, depth] } else { [depth, lines] }, factor.tensor().dtype(), lines)?;
            let scaled =
                || ScaledCodes::new(tensor.clone(), Tensor::from_slice(device, &[], &[scale])?, ScaleLayout::PerTensor);
            Ok::<_, Error>((factor.codes().map(|_| scaled()).transpose()?, tensor))
        };
        let operands = [like(self.problem.left, rows, 4.0)?, like(self.problem.right, columns, 0.5)?];
        let [left, right] =
            [(self.problem.left, &operands[0]), (self.problem.right, &operands[1])].map(|(factor, (codes, dense))| {
                Factor { stored: codes.as_ref().map_or(Stored::Dense(dense), Stored::Fp8), ..factor }
            });
        let (mut ours, mut theirs) = (signs(&[rows, columns], dtype, 1)?, signs(&[rows, columns], dtype, 1)?);
        let bias = signs(&[columns], dtype, 2)?;
        let probe = Call {
            cuda: self.cuda,
            problem: Problem { left, right, rows, columns, depth },
            epilogue: Epilogue { bias: self.epilogue.bias.map(|_| &bias), ..Epilogue::default() },
            accumulate: self.accumulate || self.epilogue.accumulate.is_some(),
        };
        probe.run_own(&mut ours)?;
        match probe.run_cublaslt(&mut theirs) {
            Ok(false) | Err(Error::Device(_)) => Ok(false),
            other => Ok(other? && ours.to_f32()? == theirs.to_f32()?),
        }
    }
}
