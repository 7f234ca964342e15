use super::{Draw, drop_threshold};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{Words, words};
use crate::tensor::{DType, Tensor};

impl Words for Option<&Draw> {
    fn push(&self, all: &mut Vec<u64>) {
        all.extend(words![self.map_or(0, |draw| draw.key.0), self.map(|draw| &draw.step)]);
    }
}

/// As a `Chance`.
pub fn chance(probability: f32) -> Vec<u64> {
    words![u64::from(drop_threshold(probability)), 1.0 / (1.0 - probability)]
}

pub fn next_step(cuda: Cuda<'_>, step: &Tensor) -> Result<Tensor> {
    let next = Tensor::empty(cuda.device, &[], DType::I32)?;
    Launch::one_thread("random", "next_step").run(cuda, words![step, next]).map(|()| next)
}
