//! Attention on a GPU: allocates the results, and runs the `hopper` kernels where they apply, or else the
//! `multistage` ones, or else the `portable` ones.
//!
//! A kernel's block keeps some "resident" tokens in shared memory, while those of the other side are "streamed" past
//! them.

mod argument;
mod hopper;
mod hopper_fp8;
mod multistage;
mod portable;
mod probe;
mod result;

use std::fmt;

use self::argument::{Attention, laid_out_like};
pub(super) use self::hopper_fp8::try_forward_on_codes;
use self::result::PendingResult;
use super::{BackwardInputs, ForwardOutputs, Gradients, Problem, SOFTMAX_STATS};
use crate::device::{Cuda, Launch};
use crate::error::{Result, ensure};
use crate::kernels::cuda::args::Array;
use crate::kernels::cuda::suits_tma;
use crate::kernels::elementwise;
use crate::kernels::heads::Heads;
use crate::kernels::quantize::Emit;
use crate::tensor::{DType, Shape, Tensor};

/// As in `cuda/attention_delta.cu`.
const DELTA_LANES_PER_QUERY: usize = 8;

#[derive(Clone, Copy)]
enum Kernels {
    Portable,
    Multistage,
    Hopper,
    /// The same forward kernel, with another backward pass.
    HopperFiveProducts,
}

/// The two sides of attention. The output lies on the queries' side, and the values on the keys'.
#[derive(Clone, Copy)]
enum Side {
    Queries,
    Keys,
}

/// Which instance of the multistage or Hopper kernels runs. It displays as the end of their names.
#[derive(Clone, Copy)]
struct Variant {
    dtype: DType,
    head_dim: usize,
    is_capped: bool,
}

impl Variant {
    fn new(problem: &Problem, head_dim: usize) -> Self {
        Self { dtype: problem.query.dtype(), head_dim, is_capped: problem.soft_cap.is_some() }
    }

    /// What the probe of these `kernels` is called.
    fn probe_name(self, kernels: &str) -> String {
        format!("{kernels} {self}").replace('_', " ")
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}{}", self.dtype, self.head_dim, if self.is_capped { "_capped" } else { "" })
    }
}

impl Problem {
    /// The batch size, or the number of packed documents.
    fn samples(&self) -> usize {
        match self.cu_seqlens(Side::Queries) {
            Some(cu_seqlens) => cu_seqlens.shape()[0] - 1,
            None => self.scores_shape()[0],
        }
    }

    fn input_of(&self, side: Side) -> &Heads {
        match side {
            Side::Queries => &self.query,
            Side::Keys => &self.key,
        }
    }

    fn cu_seqlens(&self, side: Side) -> Option<&Tensor> {
        let cu_seqlens = self.cu_seqlens.as_ref()?;
        match side {
            Side::Queries => Some(&cu_seqlens.query),
            Side::Keys => Some(&cu_seqlens.kv),
        }
    }

    /// The size of the sequence axis. If the tokens are packed, it spans all documents.
    fn length_of(&self, side: Side) -> usize {
        self.input_of(side).shape()[self.layout.sequence_axis()]
    }

    /// The queries of all samples together.
    fn query_tokens(&self) -> usize {
        self.query.shape()[..self.layout.token_axes()].iter().product()
    }

    fn heads_of(&self, side: Side) -> usize {
        self.input_of(side).shape()[self.layout.token_axes()]
    }

    fn head_dim_qk(&self) -> usize {
        self.query.shape().columns()
    }

    fn head_dim_v(&self) -> usize {
        self.value.shape().columns()
    }

    /// The blocks of a kernel in which each takes `resident_rows` tokens of one head and sample.
    fn block_count(&self, resident_side: Side, resident_rows: usize) -> usize {
        let blocks_per_head = self.length_of(resident_side).div_ceil(resident_rows);
        (blocks_per_head * self.heads_of(resident_side)).saturating_mul(self.samples())
    }

    fn allocate_softmax_stats(&self, cuda: Cuda<'_>) -> Result<Tensor> {
        self.allocate_result(cuda, &[self.query_heads(), self.query_tokens(), SOFTMAX_STATS], DType::F32)
    }

    /// If cu_seqlens turn out to be invalid, the kernels leave rows unwritten. So packed results start as zeros.
    fn allocate_result(&self, cuda: Cuda<'_>, shape: &[usize], dtype: DType) -> Result<Tensor> {
        if self.cu_seqlens.is_some() {
            Tensor::zeros(cuda.device, shape, dtype)
        } else {
            Tensor::empty(cuda.device, shape, dtype)
        }
    }
}

pub(super) fn forward(cuda: Cuda<'_>, problem: &Problem, emit: &Emit) -> Result<ForwardOutputs> {
    let lists_no_document = problem.cu_seqlens.is_some() && problem.samples() == 0;
    let has_tokens = problem.length_of(Side::Queries) + problem.length_of(Side::Keys) > 0;
    ensure!(
        !(lists_no_document && has_tokens),
        Data,
        "attention",
        "cu_seqlens lists no document, but there are tokens"
    );
    let kernels = if problem.has_fp8_probabilities {
        Kernels::Portable
    } else if hopper::can_run(cuda, problem)? {
        Kernels::Hopper
    } else if multistage::can_run(cuda, problem)? {
        Kernels::Multistage
    } else {
        Kernels::Portable
    };
    forward_with(kernels, cuda, problem, emit)
}

pub(super) fn backward(
    cuda: Cuda<'_>,
    problem: &Problem,
    inputs: BackwardInputs<'_>,
    emit: &Emit,
) -> Result<Gradients> {
    let is_aligned = suits_tma(inputs.grad_output);
    let kernels = if is_aligned && hopper::can_run(cuda, problem)? {
        hopper::backward_kernels(cuda, problem)?
    } else if is_aligned && multistage::can_run(cuda, problem)? {
        Kernels::Multistage
    } else {
        Kernels::Portable
    };
    backward_with(kernels, cuda, problem, inputs, emit)
}

fn forward_with(kernels: Kernels, cuda: Cuda<'_>, problem: &Problem, emit: &Emit) -> Result<ForwardOutputs> {
    let output =
        PendingResult::allocate(cuda, problem, kernels, &problem.output_shape()?, problem.query.dtype(), emit)?;
    let softmax_stats = problem.allocate_softmax_stats(cuda)?;

    let attention = &Attention::for_forward(cuda, problem, output.outputs.dense, &softmax_stats);
    match kernels {
        Kernels::Portable => portable::forward(cuda, problem, attention)?,
        Kernels::Multistage => multistage::forward(cuda, problem, attention)?,
        Kernels::Hopper | Kernels::HopperFiveProducts => {
            hopper::Call { cuda, problem, attention, grad_output: None, emit: output.outputs }.forward()?;
        }
    }
    Ok(ForwardOutputs { output: output.finish(cuda)?, softmax_stats })
}

fn backward_with(
    kernels: Kernels,
    cuda: Cuda<'_>,
    problem: &Problem,
    inputs: BackwardInputs<'_>,
    emit: &Emit,
) -> Result<Gradients> {
    let device = cuda.device;
    let shapes = problem.gradient_shapes()?;
    let with_query = PendingResult::allocate(cuda, problem, kernels, &shapes[0], problem.query.dtype(), emit)?;
    let allocate = |shape: &Shape| problem.allocate_result(cuda, shape, problem.query.dtype());
    let others = shapes[1..].iter().map(allocate).collect::<Result<Vec<_>>>()?;
    let arrays: Vec<_> = [with_query.outputs.dense].into_iter().chain(others.iter().map(Array::from)).collect();
    let [grad_query, grad_key, grad_value] = problem.for_each_input(&arrays);

    let per_query = [problem.query_tokens(), problem.query_heads()];
    let delta = Tensor::empty(device, &per_query, DType::F32)?;
    let grad_sinks_per_query =
        if problem.sinks.is_some() { Some(problem.allocate_result(cuda, &per_query, DType::F32)?) } else { None };
    let broadcast_grad_bias = problem.zeroed_broadcast_grad_bias(device)?;

    let attention = &Attention {
        grad_output: problem.laid_out_like_output(inputs.grad_output.into()),
        delta: Array::from(&delta),
        grad_sinks_per_query: grad_sinks_per_query.as_ref().into(),
        grad_query: laid_out_like(&problem.query, *grad_query),
        grad_key: laid_out_like(&problem.key, *grad_key),
        grad_value: laid_out_like(&problem.value, *grad_value),
        grad_bias: problem.score_broadcast(broadcast_grad_bias.as_ref()),
        ..Attention::for_forward(cuda, problem, inputs.output.into(), inputs.softmax_stats)
    };
    let on_hopper =
        hopper::Call { cuda, problem, attention, grad_output: Some(inputs.grad_output), emit: with_query.outputs };
    match kernels {
        Kernels::Portable => {
            launch_delta(cuda, attention)?;
            portable::backward(cuda, problem, attention)?;
        }
        Kernels::Multistage => multistage::backward(cuda, problem, attention)?,
        Kernels::Hopper => on_hopper.backward_with_seven_products()?,
        Kernels::HopperFiveProducts => on_hopper.backward_with_five_products()?,
    }

    let bias = problem.reduce_grad_bias(device, broadcast_grad_bias)?;
    let sinks = match grad_sinks_per_query {
        Some(per_query) => Some(elementwise::sum_to(device, &per_query, &[problem.query_heads()], DType::F32)?),
        None => None,
    };
    Ok(Gradients { with_query: with_query.finish(cuda)?, others, bias, sinks })
}

/// Computes FlashAttention's D, for the kernels that do not.
fn launch_delta(cuda: Cuda<'_>, attention: &Attention) -> Result<()> {
    let threads = DELTA_LANES_PER_QUERY * attention.query_tokens * attention.query_layout.heads;
    cuda.launch(Launch::thread_per_item("attention_delta", "delta", threads), attention)
}
