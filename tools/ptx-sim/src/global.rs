//! Global memory, which knows the bounds of each allocation and which bytes were ever written.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

/// Unmapped bytes after each allocation. Addresses are never used again, so a stale pointer faults too.
const GAP: u64 = 1 << 20;

#[derive(Clone)]
pub struct Global {
    allocations: BTreeMap<u64, Allocation>,
    next: u64,
    pub used: usize,
    /// The allocations with `hulls`.
    touched: Vec<u64>,
}

#[derive(Clone)]
struct Allocation {
    bytes: Vec<u8>,
    written: Vec<bool>,
    /// From the first to the last byte that the current operation has read, and has written.
    hulls: [Option<Range<usize>>; 2],
}

/// An operation's reads or writes in one allocation.
pub struct Touch {
    pub allocation: u64,
    pub bytes: Range<usize>,
    pub writes: bool,
}

impl Global {
    /// Each card has its own range, all above 32 bits, so that a truncated or foreign pointer faults.
    pub fn new(ordinal: usize) -> Self {
        Self { allocations: BTreeMap::new(), next: (ordinal as u64 + 1) << 48, used: 0, touched: Vec::new() }
    }

    pub fn ordinal_of(address: u64) -> usize {
        ((address >> 48) as usize).wrapping_sub(1)
    }

    pub fn allocate(&mut self, length: usize) -> u64 {
        let address = self.next;
        self.allocations
            .insert(address, Allocation { bytes: vec![0; length], written: vec![false; length], hulls: [None, None] });
        // The driver promises no more alignment than this.
        self.next = (address + length as u64 + GAP).next_multiple_of(512) + 256;
        self.used += length;
        address
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        self.used -= self
            .allocations
            .remove(&address)
            .with_context(|| format!("{address:#x} is not an allocation"))?
            .bytes
            .len();
        Ok(())
    }

    /// What was read and written since the last call.
    pub fn take_touches(&mut self) -> Vec<Touch> {
        let mut touches = Vec::new();
        for allocation in self.touched.drain(..) {
            let hulls = self.allocations.get_mut(&allocation).map(|own| std::mem::take(&mut own.hulls));
            let both = hulls.unwrap_or_default().into_iter().zip([false, true]);
            touches.extend(both.filter_map(|(bytes, writes)| Some(Touch { allocation, bytes: bytes?, writes })));
        }
        touches
    }

    /// The bytes, and whether each was written. `writes` says what the caller will do with them.
    pub fn span(&mut self, address: u64, length: usize, writes: bool) -> Result<(&mut [u8], &mut [bool])> {
        let found = self.allocations.range_mut(..=address).next_back();
        let (start, allocation) = found.with_context(|| format!("out of bounds: {address:#x} is in no allocation"))?;
        let offset = (address - start) as usize;
        let size = allocation.bytes.len();
        ensure!(
            offset.saturating_add(length) <= size,
            "out of bounds: {length} bytes at offset {offset} of a global allocation of {size}"
        );
        if allocation.hulls == [None, None] {
            self.touched.push(*start);
        }
        let hull = allocation.hulls[usize::from(writes)].get_or_insert(offset..offset);
        *hull = hull.start.min(offset)..hull.end.max(offset + length);
        Ok((&mut allocation.bytes[offset..offset + length], &mut allocation.written[offset..offset + length]))
    }

    pub fn read(&mut self, address: u64, to: &mut [u8]) -> Result<()> {
        let (bytes, written) = self.span(address, to.len(), false)?;
        ensure!(
            written.iter().all(|&written| written),
            "uninitialised: some of {} global bytes at {address:#x} were never written",
            to.len()
        );
        to.copy_from_slice(bytes);
        Ok(())
    }

    pub fn write(&mut self, address: u64, from: &[u8]) -> Result<()> {
        let (bytes, written) = self.span(address, from.len(), true)?;
        bytes.copy_from_slice(from);
        written.fill(true);
        Ok(())
    }
}
