//! Decides what an [`Engine`] runs next: which requests are preempted or admitted, and which of their tokens go in.
//!
//! Requests run in the order of their arrival. Nothing here reads a clock, so all ranks decide alike.

use std::ops::Range;

use super::Engine;
use super::job::Job;
use crate::error::Result;
use crate::modules::KvCache;

/// The tokens of one running request that go into a step.
pub(super) struct Chunk {
    /// The request's index among the running ones.
    pub job: usize,
    pub positions: Range<usize>,
    /// See [`Job::rope_length`].
    pub rope_length: Option<usize>,
}

/// The leading tokens that a new request can take from a running one.
#[derive(Clone, Copy)]
struct Prefix {
    source: u64,
    length: usize,
    /// Whether the source has computed all of them.
    is_ready: bool,
}

impl Engine<'_> {
    /// The chunks of the next step, in the order of the running requests. There is one, unless the engine is idle.
    pub(super) fn schedule(&mut self) -> Result<Vec<Chunk>> {
        while self.reserved_pages()? > self.max_pages {
            self.preempt_newest()?;
        }

        let mut prefill_budget = self.max_prefill_tokens;
        let mut chunks = Vec::new();
        let mut job = 0;
        while job < self.running.len() || (prefill_budget > 0 && self.admit_oldest()?) {
            chunks.extend(self.next_chunk(job, &mut prefill_budget)?);
            job += 1;
        }
        Ok(chunks)
    }

    /// The pages in use, and those that the running requests will take before each has its next token.
    fn reserved_pages(&self) -> Result<usize> {
        let mut pages = self.cache.pages_in_use();
        for job in &self.running {
            pages += job.pages() - self.cache.length(job.id)?.div_ceil(KvCache::PAGE_TOKENS);
        }
        Ok(pages)
    }

    /// Frees a request's pages. It is the next to be admitted, and then computes them again.
    fn preempt_newest(&mut self) -> Result<()> {
        let job = self.running.pop().expect("only running requests reserve pages");
        self.cache.free(job.id)?;
        self.waiting.push_front(job);
        self.preemptions += 1;
        Ok(())
    }

    /// Starts the first waiting request, unless it has to go on waiting. Returns whether it started.
    fn admit_oldest(&mut self) -> Result<bool> {
        let Some(job) = self.waiting.front().filter(|_| self.running.len() < self.max_running) else {
            return Ok(false);
        };
        let prefix = self.longest_prefix(job)?;
        let shared_tokens = prefix.map_or(0, |prefix| prefix.length);
        // A spare page for each running request keeps the new one from being preempted at once.
        let pages = self.reserved_pages()? + self.running.len() + job.pages() - shared_tokens / KvCache::PAGE_TOKENS;
        // Waiting for a prefix that is being computed is never slower than computing it twice.
        if pages > self.max_pages || prefix.is_some_and(|prefix| !prefix.is_ready) {
            return Ok(false);
        }

        match prefix {
            Some(Prefix { source, length, .. }) => {
                self.cache.fork(source, job.id)?;
                self.cache.truncate(job.id, length)?;
            }
            None => self.cache.add(job.id)?,
        }
        self.shared_tokens += shared_tokens as u64;
        self.running.extend(self.waiting.pop_front());
        Ok(true)
    }

    fn longest_prefix(&self, job: &Job) -> Result<Option<Prefix>> {
        let mut prefixes = Vec::new();
        for source in &self.running {
            let length = job.shareable_tokens(self.model.architecture(), source);
            if length > 0 {
                prefixes.push(Prefix { source: source.id, length, is_ready: self.cache.length(source.id)? >= length });
            }
        }
        Ok(prefixes.into_iter().max_by_key(|prefix| (prefix.length, prefix.is_ready)))
    }

    /// A request with one token to run always gets it, so no prompt stalls decoding. Any other spends the budget.
    fn next_chunk(&self, index: usize, prefill_budget: &mut usize) -> Result<Option<Chunk>> {
        let job = &self.running[index];
        let start = self.cache.length(job.id)?;
        let rope_length_at = |position| job.rope_length(self.model.architecture(), position);
        let rope_length = rope_length_at(start);

        let mut length = 1;
        if job.tokens.len() - start > 1 {
            let positions = (start..job.tokens.len()).take(*prefill_budget);
            length = positions.take_while(|&position| rope_length_at(position) == rope_length).count();
            *prefill_budget -= length;
        }
        Ok((length > 0).then_some(Chunk { job: index, positions: start..start + length, rope_length }))
    }
}
