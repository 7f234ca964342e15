//! The builder of a CPU device.

use super::address_space::spawn_within_limit;
use super::memory::{MemoryPool, available_host_bytes};
use super::thread_pool::ThreadPool;
use super::{BackendState, Device, DeviceState, InstructionSet, Isa, MAX_THREADS};
use crate::error::{Result, ensure, error};

/// The settings of a CPU device.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CpuOptions {
    threads: Option<usize>,
    instruction_set: Option<InstructionSet>,
    memory_limit: Option<usize>,
    ordinal: usize,
    has_int16_decoding: bool,
}

impl CpuOptions {
    /// The number of threads that run a kernel, the calling one included. Default: one per core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// The vector instructions that the kernels use. Default: the fastest that this machine has.
    pub fn instruction_set(mut self, instruction_set: InstructionSet) -> Self {
        self.instruction_set = Some(instruction_set);
        self
    }

    /// The most bytes that the device may hold. Default: the least of what the machine has available and of the
    /// limits of the process's cgroups, as Slurm, systemd and Docker set them.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// The `N` in the name `cpu:N`. Default: 0.
    pub fn ordinal(mut self, ordinal: usize) -> Self {
        self.ordinal = ordinal;
        self
    }

    /// Lets the product of one token with q4 or symmetric int8 weights take integer dot products, on x86-64. That
    /// rounds the token's activations to 16 bits. The error is typically under 5e-5 of the result's norm, and under 2e-4
    /// beside a large outlier.
    /// [Batch-invariant](crate::train::Context::batch_invariant) contexts never do so. Default: no.
    pub fn int16_decoding(mut self, has_int16_decoding: bool) -> Self {
        self.has_int16_decoding = has_int16_decoding;
        self
    }

    /// Starts the device.
    pub fn build(self) -> Result<Device> {
        let threads = self.thread_count();
        ensure!((1..=MAX_THREADS).contains(&threads), Config, "device", "{threads} threads; use 1 to {MAX_THREADS}");
        let pool = MemoryPool::caching(self.memory_bytes());
        let isa = Isa::new(self.instruction_set.unwrap_or_else(InstructionSet::fastest))?;
        let thread_pool = start_threads(threads)?;
        let backend = BackendState::Cpu { isa, thread_pool, has_int16_decoding: self.has_int16_decoding };
        let state = DeviceState { ordinal: self.ordinal, pool, backend };
        Ok(Device::new(state))
    }

    /// The share of these threads and this memory that one of `local_size` ranks on a machine gets.
    pub(crate) fn share_of_rank(self, local_rank: usize, local_size: usize) -> Self {
        let memory_bytes = self.memory_bytes() / local_size;
        let total_threads = self.thread_count();
        let threads = total_threads / local_size + usize::from(local_rank < total_threads % local_size);
        // Every rank needs a thread. But a request for none stays zero, so that `build` refuses it.
        let min_threads = total_threads.min(1);
        self.threads(threads.max(min_threads)).memory_limit(memory_bytes)
    }

    pub(crate) fn has_thread_count(&self) -> bool {
        self.threads.is_some()
    }

    fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    fn memory_bytes(&self) -> usize {
        self.memory_limit.unwrap_or_else(available_host_bytes)
    }
}

fn start_threads(threads: usize) -> Result<ThreadPool> {
    let failed = |started, cause| error!(Device, "device", "cannot start {threads} threads, only {started}: {cause}");
    let mut pool = ThreadPool::new(1).map_err(|cause| failed(0, cause))?;
    while pool.size() < threads {
        spawn_within_limit(|starting| pool.add_worker(|| drop(starting)))
            .map_err(|cause| failed(pool.size(), cause))?;
    }
    Ok(pool)
}
