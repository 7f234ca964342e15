//! Aligned host memory from the system.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;

use memmap2::MmapMut;

use crate::device::address_space;

/// The size of a cache line in bytes.
pub(crate) const CACHE_LINE: usize = 64;
/// The size of a transparent huge page in bytes.
const HUGE_PAGE: usize = 2 << 20;
/// From this size on, memory is mapped, so that it goes back to the system when it is dropped. glibc's `malloc` would
/// keep freed blocks of up to 32 MiB resident.
const MIN_MAPPED_BYTES: usize = 16 << 10;

/// Owned, initialised bytes that start on a cache line.
pub(super) struct HostMemory {
    start: NonNull<u8>,
    source: Source,
}

enum Source {
    Heap(Layout),
    Mapping { _map: MmapMut },
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for HostMemory {}

impl HostMemory {
    /// `None` if the system refuses.
    pub fn zeroed(bytes: usize) -> Option<Self> {
        address_space::check_room(bytes).ok()?;
        if bytes < MIN_MAPPED_BYTES { Self::from_heap(bytes) } else { Self::mapped(bytes) }
    }

    fn from_heap(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.max(1), CACHE_LINE).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) })?;
        Some(Self { start, source: Source::Heap(layout) })
    }

    fn mapped(bytes: usize) -> Option<Self> {
        // On small pages, walking down a matrix's columns misses the TLB at every row.
        let wants_huge_pages = bytes >= HUGE_PAGE;
        // The padding is never touched, so it takes no memory.
        let padding = if wants_huge_pages { HUGE_PAGE } else { 0 };
        let mut map = MmapMut::map_anon(bytes.checked_add(padding)?).ok()?;
        let offset = if wants_huge_pages { map.as_ptr().addr().wrapping_neg() % HUGE_PAGE } else { 0 };
        #[cfg(target_os = "linux")]
        if wants_huge_pages {
            // This is only advice, so a refusal does not matter.
            let _ = map.advise_range(memmap2::Advice::HugePage, offset, bytes - bytes % HUGE_PAGE);
        }
        let start = NonNull::from(&mut map[offset..]).cast();
        Some(Self { start, source: Source::Mapping { _map: map } })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Source::Heap(layout) = self.source {
            // SAFETY: `from_heap` allocated it with this layout.
            unsafe { dealloc(self.start.as_ptr(), layout) };
        }
    }
}

/// Returns freed memory to the system. glibc keeps what lies between live allocations resident until it is told to.
pub(super) fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
