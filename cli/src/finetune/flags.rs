//! The flags of `ottava finetune`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::optim::Schedule;

use crate::flags::{at_least_one, not_negative};
use crate::keep_out::KeepOutFlags;
use crate::precision::{Precision, RecipeFlags};
use crate::pretrained::LoadFlags;
use crate::training::RunFlags;

const FULL_LEARNING_RATE: f32 = 2e-5;
const LORA_LEARNING_RATE: f32 = 2e-4;

#[derive(Args)]
#[command(mut_arg("lora", |lora| lora.help("Go on training this LoRA adapter, which is a folder in PEFT's format")))]
#[command(mut_arg("resume", |resume| resume.help(
    "Go on from this checkpoint. The folder of --save need not have one yet. A result is for --model or --lora"
)))]
pub struct FinetuneFlags {
    #[command(flatten)]
    pub loading: LoadFlags,
    /// The examples: plain text, or JSONL whose lines hold `messages`, `prompt` and `completion`, or `text`
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// A new or empty folder for the result: a model that transformers loads, or with LoRA an adapter that PEFT does
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Held-out examples, whose loss is measured at the end
    #[arg(long, value_name = "FILE")]
    pub eval_data: Option<PathBuf>,
    /// Also measure the held-out loss at the start, and after every this many steps
    #[arg(long, value_name = "STEPS", requires = "eval_data", value_parser = at_least_one)]
    pub eval_every: Option<usize>,
    /// The most tokens in an example. Longer ones are cut [default: 1024, or the model's positions if fewer]
    #[arg(long)]
    pub seq_len: Option<usize>,
    /// Fill each pass with whole examples up to --seq-len tokens, which bounds its memory. No loss changes
    #[arg(long)]
    pub packing: bool,
    /// Take the examples in the file's order
    #[arg(long)]
    pub no_shuffle: bool,
    #[command(flatten)]
    pub optimization: OptimizationFlags,
    #[command(flatten)]
    pub new_lora: LoraFlags,
    /// The type of the linears' operands [default: float32 on a CPU, bfloat16 on a GPU]
    #[arg(long, ignore_case = true)]
    pub precision: Option<Precision>,
    #[command(flatten)]
    pub recipe: RecipeFlags,
    #[command(flatten)]
    pub keep_out: KeepOutFlags,
    #[command(flatten)]
    pub run: RunFlags,
}

#[derive(Args)]
pub struct OptimizationFlags {
    /// Updates to make, resumed ones included
    #[arg(long, value_parser = at_least_one, conflicts_with = "epochs")]
    pub steps: Option<usize>,
    /// Passes over the data, resumed ones included [default: 1]
    #[arg(long, value_parser = at_least_one)]
    pub epochs: Option<usize>,
    /// Examples in each update, over all ranks
    #[arg(long, default_value_t = 8, value_parser = at_least_one)]
    pub batch_size: usize,
    /// The peak, reached after the warm-up [default: 2e-5, and 2e-4 with LoRA]
    #[arg(long, alias = "lr", value_parser = not_negative)]
    learning_rate: Option<f32>,
    /// How the learning rate goes on after the warm-up
    #[arg(long, ignore_case = true, default_value = "constant")]
    pub schedule: ScheduleName,
    /// Steps over which the learning rate rises from zero
    #[arg(long, default_value_t = 0)]
    pub warmup_steps: usize,
    /// AdamW's weight decay, for all but biases and norms
    #[arg(long, default_value_t = 0.0, value_parser = not_negative)]
    pub weight_decay: f32,
    /// The largest norm of the gradients, or 0 for no clipping
    #[arg(long, default_value_t = 1.0, value_parser = not_negative)]
    pub clip: f32,
    /// The share of each target that is spread evenly over the vocabulary
    #[arg(long, default_value_t = 0.0, value_parser = probability)]
    pub label_smoothing: f32,
    /// The weight of the squared log-sum-exp of the logits in the loss, such as 1e-4
    #[arg(long, default_value_t = 0.0, value_parser = not_negative)]
    pub z_loss: f32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ScheduleName {
    /// It stays at the peak
    Constant,
    /// It falls to zero in a straight line
    Linear,
    /// It falls to zero along a cosine
    Cosine,
}

#[derive(Args)]
pub struct LoraFlags {
    /// Train a new adapter of this rank, and freeze the model. Without it or --lora, all weights train
    #[arg(long, value_parser = at_least_one, conflicts_with = "lora")]
    pub lora_rank: Option<usize>,
    /// The adapter's output is scaled by this over its rank [default: the rank]
    #[arg(long, requires = "lora_rank", conflicts_with = "lora", value_parser = positive)]
    pub lora_alpha: Option<f32>,
    /// The modules to adapt, by the ends of their Hugging Face names, such as q_proj v_proj
    #[arg(
        long,
        value_name = "NAME",
        num_args = 1..,
        value_delimiter = ',',
        default_value = "all-linear",
        requires = "lora_rank",
        conflicts_with = "lora"
    )]
    pub lora_targets: Vec<String>,
    /// The probability of dropping an element of the adapter's input
    #[arg(
        long,
        default_value_t = 0.0,
        value_parser = probability,
        requires = "lora_rank",
        conflicts_with = "lora"
    )]
    pub lora_dropout: f32,
}

fn positive(text: &str) -> Result<f32> {
    let number = not_negative(text)?;
    ensure!(number > 0.0, "use more than zero");
    Ok(number)
}

fn probability(text: &str) -> Result<f32> {
    let number = text.parse()?;
    ensure!((0.0..1.0).contains(&number), "use at least 0 and less than 1");
    Ok(number)
}

impl FinetuneFlags {
    /// Whether it trains an adapter, new or loaded, and not the model's own weights.
    pub fn trains_adapter(&self) -> bool {
        self.new_lora.lora_rank.is_some() || self.loading.adapter_folder().is_some()
    }

    pub fn learning_rate(&self) -> f32 {
        let default = if self.trains_adapter() { LORA_LEARNING_RATE } else { FULL_LEARNING_RATE };
        self.optimization.learning_rate.unwrap_or(default)
    }

    pub fn schedule(&self) -> Schedule {
        let schedule = match self.optimization.schedule {
            ScheduleName::Constant => Schedule::constant,
            ScheduleName::Linear => Schedule::linear,
            ScheduleName::Cosine => Schedule::cosine,
        };
        schedule(self.learning_rate()).warmup_steps(self.optimization.warmup_steps)
    }
}
