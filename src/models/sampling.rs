//! Choosing a token from its logits.

use crate::error::{Result, ensure};
use crate::kernels::random::Key;

const NAME: &str = "Sampling";

/// How the next token is chosen. Temperature applies first, then top-k, then top-p.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    seed: u64,
    temperature: f64,
    top_k: usize,
    top_p: f64,
}

impl Sampling {
    /// The likeliest token, and of equals the first.
    pub fn greedy() -> Self {
        Self::seeded(0).temperature(0.0)
    }

    /// A draw from the softmax. The same seed gives the same tokens, on every rank.
    pub fn seeded(seed: u64) -> Self {
        Self { seed, temperature: 1.0, top_k: usize::MAX, top_p: 1.0 }
    }

    crate::modules::setters! {
        /// Divides the logits. Zero is greedy. Default: 1.
        temperature: f64 => temperature;
        /// Keeps this many of the likeliest tokens. Default: all.
        top_k: usize => top_k;
        /// Keeps the fewest of the likeliest tokens whose probabilities reach this. Default: 1.
        top_p: f64 => top_p;
    }
}

/// One sequence's stream of choices.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    draws: u64,
}

impl Sampler {
    /// Checks the settings.
    pub fn new(settings: Sampling) -> Result<Self> {
        let Sampling { temperature, top_k, top_p, .. } = settings;
        ensure!(
            temperature.is_finite() && temperature >= 0.0,
            Config,
            NAME,
            "the temperature is {temperature}; use zero or more"
        );
        ensure!(top_k > 0, Config, NAME, "top-k is 0; use at least 1");
        ensure!(top_p > 0.0 && top_p <= 1.0, Config, NAME, "top-p is {top_p}; use more than 0 and at most 1");
        Ok(Self { settings, draws: 0 })
    }

    /// The next token. A logit of minus infinity rules its token out.
    pub fn pick(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { seed, temperature, top_k, top_p } = self.settings;
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let is_usable = largest.is_finite() && !logits.iter().fold(false, |found, logit| found | logit.is_nan());
        ensure!(is_usable, Data, NAME, "the logits hold NaN or infinity, or allow no token");
        if temperature == 0.0 {
            return Ok(logits.iter().position(|&logit| logit == largest).unwrap_or(0) as u32);
        }
        let weight = |(id, &logit): (u32, &f32)| (id, ((f64::from(logit) - f64::from(largest)) / temperature).exp());
        let mut weights: Vec<_> = (0..).zip(logits).map(weight).filter(|each| each.1 > 0.0).collect();
        let likelier = |a: &(u32, f64), b: &(u32, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let is_cut = top_k < weights.len() || top_p < 1.0;
        if top_k < weights.len() {
            weights.select_nth_unstable_by(top_k, likelier);
            weights.truncate(top_k);
        }
        if is_cut {
            weights.sort_unstable_by(likelier);
        }
        let sums: Vec<_> =
            weights.iter().scan(0.0, |sum, each| Some(std::mem::replace(sum, *sum + each.1) + each.1)).collect();
        let last = sums.partition_point(|&sum| sum < top_p * sums[sums.len() - 1]);
        self.draws += 1;
        let uniform = (Key(seed).with(0).with(self.draws).0 >> 11) as f64 / (1u64 << 53) as f64;
        Ok(weights[sums[..last].partition_point(|&sum| sum <= uniform * sums[last])].0)
    }
}
