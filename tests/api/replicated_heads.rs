//! With fewer key/value heads than tensor-parallel ranks, each head is replicated, and the results stay the same.

use ottava::Compression;
use ottava::checkpoint::{Checkpoint, UserState};
use ottava::modules::{QkNorm, TransformerLayerBuilder};
use ottava::optim::gradient_norm;
use ottava::plan::Workload;

use crate::common::*;
use crate::models::{Model, ModelOptions, fixture, ids, output};
use crate::random_layer::{RandomLayer, total_distance};

/// The three ways in which a QKV weight is stored: split, concatenated and interleaved.
fn every_weight_layout() -> [TransformerLayerBuilder; 3] {
    let split = TransformerLayer::builder(32, 24, 8).gqa_groups(2).qk_norm(QkNorm::new(Normalization::Rms));
    let fused = split.clone().fuse_qkv_params(true);
    [split, fused.clone().qkv_weight_interleaved(false), fused.qkv_weight_interleaved(true)]
}

/// One step on a sequence of nine tokens.
fn learn(autocast: &Autocast, layer: &TransformerLayer, parallel: &Parallel, seed: u64) -> Result<()> {
    autocast.step(layer, |cx| {
        let input = ops::scatter_sequence(cx, parallel, &random(cx.device(), &[9, 2, 32], seed))?;
        forward_backward(cx, layer, &input, &input).map(drop)
    })
}

/// Asserts that every rank holds the very bits of the gathered parameters, which have only the first copy of a head.
fn assert_copies_are_equal(model: &impl Module) -> Result<()> {
    for parameter in model.parameters() {
        let value = parameter.value()?;
        let placed_alike = Scope::new(parameter.device(), 0).parameter(
            "copy",
            parameter.global_shape(),
            Init::Constant(0.0),
            parameter.placement().clone(),
        )?;
        placed_alike.load(&parameter.gather(&value)?)?;
        assert_identical(&[placed_alike.value()?], &[value]);
    }
    Ok(())
}

#[test]
fn random_layers_match_one_rank() {
    for (seed, (kv_heads, ranks)) in (0..32).zip([(1, 2), (2, 4), (1, 3), (2, 6)].into_iter().cycle()) {
        let case = RandomLayer::new(seed, ranks, 20).gqa_groups(kv_heads);
        let one_rank = case.two_steps(&cpu(), &Parallel::default(), None).unwrap();
        let parallelism = Parallelism::sequence_if(seed % 3 > 0);
        for results in on_ranks(ranks, parallelism, |device, parallel| case.two_steps(device, parallel, None)).unwrap()
        {
            assert_all_close(&results, &one_rank, 2e-5, &case);
        }
    }
}

#[test]
fn fp8_is_as_near_to_exact_as_on_one_rank() {
    for (seed, recipe) in (100..108).zip(every_recipe().into_iter().flatten().cycle()) {
        let case = RandomLayer::new(seed, 4, 70).gqa_groups(2);
        let [exact, one_rank] =
            [None, Some(recipe)].map(|recipe| case.two_steps(&cpu(), &Parallel::default(), recipe).unwrap());
        let run = |device: &Device, parallel: &Parallel| case.two_steps(device, parallel, Some(recipe));
        for results in on_ranks(4, Parallelism::sequence_if(seed < 104), run).unwrap() {
            assert!(total_distance(&results, &exact) < 1.5 * total_distance(&one_rank, &exact), "{recipe:?} {case:?}");
        }
    }
}

#[test]
fn training_with_adapters_accumulation_and_clipping_matches_one_rank_and_keeps_the_copies_equal() {
    for (builder, segments) in
        every_weight_layout().into_iter().zip([[Some("key"), None], [Some("value"), None], [None; 2]])
    {
        let run = |device: &Device, parallel: &Parallel| {
            let scope = Scope::new(device, 0);
            let layer = builder.clone().parallel(parallel.clone()).build(scope.clone())?;
            let initial_weights = weights(&layer);
            let qkv = Linear::find(&layer, "self_attention.layernorm_qkv")?;
            for segment in segments {
                qkv.detach(segment);
                Lora::builder(2).attach(&qkv, segment, scope.clone())?;
            }
            perturb_parameters(&layer, 0.1);

            let autocast = Autocast::new(device, None)?;
            let mut optimizer = AdamW::new([ParameterGroup::new(&layer).epsilon(1e-2)])?.clipping(0.5)?;
            let mut norms = Vec::new();
            for seed in 0..2 {
                learn(&autocast, &layer, parallel, seed)?;
                learn(&autocast, &layer, parallel, seed + 2)?;
                norms.extend([gradient_norm(&qkv)?, optimizer.step(0.01)?]);
            }
            assert_copies_are_equal(&layer)?;
            Ok([initial_weights, norms, weights(&layer)])
        };
        let one_rank = run(&cpu(), &Parallel::default()).unwrap();
        for results in Parallelism::BOTH.into_iter().flat_map(|parallelism| on_ranks(4, parallelism, run).unwrap()) {
            assert_identical(&results[0], &one_rank[0]);
            assert_all_close(&results[1], &one_rank[1], 2e-5, &builder);
            assert_all_close(&results[2], &one_rank[2], 2e-5, &builder);
        }
    }
}

#[test]
fn a_checkpoint_moves_between_rank_counts_with_and_without_copies() {
    for builder in every_weight_layout() {
        let train = |rank_counts: [usize; 3]| {
            let folder = tempfile::tempdir().unwrap();
            let mut trained = Vec::new();
            for (step, ranks) in (0..).zip(rank_counts) {
                let run = |mesh: &Mesh| {
                    let parallel = Parallel::sequence(mesh.group("tensor")?);
                    let layer = builder.clone().parallel(parallel.clone()).build(Scope::new(mesh.device(), 0))?;
                    let autocast = Autocast::new(mesh.device(), None)?;
                    let mut optimizer = AdamW::new([ParameterGroup::new(&layer).epsilon(1e-2)])?;
                    if step > 0 {
                        Checkpoint::new(&layer).optimizer(&mut optimizer).mesh(mesh).load(&folder)?;
                    }
                    learn(&autocast, &layer, &parallel, step)?;
                    optimizer.step(0.01)?;
                    Checkpoint::new(&layer)
                        .optimizer(&mut optimizer)
                        .mesh(mesh)
                        .save(&folder, &UserState::default())?;
                    Ok::<_, Error>(weights(&layer))
                };
                trained = Mesh::run(&cpu(), &[("tensor", ranks)], run).unwrap().remove(0);
            }
            trained
        };
        assert_all_close(&train([4, 2, 8]), &train([1, 1, 1]), 2e-5, &builder);
    }
}

#[test]
fn stochastic_compression_gives_each_copy_the_codes_of_one_rank() {
    for builder in every_weight_layout() {
        let run = |device: &Device, parallel: &Parallel| {
            let layer = builder.clone().parallel(parallel.clone()).build(Scope::new(device, 0))?;
            let qkv = Linear::find(&layer, "self_attention.layernorm_qkv")?;
            qkv.weight().compress(Compression::int4().stochastic(1))?;
            assert_copies_are_equal(&qkv)?;
            Ok(weights(&qkv))
        };
        assert_identical(&on_ranks(4, TensorParallel, run).unwrap()[0], &run(&cpu(), &Parallel::default()).unwrap());
    }
}

/// These models have three key/value heads.
#[test]
fn models_load_decode_take_adapters_and_export() {
    let root = tempfile::tempdir().unwrap();
    let cases = [("llama", None), ("qwen2", Some(Compression::int8().group(1))), ("qwen3", None)];
    for (name, compression) in cases.into_iter().chain(crate::models::STORED_IN_FP8.map(|name| (name, None))) {
        let run = |device: &Device, parallel: &Parallel| {
            let mut options = ModelOptions::default().parallel(parallel.clone());
            if let Some(compression) = compression {
                options = options.weights(compression);
            }
            let mut model = Model::load(fixture(name), device, &options)?;
            if name == "llama" {
                model.load_lora(fixture("llama/lora"))?;
            }
            let cx = Context::inference(device, None)?;
            let mut cache = model.cache()?;
            cache.add(0)?;
            let mut results = vec![output(&model)];
            for chunk in [&ids(8)[..7], &[5]] {
                results.push(model.extend(&cx, &mut cache, &[(0, chunk)], ottava::models::Logits::Last)?);
            }

            let folder = root.path().join(format!("{name}-{}", parallel.group().size()));
            if name == "llama" {
                model.merge_lora()?;
            }
            model.export(&folder)?;
            results.push(output(&Model::load(folder, device, &ModelOptions::default())?));
            Ok(results)
        };
        let one_rank = run(&cpu(), &Parallel::default()).unwrap();
        for results in on_ranks(6, SequenceParallel, run).unwrap() {
            assert_all_close(&results, &one_rank, 2e-5, name);
        }
    }
}

#[test]
fn the_cost_has_the_copies_and_their_traffic() {
    for builder in every_weight_layout() {
        let cost = builder.cost(&Workload::new(9, 2).sequence_parallel(4)).unwrap();
        on_ranks(4, SequenceParallel, |device, parallel| {
            let layer = builder.clone().parallel(parallel.clone()).build(Scope::new(device, 0))?;
            learn(&Autocast::new(device, None)?, &layer, parallel, 0)?;
            assert_eq!(parallel.group().traffic(), cost.forward_traffic + cost.backward_traffic + cost.step_traffic());
            let elements = layer.parameters().iter().map(|parameter| parameter.shape().elements() as u64).sum::<u64>();
            assert_eq!(elements, cost.parameters);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn rank_counts_that_fit_neither_way_are_refused() {
    let build = |mesh: &Mesh| {
        let parallel = Parallel::tensor(mesh.group("tensor")?).with_context(mesh.group("context")?)?;
        MultiheadAttention::builder(12, 12).gqa_groups(2).parallel(parallel).build(Scope::new(mesh.device(), 0))
    };
    assert_refused(Mesh::run(&cpu(), &[("context", 1), ("tensor", 3)], build), &["2 key/value groups", "3 ranks"]);
    assert_refused(Mesh::run(&cpu(), &[("context", 2), ("tensor", 2)], build), &["4 ranks", "context parallelism"]);
}
