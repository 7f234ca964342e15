//! Dynamic loss scaling, which keeps float16 gradients in range.

use crate::error::{Result, ensure};
use crate::kernels::adamw::SCALE_RANGE;

/// A factor for the loss's gradient. It halves when an update is skipped, and doubles after enough good ones in a row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct LossScaling {
    pub(super) initial: f32,
    pub(super) growth_interval: u32,
}

impl Default for LossScaling {
    fn default() -> Self {
        Self { initial: 65536.0, growth_interval: 2000 }
    }
}

impl LossScaling {
    /// The initial scale, from 2⁻²⁴ to 2²⁴. A power of two changes no bit that stays in range. Default: 2¹⁶.
    pub fn initial(self, initial: f32) -> Self {
        Self { initial, ..self }
    }

    /// The good updates in a row after which it doubles, up to 2²⁴. Default: 2000.
    pub fn growth_interval(self, growth_interval: u32) -> Self {
        Self { growth_interval, ..self }
    }

    pub(super) fn check(self) -> Result<()> {
        let Self { initial, growth_interval } = self;
        ensure!(SCALE_RANGE.contains(&initial), Config, "LossScaling", "the first scale is {initial}; use 2⁻²⁴ to 2²⁴");
        ensure!(
            (1..=1 << 24).contains(&growth_interval),
            Config,
            "LossScaling",
            "the growth interval is {growth_interval}; use 1 to 2²⁴"
        );
        Ok(())
    }
}
