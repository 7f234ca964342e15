//! Launches `cuda/adamw.cu`.

use super::{Hyperparameters, Moments, SCALE_RANGE};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::kernel_argument;
use crate::tensor::{DType, SliceMut, Tensor};

kernel_argument! {
    struct CountUpdate {
        updates: Array,
        grad_norm: Array,
    }

    struct AdamWUpdate {
        weights: Array,
        master: Array,
        gradient: Array,
        mean: Array,
        variance: Array,
        updates: Array,
        grad_norm: Array,
        grad_scale: Array,
        elements: usize,
        learning_rate: f32,
        beta1: f32,
        beta2: f32,
        epsilon: f32,
        weight_decay: f32,
    }

    struct AdvanceLossScale {
        state: Array,
        next_state: Array,
        grad_norm: Array,
        growth_interval: f32,
        min_scale: f32,
        max_scale: f32,
    }
}

pub fn update(
    cuda: Cuda<'_>,
    hyperparameters: Hyperparameters,
    weights: SliceMut<'_>,
    gradient: &Tensor,
    grad_scale: Option<&Tensor>,
    moments: &mut Moments,
    grad_norm: &Tensor,
) -> Result<()> {
    moments.exp_avg.make_unique()?;
    moments.exp_avg_sq.make_unique()?;
    moments.step.make_unique()?;
    if let Some(master) = &mut moments.master {
        master.make_unique()?;
    }
    let elements = weights.elements.len();
    let weights = weights.writable()?;

    // A launch of its own, since every block of the update reads the count.
    let count = CountUpdate { updates: Array::from(&moments.step), grad_norm: grad_norm.into() };
    cuda.launch(Launch::one_thread("adamw", "count_update"), &count)?;

    let Hyperparameters { beta1, beta2, .. } = hyperparameters;
    let update = AdamWUpdate {
        weights: Array::from(&weights),
        master: moments.master.as_ref().into(),
        gradient: gradient.into(),
        mean: Array::from(&moments.exp_avg),
        variance: Array::from(&moments.exp_avg_sq),
        updates: Array::from(&moments.step),
        grad_norm: grad_norm.into(),
        grad_scale: grad_scale.into(),
        elements,
        learning_rate: hyperparameters.learning_rate,
        beta1,
        beta2,
        epsilon: hyperparameters.epsilon,
        weight_decay: hyperparameters.weight_decay,
    };
    cuda.launch(Launch::grid_stride("adamw", "update", elements.div_ceil(4)), &update)
}

pub fn advance_loss_scale(cuda: Cuda<'_>, state: &Tensor, grad_norm: &Tensor, growth_interval: u32) -> Result<Tensor> {
    let next_state = Tensor::empty(cuda.device, state.shape(), DType::F32)?;
    let arguments = AdvanceLossScale {
        state: state.into(),
        next_state: Array::from(&next_state),
        grad_norm: grad_norm.into(),
        growth_interval: growth_interval as f32,
        min_scale: *SCALE_RANGE.start(),
        max_scale: *SCALE_RANGE.end(),
    };
    cuda.launch(Launch::one_thread("adamw", "advance"), &arguments)?;
    Ok(next_state)
}
