//! Aligned memory from the system.

use std::alloc::{Layout, alloc, dealloc};
use std::ptr::NonNull;

pub(crate) const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Owned, initialised bytes that start on a cache line.
pub(super) struct HostMemory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for HostMemory {}
// SAFETY: likewise.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    pub const EMPTY: Self = Self {
        start: NonNull::without_provenance(std::num::NonZero::new(CACHE_LINE).unwrap()),
        layout: Layout::new::<()>(),
    };

    /// Zeros, unless the system refuses.
    pub fn new(bytes: usize) -> Option<Self> {
        if bytes == 0 {
            return Some(Self::EMPTY);
        }
        // On small pages, walking down a matrix's columns misses the TLB at every row.
        let layout = Layout::from_size_align(bytes, if bytes >= HUGE_PAGE { HUGE_PAGE } else { CACHE_LINE }).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc(layout) })?;
        #[cfg(target_os = "linux")]
        if bytes >= HUGE_PAGE {
            // SAFETY: the range is ours and starts on a page. This is only advice, so a refusal does not matter.
            unsafe { libc::madvise(start.as_ptr().cast(), bytes - bytes % HUGE_PAGE, libc::MADV_HUGEPAGE) };
        }
        // SAFETY: that many bytes were just allocated.
        unsafe { start.write_bytes(0, bytes) };
        Some(Self { start, layout })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are ours and initialised.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.layout.size()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: likewise, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.layout.size()) }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if self.layout.size() > 0 {
            // SAFETY: `new` allocated it with this layout.
            unsafe { dealloc(self.start.as_ptr(), self.layout) };
        }
    }
}

/// glibc keeps freed memory between live allocations resident until it is told otherwise.
pub(super) fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
