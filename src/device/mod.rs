//! Devices, their memory pools and their threads.
#![allow(unsafe_code)]

mod cuda;
mod host_memory;
mod isa;
mod mapped_file;
mod memory;
mod team;
mod tuning;
mod workers;

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::error::{Result, ensure, error};
use crate::sync::lock;
use cuda::Gpu;
pub(crate) use cuda::{Cuda, HOPPER, Launch, Recording, TensorMap, Verdict, cublaslt, nccl};
pub use cuda::{ForeignBuffer, ForeignStream, Loan, Rejection};
pub(crate) use host_memory::CACHE_LINE;
pub use isa::InstructionSet;
pub(crate) use isa::{Bf16Dot, Isa};
pub(crate) use mapped_file::MappedFile;
pub(crate) use memory::Buffer;
pub use memory::MemoryStats;
use memory::Pool;
use team::Team;
use tuning::GemmChoice;
pub use tuning::{GemmKernel, Tuning};

/// The most threads that a device, or ranks that a process, may have.
pub const MAX_THREADS: usize = 4096;

/// Where tensors live and kernels run. Cloning is cheap and shares the memory pool and the threads.
///
/// Two handles with the same name, such as `cpu:0`, accept each other's tensors. Each CPU rank has a name of its own, so
/// a tensor that strays to another rank is an error on a CPU as it would be on a GPU.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    ordinal: usize,
    pool: Arc<Pool>,
    kind: Kind,
}

enum Kind {
    Cpu { isa: Isa, team: Team },
    Cuda { gpu: &'static Gpu, fault: Buffer, gemm: Mutex<GemmChoice>, host: Arc<Host> },
}

/// The CPU that prepares a GPU's data, started when it is first needed.
struct Host(CpuOptions, OnceLock<Result<Device>>);

/// What a kernel's contract matches on to pick its implementation.
pub(crate) enum Backend<'a> {
    Cpu(Cpu<'a>),
    Cuda(Cuda<'a>),
}

/// A device that is known to be a CPU.
#[derive(Clone, Copy)]
pub(crate) struct Cpu<'a> {
    pub device: &'a Device,
    pub isa: Isa,
    team: &'a Team,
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

    /// The part of these threads and this memory that process `index` of `processes` on a machine takes.
    pub(crate) fn shared_among(self, processes: usize, index: usize) -> Self {
        let limit = self.memory_limit.unwrap_or_else(memory::system_limit);
        let threads = self.thread_count();
        let share = (threads / processes + usize::from(index < threads % processes)).max(threads.min(1));
        self.threads(share).memory_limit(limit / processes)
    }

    fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// Starts the device.
    pub fn build(self) -> Result<Device> {
        let threads = self.thread_count();
        ensure!((1..=MAX_THREADS).contains(&threads), Config, "device", "{threads} threads; use 1 to {MAX_THREADS}");
        Ok(Device(Arc::new(Inner {
            ordinal: self.ordinal,
            pool: Pool::new(self.memory_limit.unwrap_or_else(memory::system_limit), true),
            kind: Kind::Cpu {
                isa: Isa::new(self.instruction_set.unwrap_or_else(InstructionSet::fastest))?,
                team: Team::new(threads)
                    .map_err(|cause| error!(Device, "device", "cannot start {threads} threads: {cause}"))?,
            },
        })))
    }
}

impl Device {
    /// The CPU with its default [`CpuOptions`].
    pub fn cpu() -> Result<Self> {
        CpuOptions::default().build()
    }

    /// The NVIDIA GPU with this number. It needs sm_80 or later, and a driver for CUDA 12.4 or later.
    ///
    /// Handles on one GPU share its stream and its memory pool. Each has its own record of bad data.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::cuda_beside(ordinal, CpuOptions::default())
    }

    fn cuda_beside(ordinal: usize, cpu: CpuOptions) -> Result<Self> {
        Self::cuda_handle(ordinal, GemmChoice::default(), Arc::new(Host(cpu, OnceLock::new())))
    }

    fn cuda_handle(ordinal: usize, gemm: GemmChoice, host: Arc<Host>) -> Result<Self> {
        let gpu = Gpu::get(ordinal)?;
        let fault = gpu.pool.allocate(Some(gpu), cuda::FAULT_BYTES)?;
        gpu.clear(fault.address(), cuda::FAULT_BYTES)?;
        Ok(Self(Arc::new(Inner {
            ordinal,
            pool: Arc::clone(&gpu.pool),
            kind: Kind::Cuda { gpu, fault, gemm: Mutex::new(gemm), host },
        })))
    }

    /// The device that the variable `OTTAVA_DEVICE` names, or else the fastest that works here.
    pub fn auto() -> Result<Self> {
        Self::named("auto", CpuOptions::default())
    }

    /// The device called `auto`, `cpu`, `cuda` or `cuda:N`, in any letter case.
    ///
    /// `cpu` applies to a CPU, and to the work that the host does for a GPU, such as drawing initial weights.
    pub fn named(name: &str, cpu: CpuOptions) -> Result<Self> {
        Self::named_in_turn(name, cpu, 0)
    }

    /// [`Self::named`], but `turn` GPUs further on. It opens no other GPU.
    pub(crate) fn named_in_turn(name: &str, cpu: CpuOptions, turn: usize) -> Result<Self> {
        let gpu = |first: usize, cpu| {
            let gpus = cuda::driver()?.gpus;
            Self::cuda_beside(if first < gpus { (first + turn) % gpus } else { first }, cpu)
        };
        let overriding = std::env::var("OTTAVA_DEVICE").ok().filter(|name| !name.is_empty());
        let (source, name) = match &overriding {
            Some(overriding) if name.eq_ignore_ascii_case("auto") => ("OTTAVA_DEVICE", overriding.as_str()),
            _ => ("device", name),
        };
        let lower = name.to_ascii_lowercase();
        match (lower.as_str(), lower.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok())) {
            ("auto", _) => gpu(0, cpu.clone()).or_else(|_| cpu.build()),
            ("cpu", _) => cpu.build(),
            ("cuda", _) => gpu(0, cpu),
            (_, Some(ordinal)) => gpu(ordinal, cpu),
            _ => Err(error!(Device, source, "no device is called {name:?}; use auto, cpu, cuda or cuda:N")),
        }
    }

    /// One device for each of `ranks` ranks. They divide a CPU's threads and memory limit among them, or take
    /// the GPUs in turn from this one on.
    pub fn split(&self, ranks: usize) -> Result<Vec<Self>> {
        ensure!((1..=MAX_THREADS).contains(&ranks), Config, "device", "{ranks} ranks; use 1 to {MAX_THREADS}");
        let isa = match &self.0.kind {
            Kind::Cpu { isa, .. } => isa,
            Kind::Cuda { gemm, host, .. } => {
                let gpus = cuda::driver()?.gpus;
                let gemm = GemmChoice { warmups: 0, ..lock(gemm).clone() };
                let handle = |rank| Self::cuda_handle((self.0.ordinal + rank) % gpus, gemm.clone(), Arc::clone(host));
                return (0..ranks).map(handle).collect();
            }
        };
        let all =
            CpuOptions::default().threads(self.threads()).instruction_set(isa.name()).memory_limit(self.memory().limit);
        (0..ranks).map(|rank| all.clone().shared_among(ranks, rank).ordinal(rank).build()).collect()
    }

    /// The CPU threads that work on a kernel.
    pub fn threads(&self) -> usize {
        if let Kind::Cpu { team, .. } = &self.0.kind { team.size() } else { 1 }
    }

    /// The instruction set of the kernels, if this is a CPU.
    pub fn instruction_set(&self) -> Option<InstructionSet> {
        if let Kind::Cpu { isa, .. } = self.0.kind { Some(isa.name()) } else { None }
    }

    /// The GPU's name, if this is a GPU.
    pub fn card_name(&self) -> Option<&str> {
        self.gpu().map(|gpu| gpu.name.as_str())
    }

    /// What NVIDIA's tools call the GPU, such as `GPU-0a1b2c3d-..`, if this is a GPU.
    pub fn card_uuid(&self) -> Option<String> {
        let digits = format!("{:032x}", u128::from_be_bytes(self.gpu()?.uuid().ok()?));
        Some(format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|run| &digits[run]).join("-")))
    }

    /// The compute capability, such as 89, if this is a GPU.
    pub fn compute_capability(&self) -> Option<u32> {
        self.gpu().map(|gpu| gpu.capability)
    }

    /// The newest CUDA version that the driver supports, as major and minor, if this is a GPU.
    pub fn driver_version(&self) -> Option<(u32, u32)> {
        self.gpu().and(cuda::driver().ok()).map(|driver| driver.version)
    }

    /// Waits until all work so far is done. Like reading a tensor, it reports bad data that a GPU's kernels found.
    pub fn synchronize(&self) -> Result<()> {
        if let Backend::Cuda(cuda) = self.backend() { cuda.download(0, &mut []) } else { Ok(()) }
    }

    /// Runs `work`, waits for it, and gives its time. A GPU measures that itself, so the wait does not count.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Duration)> {
        let start = Instant::now();
        match self.gpu() {
            Some(gpu) => gpu.time(work),
            None => Ok((work(), start.elapsed())),
        }
    }

    /// This device if it is a CPU, or else the CPU that prepares its data.
    pub(crate) fn host(&self) -> Result<Self> {
        let Kind::Cuda { host, .. } = &self.0.kind else { return Ok(self.clone()) };
        host.1.get_or_init(|| host.0.clone().build()).clone()
    }

    fn gpu(&self) -> Option<&'static Gpu> {
        if let Kind::Cuda { gpu, .. } = self.0.kind { Some(gpu) } else { None }
    }

    /// The state of the memory pool.
    pub fn memory(&self) -> MemoryStats {
        self.0.pool.stats()
    }

    /// Returns the pool's unused buffers to the system.
    pub fn release_cached_memory(&self) {
        self.0.pool.release_cached();
        host_memory::trim();
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.0.pool.allocate(self.gpu(), bytes)
    }

    pub(crate) fn adopt(&self, foreign: ForeignBuffer) -> Buffer {
        self.0.pool.adopt(foreign)
    }

    pub(crate) fn backend(&self) -> Backend<'_> {
        match &self.0.kind {
            Kind::Cpu { isa, team } => Backend::Cpu(Cpu { device: self, isa: *isa, team }),
            Kind::Cuda { gpu, fault, gemm, .. } => Backend::Cuda(Cuda { device: self, gpu, fault, gemm }),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        (self.gpu().is_some(), self.0.ordinal) == (other.gpu().is_some(), other.0.ordinal)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", if self.gpu().is_some() { "cuda" } else { "cpu" }, self.0.ordinal)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
