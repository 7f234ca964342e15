//! Collectives through NCCL. The hosts first compare each call, since NCCL would hang on one that differs.
//!
//! Threads also wait for each other after a launch. They share the driver's locks, so one that went on to allocate or to
//! load a kernel could wait for its collective while it keeps another from launching the other half.

use super::group::as_json;
use super::host::{Contents, HostCommunicator};
use super::letter::{Lane, Letter, Outline};
use super::{Collective, Communicator, Divided, InFlight, Reduction, Transfer};
use crate::device::nccl::{self, Call, Clique, Span};
use crate::device::{Backend, Device};
use crate::error::{Result, error};
use crate::kernels::copy;
use crate::tensor::{DType, Tensor};

const NAME: &str = "NCCL";

pub struct NcclCommunicator {
    host: HostCommunicator,
    device: Device,
    clique: Clique,
}

/// Why NCCL cannot connect these ranks. All must call it, and get the same answer.
pub fn obstacle(host: &HostCommunicator, device: &Device) -> Result<Option<String>> {
    let gpu = match device.backend() {
        Backend::Cpu(_) => Err(format!("it needs GPUs, but the device is {device}")),
        Backend::Cuda(cuda) => nccl::check_library().and_then(|()| cuda.gpu.uuid()).map_err(|cause| cause.to_string()),
    };
    let gpus = as_json("the GPUs", &gpu, |message| host.exchange("the GPUs", message))?;
    let gpus: Vec<[u8; 16]> = match gpus.into_iter().collect() {
        Ok(gpus) => gpus,
        Err(cause) => return Ok(Some(cause)),
    };
    let twin = |rank: usize| Some((gpus[..rank].iter().position(|gpu| *gpu == gpus[rank])?, rank));
    Ok((0..gpus.len()).find_map(twin).map(|(first, second)| format!("ranks {first} and {second} share a GPU")))
}

pub(super) fn bytes(tensor: &Tensor) -> Span {
    Span { address: tensor.address(), count: tensor.byte_len(), data_type: nccl::UINT8 }
}

pub(super) fn floats(tensor: &Tensor) -> Span {
    let data_type = match tensor.dtype() {
        DType::BF16 => nccl::BFLOAT16,
        DType::F16 => nccl::FLOAT16,
        _ => nccl::FLOAT32,
    };
    Span { address: tensor.address(), count: tensor.shape().elements(), data_type }
}

fn is_even(divided: &Divided) -> bool {
    divided.lengths.iter().all(|&length| length == divided.lengths[0])
}

fn outlines(tensors: &[Tensor]) -> Contents {
    (serde_json::to_vec(&tensors.iter().map(Outline::of).collect::<Vec<_>>()).expect("it is plain data"), Vec::new())
}

impl NcclCommunicator {
    /// All members must call it. A lone rank needs no NCCL.
    pub fn over(host: HostCommunicator, device: &Device) -> Result<Box<dyn Communicator>> {
        let (Backend::Cuda(cuda), 2..) = (device.backend(), host.size()) else { return Ok(Box::new(host)) };
        let own = if host.rank() == 0 { nccl::unique_id() } else { Ok(Vec::new()) };
        let id = host.exchange("NCCL's id", own.as_deref().unwrap_or_default())?.swap_remove(0);
        let endpoint = host.endpoint.clone();
        let place = [host.rank(), host.size()];
        let clique = own
            .and_then(|_| Clique::new(cuda.gpu, &id, place, endpoint.timeout, Box::new(move || endpoint.failure())))?;
        Ok(Box::new(Self { host, device: device.clone(), clique }))
    }

    /// The tensors that `calls` read and write are in `used`, and stay out of the pool until the calls are ordered
    /// before all later work. `meet` waits for the other ranks of the calls.
    fn enqueue(
        &self,
        calls: &[Call],
        used: Vec<Tensor>,
        meet: impl FnOnce() -> Result<()>,
        finish: impl FnOnce() -> Result<Vec<Tensor>> + Send + 'static,
    ) -> Result<Box<dyn InFlight>> {
        let completion = self.clique.enqueue(calls, Box::new(used))?;
        if self.host.endpoint.wire.is_in_process() {
            meet()?;
        }
        Ok(Box::new(move || completion.join().and_then(|()| finish())))
    }

    fn meet_all(&self, signature: &str) -> Result<()> {
        self.host.exchange(signature, &[]).map(drop)
    }

    /// NCCL's own collective, if it has one for this. Its maximum would drop a NaN.
    fn plan(&self, collective: &Collective) -> Result<Option<Vec<(Call, Tensor)>>> {
        let size = self.size();
        let empty = |like: &Tensor, shape: &[usize]| Tensor::empty(&self.device, shape, like.dtype());
        let calls: Result<_> = match collective {
            Collective::AllGather(shards) if shards.iter().all(is_even) => shards
                .iter()
                .map(|Divided { tensor, .. }| {
                    let all = empty(tensor, &[size, tensor.shape().elements()])?;
                    Ok((Call::AllGather(bytes(tensor), all.address()), all))
                })
                .collect(),
            Collective::ReduceScatter(whole @ Divided { tensor, axis, lengths })
                if is_even(whole) && whole.is_contiguous() =>
            {
                let part = empty(tensor, &tensor.shape().with(*axis, lengths[0])?)?;
                Ok(vec![(Call::ReduceScatter(tensor.address(), floats(&part)), part)])
            }
            Collective::AllReduce(tensors, Reduction::Sum) => tensors
                .iter()
                .map(|tensor| {
                    empty(tensor, tensor.shape()).map(|sum| (Call::AllReduce(tensor.address(), floats(&sum)), sum))
                })
                .collect(),
            Collective::Broadcast(tensor, root) => empty(tensor, tensor.shape())
                .map(|copy| vec![(Call::Broadcast(tensor.address(), bytes(&copy), *root), copy)]),
            _ => return Ok(None),
        };
        calls.map(Some)
    }

    /// Room for the tensors that `letter` outlines.
    fn room_for(&self, letter: &Letter) -> Result<Vec<Tensor>> {
        let damaged = || error!(Communication, letter.signature, "a rank's message is damaged");
        let outlines: Vec<Outline> = serde_json::from_slice(&letter.message).map_err(|_| damaged())?;
        let room = |outline: &Outline| {
            outline.read().ok_or_else(damaged).and_then(|(dtype, shape)| Tensor::empty(&self.device, &shape, dtype))
        };
        outlines.iter().map(room).collect()
    }

    fn send_and_receive(
        &self,
        [sends, receives]: [Vec<(usize, Tensor)>; 2],
        meet: impl FnOnce() -> Result<()>,
        finish: impl FnOnce() -> Result<Vec<Tensor>> + Send + 'static,
    ) -> Result<Box<dyn InFlight>> {
        let calls = sends.iter().map(|(to, tensor)| Call::Send(bytes(tensor), *to));
        let calls: Vec<_> =
            calls.chain(receives.iter().map(|(from, tensor)| Call::Receive(bytes(tensor), *from))).collect();
        self.enqueue(&calls, sends.into_iter().chain(receives).map(|each| each.1).collect(), meet, finish)
    }

    fn start_in_pieces(&self, signature: &str, collective: Collective) -> Result<Box<dyn InFlight>> {
        let rank = self.rank();
        let own = (0..self.size()).map(|to| collective.pieces(rank, to, false)).collect::<Result<Vec<_>>>()?;
        let letters = self.host.post(signature, false, |to| Ok(outlines(&own[to])))?.wait()?;
        let mut pieces = letters.iter().map(|letter| self.room_for(letter)).collect::<Result<Vec<_>>>()?;
        pieces.insert(rank, own[rank].clone());
        let of_others = |all: &Vec<Vec<Tensor>>| {
            self.host.others().flat_map(|other| all[other].iter().map(move |tensor| (other, tensor.clone()))).collect()
        };
        self.send_and_receive(
            [&own, &pieces].map(of_others),
            || self.meet_all(signature),
            move || collective.combine(rank, pieces, false),
        )
    }
}

/// NCCL puts the shards one after another, which is their place only if no axis comes before theirs.
fn rearranged(all: &Tensor, shard: &Divided) -> Result<Tensor> {
    let shape = *shard.tensor.shape();
    let ranks = shard.lengths.len();
    if shard.is_contiguous() {
        return all.reshape(&shape.with(shard.axis, ranks * shape[shard.axis])?);
    }
    let shards: Vec<_> = (0..ranks).map(|rank| all.view(rank * shape.elements(), shape)).collect();
    copy::concatenate(all.device(), shard.axis, &shards.iter().collect::<Vec<_>>())
}

impl Communicator for NcclCommunicator {
    fn rank(&self) -> usize {
        self.host.rank()
    }

    fn size(&self) -> usize {
        self.host.size()
    }

    fn start(&self, signature: &str, collective: Collective) -> Result<Box<dyn InFlight>> {
        if collective.device() != Some(&self.device) {
            return self.host.start(signature, collective);
        }
        let signature = format!("{signature} over {NAME}");
        let Some(plan) = self.plan(&collective)? else { return self.start_in_pieces(&signature, collective) };
        self.meet_all(&signature)?;
        let (calls, results): (Vec<_>, Vec<_>) = plan.into_iter().unzip();
        let used = collective.tensors().into_iter().chain(&results).cloned().collect();
        let meet = || self.meet_all(&signature);
        self.enqueue(&calls, used, meet, move || match &collective {
            Collective::AllGather(shards) => {
                results.iter().zip(shards).map(|(all, shard)| rearranged(all, shard)).collect()
            }
            _ => Ok(results),
        })
    }

    fn transfer(&self, signature: &str, transfer: Transfer) -> Result<Box<dyn InFlight>> {
        if transfer.device != self.device {
            return self.host.transfer(signature, transfer);
        }
        let Transfer { sends, sources, .. } = transfer;
        let signature = format!("{signature} over {NAME}");
        let targets: Vec<_> = sends.iter().map(|each| each.0).collect();
        let empty = |ranks: &[usize]| ranks.iter().map(|&rank| (rank, Contents::default())).collect();
        let greet = |to_targets| {
            let of_sources = self.host.post_to(Lane::Sent, &signature, to_targets, &sources)?;
            let of_targets = self.host.post_to(Lane::Ready, &signature, empty(&sources), &targets)?;
            of_sources.wait().and_then(|letters| of_targets.wait().map(|_| letters))
        };
        let announced =
            greet(sends.iter().map(|(to, tensor)| (*to, outlines(std::slice::from_ref(tensor)))).collect())?;
        let results = announced.iter().map(|letter| self.room_for(letter)).collect::<Result<Vec<_>>>()?.concat();
        let receives = sources.iter().copied().zip(results.clone()).collect();
        self.send_and_receive([sends, receives], || greet(empty(&targets)).map(drop), || Ok(results))
    }

    fn exchange(&self, signature: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.host.exchange(signature, message)
    }

    fn subgroup(&self, members: &[usize]) -> Result<Box<dyn Communicator>> {
        Self::over(self.host.among(members), &self.device)
    }

    fn abort(&self, reason: &str) {
        self.host.abort(reason);
    }
}
