//! The small problem on which the Hopper kernels must agree with the CPU before they are used.
//!
//! The portable kernels would serve as a reference too, but the driver takes longer to compile them than the CPU takes
//! to compute this.

use super::{Kernels, backward_with, forward_with};
use crate::device::{Cuda, Device};
use crate::error::Result;
use crate::kernels::attention::{self, BackwardInputs, CuSeqlens, Dropout, ForwardOutputs, Problem, SlidingWindow};
use crate::kernels::probe;
use crate::kernels::random::{self, Key, PhiloxState};
use crate::kernels::tokens::Layout;
use crate::tensor::{DType, Tensor};

/// A short document and a long one. Some tiles are then loaded by TMA and some by cp.async, and each pass goes round
/// its stages.
const CU_SEQLENS_Q: [i32; 3] = [0, 5, 141];
const CU_SEQLENS_KV: [i32; 3] = [0, 70, 334];
const QUERY_HEADS: usize = 2;
const KV_HEADS: usize = 1;

/// Each result of both passes must be within a few roundings of its largest value.
pub fn compare_with_cpu(cuda: Cuda<'_>, dtype: DType, head_dim: usize) -> Result<()> {
    let ProbeInputs { problem, grad_output } = ProbeInputs::new(cuda.device, dtype, head_dim)?;
    let ForwardOutputs { output, softmax_stats } = forward_with(Kernels::Hopper, cuda, &problem)?;
    let inputs = BackwardInputs { output: &output, softmax_stats: &softmax_stats, grad_output: &grad_output };
    let gradients = backward_with(Kernels::Hopper, cuda, &problem, inputs)?;

    let cpu = cuda.device.host()?;
    let ProbeInputs { problem, grad_output } = ProbeInputs::new(&cpu, dtype, head_dim)?;
    let ForwardOutputs { output: expected_output, softmax_stats } = attention::forward(&cpu, &problem)?;
    let inputs = BackwardInputs { output: &expected_output, softmax_stats: &softmax_stats, grad_output: &grad_output };
    let expected_gradients = attention::backward(&cpu, &problem, inputs)?;

    let relative_tolerance = if dtype == DType::BF16 { 1.0 / 64.0 } else { 1.0 / 512.0 };
    let compare = |name, found: &Tensor, expected: &Tensor| {
        let amax = expected.to_f32()?.into_iter().fold(0f32, |amax, value| amax.max(value.abs()));
        probe::compare(name, found, expected, relative_tolerance * amax)
    };
    compare("output", &output, &expected_output)?;
    for (index, name) in ["query_gradient", "key_gradient", "value_gradient"].into_iter().enumerate() {
        compare(name, &gradients.qkv[index], &expected_gradients.qkv[index])?;
    }
    Ok(())
}

struct ProbeInputs {
    problem: Problem,
    grad_output: Tensor,
}

impl ProbeInputs {
    /// Causal attention with dropout on packed tokens. The values are the same on every device.
    fn new(device: &Device, dtype: DType, head_dim: usize) -> Result<Self> {
        let random_tensor = |seed: u64, [.., tokens]: [i32; 3], heads: usize| {
            let shape = [tokens as usize, heads, head_dim];
            let values: Vec<_> = probe::uniform(seed, shape.iter().product()).map(|value| 4.0 * value - 2.0).collect();
            Tensor::from_f32(device, &shape, dtype, &values)
        };
        let upload = |cu_seqlens: [i32; 3]| Tensor::from_slice(device, &[cu_seqlens.len()], &cu_seqlens);
        let philox = PhiloxState { key: Key(0), step: random::step_counter(device, 1)? };
        let problem = Problem {
            query: random_tensor(0, CU_SEQLENS_Q, QUERY_HEADS)?.into(),
            key: random_tensor(1, CU_SEQLENS_KV, KV_HEADS)?.into(),
            value: random_tensor(2, CU_SEQLENS_KV, KV_HEADS)?.into(),
            layout: Layout::Packed,
            cu_seqlens: Some(CuSeqlens { query: upload(CU_SEQLENS_Q)?, kv: upload(CU_SEQLENS_KV)? }),
            softmax_scale: 0.1,
            is_bottom_right: true,
            window: SlidingWindow { left: None, right: Some(0) },
            mask: None,
            query_padding: None,
            bias: None,
            alibi_slopes: None,
            sinks: None,
            dropout: Some(Dropout {
                philox,
                probability: 0.25,
                first_global_sample: 0,
                first_global_head: 0,
                global_heads: QUERY_HEADS,
            }),
        };
        let grad_output = random_tensor(3, CU_SEQLENS_Q, QUERY_HEADS)?.reshape(&problem.output_shape()?)?;
        Ok(Self { problem, grad_output })
    }
}
