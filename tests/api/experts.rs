//! Routing, grouped linears and mixtures of experts. The parity cases hold them against PyTorch.

use ottava::checkpoint::{Checkpoint, UserState};
use ottava::fp8::Health;
use ottava::ops::Permutation;
use ottava::plan::Workload;

use crate::common::*;
use crate::context_parallel::on_mesh;

/// The rows of each of five experts. Two have none.
const SPLITS: [usize; 5] = [0, 131, 1, 0, 40];
/// The running sums of [`SPLITS`].
const OFFSETS: [i32; 6] = [0, 0, 131, 132, 132, 172];

fn grouped(device: &Device, dtype: DType) -> Result<GroupedLinear> {
    let grouped = GroupedLinear::builder(5, 70, 133).build(Scope::new(device, 0).with_dtype(dtype))?;
    perturb_parameters(&grouped, 0.2);
    Ok(grouped)
}

/// The output and the gradients of the input and the parameters in the second of two steps.
pub fn run_grouped(device: &Device, dtype: DType, recipe: Option<Recipe>) -> Result<Vec<Tensor>> {
    let grouped = grouped(device, dtype)?;
    let autocast = Autocast::new(device, recipe)?;
    let offsets = indices(device, &[6], &OFFSETS);
    let step = |seed| {
        autocast.step(&grouped, |cx| {
            let (output, saved) =
                grouped.forward(cx, &ops::cast(&random(device, &[172, 70], seed), dtype)?, &offsets)?;
            Ok(vec![output, grouped.backward(cx, saved, &ops::cast(&random(device, &[172, 133], seed + 1), dtype)?)?])
        })
    };
    step(0)?;
    Ok([step(2)?, gradients(&grouped)].concat())
}

pub fn layer(scope: Scope, parallel: &Parallel, experts: Experts) -> Result<TransformerLayer> {
    let builder =
        TransformerLayer::builder(12, 10, 6).experts(experts).activation(Activation::SwiGlu).drop_path_rate(0.1);
    let layer = builder.recompute(Recompute::Layer).parallel(parallel.clone()).build(scope)?;
    perturb_parameters(&layer, 0.3);
    Ok(layer)
}

/// The output, the input's gradient and the balancing loss of one step on `samples` of a batch of two.
pub fn run_layer(
    layer: &TransformerLayer,
    autocast: &Autocast,
    parallel: &Parallel,
    samples: std::ops::Range<usize>,
    balancing_weight: f32,
) -> Result<Vec<Tensor>> {
    let device = &layer.parameters()[0].device().clone();
    autocast.step(layer, |cx| {
        let cx = &cx.with_batch(Batch::default().first_sample(samples.start));
        let shard = |seed| {
            ops::scatter_sequence(cx, parallel, &ops::narrow(&random(device, &[11, 2, 12], seed), 1, samples.clone())?)
        };
        let (outputs, saved) = layer.forward_with(cx, &shard(0)?, &AttentionInputs::default())?;
        let found = layer.backward_with(
            cx,
            saved,
            OutputGradients::new(&shard(1)?).balancing_loss(&full(device, &[], balancing_weight)),
        )?;
        let loss = outputs.routing.unwrap().balancing_loss.unwrap();
        Ok(vec![
            ops::gather_sequence(cx, parallel, &outputs.output)?,
            ops::gather_sequence(cx, parallel, &found.input)?,
            loss,
        ])
    })
}

#[test]
fn a_grouped_linear_equals_separate_linears_with_scales_of_their_own() {
    for device in every_cpu() {
        for recipe in every_recipe_to_nearest() {
            let parameters = grouped(&device, DType::F32).unwrap().parameters();
            let mut outputs = Vec::new();
            let mut grad_inputs = Vec::new();
            let mut grad_weights = Vec::new();
            let mut grad_biases = Vec::new();
            for expert in 0..5 {
                let linear = linear(&device, 70, 133);
                let bias = linear.bias().unwrap();
                linear.weight().set_value(&parameters[expert].value().unwrap()).unwrap();
                bias.set_value(&parameters[5 + expert].value().unwrap()).unwrap();

                let autocast = Autocast::new(&device, recipe).unwrap();
                let rows_of_expert = |columns, seed| {
                    ops::split(&random(&device, &[172, columns], seed), 0, &SPLITS).unwrap().remove(expert)
                };
                let step =
                    |seed| train_step(&autocast, &linear, &rows_of_expert(70, seed), &rows_of_expert(133, seed + 1));
                step(0);
                let [output, grad_input] = step(2);
                outputs.push(output);
                grad_inputs.push(grad_input);
                grad_weights.push(linear.weight().gradient().unwrap().unwrap());
                grad_biases.push(bias.gradient().unwrap().unwrap());
            }
            let joined = [outputs, grad_inputs].map(|parts| ops::concatenate(&parts, 0).unwrap());
            let expected = [joined.to_vec(), grad_weights, grad_biases].concat();
            assert_all_close(&run_grouped(&device, DType::F32, recipe).unwrap(), &expected, 1e-6, recipe);
        }
    }
}

#[test]
fn permuting_is_stable_and_ties_and_nan_choose_valid_experts() {
    let device = cpu();
    let permutation = Permutation::new(&indices(&device, &[3, 2], &[2, 0, 0, 3, 2, 0]), 5).unwrap();
    let rows = ops::permute(&tensor(&device, &[3, 1], &[10.0, 20.0, 30.0]), &permutation).unwrap();
    assert_eq!(values(&rows), [10.0, 20.0, 30.0, 10.0, 30.0, 20.0]);
    assert_eq!(permutation.offsets().to_vec::<i32>().unwrap(), [0, 3, 3, 5, 6, 6]);
    let weights = tensor(&device, &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert_eq!(values(&ops::unpermute(&rows, &permutation, &weights).unwrap()), [30.0, 140.0, 330.0]);
    assert_eq!(choices_for_ties_and_nan(&device).unwrap(), [0, 1, 0, 1, 1, 3]);
}

/// The experts that a router chooses for logits that are all equal, all NaN, and equal in pairs.
pub fn choices_for_ties_and_nan(device: &Device) -> Result<Vec<i32>> {
    let router = Router::builder(1, 4, 2).build(Scope::new(device, 0))?;
    router.parameters()[0].set_value(&tensor(device, &[4, 1], &[0.0, 1.0, 0.0, 1.0]))?;
    router
        .forward(&Context::inference(device, None)?, &tensor(device, &[3, 1], &[0.0, f32::NAN, 1.0]))?
        .0
        .experts
        .to_vec()
}

#[test]
fn experts_on_tensor_or_context_ranks_match_one_rank() {
    for (index, ranks) in [[1, 2], [1, 3], [1, 3], [2, 1], [2, 3], [3, 2]].into_iter().enumerate() {
        let run = |mesh: &Mesh, parallel: &Parallel| {
            let experts = Experts::new(7, 2).dense_branch(index % 3 == 0).normalize(index != 1);
            let experts =
                if index % 2 == 1 && ranks[0] > 1 { experts.expert_parallel(mesh.group("context")?) } else { experts };
            let layer = layer(Scope::new(mesh.device(), 0), parallel, experts)?;
            let results = run_layer(&layer, &Autocast::new(mesh.device(), None)?, parallel, 0..2, 3.0)?;
            Ok([results, gradients(&layer), vec![ottava::optim::gradient_norm(&layer)?]].concat())
        };
        let one_rank = on_mesh(&cpu(), [1, 1], TensorParallel, run).unwrap().remove(0);
        for results in on_mesh(&cpu(), ranks, Parallelism::sequence_if(index % 2 == 0), run).unwrap() {
            assert_all_close(&results, &one_rank, 2e-5, index);
        }
    }
}

#[test]
fn experts_on_data_parallel_ranks_learn_as_on_one_and_their_checkpoint_loads_there() {
    let folder = tempfile::tempdir().unwrap();
    let run = |mesh: &Mesh, recipe: Option<Recipe>| {
        let device = mesh.device();
        let data = mesh.group("data")?;
        let unsharded = Parallel::default();
        let layer = layer(Scope::new(device, 0), &unsharded, Experts::new(5, 2).expert_parallel(data.clone()))?;
        let autocast = Autocast::new(device, recipe)?.data_parallel(data.clone());
        let mut optimizer = AdamW::new([ParameterGroup::new(&layer).epsilon(0.1)])?.data_parallel(data.clone());
        for _ in 0..2 {
            run_layer(&layer, &autocast, &unsharded, data.shard(2), 0.0)?;
            optimizer.step_with(0.1, ottava::optim::Averaging::Tokens(data.shard(2).len() as u64))?;
        }
        Checkpoint::new(&layer).optimizer(&mut optimizer).mesh(mesh).save(folder.path(), &UserState::default())?;
        Ok::<_, Error>((weights(&layer), amax_histories(&layer)))
    };
    let [one_rank, two_ranks] =
        [1, 2].map(|ranks| Mesh::run(&cpu(), &[("data", ranks)], |mesh| run(mesh, None)).unwrap().remove(0).0);
    assert_all_close(&two_ranks, &one_rank, 1e-5, "weights");
    let (saved, histories) = Mesh::run(&cpu(), &[("data", 2)], |mesh| run(mesh, Some(delayed()))).unwrap().remove(1);
    let loaded = layer(Scope::new(&cpu(), 1), &Parallel::default(), Experts::new(5, 2)).unwrap();
    Checkpoint::new(&loaded).load(folder.path()).unwrap();
    assert_identical(&weights(&loaded), &saved);
    assert_eq!(amax_histories(&loaded), histories);
}

#[test]
fn no_tokens_are_no_error_and_health_names_each_busy_expert() {
    let device = cpu();
    let health = Health::default();
    let moe = Moe::builder(8, 6, Experts::new(3, 3)).build(Scope::new(&device, 0)).unwrap();
    for recipe in every_recipe() {
        let nothing = full(&device, &[0, 2, 8], 0.0);
        assert_eq!(
            train_step(&Autocast::new(&device, recipe).unwrap(), &moe, &nothing, &nothing)[1].shape(),
            nothing.shape()
        );
        assert!(gradients(&moe).iter().all(|gradient| l2_norm(gradient) == 0.0));
    }
    moe.forward(&Context::inference(&device, delayed()).unwrap().monitored(&health), &random(&device, &[4, 8], 0))
        .unwrap();
    // Two operands of two linears in three experts.
    assert_eq!(health.take().len(), 2 * 2 * 3);
}

#[test]
fn the_cost_counts_each_token_once_for_each_choice() {
    let builder = Moe::builder(16, 24, Experts::new(8, 2));
    let workload = Workload::new(50, 2);
    let cost = builder.cost(&workload).unwrap();
    let moe = builder.build(Scope::new(&cpu(), 0)).unwrap();
    assert_eq!(
        cost.forward_flops,
        Mlp::builder(16, 48).cost(&workload).unwrap().forward_flops + 2.0 * 100.0 * 16.0 * 8.0
    );
    assert_eq!(
        cost.parameters,
        moe.parameters().iter().map(|parameter| parameter.shape().elements() as u64).sum::<u64>()
    );
}

#[test]
fn bad_offsets_choices_and_layouts_are_refused() {
    let device = cpu();
    let scope = || Scope::new(&cpu(), 0);
    let linear = grouped(&device, DType::F32).unwrap();
    let cx = Context::inference(&device, None).unwrap();
    let forward = |offsets: &[i32]| {
        linear.forward(&cx, &random(&device, &[4, 70], 0), &indices(&device, &[offsets.len()], offsets))
    };
    assert_refused(forward(&[0, 4]), &["offsets", "[6]"]);
    assert_refused(forward(&[0, 3, 2, 4, 4, 4]), &["offset 2 at position 2"]);
    assert_refused(forward(&[0, 0, 0, 0, 0, 3]), &["offset 3 at position 5", "0 to 4"]);
    assert_refused(Permutation::new(&indices(&device, &[1, 1], &[-1]), 2), &["index -1", "0..2"]);
    assert_refused(Moe::builder(4, 4, Experts::new(2, 3)).build(scope()), &["top_k is 3"]);
    assert_refused(
        TransformerLayer::builder(4, 4, 1).experts(Experts::new(2, 1)).parallel_attention_mlp(true).build(scope()),
        &["experts"],
    );
    let on_two_ranks = |count| {
        on_ranks(2, SequenceParallel, |device, parallel| {
            let moe =
                Moe::builder(4, 4, Experts::new(count, 1)).parallel(parallel.clone()).build(Scope::new(device, 0))?;
            Graph::inference(&Context::inference(device, None)?, &moe, |_, _| Ok(Vec::new())).run(&[])
        })
    };
    assert_refused(on_two_ranks(1), &["1 groups on 2 ranks"]);
    assert_refused(on_two_ranks(2), &["expert parallelism", "graph"]);
}
