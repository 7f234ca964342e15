//! The transport over MPI.
//!
//! Only non-blocking calls are used, so that every wait has our timeout. The `mpi` crate ties its requests to a scope,
//! which ours outlive, so those go through its raw bindings.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::{ManuallyDrop, zeroed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mpi::environment::{self, Threading, Universe};
use mpi::ffi;
use mpi::topology::{Communicator, SimpleCommunicator};
use mpi::traits::AsRaw;

use super::Launcher;
use super::endpoint::HostTransport;
use super::mailbox::Mailbox;
use super::message::Message;
use crate::error::{Result, ensure, error};
use crate::sync::lock;

const NAME: &str = "MPI";
/// MPI's counts are C ints, so a message is sent in chunks of at most this size.
const MAX_CHUNK_BYTES: usize = 1 << 30;
/// The MPI tag of a chunk that more of the same message follow.
const TAG_MORE_CHUNKS: c_int = 0;
/// The MPI tag of a message's last chunk.
const TAG_LAST_CHUNK: c_int = 1;
/// MPI moves data only inside its calls, so the progress thread makes one this often while the rank computes.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(1);

/// Calls an MPI function, and turns its return code into a `Result`.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        match ffi::$function($($argument),*) {
            0 => Ok(()),
            code => Err(error!(Communication, stringify!($function), "{}", describe_error(code))),
        }
    };
}

fn describe_error(code: c_int) -> String {
    // This is longer than `MPI_MAX_ERROR_STRING` in any implementation.
    let mut buffer = [0u8; 4096];
    let mut length = 0;
    // SAFETY: both results go to live variables with enough room.
    unsafe { ffi::MPI_Error_string(code, buffer.as_mut_ptr().cast(), &mut length) };
    let text = String::from_utf8_lossy(buffer.get(..length as usize).unwrap_or_default());
    format!("it failed with code {code}: {text}")
}

/// It may be called before MPI is initialised.
pub fn is_open_mpi() -> bool {
    environment::library_version().is_ok_and(|version| version.starts_with("Open MPI"))
}

pub struct MpiTransport {
    requests: Arc<Mutex<Requests>>,
    /// `None` once the transport is closed.
    progress_thread: Mutex<Option<ProgressThread>>,
    /// The time allowed for each of three waits: initialising, flushing the last sends, and finalising.
    timeout: Duration,
}

/// The channels to the thread that initialises MPI, keeps it making progress, and finalises it.
struct ProgressThread {
    /// Stops the thread. It finalises MPI if the value is true.
    stop: Sender<bool>,
    /// Disconnects when the thread ends. Unlike a join, waiting for that can time out.
    ended: Receiver<()>,
}

/// The sends and receives in flight. It is never dropped while MPI may still use its buffers.
struct Requests {
    /// Our duplicate of `MPI_COMM_WORLD`, or `None` once the transport is closed.
    communicator: Option<ffi::MPI_Comm>,
    mailbox: Arc<Mailbox>,
    sends: Vec<ChunkSend>,
    /// Indexed by the source rank.
    receives: Vec<ReceiveQueue>,
}

// SAFETY: MPI was initialised for calls from any thread, and the mutex lets only one make them at a time.
unsafe impl Send for Requests {}

struct ChunkSend {
    request: ffi::MPI_Request,
    /// Keeps the encoded message alive while MPI reads the chunk from it.
    _buffer: Arc<Vec<u8>>,
}

struct ChunkReceive {
    request: ffi::MPI_Request,
    buffer: Vec<u8>,
    is_last: bool,
}

/// What is arriving from one rank.
#[derive(Default)]
struct ReceiveQueue {
    /// The chunks in flight, in the order that they were sent.
    chunks: VecDeque<ChunkReceive>,
    /// The chunks of the next message that are complete.
    partial_message: Vec<u8>,
}

/// MPI between its initialisation and its finalisation.
struct Session {
    /// `None` if the user's program initialised MPI. Dropping a universe finalises MPI, which waits for all ranks.
    /// After a failure they may never come, so it is dropped only at a clean end.
    universe: ManuallyDrop<Option<Universe>>,
    requests: Arc<Mutex<Requests>>,
}

impl MpiTransport {
    /// `MPI_Init` and `MPI_Finalize` cannot be interrupted, and must run on the same thread, so they get their own.
    pub fn start(launcher: &Launcher, mailbox: &Arc<Mailbox>, timeout: Duration) -> Result<Self> {
        let launcher = launcher.clone();
        let mailbox = Arc::clone(mailbox);
        let (init_sender, init_receiver) = channel();
        let (stop, stop_receiver) = channel();
        let (ended_sender, ended) = channel();

        let run = move || {
            match Session::initialize(&launcher, mailbox) {
                Ok(session) => {
                    let _ = init_sender.send(Ok(Arc::clone(&session.requests)));
                    session.run_until_stopped(&stop_receiver, timeout);
                }
                Err(cause) => {
                    let _ = init_sender.send(Err(cause));
                }
            }
            drop(ended_sender);
        };
        let thread = std::thread::Builder::new().name("mpi".to_owned()).spawn(run);
        thread.map_err(|cause| error!(Communication, NAME, "cannot start a thread: {cause}"))?;

        let Ok(requests) = init_receiver.recv_timeout(timeout) else {
            return Err(error!(Communication, NAME, "the ranks did not all start within {timeout:?}"));
        };
        Ok(Self { requests: requests?, progress_thread: Mutex::new(Some(ProgressThread { stop, ended })), timeout })
    }
}

impl Session {
    fn initialize(launcher: &Launcher, mailbox: Arc<Mailbox>) -> Result<Self> {
        ensure!(!environment::is_finalized(), State, NAME, "it has been finalised; a process can join only once");
        let universe = environment::initialize_with_threading(Threading::Serialized).map(|(universe, _)| universe);
        let universe = ManuallyDrop::new(universe);

        // A program that initialised MPI itself may call it while our thread does.
        let needed = if universe.is_some() { Threading::Serialized } else { Threading::Multiple };
        let threading = environment::threading_support();
        ensure!(threading >= needed, Config, NAME, "its threading level is {threading:?}; {needed:?} is needed");

        let world = SimpleCommunicator::world();
        let rank = world.rank() as usize;
        let size = world.size() as usize;
        ensure!(
            rank == launcher.rank() && size == launcher.size(),
            Config,
            NAME,
            "it sees rank {rank} of {size}, but {} started rank {} of {}; use the launcher of the MPI that \
             this was built with",
            launcher.name(),
            launcher.rank(),
            launcher.size()
        );

        let communicator = ManuallyDrop::new(world.duplicate()).as_raw();
        // SAFETY: both handles are valid.
        unsafe { call!(MPI_Comm_set_errhandler(communicator, ffi::RSMPI_ERRORS_RETURN)) }?;
        let receives = (0..size).map(|_| ReceiveQueue::default()).collect();
        let requests = Requests { communicator: Some(communicator), mailbox, sends: Vec::new(), receives };
        Ok(Self { universe, requests: Arc::new(Mutex::new(requests)) })
    }

    /// Keeps MPI making progress until `stop` says whether the job ended cleanly. Only then is MPI finalised.
    fn run_until_stopped(self, stop: &Receiver<bool>, timeout: Duration) {
        let is_clean = loop {
            match stop.recv_timeout(PROGRESS_INTERVAL) {
                Ok(is_clean) => break is_clean,
                Err(RecvTimeoutError::Disconnected) => break false,
                Err(RecvTimeoutError::Timeout) => lock(&self.requests).poll(),
            }
        };

        let mut requests = lock(&self.requests);
        // At a clean end, every rank has sent its exit message, and keeps receiving until it has ours.
        let can_finalize = is_clean && requests.flush_sends(timeout);
        let communicator = requests.communicator.take();
        drop(requests);

        if can_finalize && let Some(mut communicator) = communicator {
            // SAFETY: the handle is ours, and no one uses it again.
            let _ = unsafe { call!(MPI_Comm_free(&mut communicator)) };
            drop(ManuallyDrop::into_inner(self.universe));
        } else {
            // MPI may still use the buffers of the requests.
            std::mem::forget(self.requests);
        }
    }
}

fn is_complete(request: &mut ffi::MPI_Request) -> Result<bool> {
    let mut flag = 0;
    // SAFETY: the request is live, and its buffer is kept with it.
    unsafe { call!(MPI_Test(request, &mut flag, ffi::RSMPI_STATUS_IGNORE)) }?;
    Ok(flag != 0)
}

impl Requests {
    /// Makes progress. An error of MPI counts as a failure of every rank, which ends all waits.
    fn poll(&mut self) {
        if let Err(cause) = self.make_progress() {
            for rank in 0..self.receives.len() {
                self.mailbox.record_exit(rank, &cause.to_string());
            }
        }
    }

    /// Waits for the sends in flight, and returns whether all completed within `timeout`.
    fn flush_sends(&mut self, timeout: Duration) -> bool {
        let start = Instant::now();
        while self.make_progress().is_ok() && !self.sends.is_empty() && start.elapsed() < timeout {
            std::thread::yield_now();
        }
        self.sends.is_empty()
    }

    fn make_progress(&mut self) -> Result<()> {
        let Some(communicator) = self.communicator else { return Ok(()) };
        while self.try_start_receive(communicator)? {}

        for (source, queue) in self.receives.iter_mut().enumerate() {
            while let Some(message) = queue.take_complete_message()? {
                self.mailbox.deliver_encoded(source, message);
            }
        }

        for index in (0..self.sends.len()).rev() {
            if is_complete(&mut self.sends[index].request)? {
                self.sends.swap_remove(index);
            }
        }
        Ok(())
    }

    /// Starts to receive one chunk from any rank, and returns whether there was one waiting.
    fn try_start_receive(&mut self, communicator: ffi::MPI_Comm) -> Result<bool> {
        // SAFETY: zeros are valid for these plain C types, which the calls fill. The buffer has the probed length, and
        // stays untouched beside its request until that completes.
        unsafe {
            let mut found = 0;
            let mut message = zeroed();
            let mut status: ffi::MPI_Status = zeroed();
            call!(MPI_Improbe(
                ffi::RSMPI_ANY_SOURCE,
                ffi::RSMPI_ANY_TAG,
                communicator,
                &mut found,
                &mut message,
                &mut status
            ))?;
            if found == 0 {
                return Ok(false);
            }

            let mut count = 0;
            call!(MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut count))?;
            let mut buffer = vec![0u8; count as usize];
            let mut request = zeroed();
            call!(MPI_Imrecv(buffer.as_mut_ptr().cast(), count, ffi::RSMPI_UINT8_T, &mut message, &mut request))?;

            let chunk = ChunkReceive { request, buffer, is_last: status.MPI_TAG == TAG_LAST_CHUNK };
            self.receives[status.MPI_SOURCE as usize].chunks.push_back(chunk);
        }
        Ok(true)
    }
}

impl ReceiveQueue {
    /// The next encoded message, if all of its chunks have arrived.
    fn take_complete_message(&mut self) -> Result<Option<Vec<u8>>> {
        while let Some(chunk) = self.chunks.front_mut() {
            if !is_complete(&mut chunk.request)? {
                break;
            }
            let mut chunk = self.chunks.pop_front().expect("it was just tested");
            if self.partial_message.is_empty() {
                // Most messages are one chunk, and are never copied.
                self.partial_message = chunk.buffer;
            } else {
                self.partial_message.append(&mut chunk.buffer);
            }
            if chunk.is_last {
                return Ok(Some(std::mem::take(&mut self.partial_message)));
            }
        }
        Ok(None)
    }
}

impl HostTransport for MpiTransport {
    fn send(&self, destinations: &[usize], message: Message) -> Result<()> {
        let buffer = Arc::new(message.encode()?);
        let chunk_count = buffer.len().div_ceil(MAX_CHUNK_BYTES);
        let mut requests = lock(&self.requests);
        let communicator = requests.communicator.ok_or_else(|| error!(Communication, NAME, "it has been closed"))?;
        for &rank in destinations {
            for (index, chunk) in buffer.chunks(MAX_CHUNK_BYTES).enumerate() {
                let start = chunk.as_ptr().cast();
                let count = chunk.len() as c_int;
                let tag = if index + 1 == chunk_count { TAG_LAST_CHUNK } else { TAG_MORE_CHUNKS };
                // SAFETY: the buffer is kept beside the request until that completes.
                unsafe {
                    let mut request = zeroed();
                    call!(MPI_Isend(start, count, ffi::RSMPI_UINT8_T, rank as c_int, tag, communicator, &mut request))?;
                    requests.sends.push(ChunkSend { request, _buffer: Arc::clone(&buffer) });
                }
            }
        }
        Ok(())
    }

    fn poll(&self) {
        lock(&self.requests).poll();
    }

    fn close(&self, is_clean: bool) {
        if let Some(thread) = lock(&self.progress_thread).take() {
            let _ = thread.stop.send(is_clean);
            // The thread gets one timeout to flush its sends, and one to finalise.
            let _ = thread.ended.recv_timeout(2 * self.timeout);
        }
    }
}
