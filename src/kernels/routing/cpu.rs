//! The sort by expert, load balancing and permuting tokens, on the CPU.

use super::{BalancingTensors, Sorted};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes, scratch_length, split_scratch};
use crate::kernels::embedding::cpu::check_range;
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::{Shape, Tensor};

pub const TOKENS_PER_TASK: usize = 64;

/// A counting sort.
pub fn sort(experts: &Tensor, sorted: &mut Sorted) -> Result<()> {
    let experts = experts.host::<i32>();
    let expert_count = sorted.tokens_per_expert.shape()[0];
    check_range("Permutation", experts, expert_count)?;
    let mut tokens_per_expert = vec![0; expert_count];
    for &expert in experts {
        tokens_per_expert[expert as usize] += 1;
    }

    let offsets = sorted.offsets.host_mut::<i32>()?;
    let counts = sorted.tokens_per_expert.host_mut::<f32>()?;
    offsets[0] = 0;
    for (expert, &count) in tokens_per_expert.iter().enumerate() {
        counts[expert] = count as f32;
        offsets[expert + 1] = offsets[expert] + count;
    }

    // Each expert's next free row. It takes over the memory of the counts.
    let mut next_rows = tokens_per_expert;
    next_rows.copy_from_slice(&offsets[..expert_count]);
    let row_to_slot = sorted.row_to_slot.host_mut::<i32>()?;
    let slot_to_row = sorted.slot_to_row.host_mut::<i32>()?;
    for (slot, &expert) in experts.iter().enumerate() {
        let row = &mut next_rows[expert as usize];
        row_to_slot[*row as usize] = slot as i32;
        slot_to_row[slot] = *row;
        *row += 1;
    }
    Ok(())
}

pub fn balancing_loss(tensors: &mut BalancingTensors<'_>, top_k: usize) -> Result<()> {
    let counts = tensors.tokens_per_expert.host::<f32>();
    let probability_sums = tensors.probability_sums.host::<f32>();
    let derivatives = tensors.grad_probabilities.host_mut::<f32>()?;
    let slots = counts.iter().sum::<f32>().max(1.0);
    for (derivative, count) in derivatives.iter_mut().zip(counts) {
        *derivative = count / slots * (counts.len() * top_k) as f32 / slots;
    }
    let loss = derivatives.iter().zip(probability_sums).map(|(derivative, sum)| derivative * sum).sum();
    tensors.loss.host_mut::<f32>()?[0] = loss;
    Ok(())
}

pub fn selection_bias_change(tokens_per_expert: &Tensor, rate: f32, change: &mut Tensor) -> Result<()> {
    let counts = tokens_per_expert.host::<f32>();
    // The sum is exact in integers, so an even load changes nothing however many tokens there are.
    let total: i128 = counts.iter().map(|&count| i128::from(count as i64)).sum();
    for (change, &count) in change.host_mut::<f32>()?.iter_mut().zip(counts) {
        let shortfall = total - i128::from(count as i64) * counts.len() as i128;
        *change = rate * shortfall.signum() as f32;
    }
    Ok(())
}

fn weight_or_one(weights: Option<&Tensor>, slot: usize) -> f32 {
    weights.map_or(1.0, |weights| weights.host::<f32>()[slot])
}

pub fn permute(
    cpu: Cpu<'_>,
    tokens: &Tensor,
    sorted: &Sorted,
    weights: Option<&Tensor>,
    shape: &Shape,
) -> Result<Tensor> {
    let columns = shape.columns();
    let top_k = sorted.top_k();
    let emitted = emit_rows(cpu, shape, &Emit::dense(tokens.dtype()), columns, &|row| {
        let slot = sorted.row_to_slot.host::<i32>()[row.index] as usize;
        let x = Floats::of(cpu.isa, tokens).get(slot / top_k * columns, row.scratch);
        let weight = weight_or_one(weights, slot);
        dispatch!(cpu.isa, |s| for_lanes!(s, columns, |at| at.store(row.values, at.load(x) * weight)));
    });
    emitted?.into_dense()
}

pub fn unpermute(
    cpu: Cpu<'_>,
    sorted_rows: &Tensor,
    sorted: &Sorted,
    weights: Option<&Tensor>,
    shape: &Shape,
) -> Result<Tensor> {
    let columns = shape.columns();
    let top_k = sorted.top_k();
    let emitted = emit_rows(cpu, shape, &Emit::dense(sorted_rows.dtype()), columns, &|row| {
        row.values.fill(0.0);
        for slot in row.index * top_k..(row.index + 1) * top_k {
            let sorted_row = sorted.slot_to_row.host::<i32>()[slot] as usize;
            let x = Floats::of(cpu.isa, sorted_rows).get(sorted_row * columns, row.scratch);
            let weight = weight_or_one(weights, slot);
            dispatch!(cpu.isa, |s| for_lanes!(s, columns, |at| {
                let sum = at.load(row.values) + at.load(x) * weight;
                at.store(row.values, sum)
            }));
        }
    });
    emitted?.into_dense()
}

pub fn slot_dots(
    cpu: Cpu<'_>,
    tokens: &Tensor,
    sorted_rows: &Tensor,
    sorted: &Sorted,
    output: &mut Tensor,
) -> Result<()> {
    let columns = sorted_rows.shape().columns();
    let top_k = sorted.top_k();
    let tasks = output.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK).enumerate();
    cpu.for_each_with_scratch(
        sorted_rows.shape().elements(),
        scratch_length(&[columns; 2]),
        tasks,
        |(task, dots), scratch| {
            let [x_buffer, y_buffer] = split_scratch(scratch, [columns; 2]);
            for (slot, dot) in (task * TOKENS_PER_TASK..).zip(dots) {
                let sorted_row = sorted.slot_to_row.host::<i32>()[slot] as usize;
                let x = Floats::of(cpu.isa, tokens).get(slot / top_k * columns, x_buffer);
                let y = Floats::of(cpu.isa, sorted_rows).get(sorted_row * columns, y_buffer);
                *dot = dispatch!(cpu.isa, |s| {
                    let mut sum = F::all(s, 0.0);
                    for_lanes!(s, columns, |at| sum += at.pad_with(at.load(x) * at.load(y), 0.0));
                    sum.sum()
                });
            }
        },
    )
}
