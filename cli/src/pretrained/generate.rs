//! `ottava generate`: continues a prompt with a pretrained model, and prints the text as it is generated.

use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use ottava::comm::Settings;
use ottava::models::{Sampler, Sampling};
use ottava::text::{DecodeStream, Message, Tokenizer};
use serde_json::json;

use super::inference::{InferenceFlags, InferenceSetup, RankModel};
use crate::output::{log, print, print_without_newline, printable};
use crate::runtime::Runtime;

#[derive(Args)]
pub struct GenerateCommand {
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
    inference: InferenceFlags,
}

/// The new tokens, without the prompt.
struct Completion {
    ids: Vec<u32>,
    /// For each token, the seconds from the start until it was sampled.
    token_seconds: Vec<f64>,
    stop_reason: &'static str,
}

impl Completion {
    /// The time to the first token, which covers reading the prompt.
    fn prefill_seconds(&self) -> f64 {
        self.token_seconds.first().copied().unwrap_or(0.0)
    }

    /// The speed after the first token, or zero if there is no second.
    fn decode_tokens_per_second(&self) -> f64 {
        match self.token_seconds[..] {
            [first, .., last] => (self.ids.len() - 1) as f64 / (last - first),
            _ => 0.0,
        }
    }
}

impl GenerateCommand {
    pub fn run(&self, runtime: &Runtime) -> Result<()> {
        let sampling = self.sampling(runtime.seed)?;
        let setup = InferenceSetup::new(&self.inference, runtime)?;
        let tokenizer = &setup.tokenizer;
        let prompt = if self.chat {
            self.chat_prompt(tokenizer)?
        } else {
            tokenizer.encode_with_special_tokens(&self.prompt)?
        };
        let prompt_bytes: Vec<_> = prompt.iter().flat_map(|id| id.to_le_bytes()).collect();
        runtime.check_settings(
            &Settings::default()
                .with_contents("the tokenised --prompt", &prompt_bytes)
                .with("the sampling", format_args!("{sampling:?}"))
                .with("--max-new-tokens", self.max_new_tokens)
                .with("--ignore-eos", self.ignore_eos),
        )?;

        let completion = setup.run(|rank| {
            let should_stream = rank.is_main_rank && !runtime.wants_json;
            self.generate(rank, &prompt, sampling, should_stream.then(|| DecodeStream::new(tokenizer)))
        })?;

        let prefill_seconds = completion.prefill_seconds();
        let tokens_per_second = completion.decode_tokens_per_second();
        log(format_args!(
            "{} prompt tokens in {prefill_seconds:.2} s, then {} at {tokens_per_second:.1} tokens/s; stopped by {}",
            prompt.len(),
            completion.ids.len(),
            completion.stop_reason
        ));
        if runtime.wants_json {
            print(json!({
                "token_ids": completion.ids,
                "text": tokenizer.decode(&completion.ids)?,
                "tokens_per_second": tokens_per_second,
                "prompt_tokens": prompt.len(),
                "prompt_token_ids": prompt,
                "prompt_seconds": prefill_seconds,
                "stop_reason": completion.stop_reason,
            }))?;
        }
        Ok(())
    }

    /// The tokens that the model reads when a user says the prompt, up to where its answer begins.
    fn chat_prompt(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let mut messages = Vec::new();
        if let Some(system) = &self.system {
            messages.push(Message::new("system", system));
        }
        messages.push(Message::new("user", &self.prompt));
        tokenizer.encode_chat(&messages).context("--chat")
    }

    fn sampling(&self, seed: u64) -> Result<Sampling> {
        let default_temperature = if self.top_k.is_some() || self.top_p.is_some() { 1.0 } else { 0.0 };
        let sampling = Sampling::seeded(seed)
            .temperature(self.temperature.unwrap_or(default_temperature))
            .top_k(self.top_k.unwrap_or(usize::MAX))
            .top_p(self.top_p.unwrap_or(1.0));
        // This refuses bad values before the model is downloaded and loaded.
        Sampler::new(sampling)?;
        Ok(sampling)
    }

    fn generate(
        &self,
        RankModel { model, cx, .. }: RankModel<'_>,
        prompt: &[u32],
        sampling: Sampling,
        mut stream: Option<DecodeStream<'_>>,
    ) -> Result<Completion> {
        let stop_tokens = if self.ignore_eos { &[] } else { model.stop_tokens() };
        let generation = model.generate(cx, prompt, sampling)?.with_graphs(self.graph).stop_tokens(stop_tokens);
        // A plain prompt is printed before its continuation, but a chat shows only the answer.
        if let Some(stream) = &mut stream
            && !self.chat
        {
            for &id in prompt {
                print_without_newline(printable(&stream.push(id)?))?;
            }
        }

        let start = Instant::now();
        let mut ids = Vec::new();
        let mut token_seconds = Vec::new();
        for id in generation.take(self.max_new_tokens) {
            let id = id?;
            ids.push(id);
            token_seconds.push(start.elapsed().as_secs_f64());
            if let Some(stream) = &mut stream {
                print_without_newline(printable(&stream.push(id)?))?;
            }
        }
        if let Some(stream) = stream {
            print(printable(&stream.finish()?))?;
        }

        let stop_reason = match ids.last() {
            Some(last) if stop_tokens.contains(last) => "end_of_text",
            _ if ids.len() == self.max_new_tokens => "max_new_tokens",
            // The sequence has reached the model's maximum length.
            _ => "positions",
        };
        Ok(Completion { ids, token_seconds, stop_reason })
    }
}
