//! An operand as pairs of bf16 that are neighbours in depth. Every FP8 value is a bf16, and every product is exact.

use bytemuck::{cast_slice_mut, try_cast_slice};

use super::{Factor, Stored};
use crate::device::{Bf16Dot, Isa};
use crate::kernels::cpu::{Bf16Table, Lanes, Prefetch, U, dispatch, for_lanes, store};
use crate::kernels::quantize::codec::Codec;
use crate::kernels::quantize::decode::Decoder;
use crate::tensor::{DType, ScaleLayout, ScaledCodes, Tensor};

/// Elements that are widened at a time.
const RUN: usize = 512;

static TABLES: [Bf16Table; 2] = [Codec::of(DType::E4M3).bf16_table(), Codec::of(DType::E5M2).bf16_table()];

#[derive(Clone, Copy)]
enum Source<'a> {
    Dense,
    /// Their one scale is left to the sums.
    Codes(&'static Bf16Table),
    /// By powers of two, which need no more bits.
    Scaled(Decoder<'a>),
}

/// Its rows and columns are those of the stored matrix, with the depth counted in pairs.
#[derive(Clone, Copy)]
pub struct Pairs<'a> {
    isa: Isa,
    dot: Bf16Dot,
    source: Source<'a>,
    elements: &'a Tensor,
    columns: usize,
    rows: usize,
    pub rowwise: bool,
    /// What the sums must still be multiplied by.
    pub scale: f32,
}

fn are_powers_of_two(scales: &Tensor) -> bool {
    const MANTISSA: u32 = (1 << 23) - 1;
    scales.dtype() == DType::E8M0 || scales.host::<u32>().iter().fold(0, |all, bits| all | bits) & MANTISSA == 0
}

impl<'a> Pairs<'a> {
    /// Unless the operand's values need more bits than bf16 has.
    pub fn new(isa: Isa, Factor { stored, rowwise }: Factor<'a>) -> Option<Self> {
        let dot = isa.bf16_dot()?;
        let (source, elements, scale) = match stored {
            Stored::Dense(tensor) if tensor.dtype() == DType::BF16 => (Source::Dense, tensor, 1.0),
            Stored::Fp8(fp8 @ ScaledCodes { codes, layout: ScaleLayout::PerTensor, .. }) => {
                (Source::Codes(&TABLES[usize::from(codes.dtype() == DType::E5M2)]), codes, Decoder::new(isa, fp8).scale(0))
            }
            Stored::Fp8(fp8) if are_powers_of_two(&fp8.scales) => (Source::Scaled(Decoder::new(isa, fp8)), &fp8.codes, 1.0),
            _ => return None,
        };
        let (rows, columns) = (elements.shape().rows(), elements.shape().columns());
        Some(Self { isa, dot, source, elements, rows, columns, rowwise, scale })
    }

    pub fn read(&self, row: usize, column: usize, to: &mut [f32]) {
        if self.rowwise {
            let to: &mut [u16] = cast_slice_mut(to);
            let (present, padding) = to.split_at_mut(to.len().min(self.columns - 2 * column));
            if let Some(last) = padding.first_mut() {
                *last = 0;
            }
            return self.widen(row, 2 * column, present);
        }
        for (column, to) in (column..).step_by(RUN).zip(to.chunks_mut(RUN)) {
            let mut rooms = [[0; RUN]; 2];
            let [even, odd] = rooms.each_mut().map(|room| &mut room[..to.len()]);
            self.widen(2 * row, column, even);
            if 2 * row + 1 < self.rows {
                self.widen(2 * row + 1, column, odd);
            }
            dispatch!(self.isa, |s| for_lanes!(s, to.len(), |at| {
                let (even, odd) = (U(s, at.read(even, Lanes::widen_u16)), U(s, at.read(odd, Lanes::widen_u16)));
                at.store(to, (even | (odd << 16)).floats());
            }));
        }
    }

    fn widen(&self, row: usize, column: usize, to: &mut [u16]) {
        let first = row * self.columns + column;
        match self.source {
            Source::Dense => to.copy_from_slice(&self.elements.host()[first..][..to.len()]),
            Source::Codes(table) => self.dot.look_up(table, &self.elements.host()[first..][..to.len()], to),
            Source::Scaled(decoder) => {
                for (column, to) in (column..).step_by(RUN).zip(to.chunks_mut(RUN)) {
                    let values = &mut [0.0; RUN][..to.len()];
                    decoder.read(row, column, values);
                    store(self.isa, DType::BF16, values, cast_slice_mut(to));
                }
            }
        }
    }

    /// The pairs from `row` and `column` on, with their row stride, if they are stored as such.
    pub fn in_place(&self, row: usize, column: usize) -> Option<(&'a [f32], usize)> {
        let is_paired = matches!(self.source, Source::Dense) && self.rowwise && self.columns.is_multiple_of(2);
        let pairs: &[f32] = try_cast_slice(self.elements.host::<u8>()).ok().filter(|_| is_paired)?;
        Some((&pairs[row * self.columns / 2 + column..], self.columns / 2))
    }

    pub fn upcoming(&self, row: usize, column: usize, [rows, columns]: [usize; 2]) -> Prefetch {
        let ([down, across], size) = (if self.rowwise { [1, 2] } else { [2, 1] }, self.elements.dtype().size());
        let start = self.elements.host::<u8>().as_ptr().wrapping_add((down * row * self.columns + across * column) * size);
        Prefetch::new(start, down * rows, across * columns * size, self.columns * size)
    }
}
