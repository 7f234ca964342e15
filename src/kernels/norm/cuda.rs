//! Launches `cuda/norm_aligned.cu`, which keeps rows in registers, or else `cuda/norm.cu`, which keeps them in shared
//! memory or a workspace.

use super::{ForwardOutputs, Gradients, Norm, Normalization};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{self, Array};
use crate::kernels::cuda::{BLOCK_THREADS, are_aligned, kernel_argument};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::cuda::emit_untiled;
use crate::tensor::{DType, Tensor};

/// The floats in CUDA's `RowStatistics`.
const STATISTICS_PER_ROW: usize = 4;
/// The static shared memory of a kernel, for the statistics and the sums across warps.
const RESERVED_SHARED_BYTES: usize = 4096;
const MAX_ROWS_PER_BLOCK: usize = 128;
/// A grid of this many blocks keeps every SM busy.
const TARGET_BLOCKS: usize = 256;
/// The most values of a row that one thread of an aligned kernel holds.
const ALIGNED_THREAD_COLUMNS: usize = 32;
const ALIGNED_BLOCKS_PER_SM: usize = 2;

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
        threads_per_row: usize,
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
        threads_per_row: usize,
        workspace: Array,
    }
}

impl NormSettings {
    fn new(norm: Norm<'_>, columns: usize) -> Self {
        Self {
            gamma: norm.gamma.into(),
            gamma_offset: f32::from(norm.is_zero_centered || norm.gamma.is_none()),
            is_layer_norm: norm.kind == Normalization::Layer,
            divisor: norm.divisor(columns),
        }
    }
}

/// One of the two passes.
struct Pass {
    /// The general kernel's, and the start of the aligned ones'.
    name: &'static str,
    /// The rows of f32 that a block of the general kernel buffers.
    buffered_rows: usize,
}

const FORWARD: Pass = Pass { name: "forward", buffered_rows: 3 };
const BACKWARD: Pass = Pass { name: "backward", buffered_rows: 5 };

/// Which kernel runs a pass, and how its blocks divide the rows.
struct NormPlan {
    kernel: String,
    /// With more rows, a block reads the parameters and writes their gradients less often.
    rows_per_block: usize,
    blocks: usize,
    /// Zero for the general kernel.
    threads_per_row: usize,
    threads: usize,
    shared_bytes: usize,
    /// Present if the rows do not fit in shared memory.
    workspace: Option<Tensor>,
}

impl NormPlan {
    fn new(cuda: Cuda<'_>, pass: &Pass, input: &Tensor, is_aligned: bool) -> Result<Self> {
        let shape = input.shape();
        let threads_per_row = shape.columns().div_ceil(ALIGNED_THREAD_COLUMNS).next_power_of_two();
        if is_aligned && threads_per_row <= BLOCK_THREADS {
            let rows_at_once = BLOCK_THREADS / threads_per_row;
            let target_blocks = ALIGNED_BLOCKS_PER_SM * cuda.gpu.sm_count;
            let rows_per_block = shape.rows().div_ceil(target_blocks).max(1).next_multiple_of(rows_at_once);
            return Ok(Self {
                kernel: format!("{}_{}", pass.name, input.dtype()),
                rows_per_block,
                blocks: shape.rows().div_ceil(rows_per_block),
                threads_per_row,
                threads: BLOCK_THREADS,
                shared_bytes: 0,
                workspace: None,
            });
        }

        let rows_per_block = (shape.rows() / TARGET_BLOCKS).clamp(1, MAX_ROWS_PER_BLOCK);
        let blocks = shape.rows().div_ceil(rows_per_block);
        let quads = shape.columns().div_ceil(4);
        let buffered_floats = pass.buffered_rows * 4 * quads;
        let mut shared_bytes = buffered_floats * size_of::<f32>();
        let mut workspace = None;
        if shared_bytes + RESERVED_SHARED_BYTES > cuda.gpu.max_shared_bytes {
            shared_bytes = 0;
            workspace = Some(Tensor::empty(cuda.device, &[blocks, buffered_floats], DType::F32)?);
        }
        let threads = quads.next_multiple_of(32).min(BLOCK_THREADS);
        let kernel = pass.name.to_owned();
        Ok(Self { kernel, rows_per_block, blocks, threads_per_row: 0, threads, shared_bytes, workspace })
    }

    fn launch(&self, cuda: Cuda<'_>) -> Launch<'_> {
        if self.threads_per_row > 0 {
            return Launch::new("norm_aligned", &self.kernel, self.blocks).with_fastest_cast(cuda);
        }
        let launch = Launch::new("norm", &self.kernel, self.blocks);
        Launch { threads: self.threads as u32, shared_bytes: self.shared_bytes, ..launch }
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
    let is_aligned = are_aligned(emit.dtype, [Some(input), norm.gamma, beta].into_iter().flatten());
    let plan = NormPlan::new(cuda, &FORWARD, input, is_aligned)?;

    let emitted = emit_untiled(cuda, plan.launch(cuda), shape, emit, |emit| NormForward {
        emit,
        input: input.into(),
        norm: NormSettings::new(norm, shape.columns()),
        beta: beta.into(),
        epsilon: norm.epsilon,
        statistics: Array::from(&statistics),
        rows_per_block: plan.rows_per_block,
        threads_per_row: plan.threads_per_row,
        workspace: plan.workspace.as_ref().into(),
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
    let tensors = [Some(input), Some(grad_output), norm.gamma, grad_residual];
    let plan = NormPlan::new(cuda, &BACKWARD, input, are_aligned(input.dtype(), tensors.into_iter().flatten()))?;
    let partial_shape = [plan.blocks, shape.columns()];
    let partial_dgamma = Tensor::empty(cuda.device, &partial_shape, DType::F32)?;
    let partial_dbeta = Tensor::empty(cuda.device, &partial_shape, DType::F32)?;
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
        rows_per_block: plan.rows_per_block,
        threads_per_row: plan.threads_per_row,
        workspace: plan.workspace.as_ref().into(),
    };
    cuda.launch(plan.launch(cuda), &arguments)?;
    Ok(Gradients { input: grad_input, partial_dgamma, partial_dbeta })
}
