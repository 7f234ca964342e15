//! The small GEMMs on which another kernel must give the portable kernel's result before it is used.
//!
//! Their values are -1, 0 and 1, and their scales powers of two. So every sum is exact, even on FP8 tensor cores.

use super::GemmCall;
use crate::device::Device;
use crate::error::Result;
use crate::kernels::gemm::{ActivationBackward, Epilogue, GemmOperand, Problem, Storage};
use crate::kernels::groups::Groups;
use crate::kernels::probe;
use crate::tensor::{DType, RowForm, ScaleLayout, ScaledCodes, Shape, Tensor};

const OUTPUT_SEED: usize = 1;
const BIAS_SEED: usize = 2;
const ADDEND_SEED: usize = 3;
/// The scales of each operand take the seed after its own.
const A_SEED: usize = 4;
const B_SEED: usize = 6;
const E4M3_ONE: u8 = 0x38;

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
        let is_wgrad = !self.problem.a.is_k_major;
        let groups = self.problem.groups.map(|_| ragged_groups(device, if is_wgrad { k } else { m })).transpose()?;
        let group_count = groups.as_ref().map_or(1, Groups::count);
        // Each group has a weight of its own, or in wgrad an output.
        let stacked_weights = if is_wgrad { 1 } else { group_count };
        let stacked_outputs = if is_wgrad { group_count } else { 1 };

        let a_shape = if is_wgrad { [k, m] } else { [m, k] };
        let b_shape = if self.problem.b.is_k_major { [stacked_weights * n, k] } else { [stacked_weights * k, n] };
        let a = ProbeOperand::like(device, self.problem.a, a_shape, groups.as_ref(), A_SEED)?;
        let b = ProbeOperand::like(device, self.problem.b, b_shape, groups.as_ref(), B_SEED)?;
        let bias = random_signs(device, &[stacked_weights * n], output_dtype, BIAS_SEED)?;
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
        let problem = Problem { a: a.borrow(), b: b.borrow(), m, n, k, groups: groups.as_ref(), ..self.problem };
        let new_output = || random_signs(device, &[stacked_outputs * m, n], output_dtype, OUTPUT_SEED);
        compare(GemmCall { problem, epilogue, ..self }, new_output()?, new_output()?)
    }
}

/// Three groups, of which one is empty and none ends where a tile does.
fn ragged_groups(device: &Device, rows: usize) -> Result<Groups> {
    Ok(Groups { offsets: Tensor::from_slice(device, &[4], &[0, 11, 11, rows as i32])?, rows })
}

/// Owns the tensors of one operand of a probe.
struct ProbeOperand {
    elements: Tensor,
    /// The same elements with their scales, if they are FP8.
    fp8: Option<ScaledCodes>,
    is_k_major: bool,
}

impl ProbeOperand {
    /// Has the dtype and layouts of `original`. With `groups`, it has scales for as many groups of its rows.
    fn like(
        device: &Device,
        original: GemmOperand<'_>,
        shape: [usize; 2],
        groups: Option<&Groups>,
        seed: usize,
    ) -> Result<Self> {
        let is_k_major = original.is_k_major;
        let dtype = original.elements().dtype();
        let elements = random_signs(device, &[shape[0], dtype.elements_for(shape[1])], dtype, seed)?;
        let Some(&ScaledCodes { layout, row_form, ref scales, ref tensor_scale, .. }) = original.scaled_codes() else {
            return Ok(Self { elements, fp8: None, is_k_major });
        };
        let scales_shape = match (groups.filter(|_| row_form == RowForm::Unchanged), layout) {
            (None, _) => layout.scales_shape(&Shape::new(&shape)?),
            (Some(groups), ScaleLayout::PerTensor) => vec![groups.count()],
            (Some(groups), ScaleLayout::Tiles { rows, columns }) => {
                vec![Groups { rows: shape[0], ..groups.clone() }.max_row_tiles(rows), shape[1].div_ceil(columns)]
            }
        };
        let scales = random_scales(device, &scales_shape, scales.dtype(), seed + 1)?;
        let new_tensor_scale = |_| random_scales(device, &Vec::from_iter(groups.map(Groups::count)), DType::F32, seed);
        let tensor_scale = tensor_scale.as_ref().map(new_tensor_scale).transpose()?;
        let fp8 = ScaledCodes { tensor_scale, row_form, ..ScaledCodes::unchecked(elements.clone(), scales, layout) };
        Ok(Self { elements, fp8: Some(fp8), is_k_major })
    }

    fn borrow(&self) -> GemmOperand<'_> {
        let storage = self.fp8.as_ref().map_or(Storage::Dense(&self.elements), Storage::Quantized);
        GemmOperand { storage, is_k_major: self.is_k_major }
    }
}

/// One of `options` for each element of `shape`.
fn random_choices<T: Copy>(shape: &[usize], options: [T; 3], seed: usize) -> Vec<T> {
    probe::uniform(seed as u64, shape.iter().product()).map(|value| options[(3.0 * value) as usize]).collect()
}

/// A tensor of 1/2, 1/4 and 1/8.
fn random_scales(device: &Device, shape: &[usize], dtype: DType, seed: usize) -> Result<Tensor> {
    const E8M0_ONE: u8 = 127;
    const E4M3_BINADE: u8 = 8;
    let bytes = match dtype {
        DType::E8M0 => [1, 2, 3].map(|binades| E8M0_ONE - binades),
        DType::E4M3 => [1, 2, 3].map(|binades| E4M3_ONE - binades * E4M3_BINADE),
        _ => return Tensor::from_slice(device, shape, &random_choices(shape, [0.5f32, 0.25, 0.125], seed)),
    };
    Tensor::from_bytes(device, shape, dtype, &random_choices(shape, bytes, seed))
}

/// A tensor of -1, 0 and 1.
fn random_signs(device: &Device, shape: &[usize], dtype: DType, seed: usize) -> Result<Tensor> {
    const SIGN_BIT: u8 = 0x80;
    const E5M2_ONE: u8 = 0x3c;
    if dtype.is_float() {
        return Tensor::from_f32(device, shape, dtype, &random_choices(shape, [-1.0, 0.0, 1.0], seed));
    }
    if dtype == DType::E2M1X2 {
        // These are 1 and -1, 0 and 1, and -1 and 0.
        return Tensor::from_bytes(device, shape, dtype, &random_choices(shape, [0xa2, 0x20, 0x0a], seed));
    }
    let one = if dtype == DType::E4M3 { E4M3_ONE } else { E5M2_ONE };
    Tensor::from_bytes(device, shape, dtype, &random_choices(shape, [SIGN_BIT | one, 0, one], seed))
}
