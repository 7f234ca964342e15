//! Fetching a block of a matrix into cache a little at a time, while arithmetic hides the wait.

use super::dispatch;
use crate::device::{CACHE_LINE, Isa};

/// The rows of a block that are yet to be fetched.
#[derive(Clone, Copy)]
pub struct Prefetch {
    row: usize,
    rows: usize,
    lines_per_row: usize,
    stride: usize,
}

impl Prefetch {
    /// Nothing is read through `start`, so any address will do. `stride` is in bytes.
    pub fn new<T>(start: *const T, rows: usize, row_bytes: usize, stride: usize) -> Self {
        Self { row: start.addr(), rows, lines_per_row: row_bytes.div_ceil(CACHE_LINE), stride }
    }

    /// Asks for the next `rows` rows in L2.
    #[inline]
    pub fn fetch(&mut self, rows: usize) {
        for _ in 0..rows.min(self.rows) {
            for line in 0..self.lines_per_row {
                prefetch::<false, u8>(std::ptr::without_provenance(self.row.wrapping_add(line * CACHE_LINE)));
            }
            (self.row, self.rows) = (self.row.wrapping_add(self.stride), self.rows - 1);
        }
    }

    /// Writes the addresses of as many whole rows' lines as fit, and returns their number.
    pub fn list(self, isa: Isa, addresses: &mut [usize]) -> usize {
        const GROUP: usize = 8;
        // Whole groups are written, as vectors. What spills past a row is overwritten by the next.
        let rows = self.rows.min(addresses.len().saturating_sub(GROUP).checked_div(self.lines_per_row).unwrap_or(0));
        dispatch!(isa, |_s| for row in 0..rows {
            let start = self.row.wrapping_add(row * self.stride);
            for first in (0..self.lines_per_row).step_by(GROUP) {
                for (line, address) in (first..).zip(&mut addresses[row * self.lines_per_row + first..][..GROUP]) {
                    *address = start.wrapping_add(line * CACHE_LINE);
                }
            }
        });
        rows * self.lines_per_row
    }
}

/// A hint to bring a line into L1 if `NEAREST`, and else into L2.
#[inline(always)]
pub fn prefetch<const NEAREST: bool, T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if NEAREST {
            _mm_prefetch::<_MM_HINT_T0>(_address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(_address.cast())
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no register.
    unsafe {
        if NEAREST {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        }
    }
}

/// A run of elements that a loop fetches in step with its own. Nothing is read through it, so any address will do.
#[derive(Clone, Copy)]
pub struct Ahead {
    address: usize,
    element_size: usize,
}

impl Ahead {
    pub fn new<T>(start: *const T, element_size: usize) -> Self {
        Self { address: start.addr(), element_size }
    }

    pub fn of<T>(run: &[T]) -> Self {
        Self::new(run.as_ptr(), size_of::<T>())
    }

    /// What follows `run` in memory.
    pub fn after<T>(run: &[T]) -> Self {
        Self::new(run.as_ptr_range().end, size_of::<T>())
    }

    /// What is in cache already, for a loop with nothing to fetch.
    pub fn idle<T>(run: &[T]) -> Self {
        Self::new(run.as_ptr(), 0)
    }

    /// Far enough along the run that the loop itself reads to hide the wait for memory.
    pub fn soon(self) -> Self {
        self.skip(1024)
    }

    #[inline(always)]
    pub fn skip(self, elements: usize) -> Self {
        Self { address: self.address.wrapping_add(elements * self.element_size), ..self }
    }

    #[inline(always)]
    pub fn fetch(self, element: usize) {
        prefetch::<false, u8>(std::ptr::without_provenance(self.skip(element).address));
    }
}
