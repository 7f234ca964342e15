//! The flags of `ottava train`.

use std::path::PathBuf;

use clap::Args;

use super::model::ModelFlags;
use super::text::TrainingText;
use crate::flags::at_least_one;
use crate::keep_out::KeepOutFlags;
use crate::precision::{Precision, RecipeFlags};
use crate::training::RunFlags;

#[derive(Args)]
pub struct TrainFlags {
    /// The text to learn, up to 1 GiB [default: a built-in one]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Updates to make, resumed ones included. The learning rate's schedule does not depend on it
    #[arg(long, default_value_t = 300, value_parser = at_least_one)]
    pub steps: usize,
    /// The type of the linears' operands
    #[arg(long, ignore_case = true, default_value = "fp8_hybrid")]
    pub precision: Precision,
    #[command(flatten)]
    pub recipe: RecipeFlags,
    #[command(flatten)]
    pub keep_out: KeepOutFlags,
    #[command(flatten)]
    pub model: ModelFlags,
    /// Bytes in each window of text
    #[arg(long, default_value_t = 64, value_parser = at_least_one)]
    pub seq_len: usize,
    /// Windows in each step, over all ranks
    #[arg(long, default_value_t = 16, value_parser = at_least_one)]
    pub batch_size: usize,
    /// The peak, reached after the warm-up. It then falls with the square root of the step
    #[arg(long, alias = "lr", default_value_t = 3e-3)]
    pub learning_rate: f32,
    /// Steps over which the learning rate rises
    #[arg(long, default_value_t = 40)]
    pub warmup_steps: usize,
    /// The largest norm of the gradients, or 0 for no clipping
    #[arg(long, default_value_t = 1.0)]
    pub clip: f32,
    /// What the sample continues [default: the start of the text]
    #[arg(long)]
    pub prompt: Option<String>,
    /// Bytes to sample at the end
    #[arg(long = "max-new-tokens", alias = "sample-length", default_value_t = 240)]
    pub sample_length: usize,
    /// Write the trained model to this new or empty folder, which `generate` and transformers load
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Have a GPU replay each step as a CUDA graph. It takes one micro-batch, and NCCL on several ranks
    #[arg(long, conflicts_with = "micro_batch_size")]
    pub graph: bool,
    #[command(flatten)]
    pub run: RunFlags,
}

impl TrainFlags {
    /// What the sample continues.
    pub fn prompt<'a>(&'a self, text: &'a TrainingText) -> &'a [u8] {
        self.prompt.as_ref().map_or_else(|| text.default_prompt(), String::as_bytes)
    }
}
