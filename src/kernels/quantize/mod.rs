//! Casts to and from FP8 and FP4, and the outputs that any row-wise kernel can write in the same pass.
//!
//! A kernel's values are first rounded to [`Emit::dtype`], so a fused cast gives the bits of a separate one. A cast
//! multiplies by the scale, saturates finite values and rounds to nearest even. Infinity becomes NaN in E4M3.
//!
//! Only casts to FP8 are fused. Those to FP4 take a finished tensor, and are in [`fp4`].

pub mod codec;
pub(super) mod cpu;
pub(super) mod cuda;
pub(super) mod decode;
mod format;
pub mod fp4;
pub mod grouped;
mod row_loop;
mod rows;
pub(super) mod scale_layouts;

use crate::device::{Backend, Device};
use crate::error::Result;
use crate::tensor::{DType, Operand, QuantizedTensor, ScaleLayout, ScaledCodes, Shape, ShardRows, Tensor, Usage};
pub use format::{BlockShape, CastFormat, Rounding, ScaleType};

/// Where a kernel finds the scales of a cast.
#[derive(Clone, Debug)]
pub enum Scaling {
    /// The one scale is `target_max / amax`. It is one if the f32 scalar `amax` is absent or zero.
    ///
    /// Under NVFP4 this is the tensor's scale, and `amax` is from [`fp4::measure`].
    PerTensor { amax: Option<Tensor>, target_max: f32 },
    /// The kernel measures each block's amax itself.
    PerBlock,
}

/// A request to a kernel to cast its result.
#[derive(Clone, Debug)]
pub struct Cast {
    pub format: CastFormat,
    pub scaling: Scaling,
    /// The copies to write.
    pub usage: Usage,
    /// Whether a back end may spend memory on a transposed copy.
    pub may_transpose: bool,
    /// Without these, a format with stochastic rounding rounds to nearest.
    pub random_numbers: Option<fp4::RandomNumbers>,
    /// Present if the tensor has all tokens, but wgrad's other operand is gathered from these shards. A padded copy
    /// then takes their order and their padding.
    pub wgrad_shards: Option<ShardRows>,
}

impl Cast {
    /// A request for nothing but the copies in `usage`.
    pub fn new(format: CastFormat, scaling: Scaling, usage: Usage) -> Self {
        Self { format, scaling, usage, may_transpose: false, random_numbers: None, wgrad_shards: None }
    }

    pub(super) fn has_block_scales(&self) -> bool {
        self.format.has_blocks()
    }

    /// Allocates the copies that are wanted, with the row-wise one first. A shared copy appears once.
    fn allocate(&self, device: &Device, shape: &Shape) -> Result<Vec<ScaledCodes>> {
        self.allocate_with(device, shape, &|layout, dtype| Tensor::empty(device, &layout.scales_shape(shape), dtype))
    }

    fn allocate_with(
        &self,
        device: &Device,
        shape: &Shape,
        allocate_scales: &dyn Fn(ScaleLayout, DType) -> Result<Tensor>,
    ) -> Result<Vec<ScaledCodes>> {
        assert!(!self.format.is_fp4(), "no kernel fuses a cast to FP4");
        let mut copies = Vec::new();
        for layout in self.format.layouts(self.usage) {
            let scales = allocate_scales(layout, self.format.scale.dtype())?;
            let codes = Tensor::empty(device, shape, self.format.element)?;
            copies.push(ScaledCodes::unchecked(codes, scales, layout));
        }
        Ok(copies)
    }

    /// Wraps the `copies` from [`Self::allocate`] as the cast of a tensor of this `shape` and `dtype`.
    fn assemble(&self, shape: &Shape, dtype: DType, copies: &[ScaledCodes]) -> QuantizedTensor {
        QuantizedTensor {
            shape: *shape,
            dtype,
            rowwise: if self.usage.rowwise { copies.first().cloned() } else { None },
            columnwise: if self.usage.columnwise { copies.last().cloned() } else { None },
            origin: 0,
            accumulates_fast: false,
        }
    }
}

/// The outputs that a kernel is asked to write, all in one pass over its result.
#[derive(Clone, Debug)]
pub struct Emit {
    /// The high-precision type of the result.
    pub dtype: DType,
    /// Asks for the result in `dtype`.
    pub dense: bool,
    pub cast: Option<Cast>,
    /// Asks for the largest finite magnitude, as an f32 scalar.
    pub amax: bool,
    /// Asks for the f32 sum of each column, which is a bias's gradient. It may come as rows of partial sums, which
    /// `elementwise::accumulate` adds up.
    pub column_sums: bool,
}

impl Emit {
    /// Asks for nothing but the result in `dtype`.
    pub fn dense(dtype: DType) -> Self {
        Self { dtype, dense: true, cast: None, amax: false, column_sums: false }
    }
}

/// The outputs that an [`Emit`] asked for.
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

/// Writes the outputs of `emit` for a finished tensor. A dense output of the same type shares the memory of `input`.
pub fn quantize(device: &Device, input: &Tensor, emit: &Emit) -> Result<Emitted> {
    let shares_input = emit.dense && emit.dtype == input.dtype();
    let to_write = Emit { dense: emit.dense && !shares_input, ..emit.clone() };
    if shares_input && emit.cast.is_none() && !emit.amax && !emit.column_sums {
        return Ok(Emitted { operand: input.into(), amax: None, column_sums: None });
    }
    let mut emitted = match device.backend() {
        Backend::Cpu(cpu) => cpu::quantize(cpu, input, &to_write)?,
        Backend::Cuda(cuda) => cuda::quantize(cuda, input, &to_write)?,
    };
    if shares_input {
        emitted.operand.dense = Some(input.clone());
    }
    Ok(emitted)
}

/// Nothing but the cast of a finished tensor, to FP8 or FP4.
pub fn cast(device: &Device, input: &Tensor, cast: Cast) -> Result<QuantizedTensor> {
    if cast.format.is_fp4() {
        return fp4::cast(device, input, None, &cast);
    }
    let emit = Emit { dense: false, cast: Some(cast), ..Emit::dense(input.dtype()) };
    Ok(*quantize(device, input, &emit)?.operand.quantized.expect("a cast was asked for"))
}

/// The row-wise copy of a finished tensor.
pub fn cast_rowwise(device: &Device, input: &Tensor, format: CastFormat, scaling: Scaling) -> Result<ScaledCodes> {
    let quantized = cast(device, input, Cast::new(format, scaling, Usage::ROWWISE))?;
    Ok(quantized.rowwise.expect("a row-wise cast was asked for"))
}

/// `input` in another floating-point type.
pub fn convert(device: &Device, input: &Tensor, dtype: DType) -> Result<Tensor> {
    quantize(device, input, &Emit::dense(dtype))?.into_dense()
}

/// Each code times its scale.
pub fn dequantize(device: &Device, input: &ScaledCodes, dtype: DType) -> Result<Tensor> {
    match device.backend() {
        Backend::Cpu(cpu) => cpu::dequantize(cpu, input, dtype),
        Backend::Cuda(cuda) if input.is_fp4() => fp4::cuda_widen::dequantize(cuda, input, dtype),
        Backend::Cuda(cuda) => cuda::dequantize(cuda, input, dtype),
    }
}
