//! A node of candle's graph whose result is already computed.

use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, CustomOp2, Layout, Result, Shape, Storage, Tensor};

use super::NAME;
use crate::error::error;
use crate::sync::lock;

/// The gradients of a node's two arguments, in the form that candle asks for.
type Gradients = (Option<Tensor>, Option<Tensor>);

/// A custom operation whose forward pass only hands over `result`.
struct PrecomputedOp<F> {
    /// Taken by the forward pass.
    result: Mutex<Option<Storage>>,
    shape: Shape,
    backward: F,
}

/// Makes `result` a function of `first` and `second` in candle's graph. `backward` gets those two and the result's
/// gradient, and returns their gradients.
pub(super) fn attach(
    first: &Tensor,
    second: &Tensor,
    result: Storage,
    shape: Shape,
    backward: impl Fn(&Tensor, &Tensor, &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    first.apply_op2(second, PrecomputedOp { result: Mutex::new(Some(result)), shape, backward })
}

fn wrong_device<T>() -> Result<T> {
    Err(error!(Device, NAME, "a result is not on its input's device").into())
}

impl<F: Fn(&Tensor, &Tensor, &Tensor) -> Result<Gradients>> CustomOp2 for PrecomputedOp<F> {
    fn name(&self) -> &'static str {
        "ottava"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let Some(Storage::Cpu(result)) = lock(&self.result).take() else { return wrong_device() };
        Ok((result, self.shape.clone()))
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let Some(Storage::Cuda(result)) = lock(&self.result).take() else { return wrong_device() };
        Ok((result, self.shape.clone()))
    }

    fn bwd(&self, first: &Tensor, second: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Gradients> {
        (self.backward)(first, second, gradient)
    }
}
