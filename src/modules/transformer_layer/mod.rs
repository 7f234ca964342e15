//! `TransformerLayer`: self-attention, optional cross-attention and an MLP, each inside a residual connection.

mod builder;
mod feed_forward;
mod recompute;

use super::io::ResidualSource;
use super::{
    AttentionInputs, InputGradients, Moe, MultiheadAttention, MultiheadAttentionSaved, Norm, NormSaved,
    OutputGradients, Outputs, Residual, impl_layer,
};
use crate::error::Result;
use crate::ops::{self, Dropout};
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Visitor};
pub use builder::TransformerLayerBuilder;
use feed_forward::{FeedForward, FeedForwardSaved};
use recompute::Recomputable;
pub use recompute::Recompute;

/// One block of a transformer. By default it is GPT's: pre-norm, with causal self-attention and a GELU MLP.
///
/// Its parameters are under `self_attention`, `inter_attention` (a decoder's cross-attention), `layernorm_mlp` and
/// `layernorm` (the optional output norm).
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let llama = TransformerLayer::builder(64, 176, 8)
///     .gqa_groups(2)
///     .rope(Rope::new(500000.0))
///     .normalization(Normalization::Rms)
///     .activation(Activation::SwiGlu)
///     .bias(false)
///     .build(Scope::new(&device, 0).at("layers.0"))?;
/// assert!(llama.parameters().iter().any(|parameter| parameter.path() == "layers.0.layernorm_mlp.fc1_weight"));
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TransformerLayer {
    name: String,
    self_attention: MultiheadAttention,
    self_attention_dropout: Dropout,
    cross_attention: Option<MultiheadAttention>,
    cross_attention_dropout: Dropout,
    mlp: FeedForward,
    mlp_dropout: Dropout,
    output_norm: Option<Norm>,
    residual_source: ResidualSource,
    /// Whether self-attention and the MLP both read the layer's input, and share one dropout and residual add.
    has_parallel_attention_mlp: bool,
    recompute: Recompute,
}

/// What a [`TransformerLayer`] saves for backward.
#[derive(Clone, Debug)]
pub struct TransformerLayerSaved(Recomputable<LayerActivations>);

crate::impl_visit_tensors!(TransformerLayerSaved(saved));

#[derive(Clone, Debug)]
struct LayerActivations {
    self_attention: Recomputable<MultiheadAttentionSaved>,
    cross_attention: Option<MultiheadAttentionSaved>,
    mlp: FeedForwardSaved,
    output_norm: Option<NormSaved>,
}

crate::impl_visit_tensors!(LayerActivations { self_attention, cross_attention, mlp, output_norm });

impl TransformerLayer {
    /// Starts a builder. The sizes and the number of query `heads` are global, before any tensor-parallel sharding.
    pub fn builder(hidden_size: usize, ffn_hidden_size: usize, heads: usize) -> TransformerLayerBuilder {
        TransformerLayerBuilder::new(hidden_size, ffn_hidden_size, heads)
    }

    /// The mixture of experts, if the layer has one. [`Moe::update_selection_bias`] needs it.
    pub fn moe(&self) -> Option<&Moe> {
        match &self.mlp {
            FeedForward::Mlp(_) => None,
            FeedForward::Moe(block) => Some(&block.moe),
        }
    }

    /// Runs the forward pass on `input`, which is `[tokens.., hidden_size]`.
    ///
    /// `attention_inputs` apply to self-attention. Cross-attention takes their encoder output, their encoder mask and
    /// [their inputs for it](AttentionInputs::cross_attention).
    pub fn forward_with(
        &self,
        cx: &Context,
        input: &Tensor,
        attention_inputs: &AttentionInputs,
    ) -> Result<(Outputs, TransformerLayerSaved)> {
        cx.attempt(&self.name, || {
            let should_recompute = self.recompute == Recompute::Layer;
            let (outputs, saved) = Recomputable::run(cx, self, should_recompute, input, attention_inputs, || {
                self.run_forward(cx, input, attention_inputs)
            })?;
            Ok((outputs, TransformerLayerSaved(saved)))
        })
    }

    /// Runs the backward pass, given a gradient for each output that was used. It adds to the parameters' gradients,
    /// and returns the inputs'.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: TransformerLayerSaved,
        gradients: OutputGradients,
    ) -> Result<InputGradients> {
        let TransformerLayerSaved(saved) = saved;
        cx.attempt(&self.name, || {
            let activations =
                saved.into_activations(cx, self, |cx, input, inputs| self.run_forward(cx, input, inputs))?;
            cx.batching_partial_sums(|cx| self.run_backward(cx, activations, gradients))
        })
    }

    fn run_forward(
        &self,
        cx: &Context,
        input: &Tensor,
        attention_inputs: &AttentionInputs,
    ) -> Result<(Outputs, LayerActivations)> {
        // A layer without cross-attention leaves the inputs for it to self-attention, which reports them as an error.
        let mut self_inputs = attention_inputs.clone();
        let mut cross_inputs = AttentionInputs::default();
        if self.cross_attention.is_some() {
            cross_inputs = self_inputs.take_cross_attention(&self.name)?;
        }

        // Self-attention.
        let should_recompute = self.recompute == Recompute::Attention;
        let (attention_outputs, self_attention_saved) =
            Recomputable::run(cx, &self.self_attention, should_recompute, input, &self_inputs, || {
                self.self_attention_forward(cx, input, &self_inputs)
            })?;
        let Outputs { output: mut hidden_states, bias, norm_output, .. } = attention_outputs;

        // Cross-attention.
        let mut cross_attention_saved = None;
        if let Some(cross_attention) = &self.cross_attention {
            let residual = self.residual(&self.cross_attention_dropout);
            let (outputs, saved) = cross_attention.forward_with(cx, &hidden_states, &cross_inputs, Some(residual))?;
            hidden_states = outputs.output;
            cross_attention_saved = Some(saved);
        }

        // The MLP.
        let residual = self.residual(&self.mlp_dropout);
        let (Outputs { mut output, routing, .. }, mlp_saved) = if self.has_parallel_attention_mlp {
            self.mlp.forward(cx, input, residual.accumulate_unreduced(&hidden_states))?
        } else {
            self.mlp.forward(cx, &hidden_states, residual)?
        };

        // The output norm.
        let mut output_norm_saved = None;
        if let Some(norm) = &self.output_norm {
            let (ln_out, saved) = norm.forward(cx, &output)?;
            output = ln_out;
            output_norm_saved = Some(saved);
        }

        let activations = LayerActivations {
            self_attention: self_attention_saved,
            cross_attention: cross_attention_saved,
            mlp: mlp_saved,
            output_norm: output_norm_saved,
        };
        Ok((Outputs { output, bias, norm_output, routing }, activations))
    }

    fn self_attention_forward(
        &self,
        cx: &Context,
        input: &Tensor,
        attention_inputs: &AttentionInputs,
    ) -> Result<(Outputs, MultiheadAttentionSaved)> {
        if self.has_parallel_attention_mlp {
            // The MLP's fc2 adds this output to its own, so that one collective reduces both.
            self.self_attention.forward_unreduced(cx, input, attention_inputs)
        } else {
            let residual = self.residual(&self.self_attention_dropout);
            self.self_attention.forward_with(cx, input, attention_inputs, Some(residual))
        }
    }

    fn residual<'a>(&self, dropout: &'a Dropout) -> Residual<'a> {
        match self.residual_source {
            ResidualSource::Input => Residual::from_input().dropout(dropout),
            ResidualSource::NormOutput => Residual::from_norm().dropout(dropout),
        }
    }

    fn run_backward(
        &self,
        cx: &Context,
        saved: LayerActivations,
        gradients: OutputGradients,
    ) -> Result<InputGradients> {
        let OutputGradients {
            output: mut grad_hidden_states,
            bias,
            norm_output,
            is_norm_output_unused,
            balancing_loss,
        } = gradients;

        // The output norm.
        if let Some((norm, saved)) = self.output_norm.as_ref().zip(saved.output_norm) {
            grad_hidden_states = norm.backward(cx, saved, &grad_hidden_states)?;
        }

        // The MLP. If it ran in parallel with attention, it read the layer's input and accumulated attention's output.
        let grad_mlp_inputs = self.mlp.backward(cx, saved.mlp, &grad_hidden_states, balancing_loss)?;
        let mut grad_input_from_mlp = None;
        if let Some(grad_attention_output) = grad_mlp_inputs.accumulated {
            grad_hidden_states = grad_attention_output;
            grad_input_from_mlp = Some(grad_mlp_inputs.input);
        } else {
            grad_hidden_states = grad_mlp_inputs.input;
        }

        // Cross-attention.
        let mut grad_encoder_output = None;
        let mut grad_cross_bias = None;
        if let Some((cross_attention, saved)) = self.cross_attention.as_ref().zip(saved.cross_attention) {
            let grad_inputs = cross_attention.backward_with(cx, saved, OutputGradients::new(&grad_hidden_states))?;
            grad_hidden_states = grad_inputs.input;
            grad_encoder_output = grad_inputs.encoder_output;
            grad_cross_bias = grad_inputs.attention_bias;
        }

        // Self-attention.
        let attention_saved =
            saved.self_attention.into_activations(cx, &self.self_attention, |cx, input, inputs| {
                self.self_attention_forward(cx, input, inputs)
            })?;
        let grad_outputs = OutputGradients {
            output: grad_hidden_states,
            bias,
            norm_output,
            is_norm_output_unused,
            balancing_loss: None,
        };
        let mut grad_inputs = self.self_attention.backward_with(cx, attention_saved, grad_outputs)?;

        if let Some(grad_input_from_mlp) = grad_input_from_mlp {
            grad_inputs.input = ops::add(&grad_inputs.input, &grad_input_from_mlp)?;
        }
        // If both attentions have a bias, it is the same tensor.
        let attention_bias = match (grad_inputs.attention_bias.take(), grad_cross_bias) {
            (Some(from_self), Some(from_cross)) => Some(ops::add(&from_self, &from_cross)?),
            (from_self, from_cross) => from_self.or(from_cross),
        };
        Ok(InputGradients { encoder_output: grad_encoder_output, attention_bias, ..grad_inputs })
    }

    fn name(&self) -> &str {
        &self.name
    }
}

impl Module for TransformerLayer {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.self_attention, &self.cross_attention, &self.mlp, &self.output_norm).visit(visitor);
    }
}

impl_layer!(TransformerLayer, TransformerLayerSaved, &AttentionInputs::default());
