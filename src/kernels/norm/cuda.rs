use super::{Gradients, Norm, Normalization};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::{AfterEmit, are_aligned, words};
use crate::kernels::quantize::cuda::emit_untiled;
use crate::kernels::quantize::{Emit, Emitted};
use crate::tensor::{DType, Shape, Tensor};

/// The origin, the mean less that, the inverse deviation, and padding to one 16-byte access.
const STATISTICS: usize = 4;
/// What the statistics and the sums across warps take.
const RESERVED_SHARED_BYTES: usize = 4096;
const MOST_BAND_ROWS: usize = 128;
/// The longest rows that each kernel for the usual case holds in registers. Short rows would leave its warps idle.
const ALIGNED_WIDTHS: [usize; 2] = [4096, 8192];
const LEAST_ALIGNED_WIDTH: usize = 512;

/// Taller bands read the parameters and write their sums less often, but there must be enough to fill the GPU.
fn band_rows(shape: &Shape) -> usize {
    (shape.rows() / 256).clamp(1, MOST_BAND_ROWS)
}

/// Runs `kernel`, whose blocks each hold `held` rows of f32. `operands` are its arguments from `added` on.
fn run(
    cuda: Cuda<'_>,
    (kernel, held): (&str, usize),
    norm: Norm<'_>,
    [input, statistics]: [&Tensor; 2],
    operands: [Option<&Tensor>; 4],
    emit: &Emit,
) -> Result<Emitted> {
    let shape = input.shape();
    let quads = input.shape().columns().div_ceil(4);
    let bands = shape.rows().div_ceil(band_rows(shape));
    let floats = held * 4 * quads;
    let read = [Some(input), norm.gamma, operands[0], operands[1]].into_iter().flatten();
    let is_aligned =
        norm.gamma.is_some() && shape.columns() >= LEAST_ALIGNED_WIDTH && are_aligned(cuda, emit.dtype, read);
    let width = ALIGNED_WIDTHS.into_iter().find(|&width| is_aligned && shape.columns() <= width);
    let fits = width.is_some() || 4 * floats + RESERVED_SHARED_BYTES <= cuda.gpu.shared_bytes;
    let scratch = (!fits).then(|| Tensor::empty(cuda.device, &[bands, floats], DType::F32)).transpose()?;
    let settings = words![
        norm.kind == Normalization::Layer,
        f32::from(norm.zero_centered),
        norm.epsilon,
        norm.divisor(shape.columns())
    ];
    let threads = quads.next_multiple_of(32).min(256) as u32;
    let shared_bytes = if fits { 4 * floats } else { 0 };
    let arguments = words![input, statistics, norm.gamma, settings, operands.to_vec(), band_rows(shape), scratch];
    if let Some(name) = width.map(|width| format!("{kernel}_{width}")) {
        return emit_untiled(cuda, Launch::new("norm", &name, bands).for_aligned_bf16(), shape, emit, |emit| {
            AfterEmit(emit, arguments)
        });
    }
    emit_untiled(cuda, Launch { threads, shared_bytes, ..Launch::new("norm", kernel, bands) }, shape, emit, |emit| {
        AfterEmit(emit, arguments)
    })
}

pub fn forward(
    cuda: Cuda<'_>,
    norm: Norm<'_>,
    input: &Tensor,
    beta: Option<&Tensor>,
    emit: &Emit,
) -> Result<(Emitted, Tensor)> {
    assert!(!emit.column_sums, "nothing asks a norm for column sums");
    let statistics = Tensor::empty(cuda.device, &[input.shape().rows(), STATISTICS], DType::F32)?;
    Ok((run(cuda, ("forward", 3), norm, [input, &statistics], [beta, None, None, None], emit)?, statistics))
}

pub fn backward(
    cuda: Cuda<'_>,
    norm: Norm<'_>,
    [input, statistics, gradient]: [&Tensor; 3],
    skipped: Option<&Tensor>,
) -> Result<Gradients> {
    let shape = input.shape();
    let sums = || Tensor::empty(cuda.device, &[shape.rows().div_ceil(band_rows(shape)), shape.columns()], DType::F32);
    let gamma = sums()?;
    let beta = sums()?;
    let emitted = run(
        cuda,
        ("backward", 5),
        norm,
        [input, statistics],
        [skipped, Some(gradient), Some(&gamma), Some(&beta)],
        &Emit::dense(input.dtype()),
    )?;
    Ok(Gradients { input: emitted.into_dense()?, parameters: vec![gamma, beta] })
}
