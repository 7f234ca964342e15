//! Learning rate schedules.

use std::f64::consts::PI;

use crate::error::{Result, ensure};
use crate::modules::setters;

/// The learning rate of each update: a linear warm-up to a peak, and then a decay.
///
/// ```
/// use ottava::optim::Schedule;
///
/// let schedule = Schedule::linear(1.0).warmup_steps(2);
/// let rates: Vec<_> = (1..=6).map(|step| schedule.learning_rate(step, 6)).collect();
/// assert_eq!(rates, [0.0, 0.5, 1.0, 0.75, 0.5, 0.25]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f32,
    warmup_steps: usize,
    decay: Decay,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Decay {
    Constant,
    Linear,
    Cosine,
    InverseSquareRoot,
}

impl Schedule {
    /// Stays at `peak`, like `constant_with_warmup` in `transformers`.
    pub fn constant(peak: f32) -> Self {
        Self { peak, warmup_steps: 0, decay: Decay::Constant }
    }

    /// Falls to zero in a straight line, like `linear` in `transformers`.
    pub fn linear(peak: f32) -> Self {
        Self { decay: Decay::Linear, ..Self::constant(peak) }
    }

    /// Falls to zero along half a period of a cosine, like `cosine` in `transformers`.
    pub fn cosine(peak: f32) -> Self {
        Self { decay: Decay::Cosine, ..Self::constant(peak) }
    }

    /// Falls with the inverse square root of the step, whatever the run's length.
    pub fn inverse_square_root(peak: f32) -> Self {
        Self { decay: Decay::InverseSquareRoot, ..Self::constant(peak) }
    }

    setters! {
        /// The updates over which the rate rises. As in `transformers` the first one's rate is zero, except that
        /// [`Self::inverse_square_root`] starts one update further. Default: 0.
        warmup_steps: usize => warmup_steps;
    }

    /// The rate of update number `step`, counted from one, in a run of `total_steps`.
    pub fn learning_rate(&self, step: usize, total_steps: usize) -> f32 {
        let earlier_steps = step.saturating_sub(1);
        let decay_steps = total_steps.saturating_sub(self.warmup_steps).max(1);
        let decay_progress = (earlier_steps.saturating_sub(self.warmup_steps) as f64 / decay_steps as f64).min(1.0);
        let factor = match self.decay {
            Decay::InverseSquareRoot => {
                let warmup_progress = step as f32 / self.warmup_steps.max(1) as f32;
                warmup_progress.min(warmup_progress.sqrt().recip()).into()
            }
            _ if earlier_steps < self.warmup_steps => earlier_steps as f64 / self.warmup_steps as f64,
            Decay::Constant => 1.0,
            Decay::Linear => 1.0 - decay_progress,
            Decay::Cosine => 0.5 * (1.0 + (PI * decay_progress).cos()),
        };
        (f64::from(self.peak) * factor) as f32
    }

    pub(crate) fn check(&self) -> Result<()> {
        let peak = self.peak;
        ensure!(peak.is_finite() && peak >= 0.0, Config, "Schedule", "the learning rate is {peak}; use zero or more");
        Ok(())
    }
}
