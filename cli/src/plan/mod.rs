//! `ottava plan`: lists the layouts in which a model trains within a memory budget, and the command for the best.

mod command;
mod hardware;
mod methods;
mod report;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ottava::JsonLimit;
use ottava::models::{Architecture, Family, Planner};
use ottava::plan::Workload;
use serde_json::json;

use crate::flags::{at_least_one, check_tokens_per_batch, name_of};
use crate::hub;
use crate::output::print;
use crate::precision::{Precision, RecipeFlags};
use crate::presets::Preset;
use crate::runtime::{Runtime, is_gpu};
use crate::text_file::read_family;
use command::CommandTemplate;
use hardware::HardwareFlags;
use methods::MethodFlags;
use report::{format_bytes, plan_as_json, print_table};

const DEFAULT_SEQ_LEN: usize = 2048;
/// Ada is the first GPU with FP8 tensor cores, whose GEMMs need transposed copies of their operands.
const ADA_COMPUTE_CAPABILITY: u32 = 89;
const MEMORY_ADVICE: &str = "the model does not fit; try more --ranks, --moments, --offload or a shorter --seq-len";

#[derive(Args)]
pub struct PlanCommand {
    /// A preset such as llama3-8b, a config.json, a folder with one, or a name on the Hugging Face hub
    #[arg(long, value_name = "PRESET|FILE|DIR|NAME", default_value = "gpt2-small")]
    model: PathBuf,
    /// A JSON description of a family that is not built in
    #[arg(long, value_name = "FILE")]
    family: Option<PathBuf>,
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
    recipe: RecipeFlags,
    #[command(flatten)]
    hardware: HardwareFlags,
    #[command(flatten)]
    methods: MethodFlags,
}

impl PlanCommand {
    pub fn run(&self, runtime: &Runtime) -> Result<()> {
        let device = &runtime.device;
        let hardware = &self.hardware;
        let budget = hardware.budget(device.memory().limit)?;
        // Here `--ranks` is the total, which each layout divides among its kinds of parallelism.
        let ranks = runtime.tp_size;
        let architecture = self.architecture()?;
        let numerics = if hardware.names_gpu() {
            self.recipe.resolve_for_gpu(self.precision)?
        } else {
            self.recipe.resolve(device, self.precision)?
        };
        let default_seq_len = DEFAULT_SEQ_LEN.min(architecture.max_positions).min(architecture.max_tokens());
        let seq_len = self.seq_len.unwrap_or(default_seq_len);
        check_tokens_per_batch(seq_len, self.micro_batch_size)?;

        let has_fp8_tensor_cores = match hardware.card {
            Some(card) => card.fp8_flops.is_some(),
            None => hardware.names_gpu() || device.compute_capability() >= Some(ADA_COMPUTE_CAPABILITY),
        };
        let workload = Workload::new(seq_len, self.micro_batch_size)
            .dtype(numerics.dtype)
            .recipe(numerics.recipe)
            .f32_gradients(true)
            .on_gpu(hardware.names_gpu() || is_gpu(device))
            .transposed_copies(has_fp8_tensor_cores);
        let batch_size = self.batch_size.unwrap_or(self.micro_batch_size.saturating_mul(ranks));
        let mut planner = Planner::new(workload, ranks)
            .samples_per_step(batch_size)
            .methods(self.methods.methods()?)
            .headroom(f64::from(hardware.headroom) / 100.0);
        if let Some(rates) = hardware.rates(numerics, ranks)? {
            planner = planner.rates(rates);
        }
        let plans = planner.plans(&architecture, budget).map_err(|cause| match cause {
            ottava::Error::Memory(_) => anyhow::Error::new(cause).context(MEMORY_ADVICE),
            other => other.into(),
        })?;

        let template = CommandTemplate {
            job: self.job_flags(seq_len, batch_size),
            methods: &self.methods,
            processes: hardware.node_size().is_some_and(|node_size| ranks > node_size).then_some(ranks),
        };
        // An encoder predicts no next token, so `finetune` refuses it.
        let command_for = |plan| architecture.causal.then(|| template.for_plan(plan)).transpose();
        if runtime.wants_json {
            let layouts =
                plans.iter().map(|plan| Ok(plan_as_json(plan, command_for(plan)?))).collect::<Result<Vec<_>>>()?;
            return print(
                json!({ "budget": budget, "seq_len": seq_len, "batch_size": batch_size, "layouts": layouts }),
            );
        }
        print(format_args!(
            "Steps of {batch_size} x {seq_len} tokens in {numerics}, on {ranks} x {} with {}% left free. The \
             fastest comes first.\n",
            format_bytes(budget),
            hardware.headroom
        ))?;
        print_table(&plans)?;
        match command_for(&plans[0])? {
            Some(command) => print(format_args!("\nThis runs the first, given your DATA and a folder OUT:\n{command}")),
            None => Ok(()),
        }
    }

    /// The flags of `finetune` that no plan decides.
    fn job_flags(&self, seq_len: usize, batch_size: usize) -> Vec<String> {
        let model = match self.preset() {
            Some(preset) => PathBuf::from(preset.hub_name()),
            // `finetune` takes the folder that a config is in.
            None if self.model.is_file() => self.model.with_file_name("."),
            None => self.model.clone(),
        };
        // With the sign, a path that starts with a dash is still a value.
        let mut words = vec![format!("--model={}", model.display())];
        if let Some(family) = &self.family {
            words.push(format!("--family={}", family.display()));
        }
        words.extend(["--precision".to_owned(), name_of(&self.precision)]);
        words.extend(self.recipe.as_given());
        for (flag, value) in
            [("--seq-len", seq_len), ("--batch-size", batch_size), ("--micro-batch-size", self.micro_batch_size)]
        {
            words.extend([flag.to_owned(), value.to_string()]);
        }
        words
    }

    /// A file or a folder takes precedence over a preset of the same name.
    fn preset(&self) -> Option<Preset> {
        let ignore_case = true;
        Preset::from_str(self.model.to_str()?, ignore_case).ok().filter(|_| !self.model.exists())
    }

    /// Reads `--model`.
    fn architecture(&self) -> Result<Architecture> {
        if let Some(preset) = self.preset() {
            ensure!(self.family.is_none(), "--family is for a config, but {} is a preset", self.model.display());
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
}
