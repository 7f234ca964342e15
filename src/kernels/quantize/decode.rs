//! Reading FP8 and FP4 rows as f32.

use super::codec::{Codec, byte_scales, e8m0, e8m0_lanes};
use super::fp4::e2m1;
use crate::device::Isa;
use crate::kernels::cpu::{Lanes, Prefetch, U, dispatch, for_lanes};
use crate::tensor::{DType, ScaleLayout, ScaledCodes, ShardRows};

/// Multiplies the codes of one copy by their scales.
#[derive(Clone, Copy)]
pub struct Decoder<'a> {
    isa: Isa,
    element: DType,
    /// Unused in FP4.
    codec: Codec,
    codes: &'a [u8],
    columns: usize,
    scales: &'a [u8],
    scale_dtype: DType,
    /// NVFP4's second level, and otherwise one.
    pub tensor_scale: f32,
    layout: ScaleLayout,
    shard_rows: Option<&'a ShardRows>,
}

impl<'a> Decoder<'a> {
    pub fn new(isa: Isa, input: &'a ScaledCodes) -> Self {
        Self {
            isa,
            element: input.codes.dtype(),
            codec: Codec::of(input.codes.dtype()),
            codes: input.codes.host(),
            columns: input.columns,
            scales: input.scales.host(),
            scale_dtype: input.scales.dtype(),
            tensor_scale: input.tensor_scale.as_ref().map_or(1.0, |scale| scale.host()[0]),
            layout: input.layout,
            shard_rows: input.shard_rows.as_deref(),
        }
    }

    /// A prefetch of the codes in the submatrix that starts at `row` and `column`.
    pub fn prefetch_block(&self, row: usize, column: usize, rows: usize, columns: usize) -> Prefetch {
        let bytes = |values| self.element.elements_for(values);
        let row_bytes = bytes(self.columns);
        Prefetch::new(
            self.codes.as_ptr().wrapping_add(row * row_bytes + bytes(column)),
            rows,
            bytes(columns),
            row_bytes,
        )
    }

    /// Fills `to` with the values of `row` from `column` on.
    pub fn read(&self, row: usize, column: usize, to: &mut [f32]) {
        dispatch!(self.isa, |s| self.read_with(s, row, column, to));
    }

    #[inline(always)]
    pub fn read_with<S: Lanes>(&self, s: S, row: usize, column: usize, to: &mut [f32]) {
        let fp8_codes = || &self.codes[row * self.columns + column..];
        let ScaleLayout::Tiles { rows: tile_rows, columns: tile_columns } = self.layout else {
            return self.codec.decode_scaled(s, &fp8_codes()[..to.len()], self.scale(0), to);
        };
        let scale_row = self.shard_rows.map_or(row / tile_rows, |shard_rows| shard_rows.scale_row(row, tile_rows));
        let first_tile = scale_row * self.columns.div_ceil(tile_columns) + column / tile_columns;
        if self.element == DType::E2M1X2 {
            e2m1::widen(s, &self.codes[row * self.columns.div_ceil(2)..], column, to);
            let scales =
                ByteScales { dtype: self.scale_dtype, bytes: &self.scales[first_tile..], factor: self.tensor_scale };
            return scales.apply(s, tile_columns, column % tile_columns, to);
        }
        let codes = &fp8_codes()[..to.len()];
        if tile_columns == 1 {
            self.decode_by_column(s, codes, first_tile, to)
        } else {
            let mut start = 0;
            let mut end = tile_columns - column % tile_columns;
            let mut tile = first_tile;
            while start < to.len() {
                end = end.min(to.len());
                self.codec.decode_scaled(s, &codes[start..end], self.scale(tile), &mut to[start..end]);
                start = end;
                end += tile_columns;
                tile += 1;
            }
        }
    }

    #[inline(always)]
    pub fn scale(&self, tile: usize) -> f32 {
        if self.scale_dtype == DType::E8M0 { e8m0(self.scales[tile]) } else { bytemuck::cast_slice(self.scales)[tile] }
    }

    #[inline(always)]
    fn decode_by_column<S: Lanes>(&self, s: S, codes: &[u8], first_tile: usize, to: &mut [f32]) {
        let codec = self.codec;
        let has_e8m0_scales = self.scale_dtype == DType::E8M0;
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

/// A row's scales in E8M0 or E4M3, from that of the first value on.
#[derive(Clone, Copy)]
pub struct ByteScales<'a> {
    pub dtype: DType,
    pub bytes: &'a [u8],
    /// What each of them is multiplied by.
    pub factor: f32,
}

impl ByteScales<'_> {
    /// Multiplies each block of `values` by its scale. The first value lies `offset` into its block.
    #[inline(always)]
    pub fn apply<S: Lanes>(self, s: S, block: usize, offset: usize, values: &mut [f32]) {
        let Self { dtype, bytes, factor } = self;
        if block == 1 {
            let codec = Codec::of(DType::E4M3);
            return for_lanes!(s, values.len(), |at| {
                let bytes = U(s, at.read(bytes, Lanes::widen_u8));
                let scales = if dtype == DType::E8M0 { e8m0_lanes(bytes) } else { codec.decode(bytes) };
                at.store(values, at.load(values) * (scales * factor));
            });
        }
        let (first, others) = values.split_at_mut((block - offset).min(values.len()));
        for (values, &byte) in [first].into_iter().chain(others.chunks_mut(block)).zip(bytes) {
            let scale = byte_scales(dtype)[usize::from(byte)] * factor;
            for_lanes!(s, values.len(), |at| at.store(values, at.load(values) * scale));
        }
    }
}
