//! Normalisation on the CPU.
//!
//! LayerNorm measures each row from an origin, its first element, which keeps precision when the mean is large.
//! Differences from an outlying first element round at its size, which would show in outputs near zero. So the forward
//! pass measures once more, from the mean that it has found.

use super::{ForwardOutputs, Gradients, Norm, Normalization};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{
    F, Floats, PrefetchStream, add_to, dispatch, for_lanes, round_to, scratch_length, split_scratch,
};
use crate::kernels::quantize::cpu::{Extras, produce};
use crate::kernels::quantize::{Emit, convert};
use crate::tensor::{DType, Shape, Tensor};

/// The floats saved for each row: the mean's offset from the origin, and the inverse standard deviation.
const STATISTICS_PER_ROW: usize = 2;

impl Norm<'_> {
    /// What each column is multiplied by, in f32.
    fn effective_gamma(self, cpu: Cpu<'_>, columns: usize) -> Result<Tensor> {
        let Some(gamma) = self.gamma else { return Tensor::full(cpu.device, &[columns], DType::F32, 1.0) };
        let mut factors = convert(cpu.device, gamma, DType::F32)?;
        if self.is_zero_centered {
            for factor in factors.host_mut::<f32>()? {
                *factor += 1.0;
            }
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
) -> Result<ForwardOutputs> {
    let floats = Floats::of(cpu.isa, input);
    let columns = input.shape().columns();
    let gamma = norm.effective_gamma(cpu, columns)?;
    let beta = match beta {
        Some(beta) => convert(cpu.device, beta, DType::F32)?,
        None => Tensor::zeros(cpu.device, &[columns], DType::F32)?,
    };
    let gamma = gamma.host::<f32>();
    let beta = beta.host::<f32>();
    let extras = Extras { scratch: columns, statistics: STATISTICS_PER_ROW, sums: 0 };

    let produced = produce(cpu, input.shape(), emit, extras, &|row| {
        let x = floats.get(row.index * columns, row.scratch);
        let origin = norm.origin(x);
        let prefetch_next_x = floats.prefetch_stream((row.index + 1) * columns);
        // Each pass over the row prefetches something, so that memory is never idle. The passes before the last share
        // the output between them.
        let prefetch_output = PrefetchStream::of(row.values);
        dispatch!(cpu.isa, |s| {
            let mut sum = F::all(s, 0.0);
            let mut squares = F::all(s, 0.0);
            if norm.kind == Normalization::Layer {
                for_lanes!(s, columns, |at| {
                    prefetch_output.fetch(at.start / 2);
                    sum += at.pad_with(at.load(x) - origin, 0.0)
                });
            }
            let rough_mean = origin + sum.sum() / columns as f32;
            let mut remainders = F::all(s, 0.0);
            for_lanes!(s, columns, |at| {
                prefetch_output.fetch(if norm.kind == Normalization::Layer {
                    (columns + at.start) / 2
                } else {
                    at.start
                });
                let centered = at.pad_with(at.load(x) - rough_mean, 0.0);
                remainders += centered;
                squares = centered.mul_add(centered, squares);
            });
            let correction = if norm.kind == Normalization::Layer { remainders.sum() / columns as f32 } else { 0.0 };
            // Rounding may take it below zero. Unlike `max`, `clamp` keeps a NaN.
            let variance = (squares.sum() / norm.divisor(columns) - correction * correction).clamp(0.0, f32::INFINITY);
            let inverse_std = 1.0 / (variance + norm.epsilon).sqrt();
            for_lanes!(s, columns, |at| {
                prefetch_next_x.fetch(at.start);
                let normed = (at.load(x) - rough_mean - correction) * inverse_std;
                at.store(row.values, normed.mul_add(at.load(gamma), at.load(beta)))
            });
            row.statistics.copy_from_slice(&[rough_mean - origin + correction, inverse_std]);
        });
    })?;
    Ok(ForwardOutputs {
        emitted: produced.emitted,
        statistics: produced.statistics.expect("statistics were asked for"),
    })
}

/// With `n` the normalised input and `g = dy * gamma`, `dx = (g - mean(g) - n * mean(g * n)) * inverse_std`.
pub fn backward(
    cpu: Cpu<'_>,
    norm: Norm<'_>,
    input: &Tensor,
    statistics: &Tensor,
    grad_output: &Tensor,
    grad_residual: Option<&Tensor>,
) -> Result<Gradients> {
    let isa = cpu.isa;
    let columns = input.shape().columns();
    let dtype = input.dtype();
    let gamma = norm.effective_gamma(cpu, columns)?;
    let gamma = gamma.host::<f32>();
    let statistics = statistics.host::<[f32; STATISTICS_PER_ROW]>();
    let extras = Extras { scratch: scratch_length(&[columns; 2]), statistics: 0, sums: 2 * columns };

    let produced = produce(cpu, input.shape(), &Emit::dense(dtype), extras, &|row| {
        let [x_buffer, dy_buffer] = split_scratch(row.scratch, [columns; 2]);
        let first = row.index * columns;
        let x = Floats::of(isa, input).get(first, x_buffer);
        let dy = Floats::of(isa, grad_output).get(first, dy_buffer);
        let origin = norm.origin(x);
        let [mean_offset, inverse_std] = statistics[row.index];
        let prefetch_next_x = Floats::of(isa, input).prefetch_stream(first + columns);
        let prefetch_next_dy = Floats::of(isa, grad_output).prefetch_stream(first + columns);
        let prefetch_output = PrefetchStream::of(row.values);
        let (dgamma, dbeta) = row.sums.split_at_mut(columns);
        dispatch!(isa, |s| {
            let mut sum_g = F::all(s, 0.0);
            let mut sum_gn = F::all(s, 0.0);
            for_lanes!(s, columns, |at| {
                let normed = at.pad_with((at.load(x) - origin - mean_offset) * inverse_std, 0.0);
                let dy = at.load(dy);
                prefetch_output.fetch(at.start);
                prefetch_next_x.fetch(at.start);
                at.add_to(dgamma, dy * normed);
                at.add_to(dbeta, dy);
                sum_g += dy * at.load(gamma);
                sum_gn = (dy * at.load(gamma)).mul_add(normed, sum_gn);
            });
            let mean_g = if norm.kind == Normalization::Layer { sum_g.sum() / columns as f32 } else { 0.0 };
            let mean_gn = sum_gn.sum() / norm.divisor(columns);
            for_lanes!(s, columns, |at| {
                prefetch_next_dy.fetch(at.start);
                let normed = (at.load(x) - origin - mean_offset) * inverse_std;
                let g = at.load(dy) * at.load(gamma);
                at.store(row.values, normed.mul_add(-mean_gn, g - mean_g) * inverse_std);
            });
        });
        if let Some(grad_residual) = grad_residual {
            round_to(isa, dtype, row.values);
            add_to(isa, row.values, Floats::of(isa, grad_residual).get(first, x_buffer));
        }
    })?;

    let shape = Shape::new(&[columns])?;
    let sums = produced.sums.expect("a norm has at least one column to sum");
    Ok(Gradients {
        input: produced.emitted.into_dense()?,
        partial_dgamma: sums.view(0, shape),
        partial_dbeta: sums.view(columns, shape),
    })
}
