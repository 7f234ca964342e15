//! A GEMM without parameters, collectives or an epilogue.

use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::kernels::OutputMode;
use crate::kernels::gemm::{self, GemmKind};
use crate::kernels::quantize::Emit;
use crate::tensor::{Operand, ScaleLayout, Tensor};

const NAME: &str = "matmul";

/// `input · weightᵀ`, for an input of `[.., k]` and a weight of `[n, k]`, summed in f32.
///
/// They have one dtype, which is the result's. Both are plain, or both were cast by
/// [`Quantizer`](crate::fp8::Quantizer)s under one kind of recipe.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let input = Tensor::from_slice(&device, &[1, 2], &[1.0f32, 2.0])?;
/// let weight = Tensor::from_slice(&device, &[3, 2], &[1.0f32, 0.0, 0.0, 1.0, 10.0, 10.0])?;
/// assert_eq!(ops::matmul(&input, &weight)?.to_f32()?, [1.0, 2.0, 30.0]);
/// # Ok::<(), ottava::Error>(())
/// ```
pub fn matmul(input: impl Into<Operand>, weight: impl Into<Operand>) -> Result<Tensor> {
    multiply_by_weight(GemmKind::Fprop, &input.into(), &weight.into())
}

/// The gradients of the input and of the weight. The result's `gradient` is cast if they are.
pub fn matmul_backward(
    input: impl Into<Operand>,
    weight: impl Into<Operand>,
    gradient: impl Into<Operand>,
) -> Result<(Tensor, Tensor)> {
    let input = &input.into();
    let weight = &weight.into();
    let gradient = &gradient.into();
    let grad_input = multiply_by_weight(GemmKind::Dgrad, gradient, weight)?;
    ensure!(
        grad_input.shape() == input.shape(),
        Shape,
        NAME,
        "the gradient has shape {}, which does not fit the input's {}",
        gradient.shape(),
        input.shape()
    );

    let device = check_operands(gradient, input)?;
    let mut grad_weight = Tensor::empty(device, weight.shape(), weight.dtype())?;
    gemm::wgrad(device, gradient, input, &mut grad_weight, OutputMode::Overwrite)?;
    Ok((grad_input, grad_weight))
}

/// The fprop GEMM, whose A operand is the input, or the dgrad GEMM, whose A operand is the gradient.
fn multiply_by_weight(kind: GemmKind, a: &Operand, weight: &Operand) -> Result<Tensor> {
    let device = check_operands(a, weight)?;
    let is_fprop = kind == GemmKind::Fprop;
    let weight_shape = weight.shape();
    let contracted_axis = if is_fprop { 1 } else { 0 };
    ensure!(
        weight_shape.len() == 2 && a.shape().last() == Some(&weight_shape[contracted_axis]),
        Shape,
        NAME,
        "the shapes of the {} and the weight are {} and {weight_shape}; use [.., {}] and [n, k]",
        if is_fprop { "input" } else { "gradient" },
        a.shape(),
        if is_fprop { "k" } else { "n" }
    );
    gemm::gemm(device, kind, a, weight, Default::default(), &Emit::dense(a.dtype()))?.emitted.into_dense()
}

/// The kind of recipe that an operand was cast under.
#[derive(PartialEq)]
enum CastKind {
    NotCast,
    PerTensor,
    /// These tell the recipes apart, whichever way the tiles lie.
    Tiled {
        longer_side: usize,
        is_fp4: bool,
    },
}

/// The tensor that a GEMM reads of an operand, and how it was cast.
struct GemmInput<'a> {
    data: &'a Tensor,
    cast: CastKind,
}

fn gemm_input(operand: &Operand) -> Result<GemmInput<'_>> {
    if let Some(fp8) = operand.quantized().and_then(|quantized| quantized.rowwise().or(quantized.columnwise())) {
        let cast = match fp8.layout() {
            ScaleLayout::Tiles { rows, columns } => {
                CastKind::Tiled { longer_side: rows.max(columns), is_fp4: fp8.is_fp4() }
            }
            ScaleLayout::PerTensor => CastKind::PerTensor,
        };
        return Ok(GemmInput { data: fp8.codes(), cast });
    }
    let dense = operand.dense().ok_or_else(|| error!(State, NAME, "an operand holds no values"))?;
    Ok(GemmInput { data: dense, cast: CastKind::NotCast })
}

/// Checks that both operands have the same kind of cast, dtype and device, and returns that device.
fn check_operands<'a>(a: &'a Operand, b: &Operand) -> Result<&'a Device> {
    let a_input = gemm_input(a)?;
    let b_input = gemm_input(b)?;
    ensure!(
        a_input.cast == b_input.cast,
        Config,
        NAME,
        "the operands are cast differently; cast both under one kind of recipe, or neither"
    );
    ensure!(
        a.dtype().is_float() && a.dtype() == b.dtype(),
        DType,
        NAME,
        "the dtypes are {} and {}; use one floating-point type",
        a.dtype(),
        b.dtype()
    );
    b_input.data.check_device(NAME, "an operand", a_input.data.device())?;
    Ok(a_input.data.device())
}
