//! A request inside an [`Engine`](super::Engine): its tokens so far, and which of them may be computed or shared.

use crate::models::{Architecture, RopeType, Sampler};
use crate::modules::KvCache;

#[derive(Debug)]
pub(super) struct Job {
    /// The request's id, which is also that of its sequence in the cache.
    pub id: u64,
    /// The prompt, and then the generated tokens. They outlive a preemption, and so does the sampler.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    pub max_new_tokens: usize,
    pub stop_tokens: Vec<u32>,
    pub sampler: Sampler,
}

impl Job {
    /// The pages that it needs for its next token's logits.
    pub fn pages(&self) -> usize {
        self.tokens.len().div_ceil(KvCache::PAGE_TOKENS)
    }

    /// The length that RoPE's frequencies follow for the token at `position`, or `None` while they follow none. Only
    /// tokens that agree in this can run in one pass, whose frequencies are the same for all.
    ///
    /// It is what the request would see alone, with its prompt in one pass and then a pass for each token.
    pub fn rope_length(&self, architecture: &Architecture, position: usize) -> Option<usize> {
        let switch_length = architecture.rope_switch_length()?;
        if architecture.rope_type == RopeType::LongRope {
            // The long factors are the same for every length, and all keys are computed again when they begin.
            return (self.tokens.len() > switch_length).then_some(switch_length + 1);
        }
        Some(self.prompt_length.max(position + 1)).filter(|&length| length > switch_length)
    }

    /// How many leading tokens have the same keys and values in `other`. They fill whole pages, so that none is ever
    /// copied, and leave out the last token, which has to run for its logits.
    pub fn shareable_tokens(&self, architecture: &Architecture, other: &Self) -> usize {
        if self.rope_length(architecture, 0) != other.rope_length(architecture, 0) {
            return 0;
        }
        let own_pages = self.tokens[..self.tokens.len() - 1].chunks_exact(KvCache::PAGE_TOKENS);
        let other_pages = other.tokens.chunks_exact(KvCache::PAGE_TOKENS);
        own_pages.zip(other_pages).take_while(|(own, other)| own == other).count() * KvCache::PAGE_TOKENS
    }
}
