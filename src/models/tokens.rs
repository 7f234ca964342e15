//! A batch of token ids on the host.

use std::ops::Range;

use crate::error::{Result, ensure};

const NAME: &str = "Tokens";

/// A batch of token sequences of any lengths, packed end to end. A model returns one row for each token, in this order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Tokens {
    pub(super) ids: Vec<u32>,
    /// The token type of each token.
    pub(super) types: Option<Vec<u32>>,
    /// The label of each token. `None` is the ids.
    pub(super) labels: Option<Vec<i32>>,
    /// Whether each token counts in the loss. `None` is all.
    loss_mask: Option<Vec<bool>>,
    lengths: Vec<usize>,
}

impl Tokens {
    /// The label of a token that does not count in the loss, as in `transformers`.
    pub const IGNORED_LABEL: i32 = -100;

    /// Packs `sequences` of token ids. Each one starts at the model's first position.
    pub fn new<S: AsRef<[u32]>>(sequences: impl IntoIterator<Item = S>) -> Self {
        let mut ids = Vec::new();
        let mut lengths = Vec::new();
        for sequence in sequences {
            ids.extend_from_slice(sequence.as_ref());
            lengths.push(sequence.as_ref().len());
        }
        Self { ids, types: None, labels: None, loss_mask: None, lengths }
    }

    /// Packs rows of `width` ids that are padded on the left or the right. As in the `attention_mask` of
    /// `transformers`, a zero in `mask` marks padding.
    ///
    /// Padding is dropped, so it takes no position, no time and no row of output.
    pub fn padded(ids: &[u32], mask: &[u32], width: usize) -> Result<Self> {
        let is_rectangular = width > 0 && ids.len().is_multiple_of(width) && mask.len() == ids.len();
        ensure!(
            is_rectangular,
            Shape,
            NAME,
            "{} ids and a mask of {} are not equal rows of {width}",
            ids.len(),
            mask.len()
        );
        let without_padding = |(ids, mask): (&[u32], &[u32])| {
            ids.iter().zip(mask).filter(|&(_, &mask)| mask != 0).map(|(&id, _)| id).collect::<Vec<_>>()
        };
        Ok(Self::new(ids.chunks(width).zip(mask.chunks(width)).map(without_padding)))
    }

    /// Sets each token's type (`token_type_ids`), for a model that has such embeddings. Default: all zero.
    pub fn types(self, types: &[u32]) -> Result<Self> {
        Ok(Self { types: Some(self.one_for_each_token("types", types)?), ..self })
    }

    /// Sets what the loss expects at each token's place: an id, or [`Self::IGNORED_LABEL`]. Default: the ids.
    ///
    /// As in `transformers`, labels line up with the ids and are not shifted. So each is predicted from the tokens
    /// before it, and the first of a sequence is never used.
    pub fn labels(self, labels: &[i32]) -> Result<Self> {
        Ok(Self { labels: Some(self.one_for_each_token("labels", labels)?), ..self })
    }

    /// Sets which tokens the loss counts, such as only those of a completion. The others are still read. Default: all.
    pub fn loss_mask(self, mask: &[bool]) -> Result<Self> {
        Ok(Self { loss_mask: Some(self.one_for_each_token("entries of the loss mask", mask)?), ..self })
    }

    fn one_for_each_token<T: Clone>(&self, what: &str, values: &[T]) -> Result<Vec<T>> {
        let token_count = self.ids.len();
        ensure!(values.len() == token_count, Shape, NAME, "there are {} {what} for {token_count} tokens", values.len());
        Ok(values.to_vec())
    }

    /// How many tokens the loss counts: all but the first of each sequence, unless labels or a mask leave some out.
    pub fn predicted_count(&self) -> usize {
        self.targets().into_iter().filter(|&target| target != Self::IGNORED_LABEL).count()
    }

    /// For each token, the label of the next one in its sequence.
    pub(super) fn targets(&self) -> Vec<i32> {
        let mut targets = vec![Self::IGNORED_LABEL; self.ids.len()];
        for token in self.rows().flat_map(|rows| rows.skip(1)) {
            if self.loss_mask.as_ref().is_none_or(|mask| mask[token]) {
                targets[token - 1] = self.labels.as_ref().map_or(self.ids[token] as i32, |labels| labels[token]);
            }
        }
        targets
    }

    /// The ids of all sequences, end to end.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// For each sequence, the range of its tokens in [`Self::ids`], which is also that of its rows in a model's output.
    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        self.lengths.iter().scan(0, |end, length| {
            let start = *end;
            *end += length;
            Some(start..*end)
        })
    }
}
