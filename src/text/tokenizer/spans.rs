//! Encodes the start of a text, and keeps which of its bytes each token covers.

use std::ops::Range;

use super::{Tokenizer, guarded};
use crate::error::Result;

/// How far past the last token that is wanted a text is read. The tokens near a cut may differ from the whole text's.
const MARGIN_BYTES: usize = 1 << 14;

/// A token, and where it came from.
pub struct SpannedToken {
    pub id: u32,
    /// Its bytes in the text, or `None` if it was put around the text. Some tokenizers leave out its spaces.
    pub span: Option<Range<usize>>,
}

impl SpannedToken {
    /// Whether it overlaps `range`, as `return_assistant_tokens_mask` of `transformers` decides that.
    pub fn span_overlaps(&self, range: &Range<usize>) -> bool {
        self.span.as_ref().is_some_and(|span| span.start < range.end && range.start < span.end)
    }

    /// Whether it holds any of the text in `range`, even if that is only spaces.
    pub fn covers_part_of(&self, range: &Range<usize>) -> bool {
        let Some(span) = &self.span else { return false };
        // Where spaces are left out, a token that has nothing else is left with an empty span at its end.
        let start = span.start.min(span.end.saturating_sub(1));
        !range.is_empty() && start < range.end && range.start < span.end
    }
}

impl Tokenizer {
    /// The first `count` tokens of `text`. The time and the memory do not depend on how much text comes after them.
    pub(in crate::text) fn first_tokens(
        &self,
        text: &str,
        add_special_tokens: bool,
        count: usize,
    ) -> Result<Vec<SpannedToken>> {
        let mut min_bytes = 2 * MARGIN_BYTES;
        loop {
            let end = (min_bytes..text.len()).find(|&end| text.is_char_boundary(end)).unwrap_or(text.len());
            let encoding = guarded(|| self.inner.encode(&text[..end], add_special_tokens))?;
            let tokens: Vec<_> = (0..encoding.len().min(count))
                .map(|index| {
                    let (start, end) = encoding.get_offsets()[index];
                    let is_from_text = encoding.get_special_tokens_mask()[index] == 0;
                    SpannedToken { id: encoding.get_ids()[index], span: is_from_text.then_some(start..end) }
                })
                .collect();
            let last_span = tokens.last().and_then(|token| token.span.as_ref());
            let is_settled = tokens.len() == count && last_span.is_some_and(|span| span.end + MARGIN_BYTES <= end);
            if is_settled || end == text.len() {
                return Ok(tokens);
            }
            min_bytes = 2 * end;
        }
    }
}
