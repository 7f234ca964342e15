//! The amax histories on the CPU.

use super::HistoryUpdate;
use crate::device::Device;
use crate::error::Result;
use crate::tensor::{DType, Tensor};

pub fn update(device: &Device, update: &HistoryUpdate, amax: f32) -> Result<Tensor> {
    if amax == 0.0
        && let Some(history) = &update.history
    {
        return Ok(history.clone());
    }
    let mut history = Tensor::zeros(device, &[1 + update.length], DType::F32)?;
    let values = history.host_mut::<f32>()?;
    let past = update.history.as_ref().map_or(&[][..], |old| &old.host::<f32>()[1..]);
    let surviving = &past[..past.len().min(update.length - 1)];
    values[1] = amax;
    values[2..][..surviving.len()].copy_from_slice(surviving);
    values[0] = if update.wants_most_recent { amax } else { surviving.iter().copied().fold(amax, f32::max) };
    Ok(history)
}

pub fn reduce_amaxes(device: &Device, lists: &[&[Tensor]]) -> Result<Tensor> {
    let largest = |list: &&[Tensor]| list.iter().map(|amax| amax.host::<f32>()[0]).fold(0.0, f32::max);
    Tensor::from_slice(device, &[lists.len()], &lists.iter().map(largest).collect::<Vec<_>>())
}
