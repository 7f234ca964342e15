//! Decoding attention on the CPU. A task takes one KV head of one sequence, so its query heads share each read.

use std::ops::Range;

use super::cpu_pages::HeadReader;
use super::pages::page_spans;
use super::{LayerRegions, PAGE_TOKENS, PagedLayer, visible_positions};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::attention::Problem;
use crate::kernels::cpu::{
    F, Floats, GemmSize, MAX_LANES, MatrixA, Strided, dispatch, for_lanes, micro_gemm, scratch_length, split_scratch,
    store,
};
use crate::tensor::Tensor;

pub fn attend(cpu: Cpu<'_>, layer: &PagedLayer<'_>, problem: &Problem, output: &mut Tensor) -> Result<()> {
    let isa = cpu.isa;
    let LayerRegions { keys, values } = layer.regions;
    let dtype = output.dtype();
    let kv_heads = keys.kv_heads;
    let padded_channels = values.channels.next_multiple_of(MAX_LANES);
    // The query heads of one task.
    let heads = problem.query_heads() / kv_heads;
    let head_bytes = values.channels * dtype.size();

    let mut tasks = Vec::new();
    let mut rows = output.host_mut::<u8>()?.chunks_mut(kv_heads * heads * head_bytes).enumerate();
    for sequence in layer.sequences.iter().filter(|sequence| sequence.is_decoding) {
        let (_, row) = rows.find(|&(index, _)| index == sequence.first_row).expect("the sequences are in row order");
        tasks.extend(row.chunks_mut(heads * head_bytes).enumerate().map(|(kv_head, part)| (sequence, kv_head, part)));
    }

    let token_counts = || tasks.iter().map(|(sequence, ..)| visible_positions(problem, sequence).len());
    let max_tokens = token_counts().max().unwrap_or(0);
    let work = token_counts().sum::<usize>() * heads * keys.channels;
    let tile_length = PAGE_TOKENS * keys.channels.max(padded_channels);
    let lengths = [heads * keys.channels, heads * max_tokens, tile_length, heads * padded_channels];
    cpu.for_each_with_scratch(work, scratch_length(&lengths), tasks.into_iter(), |task, scratch| {
        let (sequence, kv_head, output) = task;
        let [query_buffer, scores, tile, sums] = split_scratch(scratch, lengths);
        let visible = visible_positions(problem, sequence);
        let reader = |region| HeadReader { isa, pages: &sequence.pages, region, kv_head };

        let first_query = (sequence.first_row * kv_heads + kv_head) * query_buffer.len();
        let queries = Floats::of(isa, &problem.query.tensor).get(first_query, query_buffer);
        let scores = &mut scores[..heads * visible.len()];
        compute_scores(reader(keys), visible.clone(), queries, tile, scores);
        reader(values).prefetch(visible.start / PAGE_TOKENS);
        for (head, head_scores) in (kv_head * heads..).zip(scores.chunks_mut(visible.len())) {
            softmax(isa, problem, head, head_scores);
        }
        sum_values(reader(values), visible, scores, tile, sums);

        for (sums, output) in sums.chunks(padded_channels).zip(output.chunks_mut(head_bytes)) {
            store(isa, dtype, &sums[..values.channels], output);
        }
    })
}

/// Fills `scores`, which is `[heads, tokens]`, with the dot product of each query and each key.
fn compute_scores(keys: HeadReader<'_>, visible: Range<usize>, queries: &[f32], tile: &mut [f32], scores: &mut [f32]) {
    let tokens = visible.len();
    let channels = keys.region.channels;
    for span in page_spans(visible) {
        keys.prefetch(span.page + 1);
        let page_keys = keys.read(&span, channels, tile).values;
        dispatch!(keys.isa, |s| for (head, query) in queries.chunks_exact(channels).enumerate() {
            let scores = &mut scores[head * tokens + span.earlier_tokens..];
            for (key, score) in page_keys.chunks_exact(channels).zip(scores) {
                let mut sum = F::all(s, 0.0);
                for_lanes!(s, channels, |at| sum = at.load(query).mul_add(at.load(key), sum));
                *score = sum.sum();
            }
        });
    }
}

/// Turns one head's dot products, of which the last is with the new token's own key, into its attention weights.
fn softmax(isa: Isa, problem: &Problem, head: usize, scores: &mut [f32]) {
    let slope = problem.alibi_slopes.as_ref().map_or(0.0, |slopes| slopes.host::<f32>()[head]);
    let sink = problem.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| Floats::of(isa, sinks).at(head));
    let newest = scores.len() - 1;
    dispatch!(isa, |s| {
        let mut lane_max = F::all(s, sink.max(f32::MIN));
        for_lanes!(s, scores.len(), |at| {
            let mut score = at.load(scores) * problem.softmax_scale;
            if let Some(cap) = problem.soft_cap {
                score = (score / cap).tanh() * cap;
            }
            let distance = -F::ramp(s) + (newest - at.start) as f32;
            let score = distance.mul_add(-slope, score);
            at.store(scores, score);
            lane_max = lane_max.max(at.pad_with(score, f32::MIN))
        });
        let max_score = lane_max.largest();

        let mut sum = F::all(s, 0.0);
        for_lanes!(s, scores.len(), |at| {
            let weight = at.pad_with((at.load(scores) - max_score).exp(), 0.0);
            at.store(scores, weight);
            sum += weight
        });
        let inverse_sum = 1.0 / (sum.sum() + (sink - max_score).exp());
        for_lanes!(s, scores.len(), |at| at.store(scores, at.load(scores) * inverse_sum));
    });
}

/// Sets `sums` to `weights`, which is `[heads, tokens]`, times one KV head's values. The rows of `sums` are padded to
/// whole vectors.
fn sum_values(values: HeadReader<'_>, visible: Range<usize>, weights: &[f32], tile: &mut [f32], sums: &mut [f32]) {
    let tokens = visible.len();
    let padded_channels = values.region.channels.next_multiple_of(MAX_LANES);
    for span in page_spans(visible) {
        values.prefetch(span.page + 1);
        micro_gemm(
            values.isa.into(),
            GemmSize { m: weights.len() / tokens, n: padded_channels, k: span.slots.len() },
            MatrixA::k_major(&weights[span.earlier_tokens..], tokens),
            values.read(&span, padded_channels, tile),
            Strided { values: &mut *sums, stride: padded_channels },
            if span.earlier_tokens == 0 { OutputMode::Overwrite } else { OutputMode::Accumulate },
        );
    }
}
