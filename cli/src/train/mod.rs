//! `ottava train`: a small byte-level language model.

mod earlier;
mod model;
mod progress;
mod run;
mod text;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::fp8::TensorHealth;
use ottava::prelude::Recompute;
use serde_json::{Map, Value, json};

use crate::checkpoint::FileSize;
use crate::flags::{Fp8Flags, Precision, at_least_one, check_batch, name_of, recipe_name};
use crate::output::{log, print, printable};
use crate::plot::{self, Curve};
use crate::ranks::Shared;
use model::Architecture;
use run::{Outcome, Plan, Run};
use text::Text;

#[derive(Args)]
pub struct Train {
    /// The text to learn, up to 1 GiB [default: a built-in one]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Updates to make, resumed ones included. The learning rate's schedule does not depend on it
    #[arg(long, default_value_t = 300, value_parser = at_least_one)]
    steps: usize,
    /// The type of the linears' operands
    #[arg(long, ignore_case = true, default_value = "fp8_hybrid")]
    precision: Precision,
    #[command(flatten)]
    fp8: Fp8Flags,
    #[command(flatten)]
    architecture: Architecture,
    /// Bytes in each window of text
    #[arg(long, default_value_t = 64, value_parser = at_least_one)]
    seq_len: usize,
    /// Windows in each step, over all ranks
    #[arg(long, default_value_t = 16, value_parser = at_least_one)]
    batch_size: usize,
    /// The peak, reached after the warm-up. It then falls with the square root of the step
    #[arg(long, default_value_t = 3e-3)]
    learning_rate: f32,
    /// Steps over which the learning rate rises
    #[arg(long, default_value_t = 40)]
    warmup_steps: usize,
    /// The largest norm of the gradients
    #[arg(long, default_value_t = 1.0)]
    clip: f32,
    /// What the sample continues [default: the start of the text]
    #[arg(long)]
    prompt: Option<String>,
    /// Bytes to sample at the end
    #[arg(long, default_value_t = 240)]
    sample_length: usize,
    /// Copies of the model that share each step's windows, each on its own --ranks
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    pub data_parallel: usize,
    /// Save memory by running this part of each layer again in the backward pass
    #[arg(long, ignore_case = true, num_args = 0..=1, default_value = "nothing", default_missing_value = "layer")]
    recompute: Part,
    /// Write a checkpoint to this folder at the end. One that is there is replaced
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// Also write it after every this many steps
    #[arg(long, value_name = "STEPS", requires = "save", value_parser = at_least_one)]
    save_every: Option<usize>,
    #[command(flatten)]
    files: FileSize,
    /// Go on from this checkpoint, or start from these safetensors weights
    #[arg(long, value_name = "DIR")]
    resume: Option<PathBuf>,
    /// List how well each FP8 tensor of the last step fits its range
    #[arg(long)]
    health: bool,
    /// Have a GPU replay each step as a CUDA graph. It takes one rank
    #[arg(long)]
    graph: bool,
    /// Draw the losses in this SVG file
    #[arg(long, value_name = "FILE", value_parser = plot::writable_path)]
    plot: Option<PathBuf>,
    /// Also draw these results of `train --json`, each named after its file, and every run's gap to the first
    #[arg(long, value_name = "RESULT", num_args = 1.., requires = "plot")]
    compare: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Nothing,
    Attention,
    Layer,
}

impl From<Part> for Recompute {
    fn from(part: Part) -> Self {
        match part {
            Part::Nothing => Self::Nothing,
            Part::Attention => Self::Attention,
            Part::Layer => Self::Layer,
        }
    }
}

impl Train {
    /// Whether the loss stayed finite.
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        let plan = self.plan(shared)?;
        let mut curves = if shared.is_first() { earlier::curves(&self.compare)? } else { Vec::new() };
        let outcomes =
            shared.on_mesh(&shared.device, shared.ranks, |mesh, parallel| Run::new(&plan, mesh, parallel)?.train())?;
        let Outcome { resumed, losses, seconds, skipped_updates, peak_memory, health, sample } = &outcomes[0];

        let speed = (self.seq_len * self.batch_size * losses.len()) as f64 / seconds.max(f64::MIN_POSITIVE);
        let sample = String::from_utf8_lossy(sample);
        if shared.json {
            print(json!({
                "losses": losses,
                "tokens_per_second": speed,
                "seconds": seconds,
                "resumed_steps": resumed,
                "skipped_updates": skipped_updates,
                "peak_memory": peak_memory,
                "precision": name_of(&self.precision),
                "recipe": plan.numerics.recipe.map(recipe_name),
                "dtype": plan.numerics.dtype.to_string(),
                "ranks": shared.ranks,
                "data_parallel": shared.replicas,
                "health": self.health.then(|| health.iter().map(health_json).collect::<Map<_, _>>()),
                "sample": sample,
            }))?;
        } else {
            print_health(health)?;
            if let Some((first, last)) = losses.first().zip(losses.last()) {
                print(format_args!(
                    "Loss {first:.3} -> {last:.3} in {} steps and {seconds:.1} s, at {speed:.0} tokens/s.",
                    losses.len()
                ))?;
            }
            print(format_args!("\nSample:\n{}", printable(&sample)))?;
        }
        if let Some(path) = self.plot.as_ref().filter(|_| shared.is_first()) {
            let title =
                if curves.is_empty() { format!("Training in {}", plan.numerics) } else { "Training loss".into() };
            curves.push(Curve { label: name_of(&self.precision), resumed: *resumed, losses: losses.clone() });
            plot::losses(path, &title, &curves)?;
        }
        let is_finite = losses.last().is_none_or(|loss| loss.is_finite());
        if !is_finite {
            log(format_args!(
                "training diverged at step {}, which was not saved; try a lower --learning-rate",
                resumed + losses.len()
            ));
        }
        Ok(is_finite)
    }

    fn plan(&self, shared: &Shared) -> Result<Plan<'_>> {
        let numerics = self.fp8.resolve(&shared.device, &[self.precision])?[0];
        check_batch(self.seq_len, self.batch_size)?;
        ensure!(self.prompt.as_deref() != Some(""), "--prompt is empty; give at least one character");
        ensure!(!self.health || numerics.recipe.is_some(), "--health needs an FP8 --precision");
        ensure!(self.files.max_file_size.is_none() || self.save.is_some(), "--max-file-size needs --save");
        self.architecture.check(&shared.device, shared.devices_per_model())?;
        let text = self.text.as_deref().map_or_else(|| Ok(Text::built_in()), Text::read)?;
        let banner = format!("on {} bytes in {numerics}, on {}", text.len(), shared.describe());
        Ok(Plan { flags: self, text, numerics, seed: shared.seed, banner })
    }

    /// For the steps 1, 2, ...
    fn learning_rate_at(&self, step: usize) -> f32 {
        let share = step as f32 / self.warmup_steps.max(1) as f32;
        self.learning_rate * share.min(share.sqrt().recip())
    }
}

impl Plan<'_> {
    /// The flags that decide the losses.
    fn settings(&self) -> Map<String, Value> {
        let Train { seq_len, batch_size, learning_rate, warmup_steps, clip, architecture, .. } = self.flags;
        let others = [
            ("text", format!("{} bytes", self.text.len())),
            ("precision", self.numerics.to_string()),
            ("seed", self.seed.to_string()),
            ("seq-len", seq_len.to_string()),
            ("batch-size", batch_size.to_string()),
            ("learning-rate", learning_rate.to_string()),
            ("warmup-steps", warmup_steps.to_string()),
            ("clip", clip.to_string()),
            ("dropout", architecture.dropout.to_string()),
        ];
        let sizes = architecture.sizes().map(|(flag, size)| (flag.to_owned(), json!(size)));
        sizes.into_iter().chain(others.map(|(flag, value)| (flag.to_owned(), json!(value)))).collect()
    }
}

fn health_json(TensorHealth { path, scale, amax, clipped, flushed, not_finite, .. }: &TensorHealth) -> (String, Value) {
    (
        path.clone(),
        json!({ "scale": scale, "amax": amax, "clipped": clipped, "flushed": flushed, "not_finite": not_finite }),
    )
}

fn print_health(all: &[TensorHealth]) -> Result<()> {
    let Some(width) = all.iter().map(|tensor| tensor.path.len()).max() else { return Ok(()) };
    print(format_args!(
        "{:width$} {:>9} {:>9} {:>10} {:>10} {:>10}",
        "tensor", "scale", "amax", "clipped", "flushed", "not finite"
    ))?;
    all.iter().try_for_each(|TensorHealth { path, scale, amax, clipped, flushed, not_finite, .. }| {
        let scale = scale.map_or("by tile".to_owned(), |scale| format!("{scale:.2e}"));
        let shares = [clipped, flushed, not_finite].map(|share| format!("{:9.4}%", 100.0 * share)).join(" ");
        print(format_args!("{path:width$} {scale:>9} {amax:9.2e} {shares}"))
    })
}
