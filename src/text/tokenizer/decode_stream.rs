//! Decodes tokens as they are generated.
//!
//! The stream of the `tokenizers` crate fails when a token changes text that it has already given out, as one stray
//! byte does to the byte tokens before it. This one holds text back until no later token can change it.

use std::mem;

use super::Tokenizer;
use crate::error::Result;

/// How many characters can follow the space that `clean_up_tokenization_spaces` removes, as in ` n't`.
const CLEAN_UP_REACH: usize = 3;

/// Gives the text of [`Tokenizer::decode`] in pieces, as tokens are generated.
#[derive(Debug)]
pub struct DecodeStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece. Decoders treat the start of a text differently, so they are decoded again.
    context: Vec<u32>,
    /// The tokens whose text is not settled yet.
    pending: Vec<u32>,
    /// Decoded text from which spaces may yet be removed.
    uncleaned: String,
}

impl<'a> DecodeStream<'a> {
    /// A stream at the start of a text.
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, context: Vec::new(), pending: Vec::new(), uncleaned: String::new() }
    }

    /// Returns the text that `id` settles, which may be none.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let inner = &self.tokenizer.inner;
        let is_decoded = |token: &String| !inner.get_added_vocabulary().is_special_token(token);
        let Some(token) = inner.id_to_token(id).filter(is_decoded) else { return Ok(String::new()) };
        self.pending.push(id);
        // A run of byte tokens is decoded as a whole: if it is not UTF-8, all of it becomes replacement characters.
        if is_byte_token(&token) {
            return Ok(String::new());
        }
        let text = self.pending_text()?;
        let may_be_incomplete = text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER);
        if may_be_incomplete {
            return Ok(String::new());
        }
        self.context = mem::take(&mut self.pending);

        self.uncleaned += &text;
        let ends_near_space = self.uncleaned.chars().rev().take(CLEAN_UP_REACH).any(|character| character == ' ');
        if self.tokenizer.cleans_up_spaces && ends_near_space {
            return Ok(String::new());
        }
        Ok(self.tokenizer.clean_up(mem::take(&mut self.uncleaned)))
    }

    /// Returns the text that was held back.
    pub fn finish(self) -> Result<String> {
        let text = self.pending_text()?;
        Ok(self.tokenizer.clean_up(self.uncleaned + &text))
    }

    fn pending_text(&self) -> Result<String> {
        let before = self.tokenizer.decode_without_clean_up(&self.context)?;
        let after = self.tokenizer.decode_without_clean_up(&[&self.context[..], &self.pending].concat())?;
        match after.strip_prefix(&before) {
            Some(text) => Ok(text.to_owned()),
            // A decoder's `Replace` can reach across tokens, but what was given out has to stand.
            None => self.tokenizer.decode_without_clean_up(&self.pending),
        }
    }
}

/// Whether `token` is one of SentencePiece's, from `<0x00>` to `<0xFF>`.
fn is_byte_token(token: &str) -> bool {
    token.len() == "<0x00>".len() && token.starts_with("<0x") && token.ends_with('>')
}
