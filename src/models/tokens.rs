//! A batch of token ids on the host.

use std::ops::Range;

use crate::error::{Result, ensure};

const NAME: &str = "Tokens";

/// Sequences of any lengths, end to end. A model gives one row of output for each token, in this order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Tokens {
    pub(super) ids: Vec<u32>,
    pub(super) types: Option<Vec<u32>>,
    lengths: Vec<usize>,
}

impl Tokens {
    /// Each of `sequences` starts at the first position.
    pub fn new<S: AsRef<[u32]>>(sequences: impl IntoIterator<Item = S>) -> Self {
        let mut ids = Vec::new();
        let mut lengths = Vec::new();
        for sequence in sequences {
            ids.extend_from_slice(sequence.as_ref());
            lengths.push(sequence.as_ref().len());
        }
        Self { ids, types: None, lengths }
    }

    /// From rows of `width` ids with padding on either side. As in an attention mask, zero in `mask` marks padding.
    ///
    /// Padding is dropped, so it takes no position, no time and no row of output.
    pub fn padded(ids: &[u32], mask: &[u32], width: usize) -> Result<Self> {
        let fits = width > 0 && ids.len().is_multiple_of(width) && mask.len() == ids.len();
        ensure!(fits, Shape, NAME, "{} ids and a mask of {} are not equal rows of {width}", ids.len(), mask.len());
        let real = |(ids, mask): (&[u32], &[u32])| {
            ids.iter().zip(mask).filter(|each| *each.1 != 0).map(|each| *each.0).collect::<Vec<_>>()
        };
        Ok(Self::new(ids.chunks(width).zip(mask.chunks(width)).map(real)))
    }

    /// The segment of each token, for a model with token types. Default: all zero.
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

    /// All ids.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Each sequence's rows.
    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        self.lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end))
    }
}
