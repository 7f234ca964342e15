//! Software prefetching, spread through a loop so that its arithmetic hides the latency of memory.

use super::dispatch;
use crate::device::{CACHE_LINE, Isa};

/// The rows of a block that are yet to be prefetched.
#[derive(Clone, Copy)]
pub struct Prefetch {
    next_row_address: usize,
    rows_left: usize,
    lines_per_row: usize,
    /// In bytes.
    stride: usize,
}

impl Prefetch {
    /// Nothing is read through `start`, so any address will do. `stride` is in bytes.
    pub fn new<T>(start: *const T, rows: usize, row_bytes: usize, stride: usize) -> Self {
        Self { next_row_address: start.addr(), rows_left: rows, lines_per_row: row_bytes.div_ceil(CACHE_LINE), stride }
    }

    /// The part at `index`, if the rows are cut into `parts`.
    pub fn share(self, index: usize, parts: usize) -> Self {
        let first_row = self.rows_left * index / parts;
        let rows_left = self.rows_left * (index + 1) / parts - first_row;
        Self { next_row_address: self.next_row_address.wrapping_add(first_row * self.stride), rows_left, ..self }
    }

    /// Prefetches the next `rows` rows into L2.
    #[inline]
    pub fn fetch(&mut self, rows: usize) {
        for _ in 0..rows.min(self.rows_left) {
            for line in 0..self.lines_per_row {
                prefetch::<false, u8>(std::ptr::without_provenance(
                    self.next_row_address.wrapping_add(line * CACHE_LINE),
                ));
            }
            self.next_row_address = self.next_row_address.wrapping_add(self.stride);
            self.rows_left -= 1;
        }
    }

    /// Fills `addresses` with the cache lines of as many whole rows as fit, and returns how many it wrote.
    pub fn write_addresses(self, isa: Isa, addresses: &mut [usize]) -> usize {
        const VECTOR_LENGTH: usize = 8;
        // Addresses are written a vector at a time. What spills past a row is overwritten by the next.
        let capacity = addresses.len().saturating_sub(VECTOR_LENGTH);
        let rows = self.rows_left.min(capacity.checked_div(self.lines_per_row).unwrap_or(0));
        dispatch!(isa, |_s| for row in 0..rows {
            let start = self.next_row_address.wrapping_add(row * self.stride);
            for first in (0..self.lines_per_row).step_by(VECTOR_LENGTH) {
                let vector = &mut addresses[row * self.lines_per_row + first..][..VECTOR_LENGTH];
                for (line, address) in (first..).zip(vector) {
                    *address = start.wrapping_add(line * CACHE_LINE);
                }
            }
        });
        rows * self.lines_per_row
    }
}

/// A hint to bring a line into L1 if `INTO_L1`, and else into L2.
#[inline(always)]
pub fn prefetch<const INTO_L1: bool, T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if INTO_L1 {
            _mm_prefetch::<_MM_HINT_T0>(_address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(_address.cast())
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no register.
    unsafe {
        if INTO_L1 {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        }
    }
}

/// Consecutive elements that a loop prefetches at the pace of its own index. They are never read, so any address will
/// do.
#[derive(Clone, Copy)]
pub struct PrefetchStream {
    address: usize,
    element_size: usize,
}

impl PrefetchStream {
    pub fn new<T>(start: *const T, element_size: usize) -> Self {
        Self { address: start.addr(), element_size }
    }

    /// The elements of `slice`.
    pub fn of<T>(slice: &[T]) -> Self {
        Self::new(slice.as_ptr(), size_of::<T>())
    }

    /// The elements that follow `slice` in memory.
    pub fn after<T>(slice: &[T]) -> Self {
        Self::new(slice.as_ptr_range().end, size_of::<T>())
    }

    /// For a loop with nothing to prefetch. It stays on the first element of `slice`, which is in cache already.
    pub fn idle<T>(slice: &[T]) -> Self {
        Self::new(slice.as_ptr(), 0)
    }

    /// For a loop that prefetches the very elements that it uses: it runs far enough in front to hide the latency.
    pub fn with_lookahead(self) -> Self {
        const LOOKAHEAD_ELEMENTS: usize = 1024;
        self.skip(LOOKAHEAD_ELEMENTS)
    }

    /// The same stream, starting this many elements later.
    #[inline(always)]
    pub fn skip(self, elements: usize) -> Self {
        Self { address: self.address.wrapping_add(elements * self.element_size), ..self }
    }

    /// Prefetches the cache line that holds this element into L2.
    #[inline(always)]
    pub fn fetch(self, element: usize) {
        prefetch::<false, u8>(std::ptr::without_provenance(self.skip(element).address));
    }
}
