use std::f64::consts::TAU;

use super::{Positions, Rotation};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{Floats, carve, carved, dispatch, for_lanes};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cpu::emit_rows;
use crate::tensor::{Shape, Tensor};

impl Rotation {
    fn position(&self, token: usize) -> f64 {
        let index = self.tokens.locate(token).1;
        match &self.positions {
            Positions::Counted => index as f64,
            Positions::InDocuments(offsets) => {
                let offsets = offsets.host::<i32>();
                let started = &offsets[..offsets.partition_point(|&start| start as usize <= index)];
                index as f64 - f64::from(started.last().copied().unwrap_or(0))
            }
            Positions::Given(positions) => positions.host::<i32>()[token].into(),
        }
    }
}

pub fn rotate(cpu: Cpu<'_>, rotation: &Rotation, input: &Tensor, inverse: bool) -> Result<Tensor> {
    let shape = input.shape();
    let pairs = rotation.width / 2;
    if shape.elements() == 0 {
        return Ok(input.clone());
    }
    let channels = shape.columns();
    let columns = shape[shape.len() - 2..].iter().product();
    let turns = rotation.turns_per_position(inverse);
    let by_token = Shape::new(&[shape.elements() / columns, columns])?;
    let emitted = emit_rows(cpu, &by_token, &Emit::dense(input.dtype()), carved(&[pairs; 2]), &|row| {
        let [sines, cosines] = carve(row.scratch, [pairs; 2]);
        let position = rotation.position(row.index);
        for (pair, turns) in turns.iter().map(|rate| rate * position).enumerate() {
            (sines[pair], cosines[pair]) = (((turns - turns.round()) * TAU) as f32).sin_cos();
        }
        Floats::of(cpu.isa, input).read(row.index * columns, row.values);
        dispatch!(cpu.isa, |s| for head in row.values.chunks_mut(channels) {
            if rotation.interleaved {
                for ((pair, sine), cosine) in head.chunks_exact_mut(2).zip(&*sines).zip(&*cosines) {
                    (pair[0], pair[1]) = (pair[0] * cosine - pair[1] * sine, pair[1] * cosine + pair[0] * sine);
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
