//! Reads the `PTX_SIM_*` environment variables that describe the simulated machine. docs/interpreter.md explains them.

use std::env;
use std::fs::File;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};

use super::ffi::{CONTAINED, STUB_LIBRARY, Status};
use super::profiler::Profiler;
use crate::spec::{Fault, GpuSpec};

/// The answer to every call, if any: that of the stub which toolkits ship for linking, or one newer than CUDA 12.4.
pub static FORCED_STATUS: LazyLock<Option<Status>> = LazyLock::new(|| match env::var("PTX_SIM_DRIVER").as_deref() {
    Ok("stub") => Some(STUB_LIBRARY),
    Ok("contained") => Some(CONTAINED),
    _ => None,
});

pub struct Settings {
    pub spec: GpuSpec,
    pub gpu_count: u8,
    /// The driver's CUDA version, such as 12040.
    pub version: i32,
    /// For each GPU.
    pub memory_bytes: usize,
    pub log: Option<File>,
    pub profiler: Option<Profiler>,
    /// The file in which `remove_barriers.py` collects its results.
    pub removals_path: Option<PathBuf>,
}

fn variable_or(name: &str, default: &str) -> String {
    env::var(name).unwrap_or_else(|_| default.to_owned())
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let mut spec = GpuSpec::for_architecture(&variable_or("PTX_SIM_ARCH", "sm_90"))?;
        if let Ok(count) = env::var("PTX_SIM_PROCESSORS") {
            spec.multiprocessors = count.parse().context("the processors")?;
        }
        spec.fault = match variable_or("PTX_SIM_FAULT", "").as_str() {
            "" => None,
            "wgmma" => Some(Fault::Wgmma),
            "prefetch" => Some(Fault::Prefetch),
            "tma" => Some(Fault::Tma),
            "tma-sum" => Some(Fault::TmaSum),
            "machine-code" => Some(Fault::MachineCode),
            "cubin" => Some(Fault::Cubin),
            "compiler" => Some(Fault::Compiler),
            other => bail!(
                "no fault is called {other:?}; use wgmma, prefetch, tma, tma-sum, machine-code, cubin or compiler"
            ),
        };
        let profiler = env::var_os("PTX_SIM_PROFILE").map(|folder| Profiler::new(folder.into()));
        let profiler = profiler.transpose().context("the profile's folder")?;
        // Triton's kernels are profiled too.
        spec.needs_every_proxy_fence = profiler.is_none();

        let log = match env::var_os("PTX_SIM_LOG") {
            Some(path) => Some(File::options().create(true).append(true).open(path).context("the log")?),
            None => None,
        };
        Ok(Self {
            spec,
            gpu_count: variable_or("PTX_SIM_DEVICES", "1").parse().context("the number of devices")?,
            version: variable_or("PTX_SIM_DRIVER", "13000").parse().context("the driver's version")?,
            memory_bytes: variable_or("PTX_SIM_MEMORY", "4294967296").parse().context("the bytes of memory")?,
            log,
            profiler,
            removals_path: env::var_os("PTX_SIM_REMOVALS").map(PathBuf::from),
        })
    }
}
