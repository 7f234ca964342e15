use super::{Draw, drop_threshold};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{Words, args, to_words, words};
use crate::tensor::{DType, Tensor};

impl From<&Draw> for args::Draw {
    fn from(draw: &Draw) -> Self {
        Self { key: draw.key.0, step: (&draw.step).into() }
    }
}

impl args::Chance {
    pub fn of_dropping(probability: f32) -> Self {
        Self { threshold: drop_threshold(probability).into(), kept: (1.0 / (1.0 - probability)).into() }
    }
}

impl Words for Option<&Draw> {
    fn push(&self, all: &mut Vec<u64>) {
        all.extend(to_words(&self.map(args::Draw::from).unwrap_or_default()));
    }
}

/// As a `Chance`.
pub fn chance(probability: f32) -> Vec<u64> {
    to_words(&args::Chance::of_dropping(probability))
}

pub fn next_step(cuda: Cuda<'_>, step: &Tensor) -> Result<Tensor> {
    let next = Tensor::empty(cuda.device, &[], DType::I32)?;
    Launch::one_thread("random", "next_step").run(cuda, words![step, next]).map(|()| next)
}
