//! Launches the attention kernels for sm_90a: `cuda/attention_hopper.cu` and `cuda/attention_backward_hopper.cu`.

use super::argument::Attention;
use super::{Side, probe};
use crate::device::{Cuda, GemmKernel, Launch, ProbeResult, TensorMap, TensorMapSizes, TmaBox};
use crate::error::Result;
use crate::kernels::attention::Problem;
use crate::kernels::cuda::{kernel_argument, suits_tma};
use crate::kernels::tokens::Layout;
use crate::tensor::{DType, Tensor};

// These sizes are those of the kernels.
const ELEMENT_BYTES: usize = 2;
/// The columns and the rows of a TMA box.
const BOX_SIZE: usize = 64;
const RESIDENT_ROWS: usize = 128;
const FORWARD_STREAMED_ROWS: usize = 128;
const FORWARD_STAGES: usize = 2;
const BACKWARD_STREAMED_ROWS: usize = 64;
const BACKWARD_STAGES: usize = 4;

/// The rows of all tiles in shared memory. Each stage holds two streamed tiles.
const FORWARD_SHARED_ROWS: usize = RESIDENT_ROWS + FORWARD_STAGES * 2 * FORWARD_STREAMED_ROWS;
const BACKWARD_SHARED_ROWS: usize = 2 * RESIDENT_ROWS + BACKWARD_STAGES * 2 * BACKWARD_STREAMED_ROWS;
/// The backward pass also holds three floats for each streamed query.
const BACKWARD_STATS_BYTES: usize = BACKWARD_STAGES * BACKWARD_STREAMED_ROWS * 3 * size_of::<f32>();

// `cuda/attention_hopper.cuh` describes the fields.
kernel_argument! {
    struct HopperAttention {
        query_map: TensorMap,
        key_map: TensorMap,
        value_map: TensorMap,
        grad_output_map: TensorMap,
        attention: Attention,
        is_sequence_first: i64,
    }
}

impl HopperAttention {
    fn new(cuda: Cuda<'_>, problem: &Problem, grad_output: Option<&Tensor>, attention: &Attention) -> Result<Self> {
        let map = |tensor: &Tensor| {
            cuda.gpu.tensor_map(
                tensor.address(),
                ELEMENT_BYTES,
                map_sizes(problem, tensor),
                TmaBox { columns: BOX_SIZE, rows: BOX_SIZE },
            )
        };
        Ok(Self {
            query_map: map(&problem.query.tensor)?,
            key_map: map(&problem.key.tensor)?,
            value_map: map(&problem.value.tensor)?,
            grad_output_map: match grad_output {
                Some(grad_output) => map(grad_output)?,
                None => TensorMap::default(),
            },
            attention: *attention,
            is_sequence_first: (problem.layout == Layout::SequenceFirst).into(),
        })
    }
}

/// The sizes of the tensor map of a tensor whose leading axes are the tokens. Each row is one position.
fn map_sizes(problem: &Problem, tensor: &Tensor) -> TensorMapSizes {
    let token_elements: usize = tensor.shape()[problem.layout.token_axes()..].iter().product();
    let positions = tensor.shape()[problem.layout.sequence_axis()];
    match problem.layout {
        Layout::SequenceFirst => {
            TensorMapSizes { columns: problem.samples() * token_elements, rows: positions, planes: 1 }
        }
        Layout::BatchFirst => TensorMapSizes { columns: token_elements, rows: positions, planes: problem.samples() },
        _ => TensorMapSizes { columns: token_elements, rows: positions, planes: 1 },
    }
}

/// Whether the kernels support `problem`, and have passed their probe for its dtype and head dimension.
pub fn can_run(cuda: Cuda<'_>, problem: &Problem) -> Result<bool> {
    if !cuda.can_use_hopper_kernels() || !is_supported(problem) {
        return Ok(false);
    }
    let dtype = problem.query.dtype();
    let head_dim = problem.head_dim_qk();
    let name = format!("hopper attention {dtype} {head_dim}");
    let result = cuda.gpu.probe_once(GemmKernel::Hopper, &name, || probe::compare_with_cpu(cuda, dtype, head_dim))?;
    Ok(result == ProbeResult::Passed)
}

fn is_supported(problem: &Problem) -> bool {
    problem.query.dtype() != DType::F32
        && matches!(problem.head_dim_qk(), 64 | 128)
        && problem.head_dim_v() == problem.head_dim_qk()
        && problem.bias.is_none()
        // The softmax finds the largest score before it applies the scale, and divides sinks and ALiBi by that.
        && (1e-9..1e9).contains(&problem.softmax_scale)
        && problem.input_tensors().all(|tensor| suits_tma(tensor) && map_sizes(problem, tensor).columns < 1 << 30)
}

pub fn forward(cuda: Cuda<'_>, problem: &Problem, attention: &Attention) -> Result<()> {
    let argument = HopperAttention::new(cuda, problem, None, attention)?;
    let head_dim = problem.head_dim_qk();
    let kernel = format!("outputs_{}_{head_dim}", problem.query.dtype());
    let blocks = problem.block_count(Side::Queries, RESIDENT_ROWS);
    let shared_bytes = FORWARD_SHARED_ROWS * head_dim * ELEMENT_BYTES;
    cuda.launch(Launch::on_hopper("attention_hopper", &kernel, blocks, shared_bytes), &argument)
}

/// One kernel computes dQ, and another dK and dV.
pub fn backward(cuda: Cuda<'_>, problem: &Problem, grad_output: &Tensor, attention: &Attention) -> Result<()> {
    let argument = HopperAttention::new(cuda, problem, Some(grad_output), attention)?;
    let head_dim = problem.head_dim_qk();
    let shared_bytes = BACKWARD_SHARED_ROWS * head_dim * ELEMENT_BYTES + BACKWARD_STATS_BYTES;
    for (name, resident_side) in [("queries", Side::Queries), ("keys", Side::Keys)] {
        let kernel = format!("{name}_{}_{head_dim}", problem.query.dtype());
        let blocks = problem.block_count(resident_side, RESIDENT_ROWS);
        cuda.launch(Launch::on_hopper("attention_backward_hopper", &kernel, blocks, shared_bytes), &argument)?;
    }
    Ok(())
}
