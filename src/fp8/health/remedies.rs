//! Finding what mends a tensor, by casting its values again under each other setting.

use super::Verdict;
use super::statistics::{CastStatistics, Counts};
use crate::error::Result;
use crate::fp8::{self, Format, Quantizer, Recipe, Role};
use crate::tensor::{DType, ScaledCodes, Tensor};

/// The smallest change that mends a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// Use this [margin](fp8::DelayedScaling::margin) in place of the present one.
    Margin(i32),
    /// Keep the recipe, with this format.
    Format(Format),
    /// Use this recipe, whose scales follow the values more closely.
    Recipe(Recipe),
    /// No recipe holds the values, so [keep its linear out of FP8](crate::train::keep_out_of_fp8).
    KeepOutOfFp8,
    /// The values have overflowed float16, so run the model in this dtype.
    DType(DType),
    /// A cast saturates, so NaNs and infinities come from elsewhere: the learning rate, the data or the weights.
    CheckForDivergence,
}

/// A margin takes range from the small values of every tensor. Past this one, scaling each by its own amax is better.
const MAX_ADVISED_MARGIN: i32 = 4;
/// A remedy must leave room to spare, since the next step has other values.
const MAX_SEVERITY_WHEN_MENDED: f64 = 0.75;

/// The ratio of the two types' largest codes.
const E5M2_OVER_E4M3: f32 = 57344.0 / 448.0;

/// A setting that may mend a tensor.
#[derive(Clone, Copy)]
pub(super) enum Remedy {
    Margin,
    HybridFormat,
    CurrentScaling,
    BlockScaling,
    Mxfp8,
}

impl Remedy {
    /// Those that cost the least speed come first.
    pub const ALL: [Self; 5] =
        [Self::Margin, Self::HybridFormat, Self::CurrentScaling, Self::BlockScaling, Self::Mxfp8];
}

impl CastStatistics {
    /// Counts what each remedy would flush of the `values` of this one cast. It runs no collective, since the other
    /// ranks' shards may be healthy.
    pub fn try_remedies(&mut self, recipe: Recipe, values: &Tensor) -> Result<()> {
        for remedy in Remedy::ALL {
            if let Some(codes) = self.cast_under(remedy, recipe, values)? {
                self.flushed_under[remedy as usize] = Counts::of_cast(values, &codes, f32::INFINITY)?.flushed;
            }
        }
        Ok(())
    }

    /// Gives nothing if `remedy` would not change the cast.
    fn cast_under(&self, remedy: Remedy, recipe: Recipe, values: &Tensor) -> Result<Option<ScaledCodes>> {
        let element = self.format.dtype(self.role);
        let by_scale = |element, scale: f32| fp8::cast(values, element, scale.clamp(f32::MIN_POSITIVE, f32::MAX));
        let by_recipe = |recipe| -> Result<_> {
            let operand = Quantizer::standalone(recipe, self.role)?.quantize(values)?;
            Ok(operand.quantized().and_then(|fp8| fp8.rowwise()).cloned())
        };
        let scale = self.smallest_scale;
        match remedy {
            Remedy::Margin => match (scale, self.margin, self.fitting_margin()) {
                (Some(scale), Some(old), Some(new)) => by_scale(element, scale * 2f32.powi(old - new)).map(Some),
                _ => Ok(None),
            },
            Remedy::HybridFormat if self.role == Role::Gradient && element == DType::E4M3 => match (recipe, scale) {
                // The scale still comes from the same amax, which other steps or other ranks may have set.
                (_, Some(scale)) => by_scale(DType::E5M2, scale * E5M2_OVER_E4M3).map(Some),
                (Recipe::Block { .. }, None) => by_recipe(Recipe::block(Format::Hybrid)),
                (_, None) => by_recipe(Recipe::mxfp8(Format::Hybrid)),
            },
            Remedy::CurrentScaling if matches!(recipe, Recipe::Delayed(_)) => by_recipe(Recipe::current(self.format)),
            Remedy::BlockScaling if scale.is_some() => by_recipe(Recipe::block(self.format)),
            Remedy::Mxfp8 if !matches!(recipe, Recipe::Mxfp8 { .. }) => by_recipe(self.mxfp8()),
            _ => Ok(None),
        }
    }

    /// MXFP8 in the present format, or in E4M3 if that is FP4.
    fn mxfp8(&self) -> Recipe {
        Recipe::mxfp8(if self.format == Format::E2M1 { Format::E4M3 } else { self.format })
    }

    /// The smallest margin from zero on under which nothing would have been clipped.
    fn fitting_margin(&self) -> Option<i32> {
        let missing_bits = self.range_used?.log2().ceil() as i32;
        Some(self.margin?.saturating_add(missing_bits).max(0))
    }

    pub fn advice(&self) -> Option<Advice> {
        match self.verdict() {
            Verdict::Healthy => None,
            Verdict::NotFinite if self.is_float16 => Some(Advice::DType(DType::BF16)),
            Verdict::NotFinite => Some(Advice::CheckForDivergence),
            Verdict::Clipping | Verdict::Flushing => {
                let flushes_little = |&remedy: &Remedy| {
                    self.flushing_severity(self.flushed_under[remedy as usize]) <= MAX_SEVERITY_WHEN_MENDED
                };
                let mut remedies = Remedy::ALL.into_iter().filter(flushes_little);
                Some(remedies.find_map(|remedy| self.advice_for(remedy)).unwrap_or_else(|| self.last_resort()))
            }
        }
    }

    /// The advice if no trial has mended the tensor.
    fn last_resort(&self) -> Advice {
        // A huge margin also spoils the operands that this tensor was computed from, so its trials prove nothing.
        let has_huge_margin = self.margin.is_some_and(|margin| margin > MAX_ADVISED_MARGIN);
        self.advice_for(Remedy::Margin).filter(|_| has_huge_margin).unwrap_or(Advice::KeepOutOfFp8)
    }

    /// Gives nothing if `remedy` does not reach the cause, whatever it flushed in its trials.
    fn advice_for(&self, remedy: Remedy) -> Option<Advice> {
        let is_clipping = self.clipping_severity() > 1.0;
        match remedy {
            Remedy::Margin => self.fitting_margin().filter(|&margin| margin <= MAX_ADVISED_MARGIN).map(Advice::Margin),
            // A delayed scale maps the same amax to the largest code of either type.
            Remedy::HybridFormat => (!is_clipping).then_some(Advice::Format(Format::Hybrid)),
            Remedy::CurrentScaling => {
                // A trial sees only its rank's shard. If another shard fills the range, the scale is right already.
                let is_scale_stale = is_clipping || self.range_used.is_some_and(|used| used < 0.5);
                is_scale_stale.then_some(Advice::Recipe(Recipe::current(self.format)))
            }
            Remedy::BlockScaling => Some(Advice::Recipe(Recipe::block(self.format))),
            Remedy::Mxfp8 => Some(Advice::Recipe(self.mxfp8())),
        }
    }
}
