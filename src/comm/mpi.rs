//! Letters over MPI.
//!
//! Only calls that never block are used, so that every wait has our time limit. The `mpi` crate ties its requests to a
//! scope, which ours outlive, so those go through its raw bindings.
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
use super::letter::Letter;
use super::mailbox::{Mailbox, Wire};
use crate::error::{Result, ensure, error};
use crate::sync::lock;

const NAME: &str = "MPI";
/// Counts are C ints, so a frame goes in pieces.
const PIECE_BYTES: usize = 1 << 30;
const LAST_PIECE: c_int = 1;
/// MPI moves data only inside its calls, so a thread makes one this often while the rank computes.
const PROGRESS: Duration = Duration::from_millis(1);

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        match ffi::$function($($argument),*) {
            0 => Ok(()),
            code => Err(error!(Communication, stringify!($function), "{}", describe(code))),
        }
    };
}

fn describe(code: c_int) -> String {
    // More than `MPI_MAX_ERROR_STRING` is in any implementation.
    let mut text = [0u8; 4096];
    let mut length = 0;
    // SAFETY: both results go to live variables with enough room.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut length) };
    format!("it failed with code {code}: {}", String::from_utf8_lossy(text.get(..length as usize).unwrap_or_default()))
}

pub struct Mpi {
    requests: Arc<Mutex<Requests>>,
    /// The first takes whether to finalise, and the second breaks when their thread ends.
    keeper: Mutex<Option<(Sender<bool>, Receiver<()>)>>,
    /// For each of the start, the last sends and finalising.
    limit: Duration,
}

/// It is never dropped while MPI may still use its buffers.
struct Requests {
    /// Absent once it is closed.
    communicator: Option<ffi::MPI_Comm>,
    mailbox: Arc<Mailbox>,
    sending: Vec<(ffi::MPI_Request, Arc<Vec<u8>>)>,
    /// From each rank.
    receiving: Vec<Incoming>,
}

#[derive(Default)]
struct Incoming {
    /// Those on their way, each with its tag.
    pieces: VecDeque<(ffi::MPI_Request, Vec<u8>, c_int)>,
    /// What has come of the next frame.
    frame: Vec<u8>,
}

// SAFETY: MPI was started for calls from any thread, and the mutex lets one make them at a time.
unsafe impl Send for Requests {}

impl Mpi {
    /// `MPI_Init` and `MPI_Finalize` cannot be interrupted, and need the same thread, so they get one of their own.
    pub fn start(launcher: &Launcher, mailbox: &Arc<Mailbox>, limit: Duration) -> Result<Self> {
        let launcher = launcher.clone();
        let mailbox = Arc::clone(mailbox);
        let (started, start) = channel();
        let (stop, stopped) = channel();
        let (alive, ended) = channel();
        let keep = move || match initialise(&launcher, mailbox) {
            Ok((universe, requests)) => {
                let _ = started.send(Ok(Arc::clone(&requests)));
                keep_moving(universe, requests, &stopped, limit);
                drop(alive);
            }
            Err(cause) => drop(started.send(Err(cause))),
        };
        let thread = std::thread::Builder::new().name("mpi".to_owned()).spawn(keep);
        thread.map_err(|cause| error!(Communication, NAME, "cannot start a thread: {cause}"))?;
        let requests = start
            .recv_timeout(limit)
            .map_err(|_| error!(Communication, NAME, "the ranks did not all start within {limit:?}"));
        Ok(Self { requests: requests??, keeper: Mutex::new(Some((stop, ended))), limit })
    }
}

/// Dropping a universe finalises, which waits for all ranks. After a failure they may never come.
type Started = (ManuallyDrop<Option<Universe>>, Arc<Mutex<Requests>>);

fn initialise(launcher: &Launcher, mailbox: Arc<Mailbox>) -> Result<Started> {
    ensure!(!environment::is_finalized(), State, NAME, "it has been finalised; a process can join only once");
    let universe =
        ManuallyDrop::new(environment::initialize_with_threading(Threading::Serialized).map(|started| started.0));
    let needed = if universe.is_some() { Threading::Serialized } else { Threading::Multiple };
    let threading = environment::threading_support();
    let world = SimpleCommunicator::world();
    ensure!(threading >= needed, Config, NAME, "its threading level is {threading:?}; {needed:?} is needed");
    let rank = world.rank() as usize;
    let size = world.size() as usize;
    ensure!(
        (rank, size) == (launcher.rank(), launcher.size()),
        Config,
        NAME,
        "it sees rank {rank} of {size}, but {} started rank {} of {}; use the launcher of the MPI that this was built with",
        launcher.name(),
        launcher.rank(),
        launcher.size()
    );
    let communicator = ManuallyDrop::new(world.duplicate()).as_raw();
    // SAFETY: both handles are valid.
    unsafe { call!(MPI_Comm_set_errhandler(communicator, ffi::RSMPI_ERRORS_RETURN)) }?;
    let receiving = (0..size).map(|_| Default::default()).collect();
    Ok((
        universe,
        Arc::new(Mutex::new(Requests { communicator: Some(communicator), mailbox, sending: Vec::new(), receiving })),
    ))
}

fn keep_moving(
    universe: ManuallyDrop<Option<Universe>>,
    shared: Arc<Mutex<Requests>>,
    stopped: &Receiver<bool>,
    limit: Duration,
) {
    let is_clean = loop {
        match stopped.recv_timeout(PROGRESS) {
            Err(RecvTimeoutError::Timeout) => lock(&shared).progress(),
            other => break other.unwrap_or(false),
        }
    };
    let mut requests = lock(&shared);
    // Every rank has said farewell, and reads on until it has ours.
    let is_clean = is_clean && requests.flush(limit);
    let communicator = requests.communicator.take();
    drop(requests);
    let Some(mut communicator) = communicator.filter(|_| is_clean) else { return std::mem::forget(shared) };
    // SAFETY: the handle is ours, and no one uses it again.
    let _ = unsafe { call!(MPI_Comm_free(&mut communicator)) };
    drop(ManuallyDrop::into_inner(universe));
}

fn is_complete(request: &mut ffi::MPI_Request) -> Result<bool> {
    let mut flag = 0;
    // SAFETY: the request is live, and its buffer is kept with it.
    unsafe { call!(MPI_Test(request, &mut flag, ffi::RSMPI_STATUS_IGNORE)) }.map(|()| flag != 0)
}

impl Requests {
    fn progress(&mut self) {
        if let Err(cause) = self.advance() {
            (0..self.receiving.len()).for_each(|rank| self.mailbox.deliver(rank, Letter::farewell(&cause.to_string())));
        }
    }

    /// Whether all sends ended within `limit`.
    fn flush(&mut self, limit: Duration) -> bool {
        let since = Instant::now();
        while self.advance().is_ok() && !self.sending.is_empty() && since.elapsed() < limit {
            std::thread::yield_now();
        }
        self.sending.is_empty()
    }

    fn advance(&mut self) -> Result<()> {
        let Some(communicator) = self.communicator else { return Ok(()) };
        while self.start_receiving(communicator)? {}
        for (rank, Incoming { pieces, frame }) in self.receiving.iter_mut().enumerate() {
            while pieces.front_mut().map_or(Ok(false), |piece| is_complete(&mut piece.0))? {
                let (_, mut bytes, tag) = pieces.pop_front().expect("it was just tested");
                if frame.is_empty() {
                    *frame = bytes
                } else {
                    frame.append(&mut bytes)
                }
                if tag == LAST_PIECE {
                    self.mailbox.deliver_frame(rank, std::mem::take(frame));
                }
            }
        }
        for index in (0..self.sending.len()).rev() {
            if is_complete(&mut self.sending[index].0)? {
                self.sending.swap_remove(index);
            }
        }
        Ok(())
    }

    /// Whether a piece was waiting.
    fn start_receiving(&mut self, communicator: ffi::MPI_Comm) -> Result<bool> {
        // SAFETY: zeros are valid for these plain C types, which the calls fill. The buffer has the probed length, and
        // stays untouched beside its request until that completes.
        unsafe {
            let mut found = 0;
            let mut count = 0;
            let mut message = zeroed();
            let mut request = zeroed();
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
            call!(MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut count))?;
            let mut bytes = vec![0u8; count as usize];
            call!(MPI_Imrecv(bytes.as_mut_ptr().cast(), count, ffi::RSMPI_UINT8_T, &mut message, &mut request))?;
            self.receiving[status.MPI_SOURCE as usize].pieces.push_back((request, bytes, status.MPI_TAG));
        }
        Ok(true)
    }
}

impl Wire for Mpi {
    fn send(&self, to: &[usize], letter: Letter) -> Result<()> {
        let frame = Arc::new(letter.encode()?);
        let mut requests = lock(&self.requests);
        let pieces = frame.len().div_ceil(PIECE_BYTES);
        let communicator = requests.communicator.ok_or_else(|| error!(Communication, NAME, "it has been closed"))?;
        for &rank in to {
            for (index, piece) in frame.chunks(PIECE_BYTES).enumerate() {
                let start = piece.as_ptr().cast();
                let count = piece.len() as c_int;
                let tag = c_int::from(index + 1 == pieces);
                // SAFETY: the frame is kept beside the request until that completes.
                unsafe {
                    let mut request = zeroed();
                    call!(MPI_Isend(start, count, ffi::RSMPI_UINT8_T, rank as c_int, tag, communicator, &mut request))?;
                    requests.sending.push((request, Arc::clone(&frame)));
                }
            }
        }
        Ok(())
    }

    fn poll(&self) {
        lock(&self.requests).progress();
    }

    fn close(&self, is_clean: bool) {
        if let Some((stop, ended)) = lock(&self.keeper).take() {
            let _ = (stop.send(is_clean), ended.recv_timeout(2 * self.limit));
        }
    }
}
