//! Collectives as letters between hosts. Threads, MPI and TCP share this, and so give the same bits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::letter::{Address, Lane, Letter};
use super::mailbox::{Endpoint, Expected};
use super::{Collective, Communicator, Divided, InFlight, Reduction, Transfer, split};
use crate::error::Result;
use crate::kernels::random::Key;
use crate::sync::lock;
use crate::tensor::Tensor;

/// From this size on, an all-reduce sends each rank only its part to sum, and then gathers the parts.
const SCATTER_BYTES: usize = 1 << 16;

pub struct HostCommunicator {
    pub endpoint: Arc<Endpoint>,
    /// Their numbers in the whole job.
    members: Vec<usize>,
    rank: usize,
    channel: u64,
    calls: Mutex<HashMap<Counter, u64>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Counter {
    Collectives,
    Subgroups,
    To(Lane, usize),
    From(Lane, usize),
}

/// What a letter holds: a message, and tensors.
pub type Contents = (Vec<u8>, Vec<Tensor>);

impl HostCommunicator {
    pub fn of_all(endpoint: Endpoint) -> Self {
        let members = (0..endpoint.size).collect();
        let rank = endpoint.rank;
        Self { endpoint: Arc::new(endpoint), members, rank, channel: 0, calls: Mutex::default() }
    }

    /// See [`Communicator::subgroup`]. It takes no letter: each member derives the same channel.
    pub fn among(&self, members: &[usize]) -> Self {
        Self {
            endpoint: Arc::clone(&self.endpoint),
            members: members.iter().map(|&rank| self.members[rank]).collect(),
            rank: members.partition_point(|&rank| rank < self.rank),
            channel: Key(self.channel).with(self.next(Counter::Subgroups)).0,
            calls: Mutex::default(),
        }
    }

    fn next(&self, counter: Counter) -> u64 {
        *lock(&self.calls).entry(counter).and_modify(|calls| *calls += 1).or_default()
    }

    fn address(&self, lane: Lane, counter: Counter) -> Address {
        Address { channel: self.channel, lane, call: self.next(counter) }
    }

    pub fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&rank| rank != self.rank)
    }

    /// Sends each other rank its `contents`, and expects a letter from each. If `is_uniform`, they are made only once.
    pub fn post(
        &self,
        signature: &str,
        is_uniform: bool,
        contents: impl Fn(usize) -> Result<Contents>,
    ) -> Result<Expected> {
        let address = self.address(Lane::Collective, Counter::Collectives);
        let others = self.others().collect::<Vec<_>>();
        let expected = self.expect(signature, others.iter().map(|&rank| (self.members[rank], address)).collect());
        for ranks in others.chunks(if is_uniform { usize::MAX } else { 1 }) {
            let (message, tensors) = contents(ranks[0])?;
            let to = ranks.iter().map(|&rank| self.members[rank]);
            self.endpoint.send(&to.collect::<Vec<_>>(), Letter::new(address, signature, &message, tensors))?;
        }
        Ok(expected)
    }

    /// Sends some ranks a letter in `lane`, and expects one from each of `sources`.
    pub fn post_to(
        &self,
        lane: Lane,
        signature: &str,
        letters: Vec<(usize, Contents)>,
        sources: &[usize],
    ) -> Result<Expected> {
        let keys = sources.iter().map(|&rank| (self.members[rank], self.address(lane, Counter::From(lane, rank))));
        let expected = self.expect(signature, keys.collect());
        for (rank, (message, tensors)) in letters {
            let letter = Letter::new(self.address(lane, Counter::To(lane, rank)), signature, &message, tensors);
            self.endpoint.send(&[self.members[rank]], letter)?;
        }
        Ok(expected)
    }

    fn expect(&self, signature: &str, keys: Vec<(usize, Address)>) -> Expected {
        Expected { endpoint: Arc::clone(&self.endpoint), signature: signature.to_owned(), keys }
    }

    /// It moves twice the tensor's size for each rank, however many there are, and sums in the same order.
    fn sum_in_parts(&self, signature: &str, tensor: Tensor) -> Result<Box<dyn InFlight>> {
        let shape = *tensor.shape();
        let size = self.size();
        let lengths: Vec<_> = (0..size).map(|rank| split(shape.elements(), size, rank).len()).collect();
        let whole = Divided { tensor: tensor.reshape(&[shape.elements()])?, axis: 0, lengths: lengths.clone() };
        let tensor = self.start(signature, Collective::ReduceScatter(whole))?.wait()?.swap_remove(0);
        let gathering = self.start(signature, Collective::AllGather(vec![Divided { tensor, axis: 0, lengths }]))?;
        Ok(Box::new(move || gathering.wait()?.iter().map(|sum| sum.reshape(&shape)).collect()))
    }
}

impl Communicator for HostCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    fn start(&self, signature: &str, collective: Collective) -> Result<Box<dyn InFlight>> {
        let rank = self.rank;
        let is_in_process = self.endpoint.wire.is_in_process();
        if let Collective::AllReduce(tensors, Reduction::Sum) = &collective
            && let [tensor] = &tensors[..]
            && !is_in_process
            && self.size() > 2
            && tensor.byte_len() >= SCATTER_BYTES
        {
            return self.sum_in_parts(signature, tensor.clone());
        }
        let in_place = is_in_process && collective.device().is_some_and(|device| device.card_name().is_none());
        // Ranks on different kinds of device would cut their pieces differently.
        let signature = if is_in_process && !in_place { &format!("{signature} on GPUs") } else { signature };
        let pieces = |to| Ok((Vec::new(), collective.pieces(rank, to, in_place)?));
        let expected = self.post(signature, collective.is_uniform(in_place), pieces)?;
        Ok(Box::new(move || {
            let letters = expected.wait()?;
            let Some(device) = collective.device() else { return Ok(Vec::new()) };
            let mut pieces = letters.into_iter().map(|letter| letter.tensors(device)).collect::<Result<Vec<_>>>()?;
            pieces.insert(rank, collective.pieces(rank, rank, in_place)?);
            collective.combine(rank, pieces, in_place)
        }))
    }

    fn transfer(&self, signature: &str, Transfer { sends, sources, device }: Transfer) -> Result<Box<dyn InFlight>> {
        let letters = sends.into_iter().map(|(to, tensor)| (to, (Vec::new(), vec![tensor]))).collect();
        let expected = self.post_to(Lane::Sent, signature, letters, &sources)?;
        Ok(Box::new(move || {
            Ok(expected.wait()?.iter().map(|letter| letter.tensors(&device)).collect::<Result<Vec<_>>>()?.concat())
        }))
    }

    fn exchange(&self, signature: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let letters = self.post(signature, true, |_| Ok((message.to_vec(), Vec::new())))?.wait()?;
        let mut messages: Vec<_> = letters.into_iter().map(|letter| letter.message).collect();
        messages.insert(self.rank, message.to_vec());
        Ok(messages)
    }

    fn subgroup(&self, members: &[usize]) -> Result<Box<dyn Communicator>> {
        Ok(Box::new(self.among(members)))
    }

    fn abort(&self, reason: &str) {
        self.endpoint.leave(if reason.is_empty() { "it gave no reason" } else { reason });
    }
}
