//! Rounding f32 matrices into the pairs of bf16 that [`Arithmetic::Bf16Pairs`](super::Arithmetic) multiplies.

use std::arch::x86_64::*;

use bytemuck::cast;
use pulp::x86::V4;

use super::{F, MAX_LANES, Strided, for_lanes};
use crate::device::Bf16Dot;

impl Bf16Dot {
    /// Pairs each even row of `from`, which is `[rows, columns]`, with the next one, or else with zeros.
    pub(in crate::kernels) fn pair_rows<'a>(
        self,
        rows: usize,
        columns: usize,
        from: Strided<&[f32]>,
        to: &'a mut [f32],
    ) -> Strided<&'a [f32]> {
        let stride = columns.next_multiple_of(MAX_LANES);
        let to = &mut to[..rows.div_ceil(2) * stride];
        let row = |index: usize| &from.values[index * from.stride..][..columns];
        self.enable(
            #[inline(always)]
            || {
                for (index, to) in to.chunks_exact_mut(stride).enumerate() {
                    let first = row(2 * index);
                    let second = (2 * index + 1 < rows).then(|| row(2 * index + 1));
                    for_lanes!(self.lanes(), columns, |at| {
                        let second = if let Some(second) = second { at.load(second) } else { F::all(at.s, 0.0) };
                        at.store(to, self.round_lane_by_lane(at.load(first), second));
                    });
                }
            },
        );
        Strided { values: to, stride }
    }

    /// Pairs each even column of `from`, which is `[rows, columns]`, with the next one, or else with zeros.
    pub(in crate::kernels) fn pair_columns<'a>(
        self,
        rows: usize,
        columns: usize,
        from: Strided<&[f32]>,
        to: &'a mut [f32],
    ) -> Strided<&'a [f32]> {
        const TWO_VECTORS: usize = 2 * MAX_LANES;
        let stride = columns.div_ceil(2).next_multiple_of(MAX_LANES);
        let to = &mut to[..rows * stride];
        self.enable(
            #[inline(always)]
            || {
                for (row, to) in from.values.chunks(from.stride).zip(to.chunks_exact_mut(stride)) {
                    let (whole, rest) = row[..columns].as_chunks::<TWO_VECTORS>();
                    let (to, to_rest) = to.split_at_mut(whole.len() * MAX_LANES);
                    for (values, to) in whole.iter().zip(to.as_chunks_mut().0) {
                        *to = self.round_in_order(*values);
                    }
                    if !rest.is_empty() {
                        let mut padded = [0.0; TWO_VECTORS];
                        padded[..rest.len()].copy_from_slice(rest);
                        to_rest.copy_from_slice(&self.round_in_order(padded));
                    }
                }
            },
        );
        Strided { values: to, stride }
    }

    /// Rounds 32 values to bf16, and keeps their order.
    #[inline(always)]
    fn round_in_order(self, values: [f32; 2 * MAX_LANES]) -> [f32; MAX_LANES] {
        let [low, high]: [__m512; 2] = cast(values);
        // SAFETY: `self` proves the instruction, and any bits are valid floats. Its second operand fills the low half.
        unsafe { std::mem::transmute::<__m512bh, [f32; MAX_LANES]>(_mm512_cvtne2ps_pbh(high, low)) }
    }

    /// Each lane gets that of `first` as bf16 in its low half, and that of `second` in its high half.
    #[inline(always)]
    fn round_lane_by_lane(self, first: F<V4>, second: F<V4>) -> F<V4> {
        const INTERLEAVED: [[u16; 2]; MAX_LANES] = {
            let mut indices = [[0; 2]; MAX_LANES];
            let mut lane = 0;
            while lane < MAX_LANES {
                indices[lane] = [lane as u16, (MAX_LANES + lane) as u16];
                lane += 1;
            }
            indices
        };
        let in_order = self.round_in_order(cast([first.1, second.1]));
        // SAFETY: `self` proves the instruction.
        F(first.0, cast(unsafe { _mm512_permutexvar_epi16(cast(INTERLEAVED), cast(in_order)) }))
    }
}
