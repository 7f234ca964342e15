//! The three GEMMs of a linear layer (fprop, dgrad and wgrad), on operands of any precision, accumulated in f32.
//!
//! Each computes `D[m, n] = A[m, k] · B[k, n]` on row-major tensors. An operand is *K-major* if `k` is its contiguous
//! axis, so that it is stored as `[m, k]` or `[n, k]`. Otherwise it is *MN-major*, and stored as `[k, m]` or `[k, n]`.
//!
//! | GEMM | A | B |
//! |---|---|---|
//! | fprop | input, K-major | weight, K-major |
//! | dgrad | grad_output, K-major | weight, MN-major |
//! | wgrad | grad_output, MN-major | input, MN-major |

pub mod batched;
pub mod chunked;
mod cpu;
mod cuda;
pub mod grouped;

use crate::device::{Backend, Device};
use crate::error::{Result, ensure, error};
use crate::kernels::activation::{self, Activation};
use crate::kernels::groups::Groups;
use crate::kernels::quantize::{self, Emit, Emitted};
use crate::kernels::{OutputMode, elementwise};
use crate::tensor::{CompressedTensor, DType, Operand, RowForm, ScaledCodes, Tensor};

/// Which of a linear layer's GEMMs to run. An operand's leading axes are flattened into its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GemmKind {
    /// `input · weightᵀ`
    Fprop,
    /// `grad_output · weight`
    Dgrad,
    /// `grad_outputᵀ · input`
    Wgrad,
}

/// The steps that follow `A · B`, in this order. A back end may run any of them as a separate kernel.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// `[m, n]`, added to the f32 accumulators. It is the C matrix of cuBLAS.
    pub c: Option<&'a Tensor>,
    /// `[n]`, added to the f32 accumulators.
    pub bias: Option<&'a Tensor>,
    /// Its input is first rounded to the output's dtype.
    pub activation: Option<Activation>,
    /// Added after the result has been rounded to the output's dtype.
    pub residual: Option<&'a Tensor>,
    /// Takes dgrad's result back through an activation. It rules out `activation` and `residual`.
    pub activation_backward: Option<ActivationBackward<'a>>,
    /// Asks for [`GemmOutput::transposed_a`], because a wgrad will read A.
    pub wants_transposed_a: bool,
}

impl Epilogue<'_> {
    /// The steps that every GEMM kernel can take. [`activate_and_cast`] runs the others.
    fn before_activation(self) -> Self {
        // A residual comes after the activation, so the GEMM can add it only if there is none.
        let residual = if self.activation.is_none() { self.residual } else { None };
        Self { activation: None, activation_backward: None, residual, ..self }
    }

    /// Checks that a dgrad's `output` is the gradient of the activation's output.
    fn check_activation_backward(self, output: &Tensor) -> Result<()> {
        let Some(ActivationBackward { activation, preactivation }) = self.activation_backward else { return Ok(()) };
        assert!(self.activation.is_none() && self.residual.is_none());
        let shape = activation.output_shape(preactivation.shape())?;
        output.check("activation", "the gradient", preactivation.device(), &shape, preactivation.dtype())
    }
}

/// Rounds the result to the output's dtype, and multiplies it by the activation's slope.
#[derive(Clone, Copy)]
pub struct ActivationBackward<'a> {
    pub activation: Activation,
    /// The activation's input in the forward pass.
    pub preactivation: &'a Tensor,
}

/// The results of a GEMM and its epilogue.
pub struct GemmOutput {
    /// What the caller's [`Emit`] asked for.
    pub emitted: Emitted,
    /// The activation's input, if there is an activation. The backward pass needs it.
    pub preactivation: Option<Tensor>,
    /// A's FP8 codes in the layout of [`ScaledCodes::transposed`], if the epilogue asked for them.
    ///
    /// Only Hopper's kernel writes them, and only under per-tensor scaling. A wgrad has the same `m * n * k`, so it
    /// then wants them too.
    pub transposed_a: Option<Tensor>,
}

/// The copy of an [`Operand`] that one GEMM reads.
#[derive(Clone, Copy)]
enum Storage<'a> {
    Dense(&'a Tensor),
    /// FP8 or FP4.
    Quantized(&'a ScaledCodes),
    Compressed(&'a CompressedTensor),
}

/// The A or B operand.
#[derive(Clone, Copy)]
struct GemmOperand<'a> {
    storage: Storage<'a>,
    is_k_major: bool,
}

impl<'a> GemmOperand<'a> {
    /// Picks the copy that `kind` needs. In FP8 that is the rowwise one if K-major, and else the columnwise one.
    fn new(operand: &'a Operand, is_k_major: bool, kind: GemmKind) -> Result<Self> {
        let storage = match &operand.quantized {
            Some(fp8) if is_k_major => fp8.rowwise().map(Storage::Quantized),
            Some(fp8) => fp8.columnwise().map(Storage::Quantized),
            None => operand.dense().map(Storage::Dense).or(operand.compressed.as_deref().map(Storage::Compressed)),
        };
        let storage = storage.ok_or_else(|| error!(State, "gemm", "an operand was not cast for the {kind:?} GEMM"))?;
        Ok(Self { storage, is_k_major })
    }

    /// Its codes with their scales, if it is FP8 or FP4.
    fn scaled_codes(self) -> Option<&'a ScaledCodes> {
        if let Storage::Quantized(fp8) = self.storage { Some(fp8) } else { None }
    }

    fn row_form(self) -> RowForm {
        self.scaled_codes().map_or(RowForm::Unchanged, |fp8| fp8.row_form)
    }

    /// Its values or its codes, without any scales.
    fn elements(self) -> &'a Tensor {
        match self.storage {
            Storage::Dense(tensor) => tensor,
            Storage::Quantized(fp8) => &fp8.codes,
            Storage::Compressed(matrix) => &matrix.codes,
        }
    }
}

/// The operands and sizes of one GEMM.
#[derive(Clone, Copy)]
struct Problem<'a> {
    a: GemmOperand<'a>,
    b: GemmOperand<'a>,
    m: usize,
    n: usize,
    k: usize,
    /// Whether FP8 partial sums may stay in the tensor cores, without periodic promotion to f32.
    has_fast_accum: bool,
    /// Present if a GPU runs all groups of a grouped GEMM at once. They divide `m` in fprop and dgrad, and `k` in
    /// wgrad. That size is their total, and the other two are one group's.
    groups: Option<&'a Groups>,
}

impl<'a> Problem<'a> {
    fn new(kind: GemmKind, a: &'a Operand, b: &'a Operand) -> Result<Self> {
        Self::with_stacked_b(kind, a, b, 1)
    }

    /// For a `b` that stacks `weight_count` weights along its rows. The sizes are those of one weight.
    fn with_stacked_b(kind: GemmKind, a: &'a Operand, b: &'a Operand, weight_count: usize) -> Result<Self> {
        let is_a_k_major = kind != GemmKind::Wgrad;
        let is_b_k_major = kind == GemmKind::Fprop;
        let a_operand = GemmOperand::new(a, is_a_k_major, kind)?;
        let b_operand = GemmOperand::new(b, is_b_k_major, kind)?;
        ensure!(
            a_operand.row_form() == b_operand.row_form(),
            Config,
            "gemm",
            "the operands of the {kind:?} GEMM do not match; cast each for its own role, under one recipe"
        );
        let a_rows = a_operand.scaled_codes().and_then(ScaledCodes::padded_rows).unwrap_or(a.shape.rows());
        let b_rows =
            b_operand.scaled_codes().and_then(ScaledCodes::padded_rows).unwrap_or(b.shape.rows() / weight_count);
        let problem = Self {
            a: a_operand,
            b: b_operand,
            m: if is_a_k_major { a_rows } else { a.shape.columns() },
            n: if is_b_k_major { b_rows } else { b.shape.columns() },
            k: if is_a_k_major { a.shape.columns() } else { a_rows },
            has_fast_accum: kind == GemmKind::Fprop && b.quantized.as_ref().is_some_and(|fp8| fp8.accumulates_fast),
            groups: None,
        };

        let k_of_b = if is_b_k_major { b.shape.columns() } else { b_rows };
        let shapes = (a.shape, b.shape);
        ensure!(problem.k == k_of_b, Shape, "gemm", "the shapes {shapes:?} do not fit the {kind:?} GEMM");
        Ok(problem)
    }
}

/// Runs fprop or dgrad. The result keeps the leading axes of `a`.
pub fn gemm(
    device: &Device,
    kind: GemmKind,
    a: &Operand,
    b: &Operand,
    epilogue: Epilogue<'_>,
    emit: &Emit,
) -> Result<GemmOutput> {
    let problem = Problem::new(kind, a, b)?;
    let mut output = Tensor::empty(device, &a.shape.with_columns(problem.n)?, emit.dtype)?;
    epilogue.check_activation_backward(&output)?;
    if let Backend::Cuda(cuda) = device.backend()
        && let Some(fused) = cuda::try_fused_gemm(cuda, problem, epilogue, &output, emit)?
    {
        return Ok(fused);
    }

    let transposed_a = gemm_into(device, problem, epilogue.before_activation(), &mut output, OutputMode::Overwrite)?;
    Ok(GemmOutput { transposed_a, ..activate_and_cast(output, epilogue, emit)? })
}

/// Runs the unfused end of the epilogue on a GEMM's `output`: either pass of the activation, a residual after it, and
/// the cast.
fn activate_and_cast(output: Tensor, epilogue: Epilogue<'_>, emit: &Emit) -> Result<GemmOutput> {
    let device = output.device();
    let Some(activation) = epilogue.activation else {
        let emitted = match epilogue.activation_backward {
            Some(step) => activation::backward(device, step.activation, step.preactivation, &output, emit)?,
            None => quantize::quantize(device, &output, emit)?,
        };
        return Ok(GemmOutput { emitted, preactivation: None, transposed_a: None });
    };
    let emitted = if let Some(residual) = epilogue.residual {
        let activated = activation::forward(device, activation, &output, &Emit::dense(emit.dtype))?;
        elementwise::add(device, &activated.into_dense()?, residual, emit)?
    } else {
        activation::forward(device, activation, &output, emit)?
    };
    Ok(GemmOutput { emitted, preactivation: Some(output), transposed_a: None })
}

/// Runs wgrad, and writes it to `output` or adds it to that.
pub fn wgrad(
    device: &Device,
    grad_output: &Operand,
    input: &Operand,
    output: &mut Tensor,
    mode: OutputMode,
) -> Result<()> {
    let problem = Problem::new(GemmKind::Wgrad, grad_output, input)?;
    output.check("gemm", "the output", device, &[problem.m, problem.n], output.dtype())?;
    gemm_into(device, problem, Epilogue::default(), output, mode).map(drop)
}

/// Runs the GEMM with an `epilogue` that has no activation, and returns [`GemmOutput::transposed_a`].
fn gemm_into(
    device: &Device,
    problem: Problem<'_>,
    epilogue: Epilogue<'_>,
    output: &mut Tensor,
    mode: OutputMode,
) -> Result<Option<Tensor>> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::gemm(cpu, problem, epilogue, output.as_slice_mut(), mode).map(|()| None),
        Backend::Cuda(cuda) => {
            output.make_unique()?;
            cuda::gemm(cuda, problem, epilogue, output, mode)
        }
    }
}

/// The error that tensor cores may add to sums of `k` products of `element`, relative to the result's norm.
pub fn sum_error(device: &Device, element: DType, k: usize, has_fast_accum: bool) -> f64 {
    match device.backend() {
        Backend::Cpu(_) => 0.0,
        Backend::Cuda(_) if element == DType::E2M1X2 => cuda::fp4_sum_error(k),
        Backend::Cuda(cuda) => cuda::fp8_sum_error(cuda, k, has_fast_accum),
    }
}
