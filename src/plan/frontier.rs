//! Choosing how each stage of a chain runs, such as what it recomputes, for the least time in a budget of memory.

use std::collections::BTreeMap;

use crate::error::{Result, ensure, error};

const NAME: &str = "Frontier";

/// One way to run one stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// Of both passes, in any unit.
    pub time: f64,
    /// See [`Cost::saved_bytes`](super::Cost::saved_bytes).
    pub saved_bytes: u64,
    /// See [`Cost::temporary_bytes`](super::Cost::temporary_bytes).
    pub temporary_bytes: u64,
}

/// One choice for each stage.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Solution {
    /// Their indices.
    pub choices: Vec<usize>,
    /// The sum of their times.
    pub time: f64,
    /// The most that is held at once.
    pub peak_bytes: u64,
}

/// All ways to run a chain that no other beats in both time and memory. Nothing is rounded, so its answers are exact.
#[derive(Clone, Debug)]
pub struct Frontier {
    /// For each stage from the last, each way's choice and the way that it goes on with.
    links: Vec<Vec<[usize; 2]>>,
    /// Of the whole chain, the fastest first.
    ways: Vec<Way>,
}

/// A way to run the stages from some point on.
#[derive(Clone, Copy, Debug, Default)]
struct Way {
    time: f64,
    /// What the other micro-batches have saved.
    waiting: u64,
    /// With that.
    peak: u64,
}

impl Frontier {
    /// The most ways that are followed, over all stages.
    pub const MAX_WAYS: usize = 1 << 24;

    /// For stages that each offer some choices, when `in_flight` micro-batches hold what they saved at once.
    pub fn new(stages: &[Vec<Choice>], in_flight: usize) -> Result<Self> {
        ensure!(in_flight > 0, Config, NAME, "no micro-batch is in flight; use at least 1");
        let mut links = Vec::new();
        let mut ways = vec![Way::default()];
        let mut followed = 0usize;
        for (index, choices) in stages.iter().enumerate().rev() {
            let is_valid =
                !choices.is_empty() && choices.iter().all(|choice| (0.0..f64::INFINITY).contains(&choice.time));
            ensure!(
                is_valid,
                Config,
                NAME,
                "stage {index} needs at least one choice, and finite times of zero or more"
            );
            followed = followed.saturating_add(choices.len().saturating_mul(ways.len()));
            ensure!(followed <= Self::MAX_WAYS, Memory, NAME, "the chain has over {} ways to compare", Self::MAX_WAYS);
            let longer = choices.iter().enumerate().flat_map(|(number, choice)| {
                ways.iter().enumerate().map(move |(rest, way)| (way.after(choice, in_flight as u64), [number, rest]))
            });
            let (kept, of_stage) = unbeaten(longer.collect()).into_iter().unzip();
            ways = kept;
            links.push(of_stage);
        }
        Ok(Self { links, ways })
    }

    /// The smallest budget that some way fits.
    pub fn least_bytes(&self) -> u64 {
        self.ways.iter().map(|way| way.peak).min().unwrap_or(0)
    }

    /// The fastest way that fits. If none does, the error gives the least budget that would do.
    pub fn fastest_within(&self, budget: u64) -> Result<Solution> {
        let mut index = self.ways.iter().position(|way| way.peak <= budget).ok_or_else(|| {
            error!(Memory, NAME, "nothing fits {budget} bytes; the least that would do is {}", self.least_bytes())
        })?;
        let Way { time, peak, .. } = self.ways[index];
        let follow = |of_stage: &Vec<[usize; 2]>| {
            let [choice, rest] = of_stage[index];
            index = rest;
            choice
        };
        Ok(Solution { choices: self.links.iter().rev().map(follow).collect(), time, peak_bytes: peak })
    }
}

impl Way {
    fn after(&self, choice: &Choice, in_flight: u64) -> Self {
        let saved = choice.saved_bytes;
        let while_it_runs = self.waiting.saturating_add(choice.temporary_bytes);
        Self {
            time: choice.time + self.time,
            waiting: self.waiting.saturating_add(saved.saturating_mul(in_flight - 1)),
            peak: saved.saturating_mul(in_flight).saturating_add(self.peak.max(while_it_runs)),
        }
    }
}

/// Drops each way that is as slow as another, and needs as much of both kinds of memory.
fn unbeaten<T>(mut ways: Vec<(Way, T)>) -> Vec<(Way, T)> {
    ways.sort_by(|(a, _), (b, _)| a.time.total_cmp(&b.time).then((a.peak, a.waiting).cmp(&(b.peak, b.waiting))));
    // The faster ways' least peak for each amount that waits. It falls as that grows.
    let mut least = BTreeMap::<u64, u64>::new();
    ways.retain(|(way, _)| {
        if least.range(..=way.waiting).next_back().is_some_and(|(_, &peak)| peak <= way.peak) {
            return false;
        }
        while let Some((&beaten, _)) = least.range(way.waiting..).next().filter(|(_, peak)| **peak >= way.peak) {
            least.remove(&beaten);
        }
        least.insert(way.waiting, way.peak);
        true
    });
    ways
}
