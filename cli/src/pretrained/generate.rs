//! `ottava generate`: a prompt's continuation, as it comes.

use std::time::Instant;

use anyhow::Result;
use clap::Args;
use ottava::models::{Model, Sampler, Sampling};
use ottava::prelude::Context;
use serde_json::json;

use super::Running;
use super::tokenizer::{Tokenizer, chat, guarded};
use crate::output::{log, print, print_part, printable};
use crate::ranks::Shared;

#[derive(Args)]
pub struct Generate {
    /// The text to continue
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// Put the prompt into the model's chat template, as a user's message
    #[arg(long)]
    chat: bool,
    /// A system message for --chat
    #[arg(long, requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// Have a GPU replay each token's step as a CUDA graph. It takes one rank
    #[arg(long)]
    graph: bool,
    /// Stop after this many tokens
    #[arg(long, default_value_t = 64)]
    max_new_tokens: usize,
    /// Go on past the model's end-of-text tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Sample, with the logits divided by this. Zero is greedy [default: 0, or 1 with --top-k or --top-p]
    #[arg(long)]
    temperature: Option<f64>,
    /// Sample among this many of the likeliest tokens
    #[arg(long)]
    top_k: Option<usize>,
    /// Sample among the likeliest tokens whose probabilities reach this
    #[arg(long)]
    top_p: Option<f64>,
    #[command(flatten)]
    running: Running,
}

struct Generated {
    ids: Vec<u32>,
    /// When each token came.
    seconds: Vec<f64>,
    stop_reason: &'static str,
}

impl Generate {
    pub fn run(&self, shared: &Shared) -> Result<()> {
        let temperature = self.temperature.unwrap_or(f64::from(self.top_k.is_some() || self.top_p.is_some()));
        let sampling = Sampling::seeded(shared.seed)
            .temperature(temperature)
            .top_k(self.top_k.unwrap_or(usize::MAX))
            .top_p(self.top_p.unwrap_or(1.0));
        Sampler::new(sampling)?;
        let prepared = self.running.prepare(shared)?;
        let tokenizer = &prepared.tokenizer;
        let prompt = match self.chat {
            true => tokenizer.encode(&chat(&prepared.folder, self.system.as_deref(), &self.prompt)?, false)?,
            false => tokenizer.encode(&self.prompt, true)?,
        };
        let Generated { ids, seconds, stop_reason } = prepared.run(|model, cx, is_first| {
            self.generate(model, cx, &prompt, sampling, (is_first && !shared.json).then_some(tokenizer))
        })?;
        // The first token comes with the prompt.
        let first = seconds.first().copied().unwrap_or(0.0);
        let speed = if let [_, .., last] = seconds[..] { (ids.len() - 1) as f64 / (last - first) } else { 0.0 };
        log(format_args!(
            "{} prompt tokens in {first:.2} s, then {} at {speed:.1} tokens/s; stopped by {stop_reason}",
            prompt.len(),
            ids.len()
        ));
        if !shared.json {
            return Ok(());
        }
        print(json!({
            "token_ids": ids,
            "text": tokenizer.decode(&ids)?,
            "tokens_per_second": speed,
            "prompt_tokens": prompt.len(),
            "prompt_seconds": first,
            "stop_reason": stop_reason,
        }))
    }

    /// With a tokenizer, it also prints the text.
    fn generate(
        &self,
        model: &Model,
        cx: &Context,
        prompt: &[u32],
        sampling: Sampling,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Generated> {
        let stop_tokens = if self.ignore_eos { &[] } else { model.stop_tokens() };
        let tokens = model
            .generate(cx, prompt, sampling)?
            .with_graphs(self.graph)
            .stop_tokens(stop_tokens)
            .take(self.max_new_tokens);
        let echoed = if self.chat { &[] } else { prompt };
        let mut stream = tokenizer.map(|each| each.0.decode_stream(true));
        let mut shown = 0;
        let mut show = |id: u32| {
            let part = stream.as_mut().map_or(Ok(None), |stream| guarded(|| stream.step(id)))?;
            shown += part.as_ref().map_or(0, String::len);
            part.map_or(Ok(()), |part| print_part(printable(&part)))
        };
        echoed.iter().try_for_each(|&id| show(id))?;
        let start = Instant::now();
        let mut ids = Vec::new();
        let mut seconds = Vec::new();
        for id in tokens {
            ids.push(id?);
            seconds.push(start.elapsed().as_secs_f64());
            show(ids[ids.len() - 1])?;
        }
        if let Some(tokenizer) = tokenizer {
            // The stream holds back the bytes of a character that is not complete.
            print(printable(tokenizer.decode(&[echoed, &ids].concat())?.get(shown..).unwrap_or_default()))?;
        }
        let stop_reason = match ids.last() {
            Some(last) if stop_tokens.contains(last) => "end_of_text",
            _ if ids.len() == self.max_new_tokens => "max_new_tokens",
            _ => "positions",
        };
        Ok(Generated { ids, seconds, stop_reason })
    }
}
