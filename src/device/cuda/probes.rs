//! Remembering which of the faster kernels have passed their probes on a GPU.
//!
//! A probe runs a kernel on a small problem before its first use, and compares the result with a reference.

use super::Gpu;
use crate::device::GemmKernel;
use crate::error::{Error, Result, error};
use crate::sync::lock;

/// A kernel that is not used on a GPU, and why. See [`Device::rejections`](crate::Device::rejections).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// The kernel, and the kind of work that it was tried on.
    pub kernel: String,
    /// The first wrong element of its probe, or the driver's error with the compiler's log.
    pub cause: String,
}

/// The result of a probe.
#[derive(Clone, PartialEq)]
pub(crate) enum ProbeResult {
    /// The kernel passed, and may be used.
    Passed,
    /// It failed, for this reason.
    Failed(String),
}

impl Gpu {
    /// Whether `backend` may do the work that `name` describes. `probe` runs once, and rejects with an
    /// [`Error::Device`].
    ///
    /// A kernel that faults is an error and not a rejection, since a fault ends all use of the GPU.
    pub fn probe_once(&self, backend: GemmKernel, name: &str, probe: impl Fn() -> Result<()>) -> Result<ProbeResult> {
        if let Some(result) = lock(&self.probe_results).get(name) {
            return Ok(result.clone());
        }

        let mut result = self.run_probe(name, &probe)?;
        if result != ProbeResult::Passed && backend == GemmKernel::Hopper && lock(&self.kernels).uses_cubins() {
            // The driver's JIT compiler may do better than the one that made our cubins, so try again from PTX.
            lock(&self.kernels).stop_using_cubins();
            // The kernels that passed as cubins have yet to be probed as PTX.
            lock(&self.probe_results).retain(|_, earlier| *earlier != ProbeResult::Passed);
            let cubin_result = result;
            result = self.run_probe(name, &probe)?;
            if result == ProbeResult::Passed {
                lock(&self.probe_results).insert(format!("the machine code of {name}"), cubin_result);
            }
        }
        lock(&self.probe_results).insert(name.to_owned(), result.clone());
        Ok(result)
    }

    fn run_probe(&self, name: &str, probe: impl Fn() -> Result<()>) -> Result<ProbeResult> {
        // An earlier kernel's fault must not be blamed on this one.
        self.synchronize()?;
        let cause = match probe() {
            Ok(()) => return Ok(ProbeResult::Passed),
            Err(Error::Device(cause)) => cause,
            Err(other) => return Err(other),
        };
        // A wrong result leaves the GPU usable, but after a fault this fails too.
        self.synchronize().map_err(|cause| {
            error!(
                Device,
                "CUDA",
                "the probe of {name} faulted ({cause}); start again, and pin the portable GEMM with --gemm or \
                 Device::pin_gemm"
            )
        })?;
        Ok(ProbeResult::Failed(cause.to_string()))
    }

    /// The cubins that did not load and the kernels that failed their probes, sorted by name.
    pub(in crate::device) fn rejections(&self) -> Vec<Rejection> {
        let mut rejections: Vec<_> = lock(&self.kernels).modules.rejections().collect();
        for (kernel, result) in lock(&self.probe_results).iter() {
            if let ProbeResult::Failed(cause) = result {
                rejections.push(Rejection { kernel: kernel.clone(), cause: cause.clone() });
            }
        }
        rejections.sort_unstable_by(|a, b| a.kernel.cmp(&b.kernel));
        rejections
    }
}
