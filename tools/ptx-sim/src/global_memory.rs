//! A GPU's global memory, which knows the bounds of each allocation and which bytes were ever written.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::profile::filler_byte;

/// Unmapped bytes after each allocation. Addresses are never used again, so a stale pointer faults too.
const GUARD_BYTES: u64 = 1 << 20;

/// Footprints leave out the gaps of this many aligned bytes. A caching allocator divides an allocation no more finely.
const GRANULE_BYTES: usize = 256;

/// The bits of an address above this many tell which GPU it belongs to.
const OFFSET_BITS: u32 = 48;

#[derive(Clone)]
pub struct GlobalMemory {
    /// In the order of their addresses.
    allocations: Vec<Allocation>,
    /// The index of the allocation that was accessed last. The next lane nearly always wants the same one.
    recent_index: usize,
    next_address: u64,
    pub allocated_bytes: usize,
    /// The addresses of the allocations that the current operation has read or written.
    accessed_allocations: Vec<u64>,
    /// Set while profiling, since a sampled launch leaves most of its results unwritten.
    pub fills_unwritten_bytes: bool,
}

#[derive(Clone)]
struct Allocation {
    address: u64,
    bytes: Vec<u8>,
    /// For each byte, whether it was ever written.
    is_initialised: Vec<bool>,
    /// From the first to the last byte that the current operation has read.
    read_range: Option<Range<usize>>,
    /// From the first to the last byte that the current operation has written.
    written_range: Option<Range<usize>>,
    /// For each [`AccessKind`] and granule, whether the current operation has touched it.
    is_touched: [Vec<bool>; 2],
    /// The bytes that the current operation has moved, by [`AccessKind`].
    moved_bytes: [usize; 2],
}

/// An operation's reads, or its writes, of one allocation. A byte counts as often as it was accessed.
pub struct Traffic {
    pub allocation_bytes: usize,
    pub moved_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AccessKind {
    Read,
    Write,
}

/// What an operation's reads, or its writes, cover of one allocation.
pub struct Footprint {
    /// The allocation's address.
    pub allocation: u64,
    /// Offsets into the allocation. They rise, and no two touch.
    pub ranges: Vec<Range<usize>>,
    pub kind: AccessKind,
}

/// Some bytes of an allocation, each with whether it was ever written.
pub struct Region<'a> {
    pub bytes: &'a mut [u8],
    pub is_initialised: &'a mut [bool],
}

impl Footprint {
    /// Whether both have a byte in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        other.ranges.iter().any(|range| self.first_range_past(range.start).is_some_and(|own| own.start < range.end))
    }

    /// Whether this has every byte of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        other.ranges.iter().all(|range| {
            self.first_range_past(range.start).is_some_and(|own| own.start <= range.start && range.end <= own.end)
        })
    }

    /// The first range that ends after `offset`.
    fn first_range_past(&self, offset: usize) -> Option<&Range<usize>> {
        self.ranges.get(self.ranges.partition_point(|range| range.end <= offset))
    }
}

impl GlobalMemory {
    /// Each GPU has its own range of addresses, all above 32 bits, so that a truncated or foreign pointer faults.
    pub fn new(ordinal: usize) -> Self {
        Self {
            allocations: Vec::new(),
            recent_index: 0,
            next_address: (ordinal as u64 + 1) << OFFSET_BITS,
            allocated_bytes: 0,
            accessed_allocations: Vec::new(),
            fills_unwritten_bytes: false,
        }
    }

    /// The ordinal of the GPU whose range holds `address`.
    pub fn ordinal_of(address: u64) -> usize {
        ((address >> OFFSET_BITS) as usize).wrapping_sub(1)
    }

    pub fn allocate(&mut self, length: usize) -> u64 {
        let address = self.next_address;
        self.allocations.push(Allocation {
            address,
            bytes: vec![0; length],
            is_initialised: vec![false; length],
            read_range: None,
            written_range: None,
            is_touched: [(); 2].map(|()| vec![false; length / GRANULE_BYTES + 1]),
            moved_bytes: [0; 2],
        });
        // The driver promises an alignment of 256 bytes, so the next allocation gets no more than that.
        self.next_address = (address + length as u64 + GUARD_BYTES).next_multiple_of(512) + 256;
        self.allocated_bytes += length;
        address
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        let index = self.index_starting_at(address).with_context(|| format!("{address:#x} is not an allocation"))?;
        self.allocated_bytes -= self.allocations.remove(index).bytes.len();
        Ok(())
    }

    fn index_starting_at(&self, address: u64) -> Option<usize> {
        self.allocations.binary_search_by_key(&address, |allocation| allocation.address).ok()
    }

    /// What the current operation has moved so far.
    pub fn traffic(&self) -> Vec<Traffic> {
        let mut traffic = Vec::new();
        for index in self.accessed_allocations.iter().filter_map(|&address| self.index_starting_at(address)) {
            let Allocation { bytes, moved_bytes, .. } = &self.allocations[index];
            traffic.extend(moved_bytes.map(|moved_bytes| Traffic { allocation_bytes: bytes.len(), moved_bytes }));
        }
        traffic
    }

    /// Counts `bytes` of a copy that a sampled launch skips, for the allocation that holds `address`.
    pub fn count_skipped_copy(&mut self, address: u64, bytes: usize, kind: AccessKind) -> Result<()> {
        self.region(address, 0, kind)?;
        self.allocations[self.recent_index].moved_bytes[kind as usize] += bytes;
        Ok(())
    }

    /// Ends the current operation, and returns what it read and wrote.
    pub fn take_footprints(&mut self) -> Vec<Footprint> {
        let mut footprints = Vec::new();
        for allocation in std::mem::take(&mut self.accessed_allocations) {
            let Some(index) = self.index_starting_at(allocation) else { continue };
            self.allocations[index].moved_bytes = [0; 2];
            footprints.extend(self.allocations[index].take_footprint(AccessKind::Read));
            footprints.extend(self.allocations[index].take_footprint(AccessKind::Write));
        }
        footprints
    }

    /// The index of the allocation that holds all `length` bytes at `address`.
    #[inline(never)]
    fn find_allocation(&self, address: u64, length: usize) -> Result<usize> {
        let next_index = self.allocations.partition_point(|allocation| allocation.address <= address);
        ensure!(next_index > 0, "out of bounds: {address:#x} is in no allocation");
        let allocation = &self.allocations[next_index - 1];
        ensure!(
            allocation.contains(address, length),
            "out of bounds: {length} bytes at offset {} of a global allocation of {}",
            address - allocation.address,
            allocation.bytes.len()
        );
        Ok(next_index - 1)
    }

    /// Checks the bounds of an access and adds it to the current operation's footprints. The caller then makes it.
    #[inline(always)]
    pub fn region(&mut self, address: u64, length: usize, kind: AccessKind) -> Result<Region<'_>> {
        if !self.allocations.get(self.recent_index).is_some_and(|recent| recent.contains(address, length)) {
            self.recent_index = self.find_allocation(address, length)?;
        }
        let allocation = &mut self.allocations[self.recent_index];
        let start = (address - allocation.address) as usize;
        let end = start + length;

        if allocation.read_range.is_none() && allocation.written_range.is_none() {
            self.accessed_allocations.push(allocation.address);
        }
        let range = match kind {
            AccessKind::Read => allocation.read_range.get_or_insert(start..end),
            AccessKind::Write => allocation.written_range.get_or_insert(start..end),
        };
        *range = range.start.min(start)..range.end.max(end);
        allocation.moved_bytes[kind as usize] += length;
        if length > 0 {
            allocation.is_touched[kind as usize][start / GRANULE_BYTES..end.div_ceil(GRANULE_BYTES)].fill(true);
        }

        Ok(Region {
            bytes: &mut allocation.bytes[start..end],
            is_initialised: &mut allocation.is_initialised[start..end],
        })
    }

    /// Inlined, so that a length which the caller knows at compile time makes the copy a single move.
    #[inline(always)]
    pub fn read(&mut self, address: u64, destination: &mut [u8]) -> Result<()> {
        let length = destination.len();
        let fills_unwritten_bytes = self.fills_unwritten_bytes;
        let region = self.region(address, length, AccessKind::Read)?;
        // Unlike `all`, a fold has no early exit, and so is vectorised.
        let is_initialised = region.is_initialised.iter().fold(true, |so_far, &byte| so_far & byte);
        if is_initialised {
            destination.copy_from_slice(region.bytes);
        } else if fills_unwritten_bytes {
            for (address, byte) in (address..).zip(destination) {
                *byte = filler_byte(address);
            }
        } else {
            return Err(uninitialised(address, length));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn write(&mut self, address: u64, source: &[u8]) -> Result<()> {
        let region = self.region(address, source.len(), AccessKind::Write)?;
        region.bytes.copy_from_slice(source);
        region.is_initialised.fill(true);
        Ok(())
    }
}

impl Allocation {
    /// Returns and forgets the current operation's accesses of one kind.
    fn take_footprint(&mut self, kind: AccessKind) -> Option<Footprint> {
        let bounds = match kind {
            AccessKind::Read => self.read_range.take()?,
            AccessKind::Write => self.written_range.take()?,
        };
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for granule in bounds.start / GRANULE_BYTES..bounds.end.div_ceil(GRANULE_BYTES) {
            if !std::mem::take(&mut self.is_touched[kind as usize][granule]) {
                continue;
            }
            let start = bounds.start.max(granule * GRANULE_BYTES);
            let end = bounds.end.min((granule + 1) * GRANULE_BYTES);
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => ranges.push(start..end),
            }
        }
        Some(Footprint { allocation: self.address, ranges, kind })
    }

    #[inline(always)]
    fn contains(&self, address: u64, length: usize) -> bool {
        address >= self.address && (address - self.address).saturating_add(length as u64) <= self.bytes.len() as u64
    }
}

#[cold]
fn uninitialised(address: u64, length: usize) -> anyhow::Error {
    anyhow::anyhow!("uninitialised: some of {length} global bytes at {address:#x} were never written")
}
