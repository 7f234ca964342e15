//! The flags of `ottava train`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use ottava::prelude::Recompute;

use super::model::ModelFlags;
use super::saving::SaveFlags;
use crate::flags::at_least_one;
use crate::plot;
use crate::precision::{Fp8Flags, KeepOutFlags, Precision};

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
    pub fp8: Fp8Flags,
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
    #[arg(long, default_value_t = 3e-3)]
    pub learning_rate: f32,
    /// Steps over which the learning rate rises
    #[arg(long, default_value_t = 40)]
    pub warmup_steps: usize,
    /// The largest norm of the gradients
    #[arg(long, default_value_t = 1.0)]
    pub clip: f32,
    /// What the sample continues [default: the start of the text]
    #[arg(long)]
    pub prompt: Option<String>,
    /// Bytes to sample at the end
    #[arg(long = "max-new-tokens", alias = "sample-length", default_value_t = 240)]
    pub sample_length: usize,
    /// Copies of the model that share each step's windows, each on its own --ranks
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    pub data_parallel: usize,
    /// Save memory by running this part of each layer again in the backward pass
    #[arg(long, ignore_case = true, num_args = 0..=1, default_value = "nothing", default_missing_value = "layer")]
    pub recompute: RecomputeName,
    #[command(flatten)]
    pub saving: SaveFlags,
    /// Report how well the FP8 tensors of the last step fit their ranges, and what to change
    #[arg(long)]
    pub health: bool,
    /// Have a GPU replay each step as a CUDA graph. It takes one rank
    #[arg(long)]
    pub graph: bool,
    /// Draw the losses in this SVG file
    #[arg(long, value_name = "FILE", value_parser = plot::writable_path)]
    pub plot: Option<PathBuf>,
    /// Also draw these results of `train --json`, each named after its file, and every run's gap to the first
    #[arg(long, value_name = "RESULT", num_args = 1.., requires = "plot")]
    pub compare: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RecomputeName {
    Nothing,
    Attention,
    Layer,
}

impl From<RecomputeName> for Recompute {
    fn from(name: RecomputeName) -> Self {
        match name {
            RecomputeName::Nothing => Self::Nothing,
            RecomputeName::Attention => Self::Attention,
            RecomputeName::Layer => Self::Layer,
        }
    }
}
