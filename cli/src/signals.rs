//! Turns SIGTERM, SIGINT and SIGUSR1 into a request to stop, which all ranks then follow at the same point.

use std::ffi::c_int;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use ottava::prelude::Mesh;
use signal_hook::{consts, flag, low_level};

use crate::output::log;

const STOP_SIGNALS: &[c_int] = &[
    consts::SIGTERM,
    consts::SIGINT,
    #[cfg(unix)]
    consts::SIGUSR1,
];
/// No signal has this number.
const NO_SIGNAL: u8 = 0;
/// A shell reports a process that a signal has ended by this plus the signal's number.
const EXIT_SIGNAL_BASE: u8 = 128;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A SIGINT this soon after the first signal is a repeat, as when a terminal and a launcher both pass on one Ctrl-C.
const REPEAT_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Signal {
    number: u8,
}

impl Signal {
    fn from_number(number: u8) -> Option<Self> {
        (number != NO_SIGNAL).then_some(Self { number })
    }

    /// The status that scripts would see if the signal had not been caught.
    pub fn exit_status(self) -> u8 {
        EXIT_SIGNAL_BASE.saturating_add(self.number)
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(low_level::signal_name(self.number.into()).unwrap_or("a signal"))
    }
}

/// The signals that have arrived.
#[derive(Default)]
struct Received {
    /// The handlers write each signal's number here.
    latest_number: Arc<AtomicUsize>,
    first_seen: OnceLock<Signal>,
}

impl Received {
    /// The first signal that anyone has seen, so that later ones do not change the exit status.
    fn signal(&self) -> Option<Signal> {
        let latest = Signal::from_number(self.latest_number.load(Ordering::SeqCst) as u8)?;
        Some(*self.first_seen.get_or_init(|| latest))
    }
}

/// The default catches nothing, so that a signal ends the process at once.
#[derive(Default)]
pub struct StopSignals {
    /// Present if signals are caught.
    received: Option<Arc<Received>>,
    /// Set by any signal.
    has_received: Arc<AtomicBool>,
}

impl StopSignals {
    /// Catches the signals from now on. Further ones change nothing, except that a later SIGINT ends the process.
    ///
    /// `reaction` tells the user what the command does before it stops.
    pub fn catch(reaction: &'static str) -> Result<Self> {
        let received = Arc::new(Received::default());
        let is_sigint_fatal = Arc::new(AtomicBool::new(false));
        let has_received = Arc::default();
        for &signal in STOP_SIGNALS {
            flag::register_usize(signal, Arc::clone(&received.latest_number), signal as usize)
                .context("cannot catch signals")?;
            flag::register(signal, Arc::clone(&has_received)).context("cannot catch signals")?;
        }
        flag::register_conditional_default(consts::SIGINT, Arc::clone(&is_sigint_fatal))?;

        let watched = Arc::clone(&received);
        let watcher = thread::Builder::new()
            .name("signals".to_owned())
            .spawn(move || watch(&watched, &is_sigint_fatal, reaction));
        watcher.context("cannot start a thread to watch for signals")?;
        Ok(Self { received: Some(received), has_received })
    }

    /// A flag that any signal sets, for work that the library does in one call.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.has_received)
    }

    /// The signal that this process has received, if any.
    pub fn received(&self) -> Option<Signal> {
        self.received.as_ref()?.signal()
    }

    /// The signal that any rank's process has received so far. All ranks must call it, and get the same answer.
    ///
    /// Only the hosts take part, so a GPU is not waited for.
    pub fn received_by_any(&self, mesh: &Mesh) -> Result<Option<Signal>> {
        let Some(received) = &self.received else { return Ok(None) };
        let number = received.signal().map_or(NO_SIGNAL, |signal| signal.number);
        let numbers = mesh.exchange("the signals received", &[number])?;
        Ok(numbers.into_iter().flatten().find_map(Signal::from_number))
    }
}

/// Does what a signal's handler may not: it tells the user of the first signal, and waits before SIGINT becomes fatal.
fn watch(received: &Received, is_sigint_fatal: &AtomicBool, reaction: &str) {
    let signal = loop {
        match received.signal() {
            Some(signal) => break signal,
            None => thread::sleep(POLL_INTERVAL),
        }
    };
    thread::sleep(REPEAT_TIME);
    is_sigint_fatal.store(true, Ordering::SeqCst);
    log(format_args!("Got {signal}: {reaction}. Ctrl-C ends the run at once"));
}
