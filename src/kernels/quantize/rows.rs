//! The vector code that casts rows which are in cache.
//!
//! Each cast first assumes that all values are finite, which saves instructions. If the amax shows that they were not,
//! it starts again on a path that handles NaN and infinity.

use bytemuck::cast_slice_mut;

use super::ScaleType;
use super::codec::{Codec, finite_magnitude};
use crate::device::Isa;
use crate::kernels::cpu::{F, Lanes, MAX_LANES, Prefetch, PrefetchStream, Span, U, dispatch, for_lanes};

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
    /// Writes each tile's amax. NaN and infinity count as `not_finite`, or as themselves if `FINITE` is assumed.
    #[inline(always)]
    pub fn measure<S: Lanes, const FINITE: bool>(
        self,
        s: S,
        not_finite: f32,
        amaxes: &mut [f32],
        for_each_row: Prefetch,
    ) {
        let Self { rows, columns, tile_columns } = self;
        amaxes.fill(0.0);
        if tile_columns == 1 {
            // Each lane holds the amax of one column.
            for sweep in rows.chunks(ROWS_PER_SWEEP * columns) {
                for_lanes!(s, columns, |at| {
                    let mut largest = at.load(amaxes).bits();
                    for row in sweep.chunks(columns) {
                        largest = largest.max(magnitude::<_, FINITE>(at.load(row), not_finite));
                    }
                    at.store(amaxes, largest.floats());
                });
            }
        } else {
            // As many blocks as there are lanes are reduced together, which is cheaper than reducing each vector alone.
            for row in rows.chunks(columns) {
                let mut prefetch = for_each_row;
                prefetch.fetch(1);
                for (blocks, amaxes) in row.chunks(S::F32_LANES * tile_columns).zip(amaxes.chunks_mut(S::F32_LANES)) {
                    let mut by_block = [U::all(s, 0); MAX_LANES];
                    for (block, block_largest) in blocks.chunks(tile_columns).zip(&mut by_block) {
                        let mut largest = U::all(s, 0);
                        for_lanes!(s, block.len(), |at| {
                            largest = largest.max(magnitude::<_, FINITE>(at.load(block), not_finite));
                        });
                        *block_largest = largest;
                    }
                    let largest = largest_of_each(s, by_block);
                    for_lanes!(s, amaxes.len(), |at| at.store(amaxes, largest.max(at.load(amaxes).bits()).floats()));
                }
            }
        }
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
            let is_finite = self.measure::<_, true>(s, rows, scales, codes.as_ptr());
            if is_finite {
                self.encode::<_, true>(s, rows, codes, inverse_scales, scales, next);
            } else {
                self.measure::<_, false>(s, rows, scales, codes.as_ptr());
                self.encode::<_, false>(s, rows, codes, inverse_scales, scales, next);
            }
        });
    }

    /// Writes each tile's amax, and says whether all are finite. If `FINITE` was assumed and they are not, they are
    /// wrong.
    ///
    /// `codes` is only prefetched, for the pass that follows.
    #[inline(always)]
    fn measure<S: Lanes, const FINITE: bool>(self, s: S, rows: &[f32], amaxes: &mut [f32], codes: *const u8) -> bool {
        // E8M0 has a NaN that marks the whole block. Other scales come from the block's finite values.
        let not_finite = if self.scale_type == ScaleType::E8M0 { f32::INFINITY } else { 0.0 };
        let tiles = RowOfTiles { rows, columns: self.columns, tile_columns: self.tile_columns };
        tiles.measure::<S, FINITE>(s, not_finite, amaxes, Prefetch::new(codes, 1, self.columns, 0));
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
        for (row, codes) in rows.chunks(self.columns).zip(codes.chunks_mut(self.columns)) {
            if self.tile_columns == 1 {
                let next = PrefetchStream::after(codes);
                for_lanes!(s, row.len(), |at| {
                    next.fetch(at.start);
                    encode_at::<_, _, FINITE>(at, self.codec, at.load(row), at.load(scales), codes)
                });
                continue;
            }
            let blocks = row.chunks(self.tile_columns).zip(codes.chunks_mut(self.tile_columns));
            for (index, ((block, codes), &scale)) in blocks.zip(&*scales).enumerate() {
                let scale = F::all(s, scale);
                let next = next.skip(index * self.tile_columns);
                for_lanes!(s, block.len(), |at| {
                    next.fetch(at.start);
                    encode_at::<_, _, FINITE>(at, self.codec, at.load(block), scale, codes);
                });
            }
        }
    }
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
    for round in 1..=S::F32_LANES.ilog2() {
        let half = S::F32_LANES >> round;
        for index in 0..half {
            let [low, high] = s.zip(vectors[index].floats().1, vectors[index + half].floats().1);
            vectors[index] = F(s, low).bits().max(F(s, high).bits());
        }
    }
    vectors[0]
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
    let amax = dispatch!(isa, |s| {
        let mut largest = U::all(s, 0);
        let scale = F::all(s, scale);
        for_lanes!(s, row.len(), |at| {
            next.fetch(at.start);
            largest = largest.max(at.load(row).abs().bits());
            encode_at::<_, _, true>(at, codec, at.load(row), scale, codes);
        });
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
    dispatch!(isa, |s| {
        let mut largest = U::all(s, 0);
        for_lanes!(s, values.len(), |at| largest = largest.max(magnitude::<_, false>(at.load(values), 0.0)));
        capped(largest)
    })
}
