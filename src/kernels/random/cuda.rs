use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::tensor::{DType, Tensor};

pub fn next_step(cuda: Cuda<'_>, step: &Tensor) -> Result<Tensor> {
    let next = Tensor::empty(cuda.device, &[], DType::I32)?;
    Launch::one_thread("random", "next_step").run(cuda, words![step, next]).map(|()| next)
}
