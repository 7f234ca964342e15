//! The transport between threads of one process. A rank posts its tensors, and later reads the others' in place.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{Collective, Communicator, Divided, InFlight};
use crate::device::{Device, MAX_THREADS};
use crate::error::{Result, ensure, error};
use crate::kernels::{copy, reduce};
use crate::sync::lock;
use crate::tensor::Tensor;

/// How long a rank polls before it sleeps. Waking a thread takes longer than most waits.
const POLL: Duration = Duration::from_millis(2);

/// A [`Communicator`] between threads. Dropping it tells the other ranks that this one has ended.
pub struct ThreadCommunicator {
    hub: Arc<Hub>,
    rank: usize,
}

struct Hub {
    size: usize,
    timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    calls_made: Vec<u64>,
    /// Why each rank that has gone did so.
    gone: Vec<Option<String>>,
    open: HashMap<u64, Call>,
}

struct Call {
    posts: Vec<Option<Arc<Post>>>,
    /// The ranks that have yet to let go of it.
    holders: usize,
}

struct Post {
    signature: String,
    collective: Option<Collective>,
    message: Vec<u8>,
}

/// One rank's part in one call.
struct Ticket {
    hub: Arc<Hub>,
    rank: usize,
    call: u64,
}

impl ThreadCommunicator {
    /// How long [`super::Mesh::run`] lets a rank wait for one that is alive but makes no call.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

    /// The ends of one group of `ranks` ranks, in rank order.
    pub fn group(ranks: usize, timeout: Duration) -> Result<Vec<Self>> {
        ensure!((1..=MAX_THREADS).contains(&ranks), Config, "threads", "{ranks} ranks; use 1 to {MAX_THREADS}");
        let state = State { calls_made: vec![0; ranks], gone: vec![None; ranks], open: HashMap::new() };
        let hub = Arc::new(Hub { size: ranks, timeout, state: Mutex::new(state), changed: Condvar::new() });
        Ok((0..ranks).map(|rank| Self { hub: Arc::clone(&hub), rank }).collect())
    }

    fn post(&self, signature: &str, collective: Option<Collective>, message: &[u8]) -> Result<Ticket> {
        let (hub, rank) = (&self.hub, self.rank);
        let mut state = lock(&hub.state);
        if let Some(reason) = &state.gone[rank] {
            return Err(error!(Communication, signature, "this rank has left its group: {reason}"));
        }
        let call = state.calls_made[rank];
        state.calls_made[rank] += 1;
        let open = state.open.entry(call).or_insert_with(|| Call { posts: vec![None; hub.size], holders: hub.size });
        open.posts[rank] =
            Some(Arc::new(Post { signature: signature.to_owned(), collective, message: message.to_vec() }));
        hub.changed.notify_all();
        Ok(Ticket { hub: Arc::clone(hub), rank, call })
    }
}

impl Communicator for ThreadCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.hub.size
    }

    fn start(&self, signature: &str, collective: Collective) -> Result<Box<dyn InFlight>> {
        Ok(Box::new(self.post(signature, Some(collective), &[])?))
    }

    fn exchange(&self, signature: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(self.post(signature, None, message)?.all_posts()?.iter().map(|post| post.message.clone()).collect())
    }

    fn abort(&self, reason: &str) {
        lock(&self.hub.state).gone[self.rank].get_or_insert_with(|| reason.to_owned());
        self.hub.changed.notify_all();
    }
}

impl Drop for ThreadCommunicator {
    fn drop(&mut self) {
        self.abort("it has ended");
    }
}

impl Ticket {
    /// Every rank's post, once all are there and agree.
    fn all_posts(&self) -> Result<Vec<Arc<Post>>> {
        let (hub, call, since) = (&*self.hub, self.call, Instant::now());
        let mut state = lock(&hub.state);
        loop {
            let posts = &state.open[&call].posts;
            let mine = posts[self.rank].as_ref().expect("a ticket is made with its post");
            let mut missing = None;
            for (rank, post) in posts.iter().enumerate() {
                match (post, &state.gone[rank]) {
                    (Some(theirs), _) => {
                        let same = theirs.signature == mine.signature
                            && theirs.collective.is_some() == mine.collective.is_some();
                        ensure!(
                            same,
                            Communication,
                            mine.signature,
                            "the ranks disagree: call {call} of rank {rank} is {}",
                            theirs.signature
                        );
                    }
                    (None, Some(reason)) => {
                        return Err(error!(Communication, mine.signature, "rank {rank} will not join: {reason}"));
                    }
                    (None, None) => missing = Some(rank),
                }
            }
            let Some(rank) = missing else { return Ok(posts.iter().flatten().cloned().collect()) };
            let waited = since.elapsed();
            ensure!(
                waited < hub.timeout,
                Communication,
                mine.signature,
                "rank {rank} did not join within {:?}",
                hub.timeout
            );
            state = self.pause(state, waited);
        }
    }

    fn pause<'a>(&'a self, state: MutexGuard<'a, State>, waited: Duration) -> MutexGuard<'a, State> {
        if waited > POLL {
            return self
                .hub
                .changed
                .wait_timeout(state, self.hub.timeout - waited)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        drop(state);
        std::thread::yield_now();
        lock(&self.hub.state)
    }
}

impl Collective {
    fn tensor(&self, index: usize) -> &Tensor {
        match self {
            Self::AllGather(shards) => &shards[index].tensor,
            Self::ReduceScatter(whole) => &whole.tensor,
            Self::AllReduce(tensors, _) => &tensors[index],
        }
    }
}

impl InFlight for Ticket {
    fn wait(self: Box<Self>) -> Result<Vec<Tensor>> {
        let posts = self.all_posts()?;
        let all: Vec<_> = posts.iter().filter_map(|post| post.collective.as_ref()).collect();
        let combine = |index, combine: &dyn Fn(&Device, &[&Tensor]) -> Result<Tensor>| {
            let device = all[self.rank].tensor(index).device();
            let versions =
                all.iter().map(|collective| collective.tensor(index).to_device(device)).collect::<Result<Vec<_>>>()?;
            combine(device, &versions.iter().collect::<Vec<_>>())
        };
        match all[self.rank] {
            Collective::AllGather(shards) => (0..shards.len())
                .map(|index| combine(index, &|device, all| copy::concatenate(device, shards[index].axis, all)))
                .collect(),
            Collective::ReduceScatter(Divided { axis, lengths, .. }) => {
                let start = lengths[..self.rank].iter().sum();
                let part = (*axis, start..start + lengths[self.rank]);
                Ok(vec![combine(0, &|device, all| {
                    reduce::across(device, super::Reduction::Sum, all, Some(part.clone()))
                })?])
            }
            Collective::AllReduce(tensors, reduction) => (0..tensors.len())
                .map(|index| combine(index, &|device, all| reduce::across(device, *reduction, all, None)))
                .collect(),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = lock(&self.hub.state);
        let call = state.open.get_mut(&self.call).expect("a call stays open while it has holders");
        call.holders -= 1;
        if call.holders == 0 {
            state.open.remove(&self.call);
        }
    }
}
