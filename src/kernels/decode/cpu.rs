//! Decoding attention on the CPU. A task takes one KV head of one sequence, so its query heads share each read.

use super::{DecodeStep, KeysAndValues, SequenceCache};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::cpu::{
    F, Floats, GemmSize, MAX_LANES, MatrixA, Strided, dispatch, for_lanes, micro_gemm, scratch_length, split_scratch,
    store,
};
use crate::tensor::Tensor;

/// The tokens whose values are widened to f32 at a time.
const TILE_TOKENS: usize = 64;
/// How many tokens ahead keys and values are prefetched.
const PREFETCH_TOKENS: usize = 8;

/// One sequence's new query, and the part of its cache that the query sees.
struct Sequence {
    /// `[1, heads, channels]`
    query: Tensor,
    /// `[tokens, kv_heads, channels]`, with the new token last.
    keys: Tensor,
    values: Tensor,
}

/// Writes each new key and value into its cache.
fn append_to_caches(DecodeStep { query, new_kv, caches, left_window, .. }: DecodeStep<'_>) -> Result<Vec<Sequence>> {
    let mut sequences = Vec::with_capacity(caches.len());
    for (index, SequenceCache { buffers, length }) in caches.into_iter().enumerate() {
        let KeysAndValues { keys, values } = buffers;
        for (cached, new) in [(&mut *keys, &new_kv.keys), (&mut *values, &new_kv.values)] {
            let new = new.leading_rows(index..index + 1)?;
            cached.host_mut::<u8>()?[length * new.byte_len()..][..new.byte_len()].copy_from_slice(new.host());
        }
        let window = length.saturating_sub(left_window)..length + 1;
        sequences.push(Sequence {
            query: query.leading_rows(index..index + 1)?,
            keys: keys.leading_rows(window.clone())?,
            values: values.leading_rows(window)?,
        });
    }
    Ok(sequences)
}

pub fn attend(cpu: Cpu<'_>, step: DecodeStep<'_>, output: &mut Tensor) -> Result<()> {
    let isa = cpu.isa;
    let scale = step.scale;
    let sequences = append_to_caches(step)?;
    let Sequence { query, keys, values } = &sequences[0];
    let dtype = query.dtype();
    let kv_heads = keys.shape()[1];
    let channels = keys.shape()[2];
    let value_channels = values.shape()[2];
    let padded_channels = value_channels.next_multiple_of(MAX_LANES);
    // The query heads of one task.
    let heads = query.shape()[1] / kv_heads;

    let token_counts = || sequences.iter().map(|sequence| sequence.keys.shape()[0]);
    let max_tokens = token_counts().max().unwrap_or(0);
    let lengths =
        [heads * channels, channels, heads * max_tokens, TILE_TOKENS * padded_channels, heads * padded_channels];
    let work = token_counts().sum::<usize>() * kv_heads * heads * channels;
    let tasks = output.host_mut::<u8>()?.chunks_mut(heads * value_channels * dtype.size()).enumerate();
    cpu.for_each_with_scratch(work, scratch_length(&lengths), tasks, |(task, output), scratch| {
        let sequence = &sequences[task / kv_heads];
        let kv_head = task % kv_heads;
        let tokens = sequence.keys.shape()[0];
        let [query_buffer, key_buffer, scores, value_tile, sums] = split_scratch(scratch, lengths);

        let queries = Floats::of(isa, &sequence.query).get(kv_head * query_buffer.len(), query_buffer);
        let scores = &mut scores[..heads * tokens];
        compute_scores(isa, &sequence.keys, kv_head, queries, key_buffer, scores);
        for head_scores in scores.chunks_mut(tokens) {
            softmax(isa, scale, head_scores);
        }
        sum_values(isa, &sequence.values, kv_head, scores, value_tile, sums);

        for (sums, output) in sums.chunks(padded_channels).zip(output.chunks_mut(value_channels * dtype.size())) {
            store(isa, dtype, &sums[..value_channels], output);
        }
    })
}

/// Fills `scores`, which is `[heads, tokens]`, with the dot product of each query and each key.
fn compute_scores(
    isa: Isa,
    keys: &Tensor,
    kv_head: usize,
    queries: &[f32],
    key_buffer: &mut [f32],
    scores: &mut [f32],
) {
    let tokens = keys.shape()[0];
    let channels = key_buffer.len();
    let stride = keys.shape()[1] * channels;
    let keys = Floats::of(isa, keys);
    let mut prefetch = keys.prefetch_block(kv_head * channels, tokens, channels, stride);
    prefetch.fetch(PREFETCH_TOKENS);
    dispatch!(isa, |s| for token in 0..tokens {
        prefetch.fetch(1);
        let key = keys.get(token * stride + kv_head * channels, key_buffer);
        let mut remaining_queries = queries;
        let mut index = token;
        while let Some((query, later_queries)) = remaining_queries.split_at_checked(key.len()) {
            let mut sum = F::all(s, 0.0);
            for_lanes!(s, key.len(), |at| sum = at.load(query).mul_add(at.load(key), sum));
            scores[index] = sum.sum();
            remaining_queries = later_queries;
            index += tokens;
        }
    });
}

/// Replaces `scores` with the softmax of `scores * scale`.
fn softmax(isa: Isa, scale: f32, scores: &mut [f32]) {
    dispatch!(isa, |s| {
        let mut lane_max = F::all(s, f32::MIN);
        let mut sum = F::all(s, 0.0);
        for_lanes!(s, scores.len(), |at| lane_max = lane_max.max(at.pad_with(at.load(scores) * scale, f32::MIN)));
        let max_score = lane_max.largest();
        for_lanes!(s, scores.len(), |at| {
            let weight = at.pad_with((at.load(scores) * scale - max_score).exp(), 0.0);
            at.store(scores, weight);
            sum += weight
        });
        let inverse_sum = 1.0 / sum.sum();
        for_lanes!(s, scores.len(), |at| at.store(scores, at.load(scores) * inverse_sum));
    });
}

/// Sets `sums` to `weights`, which is `[heads, tokens]`, times one KV head's values.
///
/// The rows of `sums` and of the scratch `tile` are padded to whole vectors.
fn sum_values(isa: Isa, values: &Tensor, kv_head: usize, weights: &[f32], tile: &mut [f32], sums: &mut [f32]) {
    let tokens = values.shape()[0];
    let kv_heads = values.shape()[1];
    let channels = values.shape()[2];
    let heads = weights.len() / tokens;
    let padded_channels = channels.next_multiple_of(MAX_LANES);
    let values = Floats::of(isa, values);
    let mut prefetch = values.prefetch_block(kv_head * channels, tokens, channels, kv_heads * channels);
    prefetch.fetch(PREFETCH_TOKENS);
    for first in (0..tokens).step_by(TILE_TOKENS) {
        for (token, row) in (first..tokens).zip(tile.chunks_mut(padded_channels)) {
            prefetch.fetch(1);
            values.read((token * kv_heads + kv_head) * channels, &mut row[..channels]);
            row[channels..].fill(0.0);
        }
        let size = GemmSize { m: heads, n: padded_channels, k: TILE_TOKENS.min(tokens - first) };
        let weights = MatrixA::k_major(&weights[first..], tokens);
        let tile = Strided { values: &*tile, stride: padded_channels };
        let sums = Strided { values: &mut *sums, stride: padded_channels };
        let mode = if first == 0 { OutputMode::Overwrite } else { OutputMode::Accumulate };
        micro_gemm(isa.into(), size, weights, tile, sums, mode);
    }
}
