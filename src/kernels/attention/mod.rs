//! Softmax attention in tiles, as in FlashAttention, so that its memory is linear in the sequence length.
//!
//! Query, key and value are `[tokens.., heads, head_dim]`. They may be parts of a fused projection's output, and their
//! gradients are then written as the same parts of one tensor. A query that sees no key gives zeros.
//!
//! Dropout is the same on every back end: key `k` of query `q` takes decision `k % 8` of the random counter
//! `[q, k / 8, global sample * global head count + global head]`.
//!
//! The queries and the keys may each be a [`Chunk`] of a longer sequence. [`merge`] joins the results for several
//! chunks of keys. Given the merged output and statistics, the backward pass returns one chunk's share of the
//! gradients.

mod cpu;
mod cuda;
pub mod fp8;
mod merge;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::elementwise;
use crate::kernels::heads::{HeadSelection, Heads};
use crate::kernels::quantize::{Emit, Emitted};
use crate::kernels::random::PhiloxState;
use crate::kernels::tokens::Layout;
use crate::tensor::{DType, Shape, Tensor};
pub use merge::{PartialAttention, merge};

/// The most tokens in one sequence, so that the distances between them stay exact in f32.
pub const MAX_SEQUENCE_LENGTH: usize = 1 << 24;

/// Every forward kernel's tiles of keys start at multiples of a divisor of this. So dropping a multiple of this many
/// keys from before a window changes no bit.
const KEY_TILE_PERIOD: usize = 384;

/// The floats that the forward pass saves for each query and head: the largest score, and the inverse of the sum of
/// `exp(score - largest)`. They stand in for the log-sum-exp, which under a huge bias would round the sum away.
pub const SOFTMAX_STATS: usize = 2;

/// The inputs and settings of one attention call.
#[derive(Clone, Debug)]
pub struct Problem {
    pub query: Heads,
    /// Key and value may have fewer heads than the query, as in grouped-query attention. Each either starts a tensor of
    /// its own, or is the next run of heads in the tensor of the field before it. No tensor has any other heads.
    pub key: Heads,
    pub value: Heads,
    pub layout: Layout,
    /// Present for packed tokens.
    pub cu_seqlens: Option<CuSeqlens>,
    pub query_chunk: Chunk,
    pub kv_chunk: Chunk,
    /// The softmax scale, which multiplies `query · keyᵀ`.
    pub softmax_scale: f32,
    /// If present, a scaled score `s` becomes `cap · tanh(s / cap)`, before the bias, ALiBi and the masks.
    pub soft_cap: Option<f32>,
    /// Whether the diagonal joins the last query to the last key, and not the first to the first.
    pub is_bottom_right: bool,
    pub window: SlidingWindow,
    /// It broadcasts to `[batch, heads, queries, keys]`, and hides the scores where it is not zero.
    pub mask: Option<Tensor>,
    /// A second mask of that kind, for the queries that are padding.
    pub query_padding: Option<Tensor>,
    pub bias: Option<Bias>,
    /// ALiBi slopes, one f32 per head: what a score loses for each step away from the diagonal.
    pub alibi_slopes: Option<Tensor>,
    /// Attention sinks, one per head: the score of an extra key whose value is zero.
    pub sinks: Option<Tensor>,
    pub dropout: Option<Dropout>,
    /// Whether the forward pass rounds the probabilities, as [`fp8`] describes.
    pub has_fp8_probabilities: bool,
}

crate::impl_visit_tensors!(Problem {
    query,
    key,
    value,
    cu_seqlens,
    mask,
    query_padding,
    bias,
    alibi_slopes,
    sinks,
    layout: _,
    query_chunk: _,
    kv_chunk: _,
    softmax_scale: _,
    soft_cap: _,
    is_bottom_right: _,
    window: _,
    dropout: _,
    has_fp8_probabilities: _,
});

/// Where each packed document starts, and where the last one ends, as `I32`.
#[derive(Clone, Debug)]
pub struct CuSeqlens {
    pub query: Tensor,
    pub kv: Tensor,
}

crate::impl_visit_tensors!(CuSeqlens { query, kv });

/// Where a tensor's tokens lie on the sequence axis. The default is that they are the whole of it.
///
/// `cu_seqlens`, the diagonal and dropout refer to the whole axis. Masks and the bias cover only the chunk.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chunk {
    pub positions_before: usize,
    pub positions_after: usize,
}

/// How many keys a query sees on each side of the diagonal. `None` is no limit.
#[derive(Clone, Copy, Debug)]
pub struct SlidingWindow {
    pub left: Option<usize>,
    pub right: Option<usize>,
}

/// `values * scale` is added to the scores after the softmax scale and the soft cap.
#[derive(Clone, Debug)]
pub struct Bias {
    /// They broadcast to `[batch, heads, queries, keys]`.
    pub values: Tensor,
    pub scale: f32,
}

crate::impl_visit_tensors!(Bias { values, scale: _ });

/// Dropout on the attention probabilities. It is keyed by global indices, so sharding does not change the mask.
#[derive(Clone, Debug)]
pub struct Dropout {
    pub philox: PhiloxState,
    pub probability: f32,
    /// The global index of this rank's first sample.
    pub first_global_sample: usize,
    /// The global index of this rank's first query head.
    pub first_global_head: usize,
    /// The query heads of all ranks together.
    pub global_heads: usize,
}

impl Problem {
    /// The number of query heads.
    pub fn query_heads(&self) -> usize {
        self.query.shape()[self.layout.token_axes()]
    }

    /// Whether a query's result must not depend on the other queries of the call.
    pub fn is_batch_invariant(&self) -> bool {
        self.query.tensor.device().is_batch_invariant()
    }

    /// The first key of a sequence that a call must be given, if its first query is at `position`. Under batch
    /// invariance the keys also keep their places in their tiles.
    pub fn first_needed_key(&self, position: usize) -> usize {
        let first_visible = position.saturating_sub(self.window.left.unwrap_or(usize::MAX));
        if self.is_batch_invariant() { first_visible - first_visible % KEY_TILE_PERIOD } else { first_visible }
    }

    /// `[batch, heads, queries, keys]`. Packed tokens count as one sample.
    pub fn scores_shape(&self) -> [usize; 4] {
        let sequence_axis = self.layout.sequence_axis();
        let batch = if self.layout == Layout::Packed { 1 } else { self.query.shape()[1 - sequence_axis] };
        [batch, self.query_heads(), self.query.shape()[sequence_axis], self.key.shape()[sequence_axis]]
    }

    /// `[tokens.., heads * the value's head_dim]`
    pub fn output_shape(&self) -> Result<Shape> {
        let columns = self.query_heads().saturating_mul(self.value.shape().columns());
        Shape::new(&[&self.query.shape()[..self.layout.token_axes()], &[columns]].concat())
    }

    /// The output has no other heads between its own.
    fn output_selection(&self) -> HeadSelection {
        let heads = self.query_heads();
        HeadSelection { blocks: 1, block_heads: heads, first: 0, count: heads }
    }

    /// The one to three tensors that hold the query, the key and the value.
    fn input_tensors(&self) -> impl Iterator<Item = &Tensor> {
        let starts_a_tensor = |heads: &&Heads| heads.selection.first == 0;
        [&self.query, &self.key, &self.value].into_iter().filter(starts_a_tensor).map(|heads| &heads.tensor)
    }

    /// The shapes of their gradients, in which a token's heads are one axis.
    fn gradient_shapes(&self) -> Result<Vec<Shape>> {
        let shape_of = |tensor: &Tensor| {
            let (token_shape, head_shape) = tensor.shape().split_at(self.layout.token_axes());
            Shape::new(&[token_shape, &[head_shape.iter().product()]].concat())
        };
        self.input_tensors().map(shape_of).collect()
    }

    /// Given an item for each of [`Self::input_tensors`], returns those for the query, the key and the value.
    fn for_each_input<'a, T>(&self, per_tensor: &'a [T]) -> [&'a T; 3] {
        let key_index = usize::from(self.key.selection.first == 0);
        let value_index = key_index + usize::from(self.value.selection.first == 0);
        [&per_tensor[0], &per_tensor[key_index], &per_tensor[value_index]]
    }

    /// If there is a bias, f32 zeros of [`Self::scores_shape`], for a backward kernel to write the bias's gradient
    /// into.
    fn zeroed_broadcast_grad_bias(&self, device: &Device) -> Result<Option<Tensor>> {
        if self.bias.is_none() {
            return Ok(None);
        }
        Tensor::zeros(device, &self.scores_shape(), DType::F32).map(Some)
    }

    /// Sums that tensor over the axes along which the bias was broadcast.
    fn reduce_grad_bias(&self, device: &Device, broadcast_grad_bias: Option<Tensor>) -> Result<Option<Tensor>> {
        let (Some(Bias { values: bias, .. }), Some(gradient)) = (&self.bias, broadcast_grad_bias) else {
            return Ok(None);
        };
        elementwise::sum_to(device, &gradient, bias.shape(), bias.dtype()).map(Some)
    }
}

/// The results of the forward pass.
pub struct ForwardOutputs {
    pub output: Emitted,
    /// [`SOFTMAX_STATS`] floats for each query and head, in an order that the back end chooses.
    pub softmax_stats: Tensor,
}

/// What the backward pass reads besides the [`Problem`].
#[derive(Clone, Copy)]
pub struct BackwardInputs<'a> {
    pub output: &'a Tensor,
    pub softmax_stats: &'a Tensor,
    pub grad_output: &'a Tensor,
}

/// The gradient of each input that has one.
pub struct Gradients {
    /// That of the tensor that holds the query, as `[tokens.., features]`.
    pub with_query: Emitted,
    /// Likewise for each other tensor that holds the key or the value.
    pub others: Vec<Tensor>,
    pub bias: Option<Tensor>,
    /// In f32, whatever the sinks' dtype.
    pub sinks: Option<Tensor>,
}

/// Returns the output, and the softmax statistics that [`backward`] needs. That also needs the dense output.
pub fn forward(device: &Device, problem: &Problem, emit: &Emit) -> Result<ForwardOutputs> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::forward(cpu, problem, emit),
        Backend::Cuda(cuda) => cuda::forward(cuda, problem, emit),
    }
}

/// Returns the inputs' gradients. `emit` is for that of the tensor that holds the query.
pub fn backward(device: &Device, problem: &Problem, inputs: BackwardInputs<'_>, emit: &Emit) -> Result<Gradients> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::backward(cpu, problem, inputs, emit),
        Backend::Cuda(cuda) => cuda::backward(cuda, problem, inputs, emit),
    }
}
