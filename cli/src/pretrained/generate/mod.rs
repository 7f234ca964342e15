//! `ottava generate`: continues one prompt or many with a pretrained model, and prints the text as it is generated.

mod completions;
mod prompts;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context as _, Result};
use clap::Args;
use ottava::comm::Group;
use ottava::fp8::{Role, ScalingState};
use ottava::models::{Engine, Event, Model, Request, Sampler, Sampling};
use ottava::prelude::*;
use ottava::text::{Message, PromptFile, Tokenizer};

use super::inference::{CacheFormat, InferenceFlags, InferenceSetup, RankModel};
use crate::flags::{at_least_one, byte_size, given_or_not, name_of};
use crate::output::log;
use crate::runtime::Runtime;
use completions::{Completions, Printed};
use prompts::Prompts;

#[derive(Args)]
pub struct GenerateCommand {
    /// The text to continue
    #[arg(long, allow_hyphen_values = true, required_unless_present = "prompts", conflicts_with = "prompts")]
    prompt: Option<String>,
    /// Many texts to continue together, as one JSON string on each line. It may be a pipe
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// Put each prompt into the model's chat template, as a user's message
    #[arg(long)]
    chat: bool,
    /// A system message for --chat
    #[arg(long, requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most prompts of --prompts that run together
    #[arg(long, conflicts_with = "prompt", value_parser = at_least_one, default_value_t = Engine::DEFAULT_MAX_RUNNING)]
    batch_size: usize,
    /// Give each prompt the same bits whatever runs beside it, which are also those of training
    #[arg(long, conflicts_with_all = ["graph", "calibrate", "margin", "fast_accumulation"])]
    batch_invariant: bool,
    /// Keep a CPU from rounding --prompt's activations to 16 bits for int8 and q4 weights. Decoding is then slower
    #[arg(long, conflicts_with_all = ["batch_invariant", "prompts"])]
    float_decoding: bool,
    /// Hold the keys and values of earlier tokens in this format [default: the model's dtype]
    #[arg(long, ignore_case = true, value_name = "FORMAT")]
    kv_cache: Option<CacheFormat>,
    /// The most memory for them on each rank, such as 2GiB [default: no limit, or half of what is free with --prompts]
    #[arg(long, value_name = "SIZE", value_parser = byte_size)]
    kv_cache_memory: Option<u64>,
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

/// A prompt that the engine could not finish.
struct Failure {
    request: u64,
    error: ottava::Error,
}

impl GenerateCommand {
    /// Only a token that runs alone can take it. Among many prompts, a result would then depend on the others.
    pub fn has_int16_decoding(&self) -> bool {
        self.prompt.is_some() && !self.float_decoding
    }

    pub fn run(&self, runtime: &Runtime) -> Result<()> {
        let sampling = self.sampling(runtime.seed)?;
        let setup = InferenceSetup::new(&self.inference, runtime)?;
        let prompts = self.read_prompts(&setup.tokenizer)?;
        runtime.check_settings(
            &prompts
                .settings()
                .with("the sampling", format_args!("{sampling:?}"))
                .with("--max-new-tokens", self.max_new_tokens)
                .with("--ignore-eos", self.ignore_eos)
                .with("--batch-size", self.batch_size)
                .with("--batch-invariant", self.batch_invariant)
                .with("--float-decoding", self.float_decoding)
                .with("--kv-cache", given_or_not(self.kv_cache.as_ref().map(name_of)))
                .with("--kv-cache-memory", given_or_not(self.kv_cache_memory)),
        )?;

        setup.run(|rank| {
            let printed = match (rank.is_main_rank, runtime.wants_json, self.chat) {
                (false, _, _) => Printed::Nothing,
                (true, true, _) => Printed::Json,
                (true, false, true) => Printed::Answer,
                (true, false, false) => Printed::PromptAndAnswer,
            };
            let mut engine = self.engine(&rank)?;
            let mut completions = Completions::new(&setup.tokenizer, printed);
            let start = Instant::now();
            self.generate(&mut engine, &prompts, sampling, &mut completions)?;
            if rank.is_main_rank {
                self.log_summary(&engine, &completions, prompts.count(), start);
            }
            Ok(())
        })
    }

    fn read_prompts(&self, tokenizer: &Tokenizer) -> Result<Prompts<'_>> {
        if let Some(path) = &self.prompts {
            return Ok(Prompts::Many { path, file: PromptFile::open(path, |text| self.encode(tokenizer, text))? });
        }
        let ids = self.encode(tokenizer, self.prompt.as_deref().unwrap_or_default());
        Ok(Prompts::One(if self.chat { ids.context("--chat")? } else { ids? }))
    }

    /// The tokens that the model reads for `prompt`. In a chat they go up to where its answer begins.
    fn encode(&self, tokenizer: &Tokenizer, prompt: &str) -> ottava::Result<Vec<u32>> {
        if !self.chat {
            return tokenizer.encode_with_special_tokens(prompt);
        }
        let mut messages = Vec::new();
        if let Some(system) = &self.system {
            messages.push(Message::new("system", system));
        }
        messages.push(Message::new("user", prompt));
        tokenizer.encode_chat(&messages)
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

    fn engine<'a>(&self, &RankModel { model, cx, group, is_main_rank }: &RankModel<'a>) -> Result<Engine<'a>> {
        let cx = if self.batch_invariant { cx.batch_invariant().context("--batch-invariant")? } else { cx.clone() };
        if is_main_rank && self.batch_invariant && matches!(cx.recipe(), Some(Recipe::Delayed(_) | Recipe::Current(_)))
        {
            log("--batch-invariant replaces per-tensor FP8 scales by those of --recipe block");
        }
        if is_main_rank && self.batch_invariant && matches!(cx.recipe(), Some(Recipe::Nvfp4(_))) {
            log("--batch-invariant replaces NVFP4, which has a per-tensor scale, by MXFP4");
        }
        let has_many_prompts = self.prompts.is_some();
        let mut cache = model.cache()?.with_graphs(self.graph).with_fp8(self.kv_cache == Some(CacheFormat::Fp8));
        if let Some(bytes) = self.kv_cache_memory {
            cache = cache.with_max_bytes(bytes.try_into().unwrap_or(usize::MAX));
        } else if has_many_prompts {
            cache = cache.with_max_bytes(default_cache_bytes(cx.device(), group)?);
        }
        let engine = Engine::new(model, &cx, cache).map_err(|cause| match cause {
            ottava::Error::Memory(_) if self.kv_cache_memory.is_some() => {
                anyhow::Error::new(cause).context("--kv-cache-memory has no room for one page")
            }
            _ => cause.into(),
        })?;
        if !has_many_prompts {
            // No other prompt waits for a token, so this one runs in one pass.
            return Ok(engine.max_prefill_tokens(usize::MAX)?);
        }

        if is_main_rank && do_scales_follow_the_batch(model, &cx)? {
            log("warning: these FP8 scales are measured on the whole batch, so the prompts affect each other; \
                 --batch-invariant, --calibrate or --recipe block keeps them apart");
        }
        Ok(engine.max_running(self.batch_size)?)
    }

    fn request(&self, prompt: Vec<u32>, sampling: Sampling) -> Request {
        let request = Request::new(prompt).sampling(sampling).max_new_tokens(self.max_new_tokens);
        if self.ignore_eos { request.stop_tokens(&[]) } else { request }
    }

    /// The engine numbers its requests from zero, so each has its prompt's index.
    fn generate(
        &self,
        engine: &mut Engine<'_>,
        prompts: &Prompts<'_>,
        sampling: Sampling,
        completions: &mut Completions<'_>,
    ) -> Result<()> {
        // A prompt that is too long for the model fails the run before anything is printed.
        for index in 0..prompts.count() {
            prompts.locate(index, engine.check(&self.request(prompts.ids(index)?, sampling)))?;
        }

        let mut unstarted = 0..prompts.count();
        let mut first_failure: Option<Failure> = None;
        while !unstarted.is_empty() || !engine.is_idle() {
            let stats = engine.stats();
            for index in unstarted.by_ref().take(self.batch_size - stats.running - stats.waiting) {
                let ids = prompts.ids(index)?;
                engine.add(self.request(ids.clone(), sampling))?;
                completions.start(ids);
            }
            completions.print()?;

            for event in engine.step()? {
                match event {
                    Event::Token { request, token, .. } => completions.push(request as usize, token),
                    Event::Finished { request, reason, .. } => completions.finish(request as usize, reason),
                    // The prompts before a failed one are still finished and printed.
                    Event::Failed { request, error, .. }
                        if first_failure.as_ref().is_none_or(|failure| request < failure.request) =>
                    {
                        for later in request + 1..unstarted.start as u64 {
                            engine.cancel(later);
                        }
                        unstarted.end = unstarted.start;
                        first_failure = Some(Failure { request, error });
                    }
                    _ => {}
                }
            }
        }
        completions.print()?;
        first_failure.map_or(Ok(()), |Failure { request, error }| prompts.locate(request as usize, Err(error)))
    }

    fn log_summary(&self, engine: &Engine<'_>, completions: &Completions<'_>, prompt_count: usize, start: Instant) {
        let Completions { prompt_tokens, new_tokens, .. } = *completions;
        if let (None, Some(only)) = (&self.prompts, &completions.last) {
            return log(format_args!(
                "{prompt_tokens} prompt tokens in {:.2} s, then {new_tokens} at {:.1} tokens/s; stopped by {}",
                only.prefill_seconds,
                only.decode_tokens_per_second(),
                only.stop_reason()
            ));
        }
        let seconds = start.elapsed().as_secs_f64();
        let stats = engine.stats();
        log(format_args!(
            "{prompt_count} prompts of {prompt_tokens} tokens ({} shared), and {new_tokens} new tokens, in \
             {seconds:.2} s: {:.1} new tokens/s. The KV cache peaked at {}, with {} preemptions",
            stats.shared_tokens,
            new_tokens as f64 / seconds,
            bytesize::ByteSize(engine.cache().usage().peak_bytes as u64),
            stats.preemptions
        ));
    }
}

/// Half of what the weights leave free. It is the same on all ranks, which have to schedule alike.
fn default_cache_bytes(device: &Device, group: &Group) -> Result<usize> {
    let memory = device.memory();
    let bytes = (memory.limit.saturating_sub(memory.in_use) / 2) as u64;
    let messages = group.exchange("the KV cache's limit", &bytes.to_le_bytes())?;
    let by_rank = messages.iter().filter_map(|message| message.first_chunk()).copied().map(u64::from_le_bytes);
    Ok(by_rank.fold(bytes, u64::min) as usize)
}

/// Whether the linears cast their inputs with one scale for all tokens of a pass, which those tokens decide.
fn do_scales_follow_the_batch(model: &Model, cx: &Context) -> Result<bool> {
    Ok(match cx.recipe().filter(|_| !cx.is_batch_invariant()) {
        Some(Recipe::Current(_) | Recipe::Nvfp4(_)) => true,
        Some(Recipe::Delayed(_)) => {
            // Calibration may have missed an expert. Routers and the linears outside the layers never run in FP8.
            let is_cast_input = |state: &ScalingState| {
                let path = state.path();
                state.role() == Role::Input && path.starts_with("layers.") && !path.contains(".router.")
            };
            let amaxes = model.scaling_states().into_iter().filter(is_cast_input).map(|state| state.amax());
            amaxes.collect::<ottava::Result<Vec<_>>>()?.contains(&None)
        }
        _ => false,
    })
}
