//! Devices, their memory pools and their threads.
#![allow(unsafe_code)]

mod host_memory;
mod isa;
mod memory;
mod workers;

use std::fmt;
use std::sync::Arc;

use crate::error::{Result, ensure, error};
pub use isa::InstructionSet;
pub(crate) use isa::Isa;
pub(crate) use memory::Buffer;
pub use memory::MemoryStats;
use memory::Pool;
use workers::Workers;

/// The most threads that a device, or ranks that a process, may have.
pub const MAX_THREADS: usize = 4096;

/// Where tensors live and kernels run. Cloning is cheap and shares the memory pool and the threads.
///
/// Two handles with the same name, such as `cpu:0`, accept each other's tensors. Each rank has a name of its own, so
/// a tensor that strays to another rank is an error on a CPU as it would be on a GPU.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    ordinal: usize,
    isa: Isa,
    workers: Workers,
    pool: Arc<Pool>,
}

/// What a kernel's contract matches on to pick its implementation.
pub(crate) enum Backend<'a> {
    Cpu(Cpu<'a>),
}

/// A device that is known to be a CPU.
#[derive(Clone, Copy)]
pub(crate) struct Cpu<'a> {
    pub device: &'a Device,
    pub isa: Isa,
}

/// The settings of a CPU device.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CpuOptions {
    threads: Option<usize>,
    instruction_set: Option<InstructionSet>,
    memory_limit: Option<usize>,
    ordinal: usize,
}

impl CpuOptions {
    /// Threads that work on a kernel, the calling one included. Default: one per core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Default: the fastest that this machine has.
    pub fn instruction_set(mut self, instruction_set: InstructionSet) -> Self {
        self.instruction_set = Some(instruction_set);
        self
    }

    /// The most bytes that the device may hold. Default: what the machine or its container has available.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// The `N` in the name `cpu:N`. Default: 0.
    pub fn ordinal(mut self, ordinal: usize) -> Self {
        self.ordinal = ordinal;
        self
    }

    /// Starts the device.
    pub fn build(self) -> Result<Device> {
        let threads = self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        ensure!((1..=MAX_THREADS).contains(&threads), Config, "device", "{threads} threads; use 1 to {MAX_THREADS}");
        Ok(Device(Arc::new(Inner {
            ordinal: self.ordinal,
            isa: Isa::new(self.instruction_set.unwrap_or_else(InstructionSet::fastest))?,
            workers: Workers::new(threads)?,
            pool: Pool::new(self.memory_limit.unwrap_or_else(memory::system_limit)),
        })))
    }
}

impl Device {
    /// The CPU with its default [`CpuOptions`].
    pub fn cpu() -> Result<Self> {
        CpuOptions::default().build()
    }

    /// The device that the variable `OTTAVA_DEVICE` names, or else the fastest that works here.
    pub fn auto() -> Result<Self> {
        Self::named("auto", CpuOptions::default())
    }

    /// The device called `auto`, `cpu`, `cuda` or `cuda:N`, in any letter case. `cpu` applies if that is a CPU.
    pub fn named(name: &str, cpu: CpuOptions) -> Result<Self> {
        let overriding = std::env::var("OTTAVA_DEVICE").ok().filter(|name| !name.is_empty());
        let (source, name) = match &overriding {
            Some(overriding) if name.eq_ignore_ascii_case("auto") => ("OTTAVA_DEVICE", overriding.as_str()),
            _ => ("device", name),
        };
        match name.to_ascii_lowercase().as_str() {
            "auto" | "cpu" => cpu.build(),
            cuda if cuda == "cuda" || cuda.strip_prefix("cuda:").is_some_and(|n| n.parse::<usize>().is_ok()) => {
                Err(error!(Device, source, "{name} is not available: this version has no CUDA back end; use cpu"))
            }
            _ => Err(error!(Device, source, "no device is called {name:?}; use auto, cpu, cuda or cuda:N")),
        }
    }

    /// One device for each of `ranks` ranks. They divide this one's threads and memory limit among them.
    pub fn split(&self, ranks: usize) -> Result<Vec<Self>> {
        ensure!((1..=MAX_THREADS).contains(&ranks), Config, "device", "{ranks} ranks; use 1 to {MAX_THREADS}");
        (0..ranks)
            .map(|rank| {
                CpuOptions::default()
                    .threads((self.threads() / ranks + usize::from(rank < self.threads() % ranks)).max(1))
                    .instruction_set(self.0.isa.name())
                    .memory_limit(self.memory().limit / ranks)
                    .ordinal(rank)
                    .build()
            })
            .collect()
    }

    /// The CPU threads that work on a kernel.
    pub fn threads(&self) -> usize {
        self.0.workers.count()
    }

    /// The instruction set of the kernels, if this is a CPU.
    pub fn instruction_set(&self) -> Option<InstructionSet> {
        Some(self.0.isa.name())
    }

    /// The state of the memory pool.
    pub fn memory(&self) -> MemoryStats {
        self.0.pool.stats()
    }

    /// Returns the pool's unused buffers to the system.
    pub fn release_cached_memory(&self) {
        self.0.pool.release_cached();
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.0.pool.allocate(bytes)
    }

    pub(crate) fn backend(&self) -> Backend<'_> {
        Backend::Cpu(Cpu { device: self, isa: self.0.isa })
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.0.ordinal == other.0.ordinal
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cpu:{}", self.0.ordinal)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
