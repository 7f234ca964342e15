//! Checked and counted collectives over any transport.

use std::fmt::{self, Write};
use std::ops::{Add, Range, Sub};
use std::sync::{Arc, Mutex};

use super::{Collective, Communicator, Divided, InFlight, Reduction, split};
use crate::device::{Device, Tuning};
use crate::error::{Result, ensure, error};
use crate::sync::lock;
use crate::tensor::Tensor;

/// One rank's calls of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Count {
    /// Tensors that travel together, such as FP8 codes and their scales, make one call.
    pub calls: u64,
    /// The size of the whole gathered or unscattered tensors.
    pub bytes: u64,
}

/// One rank's collectives in a group. Subtract two readings to count what lies between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// All-gathers.
    pub all_gather: Count,
    /// Reduce-scatters.
    pub reduce_scatter: Count,
    /// All-reduces.
    pub all_reduce: Count,
}

impl Traffic {
    fn zip(self, other: Self, f: fn(u64, u64) -> u64) -> Self {
        let zip = |a: Count, b: Count| Count { calls: f(a.calls, b.calls), bytes: f(a.bytes, b.bytes) };
        Self {
            all_gather: zip(self.all_gather, other.all_gather),
            reduce_scatter: zip(self.reduce_scatter, other.reduce_scatter),
            all_reduce: zip(self.all_reduce, other.all_reduce),
        }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.zip(earlier, u64::saturating_sub)
    }
}

/// The ranks along one axis of a mesh, as one of them sees it. Cloning is cheap. The default is a lone rank.
#[derive(Clone, Default)]
pub struct Group {
    shared: Option<Arc<Shared>>,
    /// The step that calls are made in, so that ranks in different steps cannot mistake each other's calls.
    step: u64,
}

struct Shared {
    axis: String,
    transport: Box<dyn Communicator>,
    traffic: Mutex<Traffic>,
}

/// A collective's result, still on its way.
#[must_use]
pub struct Pending<T>(Box<dyn FnOnce() -> Result<T> + Send>);

impl<T: Send + 'static> Pending<T> {
    /// Blocks until every rank has taken part.
    pub fn wait(self) -> Result<T> {
        (self.0)()
    }

    pub(crate) fn ready(value: T) -> Self {
        Self(Box::new(|| Ok(value)))
    }

    pub(crate) fn map<U>(self, then: impl FnOnce(T) -> Result<U> + Send + 'static) -> Pending<U> {
        Pending(Box::new(|| then(self.wait()?)))
    }
}

impl Group {
    /// The mesh axis called `axis`, reached through `transport`.
    pub fn new(axis: &str, transport: impl Communicator + 'static) -> Result<Self> {
        let (rank, size) = (transport.rank(), transport.size());
        ensure!(rank < size, Config, "Group", "the transport is rank {rank} of {size}");
        let shared = Shared { axis: axis.to_owned(), transport: Box::new(transport), traffic: Mutex::default() };
        Ok(Self { shared: Some(Arc::new(shared)), step: 0 })
    }

    /// The name of the mesh axis.
    pub fn axis(&self) -> &str {
        self.shared.as_ref().map_or("", |shared| &shared.axis)
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> usize {
        self.shared.as_ref().map_or(0, |shared| shared.transport.rank())
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.shared.as_ref().map_or(1, |shared| shared.transport.size())
    }

    /// This rank's [`split`] of `0..length`.
    pub fn shard(&self, length: usize) -> Range<usize> {
        split(length, self.size(), self.rank())
    }

    /// This rank's collectives so far. A group of one makes none.
    pub fn traffic(&self) -> Traffic {
        self.shared.as_ref().map(|shared| *lock(&shared.traffic)).unwrap_or_default()
    }

    /// Joins the ranks' shards along `axis`, which has `length` in all and is divided by [`split`].
    pub fn all_gather(&self, shard: &Tensor, axis: usize, length: usize) -> Result<Pending<Tensor>> {
        Ok(self
            .all_gather_together(vec![Divided { tensor: shard.clone(), axis, lengths: self.lengths(length) }])?
            .map(only))
    }

    /// Sums the ranks' tensors, and gives this rank its [`split`] of `axis`.
    pub fn reduce_scatter(&self, whole: &Tensor, axis: usize) -> Result<Pending<Tensor>> {
        whole.check_float("reduce_scatter", "the tensor", whole.device())?;
        let lengths = self.lengths(whole.shape().size_of("reduce_scatter", axis)?);
        let signature = format!("reduce_scatter {} {} on axis {axis}", whole.dtype(), whole.shape());
        let collective = Collective::ReduceScatter(Divided { tensor: whole.clone(), axis, lengths });
        Ok(self.start(signature, whole.byte_len(), collective)?.map(only))
    }

    /// Combines the ranks' tensors. Every rank gets the same bits.
    pub fn all_reduce(&self, tensor: &Tensor, reduction: Reduction) -> Result<Pending<Tensor>> {
        Ok(self.all_reduce_together(vec![tensor.clone()], reduction)?.map(only))
    }

    /// [`Self::all_reduce`] of several tensors in one call.
    pub fn all_reduce_together(&self, tensors: Vec<Tensor>, reduction: Reduction) -> Result<Pending<Vec<Tensor>>> {
        let mut signature = format!("all_reduce {reduction:?}");
        for tensor in &tensors {
            tensor.check_float("all_reduce", "the tensor", tensor.device())?;
            let _ = write!(signature, " {} {}", tensor.dtype(), tensor.shape());
        }
        self.start(signature, tensors.iter().map(Tensor::byte_len).sum(), Collective::AllReduce(tensors, reduction))
    }

    /// Every rank's `message`, in rank order, through the host channel. All must give the same `label`.
    pub fn exchange(&self, label: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        match self.others() {
            Some(shared) => shared.transport.exchange(&self.signed(label.to_owned()), message),
            None => Ok(vec![message.to_vec()]),
        }
    }

    /// Gives every rank's device the same [`Tuning`]. Where their warm-ups differ, the lowest rank's choice holds.
    pub fn agree_on_tuning(&self, device: &Device) -> Result<()> {
        let mut agreed = Tuning::default();
        for message in self.exchange("the tuning", device.tuning().to_string().as_bytes())?.iter().rev() {
            agreed.0.extend(String::from_utf8_lossy(message).parse::<Tuning>()?.0);
        }
        device.set_tuning(&agreed)
    }

    /// Makes every later call of the other ranks fail with `reason`.
    pub fn abort(&self, reason: &str) {
        if let Some(shared) = &self.shared {
            shared.transport.abort(reason);
        }
    }

    /// Each of `groups` once, in order.
    pub(crate) fn distinct<'a>(groups: impl Iterator<Item = &'a Self>) -> Vec<Self> {
        let mut distinct = Vec::new();
        for group in groups {
            if !distinct.contains(group) {
                distinct.push(group.clone());
            }
        }
        distinct
    }

    /// `outcome`, unless that is fine and another rank's is not. Each group passes on what the earlier ones learnt.
    pub(crate) fn all_agree(groups: &[Self], operation: &str, mut outcome: Result<()>) -> Result<()> {
        for group in groups {
            outcome = group.agree(operation, outcome);
        }
        outcome
    }

    fn agree(&self, operation: &str, local: Result<()>) -> Result<()> {
        let message = local.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let messages = self.exchange(operation, message.as_bytes());
        local?;
        match messages?.iter().enumerate().find(|(_, message)| !message.is_empty()) {
            Some((rank, message)) => {
                Err(error!(Communication, operation, "rank {rank} failed: {}", String::from_utf8_lossy(message)))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn in_step(&self, step: u64) -> Self {
        Self { step, ..self.clone() }
    }

    pub(crate) fn lengths(&self, length: usize) -> Vec<usize> {
        (0..self.size()).map(|rank| split(length, self.size(), rank).len()).collect()
    }

    pub(crate) fn all_gather_together(&self, shards: Vec<Divided>) -> Result<Pending<Vec<Tensor>>> {
        let (mut signature, mut bytes) = ("all_gather".to_owned(), 0);
        for Divided { tensor, axis, lengths } in &shards {
            let (shape, rank, total) = (tensor.shape(), self.rank(), lengths.iter().sum());
            let (found, expected) = (shape.size_of("all_gather", *axis)?, lengths[rank]);
            ensure!(
                found == expected,
                Shape,
                "all_gather",
                "the shape {shape} has {found} on axis {axis}; rank {rank}'s share of {total} is {expected}"
            );
            let whole = shape.with(*axis, total)?;
            bytes += whole.elements() * tensor.dtype().size();
            let _ = write!(signature, " {} {whole} on axis {axis}", tensor.dtype());
        }
        self.start(signature, bytes, Collective::AllGather(shards))
    }

    fn others(&self) -> Option<&Shared> {
        self.shared.as_deref().filter(|shared| shared.transport.size() > 1)
    }

    fn signed(&self, signature: String) -> String {
        if self.step == 0 { signature } else { format!("{signature} in step {}", self.step) }
    }

    fn start(&self, signature: String, bytes: usize, collective: Collective) -> Result<Pending<Vec<Tensor>>> {
        let Some(shared) = self.others() else {
            return Ok(Pending::ready(match collective {
                Collective::AllGather(shards) => shards.into_iter().map(|shard| shard.tensor).collect(),
                Collective::ReduceScatter(whole) => vec![whole.tensor],
                Collective::AllReduce(tensors, _) => tensors,
            }));
        };
        let mut traffic = lock(&shared.traffic);
        let (count, results) = match &collective {
            Collective::AllGather(shards) => (&mut traffic.all_gather, shards.len()),
            Collective::ReduceScatter(_) => (&mut traffic.reduce_scatter, 1),
            Collective::AllReduce(tensors, _) => (&mut traffic.all_reduce, tensors.len()),
        };
        *count = Count { calls: count.calls + 1, bytes: count.bytes + bytes as u64 };
        drop(traffic);
        let in_flight: Box<dyn InFlight> = shared.transport.start(&self.signed(signature), collective)?;
        Ok(Pending(Box::new(move || {
            let tensors = in_flight.wait()?;
            ensure!(
                tensors.len() == results,
                Communication,
                "collective",
                "the transport returned {} tensors for {results}",
                tensors.len()
            );
            Ok(tensors)
        })))
    }
}

fn only(mut tensors: Vec<Tensor>) -> Result<Tensor> {
    Ok(tensors.swap_remove(0))
}

/// Handles on the same ranks are equal, and so are all groups of one.
impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        self.others().map(std::ptr::from_ref) == other.others().map(std::ptr::from_ref)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group({:?}, rank {} of {})", self.axis(), self.rank(), self.size())
    }
}
