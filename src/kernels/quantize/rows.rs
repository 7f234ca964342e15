//! The vector code that casts rows which are in cache.
//!
//! Each cast first assumes that all values are finite, which saves instructions. If the amax shows that they were not,
//! it starts again on a path that handles NaN and infinity.

use std::array::from_fn;

use bytemuck::cast_slice_mut;

use super::ScaleType;
use super::codec::{Codec, finite_magnitude};
use crate::device::Isa;
use crate::kernels::cpu::{F, FP8_CHUNK, Lanes, MAX_LANES, PrefetchStream, Span, U, dispatch, for_lanes};

/// Column-wise amaxes are taken over this many rows at a time, which keeps several streams of memory busy.
const ROWS_PER_SWEEP: usize = 8;

/// Some rows of a matrix that are one tile tall.
#[derive(Clone, Copy)]
pub struct RowOfTiles<'a> {
    pub rows: &'a [f32],
    /// The length of a row.
    pub columns: usize,
    pub tile_columns: usize,
}

impl RowOfTiles<'_> {
    /// Writes each tile's amax. NaN and infinity count as `not_finite`, or stay not finite if `FINITE` is assumed.
    #[inline(always)]
    pub fn measure<S: Lanes, const FINITE: bool>(self, s: S, not_finite: f32, amaxes: &mut [f32]) {
        let Self { rows, columns, tile_columns } = self;
        amaxes.fill(0.0);
        if tile_columns == 1 {
            // Each lane holds the amax of one column.
            for sweep in rows.chunks(ROWS_PER_SWEEP * columns) {
                // A short sweep repeats its last row, so that the loop over rows has a fixed length.
                let last_row = sweep.len() / columns - 1;
                let sweep: [&[f32]; ROWS_PER_SWEEP] = from_fn(|row| &sweep[row.min(last_row) * columns..][..columns]);
                for_lanes!(s, columns, |at| {
                    let mut largest = at.load(amaxes).bits();
                    for row in sweep {
                        largest = largest.max(magnitude::<_, FINITE>(at.load(row), not_finite));
                    }
                    at.store(amaxes, largest.floats());
                });
            }
        } else {
            for row in rows.chunks(columns) {
                // The recipes' own lengths get unrolled loops.
                match tile_columns {
                    32 => measure_blocks::<_, FINITE>(s, row, 32, not_finite, amaxes),
                    128 => measure_blocks::<_, FINITE>(s, row, 128, not_finite, amaxes),
                    length => measure_blocks::<_, FINITE>(s, row, length, not_finite, amaxes),
                }
            }
        }
    }
}

/// Raises each of `amaxes` to the largest [`magnitude`] in its block of `row`.
#[inline(always)]
fn measure_blocks<S: Lanes, const FINITE: bool>(s: S, row: &[f32], length: usize, not_finite: f32, amaxes: &mut [f32]) {
    // As many blocks as there are lanes are reduced together, which is cheaper than reducing each vector alone.
    let batches = row.chunks_exact(S::F32_LANES * length);
    let (amaxes, last_amaxes) = amaxes.split_at_mut(batches.len() * S::F32_LANES);
    let last_blocks = batches.remainder();
    for (blocks, amaxes) in batches.zip(amaxes.chunks_exact_mut(S::F32_LANES)) {
        let mut by_block = [U::all(s, 0); MAX_LANES];
        for (index, largest) in by_block[..S::F32_LANES].iter_mut().enumerate() {
            *largest = largest_by_lane::<_, FINITE>(s, &blocks[index * length..][..length], not_finite);
        }
        let at = Span::whole(s, 0);
        at.store(amaxes, largest_of_each(s, by_block).max(at.load(amaxes).bits()).floats());
    }
    for (block, amax) in last_blocks.chunks(length).zip(last_amaxes) {
        *amax = amax.max(capped(largest_by_lane::<_, FINITE>(s, block, not_finite)));
    }
}

/// Casts one row of tiles at a time. Each tile has a scale of its own.
#[derive(Clone, Copy)]
pub struct TileCaster {
    pub isa: Isa,
    pub codec: Codec,
    pub scale_type: ScaleType,
    pub tile_columns: usize,
    /// The length of a whole row of the matrix.
    pub columns: usize,
}

impl TileCaster {
    /// Writes the codes of `rows`, which are one tile tall, and their one row of inverse scales.
    ///
    /// `scales` is scratch memory with a float for each tile. `next` is prefetched along the way.
    pub fn cast(
        self,
        rows: &[f32],
        codes: &mut [u8],
        inverse_scales: &mut [u8],
        scales: &mut [f32],
        next: PrefetchStream,
    ) {
        let scales = &mut scales[..self.columns.div_ceil(self.tile_columns)];
        dispatch!(self.isa, |s| {
            let is_finite = self.measure::<_, true>(s, rows, scales);
            if is_finite {
                self.encode::<_, true>(s, rows, codes, inverse_scales, scales, next);
            } else {
                self.measure::<_, false>(s, rows, scales);
                self.encode::<_, false>(s, rows, codes, inverse_scales, scales, next);
            }
        });
    }

    /// Writes each tile's amax, and says whether all are finite. If `FINITE` was assumed and they are not, they are
    /// wrong.
    #[inline(always)]
    fn measure<S: Lanes, const FINITE: bool>(self, s: S, rows: &[f32], amaxes: &mut [f32]) -> bool {
        // E8M0 has a NaN that marks the whole block. Other scales come from the block's finite values.
        let not_finite = if self.scale_type == ScaleType::E8M0 { f32::INFINITY } else { 0.0 };
        let tiles = RowOfTiles { rows, columns: self.columns, tile_columns: self.tile_columns };
        tiles.measure::<S, FINITE>(s, not_finite, amaxes);
        let mut largest = U::all(s, 0);
        for_lanes!(s, amaxes.len(), |at| largest = largest.max(at.load(amaxes).bits()));
        capped(largest).is_finite()
    }

    /// Replaces the amaxes in `scales` by the scales that they give, and stores the inverses.
    #[inline(always)]
    fn amax_to_scale<S: Lanes, const FULL: bool>(self, at: Span<S, FULL>, scales: &mut [f32], inverses: &mut [u8]) {
        match self.scale_type {
            ScaleType::E8M0 => {
                let (exponent, scale) = self.codec.mx_scale(at.load(scales));
                at.write(inverses, exponent.1, Lanes::narrow_u8);
                at.store(scales, scale);
            }
            ScaleType::PowerOfTwo => {
                let scale = self.codec.power_of_two_scale(at.load(scales));
                at.store(cast_slice_mut(inverses), F::all(at.s, 1.0) / scale);
                at.store(scales, scale);
            }
            ScaleType::F32 | ScaleType::E8M0RoundedDown | ScaleType::E4M3 => unreachable!("no block of FP8 has it"),
        }
    }

    /// Writes the codes. `scales` comes in holding the amaxes.
    #[inline(always)]
    fn encode<S: Lanes, const FINITE: bool>(
        self,
        s: S,
        rows: &[f32],
        codes: &mut [u8],
        inverse_scales: &mut [u8],
        scales: &mut [f32],
        next: PrefetchStream,
    ) {
        for_lanes!(s, scales.len(), |at| self.amax_to_scale(at, scales, inverse_scales));
        let Self { codec, columns, tile_columns, .. } = self;
        assert!(tile_columns == 1 || tile_columns.is_power_of_two() && tile_columns >= FP8_CHUNK);
        let block_shift = tile_columns.ilog2();
        // The columns before this one are cast in whole blocks of whole chunks.
        let rest = if FINITE { columns - columns % tile_columns.max(FP8_CHUNK) } else { 0 };
        for (row_index, (row, codes)) in rows.chunks(columns).zip(codes.chunks_mut(columns)).enumerate() {
            let next = next.skip(row_index * columns);
            let next_codes = PrefetchStream::after(codes);
            let chunks = row[..rest].as_chunks().0.iter().zip(codes.as_chunks_mut().0).enumerate();
            if tile_columns == 1 {
                for ((index, (values, codes)), scales) in chunks.zip(scales.as_chunks::<FP8_CHUNK>().0) {
                    next_codes.fetch(index * FP8_CHUNK);
                    // The row-wise cast has brought these rows into cache. Prefetching half of each row of the next
                    // tile keeps the memory busy, and leaves the other half to the row-wise cast.
                    next.fetch(index * FP8_CHUNK / 2);
                    codec.encode_finite_chunk(
                        s,
                        values,
                        #[inline(always)]
                        |at| at.load(scales),
                        codes,
                    );
                }
                for_lanes!(s, columns - rest, |at| {
                    let scale = at.load(&scales[rest..]);
                    encode_at::<_, _, FINITE>(at, codec, at.load(&row[rest..]), scale, &mut codes[rest..])
                });
                continue;
            }
            for (index, (values, codes)) in chunks {
                prefetch_chunk(next, index);
                next_codes.fetch(index * FP8_CHUNK);
                let scale = F::all(s, scales[(index * FP8_CHUNK) >> block_shift]);
                codec.encode_finite_chunk(
                    s,
                    values,
                    #[inline(always)]
                    |_| scale,
                    codes,
                );
            }
            let blocks = row[rest..].chunks(tile_columns).zip(codes[rest..].chunks_mut(tile_columns));
            for ((block, codes), &scale) in blocks.zip(&scales[rest >> block_shift..]) {
                let scale = F::all(s, scale);
                for_lanes!(s, block.len(), |at| encode_at::<_, _, FINITE>(at, codec, at.load(block), scale, codes));
            }
        }
    }
}

/// Prefetches the chunk of f32 values at `index`, which is two cache lines.
#[inline(always)]
fn prefetch_chunk(stream: PrefetchStream, index: usize) {
    stream.fetch(index * FP8_CHUNK);
    stream.fetch(index * FP8_CHUNK + FP8_CHUNK / 2);
}

/// In each lane, the largest [`magnitude`] of the values that fall into it.
#[inline(always)]
fn largest_by_lane<S: Lanes, const FINITE: bool>(s: S, values: &[f32], not_finite: f32) -> U<S> {
    let mut largest = U::all(s, 0);
    let (chunks, rest) = values.as_chunks::<FP8_CHUNK>();
    for chunk in chunks {
        for_lanes!(s, FP8_CHUNK, |at| largest = largest.max(magnitude::<_, FINITE>(at.load(chunk), not_finite)));
    }
    for_lanes!(s, rest.len(), |at| largest = largest.max(magnitude::<_, FINITE>(at.load(rest), not_finite)));
    largest
}

/// The magnitudes as integers, which have the same order and put NaN above infinity.
///
/// Unless `FINITE` is assumed, NaN and infinity count as `not_finite`.
#[inline(always)]
fn magnitude<S: Lanes, const FINITE: bool>(value: F<S>, not_finite: f32) -> U<S> {
    if FINITE { value.abs().bits() } else { finite_magnitude(value, not_finite).bits() }
}

/// The largest of some magnitudes, with NaN counted as infinity.
#[inline(always)]
fn capped<S: Lanes>(magnitudes: U<S>) -> f32 {
    magnitudes.min(f32::INFINITY.to_bits()).floats().largest()
}

/// Lane `n` gets the largest lane of vector `n`. Each round halves the vectors, as in a transpose.
#[inline(always)]
fn largest_of_each<S: Lanes>(s: S, mut vectors: [U<S>; MAX_LANES]) -> U<S> {
    // The rounds are written out, since the compiler would keep a loop, and with it the vectors in memory.
    merge_halves(s, &mut vectors, 8);
    merge_halves(s, &mut vectors, 4);
    merge_halves(s, &mut vectors, 2);
    merge_halves(s, &mut vectors, 1);
    vectors[0]
}

/// One round of [`largest_of_each`], which leaves `half` vectors.
#[inline(always)]
fn merge_halves<S: Lanes>(s: S, vectors: &mut [U<S>; MAX_LANES], half: usize) {
    if half >= S::F32_LANES {
        return;
    }
    for index in 0..half {
        let [low, high] = s.zip(vectors[index].floats().1, vectors[index + half].floats().1);
        vectors[index] = F(s, low).bits().max(F(s, high).bits());
    }
}

#[inline(always)]
fn encode_at<S: Lanes, const FULL: bool, const FINITE: bool>(
    at: Span<S, FULL>,
    codec: Codec,
    values: F<S>,
    scale: F<S>,
    codes: &mut [u8],
) {
    let code = if FINITE { codec.encode_finite(values, scale) } else { codec.encode(values, scale) };
    at.write(codes, code.1, Lanes::narrow_u8);
}

/// Casts `row` with one scale, and returns its largest finite magnitude.
pub fn cast_row(isa: Isa, codec: Codec, row: &[f32], scale: f32, codes: &mut [u8], next: PrefetchStream) -> f32 {
    let (chunks, rest) = row.as_chunks::<FP8_CHUNK>();
    let amax = dispatch!(isa, |s| {
        let mut largest = largest_by_lane::<_, true>(s, rest, 0.0);
        let scale = F::all(s, scale);
        for (index, (values, codes)) in chunks.iter().zip(codes.as_chunks_mut().0).enumerate() {
            prefetch_chunk(next, index);
            for_lanes!(s, FP8_CHUNK, |at| largest = largest.max(at.load(values).abs().bits()));
            codec.encode_finite_chunk(
                s,
                values,
                #[inline(always)]
                |_| scale,
                codes,
            );
        }
        let codes = &mut codes[chunks.len() * FP8_CHUNK..];
        for_lanes!(s, rest.len(), |at| encode_at::<_, _, true>(at, codec, at.load(rest), scale, codes));
        capped(largest)
    });
    if amax.is_finite() {
        return amax;
    }
    dispatch!(isa, |s| for_lanes!(s, row.len(), |at| {
        encode_at::<_, _, false>(at, codec, at.load(row), F::all(s, scale), codes)
    }));
    largest_finite(isa, row)
}

pub fn largest_finite(isa: Isa, values: &[f32]) -> f32 {
    dispatch!(isa, |s| capped(largest_by_lane::<_, false>(s, values, 0.0)))
}
