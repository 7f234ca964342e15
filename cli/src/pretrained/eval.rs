//! `ottava eval`: the perplexity of a text.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::ProgressBar;
use ottava::models::{Loss, Tokens};
use serde_json::json;

use super::{DEFAULT_CONTEXT, Running};
use crate::output::{log, print};
use crate::ranks::Shared;

#[derive(Args)]
pub struct Eval {
    /// The text, in UTF-8 or UTF-16
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Tokens in each window [default: 1024, or the model's positions if fewer]
    #[arg(long)]
    context: Option<usize>,
    #[command(flatten)]
    running: Running,
}

impl Eval {
    /// Whether the loss is finite.
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        ensure!(
            self.context.is_none_or(|tokens| tokens > 1),
            "--context needs at least 2: a token to read and one to predict"
        );
        let prepared = self.running.prepare(shared)?;
        let ids = prepared.tokens_of(&self.text)?;
        let (loss, context, seconds) = prepared.run(|model, cx, is_first| {
            let most = model.architecture().max_tokens();
            let context = self.context.unwrap_or(DEFAULT_CONTEXT.min(most));
            let start = Instant::now();
            ensure!(context <= most, "--context is {context}, but the model has only {most} positions");
            let bar =
                if is_first { ProgressBar::new(ids.len().div_ceil(context) as u64) } else { ProgressBar::hidden() };
            let loss = bar.wrap_iter(ids.chunks(context)).try_fold(Loss::default(), |total, window| {
                model.loss(cx, &Tokens::new([window])).map(|loss| total + loss)
            });
            bar.finish_and_clear();
            Ok((loss?, context, start.elapsed().as_secs_f64()))
        })?;
        let tokens = loss.tokens;
        let mean = loss.mean();
        let speed = ids.len() as f64 / seconds;
        match shared.json {
            true => print(
                json!({ "tokens": tokens, "loss": mean, "perplexity": mean.exp(), "context": context, "tokens_per_second": speed }),
            )?,
            false => print(format_args!(
                "Perplexity {:.4} (loss {mean:.5}) over {tokens} tokens in windows of {context}, at {speed:.0} tokens/s",
                mean.exp()
            ))?,
        }
        if !mean.is_finite() {
            log("error: the loss is not finite");
        }
        Ok(mean.is_finite())
    }
}
