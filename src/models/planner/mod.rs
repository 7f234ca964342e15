//! Finding the layouts of ranks on which a model trains within a budget of memory.

mod memory;
mod methods;
mod model_costs;
mod plan;
mod stage;
mod time;
mod traffic;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::Architecture;
use crate::comm::ContextExchange;
use crate::error::{Result, ensure, error};
use crate::parallel::{PipelineSchedule, ShardLevel};
use crate::plan::{Rates, Workload, balanced_split};
use methods::Layout;
pub use methods::Methods;
use model_costs::ModelCosts;
pub use plan::Plan;
use stage::RankModel;
pub use stage::Stage;

const NAME: &str = "Planner";

/// Compares tensor, sequence, data and pipeline parallelism, each with its best recompute. With
/// [`Self::methods`] it also shards state and chooses a schedule.
///
/// ```
/// use ottava::models::{Architecture, Planner};
/// use ottava::plan::Workload;
///
/// let planner = Planner::new(Workload::new(1024, 1), 4).samples_per_step(16);
/// let plans = planner.plans(&Architecture::default(), 2 << 30)?;
/// assert!(plans.iter().all(|plan| plan.peak_bytes() <= 2 << 30));
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Planner {
    workload: Workload,
    ranks: usize,
    samples_per_step: Option<usize>,
    rates: Option<Rates>,
    methods: Methods,
    headroom: f64,
}

/// The result of pricing one layout.
struct Priced {
    /// The least memory that it needs, with any recomputation.
    min_bytes: u64,
    /// Absent if that is more than the budget.
    plan: Option<Plan>,
}

impl Planner {
    /// The most ranks that it plans for.
    pub const MAX_RANKS: usize = 1 << 16;
    /// The most layers that it plans for.
    pub const MAX_LAYERS: usize = 256;

    /// Plans for micro-batches like `workload` on `ranks` ranks in all. The workload's own ranks are ignored.
    pub fn new(workload: Workload, ranks: usize) -> Self {
        let methods = Methods::default().shard_level(ShardLevel::Nothing).schedule(PipelineSchedule::default());
        Self { workload: workload.packed(true), ranks, samples_per_step: None, rates: None, methods, headroom: 0.0 }
    }

    crate::modules::setters! {
        /// The sequences of one step over all ranks. Default: one micro-batch for each rank.
        samples_per_step: usize => samples_per_step;
        /// Rates give each plan a time. Without them, only operations count, and traffic breaks ties.
        rates: Rates => rates;
        /// What it may choose, and what is given. Without this call nothing is sharded and pipelines are 1F1B, whereas
        /// [`Methods::default`] lets it choose both.
        methods: Methods => methods;
        /// The share of the budget that plans leave free, for the pool's rounding and a GPU's driver. Default: 0.
        headroom: f64 => headroom;
    }

    /// The layouts in which no rank needs more than `budget` bytes, the fastest first. Each division of the ranks
    /// comes once, with its best sharding and schedule.
    ///
    /// If there is none, the error gives the least budget that would do.
    pub fn plans(&self, architecture: &Architecture, budget: u64) -> Result<Vec<Plan>> {
        let total_micro_batches = self.total_micro_batches(architecture)?;
        let rates = self.rates.map_or_else(|| Rates::new(1.0), Ok)?;
        let usable_bytes = self.usable_bytes(budget);
        let mut candidates = Vec::new();
        let mut least_bytes = None::<u64>;

        for workload in self.workloads(architecture) {
            let mut costs_by_sharding = HashMap::new();
            for layouts in self.layouts(&workload, architecture.layers, total_micro_batches, &rates) {
                let mut fitting = Vec::new();
                for layout in layouts {
                    let shards_gradients = layout.level >= ShardLevel::Gradients;
                    let costs = match costs_by_sharding.entry((layout.shard_ranks, shards_gradients)) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(unknown) => unknown.insert(ModelCosts::new(
                            architecture,
                            Workload { shard_ranks: layout.shard_ranks, shards_gradients, ..workload },
                        )?),
                    };
                    let Priced { min_bytes, plan } = price(costs, layout, &rates, usable_bytes)?;
                    least_bytes = Some(least_bytes.map_or(min_bytes, |least| least.min(min_bytes)));
                    fitting.extend(plan);
                }
                candidates.extend(fitting.into_iter().min_by_key(sort_key));
            }
        }

        let ranks = self.ranks;
        let Some(least_bytes) = least_bytes else {
            return Err(error!(
                Config,
                NAME,
                "no layout of {ranks} ranks divides the heads, the layers and {total_micro_batches} micro-batches"
            ));
        };
        ensure!(
            !candidates.is_empty(),
            Memory,
            NAME,
            "no layout of {ranks} ranks fits {budget} bytes per rank; the least that would do is {}",
            self.budget_for(least_bytes)
        );

        candidates.sort_by_key(sort_key);
        if self.rates.is_none() {
            // Those times only counted operations.
            for plan in &mut candidates {
                plan.seconds = None;
            }
        }
        Ok(candidates)
    }

    fn usable_bytes(&self, budget: u64) -> u64 {
        budget - (budget as f64 * self.headroom) as u64
    }

    /// A budget of which `bytes` are usable.
    fn budget_for(&self, bytes: u64) -> u64 {
        bytes.saturating_add((bytes as f64 * self.headroom / (1.0 - self.headroom)).ceil() as u64)
    }

    /// For each division of the ranks beside those of `workload` into a pipeline and replicas, the ways to run it.
    fn layouts(
        &self,
        workload: &Workload,
        layers: usize,
        total_micro_batches: usize,
        rates: &Rates,
    ) -> Vec<Vec<Layout>> {
        let methods = self.methods;
        let inner_ranks = workload.ranks * workload.context_ranks;
        let outer_ranks = self.ranks / inner_ranks;
        let mut divisions = Vec::new();
        for pipeline in divisors(outer_ranks).filter(|&ranks| methods.pipeline.is_none_or(|given| given == ranks)) {
            let data = outer_ranks / pipeline;
            if !total_micro_batches.is_multiple_of(data) || methods.data_parallel.is_some_and(|given| given != data) {
                continue;
            }
            let mut schedules = methods.schedules(pipeline);
            schedules.retain(|schedule| pipeline.saturating_mul(schedule.stages_per_rank(pipeline)) <= layers);
            let micro_batches = total_micro_batches / data;
            let mut layouts = Vec::new();
            for level in methods.shard_levels(data) {
                for shard_ranks in methods.shard_sizes(level, data, rates.node_size / inner_ranks) {
                    let layout =
                        |&schedule| Layout { pipeline, schedule, data, level, shard_ranks, micro_batches, methods };
                    layouts.extend(schedules.iter().map(layout));
                }
            }
            divisions.push(layouts);
        }
        divisions
    }

    /// Checks the settings, and returns the number of micro-batches in a step over all replicas.
    fn total_micro_batches(&self, architecture: &Architecture) -> Result<usize> {
        let Workload { sequence, samples, .. } = self.workload;
        let ranks = self.ranks;
        let layers = architecture.layers;
        self.workload.check()?;
        architecture.check()?;
        ensure!(
            (1..=Self::MAX_RANKS).contains(&ranks),
            Config,
            NAME,
            "there are {ranks} ranks; use 1 to {}",
            Self::MAX_RANKS
        );
        ensure!(
            layers <= Self::MAX_LAYERS,
            Config,
            NAME,
            "there are {layers} layers; the limit is {}",
            Self::MAX_LAYERS
        );
        let headroom = self.headroom;
        ensure!((0.0..=0.9).contains(&headroom), Config, NAME, "the headroom is {headroom}; use 0 to 0.9");
        let context = self.methods.context_parallel.unwrap_or(1);
        ensure!(
            ranks.is_multiple_of(context),
            Config,
            NAME,
            "{context} context-parallel ranks do not divide the {ranks}"
        );
        let is_sharded = self.methods.shard_level.is_some_and(|level| level > ShardLevel::Nothing);
        ensure!(!(self.methods.is_one_bit && is_sharded), Config, NAME, "1-bit Adam cannot be combined with sharding");
        if let Some(size) = self.methods.shard_within {
            let replicas = self.methods.data_parallel.unwrap_or(ranks);
            let is_unsharded = self.methods.is_one_bit || self.methods.shard_level == Some(ShardLevel::Nothing);
            ensure!(size > 1 || is_unsharded, Config, NAME, "the shard groups have {size} ranks; use 2 or more");
            ensure!(
                replicas.is_multiple_of(size),
                Config,
                NAME,
                "shard groups of {size} do not divide {replicas} ranks"
            );
        }
        let max_tokens = architecture.max_tokens();
        ensure!(
            (1..=max_tokens).contains(&sequence),
            Shape,
            NAME,
            "a sequence has {sequence} tokens; this model takes 1 to {max_tokens}"
        );
        let step_samples = self.samples_per_step.unwrap_or(samples.saturating_mul(ranks));
        let is_valid =
            samples > 0 && (1..=u32::MAX as usize).contains(&step_samples) && step_samples.is_multiple_of(samples);
        ensure!(
            is_valid,
            Config,
            NAME,
            "a step has {step_samples} sequences; use a multiple of the {samples} in a micro-batch, from 1 to {}",
            u32::MAX
        );
        Ok(step_samples / samples)
    }

    /// One workload for each tensor-parallel size that the model allows, with and without sequence parallelism.
    fn workloads(&self, architecture: &Architecture) -> Vec<Workload> {
        let kv_heads = architecture.kv_heads.unwrap_or(architecture.heads);
        let context = self.methods.context_parallel.unwrap_or(1);
        // Every rank needs a row of the vocabulary, and an expert if there are any.
        let max_ranks = architecture.vocabulary_size.min(architecture.experts.unwrap_or(usize::MAX));
        let mut workloads = Vec::new();
        for ranks in
            divisors(self.ranks / context).filter(|&ranks| ranks <= max_ranks && kv_heads.is_multiple_of(ranks))
        {
            let exchange = match self.methods.context_exchange {
                Some(ContextExchange::Ring) => ContextExchange::Ring,
                _ if kv_heads.is_multiple_of(ranks * context) => ContextExchange::AllToAll,
                Some(_) => continue,
                None => ContextExchange::Ring,
            };
            let workload = self.workload.context_parallel(context, exchange);
            workloads.push(workload.tensor_parallel(ranks));
            if ranks > 1 {
                workloads
                    .push(workload.sequence_parallel(ranks).overlap(workload.has_overlap || self.methods.has_overlap));
            }
        }
        workloads
    }
}

/// Splits the layers among the stages of `layout`, and chooses their recomputation within `budget`.
fn price(costs: &ModelCosts, layout: Layout, rates: &Rates, budget: u64) -> Result<Priced> {
    let workload = costs.workload;
    let layer_rates = rates.for_group(workload.ranks, 1);
    let stage_count = layout.pipeline * layout.schedule.stages_per_rank(layout.pipeline);
    let layers_by_stage = balanced_split(&costs.layer_seconds(&layer_rates), stage_count)?;
    let candidate = |rank| RankModel::new(costs, layout, rank, &layers_by_stage).into_candidate(&layer_rates);
    let ranks = (0..layout.pipeline).map(candidate).collect::<Result<Vec<_>>>()?;

    let min_bytes = ranks.iter().map(|rank| rank.min_bytes()).max().unwrap_or(0);
    // A count that has saturated fits no budget.
    if min_bytes > budget || min_bytes == u64::MAX {
        return Ok(Priced { min_bytes, plan: None });
    }
    let stages = ranks.iter().map(|rank| rank.fastest_within(budget)).collect::<Result<Vec<_>>>()?;
    let seconds: Vec<_> = ranks.iter().zip(&stages).map(|(rank, stage)| rank.seconds(stage, rates)).collect();
    let plan = Plan {
        tensor: workload.ranks,
        sequence_parallel: workload.shards_sequence,
        context: workload.context_ranks,
        context_exchange: workload.context_exchange,
        data: layout.data,
        shard_level: layout.level,
        shard_within: layout.shard_ranks,
        micro_batches: layout.micro_batches,
        stages,
        schedule: layout.schedule,
        seconds: Some(time::step_seconds(&layout, &seconds)),
        workload,
    };
    Ok(Priced { min_bytes, plan: Some(plan) })
}

/// Lower is better. Times are compared in f32, so that their rounding errors do not decide what traffic and memory
/// should.
fn sort_key(plan: &Plan) -> impl Ord + use<> {
    (plan.seconds.map(|seconds| (seconds as f32).to_bits()), plan.traffic_bytes(), plan.peak_bytes())
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}
