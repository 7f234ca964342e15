//! `ottava train`: a small byte-level language model.

mod model;
mod text;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use ottava::optim::{Averaging, reduce_gradients};
use ottava::prelude::*;
use serde_json::json;

use crate::flags::{Fp8Flags, Numerics, Precision, Shared, at_least_one, name_of, recipe_name};
use crate::output::{log, print, printable};
use model::{Architecture, Model};
use text::Text;

const MAX_BATCH_TOKENS: usize = 1 << 24;
const STEPS_PER_LOG_LINE: usize = 25;

#[derive(Args)]
pub struct Train {
    /// The text to learn, up to 1 GiB [default: a built-in one]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Updates to make. The learning rate's schedule does not depend on it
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
    /// Windows in each step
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
}

struct Outcome {
    losses: Vec<f32>,
    seconds: f64,
    sample: Vec<u8>,
}

impl Train {
    /// Whether the loss stayed finite.
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        let device = shared.device()?;
        let numerics = self.fp8.resolve(&device, &[self.precision])?[0];
        let tokens = self.seq_len.saturating_mul(self.batch_size);
        ensure!(
            tokens <= MAX_BATCH_TOKENS,
            "--seq-len times --batch-size is too large; the limit is {MAX_BATCH_TOKENS} tokens"
        );
        ensure!(self.prompt.as_deref() != Some(""), "--prompt is empty; give at least one character");
        self.architecture.check(&device)?;
        let text = self.text.as_deref().map_or_else(|| Ok(Text::built_in()), Text::read)?;
        let banner = format!("on {} bytes in {numerics}, on {}", text.len(), shared.describe(&device));
        let outcomes = shared.on_ranks(&device, shared.ranks, |device, parallel| {
            self.on_rank(device, parallel, &text, numerics, shared.seed, &banner)
        })?;
        let Outcome { losses, seconds, sample } = &outcomes[0];

        let (speed, sample) = ((tokens * losses.len()) as f64 / seconds, String::from_utf8_lossy(sample));
        let (first, last) = (losses[0], losses[losses.len() - 1]);
        if shared.json {
            print(json!({
                "losses": losses,
                "tokens_per_second": speed,
                "seconds": seconds,
                "precision": name_of(&self.precision),
                "recipe": numerics.recipe.map(recipe_name),
                "dtype": numerics.dtype.to_string(),
                "ranks": shared.ranks,
                "sample": sample,
            }))?;
        } else {
            print(format_args!(
                "Loss {first:.3} -> {last:.3} in {} steps and {seconds:.1} s, at {speed:.0} tokens/s.",
                losses.len()
            ))?;
            print(format_args!("\nSample:\n{}", printable(&sample)))?;
        }
        if !last.is_finite() {
            log(format_args!("training diverged at step {}; try a lower --learning-rate", losses.len()));
        }
        Ok(last.is_finite())
    }

    fn on_rank(
        &self,
        device: &Device,
        parallel: &Parallel,
        text: &Text,
        numerics: Numerics,
        seed: u64,
        banner: &str,
    ) -> Result<Outcome> {
        let model = self
            .architecture
            .build(Scope::new(device, seed).with_dtype(numerics.dtype).with_f32_gradients(true), parallel)?;
        let (matrices, vectors): (Vec<_>, Vec<_>) =
            model.parameters().into_iter().partition(|parameter| parameter.shape().len() > 1);
        let groups = [(matrices, 0.1), (vectors, 0.0)]
            .map(|(parameters, decay)| ParameterGroup::new(&parameters).betas(0.9, 0.95).weight_decay(decay));
        let mut optimizer = AdamW::new(groups)?.clipping(self.clip)?;
        let (autocast, mut random) = (Autocast::new(device, numerics.recipe)?, fastrand::Rng::with_seed(seed));
        let progress =
            (parallel.group().rank() == 0).then(|| Progress::start(&model, banner, self.steps)).transpose()?;

        let (start, mut losses) = (Instant::now(), Vec::new());
        while losses.len() < self.steps && losses.last().is_none_or(|loss: &f32| loss.is_finite()) {
            let (inputs, targets) = text.batch(device, &mut random, self.seq_len, self.batch_size)?;
            let (step, tokens) = (autocast.begin(), inputs.shape().elements());
            let total =
                model.learn(&step.context(Batch::default().sequence_length(self.seq_len)), &inputs, &targets)?;
            step.finish(&model)?;
            // Dividing only now, in f32, keeps the gradients of 16-bit activations from underflowing.
            reduce_gradients(&model, &Group::default(), Averaging::Tokens(tokens as u64))?;
            losses.push(total / tokens as f32);
            optimizer.step(self.learning_rate_at(losses.len()))?;
            progress.as_ref().inspect(|progress| progress.show(&losses, self.steps));
        }
        let seconds = start.elapsed().as_secs_f64();
        drop(progress);
        let prompt = self.prompt.as_ref().map_or_else(|| text.opening(), String::as_bytes);
        let sample = model.sample(
            &Context::inference(device, numerics.recipe)?,
            prompt,
            self.sample_length,
            self.seq_len,
            &mut random,
        )?;
        Ok(Outcome { losses, seconds, sample })
    }

    /// For the steps 1, 2, ...
    fn learning_rate_at(&self, step: usize) -> f32 {
        let share = step as f32 / self.warmup_steps.max(1) as f32;
        self.learning_rate * share.min(share.sqrt().recip())
    }
}

/// A bar on a terminal, and lines elsewhere.
struct Progress(Option<ProgressBar>);

impl Progress {
    fn start(model: &Model, banner: &str, steps: usize) -> Result<Self> {
        let parameters: usize = model.parameters().iter().map(|parameter| parameter.global_shape().elements()).sum();
        log(format_args!("Training {parameters} parameters {banner}"));
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?;
        Ok(Self(std::io::stderr().is_terminal().then(|| ProgressBar::new(steps as u64).with_style(style))))
    }

    fn show(&self, losses: &[f32], steps: usize) {
        let (step, loss) = (losses.len(), format!("loss {:.3}", losses[losses.len() - 1]));
        if let Some(bar) = &self.0 {
            bar.set_message(loss);
            bar.inc(1);
        } else if step == 1 || step == steps || step.is_multiple_of(STEPS_PER_LOG_LINE) {
            log(format_args!("step {step}/{steps}  {loss}"));
        }
    }
}
