//! One rank's NCCL communicator, with the watchdog that aborts it when a call can never finish.
//!
//! Communicators are non-blocking, so that every wait has a timeout and ends if a rank fails. Their work goes down the
//! GPU's NCCL stream, in the host's order, and overlaps the kernels on the compute stream.
//!
//! A rank that dies after the hosts have agreed on a call would leave the others' streams waiting for ever. Two threads
//! guard against that. One polls the events of the calls in flight, and aborts if the oldest cannot complete. But while
//! NCCL's work is stuck, any call of the driver may block: loading a module, for one, waits for the GPU and holds the
//! context's lock. So a second thread, the watchdog, never calls the driver, and takes over when the first is blocked.
//! For the same reason, no one calls the driver while holding the state's lock.

use std::any::Any;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::{Config, Functions, Handle, IN_PROGRESS, NAME, Operation, UniqueId, call, library};
use crate::device::cuda::Gpu;
use crate::device::cuda::event::Event;
use crate::error::{Result, ensure, error};
use crate::sync::lock;

/// How long each of the two threads sleeps between its checks.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// After this many of the watchdog's checks without a result from an event query, the driver counts as blocked.
const MAX_MISSED_HEARTBEATS: u32 = 100;

/// Says which rank has failed and why, once the host knows of one.
type PeerFailure = Box<dyn Fn() -> Option<String> + Send>;

pub(crate) struct CommOptions<'a> {
    /// Rank 0's [`unique_id`](super::unique_id), or nothing if it could not make one.
    pub unique_id: &'a [u8],
    pub rank: usize,
    pub size: usize,
    /// How long one call may take before the communicator is aborted.
    pub timeout: Duration,
    pub peer_failure: PeerFailure,
}

/// An `ncclComm_t`. Dropping it waits for its calls, and destroys it.
pub(crate) struct Comm {
    gpu: &'static Gpu,
    state: Arc<Mutex<CommState>>,
}

struct CommState {
    nccl: &'static Functions,
    gpu: &'static Gpu,
    /// The communicator, or why it was aborted.
    handle: Result<Handle>,
    timeout: Duration,
    peer_failure: PeerFailure,
    /// An event after each call that is not known to be complete, the oldest first.
    in_flight: VecDeque<Arc<Event>>,
    /// When the oldest of those became the oldest. Its timeout runs from then.
    oldest_since: Instant,
    /// How many times the watchdog has woken since an event query last returned.
    missed_heartbeats: u32,
}

// SAFETY: a communicator may be used from any thread, one at a time.
unsafe impl Send for CommState {}

/// Operations that have been launched. Waiting for it or dropping it orders the compute stream after them.
pub(crate) struct AsyncWork {
    gpu: &'static Gpu,
    /// `None` once the compute stream has been made to wait for it.
    end_event: Option<Arc<Event>>,
    /// Keeps the operations' buffers out of the memory pool until then.
    _buffers: Box<dyn Any + Send>,
}

impl AsyncWork {
    fn new(gpu: &'static Gpu, end_event: Option<Arc<Event>>, buffers: Box<dyn Any + Send>) -> Self {
        gpu.overlapping_nccl_calls.fetch_add(1, Ordering::Relaxed);
        Self { gpu, end_event, _buffers: buffers }
    }

    /// Makes the compute stream wait for the operations. The host does not wait.
    pub fn wait(mut self) -> Result<()> {
        self.block_compute_stream()
    }

    fn block_compute_stream(&mut self) -> Result<()> {
        match self.end_event.take() {
            Some(event) => event.block_stream(self.gpu, self.gpu.stream()),
            None => Ok(()),
        }
    }
}

impl Drop for AsyncWork {
    fn drop(&mut self) {
        // It fails only if the context has failed already, and then nothing runs.
        let _ = self.block_compute_stream();
        self.gpu.overlapping_nccl_calls.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Comm {
    /// Connects to the other ranks, which must all call it.
    pub fn new(gpu: &'static Gpu, options: CommOptions<'_>) -> Result<Self> {
        let CommOptions { unique_id, rank, size, timeout, peer_failure } = options;
        let Ok(unique_id) = unique_id.try_into().map(UniqueId) else {
            return Err(error!(Communication, NAME, "the first rank could not make an id"));
        };
        let nccl = library()?;
        let mut config = Config::NON_BLOCKING;
        let mut handle = null_mut();
        gpu.make_current()?;
        // SAFETY: the config is complete for its version, and the result goes to a live handle.
        unsafe {
            call!(nccl, ncclCommInitRankConfig(&mut handle, size as c_int, unique_id, rank as c_int, &mut config))
        }?;

        let mut state = CommState {
            nccl,
            gpu,
            handle: Ok(handle),
            timeout,
            peer_failure,
            in_flight: VecDeque::new(),
            oldest_since: Instant::now(),
            missed_heartbeats: 0,
        };
        state.abort_on_error(CommState::wait_while_in_progress)?;

        let comm = Self { gpu, state: Arc::new(Mutex::new(state)) };
        comm.spawn_periodic("nccl-events", |state| poll_events(state).map(drop))?;
        comm.spawn_periodic("nccl-watchdog", |state| lock(state).abort_on_error(CommState::check_heartbeat))?;
        Ok(comm)
    }

    /// Starts a thread that runs `check` every [`POLL_INTERVAL`], for as long as the communicator is usable.
    fn spawn_periodic(&self, name: &str, check: fn(&Mutex<CommState>) -> Result<()>) -> Result<()> {
        let state = Arc::downgrade(&self.state);
        let run = move || {
            while state.upgrade().is_some_and(|state| check(&state).is_ok()) {
                thread::sleep(POLL_INTERVAL);
            }
        };
        let thread = thread::Builder::new().name(name.to_owned()).spawn(run);
        thread.map(drop).map_err(|cause| error!(Communication, NAME, "cannot start a thread: {cause}"))
    }

    /// Launches `operations` as one NCCL group, after the work so far on the compute stream.
    ///
    /// `buffers` must own all the memory that they touch.
    pub fn launch(&self, operations: &[Operation], buffers: Box<dyn Any + Send>) -> Result<AsyncWork> {
        // The driver is called outside the lock, and its errors are raised inside, so that they too abort.
        let gpu = self.gpu;
        let ordered = gpu.stream_wait_stream(gpu.nccl_stream, gpu.stream());
        let launched = lock(&self.state).abort_on_error(|state| {
            ordered?;
            state.launch_group(operations)
        });

        // A group that failed may have been launched in part, so it too keeps its buffers until it ends.
        let end_event = Event::record(gpu, gpu.nccl_stream).map(Arc::new);
        let work = AsyncWork::new(gpu, end_event.clone().ok(), buffers);
        launched?;

        lock(&self.state).abort_on_error(|state| {
            state.push_in_flight(end_event.clone()?);
            Ok(())
        })?;
        Ok(work)
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        while matches!(poll_events(&self.state), Ok(Progress::Busy)) {
            thread::yield_now();
        }

        let entered = self.gpu.make_current();
        let mut state = lock(&self.state);
        let finalized = state.abort_on_error(|state| {
            entered?;
            state.finalize()
        });
        if finalized.is_ok()
            && let Ok(handle) = state.handle.clone()
        {
            state.handle = Err(error!(Communication, NAME, "the communicator has been destroyed"));
            // SAFETY: it is finalised, and never used again.
            let _ = unsafe { call!(state.nccl, ncclCommDestroy(handle)) };
        }
    }
}

enum Progress {
    /// All calls are complete.
    Idle,
    Busy,
}

/// Forgets the calls that are complete. It aborts the communicator if the oldest of the others cannot complete.
fn poll_events(shared_state: &Mutex<CommState>) -> Result<Progress> {
    loop {
        let state = lock(shared_state);
        state.handle.clone()?;
        let gpu = state.gpu;
        let Some(oldest) = state.in_flight.front().cloned() else { return Ok(Progress::Idle) };
        drop(state);

        let is_complete = oldest.is_complete(gpu);

        let mut state = lock(shared_state);
        state.missed_heartbeats = 0;
        // Another thread may have removed the event while the lock was free.
        let is_still_oldest = state.in_flight.front().is_some_and(|event| Arc::ptr_eq(event, &oldest));
        if !is_still_oldest {
            continue;
        }
        if !state.abort_on_error(|_| is_complete)? {
            state.abort_on_error(CommState::check_oldest_call)?;
            return Ok(Progress::Busy);
        }
        state.in_flight.pop_front();
        state.oldest_since = Instant::now();
    }
}

impl CommState {
    /// Runs `action`, and aborts the communicator if it fails. From then on, every action fails with the same error.
    fn abort_on_error<T>(&mut self, action: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let handle = self.handle.clone()?;
        let result = action(self);
        if let Err(cause) = &result {
            if !self.in_flight.is_empty() {
                // Aborting lets the stream go on, with outputs that were never written.
                self.gpu.sticky_error.get_or_init(|| cause.clone());
            }
            self.handle = Err(cause.clone());
            // SAFETY: the handle is live, no other call is using it, and it is never used again.
            let _ = unsafe { call!(self.nccl, ncclCommAbort(handle)) };
        }
        result
    }

    /// Whether NCCL is still doing the host's part of the last call. It fails with any asynchronous error.
    fn is_in_progress(&self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the handle is live, and the result goes to a live integer.
        unsafe { call!(self.nccl, ncclCommGetAsyncError(self.handle.clone()?, &mut status)) }?;
        self.nccl.check(NAME, status)?;
        Ok(status == IN_PROGRESS)
    }

    /// Fails if a wait that began at `start` has timed out, or if another rank has failed.
    fn check_can_keep_waiting(&self, start: Instant) -> Result<()> {
        ensure!(start.elapsed() < self.timeout, Communication, NAME, "a call did not end within {:?}", self.timeout);
        match (self.peer_failure)() {
            Some(cause) => Err(error!(Communication, NAME, "{cause}")),
            None => Ok(()),
        }
    }

    /// Waits until the host's part of the last call is done.
    fn wait_while_in_progress(&mut self) -> Result<()> {
        let start = Instant::now();
        while self.is_in_progress()? {
            self.check_can_keep_waiting(start)?;
            thread::yield_now();
        }
        Ok(())
    }

    /// Fails if the oldest call in flight cannot complete: NCCL has an error, it has timed out, or a rank has failed.
    fn check_oldest_call(&mut self) -> Result<()> {
        self.is_in_progress()?;
        self.check_can_keep_waiting(self.oldest_since)
    }

    /// The watchdog's check. While the driver answers, it leaves the decision to [`poll_events`], which knows which
    /// calls are complete.
    fn check_heartbeat(&mut self) -> Result<()> {
        self.missed_heartbeats = if self.in_flight.is_empty() { 0 } else { self.missed_heartbeats.saturating_add(1) };
        if self.missed_heartbeats > MAX_MISSED_HEARTBEATS { self.check_oldest_call() } else { Ok(()) }
    }

    fn launch_group(&mut self, operations: &[Operation]) -> Result<()> {
        let nccl = self.nccl;
        let handle = self.handle.clone()?;
        let stream = self.gpu.nccl_stream;
        // SAFETY: the handle is live, and the caller keeps the device's memory until the end event.
        unsafe {
            call!(nccl, ncclGroupStart())?;
            let enqueued = operations.iter().try_for_each(|&operation| nccl.enqueue(operation, handle, stream));
            // The group must be ended even if an operation failed.
            let ended = call!(nccl, ncclGroupEnd());
            enqueued.and(ended)?;
        }
        // A non-blocking communicator has put the work on the stream only after this.
        self.wait_while_in_progress()
    }

    fn push_in_flight(&mut self, end_event: Arc<Event>) {
        if self.in_flight.is_empty() {
            self.oldest_since = Instant::now();
        }
        self.in_flight.push_back(end_event);
    }

    fn finalize(&mut self) -> Result<()> {
        self.check_can_keep_waiting(Instant::now())?;
        // SAFETY: the handle is live, and its work is done.
        unsafe { call!(self.nccl, ncclCommFinalize(self.handle.clone()?)) }?;
        self.wait_while_in_progress()
    }
}
