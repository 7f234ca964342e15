//! The memory pool: a caching allocator, so that a warm step takes no tensor memory from the system.
//!
//! Requests are rounded up to size classes, and a freed buffer waits in its class for the next request. Blocks are
//! never split or merged. If an allocation fails, the cache is emptied and it is tried once more.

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

pub(super) struct MemoryPool {
    state: Mutex<PoolState>,
    is_caching: bool,
}

struct PoolState {
    /// The blocks that no buffer uses, by their size in bytes. The most recently freed comes last.
    free_blocks: HashMap<usize, Vec<Block>>,
    stats: MemoryStats,
}

/// One allocation.
enum Block {
    Host(HostMemory),
    /// Each CUDA graph that touches it holds a reference, and the pool hands it out again only when those are gone.
    Gpu(Arc<GpuMemory>),
    /// Another library's memory. It is never counted, cached or written.
    Foreign(Arc<ForeignBuffer>),
}

impl Block {
    /// What is left in a buffer whose block has been taken out.
    const EMPTY: Self = Self::Host(HostMemory::EMPTY);

    fn as_gpu(&self) -> Option<&Arc<GpuMemory>> {
        if let Self::Gpu(memory) = self { Some(memory) } else { None }
    }

    fn is_used_by_graph(&self) -> bool {
        self.as_gpu().is_some_and(|memory| Arc::strong_count(memory) > 1)
    }
}

impl PoolState {
    /// Frees the cached blocks, except those that a CUDA graph uses.
    fn release_cached(&mut self) {
        self.free_blocks.retain(|block_bytes, blocks| {
            let count_before = blocks.len();
            blocks.retain(Block::is_used_by_graph);
            self.stats.reserved -= block_bytes * (count_before - blocks.len());
            !blocks.is_empty()
        });
    }

    fn take_cached(&mut self, block_bytes: usize) -> Option<Block> {
        let blocks = self.free_blocks.get_mut(&block_bytes)?;
        let index = blocks.iter().rposition(|block| block.as_gpu().is_none_or(graph::is_reusable))?;
        Some(blocks.remove(index))
    }

    fn allocate_from_system(&mut self, gpu: Option<&'static Gpu>, bytes: usize) -> Result<Block> {
        let MemoryStats { reserved, limit, .. } = self.stats;
        ensure!(
            bytes <= limit - reserved,
            Memory,
            "allocate",
            "out of memory: {bytes} bytes are needed, and {reserved} of this device's {limit} are taken"
        );
        let refused = || error!(Memory, "allocate", "out of memory: the system refused {bytes} bytes");
        let block = match gpu {
            Some(gpu) => Block::Gpu(Arc::new(gpu.allocate(bytes)?)),
            None => Block::Host(HostMemory::zeroed(bytes).ok_or_else(refused)?),
        };
        self.stats.reserved += bytes;
        self.stats.system_allocations += 1;
        Ok(block)
    }
}

impl MemoryPool {
    /// A pool that holds at most `limit` bytes.
    pub fn caching(limit: usize) -> Arc<Self> {
        Arc::new(Self::with_limit(limit))
    }

    /// A pool that gives each buffer a new allocation of its exact size, which lets a memory checker see its bounds.
    pub fn uncached(limit: usize) -> Arc<Self> {
        Arc::new(Self { is_caching: false, ..Self::with_limit(limit) })
    }

    fn with_limit(limit: usize) -> Self {
        let state = PoolState { free_blocks: HashMap::new(), stats: MemoryStats { limit, ..Default::default() } };
        Self { state: Mutex::new(state), is_caching: true }
    }

    /// A buffer on this pool's `gpu`, or on the host. Its contents are whatever its last user left.
    pub fn allocate(self: &Arc<Self>, gpu: Option<&'static Gpu>, bytes: usize) -> Result<Buffer> {
        let block_bytes = if self.is_caching { round_up_to_size_class(bytes) } else { bytes };
        let mut state = lock(&self.state);
        let block = match state.take_cached(block_bytes) {
            Some(block) => block,
            None => state.allocate_from_system(gpu, block_bytes).or_else(|_| {
                state.release_cached();
                state.allocate_from_system(gpu, block_bytes)
            })?,
        };
        if let Some(memory) = block.as_gpu() {
            graph::record_allocation(memory);
        }

        state.stats.in_use += bytes;
        state.stats.peak = state.stats.peak.max(state.stats.in_use);
        Ok(Buffer { block, bytes, block_bytes, pool: Arc::clone(self) })
    }

    pub fn wrap_foreign(self: &Arc<Self>, foreign: ForeignBuffer) -> Buffer {
        let bytes = foreign.bytes;
        Buffer { block: Block::Foreign(Arc::new(foreign)), bytes, block_bytes: UNPOOLED, pool: Arc::clone(self) }
    }

    pub fn stats(&self) -> MemoryStats {
        lock(&self.state).stats
    }

    /// The addresses of the GPU blocks that no buffer uses.
    pub fn cached_addresses(&self) -> HashSet<u64> {
        let state = lock(&self.state);
        state.free_blocks.values().flatten().filter_map(Block::as_gpu).map(|memory| memory.address).collect()
    }

    pub fn release_cached(&self) {
        lock(&self.state).release_cached();
    }
}

/// Sizes are whole cache lines, in eight classes per power of two. So batches of varying length share buffers, and at
/// most an eighth is wasted.
fn round_up_to_size_class(bytes: usize) -> usize {
    let lines = bytes.div_ceil(CACHE_LINE);
    let class_spacing = (lines.next_power_of_two() / 16).max(1);
    lines.next_multiple_of(class_spacing).saturating_mul(CACHE_LINE)
}

/// The `block_bytes` of a buffer whose block does not belong to the pool.
const UNPOOLED: usize = usize::MAX;

/// Memory that goes back to its pool when dropped.
pub(crate) struct Buffer {
    block: Block,
    /// The size that was asked for.
    bytes: usize,
    /// The size after rounding, or [`UNPOOLED`].
    block_bytes: usize,
    pool: Arc<MemoryPool>,
}

impl Buffer {
    /// The bytes of a CPU's buffer.
    pub fn host(&self) -> &[u8] {
        let Block::Host(memory) = &self.block else { unreachable!("a CPU kernel was given a GPU's tensor") };
        &memory.bytes()[..self.bytes]
    }

    pub fn host_mut(&mut self) -> &mut [u8] {
        let Block::Host(memory) = &mut self.block else { unreachable!("a CPU kernel was given a GPU's tensor") };
        &mut memory.bytes_mut()[..self.bytes]
    }

    /// The device pointer of a GPU's buffer. During graph capture, asking for it makes the graph keep the memory alive.
    pub fn address(&self) -> u64 {
        match &self.block {
            Block::Gpu(memory) => {
                graph::record_use(memory);
                memory.address
            }
            Block::Foreign(memory) => {
                graph::record_foreign_use(memory);
                memory.address
            }
            Block::Host(_) => unreachable!("a GPU kernel was given a CPU's tensor"),
        }
    }

    /// Whether another library owns the memory.
    pub fn is_foreign(&self) -> bool {
        matches!(self.block, Block::Foreign(_))
    }

    /// Takes a GPU's allocation out of the pool, unless a graph uses it, and returns its address. The caller must free
    /// it.
    #[cfg(feature = "candle-0_11-cuda")]
    pub fn take_allocation(&mut self) -> Option<u64> {
        let Block::Gpu(memory) = &mut self.block else { return None };
        let address = Arc::get_mut(memory)?.address;
        if let Block::Gpu(memory) = std::mem::replace(&mut self.block, Block::EMPTY) {
            std::mem::forget(Arc::into_inner(memory));
        }
        let stats = &mut lock(&self.pool.state).stats;
        stats.in_use -= std::mem::take(&mut self.bytes);
        stats.reserved -= std::mem::replace(&mut self.block_bytes, UNPOOLED);
        Some(address)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.block_bytes == UNPOOLED {
            return;
        }
        let block = std::mem::replace(&mut self.block, Block::EMPTY);
        let mut state = lock(&self.pool.state);
        state.stats.in_use -= self.bytes;
        state.free_blocks.entry(self.block_bytes).or_default().push(block);
        if !self.pool.is_caching {
            state.release_cached();
        }
    }
}
