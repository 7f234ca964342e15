//! Activation recomputation: running the forward pass again during backward changes no bit.

use ottava::train::Recomputed;

use crate::common::*;
use crate::random_layer::RandomLayer;

const RECOMPUTE_CHOICES: [Recompute; 3] = [Recompute::Nothing, Recompute::Attention, Recompute::Layer];

fn layer(device: &Device, recompute: Recompute) -> TransformerLayer {
    TransformerLayer::builder(32, 128, 4).recompute(recompute).build(Scope::new(device, 0)).unwrap()
}

#[test]
fn random_layers_give_the_same_bits_on_any_ranks() {
    for (seed, recipe) in (0..20).zip(every_recipe().into_iter().cycle()) {
        let ranks = 1 + seed as usize % 3;
        let [plain, attention, whole_layer] = RECOMPUTE_CHOICES.map(|recompute| {
            let case = RandomLayer::new(seed, ranks, 20).recompute(recompute);
            on_ranks(ranks, Parallelism::sequence_if(seed % 2 == 0), |device, parallel| {
                case.two_steps(device, parallel, recipe)
            })
            .unwrap()
            .concat()
        });
        assert_identical(&attention, &plain);
        assert_identical(&whole_layer, &plain);
    }
}

#[test]
fn r11_micro_batches_in_flight_and_a_layer_that_runs_twice_keep_their_masks() {
    let [plain, attention, whole_layer] = RECOMPUTE_CHOICES.map(|recompute| {
        let device = cpu();
        let mut results = Vec::new();
        let layer = layer(&device, recompute);
        let step = Autocast::new(&device, delayed()).unwrap().begin();
        let in_flight = [0, 1].map(|seed| {
            let cx = step.context(Batch::default());
            let (hidden, first) = layer.forward(&cx, &random(&device, &[6, 2, 32], seed)).unwrap();
            let (output, second) = layer.forward(&cx, &hidden).unwrap();
            (cx, [second, first], output)
        });
        for (cx, saved, output) in in_flight {
            results
                .push(saved.into_iter().fold(output, |gradient, saved| layer.backward(&cx, saved, &gradient).unwrap()));
        }
        step.finish(&layer).unwrap();
        [results, gradients(&layer)].concat()
    });
    assert_identical(&attention, &plain);
    assert_identical(&whole_layer, &plain);
}

#[test]
fn r14_scales_and_histories_move_once_per_step() {
    fn three_steps(device: &Device, layer: &impl Layer) -> (Vec<Tensor>, Vec<Vec<f32>>) {
        let autocast = Autocast::new(device, delayed()).unwrap();
        let step = |seed| {
            train_step(
                &autocast,
                layer,
                &scaled(&random(device, &[8, 64], seed), 1.0 + seed as f32),
                &random(device, &[8, 64], 9),
            )
        };
        ([(0..3).flat_map(step).collect(), gradients(layer)].concat(), amax_histories(layer))
    }
    let device = cpu();
    let (expected, expected_histories) = three_steps(&device, &linear(&device, 64, 64));
    let (found, histories) = three_steps(&device, &Recomputed(linear(&device, 64, 64)));
    assert_identical(&found, &expected);
    assert_eq!(histories, expected_histories);
    assert!(histories.iter().all(|history| history.len() == 3));
}

#[test]
fn r15_a_backward_pass_under_another_recipe_or_step_replays_the_forward_one() {
    for other in [None, Some(Recipe::mxfp8(Format::E5M2))] {
        let [plain, attention, whole_layer] = RECOMPUTE_CHOICES.map(|recompute| {
            let device = cpu();
            let layer = layer(&device, recompute);
            let autocast = Autocast::new(&device, Recipe::current(Format::Hybrid)).unwrap();
            let (output, saved) =
                autocast.step(&layer, |cx| layer.forward(cx, &random(&device, &[6, 2, 32], 0))).unwrap();
            let input =
                autocast.with_recipe(other).unwrap().step(&layer, |cx| layer.backward(cx, saved, &output)).unwrap();
            [vec![input], gradients(&layer)].concat()
        });
        assert_identical(&attention, &plain);
        assert_identical(&whole_layer, &plain);
    }
}

#[test]
fn a_pass_that_would_differ_is_refused() {
    let device = cpu();
    let layer = layer(&device, Recompute::Layer);
    let autocast = Autocast::new(&device, delayed()).unwrap();
    let input = random(&device, &[6, 2, 32], 0);
    let (_, saved) = autocast.step(&layer, |cx| layer.forward(cx, &input)).unwrap();
    assert_refused(autocast.step(&layer, |cx| layer.backward(cx, saved, &input)), &["input_scaling has changed"]);
    let rewrite = |cx: &Context| {
        let (_, saved) = layer.forward(cx, &input)?;
        perturb_parameters(&layer, 0.1);
        layer.backward(cx, saved, &input)
    };
    assert_refused(autocast.step(&layer, rewrite), &["layer_norm_weight has changed"]);
}
