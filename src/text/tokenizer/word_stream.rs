//! Finds added tokens, normalises and pre-tokenises a text of any length, a chunk at a time.
//!
//! These steps treat the two ends of their input specially: they may prepend a space, or miss an added token that is
//! cut in half. So consecutive chunks overlap, and the output moves from one to the next where both agree.

use tokenizers::{OffsetReferential, OffsetType, PreTokenizer, Tokenizer};

use super::guarded;
use crate::error::{Result, ensure};
use crate::text::TOKENIZER;

/// How far the effect of a chunk's end is taken to reach, apart from added tokens and whitespace.
const MIN_MARGIN_BYTES: usize = 1024;
/// How many consecutive characters are tried as the next chunk's start. A rule such as "digits in threes" agrees only
/// at some.
const START_CANDIDATES: usize = 12;
/// The limit on text that cannot be cut, such as one run of whitespace. It takes about 100 times its size in memory.
const MAX_UNCUT_MEBIBYTES: usize = 1;

/// A unit of pre-tokenised text. The tokenizer's model encodes each word by itself.
#[derive(Clone, Copy, PartialEq)]
pub enum Symbol {
    AddedToken(u32),
    WordStart,
    Character(char),
}

pub struct WordStream<'a> {
    tokenizer: &'a Tokenizer,
    margin_bytes: usize,
    /// The current chunk.
    text: String,
    /// The chunk's first symbols, which the chunk before has already covered.
    overlap: Vec<Symbol>,
    /// The chunk is cut once it is this long. That doubles whenever no cut is found.
    next_cut_bytes: usize,
}

/// Where the output moves on to the next chunk.
struct Cut {
    /// The offset in the current chunk's text at which the next one starts.
    next_start: usize,
    next_overlap: Vec<Symbol>,
    /// How many of the current chunk's last symbols are left to the next one.
    unsettled: usize,
}

impl<'a> WordStream<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        let longest_added = tokenizer.get_added_vocabulary().get_vocab().keys().map(String::len).max().unwrap_or(0);
        // A normaliser can make an added token out of longer characters.
        let margin_bytes = MIN_MARGIN_BYTES.max(char::MAX.len_utf8() * longest_added);
        Self { tokenizer, margin_bytes, text: String::new(), overlap: Vec::new(), next_cut_bytes: 0 }
    }

    /// Takes more text, and returns the symbols that no later text can change.
    pub fn push(&mut self, text: &str) -> Result<Vec<Symbol>> {
        self.text += text;
        if self.text.len() < self.next_cut_bytes {
            return Ok(Vec::new());
        }
        if let Some(symbols) = self.cut_chunk()? {
            self.next_cut_bytes = 0;
            return Ok(symbols);
        }
        let max_bytes = MAX_UNCUT_MEBIBYTES << 20;
        ensure!(
            self.text.len() <= max_bytes,
            File,
            TOKENIZER,
            "a stretch of it that must be tokenised at once, such as a run of whitespace, is longer than the limit of \
             {MAX_UNCUT_MEBIBYTES} MiB"
        );
        self.next_cut_bytes = (2 * self.text.len()).min(max_bytes);
        Ok(Vec::new())
    }

    /// Returns the remaining symbols.
    pub fn finish(&self) -> Result<Vec<Symbol>> {
        Ok(self.chunk_symbols()?.split_off(self.overlap.len()))
    }

    /// Starts the next chunk and returns the new symbols of this one, unless there is no place to cut.
    fn cut_chunk(&mut self) -> Result<Option<Vec<Symbol>>> {
        // How a run of whitespace is split, and whether an added token swallows it, depends on what comes after it.
        let settled_text = self.text[..self.margin_before(self.text.len())].trim_end();
        let settled_end = settled_text.len();
        let latest_start = self.margin_before(settled_end);
        if latest_start == 0 {
            return Ok(None);
        }

        let mut symbols = self.chunk_symbols()?;
        // An added token before a run of whitespace may swallow it too, so no chunk starts inside of one.
        let before_start = self.text[..latest_start].trim_end();
        for (next_start, _) in before_start.char_indices().rev().take(START_CANDIDATES) {
            if let Some(cut) = self.try_cut(&symbols, next_start, settled_end)? {
                symbols.truncate(symbols.len() - cut.unsettled);
                symbols.drain(..self.overlap.len());
                self.text.drain(..cut.next_start);
                self.overlap = cut.next_overlap;
                return Ok(Some(symbols));
            }
        }
        Ok(None)
    }

    /// Checks that a chunk from `next_start` on comes to agree with `symbols`, before the text at `settled_end`.
    fn try_cut(&self, symbols: &[Symbol], next_start: usize, settled_end: usize) -> Result<Option<Cut>> {
        let mut tail = self.symbols_of(&self.text[next_start..])?;
        let shorter_tail = self.symbols_of(&self.text[next_start..settled_end])?;
        let settled = tail.iter().zip(&shorter_tail).take_while(|(a, b)| a == b).count();
        let unsettled = tail.len() - settled;

        let new_symbols = &symbols[self.overlap.len()..];
        let agreeing = tail.iter().rev().zip(new_symbols.iter().rev()).take_while(|(a, b)| a == b).count();
        if agreeing <= unsettled {
            return Ok(None);
        }
        tail.truncate(settled);
        Ok(Some(Cut { next_start, next_overlap: tail, unsettled }))
    }

    /// The offset of the character that is a margin before `offset`, or zero.
    fn margin_before(&self, offset: usize) -> usize {
        (0..=offset.saturating_sub(self.margin_bytes)).rfind(|&start| self.text.is_char_boundary(start)).unwrap_or(0)
    }

    fn chunk_symbols(&self) -> Result<Vec<Symbol>> {
        let symbols = self.symbols_of(&self.text)?;
        ensure!(
            symbols.starts_with(&self.overlap),
            File,
            TOKENIZER,
            "a pattern in tokenizer.json looks further ahead than the limit of {} bytes",
            self.margin_bytes
        );
        Ok(symbols)
    }

    fn symbols_of(&self, text: &str) -> Result<Vec<Symbol>> {
        guarded(|| {
            let tokenizer = self.tokenizer;
            let mut words = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
            if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut words)?;
            }
            let mut symbols = Vec::with_capacity(text.len());
            for (word, _, added_tokens) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
                match added_tokens {
                    Some(tokens) => symbols.extend(tokens.iter().map(|token| Symbol::AddedToken(token.id))),
                    None => {
                        symbols.push(Symbol::WordStart);
                        symbols.extend(word.chars().map(Symbol::Character));
                    }
                }
            }
            Ok(symbols)
        })
    }
}
