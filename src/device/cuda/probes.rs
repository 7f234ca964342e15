//! Which of the faster kernels have passed their probes on a GPU.

use std::collections::BTreeMap;

use super::Gpu;
use crate::device::GemmKernel;
use crate::error::{Error, Result, error};
use crate::sync::lock;

/// A kernel that is not used on a GPU, and why. See [`Device::rejections`](crate::Device::rejections).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// The candidate, and the kind of work that it was tried on.
    pub kernel: String,
    /// The first wrong element of its probe, or the driver's error with the compiler's log.
    pub cause: String,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Verdict {
    Admitted,
    /// With the cause.
    Rejected(String),
}

/// By the candidate's name.
pub(super) type Verdicts = BTreeMap<String, Verdict>;

impl Gpu {
    /// Whether `kernel` may do the work that `name` describes. `probe` runs once, and rejects with an [`Error::Device`].
    ///
    /// A candidate that faults is an error, since that ends all use of the GPU.
    pub fn verdict(&self, kernel: GemmKernel, name: &str, probe: impl Fn() -> Result<()>) -> Result<Verdict> {
        if let Some(verdict) = lock(&self.verdicts).get(name) {
            return Ok(verdict.clone());
        }
        let mut verdict = self.run_probe(name, &probe)?;
        if verdict != Verdict::Admitted && kernel == GemmKernel::Hopper && lock(&self.kernels).uses_machine_code() {
            // The driver's own compiler may do better than the one that made our machine code.
            lock(&self.kernels).give_up_machine_code();
            // What was admitted as machine code has yet to be probed as PTX.
            lock(&self.verdicts).retain(|_, earlier| *earlier != Verdict::Admitted);
            let of_machine_code = std::mem::replace(&mut verdict, self.run_probe(name, &probe)?);
            if verdict == Verdict::Admitted {
                lock(&self.verdicts).insert(format!("the machine code of {name}"), of_machine_code);
            }
        }
        lock(&self.verdicts).insert(name.to_owned(), verdict.clone());
        Ok(verdict)
    }

    fn run_probe(&self, name: &str, probe: impl Fn() -> Result<()>) -> Result<Verdict> {
        // An earlier kernel's fault is not the candidate's.
        self.synchronize()?;
        let cause = match probe() {
            Err(Error::Device(cause)) => cause,
            other => return other.map(|()| Verdict::Admitted),
        };
        self.synchronize().map_err(|cause| {
            error!(Device, "CUDA", "the probe of {name} faulted ({cause}); start again, and pin the portable GEMM")
        })?;
        Ok(Verdict::Rejected(cause.to_string()))
    }

    pub(in crate::device) fn rejections(&self) -> Vec<Rejection> {
        let mut all: Vec<_> = lock(&self.kernels).modules.refusals().collect();
        for (kernel, verdict) in lock(&self.verdicts).iter() {
            if let Verdict::Rejected(cause) = verdict {
                all.push(Rejection { kernel: kernel.clone(), cause: cause.clone() });
            }
        }
        all.sort_by(|a, b| a.kernel.cmp(&b.kernel));
        all
    }
}
