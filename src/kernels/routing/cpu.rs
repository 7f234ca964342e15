use super::{Choices, Sorted};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, carve, carved, dispatch, for_lanes};
use crate::kernels::cross_entropy::cpu::softmax_terms;
use crate::kernels::embedding::cpu::check_range;
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::{Shape, Tensor};

const TOKENS_PER_TASK: usize = 64;

pub fn choose(cpu: Cpu<'_>, logits: &Tensor, choices: &mut Choices) -> Result<()> {
    let count = logits.shape().columns();
    let top_k = choices.experts.shape()[1];
    let normalizes = choices.normalizes;
    let tasks = choices.probabilities.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK * count).enumerate();
    let tasks = tasks.zip(choices.experts.host_mut::<i32>()?.chunks_mut(TOKENS_PER_TASK * top_k));
    let tasks = tasks.zip(choices.weights.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK * top_k));
    cpu.for_each(16 * logits.shape().elements(), tasks, |(((task, probabilities), experts), weights)| {
        Floats::of(cpu.isa, logits).read(task * TOKENS_PER_TASK * count, probabilities);
        for ((row, experts), weights) in
            probabilities.chunks_mut(count).zip(experts.chunks_mut(top_k)).zip(weights.chunks_mut(top_k))
        {
            pick(row, experts);
            let [largest, sum] = softmax_terms(cpu.isa, row);
            let factor = sum.recip();
            dispatch!(cpu.isa, |s| for_lanes!(s, count, |at| {
                let probabilities = (at.load(row) - largest).exp() * factor;
                at.store(row, probabilities)
            }));
            let divisor = if normalizes { experts.iter().map(|&expert| row[expert as usize]).sum() } else { 1.0 };
            weights.iter_mut().zip(experts).for_each(|(weight, expert)| *weight = row[*expert as usize] / divisor);
        }
    });
    Ok(())
}

/// Inserts each expert into the list of the best so far.
fn pick(logits: &[f32], best: &mut [i32]) {
    let key = |expert: usize| logits[expert].max(f32::NEG_INFINITY);
    for expert in 0..logits.len() {
        let place = best[..expert.min(best.len())].partition_point(|&other| key(other as usize) >= key(expert));
        if place < best.len() {
            best.copy_within(place..best.len() - 1, place + 1);
            best[place] = expert as i32;
        }
    }
}

pub fn choose_backward(
    cpu: Cpu<'_>,
    choices: &Choices,
    (of_probabilities, stride): (Option<&Tensor>, usize),
    of_weights: Option<&Tensor>,
    gradient: &mut Tensor,
) -> Result<()> {
    let count = gradient.shape()[1];
    let top_k = choices.experts.shape()[1];
    let experts = choices.experts.host::<i32>();
    let weights = choices.weights.host::<f32>();
    let work = 4 * gradient.shape().elements();
    let tasks = gradient.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK * count);
    cpu.for_each(work, tasks.enumerate(), |(task, rows)| {
        for (token, row) in (task * TOKENS_PER_TASK..).zip(rows.chunks_mut(count)) {
            let probabilities = &choices.probabilities.host::<f32>()[token * count..][..count];
            let given = |expert: usize| of_probabilities.map_or(0.0, |all| all.host::<f32>()[token * stride + expert]);
            let slots = of_weights
                .into_iter()
                .flat_map(|all| (token * top_k..(token + 1) * top_k).map(|slot| (slot, all.host::<f32>()[slot])));
            let of_all: f32 = (0..count).map(|expert| probabilities[expert] * given(expert)).sum();
            let of_chosen: f32 = slots.clone().map(|(slot, given)| weights[slot] * given).sum();
            let (among_all, among_chosen) = if choices.normalizes { (0.0, of_chosen) } else { (of_chosen, 0.0) };
            (0..count).for_each(|expert| row[expert] = probabilities[expert] * (given(expert) - of_all - among_all));
            slots.for_each(|(slot, given)| row[experts[slot] as usize] += weights[slot] * (given - among_chosen));
        }
    });
    Ok(())
}

pub fn sort(_: Cpu<'_>, experts: &Tensor, sorted: &mut Sorted) -> Result<()> {
    let experts = experts.host::<i32>();
    let mut next = vec![0; sorted.counts.shape()[0]];
    check_range("Permutation", experts, next.len())?;
    experts.iter().for_each(|&expert| next[expert as usize] += 1);
    let offsets = sorted.offsets.host_mut::<i32>()?;
    let counts = sorted.counts.host_mut::<f32>()?;
    offsets[0] = 0;
    for (expert, next) in next.iter_mut().enumerate() {
        (counts[expert], offsets[expert + 1], *next) = (*next as f32, offsets[expert] + *next, offsets[expert]);
    }
    let slots = sorted.slots.host_mut::<i32>()?;
    let places = sorted.places.host_mut::<i32>()?;
    for (slot, &expert) in experts.iter().enumerate() {
        let next = &mut next[expert as usize];
        (slots[*next as usize], places[slot], *next) = (slot as i32, *next, *next + 1);
    }
    Ok(())
}

pub fn balance(_: Cpu<'_>, given: [&Tensor; 2], top_k: usize, [loss, slopes]: &mut [Tensor; 2]) -> Result<()> {
    let [counts, sums] = given.map(Tensor::host::<f32>);
    let slopes = slopes.host_mut::<f32>()?;
    let slots = counts.iter().sum::<f32>().max(1.0);
    slopes
        .iter_mut()
        .zip(counts)
        .for_each(|(slope, count)| *slope = count / slots * (counts.len() * top_k) as f32 / slots);
    loss.host_mut::<f32>()?[0] = slopes.iter().zip(sums).map(|(slope, sum)| slope * sum).sum();
    Ok(())
}

fn weight(weights: Option<&Tensor>, slot: usize) -> f32 {
    weights.map_or(1.0, |all| all.host::<f32>()[slot])
}

pub fn spread(
    cpu: Cpu<'_>,
    tokens: &Tensor,
    sorted: &Sorted,
    weights: Option<&Tensor>,
    shape: &Shape,
) -> Result<Tensor> {
    let columns = shape.columns();
    let top_k = sorted.places.shape()[1];
    let emitted = emit_rows(cpu, shape, &Emit::dense(tokens.dtype()), columns, &|row| {
        let slot = sorted.slots.host::<i32>()[row.index] as usize;
        let x = Floats::of(cpu.isa, tokens).get(slot / top_k * columns, row.scratch);
        let weight = weight(weights, slot);
        dispatch!(cpu.isa, |s| for_lanes!(s, columns, |at| at.store(row.values, at.load(x) * weight)));
    });
    emitted?.into_dense()
}

pub fn combine(
    cpu: Cpu<'_>,
    rows: &Tensor,
    sorted: &Sorted,
    weights: Option<&Tensor>,
    shape: &Shape,
) -> Result<Tensor> {
    let columns = shape.columns();
    let top_k = sorted.places.shape()[1];
    let emitted = emit_rows(cpu, shape, &Emit::dense(rows.dtype()), columns, &|row| {
        row.values.fill(0.0);
        for slot in row.index * top_k..(row.index + 1) * top_k {
            let place = sorted.places.host::<i32>()[slot] as usize;
            let x = Floats::of(cpu.isa, rows).get(place * columns, row.scratch);
            let weight = weight(weights, slot);
            dispatch!(cpu.isa, |s| for_lanes!(s, columns, |at| {
                let sum = at.load(row.values) + at.load(x) * weight;
                at.store(row.values, sum)
            }));
        }
    });
    emitted?.into_dense()
}

pub fn dots(cpu: Cpu<'_>, [tokens, rows]: [&Tensor; 2], sorted: &Sorted, dots: &mut Tensor) -> Result<()> {
    let columns = rows.shape().columns();
    let top_k = dots.shape()[1];
    let tasks = dots.host_mut::<f32>()?.chunks_mut(TOKENS_PER_TASK).enumerate();
    cpu.for_each_with_scratch(rows.shape().elements(), carved(&[columns; 2]), tasks, |(task, dots), scratch| {
        let [for_token, for_row] = carve(scratch, [columns; 2]);
        for (slot, dot) in (task * TOKENS_PER_TASK..).zip(dots) {
            let x = Floats::of(cpu.isa, tokens).get(slot / top_k * columns, for_token);
            let y = Floats::of(cpu.isa, rows).get(sorted.places.host::<i32>()[slot] as usize * columns, for_row);
            *dot = dispatch!(cpu.isa, |s| {
                let mut sum = F::all(s, 0.0);
                for_lanes!(s, columns, |at| sum += at.or(at.load(x) * at.load(y), 0.0));
                sum.sum()
            });
        }
    })
}
