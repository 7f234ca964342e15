//! Runs a tokenizer's model on words of any length. Without a pre-tokenizer, a whole text is one word.

use tokenizers::{Model, ModelWrapper};

use super::guarded;
use super::viterbi::Viterbi;
use crate::error::{Result, ensure};
use crate::text::TOKENIZER;

/// The start of a word is encoded ahead of its end once it is this long.
const LONG_WORD_BYTES: usize = 1 << 14;
/// The limit on a part of a word whose tokens all depend on where it ends.
const MAX_UNCUT_MEBIBYTES: usize = 4;
/// Finding a cut takes time in the square of a token's length, so BPE with longer tokens gets none.
const MAX_BPE_TOKEN_CHARS: usize = 1024;
/// How many characters are tried as a cut, beyond the length of the longest token.
const SPARE_CUT_CANDIDATES: usize = 64;

pub struct WordEncoder<'a> {
    model: &'a ModelWrapper,
    /// What has arrived of the current word, and has no tokens yet.
    word: String,
    /// The word is cut once it is this long. That doubles whenever little can be cut off.
    next_cut_bytes: usize,
    /// The length of the vocabulary's longest token, once a long word has needed it.
    max_token_chars: Option<usize>,
    /// The search through the current word, if Unigram has encoded its start.
    viterbi: Option<Viterbi<'a>>,
}

impl<'a> WordEncoder<'a> {
    pub fn new(model: &'a ModelWrapper) -> Self {
        Self { model, word: String::new(), next_cut_bytes: LONG_WORD_BYTES, max_token_chars: None, viterbi: None }
    }

    pub fn push(&mut self, character: char) {
        self.word.push(character);
    }

    /// Appends the current word's remaining tokens to `ids`.
    pub fn finish_word(&mut self, ids: &mut Vec<u32>) -> Result<()> {
        if let Some(viterbi) = self.viterbi.take() {
            viterbi.finish(&self.word, ids)?;
        } else if !self.word.is_empty() {
            ids.extend(encode_word(self.model, &self.word)?);
        }
        self.word.clear();
        self.next_cut_bytes = LONG_WORD_BYTES;
        Ok(())
    }

    /// If the current word is long, appends those of its tokens to `ids` that its end cannot change.
    pub fn encode_start_of_word(&mut self, ids: &mut Vec<u32>) -> Result<()> {
        if self.word.len() < self.next_cut_bytes {
            return Ok(());
        }
        let longest_token = || self.model.get_vocab().keys().map(|token| token.chars().count()).max().unwrap_or(1);
        let max_token_chars = *self.max_token_chars.get_or_insert_with(longest_token);
        match self.model {
            ModelWrapper::BPE(bpe) => {
                // With such a prefix, the rest of a word is not encoded as a word of its own would be.
                let marks_continuations = bpe.continuing_subword_prefix.as_ref().is_some_and(|mark| !mark.is_empty());
                if !marks_continuations && max_token_chars <= MAX_BPE_TOKEN_CHARS {
                    self.cut_for_bpe(max_token_chars, ids)?;
                }
            }
            ModelWrapper::Unigram(unigram) => {
                let viterbi = self.viterbi.get_or_insert_with(|| Viterbi::new(self.model, unigram, max_token_chars));
                let encoded_bytes = viterbi.advance(&self.word, ids)?;
                self.word.drain(..encoded_bytes);
            }
            // These make one unknown token of any word past some length.
            ModelWrapper::WordPiece(word_piece) => self.drop_characters_past(word_piece.max_input_chars_per_word),
            ModelWrapper::WordLevel(_) => self.drop_characters_past(max_token_chars),
        }

        let max_bytes = MAX_UNCUT_MEBIBYTES << 20;
        ensure!(
            self.word.len() <= max_bytes,
            File,
            TOKENIZER,
            "a word that must be tokenised at once is longer than the limit of {MAX_UNCUT_MEBIBYTES} MiB"
        );
        self.next_cut_bytes = (2 * self.word.len()).clamp(LONG_WORD_BYTES, max_bytes);
        Ok(())
    }

    /// Shortens the word, but leaves it longer than `max_chars`.
    fn drop_characters_past(&mut self, max_chars: usize) {
        if let Some((end, _)) = self.word.char_indices().skip(1).nth(max_chars) {
            self.word.truncate(end);
        }
    }

    /// Encodes the word up to a boundary between tokens that no later character can move.
    ///
    /// Two facts about BPE make this exact. Either side of a boundary, encoded alone, gives the tokens that it has in
    /// the whole. And two encodings can be joined if the two tokens that meet stay apart when encoded as a pair. The
    /// whole word has a boundary among the last `max_token_chars` characters here, so a cut is safe if the token after
    /// it is the same for each of those ends.
    fn cut_for_bpe(&mut self, max_token_chars: usize, ids: &mut Vec<u32>) -> Result<()> {
        let word = &self.word;
        let offsets_from_end = || word.char_indices().rev().map(|(offset, _)| offset);
        let word_ids = encode_word(self.model, word)?;
        let cuts = offsets_from_end().skip(4 * max_token_chars).take(max_token_chars + SPARE_CUT_CANDIDATES);
        'cuts: for cut in cuts {
            let rest_ids = encode_word(self.model, &word[cut..])?;
            let Some(start_ids) = word_ids.strip_suffix(&rest_ids[..]) else { continue };
            // Characters that the vocabulary lacks may give no tokens at all, and then prove nothing.
            if rest_ids.len() < 2 {
                continue;
            }
            for end in offsets_from_end().take(max_token_chars) {
                if encode_word(self.model, &word[cut..end])?.first() != rest_ids.first() {
                    continue 'cuts;
                }
            }
            ids.extend(start_ids);
            self.word.drain(..cut);
            break;
        }
        Ok(())
    }
}

pub fn encode_word(model: &ModelWrapper, word: &str) -> Result<Vec<u32>> {
    guarded(|| Ok(model.tokenize(word)?.iter().map(|token| token.id).collect()))
}
