//! The bare matrix product.

use crate::error::{Result, ensure, error};
use crate::kernels::gemm::{self, Product};
use crate::kernels::quantize::Emit;
use crate::tensor::{Operand, ScaleLayout, Tensor};

const NAME: &str = "matmul";

/// `input · weightᵀ`, for an input of `[.., k]` and a weight of `[n, k]`, summed in f32.
///
/// They have one dtype, which is the result's. Both are plain, or both were cast by [`Quantizer`](crate::fp8::Quantizer)s
/// under one kind of recipe.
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
    product(Product::Forward, &input.into(), &weight.into())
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
    let of_input = product(Product::InputGradient, gradient, weight)?;
    ensure!(
        of_input.shape() == input.shape(),
        Shape,
        NAME,
        "the gradient has shape {}, which does not fit the input's {}",
        gradient.shape(),
        input.shape()
    );
    check(gradient, input)?;
    let mut of_weight = Tensor::empty(of_input.device(), weight.shape(), weight.dtype())?;
    gemm::weight_gradient(of_input.device(), [gradient, input], &mut of_weight, false).map(|()| (of_input, of_weight))
}

fn product(product: Product, left: &Operand, weight: &Operand) -> Result<Tensor> {
    let shape = weight.shape();
    let device = check(left, weight)?.device();
    let (axis, name, size) = if product == Product::Forward { (1, "input", "k") } else { (0, "gradient", "n") };
    ensure!(
        shape.len() == 2 && left.shape().last() == Some(&shape[axis]),
        Shape,
        NAME,
        "the shapes of the {name} and the weight are {} and {shape}; use [.., {size}] and [n, k]",
        left.shape()
    );
    gemm::gemm(device, product, [left, weight], Default::default(), &Emit::dense(left.dtype()))?.emitted.into_dense()
}

/// One of the tensors, which all share a device.
fn check<'a>(left: &'a Operand, right: &'a Operand) -> Result<&'a Tensor> {
    // The length of a tile's longer side tells the recipes apart.
    let form = |operand: &'a Operand| match operand.quantized().and_then(|fp8| fp8.rowwise().or(fp8.columnwise())) {
        Some(fp8) => Some((
            fp8.codes(),
            Some(if let ScaleLayout::Tiles { rows, columns } = fp8.layout() { rows.max(columns) } else { 0 }),
        )),
        None => operand.dense().map(|tensor| (tensor, None)),
    };
    let ((first, kind), (second, other)) =
        form(left).zip(form(right)).ok_or_else(|| error!(State, NAME, "an operand holds no values"))?;
    ensure!(
        kind == other,
        Config,
        NAME,
        "the operands are cast differently; cast both under one kind of recipe, or neither"
    );
    let dtype = left.dtype();
    let theirs = right.dtype();
    ensure!(
        dtype.is_float() && dtype == theirs,
        DType,
        NAME,
        "the dtypes are {dtype} and {theirs}; use one floating-point type"
    );
    second.check_device(NAME, "an operand", first.device()).map(|()| first)
}
