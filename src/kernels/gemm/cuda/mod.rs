//! The choice among the candidates for a product: a pin, else what a warm-up found, else a fixed rule.

mod accuracy;
mod cublaslt;
mod hopper;
mod portable;
mod probe;
mod tiling;

use std::time::Duration;

use super::{Epilogue, GemmOperand, Multiplied, OutputMode, Problem, Storage};
use crate::device::GemmKernel::{self, CublasLt, Hopper, Portable};
use crate::device::{Cuda, Verdict};
use crate::error::{Result, ensure, error};
use crate::kernels::compress;
use crate::kernels::gemm_rule::{LEAST_HOPPER_PRODUCTS, LEAST_LIBRARY_PRODUCTS};
use crate::kernels::probe::compare;
use crate::kernels::quantize::{self, Emit};
use crate::sync::lock;
use crate::tensor::{ScaledCodes, Tensor};
pub(super) use accuracy::fp8_sum_error;
pub(super) use portable::grouped_gemm;

const TIMED_RUNS: usize = 3;
/// Rows, columns and depth.
const LIBRARY_PROBE: [usize; 3] = [48, 80, 96];

/// A product with all that decides which kernels can take it.
#[derive(Clone, Copy)]
struct Call<'a> {
    cuda: Cuda<'a>,
    problem: Problem<'a>,
    epilogue: Epilogue<'a>,
    accumulate: bool,
}

/// The product with its activation and cast, if the chosen kernel can do them too. `output` is new.
pub fn try_fused_gemm(
    cuda: Cuda<'_>,
    problem: Problem<'_>,
    epilogue: Epilogue<'_>,
    output: &Tensor,
    emit: &Emit,
) -> Result<Option<Multiplied>> {
    let call = Call { cuda, problem, epilogue, accumulate: false };
    let fuses = cuda.offers_hopper()
        && call.suits_hopper(output)
        && call.can_fuse(emit)
        && call.choose(output, emit)? == Hopper;
    fuses.then(|| call.run_hopper(output, emit)).transpose()
}

pub fn gemm(
    cuda: Cuda<'_>,
    problem: Problem<'_>,
    epilogue: Epilogue<'_>,
    output: &mut Tensor,
    mode: OutputMode,
) -> Result<()> {
    if problem.m == 0 || problem.n == 0 {
        return Ok(());
    }
    if let Storage::Compressed(weights) = problem.b.storage
        && (problem.m > portable::FEW_ROWS || !problem.b.is_k_major)
    {
        // With this many rows the product costs more than widening the weight for it.
        let left = match problem.a.storage {
            Storage::Dense(tensor) => tensor.clone(),
            Storage::Fp8(codes) => quantize::dequantize(cuda.device, codes, output.dtype())?,
            Storage::Compressed(matrix) => compress::decompress(cuda.device, matrix, output.dtype())?,
        };
        let right = compress::decompress(cuda.device, weights, left.dtype())?;
        let left = GemmOperand { storage: Storage::Dense(&left), ..problem.a };
        let right = GemmOperand { storage: Storage::Dense(&right), ..problem.b };
        return gemm(cuda, Problem { a: left, b: right, ..problem }, epilogue, output, mode);
    }
    output.make_unique()?;
    let call = Call {
        cuda,
        problem,
        epilogue: Epilogue { activation: None, ..epilogue },
        accumulate: mode == OutputMode::Accumulate,
    };
    call.run(call.choose(output, &Emit::dense(output.dtype()))?, output)
}

impl<'a> GemmOperand<'a> {
    fn tensor(self) -> &'a Tensor {
        match self.storage {
            Storage::Dense(tensor) => tensor,
            Storage::Fp8(codes) => &codes.codes,
            Storage::Compressed(matrix) => &matrix.codes,
        }
    }

    fn codes(self) -> Option<&'a ScaledCodes> {
        if let Storage::Fp8(codes) = self.storage { Some(codes) } else { None }
    }

    /// The matrix, and whether the sum runs along its rows. For FP8, wgmma and cuBLASLt need it to.
    fn for_tensor_cores(self, cuda: Cuda<'_>) -> Result<(Tensor, bool)> {
        match self.codes() {
            Some(codes) if !self.is_k_major => Ok((quantize::cuda::transposed(cuda, codes)?, true)),
            _ => Ok((self.tensor().clone(), self.is_k_major)),
        }
    }
}

impl Call<'_> {
    fn run(self, kernel: GemmKernel, output: &mut Tensor) -> Result<()> {
        match kernel {
            Hopper => self.run_hopper(output, &Emit::dense(output.dtype())).map(drop),
            CublasLt if self.run_cublaslt(output)? => Ok(()),
            _ => self.run_portable(output),
        }
    }

    /// All that tells this product from another, but for its size.
    fn kind(self, output: &Tensor) -> String {
        let [left, right] = [self.problem.a, self.problem.b].map(|factor| factor.tensor().dtype());
        let addend = if self.accumulate || self.epilogue.accumulate.is_some() { "+addend" } else { "" };
        let bias = if self.epilogue.bias.is_some() { "+bias" } else { "" };
        let fast = if self.problem.has_fast_accum { " fast" } else { "" };
        format!("{}{addend}{bias}{fast} {left} {right} {}", self.product_name(), output.dtype())
    }

    fn verdict(self, kernel: GemmKernel, kind: &str, emit: &Emit) -> Result<Verdict> {
        let compare_library = |call: Call<'_>, [mut ours, mut theirs]: [Tensor; 2]| {
            call.run_portable(&mut ours)?;
            ensure!(call.run_cublaslt(&mut theirs)?, Device, "cuBLASLt", "it has no kernel for this product");
            compare("output", &theirs, &ours, 0.0)
        };
        let gpu = self.cuda.gpu;
        match kernel {
            Portable => Ok(Verdict::Admitted),
            Hopper => self.hopper_verdict(kind, emit),
            CublasLt => match gpu.cublaslt() {
                Ok(_) => gpu.verdict(CublasLt, &format!("cublaslt {kind}"), || {
                    self.probe(LIBRARY_PROBE, emit.dtype, compare_library)
                }),
                Err(cause) => Ok(Verdict::Rejected(cause.to_string())),
            },
        }
    }

    fn choose(self, output: &Tensor, emit: &Emit) -> Result<GemmKernel> {
        let suiting = [(Hopper, self.suits_hopper(output)), (CublasLt, self.suits_cublaslt(output))];
        let mut candidates: Vec<_> =
            suiting.into_iter().filter_map(|(kernel, suits)| suits.then_some(kernel)).collect();
        if candidates.is_empty() {
            return Ok(Portable);
        }
        let Problem { m: rows, n: columns, k: depth, .. } = self.problem;
        let kind = self.kind(output);
        let product = format!("{kind} {rows}x{columns}x{depth}");
        let (chosen, warming) = {
            let choice = lock(self.cuda.gemm);
            (choice.pinned.or_else(|| choice.tuning.0.get(&product).copied()), choice.warmups > 0)
        };
        if let Some(kernel) = chosen {
            let kernel = if candidates.contains(&kernel) { kernel } else { Portable };
            return match self.verdict(kernel, &kind, emit)? {
                Verdict::Admitted => Ok(kernel),
                Verdict::Rejected(cause) => Err(error!(
                    Device,
                    "gemm",
                    "{kernel} was chosen, but disagrees with the portable kernel on {kind} ({cause}); use portable"
                )),
            };
        }
        let products = if rows > portable::FEW_ROWS { (rows * columns).saturating_mul(depth) } else { 0 };
        let least = |kernel| if kernel == Hopper { LEAST_HOPPER_PRODUCTS } else { LEAST_LIBRARY_PRODUCTS };
        candidates.retain(|&kernel| warming || products >= least(kernel));
        if !self.can_fuse(emit) {
            candidates.reverse();
        }
        let mut admitted = Vec::new();
        for kernel in candidates.into_iter().chain([Portable]) {
            if (warming || admitted.is_empty()) && self.verdict(kernel, &kind, emit)? == Verdict::Admitted {
                admitted.push(kernel);
            }
        }
        if admitted.len() == 1 {
            return Ok(admitted[0]);
        }
        let times = admitted.into_iter().map(|kernel| Ok((self.time(kernel, output, emit)?, kernel)));
        let fastest =
            times.collect::<Result<Vec<_>>>()?.into_iter().min_by_key(|each| each.0).map_or(Portable, |each| each.1);
        Ok(*lock(self.cuda.gemm).tuning.0.entry(product).or_insert(fastest))
    }

    /// With what follows it. It is the least of a few runs, of which the first may also load the kernel.
    fn time(self, kernel: GemmKernel, like: &Tensor, emit: &Emit) -> Result<Duration> {
        let mut scratch = Tensor::zeros(self.cuda.device, like.shape(), like.dtype())?;
        (0..=TIMED_RUNS).try_fold(Duration::MAX, |least, _| {
            let (result, time) = self.cuda.gpu.time(|| match kernel {
                Hopper => self.run_hopper(&scratch, emit),
                _ => self
                    .run(kernel, &mut scratch)
                    .and_then(|()| super::activate_and_cast(scratch.clone(), self.epilogue, emit)),
            })?;
            result.map(|_| least.min(time))
        })
    }
}
