//! A skip connection around any layer.

use crate::error::Result;
use crate::ops;
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Visitor};

const NAME: &str = "Skip";

/// `input + layer(input)`, for a layer that keeps the shape. [`Residual`](super::Residual) saves the fused modules
/// that extra pass.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let doubling = Skip(Linear::builder(1, 1).init(Init::Constant(1.0)).build(Scope::new(&device, 0))?);
/// let input = Tensor::full(&device, &[1, 1], DType::F32, 3.0)?;
/// assert_eq!(doubling.forward(&Context::inference(&device, None)?, &input)?.0.to_scalar()?, 6.0);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Skip<L>(pub L);

impl<L: Module> Module for Skip<L> {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl<L: Layer> Layer for Skip<L> {
    type Saved = L::Saved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, L::Saved)> {
        let (branch, saved) = self.0.forward(cx, input)?;
        Ok((join(cx, input, &branch)?, saved))
    }

    fn backward(&self, cx: &Context, saved: L::Saved, gradient: &Tensor) -> Result<Tensor> {
        join(cx, gradient, &self.0.backward(cx, saved, gradient)?)
    }
}

fn join(cx: &Context, skipped: &Tensor, branch: &Tensor) -> Result<Tensor> {
    cx.attempt(NAME, || {
        branch.check(NAME, "the layer's result", cx.device(), skipped.shape(), skipped.dtype())?;
        ops::add(skipped, branch)
    })
}
