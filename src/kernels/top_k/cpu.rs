//! The columns of each row's largest values on the CPU.
//!
//! A value's rank is an integer that is smaller the earlier the value comes. Its key is its rank and then its column.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{Floats, dispatch, for_lanes, scratch_length, split_scratch};
use crate::tensor::Tensor;

/// The values that are passed over together if none of them can be among the best.
const BLOCK: usize = 64;
const ELEMENTS_PER_TASK: usize = 1 << 14;

/// Replaces each value by the bits of its rank.
fn to_ranks(isa: Isa, values: &mut [f32]) {
    dispatch!(isa, |s| for_lanes!(s, values.len(), |at| {
        // Adding zero turns -0 into 0.
        let value = at.load(values) + 0.0;
        let rank = value.lt(0.0).select_bits(value.bits(), value.bits() ^ 0x7fff_ffff);
        at.store(values, value.eq(value).select_bits(rank, 0).floats());
    }));
}

/// The `k` smallest keys in rising order. `keys` must have space for a block beyond `2 * k` keys or the whole row.
fn smallest_keys<'a>(isa: Isa, ranks: &[u32], k: usize, keys: &'a mut [u64]) -> &'a [u64] {
    let mut count = 0;
    // A later column loses a tie, so it needs a rank below this one.
    let mut worst_kept = u32::MAX;
    dispatch!(isa, |_s| for (first_column, block) in (0u64..).step_by(BLOCK).zip(ranks.chunks(BLOCK)) {
        let mut best = u32::MAX;
        for &rank in block {
            best = best.min(rank);
        }
        if best >= worst_kept {
            continue;
        }
        for (column, &rank) in (first_column..).zip(block) {
            keys[count] = u64::from(rank) << 32 | column;
            count += usize::from(rank < worst_kept);
        }
        if count >= 2 * k {
            worst_kept = (*keys[..count].select_nth_unstable(k - 1).1 >> 32) as u32;
            count = k;
        }
    });
    keys[..count].sort_unstable();
    &keys[..k]
}

pub fn columns(cpu: Cpu<'_>, input: &Tensor, output: &mut Tensor) -> Result<()> {
    let columns = input.shape().columns();
    let k = output.shape().columns();
    // A key takes the space of two floats.
    let lengths = [columns, 2 * (columns.min(2 * k) + BLOCK)];
    let rows_per_task = ELEMENTS_PER_TASK.div_ceil(columns);
    let tasks = output.host_mut::<u32>()?.chunks_mut(rows_per_task * k).enumerate();
    cpu.for_each_with_scratch(input.shape().elements(), scratch_length(&lengths), tasks, |(task, rows), scratch| {
        let [values, keys] = split_scratch(scratch, lengths);
        for (row, best_columns) in (task * rows_per_task..).zip(rows.chunks_mut(k)) {
            Floats::of(cpu.isa, input).read(row * columns, values);
            to_ranks(cpu.isa, values);
            let best_keys = smallest_keys(cpu.isa, cast_slice(values), k, cast_slice_mut(keys));
            for (column, &key) in best_columns.iter_mut().zip(best_keys) {
                *column = key as u32;
            }
        }
    })
}
