//! A layer with a precision of its own.

use super::{Context, Layer, Module, Visitor};
use crate::error::Result;
use crate::fp8::Recipe;
use crate::tensor::Tensor;

/// Runs a layer under its own recipe, or under none, whatever the context's is.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let head = Linear::builder(32, 10).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[4, 32], DType::F32, 0)?;
/// let (exact, _) = head.forward(&Context::inference(&device, None)?, &input)?;
///
/// let fp8 = Context::inference(&device, Recipe::current(Format::E4M3))?;
/// let (output, _) = WithRecipe::new(head, None).forward(&fp8, &input)?;
/// assert_eq!(output.to_f32()?, exact.to_f32()?);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct WithRecipe<L> {
    layer: L,
    recipe: Option<Recipe>,
}

impl<L> WithRecipe<L> {
    /// `None` keeps `layer` out of FP8.
    pub fn new(layer: L, recipe: impl Into<Option<Recipe>>) -> Self {
        Self { layer, recipe: recipe.into() }
    }

    /// The layer itself.
    pub fn layer(&self) -> &L {
        &self.layer
    }

    /// An invalid recipe goes through `attempt`, so that it fails the step like any module's error.
    fn context(&self, cx: &Context) -> Result<Context> {
        cx.with_recipe(self.recipe).or_else(|cause| cx.attempt("WithRecipe", || Err(cause)))
    }
}

impl<L: Module> Module for WithRecipe<L> {
    fn visit(&self, visitor: &mut Visitor) {
        self.layer.visit(visitor);
    }
}

impl<L: Layer> Layer for WithRecipe<L> {
    type Saved = L::Saved;

    fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
        L::visit_saved(saved, visit);
    }

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, L::Saved)> {
        self.layer.forward(&self.context(cx)?, input)
    }

    fn backward(&self, cx: &Context, saved: L::Saved, gradient: &Tensor) -> Result<Tensor> {
        self.layer.backward(&self.context(cx)?, saved, gradient)
    }
}
