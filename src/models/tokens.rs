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
    lengths: Vec<usize>,
}

impl Tokens {
    /// Packs `sequences` of token ids. Each one starts at the model's first position.
    pub fn new<S: AsRef<[u32]>>(sequences: impl IntoIterator<Item = S>) -> Self {
        let mut ids = Vec::new();
        let mut lengths = Vec::new();
        for sequence in sequences {
            ids.extend_from_slice(sequence.as_ref());
            lengths.push(sequence.as_ref().len());
        }
        Self { ids, types: None, lengths }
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
        ensure!(
            types.len() == self.ids.len(),
            Shape,
            NAME,
            "there are {} types for {} tokens",
            types.len(),
            self.ids.len()
        );
        Ok(Self { types: Some(types.to_vec()), ..self })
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
