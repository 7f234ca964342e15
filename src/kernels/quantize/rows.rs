//! Casts of rows in cache. Each assumes finite values, and starts over with more care if they were not.

use bytemuck::cast_slice_mut;

use super::codec::{Codec, finite_magnitude};
use crate::device::Isa;
use crate::kernels::cpu::{Ahead, F, Lanes, MAX_LANES, Prefetch, Span, U, dispatch, for_lanes};

/// Rows that are measured side by side, which keeps several streams of memory busy.
const ROWS_TOGETHER: usize = 8;

/// Casts bands of rows that are one tile tall.
#[derive(Clone, Copy)]
pub struct TileCaster {
    pub isa: Isa,
    pub codec: Codec,
    /// E8M0 scales, not f32.
    pub mx: bool,
    pub tile_columns: usize,
    pub columns: usize,
}

impl TileCaster {
    /// Writes the band's codes and its one row of inverse scales. `scales` has room for that row.
    pub fn cast(self, band: &[f32], codes: &mut [u8], inverses: &mut [u8], scales: &mut [f32], next: Ahead) {
        let scales = &mut scales[..self.columns.div_ceil(self.tile_columns)];
        dispatch!(self.isa, |s| {
            let output = codes.as_ptr();
            if self.measure::<_, true>(s, band, scales, output) {
                self.encode::<_, true>(s, band, codes, inverses, scales, next);
            } else {
                self.measure::<_, false>(s, band, scales, output);
                self.encode::<_, false>(s, band, codes, inverses, scales, next);
            }
        });
    }

    /// Says whether the amaxes are finite. If `FINITE` was assumed and they are not, they are wrong.
    #[inline(always)]
    fn measure<S: Lanes, const FINITE: bool>(self, s: S, band: &[f32], amaxes: &mut [f32], output: *const u8) -> bool {
        let not_finite = if self.mx { f32::INFINITY } else { 0.0 };
        amaxes.fill(0.0);
        for rows in band.chunks(ROWS_TOGETHER * self.columns).filter(|_| self.tile_columns == 1) {
            for_lanes!(s, self.columns, |at| {
                let mut largest = at.load(amaxes).bits();
                for row in rows.chunks(self.columns) {
                    largest = largest.max(magnitude::<_, FINITE>(at.load(row), not_finite));
                }
                at.store(amaxes, largest.floats());
            });
        }
        for row in band.chunks(self.columns).filter(|_| self.tile_columns > 1) {
            Prefetch::new(output, 1, self.columns, 0).fetch(1);
            for (runs, amaxes) in row.chunks(S::F32_LANES * self.tile_columns).zip(amaxes.chunks_mut(S::F32_LANES)) {
                let mut each = [U::all(s, 0); MAX_LANES];
                for (run, each) in runs.chunks(self.tile_columns).zip(&mut each) {
                    let mut largest = U::all(s, 0);
                    for_lanes!(s, run.len(), |at| largest =
                        largest.max(magnitude::<_, FINITE>(at.load(run), not_finite)));
                    *each = largest;
                }
                let largest = largest_of_each(s, each);
                for_lanes!(s, amaxes.len(), |at| at.store(amaxes, largest.max(at.load(amaxes).bits()).floats()));
            }
        }
        let mut largest = U::all(s, 0);
        for_lanes!(s, amaxes.len(), |at| largest = largest.max(at.load(amaxes).bits()));
        capped(largest).is_finite()
    }

    #[inline(always)]
    fn amax_to_scale<S: Lanes, const FULL: bool>(self, at: Span<S, FULL>, scales: &mut [f32], inverses: &mut [u8]) {
        if self.mx {
            let (byte, scale) = self.codec.mx_scale(at.load(scales));
            at.write(inverses, byte.1, Lanes::narrow_u8);
            at.store(scales, scale);
        } else {
            let scale = self.codec.power_of_two_scale(at.load(scales));
            at.store(cast_slice_mut(inverses), F::all(at.s, 1.0) / scale);
            at.store(scales, scale);
        }
    }

    #[inline(always)]
    fn encode<S: Lanes, const FINITE: bool>(
        self,
        s: S,
        band: &[f32],
        codes: &mut [u8],
        inverses: &mut [u8],
        scales: &mut [f32],
        next: Ahead,
    ) {
        for_lanes!(s, scales.len(), |at| self.amax_to_scale(at, scales, inverses));
        for (row, codes) in band.chunks(self.columns).zip(codes.chunks_mut(self.columns)) {
            if self.tile_columns == 1 {
                let next = Ahead::after(codes);
                for_lanes!(s, row.len(), |at| {
                    next.fetch(at.start);
                    encode_at::<_, _, FINITE>(at, self.codec, at.load(row), at.load(scales), codes)
                });
                continue;
            }
            let runs = row.chunks(self.tile_columns).zip(codes.chunks_mut(self.tile_columns));
            for (index, ((run, codes), &scale)) in runs.zip(&*scales).enumerate() {
                let scale = F::all(s, scale);
                let next = next.skip(index * self.tile_columns);
                for_lanes!(s, run.len(), |at| {
                    next.fetch(at.start);
                    encode_at::<_, _, FINITE>(at, self.codec, at.load(run), scale, codes);
                });
            }
        }
    }
}

/// As bits, which order as magnitudes do, with NaN above infinity.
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
pub fn cast_row(isa: Isa, codec: Codec, row: &[f32], scale: f32, codes: &mut [u8], next: Ahead) -> f32 {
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
