//! Checked and counted collectives over any transport.

use std::fmt::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::letter::FAILED;
use super::{Collective, Communicator, Divided, InFlight, Reduction, Traffic, Transfer, split};
use crate::device::{Device, Tuning};
use crate::error::{Result, ensure, error};
use crate::sync::lock;
use crate::tensor::Tensor;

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

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl Group {
    /// The mesh axis called `axis`, reached through `transport`.
    pub fn new(axis: &str, transport: impl Communicator + 'static) -> Result<Self> {
        Self::boxed(axis, Box::new(transport))
    }

    pub(super) fn boxed(axis: &str, transport: Box<dyn Communicator>) -> Result<Self> {
        let rank = transport.rank();
        let size = transport.size();
        ensure!(rank < size, Config, "Group", "the transport is rank {rank} of {size}");
        let shared = Shared { axis: axis.to_owned(), transport, traffic: Mutex::default() };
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

    /// The tensor of rank `root`. The others pass one of the same shape and type.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Pending<Tensor>> {
        ensure!(root < self.size(), Config, "broadcast", "there is no rank {root}; the group has {}", self.size());
        let signature = format!("broadcast {} {} from rank {root}", tensor.dtype(), tensor.shape());
        Ok(self.start(signature, tensor.byte_len(), Collective::Broadcast(tensor.clone(), root))?.map(only))
    }

    /// Gives each rank its one of `tensors`, and returns the one from each. They may have any shapes and types.
    pub fn all_to_all(&self, tensors: Vec<Tensor>) -> Result<Pending<Vec<Tensor>>> {
        let count = tensors.len();
        let size = self.size();
        ensure!(count == size, Shape, "all_to_all", "there are {count} tensors; pass one for each of {size} ranks");
        self.start("all_to_all".to_owned(), tensors.iter().map(Tensor::byte_len).sum(), Collective::AllToAll(tensors))
    }

    /// Sends a tensor to rank `to`. It may wait until that rank receives, so two that swap tensors use [`Self::transfer`].
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<()> {
        self.transfer(tensor.device(), &[(to, tensor)], &[])?.wait().map(drop)
    }

    /// The next tensor that rank `from` sends to this one. Its shape and type come with it.
    pub fn receive(&self, device: &Device, from: usize) -> Result<Pending<Tensor>> {
        Ok(self.transfer(device, &[], &[from])?.map(only))
    }

    /// Sends each tensor to its rank, and at the same time receives one from each of `sources`.
    pub fn transfer(
        &self,
        device: &Device,
        sends: &[(usize, &Tensor)],
        sources: &[usize],
    ) -> Result<Pending<Vec<Tensor>>> {
        const NAME: &str = "transfer";
        let own = self.rank();
        let size = self.size();
        for &rank in sends.iter().map(|each| &each.0).chain(sources) {
            ensure!(
                rank < size && rank != own,
                Config,
                NAME,
                "rank {own} of {size} names rank {rank}; use another of the group"
            );
        }
        sends.iter().try_for_each(|each| each.1.check_device(NAME, "a tensor", device))?;
        let Some(shared) = self.others() else { return Ok(Pending::ready(Vec::new())) };
        sends.iter().for_each(|each| lock(&shared.traffic).send.add_call(each.1.byte_len()));
        let sends = sends.iter().map(|&(to, tensor)| (to, tensor.clone())).collect();
        let transfer = Transfer { sends, sources: sources.to_vec(), device: device.clone() };
        Ok(counted(shared.transport.transfer(&self.signed(NAME.to_owned()), transfer)?, sources.len()))
    }

    /// The ranks that pass the same `color`, in their order, as the axis called `axis`. All must call it.
    pub fn split(&self, axis: &str, color: u64) -> Result<Self> {
        let Some(shared) = &self.shared else { return Ok(Self::default()) };
        let colors = self.exchange(&format!("a split into {axis:?}"), &color.to_le_bytes())?;
        let members: Vec<_> = (0..colors.len()).filter(|&rank| colors[rank] == color.to_le_bytes()).collect();
        Self::boxed(axis, shared.transport.subgroup(&members)?)
    }

    /// Every rank's `message`, in rank order, through the host channel. All must give the same `label`.
    pub fn exchange(&self, label: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        match self.others() {
            Some(shared) => shared.transport.exchange(&self.signed(label.to_owned()), message),
            None => Ok(vec![message.to_vec()]),
        }
    }

    /// [`Self::exchange`] of plain data.
    pub(crate) fn exchange_values<T: Serialize + DeserializeOwned>(&self, label: &str, own: &T) -> Result<Vec<T>> {
        as_json(label, own, |message| self.exchange(label, message))
    }

    /// Gives every rank's device the same [`Tuning`]. Where their warm-ups differ, the lowest rank's choice holds.
    pub fn agree_on_tuning(&self, device: &Device) -> Result<()> {
        let mut agreed = Tuning::default();
        for message in self.exchange("the tuning", device.tuning().to_string().as_bytes())?.iter().rev() {
            agreed.0.extend(String::from_utf8_lossy(message).parse::<Tuning>()?.0);
        }
        device.set_tuning(&agreed)
    }

    /// Makes the other ranks' later calls fail with `reason`, in this group and in all others of this rank.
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
        let message = local.as_ref().err().map(|cause| format!("{FAILED}{cause}")).unwrap_or_default();
        let messages = self.exchange(operation, message.as_bytes());
        local?;
        match messages?.iter().enumerate().find(|(_, message)| !message.is_empty()) {
            Some((rank, message)) => {
                Err(error!(Communication, operation, "rank {rank} {}", String::from_utf8_lossy(message)))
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
        let mut signature = "all_gather".to_owned();
        let mut bytes = 0;
        for Divided { tensor, axis, lengths } in &shards {
            let shape = tensor.shape();
            let rank = self.rank();
            let total = lengths.iter().sum();
            let found = shape.size_of("all_gather", *axis)?;
            let expected = lengths[rank];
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
        let tensors = collective.tensors();
        tensors.iter().try_for_each(|tensor| tensor.check_device(&signature, "a tensor", tensors[0].device()))?;
        let (Some(shared), results) = (self.others(), tensors.len()) else {
            return Ok(Pending::ready(tensors.into_iter().cloned().collect()));
        };
        lock(&shared.traffic).of_kind(&collective).add_call(bytes);
        Ok(counted(shared.transport.start(&self.signed(signature), collective)?, results))
    }
}

pub(super) fn as_json<T: Serialize + DeserializeOwned>(
    label: &str,
    own: &T,
    exchange: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>>,
) -> Result<Vec<T>> {
    let damaged = |cause| error!(Communication, label, "a message is damaged: {cause}");
    let messages = exchange(&serde_json::to_vec(own).map_err(damaged)?)?;
    messages.iter().map(|message| serde_json::from_slice(message).map_err(damaged)).collect()
}

fn counted(in_flight: Box<dyn InFlight>, results: usize) -> Pending<Vec<Tensor>> {
    Pending(Box::new(move || {
        let tensors = in_flight.wait()?;
        let count = tensors.len();
        ensure!(count == results, Communication, "collective", "the transport returned {count} tensors for {results}");
        Ok(tensors)
    }))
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
