//! Small products on which a candidate must give the portable kernel's bits.

use super::Call;
use crate::error::{Error, Result};
use crate::kernels::gemm::{Epilogue, GemmOperand, Problem, Storage};
use crate::kernels::probe;
use crate::tensor::{DType, ScaledCodes, Tensor};

impl Call<'_> {
    /// Hands `agrees` a call like this one of the given rows, columns and depth, and two equal outputs to start from.
    ///
    /// Its values are signs and its scales powers of two, so every sum is exact, even on FP8 tensor cores.
    pub(super) fn probe(
        self,
        [rows, columns, depth]: [usize; 3],
        dtype: DType,
        agrees: impl FnOnce(Call<'_>, [Tensor; 2]) -> Result<()>,
    ) -> Result<()> {
        let device = self.cuda.device;
        let choices = |shape: &[usize], seed: usize| {
            probe::uniform(seed as u64, shape.iter().product()).map(|value| (3.0 * value) as usize)
        };
        let signs = |shape: &[usize], dtype: DType, seed: usize| {
            if dtype.is_float() {
                let values: Vec<_> = choices(shape, seed).map(|sign| sign as f32 - 1.0).collect();
                return Tensor::from_f32(device, shape, dtype, &values);
            }
            let one = if dtype == DType::E4M3 { 0x38 } else { 0x3c };
            let codes: Vec<_> = choices(shape, seed).map(|sign| [one | 0x80, 0, one][sign]).collect();
            Tensor::from_bytes(device, shape, dtype, &codes)
        };
        let like = |factor: GemmOperand<'_>, lines: usize| {
            let shape = if factor.is_k_major { [lines, depth] } else { [depth, lines] };
            let tensor = signs(&shape, factor.tensor().dtype(), lines)?;
            let scaled = |ScaledCodes { layout, .. }: &ScaledCodes| {
                let shape = layout.scales_shape(tensor.shape());
                let scales: Vec<_> = choices(&shape, lines + 1).map(|choice| [0.5f32, 0.25, 0.125][choice]).collect();
                ScaledCodes::new(tensor.clone(), Tensor::from_slice(device, &shape, &scales)?, *layout)
            };
            Ok::<_, Error>((factor.codes().map(scaled).transpose()?, tensor))
        };
        let operands = [like(self.problem.a, rows)?, like(self.problem.b, columns)?];
        let [left, right] =
            [(self.problem.a, &operands[0]), (self.problem.b, &operands[1])].map(|(factor, (codes, dense))| {
                GemmOperand { storage: codes.as_ref().map_or(Storage::Dense(dense), Storage::Fp8), ..factor }
            });
        let bias = signs(&[columns], dtype, 2)?;
        let term = signs(&[rows, columns], dtype, 3)?;
        let Epilogue { accumulate, activation, residual, .. } = self.epilogue;
        let [accumulate, residual] = [accumulate, residual].map(|wanted| wanted.map(|_| &term));
        let call = Call {
            problem: Problem { a: left, b: right, m: rows, n: columns, k: depth, ..self.problem },
            epilogue: Epilogue { accumulate, bias: self.epilogue.bias.map(|_| &bias), activation, residual },
            ..self
        };
        agrees(call, [signs(&[rows, columns], dtype, 1)?, signs(&[rows, columns], dtype, 1)?])
    }
}
