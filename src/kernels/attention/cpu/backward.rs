//! Recomputes each tile's weights. A task owns one key head of one sequence, so no two add to the same gradient.

use std::ops::Range;

use super::scores::Queries;
use super::{Heads, KEYS, QUERIES, STATISTICS, Sequence, blocks, sequences, work};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::attention::{Gradients, Problem};
use crate::kernels::cpu::{F, Left, SharedRows, carve, carved, dispatch, for_lanes, multiply};
use crate::kernels::elementwise;
use crate::tensor::{DType, Tensor};

pub fn backward(cpu: Cpu<'_>, problem: &Problem, [output, statistics, gradient]: [&Tensor; 3]) -> Result<Gradients> {
    let device = cpu.device;
    let sequences = sequences(problem)?;
    let like = |tensor: &Tensor| Tensor::empty(device, tensor.shape(), tensor.dtype());
    let mut dq = like(&problem.query)?;
    let mut dk = like(&problem.key)?;
    let mut dv = like(&problem.value)?;
    let mut dbias =
        problem.bias.as_ref().map(|_| Tensor::zeros(device, &problem.scores_shape(), DType::F32)).transpose()?;
    let mut dsinks = Tensor::zeros(device, &[sequences.len(), problem.heads()], DType::F32)?;
    let [query, key, value] = [&problem.query, &problem.key, &problem.value].map(|tensor| Heads::of(cpu.isa, tensor));
    let pass = Pass {
        problem,
        query,
        key,
        value,
        output,
        gradient,
        statistics: statistics.host(),
        results: [SharedRows::new(&mut dq)?, SharedRows::new(&mut dk)?, SharedRows::new(&mut dv)?],
        dbias: dbias.as_mut().map(SharedRows::new).transpose()?,
    };
    let keys = sequences.iter().map(|sequence| sequence.keys.length).max().unwrap_or(0);
    let [k, v, q, o, tile] =
        [keys * key.stride, keys * value.stride, QUERIES * key.stride, QUERIES * value.stride, KEYS * QUERIES];
    let lengths = [k, v, k, v, q, q, q, o, o, o, tile, tile];
    let tasks = dsinks.host_mut::<f32>()?.chunks_mut(query.count / key.count).enumerate();
    cpu.for_each_with_scratch(
        work(problem, &sequences).saturating_mul(2),
        carved(&lengths),
        tasks,
        |(task, dsinks), scratch| {
            pass.run(sequences[task / key.count], task % key.count, dsinks, carve(scratch, lengths));
        },
    )?;
    let bias = problem
        .bias
        .as_ref()
        .zip(dbias)
        .map(|((bias, _), all)| elementwise::sum_to(device, &all, bias.shape(), bias.dtype()));
    let sinks = problem.sinks.as_ref().map(|sinks| elementwise::sum_to(device, &dsinks, sinks.shape(), DType::F32));
    Ok(Gradients { query: dq, key: dk, value: dv, bias: bias.transpose()?, sinks: sinks.transpose()? })
}

struct Pass<'a> {
    problem: &'a Problem,
    query: Heads,
    key: Heads,
    value: Heads,
    output: &'a Tensor,
    gradient: &'a Tensor,
    statistics: &'a [[f32; STATISTICS]],
    results: [SharedRows<'a>; 3],
    dbias: Option<SharedRows<'a>>,
}

/// What each query of a tile brings from the forward pass.
struct PerQuery {
    largest: [f32; QUERIES],
    inverse_sum: [f32; QUERIES],
    /// The output times its gradient, which is the weighted mean of the weights' gradients.
    mean: [f32; QUERIES],
}

impl Pass<'_> {
    fn run(&self, sequence: Sequence, group: usize, dsinks: &mut [f32], scratch: [&mut [f32]; 12]) {
        let [k_rows, v_rows, dk_rows, dv_rows, q_rows, q_lanes, dq_lanes, o_lanes, do_rows, do_lanes, weights, dscores] =
            scratch;
        let Self { problem, query, key, value, .. } = *self;
        let isa = query.isa;
        let all_keys = sequence.keys.length;
        let outputs = Heads { count: query.count, ..value };
        key.load(&problem.key, sequence.keys, group, 0..all_keys, &mut k_rows[..all_keys * key.stride]);
        value.load(&problem.value, sequence.keys, group, 0..all_keys, &mut v_rows[..all_keys * value.stride]);
        dk_rows[..all_keys * key.stride].fill(0.0);
        dv_rows[..all_keys * value.stride].fill(0.0);
        for (head, dsink) in (group * dsinks.len()..).zip(dsinks) {
            for positions in blocks(0..sequence.queries.length, QUERIES) {
                let queries = Queries { isa, problem, sequence, head, positions: positions.clone() };
                let count = positions.len();
                let lanes = queries.lanes();
                query.load(&problem.query, sequence.queries, head, positions.clone(), q_rows);
                q_rows.iter_mut().for_each(|value| *value *= problem.scale);
                query.to_lanes(q_rows, q_lanes);
                outputs.load(self.output, sequence.queries, head, positions.clone(), do_rows);
                outputs.to_lanes(do_rows, o_lanes);
                outputs.load(self.gradient, sequence.queries, head, positions.clone(), do_rows);
                outputs.to_lanes(do_rows, do_lanes);
                let per_query = self.per_query(&queries, o_lanes, do_lanes);
                if let Some(sink) = queries.sink() {
                    let PerQuery { largest, inverse_sum, mean } = &per_query;
                    *dsink -= (0..count)
                        .map(|lane| (sink - largest[lane]).exp() * inverse_sum[lane] * mean[lane])
                        .sum::<f32>();
                }
                dq_lanes.fill(0.0);
                for keys in blocks(queries.visible_keys(), KEYS) {
                    let k_first = keys.start * key.stride;
                    let v_first = keys.start * value.stride;
                    let size = keys.len();
                    queries.scores(&keys, (k_rows, key.stride), q_lanes, weights);
                    multiply(
                        isa.into(),
                        [size, lanes, value.channels],
                        Left::by_rows(&v_rows[v_first..], value.stride),
                        (do_lanes, QUERIES),
                        (dscores, QUERIES),
                        false,
                    );
                    self.differentiate(&queries, &keys, &per_query, weights, dscores);
                    multiply(
                        isa.into(),
                        [size, value.stride, count],
                        Left::by_rows(weights, QUERIES),
                        (do_rows, value.stride),
                        (&mut dv_rows[v_first..], value.stride),
                        true,
                    );
                    multiply(
                        isa.into(),
                        [size, key.stride, count],
                        Left::by_rows(dscores, QUERIES),
                        (q_rows, key.stride),
                        (&mut dk_rows[k_first..], key.stride),
                        true,
                    );
                    multiply(
                        isa.into(),
                        [key.channels, lanes, size],
                        Left::transposed(&k_rows[k_first..], key.stride),
                        (dscores, QUERIES),
                        (dq_lanes, QUERIES),
                        true,
                    );
                    self.record_bias_gradient(&queries, &keys, dscores);
                }
                dq_lanes.iter_mut().for_each(|value| *value *= problem.scale);
                query.to_rows(dq_lanes, q_rows);
                // SAFETY: this head of this sequence belongs to this task alone.
                unsafe { query.store(q_rows, &self.results[0], sequence.queries, head, positions) };
            }
        }
        // SAFETY: so does this group.
        unsafe {
            key.store(dk_rows, &self.results[1], sequence.keys, group, 0..all_keys);
            value.store(dv_rows, &self.results[2], sequence.keys, group, 0..all_keys);
        }
    }

    fn per_query(&self, queries: &Queries<'_>, output_lanes: &[f32], gradient_lanes: &[f32]) -> PerQuery {
        let mut all = PerQuery { largest: [0.0; QUERIES], inverse_sum: [0.0; QUERIES], mean: [0.0; QUERIES] };
        for (lane, position) in queries.positions.clone().enumerate() {
            let token = queries.sequence.queries.token(position);
            [all.largest[lane], all.inverse_sum[lane]] = self.statistics[token * self.query.count + queries.head];
        }
        // Summed in the order of `multiply`, so that a key with all the weight cancels against it exactly.
        dispatch!(queries.isa, |s| for_lanes!(s, queries.lanes(), |at| {
            let mut sum = F::all(s, 0.0);
            for (output, gradient) in output_lanes.chunks_exact(QUERIES).zip(gradient_lanes.chunks_exact(QUERIES)) {
                sum = at.load(output).mul_add(at.load(gradient), sum);
            }
            at.store(&mut all.mean, sum);
        }));
        all
    }

    /// Turns scores into the weights that met the values, and those weights' gradients into the scores'.
    fn differentiate(
        &self,
        queries: &Queries<'_>,
        keys: &Range<usize>,
        per_query: &PerQuery,
        scores: &mut [f32],
        gradients: &mut [f32],
    ) {
        let scores = &mut scores[..keys.len() * QUERIES];
        let gradients = &mut gradients[..keys.len() * QUERIES];
        queries.drop_out(keys, gradients);
        dispatch!(queries.isa, |s| for_lanes!(s, queries.lanes(), |at| {
            let largest = at.load(&per_query.largest);
            let inverse_sum = at.load(&per_query.inverse_sum);
            let mean = at.load(&per_query.mean);
            for (scores, gradients) in scores.chunks_exact_mut(QUERIES).zip(gradients.chunks_exact_mut(QUERIES)) {
                let weight = (at.load(scores) - largest).exp() * inverse_sum;
                at.store(scores, weight);
                at.store(gradients, weight * (at.load(gradients) - mean));
            }
        }));
        queries.drop_out(keys, scores);
    }

    fn record_bias_gradient(&self, queries: &Queries<'_>, keys: &Range<usize>, dscores: &[f32]) {
        let (Some(dbias), Some((_, factor))) = (&self.dbias, &self.problem.bias) else { return };
        let [_, heads, all_queries, all_keys] = self.problem.scores_shape();
        for (lane, position) in queries.positions.clone().enumerate() {
            let first =
                ((queries.sequence.sample * heads + queries.head) * all_queries + position) * all_keys + keys.start;
            // SAFETY: this head of this sample belongs to this task alone.
            let row: &mut [f32] = bytemuck::cast_slice_mut(unsafe { dbias.run(first, keys.len()) });
            row.iter_mut()
                .zip(dscores[lane..].iter().step_by(QUERIES))
                .for_each(|(to, gradient)| *to = factor * gradient);
        }
    }
}
