//! The layouts of activations, and which token of the global batch each row holds.

use crate::error::{Result, ensure};
use crate::tensor::Shape;

/// The order of an activation's leading axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// `[sequence, batch, ..]`, Transformer Engine's `sbhd`.
    #[default]
    SequenceFirst,
    /// `[batch, sequence, ..]`, or `bshd`.
    BatchFirst,
    /// `[tokens, ..]` with documents end to end, or `thd`.
    Packed,
}

impl Layout {
    /// The axis that sequence parallelism shards.
    pub fn sequence_axis(self) -> usize {
        usize::from(self == Self::BatchFirst)
    }

    /// How many axes come before the features.
    pub(crate) fn token_axes(self) -> usize {
        if self == Self::Packed { 1 } else { 2 }
    }

    /// The sequence length of `shape`, whose last axis holds features.
    pub(crate) fn sequence_length(self, operation: &str, shape: &Shape) -> Result<usize> {
        let axis = self.sequence_axis();
        ensure!(
            axis + 1 < shape.len(),
            Shape,
            operation,
            "the shape {shape} has no sequence on axis {axis} before its features"
        );
        Ok(shape[axis])
    }
}

/// The rows of a tensor seen as `[outer, length, inner]`, and where they start in the global batch.
#[derive(Clone, Copy, Debug)]
pub struct Tokens {
    /// The size of the sequence axis on this rank.
    pub length: usize,
    /// The rows from one position of a sample to the next: the batch size in `sbhd`, and otherwise one.
    pub inner: usize,
    pub first_position: usize,
    pub first_sample: usize,
}

/// Where one token lies in the global batch.
pub struct TokenIndex {
    pub sample: usize,
    pub position: usize,
}

impl Tokens {
    /// A tensor with too few axes for `layout` is one sample.
    pub fn new(layout: Layout, shape: &Shape, first_position: usize, first_sample: usize) -> Self {
        let leading = shape.leading();
        let axis = layout.sequence_axis();
        match leading.get(axis) {
            Some(&length) => Self { length, inner: leading[axis + 1..].iter().product(), first_position, first_sample },
            None => Self { length: shape.rows(), inner: 1, first_position, first_sample },
        }
    }

    /// The global sample and position of `row`.
    pub fn locate(self, row: usize) -> TokenIndex {
        let outer_index = row / self.inner / self.length;
        let position = row / self.inner % self.length;
        let sample = outer_index * self.inner + row % self.inner;
        TokenIndex { sample: self.first_sample.wrapping_add(sample), position: self.first_position + position }
    }
}
