//! How much clipping and flushing each operand of a linear tolerates.

use std::fmt;

use super::statistics::CastStatistics;
use crate::fp8::{Format, Role};

/// Whether a tensor's casts lost more than rounding does, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// It fits its range. A few values may still have been clipped or flushed, as in any run.
    Healthy,
    /// Too many values underflowed to zero.
    Flushing,
    /// Values overflowed the scale: many of them, or some by far.
    Clipping,
    /// It held NaNs or infinities before its cast.
    NotFinite,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Healthy => "healthy",
            Self::Flushing => "flushing",
            Self::Clipping => "clipping",
            Self::NotFinite => "not finite",
        })
    }
}

/// Clipping by up to this factor moves a value no more than rounding to E5M2 can.
const ROUNDING_FACTOR: f64 = 1.125;
/// The share of the nonzero values that may be clipped, if the amax is clipped by more than [`ROUNDING_FACTOR`].
const TOLERATED_CLIPPED_SHARE: f64 = 0.01;

/// The most that a healthy tensor loses.
struct Tolerance {
    /// The factor by which its amax is clipped.
    range_used: f64,
    /// The share of its nonzero values that are flushed.
    flushed_share: f64,
}

impl Tolerance {
    fn of(role: Role) -> Self {
        match role {
            // Weights move little in a step, and are bell-shaped. From about this share on, underflow adds more error
            // to such values than E4M3's rounding does.
            Role::Weight => Self { range_used: 1.25, flushed_share: 0.05 },
            // The amax may double from one batch to the next. Activation functions leave many values near zero, and
            // beside the massive activations of a trained model a tenth of them underflow without harm.
            Role::Input => Self { range_used: 3.0, flushed_share: 0.15 },
            // Gradients have heavy tails. Clipping a spike is much like gradient clipping, and the tokens whose
            // gradients are tiny add next to nothing to wgrad's sum.
            Role::Gradient => Self { range_used: 4.0, flushed_share: 0.25 },
        }
    }
}

/// FP4 flushes whatever is below a 24th of its block's amax, which is a tenth or more of any bell-shaped values.
fn tolerated_fp4_flushed_share(role: Role) -> f64 {
    match role {
        Role::Weight => 0.4,
        Role::Input => 0.7,
        Role::Gradient => 0.8,
    }
}

impl CastStatistics {
    pub fn verdict(&self) -> Verdict {
        if self.not_finite > 0 {
            Verdict::NotFinite
        } else if !self.is_out_of_range() {
            Verdict::Healthy
        } else if self.clipping_severity() > self.flushing_severity(self.flushed) {
            Verdict::Clipping
        } else {
            Verdict::Flushing
        }
    }

    /// See [`super::TensorHealth::severity`].
    pub fn severity(&self) -> f64 {
        if self.not_finite > 0 {
            // None are tolerated, and one spreads to all that is computed from it. So their number says nothing.
            return f64::INFINITY;
        }
        self.clipping_severity().max(self.flushing_severity(self.flushed))
    }

    /// Whether the values are finite, but too many or too far outside the range of their scale.
    pub fn is_out_of_range(&self) -> bool {
        self.not_finite == 0 && self.severity() > 1.0
    }

    pub fn clipping_severity(&self) -> f64 {
        let range_used = f64::from(self.range_used.unwrap_or(0.0)).max(1.0);
        let by_factor = range_used.ln() / Tolerance::of(self.role).range_used.ln();
        if range_used <= ROUNDING_FACTOR {
            return by_factor;
        }
        by_factor.max(self.share_of_nonzero(self.clipped) / TOLERATED_CLIPPED_SHARE)
    }

    /// The severity of flushing this many of the values.
    pub fn flushing_severity(&self, flushed: u64) -> f64 {
        let tolerated_share = match self.format {
            Format::E2M1 => tolerated_fp4_flushed_share(self.role),
            _ => Tolerance::of(self.role).flushed_share,
        };
        self.share_of_nonzero(flushed) / tolerated_share
    }

    /// Zeros, as from ReLU or from tokens without a loss, would make any fault look small.
    fn share_of_nonzero(&self, count: u64) -> f64 {
        count as f64 / self.nonzero.max(1) as f64
    }
}
