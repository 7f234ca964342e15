//! Philox4x32-10 on vectors, and the dropout masks and normal values that the CPU makes of it.

use std::f32::consts::TAU;

use super::{Key, PhiloxState, ShardAxis, drop_threshold};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{F, Lanes, U};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::{DType, Shape, Tensor};

/// The four random words of the counter `[a, b, c, d]`, in each lane.
#[inline(always)]
fn philox<S: Lanes>(key: Key, [mut a, mut b, mut c, mut d]: [U<S>; 4]) -> [U<S>; 4] {
    let mut low_key = key.0 as u32;
    let mut high_key = (key.0 >> 32) as u32;
    for _ in 0..10 {
        let (a_low, a_high) = a.widening_mul(0xd251_1f53);
        let (c_low, c_high) = c.widening_mul(0xcd9e_8d57);
        [a, b, c, d] = [c_high ^ b ^ low_key, c_low, a_high ^ d ^ high_key, a_low];
        low_key = low_key.wrapping_add(0x9e37_79b9);
        high_key = high_key.wrapping_add(0xbb67_ae85);
    }
    [a, b, c, d]
}

fn philox_once(key: Key, counter: [u32; 4]) -> [u32; 4] {
    philox(key, counter.map(|word| U(pulp::Scalar, word))).map(|word| word.1)
}

/// A number between zero and one for each of `columns` of `row`.
#[inline(always)]
pub fn uniform<S: Lanes>(key: Key, columns: U<S>, row: usize) -> F<S> {
    let s = columns.0;
    let [word, ..] = philox(key, [columns, U::all(s, row as u32), U::all(s, (row as u64 >> 32) as u32), U::all(s, 0)]);
    ((word >> 9).small_to_float() + 0.5) / (1 << 23) as f32
}

/// The random bytes that one counter gives.
pub const COUNTER_BYTES: usize = 16;

/// Fills `to` with the words of the counter `first`, and then with those of the counters that follow it in their first
/// word. Its length must be a multiple of four vectors.
#[inline(always)]
pub fn fill_with_words<S: Lanes>(s: S, key: Key, first: [u32; 4], to: &mut [f32]) {
    let mut counters = [U::ramp(s) + first[0], U::all(s, first[1]), U::all(s, first[2]), U::all(s, first[3])];
    for to in to.chunks_exact_mut(4 * S::F32_LANES) {
        let [a, b, c, d] = philox(key, counters);
        counters[0] = counters[0] + S::F32_LANES as u32;
        // Two rounds of interleaving put each counter's four words side by side.
        let [ac_low, ac_high] = s.zip(a.floats().1, c.floats().1);
        let [bd_low, bd_high] = s.zip(b.floats().1, d.floats().1);
        to.copy_from_slice(bytemuck::cast_slice(&[s.zip(ac_low, bd_low), s.zip(ac_high, bd_high)]));
    }
}

/// Makes dropout masks for one key, step and probability.
#[derive(Clone, Copy)]
pub struct DropoutGenerator {
    key: Key,
    step: u32,
    threshold: u32,
    /// What the elements that are kept are multiplied by.
    keep_scale: f32,
}

impl DropoutGenerator {
    /// The elements that one counter decides, with 16 bits each.
    pub const DECISIONS: usize = 8;

    pub fn new(philox: &PhiloxState, probability: f32) -> Self {
        Self {
            key: philox.key,
            step: philox.step.host()[0],
            threshold: drop_threshold(probability),
            keep_scale: 1.0 / (1.0 - probability),
        }
    }

    /// Eight dropout multipliers for each lane, each zero or `1 / (1 - probability)`. They come from the 16-bit halves
    /// of Philox's output for the counter `[lanes, second, third, step]`.
    ///
    /// Element-wise dropout passes the position and the sample as `second` and `third`. Attention passes the key's
    /// index divided by 8, and an index of the sample and the head.
    #[inline(always)]
    pub fn factors<S: Lanes>(self, lanes: U<S>, second: usize, third: usize) -> [F<S>; Self::DECISIONS] {
        let s = lanes.0;
        let words = philox(self.key, [lanes, U::all(s, second as u32), U::all(s, third as u32), U::all(s, self.step)]);
        let mut factors = [F::all(s, 0.0); Self::DECISIONS];
        for (index, word) in words.into_iter().enumerate() {
            factors[2 * index] = (word & 0xffff).lt(self.threshold).select(0.0, self.keep_scale);
            factors[2 * index + 1] = (word >> 16).lt(self.threshold).select(0.0, self.keep_scale);
        }
        factors
    }
}

/// The normal values of the columns from `4 * quad` on, in one row of the global tensor, by Box-Muller.
fn four_normals(key: Key, std_dev: f32, row: usize, quad: usize) -> [f32; 4] {
    let counter = [quad as u32, (quad as u64 >> 32) as u32, row as u32, (row as u64 >> 32) as u32];
    let uniforms = philox_once(key, counter).map(|word| ((word >> 9) as f32 + 0.5) / (1 << 23) as f32);
    let mut normals = [0.0; 4];
    for first in [0, 2] {
        let radius = std_dev * (-2.0 * uniforms[first].ln()).sqrt();
        let (sine, cosine) = (TAU * uniforms[first + 1]).sin_cos();
        normals[first] = radius * cosine;
        normals[first + 1] = radius * sine;
    }
    normals
}

/// The row of the global tensor that is row `local_row` of a shard of `shape`.
fn global_row(shard: &[ShardAxis], shape: &Shape, local_row: usize) -> usize {
    let mut outer_index = local_row;
    let mut row = 0;
    let mut stride = 1;
    for (ShardAxis { global_size, ranges }, local_size) in shard.iter().zip(shape.leading()).rev() {
        let index = ranges.iter().cloned().flatten().nth(outer_index % local_size).expect("the shard has this shape");
        row += stride * index;
        outer_index /= local_size;
        stride *= global_size;
    }
    row
}

pub fn normal(
    cpu: Cpu<'_>,
    key: Key,
    std_dev: f32,
    shard: &[ShardAxis],
    shape: &Shape,
    dtype: DType,
) -> Result<Tensor> {
    // A scalar has one column.
    let column_ranges = shard.last().map_or_else(|| vec![0..1; 1], |axis| axis.ranges.clone());
    let emitted = emit_rows(cpu, shape, &Emit::dense(dtype), 0, &|row| {
        let global_row = global_row(shard, shape, row.index);
        let mut current_quad = None;
        let mut normals = [0.0; 4];
        for (column, value) in column_ranges.iter().cloned().flatten().zip(row.values) {
            if current_quad != Some(column / 4) {
                current_quad = Some(column / 4);
                normals = four_normals(key, std_dev, global_row, column / 4);
            }
            *value = normals[column % 4];
        }
    });
    emitted?.into_dense()
}
