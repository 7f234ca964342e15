//! One interface for the passes of every kind of layer.

use ottava::modules::{
    DotProductAttentionSaved, GroupedLinearSaved, InputGradients, LayerNormLinearSaved, LayerNormMlpSaved, LinearSaved,
    MultiheadAttentionSaved, NormSaved, Outputs, TransformerLayerSaved,
};
use ottava::prelude::*;
use ottava::train::Layer as _;
use ottava::{Cause, Error, Result, VisitTensors};

#[allow(clippy::large_enum_variant, clippy::enum_variant_names)] // each module has one, under the library's names
pub enum Layer {
    Norm(Norm),
    Linear(Linear),
    LayerNormLinear(LayerNormLinear),
    LayerNormMlp(LayerNormMlp),
    GroupedLinear(GroupedLinear),
    DotProductAttention(DotProductAttention),
    MultiheadAttention(MultiheadAttention),
    TransformerLayer(TransformerLayer),
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant)] // it is boxed by its Python object
pub enum LayerSaved {
    Norm(NormSaved),
    Linear(LinearSaved),
    LayerNormLinear(LayerNormLinearSaved),
    LayerNormMlp(LayerNormMlpSaved),
    GroupedLinear(GroupedLinearSaved),
    DotProductAttention(DotProductAttentionSaved),
    MultiheadAttention(MultiheadAttentionSaved),
    TransformerLayer(TransformerLayerSaved),
}

/// The tensors that a layer is called with, or their gradients. Python passes them in this order, up to the last that
/// the layer takes.
pub struct Inputs {
    /// The query, for dot-product attention.
    pub input: Tensor,
    /// A grouped linear's offsets, the key, or the encoder's output.
    pub second: Option<Tensor>,
    pub attention_bias: Option<Tensor>,
    pub value: Option<Tensor>,
}

impl Inputs {
    pub fn into_array(self) -> [Option<Tensor>; 4] {
        [Some(self.input), self.second, self.attention_bias, self.value]
    }

    fn only(input: Tensor) -> Self {
        Self { input, second: None, attention_bias: None, value: None }
    }
}

impl From<InputGradients> for Inputs {
    fn from(gradients: InputGradients) -> Self {
        let InputGradients { input, encoder_output, attention_bias, .. } = gradients;
        Self { input, second: encoder_output, attention_bias, value: None }
    }
}

/// A layer's results, or their gradients. A returned bias is not among them, since Python has the parameter itself.
pub struct Results {
    pub output: Tensor,
    pub norm_output: Option<Tensor>,
}

impl From<Tensor> for Results {
    fn from(output: Tensor) -> Self {
        Self { output, norm_output: None }
    }
}

impl From<Outputs> for Results {
    fn from(outputs: Outputs) -> Self {
        Self { output: outputs.output, norm_output: outputs.norm_output }
    }
}

impl Layer {
    pub fn forward(&self, cx: &Context, inputs: &Inputs, attention: AttentionInputs) -> Result<(Results, LayerSaved)> {
        fn wrap<O: Into<Results>, S>(pass: (O, S), variant: fn(S) -> LayerSaved) -> (Results, LayerSaved) {
            (pass.0.into(), variant(pass.1))
        }
        let Inputs { input, second, value, .. } = inputs;
        let with_encoder_output = |attention: AttentionInputs| match second {
            Some(encoder_output) => attention.encoder_output(encoder_output),
            None => attention,
        };
        Ok(match self {
            Self::Norm(norm) => wrap(norm.forward(cx, input)?, LayerSaved::Norm),
            Self::Linear(linear) => wrap(linear.forward(cx, input)?, LayerSaved::Linear),
            Self::LayerNormLinear(linear) => wrap(linear.forward_with(cx, input)?, LayerSaved::LayerNormLinear),
            Self::LayerNormMlp(mlp) => wrap(mlp.forward_with(cx, input, None)?, LayerSaved::LayerNormMlp),
            Self::GroupedLinear(linear) => {
                wrap(linear.forward(cx, input, required(second, "m_splits")?)?, LayerSaved::GroupedLinear)
            }
            Self::DotProductAttention(core) => {
                let qkv = [input, required(second, "key_layer")?, required(value, "value_layer")?];
                wrap(core.forward(cx, qkv, &attention)?, LayerSaved::DotProductAttention)
            }
            Self::MultiheadAttention(module) => wrap(
                module.forward_with(cx, input, &with_encoder_output(attention), None)?,
                LayerSaved::MultiheadAttention,
            ),
            Self::TransformerLayer(layer) => {
                wrap(layer.forward_with(cx, input, &with_encoder_output(attention))?, LayerSaved::TransformerLayer)
            }
        })
    }

    pub fn backward(&self, cx: &Context, saved: LayerSaved, gradients: &Results) -> Result<Inputs> {
        let grad_output = &gradients.output;
        let mut all = OutputGradients::new(grad_output);
        if let Some(grad_norm_output) = &gradients.norm_output {
            all = all.norm_output(grad_norm_output);
        }
        Ok(match (self, saved) {
            (Self::Norm(norm), LayerSaved::Norm(saved)) => Inputs::only(norm.backward(cx, saved, grad_output)?),
            (Self::Linear(linear), LayerSaved::Linear(saved)) => {
                Inputs::only(linear.backward(cx, saved, grad_output)?)
            }
            (Self::LayerNormLinear(linear), LayerSaved::LayerNormLinear(saved)) => {
                linear.backward_with(cx, saved, all)?.into()
            }
            (Self::LayerNormMlp(mlp), LayerSaved::LayerNormMlp(saved)) => mlp.backward_with(cx, saved, all)?.into(),
            (Self::GroupedLinear(linear), LayerSaved::GroupedLinear(saved)) => {
                Inputs::only(linear.backward(cx, saved, grad_output)?)
            }
            (Self::DotProductAttention(core), LayerSaved::DotProductAttention(saved)) => {
                let gradients = core.backward(cx, saved, grad_output)?;
                Inputs {
                    input: gradients.query,
                    second: Some(gradients.key),
                    attention_bias: gradients.bias,
                    value: Some(gradients.value),
                }
            }
            (Self::MultiheadAttention(module), LayerSaved::MultiheadAttention(saved)) => {
                module.backward_with(cx, saved, all)?.into()
            }
            (Self::TransformerLayer(layer), LayerSaved::TransformerLayer(saved)) => {
                layer.backward_with(cx, saved, all)?.into()
            }
            _ => unreachable!("a saved value holds the module that made it"),
        })
    }
}

fn required<'a>(tensor: &'a Option<Tensor>, name: &str) -> Result<&'a Tensor> {
    tensor.as_ref().ok_or_else(|| Error::Config(Cause::new("forward", format_args!("{name} is missing"))))
}

/// Runs `$body` on whichever variant `$value` is, of an enum with one for each kind of layer.
macro_rules! for_any_layer {
    ($value:expr, $inner:ident => $body:expr) => {
        match $value {
            Self::Norm($inner) => $body,
            Self::Linear($inner) => $body,
            Self::LayerNormLinear($inner) => $body,
            Self::LayerNormMlp($inner) => $body,
            Self::GroupedLinear($inner) => $body,
            Self::DotProductAttention($inner) => $body,
            Self::MultiheadAttention($inner) => $body,
            Self::TransformerLayer($inner) => $body,
        }
    };
}

impl Module for Layer {
    fn visit(&self, visitor: &mut Visitor) {
        for_any_layer!(self, layer => layer.visit(visitor));
    }
}

impl VisitTensors for LayerSaved {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        for_any_layer!(self, saved => saved.visit_tensors(visit));
    }
}
