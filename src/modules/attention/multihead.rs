//! Attention with its projections.

use super::positional::{HeadTransform, HeadTransformSaved};
use super::{AttentionInputs, DotProductAttention, DotProductAttentionSaved, MultiheadAttentionBuilder};
use crate::error::{Result, ensure, error};
use crate::modules::input_norm::{InputNorm, InputNormSaved, plain_layer};
use crate::modules::{
    Epilogue, InputGradients, Linear, LinearGradients, LinearOutputs, LinearSaved, OutputGradients, Outputs, Residual,
};
use crate::ops;
use crate::tensor::{Operand, Tensor};
use crate::train::{Context, Layer, Module, Visitor};

/// An optional norm, the query, key and value projections, [`DotProductAttention`], and the output projection.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let attention = MultiheadAttention::builder(32, 4).rope(Rope::new(10000.0)).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[10, 2, 32], DType::F32, 0)?;
/// assert_eq!(attention.forward(&cx, &input)?.0.shape(), input.shape());
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MultiheadAttention {
    pub(super) norm: InputNorm,
    /// Makes the queries and, in self-attention, the keys and values.
    pub(super) input: (Linear, HeadLayout),
    pub(super) encoder: Option<(Linear, HeadLayout)>,
    pub(super) transforms: [HeadTransform; 2],
    pub(super) core: DotProductAttention,
    pub(super) proj: Linear,
}

/// What a [`MultiheadAttention`] keeps for backward.
#[derive(Debug)]
pub struct MultiheadAttentionSaved(InputNormSaved, Kept);

#[derive(Debug)]
struct Kept {
    input: LinearSaved,
    encoder: Option<LinearSaved>,
    transforms: [HeadTransformSaved; 2],
    core: DotProductAttentionSaved,
    proj: LinearSaved,
}

/// A projection's output as `blocks` times the `heads` of each of its parts.
#[derive(Clone, Debug)]
pub(super) struct HeadLayout {
    pub blocks: usize,
    pub heads: Vec<usize>,
    pub channels: usize,
}

impl HeadLayout {
    /// Each part as `[tokens.., heads, channels]`.
    fn split(&self, mixed: &Tensor) -> Result<Vec<Tensor>> {
        let shape = mixed.shape();
        let channels = self.channels;
        let parts = ops::split(
            &mixed.reshape(&[shape.rows() * self.blocks, self.heads.iter().sum(), channels])?,
            1,
            &self.heads,
        )?;
        parts
            .iter()
            .zip(&self.heads)
            .map(|(part, heads)| part.reshape(&[shape.leading(), &[self.blocks * heads, channels]].concat()))
            .collect()
    }

    fn join(&self, parts: &[Tensor]) -> Result<Tensor> {
        let tokens = &parts[0].shape()[..parts[0].shape().len() - 2];
        let rows = tokens.iter().product::<usize>() * self.blocks;
        let parts = parts
            .iter()
            .zip(&self.heads)
            .map(|(part, &heads)| part.reshape(&[rows, heads * self.channels]))
            .collect::<Result<Vec<_>>>()?;
        let joined = ops::concatenate(&parts, 1)?;
        joined.reshape(&[tokens, &[self.blocks * joined.shape()[1]]].concat())
    }
}

impl MultiheadAttention {
    /// The sizes are those over all ranks.
    pub fn builder(hidden_size: usize, heads: usize) -> MultiheadAttentionBuilder {
        MultiheadAttentionBuilder::new(hidden_size, heads)
    }

    /// The forward pass on `[tokens.., hidden]`, with masks and the like and an optional skip connection.
    pub fn forward_with(
        &self,
        cx: &Context,
        input: &Tensor,
        inputs: &AttentionInputs,
        residual: Option<Residual<'_>>,
    ) -> Result<(Outputs, MultiheadAttentionSaved)> {
        self.run_forward(cx, input, inputs, residual, false)
    }

    /// The forward pass, with the output left [unreduced](Epilogue::unreduced).
    pub fn forward_unreduced(
        &self,
        cx: &Context,
        input: &Tensor,
        inputs: &AttentionInputs,
    ) -> Result<(Outputs, MultiheadAttentionSaved)> {
        self.run_forward(cx, input, inputs, None, true)
    }

    fn run_forward(
        &self,
        cx: &Context,
        input: &Tensor,
        inputs: &AttentionInputs,
        residual: Option<Residual<'_>>,
        unreduced: bool,
    ) -> Result<(Outputs, MultiheadAttentionSaved)> {
        cx.attempt(self.name(), || self.check(cx, input, inputs))?;
        let (outputs, norm, kept) = self.norm.forward(cx, input, &self.input.0, residual, |normed, epilogue| {
            self.attend(cx, normed, inputs, Epilogue { unreduced, ..epilogue })
        })?;
        Ok((outputs, MultiheadAttentionSaved(norm, kept)))
    }

    fn check(&self, cx: &Context, input: &Tensor, inputs: &AttentionInputs) -> Result<()> {
        let name = self.name();
        let layout = cx.batch().layout();
        for (what, tensor) in [("the input", Some(input)), ("the encoder output", inputs.encoder_output.as_ref())] {
            let (axes, Some(shape)) = (layout.token_axes(), tensor.map(Tensor::shape)) else { continue };
            ensure!(
                shape.len() == axes + 1,
                Shape,
                name,
                "{what} has shape {shape}; {layout:?} needs {axes} token axes and the hidden one"
            );
        }
        match (&self.encoder, &inputs.encoder_output) {
            (Some(_), None) => Err(error!(Config, name, "cross-attention needs an encoder output")),
            (None, Some(_)) => Err(error!(Config, name, "an encoder output came, but this is self-attention")),
            _ => Ok(()),
        }
    }

    fn attend(
        &self,
        cx: &Context,
        normed: Operand,
        inputs: &AttentionInputs,
        epilogue: Epilogue<'_>,
    ) -> Result<(LinearOutputs, Kept)> {
        let (LinearOutputs { output, gathered_input, .. }, input) =
            self.input.0.forward_with(cx, normed, Epilogue::default())?;
        let mut parts = self.input.1.split(&output.into_dense()?)?;
        let mut encoder = None;
        if let Some(((linear, layout), encoder_output)) = self.encoder.as_ref().zip(inputs.encoder_output.as_ref()) {
            let (mixed, saved) = linear.forward(&cx.for_encoder(), encoder_output)?;
            parts.extend(layout.split(&mixed)?);
            encoder = Some(saved);
        }
        let [query, key, value] =
            self.core.by_heads(cx, parts.try_into().expect("the projections make three parts"))?;
        let (query, of_query) = self.transforms[0].forward(cx, query)?;
        let (key, of_key) = self.transforms[1].forward(cx, key)?;
        let (context, core) = cx.attempt(&self.core.name, || {
            self.core.attend(cx, [&query, &key, &value], inputs, Some(encoder.is_some()))
        })?;
        let [context] = self.core.by_tokens(cx, [context])?;
        let (outputs, proj) = self.proj.forward_with(cx, context, epilogue)?;
        Ok((
            LinearOutputs { gathered_input, ..outputs },
            Kept { input, encoder, transforms: [of_query, of_key], core, proj },
        ))
    }

    /// The backward pass, with a gradient for each output that was used.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: MultiheadAttentionSaved,
        gradients: OutputGradients,
    ) -> Result<InputGradients> {
        let MultiheadAttentionSaved(norm, Kept { input, encoder, transforms: [of_query, of_key], core, proj }) = saved;
        self.norm.backward(cx, norm, gradients, |mut gradients| {
            let gathered_input = gradients.gathered_input.take();
            let InputGradients { input: context, accumulated, .. } = self.proj.backward_with(cx, proj, gradients)?;
            let core = self.core.attend_backward(cx, core, context)?;
            let parts = [
                self.transforms[0].backward(cx, of_query, core.query)?,
                self.transforms[1].backward(cx, of_key, core.key)?,
                core.value,
            ];
            let parts = self.core.by_tokens(cx, parts)?;
            let (from_input, from_encoder) = parts.split_at(self.input.1.heads.len());
            let of_encoder = |((linear, layout), saved): (&(Linear, HeadLayout), _)| {
                linear.backward(cx, saved, &layout.join(from_encoder)?)
            };
            let encoder_output = self.encoder.as_ref().zip(encoder).map(of_encoder).transpose()?;
            let output = self.input.1.join(from_input)?;
            drop(parts);
            let input =
                self.input.0.backward_with(cx, input, LinearGradients { output, bias: None, gathered_input })?.input;
            Ok(InputGradients { input, accumulated, encoder_output, attention_bias: core.bias })
        })
    }

    fn name(&self) -> &str {
        self.norm.name()
    }
}

impl Module for MultiheadAttention {
    fn visit(&self, visitor: &mut Visitor) {
        let encoder = self.encoder.as_ref().map(|(linear, _)| linear);
        (&self.norm, &self.input.0, encoder, &self.transforms, &self.core, &self.proj).visit(visitor);
    }
}

plain_layer!(MultiheadAttention, MultiheadAttentionSaved, &AttentionInputs::default(), None);
