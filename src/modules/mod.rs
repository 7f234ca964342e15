//! Layers, forward and backward, with Transformer Engine's parameter names.
//!
//! Most implement [`Layer`](crate::train::Layer). Their `forward_with` and `backward_with` carry whatever else goes in
//! or out: masks, the norm's output, a returned bias.
//!
//! ```
//! use ottava::prelude::*;
//!
//! let device = Device::cpu()?;
//! let scope = Scope::new(&device, 0);
//! let (norm, linear) = (RmsNorm::builder(32).build(scope.at("norm"))?, Linear::builder(32, 64).build(scope.at("up"))?);
//! let cx = Context::inference(&device, Recipe::mxfp8(Format::E4M3))?;
//!
//! // The norm writes the FP8 that the linear wants, and the linear applies the activation.
//! let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
//! let (normed, _) = norm.forward_with(&cx, &input, &linear.input_quantizer(&cx))?;
//! assert!(normed.quantized().is_some());
//! let (outputs, _) = linear.forward_with(&cx, normed, Epilogue::default().activation(Activation::Relu))?;
//! assert!(outputs.output.into_dense()?.to_f32()?.iter().all(|&value| value >= 0.0));
//! # Ok::<(), ottava::Error>(())
//! ```

mod attention;
mod cross_entropy;
mod embedding;
mod experts;
mod feed_forward;
mod input_norm;
mod io;
mod layer_norm_linear;
mod linear;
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
pub use linear::*;
pub use lora::{Lora, LoraBuilder, LoraSaved};
pub use mlp::{LayerNormMlp, LayerNormMlpBuilder, LayerNormMlpSaved, Mlp, MlpBuilder, MlpSaved};
pub use norm::{LayerNorm, Norm, NormBuilder, NormSaved, RmsNorm};
pub use skip::Skip;
pub use transformer_layer::{Recompute, TransformerLayer, TransformerLayerBuilder, TransformerLayerSaved};

pub use crate::kernels::activation::Activation;
pub use crate::kernels::norm::Normalization;

/// Builder methods that each set one field.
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
