//! A block's shared memory, which remembers who last touched each byte and when.

use anyhow::{Result, ensure};

use crate::clock::{Actor, Now, WARPS};

/// Marks a reader that stands for several lanes, or for several warps.
const SEVERAL_LANES: u16 = 1 << 14;
const SEVERAL_WARPS: u16 = 1 << 15;
/// The bytes that wgmma and TMA move together.
pub const CHUNK: usize = 16;

#[derive(Clone, Copy, Default)]
struct Cell {
    writer: Actor,
    reader: Actor,
    value: u8,
    in_flight: bool,
    /// Whether wgmma and TMA see it only after a proxy fence.
    needs_fence: bool,
}

#[derive(Clone, Copy, Default)]
struct Chunk {
    /// Each warp's last read.
    read_at: [u32; WARPS],
    open_reads: u32,
    was_read_asynchronously: bool,
}

#[derive(Default)]
pub struct Shared {
    cells: Vec<Cell>,
    chunks: Vec<Chunk>,
}

impl Cell {
    /// If so, one check serves both.
    fn has_history_of(&self, other: &Self) -> bool {
        let history = |cell: &Self| (cell.writer, cell.reader, cell.in_flight, cell.needs_fence);
        history(self) == history(other)
    }

    #[inline(always)]
    fn check_readable(&self, now: Now<'_>, address: u64) -> Result<()> {
        let races = now.races(self.writer);
        let is_arriving = self.in_flight || (races && self.writer.agent() >= WARPS);
        ensure!(!is_arriving, "shared byte {address} is read before its asynchronous copy was waited for");
        ensure!(self.writer.time > 0, "uninitialised: shared byte {address} was never written");
        ensure!(
            !races,
            "race: shared byte {address} is read with no barrier since thread {} wrote it",
            self.writer.thread
        );
        Ok(())
    }
}

impl Chunk {
    fn has_unordered_reader(&self, now: Now<'_>) -> bool {
        (0..WARPS).any(|warp| warp != now.actor.agent() && self.read_at[warp] > now.clock.done[warp])
    }
}

impl Shared {
    pub fn reset(&mut self, bytes: usize) {
        self.cells.clear();
        self.cells.resize(bytes, Cell::default());
        self.chunks.clear();
        self.chunks.resize(bytes.div_ceil(CHUNK), Chunk::default());
    }

    /// An access lies within one chunk.
    fn locate(&mut self, address: u64, length: usize) -> Result<(&mut [Cell], &mut Chunk)> {
        let start = address as usize;
        let size = self.cells.len();
        ensure!(start + length <= size, "out of bounds: {length} bytes at {start} of {size} bytes of shared memory");
        Ok((&mut self.cells[start..start + length], &mut self.chunks[start / CHUNK]))
    }

    pub fn read(&mut self, now: Now<'_>, address: u64, to: &mut [u8]) -> Result<()> {
        let (cells, chunk) = self.locate(address, to.len())?;
        let actor = now.actor;
        chunk.read_at[actor.agent()] = actor.time;
        cells.iter().zip(to).for_each(|(cell, byte)| *byte = cell.value);
        for alike in cells.chunk_by_mut(Cell::has_history_of) {
            let cell = alike[0];
            cell.check_readable(now, address)?;
            let several = match (now.races(cell.reader), cell.reader.agent() == actor.agent()) {
                (false, _) => 0,
                (true, true) => SEVERAL_LANES,
                (true, false) => SEVERAL_WARPS,
            };
            let reader = Actor { thread: actor.thread | several | cell.reader.thread & SEVERAL_WARPS, ..actor };
            alike.iter_mut().for_each(|cell| cell.reader = reader);
        }
        Ok(())
    }

    /// A chunk for wgmma or TMA, which may read it at any time until [`Self::end_read`].
    pub fn start_read(&mut self, now: Now<'_>, address: u64) -> Result<[u8; CHUNK]> {
        let (cells, chunk) = self.locate(address, CHUNK)?;
        (chunk.open_reads, chunk.was_read_asynchronously) = (chunk.open_reads + 1, true);
        for cell in cells.chunk_by(Cell::has_history_of).map(|alike| alike[0]) {
            cell.check_readable(now, address)?;
            ensure!(
                !cell.needs_fence || cell.writer.time <= now.clock.fenced[cell.writer.agent()],
                "missing fence: no fence.proxy.async has followed thread {}'s store to shared byte {address}",
                cell.writer.thread
            );
        }
        Ok(std::array::from_fn(|index| cells[index].value))
    }

    pub fn end_read(&mut self, now: Actor, address: u64) {
        let chunk = &mut self.chunks[address as usize / CHUNK];
        (chunk.open_reads, chunk.read_at[now.agent()]) = (chunk.open_reads - 1, now.time);
    }

    /// [`Self::end_read`] by one lane's wait, of which the warp's other lanes know nothing yet.
    pub fn end_read_in_lane(&mut self, now: Actor, address: u64) {
        self.end_read(now, address);
        self.cells[address as usize..][..CHUNK].iter_mut().for_each(|cell| cell.reader = now);
    }

    /// Threads may write the same value together.
    pub fn write(&mut self, now: Now<'_>, address: u64, from: &[u8]) -> Result<()> {
        let (cells, chunk) = self.locate(address, from.len())?;
        ensure!(
            chunk.open_reads == 0,
            "shared byte {address} is written before a wgmma or copy that reads it was waited for"
        );
        let is_shared =
            chunk.was_read_asynchronously || cells.iter().any(|cell| cell.reader.thread & SEVERAL_WARPS != 0);
        let mut races = is_shared && chunk.has_unordered_reader(now);
        for (cell, &value) in cells.iter_mut().zip(from) {
            ensure!(!cell.in_flight, "shared byte {address} is written before its asynchronous copy was waited for");
            cell.reader.thread &= !SEVERAL_WARPS;
            races |= now.races(cell.reader) || (now.races(cell.writer) && cell.value != value);
            (cell.writer, cell.value, cell.needs_fence) = (now.actor, value, true);
        }
        ensure!(!races, "race: shared byte {address} is written with no barrier since another thread used it");
        Ok(())
    }

    /// The bytes may arrive at any time until [`Self::land`].
    pub fn start_copy(&mut self, now: Now<'_>, address: u64, from: &[u8]) -> Result<()> {
        self.write(now, address, from)?;
        self.locate(address, from.len())?.0.iter_mut().for_each(|cell| cell.in_flight = true);
        Ok(())
    }

    /// From now on the bytes count as written by `writer`.
    pub fn land(&mut self, writer: Actor, address: u64, length: usize, needs_fence: bool) -> Result<()> {
        let (cells, _) = self.locate(address, length)?;
        cells
            .iter_mut()
            .for_each(|cell| (cell.in_flight, cell.writer, cell.needs_fence) = (false, writer, needs_fence));
        Ok(())
    }
}
