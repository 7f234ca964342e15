//! The `finetune` command that runs a plan.

use std::fmt::Display;

use anyhow::Result;
use ottava::comm::ContextExchange;
use ottava::models::Plan;
use ottava::modules::Recompute;
use ottava::parallel::{PipelineSchedule, ShardLevel};

use super::methods::MethodFlags;
use crate::flags::name_of;
use crate::layout_names::{ExchangeName, PipelineScheduleName, ShardName};
use crate::training::recompute::RecomputeName;

/// The most that a memory pool holds, relative to its tensors.
const POOL_OVERHEAD: f64 = 1.25;

/// What the commands of all plans have in common.
pub struct CommandTemplate<'a> {
    /// The flags for the model, its precision and the batches.
    pub job: Vec<String>,
    pub methods: &'a MethodFlags,
    /// The processes for mpirun to start, if the ranks do not fit one machine.
    pub processes: Option<usize>,
}

#[derive(Default)]
struct Words(Vec<String>);

impl Words {
    fn flag(&mut self, name: &str, value: impl Display) {
        self.0.extend([format!("--{name}"), value.to_string()]);
    }

    /// Leaves out a count of one, which is the default.
    fn ranks(&mut self, name: &str, count: usize) {
        if count > 1 {
            self.flag(name, count);
        }
    }
}

pub fn shard_name(level: ShardLevel) -> String {
    name_of(&ShardName::of(level))
}

pub fn schedule_name(schedule: PipelineSchedule) -> String {
    name_of(&PipelineScheduleName::of(schedule))
}

pub fn exchange_name(exchange: ContextExchange) -> String {
    name_of(&ExchangeName::of(exchange))
}

pub fn recompute_name(recompute: Recompute) -> String {
    name_of(&RecomputeName::of(recompute))
}

impl CommandTemplate<'_> {
    /// A line for a shell. `DATA` and `OUT` are the user's to replace.
    pub fn for_plan(&self, plan: &Plan) -> Result<String> {
        let mut words = Words::default();
        if let Some(processes) = self.processes {
            words.0.extend(["mpirun".to_owned(), "-n".to_owned(), processes.to_string()]);
        }
        words.0.extend(["ottava", "finetune", "--data", "DATA", "--out", "OUT"].map(str::to_owned));
        words.0.extend(self.job.iter().cloned());

        words.ranks("ranks", plan.tensor);
        if plan.sequence_parallel {
            words.0.push("--sequence-parallel".to_owned());
            words.0.extend(self.methods.has_overlap().then(|| "--overlap".to_owned()));
        }
        if plan.context > 1 {
            words.flag("context-parallel", plan.context);
            words.flag("context-exchange", exchange_name(plan.context_exchange));
        }
        if plan.stages.len() > 1 {
            words.flag("pipeline", plan.stages.len());
            words.flag("pipeline-schedule", schedule_name(plan.schedule));
            words.ranks("interleave", plan.schedule.stages_per_rank(plan.stages.len()));
            words.flag("pipeline-layers", join(plan.layers_by_stage().iter().map(|layers| layers.len().to_string())));
        }
        words.ranks("data-parallel", plan.data);
        if plan.shard_level != ShardLevel::Nothing {
            words.flag("shard", shard_name(plan.shard_level));
            if plan.shard_within < plan.data {
                words.flag("shard-within", plan.shard_within);
            }
        }
        words.0.extend(self.methods.as_given());
        // The default budget depends on the machine, and what exceeds it would stay on the device.
        let host_bytes = plan.stages.iter().map(|stage| stage.host_bytes).max().unwrap_or(0);
        if host_bytes > 0 {
            words.flag("offload-memory", format!("{}MB", (host_bytes as f64 * POOL_OVERHEAD / 1e6).ceil()));
        }

        let recompute = plan.recompute_by_layer();
        match &recompute.chunk_by(|a, b| a == b).collect::<Vec<_>>()[..] {
            [] | [[Recompute::Nothing, ..]] => {}
            [all] => words.flag("recompute", recompute_name(all[0])),
            runs => words.flag(
                "recompute-by-layer",
                join(runs.iter().map(|run| format!("{}:{}", recompute_name(run[0]), run.len()))),
            ),
        }
        Ok(shlex::try_join(words.0.iter().map(String::as_str))?)
    }
}

fn join(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(",")
}
