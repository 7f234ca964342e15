//! Static activation scales, from sample inputs.

use std::sync::Arc;

use super::{Context, Module};
use crate::comm::Group;
use crate::device::Device;
use crate::error::Result;
use crate::fp8::AmaxLog;

/// Runs `work` in high precision, and replaces the history of each linear's input with the largest value that it saw.
///
/// Inference under delayed scaling then casts with those scales, whatever else is in the batch. If `work` fails,
/// nothing changes. All ranks must call it. Parts with a recipe of their own run in high precision too, and grouped
/// linears, such as experts, are left out.
pub fn calibrate<T>(
    device: &Device,
    model: &(impl Module + ?Sized),
    work: impl FnOnce(&Context) -> Result<T>,
) -> Result<T> {
    let log = Arc::<AmaxLog>::default();
    let states = model.scaling_states();
    let result = work(&Context::inference(device, None)?.calibrating(&log))?;
    log.check_reached(|id| states.iter().any(|state| state.id() == id))?;

    // Calibration belongs to no step, and has no data-parallel ranks.
    let attempt = 0;
    let replicas = Group::default();
    log.updates(device, attempt, &replicas, &states)?.commit();
    Ok(result)
}
