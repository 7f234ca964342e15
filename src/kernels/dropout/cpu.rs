//! Dropout on the CPU. Each row's mask is first written to scratch memory, as factors.

use super::Mask;
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{Floats, MAX_LANES, U, add_to, dispatch, for_lanes, round_to};
use crate::kernels::quantize::cpu::emit_rows;
use crate::kernels::quantize::{Emit, Emitted};
use crate::kernels::random::cpu::DropoutGenerator;
use crate::kernels::tokens::TokenIndex;
use crate::tensor::Tensor;

/// The 128 columns that 16 consecutive Philox counters decide.
const BLOCK: usize = DropoutGenerator::DECISIONS * MAX_LANES;

impl Mask {
    /// What stochastic depth multiplies a token by. All tokens of a sample, or of a packed document, get the same.
    fn path_factor(&self, generator: DropoutGenerator, sample: usize, position: usize) -> f32 {
        let document = match &self.documents {
            Some(offsets) => {
                offsets.host::<i32>().partition_point(|&start| start as usize <= position).saturating_sub(1)
            }
            None => 0,
        };
        let [first_decision, ..] = generator.factors(U(pulp::Scalar, u32::MAX), 0, sample.wrapping_add(document));
        first_decision.1
    }
}

pub fn apply(cpu: Cpu<'_>, mask: &Mask, input: &Tensor, residual: Option<&Tensor>, emit: &Emit) -> Result<Emitted> {
    let isa = cpu.isa;
    let columns = input.shape().columns();
    let element_generator = DropoutGenerator::new(&mask.philox, mask.probability);
    let path_generator = DropoutGenerator::new(&mask.philox, mask.path_probability);
    // This rank's columns may start in the middle of a block, whose factors are all drawn.
    let first_block = mask.first_column / BLOCK;
    let offset_in_block = mask.first_column % BLOCK;
    let scratch_length = (offset_in_block + columns).next_multiple_of(BLOCK);

    emit_rows(cpu, input.shape(), emit, scratch_length, &|row| {
        let TokenIndex { sample, position } = mask.tokens.locate(row.index);
        let path_factor = mask.path_factor(path_generator, sample, position);
        Floats::of(isa, input).read(row.index * columns, row.values);
        dispatch!(isa, |s| {
            for (block, factors) in (first_block..).zip(row.scratch.chunks_mut(BLOCK)) {
                for_lanes!(s, MAX_LANES, |at| {
                    let counters = U::ramp(s) + (block * MAX_LANES + at.start) as u32;
                    let decisions = element_generator.factors(counters, position, sample);
                    for (to, factor) in factors.chunks_mut(MAX_LANES).zip(decisions) {
                        at.store(to, factor * path_factor);
                    }
                });
            }
            let factors = &row.scratch[offset_in_block..];
            for_lanes!(s, columns, |at| at.store(row.values, at.load(row.values) * at.load(factors)));
        });
        if let Some(residual) = residual {
            round_to(isa, emit.dtype, row.values);
            add_to(isa, row.values, Floats::of(isa, residual).get(row.index * columns, &mut row.scratch[..columns]));
        }
    })
}
