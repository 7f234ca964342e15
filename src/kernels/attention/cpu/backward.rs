//! The backward pass, which recomputes each tile of probabilities from the saved softmax statistics.
//!
//! A task takes one key/value head of one sequence, with all its query heads, so no two tasks add to the same gradient.
//! With few such heads, each is split among several tasks by its queries, and their parts of dK and dV are summed.
//!
//! The letters are FlashAttention's: S holds the scores, P the probabilities and O the output, and dX is the gradient
//! of X.

use std::ops::Range;

use super::products::{Products, TileA};
use super::relay::Relay;
use super::scores::QueryBlock;
use super::{BLOCK_KV, BLOCK_Q, HeadLayouts, Sequence, blocks, max_seqlen_kv, qk_work, sequences};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::attention::Bias;
use crate::kernels::attention::{BackwardInputs, Gradients, Problem, SOFTMAX_STATS};
use crate::kernels::cpu::{GemmSize, SharedRows, Strided, add_to, dispatch, for_lanes, scratch_length, split_scratch};
use crate::kernels::elementwise;
use crate::kernels::quantize::{Emit, quantize};
use crate::tensor::{DType, Shape, Tensor};

/// Heads are split into at most this many tasks. Following the thread count would change the order of the sums.
const TASKS_FROM_SPLITTING: usize = 16;
/// A task widens all keys and values of its head, so it takes enough blocks of queries to pay for that.
const MIN_BLOCKS_PER_SPLIT: usize = 8;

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
    let splits = split_count(&sequences, &layouts);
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
    let scratch_lengths = Scratch::lengths(&kernel, max_seqlen_kv(&sequences));
    let kv_heads = sequences.len() * layouts.key.heads;
    let mut sink_parts = Tensor::zeros(device, &[splits * sequences.len(), problem.query_heads()], DType::F32)?;

    // The tasks of a split head hand the sum of their dK and dV on, each to the next. The queue starts them in that
    // order, so whoever is waited for is running already.
    let kv_length = max_seqlen_kv(&sequences) * (layouts.key.stride + layouts.value.stride);
    let mut kv_sums = Tensor::empty(device, &[if splits > 1 { kv_heads } else { 0 }, kv_length], DType::F32)?;
    let mut relays = Relay::chains(kv_sums.host_mut::<f32>()?.chunks_mut(kv_length.max(1)), splits).into_iter();
    let tasks = sink_parts.host_mut()?.chunks_mut(layouts.query_heads_per_kv_head()).enumerate();
    let tasks = tasks.map(move |(index, grad_sinks)| Task {
        sequence: sequences[index % kv_heads / layouts.key.heads],
        kv_head: index % layouts.key.heads,
        split: index / kv_heads,
        splits,
        grad_sinks,
        kv_sum: relays.next(),
    });
    cpu.for_each_with_scratch(work, scratch_length(&scratch_lengths), tasks, |task, scratch| {
        kernel.run_task(task, Scratch::new(&kernel, scratch, scratch_lengths));
    })?;

    let bias = problem.reduce_grad_bias(device, broadcast_grad_bias)?;
    let sinks = match &problem.sinks {
        Some(sinks) => Some(elementwise::sum_to(device, &sink_parts, sinks.shape(), DType::F32)?),
        None => None,
    };
    let with_query = quantize(device, &grad_qkv.remove(0), emit)?;
    Ok(Gradients { with_query, others: grad_qkv, bias, sinks })
}

/// How many tasks share each key/value head.
fn split_count(sequences: &[Sequence], layouts: &HeadLayouts) -> usize {
    let kv_heads = sequences.len() * layouts.key.heads;
    let longest = sequences.iter().map(|sequence| sequence.queries.length).max().unwrap_or(0);
    if kv_heads == 0 || max_seqlen_kv(sequences) == 0 {
        return 1;
    }
    let query_blocks = layouts.query_heads_per_kv_head() * longest.div_ceil(BLOCK_Q);
    (TASKS_FROM_SPLITTING / kv_heads).min(query_blocks / MIN_BLOCKS_PER_SPLIT).max(1)
}

/// One of the `splits` shares of the queries that read `kv_head`.
struct Task<'a> {
    sequence: Sequence,
    kv_head: usize,
    split: usize,
    splits: usize,
    /// One element for each query head that reads `kv_head`.
    grad_sinks: &'a mut [f32],
    /// The sum of the earlier splits' dK and dV, if there are several splits.
    kv_sum: Option<Relay<&'a mut [f32]>>,
}

/// The working memory of one task.
struct Scratch<'a> {
    /// All keys and values of the task's head.
    k: &'a mut [f32],
    v: &'a mut [f32],
    /// dK, and straight after it dV.
    dkv: &'a mut [f32],
    /// One block of queries, times [`Products::query_scale`]. At the block's end it holds dQ on its way out.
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
    products: Products<'a>,
}

impl<'a> Scratch<'a> {
    /// The floats in each field.
    fn lengths(kernel: &BackwardKernel<'_>, max_seqlen_kv: usize) -> [usize; 13] {
        let BackwardKernel { isa, problem, ref layouts, .. } = *kernel;
        let k = max_seqlen_kv * layouts.key.stride;
        let v = max_seqlen_kv * layouts.value.stride;
        let q = BLOCK_Q * layouts.key.stride;
        let o = BLOCK_Q * layouts.value.stride;
        let tile = BLOCK_KV * BLOCK_Q;
        let capped = if problem.soft_cap.is_some() { tile } else { 0 };
        [k, v, k + v, q, q, q, o, o, o, tile, tile, capped, Products::scratch_length(isa, problem, layouts)]
    }

    fn new(kernel: &BackwardKernel<'_>, memory: &'a mut [f32], lengths: [usize; 13]) -> Self {
        let [k, v, dkv, q, q_t, dq_t, o_t, d_o, do_t, p, ds, capped, for_products] = split_scratch(memory, lengths);
        let products = Products::new(kernel.isa, kernel.problem, for_products);
        Self { k, v, dkv, q, q_t, dq_t, o_t, d_o, do_t, p, ds, capped, products }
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
    fn run_task(&self, task: Task<'_>, mut scratch: Scratch<'_>) {
        let Self { isa, problem, .. } = *self;
        let HeadLayouts { query, key, value, .. } = self.layouts;
        let Task { sequence, kv_head, split, splits, grad_sinks, kv_sum } = task;

        let all_keys = 0..sequence.keys.length;
        let k = &mut scratch.k[..all_keys.len() * key.stride];
        let v = &mut scratch.v[..all_keys.len() * value.stride];
        key.load(&problem.key.tensor, sequence.keys, kv_head, all_keys.clone(), k);
        value.load(&problem.value.tensor, sequence.keys, kv_head, all_keys.clone(), v);
        let dk_length = k.len();
        let dkv_length = k.len() + v.len();
        scratch.dkv[..dkv_length].fill(0.0);

        // The splits take the blocks in turn, since under a causal mask the later ones are more work.
        let first_head = kv_head * grad_sinks.len();
        let heads = first_head..first_head + grad_sinks.len();
        let query_blocks = heads.flat_map(|head| {
            blocks(0..sequence.queries.length, BLOCK_Q).map(move |positions| QueryBlock {
                isa,
                problem,
                sequence,
                head,
                positions,
            })
        });
        for block in query_blocks.skip(split).step_by(splits) {
            self.load_query_block(&block, &mut scratch);
            let stats = self.query_stats(&block, &mut scratch);
            if let Some(sink) = block.sink() {
                // A sink's value is zero and so is its dP, which leaves dS = -P * D.
                grad_sinks[block.head - first_head] -= (0..block.positions.len())
                    .map(|lane| (sink - stats.max[lane]).exp() * stats.inverse_sum[lane] * stats.delta[lane])
                    .sum::<f32>();
            }

            scratch.dq_t.fill(0.0);
            for keys in blocks(block.visible_keys(), BLOCK_KV) {
                self.accumulate_tile(&block, &keys, &stats, &mut scratch);
            }

            scratch.dq_t.iter_mut().for_each(|dq| *dq *= problem.softmax_scale);
            query.transpose_back(scratch.dq_t, scratch.q);
            // SAFETY: these queries of this head belong to this task alone.
            unsafe { query.store(scratch.q, self.grad_query, sequence.queries, block.head, block.positions) };
        }

        let dkv = &mut scratch.dkv[..dkv_length];
        scratch.products.finish_scaling(&mut dkv[..dk_length], key.stride, key.stride);
        if let Some(relay) = kv_sum {
            relay.take_turn(|sum| {
                if split > 0 {
                    add_to(isa, dkv, sum);
                }
                sum[..dkv_length].copy_from_slice(dkv);
            });
        }
        if split + 1 == splits {
            let (dk, dv) = dkv.split_at(dk_length);
            // SAFETY: only the last split of this head of this sequence stores it.
            unsafe {
                key.store(dk, self.grad_key, sequence.keys, kv_head, all_keys.clone());
                value.store(dv, self.grad_value, sequence.keys, kv_head, all_keys);
            }
        }
    }

    /// Loads Q, O and dO of `block`.
    fn load_query_block(&self, block: &QueryBlock<'_>, scratch: &mut Scratch<'_>) {
        let HeadLayouts { query, output, .. } = self.layouts;
        let tokens = block.sequence.queries;
        let scale = scratch.products.query_scale;

        query.load(&self.problem.query.tensor, tokens, block.head, block.positions.clone(), scratch.q);
        scratch.q.iter_mut().for_each(|q| *q *= scale);
        query.transpose(scratch.q, scratch.q_t);

        output.load(self.output, tokens, block.head, block.positions.clone(), scratch.d_o);
        output.transpose(scratch.d_o, scratch.o_t);

        output.load(self.grad_output, tokens, block.head, block.positions.clone(), scratch.d_o);
        output.transpose(scratch.d_o, scratch.do_t);
    }

    fn query_stats(&self, block: &QueryBlock<'_>, scratch: &mut Scratch<'_>) -> QueryStats {
        let mut stats = QueryStats { max: [0.0; BLOCK_Q], inverse_sum: [0.0; BLOCK_Q], delta: [0.0; BLOCK_Q] };
        for (lane, position) in block.positions.clone().enumerate() {
            let token = block.sequence.queries.token(position);
            let [max, inverse_sum] = self.softmax_stats[token * self.layouts.query.heads + block.head];
            stats.max[lane] = max;
            stats.inverse_sum[lane] = inverse_sum;
        }
        // D is summed in the same order as dP. If one key has all the probability, they then cancel exactly.
        stats.delta = scratch.products.column_dots(self.layouts.value.head_dim, scratch.o_t, scratch.do_t);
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
        let Scratch { k, v, dkv, q, q_t, dq_t, d_o, do_t, p, ds, capped, products, .. } = scratch;
        let HeadLayouts { key, value, .. } = self.layouts;
        let (dk, dv) = dkv.split_at_mut(block.sequence.keys.length * key.stride);
        let query_count = block.positions.len();
        let k_offset = keys.start * key.stride;
        let v_offset = keys.start * value.stride;

        block.compute_capped_products(products, keys, Strided { values: k, stride: key.stride }, q_t, p);
        let capped_length = capped.len().min(keys.len() * BLOCK_Q);
        let capped = &mut capped[..capped_length];
        capped.copy_from_slice(&p[..capped_length]);
        block.apply_bias_and_masks(keys, p);
        // dPᵀ = V dOᵀ
        products.multiply(
            GemmSize { m: keys.len(), n: block.lanes(), k: value.head_dim },
            TileA::KMajor(Strided { values: &v[v_offset..], stride: value.stride }),
            Strided { values: do_t, stride: BLOCK_Q },
            Strided { values: ds, stride: BLOCK_Q },
            OutputMode::Overwrite,
        );
        softmax_backward(block, keys, stats, p, ds);
        // The bias is added after the cap, so its gradient does not pass through that.
        self.store_grad_bias(block, keys, ds);
        block.soft_cap_backward(capped, ds);

        // dV += Pᵀ dO
        products.multiply(
            GemmSize { m: keys.len(), n: value.stride, k: query_count },
            TileA::KMajor(Strided { values: p, stride: BLOCK_Q }),
            Strided { values: d_o, stride: value.stride },
            Strided { values: &mut dv[v_offset..], stride: value.stride },
            OutputMode::Accumulate,
        );
        // dK += dSᵀ Q
        products.multiply(
            GemmSize { m: keys.len(), n: key.stride, k: query_count },
            TileA::KMajor(Strided { values: ds, stride: BLOCK_Q }),
            Strided { values: q, stride: key.stride },
            Strided { values: &mut dk[k_offset..], stride: key.stride },
            OutputMode::Accumulate,
        );
        // dQᵀ += Kᵀ dSᵀ
        products.multiply(
            GemmSize { m: key.head_dim, n: block.lanes(), k: keys.len() },
            TileA::MMajor(Strided { values: &k[k_offset..], stride: key.stride }),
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
            // SAFETY: these queries of this head belong to this task alone.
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
