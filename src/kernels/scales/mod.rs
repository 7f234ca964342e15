//! The amax histories of delayed scaling.
//!
//! A history is an f32 vector: the amax that the next casts take their scale from, and then the amaxes of past steps,
//! newest first. Zero means that no amax was recorded.

mod cpu;
mod cuda;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// One tensor's history, and the recipe's rule for it.
pub struct HistoryUpdate {
    /// Absent before the first step.
    pub history: Option<Tensor>,
    /// How many past steps to keep: TE's `amax_history_len`.
    pub length: usize,
    /// Whether the next scale comes from the most recent amax. Otherwise it comes from the largest in the history.
    pub wants_most_recent: bool,
}

/// The histories after a step with these `amaxes`, an f32 scalar for each. An amax of zero leaves its history as it
/// was.
pub fn update(device: &Device, updates: &[HistoryUpdate], amaxes: &[Tensor]) -> Result<Vec<Tensor>> {
    match device.backend() {
        Backend::Cuda(cuda) => cuda::update(cuda, updates, amaxes),
        Backend::Cpu(_) => {
            updates.iter().zip(amaxes).map(|(update, amax)| cpu::update(device, update, amax.host()[0])).collect()
        }
    }
}

/// An f32 vector with the largest of each list of amaxes, which are f32 scalars.
pub fn reduce_amaxes(device: &Device, lists: &[&[Tensor]]) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(_) => cpu::reduce_amaxes(device, lists),
        Backend::Cuda(cuda) => cuda::reduce_amaxes(cuda, lists),
    }
}
