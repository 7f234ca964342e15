//! Collects each prompt's new tokens, and prints them in the prompts' order, whichever finishes first.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;
use ottava::models::StopReason;
use ottava::text::{DecodeStream, Tokenizer};
use serde_json::{Value, json};

use crate::output::{print, print_without_newline, printable};

/// One prompt, and its new tokens so far.
pub struct Completion {
    pub prompt: Vec<u32>,
    pub ids: Vec<u32>,
    start: Instant,
    /// The time to the first token, which covers reading the prompt.
    pub prefill_seconds: f64,
    last_token_seconds: f64,
    reason: Option<StopReason>,
}

impl Completion {
    /// The speed after the first token, or zero if there is no second.
    pub fn decode_tokens_per_second(&self) -> f64 {
        match self.ids.len() {
            0 | 1 => 0.0,
            tokens => (tokens - 1) as f64 / (self.last_token_seconds - self.prefill_seconds),
        }
    }

    pub fn stop_reason(&self) -> &'static str {
        match self.reason {
            Some(StopReason::StopToken) => "end_of_text",
            Some(StopReason::MaxNewTokens) => "max_new_tokens",
            Some(StopReason::CacheLimit) => "kv_cache_memory",
            _ => "positions",
        }
    }

    fn as_json(&self, tokenizer: &Tokenizer) -> Result<Value> {
        Ok(json!({
            "token_ids": self.ids,
            "text": tokenizer.decode(&self.ids)?,
            "tokens_per_second": self.decode_tokens_per_second(),
            "prompt_tokens": self.prompt.len(),
            "prompt_token_ids": self.prompt,
            "prompt_seconds": self.prefill_seconds,
            "stop_reason": self.stop_reason(),
        }))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Printed {
    /// On all ranks but the first.
    Nothing,
    Json,
    PromptAndAnswer,
    /// A chat's prompt is mostly its template.
    Answer,
}

/// The completions that have started and are not yet printed whole. The text of the first is streamed.
pub struct Completions<'a> {
    tokenizer: &'a Tokenizer,
    printed: Printed,
    unprinted: VecDeque<Completion>,
    /// The index of the first among all prompts.
    first_index: usize,
    stream: DecodeStream<'a>,
    /// How many tokens of the first have gone into the stream.
    streamed_tokens: usize,
    /// The one that was printed last.
    pub last: Option<Completion>,
    pub prompt_tokens: usize,
    pub new_tokens: usize,
}

impl<'a> Completions<'a> {
    pub fn new(tokenizer: &'a Tokenizer, printed: Printed) -> Self {
        Self {
            tokenizer,
            printed,
            unprinted: VecDeque::new(),
            first_index: 0,
            stream: DecodeStream::new(tokenizer),
            streamed_tokens: 0,
            last: None,
            prompt_tokens: 0,
            new_tokens: 0,
        }
    }

    /// Starts the next prompt's completion.
    pub fn start(&mut self, prompt: Vec<u32>) {
        self.prompt_tokens += prompt.len();
        self.unprinted.push_back(Completion {
            prompt,
            ids: Vec::new(),
            start: Instant::now(),
            prefill_seconds: 0.0,
            last_token_seconds: 0.0,
            reason: None,
        });
    }

    pub fn push(&mut self, index: usize, token: u32) {
        let completion = &mut self.unprinted[index - self.first_index];
        completion.last_token_seconds = completion.start.elapsed().as_secs_f64();
        if completion.ids.is_empty() {
            completion.prefill_seconds = completion.last_token_seconds;
        }
        completion.ids.push(token);
        self.new_tokens += 1;
    }

    pub fn finish(&mut self, index: usize, reason: StopReason) {
        self.unprinted[index - self.first_index].reason = Some(reason);
    }

    /// Prints all that does not have to wait for an earlier prompt.
    pub fn print(&mut self) -> Result<()> {
        while let Some(first) = self.unprinted.front() {
            let is_text = matches!(self.printed, Printed::PromptAndAnswer | Printed::Answer);
            if is_text {
                let prompt = if self.printed == Printed::Answer { &[] } else { &first.prompt[..] };
                for &id in prompt.iter().chain(&first.ids).skip(self.streamed_tokens) {
                    let separator = if self.streamed_tokens == 0 && self.first_index > 0 { "\n" } else { "" };
                    print_without_newline(format_args!("{separator}{}", printable(&self.stream.push(id)?)))?;
                    self.streamed_tokens += 1;
                }
            }
            if first.reason.is_none() {
                break;
            }

            if is_text {
                let stream = std::mem::replace(&mut self.stream, DecodeStream::new(self.tokenizer));
                print(printable(&stream.finish()?))?;
            } else if self.printed == Printed::Json {
                print(first.as_json(self.tokenizer)?)?;
            }
            self.last = self.unprinted.pop_front();
            self.first_index += 1;
            self.streamed_tokens = 0;
        }
        Ok(())
    }
}
