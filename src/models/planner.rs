//! Finding the layouts of ranks on which a model trains within a budget of memory.

use super::stage::{Parts, Place};
use super::{Architecture, ModelOptions, Stage};
use crate::comm::{Mesh, Parallel, Traffic};
use crate::error::{Result, ensure};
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
    /// Those of each copy in a step.
    pub micro_batches: usize,
    /// Of a pipeline that runs one forward and one backward pass in turn.
    pub stages: Vec<Stage>,
    /// The time of a step, if there are rates.
    pub seconds: Option<f64>,
    workload: Workload,
}

impl Planner {
    /// The most ranks that it plans for.
    pub const MAX_RANKS: usize = 1 << 16;
    /// The most layers.
    pub const MAX_LAYERS: usize = 256;

    /// For micro-batches like `workload`, whose own ranks play no part, on `ranks` ranks in all.
    pub fn new(workload: Workload, ranks: usize) -> Self {
        Self { workload: workload.packed(true), ranks, samples_per_step: None, rates: None }
    }

    crate::modules::setters! {
        /// The sequences of one step over all ranks. Default: one micro-batch for each rank.
        samples_per_step: usize => samples_per_step;
        /// They give each plan a time. Without them, only operations count, and traffic breaks ties.
        rates: Rates => rates;
    }

    /// The layouts in which no rank needs more than `budget` bytes, the fastest first.
    ///
    /// If there is none, the error gives the least budget that would do.
    pub fn plans(&self, architecture: &Architecture, budget: u64) -> Result<Vec<Plan>> {
        let micro_batches = self.micro_batches(architecture)?;
        let rates = self.rates.map_or_else(|| Rates::new(1.0), Ok)?;
        let mut plans = Vec::new();
        let mut least = None::<u64>;
        for workload in self.workloads(architecture) {
            let parts = Parts::new(architecture, workload)?;
            let others = self.ranks / workload.ranks;
            let times = parts.layer_seconds(&rates);
            for count in
                divisors(others).filter(|&count| count <= times.len() && micro_batches.is_multiple_of(others / count))
            {
                let replicas = others / count;
                let micro_batches = micro_batches / (others / count);
                let stage = |(index, layers)| {
                    parts.stage(
                        layers,
                        Place { replicas, micro_batches, in_flight: micro_batches.min(count - index) },
                        &rates,
                    )
                };
                let open =
                    balanced_split(&times, count)?.into_iter().enumerate().map(stage).collect::<Result<Vec<_>>>()?;
                let needed = open.iter().map(|stage| stage.least_bytes()).max().unwrap_or(0);
                least = Some(least.map_or(needed, |least| least.min(needed)));
                if needed <= budget && needed < u64::MAX {
                    let stages = open.iter().map(|stage| stage.within(budget)).collect::<Result<_>>()?;
                    let tensor = workload.ranks;
                    let sequence_parallel = workload.shards_sequence;
                    let plan = Plan {
                        tensor,
                        sequence_parallel,
                        data: replicas,
                        micro_batches,
                        stages,
                        seconds: None,
                        workload,
                    };
                    plans.push((plan.step_seconds(&parts, &rates), plan));
                }
            }
        }
        let ranks = self.ranks;
        ensure!(
            least.is_some(),
            Config,
            NAME,
            "no layout of {ranks} ranks divides the heads, the layers and {micro_batches} micro-batches"
        );
        let least = least.unwrap_or(0);
        ensure!(
            !plans.is_empty(),
            Memory,
            NAME,
            "no layout of {ranks} ranks fits {budget} bytes per rank; the least that would do is {least}"
        );
        // In f32, so that rounding breaks no tie.
        let order =
            |(seconds, plan): &(f64, Plan)| ((*seconds as f32).to_bits(), plan.traffic_bytes(), plan.peak_bytes());
        plans.sort_by_key(order);
        Ok(plans.into_iter().map(|(seconds, plan)| Plan { seconds: self.rates.map(|_| seconds), ..plan }).collect())
    }

    /// Those of a step over all ranks.
    fn micro_batches(&self, architecture: &Architecture) -> Result<usize> {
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
        let most = architecture.max_tokens();
        ensure!(
            (1..=most).contains(&sequence),
            Shape,
            NAME,
            "a sequence has {sequence} tokens; this model takes 1 to {most}"
        );
        let all = self.samples_per_step.unwrap_or(samples.saturating_mul(ranks));
        let divides = samples > 0 && all > 0 && all.is_multiple_of(samples) && all <= u32::MAX as usize;
        ensure!(
            divides,
            Config,
            NAME,
            "a step has {all} sequences; use a multiple of the {samples} in a micro-batch, from 1 to {}",
            u32::MAX
        );
        Ok(all / samples)
    }

    /// One for each way to shard the layers.
    fn workloads(&self, architecture: &Architecture) -> impl Iterator<Item = Workload> {
        let workload = self.workload;
        let heads = [architecture.heads, architecture.kv_heads.unwrap_or(architecture.heads)];
        divisors(self.ranks)
            .filter(move |&ranks| {
                ranks == 1
                    || (ranks <= architecture.vocabulary_size.min(architecture.experts.unwrap_or(usize::MAX))
                        && heads.iter().all(|heads| heads.is_multiple_of(ranks)))
            })
            .flat_map(move |ranks| {
                [Some(workload.tensor_parallel(ranks)), (ranks > 1).then(|| workload.sequence_parallel(ranks))]
            })
            .flatten()
    }
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

impl Plan {
    /// The most that any rank needs.
    pub fn peak_bytes(&self) -> u64 {
        self.stages.iter().map(|stage| stage.peak_bytes).max().unwrap_or(0)
    }

    /// The most that any rank's collectives and sends move in a step.
    pub fn traffic_bytes(&self) -> u64 {
        let moved = |stage: &Stage| (stage.tensor_traffic + stage.data_traffic + stage.pipeline_traffic).total().bytes;
        self.stages.iter().map(moved).max().unwrap_or(0)
    }

    /// The axes of its mesh.
    pub fn axes(&self) -> Vec<(&'static str, usize)> {
        vec![("pipeline", self.stages.len()), ("data", self.data), ("tensor", self.tensor)]
    }

    /// For the modules of one rank of a mesh with [`Self::axes`].
    pub fn parallel(&self, mesh: &Mesh) -> Result<Parallel> {
        let group = mesh.group("tensor")?;
        let found = group.size();
        let needed = self.tensor;
        ensure!(found == needed, Config, "Plan", "the mesh has {found} tensor-parallel ranks, and the plan {needed}");
        Ok(Parallel::tensor(group).with_sequence(self.sequence_parallel))
    }

    /// For a whole model with this plan's dtype, sharding and recompute. Stages are built from [`Architecture::layer`].
    pub fn options(&self, mesh: &Mesh) -> Result<ModelOptions> {
        let stages = self.stages.len();
        ensure!(stages == 1, Config, "Plan", "a Model is one stage, not {stages}; build each from Architecture::layer");
        let options = ModelOptions::default().dtype(self.workload.dtype).parallel(self.parallel(mesh)?);
        Ok(options.vocabulary_parallel(self.tensor > 1).recompute_by_layer(self.stages[0].recompute.clone()))
    }

    /// One micro-batch passes all stages, and the slowest sets the pace of the others.
    fn step_seconds(&self, parts: &Parts, rates: &Rates) -> f64 {
        let count = self.micro_batches as f64;
        let moving = |traffic: &Traffic, ranks| rates.seconds(0.0, traffic, ranks);
        let passes = self
            .stages
            .iter()
            .map(|stage| parts.seconds(&stage.cost, rates) + moving(&stage.pipeline_traffic, 2) / count);
        let ends = self
            .stages
            .iter()
            .map(|stage| moving(&stage.cost.step_traffic(), self.tensor) + moving(&stage.data_traffic, self.data));
        passes.clone().sum::<f64>() + (count - 1.0) * passes.fold(0.0, f64::max) + ends.fold(0.0, f64::max)
    }
}
