//! Soft-capped attention, and heads whose keys and values differ in size. The parity cases hold both against PyTorch.

use ottava::modules::{DotProductAttentionBuilder, Softmax, Window};

use crate::common::*;
use crate::context_parallel::on_mesh;
use crate::finite_differences::assert_matches_finite_differences;

/// Causal attention of two query heads to one key/value head, on one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub tokens: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub soft_cap: Option<f32>,
    pub dtype: DType,
}

impl Case {
    /// Latent attention, Gemma's heads, and odd sizes each way round, with and without a cap.
    pub fn of_every_size(tokens: usize, dtype: DType) -> [Self; 4] {
        [(192, 128, None), (256, 256, Some(1.5)), (7, 3, Some(0.5)), (5, 19, None)]
            .map(|(key_size, value_size, soft_cap)| Self { tokens, key_size, value_size, soft_cap, dtype })
    }

    pub fn builder(self) -> DotProductAttentionBuilder {
        let builder = DotProductAttention::builder(2, self.key_size).gqa_groups(1);
        self.soft_cap.into_iter().fold(builder, DotProductAttentionBuilder::soft_cap)
    }

    /// Query, key, value and the output's gradient.
    pub fn inputs(self, device: &Device) -> [Tensor; 4] {
        let Self { tokens, key_size, value_size, dtype, .. } = self;
        let operand = |shape: &[usize], seed| {
            ops::cast(&scaled(&random(&cpu(), shape, seed), 2.0), dtype).unwrap().to_device(device).unwrap()
        };
        [
            operand(&[tokens, 1, 2, key_size], 0),
            operand(&[tokens, 1, 1, key_size], 1),
            operand(&[tokens, 1, 1, value_size], 2),
            operand(&[tokens, 1, 2 * value_size], 3),
        ]
    }

    /// The output, and the gradients of query, key and value.
    pub fn run(self, device: &Device) -> Result<Vec<Tensor>> {
        both_passes(self.builder(), &self.inputs(device), &AttentionInputs::default())
    }

    /// The output through a KV cache: a prompt, a second one, and then three tokens one by one.
    pub fn run_with_cache(self, device: &Device) -> Result<Tensor> {
        let module = self.builder().build(Scope::new(device, 0))?;
        let cx = Context::inference(device, None)?;
        let inputs = self.inputs(device);
        let mut cache = KvCache::new(self.tokens)?;
        cache.add(0)?;
        let mut outputs = Vec::new();
        let mut start = 0;
        for count in [self.tokens - 5, 2, 1, 1, 1] {
            let packed = |input: &Tensor| {
                ops::narrow(input, 0, start..start + count)?.reshape(&[&[count], &input.shape()[2..]].concat())
            };
            let qkv = [&packed(&inputs[0])?, &packed(&inputs[1])?, &packed(&inputs[2])?];
            outputs.push(cache.extend(&cx, &[(0, count)], |cx, inputs| module.forward(cx, qkv, inputs))?.0);
            start += count;
        }
        ops::concatenate(&outputs, 0)?.reshape(inputs[3].shape())
    }

    /// The output of an f32 case, from the definition in f64.
    fn exact_output(self, device: &Device) -> Tensor {
        let Self { tokens, key_size, value_size, .. } = self;
        let [queries, keys, rows, _] = self.inputs(device).each_ref().map(values);
        let mut output = Vec::new();
        for (index, query) in queries.chunks(key_size).enumerate() {
            let weight_of = |key: &[f32]| {
                let product: f64 = query.iter().zip(key).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum();
                let score = product / (key_size as f64).sqrt();
                self.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp()
            };
            let weights: Vec<_> = keys.chunks(key_size).take(index / 2 + 1).map(weight_of).collect();
            for channel in 0..value_size {
                let terms = weights.iter().zip(rows.chunks(value_size));
                let sum: f64 = terms.map(|(weight, row)| weight * f64::from(row[channel])).sum();
                output.push((sum / weights.iter().sum::<f64>()) as f32);
            }
        }
        tensor(device, &[tokens, 1, 2 * value_size], &output)
    }
}

/// The output, and the gradients of query, key, value and any bias.
pub fn both_passes(
    builder: DotProductAttentionBuilder,
    [query, key, value, grad_output]: &[Tensor; 4],
    inputs: &AttentionInputs,
) -> Result<Vec<Tensor>> {
    let module = builder.build(Scope::new(query.device(), 0))?;
    Autocast::new(query.device(), None)?.step(&module, |cx| {
        let (output, saved) = module.forward(cx, [query, key, value], inputs)?;
        let found = module.backward(cx, saved, grad_output)?;
        Ok([output, found.query, found.key, found.value].into_iter().chain(found.bias).collect())
    })
}

/// Caps from the smallest float to the largest.
pub fn extreme_caps() -> [Case; 5] {
    [f32::from_bits(1), 1e-3, 50.0, 1e8, f32::MAX].map(|cap| Case {
        tokens: 9,
        key_size: 8,
        value_size: 8,
        soft_cap: Some(cap),
        dtype: DType::F32,
    })
}

#[test]
fn every_size_and_cap_follows_the_definition_on_every_instruction_set() {
    for case in Case::of_every_size(101, DType::F32).into_iter().chain(extreme_caps()) {
        let results: Vec<_> = every_cpu().map(|device| case.run(&device).unwrap()).collect();
        let exact = case.exact_output(&cpu());
        for found in &results {
            assert_close(&found[0], &exact, 2e-6);
            assert_all_close(found, &results[0], 2e-5, case);
        }
    }
}

#[test]
fn a_cache_gives_the_output_of_the_whole_sequence() {
    for device in every_cpu() {
        for case in Case::of_every_size(40, DType::F32) {
            assert_close(&case.run_with_cache(&device).unwrap(), &case.exact_output(&device), 2e-6);
        }
    }
}

#[test]
fn gradients_match_finite_differences_with_every_other_option() {
    let device = cpu();
    for case in Case::of_every_size(6, DType::F32) {
        let window = Window { behind: Some(3), ahead: None };
        let builder = case.builder().alibi(true).softmax(Softmax::OffByOne).window(window).attention_dropout(0.2);
        let [query, key, value, grad_output] = case.inputs(&device);
        let grad_output = scaled(&grad_output, l2_norm(&grad_output).recip() as f32);
        let run = |[query, key, value, bias]: [Tensor; 4]| {
            let inputs = AttentionInputs::default().bias(&bias);
            both_passes(builder.clone(), &[query, key, value, grad_output.clone()], &inputs).unwrap()
        };
        let point = [query, key, value, random(&device, &[2, 6, 6], 4)];
        for (index, gradient) in run(point.clone())[1..].iter().enumerate() {
            let loss = |moved: &Tensor| {
                let mut point = point.clone();
                point[index] = moved.clone();
                dot(&run(point)[0], &grad_output)
            };
            assert_matches_finite_differences(gradient, &point[index], loss, (case, index));
        }
    }
}

#[test]
fn a_capped_layer_on_several_ranks_matches_one_rank() {
    let run = |mesh: &Mesh, parallel: &Parallel, cap: f32| {
        let builder = TransformerLayer::builder(12, 10, 4).soft_cap(cap).parallel(parallel.clone());
        let layer = builder.build(Scope::new(mesh.device(), 0))?;
        perturb_parameters(&layer, 0.5);
        let results = Autocast::new(mesh.device(), None)?.step(&layer, |cx| {
            let shard = |seed| ops::scatter_sequence(cx, parallel, &random(mesh.device(), &[11, 2, 12], seed));
            let results = forward_backward(cx, &layer, &shard(0)?, &shard(1)?)?;
            results.iter().map(|result| ops::gather_sequence(cx, parallel, result)).collect::<Result<Vec<_>>>()
        })?;
        Ok([results, gradients(&layer)].concat())
    };
    let on = |ranks, cap| on_mesh(&cpu(), ranks, SequenceParallel, |mesh, parallel| run(mesh, parallel, cap)).unwrap();
    let one_rank = on([1, 1], 0.5).remove(0);
    assert!(distance(&on([1, 1], 50.0)[0][0], &one_rank[0]) > 0.1);
    for results in [[1, 2], [2, 1]].into_iter().flat_map(|ranks| on(ranks, 0.5)) {
        assert_all_close(&results, &one_rank, 2e-5, "ranks");
    }
}

#[test]
fn a_cap_must_be_positive_and_finite() {
    for cap in [0.0, -1.0, f32::INFINITY, f32::NAN] {
        let words = ["the soft cap is", "positive"];
        assert_refused(DotProductAttention::builder(1, 8).soft_cap(cap).build(Scope::new(&cpu(), 0)), &words);
        assert_refused(TransformerLayer::builder(8, 8, 1).soft_cap(cap).build(Scope::new(&cpu(), 0)), &words);
    }
}
