//! A task takes one key/value group of one sequence, so the group's query heads share each read.

use super::Decoding;
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, Left, MAX_LANES, carve, carved, dispatch, for_lanes, multiply, store};
use crate::tensor::Tensor;

/// Values that are widened at a time.
const TILE: usize = 64;
const TOKENS_AHEAD: usize = 8;

/// One token's `[1, heads, channels]` query, and the `[tokens, groups, channels]` that it sees.
struct Lookup {
    query: Tensor,
    keys: Tensor,
    values: Tensor,
}

pub fn attend(
    cpu: Cpu<'_>,
    Decoding { query, new, caches, behind, scale, .. }: Decoding<'_>,
    output: &mut Tensor,
) -> Result<()> {
    let append = |(row, (cache, length)): (usize, (&mut [Tensor; 2], usize))| {
        for (held, new) in cache.iter_mut().zip(&new) {
            let new = new.leading_rows(row..row + 1)?;
            held.host_mut::<u8>()?[length * new.byte_len()..][..new.byte_len()].copy_from_slice(new.host());
        }
        let [keys, values] = cache.each_ref().map(|all| all.leading_rows(length.saturating_sub(behind)..length + 1));
        Ok(Lookup { query: query.leading_rows(row..row + 1)?, keys: keys?, values: values? })
    };
    let lookups = caches.into_iter().enumerate().map(append).collect::<Result<Vec<_>>>()?;
    let isa = cpu.isa;
    let Lookup { query, keys, values } = &lookups[0];
    let groups = keys.shape()[1];
    let channels = keys.shape()[2];
    let value_channels = values.shape()[2];
    let dtype = query.dtype();
    let heads = query.shape()[1] / groups;
    let padded = value_channels.next_multiple_of(MAX_LANES);
    let tokens = || lookups.iter().map(|lookup| lookup.keys.shape()[0]);
    let lengths = [heads * channels, channels, heads * tokens().max().unwrap_or(0), TILE * padded, heads * padded];
    let work = tokens().sum::<usize>() * groups * heads * channels;
    let tasks = output.host_mut::<u8>()?.chunks_mut(heads * value_channels * dtype.size()).enumerate();
    cpu.for_each_with_scratch(work, carved(&lengths), tasks, |(task, output), scratch| {
        let lookup = &lookups[task / groups];
        let group = task % groups;
        let [queries, key, scores, tile, sums] = carve(scratch, lengths);
        let tokens = lookup.keys.shape()[0];
        let queries = Floats::of(isa, &lookup.query).get(group * queries.len(), queries);
        let scores = &mut scores[..heads * tokens];
        score(isa, &lookup.keys, group, queries, key, scores);
        scores.chunks_mut(tokens).for_each(|scores| softmax(isa, scale, scores));
        let values = Floats::of(isa, &lookup.values);
        let mut ahead = values.upcoming(group * value_channels, [tokens, value_channels], groups * value_channels);
        ahead.fetch(TOKENS_AHEAD);
        for first in (0..tokens).step_by(TILE) {
            for (token, row) in (first..tokens).zip(tile.chunks_mut(padded)) {
                ahead.fetch(1);
                values.read((token * groups + group) * value_channels, &mut row[..value_channels]);
                row[value_channels..].fill(0.0);
            }
            let size = [heads, padded, TILE.min(tokens - first)];
            let weights = Left::by_rows(&scores[first..], tokens);
            multiply(isa.into(), size, weights, (tile, padded), (sums, padded), first > 0);
        }
        for (sums, output) in sums.chunks(padded).zip(output.chunks_mut(value_channels * dtype.size())) {
            store(isa, dtype, &sums[..value_channels], output);
        }
    })
}

/// Fills `scores` with a row of products for each query.
fn score(isa: Isa, keys: &Tensor, group: usize, queries: &[f32], room: &mut [f32], scores: &mut [f32]) {
    let tokens = keys.shape()[0];
    let stride = keys.shape()[1] * room.len();
    let channels = room.len();
    let keys = Floats::of(isa, keys);
    let mut ahead = keys.upcoming(group * channels, [tokens, channels], stride);
    ahead.fetch(TOKENS_AHEAD);
    dispatch!(isa, |s| for token in 0..tokens {
        ahead.fetch(1);
        let key = keys.get(token * stride + group * channels, room);
        let mut rest = queries;
        let mut index = token;
        while let Some((query, later)) = rest.split_at_checked(key.len()) {
            let mut sum = F::all(s, 0.0);
            for_lanes!(s, key.len(), |at| sum = at.load(query).mul_add(at.load(key), sum));
            scores[index] = sum.sum();
            (rest, index) = (later, index + tokens);
        }
    });
}

fn softmax(isa: Isa, scale: f32, scores: &mut [f32]) {
    dispatch!(isa, |s| {
        let mut largest = F::all(s, f32::MIN);
        let mut sum = F::all(s, 0.0);
        for_lanes!(s, scores.len(), |at| largest = largest.max(at.or(at.load(scores) * scale, f32::MIN)));
        let largest = largest.largest();
        for_lanes!(s, scores.len(), |at| {
            let weight = at.or((at.load(scores) * scale - largest).exp(), 0.0);
            at.store(scores, weight);
            sum += weight
        });
        let inverse = 1.0 / sum.sum();
        for_lanes!(s, scores.len(), |at| at.store(scores, at.load(scores) * inverse));
    });
}
