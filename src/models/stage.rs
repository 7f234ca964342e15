//! The planner's cost model of one pipeline stage: its memory, its communication and its choice of recomputation.

use std::ops::Range;

use super::Architecture;
use super::model::{head_builder, projection_builder};
use crate::comm::{Group, Parallel, Traffic};
use crate::error::Result;
use crate::fp8::Recipe;
use crate::modules::{CrossEntropy, Embedding, Recompute};
use crate::optim::MAX_BUCKET_VALUES;
use crate::plan::{Choice, Cost, Frontier, Rates, Workload, calls};

/// The choices that the solver has for each layer. It refers to them by their index here.
const RECOMPUTE_CHOICES: [Recompute; 3] = [Recompute::Nothing, Recompute::Attention, Recompute::Layer];
/// The index of [`Recompute::Nothing`] in [`RECOMPUTE_CHOICES`].
const NO_RECOMPUTE: usize = 0;
/// The solver gets times as whole numbers of ticks. They add up exactly, so that equally fast choices compare as equal.
const TICKS_PER_LAYER: f64 = 1e9;
const F32_BYTES: f64 = 4.0;

/// What each rank of one pipeline stage runs and needs, for [`Model::learn`](super::Model::learn) and an AdamW update.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stage {
    /// The indices of its layers. The first stage also has the embeddings, and the last the LM head.
    pub layers: Range<usize>,
    /// What each of those layers recomputes.
    pub recompute: Vec<Recompute>,
    /// The cost of one micro-batch.
    pub cost: Cost,
    /// The memory of the parameters, their gradients, their FP8 casts and the optimiser's state.
    pub resident_bytes: u64,
    /// The peak memory, which adds the activations to the resident bytes.
    pub peak_bytes: u64,
    /// The communication in the tensor-parallel group, over a whole step and its update.
    pub tensor_traffic: Traffic,
    /// The same for the data-parallel group. Its number of calls assumes that the gradient buckets are full.
    pub data_traffic: Traffic,
    /// What the stage sends to the stages before and after it in a step.
    pub pipeline_traffic: Traffic,
}

/// The costs of a model's embeddings, layers and head under one workload, from which any stage's cost is summed.
pub(super) struct ModelCosts {
    workload: Workload,
    hidden_size: usize,
    has_tied_head: bool,
    /// Everything before the first layer.
    embeddings: Cost,
    /// Each layer's cost under each of [`RECOMPUTE_CHOICES`].
    layers: Vec<[Cost; 3]>,
    /// Everything after the last layer, if the head holds a weight of its own.
    head: Cost,
    /// The same if the head shares the token embedding's weight, which it can only do on the same stage.
    tied_head: Cost,
}

/// Where a stage stands in a layout of ranks and in its schedule.
#[derive(Clone, Copy)]
pub(super) struct StageSchedule {
    /// The data-parallel copies of the stage.
    pub data_parallel_size: usize,
    /// The micro-batches of each copy in a step.
    pub micro_batches: usize,
    /// How many micro-batches hold activations on the stage at once.
    pub in_flight: usize,
}

/// The costs on a stage before its first layer and after its last. They are zero inside the pipeline.
#[derive(Clone, Copy, Default)]
struct OuterCosts {
    embeddings: Cost,
    head: Cost,
}

/// A stage whose layers are fixed, but whose recomputation has yet to be chosen for a memory budget.
pub(super) struct CandidateStage<'a> {
    model: &'a ModelCosts,
    layers: Range<usize>,
    place: StageSchedule,
    outer: OuterCosts,
    frontier: Frontier,
}

impl ModelCosts {
    /// The costs of the modules as a [`Model`](super::Model) builds them, with the vocabulary sharded.
    pub fn new(architecture: &Architecture, workload: Workload) -> Result<Self> {
        let Architecture { hidden_size, vocabulary_size, .. } = *architecture;
        let replicated = workload.tensor_parallel(1);
        let vocabulary_parallel = workload.tensor_parallel(workload.ranks).recipe(None);
        let norm = architecture.norm().cost(&replicated)?;
        let token_width = architecture.embedding_width();

        let mut embeddings = Embedding::builder(vocabulary_size, token_width)
            .vocabulary_parallel(Parallel::default())
            .cost(&vocabulary_parallel)?;
        if let Some(projection) = projection_builder(token_width, hidden_size) {
            embeddings = embeddings.then(projection.cost(&replicated.recipe(None))?);
        }
        for rows in [architecture.position_rows(), architecture.token_types] {
            if rows > 0 {
                embeddings = embeddings.then(Embedding::builder(rows, hidden_size).cost(&replicated)?);
            }
        }

        // The sequence is scattered before the first layer, whose backward is an all-gather, and gathered after the
        // last.
        let all_gather = workload.all_gather_traffic(workload.full_activation_bytes(hidden_size as f64));
        let scatter_sequence = Cost { backward_traffic: all_gather, ..Cost::default() };
        let mut before_head = Cost { forward_traffic: all_gather, ..Cost::default() };
        if architecture.has_embedding_norm() {
            embeddings = embeddings.then(norm);
        }
        if architecture.has_final_norm() {
            before_head = before_head.then(norm);
        }
        if let Some(projection) = projection_builder(hidden_size, token_width) {
            before_head = before_head.then(projection.cost(&replicated.recipe(None))?);
        }
        embeddings = embeddings.then(scatter_sequence);

        let mut head = before_head;
        let mut tied_head = before_head;
        if architecture.causal {
            // The last token of each sequence predicts nothing.
            let predicted_tokens = workload.samples * workload.sequence.saturating_sub(1);
            let linear = head_builder(architecture, &Group::default());
            let with_loss =
                architecture.criterion(CrossEntropy::new()).cost(&vocabulary_parallel, &linear, predicted_tokens)?;
            head = head.then(with_loss);
            tied_head = tied_head.then(with_loss.sharing_its_weight(&vocabulary_parallel));
        }

        let mut layers = Vec::new();
        for index in 0..architecture.layers {
            let mut costs = [Cost::default(); 3];
            for (cost, recompute) in costs.iter_mut().zip(RECOMPUTE_CHOICES) {
                *cost = architecture.block_cost(index, &workload, recompute)?;
            }
            layers.push(costs);
        }
        Ok(Self { workload, hidden_size, has_tied_head: architecture.tied_head, embeddings, layers, head, tied_head })
    }

    /// The time that `cost` takes for the forward and the backward pass of one micro-batch.
    pub fn seconds(&self, cost: &Cost, rates: &Rates) -> f64 {
        let flops = cost.forward_flops + cost.backward_flops;
        let traffic = cost.forward_traffic + cost.backward_traffic;
        rates.seconds(flops, &traffic, self.workload.ranks)
    }

    /// Each layer's time without recomputation. The first layer's includes the embeddings, and the last one's the head.
    pub fn layer_seconds(&self, rates: &Rates) -> Vec<f64> {
        let seconds = |index: usize| {
            let OuterCosts { embeddings, head } = self.outer_costs(&(index..index + 1));
            self.seconds(&embeddings.then(self.layers[index][NO_RECOMPUTE]).then(head), rates)
        };
        (0..self.layers.len()).map(seconds).collect()
    }

    fn outer_costs(&self, layers: &Range<usize>) -> OuterCosts {
        let is_first_stage = layers.start == 0;
        let is_last_stage = layers.end == self.layers.len();
        let mut costs = OuterCosts::default();
        if is_first_stage {
            costs.embeddings = self.embeddings;
        }
        if is_last_stage {
            costs.head = if self.has_tied_head && is_first_stage { self.tied_head } else { self.head };
        }
        costs
    }

    /// The stage that runs `layers`, with the trade-off between time and memory of its recomputation solved.
    pub fn candidate_stage(
        &self,
        layers: Range<usize>,
        place: StageSchedule,
        rates: &Rates,
    ) -> Result<CandidateStage<'_>> {
        let layer_seconds = self.seconds(&self.layers[0][NO_RECOMPUTE], rates);
        let choice = |cost: &Cost| Choice {
            time: (self.seconds(cost, rates) / layer_seconds * TICKS_PER_LAYER).round(),
            saved_bytes: cost.saved_bytes,
            temporary_bytes: cost.temporary_bytes,
        };

        let outer = self.outer_costs(&layers);
        let mut choices = vec![vec![choice(&outer.embeddings)]];
        for costs in &self.layers[layers.clone()] {
            choices.push(costs.iter().map(choice).collect());
        }
        choices.push(vec![choice(&outer.head)]);

        let frontier = Frontier::new(&choices, place.in_flight)?;
        Ok(CandidateStage { model: self, layers, place, outer, frontier })
    }
}

impl CandidateStage<'_> {
    /// The smallest budget that the stage fits in, with any recomputation.
    pub fn min_bytes(&self) -> u64 {
        let cost = self.cost_without_recompute();
        self.resident_bytes(&cost).saturating_add(self.frontier.least_bytes().max(self.bucket_bytes(&cost)))
    }

    /// The stage with the fastest recomputation that fits in `budget`, which must be at least [`Self::min_bytes`].
    pub fn fastest_within(&self, budget: u64) -> Result<Stage> {
        let base_cost = self.cost_without_recompute();
        let resident_bytes = self.resident_bytes(&base_cost);
        let activation_budget = budget.saturating_sub(resident_bytes).max(self.frontier.least_bytes());
        let solution = self.frontier.fastest_within(activation_budget)?;

        // The solver's first and last entries are the embeddings and the head.
        let layer_choices = &solution.choices[1..=self.layers.len()];
        let cost = self.cost(layer_choices.iter().copied());
        Ok(Stage {
            layers: self.layers.clone(),
            recompute: layer_choices.iter().map(|&choice| RECOMPUTE_CHOICES[choice]).collect(),
            cost,
            resident_bytes,
            // The activations are freed before the gradients are averaged.
            peak_bytes: resident_bytes.saturating_add(solution.peak_bytes.max(self.bucket_bytes(&base_cost))),
            tensor_traffic: self.tensor_traffic(&cost),
            data_traffic: self.data_traffic(&cost),
            pipeline_traffic: self.pipeline_traffic(),
        })
    }

    /// The cost of one micro-batch, given each layer's index into [`RECOMPUTE_CHOICES`].
    fn cost(&self, layer_choices: impl Iterator<Item = usize>) -> Cost {
        let mut cost = self.outer.embeddings;
        for (layer_costs, choice) in self.model.layers[self.layers.clone()].iter().zip(layer_choices) {
            cost = cost.then(layer_costs[choice]);
        }
        cost.then(self.outer.head)
    }

    fn cost_without_recompute(&self) -> Cost {
        self.cost(std::iter::repeat(NO_RECOMPUTE))
    }

    fn resident_bytes(&self, cost: &Cost) -> u64 {
        let parameters = cost.parameters as f64;
        let weights_and_gradients = 2.0 * cost.parameter_bytes as f64;
        let adam_moments = 2.0 * F32_BYTES * parameters;
        let needs_master_weights = self.model.workload.dtype.size() < size_of::<f32>();
        let master_weights = if needs_master_weights { F32_BYTES * parameters } else { 0.0 };
        // Gradients that the end of a step sums over ranks have a buffer of their own.
        let partial_sums = F32_BYTES * (cost.summed_gradient_elements as f64 + cost.partial_gradient_elements as f64);
        (weights_and_gradients + adam_moments + master_weights + cost.cast_bytes as f64 + partial_sums) as u64
    }

    /// The memory that averaging the gradients over the data-parallel ranks takes.
    fn bucket_bytes(&self, cost: &Cost) -> u64 {
        if self.place.data_parallel_size <= 1 {
            return 0;
        }
        // Five buffers are alive at most: one bucket with its sum and its mean, and the next bucket with its sum.
        let bucket_values = (cost.largest_parameter as f64).max(MAX_BUCKET_VALUES as f64);
        let values = (3.0 * cost.parameters as f64).min(5.0 * bucket_values);
        (F32_BYTES * values) as u64
    }

    fn tensor_traffic(&self, cost: &Cost) -> Traffic {
        let ranks = self.model.workload.ranks;
        let per_micro_batch = cost.forward_traffic + cost.backward_traffic;
        let mut traffic = per_micro_batch.times(self.place.micro_batches as u64) + cost.step_traffic();
        if ranks > 1 {
            let gradient_norm = Traffic { all_gather: calls(1, F32_BYTES * ranks as f64), ..all_reduce(1, F32_BYTES) };
            traffic = traffic + gradient_norm;
        }
        traffic
    }

    fn data_traffic(&self, cost: &Cost) -> Traffic {
        if self.place.data_parallel_size <= 1 {
            return Traffic::default();
        }
        // An update all-reduces each bucket of gradients, and then their norm so that the ranks agree on it.
        let buckets = cost.parameters.div_ceil(MAX_BUCKET_VALUES as u64);
        let mut traffic = all_reduce(buckets + 1, F32_BYTES * (cost.parameters as f64 + 1.0));
        if matches!(self.model.workload.recipe, Some(Recipe::Delayed(_))) {
            let amaxes = all_reduce(1, F32_BYTES * cost.history_count as f64);
            traffic = traffic + amaxes;
        }
        traffic
    }

    /// Each micro-batch sends its activations to the next stage, and their gradient to the previous one.
    fn pipeline_traffic(&self) -> Traffic {
        let has_previous_stage = self.layers.start > 0;
        let has_next_stage = self.layers.end < self.model.layers.len();
        let sends = self.place.micro_batches as u64 * (u64::from(has_previous_stage) + u64::from(has_next_stage));
        let bytes = sends as f64 * self.model.workload.local_activation_bytes(self.model.hidden_size);
        Traffic { send: calls(sends, bytes), ..Traffic::default() }
    }
}

fn all_reduce(count: u64, bytes: f64) -> Traffic {
    Traffic { all_reduce: calls(count, bytes), ..Traffic::default() }
}
