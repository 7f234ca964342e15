//! A node of candle's graph whose result is already computed.

use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, CustomOp2, Layout, Result, Shape, Storage, Tensor};

use super::NAME;
use crate::error::error;
use crate::sync::lock;

type Gradients = (Option<Tensor>, Option<Tensor>);

struct Node<F> {
    result: Mutex<Option<Storage>>,
    shape: Shape,
    backward: F,
}

/// `result` as a function of two tensors. `backward` gets them and the result's gradient, and returns theirs.
pub(super) fn join(
    [first, second]: [&Tensor; 2],
    (result, shape): (Storage, Shape),
    backward: impl Fn([&Tensor; 2], &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    first.apply_op2(second, Node { result: Mutex::new(Some(result)), shape, backward })
}

fn misplaced<T>() -> Result<T> {
    Err(error!(Device, NAME, "a result is not on its input's device").into())
}

impl<F: Fn([&Tensor; 2], &Tensor) -> Result<Gradients>> CustomOp2 for Node<F> {
    fn name(&self) -> &'static str {
        "ottava"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let Some(Storage::Cpu(result)) = lock(&self.result).take() else { return misplaced() };
        Ok((result, self.shape.clone()))
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let Some(Storage::Cuda(result)) = lock(&self.result).take() else { return misplaced() };
        Ok((result, self.shape.clone()))
    }

    fn bwd(&self, first: &Tensor, second: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Gradients> {
        (self.backward)([first, second], gradient)
    }
}
