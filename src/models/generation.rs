//! Inference with a KV cache, and generation of one token at a time.

use super::model::NAME;
use super::{Engine, Event, Model, Request, Sampling, Tokens};
use crate::autograd::Tape;
use crate::error::{Result, ensure};
use crate::modules::{AttentionInputs, KvCache};
use crate::tensor::Tensor;
use crate::train::Context;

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
    /// It has one request, without stop tokens, or none once the generation has ended.
    engine: Option<Engine<'a>>,
    stop_tokens: Vec<u32>,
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
        self.head()?;
        let mut positions = Vec::new();
        let mut token_counts = Vec::new();
        let mut longest_sequence = cx.batch().longest_sequence.unwrap_or(0);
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
            let tape = Tape::new(cx);
            let mut hidden_states = self.forward_packed(&tape, embedding_ids, attention_inputs)?;
            if needs_last_rows {
                let last_rows: Vec<_> = tokens.rows().map(|rows| rows.end as i32 - 1).collect();
                let last_rows = Tensor::from_slice(cx.device(), &[last_rows.len()], &last_rows)?;
                hidden_states = hidden_states.gather_rows(&last_rows)?;
            }
            Ok(self.logits(&tape, &hidden_states)?.value().clone())
        };

        // A graph has RoPE's frequencies built in, so it cannot be replayed once they change with the length.
        if self.architecture.rope_switch_length().is_some_and(|length| longest_sequence > length) {
            return cache.extend(cx, &token_counts, |cx, inputs| forward(cx, inputs, &embedding_ids));
        }
        cache.extend_with_graph(cx, &token_counts, self, &embedding_ids, forward)
    }

    /// Returns an iterator over the tokens that continue `prompt`, with a KV cache of its own.
    ///
    /// To generate several sequences in one batch, use an [`Engine`].
    pub fn generate(&self, cx: &Context, prompt: &[u32], sampling: Sampling) -> Result<Generation<'_>> {
        // No other request waits for a token, so the prompt runs in one pass.
        let mut engine = Engine::new(self, cx, self.cache()?)?.max_prefill_tokens(usize::MAX)?;
        engine.add_with_any_ids(Request::new(prompt).sampling(sampling).stop_tokens(&[]))?;
        Ok(Generation { engine: Some(engine), stop_tokens: self.stop_tokens().to_vec() })
    }
}

impl Generation<'_> {
    /// Sets the tokens that end the generation. Such a token is still yielded. Default: [`Model::stop_tokens`].
    pub fn stop_tokens(self, tokens: &[u32]) -> Self {
        Self { stop_tokens: tokens.to_vec(), ..self }
    }

    /// Whether a GPU replays the decoding steps as CUDA graphs. See [`KvCache::with_graphs`]. Default: no.
    pub fn with_graphs(self, graphs: bool) -> Self {
        Self { engine: self.engine.map(|engine| engine.with_graphs(graphs)), ..self }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        let engine = self.engine.as_mut()?;
        // Each step reads all that is new, so it gives a token.
        let token = match engine.step().map(|events| events.into_iter().next()) {
            Ok(Some(Event::Token { token, .. })) => Ok(token),
            Ok(Some(Event::Failed { error, .. })) | Err(error) => Err(error),
            Ok(Some(Event::Finished { .. }) | None) => return None,
        };
        if !token.as_ref().is_ok_and(|token| !self.stop_tokens.contains(token)) {
            self.engine = None;
        }
        Some(token)
    }
}
