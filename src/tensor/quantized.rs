//! FP8 tensors, which carry the scales they were cast with.

use std::sync::Arc;

use super::{CompressedTensor, DType, Shape, Tensor};
use crate::error::{Result, ensure, error};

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

/// FP8 codes, and the scales that they are multiplied by to give their values.
#[derive(Clone, Debug)]
pub struct ScaledCodes {
    pub(crate) codes: Tensor,
    pub(crate) scales: Tensor,
    pub(crate) layout: ScaleLayout,
    pub(crate) restarts: Option<Arc<Restarts>>,
    /// The same codes as `[columns, rows]`, with rows padded to a multiple of 16, if a GPU's cast wrote them too.
    pub(crate) transposed: Option<Tensor>,
}

impl ScaledCodes {
    /// Pairs FP8 `codes` with `scales`: a scalar, or a matrix with one entry per tile.
    pub fn new(codes: Tensor, scales: Tensor, layout: ScaleLayout) -> Result<Self> {
        const NAME: &str = "ScaledCodes";
        ensure!(codes.dtype.fp8_max().is_some(), DType, NAME, "the codes have dtype {}; use e4m3 or e5m2", codes.dtype);
        let empty = matches!(layout, ScaleLayout::Tiles { rows, columns } if rows.min(columns) == 0 || rows.max(columns) > Shape::MAX_ELEMENTS);
        ensure!(!empty, Config, NAME, "{layout:?} is no possible size for a tile");
        let dtype = if scales.dtype == DType::E8M0 { DType::E8M0 } else { DType::F32 };
        scales.check(NAME, "the scales", &codes.device, &layout.scales_shape(&codes.shape), dtype)?;
        Ok(Self { codes, scales, layout, restarts: None, transposed: None })
    }

    /// The codes, in `E4M3` or `E5M2`.
    pub fn codes(&self) -> &Tensor {
        &self.codes
    }

    /// One scale per tile in row-major order, in `F32` or `E8M0`.
    pub fn scales(&self) -> &Tensor {
        &self.scales
    }

    /// Which codes share a scale.
    pub fn layout(&self) -> ScaleLayout {
        self.layout
    }
}

/// Where tiles start anew in a tensor that was gathered from shards, each cast on its own.
#[derive(Debug)]
pub(crate) struct Restarts {
    /// The product of the axes before the gathered one.
    pub outer: usize,
    /// The consecutive rows that each shard contributes for one index of those axes.
    pub runs: Vec<usize>,
}

impl Restarts {
    /// The row of scales for `row`, when the shards' scales are stacked in order and tiles are `height` rows tall.
    pub fn scale_row(&self, row: usize, height: usize) -> usize {
        let period: usize = self.runs.iter().sum();
        let index = row / period;
        let mut within = row % period;
        let mut earlier = 0;
        for &run in &self.runs {
            if within < run {
                return earlier + (index * run + within) / height;
            }
            within -= run;
            earlier += (self.outer * run).div_ceil(height);
        }
        unreachable!("a remainder is less than the sum of the runs")
    }
}

/// A tensor cast to FP8 for the GEMMs that will read it.
///
/// With one scale per tensor, or square tiles, both copies are the same bytes. Other tiles follow the axis that a GEMM
/// sums over, so each direction has a cast of its own.
#[derive(Clone, Debug)]
pub struct QuantizedTensor {
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) rowwise: Option<ScaledCodes>,
    pub(crate) columnwise: Option<ScaledCodes>,
    /// Identifies the quantiser, so that a linear takes no codes whose scales its other ranks do not share.
    pub(crate) origin: u64,
    /// Whether its recipe lets a forward product with it as the weight keep its sums in the tensor cores.
    pub(crate) accumulates_fast: bool,
}

impl QuantizedTensor {
    /// The shape of the tensor that was cast.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The type of the tensor that was cast.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The copy for a GEMM that sums along rows.
    pub fn rowwise(&self) -> Option<&ScaledCodes> {
        self.rowwise.as_ref()
    }

    /// The copy for a GEMM that sums down columns. Only a backward pass needs one.
    pub fn columnwise(&self) -> Option<&ScaledCodes> {
        self.columnwise.as_ref()
    }
}

/// What a producer hands to a GEMM: a tensor in high precision, in FP8, or both.
#[derive(Clone, Debug)]
pub struct Operand {
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) dense: Option<Tensor>,
    pub(crate) quantized: Option<QuantizedTensor>,
    /// A weight that has no other form.
    pub(crate) compressed: Option<Arc<CompressedTensor>>,
}

impl Operand {
    pub(crate) fn of_compressed(weight: Arc<CompressedTensor>, dtype: DType) -> Self {
        Self { shape: weight.shape, dtype, dense: None, quantized: None, compressed: Some(weight) }
    }

    /// The shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The type of the values before any cast.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The values in high precision, if they were kept.
    pub fn dense(&self) -> Option<&Tensor> {
        self.dense.as_ref()
    }

    /// The values in FP8, if they were cast.
    pub fn quantized(&self) -> Option<&QuantizedTensor> {
        self.quantized.as_ref()
    }

    /// The values in high precision. It is an error if a quantiser left only FP8.
    pub fn into_dense(self) -> Result<Tensor> {
        self.dense.ok_or_else(|| error!(State, "operand", "only the FP8 form was kept; use Quantizer::keeping_dense"))
    }

    /// Only what a GEMM that sums along rows reads.
    pub(crate) fn only_rowwise(&self) -> Self {
        self.quantized.clone().map_or_else(|| self.clone(), |both| QuantizedTensor { columnwise: None, ..both }.into())
    }

    /// Only what a GEMM that sums down columns reads.
    pub(crate) fn only_columnwise(&self) -> Self {
        self.quantized.clone().map_or_else(|| self.clone(), |both| QuantizedTensor { rowwise: None, ..both }.into())
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self { shape: tensor.shape, dtype: tensor.dtype, dense: Some(tensor), quantized: None, compressed: None }
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl From<&Self> for Operand {
    fn from(operand: &Self) -> Self {
        operand.clone()
    }
}

impl From<QuantizedTensor> for Operand {
    fn from(tensor: QuantizedTensor) -> Self {
        Self { shape: tensor.shape, dtype: tensor.dtype, dense: None, quantized: Some(tensor), compressed: None }
    }
}
