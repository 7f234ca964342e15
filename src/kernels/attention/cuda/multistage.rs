//! Launches the multistage attention kernels, which run on every GPU. They are in `cuda/attention*_multistage*`.

use super::argument::Attention;
use super::hopper::RESIDENT_ROWS;
use super::{Kernels, Side, Variant, probe};
use crate::device::{Cuda, GemmKernel, Launch, ProbeResult};
use crate::error::Result;
use crate::kernels::attention::Problem;
use crate::kernels::cuda::suits_tma;
use crate::sync::lock;
use crate::tensor::{DType, Tensor};

/// There are kernels for these head dimensions. A smaller one is padded to the next.
const NARROW_HEAD_DIM: usize = 64;
const WIDE_HEAD_DIM: usize = 128;
const ELEMENT_BYTES: usize = 2;
const FORWARD_STREAMED_ROWS: usize = 64;
const BACKWARD_STAGES: usize = 2;
/// What a stage of the backward pass sets aside for each streamed query's statistics.
const STATISTICS_BYTES: usize = 16;
/// The one compute capability that has a forward kernel of its own for wide heads without a soft cap.
const A100: u32 = 80;

/// Whether the kernels support `problem`, are pinned or worth it, and have passed their probe.
pub fn can_run(cuda: Cuda<'_>, problem: &Problem) -> Result<bool> {
    let pinned = lock(cuda.gemm).pinned;
    let is_wanted = match pinned {
        Some(GemmKernel::Portable) => false,
        Some(GemmKernel::Multistage) => true,
        _ if problem.is_batch_invariant() => true,
        // The portable kernel's smaller blocks waste less on fewer tokens.
        _ => problem.length_of(Side::Queries).min(problem.length_of(Side::Keys)) >= RESIDENT_ROWS,
    };
    if !is_wanted || !is_supported(problem) {
        return Ok(false);
    }
    let variant = variant(problem);
    let name = variant.probe_name("multistage attention");
    let compare = || probe::compare_with_cpu(cuda, Kernels::Multistage, variant);
    Ok(cuda.gpu.probe_once(GemmKernel::Multistage, &name, compare)? == ProbeResult::Passed)
}

fn is_supported(problem: &Problem) -> bool {
    // The kernels hold the bytes from one position to the next in 32 bits.
    let has_short_stride = |tensor: &Tensor| {
        let positions = tensor.shape()[problem.layout.sequence_axis()];
        tensor.shape().elements() / positions < 1 << 30
    };
    problem.query.dtype() != DType::F32
        && problem.head_dim_qk().max(problem.head_dim_v()) <= WIDE_HEAD_DIM
        && problem.bias.is_none()
        && problem.has_moderate_scales()
        // cp.async needs the same alignment as TMA.
        && problem.input_tensors().all(|tensor| suits_tma(tensor) && has_short_stride(tensor))
}

/// Only the kernels for wide heads take a soft cap.
fn variant(problem: &Problem) -> Variant {
    let is_narrow = problem.head_dim_qk().max(problem.head_dim_v()) <= NARROW_HEAD_DIM && problem.soft_cap.is_none();
    Variant::new(problem, if is_narrow { NARROW_HEAD_DIM } else { WIDE_HEAD_DIM })
}

pub fn forward(cuda: Cuda<'_>, problem: &Problem, argument: &Attention) -> Result<()> {
    let variant = variant(problem);
    let head_dim = variant.head_dim;
    let is_for_a100 = head_dim == WIDE_HEAD_DIM && !variant.is_capped && cuda.gpu.capability == A100;
    let file = if is_for_a100 { "attention_multistage_a100" } else { "attention_multistage" };
    let warps = if is_for_a100 || head_dim == NARROW_HEAD_DIM { 4 } else { 8 };
    let kernel = format!("multistage_outputs_{variant}");
    let launch = Launch::new(file, &kernel, problem.resident_blocks(Side::Queries));
    let shared_bytes = (RESIDENT_ROWS + 2 * FORWARD_STREAMED_ROWS) * head_dim * ELEMENT_BYTES;
    cuda.launch(Launch { threads: 32 * warps, shared_bytes, ..launch }, argument)
}

/// One kernel of the backward pass, with the sizes that `cuda/attention_backward_multistage.cu` gives it.
struct BackwardKernel {
    name: &'static str,
    resident_side: Side,
    warps: u32,
    streamed_rows: usize,
}

/// The first kernel computes dQ and D, and the second dK and dV.
pub fn backward(cuda: Cuda<'_>, problem: &Problem, argument: &Attention) -> Result<()> {
    let variant = variant(problem);
    let head_dim = variant.head_dim;
    let is_narrow = head_dim == NARROW_HEAD_DIM;
    let row_bytes = head_dim * ELEMENT_BYTES;
    for BackwardKernel { name, resident_side, warps, streamed_rows } in [
        BackwardKernel {
            name: "queries",
            resident_side: Side::Queries,
            warps: if is_narrow { 4 } else { 8 },
            streamed_rows: 32,
        },
        BackwardKernel {
            name: "keys",
            resident_side: Side::Keys,
            warps: 8,
            streamed_rows: if is_narrow { 64 } else { 32 },
        },
    ] {
        let kernel = format!("multistage_{name}_{variant}");
        let blocks = problem.resident_blocks(resident_side);
        let stage_bytes = streamed_rows * (2 * row_bytes + STATISTICS_BYTES);
        let shared_bytes = 2 * RESIDENT_ROWS * row_bytes + BACKWARD_STAGES * stage_bytes;
        let launch = Launch::new("attention_backward_multistage", &kernel, blocks);
        cuda.launch(Launch { threads: 32 * warps, shared_bytes, ..launch }, argument)?;
    }
    Ok(())
}
