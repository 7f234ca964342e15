//! Casts to FP4, which is E2M1 with a scale for each block. NVFP4 also has a scale for the tensor.
//!
//! With `a` the amax of a block, and all in f32:
//!
//! | Scale type | The block's scale `B` | Values are multiplied by |
//! |---|---|---|
//! | E4M3 (NVFP4) | `e4m3(a * (S * (1/6)))`, where `S` is 2688 over the tensor's amax | `1 / (B * (1/S))` |
//! | E8M0 (MXFP4) | `a * (1/6)`, rounded up to a power of two | `1 / B` |
//! | E8M0, rounded down | `a / 4`, rounded down to a power of two | `1 / B` |
//!
//! E2M1 has no NaN. So a block with a value that is not finite gets the scale NaN, and codes of zero.
//!
//! The Hadamard transform turns each run of 16 rows into `y[j] = Σ sign[i] * x[i] * (-1)^popcount(i & j) / 4`. Results
//! are rounded to bf16 if the tensor has that type, as in Transformer Engine.

mod cpu;
mod cuda;
pub mod cuda_widen;
pub mod e2m1;

use std::ops::Range;

use super::{BlockShape, Cast, Rounding, ScaleType, Scaling};
use crate::device::{Backend, Device};
use crate::error::Result;
use crate::kernels::groups::Groups;
use crate::kernels::random::Key;
use crate::kernels::tokens::Tokens;
use crate::tensor::{DType, QuantizedTensor, RowForm, ScaleLayout, ScaledCodes, Shape, ShardRows, Tensor};

/// The largest E2M1 times the largest E4M3, which NVFP4 scales a tensor's amax to.
pub const NVFP4_MAX: f32 = e2m1::LARGEST * 448.0;
/// The rows that one Hadamard transform mixes.
const HADAMARD_SIZE: usize = 16;
/// Bit `i` is set if row `i` is negated before the transform. These are Transformer Engine's signs.
const HADAMARD_SIGNS: u32 = 0xd7e8;

/// The random numbers of stochastic rounding, which take a byte for each value.
///
/// Column `c` of a row takes byte `c % 16` of the Philox counter `[c / 16, position, sample, step]`. All of those are
/// global, so the ranks do not change a value's byte. Both copies take the same bytes, since no GEMM reads both.
#[derive(Clone, Debug)]
pub struct RandomNumbers {
    pub key: Key,
    /// An `I32` scalar on the device. Without it the step is zero.
    pub step: Option<Tensor>,
    pub rows: RowIdentity,
    /// The global indices of the tensor's columns, in their order. If there are no ranges, it has all columns.
    pub column_ranges: Vec<Range<usize>>,
}

/// Which position and sample a row counts as.
#[derive(Clone, Copy, Debug)]
pub enum RowIdentity {
    Tokens(Tokens),
    /// The position is its index in its group, and the sample that group's global index.
    InGroup {
        first_group: usize,
    },
}

impl RandomNumbers {
    /// For a matrix that is whole on this rank.
    pub fn new(key: Key) -> Self {
        Self { key, step: None, rows: RowIdentity::InGroup { first_group: 0 }, column_ranges: Vec::new() }
    }
}

/// One tensor to measure or to cast. With `groups`, each of those is a tensor of its own.
#[derive(Clone, Copy)]
struct Problem<'a> {
    input: &'a Tensor,
    groups: Option<&'a Groups>,
    cast: &'a Cast,
}

impl<'a> Problem<'a> {
    /// The values that share a scale along a GEMM's k axis.
    fn block_length(self) -> usize {
        match self.cast.format.block {
            BlockShape::Vector(length) | BlockShape::Square(length) => length,
            BlockShape::Tensor => unreachable!("FP4 always has blocks"),
        }
    }

    fn group_count(self) -> usize {
        self.groups.map_or(1, Groups::count)
    }

    fn shards(self) -> Option<&'a ShardRows> {
        self.cast.wgrad_shards.as_ref().filter(|_| self.cast.format.columnwise_rows != RowForm::Unchanged)
    }

    /// The rows of tiles of this `height`, which restart at each group or shard.
    fn row_tiles(self, height: usize) -> usize {
        match (self.groups, self.shards()) {
            (Some(groups), _) => groups.max_row_tiles(height),
            (None, Some(shards)) => shards.lengths().map(|rows| rows.div_ceil(height)).sum(),
            (None, None) => self.input.shape().rows().div_ceil(height),
        }
    }

    fn random_numbers(self) -> Option<&'a RandomNumbers> {
        self.cast.random_numbers.as_ref().filter(|_| self.cast.format.rounding == Rounding::Stochastic)
    }

    fn needs_hadamard(self) -> bool {
        self.cast.usage.columnwise && self.cast.format.columnwise_rows == RowForm::Hadamard
    }

    /// Under NVFP4, each group's amax for a copy of this form.
    fn amaxes_for(self, row_form: RowForm) -> Result<Option<Tensor>> {
        let Scaling::PerTensor { amax: Some(amaxes), .. } = &self.cast.scaling else { return Ok(None) };
        let first = if row_form == RowForm::Hadamard { self.group_count() } else { 0 };
        Ok(Some(amaxes.view(first, Shape::new(&[self.group_count()])?)))
    }

    fn allocate_copy(self, device: &Device, layout: ScaleLayout) -> Result<ScaledCodes> {
        let format = self.cast.format;
        let shape = self.input.shape();
        let ScaleLayout::Tiles { rows: tile_rows, columns: tile_columns } = layout else {
            unreachable!("FP4 always has blocks")
        };
        let row_form = if layout == format.rowwise_layout() { RowForm::Unchanged } else { format.columnwise_rows };
        let columns = shape.columns();
        let row_bytes = DType::E2M1X2.elements_for(columns);
        let row_tiles = self.row_tiles(tile_rows);
        let codes_shape = match row_form {
            RowForm::Unchanged => shape.with_columns(row_bytes)?,
            RowForm::Padded | RowForm::Hadamard => Shape::new(&[row_tiles * tile_rows, row_bytes])?,
        };

        // No kernel writes the spare tiles between padded groups, but a GPU's wgrad reads them.
        let has_spare_tiles = self.groups.is_some() && row_form != RowForm::Unchanged;
        let allocate = if has_spare_tiles { Tensor::zeros } else { Tensor::empty };
        let codes = allocate(device, &codes_shape, DType::E2M1X2)?;
        let scales = allocate(device, &[row_tiles, columns.div_ceil(tile_columns)], format.scale.dtype())?;
        let mut tensor_scale = None;
        if format.scale == ScaleType::E4M3 {
            let shape = Vec::from_iter(self.groups.map(Groups::count));
            // A GPU writes none for a group without values.
            let allocate = if self.groups.is_some() { Tensor::zeros } else { Tensor::empty };
            tensor_scale = Some(allocate(device, &shape, DType::F32)?);
        }
        Ok(ScaledCodes { columns, tensor_scale, row_form, ..ScaledCodes::unchecked(codes, scales, layout) })
    }
}

/// The largest finite magnitudes that `cast` takes NVFP4's tensor scales from, as an f32 vector.
///
/// It has that of each group, and then, if the format has the Hadamard transform, that of each group after it.
pub fn measure(device: &Device, input: &Tensor, groups: Option<&Groups>, cast: &Cast) -> Result<Tensor> {
    let problem = Problem { input, groups, cast };
    let mut amaxes = Tensor::zeros(device, &[cast.format.amax_count() * problem.group_count()], DType::F32)?;
    match device.backend() {
        Backend::Cpu(cpu) => cpu::measure(cpu, problem, amaxes.host_mut()?)?,
        Backend::Cuda(cuda) => cuda::measure(cuda, problem, &amaxes)?,
    }
    Ok(amaxes)
}

/// Writes the copies that `cast` asks for.
pub fn cast(device: &Device, input: &Tensor, groups: Option<&Groups>, cast: &Cast) -> Result<QuantizedTensor> {
    let problem = Problem { input, groups, cast };
    let layouts = cast.format.layouts(cast.usage).into_iter();
    let mut copies = layouts.map(|layout| problem.allocate_copy(device, layout)).collect::<Result<Vec<_>>>()?;
    match device.backend() {
        Backend::Cpu(cpu) => copies.iter_mut().try_for_each(|copy| cpu::cast(cpu, problem, copy))?,
        Backend::Cuda(cuda) => cuda::cast(cuda, problem, &mut copies)?,
    }
    Ok(cast.assemble(input.shape(), input.dtype(), &copies))
}
