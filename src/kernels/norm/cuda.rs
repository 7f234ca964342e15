//! Launches `cuda/norm.cu`. Rows of aligned bf16 stay in registers, and any others in shared memory or a workspace.

use super::{ForwardOutputs, Gradients, Norm, Normalization};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array};
use crate::kernels::cuda::{BLOCK_THREADS, are_aligned, kernel_argument};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cuda::emit_untiled;
use crate::tensor::{DType, Shape, Tensor};

/// The floats in CUDA's `RowStatistics`.
const STATISTICS_PER_ROW: usize = 4;
/// The static shared memory of a kernel, for the statistics and the sums across warps.
const RESERVED_SHARED_BYTES: usize = 4096;
const MAX_ROWS_PER_BLOCK: usize = 128;
/// A grid of this many blocks keeps every SM busy.
const TARGET_BLOCKS: usize = 256;
/// Shorter rows would leave most warps of the kernels for aligned bf16 idle.
const MIN_ALIGNED_COLUMNS: usize = 512;

kernel_argument! {
    struct NormSettings {
        gamma: Array,
        gamma_offset: f32,
        is_layer_norm: bool,
        divisor: f32,
    }

    struct NormForward {
        emit: args::Emit,
        input: Array,
        norm: NormSettings,
        beta: Array,
        epsilon: f32,
        statistics: Array,
        rows_per_block: usize,
        workspace: Array,
    }

    struct NormBackward {
        input: Array,
        norm: NormSettings,
        statistics: Array,
        grad_output: Array,
        grad_residual: Array,
        grad_input: Array,
        partial_dgamma: Array,
        partial_dbeta: Array,
        rows: usize,
        columns: usize,
        rows_per_block: usize,
        workspace: Array,
    }
}

impl NormSettings {
    fn new(norm: Norm<'_>, columns: usize) -> Self {
        Self {
            gamma: norm.gamma.into(),
            gamma_offset: f32::from(norm.is_zero_centered),
            is_layer_norm: norm.kind == Normalization::Layer,
            divisor: norm.divisor(columns),
        }
    }
}

/// The names of the kernels for one pass.
struct NormKernels {
    general: &'static str,
    /// The rows of f32 that a block of the general kernel buffers.
    buffered_rows: usize,
    /// For aligned bf16 with up to this many columns.
    aligned_4096: &'static str,
    aligned_8192: &'static str,
}

const FORWARD: NormKernels =
    NormKernels { general: "forward", buffered_rows: 3, aligned_4096: "forward_4096", aligned_8192: "forward_8192" };
const BACKWARD: NormKernels =
    NormKernels { general: "backward", buffered_rows: 5, aligned_4096: "backward_4096", aligned_8192: "backward_8192" };

/// With more rows, a block reads the parameters and writes their gradients less often.
fn rows_per_block(shape: &Shape) -> usize {
    (shape.rows() / TARGET_BLOCKS).clamp(1, MAX_ROWS_PER_BLOCK)
}

fn block_count(shape: &Shape) -> usize {
    shape.rows().div_ceil(rows_per_block(shape))
}

struct NormLaunch {
    launch: Launch<'static>,
    /// Present if the rows do not fit in shared memory.
    workspace: Option<Tensor>,
}

impl NormKernels {
    /// The launch for an input of `shape`.
    fn choose(&self, cuda: Cuda<'_>, shape: &Shape, is_aligned: bool) -> Result<NormLaunch> {
        let blocks = block_count(shape);
        let columns = shape.columns();
        if is_aligned && (MIN_ALIGNED_COLUMNS..=8192).contains(&columns) {
            let kernel = if columns <= 4096 { self.aligned_4096 } else { self.aligned_8192 };
            return Ok(NormLaunch { launch: Launch::new("norm", kernel, blocks).for_aligned_bf16(), workspace: None });
        }

        let quads = columns.div_ceil(4);
        let threads = quads.next_multiple_of(32).min(BLOCK_THREADS) as u32;
        let launch = Launch { threads, ..Launch::new("norm", self.general, blocks) };
        let buffered_floats = self.buffered_rows * 4 * quads;
        let shared_bytes = buffered_floats * size_of::<f32>();
        if shared_bytes + RESERVED_SHARED_BYTES <= cuda.gpu.max_shared_bytes {
            return Ok(NormLaunch { launch: Launch { shared_bytes, ..launch }, workspace: None });
        }
        let workspace = Tensor::empty(cuda.device, &[blocks, buffered_floats], DType::F32)?;
        Ok(NormLaunch { launch, workspace: Some(workspace) })
    }
}

pub fn forward(
    cuda: Cuda<'_>,
    norm: Norm<'_>,
    input: &Tensor,
    beta: Option<&Tensor>,
    emit: &Emit,
) -> Result<ForwardOutputs> {
    assert!(!emit.column_sums, "nothing asks a norm for column sums");
    let shape = input.shape();
    let statistics = Tensor::empty(cuda.device, &[shape.rows(), STATISTICS_PER_ROW], DType::F32)?;
    let is_aligned =
        norm.gamma.is_some_and(|gamma| are_aligned(cuda, emit.dtype, [input, gamma].into_iter().chain(beta)));
    let NormLaunch { launch, workspace } = FORWARD.choose(cuda, shape, is_aligned)?;

    let emitted = emit_untiled(cuda, launch, shape, emit, |emit| NormForward {
        emit,
        input: input.into(),
        norm: NormSettings::new(norm, shape.columns()),
        beta: beta.into(),
        epsilon: norm.epsilon,
        statistics: Array::from(&statistics),
        rows_per_block: rows_per_block(shape),
        workspace: workspace.as_ref().into(),
    })?;
    Ok(ForwardOutputs { emitted, statistics })
}

pub fn backward(
    cuda: Cuda<'_>,
    norm: Norm<'_>,
    input: &Tensor,
    statistics: &Tensor,
    grad_output: &Tensor,
    grad_residual: Option<&Tensor>,
) -> Result<Gradients> {
    let shape = input.shape();
    let partial_shape = [block_count(shape), shape.columns()];
    let partial_dgamma = Tensor::empty(cuda.device, &partial_shape, DType::F32)?;
    let partial_dbeta = Tensor::empty(cuda.device, &partial_shape, DType::F32)?;
    let is_aligned = norm.gamma.is_some_and(|gamma| {
        are_aligned(cuda, input.dtype(), [input, gamma, grad_output].into_iter().chain(grad_residual))
    });
    let NormLaunch { launch, workspace } = BACKWARD.choose(cuda, shape, is_aligned)?;
    let grad_input = Tensor::empty(cuda.device, shape, input.dtype())?;

    // An empty input still gets one block, which must not write partial sums.
    let is_empty = shape.elements() == 0;
    let arguments = NormBackward {
        input: input.into(),
        norm: NormSettings::new(norm, shape.columns()),
        statistics: statistics.into(),
        grad_output: grad_output.into(),
        grad_residual: grad_residual.into(),
        grad_input: Array::from(&grad_input),
        partial_dgamma: Array::from(&partial_dgamma),
        partial_dbeta: Array::from(&partial_dbeta),
        rows: if is_empty { 0 } else { shape.rows() },
        columns: if is_empty { 0 } else { shape.columns() },
        rows_per_block: rows_per_block(shape),
        workspace: workspace.as_ref().into(),
    };
    cuda.launch(launch, &arguments)?;
    Ok(Gradients { input: grad_input, partial_dgamma, partial_dbeta })
}
