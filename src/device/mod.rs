//! Devices: the CPU with its thread pool, and NVIDIA GPUs. Each has a memory pool.
#![allow(unsafe_code)]

pub(crate) mod address_space;
mod attention_products;
mod batch_invariance;
mod cpu_options;
mod cuda;
mod foreign;
mod isa;
mod mapped_file;
mod memory;
mod parallel_for;
mod thread_pool;
mod tuning;

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::error::{Result, ensure, error};
use crate::sync::lock;
pub use attention_products::AttentionProducts;
pub use cpu_options::CpuOptions;
use cuda::Gpu;
pub(crate) use cuda::{
    Cuda, CudaGraph, HOPPER, Launch, OffloadCopy, ProbeResult, TensorMap, TensorMapSizes, TmaBox, ZeroedWord, cublaslt,
    nccl,
};
pub use cuda::{ForeignStream, Loan, Rejection};
pub use foreign::{Allocator, ForeignBuffer};
pub use isa::InstructionSet;
pub(crate) use isa::{Bf16Dot, Isa};
pub(crate) use mapped_file::MappedFile;
use memory::MemoryPool;
pub use memory::MemoryStats;
pub(crate) use memory::{Buffer, CACHE_LINE, HostPool, Lifetime};
use thread_pool::ThreadPool;
use tuning::GemmSelection;
pub use tuning::{GemmKernel, Tuning};

/// The most threads that a device, or ranks that a process, may have.
pub const MAX_THREADS: usize = 4096;

/// Where tensors live and kernels run. Cloning is cheap and shares the memory pool and the threads.
///
/// Two handles with the same name, such as `cpu:0`, accept each other's tensors. Each CPU rank has a name of its own,
/// so using one rank's tensor on another is an error on a CPU as it would be on a GPU.
#[derive(Clone)]
pub struct Device(Handle);

#[derive(Clone)]
struct Handle {
    state: Arc<DeviceState>,
    /// See [`Device::is_batch_invariant`]. Unlike the state, it belongs to this handle alone.
    is_batch_invariant: bool,
    /// See [`Device::with_allocator`]. It too belongs to this handle alone.
    allocator: Option<Arc<dyn Allocator>>,
}

/// What all clones of a [`Device`] share.
struct DeviceState {
    /// The `N` in `cpu:N` or `cuda:N`.
    ordinal: usize,
    pool: Arc<MemoryPool>,
    backend: BackendState,
}

/// Owns what a [`Backend`] borrows.
enum BackendState {
    Cpu { isa: Isa, thread_pool: ThreadPool, has_int16_decoding: bool },
    Cuda { gpu: &'static Gpu, fault: Buffer, gemm: Mutex<GemmSelection>, host: Arc<LazyHost> },
}

/// The CPU device that prepares a GPU's data. Its threads start only when it is first needed.
struct LazyHost {
    options: CpuOptions,
    device: OnceLock<Result<Device>>,
}

/// What each operation in `kernels` matches on to pick its implementation.
pub(crate) enum Backend<'a> {
    Cpu(Cpu<'a>),
    Cuda(Cuda<'a>),
}

/// A device that is known to be a CPU.
#[derive(Clone, Copy)]
pub(crate) struct Cpu<'a> {
    pub device: &'a Device,
    pub isa: Isa,
    /// See [`CpuOptions::int16_decoding`].
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub has_int16_decoding: bool,
    thread_pool: &'a ThreadPool,
}

impl Device {
    /// The CPU with its default [`CpuOptions`].
    pub fn cpu() -> Result<Self> {
        CpuOptions::default().build()
    }

    /// The NVIDIA GPU with this number. It needs sm_80 or later, and a driver for CUDA 12.4 or later.
    ///
    /// Handles on one GPU share its stream and its memory pool. Each has its own record of the bad data that kernels
    /// found, such as an index out of range.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::cuda_with_host(ordinal, CpuOptions::default())
    }

    fn cuda_with_host(ordinal: usize, options: CpuOptions) -> Result<Self> {
        let host = LazyHost { options, device: OnceLock::new() };
        Self::new_cuda_handle(ordinal, GemmSelection::default(), Arc::new(host))
    }

    fn new_cuda_handle(ordinal: usize, gemm: GemmSelection, host: Arc<LazyHost>) -> Result<Self> {
        let gpu = Gpu::get(ordinal)?;
        let fault = gpu.pool.allocate(Some(gpu), cuda::FAULT_BYTES, Lifetime::Long)?;
        gpu.clear(fault.address(), cuda::FAULT_BYTES)?;
        let backend = BackendState::Cuda { gpu, fault, gemm: Mutex::new(gemm), host };
        Ok(Self::new(DeviceState { ordinal, pool: Arc::clone(&gpu.pool), backend }))
    }

    fn new(state: DeviceState) -> Self {
        Self(Handle { state: Arc::new(state), is_batch_invariant: false, allocator: None })
    }

    /// The device that the variable `OTTAVA_DEVICE` names, or else the fastest that works here.
    pub fn auto() -> Result<Self> {
        Self::named("auto", CpuOptions::default())
    }

    /// The device called `auto`, `cpu`, `cuda` or `cuda:N`, in any letter case.
    ///
    /// `cpu` applies to a CPU, and to the work that the host does for a GPU, such as sampling initial weights.
    pub fn named(name: &str, cpu: CpuOptions) -> Result<Self> {
        Self::named_for_local_rank(name, cpu, 0)
    }

    /// Like [`Self::named`], but takes the GPU that comes `local_rank` places after the named one, wrapping around. It
    /// opens no other GPU.
    pub(crate) fn named_for_local_rank(name: &str, cpu: CpuOptions, local_rank: usize) -> Result<Self> {
        let open_gpu = |named_ordinal: usize, cpu| {
            let gpu_count = cuda::driver()?.gpu_count;
            // An ordinal that does not exist stays as it is, so that the error names it.
            let ordinal =
                if named_ordinal < gpu_count { (named_ordinal + local_rank) % gpu_count } else { named_ordinal };
            Self::cuda_with_host(ordinal, cpu)
        };

        let variable = std::env::var("OTTAVA_DEVICE").unwrap_or_default();
        let uses_variable = !variable.is_empty() && name.eq_ignore_ascii_case("auto");
        let name = if uses_variable { &variable } else { name };

        let lowercase_name = name.to_ascii_lowercase();
        if let Some(Ok(ordinal)) = lowercase_name.strip_prefix("cuda:").map(str::parse) {
            return open_gpu(ordinal, cpu);
        }
        match lowercase_name.as_str() {
            "auto" => open_gpu(0, cpu.clone()).or_else(|_| cpu.build()),
            "cpu" => cpu.build(),
            "cuda" => open_gpu(0, cpu),
            _ => {
                let source = if uses_variable { "OTTAVA_DEVICE" } else { "device" };
                Err(error!(Device, source, "no device is called {name:?}; use auto, cpu, cuda or cuda:N"))
            }
        }
    }

    /// One device for each of `ranks` ranks. They divide a CPU's threads and memory limit among them, or take
    /// the GPUs round-robin from this one on.
    pub fn split(&self, ranks: usize) -> Result<Vec<Self>> {
        ensure!((1..=MAX_THREADS).contains(&ranks), Config, "device", "{ranks} ranks; use 1 to {MAX_THREADS}");
        match &self.state().backend {
            BackendState::Cpu { isa, thread_pool, has_int16_decoding } => {
                let options = CpuOptions::default()
                    .int16_decoding(*has_int16_decoding)
                    .threads(thread_pool.size())
                    .instruction_set(isa.instruction_set())
                    .memory_limit(self.memory().limit);
                (0..ranks).map(|rank| options.clone().share_of_rank(rank, ranks).ordinal(rank).build()).collect()
            }
            BackendState::Cuda { gemm, host, .. } => {
                let gpu_count = cuda::driver()?.gpu_count;
                // The new handles inherit the pin and the tuning, but not a warm-up that is under way on this one.
                let gemm = GemmSelection { active_warmups: 0, ..lock(gemm).clone() };
                let ordinals = (0..ranks).map(|rank| (self.state().ordinal + rank) % gpu_count);
                ordinals.map(|ordinal| Self::new_cuda_handle(ordinal, gemm.clone(), Arc::clone(host))).collect()
            }
        }
    }

    /// The number of CPU threads that run a kernel.
    pub fn threads(&self) -> usize {
        match &self.state().backend {
            BackendState::Cpu { thread_pool, .. } => thread_pool.size(),
            BackendState::Cuda { .. } => 1,
        }
    }

    /// The instruction set of the kernels, if this is a CPU.
    pub fn instruction_set(&self) -> Option<InstructionSet> {
        match self.state().backend {
            BackendState::Cpu { isa, .. } => Some(isa.instruction_set()),
            BackendState::Cuda { .. } => None,
        }
    }

    /// The GPU's name, if this is a GPU.
    pub fn card_name(&self) -> Option<&str> {
        self.gpu().map(|gpu| gpu.name.as_str())
    }

    /// What NVIDIA's tools call the GPU, such as `GPU-0a1b2c3d-..`, if this is a GPU.
    pub fn card_uuid(&self) -> Option<String> {
        let uuid = self.gpu()?.uuid().ok()?;
        let digits = format!("{:032x}", u128::from_be_bytes(uuid));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]);
        Some(format!("GPU-{}", groups.join("-")))
    }

    /// The compute capability, such as 89, if this is a GPU.
    pub fn compute_capability(&self) -> Option<u32> {
        self.gpu().map(|gpu| gpu.capability)
    }

    /// The newest CUDA version that the driver supports, as major and minor, if this is a GPU.
    pub fn driver_version(&self) -> Option<(u32, u32)> {
        // Asking would load the driver, which a CPU device must never do.
        if !self.is_gpu() {
            return None;
        }
        cuda::driver().ok().map(|driver| (driver.major, driver.minor))
    }

    /// Waits until all work so far is done. Like reading a tensor, it reports bad data that a GPU's kernels found.
    pub fn synchronize(&self) -> Result<()> {
        match self.backend() {
            Backend::Cpu(_) => Ok(()),
            Backend::Cuda(cuda) => cuda.synchronize(),
        }
    }

    /// Runs `work`, waits for it, and gives its time. A GPU measures that itself, so the wait does not count.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Duration)> {
        if let Some(gpu) = self.gpu() {
            return gpu.time(work);
        }
        let start = Instant::now();
        let result = work();
        Ok((result, start.elapsed()))
    }

    /// The state of the memory pool.
    pub fn memory(&self) -> MemoryStats {
        self.state().pool.stats()
    }

    /// Returns the pool's unused buffers to the system.
    pub fn release_cached_memory(&self) {
        self.state().pool.release_cached();
    }

    pub(crate) fn is_gpu(&self) -> bool {
        self.gpu().is_some()
    }

    /// This device if it is a CPU, or else the CPU that prepares its data.
    pub(crate) fn host(&self) -> Result<Self> {
        let BackendState::Cuda { host, .. } = &self.state().backend else { return Ok(self.clone()) };
        host.device.get_or_init(|| host.options.clone().build()).clone()
    }

    /// A buffer from the memory pool or the handle's allocator, with arbitrary contents.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.allocate_for(bytes, Lifetime::Unknown)
    }

    /// [`Self::allocate`] with a hint for the pool.
    pub(crate) fn allocate_for(&self, bytes: usize, lifetime: Lifetime) -> Result<Buffer> {
        match &self.0.allocator {
            Some(allocator) if matches!(lifetime, Lifetime::Unknown) => self.allocate_from(&**allocator, bytes),
            _ => self.state().pool.allocate(self.gpu(), bytes, lifetime),
        }
    }

    pub(crate) fn backend(&self) -> Backend<'_> {
        match &self.state().backend {
            &BackendState::Cpu { isa, ref thread_pool, has_int16_decoding } => {
                Backend::Cpu(Cpu { device: self, isa, has_int16_decoding, thread_pool })
            }
            BackendState::Cuda { gpu, fault, gemm, .. } => {
                Backend::Cuda(Cuda { device: self, gpu, fault_record: fault, gemm })
            }
        }
    }

    fn state(&self) -> &DeviceState {
        &self.0.state
    }

    fn gpu(&self) -> Option<&'static Gpu> {
        match self.state().backend {
            BackendState::Cpu { .. } => None,
            BackendState::Cuda { gpu, .. } => Some(gpu),
        }
    }
}

/// Devices are equal if they have the same name.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.is_gpu() == other.is_gpu() && self.state().ordinal == other.state().ordinal
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_gpu() { "cuda" } else { "cpu" };
        write!(f, "{kind}:{}", self.state().ordinal)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
