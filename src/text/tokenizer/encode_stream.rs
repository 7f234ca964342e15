//! Encodes a text of any length in bounded memory. The `tokenizers` crate needs over 100 times the size of a text.

use std::fmt;

use super::Tokenizer;
use super::word_encoder::WordEncoder;
use super::word_stream::{Symbol, WordStream};
use crate::error::Result;

const CHUNK_BYTES: usize = 1 << 16;

/// Takes a text in pieces that may end anywhere, and gives the tokens of the whole, with nothing put around them.
pub struct EncodeStream<'a> {
    words: WordStream<'a>,
    encoder: WordEncoder<'a>,
}

impl<'a> EncodeStream<'a> {
    /// A stream at the start of a text.
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { words: WordStream::new(&tokenizer.inner), encoder: WordEncoder::new(tokenizer.inner.get_model()) }
    }

    /// Returns the tokens that no later text can change.
    pub fn push(&mut self, mut text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        while !text.is_empty() {
            let end = (CHUNK_BYTES..text.len()).find(|&end| text.is_char_boundary(end)).unwrap_or(text.len());
            let symbols = self.words.push(&text[..end])?;
            self.encode(symbols, &mut ids)?;
            self.encoder.encode_start_of_word(&mut ids)?;
            text = &text[end..];
        }
        Ok(ids)
    }

    /// Returns the remaining tokens.
    pub fn finish(mut self) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.encode(self.words.finish()?, &mut ids)?;
        self.encoder.finish_word(&mut ids)?;
        Ok(ids)
    }

    fn encode(&mut self, symbols: Vec<Symbol>, ids: &mut Vec<u32>) -> Result<()> {
        for symbol in symbols {
            match symbol {
                Symbol::Character(character) => self.encoder.push(character),
                Symbol::WordStart => self.encoder.finish_word(ids)?,
                Symbol::AddedToken(id) => {
                    self.encoder.finish_word(ids)?;
                    ids.push(id);
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for EncodeStream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EncodeStream").finish_non_exhaustive()
    }
}
