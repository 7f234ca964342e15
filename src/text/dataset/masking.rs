//! Turns a record into tokens, and decides which of them the loss counts.

use serde_json::Map;

use super::record::{ChatRecord, Record};
use crate::error::{Result, error};
use crate::models::Example;
use crate::text::chat_template::{Chat, Ending, Renderer, TurnFinder};
use crate::text::tokenizer::SpannedToken;
use crate::text::{TOKENIZER, Tokenizer};

pub struct Encoded {
    pub example: Example,
    pub was_cut: bool,
}

/// It has a [`Renderer`], and so needs that one's stack.
pub struct RecordEncoder<'a> {
    tokenizer: &'a Tokenizer,
    /// A model without a chat template can still learn texts.
    renderer: Result<Renderer<'a>>,
    sequence_length: usize,
}

impl<'a> RecordEncoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, sequence_length: usize) -> Self {
        Self { tokenizer, renderer: tokenizer.renderer(), sequence_length }
    }

    pub fn encode(&mut self, record: Record) -> Result<Encoded> {
        match record {
            Record::Text(text) => self.encode_text(&text, |_| true),
            Record::Completion { prompt, completion } => {
                let completion_span = prompt.len()..prompt.len() + completion.len();
                self.encode_text(&(prompt + &completion), |token| token.covers_part_of(&completion_span))
            }
            Record::Chat(record) => self.encode_chat(&record),
        }
    }

    /// `counts` picks tokens for the loss. The end-of-text token, which follows unless it is there, always counts.
    fn encode_text(&self, text: &str, counts: impl Fn(&SpannedToken) -> bool) -> Result<Encoded> {
        let end_of_text = self.tokenizer.end_of_text()?;
        let add_special_tokens = true;
        let tokens = self.tokenizer.first_tokens(text, add_special_tokens, self.tokens_to_read())?;
        let mut ids: Vec<_> = tokens.iter().map(|token| token.id).collect();
        let mut loss_mask: Vec<_> = tokens.iter().map(counts).collect();
        // The first token is a beginning of text, even where that has the same id as the end.
        if ids.len() > 1 && ids.last() == Some(&end_of_text) {
            ids.pop();
            loss_mask.pop();
        }
        ids.push(end_of_text);
        loss_mask.push(true);
        self.cut(ids, loss_mask)
    }

    fn encode_chat(&mut self, record: &ChatRecord) -> Result<Encoded> {
        let ChatRecord { messages, completion_start, tools, variables } = record;
        let parts = messages.iter().chain([variables]).flat_map(Map::values).chain(tools);
        self.tokenizer.refuse_control_tokens(parts)?;
        let chat = Chat::new(messages, tools, variables);
        let tokens_to_read = self.tokens_to_read();
        let renderer = self.renderer.as_mut().map_err(|cause| cause.clone())?;
        let whole = renderer.render(&chat, Ending::Nothing)?;
        // The template writes the special tokens itself.
        let add_special_tokens = false;
        let tokens = self.tokenizer.first_tokens(&whole.text, add_special_tokens, tokens_to_read)?;

        let loss_mask = if let Some(index) = *completion_start {
            let completion = TurnFinder::new(renderer, &chat, &whole).start(index)?..whole.text.len();
            tokens.iter().map(|token| token.covers_part_of(&completion)).collect()
        } else if renderer.has_generation_blocks(&chat)? {
            let blocks = whole.generation_spans().ok_or_else(|| {
                error!(File, TOKENIZER, "the chat template has a generation block inside a macro or another block")
            })?;
            tokens.iter().map(|token| blocks.iter().any(|block| token.span_overlaps(block))).collect()
        } else {
            let kept_bytes = tokens.iter().filter_map(|token| Some(token.span.as_ref()?.end)).max().unwrap_or(0);
            let turns = TurnFinder::new(renderer, &chat, &whole).turns_before(kept_bytes)?;
            tokens.iter().map(|token| turns.iter().any(|turn| token.covers_part_of(turn))).collect()
        };
        self.cut(tokens.iter().map(|token| token.id).collect(), loss_mask)
    }

    /// One token past the sequence length shows that an example is too long.
    fn tokens_to_read(&self) -> usize {
        self.sequence_length.saturating_add(1)
    }

    fn cut(&self, mut ids: Vec<u32>, mut loss_mask: Vec<bool>) -> Result<Encoded> {
        let was_cut = ids.len() > self.sequence_length;
        ids.truncate(self.sequence_length);
        loss_mask.truncate(self.sequence_length);
        Ok(Encoded { example: Example::with_loss_mask(ids, loss_mask)?, was_cut })
    }
}
