//! The groups of a grouped GEMM or cast: consecutive ranges of a matrix's rows, such as each expert's tokens. Their
//! lengths stay on the device, so a GPU need not tell the host.
//!
//! Under per-tensor scaling, an operand that was cast by groups has one scale for each group. Scaling blocks restart at
//! each group, and [`Group::scale_rows`] says where their scales lie.

use std::ops::Range;
use std::sync::Arc;

use super::cuda::args;
use crate::device::Cuda;
use crate::error::{Result, ensure};
use crate::tensor::{Operand, QuantizedTensor, ScaleLayout, ScaledCodes, Shape, Tensor};

/// A division of `rows` rows into groups.
#[derive(Clone, Debug)]
pub struct Groups {
    /// `[groups + 1]` in `I32`. Unless they rise from zero to `rows`, using them is a data error.
    pub offsets: Tensor,
    pub rows: usize,
}

crate::impl_visit_tensors!(Groups { offsets, rows: _ });

/// One group and its rows.
#[derive(Clone, Debug)]
pub struct Group {
    pub index: usize,
    pub rows: Range<usize>,
}

impl Groups {
    pub fn count(&self) -> usize {
        self.offsets.shape().elements() - 1
    }

    /// Copies the offsets to the host, which waits for them, and checks them.
    pub fn to_host(&self) -> Result<Vec<Group>> {
        let offsets = self.offsets.to_vec::<i32>()?;
        let rows = self.rows as i64;
        let mut previous = 0;
        for (position, &offset) in offsets.iter().enumerate() {
            let offset = i64::from(offset);
            let is_valid = if position == 0 {
                offset == 0
            } else {
                (previous..=rows).contains(&offset) && (position < self.count() || offset == rows)
            };
            ensure!(
                is_valid,
                Data,
                "groups",
                "offset {offset} at position {position} does not fit; offsets rise from 0 to {rows}"
            );
            previous = offset;
        }
        let groups = offsets.windows(2).enumerate();
        Ok(groups.map(|(index, bounds)| Group { index, rows: bounds[0] as usize..bounds[1] as usize }).collect())
    }

    /// An upper bound on the rows of tiles, each `height` rows tall, when tiles restart at each group.
    pub fn max_row_tiles(&self, height: usize) -> usize {
        if height == 1 { self.rows } else { self.rows / height + self.count() }
    }

    /// The groups as a CUDA kernel takes them.
    pub(super) fn argument(&self, cuda: Cuda<'_>) -> args::Groups {
        args::Groups { offsets: (&self.offsets).into(), count: self.count(), rows: self.rows, fault: cuda.into() }
    }

    /// The same for a kernel that also runs without groups, which it knows by a count of zero.
    pub(super) fn optional_argument(groups: Option<&Self>, cuda: Cuda<'_>) -> args::Groups {
        let none = args::Groups { offsets: args::Array::NONE, count: 0, rows: 0, fault: cuda.into() };
        groups.map_or(none, |groups| groups.argument(cuda))
    }
}

/// The parts of a GEMM operand's rows at which its scaling blocks restart.
#[derive(Clone, Copy)]
pub enum RowParts<'a> {
    Groups(&'a Groups),
    /// This many of equal size. A plain matrix is one.
    Weights(usize),
}

impl RowParts<'_> {
    /// As a CUDA kernel takes them, for a matrix of `rows`.
    pub(super) fn argument(self, cuda: Cuda<'_>, rows: usize) -> args::RowParts {
        match self {
            Self::Groups(groups) => args::RowParts { groups: groups.argument(cuda), rows_per_weight: rows },
            Self::Weights(count) => {
                args::RowParts { groups: Groups::optional_argument(None, cuda), rows_per_weight: rows / count }
            }
        }
    }

    /// An upper bound on the square tiles of a matrix of `shape`, since each part may end in a partial one.
    pub fn max_tiles(self, shape: &Shape, tile: usize) -> usize {
        let count = match self {
            Self::Groups(groups) => groups.count(),
            Self::Weights(count) => count,
        };
        (shape.rows() / tile + count) * shape.columns().div_ceil(tile)
    }
}

impl Group {
    /// This group's entries on the first axis of the scales.
    pub fn scale_rows(&self, layout: ScaleLayout) -> Range<usize> {
        match layout {
            ScaleLayout::PerTensor => self.index..self.index + 1,
            ScaleLayout::Tiles { rows: 1, .. } => self.rows.clone(),
            ScaleLayout::Tiles { rows: height, .. } => {
                let first = self.rows.start / height + self.index;
                first..first + self.rows.len().div_ceil(height)
            }
        }
    }

    /// This group's rows of an operand that holds every group, without a copy.
    pub fn slice(&self, operand: &Operand) -> Result<Operand> {
        let shape = Shape::new(&[self.rows.len(), operand.shape.columns()])?;
        let mut slice = Operand {
            shape,
            dtype: operand.dtype,
            dense: None,
            quantized: None,
            compressed: None,
            recomputation: None,
        };
        if let Some(dense) = operand.dense() {
            slice.dense = Some(self.slice_rows(dense)?);
        }
        if let Some(fp8) = operand.quantized() {
            let rowwise = fp8.rowwise().map(|copy| self.slice_codes(copy)).transpose()?;
            let columnwise = fp8.columnwise().map(|copy| self.slice_codes(copy)).transpose()?;
            slice.quantized = Some(Box::new(QuantizedTensor { shape, rowwise, columnwise, ..*fp8 }));
        }
        if let Some(compressed) = &operand.compressed {
            slice.compressed = Some(Arc::new(compressed.rows(self.rows.clone())?));
        }
        Ok(slice)
    }

    fn slice_rows(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.leading_rows(self.rows.clone())
    }

    fn slice_codes(&self, fp8: &ScaledCodes) -> Result<ScaledCodes> {
        let scale_rows = self.scale_rows(fp8.layout);
        let codes = match fp8.padded_tile_rows() {
            Some(height) => fp8.codes.leading_rows(scale_rows.start * height..scale_rows.end * height)?,
            None => self.slice_rows(&fp8.codes)?,
        };
        let values_shape = codes.shape().with_columns(fp8.columns)?;
        let scales = fp8.scales.leading_rows(scale_rows)?.reshape(&fp8.layout.scales_shape(&values_shape))?;
        let tensor_scale = fp8.tensor_scale.as_ref().map(|scales| scales.view(self.index, Shape::SCALAR));
        Ok(ScaledCodes { tensor_scale, ..fp8.with_rows(codes, scales) })
    }
}
