//! Finding the layouts of ranks on which a model trains within a budget of memory.

use super::stage::{ModelCosts, StageSchedule};
use super::{Architecture, ModelOptions, Stage};
use crate::comm::{Mesh, Parallel, Traffic};
use crate::error::{Result, ensure, error};
use crate::plan::{Rates, Workload, balanced_split};

const NAME: &str = "Planner";

/// Compares tensor, sequence, data and pipeline parallelism, each with its best recompute.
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
}

/// One layout. Its ranks are `stages.len() * data * tensor`, and the tensor-parallel ones also shard the vocabulary.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The tensor-parallel ranks.
    pub tensor: usize,
    /// Whether they shard the sequence.
    pub sequence_parallel: bool,
    /// The data-parallel copies.
    pub data: usize,
    /// The micro-batches that each copy runs in a step.
    pub micro_batches: usize,
    /// The stages of its 1F1B pipeline.
    pub stages: Vec<Stage>,
    /// The time of a step, if there are rates.
    pub seconds: Option<f64>,
    workload: Workload,
}

impl Planner {
    /// The most ranks that it plans for.
    pub const MAX_RANKS: usize = 1 << 16;
    /// The most layers that it plans for.
    pub const MAX_LAYERS: usize = 256;

    /// Plans for micro-batches like `workload` on `ranks` ranks in all. The workload's own ranks are ignored.
    pub fn new(workload: Workload, ranks: usize) -> Self {
        Self { workload: workload.packed(true), ranks, samples_per_step: None, rates: None }
    }

    crate::modules::setters! {
        /// The sequences of one step over all ranks. Default: one micro-batch for each rank.
        samples_per_step: usize => samples_per_step;
        /// Rates give each plan a time. Without them, only operations count, and traffic breaks ties.
        rates: Rates => rates;
    }

    /// The layouts in which no rank needs more than `budget` bytes, the fastest first.
    ///
    /// If there is none, the error gives the least budget that would do.
    pub fn plans(&self, architecture: &Architecture, budget: u64) -> Result<Vec<Plan>> {
        let total_micro_batches = self.total_micro_batches(architecture)?;
        let rates = self.rates.map_or_else(|| Rates::new(1.0), Ok)?;
        let mut candidates = Vec::new();
        let mut least_budget = None::<u64>;

        for workload in self.tensor_parallel_workloads(architecture) {
            let parts = ModelCosts::new(architecture, workload)?;
            let layer_seconds = parts.layer_seconds(&rates);
            // The ranks outside the tensor-parallel axis are divided into pipeline stages and data-parallel replicas.
            let other_ranks = self.ranks / workload.ranks;
            for stage_count in divisors(other_ranks) {
                let replicas = other_ranks / stage_count;
                if stage_count > layer_seconds.len() || !total_micro_batches.is_multiple_of(replicas) {
                    continue;
                }
                let micro_batches = total_micro_batches / replicas;
                let mut unsolved_stages = Vec::new();
                for (index, layers) in balanced_split(&layer_seconds, stage_count)?.into_iter().enumerate() {
                    // Under 1F1B, a stage holds one micro-batch for itself and one for each stage after it.
                    let in_flight = micro_batches.min(stage_count - index);
                    unsolved_stages.push(parts.candidate_stage(
                        layers,
                        StageSchedule { data_parallel_size: replicas, micro_batches, in_flight },
                        &rates,
                    )?);
                }

                let needed = unsolved_stages.iter().map(|stage| stage.min_bytes()).max().unwrap_or(0);
                least_budget = Some(least_budget.map_or(needed, |least| least.min(needed)));
                // A count that has saturated fits no budget.
                if needed > budget || needed == u64::MAX {
                    continue;
                }
                let plan = Plan {
                    tensor: workload.ranks,
                    sequence_parallel: workload.shards_sequence,
                    data: replicas,
                    micro_batches,
                    stages: unsolved_stages.iter().map(|stage| stage.fastest_within(budget)).collect::<Result<_>>()?,
                    seconds: None,
                    workload,
                };
                candidates.push(Plan { seconds: Some(plan.step_seconds(&parts, &rates)), ..plan });
            }
        }

        let ranks = self.ranks;
        let Some(least_budget) = least_budget else {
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
            "no layout of {ranks} ranks fits {budget} bytes per rank; the least that would do is {least_budget}"
        );

        // Times are compared in f32, so that their rounding errors do not decide what traffic and memory should.
        let time_key = |plan: &Plan| plan.seconds.map(|seconds| (seconds as f32).to_bits());
        candidates.sort_by_key(|plan| (time_key(plan), plan.traffic_bytes(), plan.peak_bytes()));
        if self.rates.is_none() {
            // Those times only counted operations.
            for plan in &mut candidates {
                plan.seconds = None;
            }
        }
        Ok(candidates)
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
    fn tensor_parallel_workloads(&self, architecture: &Architecture) -> Vec<Workload> {
        let kv_heads = architecture.kv_heads.unwrap_or(architecture.heads);
        // Every rank needs a row of the vocabulary, and an expert if there are any.
        let max_ranks = architecture.vocabulary_size.min(architecture.experts.unwrap_or(usize::MAX));
        let mut workloads = vec![self.workload.tensor_parallel(1)];
        for ranks in divisors(self.ranks).skip(1) {
            if ranks <= max_ranks && architecture.heads.is_multiple_of(ranks) && kv_heads.is_multiple_of(ranks) {
                workloads.push(self.workload.tensor_parallel(ranks));
                workloads.push(self.workload.sequence_parallel(ranks));
            }
        }
        workloads
    }
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

impl Plan {
    /// The most memory that any rank needs.
    pub fn peak_bytes(&self) -> u64 {
        self.stages.iter().map(|stage| stage.peak_bytes).max().unwrap_or(0)
    }

    /// The most bytes that any rank's collectives and sends move in a step.
    pub fn traffic_bytes(&self) -> u64 {
        let moved = |stage: &Stage| (stage.tensor_traffic + stage.data_traffic + stage.pipeline_traffic).total().bytes;
        self.stages.iter().map(moved).max().unwrap_or(0)
    }

    /// The axes of its mesh.
    pub fn axes(&self) -> Vec<(&'static str, usize)> {
        vec![("pipeline", self.stages.len()), ("data", self.data), ("tensor", self.tensor)]
    }

    /// The parallel settings for the modules of one rank, in a mesh with [`Self::axes`].
    pub fn parallel(&self, mesh: &Mesh) -> Result<Parallel> {
        let group = mesh.group("tensor")?;
        let found = group.size();
        let needed = self.tensor;
        ensure!(found == needed, Config, "Plan", "the mesh has {found} tensor-parallel ranks, and the plan {needed}");
        Ok(if self.sequence_parallel { Parallel::sequence(group) } else { Parallel::tensor(group) })
    }

    /// The options for a whole model with this plan's dtype, sharding and recompute. Stages are built from
    /// [`Architecture::block`].
    pub fn options(&self, mesh: &Mesh) -> Result<ModelOptions> {
        let stages = self.stages.len();
        ensure!(stages == 1, Config, "Plan", "a Model is one stage, not {stages}; build each from Architecture::block");
        let options = ModelOptions::default().dtype(self.workload.dtype).parallel(self.parallel(mesh)?);
        Ok(options.vocabulary_parallel(self.tensor > 1).recompute_by_layer(self.stages[0].recompute.clone()))
    }

    /// The first micro-batch passes through all stages, and the slowest stage sets the pace of the others.
    fn step_seconds(&self, parts: &ModelCosts, rates: &Rates) -> f64 {
        let micro_batches = self.micro_batches as f64;
        let traffic_seconds = |traffic: &Traffic, ranks| rates.seconds(0.0, traffic, ranks);
        let mut all_stages = 0.0;
        let mut slowest_stage = 0f64;
        let mut slowest_end_of_step = 0f64;
        for stage in &self.stages {
            let sends = traffic_seconds(&stage.pipeline_traffic, 2) / micro_batches;
            let per_micro_batch = parts.seconds(&stage.cost, rates) + sends;
            all_stages += per_micro_batch;
            slowest_stage = slowest_stage.max(per_micro_batch);

            let end_of_step = traffic_seconds(&stage.cost.step_traffic(), self.tensor)
                + traffic_seconds(&stage.data_traffic, self.data);
            slowest_end_of_step = slowest_end_of_step.max(end_of_step);
        }
        all_stages + (micro_batches - 1.0) * slowest_stage + slowest_end_of_step
    }
}
