//! AdamW on the CPU. A task updates one chunk of the weights and of their moments.

use super::{Hyperparameters, LossScaleState, Moments, SCALE_RANGE};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{Floats, dispatch, for_lanes, store, take};
use crate::tensor::{SliceMut, Tensor};

/// The elements of one task.
const CHUNK: usize = 4096;

/// The part of a parameter that one task updates.
struct Chunk<'a> {
    first_element: usize,
    /// The weights, in the parameter's type.
    weight_bytes: &'a mut [u8],
    /// Empty if the parameter is f32.
    master: &'a mut [f32],
    mean: &'a mut [f32],
    variance: &'a mut [f32],
}

pub fn update(
    cpu: Cpu<'_>,
    hyperparameters: Hyperparameters,
    weights: SliceMut<'_>,
    gradient: &Tensor,
    grad_scale: Option<&Tensor>,
    moments: &mut Moments,
    grad_norm: &Tensor,
) -> Result<()> {
    if !grad_norm.host::<f32>()[0].is_finite() {
        return Ok(());
    }
    let updates = &mut moments.step.host_mut::<i32>()?[0];
    *updates = updates.saturating_add(1);
    let Hyperparameters { learning_rate, beta1, beta2, epsilon, weight_decay } = hyperparameters;
    let bias_correction = |beta: f32| 1.0 - f64::from(beta).powi(*updates);
    let step_size = learning_rate / bias_correction(beta1) as f32;
    let std_correction = bias_correction(beta2).sqrt().recip() as f32;
    let decay = 1.0 - learning_rate * weight_decay;
    let grad_scale = grad_scale.map_or(1.0, |scale| scale.host::<f32>()[0]);

    let isa = cpu.isa;
    let dtype = weights.tensor.dtype();
    let elements = weights.elements.len();
    let mut master = match &mut moments.master {
        Some(master) => master.host_mut::<f32>()?,
        None => &mut [],
    };
    let mut mean = moments.exp_avg.host_mut::<f32>()?;
    let mut variance = moments.exp_avg_sq.host_mut::<f32>()?;
    let mut weight_bytes = weights.host_bytes()?;
    let chunks = (0..elements).step_by(CHUNK).map(|first_element| Chunk {
        first_element,
        weight_bytes: take(&mut weight_bytes, CHUNK * dtype.size()),
        master: take(&mut master, CHUNK),
        mean: take(&mut mean, CHUNK),
        variance: take(&mut variance, CHUNK),
    });

    cpu.for_each(2 * elements, chunks, |Chunk { first_element, weight_bytes, master, mean, variance }| {
        let mut buffer = [0.0; CHUNK];
        let gradient = Floats::of(isa, gradient).get(first_element, &mut buffer[..mean.len()]);
        let weights = if master.is_empty() { bytemuck::cast_slice_mut(weight_bytes) } else { &mut *master };
        dispatch!(isa, |s| for_lanes!(s, weights.len(), |at| {
            let g = at.load(gradient) * grad_scale;
            let m = at.load(mean).mul_add(beta1, g * (1.0 - beta1));
            let v = at.load(variance).mul_add(beta2, g * (1.0 - beta2) * g);
            // A mean that no gradient feeds would decay into subnormals, which are slow.
            at.store(mean, m.abs().lt(1e-35).select(0.0, m));
            at.store(variance, v);
            let direction = m / v.sqrt().mul_add(std_correction, epsilon);
            at.store(weights, direction.mul_add(-step_size, at.load(weights) * decay));
        }));
        if !master.is_empty() {
            store(isa, dtype, master, weight_bytes);
        }
    });
    Ok(())
}

pub fn advance_loss_scale(cpu: Cpu<'_>, state: &Tensor, grad_norm: &Tensor, growth_interval: u32) -> Result<Tensor> {
    let old = state.host::<LossScaleState>()[0];
    let is_good = grad_norm.host::<f32>()[0].is_finite();
    let is_dynamic = growth_interval > 0;
    let should_grow = is_good && old.good_updates + 1.0 >= growth_interval as f32;
    let factor = if is_dynamic && !is_good {
        0.5
    } else if is_dynamic && should_grow {
        2.0
    } else {
        1.0
    };
    let next = LossScaleState {
        good_updates: if is_good && !should_grow { old.good_updates + 1.0 } else { 0.0 },
        skipped: old.skipped + f32::from(!is_good),
        was_skipped: (!is_good).into(),
        is_dynamic: is_dynamic.into(),
        ..LossScaleState::new((old.scale * factor).clamp(*SCALE_RANGE.start(), *SCALE_RANGE.end()))
    };
    next.to_tensor(cpu.device)
}
