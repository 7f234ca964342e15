//! ZeRO 1 to 3, and offload.

use ottava::optim::{Averaging, clip_gradients, reduce_gradients};

use super::*;

#[test]
fn every_level_trains_like_one_rank() {
    let job = Job::small();
    let expected = job.train(ONE_RANK);
    for level in LEVELS {
        // Three replicas have unequal counts of micro-batches, and of six some have none.
        for layout in [sharded(3, level), Layout { shard_within: Some(2), ..sharded(6, level) }] {
            job.train(layout).assert_within_rounding(&expected, layout);
        }
    }
}

#[test]
fn every_family_trains_with_sharded_parameters() {
    for name in ["gpt2", "gemma2", "opt_post_norm", "gptj", "mixtral", "deepseek_v3", "gpt_oss"] {
        let job = Job { steps: 2, ..Job::of_fixture(name) };
        let layout = sharded(3, ShardLevel::Parameters);
        job.train(layout).assert_within_rounding(&job.train(ONE_RANK), name);
    }
}

/// On two ranks with one micro-batch each, a sum has no order, so only the clipping's norm is rounded differently.
#[test]
fn gathered_fp8_weights_have_the_bytes_of_the_whole_cast() {
    // Only the 256 rows of the first fall into whole tiles of every recipe.
    for rows in [256, 70] {
        for recipe in every_recipe() {
            let run = |level| {
                let work = |rank: &Rank| {
                    let device = rank.mesh.device();
                    let mlp = Mlp::builder(rows, 256).build(Scope::new(device, 0).with_sharding(&rank.sharding))?;
                    let replicas = rank.sharding.replicas();
                    let autocast = Autocast::new(device, recipe)?.data_parallel(replicas.clone());
                    let mut optimizer = AdamW::new([ParameterGroup::new(&mlp)])?.data_parallel(replicas.clone());
                    let mut results = Vec::new();
                    for step in 0..3 {
                        let input = random(device, &[9, rows], 2 * step + rank.mesh.rank() as u64);
                        results.extend(train_step(&autocast, &mlp, &input, &input));
                        optimizer.step(1e-2)?;
                    }
                    Ok(([results, weights(&mlp)].concat(), amax_histories(&mlp)))
                };
                sharded(2, level).run(&cpu(), work).unwrap().swap_remove(1)
            };
            let (expected, expected_histories) = run(ShardLevel::Nothing);
            let (found, histories) = run(ShardLevel::Parameters);
            assert_identical(&found, &expected);
            assert_eq!(histories, expected_histories);
        }
    }
}

#[test]
fn a_gathered_fp8_weight_costs_one_byte_for_each_element() -> Result<()> {
    const ELEMENTS: u64 = 512 * 256;
    // The bytes of the scales of one copy.
    let scale_bytes = [0, 0, 4 * ELEMENTS / (128 * 128), ELEMENTS / 32];
    let recipes =
        [delayed(), Recipe::current(Format::Hybrid), Recipe::block(Format::E4M3), Recipe::mxfp8(Format::E4M3)];
    for (recipe, scale_bytes) in recipes.into_iter().zip(scale_bytes) {
        sharded(4, ShardLevel::Parameters).run(&cpu(), |rank| {
            let device = rank.mesh.device();
            let linear = Linear::builder(256, 512).build(Scope::new(device, 0).with_sharding(&rank.sharding))?;
            infer(&linear, recipe, &random(device, &[3, 256], 0));
            let gathered = rank.sharding.traffic().all_gather;
            assert_eq!((gathered.calls, gathered.bytes), (1, ELEMENTS + scale_bytes), "{recipe:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_warm_step_gathers_a_layer_ahead_and_nothing_in_vain() -> Result<()> {
    sharded(2, ShardLevel::Parameters).run(&cpu(), |rank| {
        let device = rank.mesh.device();
        let scope = Scope::new(device, 0).with_sharding(&rank.sharding);
        let linears: Vec<_> =
            (0..8).map(|index| Linear::builder(16, 16).build(scope.at(index))).collect::<Result<_>>()?;
        let autocast = Autocast::new(device, None)?.data_parallel(rank.sharding.replicas().clone());
        let input = random(device, &[3, 16], 0);
        train_step(&autocast, &linears, &input, &input);

        let before = rank.sharding.traffic();
        let so_far = || rank.sharding.traffic() - before;
        autocast.step(&linears, |cx| {
            let (output, first_saved) = linears[0].forward(cx, &input)?;
            assert_eq!(so_far().all_gather.calls, 5);
            let (output, saved) = linears[1..].forward(cx, &output)?;
            let gradient = linears[1..].backward(cx, saved, &output)?;
            assert_eq!(so_far().reduce_scatter.calls, 6);
            linears[0].backward(cx, first_saved, &gradient)
        })?;
        // The last weight of the forward pass is the first of the backward pass.
        assert_eq!((so_far().all_gather.calls, so_far().reduce_scatter.calls), (15, 8));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn replicas_may_cut_the_head_into_different_counts_of_chunks() {
    let mut job = Job::small();
    job.options = job.options.head_chunk_bytes(3 * 53 * 4).dtype(DType::F32);
    let layout = sharded(2, ShardLevel::Parameters);
    job.train(layout).assert_within_rounding(&job.train(ONE_RANK), layout);
}

#[test]
fn adapters_train_on_sharded_and_offloaded_compressed_weights() {
    for compression in [Compression::fp8(), Compression::int4(), Compression::q4(), Compression::nvfp4()] {
        let mut job = Job { lora_targets: &["all-linear", "lm_head"], ..Job::of_fixture("llama") };
        job.options = job.options.weights(compression);
        let layout = Layout { data: 3, level: ShardLevel::Parameters, ..OFFLOADED };
        job.train(layout).assert_within_rounding(&job.train(ONE_RANK), compression);
    }
}

#[test]
fn offloading_changes_no_bit_whatever_the_budget() {
    for recipe in [None, Some(delayed()), Some(Recipe::mxfp8(Format::E4M3))] {
        let mut job = Job { recipe, ..Job::small() };
        job.options = job.options.dtype(DType::BF16);
        let expected = job.train(ONE_RANK);
        for offload_budget in [0, 100_000, 1 << 30] {
            job.train(Layout { offload_budget, ..OFFLOADED }).assert_identical(&expected, (recipe, offload_budget));
        }
    }
    let composed = Job::of_fixture("deepseek_v3");
    composed
        .train(Layout { recompute: Recompute::Layer, ..OFFLOADED })
        .assert_identical(&composed.train(ONE_RANK), "composed");
}

#[test]
fn values_and_gradients_read_and_write_as_without_sharding() -> Result<()> {
    let run = |level| {
        sharded(3, level).run(&cpu(), |rank| {
            let device = rank.mesh.device();
            let replicas = rank.sharding.replicas();
            // Its Q, K and V are parameters of one store, which the shards cut elsewhere.
            let scope = Scope::new(device, 0).with_sharding(&rank.sharding);
            let attention = MultiheadAttention::builder(16, 2).build(scope)?;
            let parameters = attention.parameters();
            let matrices: Vec<_> = parameters.iter().filter(|parameter| parameter.shape().len() == 2).collect();
            matrices[1].set_value(&random(device, matrices[1].shape(), 7))?;
            matrices[2].set_frozen(true);

            let input = random(device, &[4, 1, 16], rank.mesh.rank() as u64);
            train_step(&Autocast::new(device, None)?.data_parallel(replicas.clone()), &attention, &input, &input);
            reduce_gradients(&attention, replicas, Averaging::Mean)?;
            matrices[0].set_gradient(&scaled(&matrices[0].gradient()?.unwrap(), 3.0))?;
            let norm = clip_gradients(&attention, 0.01)?;
            assert!(matrices[2].gradient()?.is_none());
            let mut results: Vec<_> = [0, 1, 3].map(|index| matrices[index].gradient().unwrap().unwrap()).into();

            // A second reduction changes nothing.
            AdamW::new([ParameterGroup::new(&attention)])?.data_parallel(replicas.clone()).step(1e-3)?;
            results.extend(matrices.iter().map(|matrix| matrix.value().unwrap()).chain([norm]));
            Ok(results)
        })
    };
    let expected = run(ShardLevel::Nothing)?;
    for level in LEVELS {
        for (found, expected) in run(level)?.iter().zip(&expected) {
            assert_all_close(found, expected, 1e-5, level);
        }
    }
    Ok(())
}
