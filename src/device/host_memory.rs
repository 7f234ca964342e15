//! Aligned host memory from the system, and how much of it there is.

use std::alloc::{Layout, alloc, dealloc};
use std::fs::read_to_string;
use std::ptr::NonNull;

/// The size of a cache line in bytes.
pub(crate) const CACHE_LINE: usize = 64;
/// The size of a transparent huge page in bytes.
const HUGE_PAGE: usize = 2 << 20;

/// Owned, initialised bytes that start on a cache line.
pub(super) struct HostMemory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for HostMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    pub const EMPTY: Self = Self {
        start: NonNull::without_provenance(std::num::NonZero::new(CACHE_LINE).unwrap()),
        layout: Layout::new::<()>(),
    };

    /// `None` if the system refuses.
    pub fn zeroed(bytes: usize) -> Option<Self> {
        if bytes == 0 {
            return Some(Self::EMPTY);
        }
        // On small pages, walking down a matrix's columns misses the TLB at every row.
        let wants_huge_pages = bytes >= HUGE_PAGE;
        let alignment = if wants_huge_pages { HUGE_PAGE } else { CACHE_LINE };
        let layout = Layout::from_size_align(bytes, alignment).ok()?;
        crate::device::address_space::check_room(bytes).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc(layout) })?;
        #[cfg(target_os = "linux")]
        if wants_huge_pages {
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
        // SAFETY: the bytes are ours and initialised, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.layout.size()) }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if self.layout.size() > 0 {
            // SAFETY: `zeroed` allocated it with this layout.
            unsafe { dealloc(self.start.as_ptr(), self.layout) };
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

/// How many bytes the machine and the container can back, or `isize::MAX` if neither says.
///
/// Linux grants more memory than it has and kills the process later, so the pool must know when to refuse.
pub(super) fn available_bytes() -> usize {
    // Of cgroup v2 and v1.
    const CGROUP_LIMITS: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let cgroup_limits = CGROUP_LIMITS.iter().filter_map(|path| read_to_string(path).ok()?.trim().parse().ok());
    cgroup_limits.chain(machine_available_bytes()).min().unwrap_or(isize::MAX as usize)
}

/// The available memory and the free swap, from `/proc/meminfo`.
fn machine_available_bytes() -> Option<usize> {
    let meminfo = read_to_string("/proc/meminfo").ok()?;
    let kibibytes = |key: &str| -> Option<usize> {
        meminfo.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
    };
    let total = kibibytes("MemAvailable:")? + kibibytes("SwapFree:").unwrap_or(0);
    Some(total.saturating_mul(1024))
}
