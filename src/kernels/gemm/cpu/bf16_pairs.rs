//! Packing for the dot product of AVX-512 BF16, in which each 32-bit lane holds two bf16 values that are adjacent in
//! `k`.
//!
//! Every FP8 value is also a bf16 value, so FP8 operands can take this path too, and every product is still exact.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut, try_cast_slice};

use crate::device::{Bf16Dot, Isa};
use crate::kernels::cpu::{Bf16Table, Lanes, MAX_LANES, Prefetch, Strided, U, for_lanes};
use crate::kernels::gemm::{GemmOperand, Storage};
use crate::kernels::quantize::codec::Codec;
use crate::kernels::quantize::decode::Decoder;
use crate::tensor::{DType, ScaleLayout, Tensor};

/// The most stored elements in one row of a block.
pub const MAX_ROW_ELEMENTS: usize = 512;

static E4M3_TO_BF16: Bf16Table = Codec::of(DType::E4M3).bf16_table();
static E5M2_TO_BF16: Bf16Table = Codec::of(DType::E5M2).bf16_table();

/// How the stored elements become bf16.
#[derive(Clone, Copy)]
enum Source<'a> {
    Bf16,
    /// FP8 with one scale. Its codes are looked up in this table, and the scale is left to the epilogue.
    PerTensorFp8(&'static Bf16Table),
    /// Codes that still fit bf16 with their block scales: those are powers of two, or E4M3 for FP4 codes. NVFP4's
    /// tensor scale is left to the epilogue.
    BlockScaled(Decoder<'a>),
}

/// An operand seen as a matrix of pairs. Its methods take stored rows and columns, but count `k` in pairs.
#[derive(Clone, Copy)]
pub struct Bf16Pairs<'a> {
    dot: Bf16Dot,
    source: Source<'a>,
    bytes: &'a [u8],
    element_size: usize,
    /// The stored matrix's size, in elements.
    rows: usize,
    columns: usize,
    is_k_major: bool,
    /// What the accumulators must still be multiplied by.
    pub scale: f32,
}

/// The ranges of stored elements that make up one row of pairs.
struct PairedRanges {
    /// In a K-major operand this holds whole pairs. Otherwise it holds the first value of each.
    first: Range<usize>,
    /// The second value of each pair. It is empty in a K-major operand, and in the last row of pairs if `k` is odd.
    second: Range<usize>,
}

/// Space to dequantize one row of pairs.
struct DecodeBuffers {
    values: [f32; MAX_ROW_ELEMENTS],
    first: [u16; MAX_ROW_ELEMENTS],
    second: [u16; MAX_ROW_ELEMENTS],
}

impl DecodeBuffers {
    fn zeroed() -> Self {
        Self { values: [0.0; MAX_ROW_ELEMENTS], first: [0; MAX_ROW_ELEMENTS], second: [0; MAX_ROW_ELEMENTS] }
    }
}

fn are_powers_of_two(scales: &Tensor) -> bool {
    const MANTISSA_MASK: u32 = (1 << 23) - 1;
    // The smallest block scale is subnormal. If it did not count, one tiny row would change the arithmetic of all.
    const TWO_TO_MINUS_127: u32 = 1 << 22;
    let mantissa = |&bits: &u32| if bits == TWO_TO_MINUS_127 { 0 } else { bits & MANTISSA_MASK };
    scales.dtype() == DType::E8M0 || scales.host().iter().map(mantissa).fold(0, |set_bits, bits| set_bits | bits) == 0
}

impl<'a> Bf16Pairs<'a> {
    /// Returns `None` if `isa` lacks the instruction, or if the operand's values need more bits than bf16 has.
    pub fn new(isa: Isa, operand: GemmOperand<'a>) -> Option<Self> {
        let dot = isa.bf16_dot()?;
        let unscaled = |source, elements: &'a Tensor| Self {
            dot,
            source,
            bytes: elements.host(),
            element_size: elements.dtype().size(),
            rows: elements.shape().rows(),
            columns: elements.shape().columns(),
            is_k_major: operand.is_k_major,
            scale: 1.0,
        };
        match operand.storage {
            Storage::Dense(tensor) if tensor.dtype() == DType::BF16 => Some(unscaled(Source::Bf16, tensor)),
            Storage::Quantized(fp8) if fp8.layout == ScaleLayout::PerTensor => {
                let table = if fp8.codes.dtype() == DType::E5M2 { &E5M2_TO_BF16 } else { &E4M3_TO_BF16 };
                let scale = Decoder::new(isa, fp8).scale(0);
                Some(Self { scale, ..unscaled(Source::PerTensorFp8(table), &fp8.codes) })
            }
            Storage::Quantized(fp8) if fp8.is_fp4() || are_powers_of_two(&fp8.scales) => {
                let mut decoder = Decoder::new(isa, fp8);
                let scale = std::mem::replace(&mut decoder.tensor_scale, 1.0);
                Some(Self { scale, columns: fp8.columns, ..unscaled(Source::BlockScaled(decoder), &fp8.codes) })
            }
            _ => None,
        }
    }

    /// Writes a block of pairs to `output`, whose rows lie `stride` apart.
    pub fn read_block(self, rows: Range<usize>, columns: Range<usize>, output: &mut [f32], stride: usize) {
        let s = self.dot.lanes();
        // Only block-scaled codes need these, so they are zeroed on first use.
        let mut buffers = None;
        self.dot.enable(
            #[inline(always)]
            || {
                for (row, output) in rows.zip(output.chunks_mut(stride)) {
                    let output = &mut output[..columns.len()];
                    let PairedRanges { first, second } = self.paired_ranges(row, &columns);
                    match self.source {
                        Source::Bf16 => {
                            let elements: &[u16] = cast_slice(self.bytes);
                            self.pair_bf16(&elements[first], &elements[second], output)
                        }
                        Source::PerTensorFp8(table) => {
                            self.pair_fp8(table, &self.bytes[first], &self.bytes[second], output)
                        }
                        Source::BlockScaled(decoder) => {
                            let buffers = buffers.get_or_insert_with(DecodeBuffers::zeroed);
                            let values = &mut buffers.values;
                            let first = &mut buffers.first[..first.len()];
                            let second = &mut buffers.second[..second.len()];
                            let stored_row = if self.is_k_major { row } else { 2 * row };
                            let stored_column = if self.is_k_major { 2 * columns.start } else { columns.start };
                            for (stored_row, bf16) in (stored_row..).zip([&mut *first, &mut *second]) {
                                if bf16.is_empty() {
                                    continue;
                                }
                                decoder.read_with(s, stored_row, stored_column, &mut values[..bf16.len()]);
                                for_lanes!(s, bf16.len(), |at| {
                                    let upper_halves = at.load(values).bits() >> 16;
                                    at.write(bf16, upper_halves.1, Lanes::narrow_u16)
                                });
                            }
                            self.pair_bf16(first, second, output)
                        }
                    }
                }
            },
        );
    }

    /// Forms one row of pairs from the bf16 values of a [`PairedRanges`]. A missing second value is zero.
    #[inline(always)]
    fn pair_bf16(self, first: &[u16], second: &[u16], output: &mut [f32]) {
        let s = self.dot.lanes();
        if self.is_k_major {
            output[output.len() - 1] = 0.0;
            return cast_slice_mut(output)[..first.len()].copy_from_slice(first);
        }
        for_lanes!(s, output.len(), |at| {
            let second = if second.is_empty() { U::all(s, 0) } else { U(s, at.read(second, Lanes::widen_u16)) };
            at.store(output, (U(s, at.read(first, Lanes::widen_u16)) | second << 16).floats());
        });
    }

    /// Like [`Self::pair_bf16`], for FP8 codes that `table` turns into bf16.
    #[inline(always)]
    fn pair_fp8(self, table: &Bf16Table, first: &[u8], second: &[u8], output: &mut [f32]) {
        let dot = self.dot;
        let s = dot.lanes();
        // The compiler keeps a local copy of the table in registers.
        let table = &{ *table };
        if !self.is_k_major {
            return for_lanes!(s, output.len(), |at| {
                let second = if second.is_empty() { U::all(s, 0) } else { U(s, at.read(second, Lanes::widen_u8)) };
                at.store(output, dot.look_up(table, U(s, at.read(first, Lanes::widen_u8)) | second << 16));
            });
        }

        let (full_vectors, tail) = first.as_chunks::<{ 2 * MAX_LANES }>();
        let (output, output_tail) = output.split_at_mut(full_vectors.len() * MAX_LANES);
        for (codes, output) in full_vectors.iter().zip(output.as_chunks_mut::<MAX_LANES>().0) {
            *output = cast(dot.look_up(table, dot.widen(*codes)).1);
        }
        if !tail.is_empty() {
            let mut codes = [0; 2 * MAX_LANES];
            codes[..tail.len()].copy_from_slice(tail);
            for_lanes!(s, output_tail.len(), |at| at.store(output_tail, dot.look_up(table, dot.widen(codes))));
        }
    }

    #[inline(always)]
    fn paired_ranges(&self, row: usize, columns: &Range<usize>) -> PairedRanges {
        let in_row = |row: usize, start: usize, end: usize| row * self.columns + start..row * self.columns + end;
        if self.is_k_major {
            let first = in_row(row, 2 * columns.start, self.columns.min(2 * columns.end));
            return PairedRanges { first, second: 0..0 };
        }
        let first = in_row(2 * row, columns.start, columns.end);
        let second = if 2 * row + 1 == self.rows { 0..0 } else { in_row(2 * row + 1, columns.start, columns.end) };
        PairedRanges { first, second }
    }

    /// The pairs from `row` and `column` on, and their row stride, if the operand is already stored as pairs.
    pub fn borrow_block(&self, row: usize, column: usize) -> Option<Strided<&'a [f32]>> {
        let is_paired = matches!(self.source, Source::Bf16) && self.is_k_major && self.columns.is_multiple_of(2);
        if !is_paired {
            return None;
        }
        let pairs: &[f32] = try_cast_slice(self.bytes).ok()?;
        Some(Strided { values: &pairs[row * self.columns / 2 + column..], stride: self.columns / 2 })
    }

    /// The memory that [`Self::read_block`] will read.
    pub fn prefetch(&self, rows: Range<usize>, columns: Range<usize>) -> Prefetch {
        let rows_per_pair = if self.is_k_major { 1 } else { 2 };
        let columns_per_pair = if self.is_k_major { 2 } else { 1 };
        if let Source::BlockScaled(decoder) = self.source {
            let (first_row, first_column) = (rows_per_pair * rows.start, columns_per_pair * columns.start);
            return decoder.prefetch_block(
                first_row,
                first_column,
                rows_per_pair * rows.len(),
                columns_per_pair * columns.len(),
            );
        }
        let first_element = rows_per_pair * rows.start * self.columns + columns_per_pair * columns.start;
        Prefetch::new(
            self.bytes.as_ptr().wrapping_add(first_element * self.element_size),
            rows_per_pair * rows.len(),
            columns_per_pair * columns.len() * self.element_size,
            self.columns * self.element_size,
        )
    }
}
