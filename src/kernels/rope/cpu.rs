//! Rotary position embedding on the CPU. A token's sines and cosines are computed once for all its heads.

use std::f64::consts::TAU;

use super::{Positions, Rotation};
use crate::device::Cpu;
use crate::error::{Result, ensure};
use crate::kernels::cpu::{Floats, dispatch, for_lanes, scratch_length, split_scratch};
use crate::kernels::heads::HeadSelection;
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::{Shape, Tensor};

impl Rotation {
    fn position(&self, token: usize) -> f64 {
        let index = self.tokens.locate(token).position;
        match &self.positions {
            Positions::Sequential => index as f64,
            Positions::PerDocument(offsets) => {
                let offsets = offsets.host::<i32>();
                let earlier_starts = &offsets[..offsets.partition_point(|&start| start as usize <= index)];
                index as f64 - f64::from(earlier_starts.last().copied().unwrap_or(0))
            }
            Positions::Explicit(positions) => positions.host::<i32>()[token].into(),
        }
    }

    fn check_positions(&self, token_count: usize, table_rows: usize) -> Result<()> {
        for token in 0..token_count {
            let position = self.position(token);
            ensure!(
                (0.0..table_rows as f64).contains(&position),
                Data,
                "rope",
                "token {token} is at position {position}, but the table has angles for 0..{table_rows}"
            );
        }
        Ok(())
    }
}

/// What one token multiplies one channel of each pair by: the channel itself by the cosine, its partner by the sine.
struct Factors<'a> {
    sines: &'a mut [f32],
    cosines: &'a mut [f32],
}

/// The [`Factors`] of the pairs' first channels and of their second ones.
struct PairFactors<'a> {
    first: Factors<'a>,
    second: Factors<'a>,
}

impl<'a> PairFactors<'a> {
    fn new(scratch: &'a mut [f32], pairs: usize) -> Self {
        let [sines, cosines, second_sines, second_cosines] = split_scratch(scratch, [pairs; 4]);
        Self { first: Factors { sines, cosines }, second: Factors { sines: second_sines, cosines: second_cosines } }
    }

    fn fill_from_frequencies(&mut self, frequencies: &[f64], position: f64, magnitude: f32) {
        let Self { first, second } = self;
        for (pair, turns) in frequencies.iter().map(|frequency| frequency * position).enumerate() {
            // Whole turns are dropped in f64, so far positions are as accurate as near ones.
            let angle = ((turns - turns.round()) * TAU) as f32;
            let (sine, cosine) = angle.sin_cos();
            first.sines[pair] = sine * magnitude;
            first.cosines[pair] = cosine * magnitude;
        }
        second.sines.copy_from_slice(first.sines);
        second.cosines.copy_from_slice(first.cosines);
    }

    /// `angles` has one for each rotated channel.
    fn fill_from_angles(&mut self, angles: &[f32], rotation: &Rotation, is_inverse: bool) {
        let Self { first, second } = self;
        let Rotation { magnitude, is_interleaved, .. } = *rotation;
        let pairs = angles.len() / 2;
        for pair in 0..pairs {
            let channels = if is_interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pair + pairs] };
            let [first_angle, second_angle] = channels.map(|channel| angles[channel]);
            let (sine, cosine) = first_angle.sin_cos();
            // In the usual tables a pair shares its angle.
            let (second_sine, second_cosine) =
                if second_angle == first_angle { (sine, cosine) } else { second_angle.sin_cos() };
            let sines = if is_inverse { [-second_sine, -sine] } else { [sine, second_sine] };
            first.sines[pair] = sines[0] * magnitude;
            second.sines[pair] = sines[1] * magnitude;
            first.cosines[pair] = cosine * magnitude;
            second.cosines[pair] = second_cosine * magnitude;
        }
    }
}

pub fn rotate(
    cpu: Cpu<'_>,
    rotation: &Rotation,
    input: &Tensor,
    heads: HeadSelection,
    is_inverse: bool,
) -> Result<Tensor> {
    let shape = input.shape();
    let pairs = rotation.pairs();
    if shape.elements() == 0 {
        return Ok(input.clone());
    }
    let channels = shape.columns();
    let columns = shape[shape.len() - 2..].iter().product();
    let frequencies = rotation.turns_per_position(is_inverse);
    let token_rows = Shape::new(&[shape.elements() / columns, columns])?;
    if let Some(table) = &rotation.angle_table {
        rotation.check_positions(token_rows[0], table.shape()[0])?;
    }
    let emitted = emit_rows(cpu, &token_rows, &Emit::dense(input.dtype()), scratch_length(&[pairs; 4]), &|row| {
        let mut factors = PairFactors::new(row.scratch, pairs);
        let position = rotation.position(row.index);
        if let Some(table) = &rotation.angle_table {
            let angles = &table.host::<f32>()[position as usize * 2 * pairs..][..2 * pairs];
            factors.fill_from_angles(angles, rotation, is_inverse);
        } else {
            factors.fill_from_frequencies(&frequencies, position, rotation.magnitude);
        }
        let PairFactors { first, second } = factors;

        Floats::of(cpu.isa, input).read(row.index * columns, row.values);
        dispatch!(cpu.isa, |s| for head in 0..heads.selected_heads() {
            let head = &mut row.values[heads.index_in_token(head) * channels..][..channels];
            if rotation.is_interleaved {
                let firsts = first.sines.iter().zip(&*first.cosines);
                let seconds = second.sines.iter().zip(&*second.cosines);
                for ((pair, (sine, cosine)), (second_sine, second_cosine)) in
                    head.chunks_exact_mut(2).zip(firsts).zip(seconds)
                {
                    let a = pair[0];
                    let b = pair[1];
                    pair[0] = a * cosine - b * sine;
                    pair[1] = b * second_cosine + a * second_sine;
                }
                continue;
            }
            let (front, back) = head.split_at_mut(pairs);
            for_lanes!(s, pairs, |at| {
                let a = at.load(front);
                let b = at.load(back);
                at.store(front, a * at.load(first.cosines) - b * at.load(first.sines));
                at.store(back, b * at.load(second.cosines) + a * at.load(second.sines));
            });
        });
    });
    emitted?.into_dense()?.reshape(shape)
}
