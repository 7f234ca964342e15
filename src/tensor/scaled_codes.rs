//! One copy of an FP8 or FP4 tensor: its codes, and the scales that they were cast with.

use std::sync::Arc;

use super::{DType, Shape, Tensor};
use crate::error::{Result, ensure};

/// Which elements share a scale, with the tensor seen as a matrix of rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// All of them.
    PerTensor,
    /// Those of one tile. The last tiles may be ragged.
    Tiles {
        /// A tile's height.
        rows: usize,
        /// A tile's width.
        columns: usize,
    },
}

impl ScaleLayout {
    /// The shape of the scales of a tensor of `shape`.
    pub(crate) fn scales_shape(self, shape: &Shape) -> Vec<usize> {
        match self {
            Self::PerTensor => Vec::new(),
            Self::Tiles { rows, columns } => vec![shape.rows().div_ceil(rows), shape.columns().div_ceil(columns)],
        }
    }
}

/// How the rows of a copy follow from those of the tensor that was cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowForm {
    /// They are the same rows.
    Unchanged,
    /// The copy is a matrix of the tensor's shards or groups, one after another, each padded with zeros to whole tiles.
    /// Wgrad sums over the rows, so their order does not matter as long as both of its operands have the same.
    Padded,
    /// Padded, and then each run of 16 rows has gone through the Hadamard transform, which cancels in wgrad's product.
    Hadamard,
}

/// Block scales in the tiled layout that Blackwell's tensor cores read, as `cuda/swizzled_scales.cuh` describes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct SwizzledScales {
    /// For a GEMM whose k axis runs along the rows.
    pub rowwise: Option<Tensor>,
    /// For one whose k axis runs down the columns. Only square tiles can have both.
    pub columnwise: Option<Tensor>,
}

/// FP8 or FP4 codes, and the scales that they are multiplied by to give their values.
#[derive(Clone, Debug)]
pub struct ScaledCodes {
    /// It has no rows if only `transposed` was kept, which only wgrad on a GPU can read.
    pub(crate) codes: Tensor,
    /// The values in a row. In FP4 each element of `codes` holds two of them.
    pub(crate) columns: usize,
    pub(crate) scales: Tensor,
    pub(crate) layout: ScaleLayout,
    /// NVFP4's second level: an f32 scalar, or a vector with an entry for each group of rows.
    pub(crate) tensor_scale: Option<Tensor>,
    pub(crate) row_form: RowForm,
    /// Present if the tensor was gathered from shards, at each of which the tiles restart. Padded rows never need it.
    pub(crate) shard_rows: Option<Arc<ShardRows>>,
    /// The same codes as `[columns, rows]`, with rows padded to 16 bytes, if a GPU's cast or GEMM wrote them.
    pub(crate) transposed: Option<Tensor>,
    /// The same scales once more, if a GPU's cast wrote them.
    pub(crate) swizzled_scales: SwizzledScales,
}

impl ScaledCodes {
    /// Pairs FP8 `codes` with `scales`: a scalar, or a matrix with one entry per tile.
    pub fn new(codes: Tensor, scales: Tensor, layout: ScaleLayout) -> Result<Self> {
        const NAME: &str = "ScaledCodes";
        ensure!(codes.dtype.fp8_max().is_some(), DType, NAME, "the codes have dtype {}; use e4m3 or e5m2", codes.dtype);
        if let ScaleLayout::Tiles { rows, columns } = layout {
            let is_possible = rows.min(columns) > 0 && rows.max(columns) <= Shape::MAX_ELEMENTS;
            ensure!(is_possible, Config, NAME, "{layout:?} is no possible size for a tile");
        }
        let dtype = if scales.dtype == DType::E8M0 { DType::E8M0 } else { DType::F32 };
        scales.check(NAME, "the scales", &codes.device, &layout.scales_shape(&codes.shape), dtype)?;
        Ok(Self::unchecked(codes, scales, layout))
    }

    /// Codes that fill their rows, with one level of scales.
    pub(crate) fn unchecked(codes: Tensor, scales: Tensor, layout: ScaleLayout) -> Self {
        let values_per_element = if codes.dtype == DType::E2M1X2 { 2 } else { 1 };
        Self {
            columns: values_per_element * codes.shape.columns(),
            codes,
            scales,
            layout,
            tensor_scale: None,
            row_form: RowForm::Unchanged,
            shard_rows: None,
            transposed: None,
            swizzled_scales: SwizzledScales::default(),
        }
    }

    /// Other rows that were cast in the same way. What a GPU's cast wrote besides is left out, since it is for these.
    pub(crate) fn with_rows(&self, codes: Tensor, scales: Tensor) -> Self {
        Self { codes, scales, transposed: None, swizzled_scales: SwizzledScales::default(), ..self.clone() }
    }

    /// The codes, in `E4M3`, `E5M2` or `E2M1X2`.
    ///
    /// In FP4, the column-wise copy of an input or a gradient is a matrix whose rows are padded to whole tiles. If the
    /// recipe has the Hadamard transform, it holds the transformed values.
    pub fn codes(&self) -> &Tensor {
        &self.codes
    }

    /// One scale per tile in row-major order, in `F32`, `E8M0` or, under NVFP4, `E4M3`.
    pub fn scales(&self) -> &Tensor {
        &self.scales
    }

    /// Under NVFP4, the `F32` scalar that all [`Self::scales`] are multiplied by.
    pub fn tensor_scale(&self) -> Option<&Tensor> {
        self.tensor_scale.as_ref()
    }

    /// Which codes share a scale.
    pub fn layout(&self) -> ScaleLayout {
        self.layout
    }

    pub(crate) fn is_fp4(&self) -> bool {
        self.codes.dtype == DType::E2M1X2
    }

    /// The shape of the values that the codes stand for.
    pub(crate) fn values_shape(&self) -> Result<Shape> {
        if self.is_fp4() { self.codes.shape.with_columns(self.columns) } else { Ok(self.codes.shape) }
    }

    /// The height of the tiles, if the rows are padded to those.
    pub(crate) fn padded_tile_rows(&self) -> Option<usize> {
        match self.layout {
            ScaleLayout::Tiles { rows, .. } if self.row_form != RowForm::Unchanged => Some(rows),
            _ => None,
        }
    }

    /// The rows with their padding, if they have any. It also holds if only the transposed codes were kept.
    pub(crate) fn padded_rows(&self) -> Option<usize> {
        self.padded_tile_rows().map(|tile_rows| tile_rows * self.scales.shape.rows())
    }

    /// The shape of the codes if a tensor of `shape` is cast in the same way.
    pub(crate) fn codes_shape_for(&self, shape: &Shape) -> Result<Shape> {
        let row_elements = self.codes.shape.columns();
        match self.padded_tile_rows() {
            Some(tile_rows) => Shape::new(&[shape.rows().next_multiple_of(tile_rows), row_elements]),
            None => shape.with_columns(row_elements),
        }
    }

    pub(crate) fn is_only_transposed(&self) -> bool {
        self.codes.shape.rows() == 0 && self.transposed.is_some()
    }
}

/// Which shard each row of a gathered tensor came from.
///
/// Each rank casts its shard on its own, so tiles that are taller than one row restart at each shard. The scales of the
/// shards are stacked in rank order, while their rows interleave unless the gathered axis is the first.
#[derive(Clone, Debug)]
pub(crate) struct ShardRows {
    /// How often the shards take turns: the product of the axes before the gathered one.
    pub repeats: usize,
    /// The number of rows that each shard contributes in one turn.
    pub consecutive_rows: Vec<usize>,
}

impl ShardRows {
    /// For a tensor of `shape` whose `axis` is divided into shards of these `lengths`.
    pub fn new(shape: &Shape, axis: usize, lengths: &[usize]) -> Self {
        let rows_per_index: usize = shape.leading()[axis + 1..].iter().product();
        Self {
            repeats: shape[..axis].iter().product(),
            consecutive_rows: lengths.iter().map(|length| length * rows_per_index).collect(),
        }
    }

    /// The number of rows of each shard.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.consecutive_rows.iter().map(|rows| self.repeats * rows)
    }

    /// The row of scales that belongs to `row` of the gathered codes, with tiles that are `tile_rows` tall.
    pub fn scale_row(&self, row: usize, tile_rows: usize) -> usize {
        let rows_per_turn: usize = self.consecutive_rows.iter().sum();
        let turn = row / rows_per_turn;
        let mut row_in_turn = row % rows_per_turn;
        let mut earlier_scale_rows = 0;
        for &shard_rows in &self.consecutive_rows {
            if row_in_turn < shard_rows {
                return earlier_scale_rows + (turn * shard_rows + row_in_turn) / tile_rows;
            }
            row_in_turn -= shard_rows;
            earlier_scale_rows += (self.repeats * shard_rows).div_ceil(tile_rows);
        }
        unreachable!("a remainder is less than the rows of one turn")
    }
}
