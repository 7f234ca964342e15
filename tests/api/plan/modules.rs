//! Each module's predicted cost, against its measured traffic and memory and against flops counted by hand.

use ottava::fp8::CurrentScaling;
use ottava::modules::Window;
use ottava::plan::Workload;

use crate::common::*;
use crate::random_layer::RandomLayer;

#[test]
fn random_layers_hold_and_move_what_their_cost_says() {
    let recipes = [&every_recipe()[..], &[Some(CurrentScaling::new(Format::Hybrid).local_amax(true).into())]].concat();
    for (seed, &recipe) in (0..120).zip(recipes.iter().cycle()) {
        let ranks = 1 + seed as usize / 6 % 3;
        let parallelism = Parallelism::sequence_if(seed % 5 > 1);
        let recompute =
            [Recompute::Nothing, Recompute::Attention, Recompute::Layer, Recompute::Nothing][seed as usize / 7 % 4];
        let case = RandomLayer::new(seed, ranks, 70).recompute(recompute);
        on_ranks(ranks, parallelism, |device, parallel| {
            let Some(cost) = case.cost(parallel, recipe) else { return Ok(()) };
            let group = parallel.group();
            let built = case.build(device, parallel);
            let autocast = Autocast::new(device, recipe)?;
            // A dropped path can leave a delayed scale unmeasured, and the step is then not warm.
            case.step(&built, &autocast)?;
            while recipe == Some(delayed())
                && amax_histories(&built.layer).iter().any(Vec::is_empty)
                && autocast.steps() < 9
            {
                case.step(&built, &autocast)?;
            }
            let parameters = built.layer.parameters();
            // A write drops the cached weight casts, as an optimiser's update would.
            for parameter in &parameters {
                parameter.set_value(&parameter.value()?)?;
            }

            let step = autocast.begin();
            let before = group.traffic();
            let cx = &step.context(case.batch(device));
            let input = ops::scatter_sequence(cx, parallel, &built.inputs[0])?;
            let (outputs, saved) = built.layer.forward_with(cx, &input, &AttentionInputs::default())?;
            built.layer.backward_with(cx, saved, OutputGradients::new(&outputs.output).unused_norm_output())?;
            step.finish(&built.layer)?;
            assert_eq!(
                group.traffic() - before,
                cost.forward_traffic + cost.backward_traffic + cost.step_traffic(),
                "{recipe:?} {parallelism:?} {case:?}"
            );
            if group.rank() == 0 {
                assert_eq!(
                    parameters.iter().map(|parameter| parameter.shape().elements() as u64).sum::<u64>(),
                    cost.parameters
                );
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn saved_bytes_are_those_that_the_pool_holds() {
    fn check(layer: impl Layer, device: &Device, recipe: Option<Recipe>, predicted: u64) {
        let cx = Autocast::new(device, recipe).unwrap().begin().context(Batch::default());
        let (_, saved) = layer.forward(&cx, &random(device, &[100, 3, 64], 0)).unwrap();
        let in_use_with_saved = device.memory().in_use;
        drop(saved);
        // Each scale for a whole tensor takes 4 more.
        let found = (in_use_with_saved - device.memory().in_use) as u64;
        assert!((predicted..predicted + 64).contains(&found), "{found} and {predicted} in {recipe:?}");
    }
    for recipe in every_recipe() {
        let device = cpu();
        let workload = Workload::new(100, 3).recipe(recipe);
        macro_rules! check_each {
            ($($builder:expr),+) => {$(
                check($builder.build(Scope::new(&device, 0)).unwrap(), &device, recipe, $builder.cost(&workload).unwrap().saved_bytes);
            )+};
        }
        check_each!(
            Linear::builder(64, 40),
            RmsNorm::builder(64),
            LayerNormLinear::builder(64, 40),
            Mlp::builder(64, 90).activation(Activation::SwiGlu),
            LayerNormMlp::builder(64, 90),
            MultiheadAttention::builder(64, 4).gqa_groups(2),
            TransformerLayer::builder(64, 90, 4).recompute(Recompute::Attention),
            TransformerLayer::builder(64, 90, 4).parallel_attention_mlp(true),
            TransformerLayer::builder(64, 90, 4).output_layernorm(true)
        );
    }
}

#[test]
fn flops_count_the_products_that_are_not_hidden() {
    let workload = Workload::new(10, 3);
    let linear = Linear::builder(5, 7).cost(&workload).unwrap();
    assert_eq!(linear.forward_flops, 2100.0);
    assert_eq!(linear.backward_flops, 4200.0);
    assert_eq!(linear.parameter_bytes, 4 * 42);
    let window = Window { behind: Some(2), ahead: Some(1) };
    for (mask, window, scores) in [
        (MaskType::NoMask, Window::default(), 100),
        (MaskType::Causal, Window::default(), 55),
        (MaskType::NoMask, window, 36),
    ] {
        let cost = DotProductAttention::builder(2, 8).mask_type(mask).window(window).cost(&workload).unwrap();
        assert_eq!(cost.forward_flops, f64::from(4 * 3 * scores * 16));
    }
    assert_refused(MultiheadAttention::builder(12, 3).cost(&workload.tensor_parallel(2)), &["3 heads", "2 ranks"]);
    assert_refused(Linear::builder(5, 7).cost(&workload.tensor_parallel(0)), &["0 ranks"]);
    assert_eq!(Mlp::builder(usize::MAX, usize::MAX / 2).cost(&workload).unwrap().parameters, u64::MAX);
}
