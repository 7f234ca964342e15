//! What decides the scores and who sees whom.

use crate::error::{Result, ensure};
use crate::ops::Dropout;
use crate::plan::{Cost, Workload};

/// Which keys a query may see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MaskType {
    /// All.
    NoMask,
    /// Query `i` sees the keys up to `i`.
    #[default]
    Causal,
    /// Causal, with the last query seeing the last key.
    CausalBottomRight,
    /// The mask marks padding, which hides queries as well as keys. Packed tokens need no mask.
    Padding,
    /// [`Self::Padding`] and [`Self::Causal`].
    PaddingCausal,
    /// [`Self::Padding`] and [`Self::CausalBottomRight`].
    PaddingCausalBottomRight,
    /// The mask alone decides.
    Arbitrary,
}

impl MaskType {
    pub(super) fn has_padding(self) -> bool {
        matches!(self, Self::Padding | Self::PaddingCausal | Self::PaddingCausalBottomRight)
    }

    pub(super) fn is_causal(self) -> bool {
        !matches!(self, Self::NoMask | Self::Padding | Self::Arbitrary)
    }

    /// Whether the diagonal, from which windows and ALiBi measure, ends in the last query and key.
    pub(super) fn is_bottom_right(self) -> bool {
        !matches!(self, Self::Causal | Self::PaddingCausal)
    }
}

/// How many keys a query sees on each side of its diagonal. `None` is no limit, and a causal mask sees none ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    /// Earlier keys.
    pub behind: Option<usize>,
    /// Later keys.
    pub ahead: Option<usize>,
}

/// What the softmax's denominator holds beside the keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Softmax {
    /// Nothing.
    #[default]
    Vanilla,
    /// One.
    OffByOne,
    /// An attention sink: the exponential of the parameter `softmax_offset`, which has one value per head.
    Learnable,
}

#[derive(Clone, Debug)]
pub(in crate::modules) struct AttentionSettings {
    pub heads: usize,
    pub groups: Option<usize>,
    pub mask_type: MaskType,
    pub window: Window,
    pub scale: Option<f32>,
    pub alibi: bool,
    pub softmax: Softmax,
    pub dropout: f32,
}

impl AttentionSettings {
    pub fn new(heads: usize, dropout: f32) -> Self {
        Self {
            heads,
            groups: None,
            mask_type: MaskType::Causal,
            window: Window::default(),
            scale: None,
            alibi: false,
            softmax: Softmax::Vanilla,
            dropout,
        }
    }

    pub fn groups(&self) -> usize {
        self.groups.unwrap_or(self.heads)
    }

    /// How many keys a query sees behind its own, and ahead.
    pub fn reach(&self) -> [Option<usize>; 2] {
        [self.window.behind, if self.mask_type.is_causal() { Some(0) } else { self.window.ahead }]
    }

    pub fn cost(&self, workload: &Workload, channels: usize) -> Result<Cost> {
        workload.check()?;
        self.check("DotProductAttention", workload.ranks)?;
        let sinks = if self.softmax == Softmax::Learnable { workload.share(self.heads) } else { 0.0 };
        Ok(workload.parameter(sinks, false).then(workload.attention(
            [self.heads, self.groups()],
            channels,
            self.reach(),
        )))
    }

    pub fn check(&self, name: &str, ranks: usize) -> Result<()> {
        let heads = self.heads;
        let groups = self.groups();
        ensure!(
            heads > 0 && groups > 0,
            Config,
            name,
            "there are {heads} heads in {groups} key/value groups; use at least 1 of each"
        );
        ensure!(
            heads.is_multiple_of(groups),
            Config,
            name,
            "{heads} heads do not divide into {groups} key/value groups"
        );
        ensure!(heads.is_multiple_of(ranks), Config, name, "{heads} heads do not divide among {ranks} ranks");
        ensure!(
            groups.is_multiple_of(ranks),
            Config,
            name,
            "{groups} key/value groups do not divide among {ranks} ranks"
        );
        ensure!(self.scale.is_none_or(f32::is_finite), Config, name, "the softmax scale must be finite");
        Dropout::check_probability(name, "the attention dropout", self.dropout).map(drop)
    }
}

macro_rules! attention_setters {
    ($($field:ident).+) => {
        $crate::modules::setters! {
            /// The key/value heads, each shared by as many query heads. Default: one per query head.
            gqa_groups: usize => $($field).+.groups;
            /// Default: causal.
            mask_type: $crate::modules::MaskType => $($field).+.mask_type;
            /// Default: no limit.
            window: $crate::modules::Window => $($field).+.window;
            /// The factor of the scores. Default: one over the square root of a head's channels.
            softmax_scale: f32 => $($field).+.scale;
            /// Whether scores fall with distance, at a slope that follows the global head index. Default: no.
            alibi: bool => $($field).+.alibi;
            /// Default: vanilla.
            softmax: $crate::modules::Softmax => $($field).+.softmax;
            /// The probability of dropping an attention weight. Default, as in Transformer Engine: 0 for
            /// [`DotProductAttention`](crate::modules::DotProductAttention), and 0.1 elsewhere.
            attention_dropout: f32 => $($field).+.dropout;
        }
    };
}
pub(in crate::modules) use attention_setters;
