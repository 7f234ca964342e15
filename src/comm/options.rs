//! The choice of transport, and its timeouts.

use std::fmt;
use std::time::Duration;

use crate::device::nccl;
use crate::error::{Result, ensure, error};

const DEFAULT_TIMEOUTS: Timeouts = Timeouts { startup: Duration::from_secs(120), call: Duration::from_secs(600) };
/// Longer timeouts are cut to this, so that arithmetic on them cannot overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);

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
    /// Every transport that this version knows.
    pub const ALL: &[Self] = &[Self::Threads, Self::Nccl, Self::Mpi, Self::Tcp];

    /// Fails if this build or this machine lacks it.
    pub fn check(self) -> Result<()> {
        match self {
            Self::Mpi if !cfg!(feature = "mpi") => {
                Err(error!(Config, "MPI", "this build lacks it; build with --features mpi"))
            }
            Self::Nccl => nccl::check_library(),
            Self::Threads | Self::Mpi | Self::Tcp => Ok(()),
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How ranks are connected. All ranks must pass the same options.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct MeshOptions {
    pub(super) transport: Option<Transport>,
    timeout: Option<Duration>,
}

impl MeshOptions {
    /// Default: NCCL if it can connect the ranks, or else threads in one process and MPI between several.
    pub fn transport(self, transport: impl Into<Option<Transport>>) -> Self {
        Self { transport: transport.into(), ..self }
    }

    /// How long a rank waits for one that is alive but silent, at the start and in each call. Default: the seconds in
    /// `OTTAVA_TIMEOUT`, or else two minutes at the start and ten in a call.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    pub(super) fn timeouts(&self) -> Result<Timeouts> {
        let timeout = match self.timeout {
            Some(timeout) => Some(timeout),
            None => timeout_from_environment()?,
        };
        let Some(timeout) = timeout else { return Ok(DEFAULT_TIMEOUTS) };
        ensure!(!timeout.is_zero(), Config, "timeout", "it is zero; use a positive time");
        let timeout = timeout.min(MAX_TIMEOUT);
        Ok(Timeouts { startup: timeout, call: timeout })
    }
}

/// How long a rank waits for one that is alive but silent.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// While the processes connect.
    pub startup: Duration,
    /// In each collective or transfer.
    pub call: Duration,
}

fn timeout_from_environment() -> Result<Option<Duration>> {
    const VARIABLE: &str = "OTTAVA_TIMEOUT";
    let text = std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().into_owned();
    if text.trim().is_empty() {
        return Ok(None);
    }
    let timeout = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let is_positive = timeout.is_some_and(|timeout| !timeout.is_zero());
    ensure!(is_positive, Config, VARIABLE, "it is {text:?}; use a positive number of seconds");
    Ok(timeout)
}
