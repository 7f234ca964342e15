//! Lists and tuples of layers, and layers with a recipe of their own.

use crate::common::*;

fn three_linears(device: &Device) -> [Linear; 3] {
    [(0, 4, 6), (1, 6, 5), (2, 5, 3)].map(|(name, inputs, outputs)| {
        Linear::builder(inputs, outputs).init(Init::Normal(0.5)).build(Scope::new(device, 0).at(name)).unwrap()
    })
}

fn step_results(layer: &impl Layer, recipe: Option<Recipe>) -> Vec<Tensor> {
    let device = cpu();
    let output_and_grad_input = train_step(
        &Autocast::new(&device, recipe).unwrap(),
        layer,
        &random(&device, &[7, 4], 0),
        &random(&device, &[7, 3], 1),
    );
    [output_and_grad_input.to_vec(), gradients(layer)].concat()
}

/// What `step_results` gives, with each linear called by hand under its own recipe.
fn step_results_by_hand(recipes: [Option<Recipe>; 3]) -> Vec<Tensor> {
    let device = cpu();
    let [a, b, c] = three_linears(&cpu());
    let work = |cx: &Context| {
        let (hidden, first) = a.forward(&cx.with_recipe(recipes[0])?, &random(&device, &[7, 4], 0))?;
        let (hidden, second) = b.forward(&cx.with_recipe(recipes[1])?, &hidden)?;
        let (output, third) = c.forward(&cx.with_recipe(recipes[2])?, &hidden)?;
        let gradient = b.backward(cx, second, &c.backward(cx, third, &random(&device, &[7, 3], 1))?)?;
        Ok(vec![output, a.backward(cx, first, &gradient)?])
    };
    [Autocast::new(&device, None).unwrap().step(&(&a, &b, &c), work).unwrap(), gradients(&(&a, &b, &c))].concat()
}

#[test]
fn every_container_runs_its_layers_in_order() {
    let fp8 = Some(delayed());
    let build = || three_linears(&cpu());
    let [a, b, c] = build();
    let expected = step_results_by_hand([fp8; 3]);
    assert_identical(&step_results(&build(), fp8), &expected);
    assert_identical(&step_results(&Vec::from(build()), fp8), &expected);
    assert_identical(&step_results(&(&a, Box::new(b), (std::sync::Arc::new(c),)), fp8), &expected);
}

#[test]
fn a_layer_keeps_its_own_recipe() {
    let [a, b, c] = three_linears(&cpu());
    let block = Some(Recipe::block(Format::E4M3));
    let model = (a, WithRecipe::new(b, None), WithRecipe::new(c, block));
    assert_identical(&step_results(&model, Some(delayed())), &step_results_by_hand([Some(delayed()), None, block]));
    assert!(amax_histories(&model.1).iter().all(Vec::is_empty));
    assert!(amax_histories(&model.0).iter().all(|history| history.len() == 1));
}

#[test]
fn what_does_not_fit_fails_the_step() {
    let layers = three_linears(&cpu());
    let autocast = Autocast::new(&cpu(), None).unwrap();
    let step = autocast.begin();
    let input = random(&cpu(), &[7, 4], 0);
    let cx = step.context(Batch::default());
    let (output, saved) = layers[..2].forward(&cx, &input).unwrap();
    assert_refused(layers.backward(&cx, saved, &output), &["of 2 layers, but there are 3"]);
    assert_refused(step.finish(&layers), &["has failed"]);

    let bad = WithRecipe::new(&layers, DelayedScaling::new(Format::Hybrid).history_len(0));
    assert_refused(autocast.step(&bad, |cx| bad.forward(cx, &input)), &["history"]);
}

#[test]
fn a_skip_adds_in_both_passes_and_never_broadcasts() {
    let inner = linear(&cpu(), 4, 4);
    let autocast = Autocast::new(&cpu(), None).unwrap();
    let input = random(&cpu(), &[7, 4], 0);
    let grad_output = random(&cpu(), &[7, 4], 1);
    let [output, grad_input] = train_step(&autocast, &inner, &input, &grad_output);
    let expected = [ops::add(&input, &output).unwrap(), ops::add(&grad_output, &grad_input).unwrap()];
    assert_identical(&train_step(&autocast, &Skip(inner), &input, &grad_output), &expected);

    let narrowing = Skip(linear(&cpu(), 4, 1));
    assert_refused(autocast.step(&narrowing, |cx| narrowing.forward(cx, &input)), &["Skip", "[7, 1]", "[7, 4]"]);
}
