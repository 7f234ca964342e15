//! Casts join their producer. Only one that does not work tile by tile leaves tiles to a kernel after it.

use super::{Cast, Emit, Emitted, Scaling};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{ALIGNED_TARGET, MATRIX_WORDS, are_aligned, dense_matrix, fp8_matrix, padded, words};
use crate::kernels::gemm_rule;
use crate::kernels::groups::Groups;
use crate::tensor::{DType, Operand, ScaleLayout, ScaledCodes, Shape, Tensor};

const TILE: usize = 128;

/// A kernel with a block for each tile of `shape`.
pub fn over_tiles<'a>(file: &'static str, kernel: &'a str, shape: &Shape) -> Launch<'a> {
    Launch::new(file, kernel, shape.rows().div_ceil(TILE) * shape.columns().div_ceil(TILE))
}

/// Runs a kernel that calls `emit_tile`. Its arguments are an `Emit` and then `rest`.
///
/// A kernel whose name ends in `_aligned` is from the build for such tensors.
pub fn emit_tiles(
    cuda: Cuda<'_>,
    (file, kernel): (&'static str, &str),
    shape: &Shape,
    emit: &Emit,
    rest: Vec<u64>,
) -> Result<Emitted> {
    let (tiled, transposed) = emit.cast.as_ref().map_or((false, false), |cast| {
        (cast.has_tiles(), !cast.has_tiles() && cast.may_transpose && gemm_rule::reads_transposed(cuda, shape))
    });
    let shared_bytes = TILE * TILE * if tiled { emit.dtype.size() } else { usize::from(transposed) };
    let launch = over_tiles(file, kernel, shape);
    let target = if kernel.ends_with("_aligned") { ALIGNED_TARGET } else { launch.target };
    run(cuda, Launch { shared_bytes, target, ..launch }, shape, emit, transposed, rest)
}

/// Runs any other kernel whose arguments start with an `Emit`. Column sums need a launch [`over_tiles`].
pub fn emit_with(cuda: Cuda<'_>, launch: Launch<'_>, shape: &Shape, emit: &Emit, rest: Vec<u64>) -> Result<Emitted> {
    if !emit.cast.as_ref().is_some_and(Cast::has_tiles) {
        return run(cuda, launch, shape, emit, false, rest);
    }
    let uncast = run(cuda, launch, shape, &Emit { dense: true, cast: None, ..emit.clone() }, false, rest)?;
    let cast = Emit { amax: false, column_sums: false, ..emit.clone() };
    let operand = super::quantize(cuda.device, &uncast.operand.into_dense()?, &cast)?.operand;
    Ok(Emitted { operand, ..uncast })
}

fn run(
    cuda: Cuda<'_>,
    launch: Launch<'_>,
    shape: &Shape,
    emit: &Emit,
    transposed: bool,
    rest: Vec<u64>,
) -> Result<Emitted> {
    prepare(cuda, shape, emit, transposed)
        .and_then(|(emitted, first)| launch.run(cuda, words![first, rest]).map(|()| emitted))
}

/// The unwritten results, and the `Emit` that has a kernel write them.
pub fn prepare(cuda: Cuda<'_>, shape: &Shape, emit: &Emit, transposed: bool) -> Result<(Emitted, Vec<u64>)> {
    let device = cuda.device;
    let (rows, columns) = if shape.elements() == 0 { (0, 0) } else { (shape.rows(), shape.columns()) };
    let dense = emit.dense.then(|| Tensor::empty(device, shape, emit.dtype)).transpose()?;
    let mut copies = emit.cast.as_ref().map_or(Ok(Vec::new()), |cast| cast.allocate(device, shape))?;
    if let (true, [copy]) = (transposed, &mut copies[..]) {
        copy.transposed = Some(allocate_transposed(&copy.codes)?);
    }
    let amax = emit.amax.then(|| Tensor::zero_scalar(cuda)).transpose()?;
    let sums = || Tensor::empty(device, &[rows.div_ceil(TILE), shape.columns()], DType::F32);
    let column_sums = emit.column_sums.then(sums).transpose()?;
    let arguments = emit_words([rows, columns], emit, &copies, [&dense, &amax, &column_sums].map(Option::as_ref));
    let quantized = emit.cast.as_ref().map(|cast| cast.assemble(shape, emit.dtype, &copies));
    let operand = Operand { shape: *shape, dtype: emit.dtype, dense, quantized, compressed: None };
    Ok((Emitted { operand, amax, column_sums }, arguments))
}

/// As an `Emit`.
fn emit_words(
    [rows, columns]: [usize; 2],
    emit: &Emit,
    copies: &[ScaledCodes],
    [dense, amax, column_sums]: [Option<&Tensor>; 3],
) -> Vec<u64> {
    let (per_tensor, tiles) = match (emit.cast.as_ref().map(|cast| &cast.scaling), copies) {
        (Some(Scaling::PerTensor { amax, limit }), [copy]) => {
            (words![copy.codes, copy.transposed, copy.scales, amax, limit], Vec::new())
        }
        _ => (vec![0; 9], copies.iter().flat_map(fp8_matrix).collect()),
    };
    words![rows, columns, emit.dtype, dense, per_tensor, padded(tiles, 2 * MATRIX_WORDS), amax, column_sums]
}

fn allocate_transposed(codes: &Tensor) -> Result<Tensor> {
    Tensor::empty(codes.device(), &[codes.shape().columns(), codes.shape().rows().next_multiple_of(16)], codes.dtype())
}

/// The transposed copy that the cast wrote, or else a new one.
pub fn transposed(cuda: Cuda<'_>, input: &ScaledCodes) -> Result<Tensor> {
    if let Some(transposed) = &input.transposed {
        return Ok(transposed.clone());
    }
    let shape = input.codes.shape();
    let output = allocate_transposed(&input.codes)?;
    let launch = Launch { shared_bytes: TILE * TILE, ..over_tiles("quantize", "transpose", shape) };
    launch.run(cuda, words![input.codes, output, shape.rows(), shape.columns()]).map(|()| output)
}

pub fn quantize(cuda: Cuda<'_>, input: &Tensor, emit: &Emit) -> Result<Emitted> {
    let kernel = if are_aligned(cuda, emit.dtype, [input]) { "convert_aligned" } else { "convert" };
    emit_tiles(cuda, ("quantize", kernel), input.shape(), emit, words![dense_matrix(input), None::<Tensor>])
}

/// Writes each group's part of `copies` and of `amaxes`.
pub fn quantize_groups(
    cuda: Cuda<'_>,
    input: &Tensor,
    groups: &Groups,
    emit: &Emit,
    copies: &[ScaledCodes],
    amaxes: Option<&Tensor>,
) -> Result<()> {
    let columns = input.shape().columns();
    let is_tiled = emit.cast.as_ref().is_some_and(Cast::has_tiles);
    let shared_bytes = if is_tiled { TILE * TILE * emit.dtype.size() } else { 0 };
    let first = emit_words([groups.rows, columns], emit, copies, [None, amaxes, None]);
    Launch { shared_bytes, ..Launch::new("quantize", "convert_groups", groups.bands(TILE) * columns.div_ceil(TILE)) }
        .run(cuda, words![first, input, groups.words(cuda)])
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
    let arguments = words![fp8_matrix(input), scale_rows];
    emit_tiles(cuda, ("quantize", "convert"), shape, &Emit::dense(dtype), arguments)?.into_dense()
}
