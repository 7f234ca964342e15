//! Continuous batching: requests join and leave between steps, and each step mixes their prompts with their decoding.

mod job;
mod request;
mod schedule;

use std::collections::{BTreeMap, VecDeque};

use super::sampling::pick_for_each_row;
use super::{Logits, Model, Sampler, model};
use crate::error::{Error, Result, ensure, error};
use crate::modules::KvCache;
use crate::train::{Batch, Context};
use job::Job;
pub use request::{Event, Request, StopReason};
use schedule::Chunk;

const NAME: &str = "Engine";

/// Generates for many requests at once, by continuous batching over one paged [`KvCache`].
///
/// Each [step](Self::step) gives every decoding request a token, and computes a chunk of the new prompts in the same
/// pass. Requests that start with the same tokens share those pages. If the cache has a limit, requests wait for pages,
/// and the newest are preempted to let the oldest grow.
///
/// A request gets the tokens that it would get alone, with seeded sampling too, apart from rounding, which a
/// [batch-invariant](Context::batch_invariant) context rules out. Without that, FP8 scales that are measured on the
/// whole batch make requests affect each other. On several ranks, each has an engine, and all make the same calls.
///
/// ```
/// use ottava::models::{Engine, Event, Model, ModelOptions, Request, Sampling};
/// use ottava::prelude::*;
///
/// # let folder = "tests/models/fixtures/gpt2";
/// let device = Device::auto()?;
/// let model = Model::load(folder, &device, &ModelOptions::default())?;
/// let cx = Context::inference(&device, None)?;
/// let mut engine = Engine::new(&model, &cx, model.cache()?.with_max_bytes(1 << 30))?;
/// engine.add(Request::new([5, 17]).max_new_tokens(4))?;
/// engine.add(Request::new([9]).sampling(Sampling::seeded(1)).max_new_tokens(8))?;
/// while !engine.is_idle() {
///     for event in engine.step()? {
///         if let Event::Token { request, token, .. } = event {
///             println!("{request}: {token}");
///         }
///     }
/// }
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Debug)]
pub struct Engine<'a> {
    model: &'a Model,
    cx: Context,
    /// It has a sequence for each running request, and no other.
    cache: KvCache,
    max_pages: usize,
    max_running: usize,
    max_prefill_tokens: usize,
    /// Both lists are in the order of arrival, and every running request came before every waiting one.
    running: Vec<Job>,
    waiting: VecDeque<Job>,
    /// What the next step that succeeds returns.
    events: Vec<Event>,
    next_id: u64,
    preemptions: u64,
    shared_tokens: u64,
}

/// What an [`Engine`] is doing, and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The requests that have a sequence in the cache.
    pub running: usize,
    /// Those that have not started, or were preempted.
    pub waiting: usize,
    /// How many times a request has had to give up its pages.
    pub preemptions: u64,
    /// The tokens that requests took from another's pages instead of computing them.
    pub shared_tokens: u64,
}

impl<'a> Engine<'a> {
    /// The default of [`Self::max_running`].
    pub const DEFAULT_MAX_RUNNING: usize = 64;

    /// An engine without requests. `cache` must have no sequences, and brings its format, limits and use of graphs.
    ///
    /// If it has a limit in bytes, this runs one token through the model to find the size of a page.
    pub fn new(model: &'a Model, cx: &Context, mut cache: KvCache) -> Result<Self> {
        model.head()?;
        ensure!(cache.ids().next().is_none(), State, NAME, "the cache has sequences; free them, or give a new one");
        if cache.max_pages().is_none() {
            let probe = 0;
            cache.add(probe)?;
            model.extend(cx, &mut cache, &[(probe, &[0])], Logits::Last)?;
            cache.free(probe)?;
        }
        Ok(Self {
            model,
            cx: cx.clone(),
            max_pages: cache.max_pages().expect("a pass has run"),
            cache,
            max_running: Self::DEFAULT_MAX_RUNNING,
            max_prefill_tokens: 512,
            running: Vec::new(),
            waiting: VecDeque::new(),
            events: Vec::new(),
            next_id: 0,
            preemptions: 0,
            shared_tokens: 0,
        })
    }

    /// Sets the most requests that run together, which is at least 1. Default: 64.
    pub fn max_running(self, requests: usize) -> Result<Self> {
        ensure!(requests > 0, Config, NAME, "max_running is 0; use at least 1");
        Ok(Self { max_running: requests, ..self })
    }

    /// Sets the most tokens of prompts in one step, which is at least 1. It bounds a step's memory, and how long the
    /// decoding requests wait for their next tokens. Default: 512.
    pub fn max_prefill_tokens(self, tokens: usize) -> Result<Self> {
        ensure!(tokens > 0, Config, NAME, "max_prefill_tokens is 0; use at least 1");
        Ok(Self { max_prefill_tokens: tokens, ..self })
    }

    pub(super) fn with_graphs(self, graphs: bool) -> Self {
        Self { cache: self.cache.with_graphs(graphs), ..self }
    }

    /// Fails if [`Self::add`] would refuse `request`.
    pub fn check(&self, request: &Request) -> Result<()> {
        self.check_settings(request)?;
        let classes = self.model.architecture().vocabulary_size;
        match request.prompt.iter().find(|&&id| id as usize >= classes) {
            Some(id) => Err(error!(Data, NAME, "the token id {id} is out of range; use 0..{classes}")),
            None => Ok(()),
        }
    }

    fn check_settings(&self, request: &Request) -> Result<()> {
        let length = request.prompt.len();
        ensure!(length > 0, Shape, model::NAME, "the prompt is empty; give at least one token");
        let positions = self.model.architecture().max_tokens();
        ensure!(
            length <= positions,
            Shape,
            model::NAME,
            "the prompt has {length} tokens, but the model has only {positions} positions"
        );
        let invariant_length = self.max_invariant_length();
        ensure!(
            length <= invariant_length,
            Config,
            NAME,
            "the prompt has {length} tokens, and past {invariant_length} this model's RoPE depends on the length, \
             which batch invariance rules out"
        );
        let room = self.cache.max_tokens().min(self.max_pages.saturating_mul(KvCache::PAGE_TOKENS));
        ensure!(
            length <= room,
            Memory,
            NAME,
            "the prompt has {length} tokens, but the KV cache's limit allows only {room}; raise that"
        );
        Sampler::new(request.sampling).map(drop)
    }

    /// The longest sequence that batch invariance allows, if it is asked for.
    fn max_invariant_length(&self) -> usize {
        let switch_length = self.model.architecture().rope_switch_length();
        switch_length.filter(|_| self.cx.is_batch_invariant()).unwrap_or(usize::MAX)
    }

    /// Queues a request, and returns its id. Ids count up from zero. A request that could never run is refused.
    pub fn add(&mut self, request: Request) -> Result<u64> {
        self.check(&request)?;
        self.add_with_any_ids(request)
    }

    /// Like [`Self::add`], but leaves it to a step to find a token id that is out of range.
    pub(super) fn add_with_any_ids(&mut self, request: Request) -> Result<u64> {
        self.check_settings(&request)?;
        let Request { prompt, sampling, max_new_tokens, stop_tokens } = request;
        let id = self.next_id;
        if max_new_tokens == 0 {
            self.events.push(Event::Finished { request: id, reason: StopReason::MaxNewTokens });
        } else {
            self.waiting.push_back(Job {
                id,
                prompt_length: prompt.len(),
                tokens: prompt,
                max_new_tokens,
                stop_tokens: stop_tokens.unwrap_or_else(|| self.model.stop_tokens().to_vec()),
                sampler: Sampler::new(sampling)?,
            });
        }
        self.next_id += 1;
        Ok(id)
    }

    /// Drops a request and frees its pages, without an event. Returns whether it was still running or waiting.
    pub fn cancel(&mut self, request: u64) -> bool {
        let count_before = self.running.len() + self.waiting.len();
        self.running.retain(|job| job.id != request);
        self.waiting.retain(|job| job.id != request);
        self.events.retain(|event| event.request() != request);
        // Only a running request has a sequence.
        let _ = self.cache.free(request);
        self.running.len() + self.waiting.len() < count_before
    }

    /// Whether every request has left, and its last event has been returned.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.events.is_empty()
    }

    /// The KV cache, for its [usage](KvCache::usage).
    pub fn cache(&self) -> &KvCache {
        &self.cache
    }

    /// The numbers of requests, and what has been preempted and shared so far.
    pub fn stats(&self) -> EngineStats {
        let Self { preemptions, shared_tokens, .. } = *self;
        EngineStats { running: self.running.len(), waiting: self.waiting.len(), preemptions, shared_tokens }
    }

    /// Runs the next tokens of the requests, and returns what happened to each. That is nothing for a request that is
    /// waiting, or within its prompt.
    ///
    /// If it fails, for instance because the device is out of memory, no request is lost and it can be called again.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        let mut passes = BTreeMap::<_, Vec<_>>::new();
        for chunk in self.schedule()? {
            passes.entry(chunk.rope_length).or_default().push(chunk);
        }
        let result = passes.iter().try_for_each(|(&rope_length, chunks)| self.run_pass(rope_length, chunks));
        // A request that has left has no sequence. It is removed only now, since chunks know requests by their index.
        self.running.retain(|job| self.cache.length(job.id).is_ok());
        result.map(|()| std::mem::take(&mut self.events))
    }

    /// Runs `chunks` through the model, and samples a token for each request whose last token is among them.
    fn run_pass(&mut self, rope_length: Option<usize>, chunks: &[Chunk]) -> Result<()> {
        let tokens_of = |chunk: &Chunk| {
            let job = &self.running[chunk.job];
            (job.id, &job.tokens[chunk.positions.clone()])
        };
        let new_tokens: Vec<_> = chunks.iter().map(tokens_of).collect();
        let cx = self.cx.with_batch(Batch::default().longest_sequence(rope_length.unwrap_or(0)));
        let logits = self.model.extend(&cx, &mut self.cache, &new_tokens, Logits::Last)?;

        let mut jobs = self.running.iter_mut().enumerate();
        let samplers = chunks.iter().map(|chunk| {
            let (_, job) = jobs.find(|&(index, _)| index == chunk.job)?;
            (chunk.positions.end == job.tokens.len()).then_some(&mut job.sampler)
        });
        let picks = match pick_for_each_row(&logits, samplers.collect()) {
            Ok(picks) => picks,
            Err(cause) => {
                // Without their logits, the tokens have to run again.
                for chunk in chunks {
                    self.cache.truncate(self.running[chunk.job].id, chunk.positions.start)?;
                }
                return Err(cause);
            }
        };

        for (chunk, pick) in chunks.iter().zip(picks) {
            match pick {
                Some(Ok(token)) => self.accept_token(chunk.job, token)?,
                Some(Err(error)) => self.fail(chunk.job, error)?,
                None => {}
            }
        }
        Ok(())
    }

    fn accept_token(&mut self, index: usize, token: u32) -> Result<()> {
        let architecture = self.model.architecture();
        let job = &mut self.running[index];
        let request = job.id;
        let cached_rope_length = job.rope_length(architecture, 0);
        job.tokens.push(token);
        self.events.push(Event::Token { request, token });

        // When LongRoPE changes to its long factors, the cached keys are out of date.
        if job.rope_length(architecture, 0) != cached_rope_length {
            self.cache.truncate(request, 0)?;
        }
        match self.stop_reason(&self.running[index], token) {
            Some(reason) => self.leave(request, Event::Finished { request, reason }),
            None => Ok(()),
        }
    }

    fn stop_reason(&self, job: &Job, last_token: u32) -> Option<StopReason> {
        let positions = self.model.architecture().max_tokens().min(self.max_invariant_length());
        if job.stop_tokens.contains(&last_token) {
            Some(StopReason::StopToken)
        } else if job.tokens.len() - job.prompt_length == job.max_new_tokens {
            Some(StopReason::MaxNewTokens)
        } else if job.tokens.len() > self.cache.max_tokens().min(positions) {
            Some(StopReason::Positions)
        } else if job.pages() > self.max_pages {
            Some(StopReason::CacheLimit)
        } else {
            None
        }
    }

    fn fail(&mut self, index: usize, error: Error) -> Result<()> {
        let request = self.running[index].id;
        self.leave(request, Event::Failed { request, error })
    }

    fn leave(&mut self, request: u64, last_event: Event) -> Result<()> {
        self.events.push(last_event);
        self.cache.free(request)
    }
}
