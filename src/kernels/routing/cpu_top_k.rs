//! The router's scores, its choice of experts and their weights, on the CPU.

use super::cpu::TOKENS_PER_TASK;
use super::{GroupLimit, SUM_EPSILON, Scoring, TopK, TopKGradients, TopKRule};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes, scratch_length, split_scratch};
use crate::kernels::cross_entropy::cpu::Softmax;
use crate::tensor::Tensor;

pub fn forward(cpu: Cpu<'_>, logits: &Tensor, selection_bias: Option<&Tensor>, choices: &mut TopK) -> Result<()> {
    let isa = cpu.isa;
    let expert_count = logits.shape().columns();
    let rule = choices.rule;
    let top_k = rule.top_k;
    let probabilities = choices.probabilities.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK * expert_count);
    let experts = choices.experts.host_mut::<i32>()?.chunks_mut(TOKENS_PER_TASK * top_k);
    let weights = choices.weights.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK * top_k);
    let complements = choices.sigmoid_complements.as_mut().map(Tensor::host_mut::<f32>).transpose()?;
    // Under a softmax there are none, and every task gets an empty slice.
    let complements = complements.unwrap_or_default().chunks_mut(TOKENS_PER_TASK * expert_count);
    let complements = complements.chain(std::iter::repeat_with(Default::default));
    let tasks = probabilities.zip(complements).zip(experts.zip(weights)).enumerate();

    let GroupLimit { groups, top_groups } = rule.group_limit.unwrap_or(GroupLimit { groups: 0, top_groups: 0 });
    let scratch_lengths = [expert_count, groups, top_groups];
    let work = 16 * logits.shape().elements();
    cpu.for_each_with_scratch(work, scratch_length(&scratch_lengths), tasks, |(task, outputs), scratch| {
        let ((probabilities, complements), (experts, weights)) = outputs;
        let [ranks, group_scores, best_groups] = split_scratch(scratch, scratch_lengths);
        // The logits are turned into scores in place, and those into probabilities.
        Floats::of(isa, logits).read(task * TOKENS_PER_TASK * expert_count, probabilities);
        let slots = experts.chunks_mut(top_k).zip(weights.chunks_mut(top_k));
        for (token, (row, (experts, weights))) in probabilities.chunks_mut(expert_count).zip(slots).enumerate() {
            ranks.copy_from_slice(row);
            let score_sum = match rule.scoring {
                Scoring::Softmax => softmax(isa, row),
                Scoring::Sigmoid => sigmoid(isa, row, &mut complements[token * expert_count..]),
            };

            if rule.ranks_by_score(selection_bias) {
                ranks.copy_from_slice(row);
            }
            if let Some(bias) = selection_bias.map(Tensor::host::<f32>) {
                dispatch!(isa, |s| for_lanes!(s, expert_count, |at| at.add_to(ranks, at.load(bias))));
            }
            if groups > 0 {
                hide_other_groups(ranks, group_scores, bytemuck::cast_slice_mut(best_groups));
            }
            find_top_k(ranks, experts);

            weigh(&rule, row, experts, weights);
            if rule.scoring == Scoring::Sigmoid {
                dispatch!(isa, |s| for_lanes!(s, expert_count, |at| at.store(row, at.load(row) / score_sum)));
            }
        }
    })
}

/// Turns logits into their softmax, and returns its sum.
fn softmax(isa: Isa, row: &mut [f32]) -> f32 {
    let Softmax { max_logit, sum_exp } = Softmax::of(isa, row);
    let inverse_sum = sum_exp.recip();
    dispatch!(isa, |s| for_lanes!(s, row.len(), |at| at.store(row, (at.load(row) - max_logit).exp() * inverse_sum)));
    1.0
}

/// Turns logits into their sigmoids, and returns the sum of those.
fn sigmoid(isa: Isa, row: &mut [f32], complements: &mut [f32]) -> f32 {
    dispatch!(isa, |s| {
        let mut sum = F::all(s, 0.0);
        for_lanes!(s, row.len(), |at| {
            let (score, complement) = at.load(row).sigmoid();
            at.store(row, score);
            at.store(complements, complement);
            sum += at.pad_with(score, 0.0);
        });
        sum.sum() + SUM_EPSILON
    })
}

/// Gives the rank minus infinity to the experts outside the best groups. The last two arguments are scratch memory.
fn hide_other_groups(ranks: &mut [f32], group_scores: &mut [f32], best_groups: &mut [i32]) {
    let group_size = ranks.len() / group_scores.len();
    for (score, group) in group_scores.iter_mut().zip(ranks.chunks(group_size)) {
        let best_two = &mut [0; 2][..group_size.min(2)];
        find_top_k(group, best_two);
        *score = best_two.iter().map(|&expert| group[expert as usize]).sum();
    }
    find_top_k(group_scores, best_groups);
    best_groups.sort_unstable();
    for (index, group) in ranks.chunks_mut(group_size).enumerate() {
        if best_groups.binary_search(&(index as i32)).is_err() {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

/// Fills `best` with the indices of the largest `values`, by insertion.
fn find_top_k(values: &[f32], best: &mut [i32]) {
    // This ranks NaN last.
    let value = |index: usize| values[index].max(f32::NEG_INFINITY);
    for index in 0..values.len() {
        let rank = best[..index.min(best.len())].partition_point(|&other| value(other as usize) >= value(index));
        if rank < best.len() {
            best.copy_within(rank..best.len() - 1, rank + 1);
            best[rank] = index as i32;
        }
    }
}

/// Fills one token's `weights` from the `scores` of its chosen `experts`.
fn weigh(rule: &TopKRule, scores: &[f32], experts: &[i32], weights: &mut [f32]) {
    let chosen = experts.iter().map(|&expert| scores[expert as usize]);
    let divisor = if rule.is_normalized { chosen.clone().sum::<f32>() + SUM_EPSILON } else { 1.0 };
    for (weight, score) in weights.iter_mut().zip(chosen) {
        *weight = score / divisor * rule.scaling_factor;
    }
}

/// Finds the gradient of each score's logarithm. Under a softmax that logarithm is the logit less a term that all
/// experts share, and under a sigmoid its derivative is one minus the score.
pub fn backward(cpu: Cpu<'_>, choices: &TopK, gradients: TopKGradients<'_>, grad_logits: &mut Tensor) -> Result<()> {
    let expert_count = grad_logits.shape()[1];
    let TopKRule { top_k, scoring, is_normalized, scaling_factor, .. } = choices.rule;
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

            // The backward pass of a division by a sum subtracts the dot product of its output and that output's
            // gradient. Normalised weights were divided by the chosen scores' sum. Other weights of a softmax were
            // divided by the sum of all.
            let probabilities_dot: f32 =
                (0..expert_count).map(|expert| probabilities[expert] * grad_probability(expert)).sum();
            let weights_dot: f32 = slots.clone().map(|slot| weights[slot] * grad_weights[slot]).sum();
            let dot_for_every_expert = if !is_normalized && scoring == Scoring::Softmax { weights_dot } else { 0.0 };
            let dot_for_chosen_experts = if is_normalized { weights_dot / scaling_factor } else { 0.0 };

            for expert in 0..expert_count {
                row[expert] =
                    probabilities[expert] * (grad_probability(expert) - probabilities_dot - dot_for_every_expert);
            }
            for slot in slots {
                row[experts[slot] as usize] += weights[slot] * (grad_weights[slot] - dot_for_chosen_experts);
            }
            if let Some(complements) = &choices.sigmoid_complements {
                let complements = &complements.host::<f32>()[token * expert_count..];
                row.iter_mut().zip(complements).for_each(|(gradient, complement)| *gradient *= complement);
            }
        }
    });
    Ok(())
}
