//! The strings that Transformer Engine's keyword arguments take, each with what it means in ottava.

use ottava::modules::{Scoring, Softmax};
use ottava::prelude::*;

use super::module::{BiasType, ParallelMode};

pub const NORMS: [(&str, Normalization); 2] = [("LayerNorm", Normalization::Layer), ("RMSNorm", Normalization::Rms)];
pub const QK_NORMS: [(&str, Normalization); 3] =
    [("LayerNorm", Normalization::Layer), ("RMSNorm", Normalization::Rms), ("L2Normalization", Normalization::L2)];
pub const SOFTMAXES: [(&str, Softmax); 3] =
    [("vanilla", Softmax::Vanilla), ("off-by-one", Softmax::OffByOne), ("learnable", Softmax::Learnable)];
pub const SCORINGS: [(&str, Scoring); 2] = [("softmax", Scoring::Softmax), ("sigmoid", Scoring::Sigmoid)];
pub const LAYOUTS: [(&str, Layout); 3] =
    [("sbhd", Layout::SequenceFirst), ("bshd", Layout::BatchFirst), ("thd", Layout::Packed)];
pub const MASK_TYPES: [(&str, MaskType); 7] = [
    ("no_mask", MaskType::NoMask),
    ("causal", MaskType::Causal),
    ("causal_bottom_right", MaskType::CausalBottomRight),
    ("padding", MaskType::Padding),
    ("padding_causal", MaskType::PaddingCausal),
    ("padding_causal_bottom_right", MaskType::PaddingCausalBottomRight),
    ("arbitrary", MaskType::Arbitrary),
];
pub const ACTIVATIONS: [(&str, Activation); 14] = [
    ("gelu", Activation::Gelu),
    ("gelu_erf", Activation::GeluErf),
    ("qgelu", Activation::QGelu),
    ("relu", Activation::Relu),
    ("srelu", Activation::SRelu),
    ("silu", Activation::Silu),
    ("geglu", Activation::GeGlu),
    ("geglu_erf", Activation::GeGluErf),
    ("qgeglu", Activation::QGeGlu),
    ("reglu", Activation::ReGlu),
    ("sreglu", Activation::SReGlu),
    ("swiglu", Activation::SwiGlu),
    ("glu", Activation::Glu),
    ("clamped_swiglu", Activation::CLAMPED_SWIGLU),
];
pub const BIAS_TYPES: [(&str, BiasType); 4] = [
    ("no_bias", BiasType::None),
    ("alibi", BiasType::Alibi),
    ("pre_scale_bias", BiasType::PreScale),
    ("post_scale_bias", BiasType::PostScale),
];
pub const PARALLEL_MODES: [(&str, ParallelMode); 2] = [("column", ParallelMode::Column), ("row", ParallelMode::Row)];
