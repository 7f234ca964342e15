//! A pool of aligned buffers, so that a warm step takes no tensor memory from the system.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use super::cuda::{ForeignBuffer, Gpu, GpuMemory, graph};
use super::host_memory::{CACHE_LINE, HostMemory};
use crate::error::{Result, ensure, error};
use crate::sync::lock;

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// What live tensors asked for.
    pub in_use: usize,
    /// The most that was ever in use.
    pub peak: usize,
    /// What the pool holds: live buffers with their rounding, and cached ones.
    pub reserved: usize,
    /// The most that the pool may hold.
    pub limit: usize,
    /// How many times the pool has asked the system for a buffer.
    pub system_allocations: u64,
}

pub(super) struct Pool {
    state: Mutex<State>,
    /// If not, each buffer is an allocation of its exact size, which lets a memory checker see its bounds.
    caches: bool,
}

struct State {
    /// Unused memory, by its size.
    cached: HashMap<usize, Vec<Memory>>,
    stats: MemoryStats,
}

enum Memory {
    Host(HostMemory),
    /// Graphs that touch it share it, and the pool hands it out again only when they are gone.
    Gpu(Arc<GpuMemory>),
    /// It is never counted, cached or written.
    Foreign(Arc<ForeignBuffer>),
}

impl Memory {
    fn on_gpu(&self) -> Option<&Arc<GpuMemory>> {
        if let Self::Gpu(memory) = self { Some(memory) } else { None }
    }
}

impl State {
    fn release_cached(&mut self) {
        self.cached.retain(|bytes, all| {
            let before = all.len();
            all.retain(|memory| memory.on_gpu().is_some_and(|memory| Arc::strong_count(memory) > 1));
            self.stats.reserved -= bytes * (before - all.len());
            !all.is_empty()
        });
    }

    fn take_cached(&mut self, size: usize) -> Option<Memory> {
        let all = self.cached.get_mut(&size)?;
        all.iter().rposition(|memory| memory.on_gpu().is_none_or(graph::is_available)).map(|index| all.remove(index))
    }

    fn allocate_from_system(&mut self, gpu: Option<&'static Gpu>, bytes: usize) -> Result<Memory> {
        let MemoryStats { reserved, limit, .. } = self.stats;
        ensure!(
            bytes <= limit - reserved,
            Memory,
            "allocate",
            "out of memory: {bytes} bytes are needed, and {reserved} of this device's {limit} are taken"
        );
        let memory = match gpu {
            Some(gpu) => Memory::Gpu(Arc::new(gpu.allocate(bytes)?)),
            None => Memory::Host(
                HostMemory::new(bytes)
                    .ok_or_else(|| error!(Memory, "allocate", "out of memory: the system refused {bytes} bytes"))?,
            ),
        };
        self.stats.reserved += bytes;
        self.stats.system_allocations += 1;
        Ok(memory)
    }
}

impl Pool {
    pub fn new(limit: usize, caches: bool) -> Arc<Self> {
        let state = State { cached: HashMap::new(), stats: MemoryStats { limit, ..Default::default() } };
        Arc::new(Self { state: Mutex::new(state), caches })
    }

    /// A buffer on this pool's `gpu`, or on the host. Its contents are whatever its last user left.
    pub fn allocate(self: &Arc<Self>, gpu: Option<&'static Gpu>, bytes: usize) -> Result<Buffer> {
        let size = if self.caches { size_class(bytes.div_ceil(CACHE_LINE)).saturating_mul(CACHE_LINE) } else { bytes };
        let mut state = lock(&self.state);
        let memory = match state.take_cached(size) {
            Some(memory) => memory,
            None => state.allocate_from_system(gpu, size).or_else(|_| {
                state.release_cached();
                state.allocate_from_system(gpu, size)
            })?,
        };
        memory.on_gpu().inspect(|memory| graph::note_use(memory, true));
        state.stats.in_use += bytes;
        state.stats.peak = state.stats.peak.max(state.stats.in_use);
        Ok(Buffer { memory, bytes, size, pool: Arc::clone(self) })
    }

    pub fn adopt(self: &Arc<Self>, foreign: ForeignBuffer) -> Buffer {
        Buffer {
            bytes: foreign.bytes,
            size: UNPOOLED,
            memory: Memory::Foreign(Arc::new(foreign)),
            pool: Arc::clone(self),
        }
    }

    pub fn stats(&self) -> MemoryStats {
        lock(&self.state).stats
    }

    /// Of a GPU's unused buffers.
    pub fn cached_addresses(&self) -> HashSet<u64> {
        lock(&self.state).cached.values().flatten().filter_map(|memory| Some(memory.on_gpu()?.address)).collect()
    }

    pub fn release_cached(&self) {
        lock(&self.state).release_cached();
    }
}

/// Eight classes per power of two: batches of varying length share buffers, and waste at most an eighth.
fn size_class(lines: usize) -> usize {
    lines.next_multiple_of((lines.next_power_of_two() / 16).max(1))
}

/// The size of a buffer whose memory is not the pool's.
const UNPOOLED: usize = usize::MAX;

/// Memory that goes back to its pool when dropped.
pub(crate) struct Buffer {
    memory: Memory,
    /// What was asked for, and what the pool gave.
    bytes: usize,
    size: usize,
    pool: Arc<Pool>,
}

impl Buffer {
    pub fn host(&self) -> &[u8] {
        let Memory::Host(memory) = &self.memory else { unreachable!("a CPU kernel was given a GPU's tensor") };
        &memory.bytes()[..self.bytes]
    }

    pub fn host_mut(&mut self) -> &mut [u8] {
        let Memory::Host(memory) = &mut self.memory else { unreachable!("a CPU kernel was given a GPU's tensor") };
        &mut memory.bytes_mut()[..self.bytes]
    }

    pub fn address(&self) -> u64 {
        match &self.memory {
            Memory::Gpu(memory) => {
                graph::note_use(memory, false);
                memory.address
            }
            Memory::Foreign(memory) => {
                graph::note_foreign_use(memory);
                memory.address
            }
            Memory::Host(_) => unreachable!("a GPU kernel was given a CPU's tensor"),
        }
    }

    pub fn is_foreign(&self) -> bool {
        matches!(self.memory, Memory::Foreign(_))
    }

    /// Takes a GPU's allocation out of the pool, unless a graph shares it. The caller must free it.
    #[cfg(feature = "candle-0_11-cuda")]
    pub fn give_away(&mut self) -> Option<u64> {
        let Memory::Gpu(memory) = &mut self.memory else { return None };
        let address = Arc::get_mut(memory)?.address;
        if let Memory::Gpu(memory) = std::mem::replace(&mut self.memory, Memory::Host(HostMemory::EMPTY)) {
            std::mem::forget(Arc::into_inner(memory));
        }
        let stats = &mut lock(&self.pool.state).stats;
        stats.in_use -= std::mem::take(&mut self.bytes);
        stats.reserved -= std::mem::replace(&mut self.size, UNPOOLED);
        Some(address)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.size == UNPOOLED {
            return;
        }
        let mut state = lock(&self.pool.state);
        state.stats.in_use -= self.bytes;
        state
            .cached
            .entry(self.size)
            .or_default()
            .push(std::mem::replace(&mut self.memory, Memory::Host(HostMemory::EMPTY)));
        if !self.pool.caches {
            state.release_cached();
        }
    }
}

/// Linux grants more memory than it has and kills the process later, so the pool must know when to refuse.
pub(super) fn system_limit() -> usize {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let meminfo = read("/proc/meminfo");
    let kibibytes =
        |key| meminfo.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<usize>().ok());
    let machine =
        kibibytes("MemAvailable:").map(|free| (free + kibibytes("SwapFree:").unwrap_or(0)).saturating_mul(1024));
    let container = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
        .into_iter()
        .filter_map(|path| read(path).trim().parse().ok());
    container.chain(machine).min().unwrap_or(isize::MAX as usize)
}
