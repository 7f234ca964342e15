//! The choice of transport, and its time limits.

use std::fmt;
use std::time::Duration;

use crate::error::{Result, ensure, error};

/// What carries tensors between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// The ranks are threads of one process, which read each other's memory.
    Threads,
    /// NVIDIA's library, for threads or processes that each have a GPU of their own. It is loaded at run time.
    Nccl,
    /// MPI between processes, through host memory. It needs the feature `mpi`.
    Mpi,
    /// Plain sockets between processes, through host memory. It is never chosen by default.
    Tcp,
}

impl Transport {
    /// All that this version knows.
    pub const ALL: &[Self] = &[Self::Threads, Self::Nccl, Self::Mpi, Self::Tcp];

    /// Fails if this build or this machine lacks it.
    pub fn check(self) -> Result<()> {
        ensure!(
            self != Self::Mpi || cfg!(feature = "mpi"),
            Config,
            "MPI",
            "this build lacks it; build with --features mpi"
        );
        if self == Self::Nccl { crate::device::nccl::check_library() } else { Ok(()) }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How ranks are connected. All ranks must pass the same.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct MeshOptions {
    pub(super) transport: Option<Transport>,
    timeout: Option<Duration>,
}

impl MeshOptions {
    /// Default: NCCL if it can serve, or else threads in one process and MPI between several.
    pub fn transport(self, transport: impl Into<Option<Transport>>) -> Self {
        Self { transport: transport.into(), ..self }
    }

    /// How long a rank waits for one that is alive but silent, at the start and in each call. Default: the seconds in
    /// `OTTAVA_TIMEOUT`, or else two minutes at the start and ten in a call.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    /// For the start, and for a call.
    pub(super) fn limits(&self) -> Result<[Duration; 2]> {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        let parse = |text: String| {
            let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            let seconds = seconds.filter(|seconds| !seconds.is_zero());
            seconds.ok_or_else(|| error!(Config, "OTTAVA_TIMEOUT", "it is {text:?}; use a positive number of seconds"))
        };
        let variable = || {
            let text = std::env::var_os("OTTAVA_TIMEOUT")?.to_string_lossy().into_owned();
            (!text.trim().is_empty()).then(|| parse(text))
        };
        let given = self.timeout.map(Ok).or_else(variable).transpose()?;
        ensure!(given != Some(Duration::ZERO), Config, "timeout", "it is zero; use a positive time");
        Ok(given.map_or([120, 600].map(Duration::from_secs), |limit| [limit.min(YEAR); 2]))
    }
}
