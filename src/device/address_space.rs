//! Staying within a limit on the process's address space, as `ulimit -v` and some batch systems set.
//!
//! At that limit every allocation fails, and a small one that fails aborts the process. So tensors and threads, which
//! can be refused with an error, leave a reserve for the rest.

use std::io;
use std::sync::mpsc;

/// The reserve is the limit divided by this.
const RESERVE_DIVISOR: usize = 16;
/// The stack that `std` gives a thread by default.
const THREAD_STACK_BYTES: usize = 2 << 20;

/// The address space of a process that has a limit, in bytes.
struct AddressSpace {
    limit: usize,
    used: usize,
}

impl AddressSpace {
    /// `None` if there is no limit, which takes one system call to find out.
    #[cfg(target_os = "linux")]
    fn current() -> Option<Self> {
        let mut limits = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: it only writes to `limits`, and leaves that as it is if it fails.
        unsafe { libc::getrlimit(libc::RLIMIT_AS, &raw mut limits) };
        if limits.rlim_cur == libc::RLIM_INFINITY {
            return None;
        }
        let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
        let used_pages: usize = statm.split_whitespace().next()?.parse().ok()?;
        // SAFETY: it takes no pointer, and only reads a constant.
        let page_bytes = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
        Some(Self { limit: usize::try_from(limits.rlim_cur).ok()?, used: used_pages * page_bytes })
    }

    #[cfg(not(target_os = "linux"))]
    fn current() -> Option<Self> {
        None
    }

    fn check_room(&self, bytes: usize) -> io::Result<()> {
        let Self { limit, used } = *self;
        if used.saturating_add(bytes) <= limit - limit / RESERVE_DIVISOR {
            return Ok(());
        }
        let message = format!("the address space is limited to {limit} bytes (ulimit -v), and {used} are taken");
        Err(io::Error::new(io::ErrorKind::OutOfMemory, message))
    }
}

/// Fails if `bytes` more would reach into the reserve.
pub(crate) fn check_room(bytes: usize) -> io::Result<()> {
    AddressSpace::current().map_or(Ok(()), |space| space.check_room(bytes))
}

/// Calls `spawn` to start a thread, unless its stack would reach into the reserve. The thread must drop the
/// [`Starting`] as soon as it runs.
pub(crate) fn spawn_within_limit<T>(spawn: impl FnOnce(Starting) -> io::Result<T>) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    let starting = Starting { _sender: sender };
    let Some(space) = AddressSpace::current() else { return spawn(starting) };
    space.check_room(THREAD_STACK_BYTES)?;
    let thread = spawn(starting)?;
    // glibc may reserve 64 MiB for a new thread's allocations, which the next check must see.
    let _ = receiver.recv();
    Ok(thread)
}

/// Held by a thread until it has started.
pub(crate) struct Starting {
    _sender: mpsc::Sender<()>,
}
