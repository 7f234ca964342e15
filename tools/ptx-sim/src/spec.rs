//! The GPUs that can be simulated, their limits, and the faults that a test can inject into them.

use anyhow::{Result, bail};

/// The properties of one model of GPU.
#[derive(Clone, Copy, Debug)]
pub struct GpuSpec {
    /// The compute capability, such as 89.
    pub capability: u32,
    /// The most shared memory that a block can opt in to.
    pub max_shared_bytes: usize,
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// A fault that a test has injected.
    pub fault: Option<Fault>,
    /// Whether a proxy fence must also follow `mbarrier.init` and `cp.async`, before TMA or wgmma relies on them. Our
    /// kernels have those fences, and Triton's go without.
    pub needs_every_proxy_fence: bool,
}

/// A fault of the hardware or the driver, for tests of what kernels and their probes make of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A wgmma that should clear its accumulators sets them to one.
    Wgmma,
    /// A cp.async that has L2 prefetch its line writes only zeros.
    Prefetch,
    /// No TMA load ever completes.
    Tma,
    /// A TMA store that should add to global memory overwrites it.
    TmaSum,
    /// [`Self::Wgmma`], but only in kernels that were loaded from a cubin.
    MachineCode,
    /// The driver refuses every cubin.
    Cubin,
    /// The driver refuses every cubin, and also fails to compile PTX for sm_90a.
    Compiler,
}

impl GpuSpec {
    /// The shared memory that a block gets without opting in to more.
    pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
    /// The most threads in a block.
    pub const MAX_BLOCK_THREADS: u64 = 1024;
    /// The largest block along each axis.
    pub const MAX_BLOCK_DIM: [u32; 3] = [1024, 1024, 64];
    /// The largest grid along each axis.
    pub const MAX_GRID_DIM: [u32; 3] = [i32::MAX as u32, 65535, 65535];
    /// The most bytes that a kernel's parameters may take.
    pub const MAX_PARAMETER_BYTES: usize = 4096;

    /// A T4 for `sm_75`, an A100 for `sm_80`, an L40 for `sm_89`, an H100 for `sm_90`, a B200 for `sm_100` or an
    /// RTX 5090 for `sm_120`.
    pub fn for_architecture(name: &str) -> Result<Self> {
        let (capability, shared_kibibytes, multiprocessors) = match name {
            "sm_75" => (75, 64, 40),
            "sm_80" => (80, 163, 108),
            "sm_89" => (89, 99, 142),
            "sm_90" => (90, 227, 132),
            "sm_100" => (100, 227, 148),
            "sm_120" => (120, 99, 170),
            _ => bail!("no architecture is called {name:?}; use sm_75, sm_80, sm_89, sm_90, sm_100 or sm_120"),
        };
        let max_shared_bytes = shared_kibibytes << 10;
        Ok(Self { capability, max_shared_bytes, multiprocessors, fault: None, needs_every_proxy_fence: false })
    }
}
