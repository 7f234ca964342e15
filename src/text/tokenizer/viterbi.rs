//! Unigram's search for the best tokens, on a word that arrives in parts.
//!
//! The `tokenizers` crate cannot be called on each part. Its search sums scores from the start of the word, and the
//! rounding of that sum decides between paths that tie. So this search carries the sum from one part to the next.

use std::collections::BTreeSet;

use tokenizers::models::unigram::Unigram;
use tokenizers::{Model, ModelWrapper};

use super::word_encoder::encode_word;
use crate::error::Result;

/// An unknown character scores this much below the rarest token, as in SentencePiece.
const UNKNOWN_PENALTY: f64 = 10.0;

pub struct Viterbi<'a> {
    model: &'a ModelWrapper,
    /// By token id.
    scores: Vec<f64>,
    unknown_score: f64,
    max_token_chars: usize,
    /// The score of the tokens that have been given out.
    settled_score: f64,
}

/// The last step of the best path to some offset in a word.
#[derive(Clone, Copy)]
struct Step {
    start: usize,
    /// `None` for a character that the vocabulary lacks.
    id: Option<u32>,
    path_score: f64,
}

/// The best steps, by the offset in bytes at which they end.
struct Lattice(Vec<Option<Step>>);

impl Lattice {
    fn step_to(&self, end: usize) -> Step {
        self.0[end].expect("a path leads to every character")
    }

    /// Of two steps that tie, the first stays.
    fn offer(&mut self, end: usize, step: Step) {
        if self.0[end].is_none_or(|best| step.path_score > best.path_score) {
            self.0[end] = Some(step);
        }
    }
}

impl<'a> Viterbi<'a> {
    pub fn new(model: &'a ModelWrapper, unigram: &Unigram, max_token_chars: usize) -> Self {
        let scores = unigram.iter().map(|(_, score)| *score).collect();
        let unknown_score = unigram.min_score - UNKNOWN_PENALTY;
        Self { model, scores, unknown_score, max_token_chars: max_token_chars.max(1), settled_score: 0.0 }
    }

    /// Appends the tokens to `ids` that `word` starts with however it goes on. Returns how many bytes they cover.
    pub fn advance(&mut self, word: &str, ids: &mut Vec<u32>) -> Result<usize> {
        let lattice = self.search(word);
        // The best path through the whole word passes one of these offsets. Follow them all back to where they meet.
        let last_offsets = word.char_indices().rev().take(self.max_token_chars).map(|(offset, _)| offset);
        let mut ends: BTreeSet<_> = last_offsets.chain([word.len()]).collect();
        let mut cut = 0;
        while let Some(end) = ends.pop_last().filter(|&end| end > 0) {
            let step = lattice.step_to(end);
            // Unknown characters in a row make one token, so no cut comes after one.
            if ends.is_empty() && step.id.is_some() {
                cut = end;
                break;
            }
            ends.insert(step.start);
        }
        self.append_path(&word[..cut], &lattice, ids)?;
        self.settled_score = lattice.step_to(cut).path_score;
        Ok(cut)
    }

    /// Appends the tokens of `word`, which is the last part.
    pub fn finish(self, word: &str, ids: &mut Vec<u32>) -> Result<()> {
        self.append_path(word, &self.search(word), ids)
    }

    fn search(&self, word: &str) -> Lattice {
        let mut lattice = Lattice(vec![None; word.len() + 1]);
        lattice.offer(0, Step { start: 0, id: None, path_score: self.settled_score });
        for (start, first_character) in word.char_indices() {
            let score_so_far = lattice.step_to(start).path_score;
            for (offset, character) in word[start..].char_indices().take(self.max_token_chars) {
                let end = start + offset + character.len_utf8();
                let id = self.model.token_to_id(&word[start..end]);
                let score = match id {
                    Some(id) => self.scores[id as usize],
                    None if end == start + first_character.len_utf8() => self.unknown_score,
                    None => continue,
                };
                lattice.offer(end, Step { start, id, path_score: score + score_so_far });
            }
        }
        lattice
    }

    /// Appends the tokens of the best path to the end of `word`.
    fn append_path(&self, word: &str, lattice: &Lattice, ids: &mut Vec<u32>) -> Result<()> {
        let mut reversed_ids = Vec::new();
        let mut end = word.len();
        while end > 0 {
            let Step { mut start, id, .. } = lattice.step_to(end);
            if let Some(id) = id {
                reversed_ids.push(id);
            } else {
                while start > 0 && lattice.step_to(start).id.is_none() {
                    start = lattice.step_to(start).start;
                }
                // The model knows whether these become byte tokens or its unknown token.
                reversed_ids.extend(encode_word(self.model, &word[start..end])?.into_iter().rev());
            }
            end = start;
        }
        ids.extend(reversed_ids.into_iter().rev());
        Ok(())
    }
}
