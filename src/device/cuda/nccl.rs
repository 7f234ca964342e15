//! NCCL, loaded at run time. Names, numbers and layouts are those of `nccl.h`.
//!
//! Communicators are non-blocking, so that every wait has a time limit and ends if a rank fails. Their work goes down
//! the GPU's second stream, in the host's order, and overlaps the kernels on the first.
//!
//! While that work is stuck, any call of the driver may block: loading a module, for one, waits for the GPU and holds
//! the context's lock. So the watchdog makes none, and no one makes one while holding the state.

use std::any::Any;
use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUstream;

use super::Gpu;
use super::event::Event;
use super::library::{Wanted, functions};
use crate::error::{Result, ensure, error};
use crate::sync::lock;

type Handle = *mut c_void;
type Address = u64;

const NAME: &str = "NCCL";
const OLDEST_VERSION: c_int = 2_18_00;
const IN_PROGRESS: c_int = 7;
const SUM: c_int = 0;
pub(crate) const UINT8: c_int = 1;
pub(crate) const FLOAT16: c_int = 6;
pub(crate) const FLOAT32: c_int = 7;
pub(crate) const BFLOAT16: c_int = 9;
const WATCH: Duration = Duration::from_millis(50);
/// After this many of those pauses without an answer, the driver counts as blocked.
const PATIENCE: u32 = 100;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// As of version 2.14. Later ones take their defaults for the fields that they add.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    padding: c_int,
}

functions! {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Handle) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int;
    ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
    ncclCommFinalize(Handle) -> c_int;
    ncclCommDestroy(Handle) -> c_int;
    ncclCommAbort(Handle) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllGather(Address, Address, usize, c_int, Handle, CUstream) -> c_int;
    ncclReduceScatter(Address, Address, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclAllReduce(Address, Address, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclBroadcast(Address, Address, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclSend(Address, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclRecv(Address, usize, c_int, c_int, Handle, CUstream) -> c_int;
}

macro_rules! call {
    ($nccl:expr, $name:ident($($argument:expr),*)) => {
        $nccl.check(stringify!($name), ($nccl.$name)($($argument),*))
    };
}

impl Functions {
    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if matches!(status, 0 | IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: both return static C strings, and the second needs no communicator.
        let [meaning, cause] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let separator = if cause.is_empty() { "" } else { "; its last warning: " };
        Err(error!(Communication, function, "{meaning}{separator}{cause}"))
    }
}

fn library() -> Result<&'static Functions> {
    static FUNCTIONS: LazyLock<Result<Functions>> = LazyLock::new(|| {
        let files = &["libnccl.so.2", "libnccl.so"];
        Wanted { name: NAME, description: files[0], files, wheel: "nccl" }.load(|library| {
            let nccl = Functions::of(library).map_err(|cause| format!("{cause}; use 2.18 or later"))?;
            let mut version = 0;
            // SAFETY: the result goes to a live integer.
            unsafe { call!(nccl, ncclGetVersion(&mut version)) }.map_err(|cause| cause.to_string())?;
            match version {
                OLDEST_VERSION.. => Ok(nccl),
                _ => Err(format!("its version is {version}; use 2.18 or later")),
            }
        })
    });
    FUNCTIONS.as_ref().map_err(Clone::clone)
}

pub(crate) fn check_library() -> Result<()> {
    library().map(drop)
}

/// What one rank makes, and all pass to [`Clique::new`].
pub(crate) fn unique_id() -> Result<Vec<u8>> {
    let nccl = library()?;
    let mut id = UniqueId([0; 128]);
    // SAFETY: the result goes to a live id.
    unsafe { call!(nccl, ncclGetUniqueId(&mut id)) }.map(|()| id.0.to_vec())
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub address: Address,
    pub count: usize,
    pub data_type: c_int,
}

/// Each has its source, its target and any rank. The span is the one that NCCL counts.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    AllGather(Span, Address),
    ReduceScatter(Address, Span),
    AllReduce(Address, Span),
    Broadcast(Address, Span, usize),
    Send(Span, usize),
    Receive(Span, usize),
}

/// Says why the job cannot go on, once a rank has failed.
type Alarm = Box<dyn Fn() -> Option<String> + Send>;

/// One rank's NCCL communicator.
pub(crate) struct Clique {
    gpu: &'static Gpu,
    state: Arc<Mutex<State>>,
}

struct State {
    nccl: &'static Functions,
    gpu: &'static Gpu,
    /// Or why it was aborted.
    handle: Result<Handle>,
    timeout: Duration,
    alarm: Alarm,
    /// The ends of the calls that are not known to be done, and since when the first has been the first.
    running: VecDeque<Arc<Event>>,
    since: Instant,
    /// The watchdog's turns since the driver last said how the calls stand.
    silence: u32,
}

// SAFETY: a communicator may be used from any thread, one at a time.
unsafe impl Send for State {}

/// Calls on their way. Joining or dropping it holds the GPU's later work until they are done.
pub(crate) struct Completion {
    gpu: &'static Gpu,
    end: Option<Arc<Event>>,
    _memory: Box<dyn Any + Send>,
}

impl Completion {
    pub fn join(mut self) -> Result<()> {
        self.hold()
    }

    fn hold(&mut self) -> Result<()> {
        self.end.take().map_or(Ok(()), |end| end.hold(self.gpu, self.gpu.stream))
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        // It fails only once the context has, and then nothing runs.
        let _ = self.hold();
    }
}

impl Clique {
    pub fn new(
        gpu: &'static Gpu,
        id: &[u8],
        [rank, size]: [usize; 2],
        timeout: Duration,
        alarm: Alarm,
    ) -> Result<Self> {
        let id =
            UniqueId(id.try_into().map_err(|_| error!(Communication, NAME, "the first rank could not make an id"))?);
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 2_14_00,
            blocking: 0,
            padding: c_int::MIN,
        };
        let nccl = library()?;
        let mut handle = null_mut();
        gpu.enter()?;
        // SAFETY: the config is complete for its version, and the result goes to a live handle.
        unsafe { call!(nccl, ncclCommInitRankConfig(&mut handle, size as c_int, id, rank as c_int, &mut config)) }?;
        let mut state = State {
            nccl,
            gpu,
            handle: Ok(handle),
            timeout,
            alarm,
            running: VecDeque::new(),
            since: Instant::now(),
            silence: 0,
        };
        state.or_abort(State::settle)?;
        let clique = Self { gpu, state: Arc::new(Mutex::new(state)) };
        // A rank that dies after the hosts have agreed would leave the others' streams waiting for good.
        clique.repeat("nccl-events", retire)?;
        clique.repeat("nccl-watchdog", |state| lock(state).or_abort(State::inspect_if_silent))?;
        Ok(clique)
    }

    /// Runs `work` now and then on a thread of its own, for as long as the communicator is usable.
    fn repeat<T: 'static>(&self, name: &str, work: fn(&Mutex<State>) -> Result<T>) -> Result<()> {
        let state = Arc::downgrade(&self.state);
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            while state.upgrade().is_some_and(|state| work(&state).is_ok()) {
                std::thread::sleep(WATCH);
            }
        });
        thread.map(drop).map_err(|cause| error!(Communication, NAME, "cannot start a thread: {cause}"))
    }

    /// Starts `calls` together, after the GPU's work so far. `memory` must own all that they touch.
    pub fn enqueue(&self, calls: &[Call], memory: Box<dyn Any + Send>) -> Result<Completion> {
        let gpu = self.gpu;
        let stream = self.gpu.second_stream;
        let ordered = gpu.order(stream, gpu, gpu.stream);
        let started = lock(&self.state).or_abort(|state| ordered.and_then(|()| state.enqueue(calls)));
        let end = Event::after(gpu, stream).map(Arc::new);
        // Calls that failed may have been launched in part, so they too keep their memory until they end.
        let completion = Completion { gpu, end: end.clone().ok(), _memory: memory };
        started?;
        lock(&self.state).or_abort(|state| end.clone().map(|end| state.add_running(end)))?;
        Ok(completion)
    }
}

/// Forgets the calls that are done, and says whether all are. It aborts if the rest can never be.
fn retire(shared: &Mutex<State>) -> Result<bool> {
    loop {
        let (gpu, first) = {
            let state = lock(shared);
            state.handle.clone().map(|_| (state.gpu, state.running.front().cloned()))?
        };
        let Some(end) = first else { return Ok(true) };
        let has_passed = end.has_passed(gpu);
        let mut state = lock(shared);
        state.silence = 0;
        if !state.running.front().is_some_and(|first| Arc::ptr_eq(first, &end)) {
            continue;
        }
        if !state.or_abort(|_| has_passed)? {
            return state.or_abort(State::inspect).map(|()| false);
        }
        state.running.pop_front();
        state.since = Instant::now();
    }
}

impl State {
    fn or_abort<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let handle = self.handle.clone()?;
        work(self).inspect_err(|cause| {
            if !self.running.is_empty() {
                // Aborting lets the stream go on with results that were never written.
                self.gpu.lost_data.get_or_init(|| cause.clone());
            }
            self.handle = Err(cause.clone());
            // SAFETY: the handle is live, no other call is using it, and it is never used again.
            let _ = unsafe { call!(self.nccl, ncclCommAbort(handle)) };
        })
    }

    fn is_busy(&self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the handle is live, and the result goes to a live integer.
        unsafe { call!(self.nccl, ncclCommGetAsyncError(self.handle.clone()?, &mut status)) }?;
        self.nccl.check(NAME, status).map(|()| status == IN_PROGRESS)
    }

    fn check_waiting(&self, since: Instant) -> Result<()> {
        ensure!(since.elapsed() < self.timeout, Communication, NAME, "a call did not end within {:?}", self.timeout);
        (self.alarm)().map_or(Ok(()), |cause| Err(error!(Communication, NAME, "{cause}")))
    }

    /// Waits until the host's part of the last call is done.
    fn settle(&mut self) -> Result<()> {
        let since = Instant::now();
        while self.is_busy()? {
            self.check_waiting(since)?;
            std::thread::yield_now();
        }
        Ok(())
    }

    fn inspect(&mut self) -> Result<()> {
        self.is_busy().and_then(|_| self.check_waiting(self.since))
    }

    /// While the driver answers, [`retire`] judges better: it knows which calls are done.
    fn inspect_if_silent(&mut self) -> Result<()> {
        self.silence = if self.running.is_empty() { 0 } else { self.silence.saturating_add(1) };
        if self.silence > PATIENCE { self.inspect() } else { Ok(()) }
    }

    fn enqueue(&mut self, calls: &[Call]) -> Result<()> {
        let nccl = self.nccl;
        let comm = self.handle.clone()?;
        let stream = self.gpu.second_stream;
        // SAFETY: no host memory is involved, and the caller keeps the device's until the end event.
        unsafe {
            call!(nccl, ncclGroupStart())?;
            let added = calls.iter().try_for_each(|&call| match call {
                Call::AllGather(from, to) if from.count > 0 => {
                    call!(nccl, ncclAllGather(from.address, to, from.count, from.data_type, comm, stream))
                }
                Call::ReduceScatter(from, to) if to.count > 0 => {
                    call!(nccl, ncclReduceScatter(from, to.address, to.count, to.data_type, SUM, comm, stream))
                }
                Call::AllReduce(from, to) if to.count > 0 => {
                    call!(nccl, ncclAllReduce(from, to.address, to.count, to.data_type, SUM, comm, stream))
                }
                Call::Broadcast(from, to, root) if to.count > 0 => {
                    call!(nccl, ncclBroadcast(from, to.address, to.count, to.data_type, root as c_int, comm, stream))
                }
                Call::Send(from, rank) if from.count > 0 => {
                    call!(nccl, ncclSend(from.address, from.count, from.data_type, rank as c_int, comm, stream))
                }
                Call::Receive(to, rank) if to.count > 0 => {
                    call!(nccl, ncclRecv(to.address, to.count, to.data_type, rank as c_int, comm, stream))
                }
                _ => Ok(()),
            });
            added.and(call!(nccl, ncclGroupEnd()))?;
        }
        // Only then is the work on the stream.
        self.settle()
    }

    fn add_running(&mut self, end: Arc<Event>) {
        if self.running.is_empty() {
            self.since = Instant::now();
        }
        self.running.push_back(end);
    }

    fn finalize(&mut self) -> Result<()> {
        self.check_waiting(Instant::now())?;
        // SAFETY: the handle is live, and its work is done.
        unsafe { call!(self.nccl, ncclCommFinalize(self.handle.clone()?)) }?;
        self.settle()
    }
}

impl Drop for Clique {
    fn drop(&mut self) {
        while matches!(retire(&self.state), Ok(false)) {
            std::thread::yield_now();
        }
        let entered = self.gpu.enter();
        let mut state = lock(&self.state);
        let finalized = state.or_abort(|state| entered.and_then(|()| state.finalize()));
        if let Ok(handle) = finalized.and_then(|()| state.handle.clone()) {
            state.handle = Err(error!(Communication, NAME, "the communicator has been destroyed"));
            // SAFETY: it is finalised, and never used again.
            let _ = unsafe { call!(state.nccl, ncclCommDestroy(handle)) };
        }
    }
}
