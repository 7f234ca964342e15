//! The three matrix products of a linear layer, on operands of any precision, summed in f32.

mod cpu;
mod cuda;
mod few_rows;
mod finish;
pub mod grouped;
mod pack;
#[cfg(target_arch = "x86_64")]
mod pairs;

use crate::device::{Backend, Device};
use crate::error::{Result, ensure, error};
use crate::kernels::activation::{self, Activation};
use crate::kernels::elementwise;
use crate::kernels::quantize::{self, Emit, Emitted};
use crate::tensor::{CompressedTensor, Operand, ScaledCodes, Shape, Tensor};

/// Which axis of each operand is summed over. Operands are matrices of their rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// `input · weightᵀ`
    Forward,
    /// `gradient · weight`
    InputGradient,
    /// `gradientᵀ · input`
    WeightGradient,
}

/// What follows the product, in this order. A back end may run any of it as a kernel of its own.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// Added to the product.
    pub accumulate: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    /// Sees its input rounded to the output's type.
    pub activation: Option<Activation>,
    /// Added to the result rounded to the output's type.
    pub residual: Option<&'a Tensor>,
}

pub struct Multiplied {
    pub emitted: Emitted,
    /// The activation's input.
    pub preactivation: Option<Tensor>,
}

/// An operand as one product reads it.
#[derive(Clone, Copy)]
enum Stored<'a> {
    Dense(&'a Tensor),
    Fp8(&'a ScaledCodes),
    Compressed(&'a CompressedTensor),
}

#[derive(Clone, Copy)]
struct Factor<'a> {
    stored: Stored<'a>,
    /// Whether the sum runs along its rows.
    rowwise: bool,
}

/// `[rows, columns]` of output, each a sum of `depth` products.
#[derive(Clone, Copy)]
struct Problem<'a> {
    left: Factor<'a>,
    right: Factor<'a>,
    rows: usize,
    columns: usize,
    depth: usize,
    /// Whether FP8 sums may stay in the tensor cores.
    is_fast: bool,
}

impl<'a> Problem<'a> {
    fn new(product: Product, left: &'a Operand, right: &'a Operand) -> Result<Self> {
        Self::stacked(product, left, right, 1)
    }

    /// With the sizes of one of the `count` weights that lie one after another in `right`.
    fn stacked(product: Product, left: &'a Operand, right: &'a Operand, count: usize) -> Result<Self> {
        let factor = |operand: &'a Operand, rowwise: bool, count: usize| {
            let stored = match &operand.quantized {
                Some(fp8) => if rowwise { fp8.rowwise() } else { fp8.columnwise() }.map(Stored::Fp8),
                None => operand.dense().map(Stored::Dense).or(operand.compressed.as_deref().map(Stored::Compressed)),
            };
            let stored =
                stored.ok_or_else(|| error!(State, "gemm", "an operand was not cast for the {product:?} product"))?;
            let rows = operand.shape.rows() / count;
            let columns = operand.shape.columns();
            Ok((Factor { stored, rowwise }, if rowwise { (rows, columns) } else { (columns, rows) }))
        };
        let shapes = (left.shape, right.shape);
        let is_fast = product == Product::Forward && right.quantized.as_ref().is_some_and(|fp8| fp8.accumulates_fast);
        let (left, (rows, depth)) = factor(left, product != Product::WeightGradient, 1)?;
        let (right, (columns, right_depth)) = factor(right, product == Product::Forward, count)?;
        ensure!(depth == right_depth, Shape, "gemm", "the shapes {shapes:?} do not fit the {product:?} product");
        Ok(Self { left, right, rows, columns, depth, is_fast })
    }
}

/// [`Product::Forward`] or [`Product::InputGradient`]. The result keeps the leading axes of `left`.
pub fn gemm(
    device: &Device,
    product: Product,
    [left, right]: [&Operand; 2],
    epilogue: Epilogue<'_>,
    emit: &Emit,
) -> Result<Multiplied> {
    let problem = Problem::new(product, left, right)?;
    let shape: Shape = left.shape.with_columns(problem.columns)?;
    let mut output = Tensor::empty(device, &shape, emit.dtype)?;
    if let Backend::Cuda(cuda) = device.backend()
        && let Some(fused) = cuda::fused(cuda, problem, epilogue, &output, emit)?
    {
        return Ok(fused);
    }
    let residual = epilogue.residual.filter(|_| epilogue.activation.is_none());
    multiply(device, problem, Epilogue { residual, ..epilogue }, &mut output, false)?;
    follow(output, epilogue, emit)
}

/// The activation and the cast, as a kernel after the product's.
fn follow(output: Tensor, epilogue: Epilogue<'_>, emit: &Emit) -> Result<Multiplied> {
    let device = output.device();
    let emitted = match (epilogue.activation, epilogue.residual) {
        (None, _) => quantize::quantize(device, &output, emit)?,
        (Some(activation), None) => activation::forward(device, activation, &output, emit)?,
        (Some(activation), Some(residual)) => {
            let activated = activation::forward(device, activation, &output, &Emit::dense(emit.dtype))?;
            elementwise::add(device, &activated.into_dense()?, residual, emit)?
        }
    };
    Ok(Multiplied { emitted, preactivation: epilogue.activation.map(|_| output) })
}

/// [`Product::WeightGradient`], written to `output` or added to it.
pub fn weight_gradient(
    device: &Device,
    [gradient, input]: [&Operand; 2],
    output: &mut Tensor,
    accumulate: bool,
) -> Result<()> {
    let problem = Problem::new(Product::WeightGradient, gradient, input)?;
    output.check("gemm", "the output", device, &[problem.rows, problem.columns], output.dtype())?;
    multiply(device, problem, Epilogue::default(), output, accumulate)
}

/// The product and the epilogue's sums.
fn multiply(
    device: &Device,
    problem: Problem<'_>,
    epilogue: Epilogue<'_>,
    output: &mut Tensor,
    accumulate: bool,
) -> Result<()> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::gemm(cpu, problem, epilogue, output.whole_window(), accumulate),
        Backend::Cuda(cuda) => cuda::gemm(cuda, problem, epilogue, output, accumulate),
    }
}

/// What tensor cores may add to the error of sums of `k` FP8 products, as a share of the result's norm.
pub fn fp8_sum_error(device: &Device, k: usize, is_fast: bool) -> f64 {
    match device.backend() {
        Backend::Cpu(_) => 0.0,
        Backend::Cuda(cuda) => cuda::fp8_sum_error(cuda, k, is_fast),
    }
}
