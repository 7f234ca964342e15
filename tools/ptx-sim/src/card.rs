//! The limits of the cards that can be simulated.

use anyhow::{Result, bail};

/// A kind of GPU.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// The compute capability, such as 89.
    pub capability: u32,
    /// The most shared memory that a block can ask for.
    pub shared_bytes: usize,
    /// Streaming multiprocessors.
    pub processors: u32,
    /// What is wrong with it on purpose.
    pub fault: Option<Fault>,
    /// Whether a proxy fence must also follow `mbarrier.init` and `cp.async`, before TMA or wgmma relies on them. Our
    /// kernels have those fences, and Triton's go without.
    pub needs_every_proxy_fence: bool,
}

/// A fault of the hardware or the driver, for tests of what kernels and their probes make of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Each wgmma that starts a sum starts it at one.
    Wgmma,
    /// No load by TMA ever completes.
    Tma,
    /// [`Self::Wgmma`], but only in kernels that were loaded as machine code.
    MachineCode,
    /// The driver takes no machine code.
    Cubin,
    /// Nor does it compile PTX for sm_90a.
    Compiler,
}

impl Card {
    /// The shared memory that a block gets without asking.
    pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
    /// The most threads in a block.
    pub const THREADS: u64 = 1024;
    /// The largest block along each axis.
    pub const BLOCK: [u32; 3] = [1024, 1024, 64];
    /// The largest grid along each axis.
    pub const GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
    /// The most bytes of parameters.
    pub const PARAMETER_BYTES: usize = 4096;

    /// A T4, an A100, an L40 or an H100.
    pub fn named(name: &str) -> Result<Self> {
        let (capability, kibibytes, processors) = match name {
            "sm_75" => (75, 64, 40),
            "sm_80" => (80, 163, 108),
            "sm_89" => (89, 99, 142),
            "sm_90" => (90, 227, 132),
            _ => bail!("no architecture is called {name:?}; use sm_75, sm_80, sm_89 or sm_90"),
        };
        Ok(Self { capability, shared_bytes: kibibytes << 10, processors, fault: None, needs_every_proxy_fence: false })
    }
}
