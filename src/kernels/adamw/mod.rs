//! One AdamW update, with decoupled weight decay and bias correction.

mod cpu;
mod cuda;
mod loss_scale;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{SliceMut, Tensor};
pub use loss_scale::{LossScaleState, SCALE_RANGE, advance_loss_scale};

/// The hyperparameters of one update.
#[derive(Clone, Copy, Debug)]
pub struct Hyperparameters {
    pub learning_rate: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub epsilon: f32,
    pub weight_decay: f32,
}

/// A parameter's state, which the update changes in place.
#[derive(Clone)]
pub struct Moments {
    /// The first and second moments of the gradient, in f32.
    pub exp_avg: Tensor,
    pub exp_avg_sq: Tensor,
    /// The weights in f32, if the parameter is narrower.
    pub master: Option<Tensor>,
    /// An `I32` scalar: the updates that were not skipped.
    pub step: Tensor,
}

/// Does nothing unless the f32 scalar `grad_norm` is finite. It allocates only if a tensor that it changes is shared.
///
/// The gradient is first multiplied by the f32 scalar `grad_scale`, if there is one.
pub fn update(
    device: &Device,
    hyperparameters: Hyperparameters,
    weights: SliceMut<'_>,
    gradient: &Tensor,
    grad_scale: Option<&Tensor>,
    moments: &mut Moments,
    grad_norm: &Tensor,
) -> Result<()> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::update(cpu, hyperparameters, weights, gradient, grad_scale, moments, grad_norm),
        Backend::Cuda(cuda) => cuda::update(cuda, hyperparameters, weights, gradient, grad_scale, moments, grad_norm),
    }
}
