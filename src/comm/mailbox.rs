//! The letters that have come for a process's ranks, whatever carries them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::letter::{Address, FAILED, Lane, Letter};
use crate::error::{Result, ensure, error};
use crate::sync::lock;

/// How long a rank polls before it sleeps. Waking a thread takes longer than most waits.
const POLL: Duration = Duration::from_millis(2);
/// After a failure, how long a process stays so that the others learn the cause.
const LINGER: Duration = Duration::from_secs(1);

/// Carries letters to other ranks' mailboxes, in order, and without waiting for those ranks to ask.
pub trait Wire: Send + Sync {
    /// A rank that cannot be reached is reported to the mailbox, not here.
    fn send(&self, to: &[usize], letter: Letter) -> Result<()>;

    /// Whether the ranks are threads, which pass tensors without a copy.
    fn is_in_process(&self) -> bool {
        false
    }

    /// Looks for letters now, if they do not come by themselves.
    fn poll(&self) {}

    /// `is_clean` if every rank has ended well.
    fn close(&self, _is_clean: bool) {}
}

/// The threads of one process share one, each with its own slot. A lone process's rank has slot 0.
#[derive(Default)]
pub struct Mailbox {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By slot, and then by sender and address.
    letters: HashMap<(usize, (usize, Address)), Letter>,
    /// Letters that no one will ask for.
    unwanted: HashSet<(usize, (usize, Address))>,
    /// The ranks that have left, each with why it failed. That is empty if it did not.
    gone: BTreeMap<usize, String>,
}

impl State {
    fn failure(&self) -> Option<String> {
        self.gone.iter().find(|each| !each.1.is_empty()).map(|(rank, reason)| format!("rank {rank} failed: {reason}"))
    }
}

impl Mailbox {
    pub fn deliver(&self, from: usize, letter: Letter) {
        self.deliver_to(&[0], from, letter);
    }

    pub fn deliver_to(&self, slots: &[usize], from: usize, letter: Letter) {
        let mut state = lock(&self.state);
        let key = (from, letter.address);
        if letter.address.lane == Lane::Farewell {
            state.gone.entry(from).or_insert(letter.signature);
        } else {
            for (&slot, copy) in slots.iter().zip(std::iter::repeat_n(letter, slots.len())) {
                if !state.unwanted.remove(&(slot, key)) {
                    state.letters.insert((slot, key), copy);
                }
            }
        }
        self.changed.notify_all();
    }

    pub fn deliver_frame(&self, from: usize, frame: Vec<u8>) {
        self.deliver(from, Letter::decode(frame).unwrap_or_else(|| Letter::farewell("it sent a damaged message")));
    }
}

/// One rank among all of a job. Its groups share it.
pub struct Endpoint {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub mailbox: Arc<Mailbox>,
    pub wire: Box<dyn Wire>,
}

/// Letters that a call waits for. Those that it never takes are thrown away.
pub struct Expected {
    pub endpoint: Arc<Endpoint>,
    pub signature: String,
    pub keys: Vec<(usize, Address)>,
}

impl Endpoint {
    pub fn send(&self, to: &[usize], letter: Letter) -> Result<()> {
        let left = lock(&self.mailbox.state).gone.get(&self.rank).cloned();
        ensure!(
            left.is_none(),
            Communication,
            letter.signature,
            "this rank has left: {}",
            explain(&left.unwrap_or_default())
        );
        if to.is_empty() { Ok(()) } else { self.wire.send(to, letter) }
    }

    fn slot(&self) -> usize {
        if self.wire.is_in_process() { self.rank } else { 0 }
    }

    /// The first rank that is known to have failed, and why.
    pub fn failure(&self) -> Option<String> {
        lock(&self.mailbox.state).failure()
    }

    /// Only the first call counts.
    pub fn leave(&self, failure: &str) {
        let others: Vec<_> = (0..self.size).filter(|&rank| rank != self.rank).collect();
        // It fails only if this rank has left already.
        let _ = self.send(&others, Letter::farewell(failure));
        self.mailbox.deliver(self.rank, Letter::farewell(failure));
    }

    /// A process waits for the others, since ending early could take its last letters with it.
    pub fn close(&self) {
        self.leave("");
        if self.wire.is_in_process() {
            return;
        }
        self.wait(self.timeout, |state| state.gone.len() == self.size || state.failure().is_some());
        let all_left = self.wait(LINGER, |state| state.gone.len() == self.size);
        self.wire.close(all_left && self.failure().is_none());
    }

    /// Whether `is_done` held within `limit`.
    fn wait(&self, limit: Duration, mut is_done: impl FnMut(&mut State) -> bool) -> bool {
        let since = Instant::now();
        loop {
            let mut state = lock(&self.mailbox.state);
            let waited = since.elapsed();
            let done = is_done(&mut state);
            if done || waited >= limit {
                return done;
            }
            if waited > POLL {
                drop(self.mailbox.changed.wait_timeout(state, limit - waited).unwrap_or_else(PoisonError::into_inner));
            } else {
                drop(state);
                self.wire.poll();
                std::thread::yield_now();
            }
        }
    }
}

fn explain(failure: &str) -> &str {
    if failure.is_empty() { "it has ended" } else { failure }
}

impl Expected {
    /// The letters in the order of their keys, once all are there and agree with this call.
    pub fn wait(mut self) -> Result<Vec<Letter>> {
        let Self { endpoint, signature, keys } = &mut self;
        let mut failure = None;
        let mut letters = vec![None; keys.len()];
        endpoint.wait(endpoint.timeout, |state| {
            for (key @ (rank, address), slot) in keys.iter().zip(&mut letters).filter(|each| each.1.is_none()) {
                *slot = state.letters.remove(&(endpoint.slot(), *key));
                let own = match (&slot, state.gone.get(rank)) {
                    (Some(theirs), _)
                        if theirs.signature != *signature && theirs.message.starts_with(FAILED.as_bytes()) =>
                    {
                        Some(format!("rank {rank} {}", String::from_utf8_lossy(&theirs.message)))
                    }
                    (Some(theirs), _) if theirs.signature != *signature => Some(format!(
                        "the ranks disagree: call {} of rank {rank} is {}",
                        address.call, theirs.signature
                    )),
                    (None, Some(reason)) => Some(format!("rank {rank} will not join: {}", explain(reason))),
                    _ => None,
                };
                failure = failure.take().or(own);
            }
            failure.is_some() || letters.iter().all(Option::is_some)
        });
        let mut has_come = letters.iter().map(Option::is_some);
        keys.retain(|_| has_come.next() == Some(false));
        let late = keys.first().map(|(rank, _)| format!("rank {rank} did not join within {:?}", endpoint.timeout));
        match failure.or(late) {
            Some(cause) => Err(error!(Communication, signature, "{cause}")),
            None => Ok(letters.into_iter().flatten().collect()),
        }
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        let mut state = lock(&self.endpoint.mailbox.state);
        for key in self.keys.iter().map(|&key| (self.endpoint.slot(), key)) {
            if state.letters.remove(&key).is_none() {
                state.unwanted.insert(key);
            }
        }
    }
}
