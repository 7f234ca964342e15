//! Widening blocks of 32 weights in registers.

use bytemuck::cast_slice;

use crate::device::Isa;
use crate::kernels::cpu::{F, Lanes, Prefetch, Span, U, dispatch, for_lanes};
use crate::tensor::{BLOCK, CodeType, CompressedTensor};

/// One way to store a block.
pub trait Block {
    const BYTES: usize;
    /// What [`Self::pair`] is too small by.
    const FACTOR: f32 = 1.0;

    /// Two vectors, which start at the block's [`Self::places`]. `at` counts by vectors up to half a block.
    fn pair<S: Lanes>(s: S, block: &[u8], at: usize) -> [F<S>; 2];

    #[inline(always)]
    fn places<S: Lanes>(at: usize) -> [usize; 2] {
        [at, at + BLOCK / 2]
    }
}

#[inline(always)]
pub fn vector_at<S: Lanes>(s: S, start: usize) -> Span<S, true> {
    Span { s, start, length: S::F32_LANES }
}

/// An unsigned code less `bias`. Under the exponent of 2²³, a float's last bit is worth one.
#[inline(always)]
fn unbiased<S: Lanes>(code: U<S>, bias: f32) -> F<S> {
    const TWO_TO_23: f32 = 8_388_608.0;
    (code | TWO_TO_23.to_bits()).floats() - (TWO_TO_23 + bias)
}

macro_rules! by_element {
    ($($name:ident, $size:literal, |$at:ident, $block:ident| $vector:expr;)+) => {$(
        pub struct $name;

        impl Block for $name {
            const BYTES: usize = $size * BLOCK;

            #[inline(always)]
            fn pair<S: Lanes>(s: S, $block: &[u8], at: usize) -> [F<S>; 2] {
                let ($at, second) = (vector_at(s, at), vector_at(s, at + BLOCK / 2));
                let first = $vector;
                let $at = second;
                [first, $vector]
            }
        }
    )+};
}

by_element! {
    Singles, 4, |at, block| at.load(cast_slice(block));
    BrainHalves, 2, |at, block| (U(at.s, at.read(cast_slice(block), Lanes::widen_u16)) << 16).floats();
    Halves, 2, |at, block| F(at.s, at.read(cast_slice(block), Lanes::widen_f16));
    Int8, 1, |at, block| unbiased(U(at.s, at.read(block, Lanes::widen_u8)), 128.0);
}

pub struct Int4;

impl Block for Int4 {
    const BYTES: usize = BLOCK / 2;

    #[inline(always)]
    fn pair<S: Lanes>(s: S, block: &[u8], at: usize) -> [F<S>; 2] {
        let bytes = U(s, vector_at(s, at).read(block, Lanes::widen_u8));
        [unbiased(bytes & 15, 8.0), unbiased(bytes >> 4, 8.0)]
    }
}

pub struct E4M3;

impl Block for E4M3 {
    const BYTES: usize = BLOCK;
    const FACTOR: f32 = 256.0;

    #[inline(always)]
    fn pair<S: Lanes>(s: S, block: &[u8], at: usize) -> [F<S>; 2] {
        let [first, second] = s.widen_e4m3(&block[2 * at..][..2 * S::F32_LANES]);
        [F(s, first), F(s, second)]
    }

    #[inline(always)]
    fn places<S: Lanes>(at: usize) -> [usize; 2] {
        [2 * at, 2 * at + S::F32_LANES]
    }
}

#[inline(always)]
fn widen<S: Lanes, B: Block>(s: S, block: &[u8], to: &mut [f32]) {
    for step in 0..BLOCK / 2 / S::F32_LANES {
        let pair = B::pair(s, block, step * S::F32_LANES);
        let places = B::places::<S>(step * S::F32_LANES);
        vector_at(s, places[0]).store(to, pair[0] * B::FACTOR);
        vector_at(s, places[1]).store(to, pair[1] * B::FACTOR);
    }
}

/// Reads a compressed matrix on the host.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    isa: Isa,
    pub matrix: &'a CompressedTensor,
    pub codes: &'a [u8],
    pub scales: &'a [f32],
    /// Of the rows of those two.
    pub strides: [usize; 2],
}

impl<'a> Rows<'a> {
    pub fn new(isa: Isa, matrix: &'a CompressedTensor) -> Self {
        let strides = [&matrix.codes, &matrix.scales].map(|tensor| tensor.shape().columns());
        Self { isa, matrix, codes: matrix.codes.host(), scales: matrix.scales.host(), strides }
    }

    /// One row's codes and scales.
    #[inline(always)]
    fn row(&self, row: usize) -> (&'a [u8], &'a [f32]) {
        let [bytes, floats] = self.strides;
        (&self.codes[row * bytes..][..bytes], &self.scales[row * floats..][..floats])
    }

    /// The codes of a block of the matrix that starts at `row` and `column`.
    pub fn upcoming(&self, row: usize, column: usize, [rows, columns]: [usize; 2]) -> Prefetch {
        let bytes = |columns| columns * self.matrix.compression.code.block_bytes() / BLOCK;
        let stride = self.strides[0];
        Prefetch::new(self.codes.as_ptr().wrapping_add(row * stride + bytes(column)), rows, bytes(columns), stride)
    }

    /// Fills `to` with the values of `row` from `column` on.
    pub fn read(&self, row: usize, column: usize, to: &mut [f32]) {
        dispatch!(self.isa, |s| match self.matrix.compression.code {
            CodeType::E4M3 => self.read_as::<_, E4M3>(s, row, column, to),
            CodeType::Int8 => self.read_as::<_, Int8>(s, row, column, to),
            CodeType::Int4 => self.read_as::<_, Int4>(s, row, column, to),
        });
    }

    #[inline(always)]
    fn read_as<S: Lanes, B: Block>(&self, s: S, row: usize, column: usize, to: &mut [f32]) {
        let (codes, scales) = self.row(row);
        let mut done = 0;
        while done < to.len() {
            let stored = self.matrix.lead() + column + done;
            let block = &codes[stored / BLOCK * B::BYTES..][..B::BYTES];
            let within = stored % BLOCK;
            let count = (BLOCK - within).min(to.len() - done);
            if count == BLOCK {
                widen::<S, B>(s, block, &mut to[done..][..BLOCK]);
            } else {
                let mut whole = [0.0; BLOCK];
                widen::<S, B>(s, block, &mut whole);
                to[done..][..count].copy_from_slice(&whole[within..][..count]);
            }
            done += count;
        }
        let size = self.matrix.compression.group;
        let floats = 1 + usize::from(self.matrix.compression.asymmetric);
        let place = self.matrix.first_column % size + column;
        let mut start = 0;
        let mut end = size - place % size;
        for group in scales[place / size * floats..].chunks(floats) {
            if start >= to.len() {
                break;
            }
            let length = end.min(to.len()) - start;
            let offset = group.get(1).copied().unwrap_or(0.0);
            let run = &mut to[start..][..length];
            for_lanes!(s, length, |at| at.store(run, at.load(run) * group[0] + offset));
            (start, end) = (end, end + size);
        }
        if let Some(center) = &self.matrix.center {
            let center = &center.host()[column..];
            for_lanes!(s, to.len(), |at| at.store(to, at.load(to) + at.load(center)));
        }
    }
}
