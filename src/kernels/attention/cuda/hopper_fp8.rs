//! Launches `cuda/attention_fp8_hopper.cu`, the forward pass on FP8 tensor cores.

use super::argument::Attention;
use super::hopper::{HopperAttention, RESIDENT_ROWS, is_supported, map_sizes};
use super::result::PendingResult;
use super::{Kernels, Side, Variant, probe};
use crate::device::{Cuda, GemmKernel, HOPPER, Launch, ProbeResult, TensorMap, TensorMapSizes, TmaBox};
use crate::error::Result;
use crate::kernels::attention::ForwardOutputs;
use crate::kernels::attention::fp8::Fp8Problem;
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::kernel_argument;
use crate::kernels::quantize::Emit;
use crate::kernels::tokens::Layout;
use crate::tensor::{DType, Tensor};

const FILE: &str = "attention_fp8_hopper";
// These sizes are those of the kernel.
const STREAMED_KEYS: usize = 128;
const ROW_BYTES: usize = 128;
const STAGES: usize = 3;

// The kernel's file describes the fields.
kernel_argument! {
    struct TransposeValues {
        attention: Attention,
        output: Array,
        tiles_per_head: usize,
    }

    struct Fp8Attention {
        hopper: HopperAttention,
        query_scale: Array,
        key_scale: Array,
        value_scale: Array,
        tiles_per_head: usize,
    }
}

/// Runs the forward pass, if the kernel supports `fp8` and has passed its probe.
pub(in crate::kernels::attention) fn try_forward_on_codes(
    cuda: Cuda<'_>,
    fp8: &Fp8Problem,
    emit: &Emit,
) -> Result<Option<ForwardOutputs>> {
    let problem = &fp8.on_codes;
    // ALiBi and the soft cap would need the scores' scale, which only the GPU knows here.
    let has_plain_scores = problem.alibi_slopes.is_none() && problem.soft_cap.is_none();
    let is_suitable = fp8.dtype != DType::F32 && has_plain_scores && problem.samples() > 0 && is_supported(problem);
    if !cuda.can_use_hopper_kernels() || !is_suitable {
        return Ok(None);
    }
    let variant = variant_of(fp8);
    let name = variant.probe_name("hopper fp8 attention");
    let result = cuda.gpu.probe_once(GemmKernel::Hopper, &name, || probe::compare_fp8_with_cpu(cuda, variant))?;
    (result == ProbeResult::Passed).then(|| forward(cuda, fp8, emit)).transpose()
}

fn variant_of(fp8: &Fp8Problem) -> Variant {
    Variant { dtype: fp8.dtype, head_dim: fp8.on_codes.head_dim_qk(), is_capped: false }
}

pub(super) fn forward(cuda: Cuda<'_>, fp8: &Fp8Problem, emit: &Emit) -> Result<ForwardOutputs> {
    let problem = &fp8.on_codes;
    let head_dim = problem.head_dim_v();
    let output = PendingResult::allocate(cuda, problem, Kernels::Hopper, &problem.output_shape()?, fp8.dtype, emit)?;
    let softmax_stats = problem.allocate_softmax_stats(cuda)?;
    let attention = Attention::for_forward(cuda, problem, output.outputs.dense, &softmax_stats);

    let tiles_per_head = problem.tile_count(Side::Keys, STREAMED_KEYS);
    let value_rows = problem.heads_of(Side::Keys) * tiles_per_head * head_dim;
    let values = Tensor::empty(cuda.device, &[value_rows, STREAMED_KEYS], DType::E4M3)?;
    let launch =
        Launch { target: HOPPER, ..Launch::new(FILE, "transpose_values", problem.resident_blocks(Side::Keys)) };
    cuda.launch(launch, &TransposeValues { attention, output: Array::from(&values), tiles_per_head })?;

    let map = |tensor: &Tensor, sizes, rows| {
        cuda.gpu.tensor_map(tensor.address(), 1, sizes, TmaBox { columns: ROW_BYTES, rows })
    };
    let input_map = |tensor: &Tensor, rows| map(tensor, map_sizes(problem, tensor), rows);
    let hopper = HopperAttention {
        query_map: input_map(&problem.query.tensor, RESIDENT_ROWS)?,
        key_map: input_map(&problem.key.tensor, STREAMED_KEYS)?,
        value_map: map(&values, TensorMapSizes { columns: STREAMED_KEYS, rows: value_rows, planes: 1 }, head_dim)?,
        grad_output_map: TensorMap::default(),
        attention,
        emit: output.outputs,
        is_sequence_first: (problem.layout == Layout::SequenceFirst).into(),
    };
    let [query_scale, key_scale, value_scale] = problem.for_each_input(&fp8.scales).map(Array::from);

    let codes_bytes = (RESIDENT_ROWS + 2 * STAGES * STREAMED_KEYS) * ROW_BYTES;
    let output_bytes = RESIDENT_ROWS * head_dim * fp8.dtype.size();
    let kernel = format!("fp8_outputs_{}", variant_of(fp8));
    let launch = Launch::on_hopper(FILE, &kernel, problem.resident_blocks(Side::Queries), codes_bytes + output_bytes);
    cuda.launch(launch, &Fp8Attention { hopper, query_scale, key_scale, value_scale, tiles_per_head })?;
    Ok(ForwardOutputs { output: output.finish(cuda)?, softmax_stats })
}
