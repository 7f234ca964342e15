//! A residual connection around any layer.

use crate::error::Result;
use crate::ops;
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Visitor};

const NAME: &str = "Skip";

/// Computes `input + layer(input)`, for a layer whose output has the shape of its input.
///
/// The add is a kernel of its own. Modules that take a [`Residual`](super::Residual) can fuse it instead.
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
        let Self(layer) = self;
        layer.visit(visitor);
    }
}

impl<L: Layer> Layer for Skip<L> {
    type Saved = L::Saved;

    fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
        L::visit_saved(saved, visit);
    }

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, L::Saved)> {
        let Self(layer) = self;
        let (branch, saved) = layer.forward(cx, input)?;
        Ok((add_residual(cx, input, &branch)?, saved))
    }

    fn backward(&self, cx: &Context, saved: L::Saved, grad_output: &Tensor) -> Result<Tensor> {
        let Self(layer) = self;
        let grad_branch = layer.backward(cx, saved, grad_output)?;
        add_residual(cx, grad_output, &grad_branch)
    }
}

fn add_residual(cx: &Context, residual: &Tensor, branch: &Tensor) -> Result<Tensor> {
    cx.attempt(NAME, || {
        branch.check(NAME, "the layer's result", cx.device(), residual.shape(), residual.dtype())?;
        ops::add(residual, branch)
    })
}
