//! `ottava eval`: measures a pretrained model's perplexity on a text.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use indicatif::ProgressBar;
use ottava::comm::{Mesh, Settings};
use ottava::fp8::{Health, TensorHealth};
use ottava::models::{Logits, Loss, Model, Tokens};
use ottava::prelude::{Context, CrossEntropy, Tensor};
use ottava::text::Tokenizer;
use ottava::train::{Module, Parameter};
use serde_json::json;

use super::inference::{CacheFormat, InferenceFlags, InferenceSetup, RankModel, default_context_length};
use super::token_file::{Reading, TokenFile};
use crate::flags::{given_or_not, name_of};
use crate::health;
use crate::output::{log, print};
use crate::runtime::Runtime;

#[derive(Args)]
pub struct EvalCommand {
    /// The text, in UTF-8 or UTF-16. It may be a pipe
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Tokens in each window [default: 1024, or the model's positions if fewer]
    #[arg(long, alias = "context")]
    seq_len: Option<usize>,
    /// Start each window with the tokenizer's beginning-of-text token, as Gemma needs
    #[arg(long)]
    bos: bool,
    /// Report how well the FP8 tensors fit their ranges, and what to change. It slows the run
    #[arg(long)]
    health: bool,
    /// Run each window through a KV cache in this format, to measure what that costs in `generate`
    #[arg(long, ignore_case = true, value_name = "FORMAT", conflicts_with = "fp8_attention")]
    kv_cache: Option<CacheFormat>,
    #[command(flatten)]
    inference: InferenceFlags,
}

struct Evaluation {
    loss: Loss,
    /// The tokens in each window.
    context_length: usize,
    reading: Reading,
    /// The memory of this rank's parameters.
    weight_bytes: usize,
    /// Over the whole text, with `--health`.
    health: Vec<TensorHealth>,
}

impl EvalCommand {
    /// Returns whether the loss is finite.
    pub fn run(&self, runtime: &Runtime) -> Result<bool> {
        ensure!(
            self.seq_len.is_none_or(|tokens| tokens > 1),
            "--seq-len (or --context) needs at least 2: a token to read and one to predict"
        );
        runtime.check_settings(
            &Settings::default()
                .with("--seq-len (or --context)", given_or_not(self.seq_len))
                .with("--bos", self.bos)
                .with("--health", self.health)
                .with("--kv-cache", given_or_not(self.kv_cache.as_ref().map(name_of))),
        )?;
        let setup = InferenceSetup::new(&self.inference, runtime)?;
        ensure!(!self.health || setup.numerics.recipe.is_some(), "--health needs an FP8 or FP4 --precision");
        if self.text.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl")) {
            log("warning: --text is scored as plain text, JSON and all. `finetune --eval-data` scores examples");
        }
        let bos = if self.bos { Some(beginning_of_text(&setup.tokenizer)?) } else { None };
        let text = TokenFile::open(&self.text, &setup.tokenizer)?;
        let bar = if runtime.is_main_process() { ProgressBar::no_length() } else { ProgressBar::hidden() };
        let Evaluation { loss, context_length, reading, weight_bytes, health } =
            setup.run(|rank| self.evaluate(rank, &text, bos, &bar))?;

        let tokens = loss.tokens;
        let mean_loss = loss.mean();
        let perplexity = mean_loss.exp();
        let tokens_per_second = reading.tokens as f64 / reading.work_time.as_secs_f64();
        if runtime.wants_json {
            print(json!({
                "tokens": tokens,
                "loss": mean_loss,
                "perplexity": perplexity,
                "context": context_length,
                "tokens_per_second": tokens_per_second,
                "weight_bytes": weight_bytes,
                "health": self.health.then(|| health::as_json(&health, setup.numerics)),
            }))?;
        } else {
            health::print_report(&health, setup.numerics)?;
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

    /// Sums the loss over windows of `text` that do not overlap.
    fn evaluate(
        &self,
        RankModel { model, cx, group, .. }: RankModel<'_>,
        text: &TokenFile<'_>,
        bos: Option<u32>,
        bar: &ProgressBar,
    ) -> Result<Evaluation> {
        let max_tokens = model.architecture().max_tokens();
        let context_length = self.seq_len.unwrap_or(default_context_length(model.architecture()));
        ensure!(
            context_length <= max_tokens,
            "--seq-len (or --context) is {context_length}, but the model has only {max_tokens} positions"
        );

        let health = Health::default();
        let cx = &if self.health { cx.monitored(&health) } else { cx.clone() };
        let mut loss = Loss::default();
        let text_per_window = context_length - usize::from(bos.is_some());
        let reading = text.for_each_window(group, text_per_window, bar, |window| {
            let window = &[bos.as_slice(), window].concat()[..];
            let window_loss = match self.kv_cache {
                Some(CacheFormat::Fp8) => loss_with_fp8_cache(model, cx, window)?,
                None => model.loss(cx, &Tokens::new([window]))?,
            };
            loss = loss + window_loss;
            Ok(())
        });
        // Logs follow, on the line that the bar is on.
        bar.finish_and_clear();
        let reading = reading?;
        let health =
            if self.health { health.take_across(&Mesh::new(cx.device(), vec![group.clone()])?)? } else { Vec::new() };
        let weight_bytes = model.parameters().iter().map(Parameter::byte_len).sum();
        Ok(Evaluation { loss, context_length, reading, weight_bytes, health })
    }
}

/// The token that `tokenizer` puts before a text.
fn beginning_of_text(tokenizer: &Tokenizer) -> Result<u32> {
    const SAMPLE: &str = "a";
    let with_special_tokens = tokenizer.encode_with_special_tokens(SAMPLE)?;
    match with_special_tokens.first() {
        Some(&first) if tokenizer.encode(SAMPLE)?.first() != Some(&first) => Ok(first),
        _ => bail!("--bos needs a tokenizer that starts a text with a special token, and this one does not"),
    }
}

/// The loss on `window`, with the keys and values that an FP8 cache gives back.
fn loss_with_fp8_cache(model: &Model, cx: &Context, window: &[u32]) -> ottava::Result<Loss> {
    const SEQUENCE_ID: u64 = 0;
    let mut cache = model.cache()?.with_fp8(true);
    cache.add(SEQUENCE_ID)?;
    let logits = model.extend(cx, &mut cache, &[(SEQUENCE_ID, window)], Logits::All)?;

    // The last token has no next one to predict.
    let next_ids = window[1..].iter().map(|&id| id as i32);
    let targets: Vec<_> = next_ids.chain([Tokens::IGNORED_LABEL]).collect();
    let targets = Tensor::from_slice(cx.device(), &[targets.len()], &targets)?;
    let (outputs, _) = CrossEntropy::new().ignore_index(Tokens::IGNORED_LABEL).forward(cx, &logits, &targets)?;
    Ok(Loss::new(outputs.loss.to_f32()?.into_iter().map(f64::from).sum(), window.len() - 1))
}
