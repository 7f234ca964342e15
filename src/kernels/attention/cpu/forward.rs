//! The forward pass, with an online softmax: each tile of scores rescales what the earlier tiles summed.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::products::{Products, TileA};
use super::scores::QueryBlock;
use super::{BLOCK_KV, BLOCK_Q, HeadLayouts, Sequence, blocks, max_seqlen_kv, qk_work, sequences};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::attention::{ForwardOutputs, Problem, SOFTMAX_STATS};
use crate::kernels::cpu::{F, GemmSize, SharedRows, Strided, dispatch, for_lanes, scratch_length, split_scratch};
use crate::kernels::quantize::codec::Codec;
use crate::kernels::quantize::{Emit, quantize};
use crate::tensor::{DType, Tensor};

/// A task widens all keys and values of its head, so it takes enough queries to pay for that.
const QUERIES_PER_TASK: usize = 8 * BLOCK_Q;

pub(in crate::kernels::attention) fn forward(cpu: Cpu<'_>, problem: &Problem, emit: &Emit) -> Result<ForwardOutputs> {
    let sequences = sequences(problem)?;
    let heads = problem.query_heads();
    let mut output = Tensor::empty(cpu.device, &problem.output_shape()?, problem.query.dtype())?;
    let mut softmax_stats = Tensor::empty(cpu.device, &[output.shape().rows(), heads, SOFTMAX_STATS], DType::F32)?;
    let kernel = ForwardKernel {
        isa: cpu.isa,
        problem,
        layouts: HeadLayouts::new(cpu.isa, problem),
        output: SharedRows::new(&mut output)?,
        softmax_stats: SharedRows::new(&mut softmax_stats)?,
    };

    let scratch_lengths = Scratch::lengths(&kernel, max_seqlen_kv(&sequences));
    let tasks = sequences.iter().flat_map(|&sequence| {
        (0..heads).flat_map(move |head| {
            blocks(0..sequence.queries.length, QUERIES_PER_TASK).map(move |queries| Task { sequence, head, queries })
        })
    });
    cpu.for_each_with_scratch(
        qk_work(problem, &sequences),
        scratch_length(&scratch_lengths),
        tasks,
        |task, scratch| {
            kernel.run_task(task, Scratch::new(scratch, scratch_lengths));
        },
    )?;
    Ok(ForwardOutputs { output: quantize(cpu.device, &output, emit)?, softmax_stats })
}

/// Some queries of one head of one sequence.
struct Task {
    sequence: Sequence,
    head: usize,
    queries: Range<usize>,
}

/// The working memory of one task.
struct Scratch<'a> {
    /// All keys and all values of the task's head.
    k: &'a mut [f32],
    v: &'a mut [f32],
    /// A block of queries before it is transposed, or of outputs after they are transposed back.
    staging: &'a mut [f32],
    q_t: &'a mut [f32],
    o_t: &'a mut [f32],
    /// One tile of scores, which the softmax turns into probabilities in place.
    scores: &'a mut [f32],
    for_products: &'a mut [f32],
}

impl<'a> Scratch<'a> {
    /// The floats in each field.
    fn lengths(kernel: &ForwardKernel<'_>, max_seqlen_kv: usize) -> [usize; 7] {
        let layouts = &kernel.layouts;
        let k = max_seqlen_kv * layouts.key.stride;
        let v = max_seqlen_kv * layouts.value.stride;
        let q_t = BLOCK_Q * layouts.key.stride;
        let o_t = BLOCK_Q * layouts.value.stride;
        let staging = q_t.max(o_t);
        [k, v, staging, q_t, o_t, BLOCK_KV * BLOCK_Q, Products::scratch_length(kernel.isa, kernel.problem, layouts)]
    }

    fn new(memory: &'a mut [f32], lengths: [usize; 7]) -> Self {
        let [k, v, staging, q_t, o_t, scores, for_products] = split_scratch(memory, lengths);
        Self { k, v, staging, q_t, o_t, scores, for_products }
    }
}

/// What all tasks share.
struct ForwardKernel<'a> {
    isa: Isa,
    problem: &'a Problem,
    layouts: HeadLayouts,
    output: SharedRows<'a>,
    softmax_stats: SharedRows<'a>,
}

impl ForwardKernel<'_> {
    fn run_task(&self, task: Task, scratch: Scratch<'_>) {
        let Task { sequence, head, queries } = task;
        let Scratch { k, v, staging, q_t, o_t, scores, for_products } = scratch;
        let Self { isa, problem, .. } = *self;
        let HeadLayouts { query, key, value, output } = self.layouts;

        let mut products = Products::new(isa, problem, for_products);

        let kv_head = head / self.layouts.query_heads_per_kv_head();
        let seqlen_kv = sequence.keys.length;
        key.load(&problem.key.tensor, sequence.keys, kv_head, 0..seqlen_kv, &mut k[..seqlen_kv * key.stride]);
        value.load(&problem.value.tensor, sequence.keys, kv_head, 0..seqlen_kv, &mut v[..seqlen_kv * value.stride]);

        for positions in blocks(queries, BLOCK_Q) {
            let block = QueryBlock { isa, problem, sequence, head, positions: positions.clone() };
            query.load(&problem.query.tensor, sequence.queries, head, positions.clone(), staging);
            staging.iter_mut().for_each(|q| *q *= products.query_scale);
            query.transpose(staging, q_t);

            o_t.fill(0.0);
            let mut softmax = OnlineSoftmax::new(isa, block.lanes(), block.sink());
            for keys in block.key_tiles() {
                block.compute_capped_products(
                    &mut products,
                    &keys,
                    Strided { values: k, stride: key.stride },
                    q_t,
                    scores,
                );
                block.apply_bias_and_masks(&keys, scores);
                softmax.update(&mut scores[..keys.len() * BLOCK_Q], o_t);
                if problem.has_fp8_probabilities {
                    softmax.round_to_e4m3(&mut scores[..keys.len() * BLOCK_Q]);
                }
                block.apply_dropout(&keys, scores);
                // Oᵀ += Vᵀ Pᵀ
                products.multiply(
                    GemmSize { m: value.head_dim, n: block.lanes(), k: keys.len() },
                    TileA::MMajor(Strided { values: &v[keys.start * value.stride..], stride: value.stride }),
                    Strided { values: scores, stride: BLOCK_Q },
                    Strided { values: o_t, stride: BLOCK_Q },
                    OutputMode::Accumulate,
                );
            }
            let inverse_sum = softmax.normalize(o_t);

            output.transpose_back(o_t, staging);
            // SAFETY: these positions of this head belong to this task alone.
            unsafe { output.store(staging, &self.output, sequence.queries, head, positions.clone()) };
            for (lane, position) in positions.enumerate() {
                let offset = (sequence.queries.token(position) * query.heads + head) * SOFTMAX_STATS;
                // SAFETY: this position of this head belongs to this task alone.
                let bytes = unsafe { self.softmax_stats.elements_mut(offset, SOFTMAX_STATS) };
                bytes.copy_from_slice(bytemuck::bytes_of(&[softmax.max[lane], inverse_sum[lane]]));
            }
        }
    }
}

/// The running statistics of a block of queries, one query in each lane.
struct OnlineSoftmax {
    isa: Isa,
    lanes: usize,
    /// The largest score so far. It starts finite, so that a masked score minus it is minus infinity and not NaN.
    max: [f32; BLOCK_Q],
    /// The sum of `exp(score - max)` so far.
    sum: [f32; BLOCK_Q],
}

impl OnlineSoftmax {
    /// Starts as if the sink, if there is one, were the first key.
    fn new(isa: Isa, lanes: usize, sink: Option<f32>) -> Self {
        match sink {
            Some(sink) if sink != f32::NEG_INFINITY => Self { isa, lanes, max: [sink; BLOCK_Q], sum: [1.0; BLOCK_Q] },
            _ => Self { isa, lanes, max: [f32::MIN; BLOCK_Q], sum: [0.0; BLOCK_Q] },
        }
    }

    /// Turns a tile of `scores` into unnormalized probabilities, and rescales `o_t` to the new maximum.
    fn update(&mut self, scores: &mut [f32], o_t: &mut [f32]) {
        dispatch!(self.isa, |s| for_lanes!(s, self.lanes, |at| {
            let old_max = at.load(&self.max);
            let mut max = old_max;
            for row in scores.chunks_exact(BLOCK_Q) {
                max = max.max(at.load(row));
            }
            let mut tile_sum = F::all(s, 0.0);
            for row in scores.chunks_exact_mut(BLOCK_Q) {
                let probability = (at.load(row) - max).exp();
                at.store(row, probability);
                tile_sum += probability;
            }
            let correction = (old_max - max).exp();
            for row in o_t.chunks_exact_mut(BLOCK_Q) {
                at.store(row, at.load(row) * correction);
            }
            at.store(&mut self.max, max);
            let sum = at.load(&self.sum).mul_add(correction, tile_sum);
            at.store(&mut self.sum, sum);
        }));
    }

    /// Rounds the `probabilities` from [`Self::update`], with the scale that makes them `exp(score)` times a power
    /// of two.
    fn round_to_e4m3(&self, probabilities: &mut [f32]) {
        // From here on an f32 has no fraction.
        const WHOLE: f32 = (1 << 22) as f32;
        let scales = self.max.map(|max| {
            let exponent = (max * LOG2_E).clamp(-WHOLE, WHOLE);
            (8.0 + (exponent - exponent.ceil())).exp2()
        });
        let codec = Codec::of(DType::E4M3);
        dispatch!(self.isa, |s| for_lanes!(s, self.lanes, |at| {
            let scale = at.load(&scales);
            let inverse_scale = F::all(s, 1.0) / scale;
            for row in probabilities.chunks_exact_mut(BLOCK_Q) {
                at.store(row, codec.decode(codec.encode(at.load(row), scale)) * inverse_scale);
            }
        }));
    }

    /// Divides `o_t` by the sums and returns their inverses, with zero for a query that saw no key.
    fn normalize(&self, o_t: &mut [f32]) -> [f32; BLOCK_Q] {
        let mut inverse_sums = [0.0; BLOCK_Q];
        dispatch!(self.isa, |s| for_lanes!(s, self.lanes, |at| {
            let sum = at.load(&self.sum);
            let inverse_sum = sum.eq(0.0).select(0.0, F::all(s, 1.0) / sum);
            at.store(&mut inverse_sums, inverse_sum);
            for row in o_t.chunks_exact_mut(BLOCK_Q) {
                at.store(row, at.load(row) * inverse_sum);
            }
        }));
        inverse_sums
    }
}
