//! Casts to and from FP8, and the outputs that any row-wise kernel can write in the same pass.
//!
//! A kernel's values are first rounded to [`Emit::dtype`], so a fused cast gives the bits of a separate one. A cast
//! multiplies by the scale, saturates finite values and rounds to nearest even. Infinity becomes NaN in E4M3.

pub mod codec;
pub(super) mod cpu;
pub(super) mod cuda;
pub(super) mod decode;
pub mod grouped;
mod rows;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Operand, QuantizedTensor, ScaleLayout, ScaledCodes, Shape, Tensor};

/// Where the scales of a cast come from.
#[derive(Clone, Debug)]
pub enum Scaling {
    /// `limit / amax`, or one if the f32 scalar `amax` is absent or zero.
    PerTensor { amax: Option<Tensor>, limit: f32 },
    /// The largest power of two that fits each run of 128, or each 128 x 128 tile if `square`.
    Block { square: bool },
    /// An E8M0 scale for each run of 32.
    Mx,
}

impl Scaling {
    /// The layouts of the row-wise and the column-wise copy. If they are equal, one copy serves as both.
    pub fn layouts(&self) -> [ScaleLayout; 2] {
        let tiles = |rows, columns| ScaleLayout::Tiles { rows, columns };
        match self {
            Self::PerTensor { .. } => [ScaleLayout::PerTensor; 2],
            Self::Block { square: true } => [tiles(128, 128); 2],
            Self::Block { square: false } => [tiles(1, 128), tiles(128, 1)],
            Self::Mx => [tiles(1, 32), tiles(32, 1)],
        }
    }
}

#[derive(Clone, Debug)]
pub struct Cast {
    pub fp8: DType,
    pub scaling: Scaling,
    pub rowwise: bool,
    pub columnwise: bool,
    /// Whether a back end may spend memory on a transposed copy.
    pub may_transpose: bool,
}

impl Cast {
    pub(super) fn has_tiles(&self) -> bool {
        !matches!(self.scaling, Scaling::PerTensor { .. })
    }

    /// One unwritten copy for each distinct layout that is wanted.
    fn allocate(&self, device: &Device, shape: &Shape) -> Result<Vec<ScaledCodes>> {
        self.allocate_with(device, shape, |layout, dtype| Tensor::empty(device, &layout.scales_shape(shape), dtype))
    }

    fn allocate_with(
        &self,
        device: &Device,
        shape: &Shape,
        scales: impl Fn(ScaleLayout, DType) -> Result<Tensor>,
    ) -> Result<Vec<ScaledCodes>> {
        let wanted = self.scaling.layouts().into_iter().zip([self.rowwise, self.columnwise]);
        let mut layouts: Vec<_> = wanted.filter_map(|(layout, wanted)| wanted.then_some(layout)).collect();
        layouts.dedup();
        let scale_dtype = if matches!(self.scaling, Scaling::Mx) { DType::E8M0 } else { DType::F32 };
        let allocate = |layout: ScaleLayout| {
            let scales = scales(layout, scale_dtype)?;
            Ok(ScaledCodes {
                codes: Tensor::empty(device, shape, self.fp8)?,
                scales,
                layout,
                restarts: None,
                transposed: None,
            })
        };
        layouts.into_iter().map(allocate).collect()
    }

    fn assemble(&self, shape: &Shape, dtype: DType, copies: &[ScaledCodes]) -> QuantizedTensor {
        let rowwise = copies.first().filter(|_| self.rowwise);
        let columnwise = copies.last().filter(|_| self.columnwise);
        QuantizedTensor {
            shape: *shape,
            dtype,
            rowwise: rowwise.cloned(),
            columnwise: columnwise.cloned(),
            origin: 0,
            accumulates_fast: false,
        }
    }
}

/// What a kernel is to write.
#[derive(Clone, Debug)]
pub struct Emit {
    pub dtype: DType,
    pub dense: bool,
    pub cast: Option<Cast>,
    /// The largest finite magnitude, as an f32 scalar.
    pub amax: bool,
    /// The f32 sum of each column, which is a bias's gradient, as partial sums for `elementwise::accumulate`.
    pub column_sums: bool,
}

impl Emit {
    pub fn dense(dtype: DType) -> Self {
        Self { dtype, dense: true, cast: None, amax: false, column_sums: false }
    }
}

/// What an [`Emit`] asked for.
pub struct Emitted {
    pub operand: Operand,
    pub amax: Option<Tensor>,
    pub column_sums: Option<Tensor>,
}

impl Emitted {
    pub fn into_dense(self) -> Result<Tensor> {
        self.operand.into_dense()
    }
}

/// Emits `input` itself. A dense output of the same type shares its memory.
pub fn quantize(device: &Device, input: &Tensor, emit: &Emit) -> Result<Emitted> {
    let shared = emit.dense && emit.dtype == input.dtype();
    let rest = Emit { dense: emit.dense && !shared, ..emit.clone() };
    if shared && rest.cast.is_none() && !rest.amax && !rest.column_sums {
        return Ok(Emitted { operand: input.into(), amax: None, column_sums: None });
    }
    let mut emitted = match device.backend() {
        Backend::Cpu(cpu) => cpu::quantize(cpu, input, &rest)?,
        Backend::Cuda(cuda) => cuda::quantize(cuda, input, &rest)?,
    };
    if shared {
        emitted.operand.dense = Some(input.clone());
    }
    Ok(emitted)
}

/// `input` in another floating-point type.
pub fn convert(device: &Device, input: &Tensor, dtype: DType) -> Result<Tensor> {
    quantize(device, input, &Emit::dense(dtype))?.into_dense()
}

/// Each code times its scale.
pub fn dequantize(device: &Device, input: &ScaledCodes, dtype: DType) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::dequantize(cpu, input, dtype),
        Backend::Cuda(cuda) => cuda::dequantize(cuda, input, dtype),
    }
}
