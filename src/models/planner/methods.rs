//! The methods that a planner may choose among, and those that one plan has chosen.

use crate::comm::ContextExchange;
use crate::modules::setters;
use crate::optim::MomentType;
use crate::parallel::{PipelineSchedule, ShardLevel};

/// What a [`Planner`](super::Planner) is told instead of choosing it.
///
/// By default it chooses the sharding and the schedule. It never takes a method by itself that changes the numbers,
/// needs host memory or adds an axis to the mesh.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Methods {
    pub(super) shard_level: Option<ShardLevel>,
    pub(super) shard_within: Option<usize>,
    pub(super) data_parallel: Option<usize>,
    pub(super) pipeline: Option<usize>,
    pub(super) schedule: Option<PipelineSchedule>,
    pub(super) context_parallel: Option<usize>,
    pub(super) context_exchange: Option<ContextExchange>,
    pub(super) has_overlap: bool,
    pub(super) moment_type: MomentType,
    pub(super) is_one_bit: bool,
    pub(super) offloads_optimizer: bool,
    pub(super) offloads_parameters: bool,
    pub(super) offloads_activations: bool,
}

impl Methods {
    setters! {
        /// What is sharded. Default: whichever is best.
        shard_level: ShardLevel => shard_level;
        /// The replicas that share one copy, in the plans that shard anything. Default: all, or those of a node.
        shard_within: usize => shard_within;
        /// The data-parallel replicas. Default: any number.
        data_parallel: usize => data_parallel;
        /// The ranks of the pipeline. Default: any number.
        pipeline: usize => pipeline;
        /// The pipeline's schedule. Default: 1F1B or zero-bubble.
        schedule: PipelineSchedule => schedule;
        /// The context-parallel ranks. Default: one.
        context_parallel: usize => context_parallel;
        /// How they exchange keys and values. Default: all-to-all if they divide the heads, and else a ring.
        context_exchange: ContextExchange => context_exchange;
        /// Whether sequence parallelism [overlaps](crate::comm::Parallel::with_overlap) its GEMMs. Default: no.
        overlap: bool => has_overlap;
        /// The type of the moments. Default: float32.
        moment_type: MomentType => moment_type;
        /// Whether the optimiser is 1-bit Adam, after its warm-up. Nothing is then sharded. Default: no.
        one_bit: bool => is_one_bit;
        /// Whether the optimiser's state is in host memory. Default: no.
        offload_optimizer: bool => offloads_optimizer;
        /// Whether the weights are in host memory. Default: no.
        offload_parameters: bool => offloads_parameters;
        /// Whether the saved activations are in host memory. Default: no.
        offload_activations: bool => offloads_activations;
    }

    /// The levels to try for `replicas`.
    pub(super) fn shard_levels(&self, replicas: usize) -> Vec<ShardLevel> {
        match self.shard_level {
            _ if replicas == 1 || self.is_one_bit => vec![ShardLevel::Nothing],
            Some(level) => vec![level],
            None => vec![ShardLevel::Nothing, ShardLevel::Optimizer, ShardLevel::Gradients, ShardLevel::Parameters],
        }
    }

    /// The sizes of shard group to try for `replicas`, of which `per_node` fit a node.
    pub(super) fn shard_sizes(&self, level: ShardLevel, replicas: usize, per_node: usize) -> Vec<usize> {
        let mut sizes = match self.shard_within {
            _ if level == ShardLevel::Nothing => return vec![1],
            Some(size) => vec![size],
            None => vec![replicas, per_node],
        };
        sizes.dedup();
        sizes.retain(|&size| size > 1 && replicas.is_multiple_of(size));
        sizes
    }

    /// The schedules to try for a pipeline of `ranks`.
    pub(super) fn schedules(&self, ranks: usize) -> Vec<PipelineSchedule> {
        match self.schedule {
            _ if ranks == 1 => vec![PipelineSchedule::default()],
            Some(schedule) => vec![schedule],
            None => vec![PipelineSchedule::OneForwardOneBackward, PipelineSchedule::ZeroBubble],
        }
    }
}

/// One way to train, but for its tensor-parallel ranks and its recomputation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Layout {
    pub pipeline: usize,
    pub schedule: PipelineSchedule,
    pub data: usize,
    pub level: ShardLevel,
    /// The replicas that share one copy. It is one if nothing is sharded.
    pub shard_ranks: usize,
    /// The micro-batches of each replica in a step.
    pub micro_batches: usize,
    /// For the methods that the planner does not choose.
    pub methods: Methods,
}

impl Layout {
    /// Whether a weight is whole and on the device only while it is in use.
    pub fn gathers_weights(&self) -> bool {
        self.level == ShardLevel::Parameters || self.methods.offloads_parameters
    }
}
