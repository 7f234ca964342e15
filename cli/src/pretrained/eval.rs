//! `ottava eval`: measures a pretrained model's perplexity on a text.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::ProgressBar;
use ottava::models::{Loss, Tokens};
use serde_json::json;

use super::inference::{InferenceFlags, InferenceSetup, RankModel, default_context_length};
use crate::output::{log, print};
use crate::runtime::Runtime;

#[derive(Args)]
pub struct EvalCommand {
    /// The text, in UTF-8 or UTF-16
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Tokens in each window [default: 1024, or the model's positions if fewer]
    #[arg(long)]
    context: Option<usize>,
    #[command(flatten)]
    inference: InferenceFlags,
}

struct Evaluation {
    loss: Loss,
    /// The tokens in each window.
    context_length: usize,
    seconds: f64,
}

impl EvalCommand {
    /// Returns whether the loss is finite.
    pub fn run(&self, runtime: &Runtime) -> Result<bool> {
        ensure!(
            self.context.is_none_or(|tokens| tokens > 1),
            "--context needs at least 2: a token to read and one to predict"
        );
        let setup = InferenceSetup::new(&self.inference, runtime)?;
        let ids = setup.read_tokens(&self.text)?;
        let Evaluation { loss, context_length, seconds } = setup.run(|rank| self.evaluate(rank, &ids))?;

        let tokens = loss.tokens;
        let mean_loss = loss.mean();
        let perplexity = mean_loss.exp();
        let tokens_per_second = ids.len() as f64 / seconds;
        if runtime.wants_json {
            print(json!({
                "tokens": tokens,
                "loss": mean_loss,
                "perplexity": perplexity,
                "context": context_length,
                "tokens_per_second": tokens_per_second,
            }))?;
        } else {
            print(format_args!(
                "Perplexity {perplexity:.4} (loss {mean_loss:.5}) over {tokens} tokens in windows of {context_length}, \
                 at {tokens_per_second:.0} tokens/s"
            ))?;
        }
        if !mean_loss.is_finite() {
            log("error: the loss is not finite");
        }
        Ok(mean_loss.is_finite())
    }

    /// Sums the loss over windows of `ids` that do not overlap.
    fn evaluate(&self, RankModel { model, cx, is_main_rank }: RankModel<'_>, ids: &[u32]) -> Result<Evaluation> {
        let max_tokens = model.architecture().max_tokens();
        let context_length = self.context.unwrap_or(default_context_length(model));
        ensure!(
            context_length <= max_tokens,
            "--context is {context_length}, but the model has only {max_tokens} positions"
        );

        let start = Instant::now();
        let windows = ids.chunks(context_length);
        let bar = if is_main_rank { ProgressBar::new(windows.len() as u64) } else { ProgressBar::hidden() };
        let mut loss = Loss::default();
        // The bar clears itself when it is dropped, which it also is after an error.
        for window in bar.wrap_iter(windows) {
            loss = loss + model.loss(cx, &Tokens::new([window]))?;
        }
        Ok(Evaluation { loss, context_length, seconds: start.elapsed().as_secs_f64() })
    }
}
