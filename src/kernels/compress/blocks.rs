//! Widening blocks of 32 weights to f32 in registers, for decompression and for the CPU's GEMM.

use bytemuck::cast_slice;

use crate::device::Isa;
use crate::kernels::cpu::{F, Lanes, Prefetch, Q4_LEVEL_FACTOR, Span, U, dispatch, for_lanes};
use crate::kernels::quantize::decode::ByteScales;
use crate::tensor::{BLOCK, CodeType, CompressedTensor, Compression, q4};

/// A storage format for a block of 32 weights.
pub trait BlockFormat {
    /// The size of one block.
    const BYTES: usize;
    /// The vectors from [`Self::widen_pair`] must be multiplied by this to give the codes' values.
    const SCALE: f32 = 1.0;

    /// Widens two vectors of the block. `start` is a multiple of the vector width below half a block.
    fn widen_pair<S: Lanes>(s: S, block: &[u8], start: usize) -> [F<S>; 2];

    /// The elements of the block at which those two vectors start.
    #[inline(always)]
    fn pair_offsets<S: Lanes>(start: usize) -> [usize; 2] {
        [start, start + BLOCK / 2]
    }
}

/// `code - bias` as a float. The code is put in the mantissa of 2²³, whose last bit is worth one.
#[inline(always)]
fn unbiased<S: Lanes>(code: U<S>, bias: f32) -> F<S> {
    const TWO_TO_23: f32 = 8_388_608.0;
    (code | TWO_TO_23.to_bits()).floats() - (TWO_TO_23 + bias)
}

/// Defines formats that store each element on its own, from its size in bytes and how to widen a vector.
macro_rules! elementwise_formats {
    ($($name:ident, $bytes:literal, |$at:ident, $block:ident| $vector:expr;)+) => {$(
        pub struct $name;

        impl BlockFormat for $name {
            const BYTES: usize = $bytes * BLOCK;

            #[inline(always)]
            fn widen_pair<S: Lanes>(s: S, $block: &[u8], start: usize) -> [F<S>; 2] {
                let $at = Span::whole(s, start);
                let first = $vector;
                let $at = Span::whole(s, start + BLOCK / 2);
                [first, $vector]
            }
        }
    )+};
}

elementwise_formats! {
    F32, 4, |at, block| at.load(cast_slice(block));
    Bf16, 2, |at, block| (U(at.s, at.read(cast_slice(block), Lanes::widen_u16)) << 16).floats();
    F16, 2, |at, block| F(at.s, at.read(cast_slice(block), Lanes::widen_f16));
    Int8, 1, |at, block| unbiased(U(at.s, at.read(block, Lanes::widen_u8)), 128.0);
}

/// Byte `j` holds element `j` in its low half, and element `j + 16` in its high half.
pub struct Int4;

impl BlockFormat for Int4 {
    const BYTES: usize = BLOCK / 2;

    #[inline(always)]
    fn widen_pair<S: Lanes>(s: S, block: &[u8], start: usize) -> [F<S>; 2] {
        let bytes = U(s, Span::whole(s, start).read(block, Lanes::widen_u8));
        [unbiased(bytes & 15, 8.0), unbiased(bytes >> 4, 8.0)]
    }
}

/// The codes are widened through f16, whose exponent bias is larger by eight.
pub struct E4M3;

impl BlockFormat for E4M3 {
    const BYTES: usize = BLOCK;
    const SCALE: f32 = 256.0;

    #[inline(always)]
    fn widen_pair<S: Lanes>(s: S, block: &[u8], start: usize) -> [F<S>; 2] {
        let [first, second] = s.widen_finite_e4m3(&block[2 * start..][..2 * S::F32_LANES]);
        [F(s, first), F(s, second)]
    }

    #[inline(always)]
    fn pair_offsets<S: Lanes>(start: usize) -> [usize; 2] {
        [2 * start, 2 * start + S::F32_LANES]
    }
}

/// Byte `j` holds element `2j` in its low half, and element `2j + 1` in its high half.
pub struct E2M1;

impl BlockFormat for E2M1 {
    const BYTES: usize = BLOCK / 2;

    #[inline(always)]
    fn widen_pair<S: Lanes>(s: S, block: &[u8], start: usize) -> [F<S>; 2] {
        let [first, second] = s.widen_e2m1(&block[start..][..S::F32_LANES]);
        [F(s, first), F(s, second)]
    }

    #[inline(always)]
    fn pair_offsets<S: Lanes>(start: usize) -> [usize; 2] {
        E4M3::pair_offsets::<S>(start)
    }
}

/// One block of q4. It holds its own scale, so its widened vectors are the weights themselves.
pub struct Q4<'a> {
    codes: &'a [u8],
    codebook: &'static [i8; q4::LEVELS],
    /// What turns [`Self::levels`] into weights.
    pub factor: f32,
}

/// [`Q4::factor`] for each scale. One load broadcasts it to a vector.
static Q4_FACTORS: [f32; q4::Scale::COUNT] = q4::units_over(Q4_LEVEL_FACTOR);

impl<'a> Q4<'a> {
    #[inline(always)]
    pub fn new(block: &'a [u8]) -> Self {
        let header = q4::Header::read(block);
        Self {
            codes: &block[..q4::CODE_BYTES],
            codebook: &q4::CODEBOOKS[header.codebook],
            factor: Q4_FACTORS[usize::from(header.scale.0)],
        }
    }

    /// The vector from the element `first` on, without the factor.
    #[inline(always)]
    pub fn levels<S: Lanes>(&self, s: S, first: usize) -> F<S> {
        F(s, s.look_up_q4(self.codebook, self.codes, first))
    }
}

impl BlockFormat for Q4<'_> {
    const BYTES: usize = q4::BLOCK_BYTES;

    #[inline(always)]
    fn widen_pair<S: Lanes>(s: S, block: &[u8], start: usize) -> [F<S>; 2] {
        let block = Q4::new(block);
        [block.levels(s, start) * block.factor, block.levels(s, start + BLOCK / 2) * block.factor]
    }
}

/// Widens one block to 32 floats, without its group's scale.
#[inline(always)]
fn widen<S: Lanes, B: BlockFormat>(s: S, block: &[u8], to: &mut [f32]) {
    for step in 0..BLOCK / 2 / S::F32_LANES {
        let pair = B::widen_pair(s, block, step * S::F32_LANES);
        let offsets = B::pair_offsets::<S>(step * S::F32_LANES);
        Span::whole(s, offsets[0]).store(to, pair[0] * B::SCALE);
        Span::whole(s, offsets[1]).store(to, pair[1] * B::SCALE);
    }
}

/// Reads a compressed matrix on the host.
#[derive(Clone, Copy)]
pub struct CompressedRows<'a> {
    isa: Isa,
    pub matrix: &'a CompressedTensor,
    pub codes: &'a [u8],
    /// Of these two, the one that is not the scales' type is empty.
    pub scales: &'a [f32],
    pub scale_bytes: &'a [u8],
    /// The row stride of `codes`.
    pub row_bytes: usize,
    /// The row stride of the scales.
    pub row_scales: usize,
}

impl<'a> CompressedRows<'a> {
    pub fn new(isa: Isa, matrix: &'a CompressedTensor) -> Self {
        let is_block_scaled = matrix.compression.is_block_scaled();
        Self {
            isa,
            matrix,
            codes: matrix.codes.host(),
            scales: if is_block_scaled { &[] } else { matrix.scales.host() },
            scale_bytes: if is_block_scaled { matrix.scales.host() } else { &[] },
            row_bytes: matrix.codes.shape().columns(),
            row_scales: matrix.scales.shape().columns(),
        }
    }

    /// A prefetch of the codes of the `[rows, columns]` submatrix that starts at `row` and `column`.
    pub fn prefetch_block(&self, row: usize, column: usize, rows: usize, columns: usize) -> Prefetch {
        let bytes = |columns| columns * self.matrix.compression.code.block_bytes() / BLOCK;
        let stride = self.row_bytes;
        Prefetch::new(self.codes.as_ptr().wrapping_add(row * stride + bytes(column)), rows, bytes(columns), stride)
    }

    /// Fills `to` with the values of `row` from `column` on.
    pub fn read(&self, row: usize, column: usize, to: &mut [f32]) {
        dispatch!(self.isa, |s| match self.matrix.compression.code {
            CodeType::E4M3 => self.read_as::<_, E4M3>(s, row, column, to),
            CodeType::Int8 => self.read_as::<_, Int8>(s, row, column, to),
            CodeType::Int4 => self.read_as::<_, Int4>(s, row, column, to),
            CodeType::E2M1 => self.read_as::<_, E2M1>(s, row, column, to),
            CodeType::Q4 => self.read_as::<_, Q4<'_>>(s, row, column, to),
        });
    }

    #[inline(always)]
    fn read_as<S: Lanes, B: BlockFormat>(&self, s: S, row: usize, column: usize, to: &mut [f32]) {
        let codes = &self.codes[row * self.row_bytes..][..self.row_bytes];

        // The codes are widened block by block. Only the first and the last block can be partial.
        let mut done = 0;
        while done < to.len() {
            let stored_column = self.matrix.left_padding() + column + done;
            let block = &codes[stored_column / BLOCK * B::BYTES..][..B::BYTES];
            let offset_in_block = stored_column % BLOCK;
            let count = (BLOCK - offset_in_block).min(to.len() - done);
            if count == BLOCK {
                widen::<S, B>(s, block, &mut to[done..][..BLOCK]);
            } else {
                let mut widened = [0.0; BLOCK];
                widen::<S, B>(s, block, &mut widened);
                to[done..][..count].copy_from_slice(&widened[offset_in_block..][..count]);
            }
            done += count;
        }

        let Compression { group, scale_dtype: dtype, .. } = self.matrix.compression;
        if self.matrix.compression.is_block_scaled() {
            let stored_column = self.matrix.left_padding() + column;
            let bytes = &self.scale_bytes[row * self.row_scales + stored_column / group..];
            ByteScales { dtype, bytes, factor: self.matrix.tensor_scale(row) }.apply(
                s,
                group,
                stored_column % group,
                to,
            );
        } else if self.row_scales > 0 {
            self.apply_scales(s, row, column, to);
        }
        if let Some(center) = &self.matrix.center {
            let center = &center.host()[column..];
            for_lanes!(s, to.len(), |at| at.store(to, at.load(to) + at.load(center)));
        }
    }

    /// Gives each group of the widened codes in `to` its scale and offset.
    #[inline(always)]
    fn apply_scales<S: Lanes>(&self, s: S, row: usize, column: usize, to: &mut [f32]) {
        let scales = &self.scales[row * self.row_scales..][..self.row_scales];
        let group_columns = self.matrix.compression.group;
        let floats_per_group = 1 + usize::from(self.matrix.compression.asymmetric);
        let column_in_groups = self.matrix.first_column % group_columns + column;
        let mut start = 0;
        let mut end = group_columns - column_in_groups % group_columns;
        for scale_and_offset in scales[column_in_groups / group_columns * floats_per_group..].chunks(floats_per_group) {
            if start >= to.len() {
                break;
            }
            let length = end.min(to.len()) - start;
            let offset = scale_and_offset.get(1).copied().unwrap_or(0.0);
            let values = &mut to[start..][..length];
            for_lanes!(s, length, |at| at.store(values, at.load(values) * scale_and_offset[0] + offset));
            start = end;
            end += group_columns;
        }
    }
}
