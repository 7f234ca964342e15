//! Each recipe as data: the cast that it gives to each operand of a linear.
//!
//! This is the only place that tells the recipes' casts apart. A new format adds a row to [`Recipe::cast_description`].

use super::fp4_recipes::Fp4Settings;
use super::{DelayedScaling, Mxfp4Scaling, Recipe, Role, ScaleRounding};
use crate::kernels::quantize::{BlockShape, CastFormat, Rounding, ScaleType, fp4};
use crate::tensor::{DType, RowForm};

/// How one operand is cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CastDescription {
    pub format: CastFormat,
    pub amax: AmaxSource,
}

/// Where the amax that sets a scale comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AmaxSource {
    /// From the amaxes of earlier steps. The scale is known in advance, so the cast joins the kernel that computes the
    /// values, and that kernel also measures the amax for later steps.
    History(DelayedScaling),
    /// From the whole tensor, which takes one pass to measure and another to cast.
    Tensor {
        /// Whether a shard that is never gathered keeps its own amax, which saves an all-reduce.
        is_local: bool,
    },
    /// From each block, while the cast has it in cache or in registers.
    Block,
}

impl Recipe {
    /// The cast of a linear's operand `role`.
    pub(crate) fn cast_description(self, role: Role) -> CastDescription {
        let element = self.format().dtype(role);
        let describe = |block, scale, amax| CastDescription { format: CastFormat::new(element, block, scale), amax };
        match (self, role) {
            (Self::Delayed(settings), _) => describe(BlockShape::Tensor, ScaleType::F32, AmaxSource::History(settings)),
            (Self::Current(settings), _) => {
                describe(BlockShape::Tensor, ScaleType::F32, AmaxSource::Tensor { is_local: settings.local_amax })
            }
            (Self::Block { .. }, Role::Weight) => {
                describe(BlockShape::Square(128), ScaleType::PowerOfTwo, AmaxSource::Block)
            }
            (Self::Block { .. }, _) => describe(BlockShape::Vector(128), ScaleType::PowerOfTwo, AmaxSource::Block),
            (Self::Mxfp8 { .. }, _) => describe(BlockShape::Vector(32), ScaleType::E8M0, AmaxSource::Block),
            (Self::Nvfp4(settings), _) => CastDescription {
                format: settings.common.cast_format(role, 16, ScaleType::E4M3),
                amax: AmaxSource::Tensor { is_local: false },
            },
            (Self::Mxfp4(settings), _) => {
                let scale = match settings.scale_rounding {
                    ScaleRounding::Up => ScaleType::E8M0,
                    ScaleRounding::Down => ScaleType::E8M0RoundedDown,
                };
                CastDescription { format: settings.common.cast_format(role, 32, scale), amax: AmaxSource::Block }
            }
        }
    }

    /// The recipe whose casts take this one's place under batch invariance.
    ///
    /// An input's per-tensor scale comes from all tokens of this batch or of earlier ones, and a delayed weight's from
    /// earlier steps. Block scaling takes each token's scales from that token, and a weight's from its present values.
    /// All three operands change together, because tensor cores need both sides of a GEMM scaled alike. NVFP4
    /// has a scale for the whole tensor too, so MXFP4 takes its place.
    pub(crate) fn batch_invariant(self) -> Self {
        match self {
            _ if self.cast_description(Role::Input).amax == AmaxSource::Block => self,
            Self::Nvfp4(settings) => Mxfp4Scaling::default()
                .hadamard_transform(settings.common.hadamard_transform)
                .stochastic_rounding(settings.common.stochastic_rounding)
                .into(),
            _ => Self::block(self.format()),
        }
    }
}

impl Fp4Settings {
    fn cast_format(self, role: Role, block_length: usize, scale: ScaleType) -> CastFormat {
        let format = CastFormat::new(DType::E2M1X2, BlockShape::Vector(block_length), scale);
        let columnwise_rows = if self.hadamard_transform { RowForm::Hadamard } else { RowForm::Padded };
        match role {
            Role::Weight if self.square_weight_tiles => {
                CastFormat { block: BlockShape::Square(block_length), ..format }
            }
            Role::Weight => format,
            Role::Gradient if self.stochastic_rounding => {
                CastFormat { columnwise_rows, rounding: Rounding::Stochastic, ..format }
            }
            Role::Input | Role::Gradient => CastFormat { columnwise_rows, ..format },
        }
    }
}

impl CastDescription {
    /// The settings of the amax history, if the cast keeps one.
    pub fn history(self) -> Option<DelayedScaling> {
        match self.amax {
            AmaxSource::History(settings) => Some(settings),
            AmaxSource::Tensor { .. } | AmaxSource::Block => None,
        }
    }

    /// Whether the kernel that computes a tensor can also cast it, once the scale is known.
    pub fn can_be_fused(self) -> bool {
        !self.format.is_fp4()
    }

    /// Whether every cast measures the whole tensor first.
    pub fn measures_first(self) -> bool {
        matches!(self.amax, AmaxSource::Tensor { .. })
    }

    /// Whether the ranks that hold shards of the tensor must agree on a measured amax.
    ///
    /// Shards whose codes will be gathered always must, because the gathered tensor has one scale.
    pub fn shares_amax(self, is_gathered: bool) -> bool {
        is_gathered || self.amax != AmaxSource::Tensor { is_local: true }
    }

    /// The magnitude that the amax is scaled to: the largest code, divided by 2 to the power of the margin.
    pub fn target_max(self) -> f32 {
        let Some(largest_code) = self.format.element.fp8_max() else { return fp4::NVFP4_MAX };
        let margin = self.history().map_or(0, |settings| settings.margin);
        largest_code * 0.5f32.powi(margin)
    }
}
