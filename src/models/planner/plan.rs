//! `Plan`: one layout of ranks, and the options that run it.

use std::ops::Range;

use super::Stage;
use crate::comm::{ContextExchange, Mesh, Parallel};
use crate::error::{Result, ensure};
use crate::models::ModelOptions;
use crate::modules::Recompute;
use crate::parallel::{Pipeline, PipelineSchedule, ShardLevel, Sharding};
use crate::plan::Workload;

/// One layout. Its ranks are `stages.len() * data * context * tensor`, and the tensor-parallel ones also shard the
/// vocabulary.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The tensor-parallel ranks.
    pub tensor: usize,
    /// Whether they shard the sequence.
    pub sequence_parallel: bool,
    /// The context-parallel ranks.
    pub context: usize,
    /// How those exchange keys and values.
    pub context_exchange: ContextExchange,
    /// The data-parallel copies.
    pub data: usize,
    /// What they shard.
    pub shard_level: ShardLevel,
    /// How many of them share one copy of that, as in [`Sharding::within`].
    pub shard_within: usize,
    /// The micro-batches that each copy runs in a step.
    pub micro_batches: usize,
    /// One for each rank of its pipeline.
    pub stages: Vec<Stage>,
    /// The order of the pipeline's passes.
    pub schedule: PipelineSchedule,
    /// The time of a step, if there are rates.
    pub seconds: Option<f64>,
    pub(super) workload: Workload,
}

impl Plan {
    /// The most memory that any rank needs.
    pub fn peak_bytes(&self) -> u64 {
        self.stages.iter().map(|stage| stage.peak_bytes).max().unwrap_or(0)
    }

    /// The most bytes that any rank's collectives and sends move in a step.
    pub fn traffic_bytes(&self) -> u64 {
        let moved =
            |stage: &Stage| stage.tensor_traffic + stage.context_traffic + stage.data_traffic + stage.pipeline_traffic;
        self.stages.iter().map(|stage| moved(stage).total().bytes).max().unwrap_or(0)
    }

    /// The [slots](PipelineSchedule::idle_slots) in which each rank of the pipeline is idle.
    pub fn idle_slots(&self) -> usize {
        self.schedule.idle_slots(self.stages.len(), self.micro_batches)
    }

    /// The layers of every stage, in the order of the model.
    pub fn layers_by_stage(&self) -> Vec<Range<usize>> {
        let mut layers: Vec<_> = self.stages.iter().flat_map(Stage::all_layers).collect();
        layers.sort_by_key(|layers| layers.start);
        layers
    }

    /// What each layer of the model recomputes.
    pub fn recompute_by_layer(&self) -> Vec<Recompute> {
        let choices_of = |stage: &Stage| stage.all_layers().flatten().zip(stage.recompute.clone()).collect::<Vec<_>>();
        let mut choices: Vec<_> = self.stages.iter().flat_map(choices_of).collect();
        choices.sort_by_key(|&(layer, _)| layer);
        choices.into_iter().map(|(_, choice)| choice).collect()
    }

    /// The axes of its mesh. There is one called `context` only if that has several ranks.
    pub fn axes(&self) -> Vec<(&'static str, usize)> {
        let mut axes = vec![("pipeline", self.stages.len()), ("data", self.data)];
        axes.extend((self.context > 1).then_some(("context", self.context)));
        axes.push(("tensor", self.tensor));
        axes
    }

    /// The parallel settings for the modules of one rank, in a mesh with [`Self::axes`].
    pub fn parallel(&self, mesh: &Mesh) -> Result<Parallel> {
        let group = mesh.group("tensor")?;
        let found = group.size();
        let needed = self.tensor;
        ensure!(found == needed, Config, "Plan", "the mesh has {found} tensor-parallel ranks, and the plan {needed}");
        let mut parallel = if self.sequence_parallel { Parallel::sequence(group) } else { Parallel::tensor(group) };
        if self.context > 1 {
            parallel = parallel.with_context(mesh.group("context")?)?.with_context_exchange(self.context_exchange);
        }
        Ok(parallel.with_overlap(self.workload.has_overlap))
    }

    /// Its sharding. All ranks must call it.
    pub fn sharding(&self, mesh: &Mesh) -> Result<Sharding> {
        if self.data == 1 {
            return Ok(Sharding::default());
        }
        let sharding = Sharding::new(&mesh.group("data")?, self.shard_level);
        if self.shard_level == ShardLevel::Nothing { Ok(sharding) } else { sharding.within(self.shard_within) }
    }

    /// Its pipeline. All ranks must call it.
    pub fn pipeline(&self, mesh: &Mesh) -> Result<Pipeline> {
        if self.stages.len() == 1 {
            return Ok(Pipeline::default());
        }
        let counts: Vec<_> = self.layers_by_stage().iter().map(Range::len).collect();
        Pipeline::new(&mesh.group("pipeline")?, self.schedule)?.layer_counts(&counts)
    }

    /// The options for a model with this plan's types, ranks and recompute. All ranks must call it.
    ///
    /// The optimiser's settings and any offload are yours to add, as you gave them in [`Methods`](super::Methods).
    pub fn options(&self, mesh: &Mesh) -> Result<ModelOptions> {
        let options = ModelOptions::default().dtype(self.workload.dtype).f32_gradients(self.workload.has_f32_gradients);
        let options =
            options.parallel(self.parallel(mesh)?).sharding(self.sharding(mesh)?).pipeline(self.pipeline(mesh)?);
        Ok(options.vocabulary_parallel(self.tensor > 1).recompute_by_layer(self.recompute_by_layer()))
    }
}

impl Stage {
    fn all_layers(&self) -> impl Iterator<Item = Range<usize>> {
        std::iter::once(&self.layers).chain(&self.interleaved_layers).cloned()
    }
}
