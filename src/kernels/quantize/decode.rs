//! Reading FP8 rows as f32.

use super::codec::{Codec, e8m0, e8m0_lanes};
use crate::device::Isa;
use crate::kernels::cpu::{Lanes, Prefetch, U, dispatch, for_lanes};
use crate::tensor::{DType, ScaleLayout, ScaledCodes, ShardRows};

/// Multiplies the codes of one copy by their scales.
#[derive(Clone, Copy)]
pub struct Decoder<'a> {
    isa: Isa,
    codec: Codec,
    codes: &'a [u8],
    columns: usize,
    scales: &'a [u8],
    has_e8m0_scales: bool,
    layout: ScaleLayout,
    shard_rows: Option<&'a ShardRows>,
}

impl<'a> Decoder<'a> {
    pub fn new(isa: Isa, input: &'a ScaledCodes) -> Self {
        Self {
            isa,
            codec: Codec::of(input.codes.dtype()),
            codes: input.codes.host(),
            columns: input.codes.shape().columns(),
            scales: input.scales.host(),
            has_e8m0_scales: input.scales.dtype() == DType::E8M0,
            layout: input.layout,
            shard_rows: input.shard_rows.as_deref(),
        }
    }

    /// A prefetch of the codes in the submatrix that starts at `row` and `column`.
    pub fn prefetch_block(&self, row: usize, column: usize, rows: usize, columns: usize) -> Prefetch {
        Prefetch::new(self.codes.as_ptr().wrapping_add(row * self.columns + column), rows, columns, self.columns)
    }

    /// Fills `to` with the values of `row` from `column` on.
    pub fn read(&self, row: usize, column: usize, to: &mut [f32]) {
        dispatch!(self.isa, |s| self.read_with(s, row, column, to));
    }

    #[inline(always)]
    pub fn read_with<S: Lanes>(&self, s: S, row: usize, column: usize, to: &mut [f32]) {
        let codes = &self.codes[row * self.columns + column..][..to.len()];
        let ScaleLayout::Tiles { rows: tile_rows, columns: tile_columns } = self.layout else {
            return self.decode(s, codes, self.scale(0), to);
        };
        let scale_row = self.shard_rows.map_or(row / tile_rows, |shard_rows| shard_rows.scale_row(row, tile_rows));
        let first_tile = scale_row * self.columns.div_ceil(tile_columns) + column / tile_columns;
        if tile_columns == 1 {
            self.decode_by_column(s, codes, first_tile, to)
        } else {
            let mut start = 0;
            let mut end = tile_columns - column % tile_columns;
            let mut tile = first_tile;
            while start < to.len() {
                end = end.min(to.len());
                self.decode(s, &codes[start..end], self.scale(tile), &mut to[start..end]);
                start = end;
                end += tile_columns;
                tile += 1;
            }
        }
    }

    #[inline(always)]
    pub fn scale(&self, tile: usize) -> f32 {
        if self.has_e8m0_scales { e8m0(self.scales[tile]) } else { bytemuck::cast_slice(self.scales)[tile] }
    }

    #[inline(always)]
    fn decode<S: Lanes>(&self, s: S, codes: &[u8], scale: f32, to: &mut [f32]) {
        let codec = self.codec;
        for_lanes!(s, to.len(), |at| at.store(to, codec.decode(U(s, at.read(codes, Lanes::widen_u8))) * scale));
    }

    #[inline(always)]
    fn decode_by_column<S: Lanes>(&self, s: S, codes: &[u8], first_tile: usize, to: &mut [f32]) {
        let codec = self.codec;
        let has_e8m0_scales = self.has_e8m0_scales;
        let (bytes, floats): (&[u8], &[f32]) = if has_e8m0_scales {
            (&self.scales[first_tile..], &[])
        } else {
            (&[], &bytemuck::cast_slice(self.scales)[first_tile..])
        };
        for_lanes!(s, to.len(), |at| {
            let scale =
                if has_e8m0_scales { e8m0_lanes(U(s, at.read(bytes, Lanes::widen_u8))) } else { at.load(floats) };
            at.store(to, codec.decode(U(s, at.read(codes, Lanes::widen_u8))) * scale);
        });
    }
}
