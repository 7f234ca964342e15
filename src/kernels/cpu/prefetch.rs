//! Fetching a block of a matrix into cache a little at a time, while arithmetic hides the wait.

const CACHE_LINE: usize = 64;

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
    #[inline(always)]
    pub fn list(self, addresses: &mut [usize]) -> usize {
        let rows = self.rows.min(addresses.len().checked_div(self.lines_per_row).unwrap_or(0));
        let (mut row, mut line) = (self.row, 0);
        for address in &mut addresses[..rows * self.lines_per_row] {
            *address = row.wrapping_add(line * CACHE_LINE);
            line += 1;
            if line == self.lines_per_row {
                (row, line) = (row.wrapping_add(self.stride), 0);
            }
        }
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
