//! GEMMs on a GPU. Four kernels can run them: our `portable`, `multistage` and `hopper`, and NVIDIA's `cublaslt`.
//!
//! `select` picks one for each call, and `probe` has it prove itself on a small GEMM before its first use.

mod accuracy;
pub mod batched;
mod cublaslt;
mod hopper;
mod multistage;
mod portable;
mod probe;
mod select;
mod widen;

use super::{Epilogue, GemmOperand, GemmOutput, Problem, Storage};
use crate::device::{Cuda, GemmKernel};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::compress;
use crate::kernels::cuda::args::{Array, Matrix};
use crate::kernels::cuda::kernel_argument;
use crate::kernels::quantize::scale_layouts::{self, Arrangement};
use crate::kernels::quantize::{self, Emit};
use crate::tensor::{ScaleLayout, ScaledCodes, Tensor};
pub(super) use accuracy::{fp4_sum_error, fp8_sum_error};
use multistage::MultistageCall;

// `cuda/gemm.cuh` describes the fields.
kernel_argument! {
    struct GemmInput {
        matrix: Matrix,
        is_k_major: i64,
    }

    struct Gemm {
        a: GemmInput,
        b: GemmInput,
        m: usize,
        n: usize,
        k: usize,
        d: Array,
        previous_d: Array,
        c: Array,
        bias: Array,
        residual: Array,
    }
}

/// One GEMM, with everything but its output that decides which kernels can run it.
#[derive(Clone, Copy)]
struct GemmCall<'a> {
    cuda: Cuda<'a>,
    problem: Problem<'a>,
    epilogue: Epilogue<'a>,
    mode: OutputMode,
}

/// Runs the GEMM with its activation and cast in one kernel, if the kernel that is selected can do that.
///
/// Otherwise it does nothing. `output` must not share its memory.
pub fn try_fused_gemm(
    cuda: Cuda<'_>,
    problem: Problem<'_>,
    epilogue: Epilogue<'_>,
    output: &Tensor,
    emit: &Emit,
) -> Result<Option<GemmOutput>> {
    let call = GemmCall { cuda, problem, epilogue, mode: OutputMode::Overwrite };
    let can_fuse = cuda.can_use_hopper_kernels() && call.suits_hopper(output) && call.has_fusable_epilogue(emit);
    if can_fuse && call.select_kernel(output, emit)? == GemmKernel::Hopper {
        return call.run_hopper(output, emit).map(Some);
    }
    Ok(None)
}

/// Runs the GEMM with an `epilogue` that has no activation, and returns [`GemmOutput::transposed_a`].
///
/// It writes `output` in place, so that must be unshared. Without a residual it may also be a view of such a tensor.
pub fn gemm(
    cuda: Cuda<'_>,
    problem: Problem<'_>,
    epilogue: Epilogue<'_>,
    output: &mut Tensor,
    mode: OutputMode,
) -> Result<Option<Tensor>> {
    if problem.m == 0 || problem.n == 0 {
        return Ok(None);
    }
    let call = GemmCall { cuda, problem, epilogue, mode };
    if let Storage::Compressed(weights) = problem.b.storage
        && !call.is_small_m_fprop()
    {
        if let Some(codes) = weights.as_rowwise_cast().filter(|codes| problem.is_fprop_in_format_of(codes)) {
            let b = GemmOperand { storage: Storage::Quantized(&codes), ..problem.b };
            return gemm(cuda, Problem { b, ..problem }, epilogue, output, mode);
        }
        // Only the small-m kernel reads other compressed weights. Any other GEMM costs more than decompressing
        // them first.
        let a = match problem.a.storage {
            Storage::Dense(tensor) => tensor.clone(),
            Storage::Quantized(fp8) => quantize::dequantize(cuda.device, fp8, output.dtype())?,
            Storage::Compressed(matrix) => compress::decompress(cuda.device, matrix, output.dtype())?,
        };
        let b = compress::decompress(cuda.device, weights, a.dtype())?;
        return gemm(cuda, problem.with_dense_operands(&a, &b), epilogue, output, mode);
    }

    let kernel = call.select_kernel(output, &Emit::dense(output.dtype()))?;
    call.run(kernel, output)
}

/// Runs all groups of `problem` in one launch.
pub fn grouped_gemm(
    cuda: Cuda<'_>,
    problem: Problem<'_>,
    biases: Option<&Tensor>,
    mut output: Tensor,
    mode: OutputMode,
) -> Result<()> {
    let call = GemmCall { cuda, problem, epilogue: Epilogue { bias: biases, ..Default::default() }, mode };
    let kernel = call.select_kernel(&output, &Emit::dense(output.dtype()))?;
    call.run(kernel, &mut output).map(drop)
}

impl GemmCall<'_> {
    /// Returns [`GemmOutput::transposed_a`].
    fn run(self, kernel: GemmKernel, output: &mut Tensor) -> Result<Option<Tensor>> {
        let has_run = match kernel {
            GemmKernel::Hopper => return Ok(self.run_hopper(output, &Emit::dense(output.dtype()))?.transposed_a),
            GemmKernel::CublasLt => self.try_cublaslt(output)?,
            GemmKernel::Multistage => {
                MultistageCall::new(self, output).expect("it was selected").run(output)?;
                true
            }
            GemmKernel::Portable => false,
        };
        if has_run {
            return Ok(None);
        }
        self.run_any_portable(output).map(|()| None)
    }

    /// The portable kernels read no FP4, so that is dequantised for the one that multiplies in f32.
    fn run_any_portable(self, output: &mut Tensor) -> Result<()> {
        if self.problem.is_fp4() {
            let [a, b] = widen::dequantize_fp4(self.cuda, self.problem)?;
            return GemmCall { problem: self.problem.with_dense_operands(&a, &b), ..self }.run_any_portable(output);
        }
        match self.problem.groups {
            Some(groups) => self.run_portable_grouped(groups, output),
            None => self.run_portable_on_kept_copies(output),
        }
    }

    /// The portable kernel reads no transposed copy, so an operand of wgrad that was kept only as one is turned back.
    fn run_portable_on_kept_copies(self, output: &mut Tensor) -> Result<()> {
        let Problem { a, b, k, .. } = self.problem;
        let restore = |operand: GemmOperand<'_>| match operand.scaled_codes() {
            Some(fp8) if fp8.is_only_transposed() => quantize::cuda::untransposed(self.cuda, fp8, k).map(Some),
            _ => Ok(None),
        };
        let restored_a = restore(a)?;
        let restored_b = restore(b)?;
        let problem = Problem {
            a: GemmOperand { storage: restored_a.as_ref().map_or(a.storage, Storage::Quantized), ..a },
            b: GemmOperand { storage: restored_b.as_ref().map_or(b.storage, Storage::Quantized), ..b },
            ..self.problem
        };
        GemmCall { problem, ..self }.run_portable(output)
    }

    /// A's codes, if the caller wants them transposed and Hopper's kernel can write that copy.
    fn codes_to_transpose(&self) -> Option<&ScaledCodes> {
        let a = self.problem.a;
        let is_wanted = self.epilogue.wants_transposed_a && a.is_k_major;
        a.scaled_codes().filter(|fp8| is_wanted && fp8.layout == ScaleLayout::PerTensor && fp8.transposed.is_none())
    }

    /// Whether it is an fprop whose kernel must not depend on `m`. Gradients need not be batch-invariant.
    fn is_batch_invariant(self) -> bool {
        self.cuda.device.is_batch_invariant() && self.problem.b.is_k_major
    }

    /// Whether the portable kernel for decoding takes it. That sums in another order than the tiled kernels.
    fn is_small_m_fprop(self) -> bool {
        self.problem.m <= portable::MAX_SMALL_M && self.problem.b.is_k_major && !self.is_batch_invariant()
    }

    fn accumulates_into_output(self) -> bool {
        self.mode == OutputMode::Accumulate
    }

    /// The call as our own kernels take it.
    fn argument(self, output: Option<&Tensor>) -> Gemm {
        let d = Array::from(output);
        Gemm {
            a: self.problem.a.argument(self.problem.k),
            b: self.problem.b.argument(self.problem.k),
            m: self.problem.m,
            n: self.problem.n,
            k: self.problem.k,
            d,
            previous_d: if self.accumulates_into_output() { d } else { Array::NONE },
            c: self.epilogue.c.into(),
            bias: self.epilogue.bias.into(),
            residual: self.epilogue.residual.into(),
        }
    }
}

impl<'a> Problem<'a> {
    /// The name of fprop, dgrad or wgrad in the names of kernels and in the tuning text, which is a stored format.
    fn kind_name(self) -> &'static str {
        if self.b.is_k_major {
            "forward"
        } else if self.a.is_k_major {
            "input_gradient"
        } else {
            "weight_gradient"
        }
    }

    /// Whether it is an fprop whose input has the same kind of codes and scales as `weight`.
    fn is_fprop_in_format_of(self, weight: &ScaledCodes) -> bool {
        let is_alike = |input: &ScaledCodes| {
            input.is_fp4() == weight.is_fp4()
                && input.layout == weight.layout
                && input.scales.dtype() == weight.scales.dtype()
        };
        self.b.is_k_major && self.a.scaled_codes().is_some_and(is_alike)
    }

    fn is_fp4(self) -> bool {
        self.b.scaled_codes().is_some_and(ScaledCodes::is_fp4)
    }

    /// Whether Blackwell's tensor cores can apply its block scales: each takes a byte, and they do not restart at a
    /// shard or a group.
    fn has_tensor_core_scales(self) -> bool {
        let is_suitable = |operand: GemmOperand<'_>| {
            operand.scaled_codes().is_some_and(|copy| copy.scales.dtype().size() == 1 && copy.shard_rows.is_none())
        };
        is_suitable(self.a) && is_suitable(self.b) && self.groups.is_none()
    }

    /// The same GEMM on dense copies of its operands.
    fn with_dense_operands(self, a: &'a Tensor, b: &'a Tensor) -> Self {
        let a = GemmOperand { storage: Storage::Dense(a), ..self.a };
        let b = GemmOperand { storage: Storage::Dense(b), ..self.b };
        Self { a, b, ..self }
    }
}

/// An operand as wgmma and cuBLASLt read it.
struct TensorCoreOperand {
    elements: Tensor,
    is_k_major: bool,
}

impl<'a> GemmOperand<'a> {
    /// wgmma and cuBLASLt take FP8 and FP4 only if it is K-major, so this transposes it if it is not.
    fn for_tensor_cores(self, cuda: Cuda<'_>) -> Result<TensorCoreOperand> {
        if let Some(fp8) = self.scaled_codes()
            && !self.is_k_major
        {
            return Ok(TensorCoreOperand { elements: quantize::cuda::transposed(cuda, fp8)?, is_k_major: true });
        }
        Ok(TensorCoreOperand { elements: self.elements().clone(), is_k_major: self.is_k_major })
    }

    /// Its block scales, if it has this many rows of A or columns of B.
    fn arranged_scales(self, cuda: Cuda<'_>, lines: usize, arrangement: Arrangement) -> Result<Tensor> {
        scale_layouts::arranged(
            cuda,
            self.scaled_codes().expect("it has block scales"),
            self.is_k_major,
            lines,
            arrangement,
        )
    }

    fn argument(self, k: usize) -> GemmInput {
        let matrix = match self.storage {
            Storage::Dense(tensor) => Matrix::from(tensor),
            // The kernels still need the number of rows, to find the last scales.
            Storage::Quantized(fp8) if fp8.is_only_transposed() => Matrix { rows: k, ..Matrix::from(fp8) },
            Storage::Quantized(fp8) => Matrix::from(fp8),
            // The kernel for compressed weights takes them in a field of their own.
            Storage::Compressed(_) => Matrix::default(),
        };
        GemmInput { matrix, is_k_major: self.is_k_major.into() }
    }
}
