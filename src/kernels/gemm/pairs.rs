//! An operand as pairs of bf16 that are neighbours in depth. Every FP8 value is a bf16, and every product is exact.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut, try_cast_slice};

use super::{Factor, Stored};
use crate::device::{Bf16Dot, Isa};
use crate::kernels::cpu::{Bf16Table, Lanes, MAX_LANES, Prefetch, U, for_lanes};
use crate::kernels::quantize::codec::Codec;
use crate::kernels::quantize::decode::Decoder;
use crate::tensor::{DType, ScaleLayout, ScaledCodes, Tensor};

/// The most elements in one row of a block.
pub const LONGEST_RUN: usize = 512;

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
    dot: Bf16Dot,
    source: Source<'a>,
    bytes: &'a [u8],
    element_size: usize,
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
            Stored::Fp8(fp8 @ ScaledCodes { codes, layout: ScaleLayout::PerTensor, .. }) => (
                Source::Codes(&TABLES[usize::from(codes.dtype() == DType::E5M2)]),
                codes,
                Decoder::new(isa, fp8).scale(0),
            ),
            Stored::Fp8(fp8) if are_powers_of_two(&fp8.scales) => {
                (Source::Scaled(Decoder::new(isa, fp8)), &fp8.codes, 1.0)
            }
            _ => return None,
        };
        let rows = elements.shape().rows();
        let columns = elements.shape().columns();
        let bytes = elements.host();
        let element_size = elements.dtype().size();
        Some(Self { dot, source, bytes, element_size, rows, columns, rowwise, scale })
    }

    /// Fills the start of each `stride` of `to` with `columns` of one of `rows`.
    pub fn read(self, rows: Range<usize>, columns: Range<usize>, (to, stride): (&mut [f32], usize)) {
        let dot = self.dot;
        let s = self.dot.lanes();
        let mut rooms = None;
        dot.enable(
            #[inline(always)]
            || {
                for (row, to) in rows.zip(to.chunks_mut(stride)) {
                    let to = &mut to[..columns.len()];
                    let [even, odd] = self.runs(row, &columns);
                    match self.source {
                        Source::Dense => {
                            let all: &[u16] = cast_slice(self.bytes);
                            self.pair([&all[even], &all[odd]], to)
                        }
                        Source::Codes(table) => self.look_up(table, [&self.bytes[even], &self.bytes[odd]], to),
                        Source::Scaled(decoder) => {
                            if rooms.is_none() {
                                rooms = Some(([0.0; LONGEST_RUN], [[0; LONGEST_RUN]; 2]));
                            }
                            let (values, [first, second]) = rooms.as_mut().expect("it was just filled");
                            let first = &mut first[..even.len()];
                            let second = &mut second[..odd.len()];
                            let (row, column) =
                                if self.rowwise { (row, 2 * columns.start) } else { (2 * row, columns.start) };
                            for (row, to) in (row..).zip([&mut *first, &mut *second]).filter(|(_, to)| !to.is_empty()) {
                                decoder.read_with(s, row, column, &mut values[..to.len()]);
                                for_lanes!(s, to.len(), |at| at.write(
                                    to,
                                    (at.load(values).bits() >> 16).1,
                                    Lanes::narrow_u16
                                ));
                            }
                            self.pair([first, second], to)
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn pair(self, [even, odd]: [&[u16]; 2], to: &mut [f32]) {
        let s = self.dot.lanes();
        if self.rowwise {
            to[to.len() - 1] = 0.0;
            return cast_slice_mut(to)[..even.len()].copy_from_slice(even);
        }
        for_lanes!(s, to.len(), |at| {
            let odd = if odd.is_empty() { U::all(s, 0) } else { U(s, at.read(odd, Lanes::widen_u16)) };
            at.store(to, (U(s, at.read(even, Lanes::widen_u16)) | odd << 16).floats());
        });
    }

    #[inline(always)]
    fn look_up(self, table: &Bf16Table, [even, odd]: [&[u8]; 2], to: &mut [f32]) {
        // A copy stays in registers.
        let dot = self.dot;
        let s = self.dot.lanes();
        let table = &{ *table };
        if !self.rowwise {
            return for_lanes!(s, to.len(), |at| {
                let odd = if odd.is_empty() { U::all(s, 0) } else { U(s, at.read(odd, Lanes::widen_u8)) };
                at.store(to, dot.look_up(table, U(s, at.read(even, Lanes::widen_u8)) | odd << 16));
            });
        }
        let (whole, rest) = even.as_chunks::<{ 2 * MAX_LANES }>();
        let (to, to_rest) = to.split_at_mut(whole.len() * MAX_LANES);
        for (codes, to) in whole.iter().zip(to.as_chunks_mut::<MAX_LANES>().0) {
            *to = cast(dot.look_up(table, dot.widen(*codes)).1);
        }
        if !rest.is_empty() {
            let mut codes = [0; 2 * MAX_LANES];
            codes[..rest.len()].copy_from_slice(rest);
            for_lanes!(s, to_rest.len(), |at| at.store(to_rest, dot.look_up(table, dot.widen(codes))));
        }
    }

    /// The elements that make up `columns` of `row`: one run, or two to interleave. The last pair may lack its second.
    #[inline(always)]
    fn runs(&self, row: usize, columns: &Range<usize>) -> [Range<usize>; 2] {
        let run = |row: usize, from: usize, to: usize| row * self.columns + from..row * self.columns + to;
        match self.rowwise {
            true => [run(row, 2 * columns.start, self.columns.min(2 * columns.end)), 0..0],
            false if 2 * row + 1 == self.rows => [run(2 * row, columns.start, columns.end), 0..0],
            false => [run(2 * row, columns.start, columns.end), run(2 * row + 1, columns.start, columns.end)],
        }
    }

    /// The pairs from `row` and `column` on, with their row stride, if they are stored as such.
    pub fn in_place(&self, row: usize, column: usize) -> Option<(&'a [f32], usize)> {
        let is_paired = matches!(self.source, Source::Dense) && self.rowwise && self.columns.is_multiple_of(2);
        let pairs: &[f32] = try_cast_slice(self.bytes).ok().filter(|_| is_paired)?;
        Some((&pairs[row * self.columns / 2 + column..], self.columns / 2))
    }

    pub fn upcoming(&self, row: usize, column: usize, [rows, columns]: [usize; 2]) -> Prefetch {
        let [down, across] = if self.rowwise { [1, 2] } else { [2, 1] };
        let size = self.element_size;
        let start = self.bytes.as_ptr().wrapping_add((down * row * self.columns + across * column) * size);
        Prefetch::new(start, down * rows, across * columns * size, self.columns * size)
    }
}
