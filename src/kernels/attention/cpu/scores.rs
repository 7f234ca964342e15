//! One tile of scores, with everything that biases, hides or drops them.

use std::ops::Range;

use super::{QUERIES, Sequence};
use crate::device::Isa;
use crate::kernels::attention::Problem;
use crate::kernels::cpu::{F, Floats, Left, MAX_LANES, U, dispatch, for_lanes, multiply};
use crate::kernels::random::cpu::Dropper;
use crate::tensor::Tensor;

/// Some queries of one head.
pub struct Queries<'a> {
    pub isa: Isa,
    pub problem: &'a Problem,
    pub sequence: Sequence,
    pub head: usize,
    pub positions: Range<usize>,
}

impl Queries<'_> {
    /// The columns of a tile that are computed. Those past the last query hold finite values that nothing keeps.
    pub fn lanes(&self) -> usize {
        self.positions.len().next_multiple_of(MAX_LANES)
    }

    pub fn sink(&self) -> Option<f32> {
        self.problem.sinks.as_ref().map(|sinks| Floats::of(self.isa, sinks).at(self.head))
    }

    /// The key on the diagonal of the first query.
    fn diagonal(&self) -> i64 {
        let Sequence { queries, keys, .. } = self.sequence;
        self.positions.start as i64
            + if self.problem.bottom_right { keys.length as i64 - queries.length as i64 } else { 0 }
    }

    /// How far a query sees behind its diagonal and ahead of it.
    fn window(&self) -> [i64; 2] {
        self.problem.window.map(|reach| reach.unwrap_or(usize::MAX).min(1 << 30) as i64)
    }

    /// The keys that any of the queries may see.
    pub fn visible_keys(&self) -> Range<usize> {
        let [behind, ahead] = self.window();
        let keys = self.sequence.keys.length as i64;
        let ends = [self.diagonal() - behind, self.diagonal() + self.positions.len() as i64 + ahead];
        ends[0].clamp(0, keys) as usize..ends[1].clamp(0, keys) as usize
    }

    /// Fills `tile` with a row for each of `keys`. `key_rows` holds all keys, and `query_lanes` the scaled queries.
    pub fn scores(
        &self,
        keys: &Range<usize>,
        (key_rows, stride): (&[f32], usize),
        query_lanes: &[f32],
        tile: &mut [f32],
    ) {
        let problem = self.problem;
        let tile = &mut tile[..keys.len() * QUERIES];
        let size = [keys.len(), self.lanes(), problem.query.shape().columns()];
        multiply(
            self.isa.into(),
            size,
            Left::by_rows(&key_rows[keys.start * stride..], stride),
            (query_lanes, QUERIES),
            (tile, QUERIES),
            false,
        );
        if let Some((bias, factor)) = &problem.bias {
            self.add_bias(keys, bias, *factor, tile);
        }
        self.apply_distance(keys, tile);
        for mask in &problem.masks {
            self.hide(keys, mask, tile);
        }
    }

    /// The index in `tensor` of the tile's first score, and its strides per query and per key.
    fn locate(&self, tensor: &Tensor, keys: &Range<usize>) -> [usize; 3] {
        let strides =
            tensor.shape().broadcast_strides(&self.problem.scores_shape()).expect("the module checked the shape");
        let corner = [self.sequence.sample, self.head, self.positions.start, keys.start];
        [corner.iter().zip(strides).map(|(index, stride)| index * stride).sum(), strides[2], strides[3]]
    }

    fn add_bias(&self, keys: &Range<usize>, bias: &Tensor, factor: f32, tile: &mut [f32]) {
        let [first, per_query, per_key] = self.locate(bias, keys);
        let mut room = [0.0; super::KEYS];
        for query in 0..self.positions.len() {
            let values =
                Floats::of(self.isa, bias).get(first + query * per_query, &mut room[..(keys.len() - 1) * per_key + 1]);
            for (key, row) in tile.chunks_exact_mut(QUERIES).enumerate() {
                row[query] += factor * values[key * per_key];
            }
        }
    }

    fn hide(&self, keys: &Range<usize>, mask: &Tensor, tile: &mut [f32]) {
        let [first, per_query, per_key] = self.locate(mask, keys);
        let mask = mask.host::<u8>();
        for (key, row) in tile.chunks_exact_mut(QUERIES).enumerate() {
            let row = &mut row[..self.positions.len()];
            let mask = &mask[first + key * per_key..];
            let hide =
                |(score, &hidden): (&mut f32, &u8)| *score = if hidden == 0 { *score } else { f32::NEG_INFINITY };
            match per_query {
                0 if mask[0] == 0 => {}
                0 => row.fill(f32::NEG_INFINITY),
                1 => row.iter_mut().zip(mask).for_each(hide),
                _ => row.iter_mut().zip(mask.iter().step_by(per_query)).for_each(hide),
            }
        }
    }

    /// ALiBi and the window, which both depend on how far a key is ahead of a query's diagonal.
    fn apply_distance(&self, keys: &Range<usize>, tile: &mut [f32]) {
        let slope = self.problem.slopes.as_ref().map_or(0.0, |slopes| slopes.host::<f32>()[self.head]);
        let [behind, ahead] = self.window();
        let lanes = self.lanes();
        dispatch!(self.isa, |s| for (key, row) in keys.clone().zip(tile.chunks_exact_mut(QUERIES)) {
            let furthest = key as i64 - self.diagonal();
            if slope == 0.0 && furthest <= ahead && furthest - (lanes as i64) >= -behind {
                continue;
            }
            for_lanes!(s, lanes, |at| {
                let distance = -F::ramp(s) + (furthest - at.start as i64) as f32;
                let score =
                    distance.gt(ahead as f32).select(f32::NEG_INFINITY, distance.abs().mul_add(-slope, at.load(row)));
                at.store(row, distance.lt(-behind as f32).select(f32::NEG_INFINITY, score));
            });
        });
    }

    /// Multiplies `tile` by the dropout mask, if there is one.
    pub fn drop_out(&self, keys: &Range<usize>, tile: &mut [f32]) {
        let Some(dropout) = &self.problem.dropout else { return };
        let dropper = Dropper::new(&dropout.draw, dropout.probability);
        let sample = dropout.first_sample.wrapping_add(self.sequence.sample);
        let stream = sample.wrapping_mul(dropout.all_heads).wrapping_add(dropout.first_head + self.head);
        dispatch!(self.isa, |s| for group in super::blocks(keys.clone(), Dropper::DECISIONS) {
            for_lanes!(s, self.lanes(), |at| {
                let queries = U::ramp(s) + (self.positions.start + at.start) as u32;
                let factors = dropper.factors(queries, group.start / Dropper::DECISIONS, stream);
                for key in group.clone() {
                    let row = &mut tile[(key - keys.start) * QUERIES..];
                    at.store(row, at.load(row) * factors[key % Dropper::DECISIONS]);
                }
            });
        });
    }
}
