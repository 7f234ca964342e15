//! One tile of scores, `[keys, BLOCK_Q]`, with its soft cap, bias, ALiBi, window, masks and dropout. Both passes
//! compute it alike.

use std::ops::Range;

use super::products::{Products, TileA};
use super::{BLOCK_KV, BLOCK_Q, Sequence, blocks};
use crate::device::Isa;
use crate::kernels::OutputMode;
use crate::kernels::attention::Problem;
use crate::kernels::cpu::{F, Floats, GemmSize, MAX_LANES, Strided, U, dispatch, for_lanes};
use crate::kernels::random::cpu::DropoutGenerator;
use crate::tensor::Tensor;

/// A side of the window that is longer than any sequence, and that cannot overflow when a position is added to it.
const UNLIMITED_WINDOW: usize = 1 << 30;

/// Up to [`BLOCK_Q`] consecutive queries of one head.
pub struct QueryBlock<'a> {
    pub isa: Isa,
    pub problem: &'a Problem,
    pub sequence: Sequence,
    pub head: usize,
    pub positions: Range<usize>,
}

/// How many keys a query sees on each side of its diagonal.
struct Window {
    left: i64,
    right: i64,
}

/// Where a tile lies in a bias or a mask, in elements. A stride is zero along an axis that is broadcast.
struct BroadcastTile {
    offset: usize,
    query_stride: usize,
    key_stride: usize,
}

impl QueryBlock<'_> {
    /// The columns of a tile that are computed. Those past the last query hold finite values that are never stored.
    pub fn lanes(&self) -> usize {
        self.positions.len().next_multiple_of(MAX_LANES)
    }

    /// The score of this head's attention sink.
    pub fn sink(&self) -> Option<f32> {
        self.problem.sinks.as_ref().map(|sinks| Floats::of(self.isa, sinks).at(self.head))
    }

    /// The position of the key on the first query's diagonal, which may lie outside the sequence.
    fn first_diagonal_key(&self) -> i64 {
        let Sequence { queries, keys, .. } = self.sequence;
        let shift =
            if self.problem.is_bottom_right { keys.whole_length as i64 - queries.whole_length as i64 } else { 0 };
        (queries.first_position + self.positions.start) as i64 + shift - keys.first_position as i64
    }

    fn window(&self) -> Window {
        let limited = |side: Option<usize>| side.unwrap_or(usize::MAX).min(UNLIMITED_WINDOW) as i64;
        Window { left: limited(self.problem.window.left), right: limited(self.problem.window.right) }
    }

    /// The keys that lie in the window of at least one of the queries.
    pub fn visible_keys(&self) -> Range<usize> {
        let window = self.window();
        let seqlen_kv = self.sequence.keys.length as i64;
        let start = self.first_diagonal_key() - window.left;
        let end = self.first_diagonal_key() + self.positions.len() as i64 + window.right;
        start.clamp(0, seqlen_kv) as usize..end.clamp(0, seqlen_kv) as usize
    }

    /// The visible keys, cut into tiles. These are counted from the first key that is not padding, so that a query
    /// meets the same tiles whichever queries share its block, and however its sequence is padded.
    pub fn key_tiles(&self) -> impl Iterator<Item = Range<usize>> {
        let origin = self.leading_padding();
        let Range { start, end } = self.visible_keys();
        let tiles = blocks(start.saturating_sub(origin)..end.saturating_sub(origin), BLOCK_KV);
        tiles.map(move |tile| origin + tile.start..origin + tile.end)
    }

    /// How many of the first keys are hidden by a mask that is the same for all queries.
    fn leading_padding(&self) -> usize {
        let Some(mask) = &self.problem.mask else { return 0 };
        let keys = 0..self.sequence.keys.length;
        let BroadcastTile { offset, query_stride, key_stride } = self.locate_tile(mask, &keys);
        let flags = mask.host::<u8>();
        keys.take_while(|key| query_stride == 0 && flags[offset + key * key_stride] != 0).count()
    }

    /// Fills `tile` with a row for each of `keys`: `query · keyᵀ`, under the soft cap if there is one. `k` holds all
    /// keys of the head, and `q_t` the queries times [`Products::query_scale`].
    pub fn compute_capped_products(
        &self,
        products: &mut Products<'_>,
        keys: &Range<usize>,
        k: Strided<&[f32]>,
        q_t: &[f32],
        tile: &mut [f32],
    ) {
        let head_dim = self.problem.query.shape().columns();
        let tile = &mut tile[..keys.len() * BLOCK_Q];
        // Sᵀ = K Qᵀ
        products.multiply(
            GemmSize { m: keys.len(), n: self.lanes(), k: head_dim },
            TileA::KMajor(Strided { values: &k.values[keys.start * k.stride..], ..k }),
            Strided { values: q_t, stride: BLOCK_Q },
            Strided { values: tile, stride: BLOCK_Q },
            OutputMode::Overwrite,
        );
        products.finish_scaling(tile, BLOCK_Q, self.lanes());
        let Some(cap) = self.problem.soft_cap else { return };
        dispatch!(self.isa, |s| for scores in tile.chunks_exact_mut(BLOCK_Q) {
            for_lanes!(s, self.lanes(), |at| at.store(scores, (at.load(scores) / cap).tanh() * cap));
        });
    }

    /// Multiplies `gradients` by the soft cap's derivative, `1 - tanh²`, given the products as they were capped.
    pub fn soft_cap_backward(&self, capped_products: &[f32], gradients: &mut [f32]) {
        let Some(cap) = self.problem.soft_cap else { return };
        let rows = capped_products.chunks_exact(BLOCK_Q).zip(gradients.chunks_exact_mut(BLOCK_Q));
        dispatch!(self.isa, |s| for (products, gradients) in rows {
            for_lanes!(s, self.lanes(), |at| {
                let tanh = at.load(products) / cap;
                let derivative = tanh.mul_add(-tanh, 1.0);
                // This turns NaN into zero, so that a hidden score's gradient stays zero.
                at.store(gradients, at.load(gradients) * derivative.gt(0.0).select(derivative, 0.0));
            });
        });
    }

    /// Turns the capped products into scores.
    pub fn apply_bias_and_masks(&self, keys: &Range<usize>, tile: &mut [f32]) {
        let problem = self.problem;
        let tile = &mut tile[..keys.len() * BLOCK_Q];
        if let Some(bias) = &problem.bias {
            self.add_bias(keys, &bias.values, bias.scale, tile);
        }
        self.apply_alibi_and_window(keys, tile);
        for mask in problem.mask.iter().chain(&problem.query_padding) {
            self.apply_mask(keys, mask, tile);
        }
    }

    fn locate_tile(&self, tensor: &Tensor, keys: &Range<usize>) -> BroadcastTile {
        let strides =
            tensor.shape().broadcast_strides(&self.problem.scores_shape()).expect("the module checked the shape");
        let first_score = [self.sequence.sample, self.head, self.positions.start, keys.start];
        BroadcastTile {
            offset: first_score.iter().zip(strides).map(|(index, stride)| index * stride).sum(),
            query_stride: strides[2],
            key_stride: strides[3],
        }
    }

    fn add_bias(&self, keys: &Range<usize>, bias: &Tensor, bias_scale: f32, tile: &mut [f32]) {
        let BroadcastTile { offset, query_stride, key_stride } = self.locate_tile(bias, keys);
        let mut row_buffer = [0.0; BLOCK_KV];
        for query in 0..self.positions.len() {
            let row_buffer = &mut row_buffer[..(keys.len() - 1) * key_stride + 1];
            let bias_row = Floats::of(self.isa, bias).get(offset + query * query_stride, row_buffer);
            for (key, scores) in tile.chunks_exact_mut(BLOCK_Q).enumerate() {
                scores[query] += bias_scale * bias_row[key * key_stride];
            }
        }
    }

    fn apply_mask(&self, keys: &Range<usize>, mask: &Tensor, tile: &mut [f32]) {
        let BroadcastTile { offset, query_stride, key_stride } = self.locate_tile(mask, keys);
        let mask = mask.host::<u8>();
        let hide_if_set = |(score, &flag): (&mut f32, &u8)| *score = if flag == 0 { *score } else { f32::NEG_INFINITY };
        for (key, scores) in tile.chunks_exact_mut(BLOCK_Q).enumerate() {
            let scores = &mut scores[..self.positions.len()];
            let flags = &mask[offset + key * key_stride..];
            match query_stride {
                0 if flags[0] == 0 => {}
                0 => scores.fill(f32::NEG_INFINITY),
                1 => scores.iter_mut().zip(flags).for_each(hide_if_set),
                _ => scores.iter_mut().zip(flags.iter().step_by(query_stride)).for_each(hide_if_set),
            }
        }
    }

    /// Both depend on how far a key lies to the right of a query's diagonal, so they share one pass.
    fn apply_alibi_and_window(&self, keys: &Range<usize>, tile: &mut [f32]) {
        let slope = self.problem.alibi_slopes.as_ref().map_or(0.0, |slopes| slopes.host::<f32>()[self.head]);
        let Window { left, right } = self.window();
        let lanes = self.lanes();
        dispatch!(self.isa, |s| for (key, scores) in keys.clone().zip(tile.chunks_exact_mut(BLOCK_Q)) {
            // This is the first query's distance. It falls by one with each lane.
            let max_distance = key as i64 - self.first_diagonal_key();
            if slope == 0.0 && max_distance <= right && max_distance - (lanes as i64) >= -left {
                continue;
            }
            for_lanes!(s, lanes, |at| {
                let distance = -F::ramp(s) + (max_distance - at.start as i64) as f32;
                let score = distance.abs().mul_add(-slope, at.load(scores));
                let score = distance.gt(right as f32).select(f32::NEG_INFINITY, score);
                at.store(scores, distance.lt(-left as f32).select(f32::NEG_INFINITY, score));
            });
        });
    }

    /// Multiplies `tile` by the scaled dropout mask, if there is dropout.
    pub fn apply_dropout(&self, keys: &Range<usize>, tile: &mut [f32]) {
        let Some(dropout) = &self.problem.dropout else { return };
        let generator = DropoutGenerator::new(&dropout.philox, dropout.probability);
        let global_sample = dropout.first_global_sample.wrapping_add(self.sequence.sample);
        let global_head = dropout.first_global_head + self.head;
        let stream = global_sample.wrapping_mul(dropout.global_heads).wrapping_add(global_head);
        let first_query = self.sequence.queries.first_position + self.positions.start;
        let first_key = self.sequence.keys.first_position + keys.start;
        // One value of the random counter decides for a group of consecutive keys.
        dispatch!(
            self.isa,
            |s| for key_group in blocks(first_key..first_key + keys.len(), DropoutGenerator::DECISIONS) {
                for_lanes!(s, self.lanes(), |at| {
                    let queries = U::ramp(s) + (first_query + at.start) as u32;
                    let multipliers = generator.factors(queries, key_group.start / DropoutGenerator::DECISIONS, stream);
                    for key in key_group.clone() {
                        let row = &mut tile[(key - first_key) * BLOCK_Q..];
                        at.store(row, at.load(row) * multipliers[key % DropoutGenerator::DECISIONS]);
                    }
                });
            }
        );
    }
}
