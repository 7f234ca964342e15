//! Reading and writing slices of f32, bf16 and f16 as f32.

use bytemuck::cast_slice_mut;

use super::{F, Lanes, MAX_LANES, Prefetch, PrefetchStream, U, dispatch, for_lanes};
use crate::device::Isa;
use crate::tensor::{DType, Tensor};

/// A slice of f32, bf16 or f16 elements, whose type is known only at run time.
#[derive(Clone, Copy)]
pub struct Floats<'a> {
    isa: Isa,
    dtype: DType,
    bytes: &'a [u8],
}

impl<'a> Floats<'a> {
    pub fn of(isa: Isa, tensor: &'a Tensor) -> Self {
        Self::new(isa, tensor.dtype(), tensor.host())
    }

    pub fn new(isa: Isa, dtype: DType, bytes: &'a [u8]) -> Self {
        assert!(dtype.is_float());
        Self { isa, dtype, bytes }
    }

    /// A prefetch of the `[rows, columns]` block that starts at element `start`. `stride` is in elements.
    pub fn prefetch_block(self, start: usize, rows: usize, columns: usize, stride: usize) -> Prefetch {
        let size = self.dtype.size();
        Prefetch::new(self.bytes.as_ptr().wrapping_add(start * size), rows, columns * size, stride * size)
    }

    /// A prefetch of the elements from `start` on.
    pub fn prefetch_stream(self, start: usize) -> PrefetchStream {
        PrefetchStream::new(self.bytes.as_ptr(), self.dtype.size()).skip(start)
    }

    #[inline(always)]
    fn bytes(self, start: usize, length: usize) -> &'a [u8] {
        &self.bytes[start * self.dtype.size()..][..length * self.dtype.size()]
    }

    /// Fills `to` with the elements from `start` on.
    pub fn read(self, start: usize, to: &mut [f32]) {
        dispatch!(self.isa, |s| self.read_with(s, start, to));
    }

    #[inline(always)]
    pub fn read_with<S: Lanes>(self, s: S, start: usize, to: &mut [f32]) {
        let bytes = self.bytes(start, to.len());
        if self.dtype == DType::F32 {
            return copy(s, bytemuck::cast_slice(bytes), to);
        }
        let from: &[u16] = bytemuck::cast_slice(bytes);
        match self.dtype {
            DType::BF16 => {
                for_lanes!(s, to.len(), |at| at.store(to, (U(s, at.read(from, Lanes::widen_u16)) << 16).floats()))
            }
            _ => for_lanes!(s, to.len(), |at| at.store(to, F(s, at.read(from, Lanes::widen_f16)))),
        }
    }

    /// Like [`Self::read`], but f32 elements are borrowed in place, and only others are converted into `buffer`.
    #[inline]
    pub fn get<'b>(self, start: usize, buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if self.dtype == DType::F32 {
            return bytemuck::cast_slice(self.bytes(start, buffer.len()));
        }
        self.read(start, buffer);
        buffer
    }

    /// All elements, if they are f32 already.
    pub fn as_f32(self) -> Option<&'a [f32]> {
        (self.dtype == DType::F32).then(|| bytemuck::cast_slice(self.bytes))
    }

    pub fn at(self, index: usize) -> f32 {
        self.get(index, &mut [0.0])[0]
    }
}

/// On rows of a few cache lines, this loop beats `memcpy`, which spends its time choosing a strategy.
#[inline(always)]
fn copy<S: Lanes>(s: S, from: &[f32], to: &mut [f32]) {
    // An XOR with a zero that it cannot see keeps the compiler from turning the loop back into `memcpy`.
    let opaque_zero = std::hint::black_box(0);
    let from = &from[..to.len()];
    for_lanes!(s, to.len(), |at| at.store(to, (at.load(from).bits() ^ opaque_zero).floats()));
}

/// Rounds to the nearest even bf16, which is the high half of each result. The low half is arbitrary.
#[inline(always)]
fn bf16_bits<S: Lanes>(value: F<S>) -> U<S> {
    let bits = value.bits();
    // A NaN is made quiet and not rounded, so that it stays a NaN.
    value.eq(value).select_bits(bits + ((bits >> 16) & 1) + 0x7fff, bits | 0x0040_0000)
}

/// Writes `values` as elements of `dtype`.
pub fn store(isa: Isa, dtype: DType, values: &[f32], bytes: &mut [u8]) {
    if dtype == DType::F32 {
        return dispatch!(isa, |s| copy(s, values, cast_slice_mut(bytes)));
    }
    let to: &mut [u16] = cast_slice_mut(bytes);
    dispatch!(isa, |s| match dtype {
        DType::BF16 =>
            for_lanes!(s, to.len(), |at| at.write(to, (bf16_bits(at.load(values)) >> 16).1, Lanes::narrow_u16)),
        _ => for_lanes!(s, to.len(), |at| at.write(to, at.load(values).1, Lanes::narrow_f16)),
    });
}

/// Rounds `values` to what `dtype` can hold.
pub fn round_to(isa: Isa, dtype: DType, values: &mut [f32]) {
    match dtype {
        DType::F32 => {}
        DType::BF16 => dispatch!(isa, |s| for_lanes!(s, values.len(), |at| {
            at.store(values, (bf16_bits(at.load(values)) & 0xffff_0000).floats())
        })),
        _ => dispatch!(isa, |s| for_lanes!(s, values.len(), |at| {
            let mut narrow = [0; MAX_LANES];
            let narrow = &mut narrow[..super::Span::<_, true>::lanes(s)];
            s.narrow_f16(at.load(values).1, narrow);
            at.store(values, F(s, s.widen_f16(narrow)));
        })),
    }
}

/// Adds `values` to `sums`, element by element.
pub fn add_to(isa: Isa, sums: &mut [f32], values: &[f32]) {
    dispatch!(isa, |s| for_lanes!(s, sums.len(), |at| at.add_to(sums, at.load(values))));
}

/// The sum of `values`. Each block is summed in f32, and the blocks in f64, which keeps a long sum accurate.
pub fn sum_in_blocks(isa: Isa, values: &[f32]) -> f64 {
    const BLOCK: usize = 2048;
    let block_sum = |block: &[f32]| {
        dispatch!(isa, |s| {
            let mut sum = F::all(s, 0.0);
            for_lanes!(s, block.len(), |at| sum += at.load(block));
            f64::from(sum.sum())
        })
    };
    values.chunks(BLOCK).map(block_sum).sum()
}
