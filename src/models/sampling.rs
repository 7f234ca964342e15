//! Choosing the next token from its logits: greedily, or by temperature, top-k and top-p sampling.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Mutex;
use std::thread;

use crate::error::{Result, ensure};
use crate::kernels::random::Key;
use crate::sync::lock;
use crate::tensor::{DType, Tensor};

const NAME: &str = "Sampling";
/// Which of a seed's streams of random numbers the sampler reads.
const RANDOM_STREAM: u64 = 0;
/// Fewer logits than this are not worth starting a thread for.
const MIN_LOGITS_PER_THREAD: usize = 1 << 17;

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
    /// Always picks the most likely token. Ties go to the lowest id.
    pub fn greedy() -> Self {
        Self::seeded(0).temperature(0.0)
    }

    /// Samples from the softmax of the logits. The same seed gives the same tokens, on every rank.
    pub fn seeded(seed: u64) -> Self {
        Self { seed, temperature: 1.0, top_k: usize::MAX, top_p: 1.0 }
    }

    crate::modules::setters! {
        /// What the logits are divided by. Zero means greedy. Default: 1.
        temperature: f64 => temperature;
        /// Samples only from this many of the most likely tokens. Default: all.
        top_k: usize => top_k;
        /// Samples only from the smallest set of most likely tokens whose probabilities sum to at least this. Default:
        /// 1.
        top_p: f64 => top_p;
    }
}

/// Picks the tokens of one sequence, and keeps its position in the stream of random numbers.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    /// How many tokens it has sampled, which is the counter of its random numbers.
    sampled_tokens: u64,
}

struct Candidate {
    id: u32,
    /// The token's probability, not normalised.
    weight: f64,
}

impl Candidate {
    /// Orders the most likely first, and then by id.
    fn most_likely_first(a: &Self, b: &Self) -> Ordering {
        b.weight.total_cmp(&a.weight).then(a.id.cmp(&b.id))
    }
}

impl Sampler {
    /// Creates a sampler, or fails if a setting is out of range.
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
        Ok(Self { settings, sampled_tokens: 0 })
    }

    /// Picks the next token, given one logit for each token id. A logit of minus infinity rules its token out.
    pub fn pick(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, .. } = self.settings;
        let max_logit = largest(logits);
        // Unlike `any`, a fold has no early exit, so it vectorises.
        let has_nan = logits.iter().fold(false, |has_nan, logit| has_nan | logit.is_nan());
        ensure!(max_logit.is_finite() && !has_nan, Data, NAME, "the logits hold NaN or infinity, or allow no token");
        if temperature == 0.0 {
            return Ok(logits.iter().position(|&logit| logit == max_logit).unwrap_or(0) as u32);
        }

        // Top-k. Temperature keeps the order, so only the logits that can be among the k are exponentiated.
        let min_logit = if top_k < logits.len() {
            *logits.to_vec().select_nth_unstable_by(top_k, |a, b| b.total_cmp(a)).1
        } else {
            f32::NEG_INFINITY
        };
        let mut candidates = Vec::with_capacity(top_k.saturating_add(1).min(logits.len()));
        for (id, &logit) in (0..).zip(logits).filter(|&(_, &logit)| logit >= min_logit) {
            let weight = ((f64::from(logit) - f64::from(max_logit)) / temperature).exp();
            if weight > 0.0 {
                candidates.push(Candidate { id, weight });
            }
        }
        if candidates.len() > top_k {
            candidates.sort_unstable_by(Candidate::most_likely_first);
            candidates.truncate(top_k);
        }

        // Top-p. Tokens under `min_weight` sum to less than it leaves out, so they need not be sorted.
        let total: f64 = candidates.iter().map(|candidate| candidate.weight).sum();
        if top_p < 1.0 {
            let min_weight = (0.5 * (1.0 - top_p) * total) / candidates.len() as f64;
            candidates.retain(|candidate| candidate.weight >= min_weight);
            candidates.sort_unstable_by(Candidate::most_likely_first);
        }
        let mut cumulative = Vec::with_capacity(candidates.len());
        let mut sum = 0.0;
        for candidate in &candidates {
            sum += candidate.weight;
            cumulative.push(sum);
        }
        let last_kept = cumulative.partition_point(|&sum| sum < top_p * total).min(candidates.len() - 1);

        let threshold = self.next_uniform() * cumulative[last_kept];
        let chosen = cumulative[..last_kept].partition_point(|&sum| sum <= threshold);
        Ok(candidates[chosen].id)
    }

    /// The next random number in `[0, 1)`.
    fn next_uniform(&mut self) -> f64 {
        self.sampled_tokens += 1;
        let Key(bits) = Key(self.settings.seed).with(RANDOM_STREAM).with(self.sampled_tokens);
        let mantissa = bits >> (u64::BITS - f64::MANTISSA_DIGITS);
        mantissa as f64 / (1u64 << f64::MANTISSA_DIGITS) as f64
    }
}

/// The largest of `logits`, leaving out NaN. Separate running maxima let the compiler vectorise it.
fn largest(logits: &[f32]) -> f32 {
    let mut maxima = [f32::NEG_INFINITY; 16];
    let (chunks, rest) = logits.as_chunks::<16>();
    for chunk in chunks {
        for (max, &logit) in maxima.iter_mut().zip(chunk) {
            *max = if logit > *max { logit } else { *max };
        }
    }
    maxima.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Has each sampler that is present pick from its row of `logits`, on several of the host's threads.
pub(super) fn pick_for_each_row(
    logits: &Tensor,
    samplers: Vec<Option<&mut Sampler>>,
) -> Result<Vec<Option<Result<u32>>>> {
    let device = logits.device();
    let classes = logits.shape().columns();
    let is_readable_in_place = logits.dtype() == DType::F32 && !device.is_gpu();
    let values = if is_readable_in_place { Cow::Borrowed(logits.host()) } else { Cow::Owned(logits.to_f32()?) };

    let mut threads = samplers.iter().flatten().count() * classes / MIN_LOGITS_PER_THREAD;
    if threads > 1 {
        let host_threads = || thread::available_parallelism().map_or(1, usize::from);
        threads = threads.min(if device.is_gpu() { host_threads() } else { device.threads() });
    }

    let mut picks = vec![None; samplers.len()];
    let rows = Mutex::new(samplers.into_iter().zip(values.chunks(classes)).zip(&mut picks));
    let next_row = || lock(&rows).next();
    let work = || {
        while let Some(((sampler, row), pick)) = next_row() {
            *pick = sampler.map(|sampler| sampler.pick(row));
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // If the system has no thread to give, the others do its share.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    drop(rows);
    Ok(picks)
}
