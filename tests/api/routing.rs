//! The router's options: sigmoid scores, group limits, both biases and the scaling factor. The parity cases hold them
//! against PyTorch.

use ottava::checkpoint::{Checkpoint, UserState};
use ottava::modules::{RouterBuilder, Scoring};
use ottava::optim::Averaging;
use ottava::plan::Workload;

use crate::common::*;
use crate::context_parallel::on_mesh;
use crate::experts::{layer, run_layer};
use crate::finite_differences::assert_matches_finite_differences;

const HIDDEN_SIZE: usize = 10;
/// More than one vector's lanes, and no multiple of them.
const EXPERTS: usize = 21;

/// Each scoring, with and without normalising, alone and with every other option.
pub fn every_router() -> Vec<RouterBuilder> {
    let mut builders = Vec::new();
    for scoring in [Scoring::Softmax, Scoring::Sigmoid] {
        for (normalize, groups) in [(false, EXPERTS), (true, 7)] {
            let plain = Router::builder(HIDDEN_SIZE, EXPERTS, 3).scoring(scoring).normalize(normalize);
            builders.push(plain.clone().group_limit(groups, 3).selection_bias(true).bias(true).scaling_factor(2.5));
            builders.push(plain);
        }
    }
    builders
}

fn deepseek_experts() -> Experts {
    Experts::new(6, 2).scoring(Scoring::Sigmoid).group_limit(3, 2).selection_bias(true).scaling_factor(2.5)
}

fn parameter(model: &impl Module, suffix: &str) -> Parameter {
    model.parameters().into_iter().find(|parameter| parameter.path().ends_with(suffix)).unwrap()
}

/// The gradients of the parameters that train, gathered from all ranks.
fn trained_gradients(model: &impl Module) -> Vec<Tensor> {
    gradients(&model.parameters().into_iter().filter(|parameter| !parameter.is_frozen()).collect::<Vec<_>>())
}

fn perturbed_router(builder: &RouterBuilder, device: &Device) -> Result<Router> {
    let router = builder.clone().build(Scope::new(device, 0))?;
    perturb_parameters(&router, 0.5);
    Ok(router)
}

/// The weights, the balancing loss, and the gradients of the input and the parameters.
fn step(router: &Router, input: &Tensor) -> Result<Vec<Tensor>> {
    let device = input.device();
    router.clear_gradients();
    let results = Autocast::new(device, None)?.step(router, |cx| {
        let (routing, saved) = router.forward(cx, input)?;
        let grad_weights = random(device, routing.weights.shape(), 1);
        let grad_input = router.backward(cx, saved, &grad_weights, Some(&full(device, &[], 3.0)))?;
        Ok(vec![routing.weights, routing.balancing_loss.unwrap(), grad_input])
    })?;
    Ok([results, trained_gradients(router)].concat())
}

pub fn run_router(builder: &RouterBuilder, device: &Device, tokens: usize) -> Result<Vec<Tensor>> {
    step(&perturbed_router(builder, device)?, &random(device, &[tokens, HIDDEN_SIZE], 0))
}

#[test]
fn every_instruction_set_and_thread_count_routes_alike() {
    for builder in every_router() {
        let results: Vec<_> = every_cpu().map(|device| run_router(&builder, &device, 300).unwrap()).collect();
        for found in &results {
            assert_all_close(found, &results[0], 2e-5, &builder);
        }
        let one_thread = ottava::CpuOptions::default().threads(1).build().unwrap();
        assert_identical(&run_router(&builder, &one_thread, 300).unwrap(), results.last().unwrap());
        assert!(run_router(&builder, &cpu(), 0).unwrap().iter().all(|result| l2_norm(result) == 0.0));
    }
}

#[test]
fn gradients_match_finite_differences() {
    let device = cpu();
    for builder in every_router() {
        let router = perturbed_router(&builder, &device).unwrap();
        let cx = Context::inference(&device, None).unwrap();
        let choices = |input: &Tensor| router.forward(&cx, input).unwrap().0.experts.to_vec::<i32>().unwrap();
        let mut checked = 0;
        for seed in 0..12 {
            let input = scaled(&random(&device, &[2, HIDDEN_SIZE], seed), 3.0);
            let gradient = step(&router, &input).unwrap().remove(2);
            // The loss jumps where a choice changes, so only points that are far from one count.
            let is_smooth = [gradient.clone(), random(&device, input.shape(), 77)].iter().all(|direction| {
                let moved = |step: f64| ops::add(&input, &scaled(direction, (step / l2_norm(direction)) as f32));
                [0.02, -0.02].iter().all(|&step| choices(&moved(step).unwrap()) == choices(&input))
            });
            let loss = |input: &Tensor| {
                let results = step(&router, input).unwrap();
                dot(&results[0], &random(&device, results[0].shape(), 1)) + 3.0 * f64::from(values(&results[1])[0])
            };
            if is_smooth {
                assert_matches_finite_differences(&gradient, &input, loss, (&builder, seed));
                checked += 1;
            }
        }
        assert!(checked >= 3, "{builder:?}");
    }
}

/// A router of one input feature whose weight is `logits`.
fn router_with_logits(builder: RouterBuilder, scope: Scope, logits: &[f32]) -> Result<Router> {
    let router = builder.build(scope.clone())?;
    parameter(&router, "weight").set_value(&tensor(scope.device(), &[logits.len(), 1], logits))?;
    Ok(router)
}

/// The choices for some logits, for equal ones and for NaN. Every biased score is negative.
pub fn choices_within_groups(device: &Device) -> Result<Vec<i32>> {
    let builder = Router::builder(1, 6, 2).scoring(Scoring::Sigmoid).group_limit(2, 1).selection_bias(true);
    let router = router_with_logits(builder, Scope::new(device, 0), &[9.0, -9.0, -9.0, 1.0, -9.0, 2.0])?;
    parameter(&router, "selection_bias").set_value(&full(device, &[6], -2.0))?;
    let input = tensor(device, &[3, 1], &[1.0, 0.0, f32::NAN]);
    router.forward(&Context::inference(device, None)?, &input)?.0.experts.to_vec()
}

#[test]
fn the_best_expert_loses_if_its_group_does_and_ties_go_to_the_first_group() {
    assert_eq!(choices_within_groups(&cpu()).unwrap(), [5, 3, 0, 1, 0, 1]);
}

/// Sigmoids that all underflow, and ones that all saturate.
pub fn check_extreme_logits(device: &Device) -> Result<()> {
    let builder = Router::builder(1, 4, 2).scoring(Scoring::Sigmoid);
    let router = router_with_logits(builder, Scope::new(device, 0), &[1.0, 2.0, 3.0, 4.0])?;
    let results = step(&router, &tensor(device, &[2, 1], &[-1e3, 1e3]))?;
    assert_eq!(values(&results[0]), [0.0, 0.0, 0.5, 0.5]);
    assert!(results.iter().all(|result| l2_norm(result).is_finite()));
    Ok(())
}

#[test]
fn extreme_logits_give_finite_results() {
    every_cpu().try_for_each(|device| check_extreme_logits(&device)).unwrap();
}

#[test]
fn a_bfloat16_router_keeps_its_selection_bias_and_sigmoid_logits_in_f32() {
    let device = cpu();
    let builder = Router::builder(1, 2, 1).scoring(Scoring::Sigmoid).selection_bias(true).bias(true);
    let router = router_with_logits(builder, Scope::new(&device, 0).with_dtype(DType::BF16), &[1.0, 1.0]).unwrap();
    let cx = Context::inference(&device, None).unwrap();
    let input = Tensor::full(&device, &[1, 1], DType::BF16, 1.0).unwrap();
    let choice = || router.forward(&cx, &input).unwrap().0.experts.to_vec::<i32>().unwrap();
    // In bfloat16, 1.001 is 1.
    router.parameters()[1].set_value(&tensor(&device, &[2], &[0.0, 1e-3])).unwrap();
    assert_eq!(choice(), [1]);
    parameter(&router, "selection_bias").set_value(&tensor(&device, &[2], &[1.001, 1.0])).unwrap();
    assert_eq!(choice(), [0]);
}

#[test]
fn the_selection_bias_evens_out_the_load() {
    let device = cpu();
    let builder = Router::builder(HIDDEN_SIZE, 4, 1).scoring(Scoring::Sigmoid).selection_bias(true).bias(true);
    let router = perturbed_router(&builder, &device).unwrap();
    let bias = parameter(&router, "selection_bias");
    bias.set_value(&tensor(&device, &[4], &[1.0, 0.0, 0.0, 0.0])).unwrap();
    let input = random(&device, &[400, HIDDEN_SIZE], 0);
    let autocast = Autocast::new(&device, None).unwrap();
    let balance = |rate| {
        let load = autocast.step(&router, |cx| Ok(router.forward(cx, &input)?.0.load.unwrap())).unwrap();
        router.update_selection_bias(&load, rate).unwrap();
        values(&load.tokens_per_expert)
    };
    assert_eq!(balance(0.25), [400.0, 0.0, 0.0, 0.0]);
    assert_eq!(values(&bias.value().unwrap()), [0.75, 0.25, 0.25, 0.25]);
    for _ in 0..150 {
        balance(0.004);
    }
    assert!(balance(0.0).iter().all(|tokens| (85.0..115.0).contains(tokens)));
}

/// The weights after three steps of AdamW and loss-free balancing on data-parallel ranks, with gpt-oss's experts.
pub fn train_with_balancing(device: &Device, ranks: usize) -> Result<Vec<Tensor>> {
    let by_rank = Mesh::run(device, &[("data", ranks)], |mesh| {
        let device = mesh.device();
        let data = mesh.group("data")?;
        let builder = Moe::builder(8, 6, deepseek_experts().router_bias(true)).activation(Activation::CLAMPED_SWIGLU);
        let moe = builder.init(Init::Normal(1.5)).build(Scope::new(device, 0))?;
        moe.set_frozen(false);
        let autocast = Autocast::new(device, None)?.data_parallel(data.clone());
        let mut optimizer = AdamW::new([ParameterGroup::new(&moe).epsilon(0.1)])?.data_parallel(data.clone());
        for seed in 0..3 {
            let input = ops::narrow(&random(device, &[14, 8], seed), 0, data.shard(14))?;
            let load = autocast.step(&moe, |cx| {
                let (_, routing, saved) = moe.forward_with(cx, &input)?;
                moe.backward_with(cx, saved, &input, None)?;
                Ok(routing.load.unwrap())
            })?;
            assert!(parameter(&moe, "selection_bias").gradient()?.is_none());
            optimizer.step_with(0.1, Averaging::Tokens(input.shape()[0] as u64))?;
            moe.update_selection_bias(&load.all_reduce(&data)?, 0.125)?;
        }
        // The optimiser's weight decay has not touched it.
        let bias = values(&parameter(&moe, "selection_bias").value()?);
        assert!(bias.iter().all(|value| value % 0.125 == 0.0) && bias != [0.0; 6], "{bias:?}");
        Ok::<_, Error>(weights(&moe))
    })?;
    Ok(by_rank.concat())
}

#[test]
fn data_parallel_ranks_learn_and_balance_as_one_does() {
    let [one_rank, two_ranks] = [1, 2].map(|ranks| train_with_balancing(&cpu(), ranks).unwrap());
    assert_all_close(&two_ranks, &[one_rank.clone(), one_rank].concat(), 1e-5, "weights");
}

#[test]
fn tensor_and_context_ranks_route_as_one_does() {
    let run = |mesh: &Mesh, parallel: &Parallel| {
        let layer = layer(Scope::new(mesh.device(), 0), parallel, deepseek_experts().router_bias(true))?;
        let results = run_layer(&layer, &Autocast::new(mesh.device(), None)?, parallel, 0..2, 3.0)?;
        Ok([results, trained_gradients(&layer), vec![ottava::optim::gradient_norm(&layer)?]].concat())
    };
    let one_rank = on_mesh(&cpu(), [1, 1], TensorParallel, run).unwrap().remove(0);
    for (ranks, parallelism) in [([1, 2], TensorParallel), ([1, 2], SequenceParallel), ([2, 1], TensorParallel)] {
        for results in on_mesh(&cpu(), ranks, parallelism, run).unwrap() {
            assert_all_close(&results, &one_rank, 2e-5, ranks);
        }
    }
}

#[test]
fn a_checkpoint_keeps_the_selection_bias_even_without_frozen_parameters() {
    let folder = tempfile::tempdir().unwrap();
    let [saved, loaded] = [(); 2].map(|()| {
        let builder = TransformerLayer::builder(8, 6, 1).experts(deepseek_experts());
        builder.build(Scope::new(&cpu(), 0).with_dtype(DType::BF16)).unwrap()
    });
    perturb_parameters(&saved, 0.3);
    Checkpoint::new(&saved).without_frozen().save(folder.path(), &UserState::default()).unwrap();
    Checkpoint::new(&loaded).load(folder.path()).unwrap();
    assert_identical(&weights(&loaded), &weights(&saved));
    assert_eq!(parameter(loaded.moe().unwrap(), "router.selection_bias").dtype(), DType::F32);
}

#[test]
fn the_cost_counts_both_biases_and_what_a_sigmoid_saves() {
    let device = cpu();
    for builder in every_router() {
        let cost = builder.cost(&Workload::new(50, 2).dtype(DType::BF16)).unwrap();
        let router = builder.build(Scope::new(&device, 0).with_dtype(DType::BF16)).unwrap();
        assert_eq!(cost.parameter_bytes, weights(&router).iter().map(|weight| weight.byte_len() as u64).sum::<u64>());
    }
    let saved_bytes =
        |scoring| Router::builder(8, 6, 2).scoring(scoring).cost(&Workload::new(50, 2)).unwrap().saved_bytes;
    assert_eq!(saved_bytes(Scoring::Sigmoid) - saved_bytes(Scoring::Softmax), 100 * 6 * 4);
}

#[test]
fn bad_groups_factors_and_updates_are_refused() {
    let device = cpu();
    let builder = || Router::builder(4, 6, 3);
    for (builder, words) in [
        (builder().group_limit(0, 0), "6 experts do not divide into 0 groups"),
        (builder().group_limit(4, 1), "6 experts do not divide into 4 groups"),
        (builder().group_limit(2, 0), "top_groups is 0"),
        (builder().group_limit(2, 3), "top_groups is 3"),
        (builder().group_limit(3, 1), "only 2 experts"),
        (builder().scaling_factor(0.0), "the scaling factor is 0"),
        (builder().scaling_factor(f32::NAN), "the scaling factor is NaN"),
    ] {
        assert_refused(builder.cost(&Workload::new(1, 1)), &[words]);
        assert_refused(builder.build(Scope::new(&device, 0)), &[words]);
    }

    let build = |builder: RouterBuilder| builder.build(Scope::new(&device, 0)).unwrap();
    let router = build(builder().selection_bias(true));
    let cx = Autocast::new(&device, None).unwrap().begin().context(Batch::default());
    let load = router.forward(&cx, &random(&device, &[5, 4], 0)).unwrap().0.load.unwrap();
    assert_refused(router.update_selection_bias(&load, -0.1), &["the rate is -0.1"]);
    assert_refused(build(builder()).update_selection_bias(&load, 0.1), &["no selection bias"]);
    let smaller = build(Router::builder(4, 5, 1).selection_bias(true));
    assert_refused(smaller.update_selection_bias(&load, 0.1), &["the load", "[5]"]);
    assert_refused(parameter(&router, "selection_bias").set_gradient(&full(&device, &[6], 1.0)), &["frozen"]);
}
