//! What a transport is asked to do, and each collective as pieces sent between ranks.

use std::ops::Range;

use super::Reduction;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::kernels::{copy, reduce};
use crate::tensor::Tensor;

/// A tensor, and how one of its axes is divided among the ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Divided {
    /// This rank's shard for an all-gather, and the whole for a reduce-scatter.
    pub tensor: Tensor,
    /// The divided axis.
    pub axis: usize,
    /// Each rank's length on it.
    pub lengths: Vec<usize>,
}

/// One call. A [`Group`](super::Group) has checked its shapes and types, and that its tensors share a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Collective {
    /// Joins the ranks' shards of each tensor.
    AllGather(Vec<Divided>),
    /// Sums the ranks' tensors, and leaves each rank its shard.
    ReduceScatter(Divided),
    /// Combines the ranks' versions of each tensor. All ranks get the same bits.
    AllReduce(Vec<Tensor>, Reduction),
    /// Gives every rank this rank's version.
    Broadcast(Tensor, usize),
    /// One tensor for each rank, of any shape. The results are the one from each.
    AllToAll(Vec<Tensor>),
}

/// Tensors that pass between pairs of ranks. Between two ranks they keep their order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// Each with the rank that it is for.
    pub sends: Vec<(usize, Tensor)>,
    /// The rank that each result comes from.
    pub sources: Vec<usize>,
    /// Where the tensors are, and where the results go.
    pub device: Device,
}

/// One rank's end of a transport.
///
/// Calls are matched in order. Each comes with a `signature` that describes it. If the signatures differ, or a rank
/// has failed or ended without making the call, every rank must get an error instead of waiting.
pub trait Communicator: Send + Sync {
    /// This rank's number.
    fn rank(&self) -> usize;
    /// The number of ranks.
    fn size(&self) -> usize;
    /// Starts a collective. It may wait until the other ranks have made the call, but not for its result.
    fn start(&self, signature: &str, collective: Collective) -> Result<Box<dyn InFlight>>;
    /// Likewise for a call that only the named ranks take part in.
    fn transfer(&self, signature: &str, transfer: Transfer) -> Result<Box<dyn InFlight>>;
    /// Every rank's `message`, in rank order. It travels between hosts, not devices.
    fn exchange(&self, signature: &str, message: &[u8]) -> Result<Vec<Vec<u8>>>;
    /// A transport among `members`, which rise and include this rank. All ranks call it, and no two lists overlap.
    fn subgroup(&self, members: &[usize]) -> Result<Box<dyn Communicator>>;
    /// Tells the other ranks that this one has failed, and why. It makes no more calls in any group.
    fn abort(&self, reason: &str);
}

/// A call that has started. Dropping it must not hold up the other ranks.
pub trait InFlight: Send {
    /// One result for each tensor of a collective, or for each source of a transfer.
    fn wait(self: Box<Self>) -> Result<Vec<Tensor>>;
}

impl<F: FnOnce() -> Result<Vec<Tensor>> + Send> InFlight for F {
    fn wait(self: Box<Self>) -> Result<Vec<Tensor>> {
        self()
    }
}

impl Divided {
    pub(super) fn range(&self, rank: usize) -> Range<usize> {
        let start = self.lengths[..rank].iter().sum();
        start..start + self.lengths[rank]
    }

    /// Whether each rank's part of the whole is one run of memory.
    pub(super) fn is_contiguous(&self) -> bool {
        self.tensor.shape().around(self.axis).0 == 1
    }

    fn part(&self, rank: usize) -> Result<Tensor> {
        let Self { tensor, axis, .. } = self;
        let range = self.range(rank);
        match self.is_contiguous() {
            true => {
                Ok(tensor.view(range.start * tensor.shape().around(*axis).1, tensor.shape().with(*axis, range.len())?))
            }
            false => copy::narrow(tensor.device(), tensor, *axis, range),
        }
    }
}

/// Makes the result with this index from the ranks' versions.
type Combine<'a> = &'a dyn Fn(usize, &Device, &[&Tensor]) -> Result<Tensor>;

impl Collective {
    /// This rank's, one for each result.
    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::AllGather(shards) => shards.iter().map(|shard| &shard.tensor).collect(),
            Self::ReduceScatter(Divided { tensor, .. }) | Self::Broadcast(tensor, _) => vec![tensor],
            Self::AllReduce(tensors, _) | Self::AllToAll(tensors) => tensors.iter().collect(),
        }
    }

    pub(super) fn device(&self) -> Option<&Device> {
        self.tensors().first().map(|tensor| tensor.device())
    }

    /// Whether every rank needs the same of this one. Ranks that read each other's memory cut out their own parts.
    pub(super) fn is_uniform(&self, in_place: bool) -> bool {
        match self {
            Self::ReduceScatter(_) => in_place,
            other => !matches!(other, Self::AllToAll(_)),
        }
    }

    /// What rank `to` needs of this one, which is `from`.
    pub(super) fn pieces(&self, from: usize, to: usize, in_place: bool) -> Result<Vec<Tensor>> {
        Ok(match self {
            Self::ReduceScatter(whole) if !in_place => vec![whole.part(to)?],
            Self::Broadcast(_, root) if from != *root => Vec::new(),
            Self::AllToAll(tensors) => vec![tensors[to].clone()],
            _ => self.tensors().into_iter().cloned().collect(),
        })
    }

    /// The results, from each rank's [`Self::pieces`] for this one. Sums go in rank order.
    pub(super) fn combine(&self, rank: usize, pieces: Vec<Vec<Tensor>>, in_place: bool) -> Result<Vec<Tensor>> {
        let each = |count: usize, combine: Combine<'_>| {
            ensure!(
                pieces.iter().all(|own| own.len() == count),
                Communication,
                "collective",
                "a rank's tensors are missing"
            );
            let versions = |index| pieces.iter().map(|own| &own[index]).collect::<Vec<&Tensor>>();
            (0..count).map(|index| combine(index, pieces[rank][index].device(), &versions(index))).collect()
        };
        match self {
            Self::AllGather(shards) => {
                each(shards.len(), &|index, device, all| copy::concatenate(device, shards[index].axis, all))
            }
            Self::ReduceScatter(whole) => each(1, &|_, device, all| {
                reduce::across(device, Reduction::Sum, all, in_place.then(|| (whole.axis, whole.range(rank))))
            }),
            Self::AllReduce(tensors, reduction) => {
                each(tensors.len(), &|_, device, all| reduce::across(device, *reduction, all, None))
            }
            Self::Broadcast(..) | Self::AllToAll(_) => Ok(pieces.concat()),
        }
    }
}
