//! `MultiheadAttention`: dot-product attention between its QKV and output projections.

use super::inputs::AttentionType;
use super::qk_transform::QkTransform;
use super::qkv_layout::QkvLayout;
use super::qkv_route::QkvRoute;
use super::{AttentionInputs, DotProductAttention, DotProductAttentionSaved, MultiheadAttentionBuilder};
use crate::error::{Result, ensure, error};
use crate::fp8::Role;
use crate::modules::input_norm::{InputNorm, InputNormOutputs, InputNormSaved};
use crate::modules::{
    Epilogue, InputGradients, Linear, LinearGradients, LinearOutputs, LinearSaved, OutputGradients, Outputs, Residual,
    impl_layer,
};
use crate::tensor::{Operand, Tensor};
use crate::train::{Context, Layer, Module, Visitor};

/// Self-attention or cross-attention, with its projections.
///
/// It runs an optional norm, the query, key and value projections, optional QK norm and RoPE, [`DotProductAttention`],
/// and the output projection.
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
    /// Projects the input to queries, keys and values. In cross-attention it makes only the queries.
    pub(super) qkv: HeadProjection,
    /// In cross-attention, projects the encoder output to keys and values.
    pub(super) key_value: Option<HeadProjection>,
    pub(super) query_transform: QkTransform,
    pub(super) key_transform: QkTransform,
    pub(super) core_attention: DotProductAttention,
    pub(super) proj: Linear,
}

/// A linear whose output is split into attention heads.
#[derive(Clone, Debug)]
pub(super) struct HeadProjection {
    pub linear: Linear,
    pub layout: QkvLayout,
}

/// What a [`MultiheadAttention`] saves for backward.
#[derive(Clone, Debug)]
pub struct MultiheadAttentionSaved(InputNormSaved, AttentionSaved);

crate::impl_visit_tensors!(MultiheadAttentionSaved(norm, attention));

/// What the stages after the norm save for backward.
#[derive(Clone, Debug)]
struct AttentionSaved {
    qkv: LinearSaved,
    key_value: Option<LinearSaved>,
    route: QkvRoute,
    core_attention: DotProductAttentionSaved,
    proj: LinearSaved,
}

crate::impl_visit_tensors!(AttentionSaved { qkv, key_value, route, core_attention, proj });

/// Whether the output projection sums its result over the tensor-parallel ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ProjOutput {
    Reduced,
    Unreduced,
}

impl MultiheadAttention {
    /// Starts a builder. `hidden_size` and the number of query `heads` are global, before any tensor-parallel sharding.
    pub fn builder(hidden_size: usize, heads: usize) -> MultiheadAttentionBuilder {
        MultiheadAttentionBuilder::new(hidden_size, heads)
    }

    /// Runs the forward pass on `input`, which is `[tokens.., hidden_size]`, with the masks, bias and encoder output of
    /// `inputs` and an optional residual connection.
    pub fn forward_with(
        &self,
        cx: &Context,
        input: &Tensor,
        inputs: &AttentionInputs,
        residual: Option<Residual<'_>>,
    ) -> Result<(Outputs, MultiheadAttentionSaved)> {
        self.run_forward(cx, input, inputs, residual, ProjOutput::Reduced)
    }

    /// Runs the forward pass, but leaves the output [unreduced](Epilogue::unreduced): each tensor-parallel rank returns
    /// its partial sum, for another module to reduce together with its own.
    pub fn forward_unreduced(
        &self,
        cx: &Context,
        input: &Tensor,
        inputs: &AttentionInputs,
    ) -> Result<(Outputs, MultiheadAttentionSaved)> {
        self.run_forward(cx, input, inputs, None, ProjOutput::Unreduced)
    }

    fn run_forward(
        &self,
        cx: &Context,
        input: &Tensor,
        inputs: &AttentionInputs,
        residual: Option<Residual<'_>>,
        proj_output: ProjOutput,
    ) -> Result<(Outputs, MultiheadAttentionSaved)> {
        cx.attempt(self.name(), || self.check_inputs(cx, input, inputs))?;
        cx.attempt(self.name(), || {
            let (InputNormOutputs { ln_out, ln_out_return, mut epilogue }, norm_saved) =
                self.norm.forward(cx, input, &self.qkv.linear, residual)?;
            if proj_output == ProjOutput::Unreduced {
                epilogue = epilogue.unreduced();
            }
            let (outputs, attention_saved) = self.attention_forward(cx, ln_out, inputs, epilogue)?;
            Ok((Outputs::new(outputs, ln_out_return)?, MultiheadAttentionSaved(norm_saved, attention_saved)))
        })
    }

    fn check_inputs(&self, cx: &Context, input: &Tensor, inputs: &AttentionInputs) -> Result<()> {
        let name = self.name();
        let layout = cx.batch().layout();
        let check_axes = |what: &str, tensor: &Tensor| {
            let shape = tensor.shape();
            let token_axes = layout.token_axes();
            ensure!(
                shape.len() == token_axes + 1,
                Shape,
                name,
                "{what} has shape {shape}; {layout:?} needs {token_axes} token axes and the hidden one"
            );
            Ok(())
        };
        check_axes("the input", input)?;
        if let Some(encoder_output) = &inputs.encoder_output {
            check_axes("the encoder output", encoder_output)?;
        }
        if inputs.rope_angles.is_some() {
            ensure!(self.key_value.is_none(), Config, name, "rope angles are for self-attention, not cross-attention");
            ensure!(!self.query_transform.has_rope(), Config, name, "rope angles came, but it has a rope of its own");
        }

        match (&self.key_value, &inputs.encoder_output) {
            (Some(_), None) => Err(error!(Config, name, "cross-attention needs an encoder output")),
            (None, Some(_)) => Err(error!(Config, name, "an encoder output came, but this is self-attention")),
            _ => Ok(()),
        }
    }

    /// The forward pass of everything after the norm. `proj_epilogue` is applied by the output projection.
    fn attention_forward(
        &self,
        cx: &Context,
        ln_out: Operand,
        inputs: &AttentionInputs,
        proj_epilogue: Epilogue<'_>,
    ) -> Result<(LinearOutputs, AttentionSaved)> {
        // The query, key and value projections.
        let (qkv_outputs, qkv_saved) = self.qkv.linear.forward_with(cx, ln_out, Epilogue::default())?;
        let LinearOutputs { output: mixed_qkv, gathered_input, .. } = qkv_outputs;
        let mut projected = vec![mixed_qkv.into_dense()?];
        let mut key_value_saved = None;
        if let Some((key_value, encoder_output)) = self.key_value.as_ref().zip(inputs.encoder_output.as_ref()) {
            let (mixed_kv, saved) = key_value.linear.forward(&cx.for_encoder(), encoder_output)?;
            projected.push(mixed_kv);
            key_value_saved = Some(saved);
        }

        // QK norm and RoPE.
        let (qkv, route) = self.route_to_attention(cx, projected, inputs)?;

        // Dot-product attention, which also casts its output.
        let core = &self.core_attention;
        let next = self.proj.input_quantizer(cx);
        let core_cx = cx.for_attention_between(self.projections().map(|linear| linear.scaling(Role::Input)));
        let (context, core_saved) =
            cx.attempt(&core.name, || core.attend(&core_cx, qkv, inputs, self.attention_type(), next))?;

        // The output projection.
        let (proj_outputs, proj_saved) = self.proj.forward_with(cx, context, proj_epilogue)?;

        let saved = AttentionSaved {
            qkv: qkv_saved,
            key_value: key_value_saved,
            route,
            core_attention: core_saved,
            proj: proj_saved,
        };
        Ok((LinearOutputs { gathered_input, ..proj_outputs }, saved))
    }

    /// Runs the backward pass, given a gradient for each output that was used. It adds to the parameters' gradients,
    /// and returns the inputs'.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: MultiheadAttentionSaved,
        gradients: OutputGradients,
    ) -> Result<InputGradients> {
        let MultiheadAttentionSaved(norm_saved, attention_saved) = saved;
        cx.attempt(self.name(), || {
            let (grad_attention_output, bypass) = self.norm.split_gradients(&norm_saved, gradients)?;
            cx.batching_partial_sums(|cx| {
                let grad_ln_out = self.attention_backward(cx, attention_saved, grad_attention_output)?;
                self.norm.backward(cx, norm_saved, grad_ln_out, bypass)
            })
        })
    }

    /// The backward pass of [`Self::attention_forward`].
    fn attention_backward(
        &self,
        cx: &Context,
        saved: AttentionSaved,
        mut gradients: LinearGradients,
    ) -> Result<InputGradients> {
        // The output projection.
        let grad_gathered_input = gradients.gathered_input.take();
        let InputGradients { input: grad_context, accumulated, .. } =
            self.proj.backward_with(cx, saved.proj, gradients)?;

        // Dot-product attention, QK norm and RoPE. The last of their kernels also casts the gradient.
        let mut unused = Some((saved.route, saved.core_attention, grad_context));
        let mut grad_mixed_kv = None;
        let mut grad_attention_bias = None;
        let grad_mixed_qkv = self.qkv.linear.cast_grad_output(cx, &saved.qkv, |emit| {
            let (route, core_saved, grad_context) = unused.take().expect("a cast runs its producer once");
            let mut gradients = self.backward_to_projections(cx, route, core_saved, grad_context, emit)?;
            grad_mixed_kv = gradients.others.pop();
            grad_attention_bias = gradients.bias;
            Ok(gradients.with_query)
        })?;

        // The query, key and value projections.
        let mut grad_encoder_output = None;
        if let (Some(key_value), Some(saved), Some(gradient)) = (&self.key_value, saved.key_value, grad_mixed_kv) {
            grad_encoder_output = Some(key_value.linear.backward(cx, saved, &gradient)?);
        }
        let grad_ln_out = self.qkv.linear.backward_from_cast(cx, saved.qkv, grad_mixed_qkv, grad_gathered_input)?.input;

        Ok(InputGradients {
            input: grad_ln_out,
            accumulated,
            encoder_output: grad_encoder_output,
            attention_bias: grad_attention_bias,
        })
    }

    fn projections(&self) -> impl Iterator<Item = &Linear> {
        let key_value = self.key_value.as_ref().map(|key_value| &key_value.linear);
        [&self.qkv.linear, &self.proj].into_iter().chain(key_value)
    }

    fn attention_type(&self) -> AttentionType {
        if self.key_value.is_some() { AttentionType::CrossAttention } else { AttentionType::SelfAttention }
    }

    fn name(&self) -> &str {
        self.norm.module_name()
    }
}

impl Module for MultiheadAttention {
    fn visit(&self, visitor: &mut Visitor) {
        let key_value = self.key_value.as_ref().map(|key_value| &key_value.linear);
        (&self.norm, &self.qkv.linear, key_value).visit(visitor);
        (&self.query_transform, &self.key_transform, &self.core_attention, &self.proj).visit(visitor);
    }
}

impl_layer!(MultiheadAttention, MultiheadAttentionSaved, &AttentionInputs::default(), None);
