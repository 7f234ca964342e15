//! Which GEMM kernel a GPU handle uses for which shape.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::{Device, HOPPER, Kind, Rejection};
use crate::error::{Error, Result, ensure, error};
use crate::sync::lock;

const HEADER: &str = "ottava tuning 1";

/// A candidate for a GPU's matrix products.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GemmKernel {
    /// Ours for every GPU, which takes every product. Pinning it also keeps attention portable. Its name is `portable`.
    Portable,
    /// Ours on wgmma and TMA, for compute capability 9.0. Its name is `hopper`.
    Hopper,
    /// NVIDIA's library. Its name is `cublaslt`.
    CublasLt,
}

impl fmt::Display for GemmKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Hopper => "hopper",
            Self::CublasLt => "cublaslt",
        })
    }
}

impl FromStr for GemmKernel {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Portable, Self::Hopper, Self::CublasLt]
            .into_iter()
            .find(|each| name.eq_ignore_ascii_case(&each.to_string()));
        known.ok_or_else(|| error!(Config, "gemm", "no kernel is called {name:?}; use portable, hopper or cublaslt"))
    }
}

/// The fastest kernel for each product that [`Device::warmup`] timed. Store it with `to_string` and `parse`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning(pub(crate) BTreeMap<String, GemmKernel>);

impl Tuning {
    /// Each product's description, with its kernel.
    pub fn choices(&self) -> impl ExactSizeIterator<Item = (&str, GemmKernel)> {
        self.0.iter().map(|(product, &kernel)| (product.as_str(), kernel))
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADER}")?;
        self.choices().try_for_each(|(product, kernel)| writeln!(f, "{product}: {kernel}"))
    }
}

impl FromStr for Tuning {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|line| !line.is_empty());
        ensure!(lines.next() == Some(HEADER), Data, "tuning", "the text does not start with {HEADER:?}");
        let choice = |line: &str| match line.rsplit_once(": ") {
            Some((product, kernel)) => Ok((product.to_owned(), kernel.parse()?)),
            None => Err(error!(Data, "tuning", "the line {line:?} is not \"product: kernel\"")),
        };
        lines.map(choice).collect::<Result<_>>().map(Self)
    }
}

#[derive(Clone, Default)]
pub(crate) struct GemmChoice {
    pub pinned: Option<GemmKernel>,
    pub tuning: Tuning,
    /// The calls of `warmup` that are under way.
    pub warmups: usize,
}

impl Device {
    fn change_choice<T>(&self, change: impl FnOnce(&mut GemmChoice) -> T) -> Option<T> {
        if let Kind::Cuda { gemm, .. } = &self.0.kind { Some(change(&mut lock(gemm))) } else { None }
    }

    /// The version of cuBLASLt, such as 130100, or why this device cannot use it.
    pub fn cublaslt_version(&self) -> Result<usize> {
        let gpu = self.gpu().ok_or_else(|| error!(Device, "cuBLASLt", "{self} is no GPU; use a cuda device"))?;
        Ok(gpu.cublaslt()?.version)
    }

    fn check_offers(&self, kernel: GemmKernel) -> Result<()> {
        let runs = kernel != GemmKernel::Hopper || self.compute_capability() == Some(HOPPER);
        ensure!(runs, Device, "gemm", "{self} cannot run the hopper kernels, which need compute capability 9.0");
        if kernel == GemmKernel::CublasLt { self.cublaslt_version().map(drop) } else { Ok(()) }
    }

    /// The candidates that failed their probes on this GPU, or did not load, and so are not used.
    pub fn rejections(&self) -> Vec<Rejection> {
        self.gpu().map(|gpu| gpu.rejections()).unwrap_or_default()
    }

    /// The names of [`Self::rejections`].
    pub fn rejected_kernels(&self) -> Vec<String> {
        self.rejections().into_iter().map(|rejection| rejection.kernel).collect()
    }

    /// Gives `kernel` every product that it can take, on this handle, its clones and its later splits.
    ///
    /// `None` goes back to the tuning and the fixed rule.
    pub fn pin_gemm(&self, kernel: Option<GemmKernel>) -> Result<()> {
        kernel.map_or(Ok(()), |kernel| self.check_offers(kernel))?;
        self.change_choice(|choice| choice.pinned = kernel);
        Ok(())
    }

    /// Runs `work`, and times the candidates for each product that it is the first to meet. Later ones use the fastest.
    ///
    /// A CPU has one candidate, and so has a pinned GPU.
    pub fn warmup<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Ending<'a>(&'a Device);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.change_choice(|choice| choice.warmups -= 1);
            }
        }
        self.change_choice(|choice| choice.warmups += 1);
        let _ending = Ending(self);
        work()
    }

    /// What [`Self::warmup`] has found.
    pub fn tuning(&self) -> Tuning {
        self.change_choice(|choice| choice.tuning.clone()).unwrap_or_default()
    }

    /// Takes over another run's choices, so that this one repeats it. It fails if one of their kernels is missing here.
    pub fn set_tuning(&self, tuning: &Tuning) -> Result<()> {
        tuning.choices().try_for_each(|(_, kernel)| self.check_offers(kernel))?;
        self.change_choice(|choice| choice.tuning = tuning.clone());
        Ok(())
    }
}
