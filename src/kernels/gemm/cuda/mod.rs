//! The choice between our kernels and cuBLASLt: a pin, else what a warm-up found, else a fixed rule.

mod cublaslt;
mod own;

use std::time::{Duration, Instant};

use super::{Epilogue, Factor, Problem, Stored};
use crate::device::{Cuda, GemmKernel};
use crate::error::{Result, ensure};
use crate::kernels::{compress, quantize};
use crate::sync::lock;
use crate::tensor::{Shape, Tensor};

/// Below these multiply-adds, the library's work on the host outweighs the product.
const LEAST_LIBRARY_PRODUCTS: usize = 1 << 27;
/// The size of an operand of the smallest such cube.
const LEAST_TRANSPOSED_ELEMENTS: usize = 1 << 18;
const TIMED_RUNS: usize = 3;

/// A product with all that decides which kernels can take it.
#[derive(Clone, Copy)]
struct Call<'a> {
    cuda: Cuda<'a>,
    problem: Problem<'a>,
    epilogue: Epilogue<'a>,
    accumulate: bool,
}

/// Whether the backward products of an FP8 operand are likely to want it transposed.
pub fn reads_transposed(cuda: Cuda<'_>, shape: &Shape) -> bool {
    let pinned = lock(cuda.gemm).pinned;
    pinned.map_or(shape.elements() >= LEAST_TRANSPOSED_ELEMENTS, |kernel| kernel == GemmKernel::CublasLt)
        && cuda.card.capability >= cublaslt::OLDEST_FOR_FP8
        && cuda.card.cublaslt().is_ok()
}

pub fn gemm(
    cuda: Cuda<'_>,
    problem: Problem<'_>,
    epilogue: Epilogue<'_>,
    output: &mut Tensor,
    accumulate: bool,
) -> Result<()> {
    if problem.rows == 0 || problem.columns == 0 {
        return Ok(());
    }
    if let Stored::Compressed(weights) = problem.right.stored
        && (problem.rows > own::FEW_ROWS || !problem.right.rowwise)
    {
        // With this many rows the product costs more than widening the weight for it.
        let left = match problem.left.stored {
            Stored::Dense(tensor) => tensor.clone(),
            Stored::Fp8(codes) => quantize::dequantize(cuda.device, codes, output.dtype())?,
            Stored::Compressed(matrix) => compress::decompress(cuda.device, matrix, output.dtype())?,
        };
        let right = compress::decompress(cuda.device, weights, left.dtype())?;
        let (left, right) = (
            Factor { stored: Stored::Dense(&left), ..problem.left },
            Factor { stored: Stored::Dense(&right), ..problem.right },
        );
        return gemm(cuda, Problem { left, right, ..problem }, epilogue, output, accumulate);
    }
    output.make_unique()?;
    let call = Call { cuda, problem, epilogue, accumulate };
    let kernel = if call.suits_cublaslt(output) { call.choose(output)? } else { GemmKernel::Own };
    call.run(kernel, output)
}

impl Call<'_> {
    fn run(self, kernel: GemmKernel, output: &mut Tensor) -> Result<()> {
        if kernel == GemmKernel::CublasLt && self.run_cublaslt(output)? { Ok(()) } else { self.run_own(output) }
    }

    fn choose(self, output: &Tensor) -> Result<GemmKernel> {
        let (Problem { rows, columns, depth, .. }, kind) = (self.problem, self.kind(output));
        let product = format!("{kind} {rows}x{columns}x{depth}");
        let (pinned, tuned, warming) = {
            let choice = lock(self.cuda.gemm);
            (choice.pinned, choice.tuning.0.get(&product).copied(), choice.warmups > 0)
        };
        if let Some(kernel) = pinned.or(tuned) {
            let agrees = kernel == GemmKernel::Own || self.cublaslt_agrees(&kind, output.dtype())?;
            ensure!(agrees, Device, "gemm", "cuBLASLt was chosen, but disagrees with our kernel on {kind}; use own");
            return Ok(kernel);
        }
        let is_large = rows > own::FEW_ROWS && (rows * columns).saturating_mul(depth) >= LEAST_LIBRARY_PRODUCTS;
        if !((is_large || warming) && self.cublaslt_agrees(&kind, output.dtype())?) {
            return Ok(GemmKernel::Own);
        }
        if !warming {
            return Ok(GemmKernel::CublasLt);
        }
        let mut scratch = Tensor::zeros(self.cuda.device, output.shape(), output.dtype())?;
        let is_faster = self.time(GemmKernel::CublasLt, &mut scratch)? < self.time(GemmKernel::Own, &mut scratch)?;
        let fastest = if is_faster { GemmKernel::CublasLt } else { GemmKernel::Own };
        Ok(*lock(self.cuda.gemm).tuning.0.entry(product).or_insert(fastest))
    }

    /// The least of a few runs, of which the first may also load the kernel.
    fn time(self, kernel: GemmKernel, scratch: &mut Tensor) -> Result<Duration> {
        self.cuda.card.synchronize()?;
        (0..=TIMED_RUNS).try_fold(Duration::MAX, |least, _| {
            let start = Instant::now();
            self.run(kernel, scratch)?;
            self.cuda.card.synchronize().map(|()| least.min(start.elapsed()))
        })
    }
}
