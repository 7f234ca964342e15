//! Choosing how each stage of a chain runs, such as what it recomputes, for the least time in a budget of memory.

use std::collections::BTreeMap;

use crate::error::{Result, ensure, error};

const NAME: &str = "Frontier";

/// One way to run one stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// The time of the forward and the backward pass together, in any unit.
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
    /// The index of each stage's choice.
    pub choices: Vec<usize>,
    /// The sum of their times.
    pub time: f64,
    /// The most memory that is held at once.
    pub peak_bytes: u64,
}

/// The Pareto frontier of a chain of stages: every schedule, with one choice for each stage, that no other beats in
/// both time and memory. Nothing is rounded, so its answers are exact.
#[derive(Clone, Debug)]
pub struct Frontier {
    /// For each stage, from the last to the first, how each schedule that starts there was made.
    back_pointers: Vec<Vec<BackPointer>>,
    /// The schedules of the whole chain, the fastest first.
    schedules: Vec<ScheduleCost>,
}

/// The cost of one schedule for the stages from some point to the end.
#[derive(Clone, Copy, Debug, Default)]
struct ScheduleCost {
    time: f64,
    /// What the other micro-batches in flight have saved in these stages.
    waiting_bytes: u64,
    /// The peak, which includes `waiting_bytes`.
    peak_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
struct BackPointer {
    /// The index of this stage's choice.
    choice: usize,
    /// The index of the schedule that the following stages take.
    continuation: usize,
}

struct Candidate {
    cost: ScheduleCost,
    back_pointer: BackPointer,
}

impl Frontier {
    /// The most partial schedules that are compared, over all stages.
    pub const MAX_WAYS: usize = 1 << 24;

    /// Solves for stages that each offer some choices, while `in_flight` micro-batches hold what they saved.
    pub fn new(stages: &[Vec<Choice>], in_flight: usize) -> Result<Self> {
        ensure!(in_flight > 0, Config, NAME, "no micro-batch is in flight; use at least 1");
        let mut back_pointers = Vec::new();
        let mut schedules = vec![ScheduleCost::default()];
        let mut compared = 0usize;

        // Dynamic programming from the last stage: each choice is put before each surviving schedule of the later
        // stages.
        for (index, choices) in stages.iter().enumerate().rev() {
            let is_valid =
                !choices.is_empty() && choices.iter().all(|choice| (0.0..f64::INFINITY).contains(&choice.time));
            ensure!(
                is_valid,
                Config,
                NAME,
                "stage {index} needs at least one choice, and finite times of zero or more"
            );
            compared = compared.saturating_add(choices.len().saturating_mul(schedules.len()));
            ensure!(compared <= Self::MAX_WAYS, Memory, NAME, "the chain has over {} ways to compare", Self::MAX_WAYS);

            let mut candidates = Vec::with_capacity(choices.len() * schedules.len());
            for (choice_index, choice) in choices.iter().enumerate() {
                for (continuation, later_stages) in schedules.iter().enumerate() {
                    let cost = later_stages.preceded_by(choice, in_flight as u64);
                    candidates
                        .push(Candidate { cost, back_pointer: BackPointer { choice: choice_index, continuation } });
                }
            }
            drop_dominated(&mut candidates);
            schedules = candidates.iter().map(|candidate| candidate.cost).collect();
            back_pointers.push(candidates.iter().map(|candidate| candidate.back_pointer).collect());
        }
        Ok(Self { back_pointers, schedules })
    }

    /// The smallest budget that some schedule fits.
    pub fn least_bytes(&self) -> u64 {
        self.schedules.iter().map(|schedule| schedule.peak_bytes).min().unwrap_or(0)
    }

    /// The fastest schedule that fits. If none does, the error gives the least budget that would do.
    pub fn fastest_within(&self, budget: u64) -> Result<Solution> {
        let Some(mut index) = self.schedules.iter().position(|schedule| schedule.peak_bytes <= budget) else {
            let least = self.least_bytes();
            return Err(error!(Memory, NAME, "nothing fits {budget} bytes; the least that would do is {least}"));
        };
        let ScheduleCost { time, peak_bytes, .. } = self.schedules[index];
        let mut choices = Vec::new();
        for stage in self.back_pointers.iter().rev() {
            choices.push(stage[index].choice);
            index = stage[index].continuation;
        }
        Ok(Solution { choices, time, peak_bytes })
    }
}

impl ScheduleCost {
    /// The cost with one more stage in front, which runs as `choice`.
    fn preceded_by(&self, choice: &Choice, in_flight: u64) -> Self {
        let saved = choice.saved_bytes;
        let while_stage_runs = self.waiting_bytes.saturating_add(choice.temporary_bytes);
        Self {
            time: choice.time + self.time,
            waiting_bytes: self.waiting_bytes.saturating_add(saved.saturating_mul(in_flight - 1)),
            peak_bytes: saved.saturating_mul(in_flight).saturating_add(self.peak_bytes.max(while_stage_runs)),
        }
    }
}

/// Sorts the candidates by time, and drops each that is no faster than another and needs as much of both kinds of
/// memory.
fn drop_dominated(candidates: &mut Vec<Candidate>) {
    candidates.sort_by(|Candidate { cost: a, .. }, Candidate { cost: b, .. }| {
        a.time.total_cmp(&b.time).then(a.peak_bytes.cmp(&b.peak_bytes)).then(a.waiting_bytes.cmp(&b.waiting_bytes))
    });
    // Among the faster candidates, the lowest peak for each number of waiting bytes. It falls as that number grows.
    let mut lowest_peaks = BTreeMap::<u64, u64>::new();
    candidates.retain(|Candidate { cost, .. }| {
        let rival = lowest_peaks.range(..=cost.waiting_bytes).next_back();
        if rival.is_some_and(|(_, &peak)| peak <= cost.peak_bytes) {
            return false;
        }
        while let Some((&waiting_bytes, &peak)) = lowest_peaks.range(cost.waiting_bytes..).next()
            && peak >= cost.peak_bytes
        {
            lowest_peaks.remove(&waiting_bytes);
        }
        lowest_peaks.insert(cost.waiting_bytes, cost.peak_bytes);
        true
    });
}
