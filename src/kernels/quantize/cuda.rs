//! The CUDA casts, and the launch of any kernel that fuses a cast into its output.
//!
//! A kernel that works in 128 x 128 tiles can write every output of an [`Emit`]. Any other kernel cannot compute block
//! scales, so a second kernel casts its dense output.

use super::scale_layouts::SwizzledSize;
use super::{Cast, Emit, Emitted, Scaling, fp4};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array, Matrix};
use crate::kernels::cuda::{KernelArgument, are_aligned, kernel_argument, padded_array};
use crate::kernels::groups::Groups;
use crate::kernels::{copy, gemm_rule};
use crate::tensor::{DType, Operand, ScaleLayout, ScaledCodes, Shape, SwizzledScales, Tensor};

/// The rows and columns of the tile that one block takes.
pub const TILE: usize = 128;

kernel_argument! {
    struct Convert {
        emit: args::Emit,
        input: Matrix,
        scale_rows: Array,
    }

    struct ConvertAligned {
        emit: args::Emit,
        input: Array,
    }

    struct ConvertGroups {
        emit: args::Emit,
        input: Array,
        groups: args::Groups,
    }

    struct TransposeCodes {
        input: Array,
        output: Array,
        rows: usize,
        columns: usize,
    }
}

/// A launch with one block for each tile of `shape`.
pub fn over_tiles<'a>(file: &'static str, kernel: &'a str, shape: &Shape) -> Launch<'a> {
    Launch::new(file, kernel, shape.rows().div_ceil(TILE) * shape.columns().div_ceil(TILE))
}

/// Runs a kernel that calls `emit_tile`, with a launch from [`over_tiles`].
///
/// `arguments` makes the kernel's argument from the outputs that are allocated here.
pub fn emit_tiles<A: KernelArgument>(
    cuda: Cuda<'_>,
    launch: Launch<'_>,
    shape: &Shape,
    emit: &Emit,
    arguments: impl FnOnce(args::Emit) -> A,
) -> Result<Emitted> {
    // These kernels have no room for both the values that wait for their block scales and the codes to transpose.
    let wants_transposed = !has_block_scales(emit) && wants_transposed(cuda, shape, emit);
    let PreparedEmit { emitted, outputs } = prepare(cuda, shape, emit, wants_transposed)?;
    let shared_bytes = tile_shared_bytes(emit, wants_transposed);
    cuda.launch(Launch { shared_bytes, ..launch }, &arguments(outputs))?;
    Ok(emitted)
}

/// How many tiles a block of an aligned kernel reads, and how many it emits.
#[derive(Clone, Copy)]
pub struct TileCounts {
    pub inputs: usize,
    pub results: usize,
}

/// Like [`emit_tiles`], for a kernel on `cuda/aligned.cuh`, which describes its shared memory.
pub fn emit_aligned_tiles<A: KernelArgument>(
    cuda: Cuda<'_>,
    launch: Launch<'_>,
    tiles: TileCounts,
    shape: &Shape,
    emit: &Emit,
    arguments: impl FnOnce(args::Emit) -> A,
) -> Result<Emitted> {
    const BUFFER_BYTES: usize = 2 * TILE * TILE;
    const SUMS_AND_AMAXES_BYTES: usize = 6 << 10;
    let wants_transposed = wants_transposed(cuda, shape, emit);
    let PreparedEmit { emitted, outputs } = prepare(cuda, shape, emit, wants_transposed)?;
    let scratch_bytes = SUMS_AND_AMAXES_BYTES + if wants_transposed { TILE * TILE } else { 0 };
    let shared_bytes = (tiles.inputs * BUFFER_BYTES).max(tiles.results * BUFFER_BYTES + scratch_bytes);
    cuda.launch(Launch { shared_bytes, ..launch.with_fastest_cast(cuda) }, &arguments(outputs))?;
    Ok(emitted)
}

/// Like [`emit_tiles`], for a kernel that cannot compute block scales. Column sums need a launch from [`over_tiles`].
pub fn emit_untiled<A: KernelArgument>(
    cuda: Cuda<'_>,
    launch: Launch<'_>,
    shape: &Shape,
    emit: &Emit,
    arguments: impl FnOnce(args::Emit) -> A,
) -> Result<Emitted> {
    let run = |emit: &Emit| -> Result<Emitted> {
        let wants_transposed = false;
        let PreparedEmit { emitted, outputs } = prepare(cuda, shape, emit, wants_transposed)?;
        cuda.launch(launch, &arguments(outputs))?;
        Ok(emitted)
    };
    if !has_block_scales(emit) {
        return run(emit);
    }
    let uncast = run(&Emit { dense: true, cast: None, ..emit.clone() })?;
    let cast = Emit { amax: false, column_sums: false, ..emit.clone() };
    let operand = super::quantize(cuda.device, &uncast.operand.into_dense()?, &cast)?.operand;
    Ok(Emitted { operand, ..uncast })
}

fn has_block_scales(emit: &Emit) -> bool {
    emit.cast.as_ref().is_some_and(Cast::has_block_scales)
}

/// Whether the cast should also write its column-wise codes transposed.
fn wants_transposed(cuda: Cuda<'_>, shape: &Shape, emit: &Emit) -> bool {
    let Some(cast) = &emit.cast else { return false };
    cast.may_transpose && gemm_rule::wants_transposed_fp8(cuda, shape)
}

/// A tile waits in shared memory: its values until their block scales are known, or its codes to be transposed.
fn tile_shared_bytes(emit: &Emit, wants_transposed: bool) -> usize {
    if has_block_scales(emit) {
        TILE * TILE * emit.dtype.size()
    } else if wants_transposed {
        TILE * TILE
    } else {
        0
    }
}

/// The results of an [`Emit`] before its kernel has run.
pub struct PreparedEmit {
    /// Allocated, but not yet written.
    pub emitted: Emitted,
    /// Their addresses, as the kernel takes them.
    pub outputs: args::Emit,
}

/// Allocates the results of `emit`.
pub fn prepare(cuda: Cuda<'_>, shape: &Shape, emit: &Emit, wants_transposed: bool) -> Result<PreparedEmit> {
    let device = cuda.device;
    let is_empty = shape.elements() == 0;
    let rows = if is_empty { 0 } else { shape.rows() };
    let columns = if is_empty { 0 } else { shape.columns() };

    let dense = if emit.dense { Some(Tensor::empty(device, shape, emit.dtype)?) } else { None };
    let mut copies = match &emit.cast {
        Some(cast) => cast.allocate(device, shape)?,
        None => Vec::new(),
    };
    if let Some(cast) = &emit.cast
        && gemm_rule::reads_swizzled_scales(cuda, cast.format)
    {
        copies.iter_mut().try_for_each(allocate_swizzled_scales)?;
    }
    if wants_transposed && let Some(copy) = copies.last_mut() {
        copy.transposed = Some(allocate_transposed(&copy.codes)?);
    }
    let amax = if emit.amax { Some(Tensor::zero_scalar(cuda)?) } else { None };
    let sums_shape = [rows.div_ceil(TILE), shape.columns()];
    let column_sums = if emit.column_sums { Some(Tensor::empty(device, &sums_shape, DType::F32)?) } else { None };

    let outputs = args::Emit {
        rows,
        columns,
        dense: dense.as_ref().into(),
        amax: amax.as_ref().into(),
        partial_sums: column_sums.as_ref().into(),
        ..cast_outputs(emit, &copies)
    };
    let quantized = emit.cast.as_ref().map(|cast| Box::new(cast.assemble(shape, emit.dtype, &copies)));
    let operand = Operand { shape: *shape, dtype: emit.dtype, dense, quantized, compressed: None, recomputation: None };
    Ok(PreparedEmit { emitted: Emitted { operand, amax, column_sums }, outputs })
}

/// The fields that describe the cast into `copies`. The sizes and the other outputs are left at zero.
fn cast_outputs(emit: &Emit, copies: &[ScaledCodes]) -> args::Emit {
    let mut outputs = args::Emit { dtype: emit.dtype as i64, ..args::Emit::default() };
    outputs.transposed = copies.last().and_then(|copy| copy.transposed.as_ref()).into();
    if let Some(Cast { scaling: Scaling::PerTensor { amax, target_max }, .. }) = &emit.cast
        && let [copy] = copies
    {
        outputs.codes = Array::from(&copy.codes);
        outputs.inverse_scale = Array::from(&copy.scales);
        outputs.scale_amax = amax.as_ref().into();
        outputs.target_max = (*target_max).into();
    } else {
        outputs.block_scaled = padded_array(copies.iter().map(Matrix::from));
        outputs.swizzled_scales = padded_array(copies.iter().map(|copy| {
            let SwizzledScales { rowwise, columnwise } = &copy.swizzled_scales;
            rowwise.as_ref().or(columnwise.as_ref()).into()
        }));
    }
    outputs
}

/// For a copy in MXFP8. The kernels write whole tiles, so they write the padding too.
fn allocate_swizzled_scales(copy: &mut ScaledCodes) -> Result<()> {
    let allocate = |lines, blocks| SwizzledSize { lines, blocks }.allocate(copy.scales.device(), DType::E8M0).map(Some);
    let scales_shape = copy.scales.shape();
    if matches!(copy.layout, ScaleLayout::Tiles { rows: 1, .. }) {
        copy.swizzled_scales.rowwise = allocate(scales_shape.rows(), scales_shape.columns())?;
    } else {
        copy.swizzled_scales.columnwise = allocate(scales_shape.columns(), scales_shape.rows())?;
    }
    Ok(())
}

pub fn allocate_transposed(codes: &Tensor) -> Result<Tensor> {
    let shape = codes.shape();
    Tensor::empty(codes.device(), &[shape.columns(), shape.rows().next_multiple_of(16)], codes.dtype())
}

/// The transposed copy that the cast wrote, or else a new one.
pub fn transposed(cuda: Cuda<'_>, input: &ScaledCodes) -> Result<Tensor> {
    match &input.transposed {
        Some(transposed) => Ok(transposed.clone()),
        None if input.is_fp4() => fp4::cuda_widen::transpose(cuda, input),
        None => transpose(cuda, &input.codes),
    }
}

/// The codes of `input`, which has `rows` rows and was kept only transposed, the right way round.
pub fn untransposed(cuda: Cuda<'_>, input: &ScaledCodes, rows: usize) -> Result<ScaledCodes> {
    let mut codes = transpose(cuda, &transposed(cuda, input)?)?.leading_rows(0..rows)?;
    let columns = input.codes.shape().columns();
    if codes.shape().columns() > columns {
        codes = copy::narrow(cuda.device, &codes, 1, 0..columns)?;
    }
    Ok(ScaledCodes { codes, transposed: None, ..input.clone() })
}

fn transpose(cuda: Cuda<'_>, codes: &Tensor) -> Result<Tensor> {
    let shape = codes.shape();
    let output = allocate_transposed(codes)?;
    let arguments = TransposeCodes {
        input: codes.into(),
        output: Array::from(&output),
        rows: shape.rows(),
        columns: shape.columns(),
    };
    cuda.launch(Launch { shared_bytes: TILE * TILE, ..over_tiles("quantize", "transpose", shape) }, &arguments)?;
    Ok(output)
}

pub fn quantize(cuda: Cuda<'_>, input: &Tensor, emit: &Emit) -> Result<Emitted> {
    let shape = input.shape();
    if are_aligned(emit.dtype, [input]) {
        let kernel = format!("convert_{}", emit.dtype);
        let launch = over_tiles("quantize_aligned", &kernel, shape);
        let tiles = TileCounts { inputs: 1, results: 1 };
        return emit_aligned_tiles(cuda, launch, tiles, shape, emit, |emit| ConvertAligned {
            emit,
            input: input.into(),
        });
    }
    let launch = over_tiles("quantize", "convert", shape);
    emit_tiles(cuda, launch, shape, emit, |emit| Convert { emit, input: input.into(), scale_rows: Array::NONE })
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
    let arguments = ConvertGroups {
        emit: args::Emit { rows: groups.rows, columns, amax: amaxes.into(), ..cast_outputs(emit, copies) },
        input: input.into(),
        groups: groups.argument(cuda),
    };
    let blocks = groups.max_row_tiles(TILE) * columns.div_ceil(TILE);
    let wants_transposed = false;
    let shared_bytes = tile_shared_bytes(emit, wants_transposed);
    cuda.launch(Launch { shared_bytes, ..Launch::new("quantize", "convert_groups", blocks) }, &arguments)
}

pub fn dequantize(cuda: Cuda<'_>, input: &ScaledCodes, dtype: DType) -> Result<Tensor> {
    let shape = input.codes.shape();
    let scale_rows = match (&input.shard_rows, input.layout) {
        (Some(shard_rows), ScaleLayout::Tiles { rows: height, .. }) => {
            let table: Vec<_> = (0..shape.rows()).map(|row| shard_rows.scale_row(row, height) as i32).collect();
            Some(Tensor::from_slice(cuda.device, &[table.len()], &table)?)
        }
        _ => None,
    };
    let launch = over_tiles("quantize", "convert", shape);
    let arguments = |emit| Convert { emit, input: input.into(), scale_rows: scale_rows.as_ref().into() };
    emit_tiles(cuda, launch, shape, &Emit::dense(dtype), arguments)?.into_dense()
}
