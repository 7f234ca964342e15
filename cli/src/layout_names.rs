//! The values of the flags for a layout, which `train`, `finetune` and `plan` share.

use clap::ValueEnum;
use ottava::comm::ContextExchange;
use ottava::optim::MomentType;
use ottava::parallel::{PipelineSchedule, ShardLevel};

const DEFAULT_INTERLEAVED_STAGES: usize = 2;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ShardName {
    Nothing,
    Optimizer,
    Gradients,
    Parameters,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum PipelineScheduleName {
    #[value(name = "1f1b")]
    OneForwardOneBackward,
    Interleaved,
    ZeroBubble,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ExchangeName {
    AllToAll,
    Ring,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OffloadName {
    Optimizer,
    Parameters,
    Activations,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum MomentsName {
    Float32,
    Bfloat16,
    Fp8,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OptimizerName {
    Adamw,
    OnebitAdam,
}

impl ShardName {
    pub fn of(value: ShardLevel) -> Self {
        Self::value_variants().iter().copied().find(|name| name.level() == value).unwrap_or(Self::Nothing)
    }

    pub fn level(self) -> ShardLevel {
        match self {
            Self::Nothing => ShardLevel::Nothing,
            Self::Optimizer => ShardLevel::Optimizer,
            Self::Gradients => ShardLevel::Gradients,
            Self::Parameters => ShardLevel::Parameters,
        }
    }
}

impl PipelineScheduleName {
    pub fn of(schedule: PipelineSchedule) -> Self {
        match schedule {
            PipelineSchedule::Interleaved(_) => Self::Interleaved,
            PipelineSchedule::ZeroBubble => Self::ZeroBubble,
            _ => Self::OneForwardOneBackward,
        }
    }

    pub fn schedule(self, interleave: Option<usize>) -> PipelineSchedule {
        match self {
            Self::OneForwardOneBackward => PipelineSchedule::OneForwardOneBackward,
            Self::Interleaved => PipelineSchedule::Interleaved(interleave.unwrap_or(DEFAULT_INTERLEAVED_STAGES)),
            Self::ZeroBubble => PipelineSchedule::ZeroBubble,
        }
    }
}

impl ExchangeName {
    pub fn of(value: ContextExchange) -> Self {
        Self::value_variants().iter().copied().find(|name| name.exchange() == value).unwrap_or(Self::AllToAll)
    }

    pub fn exchange(self) -> ContextExchange {
        match self {
            Self::AllToAll => ContextExchange::AllToAll,
            Self::Ring => ContextExchange::Ring,
        }
    }
}

impl MomentsName {
    pub fn moment_type(self) -> MomentType {
        match self {
            Self::Float32 => MomentType::F32,
            Self::Bfloat16 => MomentType::BF16,
            Self::Fp8 => MomentType::Fp8,
        }
    }
}
