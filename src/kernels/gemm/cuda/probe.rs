//! The small GEMMs on which another kernel must give the portable kernel's result before it is used.
//!
//! Their values are -1, 0 and 1, and their scales powers of two. So every sum is exact, even on FP8 tensor cores.

use super::GemmCall;
use crate::device::Device;
use crate::error::Result;
use crate::kernels::gemm::{ActivationBackward, Epilogue, GemmOperand, Problem, Storage};
use crate::kernels::probe;
use crate::tensor::{DType, ScaledCodes, Tensor};

const OUTPUT_SEED: usize = 1;
const BIAS_SEED: usize = 2;
const ADDEND_SEED: usize = 3;

#[derive(Clone, Copy)]
pub struct ProbeSize {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl GemmCall<'_> {
    /// Calls `compare` with a GEMM like this one but of `size`, and with two equal outputs to start from.
    pub(super) fn with_probe_call(
        self,
        size: ProbeSize,
        output_dtype: DType,
        compare: impl FnOnce(GemmCall<'_>, Tensor, Tensor) -> Result<()>,
    ) -> Result<()> {
        let device = self.cuda.device;
        let ProbeSize { m, n, k } = size;
        let a = ProbeOperand::like(device, self.problem.a, m, k)?;
        let b = ProbeOperand::like(device, self.problem.b, n, k)?;
        let bias = random_signs(device, &[n], output_dtype, BIAS_SEED)?;
        let addend = random_signs(device, &[m, n], output_dtype, ADDEND_SEED)?;

        let epilogue = Epilogue {
            c: self.epilogue.c.and(Some(&addend)),
            bias: self.epilogue.bias.and(Some(&bias)),
            residual: self.epilogue.residual.and(Some(&addend)),
            activation_backward: self
                .epilogue
                .activation_backward
                .map(|step| ActivationBackward { preactivation: &addend, ..step }),
            ..self.epilogue
        };
        let problem = Problem { a: a.borrow(), b: b.borrow(), m, n, k, ..self.problem };
        let new_output = || random_signs(device, &[m, n], output_dtype, OUTPUT_SEED);
        compare(GemmCall { problem, epilogue, ..self }, new_output()?, new_output()?)
    }
}

/// Owns the tensors of one operand of a probe.
struct ProbeOperand {
    elements: Tensor,
    /// The same elements with their scales, if they are FP8.
    fp8: Option<ScaledCodes>,
    is_k_major: bool,
}

impl ProbeOperand {
    /// Has the dtype and layouts of `original`. `mn` is its size along `m` or `n`.
    fn like(device: &Device, original: GemmOperand<'_>, mn: usize, k: usize) -> Result<Self> {
        let is_k_major = original.is_k_major;
        let shape = if is_k_major { [mn, k] } else { [k, mn] };
        // A probe's m and n differ, so this gives A and B different values.
        let seed = mn;
        let elements = random_signs(device, &shape, original.elements().dtype(), seed)?;
        let Some(&ScaledCodes { layout, ref scales, .. }) = original.fp8() else {
            return Ok(Self { elements, fp8: None, is_k_major });
        };
        let scales_shape = layout.scales_shape(elements.shape());
        let scales = if scales.dtype() == DType::E8M0 {
            // The same three values, as biased exponents.
            let exponents = random_choices(&scales_shape, [126, 125, 124], seed + 1);
            Tensor::from_bytes(device, &scales_shape, DType::E8M0, &exponents)?
        } else {
            Tensor::from_slice(device, &scales_shape, &random_choices(&scales_shape, [0.5f32, 0.25, 0.125], seed + 1))?
        };
        let fp8 = ScaledCodes::new(elements.clone(), scales, layout)?;
        Ok(Self { elements, fp8: Some(fp8), is_k_major })
    }

    fn borrow(&self) -> GemmOperand<'_> {
        let storage = self.fp8.as_ref().map_or(Storage::Dense(&self.elements), Storage::Fp8);
        GemmOperand { storage, is_k_major: self.is_k_major }
    }
}

/// One of `options` for each element of `shape`.
fn random_choices<T: Copy>(shape: &[usize], options: [T; 3], seed: usize) -> Vec<T> {
    probe::uniform(seed as u64, shape.iter().product()).map(|value| options[(3.0 * value) as usize]).collect()
}

/// A tensor of -1, 0 and 1.
fn random_signs(device: &Device, shape: &[usize], dtype: DType, seed: usize) -> Result<Tensor> {
    const SIGN_BIT: u8 = 0x80;
    const E4M3_ONE: u8 = 0x38;
    const E5M2_ONE: u8 = 0x3c;
    if dtype.is_float() {
        return Tensor::from_f32(device, shape, dtype, &random_choices(shape, [-1.0, 0.0, 1.0], seed));
    }
    let one = if dtype == DType::E4M3 { E4M3_ONE } else { E5M2_ONE };
    Tensor::from_bytes(device, shape, dtype, &random_choices(shape, [SIGN_BIT | one, 0, one], seed))
}
