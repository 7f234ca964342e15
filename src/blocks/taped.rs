//! `Taped`: a block as a `Layer`, for code that calls `forward` and `backward` itself.

use super::Block;
use crate::autograd::{OutputHandle, Tape};
use crate::error::{Result, ensure};
use crate::modules::AttentionInputs;
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Parameter, Visitor};

const NAME: &str = "Taped";

/// Makes a [`Block`] a [`Layer`], such as a stage of a pipeline or an operation of candle. What it saves is its tape.
///
/// Like any `Layer`, it takes one tensor, so the block gets no masks. Packed documents come with the context.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// use ottava::blocks::{Branch, Taped};
///
/// let layer = Taped(Branch::new(Mlp::builder(32, 64).build(Scope::new(&device, 0))?));
/// let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
/// Autocast::new(&device, None)?.step(&layer, |cx| {
///     let (output, saved) = layer.forward(cx, &input)?;
///     layer.backward(cx, saved, &output)
/// })?;
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Taped<B>(pub B);

/// What a [`Taped`] saves for backward.
#[derive(Debug)]
pub struct TapedSaved {
    /// It tells one block from another.
    first_parameter: Option<Parameter>,
    tape: Tape,
    input: OutputHandle,
    output: OutputHandle,
}

impl<B: Module> Module for Taped<B> {
    fn visit(&self, visitor: &mut Visitor) {
        let Self(block) = self;
        block.visit(visitor);
    }
}

impl<B: Block> Layer for Taped<B> {
    type Saved = TapedSaved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, TapedSaved)> {
        let Self(block) = self;
        cx.attempt(NAME, || {
            let tape = Tape::new(cx);
            let input = tape.input(input)?;
            let output = block.forward_on(&tape, &input, &AttentionInputs::default())?;
            let saved = TapedSaved {
                first_parameter: self.parameters().into_iter().next(),
                input: tape.handle(NAME, &input)?,
                output: tape.handle(NAME, &output)?,
                tape,
            };
            Ok((output.value().clone(), saved))
        })
    }

    fn backward(&self, cx: &Context, saved: TapedSaved, gradient: &Tensor) -> Result<Tensor> {
        let TapedSaved { first_parameter, tape, input, output } = saved;
        cx.attempt(NAME, || {
            let is_own = self.parameters().first() == first_parameter.as_ref();
            ensure!(is_own, State, NAME, "the saved value is another module's");
            let mut gradients = tape.run_backward(NAME, cx, vec![output.seed(NAME, cx, gradient.clone())?])?;
            gradients.take(input).map_or_else(|| input.zeros(cx), Ok)
        })
    }
}
