//! What a context knows about its micro-batch.

use std::ops::Range;

use super::Layout;
use crate::kernels::tokens::{ShardPositions, Tokens};
use crate::tensor::Shape;
use crate::tensor::Tensor;

/// The global description of one micro-batch. The default is sequence-first, with lengths taken from the tensors.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Batch {
    // Each field is described at the method that sets it.
    pub(crate) layout: Layout,
    pub(crate) sequence_length: Option<usize>,
    pub(crate) encoder_length: Option<usize>,
    pub(crate) longest_sequence: Option<usize>,
    pub(crate) first_sample: usize,
    pub(crate) is_slice: bool,
    /// In a packed slice, the tokens of the whole batch that come before it.
    pub(crate) first_token: Option<usize>,
    pub(crate) cu_seqlens: Option<Tensor>,
    pub(crate) key_cu_seqlens: Option<Tensor>,
    pub(crate) positions: Option<Tensor>,
    /// Set where the rows are a selection of tokens and no shard of a sequence, so that dropout need not ask the other
    /// ranks where they start.
    pub(crate) first_position: Option<usize>,
    /// Whether the tokens continue sequences in a model's KV cache, so that causal self-attention must be given it.
    pub(crate) needs_cache: bool,
    /// Set where RoPE is given a ring's shard, and not the whole sequence.
    pub(crate) ring_shard: Option<RingShard>,
}

/// The part of a sequence that one rank of a ring holds.
#[derive(Clone, Debug)]
pub(crate) struct RingShard {
    pub ranges: [Range<usize>; 2],
    pub sequence_length: usize,
}

impl Batch {
    /// A batch in `layout`.
    pub fn new(layout: Layout) -> Self {
        Self { layout, ..Self::default() }
    }

    /// Documents end to end. `cu_seqlens` holds their `I32` offsets, from zero to the number of tokens.
    pub fn packed(cu_seqlens: &Tensor) -> Self {
        Self { cu_seqlens: Some(cu_seqlens.clone()), ..Self::new(Layout::Packed) }
    }

    /// The length of the whole sequence. Without it, sequence-parallel modules ask the other ranks on each call, and
    /// can only warn of an input that seems unsharded.
    pub fn sequence_length(self, length: usize) -> Self {
        Self { sequence_length: Some(length), ..self }
    }

    /// The same for the encoder output that cross-attention reads.
    pub fn encoder_length(self, length: usize) -> Self {
        Self { encoder_length: Some(length), ..self }
    }

    /// The highest position of any token, plus one. Dynamic RoPE scaling and LongRoPE need it if the batch is packed or
    /// has explicit positions.
    pub fn longest_sequence(self, length: usize) -> Self {
        Self { longest_sequence: Some(length), ..self }
    }

    /// The global index of this rank's first sample, so that data-parallel ranks get different dropout masks.
    pub fn first_sample(self, first_sample: usize) -> Self {
        Self { first_sample, ..self }
    }

    /// Like [`Self::first_sample`], for one of the micro-batches that a step cuts a batch into. Their dropout masks are
    /// then those of the whole batch, unless they are packed.
    pub fn slice_from(self, first_sample: usize) -> Self {
        Self { first_sample, is_slice: true, ..self }
    }

    /// This batch in the place that `other` has in a larger one.
    pub(crate) fn placed_like(self, other: &Self) -> Self {
        let &Self { first_sample, is_slice, first_token, .. } = other;
        Self { first_sample, is_slice, first_token, ..self }
    }

    /// The offsets of packed keys that are not the queries' own tokens, as in cross-attention.
    pub fn key_cu_seqlens(self, cu_seqlens: &Tensor) -> Self {
        Self { key_cu_seqlens: Some(cu_seqlens.clone()), ..self }
    }

    /// An `I32` position for each token of the whole sequence, in the batch's layout, for rotary embeddings.
    /// Default: each token's index in its sample or document.
    pub fn positions(self, positions: &Tensor) -> Self {
        Self { positions: Some(positions.clone()), ..self }
    }

    /// The order of the leading axes.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Where the rows of an activation of `shape`, at these `positions` of the sequence, lie in the global batch.
    pub(crate) fn tokens(&self, shape: &Shape, positions: ShardPositions) -> Tokens {
        match self.first_token {
            // All of a packed batch is one sample here, in which a slice's tokens only come later.
            Some(first_token) => {
                Tokens::new(self.layout, shape, ShardPositions { first: first_token + positions.first, ..positions }, 0)
            }
            None => Tokens::new(self.layout, shape, positions, self.first_sample),
        }
    }
}
