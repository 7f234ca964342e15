//! Casts with one scale per tile.

use bytemuck::cast_slice_mut;

use super::codec::{Codec, finite_magnitude};
use crate::device::Isa;
use crate::kernels::cpu::{F, Lanes, Span, dispatch, for_lanes};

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
    pub fn cast(self, band: &[f32], codes: &mut [u8], inverses: &mut [u8], scales: &mut [f32]) {
        let scales = &mut scales[..self.columns.div_ceil(self.tile_columns)];
        dispatch!(self.isa, |s| {
            self.measure(s, band, scales);
            for_lanes!(s, scales.len(), |at| self.amax_to_scale(at, scales, inverses));
            for (row, codes) in band.chunks(self.columns).zip(codes.chunks_mut(self.columns)) {
                self.encode(s, row, scales, codes);
            }
        });
    }

    #[inline(always)]
    fn measure<S: Lanes>(self, s: S, band: &[f32], amaxes: &mut [f32]) {
        let not_finite = if self.mx { f32::INFINITY } else { 0.0 };
        amaxes.fill(0.0);
        for row in band.chunks(self.columns) {
            if self.tile_columns == 1 {
                for_lanes!(s, row.len(), |at| at
                    .store(amaxes, finite_magnitude(at.load(row), not_finite).max(at.load(amaxes))));
                continue;
            }
            for (run, amax) in row.chunks(self.tile_columns).zip(&mut *amaxes) {
                let mut largest = F::all(s, *amax);
                for_lanes!(s, run.len(), |at| largest = largest.max(finite_magnitude(at.load(run), not_finite)));
                *amax = largest.largest();
            }
        }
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
    fn encode<S: Lanes>(self, s: S, row: &[f32], scales: &[f32], codes: &mut [u8]) {
        if self.tile_columns == 1 {
            return for_lanes!(s, row.len(), |at| at.write(
                codes,
                self.codec.encode(at.load(row), at.load(scales)).1,
                Lanes::narrow_u8
            ));
        }
        for ((run, codes), &scale) in row.chunks(self.tile_columns).zip(codes.chunks_mut(self.tile_columns)).zip(scales)
        {
            encode_run(s, self.codec, run, scale, codes);
        }
    }
}

#[inline(always)]
pub fn encode_run<S: Lanes>(s: S, codec: Codec, run: &[f32], scale: f32, codes: &mut [u8]) {
    let scale = F::all(s, scale);
    for_lanes!(s, run.len(), |at| at.write(codes, codec.encode(at.load(run), scale).1, Lanes::narrow_u8));
}
