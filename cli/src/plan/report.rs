//! The plans as a table, or as JSON.

use anyhow::Result;
use bytesize::ByteSize;
use ottava::comm::{Count, Traffic};
use ottava::models::{Plan, Stage};
use ottava::modules::Recompute;
use ottava::parallel::ShardLevel;
use serde_json::{Value, json};

use super::command::{exchange_name, recompute_name, schedule_name, shard_name};
use crate::output::{format_number, print};

fn flops_per_step(plan: &Plan, stage: &Stage) -> f64 {
    plan.micro_batches as f64 * (stage.cost.forward_flops + stage.cost.backward_flops)
}

fn traffic_as_json(traffic: &Traffic) -> Value {
    let count_as_json = |count: Count| json!({ "calls": count.calls, "bytes": count.bytes });
    json!({
        "all_gather": count_as_json(traffic.all_gather),
        "reduce_scatter": count_as_json(traffic.reduce_scatter),
        "all_reduce": count_as_json(traffic.all_reduce),
        "all_to_all": count_as_json(traffic.all_to_all),
        "send": count_as_json(traffic.send),
    })
}

/// `command` runs it, unless the model cannot be fine-tuned.
pub fn plan_as_json(plan: &Plan, command: Option<String>) -> Value {
    let stage_as_json = |stage: &Stage| {
        let interleaved_layers: Vec<_> =
            stage.interleaved_layers.iter().map(|layers| [layers.start, layers.end]).collect();
        json!({
            "layers": [stage.layers.start, stage.layers.end],
            "interleaved_layers": interleaved_layers,
            "recompute": stage.recompute.iter().copied().map(recompute_name).collect::<Vec<_>>(),
            "parameters": stage.cost.parameters,
            "resident_memory": stage.resident_bytes,
            "peak_memory": stage.peak_bytes,
            "host_memory": stage.host_bytes,
            "flops": flops_per_step(plan, stage),
            "traffic": {
                "tensor": traffic_as_json(&stage.tensor_traffic),
                "context": traffic_as_json(&stage.context_traffic),
                "data": traffic_as_json(&stage.data_traffic),
                "pipeline": traffic_as_json(&stage.pipeline_traffic),
            },
        })
    };
    json!({
        "tensor": plan.tensor,
        "sequence_parallel": plan.sequence_parallel,
        "data": plan.data,
        "context": plan.context,
        "context_exchange": exchange_name(plan.context_exchange),
        "shard": shard_name(plan.shard_level),
        "shard_within": plan.shard_within,
        "pipeline_schedule": schedule_name(plan.schedule),
        "idle_slots": plan.idle_slots(),
        "micro_batches": plan.micro_batches,
        "command": command,
        "peak_memory": plan.peak_bytes(),
        "step_seconds": plan.seconds,
        "stages": plan.stages.iter().map(stage_as_json).collect::<Vec<_>>(),
    })
}

pub fn format_bytes(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// The layers of each pipeline stage. Three or more equal stages are abbreviated, so `3x4+2` means 4, 4, 4 and 2.
fn describe_stages(plan: &Plan) -> String {
    let layer_counts: Vec<_> = plan.layers_by_stage().iter().map(|layers| layers.len()).collect();
    let mut terms = Vec::new();
    for equal_counts in layer_counts.chunk_by(|a, b| a == b) {
        if equal_counts.len() > 2 {
            terms.push(format!("{}x{}", equal_counts.len(), equal_counts[0]));
        } else {
            terms.extend(equal_counts.iter().map(usize::to_string));
        }
    }
    terms.join("+")
}

/// How many layers are recomputed whole, and how many recompute only their attention.
fn describe_recompute(plan: &Plan) -> String {
    let mut terms = Vec::new();
    for kind in [Recompute::Layer, Recompute::Attention] {
        let count = plan.stages.iter().flat_map(|stage| &stage.recompute).filter(|&&choice| choice == kind).count();
        if count > 0 {
            terms.push(format!("{count} {}", recompute_name(kind)));
        }
    }
    if terms.is_empty() { "nothing".to_owned() } else { terms.join(", ") }
}

fn describe_tensor(plan: &Plan) -> String {
    format!("{}{}", plan.tensor, if plan.sequence_parallel { " SP" } else { "" })
}

fn describe_context(plan: &Plan) -> String {
    if plan.context == 1 { String::new() } else { format!("{} {}", plan.context, exchange_name(plan.context_exchange)) }
}

fn describe_sharding(plan: &Plan) -> String {
    let is_hybrid = plan.shard_level != ShardLevel::Nothing && plan.shard_within < plan.data;
    shard_name(plan.shard_level) + &if is_hybrid { format!(" in {}", plan.shard_within) } else { String::new() }
}

fn describe_schedule(plan: &Plan) -> String {
    let ranks = plan.stages.len();
    if ranks == 1 {
        return String::new();
    }
    let idle = plan.idle_slots() as f64;
    let busy = 3.0 * plan.micro_batches as f64 * plan.schedule.stages_per_rank(ranks) as f64;
    format!("{}, {:.0}% idle", schedule_name(plan.schedule), 100.0 * idle / (idle + busy))
}

fn describe_host_memory(plan: &Plan) -> String {
    plan.stages
        .iter()
        .map(|stage| stage.host_bytes)
        .max()
        .filter(|&bytes| bytes > 0)
        .map(format_bytes)
        .unwrap_or_default()
}

fn describe_flops(plan: &Plan) -> String {
    format_number(plan.stages.iter().map(|stage| flops_per_step(plan, stage)).fold(0.0, f64::max) / 1e12)
}

struct Column {
    heading: &'static str,
    meaning: &'static str,
    cell: fn(&Plan) -> String,
}

const COLUMNS: [Column; 12] = [
    Column {
        heading: "Tensor",
        meaning: "tensor-parallel ranks, with SP if they also shard the sequence",
        cell: describe_tensor,
    },
    Column { heading: "Context", meaning: "context-parallel ranks, and their exchange", cell: describe_context },
    Column { heading: "Data", meaning: "data-parallel copies", cell: |plan| plan.data.to_string() },
    Column {
        heading: "Shard",
        meaning: "what the copies divide among them, and in groups of how many",
        cell: describe_sharding,
    },
    Column {
        heading: "Layers",
        meaning: "the layers of each pipeline stage, where 3x4+2 is 4, 4, 4 and 2",
        cell: describe_stages,
    },
    Column {
        heading: "Schedule",
        meaning: "the pipeline's, and its idle share if all stages are equally fast",
        cell: describe_schedule,
    },
    Column {
        heading: "Recompute",
        meaning: "how many layers run again in backward, whole or only their attention",
        cell: describe_recompute,
    },
    Column {
        heading: "Memory",
        meaning: "the peak on the fullest rank's device",
        cell: |plan| format_bytes(plan.peak_bytes()),
    },
    Column { heading: "Host", meaning: "what one rank offloads", cell: describe_host_memory },
    Column { heading: "TFLOP", meaning: "the busiest rank's arithmetic in a step", cell: describe_flops },
    Column {
        heading: "Traffic",
        meaning: "the size of one rank's collectives and sends in a step",
        cell: |plan| format_bytes(plan.traffic_bytes()),
    },
    Column {
        heading: "Step, s",
        meaning: "an estimate, without the optimiser's arithmetic",
        cell: |plan| plan.seconds.map(format_number).unwrap_or_default(),
    },
];

/// Prints the columns that any plan has a value for, and then what they mean.
pub fn print_table(plans: &[Plan]) -> Result<()> {
    let columns: Vec<_> =
        COLUMNS.iter().filter(|column| plans.iter().any(|plan| !(column.cell)(plan).is_empty())).collect();
    let mut rows: Vec<Vec<String>> = vec![columns.iter().map(|column| column.heading.to_owned()).collect()];
    rows.extend(plans.iter().map(|plan| columns.iter().map(|column| (column.cell)(plan)).collect()));

    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        let cells: Vec<_> = row.iter().enumerate().map(|(column, cell)| format!("{cell:>0$}", width(column))).collect();
        print(cells.join("  ").trim_end())?;
    }
    print("")?;
    columns.iter().try_for_each(|Column { heading, meaning, .. }| print(format_args!("{heading:>9}: {meaning}")))
}
