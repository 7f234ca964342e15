//! A layer norm measures from the row's first element, so that a large mean costs no precision.

use super::{Gradients, Norm, Normalization};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{Ahead, F, Floats, add_to, carve, carved, dispatch, for_lanes, round_to};
use crate::kernels::quantize::cpu::{Extras, produce};
use crate::kernels::quantize::{Emit, Emitted, convert};
use crate::tensor::{DType, Shape, Tensor};

/// The mean, less the origin, and the inverse deviation.
const STATISTICS: usize = 2;

impl Norm<'_> {
    fn factors(self, cpu: Cpu<'_>, columns: usize) -> Result<Tensor> {
        let Some(gamma) = self.gamma else { return Tensor::full(cpu.device, &[columns], DType::F32, 1.0) };
        let mut factors = convert(cpu.device, gamma, DType::F32)?;
        if self.zero_centered {
            factors.host_mut::<f32>()?.iter_mut().for_each(|factor| *factor += 1.0);
        }
        Ok(factors)
    }

    fn origin(self, row: &[f32]) -> f32 {
        if self.kind == Normalization::Layer { row[0] } else { 0.0 }
    }
}

pub fn forward(
    cpu: Cpu<'_>,
    norm: Norm<'_>,
    input: &Tensor,
    beta: Option<&Tensor>,
    emit: &Emit,
) -> Result<(Emitted, Tensor)> {
    let from = Floats::of(cpu.isa, input);
    let columns = input.shape().columns();
    let gamma = norm.factors(cpu, columns)?;
    let beta = beta.map_or_else(
        || Tensor::zeros(cpu.device, &[columns], DType::F32),
        |beta| convert(cpu.device, beta, DType::F32),
    )?;
    let gamma = gamma.host::<f32>();
    let beta = beta.host::<f32>();
    let extras = Extras { scratch: columns, statistics: STATISTICS, sums: 0 };
    let produced = produce(cpu, input.shape(), emit, extras, &|row| {
        let x = from.get(row.index * columns, row.scratch);
        let origin = norm.origin(x);
        let next = from.ahead((row.index + 1) * columns);
        // Each pass fetches something, so that memory is never idle.
        let output = Ahead::of(row.values);
        dispatch!(cpu.isa, |s| {
            let mut sum = F::all(s, 0.0);
            let mut squares = F::all(s, 0.0);
            if norm.kind == Normalization::Layer {
                for_lanes!(s, columns, |at| {
                    output.fetch(at.start / 2);
                    sum += at.or(at.load(x) - origin, 0.0)
                });
            }
            let mean = sum.sum() / columns as f32;
            for_lanes!(s, columns, |at| {
                output.fetch(if norm.kind == Normalization::Layer { (columns + at.start) / 2 } else { at.start });
                let centred = at.or(at.load(x) - origin - mean, 0.0);
                squares = centred.mul_add(centred, squares);
            });
            let inverse = 1.0 / (squares.sum() / norm.divisor(columns) + norm.epsilon).sqrt();
            for_lanes!(s, columns, |at| {
                next.fetch(at.start);
                at.store(row.values, ((at.load(x) - origin - mean) * inverse).mul_add(at.load(gamma), at.load(beta)))
            });
            row.statistics.copy_from_slice(&[mean, inverse]);
        });
    })?;
    Ok((produced.emitted, produced.statistics.expect("statistics were asked for")))
}

pub fn backward(
    cpu: Cpu<'_>,
    norm: Norm<'_>,
    [input, statistics, gradient]: [&Tensor; 3],
    skipped: Option<&Tensor>,
) -> Result<Gradients> {
    let isa = cpu.isa;
    let columns = input.shape().columns();
    let dtype = input.dtype();
    let gamma = norm.factors(cpu, columns)?;
    let gamma = gamma.host::<f32>();
    let statistics = statistics.host::<[f32; STATISTICS]>();
    let extras = Extras { scratch: carved(&[columns; 2]), statistics: 0, sums: 2 * columns };
    let produced = produce(cpu, input.shape(), &Emit::dense(dtype), extras, &|row| {
        let [x_room, dy_room] = carve(row.scratch, [columns; 2]);
        let first = row.index * columns;
        let x = Floats::of(isa, input).get(first, x_room);
        let dy = Floats::of(isa, gradient).get(first, dy_room);
        let origin = norm.origin(x);
        let [mean, inverse] = statistics[row.index];
        let [next_x, next_dy] = [input, gradient].map(|tensor| Floats::of(isa, tensor).ahead(first + columns));
        let output = Ahead::of(row.values);
        let (gamma_sums, beta_sums) = row.sums.split_at_mut(columns);
        dispatch!(isa, |s| {
            let mut sum = F::all(s, 0.0);
            let mut aligned = F::all(s, 0.0);
            for_lanes!(s, columns, |at| {
                let normed = at.or((at.load(x) - origin - mean) * inverse, 0.0);
                let dy = at.load(dy);
                output.fetch(at.start);
                next_x.fetch(at.start);
                at.add_to(gamma_sums, dy * normed);
                at.add_to(beta_sums, dy);
                sum += dy * at.load(gamma);
                aligned = (dy * at.load(gamma)).mul_add(normed, aligned);
            });
            let shift = if norm.kind == Normalization::Layer { sum.sum() / columns as f32 } else { 0.0 };
            let aligned = aligned.sum() / norm.divisor(columns);
            for_lanes!(s, columns, |at| {
                next_dy.fetch(at.start);
                let normed = (at.load(x) - origin - mean) * inverse;
                at.store(row.values, normed.mul_add(-aligned, at.load(dy) * at.load(gamma) - shift) * inverse);
            });
        });
        if let Some(skipped) = skipped {
            round_to(isa, dtype, row.values);
            add_to(isa, row.values, Floats::of(isa, skipped).get(first, x_room));
        }
    })?;
    let shape = Shape::new(&[columns])?;
    let sums = produced.sums.expect("a norm has at least one column to sum");
    Ok(Gradients {
        input: produced.emitted.into_dense()?,
        parameters: [0, columns].map(|first| sums.view(first, shape)).to_vec(),
    })
}
