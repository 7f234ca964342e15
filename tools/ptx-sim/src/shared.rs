//! A block's shared memory, which remembers who last touched each byte and between which barriers.

use anyhow::{Result, bail, ensure};

/// A thread at a point in time.
#[derive(Clone, Copy, Default)]
pub struct Actor {
    /// The block's barriers so far, plus one. Zero is nobody.
    pub phase: u32,
    /// The warp's own barriers so far.
    pub warp_phase: u16,
    pub thread: u16,
}

/// Stands for several lanes, or with `warp_phase` unused for several warps.
const SEVERAL_LANES: u16 = 1 << 14;
const SEVERAL_WARPS: u16 = 1 << 15;

impl Actor {
    fn same_warp(self, other: Self) -> bool {
        (self.thread & !SEVERAL_LANES) / 32 == other.thread / 32
    }

    /// Whether no barrier orders this earlier access before `now`.
    fn races(self, now: Self) -> bool {
        self.phase == now.phase
            && self.thread != now.thread
            && !(self.same_warp(now) && self.warp_phase != now.warp_phase)
    }
}

#[derive(Clone, Copy, Default)]
struct Cell {
    writer: Actor,
    reader: Actor,
    value: u8,
    in_flight: bool,
}

#[derive(Default)]
pub struct Shared(Vec<Cell>);

impl Shared {
    pub fn reset(&mut self, bytes: usize) {
        self.0.clear();
        self.0.resize(bytes, Cell::default());
    }

    fn cells(&mut self, address: u64, length: usize) -> Result<&mut [Cell]> {
        let (start, size) = (address as usize, self.0.len());
        ensure!(start + length <= size, "out of bounds: {length} bytes at {start} of {size} bytes of shared memory");
        Ok(&mut self.0[start..start + length])
    }

    pub fn read(&mut self, now: Actor, address: u64, to: &mut [u8]) -> Result<()> {
        for (cell, byte) in self.cells(address, to.len())?.iter_mut().zip(to) {
            ensure!(!cell.in_flight, "shared byte {address} is read before its asynchronous copy was waited for");
            ensure!(cell.writer.phase > 0, "uninitialised: shared byte {address} was never written");
            ensure!(
                !cell.writer.races(now),
                "race: shared byte {address} is read with no barrier since thread {} wrote it",
                cell.writer.thread
            );
            cell.reader = match (cell.reader.races(now), cell.reader.same_warp(now)) {
                (false, _) => now,
                (true, true) => Actor { thread: now.thread | SEVERAL_LANES, ..now },
                (true, false) => Actor { thread: SEVERAL_WARPS, ..now },
            };
            *byte = cell.value;
        }
        Ok(())
    }

    /// Threads may write the same value together.
    pub fn write(&mut self, now: Actor, address: u64, from: &[u8]) -> Result<()> {
        for (cell, &value) in self.cells(address, from.len())?.iter_mut().zip(from) {
            ensure!(!cell.in_flight, "shared byte {address} is written before its asynchronous copy was waited for");
            if cell.reader.races(now) || (cell.writer.races(now) && cell.value != value) {
                bail!("race: shared byte {address} is written with no barrier since another thread used it");
            }
            (cell.writer, cell.value) = (now, value);
        }
        Ok(())
    }

    /// The bytes may arrive at any time until [`Self::land`].
    pub fn start_copy(&mut self, now: Actor, address: u64, from: &[u8]) -> Result<()> {
        self.write(now, address, from)?;
        self.cells(address, from.len())?.iter_mut().for_each(|cell| cell.in_flight = true);
        Ok(())
    }

    pub fn land(&mut self, now: Actor, address: u64, length: usize) -> Result<()> {
        self.cells(address, length)?.iter_mut().for_each(|cell| (cell.in_flight, cell.writer) = (false, now));
        Ok(())
    }
}
