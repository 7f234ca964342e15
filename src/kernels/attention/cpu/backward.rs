//! The backward pass, which recomputes each tile of probabilities from the saved softmax statistics.
//!
//! A task owns one key/value head of one sequence, with all its query heads, so no two tasks add to the same gradient.
//! The letters are FlashAttention's: S holds the scores, P the probabilities and O the output, and dX is the gradient
//! of X.

use std::ops::Range;

use super::scores::QueryBlock;
use super::{BLOCK_KV, BLOCK_Q, HeadLayouts, Sequence, blocks, max_seqlen_kv, qk_work, sequences};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::attention::Bias;
use crate::kernels::attention::{BackwardInputs, Gradients, Problem, SOFTMAX_STATS};
use crate::kernels::cpu::{
    F, GemmSize, MatrixA, SharedRows, Strided, dispatch, for_lanes, micro_gemm, scratch_length, split_scratch,
};
use crate::kernels::elementwise;
use crate::kernels::quantize::{Emit, quantize};
use crate::tensor::{DType, Shape, Tensor};

pub(in crate::kernels::attention) fn backward(
    cpu: Cpu<'_>,
    problem: &Problem,
    inputs: BackwardInputs<'_>,
    emit: &Emit,
) -> Result<Gradients> {
    let device = cpu.device;
    let sequences = sequences(problem)?;
    let layouts = HeadLayouts::new(cpu.isa, problem);
    let allocate = |shape: &Shape| Tensor::empty(device, shape, problem.query.dtype());
    let mut grad_qkv = problem.gradient_shapes()?.iter().map(allocate).collect::<Result<Vec<_>>>()?;
    let shared_grad_qkv = grad_qkv.iter_mut().map(SharedRows::new).collect::<Result<Vec<_>>>()?;
    let [grad_query, grad_key, grad_value] = problem.for_each_input(&shared_grad_qkv);
    let mut broadcast_grad_bias = problem.zeroed_broadcast_grad_bias(device)?;
    let mut grad_sinks_per_sequence = Tensor::zeros(device, &[sequences.len(), problem.query_heads()], DType::F32)?;
    let kernel = BackwardKernel {
        isa: cpu.isa,
        problem,
        layouts,
        output: inputs.output,
        grad_output: inputs.grad_output,
        softmax_stats: inputs.softmax_stats.host(),
        grad_query,
        grad_key,
        grad_value,
        broadcast_grad_bias: broadcast_grad_bias.as_mut().map(SharedRows::new).transpose()?,
    };

    let work = qk_work(problem, &sequences).saturating_mul(2);
    let scratch_lengths = Scratch::lengths(problem, &layouts, max_seqlen_kv(&sequences));
    let tasks = grad_sinks_per_sequence.host_mut::<f32>()?.chunks_mut(layouts.query_heads_per_kv_head()).enumerate();
    cpu.for_each_with_scratch(work, scratch_length(&scratch_lengths), tasks, |(task, grad_sinks), scratch| {
        let sequence = sequences[task / layouts.key.heads];
        let kv_head = task % layouts.key.heads;
        kernel.run_task(sequence, kv_head, grad_sinks, Scratch::new(scratch, scratch_lengths));
    })?;

    let bias = problem.reduce_grad_bias(device, broadcast_grad_bias)?;
    let sinks = match &problem.sinks {
        Some(sinks) => Some(elementwise::sum_to(device, &grad_sinks_per_sequence, sinks.shape(), DType::F32)?),
        None => None,
    };
    let with_query = quantize(device, &grad_qkv.remove(0), emit)?;
    Ok(Gradients { with_query, others: grad_qkv, bias, sinks })
}

/// The working memory of one task.
struct Scratch<'a> {
    /// All keys and values of the task's head, and their gradients.
    k: &'a mut [f32],
    v: &'a mut [f32],
    dk: &'a mut [f32],
    dv: &'a mut [f32],
    /// One block of queries, times the softmax scale. At the block's end it holds dQ on its way out.
    q: &'a mut [f32],
    q_t: &'a mut [f32],
    dq_t: &'a mut [f32],
    o_t: &'a mut [f32],
    /// dO of that block. At the block's start it holds O on its way to `o_t`.
    d_o: &'a mut [f32],
    do_t: &'a mut [f32],
    /// One tile of S, which becomes P in place.
    p: &'a mut [f32],
    /// One tile of dP, which becomes dS in place.
    ds: &'a mut [f32],
    /// Under a soft cap, that tile of S without its bias and masks. Otherwise it is empty.
    capped: &'a mut [f32],
}

impl<'a> Scratch<'a> {
    /// The floats in each field.
    fn lengths(problem: &Problem, layouts: &HeadLayouts, max_seqlen_kv: usize) -> [usize; 13] {
        let k = max_seqlen_kv * layouts.key.stride;
        let v = max_seqlen_kv * layouts.value.stride;
        let q = BLOCK_Q * layouts.key.stride;
        let o = BLOCK_Q * layouts.value.stride;
        let tile = BLOCK_KV * BLOCK_Q;
        let capped = if problem.soft_cap.is_some() { tile } else { 0 };
        [k, v, k, v, q, q, q, o, o, o, tile, tile, capped]
    }

    fn new(memory: &'a mut [f32], lengths: [usize; 13]) -> Self {
        let [k, v, dk, dv, q, q_t, dq_t, o_t, d_o, do_t, p, ds, capped] = split_scratch(memory, lengths);
        Self { k, v, dk, dv, q, q_t, dq_t, o_t, d_o, do_t, p, ds, capped }
    }
}

/// What all tasks share.
struct BackwardKernel<'a> {
    isa: Isa,
    problem: &'a Problem,
    layouts: HeadLayouts,
    output: &'a Tensor,
    grad_output: &'a Tensor,
    softmax_stats: &'a [[f32; SOFTMAX_STATS]],
    grad_query: &'a SharedRows<'a>,
    grad_key: &'a SharedRows<'a>,
    grad_value: &'a SharedRows<'a>,
    /// One f32 for each score.
    broadcast_grad_bias: Option<SharedRows<'a>>,
}

/// What the softmax's gradient needs to know of a block of queries, one query in each lane.
struct QueryStats {
    max: [f32; BLOCK_Q],
    inverse_sum: [f32; BLOCK_Q],
    /// FlashAttention's D: the dot product of O and dO, which equals the sum of P * dP over the keys.
    delta: [f32; BLOCK_Q],
}

impl BackwardKernel<'_> {
    /// `grad_sinks` has one element for each query head that reads `kv_head`.
    fn run_task(&self, sequence: Sequence, kv_head: usize, grad_sinks: &mut [f32], mut scratch: Scratch<'_>) {
        let Self { isa, problem, .. } = *self;
        let HeadLayouts { query, key, value, .. } = self.layouts;

        let seqlen_kv = sequence.keys.length;
        key.load(&problem.key.tensor, sequence.keys, kv_head, 0..seqlen_kv, &mut scratch.k[..seqlen_kv * key.stride]);
        value.load(
            &problem.value.tensor,
            sequence.keys,
            kv_head,
            0..seqlen_kv,
            &mut scratch.v[..seqlen_kv * value.stride],
        );
        scratch.dk[..seqlen_kv * key.stride].fill(0.0);
        scratch.dv[..seqlen_kv * value.stride].fill(0.0);

        let first_head = kv_head * grad_sinks.len();
        for (head, grad_sink) in (first_head..).zip(grad_sinks) {
            for positions in blocks(0..sequence.queries.length, BLOCK_Q) {
                let block = QueryBlock { isa, problem, sequence, head, positions: positions.clone() };
                self.load_query_block(&block, &mut scratch);
                let stats = self.query_stats(&block, scratch.o_t, scratch.do_t);
                if let Some(sink) = block.sink() {
                    // A sink's value is zero and so is its dP, which leaves dS = -P * D.
                    *grad_sink -= (0..positions.len())
                        .map(|lane| (sink - stats.max[lane]).exp() * stats.inverse_sum[lane] * stats.delta[lane])
                        .sum::<f32>();
                }

                scratch.dq_t.fill(0.0);
                for keys in blocks(block.visible_keys(), BLOCK_KV) {
                    self.accumulate_tile(&block, &keys, &stats, &mut scratch);
                }

                scratch.dq_t.iter_mut().for_each(|dq| *dq *= problem.softmax_scale);
                query.transpose_back(scratch.dq_t, scratch.q);
                // SAFETY: this query head of this sequence belongs to this task alone.
                unsafe { query.store(scratch.q, self.grad_query, sequence.queries, head, positions) };
            }
        }

        // SAFETY: this key/value head of this sequence belongs to this task alone.
        unsafe {
            key.store(scratch.dk, self.grad_key, sequence.keys, kv_head, 0..seqlen_kv);
            value.store(scratch.dv, self.grad_value, sequence.keys, kv_head, 0..seqlen_kv);
        }
    }

    /// Loads Q, O and dO of `block`.
    fn load_query_block(&self, block: &QueryBlock<'_>, scratch: &mut Scratch<'_>) {
        let HeadLayouts { query, output, .. } = self.layouts;
        let tokens = block.sequence.queries;
        let scale = self.problem.softmax_scale;

        query.load(&self.problem.query.tensor, tokens, block.head, block.positions.clone(), scratch.q);
        scratch.q.iter_mut().for_each(|q| *q *= scale);
        query.transpose(scratch.q, scratch.q_t);

        output.load(self.output, tokens, block.head, block.positions.clone(), scratch.d_o);
        output.transpose(scratch.d_o, scratch.o_t);

        output.load(self.grad_output, tokens, block.head, block.positions.clone(), scratch.d_o);
        output.transpose(scratch.d_o, scratch.do_t);
    }

    fn query_stats(&self, block: &QueryBlock<'_>, o_t: &[f32], do_t: &[f32]) -> QueryStats {
        let mut stats = QueryStats { max: [0.0; BLOCK_Q], inverse_sum: [0.0; BLOCK_Q], delta: [0.0; BLOCK_Q] };
        for (lane, position) in block.positions.clone().enumerate() {
            let token = block.sequence.queries.token(position);
            let [max, inverse_sum] = self.softmax_stats[token * self.layouts.query.heads + block.head];
            stats.max[lane] = max;
            stats.inverse_sum[lane] = inverse_sum;
        }
        // D is summed in the order in which `micro_gemm` sums dP. If one key has all the probability, they then cancel
        // exactly.
        dispatch!(self.isa, |s| for_lanes!(s, block.lanes(), |at| {
            let mut delta = F::all(s, 0.0);
            for (o, d_o) in o_t.chunks_exact(BLOCK_Q).zip(do_t.chunks_exact(BLOCK_Q)) {
                delta = at.load(o).mul_add(at.load(d_o), delta);
            }
            at.store(&mut stats.delta, delta);
        }));
        stats
    }

    /// Adds what one tile of scores contributes to dQ, dK and dV.
    fn accumulate_tile(
        &self,
        block: &QueryBlock<'_>,
        keys: &Range<usize>,
        stats: &QueryStats,
        scratch: &mut Scratch<'_>,
    ) {
        let Scratch { k, v, dk, dv, q, q_t, dq_t, d_o, do_t, p, ds, capped, .. } = scratch;
        let HeadLayouts { key, value, .. } = self.layouts;
        let arithmetic = self.isa.into();
        let query_count = block.positions.len();
        let k_offset = keys.start * key.stride;
        let v_offset = keys.start * value.stride;

        block.compute_capped_products(keys, k, key.stride, q_t, p);
        let capped_length = capped.len().min(keys.len() * BLOCK_Q);
        let capped = &mut capped[..capped_length];
        capped.copy_from_slice(&p[..capped_length]);
        block.apply_bias_and_masks(keys, p);
        // dPᵀ = V dOᵀ
        micro_gemm(
            arithmetic,
            GemmSize { m: keys.len(), n: block.lanes(), k: value.head_dim },
            MatrixA::k_major(&v[v_offset..], value.stride),
            Strided { values: do_t, stride: BLOCK_Q },
            Strided { values: ds, stride: BLOCK_Q },
            OutputMode::Overwrite,
        );
        softmax_backward(block, keys, stats, p, ds);
        // The bias is added after the cap, so its gradient does not pass through that.
        self.store_grad_bias(block, keys, ds);
        block.soft_cap_backward(capped, ds);

        // dV += Pᵀ dO
        micro_gemm(
            arithmetic,
            GemmSize { m: keys.len(), n: value.stride, k: query_count },
            MatrixA::k_major(p, BLOCK_Q),
            Strided { values: d_o, stride: value.stride },
            Strided { values: &mut dv[v_offset..], stride: value.stride },
            OutputMode::Accumulate,
        );
        // dK += dSᵀ Q
        micro_gemm(
            arithmetic,
            GemmSize { m: keys.len(), n: key.stride, k: query_count },
            MatrixA::k_major(ds, BLOCK_Q),
            Strided { values: q, stride: key.stride },
            Strided { values: &mut dk[k_offset..], stride: key.stride },
            OutputMode::Accumulate,
        );
        // dQᵀ += Kᵀ dSᵀ
        micro_gemm(
            arithmetic,
            GemmSize { m: key.head_dim, n: block.lanes(), k: keys.len() },
            MatrixA::m_major(&k[k_offset..], key.stride),
            Strided { values: ds, stride: BLOCK_Q },
            Strided { values: dq_t, stride: BLOCK_Q },
            OutputMode::Accumulate,
        );
    }

    fn store_grad_bias(&self, block: &QueryBlock<'_>, keys: &Range<usize>, ds: &[f32]) {
        let (Some(grad_bias), Some(Bias { scale: bias_scale, .. })) = (&self.broadcast_grad_bias, &self.problem.bias)
        else {
            return;
        };
        let [_, heads, seqlen_q, seqlen_kv] = self.problem.scores_shape();
        for (lane, position) in block.positions.clone().enumerate() {
            let offset = ((block.sequence.sample * heads + block.head) * seqlen_q + position) * seqlen_kv + keys.start;
            // SAFETY: this head of this sample belongs to this task alone.
            let row: &mut [f32] = bytemuck::cast_slice_mut(unsafe { grad_bias.elements_mut(offset, keys.len()) });
            for (gradient, ds) in row.iter_mut().zip(ds[lane..].iter().step_by(BLOCK_Q)) {
                *gradient = bias_scale * ds;
            }
        }
    }
}

/// In place, turns S into P after dropout, and that P's gradient into dS.
fn softmax_backward(
    block: &QueryBlock<'_>,
    keys: &Range<usize>,
    stats: &QueryStats,
    scores: &mut [f32],
    gradients: &mut [f32],
) {
    let scores = &mut scores[..keys.len() * BLOCK_Q];
    let gradients = &mut gradients[..keys.len() * BLOCK_Q];
    block.apply_dropout(keys, gradients);
    dispatch!(block.isa, |s| for_lanes!(s, block.lanes(), |at| {
        let max = at.load(&stats.max);
        let inverse_sum = at.load(&stats.inverse_sum);
        let delta = at.load(&stats.delta);
        for (scores, gradients) in scores.chunks_exact_mut(BLOCK_Q).zip(gradients.chunks_exact_mut(BLOCK_Q)) {
            let probability = (at.load(scores) - max).exp() * inverse_sum;
            at.store(scores, probability);
            at.store(gradients, probability * (at.load(gradients) - delta));
        }
    }));
    block.apply_dropout(keys, scores);
}
