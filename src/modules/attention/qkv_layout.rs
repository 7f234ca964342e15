//! Where the queries, keys and values lie in the output of a fused QKV projection.

use std::ops::Range;

use crate::error::Result;
use crate::kernels::heads::{HeadSelection, Heads};
use crate::ops;
use crate::tensor::Tensor;

/// The order of the heads along the last axis of a projection's output, on this rank.
///
/// The projection produces one or more of query, key and value. Its output is a number of equal blocks, and each block
/// holds some heads of each of those in turn. With four query heads and two key/value heads:
///
/// ```text
/// not interleaved: q q q q k k v v      blocks = 1, heads_per_block = [4, 2, 2]
/// interleaved:     q q k v q q k v      blocks = 2, heads_per_block = [2, 1, 1]
/// ```
#[derive(Clone, Debug)]
pub(super) struct QkvLayout {
    pub blocks: usize,
    pub heads_per_block: Vec<usize>,
    pub head_dim: usize,
}

impl QkvLayout {
    /// How many of query, key and value the projection produces.
    pub fn tensor_count(&self) -> usize {
        self.heads_per_block.len()
    }

    /// The heads of `tensors`, which counts through those that the projection produces.
    pub fn selection(&self, tensors: Range<usize>) -> HeadSelection {
        HeadSelection {
            blocks: self.blocks,
            block_heads: self.heads_per_block.iter().sum(),
            first: self.heads_per_block[..tensors.start].iter().sum(),
            count: self.heads_per_block[tensors].iter().sum(),
        }
    }

    /// Reshapes `mixed` from `[tokens.., features]` to `[tokens.., heads, head_dim]`.
    pub fn by_heads(&self, mixed: Tensor) -> Result<Tensor> {
        let heads = mixed.shape().columns() / self.head_dim;
        mixed.reshape(&[mixed.shape().leading(), &[heads, self.head_dim]].concat())
    }

    /// The inverse of [`Self::by_heads`].
    pub fn by_features(&self, by_heads: Tensor) -> Result<Tensor> {
        let (token_shape, head_shape) = by_heads.shape().split_at(by_heads.shape().len() - 2);
        by_heads.reshape(&[token_shape, &[head_shape.iter().product()]].concat())
    }

    /// What the projection produces, without a copy.
    pub fn select(&self, by_heads: &Tensor) -> Result<Vec<Heads>> {
        (0..self.tensor_count()).map(|index| Heads::select(by_heads, self.selection(index..index + 1))).collect()
    }

    /// Copies `mixed`, which is `[tokens.., features]`, into tensors of `[tokens.., heads, head_dim]`.
    pub fn split(&self, mixed: &Tensor) -> Result<Vec<Tensor>> {
        let token_shape = mixed.shape().leading();
        let rows = mixed.shape().rows() * self.blocks;
        let by_block = mixed.reshape(&[rows, self.heads_per_block.iter().sum(), self.head_dim])?;

        let mut tensors = ops::split(&by_block, 1, &self.heads_per_block)?;
        for (tensor, heads) in tensors.iter_mut().zip(&self.heads_per_block) {
            *tensor = tensor.reshape(&[token_shape, &[self.blocks * heads, self.head_dim]].concat())?;
        }
        Ok(tensors)
    }

    /// The inverse of [`Self::split`].
    pub fn join(&self, tensors: &[Tensor]) -> Result<Tensor> {
        let shape = tensors[0].shape();
        let token_shape = &shape[..shape.len() - 2];
        let rows = token_shape.iter().product::<usize>() * self.blocks;

        let mut by_block = Vec::with_capacity(tensors.len());
        for (tensor, heads) in tensors.iter().zip(&self.heads_per_block) {
            by_block.push(tensor.reshape(&[rows, heads * self.head_dim])?);
        }
        let mixed = ops::concatenate(&by_block, 1)?;
        mixed.reshape(&[token_shape, &[self.blocks * mixed.shape().columns()]].concat())
    }
}
