//! FlashAttention on the CPU, and what its two passes share: finding each sequence's tokens, and copying heads in and
//! out.
//!
//! A tile of scores is held transposed, as `[keys, BLOCK_Q]`. Each query then has a SIMD lane of its own, so the
//! softmax never sums across a vector. A buffer whose name ends in `_t` is transposed likewise, as
//! `[head_dim, BLOCK_Q]`.

mod backward;
mod forward;
mod products;
mod relay;
mod scores;

use std::ops::Range;

use super::{Chunk, KEY_TILE_PERIOD, Problem};
use crate::device::Isa;
use crate::error::{Result, ensure};
use crate::kernels::cpu::{Floats, MAX_LANES, SharedRows, Strided, store, transpose};
use crate::kernels::heads::{HeadSelection, Heads};
use crate::kernels::tokens::Layout;
use crate::tensor::Tensor;
pub(super) use backward::backward;
pub(super) use forward::forward;

/// The most queries in a tile of scores, and the row stride of every transposed buffer.
const BLOCK_Q: usize = 64;
/// The most keys in a tile of scores.
const BLOCK_KV: usize = 96;
const _: () = assert!(KEY_TILE_PERIOD.is_multiple_of(BLOCK_KV));
/// How many rows ahead to prefetch. A head's rows lie too far apart for the hardware's prefetcher.
const PREFETCH_ROWS: usize = 8;
/// The multiply-adds that take as long as one element-wise operation, which is the thread pool's unit of work.
const MULTIPLY_ADDS_PER_WORK_UNIT: usize = 16;

/// Where the tokens of one sequence lie among all tokens of a tensor.
#[derive(Clone, Copy)]
struct TokenRange {
    first: usize,
    stride: usize,
    length: usize,
    /// These tokens may be a chunk of their sequence. This is the first one's position in the whole of it.
    first_position: usize,
    whole_length: usize,
}

impl TokenRange {
    fn token(self, position: usize) -> usize {
        self.first + position * self.stride
    }
}

/// One sample of a batch, or one document of packed tokens.
#[derive(Clone, Copy)]
struct Sequence {
    sample: usize,
    queries: TokenRange,
    keys: TokenRange,
}

/// The tokens of each sequence in `tensor`.
fn token_ranges(layout: Layout, tensor: &Tensor, chunk: Chunk, cu_seqlens: Option<&Tensor>) -> Result<Vec<TokenRange>> {
    let shape = tensor.shape();
    let length = shape[layout.sequence_axis()];
    let Chunk { positions_before, positions_after } = chunk;
    let whole_length = positions_before + length + positions_after;
    let Some(cu_seqlens) = cu_seqlens.map(Tensor::host::<i32>) else {
        let batch = shape[1 - layout.sequence_axis()];
        let (sample_stride, stride) = if layout == Layout::BatchFirst { (length, 1) } else { (1, batch) };
        let range_of = |sample| TokenRange {
            first: sample * sample_stride,
            stride,
            length,
            first_position: positions_before,
            whole_length,
        };
        return Ok((0..batch).map(range_of).collect());
    };

    let first = cu_seqlens[0];
    let last = cu_seqlens[cu_seqlens.len() - 1];
    ensure!(
        first == 0 && last as usize == whole_length,
        Data,
        "attention",
        "cu_seqlens run from {first} to {last}; they must run from 0 to the {whole_length} tokens"
    );
    ensure!(cu_seqlens.is_sorted(), Data, "attention", "cu_seqlens must never decrease");
    let in_chunk = |token: usize| token.saturating_sub(positions_before).min(length);
    let range_between = |ends: &[i32]| {
        let (start, end) = (ends[0] as usize, ends[1] as usize);
        TokenRange {
            first: in_chunk(start),
            stride: 1,
            length: in_chunk(end) - in_chunk(start),
            first_position: positions_before.saturating_sub(start),
            whole_length: end - start,
        }
    };
    Ok(cu_seqlens.windows(2).map(range_between).collect())
}

fn sequences(problem: &Problem) -> Result<Vec<Sequence>> {
    if problem.cu_seqlens.is_none() && problem.query.shape().elements() == 0 && problem.key.shape().elements() == 0 {
        return Ok(Vec::new());
    }
    let cu_seqlens_q = problem.cu_seqlens.as_ref().map(|cu_seqlens| &cu_seqlens.query);
    let cu_seqlens_kv = problem.cu_seqlens.as_ref().map(|cu_seqlens| &cu_seqlens.kv);
    let query_ranges = token_ranges(problem.layout, &problem.query.tensor, problem.query_chunk, cu_seqlens_q)?;
    let key_ranges = token_ranges(problem.layout, &problem.key.tensor, problem.kv_chunk, cu_seqlens_kv)?;
    let ranges = query_ranges.into_iter().zip(key_ranges);
    Ok(ranges.enumerate().map(|(sample, (queries, keys))| Sequence { sample, queries, keys }).collect())
}

fn max_seqlen_kv(sequences: &[Sequence]) -> usize {
    sequences.iter().map(|sequence| sequence.keys.length).max().unwrap_or(0)
}

/// The time that `query · keyᵀ` takes over all sequences and heads, in the thread pool's units of work.
fn qk_work(problem: &Problem, sequences: &[Sequence]) -> usize {
    let scores_per_head =
        sequences.iter().map(|sequence| sequence.queries.length * sequence.keys.length).fold(0, usize::saturating_add);
    scores_per_head.saturating_mul(problem.query_heads() * problem.query.shape().columns())
        / MULTIPLY_ADDS_PER_WORK_UNIT
}

/// Copies one head between a tensor of `[tokens.., heads, head_dim]` and an f32 matrix of `[positions, stride]`.
#[derive(Clone, Copy)]
struct HeadLayout {
    isa: Isa,
    selection: HeadSelection,
    heads: usize,
    head_dim: usize,
    /// `head_dim`, padded to whole vectors.
    stride: usize,
}

impl HeadLayout {
    fn of(isa: Isa, heads: &Heads) -> Self {
        Self::new(isa, heads.selection, heads.shape().columns())
    }

    fn new(isa: Isa, selection: HeadSelection, head_dim: usize) -> Self {
        let stride = head_dim.next_multiple_of(MAX_LANES);
        Self { isa, selection, heads: selection.selected_heads(), head_dim, stride }
    }

    /// The index in the tensor of the first element of this token, from its head at `index_in_token` on.
    fn offset(self, token: usize, index_in_token: usize) -> usize {
        (token * self.selection.token_heads() + index_in_token) * self.head_dim
    }

    /// Widens `positions` of one head into `matrix`, and zeroes what they leave of it.
    fn load(self, tensor: &Tensor, tokens: TokenRange, head: usize, positions: Range<usize>, matrix: &mut [f32]) {
        let head = self.selection.index_in_token(head);
        let source = Floats::of(self.isa, tensor);
        let (used_rows, unused_rows) = matrix.split_at_mut(positions.len() * self.stride);
        let mut prefetch = source.prefetch_block(
            self.offset(tokens.token(positions.start), head),
            positions.len(),
            self.head_dim,
            self.offset(tokens.stride, 0),
        );
        prefetch.fetch(PREFETCH_ROWS);
        for (position, row) in positions.zip(used_rows.chunks_mut(self.stride)) {
            prefetch.fetch(1);
            source.read(self.offset(tokens.token(position), head), &mut row[..self.head_dim]);
            if self.head_dim < self.stride {
                row[self.head_dim..].fill(0.0);
            }
        }
        unused_rows.fill(0.0);
    }

    /// Rounds the rows of `matrix` to the dtype of `tensor`, and writes them to `positions` of one head.
    ///
    /// # Safety
    /// No other task may write these positions of this head.
    unsafe fn store(
        self,
        matrix: &[f32],
        tensor: &SharedRows<'_>,
        tokens: TokenRange,
        head: usize,
        positions: Range<usize>,
    ) {
        let head = self.selection.index_in_token(head);
        let mut prefetch = tensor.prefetch_block(
            self.offset(tokens.token(positions.start), head),
            positions.len(),
            self.head_dim,
            self.offset(tokens.stride, 0),
        );
        prefetch.fetch(PREFETCH_ROWS);
        for (position, row) in positions.zip(matrix.chunks(self.stride)) {
            prefetch.fetch(1);
            // SAFETY: the caller guarantees that this row is this task's alone.
            let bytes = unsafe { tensor.elements_mut(self.offset(tokens.token(position), head), self.head_dim) };
            store(self.isa, tensor.dtype, &row[..self.head_dim], bytes);
        }
    }

    /// From `[BLOCK_Q, stride]` to `[stride, BLOCK_Q]`.
    fn transpose(self, matrix: &[f32], transposed: &mut [f32]) {
        transpose(
            self.isa,
            BLOCK_Q,
            self.stride,
            Strided { values: matrix, stride: self.stride },
            Strided { values: transposed, stride: BLOCK_Q },
        );
    }

    /// From `[stride, BLOCK_Q]` to `[BLOCK_Q, stride]`.
    fn transpose_back(self, transposed: &[f32], matrix: &mut [f32]) {
        transpose(
            self.isa,
            self.stride,
            BLOCK_Q,
            Strided { values: transposed, stride: BLOCK_Q },
            Strided { values: matrix, stride: self.stride },
        );
    }
}

/// The layouts of a problem's tensors. Each gradient has the layout of its tensor.
#[derive(Clone, Copy)]
struct HeadLayouts {
    query: HeadLayout,
    key: HeadLayout,
    value: HeadLayout,
    output: HeadLayout,
}

impl HeadLayouts {
    fn new(isa: Isa, problem: &Problem) -> Self {
        let query = HeadLayout::of(isa, &problem.query);
        let key = HeadLayout::of(isa, &problem.key);
        let value = HeadLayout::of(isa, &problem.value);
        Self { query, key, value, output: HeadLayout::new(isa, problem.output_selection(), value.head_dim) }
    }

    fn query_heads_per_kv_head(&self) -> usize {
        self.query.heads / self.key.heads
    }
}

/// Cuts `range` at multiples of `size`.
fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end_block = if range.is_empty() { 0 } else { range.end.div_ceil(size) };
    (range.start / size..end_block).map(move |block| range.start.max(block * size)..range.end.min((block + 1) * size))
}
