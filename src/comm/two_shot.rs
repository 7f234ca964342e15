//! An all-reduce as a reduce-scatter and then an all-gather.
//!
//! Each rank moves twice the tensor's size, however many ranks there are. The sum goes in rank order, so its bits are
//! those of an all-reduce in which every rank sends its tensor to all others.

use super::{Collective, Communicator, Divided, InFlight, Reduction, split};
use crate::error::Result;
use crate::tensor::Tensor;

/// Below this size, the second collective's latency costs more than the traffic that it saves.
const MIN_BYTES: usize = 1 << 16;

/// The tensor that `collective` sums, if it is an all-reduce that two shots would speed up.
pub fn suitable_tensor(collective: &Collective, ranks: usize) -> Option<&Tensor> {
    let Collective::AllReduce(tensors, Reduction::Sum) = collective else { return None };
    let [tensor] = &tensors[..] else { return None };
    (ranks > 2 && tensor.byte_len() >= MIN_BYTES).then_some(tensor)
}

pub fn all_reduce(communicator: &dyn Communicator, signature: &str, tensor: &Tensor) -> Result<Box<dyn InFlight>> {
    let shape = *tensor.shape();
    let size = communicator.size();
    let lengths: Vec<_> = (0..size).map(|rank| split(shape.elements(), size, rank).len()).collect();

    let flattened = Divided { tensor: tensor.reshape(&[shape.elements()])?, axis: 0, lengths: lengths.clone() };
    let reduce_scatter = communicator.start_in_rank_order(signature, Collective::ReduceScatter(flattened))?;

    let summed_shard = Divided { tensor: reduce_scatter.wait()?.swap_remove(0), axis: 0, lengths };
    let all_gather = communicator.start(signature, Collective::AllGather(vec![summed_shard]))?;
    Ok(Box::new(move || all_gather.wait()?.iter().map(|sum| sum.reshape(&shape)).collect()))
}
