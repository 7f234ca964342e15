use super::Mask;
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{Floats, MAX_LANES, U, add_to, dispatch, for_lanes, round_to};
use crate::kernels::quantize::cpu::emit_rows;
use crate::kernels::quantize::{Emit, Emitted};
use crate::kernels::random::cpu::Dropper;
use crate::tensor::Tensor;

const BLOCK: usize = Dropper::DECISIONS * MAX_LANES;

pub fn apply(cpu: Cpu<'_>, mask: &Mask, input: &Tensor, residual: Option<&Tensor>, emit: &Emit) -> Result<Emitted> {
    let isa = cpu.isa;
    let columns = input.shape().columns();
    let elements = Dropper::new(&mask.draw, mask.probability);
    let paths = Dropper::new(&mask.draw, mask.path_probability);
    let first_block = mask.first_column / BLOCK;
    let skipped = mask.first_column % BLOCK;
    emit_rows(cpu, input.shape(), emit, (skipped + columns).next_multiple_of(BLOCK), &|row| {
        let (sample, position) = mask.tokens.locate(row.index);
        let document = |offsets: &Tensor| {
            offsets.host::<i32>().partition_point(|&start| start as usize <= position).saturating_sub(1)
        };
        let path = paths.factors(
            U(pulp::Scalar, u32::MAX),
            0,
            sample.wrapping_add(mask.documents.as_ref().map_or(0, document)),
        )[0]
        .1;
        Floats::of(isa, input).read(row.index * columns, row.values);
        dispatch!(isa, |s| {
            for (block, factors) in (first_block..).zip(row.scratch.chunks_mut(BLOCK)) {
                for_lanes!(s, MAX_LANES, |at| {
                    let drawn = elements.factors(U::ramp(s) + (block * MAX_LANES + at.start) as u32, position, sample);
                    for (to, factor) in factors.chunks_mut(MAX_LANES).zip(drawn) {
                        at.store(to, factor * path);
                    }
                });
            }
            for_lanes!(s, columns, |at| at.store(row.values, at.load(row.values) * at.load(&row.scratch[skipped..])));
        });
        if let Some(residual) = residual {
            round_to(isa, emit.dtype, row.values);
            add_to(isa, row.values, Floats::of(isa, residual).get(row.index * columns, &mut row.scratch[..columns]));
        }
    })
}
