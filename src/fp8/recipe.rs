//! The FP8 and FP4 recipes and their settings, as users choose them. `description.rs` turns them into casts.

use super::{Mxfp4Scaling, Nvfp4Scaling};
use crate::error::{Result, ensure};
use crate::kernels::quantize::Rounding;
use crate::tensor::{DType, RowForm};

/// The types that a linear's operands are cast to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// E4M3 for inputs and weights, and E5M2 for gradients.
    #[default]
    Hybrid,
    /// E4M3 for all.
    E4M3,
    /// E5M2 for all.
    E5M2,
    /// FP4 for all. It is the format of NVFP4 and MXFP4, and no other recipe takes it.
    E2M1,
}

/// One of a linear's three operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// The input.
    Input,
    /// The weight.
    Weight,
    /// The output's gradient.
    Gradient,
}

impl Format {
    /// The type of one operand's codes.
    pub fn dtype(self, role: Role) -> DType {
        match (self, role) {
            (Self::E2M1, _) => DType::E2M1X2,
            (Self::E5M2, _) | (Self::Hybrid, Role::Gradient) => DType::E5M2,
            _ => DType::E4M3,
        }
    }
}

/// How a linear's operands are cast, and where their scales come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recipe {
    /// One scale per tensor, from the amaxes of earlier steps. A cast takes one pass.
    Delayed(DelayedScaling),
    /// One scale per tensor, from its own amax. A cast takes two passes.
    Current(CurrentScaling),
    /// A power of two for each block of 128 values, and for each 128 x 128 tile of a weight.
    #[non_exhaustive]
    Block {
        /// The FP8 types.
        format: Format,
        /// See [`Recipe::with_fp8_attention`].
        attention: Fp8Attention,
    },
    /// An E8M0 scale for each block of 32 values.
    #[non_exhaustive]
    Mxfp8 {
        /// The FP8 types.
        format: Format,
        /// See [`Recipe::with_fp8_attention`].
        attention: Fp8Attention,
    },
    /// FP4 with an E4M3 scale for each block of 16 values, and an f32 scale for the tensor.
    Nvfp4(Nvfp4Scaling),
    /// FP4 with an E8M0 scale for each block of 32 values.
    Mxfp4(Mxfp4Scaling),
}

/// How much of attention runs in FP8.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fp8Attention {
    /// None of it.
    #[default]
    Off,
    /// Transformer Engine's `fp8_dpa`: the queries, keys, values, probabilities and output are cast to E4M3.
    DotProduct,
    /// Its `fp8_mha`: the same, but the output's only cast is the one that the output projection needs.
    Multihead,
}

impl Recipe {
    /// Delayed scaling with its defaults.
    pub fn delayed(format: Format) -> Self {
        DelayedScaling::new(format).into()
    }

    /// Current scaling with its defaults.
    pub fn current(format: Format) -> Self {
        CurrentScaling::new(format).into()
    }

    /// Block scaling.
    pub fn block(format: Format) -> Self {
        Self::Block { format, attention: Fp8Attention::Off }
    }

    /// MXFP8.
    pub fn mxfp8(format: Format) -> Self {
        Self::Mxfp8 { format, attention: Fp8Attention::Off }
    }

    /// NVFP4 with its defaults, which are Transformer Engine's.
    pub fn nvfp4() -> Self {
        Nvfp4Scaling::default().into()
    }

    /// MXFP4 with its defaults.
    pub fn mxfp4() -> Self {
        Mxfp4Scaling::default().into()
    }

    /// This recipe with attention's forward pass in FP8 too. Default: off.
    ///
    /// Its backward pass runs in the module's dtype, on the FP8 values. Attention with a KV cache or under batch
    /// invariance stays out of FP8, and so does one whose projections are all
    /// [kept out](crate::train::keep_out_of_fp8). Only Hopper gains speed from it.
    #[must_use]
    pub fn with_fp8_attention(mut self, setting: Fp8Attention) -> Self {
        *self.attention_mut() = setting;
        self
    }

    /// See [`Self::with_fp8_attention`].
    pub fn fp8_attention(mut self) -> Fp8Attention {
        *self.attention_mut()
    }

    fn attention_mut(&mut self) -> &mut Fp8Attention {
        match self {
            Self::Delayed(settings) => &mut settings.attention,
            Self::Current(settings) => &mut settings.attention,
            Self::Block { attention, .. } | Self::Mxfp8 { attention, .. } => attention,
            Self::Nvfp4(settings) => &mut settings.common.attention,
            Self::Mxfp4(settings) => &mut settings.common.attention,
        }
    }

    /// Whether gradients are rounded at random, so that training needs a seed even without dropout.
    pub fn rounds_stochastically(self) -> bool {
        self.cast_description(Role::Gradient).format.rounding == Rounding::Stochastic
    }

    /// Whether wgrad's operands go through a Hadamard transform.
    pub fn has_hadamard_transform(self) -> bool {
        self.cast_description(Role::Gradient).format.columnwise_rows == RowForm::Hadamard
    }

    /// What a per-tensor scale maps the amax of the operand `role` to. The scale is this over that amax.
    pub fn target_max(self, role: Role) -> f32 {
        self.cast_description(role).target_max()
    }

    /// The types of the codes.
    pub fn format(self) -> Format {
        match self {
            Self::Delayed(DelayedScaling { format, .. }) | Self::Current(CurrentScaling { format, .. }) => format,
            Self::Block { format, .. } | Self::Mxfp8 { format, .. } => format,
            Self::Nvfp4(_) | Self::Mxfp4(_) => Format::E2M1,
        }
    }

    /// The [margin](DelayedScaling::margin) of delayed scaling. The other recipes have none, which is 0.
    pub fn margin(self) -> i32 {
        if let Self::Delayed(settings) = self { settings.margin } else { 0 }
    }

    /// Whether the fprop GEMM may [keep its sums in the tensor cores](DelayedScaling::fast_accumulation).
    pub fn accumulates_fast(self) -> bool {
        match self {
            Self::Delayed(settings) => settings.fast_accumulation,
            Self::Current(settings) => settings.fast_accumulation,
            Self::Block { .. } | Self::Mxfp8 { .. } | Self::Nvfp4(_) | Self::Mxfp4(_) => false,
        }
    }

    pub(crate) fn check(self) -> Result<Self> {
        ensure!(
            self.format() != Format::E2M1 || matches!(self, Self::Nvfp4(_) | Self::Mxfp4(_)),
            Config,
            "recipe",
            "the format E2M1 is for the NVFP4 and MXFP4 recipes; use one of those, or an FP8 format"
        );
        if let Self::Delayed(DelayedScaling { margin, history_len, .. }) = self {
            let max_margin = DelayedScaling::MAX_MARGIN;
            let max_len = DelayedScaling::MAX_HISTORY_LEN;
            ensure!(
                margin.unsigned_abs() <= max_margin,
                Config,
                "recipe",
                "the margin is {margin}; use -{max_margin} to {max_margin}"
            );
            ensure!(
                (1..=max_len).contains(&history_len),
                Config,
                "recipe",
                "the amax history length is {history_len}; use 1 to {max_len}"
            );
        }
        Ok(self)
    }
}

/// Which amax of the history sets a delayed scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AmaxAlgorithm {
    /// The largest.
    #[default]
    Max,
    /// The newest.
    MostRecent,
}

/// The scale that delayed scaling uses while the amax history is still empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FirstScale {
    /// From the tensor itself, so that the first step neither clips nor flushes to zero.
    #[default]
    Measured,
    /// One, as in Transformer Engine.
    One,
}

/// The settings of [`Recipe::Delayed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct DelayedScaling {
    format: Format,
    pub(super) margin: i32,
    pub(super) history_len: usize,
    pub(super) algorithm: AmaxAlgorithm,
    pub(super) first_scale: FirstScale,
    fast_accumulation: bool,
    attention: Fp8Attention,
}

impl DelayedScaling {
    /// The largest margin, in either direction.
    pub const MAX_MARGIN: u32 = 64;
    /// The longest history.
    pub const MAX_HISTORY_LEN: usize = 1 << 20;

    /// The defaults.
    pub fn new(format: Format) -> Self {
        Self {
            format,
            margin: 0,
            history_len: 1024,
            algorithm: AmaxAlgorithm::Max,
            first_scale: FirstScale::Measured,
            fast_accumulation: false,
            attention: Fp8Attention::Off,
        }
    }

    /// Divides each scale by 2 to this power, which leaves room for values above the amax. Default: 0.
    pub fn margin(self, margin: i32) -> Self {
        Self { margin, ..self }
    }

    /// The number of steps whose amaxes are kept. A change takes effect at the end of the next step. Default: 1024.
    pub fn history_len(self, history_len: usize) -> Self {
        Self { history_len, ..self }
    }

    /// Which amax of the history sets the scale. Default: the largest.
    pub fn algorithm(self, algorithm: AmaxAlgorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// The scale while the history is empty. Default: measured.
    pub fn first_scale(self, first_scale: FirstScale) -> Self {
        Self { first_scale, ..self }
    }

    /// Lets the fprop GEMM accumulate wholly in FP8 tensor cores, which keep about 13 bits. Default: off.
    ///
    /// The Hopper kernel and cuBLASLt then stop promoting partial sums to f32, and other kernels still do. Long sums of
    /// one sign then come out too small, by several percent from a few thousand products on.
    pub fn fast_accumulation(self, fast_accumulation: bool) -> Self {
        Self { fast_accumulation, ..self }
    }
}

/// The settings of [`Recipe::Current`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct CurrentScaling {
    format: Format,
    pub(super) local_amax: bool,
    fast_accumulation: bool,
    attention: Fp8Attention,
}

impl CurrentScaling {
    /// The defaults.
    pub fn new(format: Format) -> Self {
        Self { format, local_amax: false, fast_accumulation: false, attention: Fp8Attention::Off }
    }

    /// Lets each shard of a tensor that is never gathered keep its own scale, which saves its all-reduce. Default: off.
    pub fn local_amax(self, local_amax: bool) -> Self {
        Self { local_amax, ..self }
    }

    /// See [`DelayedScaling::fast_accumulation`]. Default: off.
    pub fn fast_accumulation(self, fast_accumulation: bool) -> Self {
        Self { fast_accumulation, ..self }
    }
}

/// Lets settings go straight to whatever takes a recipe, or an optional one.
macro_rules! recipes_from_settings {
    ($($settings:ident => $variant:ident),+) => {$(
        impl From<$settings> for Recipe {
            fn from(settings: $settings) -> Self {
                Self::$variant(settings)
            }
        }

        impl From<$settings> for Option<Recipe> {
            fn from(settings: $settings) -> Self {
                Some(settings.into())
            }
        }
    )+};
}

recipes_from_settings!(
    DelayedScaling => Delayed,
    CurrentScaling => Current,
    Nvfp4Scaling => Nvfp4,
    Mxfp4Scaling => Mxfp4
);
