//! Which GEMM kernel a GPU handle uses for which problem: a pinned one, or the one that autotuning found fastest.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::MutexGuard;

use super::{AttentionProducts, BackendState, Device, HOPPER, Rejection};
use crate::error::{Error, Result, ensure, error};
use crate::sync::lock;

/// The first line of a tuning as text. Each further line is a GEMM's description, a colon and its kernel.
const HEADER: &str = "ottava tuning 1";

/// An implementation of GEMM on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GemmKernel {
    /// Ours for every GPU, which supports every GEMM. Pinning it also keeps attention portable. Its name is `portable`.
    Portable,
    /// Ours on wgmma and TMA, for compute capability 9.0. Its name is `hopper`.
    Hopper,
    /// NVIDIA's library. Its name is `cublaslt`.
    CublasLt,
    /// Ours on `mma.sync` for large GEMMs with aligned rows, on every GPU. Pinning it also picks the multistage
    /// attention. Its name is `multistage`.
    Multistage,
}

impl fmt::Display for GemmKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Hopper => "hopper",
            Self::CublasLt => "cublaslt",
            Self::Multistage => "multistage",
        })
    }
}

impl FromStr for GemmKernel {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let kernels = [Self::Portable, Self::Multistage, Self::Hopper, Self::CublasLt];
        let kernel = kernels.into_iter().find(|kernel| name.eq_ignore_ascii_case(&kernel.to_string()));
        kernel.ok_or_else(|| {
            error!(Config, "gemm", "no kernel is called {name:?}; use portable, multistage, hopper or cublaslt")
        })
    }
}

/// The fastest kernel for each GEMM that [`Device::warmup`] timed. Store it with `to_string` and `parse`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning(BTreeMap<String, GemmKernel>);

impl Tuning {
    /// Each GEMM's description, with its kernel.
    pub fn choices(&self) -> impl ExactSizeIterator<Item = (&str, GemmKernel)> {
        let Self(kernels) = self;
        kernels.iter().map(|(problem, &kernel)| (problem.as_str(), kernel))
    }

    /// The kernel for the GEMM with this description, if it was timed.
    pub(crate) fn get(&self, problem: &str) -> Option<GemmKernel> {
        let Self(kernels) = self;
        kernels.get(problem).copied()
    }

    /// Records `kernel` unless this GEMM has one already, and returns the one that it then has.
    pub(crate) fn insert_if_absent(&mut self, problem: String, kernel: GemmKernel) -> GemmKernel {
        let Self(kernels) = self;
        *kernels.entry(problem).or_insert(kernel)
    }

    /// Adds the choices of `other`, which win where both have one.
    pub(crate) fn override_with(&mut self, Self(other): Self) {
        let Self(kernels) = self;
        kernels.extend(other);
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADER}")?;
        for (problem, kernel) in self.choices() {
            writeln!(f, "{problem}: {kernel}")?;
        }
        Ok(())
    }
}

impl FromStr for Tuning {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const BYTE_ORDER_MARK: char = '\u{feff}';
        let mut lines = text.trim_start_matches(BYTE_ORDER_MARK).lines().map(str::trim).filter(|line| !line.is_empty());
        ensure!(lines.next() == Some(HEADER), Data, "tuning", "the text does not start with {HEADER:?}");

        let mut kernels = BTreeMap::new();
        for line in lines {
            let Some((problem, kernel)) = line.rsplit_once(": ") else {
                return Err(error!(Data, "tuning", "the line {line:?} is not \"product: kernel\""));
            };
            kernels.insert(problem.to_owned(), kernel.parse()?);
        }
        Ok(Self(kernels))
    }
}

/// What decides the GEMM kernels of one GPU handle. A pin comes first, then the tuning, then the default heuristic.
#[derive(Clone, Default)]
pub(crate) struct GemmSelection {
    pub pinned: Option<GemmKernel>,
    pub tuning: Tuning,
    /// How many calls of [`Device::warmup`] are under way. While there are any, each new GEMM is autotuned.
    pub active_warmups: usize,
    /// It is no choice of a GEMM, but goes wherever the pin goes.
    pub attention_products: AttentionProducts,
}

/// Counts a warm-up as under way until it is dropped, even by a panic.
struct WarmupGuard<'a> {
    device: &'a Device,
}

impl<'a> WarmupGuard<'a> {
    fn new(device: &'a Device) -> Self {
        if let Some(mut selection) = device.gemm_selection() {
            selection.active_warmups += 1;
        }
        Self { device }
    }
}

impl Drop for WarmupGuard<'_> {
    fn drop(&mut self) {
        if let Some(mut selection) = self.device.gemm_selection() {
            selection.active_warmups -= 1;
        }
    }
}

impl Device {
    /// The version of cuBLASLt, such as 130100, or why this device cannot use it.
    pub fn cublaslt_version(&self) -> Result<usize> {
        let gpu = self.gpu().ok_or_else(|| error!(Device, "cuBLASLt", "{self} is no GPU; use a cuda device"))?;
        Ok(gpu.cublaslt()?.version)
    }

    /// The kernels that are not used on this GPU, because they failed their probes or did not load.
    ///
    /// A probe is a small test that compares a kernel with a reference before its first use.
    pub fn rejections(&self) -> Vec<Rejection> {
        self.gpu().map(|gpu| gpu.rejections()).unwrap_or_default()
    }

    /// The names of [`Self::rejections`].
    pub fn rejected_kernels(&self) -> Vec<String> {
        self.rejections().into_iter().map(|rejection| rejection.kernel).collect()
    }

    /// Uses `kernel` for every GEMM that it supports, on this handle, its clones and its later splits.
    ///
    /// `None` goes back to the tuning and the default heuristic.
    pub fn pin_gemm(&self, kernel: Option<GemmKernel>) -> Result<()> {
        if let Some(kernel) = kernel {
            self.check_supports(kernel)?;
        }
        if let Some(mut selection) = self.gemm_selection() {
            selection.pinned = kernel;
        }
        Ok(())
    }

    /// Runs `work` with autotuning on: each GEMM that has no choice yet times its candidates, and keeps the fastest.
    ///
    /// A CPU has one candidate, and so has a pinned GPU.
    pub fn warmup<T>(&self, work: impl FnOnce() -> T) -> T {
        let _guard = WarmupGuard::new(self);
        work()
    }

    /// What [`Self::warmup`] has found.
    pub fn tuning(&self) -> Tuning {
        self.gemm_selection().map(|selection| selection.tuning.clone()).unwrap_or_default()
    }

    /// Takes over another run's choices, so that this one repeats it. It fails if one of their kernels is missing here.
    pub fn set_tuning(&self, tuning: &Tuning) -> Result<()> {
        for (_, kernel) in tuning.choices() {
            self.check_supports(kernel)?;
        }
        if let Some(mut selection) = self.gemm_selection() {
            selection.tuning = tuning.clone();
        }
        Ok(())
    }

    /// `None` on a CPU, which has only one GEMM kernel.
    pub(super) fn gemm_selection(&self) -> Option<MutexGuard<'_, GemmSelection>> {
        match &self.state().backend {
            BackendState::Cpu { .. } => None,
            BackendState::Cuda { gemm, .. } => Some(lock(gemm)),
        }
    }

    fn check_supports(&self, kernel: GemmKernel) -> Result<()> {
        match kernel {
            GemmKernel::Hopper if self.compute_capability() != Some(HOPPER) => {
                Err(error!(Device, "gemm", "{self} cannot run the hopper kernels, which need compute capability 9.0"))
            }
            GemmKernel::CublasLt => self.cublaslt_version().map(drop),
            GemmKernel::Hopper | GemmKernel::Multistage | GemmKernel::Portable => Ok(()),
        }
    }
}
