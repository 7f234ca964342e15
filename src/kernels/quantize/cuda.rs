//! Per-tensor casts join their producer. Tiles are cast by a kernel of their own, from the dense values.

use super::{Cast, Emit, Emitted, Scaling};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{dense_matrix, fp8_matrix, words};
use crate::tensor::{DType, Operand, ScaleLayout, ScaledCodes, Shape, Tensor};

const TILE: usize = 128;

/// A kernel with a block for each tile of `shape`.
pub fn over_tiles<'a>(file: &'static str, kernel: &'a str, shape: &Shape) -> Launch<'a> {
    Launch::new(file, kernel, shape.rows().div_ceil(TILE) * shape.columns().div_ceil(TILE))
}

/// Runs a kernel whose arguments are an `Emit` and then `rest`. Column sums need a launch [`over_tiles`].
pub fn emit_with(cuda: Cuda<'_>, launch: Launch<'_>, shape: &Shape, emit: &Emit, rest: Vec<u64>) -> Result<Emitted> {
    let (device, (rows, columns)) =
        (cuda.device, if shape.elements() == 0 { (0, 0) } else { (shape.rows(), shape.columns()) });
    let (basis, limit, tiled) = match emit.cast.as_ref().map(|cast| &cast.scaling) {
        Some(Scaling::PerTensor { amax, limit }) => (amax.as_ref(), *limit, false),
        scaling => (None, 0.0, scaling.is_some()),
    };
    let dense = (emit.dense || tiled).then(|| Tensor::empty(device, shape, emit.dtype)).transpose()?;
    let copies = emit.cast.as_ref().map_or(Ok(Vec::new()), |cast| cast.allocate(cuda.device, shape))?;
    let amax = emit.amax.then(|| Tensor::zero_scalar(cuda)).transpose()?;
    let column_sums = emit
        .column_sums
        .then(|| Tensor::empty(device, &[rows.div_ceil(TILE), shape.columns()], DType::F32))
        .transpose()?;
    let (codes, inverse) = copies.first().filter(|_| !tiled).map(|copy| (&copy.codes, &copy.scales)).unzip();
    launch
        .run(cuda, words![rows, columns, emit.dtype, dense, codes, inverse, basis, limit, amax, column_sums, rest])?;
    if tiled {
        cast_tiles(cuda, dense.as_ref().expect("tiles keep the dense values"), &copies)?;
    }
    let quantized = emit.cast.as_ref().map(|cast| cast.assemble(shape, emit.dtype, &copies));
    Ok(Emitted {
        operand: Operand { shape: *shape, dtype: emit.dtype, dense: dense.filter(|_| emit.dense), quantized },
        amax,
        column_sums,
    })
}

fn cast_tiles(cuda: Cuda<'_>, input: &Tensor, copies: &[ScaledCodes]) -> Result<()> {
    copies.iter().try_for_each(|copy| {
        over_tiles("quantize", "cast_tiles", input.shape()).run(cuda, words![input, fp8_matrix(copy)])
    })
}

pub fn quantize(cuda: Cuda<'_>, input: &Tensor, emit: &Emit) -> Result<Emitted> {
    let (shape, is_tiled) = (input.shape(), |cast: &&Cast| !matches!(cast.scaling, Scaling::PerTensor { .. }));
    let Some(cast) = emit.cast.as_ref().filter(is_tiled).filter(|_| emit.dtype == input.dtype() && !emit.dense) else {
        return emit_with(
            cuda,
            over_tiles("quantize", "convert", shape),
            shape,
            emit,
            words![dense_matrix(input), None::<Tensor>],
        );
    };
    let mut emitted = super::quantize(cuda.device, input, &Emit { dense: true, cast: None, ..emit.clone() })?;
    let copies = cast.allocate(cuda.device, shape)?;
    cast_tiles(cuda, input, &copies)?;
    emitted.operand = cast.assemble(shape, emit.dtype, &copies).into();
    Ok(emitted)
}

pub fn dequantize(cuda: Cuda<'_>, input: &ScaledCodes, dtype: DType) -> Result<Tensor> {
    let shape = input.codes.shape();
    let scale_rows = match (&input.restarts, input.layout) {
        (Some(restarts), ScaleLayout::Tiles { rows: height, .. }) => {
            let table: Vec<_> = (0..shape.rows()).map(|row| restarts.scale_row(row, height) as i32).collect();
            Some(Tensor::from_slice(cuda.device, &[table.len()], &table)?)
        }
        _ => None,
    };
    emit_with(
        cuda,
        over_tiles("quantize", "convert", shape),
        shape,
        &Emit::dense(dtype),
        words![fp8_matrix(input), scale_rows],
    )?
    .into_dense()
}
