//! What one stage of a model's pipeline needs.

use std::ops::Range;

use super::{Architecture, Positions};
use crate::comm::{Group, Parallel, Traffic};
use crate::error::Result;
use crate::fp8::Recipe;
use crate::modules::{CrossEntropy, Embedding, Linear, Norm, Recompute};
use crate::optim::BUCKET_VALUES;
use crate::plan::{Choice, Cost, Frontier, Rates, Workload, calls};

const CHOICES: [Recompute; 3] = [Recompute::Nothing, Recompute::Attention, Recompute::Layer];

/// What each rank of one stage runs and needs, for [`Model::learn`](super::Model::learn) and an update by AdamW.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stage {
    /// The first stage also has the tables, and the last the head.
    pub layers: Range<usize>,
    /// For each of those.
    pub recompute: Vec<Recompute>,
    /// Of one micro-batch.
    pub cost: Cost,
    /// The parameters, their gradients and casts, and the optimiser's state.
    pub resident_bytes: u64,
    /// With the activations.
    pub peak_bytes: u64,
    /// Of a whole step and its update, in the tensor-parallel group.
    pub tensor_traffic: Traffic,
    /// Likewise in the data-parallel group. Its calls assume that buckets are full.
    pub data_traffic: Traffic,
    /// What it sends to its neighbours.
    pub pipeline_traffic: Traffic,
}

/// A model's costs under one workload.
pub(super) struct Parts {
    workload: Workload,
    hidden: usize,
    tied_head: bool,
    tables: Cost,
    /// With each of [`CHOICES`].
    layers: Vec<[Cost; 3]>,
    /// With a weight of its own, and as a whole model has it.
    heads: [Cost; 2],
}

/// Where a stage stands.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub replicas: usize,
    pub micro_batches: usize,
    pub in_flight: usize,
}

/// A stage whose recompute is still open.
pub(super) struct OpenStage<'a> {
    parts: &'a Parts,
    layers: Range<usize>,
    place: Place,
    ends: [Cost; 2],
    frontier: Frontier,
}

impl Parts {
    /// As [`Model`](super::Model) builds them, with the vocabulary sharded.
    pub fn new(architecture: &Architecture, workload: Workload) -> Result<Self> {
        let Architecture { hidden_size: hidden, vocabulary_size: vocabulary, .. } = *architecture;
        let alone = workload.tensor_parallel(1);
        let sharded = workload.tensor_parallel(workload.ranks).recipe(None);
        let norm = Norm::builder(hidden).normalization(architecture.normalization()).cost(&alone)?;
        let mut tables =
            Embedding::builder(vocabulary, hidden).vocabulary_parallel(Parallel::default()).cost(&sharded)?;
        let positions = if architecture.positions == Positions::Learned { architecture.max_positions } else { 0 };
        for rows in [positions, architecture.token_types].into_iter().filter(|&rows| rows > 0) {
            tables = tables.then(Embedding::builder(rows, hidden).cost(&alone)?);
        }
        // The sequence is sharded only between these.
        let gather = workload.gather(workload.whole(hidden as f64));
        let mut last = Cost { forward_traffic: gather, ..Cost::default() };
        let first = Cost { backward_traffic: gather, ..Cost::default() };
        match architecture.post_norm {
            true => tables = tables.then(norm),
            false => last = last.then(norm),
        }
        let mut heads = [last; 2];
        if architecture.causal {
            let head =
                Linear::builder(hidden, vocabulary).bias(false).column_parallel(Parallel::default()).cost(&sharded)?;
            let loss =
                CrossEntropy::new().vocabulary_parallel(Group::default(), vocabulary).cost(&sharded, vocabulary)?;
            heads = [head, head.sharing_its_weight(&sharded)].map(|head| last.then(head).then(loss));
        }
        let layer = |index| {
            let builder = architecture.layer(index)?;
            let [all, attention, layer] = CHOICES.map(|choice| builder.clone().recompute(choice).cost(&workload));
            Ok([all?, attention?, layer?])
        };
        let layers = (0..architecture.layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { workload, hidden, tied_head: architecture.tied_head, tables: tables.then(first), layers, heads })
    }

    /// The seconds of both passes of one micro-batch.
    pub fn seconds(&self, cost: &Cost, rates: &Rates) -> f64 {
        rates.seconds(
            cost.forward_flops + cost.backward_flops,
            &(cost.forward_traffic + cost.backward_traffic),
            self.workload.ranks,
        )
    }

    /// Each layer's, with the tables' and the head's at the ends.
    pub fn layer_seconds(&self, rates: &Rates) -> Vec<f64> {
        let with_ends = |index: usize| {
            let [first, last] = self.ends(&(index..index + 1));
            self.seconds(&first.then(self.layers[index][0]).then(last), rates)
        };
        (0..self.layers.len()).map(with_ends).collect()
    }

    fn ends(&self, layers: &Range<usize>) -> [Cost; 2] {
        let is_first = layers.start == 0;
        let is_last = layers.end == self.layers.len();
        let head = self.heads[usize::from(self.tied_head && is_first)];
        [(is_first, self.tables), (is_last, head)].map(|(is_here, cost)| if is_here { cost } else { Cost::default() })
    }

    pub fn stage(&self, layers: Range<usize>, place: Place, rates: &Rates) -> Result<OpenStage<'_>> {
        let choice = |cost: &Cost| Choice {
            // Whole ticks add up exactly, so that the solver sees equal ways as equal.
            time: (self.seconds(cost, rates) / self.seconds(&self.layers[0][0], rates) * 1e9).round(),
            saved_bytes: cost.saved_bytes,
            temporary_bytes: cost.temporary_bytes,
        };
        let ends = self.ends(&layers);
        let all = [&ends[..1]]
            .into_iter()
            .chain(self.layers[layers.clone()].iter().map(|costs| &costs[..]))
            .chain([&ends[1..]]);
        let choices: Vec<_> = all.map(|costs| costs.iter().map(choice).collect()).collect();
        Ok(OpenStage { parts: self, layers, place, ends, frontier: Frontier::new(&choices, place.in_flight)? })
    }
}

impl OpenStage<'_> {
    fn cost(&self, choices: impl Iterator<Item = usize>) -> Cost {
        let layers = self.parts.layers[self.layers.clone()].iter().zip(choices).map(|(costs, choice)| costs[choice]);
        layers.fold(self.ends[0], Cost::then).then(self.ends[1])
    }

    /// What stays, and what averaging the gradients adds to that.
    fn fixed_bytes(&self) -> [u64; 2] {
        let cost = self.cost(std::iter::repeat(0));
        let values = cost.parameters as f64;
        let bytes = cost.parameter_bytes as f64;
        let master = if self.parts.workload.dtype.size() < 4 { 4.0 * values } else { 0.0 };
        let resident = 2.0 * bytes + 8.0 * values + master + cost.cast_bytes as f64 + 4.0 * cost.summed as f64;
        // A bucket, its sum and its mean, and the next bucket with its sum.
        let buckets = (3.0 * values).min(5.0 * (cost.largest_parameter as f64).max(BUCKET_VALUES as f64));
        [resident as u64, if self.place.replicas > 1 { (4.0 * buckets) as u64 } else { 0 }]
    }

    pub fn least_bytes(&self) -> u64 {
        let [resident, buckets] = self.fixed_bytes();
        resident.saturating_add(self.frontier.least_bytes().max(buckets))
    }

    /// `budget` must hold [`Self::least_bytes`].
    pub fn within(&self, budget: u64) -> Result<Stage> {
        let [resident_bytes, buckets] = self.fixed_bytes();
        let Place { replicas, micro_batches, .. } = self.place;
        let solution =
            self.frontier.fastest_within(budget.saturating_sub(resident_bytes).max(self.frontier.least_bytes()))?;
        let choices = &solution.choices[1..=self.layers.len()];
        let cost = self.cost(choices.iter().copied());
        let Parts { workload, hidden, layers, .. } = self.parts;
        let all_reduce = |count, bytes| Traffic { all_reduce: calls(count, bytes), ..Traffic::default() };

        let mut tensor_traffic =
            (cost.forward_traffic + cost.backward_traffic).times(micro_batches as u64) + cost.step_traffic();
        if workload.ranks > 1 {
            // The gradients' norm.
            tensor_traffic =
                tensor_traffic + Traffic { all_gather: calls(1, 4.0 * workload.ranks as f64), ..all_reduce(1, 4.0) };
        }
        let mut data_traffic = Traffic::default();
        if replicas > 1 {
            data_traffic =
                all_reduce(cost.parameters.div_ceil(BUCKET_VALUES as u64) + 1, 4.0 * (cost.parameters as f64 + 1.0));
            if matches!(workload.recipe, Some(Recipe::Delayed(_))) {
                data_traffic = data_traffic + all_reduce(1, 4.0 * cost.scales as f64);
            }
        }
        let sends =
            micro_batches as u64 * (u64::from(self.layers.start > 0) + u64::from(self.layers.end < layers.len()));
        Ok(Stage {
            layers: self.layers.clone(),
            recompute: choices.iter().map(|&choice| CHOICES[choice]).collect(),
            cost,
            resident_bytes,
            peak_bytes: resident_bytes.saturating_add(solution.peak_bytes.max(buckets)),
            tensor_traffic,
            data_traffic,
            pipeline_traffic: Traffic {
                send: calls(sends, sends as f64 * workload.between(*hidden)),
                ..Traffic::default()
            },
        })
    }
}
