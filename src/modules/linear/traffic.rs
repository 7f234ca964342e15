//! A linear's traffic plan: what the tensor-parallel ranks gather before each GEMM and reduce after it.
//!
//! [`TrafficPlan::new`] decides this once. The forward pass, the backward pass, the quantisers and the cost model read
//! the plan, and none of them looks at the parallel settings again.

use crate::comm::{Group, Pending, Reduction};
use crate::error::Result;
use crate::fp8::{self, Role};
use crate::tensor::{Operand, Tensor, Usage};

/// How a linear's weight is divided among the tensor-parallel ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharding {
    Replicated,
    /// Column-parallel: each rank has some of the output features.
    Column,
    /// Row-parallel: each rank has some of the input features.
    Row,
}

/// The settings that a plan follows from.
#[derive(Clone, Copy)]
pub struct TrafficSettings {
    pub sharding: Sharding,
    /// The size of the tensor-parallel group.
    pub ranks: usize,
    pub is_sequence_parallel: bool,
    /// Whether the caller wants the input back, over the whole sequence.
    pub returns_input: bool,
}

/// Every collective of one linear, in the order in which a training step starts them.
#[derive(Clone, Copy, Debug)]
pub struct TrafficPlan {
    /// On one rank this is always `Replicated`.
    pub sharding: Sharding,
    pub input: Split,
    pub weight: Split,
    /// Of the output and of its gradient.
    pub output: Split,

    pub returned_input: ReturnedInput,
    /// Before fprop.
    pub input_gather: Gather,
    /// After fprop.
    pub output_reduce: Reduce,

    /// Before wgrad. Only this rank's shard of the input is saved, so it is gathered again, during dgrad.
    pub saved_input_gather: Gather,
    /// Before dgrad and wgrad.
    pub grad_output_gather: Gather,
    /// Before dgrad, for the gradient of the returned input. If this is `None`, that gradient is added to dgrad's result
    /// as it is, and shares `grad_input_reduce`.
    pub grad_returned_input_reduce: Reduce,
    /// After dgrad. It runs during wgrad.
    pub grad_input_reduce: Reduce,
}

/// What one rank holds of a tensor outside the GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Whole,
    /// All features, of its shard of the sequence.
    ByToken,
    /// Its shard of the features, of all tokens.
    ByFeature,
}

/// An all-gather along the sequence, and the type that it moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gather {
    None,
    /// The tensor moves in high precision, and the gathered result is cast.
    BeforeCast,
    /// Each shard is cast, and these copies of it move. Without a recipe there is no cast, so high precision moves.
    AfterCast(Usage),
}

/// A sum over the ranks' partial results. It is always in high precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names)] // the collectives go by these names
pub enum Reduce {
    None,
    AllReduce,
    /// Each rank gets its shard of the sequence.
    ReduceScatter,
}

/// Where the input comes from that is returned to the caller, which is in high precision and has all tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReturnedInput {
    None,
    /// The input has all tokens already.
    AsGiven,
    /// From the GEMM's own gather, which is therefore [`Gather::BeforeCast`].
    FromInputGather,
    /// From a gather that only this needs, because the GEMM works on this rank's tokens.
    FromExtraGather,
}

/// The axis that gathers and reduce-scatters work along.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    pub axis: usize,
    /// Over all tensor-parallel ranks. It is zero if the plan neither gathers the input nor scatters the output.
    pub length: usize,
}

impl TrafficPlan {
    /// The plan of a linear that runs no collective.
    pub const LOCAL: Self = Self {
        sharding: Sharding::Replicated,
        input: Split::Whole,
        weight: Split::Whole,
        output: Split::Whole,
        returned_input: ReturnedInput::None,
        input_gather: Gather::None,
        output_reduce: Reduce::None,
        saved_input_gather: Gather::None,
        grad_output_gather: Gather::None,
        grad_returned_input_reduce: Reduce::None,
        grad_input_reduce: Reduce::None,
    };

    pub fn new(settings: TrafficSettings) -> Self {
        let TrafficSettings { sharding, ranks, is_sequence_parallel, returns_input } = settings;
        let local_return = if returns_input { ReturnedInput::AsGiven } else { ReturnedInput::None };
        let local = Self { returned_input: local_return, ..Self::LOCAL };
        if ranks == 1 {
            return local;
        }

        // Sequence parallelism shards the tokens between modules. It thereby turns each all-reduce into a reduce-scatter
        // on one side of a module and an all-gather on the other.
        let between_modules = if is_sequence_parallel { Split::ByToken } else { Split::Whole };
        let reduce = if is_sequence_parallel { Reduce::ReduceScatter } else { Reduce::AllReduce };
        let gather = |usage| if is_sequence_parallel { Gather::AfterCast(usage) } else { Gather::None };
        let returns_gathered_input = returns_input && is_sequence_parallel;

        match sharding {
            Sharding::Replicated => Self {
                input: between_modules,
                output: between_modules,
                returned_input: if returns_gathered_input { ReturnedInput::FromExtraGather } else { local_return },
                grad_returned_input_reduce: if returns_input { reduce } else { Reduce::None },
                ..local
            },
            Sharding::Column => Self {
                sharding,
                input: between_modules,
                weight: Split::ByFeature,
                output: Split::ByFeature,
                returned_input: if returns_gathered_input { ReturnedInput::FromInputGather } else { local_return },
                input_gather: if returns_gathered_input { Gather::BeforeCast } else { gather(Usage::ROWWISE) },
                saved_input_gather: gather(Usage::COLUMNWISE),
                grad_input_reduce: reduce,
                ..local
            },
            Sharding::Row => Self {
                sharding,
                input: Split::ByFeature,
                weight: Split::ByFeature,
                output: between_modules,
                output_reduce: reduce,
                grad_output_gather: gather(Usage::BOTH),
                ..local
            },
        }
    }

    /// What this rank holds of the operand `role` when it is cast.
    pub fn split(&self, role: Role) -> Split {
        match role {
            Role::Input => self.input,
            Role::Weight => self.weight,
            Role::Gradient => self.output,
        }
    }

    /// Whether the operand `role` is gathered for a GEMM, so that all its shards need the same per-tensor scale.
    pub fn is_gathered(&self, role: Role) -> bool {
        match role {
            Role::Input => self.input_gather != Gather::None,
            Role::Weight => false,
            Role::Gradient => self.grad_output_gather != Gather::None,
        }
    }
}

impl Gather {
    pub fn start(self, group: &Group, shard: Operand, sequence: Sequence) -> Result<Pending<Operand>> {
        let moved = match self {
            Self::None => return Ok(Pending::ready(shard)),
            Self::BeforeCast => shard.into_dense()?.into(),
            Self::AfterCast(usage) => shard.with_usage(usage),
        };
        fp8::all_gather(group, &moved, sequence.axis, sequence.length)
    }

    /// Runs this gather on high-precision values, for a reader that cannot use FP8.
    pub fn run_dense(self, group: &Group, shard: Tensor, sequence: Sequence) -> Result<Tensor> {
        self.start(group, shard.into(), sequence)?.wait()?.into_dense()
    }
}

impl Reduce {
    pub fn start(self, group: &Group, partial: Tensor, sequence: Sequence) -> Result<Pending<Tensor>> {
        match self {
            Self::None => Ok(Pending::ready(partial)),
            Self::AllReduce => group.all_reduce(&partial, Reduction::Sum),
            Self::ReduceScatter => group.reduce_scatter(&partial, sequence.axis),
        }
    }
}
