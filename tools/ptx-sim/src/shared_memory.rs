//! A cluster's shared memory, with the race detector's record of who last read and wrote each byte.
//!
//! Every access is a power of two of at most 16 bytes and is aligned to its size, so it lies within one 16-byte chunk.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::vector_clock::{Accessor, Epoch, MAX_WARPS};

/// The unit in which wgmma and TMA move and swizzle bytes.
pub const CHUNK_BYTES: usize = 16;

/// As on Hopper, an address has its block's rank in the cluster from this bit on.
pub const CLUSTER_RANK_SHIFT: u32 = 24;
pub const CLUSTER_OFFSET_MASK: u64 = (1 << CLUSTER_RANK_SHIFT) - 1;

pub fn rank_of(address: u64) -> usize {
    (address >> CLUSTER_RANK_SHIFT) as usize
}

/// The address with the same offset in block `rank`.
pub fn address_in_block(rank: usize, address: u64) -> u64 {
    (rank as u64) << CLUSTER_RANK_SHIFT | address & CLUSTER_OFFSET_MASK
}

/// Set in the `thread` of a last reader, if other lanes of its warp have read the same bytes concurrently.
const SEVERAL_LANES: u16 = 1 << 14;
/// Likewise for other warps, whose times are then found in [`Chunk::read_times`].
const SEVERAL_WARPS: u16 = 1 << 15;

#[derive(Default)]
pub struct SharedMemory {
    /// What each block of the current cluster has.
    size_bytes: usize,
    block_count: usize,
    /// The blocks' chunks, one block after another. There may be more.
    chunks: Vec<Chunk>,
    /// For each chunk, whether the current block has used it. Clearing on first use keeps a block's start cheap.
    is_chunk_used: Vec<bool>,
    /// Set in a sampled launch, whose tiles TMA never fills.
    pub skips_checks: bool,
}

/// The fields stay in this order, so that an access of a whole chunk finds all that it needs in the first 48 bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Chunk {
    bytes: [u8; CHUNK_BYTES],
    /// Each entry of `histories` covers `1 << history_shift` bytes, which is the narrowest access so far.
    history_shift: u32,
    /// The wgmma and TMA reads that have not been waited for.
    pending_async_reads: u32,
    was_read_asynchronously: bool,
    histories: [History; CHUNK_BYTES],
    /// The time of each warp's last read.
    read_times: [u32; MAX_WARPS],
}

/// The last accesses to some adjacent bytes.
#[derive(Clone, Copy, Default)]
struct History {
    writer: Epoch,
    reader: Epoch,
    /// Whether a `cp.async` to these bytes has not been waited for.
    is_copy_pending: bool,
    /// Whether the async proxy (wgmma and TMA) sees the last write only after a proxy fence.
    needs_proxy_fence: bool,
}

impl History {
    #[inline(always)]
    fn check_readable(&self, accessor: Accessor<'_>, address: u64) -> Result<()> {
        if self.is_copy_pending || self.writer.time == 0 || accessor.races_with(self.writer) {
            return Err(self.read_error(address));
        }
        Ok(())
    }

    #[cold]
    fn read_error(&self, address: u64) -> anyhow::Error {
        let was_written_by_tma = self.writer.agent() >= MAX_WARPS;
        anyhow::Error::msg(if self.is_copy_pending || was_written_by_tma {
            format!("shared byte {address} is read before its asynchronous copy was waited for")
        } else if self.writer.time == 0 {
            format!("uninitialised: shared byte {address} was never written")
        } else {
            format!("race: shared byte {address} is read with no barrier since thread {} wrote it", self.writer.thread)
        })
    }

    #[inline(always)]
    fn record_read(&mut self, accessor: Accessor<'_>) {
        let mut flags = self.reader.thread & SEVERAL_WARPS;
        if accessor.races_with(self.reader) {
            flags |= if self.reader.agent() == accessor.epoch.agent() { SEVERAL_LANES } else { SEVERAL_WARPS };
        }
        self.reader = Epoch { thread: accessor.epoch.thread | flags, ..accessor.epoch };
    }
}

impl Chunk {
    fn clear(&mut self) {
        self.history_shift = CHUNK_BYTES.ilog2();
        self.pending_async_reads = 0;
        self.was_read_asynchronously = false;
        self.histories[0] = History::default();
        self.read_times = [0; MAX_WARPS];
    }

    /// The indices of the histories that cover exactly these bytes. It splits the histories if they are too wide.
    #[inline(always)]
    fn history_indices(&mut self, offset: usize, length: usize) -> Range<usize> {
        if length < 1 << self.history_shift {
            self.split_histories(length.ilog2());
        }
        offset >> self.history_shift..(offset + length) >> self.history_shift
    }

    fn split_histories(&mut self, new_shift: u32) {
        // From the end, so that no history is overwritten before it has been copied.
        for index in (0..CHUNK_BYTES >> new_shift).rev() {
            self.histories[index] = self.histories[index >> (self.history_shift - new_shift)];
        }
        self.history_shift = new_shift;
    }

    fn has_racing_read_by_other_warp(&self, accessor: Accessor<'_>) -> bool {
        let mut racing_warps = 0u32;
        for warp in 0..MAX_WARPS {
            racing_warps |= u32::from(self.read_times[warp] > accessor.clock.ordered[warp]) << warp;
        }
        racing_warps & !(1 << accessor.epoch.agent()) != 0
    }
}

impl SharedMemory {
    /// Makes `size_bytes` of uninitialised memory for each block of the next cluster.
    pub fn reset(&mut self, block_count: usize, size_bytes: usize) {
        let chunk_count = block_count * size_bytes.div_ceil(CHUNK_BYTES);
        self.block_count = block_count;
        self.size_bytes = size_bytes;
        self.chunks.resize(chunk_count.max(self.chunks.len()), Chunk::default());
        self.is_chunk_used.clear();
        self.is_chunk_used.resize(chunk_count, false);
    }

    /// Checks an access's bounds, and returns its chunk and its offset in that.
    #[inline(always)]
    fn locate(&mut self, address: u64, length: usize) -> Result<(&mut Chunk, usize)> {
        let start = (address & CLUSTER_OFFSET_MASK) as usize;
        if start + length > self.size_bytes || rank_of(address) >= self.block_count {
            return Err(self.out_of_bounds(address as usize, length));
        }
        let index = self.chunk_index(address);
        if !self.is_chunk_used[index] {
            self.is_chunk_used[index] = true;
            self.chunks[index].clear();
        }
        Ok((&mut self.chunks[index], start % CHUNK_BYTES))
    }

    #[inline(always)]
    fn chunk_index(&self, address: u64) -> usize {
        rank_of(address) * self.size_bytes.div_ceil(CHUNK_BYTES)
            + (address & CLUSTER_OFFSET_MASK) as usize / CHUNK_BYTES
    }

    #[cold]
    fn out_of_bounds(&self, start: usize, length: usize) -> anyhow::Error {
        anyhow::anyhow!("out of bounds: {length} bytes at {start} of {} bytes of shared memory", self.size_bytes)
    }

    /// A thread's load. Inlined, so that a length which the caller knows at compile time makes the copy a single move.
    #[inline(always)]
    pub fn read(&mut self, accessor: Accessor<'_>, address: u64, destination: &mut [u8]) -> Result<()> {
        let length = destination.len();
        let skips_checks = self.skips_checks;
        let (chunk, offset) = self.locate(address, length)?;
        destination.copy_from_slice(&chunk.bytes[offset..offset + length]);
        if skips_checks {
            return Ok(());
        }
        chunk.read_times[accessor.epoch.agent()] = accessor.epoch.time;
        let indices = chunk.history_indices(offset, length);
        for history in &mut chunk.histories[indices] {
            history.check_readable(accessor, address)?;
            history.record_read(accessor);
        }
        Ok(())
    }

    /// A thread's store. Threads that write the same value concurrently do not race.
    pub fn write(&mut self, accessor: Accessor<'_>, address: u64, source: &[u8]) -> Result<()> {
        let skips_checks = self.skips_checks;
        let (chunk, offset) = self.locate(address, source.len())?;
        if skips_checks {
            chunk.bytes[offset..][..source.len()].copy_from_slice(source);
            return Ok(());
        }
        ensure!(
            chunk.pending_async_reads == 0,
            "shared byte {address} is written before a wgmma or copy that reads it was waited for"
        );

        let mut has_race = false;
        let mut may_have_other_readers = chunk.was_read_asynchronously;
        for index in chunk.history_indices(offset, source.len()) {
            let history = &mut chunk.histories[index];
            ensure!(
                !history.is_copy_pending,
                "shared byte {address} is written before its asynchronous copy was waited for"
            );
            may_have_other_readers |= history.reader.thread & SEVERAL_WARPS != 0;
            let reader = Epoch { thread: history.reader.thread & !SEVERAL_WARPS, ..history.reader };
            has_race |= accessor.races_with(reader);
            if accessor.races_with(history.writer) {
                let start = index << chunk.history_shift;
                let length = 1 << chunk.history_shift;
                has_race |= chunk.bytes[start..][..length] != source[start - offset..][..length];
            }
            *history = History { writer: accessor.epoch, reader, is_copy_pending: false, needs_proxy_fence: true };
        }
        has_race |= may_have_other_readers && chunk.has_racing_read_by_other_warp(accessor);
        ensure!(!has_race, "race: shared byte {address} is written with no barrier since another thread used it");

        chunk.bytes[offset..][..source.len()].copy_from_slice(source);
        Ok(())
    }

    /// A chunk for wgmma or TMA, which may read it at any time until [`Self::complete_async_read`].
    #[inline(always)]
    pub fn start_async_read(&mut self, accessor: Accessor<'_>, address: u64) -> Result<[u8; CHUNK_BYTES]> {
        let (chunk, _) = self.locate(address, CHUNK_BYTES)?;
        chunk.pending_async_reads += 1;
        chunk.was_read_asynchronously = true;
        for history in &chunk.histories[..CHUNK_BYTES >> chunk.history_shift] {
            history.check_readable(accessor, address)?;
            let writer = history.writer;
            ensure!(
                !history.needs_proxy_fence || writer.time <= accessor.clock.proxy_fenced[writer.agent()],
                "missing fence: no fence.proxy.async has followed thread {}'s store to shared byte {address}",
                writer.thread
            );
        }
        Ok(chunk.bytes)
    }

    /// Records that a whole warp has waited for a read that [`Self::start_async_read`] began.
    #[inline]
    pub fn complete_async_read(&mut self, waiter: Epoch, address: u64) {
        let index = self.chunk_index(address);
        let chunk = &mut self.chunks[index];
        chunk.pending_async_reads -= 1;
        chunk.read_times[waiter.agent()] = waiter.time;
    }

    /// Like [`Self::complete_async_read`], for one lane's wait. The warp's other lanes are not yet ordered after it.
    pub fn complete_async_read_in_lane(&mut self, waiter: Epoch, address: u64) {
        self.complete_async_read(waiter, address);
        let index = self.chunk_index(address);
        let chunk = &mut self.chunks[index];
        for history in &mut chunk.histories[..CHUNK_BYTES >> chunk.history_shift] {
            history.reader = waiter;
        }
    }

    /// The write of a `cp.async`, whose bytes may arrive at any time until [`Self::complete_async_write`].
    pub fn start_async_write(&mut self, accessor: Accessor<'_>, address: u64, source: &[u8]) -> Result<()> {
        self.write(accessor, address, source)?;
        for history in self.histories(address, source.len())? {
            history.is_copy_pending = true;
        }
        Ok(())
    }

    /// Makes the bytes of an asynchronous copy count as written by `writer`.
    pub fn complete_async_write(
        &mut self,
        writer: Epoch,
        address: u64,
        length: usize,
        needs_proxy_fence: bool,
    ) -> Result<()> {
        for history in self.histories(address, length)? {
            *history = History { writer, reader: history.reader, is_copy_pending: false, needs_proxy_fence };
        }
        Ok(())
    }

    fn histories(&mut self, address: u64, length: usize) -> Result<&mut [History]> {
        let (chunk, offset) = self.locate(address, length)?;
        let indices = chunk.history_indices(offset, length);
        Ok(&mut chunk.histories[indices])
    }
}
