//! Routing and grouped GEMMs on a GPU.

use super::*;
use crate::experts::{choices_for_ties_and_nan, layer, run_grouped, run_layer};
use crate::routing;

#[test]
fn grouped_products_match_the_cpu() {
    on_gpu(&["sm_80", "sm_89"], |gpu| {
        for (dtype, tolerance) in [(DType::BF16, 4e-3), (DType::F16, 5e-4)] {
            assert_like_cpu(gpu, tolerance, dtype, |device| run_grouped(device, dtype, None));
        }
        for recipe in every_recipe() {
            let tolerance = 1e-5 + tensor_core_allowance(gpu, recipe, 256);
            assert_like_cpu(gpu, tolerance, recipe, |device| run_grouped(device, DType::F32, recipe));
        }
        Ok(())
    });
}

#[test]
fn layers_with_experts_match_the_cpu_on_one_rank_and_on_two() {
    on_gpu(ONE_GPU, |gpu| {
        assert_eq!(choices_for_ties_and_nan(gpu)?, choices_for_ties_and_nan(&cpu())?);
        for ranks in [1, 2] {
            let run = |mesh: &Mesh, parallel: &Parallel| {
                let layer = layer(
                    Scope::new(mesh.device(), 0),
                    parallel,
                    Experts::new(9, 3).dense_branch(true).normalize(ranks == 1),
                )?;
                Ok([run_layer(&layer, &Autocast::new(mesh.device(), None)?, parallel, 0..2, 3.0)?, gradients(&layer)]
                    .concat())
            };
            assert_like_cpu(gpu, 2e-5, ranks, |device| {
                Ok(crate::context_parallel::on_mesh(device, [1, ranks], SequenceParallel, run)?.remove(0))
            });
        }
        let linear = GroupedLinear::builder(2, 3, 3).build(Scope::new(gpu, 0))?;
        let (output, _) = linear.forward(
            &Context::inference(gpu, None)?,
            &full(gpu, &[4, 3], 1.0),
            &indices(gpu, &[3], &[0, 9, 4]),
        )?;
        assert_refused(output.to_f32(), &["offset 9 at position 1"]);
        Ok(())
    });
}

/// A capture fails on any copy to or from the host.
#[test]
fn a_graph_follows_the_routing_of_each_step() {
    on_gpu(ONE_GPU, |gpu| {
        let [direct, replayed] = [false, true].map(|uses_graph| {
            let moe = Moe::builder(8, 6, Experts::new(3, 2)).init(Init::Normal(0.5)).build(Scope::new(gpu, 0))?;
            let autocast = Autocast::new(gpu, delayed())?;
            let mut optimizer = AdamW::new([ParameterGroup::new(&moe)])?;
            let work =
                |cx: &Context, inputs: &[Tensor]| forward_backward(cx, &moe, &inputs[0], &inputs[0]).map(Vec::from);
            let mut graph = Graph::training(&autocast, &moe, work);
            let mut results = Vec::new();
            for seed in 0..5 {
                let inputs = [random(gpu, &[20, 8], seed)];
                results.extend(if uses_graph {
                    graph.run(&inputs)?
                } else {
                    autocast.step(&moe, |cx| work(cx, &inputs))?
                });
                optimizer.step(1e-2)?;
            }
            assert_eq!(graph.replays(), if uses_graph { 3 } else { 0 });
            Ok::<_, Error>(results)
        });
        assert_identical(&replayed?, &direct?);
        Ok(())
    });
}

#[test]
fn compressed_experts_match_the_cpu_but_take_no_recipe() {
    on_gpu(ONE_GPU, |gpu| {
        let run = |device: &Device, recipe: Option<Recipe>| {
            let linear = GroupedLinear::builder(2, 9, 5).build(Scope::new(device, 0))?;
            linear.weights()[0].compress(Compression::int8())?;
            let input = random(device, &[4, 9], 0);
            let offsets = indices(device, &[3], &[0, 1, 4]);
            Ok(vec![linear.forward(&Context::inference(device, recipe)?, &input, &offsets)?.0])
        };
        assert_like_cpu(gpu, 1e-6, "int8", |device| run(device, None));
        assert_refused(run(gpu, Some(delayed())), &["compressed experts", "recipe"]);
        Ok(())
    });
}

#[test]
fn every_kind_of_routing_matches_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        for builder in routing::every_router() {
            assert_like_cpu(gpu, 2e-5, &builder, |device| routing::run_router(&builder, device, 70));
        }
        assert_eq!(routing::choices_within_groups(gpu)?, routing::choices_within_groups(&cpu())?);
        routing::check_extreme_logits(gpu)?;
        assert_like_cpu(gpu, 2e-5, "balancing", |device| routing::train_with_balancing(device, 1));
        Ok(())
    });
}

#[test]
fn a_graph_follows_the_selection_bias() {
    on_gpu(ONE_GPU, |gpu| {
        let router = Router::builder(8, 4, 1).selection_bias(true).build(Scope::new(gpu, 0))?;
        let cx = Context::inference(gpu, None)?;
        let training = Autocast::new(gpu, None)?;
        let input = [random(gpu, &[20, 8], 0)];
        let mut graph =
            Graph::inference(&cx, &router, |cx, inputs| Ok(vec![router.forward(cx, &inputs[0])?.0.experts]));
        for _ in 0..5 {
            let routing = training.step(&router, |cx| Ok(router.forward(cx, &input[0])?.0))?;
            assert_eq!(graph.run(&input)?[0].to_vec::<i32>()?, routing.experts.to_vec::<i32>()?);
            router.update_selection_bias(&routing.load.unwrap(), 0.1)?;
        }
        Ok(())
    });
}
