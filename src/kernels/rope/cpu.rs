//! Rotary position embedding on the CPU. A token's sines and cosines are computed once for all its heads.

use std::f64::consts::TAU;

use super::{Positions, Rotation};
use crate::device::Cpu;
use crate::error::Result;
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
}

pub fn rotate(
    cpu: Cpu<'_>,
    rotation: &Rotation,
    input: &Tensor,
    heads: HeadSelection,
    is_inverse: bool,
) -> Result<Tensor> {
    let shape = input.shape();
    let pairs = rotation.frequencies.len();
    if shape.elements() == 0 {
        return Ok(input.clone());
    }
    let channels = shape.columns();
    let columns = shape[shape.len() - 2..].iter().product();
    let frequencies = rotation.turns_per_position(is_inverse);
    let token_rows = Shape::new(&[shape.elements() / columns, columns])?;
    let emitted = emit_rows(cpu, &token_rows, &Emit::dense(input.dtype()), scratch_length(&[pairs; 2]), &|row| {
        let [sines, cosines] = split_scratch(row.scratch, [pairs; 2]);
        let position = rotation.position(row.index);
        for (pair, turns) in frequencies.iter().map(|frequency| frequency * position).enumerate() {
            // Whole turns are dropped in f64, so far positions are as accurate as near ones.
            let angle = ((turns - turns.round()) * TAU) as f32;
            let (sine, cosine) = angle.sin_cos();
            sines[pair] = sine * rotation.magnitude;
            cosines[pair] = cosine * rotation.magnitude;
        }

        Floats::of(cpu.isa, input).read(row.index * columns, row.values);
        dispatch!(cpu.isa, |s| for head in 0..heads.selected_heads() {
            let head = &mut row.values[heads.index_in_token(head) * channels..][..channels];
            if rotation.is_interleaved {
                for ((pair, sine), cosine) in head.chunks_exact_mut(2).zip(&*sines).zip(&*cosines) {
                    let a = pair[0];
                    let b = pair[1];
                    pair[0] = a * cosine - b * sine;
                    pair[1] = b * cosine + a * sine;
                }
                continue;
            }
            let (front, back) = head.split_at_mut(pairs);
            for_lanes!(s, pairs, |at| {
                let a = at.load(front);
                let b = at.load(back);
                let sine = at.load(sines);
                let cosine = at.load(cosines);
                at.store(front, a * cosine - b * sine);
                at.store(back, b * cosine + a * sine);
            });
        });
    });
    emitted?.into_dense()?.reshape(shape)
}
