//! The small problem on which the Hopper and multistage kernels must agree with the CPU before they are used.
//!
//! The portable kernels would serve as a reference too, but the driver takes longer to compile them than the CPU takes
//! to compute this.

use super::{Kernels, Variant, backward_with, forward_with, hopper_fp8};
use crate::device::{Cuda, Device};
use crate::error::Result;
use crate::kernels::attention::fp8::Fp8Problem;
use crate::kernels::attention::{
    self, BackwardInputs, Chunk, CuSeqlens, Dropout, ForwardOutputs, Problem, SlidingWindow,
};
use crate::kernels::heads::{HeadSelection, Heads};
use crate::kernels::quantize::{self, BlockShape, Cast, CastFormat, Emit, Emitted, ScaleType, Scaling};
use crate::kernels::random::{self, Key, PhiloxState};
use crate::kernels::tokens::Layout;
use crate::kernels::{elementwise, probe};
use crate::tensor::{DType, Tensor, Usage};

/// A short document and a long one. Some tiles are then loaded by TMA and some by cp.async, and each pass goes round
/// its stages.
const CU_SEQLENS: [i32; 3] = [0, 5, 269];
const QUERY_HEADS: usize = 2;
/// The query heads, one of keys and one of values lie in one tensor, so that every kernel also casts its results.
const TOKEN_HEADS: usize = QUERY_HEADS + 2;
const QUERY: HeadSelection = HeadSelection { blocks: 1, block_heads: TOKEN_HEADS, first: 0, count: QUERY_HEADS };
const KEY: HeadSelection = HeadSelection { first: QUERY_HEADS, count: 1, ..QUERY };
const VALUE: HeadSelection = HeadSelection { first: QUERY_HEADS + 1, count: 1, ..QUERY };
/// About the size of the scores, so that the cap bends them.
const SOFT_CAP: f32 = 2.0;
/// What another order may change in an f32 sum, as a fraction of the largest sum.
const SUM_TOLERANCE: f32 = 1e-4;

/// Each result of both passes must be within a few roundings of its largest value, and its cast must be the CPU's cast
/// of the same values.
pub fn compare_with_cpu(cuda: Cuda<'_>, kernels: Kernels, variant: Variant) -> Result<()> {
    let dtype = variant.dtype;
    let emit = every_output(dtype);
    let ProbeInputs { problem, grad_output } = ProbeInputs::new(cuda.device, variant)?;
    let ForwardOutputs { output, softmax_stats } = forward_with(kernels, cuda, &problem, &emit)?;
    let output = check_cast("output", output, &emit)?;
    let inputs = BackwardInputs { output: &output, softmax_stats: &softmax_stats, grad_output: &grad_output };
    let gradients = backward_with(kernels, cuda, &problem, inputs, &emit)?;
    let grad_qkv = check_cast("gradient", gradients.with_query, &emit)?;

    // Under batch invariance no CPU rounds the probabilities, so the tolerance has to cover only the GPU's rounding.
    let cpu = cuda.device.host()?.with_batch_invariance(true);
    let dense = Emit::dense(dtype);
    let ProbeInputs { problem, grad_output } = ProbeInputs::new(&cpu, variant)?;
    let ForwardOutputs { output: expected_output, softmax_stats } = attention::forward(&cpu, &problem, &dense)?;
    let expected_output = expected_output.into_dense()?;
    let inputs = BackwardInputs { output: &expected_output, softmax_stats: &softmax_stats, grad_output: &grad_output };
    let expected_grad_qkv = attention::backward(&cpu, &problem, inputs, &dense)?.with_query.into_dense()?;

    let relative_tolerance = if dtype == DType::BF16 { 1.0 / 64.0 } else { 1.0 / 512.0 };
    let compare = |name, found: &Tensor, expected: &Tensor| {
        probe::compare(name, found, expected, relative_tolerance * largest_magnitude(expected)?)
    };
    compare("output", &output, &expected_output)?;
    for (name, heads) in [("query_gradient", QUERY), ("key_gradient", KEY), ("value_gradient", VALUE)] {
        compare(name, &copy_heads(&grad_qkv, heads)?, &copy_heads(&expected_grad_qkv, heads)?)?;
    }
    Ok(())
}

/// The same for the forward kernel in FP8.
pub fn compare_fp8_with_cpu(cuda: Cuda<'_>, variant: Variant) -> Result<()> {
    let emit = every_output(variant.dtype);
    let on = |device: &Device| Fp8Problem::cast(device, &ProbeInputs::new(device, variant)?.problem);
    let output = check_cast("output", hopper_fp8::forward(cuda, &on(cuda.device)?, &emit)?.output, &emit)?;

    let cpu = cuda.device.host()?;
    let expected = on(&cpu)?.forward(&cpu, &Emit::dense(variant.dtype))?.output.into_dense()?;
    // A probability that is nearly a tie may round the other way, which changes it by up to an eighth.
    probe::compare("output", &output, &expected, largest_magnitude(&expected)? / 16.0)
}

/// Some `heads` of `[tokens, features]`, on the CPU.
fn copy_heads(tensor: &Tensor, heads: HeadSelection) -> Result<Tensor> {
    let features = tensor.shape().columns();
    let head_dim = features / heads.token_heads();
    let columns = heads.first * head_dim..(heads.first + heads.count) * head_dim;
    let values: Vec<_> = tensor.to_f32()?.chunks(features).flat_map(|row| &row[columns.clone()]).copied().collect();
    Tensor::from_slice(&tensor.device().host()?, &[tensor.shape().rows(), columns.len()], &values)
}

/// The dense values, their codes with the scale one, their amax and their column sums.
fn every_output(dtype: DType) -> Emit {
    let format = CastFormat::new(DType::E4M3, BlockShape::Tensor, ScaleType::F32);
    let scaling = Scaling::PerTensor { amax: None, target_max: 1.0 };
    let cast = Cast::new(format, scaling, Usage::ROWWISE);
    Emit { cast: Some(cast), amax: true, column_sums: true, ..Emit::dense(dtype) }
}

/// Compares the other outputs of `found` with what the CPU makes of its dense values, and returns those.
fn check_cast(name: &str, found: Emitted, emit: &Emit) -> Result<Tensor> {
    let dense = found.operand.clone().into_dense()?;
    let cpu = dense.device().host()?;
    let expected = quantize::quantize(&cpu, &dense.to_device(&cpu)?, emit)?;
    let [found, expected] = [found, expected].map(CastOutputs::from);
    probe::compare_bits(&format!("{name}_codes"), &found.codes, &expected.codes)?;
    probe::compare_bits(&format!("{name}_amax"), &found.amax, &expected.amax)?;

    let total = |partial_sums: &Tensor| {
        elementwise::sum_to(&cpu, &partial_sums.to_device(&cpu)?, &[dense.shape().columns()], DType::F32)
    };
    let expected_sums = total(&expected.column_sums)?;
    let tolerance = SUM_TOLERANCE * largest_magnitude(&expected_sums)?;
    probe::compare(&format!("{name}_column_sums"), &total(&found.column_sums)?, &expected_sums, tolerance)?;
    Ok(dense)
}

/// What [`every_output`] asks for besides the dense values.
struct CastOutputs {
    codes: Tensor,
    amax: Tensor,
    column_sums: Tensor,
}

impl From<Emitted> for CastOutputs {
    fn from(emitted: Emitted) -> Self {
        const ASKED_FOR: &str = "every output was asked for";
        let cast = emitted.operand.quantized.and_then(|quantized| quantized.rowwise).expect(ASKED_FOR);
        Self {
            codes: cast.codes,
            amax: emitted.amax.expect(ASKED_FOR),
            column_sums: emitted.column_sums.expect(ASKED_FOR),
        }
    }
}

fn largest_magnitude(tensor: &Tensor) -> Result<f32> {
    Ok(tensor.to_f32()?.into_iter().fold(0f32, |amax, value| amax.max(value.abs())))
}

struct ProbeInputs {
    problem: Problem,
    grad_output: Tensor,
}

impl ProbeInputs {
    /// Causal attention with dropout on packed tokens. The values are the same on every device.
    fn new(device: &Device, variant: Variant) -> Result<Self> {
        let Variant { dtype, head_dim, is_capped } = variant;
        let [.., tokens] = CU_SEQLENS;
        let random_tensor = |seed: u64, heads: usize| {
            let shape = [tokens as usize, heads, head_dim];
            let values: Vec<_> = probe::uniform(seed, shape.iter().product()).map(|value| 4.0 * value - 2.0).collect();
            Tensor::from_f32(device, &shape, dtype, &values)
        };
        let qkv = random_tensor(0, TOKEN_HEADS)?;
        let cu_seqlens = Tensor::from_slice(device, &[CU_SEQLENS.len()], &CU_SEQLENS)?;
        let philox = PhiloxState { key: Key(0), step: random::step_counter(device, 1)? };
        let problem = Problem {
            query: Heads::select(&qkv, QUERY)?,
            key: Heads::select(&qkv, KEY)?,
            value: Heads::select(&qkv, VALUE)?,
            layout: Layout::Packed,
            cu_seqlens: Some(CuSeqlens { query: cu_seqlens.clone(), kv: cu_seqlens }),
            query_chunk: Chunk::default(),
            kv_chunk: Chunk::default(),
            softmax_scale: 0.1,
            soft_cap: is_capped.then_some(SOFT_CAP),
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
            has_fp8_probabilities: false,
        };
        let grad_output = random_tensor(1, QUERY_HEADS)?.reshape(&problem.output_shape()?)?;
        Ok(Self { problem, grad_output })
    }
}
