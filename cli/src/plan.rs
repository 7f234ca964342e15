//! `ottava plan`: the layouts of ranks that fit a budget of memory.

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
use crate::flags::{Fp8Flags, Precision, at_least_one, byte_size, check_batch};
use crate::hub;
use crate::output::{figure, print};
use crate::presets::Preset;
use crate::ranks::Shared;
use crate::text_file::read_text;

const DEFAULT_SEQUENCE: usize = 2048;

#[derive(Args)]
#[command(mut_arg("fast_accumulation", |flag| flag.hide(true)))]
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
    pub fn run(&self, shared: &Shared) -> Result<()> {
        ensure!(!self.gpu || self.memory.is_some(), "--gpu needs --memory, such as 80GB");
        let architecture = self.architecture()?;
        let device = &shared.device;
        let numerics = self.fp8.resolve_for(self.gpu || device.card_name().is_some(), &[self.precision])?[0];
        let sequence = self.seq_len.unwrap_or(architecture.max_tokens().min(DEFAULT_SEQUENCE));
        check_batch(sequence, self.micro_batch_size)?;
        let workload = Workload::new(sequence, self.micro_batch_size)
            .dtype(numerics.dtype)
            .recipe(numerics.recipe)
            .transposed_copies(self.gpu || device.compute_capability() >= Some(89));
        let samples = self.batch_size.unwrap_or(self.micro_batch_size.saturating_mul(shared.ranks));
        let mut planner = Planner::new(workload, shared.ranks).samples_per_step(samples);
        if !self.bench.is_empty() {
            planner = planner.rates(self.rates(shared.ranks).context("--bench")?);
        }
        let budget = self.memory.unwrap_or(device.memory().limit as u64);
        let plans = planner.plans(&architecture, budget)?;
        if shared.json {
            let layouts: Vec<_> = plans.iter().map(plan_as_json).collect();
            return print(json!({ "budget": budget, "seq_len": sequence, "batch_size": samples, "layouts": layouts }));
        }
        let ranks = shared.ranks;
        let budget = ByteSize(budget).display().si();
        print(format_args!(
            "Steps of {samples} x {sequence} tokens in {numerics}, on {ranks} x {budget}. The fastest comes first.\n"
        ))?;
        print_table(&plans)
    }

    fn architecture(&self) -> Result<Architecture> {
        let preset = self.model.to_str().and_then(|name| Preset::from_str(name, true).ok());
        if let Some(preset) = preset.filter(|_| !self.model.exists()) {
            ensure!(self.family.is_none(), "--family is for a config, but {} is a preset", self.model.display());
            return preset.architecture();
        }
        let path = if self.model.is_file() { self.model.clone() } else { hub::config_path(&self.model, None)? };
        let text = read_text(&path, JsonLimit::CONFIG.mebibytes())?;
        let family = match &self.family {
            Some(path) => Family::from_json(&read_text(path, JsonLimit::FAMILY.mebibytes())?)?,
            None => Family::of_config(&text).with_context(|| path.display().to_string())?,
        };
        family.read_config(&text).with_context(|| path.display().to_string())
    }

    fn rates(&self, ranks: usize) -> Result<Rates> {
        let mut metrics = BTreeMap::new();
        for path in &self.bench {
            metrics.extend(read_metrics(path)?);
        }
        let best = |prefixes: &[&str], suffix: &str, better: fn(f64, f64) -> f64| {
            let is_wanted =
                |name: &str| name.ends_with(suffix) && prefixes.iter().any(|prefix| name.starts_with(prefix));
            let wanted = metrics.iter().filter(|(name, _)| name.rsplit('/').next().is_some_and(is_wanted));
            wanted.map(|(_, &value)| value).reduce(better)
        };
        let name = format!("{}_train_flops", self.precision.in_metrics());
        let flops = best(&[""], &name, f64::max)
            .with_context(|| format!("no file has {name}; run `bench layer --json` in this precision"))?;
        let rates = Rates::new(1e12 * flops)?;
        if ranks == 1 {
            return Ok(rates);
        }
        let kinds = ["allreduce_", "allgather_", "reducescatter_"];
        let (latency, bandwidth) = best(&kinds, "_time", f64::min)
            .zip(best(&kinds, "_busbw", f64::max))
            .context("several ranks need the results of `bench collectives --json` too")?;
        Ok(rates.collectives(1e-6 * latency, 1e9 * bandwidth)?)
    }
}

fn recompute_name(choice: &Recompute) -> String {
    format!("{choice:?}").to_lowercase()
}

fn flops(plan: &Plan, stage: &Stage) -> f64 {
    plan.micro_batches as f64 * (stage.cost.forward_flops + stage.cost.backward_flops)
}

fn traffic_as_json(traffic: &Traffic) -> Value {
    let count = |count: Count| json!({ "calls": count.calls, "bytes": count.bytes });
    json!({
        "all_gather": count(traffic.all_gather),
        "reduce_scatter": count(traffic.reduce_scatter),
        "all_reduce": count(traffic.all_reduce),
        "all_to_all": count(traffic.all_to_all),
        "send": count(traffic.send),
    })
}

fn plan_as_json(plan: &Plan) -> Value {
    let stage = |stage: &Stage| {
        json!({
            "layers": [stage.layers.start, stage.layers.end],
            "recompute": stage.recompute.iter().map(recompute_name).collect::<Vec<_>>(),
            "parameters": stage.cost.parameters,
            "resident_memory": stage.resident_bytes,
            "peak_memory": stage.peak_bytes,
            "flops": flops(plan, stage),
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
        "stages": plan.stages.iter().map(stage).collect::<Vec<_>>(),
    })
}

fn row(plan: &Plan) -> [String; 9] {
    let size = |bytes| ByteSize(bytes).display().si().to_string();
    let lengths: Vec<_> = plan.stages.iter().map(|stage| stage.layers.len()).collect();
    let runs = lengths.chunk_by(|a, b| a == b).map(|run| {
        if run.len() > 2 { format!("{}x{}", run.len(), run[0]) } else { vec![run[0].to_string(); run.len()].join("+") }
    });
    let recomputed = [Recompute::Layer, Recompute::Attention].into_iter().filter_map(|kind| {
        let count = plan.stages.iter().flat_map(|stage| &stage.recompute).filter(|&&choice| choice == kind).count();
        (count > 0).then(|| format!("{count} {}", recompute_name(&kind)))
    });
    [
        plan.tensor.to_string(),
        if plan.sequence_parallel { "yes" } else { "no" }.to_owned(),
        plan.data.to_string(),
        runs.collect::<Vec<_>>().join("+"),
        recomputed.reduce(|a, b| format!("{a}, {b}")).unwrap_or_else(|| "nothing".to_owned()),
        size(plan.peak_bytes()),
        figure(plan.stages.iter().map(|stage| flops(plan, stage)).fold(0.0, f64::max) / 1e12),
        size(plan.traffic_bytes()),
        plan.seconds.map(figure).unwrap_or_default(),
    ]
}

fn print_table(plans: &[Plan]) -> Result<()> {
    let time = if plans[0].seconds.is_some() { "Step, s" } else { "" };
    let head = ["Tensor", "Sequence", "Data", "Layers by stage", "Recompute", "Memory", "TFLOP", "Traffic", time];
    let rows: Vec<_> = [head.map(str::to_owned)].into_iter().chain(plans.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        let cells: Vec<_> = row.iter().enumerate().map(|(column, cell)| format!("{cell:>0$}", width(column))).collect();
        print(cells.join("  ").trim_end())?;
    }
    Ok(())
}
