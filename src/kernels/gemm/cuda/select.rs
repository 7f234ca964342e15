//! Picks the kernel for a GEMM: the pinned one, else the one that tuning found, else by the default heuristic.
//!
//! During a warm-up, a GEMM that has no tuned kernel yet is timed on every kernel that can run it. Under batch
//! invariance, fprop follows neither the tuning nor the rule, since both go by `m`.

use std::time::Duration;

use super::portable::MAX_SMALL_M;
use super::{GemmCall, MultistageCall};
use crate::device::GemmKernel::{self, CublasLt, Hopper, Multistage, Portable};
use crate::device::ProbeResult;
use crate::error::{Result, error};
use crate::kernels::gemm::{Problem, activate_and_cast};
use crate::kernels::gemm_rule::{MIN_CUBLASLT_MNK, MIN_HOPPER_MNK};
use crate::kernels::quantize::{self, Emit};
use crate::sync::lock;
use crate::tensor::{ScaleLayout, Tensor};

/// How often each kernel is timed. The first run may also have to load it.
const TIMED_RUNS: usize = 4;

impl GemmCall<'_> {
    pub(super) fn select_kernel(self, output: &Tensor, emit: &Emit) -> Result<GemmKernel> {
        if self.is_batch_invariant() {
            return self.select_for_any_m(output, emit);
        }

        // The kernels that can run this GEMM, besides the portable one, which always can.
        let mut candidates = Vec::new();
        if self.suits_hopper(output) {
            candidates.push(Hopper);
        }
        if self.suits_cublaslt(output) {
            candidates.push(CublasLt);
        }
        // cuBLASLt comes first, unless Hopper's kernel can do more than the GEMM, or reads block scales that would have
        // to be copied for cuBLASLt. The multistage kernel comes last.
        let has_block_scales = self.problem.b.scaled_codes().is_some_and(|fp8| fp8.layout != ScaleLayout::PerTensor);
        if !self.has_fusable_epilogue(emit) && self.codes_to_transpose().is_none() && !has_block_scales {
            candidates.reverse();
        }
        let multistage = MultistageCall::new(self, output);
        if multistage.is_some() {
            candidates.push(Multistage);
        }
        if candidates.is_empty() {
            return Ok(Portable);
        }

        let Problem { m, n, k, .. } = self.problem;
        let signature = self.signature(output);
        let tuning_key = format!("{signature} {m}x{n}x{k}");
        let settings = lock(self.cuda.gemm);
        let requested = settings.pinned.or_else(|| settings.tuning.get(&tuning_key));
        let is_warming_up = settings.active_warmups > 0;
        drop(settings);
        if let Some(requested) = requested {
            let kernel = if candidates.contains(&requested) { requested } else { Portable };
            return require_passed_probe(kernel, self.probe_kernel(kernel, &signature, output, emit)?, &signature);
        }

        // The default heuristic: a GEMM must be large enough for a kernel.
        if !is_warming_up {
            let mnk = if m > MAX_SMALL_M { (m * n).saturating_mul(k) } else { 0 };
            candidates.retain(|&kernel| match kernel {
                Hopper => mnk >= MIN_HOPPER_MNK,
                Multistage => multistage.is_some_and(MultistageCall::is_large),
                _ => mnk >= MIN_CUBLASLT_MNK,
            });
        }

        let mut kernels_to_time = Vec::new();
        for kernel in candidates {
            if self.probe_kernel(kernel, &signature, output, emit)? != ProbeResult::Passed {
                continue;
            }
            if !is_warming_up {
                return Ok(kernel);
            }
            kernels_to_time.push(kernel);
        }
        if kernels_to_time.is_empty() {
            return Ok(Portable);
        }
        kernels_to_time.push(Portable);
        let fastest = self.fastest_of(&kernels_to_time, output, emit)?;
        // Another thread may have tuned the same GEMM meanwhile, and then its choice stands.
        Ok(lock(self.cuda.gemm).tuning.insert_if_absent(tuning_key, fastest))
    }

    /// The pinned kernel, or else the first of ours that can run the GEMM. None of them splits `k` among blocks, so
    /// each sums a row in one order whatever its tiles. cuBLASLt makes no such promise.
    fn select_for_any_m(self, output: &Tensor, emit: &Emit) -> Result<GemmKernel> {
        self.cuda.device.check_batch_invariance()?;
        let pinned = lock(self.cuda.gemm).pinned;
        let is_allowed = |kernel| pinned.is_none_or(|pinned| pinned == kernel);
        let kernel = if is_allowed(Hopper) && self.suits_hopper(output) {
            Hopper
        } else if is_allowed(Multistage) && MultistageCall::new(self, output).is_some() {
            Multistage
        } else {
            Portable
        };
        // Each tiling has a probe of its own, so falling back after a failed one would make the kernel depend on `m`.
        let signature = self.signature(output);
        require_passed_probe(kernel, self.probe_kernel(kernel, &signature, output, emit)?, &signature)
    }

    /// Describes the GEMM apart from its size. It starts each key of the tuning text, which is a stored format.
    fn signature(self, output: &Tensor) -> String {
        let kind = self.problem.kind_name();
        let grouped = if self.problem.groups.is_some() { "grouped " } else { "" };
        let addend = if self.accumulates_into_output() || self.epilogue.c.is_some() { "+addend" } else { "" };
        let bias = if self.epilogue.bias.is_some() { "+bias" } else { "" };
        let fast = if self.problem.has_fast_accum { " fast" } else { "" };
        let a_dtype = self.problem.a.elements().dtype();
        let b_dtype = self.problem.b.elements().dtype();
        format!("{grouped}{kind}{addend}{bias}{fast} {a_dtype} {b_dtype} {}", output.dtype())
    }

    /// Whether `kernel` passed its probe for GEMMs of this signature. Each probe runs once on a GPU.
    fn probe_kernel(self, kernel: GemmKernel, signature: &str, output: &Tensor, emit: &Emit) -> Result<ProbeResult> {
        match kernel {
            Portable => Ok(ProbeResult::Passed),
            Multistage => MultistageCall::new(self, output).expect("it suits").probe(signature, emit.dtype),
            Hopper => self.probe_hopper(signature, emit),
            CublasLt => self.probe_cublaslt(signature, emit.dtype),
        }
    }

    /// Of kernels that take equally long, the first wins.
    fn fastest_of(self, kernels: &[GemmKernel], output: &Tensor, emit: &Emit) -> Result<GemmKernel> {
        let mut fastest = Portable;
        let mut best_time = Duration::MAX;
        for &kernel in kernels {
            let time = self.time(kernel, output, emit)?;
            if time < best_time {
                fastest = kernel;
                best_time = time;
            }
        }
        Ok(fastest)
    }

    /// The best time of the GEMM with its whole epilogue, fused or not. It writes to a scratch tensor like `output`.
    fn time(self, kernel: GemmKernel, output: &Tensor, emit: &Emit) -> Result<Duration> {
        let mut scratch = Tensor::zeros(self.cuda.device, output.shape(), output.dtype())?;
        let mut best_time = Duration::MAX;
        for _ in 0..TIMED_RUNS {
            let (result, time) = self.cuda.gpu.time(|| {
                if kernel == Hopper {
                    return self.run_hopper(&scratch, emit);
                }
                self.run(kernel, &mut scratch)?;
                // What Hopper's kernel writes on the way is otherwise a launch before wgrad.
                if let Some(fp8) = self.codes_to_transpose() {
                    quantize::cuda::transposed(self.cuda, fp8)?;
                }
                activate_and_cast(scratch.clone(), self.epilogue, emit)
            })?;
            result?;
            best_time = best_time.min(time);
        }
        Ok(best_time)
    }
}

/// A kernel that was pinned or tuned is never replaced in silence, so a failed probe is an error.
fn require_passed_probe(kernel: GemmKernel, result: ProbeResult, signature: &str) -> Result<GemmKernel> {
    match result {
        ProbeResult::Passed => Ok(kernel),
        ProbeResult::Failed(cause) => Err(error!(
            Device,
            "gemm",
            "{kernel} was chosen, but disagrees with the portable kernel on {signature} ({cause}); use portable"
        )),
    }
}
