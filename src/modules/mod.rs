//! Layers, forward and backward, with Transformer Engine's parameter names.
//!
//! Most implement [`Layer`](crate::train::Layer), whose `forward` and `backward` take one tensor and return one. Their
//! `forward_with` and `backward_with` also carry the optional inputs and outputs, such as attention masks, the norm's
//! output and a returned bias.
//!
//! ```
//! use ottava::prelude::*;
//!
//! let device = Device::cpu()?;
//! let scope = Scope::new(&device, 0);
//! let norm = RmsNorm::builder(32).build(scope.at("norm"))?;
//! let linear = Linear::builder(32, 64).build(scope.at("up"))?;
//! let cx = Context::inference(&device, Recipe::mxfp8(Format::E4M3))?;
//!
//! // The norm writes the FP8 that the linear wants, and the linear applies the activation.
//! let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
//! let (ln_out, _) = norm.forward_with(&cx, &input, &linear.input_quantizer(&cx))?;
//! assert!(ln_out.quantized().is_some());
//! let (outputs, _) = linear.forward_with(&cx, ln_out, Epilogue::default().activation(Activation::Relu))?;
//! assert!(outputs.output.into_dense()?.to_f32()?.iter().all(|&value| value >= 0.0));
//! # Ok::<(), ottava::Error>(())
//! ```

mod attention;
mod cross_entropy;
mod embedding;
mod experts;
mod input_norm;
mod io;
mod layer_norm_linear;
mod layer_norm_mlp;
mod linear;
mod linear_cross_entropy;
mod lora;
mod mlp;
mod norm;
mod projections;
mod skip;
mod transformer_layer;

pub use attention::*;
pub use cross_entropy::{CrossEntropy, CrossEntropyOutputs, CrossEntropySaved};
pub use embedding::{Embedding, EmbeddingBuilder, EmbeddingSaved};
pub use experts::*;
pub use io::{InputGradients, NormOutput, OutputGradients, Outputs, Residual};
pub use layer_norm_linear::{LayerNormLinear, LayerNormLinearBuilder, LayerNormLinearSaved};
pub use layer_norm_mlp::{LayerNormMlp, LayerNormMlpBuilder, LayerNormMlpSaved};
pub use linear::*;
pub use linear_cross_entropy::{LinearCrossEntropy, LinearCrossEntropyOutputs};
pub use lora::{Lora, LoraBuilder, LoraSaved};
pub use mlp::{Mlp, MlpBuilder, MlpSaved};
pub use norm::{LayerNorm, Norm, NormBuilder, NormSaved, RmsNorm};
pub use skip::Skip;
pub use transformer_layer::{Recompute, TransformerLayer, TransformerLayerBuilder, TransformerLayerSaved};

pub use crate::kernels::activation::Activation;
pub use crate::kernels::norm::Normalization;

/// Defines builder methods that each set one field, from lines of the form `method: Type => path.to.field;`.
macro_rules! setters {
    ($($(#[$doc:meta])+ $name:ident: $type:ty => $($field:ident).+;)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $name: $type) -> Self {
            self.$($field).+ = $name.into();
            self
        }
    )+};
}
pub(crate) use setters;

/// Implements `Layer` for a module that has `forward_with`, `backward_with` and `name`. The arguments after the saved
/// type are what `forward` passes for the optional inputs of `forward_with`.
macro_rules! impl_layer {
    ($module:ty, $saved:ty $(, $argument:expr)*) => {
        impl $crate::train::Layer for $module {
            type Saved = $saved;

            fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
                $crate::VisitTensors::visit_tensors(saved, visit);
            }

            fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, $saved)> {
                let (outputs, saved) = self.forward_with(cx, input $(, $argument)*)?;
                let output = cx.attempt(self.name(), || outputs.into_output(self.name()))?;
                Ok((output, saved))
            }

            fn backward(&self, cx: &Context, saved: $saved, grad_output: &Tensor) -> Result<Tensor> {
                let gradients = self.backward_with(cx, saved, OutputGradients::new(grad_output))?;
                cx.attempt(self.name(), || gradients.into_grad_input(self.name()))
            }
        }
    };
}
use impl_layer;
