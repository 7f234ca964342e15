//! Random state as CUDA kernels take it, and the launch of `cuda/random.cu`.

use super::{PhiloxState, drop_threshold};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{args, kernel_argument};
use crate::tensor::{DType, Tensor};

kernel_argument! {
    struct NextStep {
        step: args::Array,
        next_step: args::Array,
    }
}

impl From<&PhiloxState> for args::PhiloxState {
    fn from(philox: &PhiloxState) -> Self {
        Self { key: philox.key.0, step: (&philox.step).into() }
    }
}

impl args::DropoutRate {
    pub fn from_probability(probability: f32) -> Self {
        Self { threshold: drop_threshold(probability).into(), keep_scale: (1.0 / (1.0 - probability)).into() }
    }
}

pub fn next_step(cuda: Cuda<'_>, step: &Tensor) -> Result<Tensor> {
    let next = Tensor::empty(cuda.device, &[], DType::I32)?;
    let arguments = NextStep { step: step.into(), next_step: (&next).into() };
    cuda.launch(Launch::one_thread("random", "next_step"), &arguments)?;
    Ok(next)
}
