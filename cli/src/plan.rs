//! `ottava plan`: lists the tensor-, data- and pipeline-parallel layouts in which a model fits a memory budget.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use ottava::JsonLimit;
use ottava::comm::{Count, Traffic};
use ottava::models::{Architecture, Family, Plan, Planner, Stage};
use ottava::modules::Recompute;
use ottava::plan::{Rates, Workload};
use serde_json::{Value, json};

use crate::bench::read_metrics;
use crate::flags::{at_least_one, byte_size, check_tokens_per_batch};
use crate::hub;
use crate::output::{format_number, print};
use crate::precision::{Fp8Flags, Precision};
use crate::presets::Preset;
use crate::runtime::Runtime;
use crate::text_file::read_family;

const DEFAULT_SEQ_LEN: usize = 2048;
/// Ada is the first GPU with FP8 tensor cores, whose GEMMs need transposed copies of their operands.
const ADA_COMPUTE_CAPABILITY: u32 = 89;
/// The metrics of `bench collectives` that give the latency and the bandwidth between ranks start with these.
const COLLECTIVE_PREFIXES: [&str; 3] = ["allreduce_", "allgather_", "reducescatter_"];

#[derive(Args)]
pub struct PlanCommand {
    /// A preset of `bench model`, a config.json, a folder with one, or a name on the Hugging Face hub
    #[arg(long, value_name = "PRESET|FILE|DIR|NAME", default_value = "gpt2-small")]
    model: PathBuf,
    /// A JSON description of a family that is not built in
    #[arg(long, value_name = "FILE")]
    family: Option<PathBuf>,
    /// The budget of each rank, such as 80GB [default: the device's memory]
    #[arg(long, alias = "budget", value_name = "SIZE", value_parser = byte_size)]
    memory: Option<u64>,
    /// Tokens in a sequence [default: 2048, or the model's positions if fewer]
    #[arg(long, value_parser = at_least_one)]
    seq_len: Option<usize>,
    /// Sequences in a step, over all ranks [default: a micro-batch for each rank]
    #[arg(long, value_parser = at_least_one)]
    batch_size: Option<usize>,
    /// Sequences in a micro-batch
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    micro_batch_size: usize,
    /// The precision to train in
    #[arg(long, ignore_case = true, default_value = "fp8_hybrid")]
    precision: Precision,
    #[command(flatten)]
    fp8: Fp8Flags,
    /// Plan for GPUs from Ada on, whatever this machine has
    #[arg(long)]
    gpu: bool,
    /// Results of `bench layer` or `bench model` on one rank, and of `bench collectives`, which give step times
    #[arg(long, value_name = "FILE", num_args = 1..)]
    bench: Vec<PathBuf>,
}

impl PlanCommand {
    pub fn run(&self, runtime: &Runtime) -> Result<()> {
        ensure!(!self.gpu || self.memory.is_some(), "--gpu needs --memory, such as 80GB");
        let device = &runtime.device;
        // Here `--ranks` is the total, which each layout divides among its kinds of parallelism.
        let world_size = runtime.tp_size;
        let architecture = self.architecture()?;
        let numerics = if self.gpu {
            self.fp8.resolve_for_gpu(self.precision)?
        } else {
            self.fp8.resolve(device, self.precision)?
        };
        let seq_len = self.seq_len.unwrap_or(architecture.max_tokens().min(DEFAULT_SEQ_LEN));
        check_tokens_per_batch(seq_len, self.micro_batch_size)?;

        let has_fp8_tensor_cores = self.gpu || device.compute_capability() >= Some(ADA_COMPUTE_CAPABILITY);
        let workload = Workload::new(seq_len, self.micro_batch_size)
            .dtype(numerics.dtype)
            .recipe(numerics.recipe)
            .transposed_copies(has_fp8_tensor_cores);
        let batch_size = self.batch_size.unwrap_or(self.micro_batch_size.saturating_mul(world_size));
        let mut planner = Planner::new(workload, world_size).samples_per_step(batch_size);
        if !self.bench.is_empty() {
            planner = planner.rates(self.measured_rates(world_size).context("--bench")?);
        }
        let budget = self.memory.unwrap_or(device.memory().limit as u64);
        let plans = planner.plans(&architecture, budget)?;

        if runtime.wants_json {
            let layouts: Vec<_> = plans.iter().map(plan_as_json).collect();
            return print(
                json!({ "budget": budget, "seq_len": seq_len, "batch_size": batch_size, "layouts": layouts }),
            );
        }
        print(format_args!(
            "Steps of {batch_size} x {seq_len} tokens in {numerics}, on {world_size} x {}. The fastest comes first.\n",
            format_bytes(budget)
        ))?;
        print_table(&plans)
    }

    /// Reads `--model`. A file or a folder takes precedence over a preset of the same name.
    fn architecture(&self) -> Result<Architecture> {
        let ignore_case = true;
        if !self.model.exists()
            && let Some(name) = self.model.to_str()
            && let Ok(preset) = Preset::from_str(name, ignore_case)
        {
            ensure!(self.family.is_none(), "--family is for a config, but {name} is a preset");
            return preset.architecture();
        }

        let config_path = if self.model.is_file() { self.model.clone() } else { hub::config_path(&self.model, None)? };
        let config = JsonLimit::CONFIG.read_text(&config_path)?;
        let family = match &self.family {
            Some(path) => read_family(path)?,
            None => Family::of_config(&config).with_context(|| config_path.display().to_string())?,
        };
        family.read_config(&config).with_context(|| config_path.display().to_string())
    }

    /// The best FLOP rate, latency and bus bandwidth in the files of `--bench`.
    fn measured_rates(&self, world_size: usize) -> Result<Rates> {
        let mut metrics = BTreeMap::new();
        for path in &self.bench {
            metrics.extend(read_metrics(path)?);
        }

        let flops_metric = format!("{}_train_flops", self.precision.metric_prefix());
        let teraflops = matching_values(&metrics, |name| name.ends_with(&flops_metric))
            .reduce(f64::max)
            .with_context(|| format!("no file has {flops_metric}; run `bench layer --json` in this precision"))?;
        let rates = Rates::new(1e12 * teraflops)?;
        if world_size == 1 {
            return Ok(rates);
        }

        let is_collective = |name: &str| COLLECTIVE_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let times = matching_values(&metrics, |name| is_collective(name) && name.ends_with("_time"));
        let bandwidths = matching_values(&metrics, |name| is_collective(name) && name.ends_with("_busbw"));
        let missing = "several ranks need the results of `bench collectives --json` too";
        let microseconds = times.reduce(f64::min).context(missing)?;
        let gigabytes_per_second = bandwidths.reduce(f64::max).context(missing)?;
        Ok(rates.collectives(1e-6 * microseconds, 1e9 * gigabytes_per_second)?)
    }
}

/// The values of the metrics for which `is_wanted` holds. It sees each name without its `BENCHMARK/`.
fn matching_values(metrics: &BTreeMap<String, f64>, is_wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = f64> {
    metrics.iter().filter(move |(name, _)| name.rsplit('/').next().is_some_and(&is_wanted)).map(|(_, &value)| value)
}

fn recompute_name(choice: &Recompute) -> String {
    format!("{choice:?}").to_lowercase()
}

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

fn plan_as_json(plan: &Plan) -> Value {
    let stage_as_json = |stage: &Stage| {
        json!({
            "layers": [stage.layers.start, stage.layers.end],
            "recompute": stage.recompute.iter().map(recompute_name).collect::<Vec<_>>(),
            "parameters": stage.cost.parameters,
            "resident_memory": stage.resident_bytes,
            "peak_memory": stage.peak_bytes,
            "flops": flops_per_step(plan, stage),
            "traffic": {
                "tensor": traffic_as_json(&stage.tensor_traffic),
                "data": traffic_as_json(&stage.data_traffic),
                "pipeline": traffic_as_json(&stage.pipeline_traffic),
            },
        })
    };
    json!({
        "tensor": plan.tensor,
        "sequence_parallel": plan.sequence_parallel,
        "data": plan.data,
        "micro_batches": plan.micro_batches,
        "peak_memory": plan.peak_bytes(),
        "step_seconds": plan.seconds,
        "stages": plan.stages.iter().map(stage_as_json).collect::<Vec<_>>(),
    })
}

fn format_bytes(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// The layers of each pipeline stage. Three or more equal stages are abbreviated, so `3x4+2` means 4, 4, 4 and 2.
fn describe_stages(plan: &Plan) -> String {
    let layer_counts: Vec<_> = plan.stages.iter().map(|stage| stage.layers.len()).collect();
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
            terms.push(format!("{count} {}", recompute_name(&kind)));
        }
    }
    if terms.is_empty() { "nothing".to_owned() } else { terms.join(", ") }
}

/// One cell for each heading of [`print_table`].
fn table_row(plan: &Plan) -> [String; 9] {
    let max_stage_flops = plan.stages.iter().map(|stage| flops_per_step(plan, stage)).fold(0.0, f64::max);
    [
        plan.tensor.to_string(),
        if plan.sequence_parallel { "yes" } else { "no" }.to_owned(),
        plan.data.to_string(),
        describe_stages(plan),
        describe_recompute(plan),
        format_bytes(plan.peak_bytes()),
        format_number(max_stage_flops / 1e12),
        format_bytes(plan.traffic_bytes()),
        plan.seconds.map(format_number).unwrap_or_default(),
    ]
}

fn print_table(plans: &[Plan]) -> Result<()> {
    // Step times are known only with `--bench`.
    let time = if plans[0].seconds.is_some() { "Step, s" } else { "" };
    let headings = ["Tensor", "Sequence", "Data", "Layers by stage", "Recompute", "Memory", "TFLOP", "Traffic", time];
    let mut rows = vec![headings.map(str::to_owned)];
    rows.extend(plans.iter().map(table_row));

    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        let cells: Vec<_> = row.iter().enumerate().map(|(column, cell)| format!("{cell:>0$}", width(column))).collect();
        print(cells.join("  ").trim_end())?;
    }
    Ok(())
}
