//! Launches `cuda/widen_fp4.cu`, which prepares FP4 codes for a GEMM that cannot read them as they are.

use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array, Matrix};
use crate::kernels::cuda::kernel_argument;
use crate::kernels::groups::{Groups, RowParts};
use crate::tensor::{DType, RowForm, ScaledCodes, Shape, Tensor};

const FILE: &str = "widen_fp4";
/// The rows and columns of the tile that one block takes.
const TILE: usize = 128;
/// The codes in 16 bytes.
const CHUNK_CODES: usize = 32;

kernel_argument! {
    struct WidenFp4 {
        input: Matrix,
        transposed: Array,
        transposed_row_bytes: usize,
        tensor_scales: Array,
        output: Array,
        parts: args::RowParts,
        is_padded: i64,
    }

    struct TransposeFp4 {
        input: Array,
        output: Array,
        rows: usize,
        columns: usize,
    }

    struct PadGroups {
        groups: args::Groups,
        tile_rows: usize,
        padded_offsets: Array,
    }
}

/// Each code times both of its scales.
pub fn dequantize(cuda: Cuda<'_>, input: &ScaledCodes, dtype: DType) -> Result<Tensor> {
    widen(cuda, input, RowParts::Weights(1), input.tensor_scale.as_ref(), dtype)?.reshape(&input.values_shape()?)
}

/// Each code times its block's scale, and times its part's entry of `tensor_scales`. Without those, bf16 is exact.
pub fn widen(
    cuda: Cuda<'_>,
    input: &ScaledCodes,
    parts: RowParts<'_>,
    tensor_scales: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let shape = Shape::new(&[input.padded_rows().unwrap_or(input.codes.shape().rows()), input.columns])?;
    let output = Tensor::empty(cuda.device, &shape, dtype)?;
    let transposed = input.transposed.as_ref().filter(|_| input.is_only_transposed());
    let arguments = WidenFp4 {
        input: Matrix { rows: shape.rows(), ..input.into() },
        transposed: transposed.into(),
        transposed_row_bytes: transposed_row_bytes(shape.rows()),
        tensor_scales: tensor_scales.into(),
        output: Array::from(&output),
        parts: parts.argument(cuda, shape.rows()),
        is_padded: (input.row_form != RowForm::Unchanged).into(),
    };
    if shape.elements() > 0 {
        cuda.launch(Launch::new(FILE, "widen_fp4", parts.max_tiles(&shape, TILE)), &arguments)?;
    }
    Ok(output)
}

/// The length of a row of the transposed codes.
pub fn transposed_row_bytes(rows: usize) -> usize {
    rows.next_multiple_of(CHUNK_CODES) / 2
}

/// The codes as `[columns, rows]`.
pub fn transpose(cuda: Cuda<'_>, input: &ScaledCodes) -> Result<Tensor> {
    let rows = input.codes.shape().rows();
    let columns = input.columns;
    let output = Tensor::empty(cuda.device, &[columns, transposed_row_bytes(rows)], DType::E2M1X2)?;
    let arguments = TransposeFp4 { input: Array::from(&input.codes), output: Array::from(&output), rows, columns };
    cuda.launch(Launch::thread_per_item(FILE, "transpose_fp4", columns * rows.div_ceil(CHUNK_CODES)), &arguments)?;
    Ok(output)
}

/// Where `groups` lie in a copy that pads each to whole tiles of `tile_rows`.
pub fn pad_groups(cuda: Cuda<'_>, groups: &Groups, tile_rows: usize) -> Result<Groups> {
    let offsets = Tensor::empty(cuda.device, groups.offsets.shape(), DType::I32)?;
    let arguments = PadGroups { groups: groups.argument(cuda), tile_rows, padded_offsets: Array::from(&offsets) };
    cuda.launch(Launch::thread_per_item(FILE, "pad_groups", groups.count() + 1), &arguments)?;
    Ok(Groups { offsets, rows: groups.max_row_tiles(tile_rows) * tile_rows })
}
