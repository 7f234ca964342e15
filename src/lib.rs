//! Transformer layers that train and infer in FP8, on one rank or many.
//!
//! ```
//! use ottava::prelude::*;
//!
//! let device = Device::auto()?;
//! let scope = Scope::new(&device, 0);
//! let layer = TransformerLayer::builder(64, 256, 4).activation(Activation::SwiGlu).build(scope.at("layers.0"))?;
//! let mut optimizer = AdamW::new([ParameterGroup::new(&layer)])?.clipping(1.0)?;
//! let autocast = Autocast::new(&device, Recipe::delayed(Format::Hybrid))?;
//!
//! let input = Tensor::full(&device, &[16, 2, 64], DType::F32, 0.5)?;
//! autocast.step(&layer, |cx| {
//!     let (output, saved) = layer.forward(cx, &input)?;
//!     // Half the sum of squares is a loss whose gradient is the output itself.
//!     layer.backward(cx, saved, &output)
//! })?;
//! let norm = optimizer.step(1e-3)?.to_scalar()?;
//! assert!(norm > 0.0);
//! # Ok::<(), ottava::Error>(())
//! ```
//!
//! Start at [`modules`] for the layers, [`train`] for steps and parameters, [`fp8`] for recipes and [`comm`] for ranks.

mod device;
mod error;
mod kernels;
mod sync;
mod tensor;

pub mod comm;
pub mod fp8;
pub mod modules;
pub mod ops;
pub mod optim;
pub mod train;

pub use device::{CpuOptions, Device, InstructionSet, MAX_THREADS, MemoryStats};
pub use error::{Cause, Error, Result};
pub use half::{bf16, f16};
pub use tensor::{DType, Element, Operand, QuantizedTensor, ScaleLayout, ScaledCodes, Shape, Tensor};

/// The names that most programs need.
pub mod prelude {
    pub use crate::comm::{Group, Mesh, Parallel};
    pub use crate::fp8::{DelayedScaling, Format, Quantizer, Recipe};
    pub use crate::modules::{
        Activation, AttentionInputs, CrossEntropy, DotProductAttention, Embedding, Epilogue, LayerNorm,
        LayerNormLinear, LayerNormMlp, Linear, MaskType, Mlp, MultiheadAttention, Norm, NormOutput, Normalization,
        OutputGradients, RmsNorm, TransformerLayer,
    };
    pub use crate::ops::{self, Dropout, Rope};
    pub use crate::optim::{AdamW, ParameterGroup};
    pub use crate::train::{Autocast, Batch, Context, Init, Layer, Layout, Module, Parameter, Scope, Step, Visitor};
    pub use crate::{DType, Device, Tensor};
}
