//! The loss scale and the count of skipped updates, which stay on the device.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};

use super::{cpu, cuda};
use crate::device::{Backend, Device};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Shape, Tensor};

/// From 2⁻²⁴ to 2²⁴.
pub const SCALE_RANGE: RangeInclusive<f32> = 1.0 / 16_777_216.0..=16_777_216.0;
const FIELDS: usize = size_of::<LossScaleState>() / size_of::<f32>();

/// The state of dynamic loss scaling, as the elements of an f32 vector. Checkpoints store it as it is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LossScaleState {
    pub scale: f32,
    /// The reciprocal of the scale, which unscales gradients.
    pub inverse: f32,
    /// The updates in a row with finite gradients since the scale last changed.
    pub good_updates: f32,
    /// How many updates were skipped in all.
    pub skipped: f32,
    /// One if the last update was skipped, and otherwise zero.
    pub was_skipped: f32,
    /// One if an update has run with loss scaling.
    pub is_dynamic: f32,
}

impl LossScaleState {
    pub fn new(scale: f32) -> Self {
        Self { scale, inverse: scale.recip(), ..Self::zeroed() }
    }

    pub fn to_tensor(self, device: &Device) -> Result<Tensor> {
        Tensor::from_slice::<f32>(device, &[FIELDS], bytemuck::cast_slice(&[self]))
    }

    /// Copies the state to the host, and checks it.
    pub fn read(operation: &str, tensor: &Tensor) -> Result<Self> {
        tensor.check(operation, "the loss scale's state", tensor.device(), &[FIELDS], DType::F32)?;
        let state: Self = bytemuck::pod_read_unaligned(&tensor.read()?);
        ensure!(SCALE_RANGE.contains(&state.scale), Data, operation, "the loss scale is {}", state.scale);
        Ok(Self { inverse: state.scale.recip(), ..state })
    }

    /// A view of the scale, as a scalar on the device.
    pub fn scale_view(tensor: &Tensor) -> Tensor {
        tensor.view(0, Shape::SCALAR)
    }

    /// A view of the scale's reciprocal.
    pub fn inverse_view(tensor: &Tensor) -> Tensor {
        tensor.view(1, Shape::SCALAR)
    }
}

/// The state after an update whose gradients had the norm `grad_norm`.
///
/// The scale halves if that is not finite, and doubles after `growth_interval` good updates in a row. With an interval
/// of zero it never changes.
pub fn advance_loss_scale(state: &Tensor, grad_norm: &Tensor, growth_interval: u32) -> Result<Tensor> {
    match state.device().backend() {
        Backend::Cpu(cpu) => cpu::advance_loss_scale(cpu, state, grad_norm, growth_interval),
        Backend::Cuda(cuda) => cuda::advance_loss_scale(cuda, state, grad_norm, growth_interval),
    }
}
