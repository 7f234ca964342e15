//! A pool of aligned buffers, so that a warm step takes no tensor memory from the system.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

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

pub(super) struct Pool(Mutex<State>);

struct State {
    /// Unused buffers, by their length.
    cached: HashMap<usize, Vec<HostMemory>>,
    stats: MemoryStats,
}

impl State {
    fn release_cached(&mut self) {
        self.stats.reserved -= self.cached.drain().map(|(bytes, all)| bytes * all.len()).sum::<usize>();
    }

    fn allocate_from_system(&mut self, bytes: usize) -> Result<HostMemory> {
        if bytes > self.stats.limit - self.stats.reserved {
            self.release_cached();
        }
        let MemoryStats { reserved, limit, .. } = self.stats;
        ensure!(
            bytes <= limit - reserved,
            Memory,
            "allocate",
            "out of memory: {bytes} bytes are needed, and {reserved} of this device's {limit} are taken"
        );
        let memory = HostMemory::new(bytes)
            .ok_or_else(|| error!(Memory, "allocate", "out of memory: the system refused {bytes} bytes"))?;
        self.stats.reserved += bytes;
        self.stats.system_allocations += 1;
        Ok(memory)
    }
}

impl Pool {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { cached: HashMap::new(), stats: MemoryStats { limit, ..Default::default() } })))
    }

    /// A buffer whose contents are whatever its last user left.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let length = size_class(bytes.div_ceil(CACHE_LINE)).saturating_mul(CACHE_LINE);
        let mut state = lock(&self.0);
        let memory = match state.cached.get_mut(&length).and_then(Vec::pop) {
            Some(memory) => memory,
            None => state.allocate_from_system(length)?,
        };
        state.stats.in_use += bytes;
        state.stats.peak = state.stats.peak.max(state.stats.in_use);
        Ok(Buffer { memory, bytes, pool: Arc::clone(self) })
    }

    pub fn stats(&self) -> MemoryStats {
        lock(&self.0).stats
    }

    pub fn release_cached(&self) {
        lock(&self.0).release_cached();
    }
}

/// Eight classes per power of two: batches of varying length share buffers, and waste at most an eighth.
fn size_class(lines: usize) -> usize {
    lines.next_multiple_of((lines.next_power_of_two() / 16).max(1))
}

/// Memory that goes back to its pool when dropped.
pub(crate) struct Buffer {
    memory: HostMemory,
    bytes: usize,
    pool: Arc<Pool>,
}

impl Buffer {
    pub fn host(&self) -> &[u8] {
        &self.memory.bytes()[..self.bytes]
    }

    pub fn host_mut(&mut self) -> &mut [u8] {
        &mut self.memory.bytes_mut()[..self.bytes]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.0);
        state.stats.in_use -= self.bytes;
        state
            .cached
            .entry(self.memory.bytes().len())
            .or_default()
            .push(std::mem::replace(&mut self.memory, HostMemory::EMPTY));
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
