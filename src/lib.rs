//! Transformer layers that train and infer in FP8, on one rank or many.
//!
//! Start at [`modules`] for the layers, [`train`] for steps and parameters, [`fp8`] for recipes, [`comm`] for ranks,
//! [`checkpoint`] for saving a run, [`plan`] for costs and [`models`] for pretrained networks.

mod device;
mod error;
mod files;
mod kernels;
mod sync;
mod tensor;

pub mod checkpoint;
pub mod comm;
pub mod fp8;
pub mod limits;
pub mod models;
pub mod modules;
pub mod ops;
pub mod optim;
pub mod plan;
pub mod train;

pub use device::{
    CpuOptions, Device, ForeignBuffer, ForeignStream, GemmKernel, InstructionSet, Loan, MAX_THREADS, MemoryStats,
    Tuning,
};
pub use error::{Cause, Error, Result};
pub use half::{bf16, f16};
pub use tensor::{
    CodeType, CompressedTensor, Compression, DType, Element, Operand, QuantizedTensor, ScaleLayout, ScaledCodes, Shape,
    Tensor,
};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// The names that most programs need.
pub mod prelude {
    pub use crate::comm::{Group, Mesh, Parallel};
    pub use crate::fp8::{DelayedScaling, Format, Quantizer, Recipe};
    pub use crate::modules::{
        Activation, AttentionInputs, CrossEntropy, DotProductAttention, Embedding, Epilogue, Experts, GroupedLinear,
        KvCache, LayerNorm, LayerNormLinear, LayerNormMlp, Linear, Lora, MaskType, Mlp, Moe, MultiheadAttention, Norm,
        NormOutput, Normalization, OutputGradients, Recompute, RmsNorm, Router, TransformerLayer,
    };
    pub use crate::ops::{self, Dropout, Rope};
    pub use crate::optim::{AdamW, ParameterGroup};
    pub use crate::train::{
        Autocast, Batch, Context, Graph, Init, Layer, Layout, Module, Parameter, Scope, Step, Visitor,
    };
    pub use crate::{Compression, DType, Device, Tensor};
}
