//! Tensor and sequence parallelism: the number of ranks changes the answer only by rounding.

use ottava::comm::Traffic;
use ottava::fp8::CurrentScaling;

use crate::common::*;
use crate::random_layer::{RandomLayer, total_distance};

#[test]
fn random_layers_with_dropout_match_one_rank() {
    for seed in 0..48 {
        let ranks = 2 + seed as usize % 3;
        let parallelism = Parallelism::sequence_if(seed % 4 > 0);
        let case = RandomLayer::new(seed, ranks, if seed < 44 { 20 } else { 150 });
        let one_rank = case.two_steps(&cpu(), &Parallel::default(), None).unwrap();
        for results in on_ranks(ranks, parallelism, |device, parallel| case.two_steps(device, parallel, None)).unwrap()
        {
            assert_all_close(&results, &one_rank, 2e-5, &case);
        }
    }
}

#[test]
fn fp8_on_many_ranks_is_as_near_to_exact_as_on_one() {
    let recipes =
        every_recipe().into_iter().flatten().chain([CurrentScaling::new(Format::Hybrid).local_amax(true).into()]);
    for (seed, recipe) in (100..140).zip(recipes.cycle()) {
        let ranks = 2 + seed as usize % 2;
        let parallelism = Parallelism::sequence_if(seed % 4 > 0);
        let case = RandomLayer::new(seed, ranks, 70);
        let [exact, one_rank] =
            [None, Some(recipe)].map(|recipe| case.two_steps(&cpu(), &Parallel::default(), recipe).unwrap());
        let one_rank_error = total_distance(&one_rank, &exact);
        for results in
            on_ranks(ranks, parallelism, |device, parallel| case.two_steps(device, parallel, Some(recipe))).unwrap()
        {
            let error = total_distance(&results, &exact);
            assert!(error > 0.0 && error < 1.5 * one_rank_error, "{recipe:?} {case:?}");
        }
    }
}

#[test]
fn gathered_tiles_keep_their_shards_scales() {
    for (layout, recipe) in [Layout::SequenceFirst, Layout::BatchFirst]
        .into_iter()
        .flat_map(|layout| [Recipe::block, Recipe::mxfp8].map(|recipe| (layout, recipe(Format::E4M3))))
    {
        let axis = layout.sequence_axis();
        let device = cpu();
        let shape = |width| if axis == 0 { [101, 3, width] } else { [3, 101, width] };
        // Each shard's values have their own size, so a scale from the wrong shard is far off.
        let sizes =
            tensor(&device, &[101, 1], &(0..101).map(|position| [1.0, 16.0, 0.1][position / 34]).collect::<Vec<_>>());
        let sizes = if axis == 0 { sizes.reshape(&[101, 1, 1]).unwrap() } else { sizes };
        let [input, gradient] = [0, 1].map(|seed| ops::multiply(&random(&device, &shape(40), seed), &sizes).unwrap());
        let run = |device: &Device, parallel: &Parallel, recipe: Option<Recipe>| {
            let mlp = Mlp::builder(40, 50).parallel(parallel.clone()).build(Scope::new(device, 0))?;
            Autocast::new(device, recipe)?.step(&mlp, |cx| {
                let cx = &cx.with_batch(Batch::new(layout));
                let shard = |unsharded: &Tensor| ops::scatter_sequence(cx, parallel, &unsharded.to_device(device)?);
                forward_backward(cx, &mlp, &shard(&input)?, &shard(&gradient)?)
            })?;
            Ok(gradients(&mlp))
        };
        let exact = run(&device, &Parallel::default(), None).unwrap();
        assert_all_close(
            &on_ranks(3, SequenceParallel, |device, parallel| run(device, parallel, Some(recipe))).unwrap()[0],
            &exact,
            0.08,
            (layout, recipe),
        );
    }
}

#[test]
fn micro_batches_and_steps_accumulate_as_on_one_rank() {
    let run = |device: &Device, parallel: &Parallel| {
        let layer = TransformerLayer::builder(16, 32, 4).parallel(parallel.clone()).build(Scope::new(device, 3))?;
        let autocast = Autocast::new(device, None)?;
        let mut optimizer = AdamW::new([ParameterGroup::new(&layer).epsilon(1e-3)])?.clipping(0.5)?;
        for lengths in [&[7, 1, 12][..], &[4, 9]] {
            let step = autocast.begin();
            let mut in_flight = Vec::new();
            for &length in lengths {
                let cx = step.context(Batch::default().sequence_length(length));
                let (output, saved) = layer.forward(
                    &cx,
                    &ops::scatter_sequence(&cx, parallel, &random(device, &[length, 2, 16], length as u64))?,
                )?;
                in_flight.push((cx, saved, output));
            }
            for (cx, saved, output) in in_flight.into_iter().rev() {
                layer.backward(&cx, saved, &output)?;
            }
            step.finish(&layer)?;
        }
        Ok([gradients(&layer), vec![optimizer.step(0.01)?], weights(&layer)])
    };
    let one_rank = run(&cpu(), &Parallel::default()).unwrap();
    for results in Parallelism::BOTH.into_iter().flat_map(|parallelism| on_ranks(2, parallelism, run).unwrap()) {
        for (found, expected) in results.iter().zip(&one_rank) {
            assert_all_close(found, expected, 2e-5, "two ranks");
        }
    }
}

#[test]
fn r33_replicated_parameters_have_one_gradient_and_never_drift() {
    let run = |device: &Device, parallel: &Parallel| {
        let layer = TransformerLayer::builder(16, 32, 2)
            .output_layernorm(true)
            .parallel(parallel.clone())
            .build(Scope::new(device, 0))?;
        let autocast = Autocast::new(device, None)?;
        let mut optimizer = AdamW::new([ParameterGroup::new(&layer)])?;
        let mut replicated = layer.parameters();
        replicated.retain(|parameter| {
            parameter.path().contains("norm.")
                || parameter.path().contains("norm_bias")
                || parameter.path().ends_with("fc2_bias")
        });
        let mut first = None;
        for seed in 0..3 {
            let shard = |seed| {
                ops::scatter_sequence(&Context::inference(device, None)?, parallel, &random(device, &[8, 1, 16], seed))
            };
            train_step(&autocast, &layer, &shard(seed)?, &shard(seed + 9)?);
            first.get_or_insert(gradients(&replicated));
            optimizer.step(0.01)?;
        }
        Ok([first.unwrap(), weights(&replicated)])
    };
    let one_rank = run(&cpu(), &Parallel::default()).unwrap();
    let ranks = on_ranks(2, SequenceParallel, run).unwrap();
    assert_eq!(one_rank[0].len(), 4);
    assert_identical(&ranks[0].concat(), &ranks[1].concat());
    assert_all_close(&ranks[0][0], &one_rank[0], 1e-5, "gradients");
}

#[test]
fn r35_gathered_shards_share_a_scale_even_with_local_amaxes() {
    let run = |device: &Device, parallel: &Parallel| {
        let linear = Linear::builder(16, 8).column_parallel(parallel.clone()).build(Scope::new(device, 0))?;
        // Equal halves, so that the weight's local scales are the global one.
        linear.weight().load(&ops::concatenate(&[0, 0].map(|seed| random(device, &[4, 16], seed)), 0)?)?;
        let cx = Context::inference(device, Recipe::from(CurrentScaling::new(Format::Hybrid).local_amax(true)))?;
        let input = ops::concatenate(&[random(device, &[4, 16], 1), scaled(&random(device, &[4, 16], 2), 100.0)], 0)?;
        parallel
            .group()
            .all_gather(&linear.forward(&cx, &ops::scatter_sequence(&cx, parallel, &input)?)?.0, 1, 8)?
            .wait()
    };
    assert_identical(&on_ranks(2, SequenceParallel, run).unwrap()[..1], &[run(&cpu(), &Parallel::default()).unwrap()]);
}

#[test]
fn only_a_gathered_norm_output_moves_more_than_fp8_bytes() {
    for (norm_output, bytes_per_element) in
        [(NormOutput::NotReturned, 1), (NormOutput::Ungathered, 1), (NormOutput::Gathered, 4)]
    {
        let traffic = on_ranks(2, SequenceParallel, |device, parallel| {
            let module = LayerNormLinear::builder(32, 48)
                .norm_output(norm_output)
                .column_parallel(parallel.clone())
                .build(Scope::new(device, 0))?;
            let group = parallel.group();
            let autocast = Autocast::new(device, delayed())?;
            let mut readings = [Traffic::default(); 3];
            for _ in 0..2 {
                let start = group.traffic();
                autocast.step(&module, |cx| {
                    let (outputs, saved) =
                        module.forward_with(cx, &random(device, &[4, 2, 32], group.rank() as u64))?;
                    readings[0] = group.traffic() - start;
                    module.backward_with(cx, saved, OutputGradients::new(&outputs.output).unused_norm_output())?;
                    readings[1] = group.traffic() - start - readings[0];
                    Ok(())
                })?;
                readings[2] = group.traffic() - start - readings[0] - readings[1];
            }
            Ok(readings)
        });
        let [forward, backward, finish] = traffic.unwrap()[0];
        assert_eq!(forward.all_gather.calls, 1);
        assert_eq!(forward.all_gather.bytes, 8 * 2 * 32 * bytes_per_element);
        assert_eq!(backward.all_gather.calls, 1);
        assert_eq!(backward.all_gather.bytes, 8 * 2 * 32);
        assert_eq!(backward.reduce_scatter.calls, 1);
        // A warm step reduces only at its end: once for the norm's gradients, and once for all amaxes.
        assert_eq!([forward, backward, finish].map(|traffic| traffic.all_reduce.calls), [0, 0, 2]);
    }
}
