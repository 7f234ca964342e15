//! Inference with a KV cache, and generation of one token at a time.

use super::model::NAME;
use super::{Model, RopeType, Sampler, Sampling, Tokens};
use crate::error::{Result, ensure};
use crate::modules::{AttentionInputs, KvCache};
use crate::ops;
use crate::tensor::Tensor;
use crate::train::{Context, Layer};

/// The id of the only sequence in a [`Generation`]'s cache.
const SEQUENCE_ID: u64 = 0;

/// Which tokens' logits [`Model::extend`] returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Logits {
    /// One row for each new token.
    All,
    /// One row for each sequence, that of its last new token. Every sequence must then have a new token.
    Last,
}

/// An iterator over the tokens that follow a prompt. Each is computed when it is asked for.
///
/// It ends after a stop token, after an error, or when the sequence has reached the model's maximum length.
#[derive(Debug)]
#[must_use]
pub struct Generation<'a> {
    model: &'a Model,
    cx: Context,
    cache: KvCache,
    sampler: Sampler,
    stop_tokens: Vec<u32>,
    /// The model's next input: first the prompt, and then the last generated token. It is empty once generation ends.
    next_input: Vec<u32>,
    /// All the tokens that the model has been given.
    past_tokens: Vec<u32>,
}

impl Model {
    /// Creates an empty KV cache whose sequences can grow to the model's maximum length.
    pub fn cache(&self) -> Result<KvCache> {
        KvCache::new(self.architecture.max_tokens())
    }

    /// Appends tokens to sequences of `cache`, and returns their logits in the order given.
    ///
    /// Each entry of `new_tokens` is a sequence's id and the tokens to append. If the call fails, the cache is
    /// unchanged.
    pub fn extend(
        &self,
        cx: &Context,
        cache: &mut KvCache,
        new_tokens: &[(u64, &[u32])],
        wanted: Logits,
    ) -> Result<Tensor> {
        let head = self.head()?;
        let mut positions = Vec::new();
        let mut token_counts = Vec::new();
        let mut longest_sequence = 0;
        for &(sequence_id, ids) in new_tokens {
            ensure!(
                wanted == Logits::All || !ids.is_empty(),
                Shape,
                NAME,
                "sequence {sequence_id} has no new token to give logits for"
            );
            let past_length = cache.length(sequence_id)?;
            positions.extend(self.position_ids(past_length, ids)?);
            longest_sequence = longest_sequence.max(past_length + ids.len());
            token_counts.push((sequence_id, ids.len()));
        }
        let tokens = Tokens::new(new_tokens.iter().map(|(_, ids)| ids));
        let embedding_ids = self.embeddings.upload_ids(cx.device(), &tokens, &positions)?;

        // If every sequence has one new token, all rows are last rows.
        let needs_last_rows = wanted == Logits::Last && positions.len() > new_tokens.len();
        let forward = |cx: &Context, attention_inputs: &AttentionInputs, embedding_ids: &[Tensor]| {
            let (mut hidden_states, _) = self.forward_packed(cx, embedding_ids, attention_inputs)?;
            if needs_last_rows {
                let last_rows: Vec<_> = tokens.rows().map(|rows| rows.end as i32 - 1).collect();
                let last_rows = Tensor::from_slice(cx.device(), &[last_rows.len()], &last_rows)?;
                hidden_states = ops::gather_rows(&hidden_states, &last_rows)?;
            }
            let (local_logits, _) = head.forward(&cx.with_recipe(None)?, &hidden_states)?;
            self.gather_logits(cx, &local_logits)
        };

        // A graph has RoPE's frequencies built in, so it cannot be replayed once they change with the length.
        if self.architecture.rope_switch_length().is_some_and(|length| longest_sequence > length) {
            return cache.extend(cx, &token_counts, |cx, inputs| forward(cx, inputs, &embedding_ids));
        }
        cache.extend_with_graph(cx, &token_counts, self, &embedding_ids, forward)
    }

    /// Returns an iterator over the tokens that continue `prompt`, with a KV cache of its own.
    ///
    /// To generate several sequences in one batch, use [`Self::extend`] and a [`Sampler`] for each.
    pub fn generate(&self, cx: &Context, prompt: &[u32], sampling: Sampling) -> Result<Generation<'_>> {
        self.head()?;
        ensure!(!prompt.is_empty(), Shape, NAME, "the prompt is empty; give at least one token");
        let length = prompt.len();
        let limit = self.architecture.max_tokens();
        ensure!(
            length <= limit,
            Shape,
            NAME,
            "the prompt has {length} tokens, but the model has only {limit} positions"
        );

        let mut cache = self.cache()?;
        cache.add(SEQUENCE_ID)?;
        Ok(Generation {
            model: self,
            cx: cx.clone(),
            cache,
            sampler: Sampler::new(sampling)?,
            stop_tokens: self.stop_tokens().to_vec(),
            next_input: prompt.to_vec(),
            past_tokens: Vec::new(),
        })
    }
}

impl Generation<'_> {
    /// Sets the tokens that end the generation. Such a token is still yielded. Default: [`Model::stop_tokens`].
    pub fn stop_tokens(self, tokens: &[u32]) -> Self {
        Self { stop_tokens: tokens.to_vec(), ..self }
    }

    /// Whether a GPU replays the decoding steps as CUDA graphs. See [`KvCache::with_graphs`]. Default: no.
    pub fn with_graphs(self, graphs: bool) -> Self {
        Self { cache: self.cache.with_graphs(graphs), ..self }
    }

    fn generate_token(&mut self, new_tokens: &[u32]) -> Result<u32> {
        // When LongRoPE changes to its long factors, the cached keys are out of date.
        let architecture = &self.model.architecture;
        if architecture.rope_type == RopeType::LongRope
            && architecture.rope_switch_length() == Some(self.past_tokens.len())
        {
            self.cache.truncate(SEQUENCE_ID, 0)?;
        }
        self.past_tokens.extend(new_tokens);
        let input = &self.past_tokens[self.cache.length(SEQUENCE_ID)?..];

        let logits = self.model.extend(&self.cx, &mut self.cache, &[(SEQUENCE_ID, input)], Logits::Last)?;
        let token = self.sampler.pick(&logits.to_f32()?)?;
        let has_room = self.cache.length(SEQUENCE_ID)? < self.cache.max_tokens();
        if has_room && !self.stop_tokens.contains(&token) {
            self.next_input.push(token);
        }
        Ok(token)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        if self.next_input.is_empty() {
            return None;
        }
        let input = std::mem::take(&mut self.next_input);
        Some(self.generate_token(&input))
    }
}
