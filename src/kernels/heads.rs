//! Attention heads that lie among others, as the queries, keys and values do in the output of a fused projection.

use crate::error::{Result, ensure};
use crate::tensor::{DType, Shape, Tensor};

/// Some of a token's heads. Those form equal blocks, and the same run of heads is selected from each.
///
/// In `q q k v q q k v` there are two blocks of four heads. The keys are one head of each, from the third on.
#[derive(Clone, Copy, Debug)]
pub struct HeadSelection {
    pub blocks: usize,
    /// All heads of one block, selected or not.
    pub block_heads: usize,
    /// Where the run starts in its block.
    pub first: usize,
    /// The run's length.
    pub count: usize,
}

impl HeadSelection {
    /// Every head of a tensor that is `[tokens.., heads, head_dim]`.
    pub fn all_of(tensor: &Tensor) -> Self {
        let heads = tensor.shape().leading().last().copied().unwrap_or(1);
        Self { blocks: 1, block_heads: heads, first: 0, count: heads }
    }

    pub fn selected_heads(self) -> usize {
        self.blocks * self.count
    }

    /// All heads of a token, selected or not.
    pub fn token_heads(self) -> usize {
        self.blocks * self.block_heads
    }

    /// Where the `head`th selected head lies among all of a token's.
    pub fn index_in_token(self, head: usize) -> usize {
        head / self.count * self.block_heads + self.first + head % self.count
    }
}

/// The selected heads of a tensor, which a kernel reads where they lie.
#[derive(Clone, Debug)]
pub struct Heads {
    /// `[tokens.., token_heads, head_dim]`
    pub tensor: Tensor,
    pub selection: HeadSelection,
    shape: Shape,
}

crate::impl_visit_tensors!(Heads { tensor, selection: _, shape: _ });

impl Heads {
    pub fn select(tensor: &Tensor, selection: HeadSelection) -> Result<Self> {
        let shape = tensor.shape().with(tensor.shape().len() - 2, selection.selected_heads())?;
        Ok(Self { tensor: tensor.clone(), selection, shape })
    }

    /// `[tokens.., selected_heads, head_dim]`
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    /// As [`Tensor::check`]: the selected heads must have this `shape`, and the dtype and the device of `like`.
    pub fn check(&self, operation: &str, name: &str, like: &Tensor, shape: &[usize]) -> Result<()> {
        ensure!(self.shape[..] == *shape, Shape, operation, "{name} has shape {}; expected {shape:?}", self.shape);
        self.tensor.check(operation, name, like.device(), self.tensor.shape(), like.dtype())
    }
}

impl From<Tensor> for Heads {
    fn from(tensor: Tensor) -> Self {
        Self { selection: HeadSelection::all_of(&tensor), shape: *tensor.shape(), tensor }
    }
}
