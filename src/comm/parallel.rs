//! The tensor-, sequence- and context-parallel groups that a module is built with.

use super::Group;
use crate::error::{Result, ensure};

/// How a module is spread over a group of ranks. The default is one rank.
#[derive(Clone, Debug, Default)]
pub struct Parallel {
    tensor_group: Group,
    shards_sequence: bool,
    context_group: Group,
}

impl Parallel {
    /// Tensor parallelism: weights are sharded, and every rank holds all activations between modules.
    pub fn tensor(group: Group) -> Self {
        Self { tensor_group: group, ..Self::default() }
    }

    /// Tensor and sequence parallelism: between modules, each rank holds its [`split`](super::split) of the sequence.
    pub fn sequence(group: Group) -> Self {
        Self::tensor(group).with_sequence_parallel()
    }

    /// Adds context parallelism: each rank of `context` works on its [`split`](super::split) of the sequence. Around
    /// attention, all-to-alls exchange that for a share of the heads. Sequence parallelism divides the split further.
    pub fn with_context(self, context: Group) -> Result<Self> {
        let is_distinct = context.size() == 1 || context != self.tensor_group;
        ensure!(
            is_distinct,
            Config,
            "Parallel",
            "{context:?} already shards the weights; use another axis of the mesh"
        );
        Ok(Self { context_group: context, ..self })
    }

    /// The same groups, with sequence parallelism if there are several tensor-parallel ranks.
    pub(crate) fn with_sequence_parallel(&self) -> Self {
        Self { shards_sequence: self.tensor_group.size() > 1, ..self.clone() }
    }

    /// The same groups, without sequence parallelism.
    pub(crate) fn without_sequence_parallel(&self) -> Self {
        Self { shards_sequence: false, ..self.clone() }
    }

    /// The context-parallel ranks.
    pub fn context(&self) -> &Group {
        &self.context_group
    }

    /// The tensor-parallel ranks.
    pub fn group(&self) -> &Group {
        &self.tensor_group
    }

    /// Whether the tensor-parallel ranks shard the activations between modules. On one rank they never do.
    pub fn shards_sequence(&self) -> bool {
        self.shards_sequence
    }
}
