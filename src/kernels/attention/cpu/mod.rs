//! Tiles of scores are held transposed, with one query in each lane, so the softmax never sums across a vector.

mod backward;
mod forward;
mod scores;

use std::ops::Range;

use super::Problem;
use crate::device::Isa;
use crate::error::{Result, ensure};
use crate::kernels::cpu::{Floats, MAX_LANES, SharedRows, store, transpose};
use crate::kernels::tokens::Layout;
use crate::tensor::Tensor;
pub use backward::backward;
pub use forward::forward;

/// The most queries in a tile, and its row stride.
const QUERIES: usize = 64;
/// The most keys in a tile.
const KEYS: usize = 96;
/// Per query and head, the largest score and the inverse of the sum under it. Apart, they survive a huge bias.
const STATISTICS: usize = 2;

/// A head's rows lie too far apart for the hardware's prefetcher.
const ROWS_AHEAD: usize = 8;

/// The tokens of one sample or document.
#[derive(Clone, Copy)]
struct Run {
    first: usize,
    stride: usize,
    length: usize,
}

impl Run {
    fn token(self, position: usize) -> usize {
        self.first + position * self.stride
    }
}

#[derive(Clone, Copy)]
struct Sequence {
    sample: usize,
    queries: Run,
    keys: Run,
}

fn runs(layout: Layout, tensor: &Tensor, offsets: Option<&Tensor>) -> Result<Vec<Run>> {
    let shape = tensor.shape();
    let Some(offsets) = offsets.map(Tensor::host::<i32>) else {
        let run = |sample| match layout {
            Layout::BatchFirst => Run { first: sample * shape[1], stride: 1, length: shape[1] },
            _ => Run { first: sample, stride: shape[1], length: shape[0] },
        };
        return Ok((0..shape[1 - layout.sequence_axis()]).map(run).collect());
    };
    let first = offsets[0];
    let last = offsets[offsets.len() - 1];
    let tokens = shape[0];
    ensure!(
        first == 0 && last as usize == tokens,
        Data,
        "attention",
        "cu_seqlens run from {first} to {last}; they must run from 0 to the {tokens} tokens"
    );
    ensure!(offsets.is_sorted(), Data, "attention", "cu_seqlens must never decrease");
    Ok(offsets
        .windows(2)
        .map(|ends| Run { first: ends[0] as usize, stride: 1, length: (ends[1] - ends[0]) as usize })
        .collect())
}

fn sequences(problem: &Problem) -> Result<Vec<Sequence>> {
    if problem.documents.is_none() && problem.query.shape().elements() == 0 && problem.key.shape().elements() == 0 {
        return Ok(Vec::new());
    }
    let runs = |tensor, side: usize| runs(problem.layout, tensor, problem.documents.as_ref().map(|both| &both[side]));
    let pairs = runs(&problem.query, 0)?.into_iter().zip(runs(&problem.key, 1)?);
    Ok(pairs.enumerate().map(|(sample, (queries, keys))| Sequence { sample, queries, keys }).collect())
}

/// The time of one product over all scores, in element-wise operations.
fn work(problem: &Problem, sequences: &[Sequence]) -> usize {
    let scores = sequences.iter().fold(0usize, |sum, each| sum.saturating_add(each.queries.length * each.keys.length));
    scores.saturating_mul(problem.heads() * problem.query.shape().columns()) / 16
}

/// How `[tokens.., heads, channels]` maps to a matrix per head, whose rows are padded to whole vectors.
#[derive(Clone, Copy)]
struct Heads {
    isa: Isa,
    count: usize,
    channels: usize,
    stride: usize,
}

impl Heads {
    fn of(isa: Isa, tensor: &Tensor) -> Self {
        let shape = tensor.shape();
        let channels = tensor.shape().columns();
        Self { isa, count: shape[shape.len() - 2], channels, stride: channels.next_multiple_of(MAX_LANES) }
    }

    fn first(self, token: usize, head: usize) -> usize {
        (token * self.count + head) * self.channels
    }

    /// Widens `positions` of one head, and zeroes the rest of `to`.
    fn load(self, from: &Tensor, run: Run, head: usize, positions: Range<usize>, to: &mut [f32]) {
        let from = Floats::of(self.isa, from);
        let (used, rest) = to.split_at_mut(positions.len() * self.stride);
        let mut ahead = from.upcoming(
            self.first(run.token(positions.start), head),
            [positions.len(), self.channels],
            self.first(run.stride, 0),
        );
        ahead.fetch(ROWS_AHEAD);
        for (position, row) in positions.zip(used.chunks_mut(self.stride)) {
            ahead.fetch(1);
            from.read(self.first(run.token(position), head), &mut row[..self.channels]);
            if self.channels < self.stride {
                row[self.channels..].fill(0.0);
            }
        }
        rest.fill(0.0);
    }

    /// # Safety
    /// No other task may write these positions of this head.
    unsafe fn store(self, from: &[f32], to: &SharedRows<'_>, run: Run, head: usize, positions: Range<usize>) {
        let mut ahead = to.upcoming(
            self.first(run.token(positions.start), head),
            [positions.len(), self.channels],
            self.first(run.stride, 0),
        );
        ahead.fetch(ROWS_AHEAD);
        for (position, row) in positions.zip(from.chunks(self.stride)) {
            ahead.fetch(1);
            // SAFETY: the caller's promise.
            let bytes = unsafe { to.run(self.first(run.token(position), head), self.channels) };
            store(self.isa, to.dtype, &row[..self.channels], bytes);
        }
    }

    /// From a row per query to a lane per query.
    fn to_lanes(self, rows: &[f32], lanes: &mut [f32]) {
        transpose(self.isa, [QUERIES, self.stride], (rows, self.stride), (lanes, QUERIES));
    }

    fn to_rows(self, lanes: &[f32], rows: &mut [f32]) {
        transpose(self.isa, [self.stride, QUERIES], (lanes, QUERIES), (rows, self.stride));
    }
}

/// Cuts `range` at multiples of `size`.
fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let count = if range.is_empty() { 0 } else { range.end.div_ceil(size) };
    (range.start / size..count).map(move |block| range.start.max(block * size)..range.end.min((block + 1) * size))
}
