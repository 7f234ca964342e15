//! Splitting the output of a fused QKV projection into queries, keys and values, and joining their gradients.

use crate::error::Result;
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

    /// Splits `mixed`, which is `[tokens.., features]`, into tensors of `[tokens.., heads, head_dim]`.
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
