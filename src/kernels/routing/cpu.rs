//! Mixture-of-experts routing on the CPU.

use super::{BalancingTensors, Sorted, TopK, TopKGradients};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes, scratch_length, split_scratch};
use crate::kernels::cross_entropy::cpu::Softmax;
use crate::kernels::embedding::cpu::check_range;
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::{Shape, Tensor};

const TOKENS_PER_TASK: usize = 64;

pub fn softmax_top_k(cpu: Cpu<'_>, logits: &Tensor, choices: &mut TopK) -> Result<()> {
    let expert_count = logits.shape().columns();
    let top_k = choices.experts.shape()[1];
    let is_normalized = choices.is_normalized;
    let probabilities = choices.probabilities.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK * expert_count);
    let experts = choices.experts.host_mut::<i32>()?.chunks_mut(TOKENS_PER_TASK * top_k);
    let weights = choices.weights.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK * top_k);
    let tasks = probabilities.zip(experts).zip(weights).enumerate();

    cpu.for_each(16 * logits.shape().elements(), tasks, |(task, ((probabilities, experts), weights))| {
        // The logits are turned into probabilities in place.
        Floats::of(cpu.isa, logits).read(task * TOKENS_PER_TASK * expert_count, probabilities);
        let tokens =
            probabilities.chunks_mut(expert_count).zip(experts.chunks_mut(top_k)).zip(weights.chunks_mut(top_k));
        for ((row, experts), weights) in tokens {
            find_top_k(row, experts);

            let Softmax { max_logit, sum_exp } = Softmax::of(cpu.isa, row);
            let inverse_sum = sum_exp.recip();
            dispatch!(cpu.isa, |s| for_lanes!(s, expert_count, |at| {
                let probabilities = (at.load(row) - max_logit).exp() * inverse_sum;
                at.store(row, probabilities)
            }));

            let divisor = if is_normalized { experts.iter().map(|&expert| row[expert as usize]).sum() } else { 1.0 };
            for (weight, expert) in weights.iter_mut().zip(experts) {
                *weight = row[*expert as usize] / divisor;
            }
        }
    });
    Ok(())
}

/// Fills `best` with the experts that have the largest logits, by insertion.
fn find_top_k(logits: &[f32], best: &mut [i32]) {
    // This ranks NaN last.
    let logit = |expert: usize| logits[expert].max(f32::NEG_INFINITY);
    for expert in 0..logits.len() {
        let rank = best[..expert.min(best.len())].partition_point(|&other| logit(other as usize) >= logit(expert));
        if rank < best.len() {
            best.copy_within(rank..best.len() - 1, rank + 1);
            best[rank] = expert as i32;
        }
    }
}

pub fn softmax_top_k_backward(
    cpu: Cpu<'_>,
    choices: &TopK,
    gradients: TopKGradients<'_>,
    grad_logits: &mut Tensor,
) -> Result<()> {
    let expert_count = grad_logits.shape()[1];
    let top_k = choices.experts.shape()[1];
    let experts = choices.experts.host::<i32>();
    let weights = choices.weights.host::<f32>();
    let grad_probabilities = gradients.probabilities.map(Tensor::host::<f32>);
    let stride = gradients.probabilities_stride();
    let grad_weights = gradients.weights.map_or(&[][..], Tensor::host::<f32>);
    let weights_per_token = if gradients.weights.is_some() { top_k } else { 0 };

    let work = 4 * grad_logits.shape().elements();
    let tasks = grad_logits.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK * expert_count);
    cpu.for_each(work, tasks.enumerate(), |(task, rows)| {
        for (token, row) in (task * TOKENS_PER_TASK..).zip(rows.chunks_mut(expert_count)) {
            let probabilities = &choices.probabilities.host::<f32>()[token * expert_count..][..expert_count];
            let grad_probability =
                |expert: usize| grad_probabilities.map_or(0.0, |values| values[token * stride + expert]);
            let slots = token * top_k..token * top_k + weights_per_token;

            // The backward pass of a softmax subtracts the dot product of its output and that output's gradient.
            let probabilities_dot: f32 =
                (0..expert_count).map(|expert| probabilities[expert] * grad_probability(expert)).sum();
            let weights_dot: f32 = slots.clone().map(|slot| weights[slot] * grad_weights[slot]).sum();
            // Normalised weights are a softmax over the chosen experts alone.
            let dot_for_every_expert = if choices.is_normalized { 0.0 } else { weights_dot };
            let dot_for_chosen_experts = if choices.is_normalized { weights_dot } else { 0.0 };

            for expert in 0..expert_count {
                row[expert] =
                    probabilities[expert] * (grad_probability(expert) - probabilities_dot - dot_for_every_expert);
            }
            for slot in slots {
                row[experts[slot] as usize] += weights[slot] * (grad_weights[slot] - dot_for_chosen_experts);
            }
        }
    });
    Ok(())
}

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
