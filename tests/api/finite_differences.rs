//! Every gradient against the slope of its loss.

use crate::common::*;
use crate::random_layer::RandomLayer;

/// Compares `gradient` with the slope of `loss` at `point`, along itself and along a random direction.
#[track_caller]
pub fn assert_is_slope(
    gradient: &Tensor,
    point: &Tensor,
    mut loss: impl FnMut(&Tensor) -> f64,
    what: impl std::fmt::Debug,
) {
    for direction in [gradient.clone(), random(point.device(), point.shape(), 77)]
        .iter()
        .filter(|direction| l2_norm(direction) > 1e-4)
    {
        let unit = scaled(direction, l2_norm(direction).recip() as f32);
        let mut central = |step: f32| {
            let [up, down] = [step, -step].map(|step| loss(&ops::add(point, &scaled(&unit, step)).unwrap()));
            (up - down) / f64::from(2.0 * step)
        };
        // Richardson's rule cancels the second-order error, so the step can stay far above f32's noise.
        let slope = (4.0 * central(0.01) - central(0.02)) / 3.0;
        let expected = dot(gradient, &unit);
        assert!(
            (slope - expected).abs() <= 2e-3 * l2_norm(gradient) + 1e-3,
            "the slope is {slope}, not {expected}: {what:?}"
        );
    }
    loss(point);
}

fn check_parameters(model: &impl Module, gradients: &[Tensor], loss: impl Fn() -> f64, what: impl std::fmt::Debug) {
    assert_eq!(model.parameters().len(), gradients.len());
    for (parameter, gradient) in model.parameters().iter().zip(gradients) {
        let at = |value: &Tensor| parameter.set_value(value).map(|()| loss()).unwrap();
        assert_is_slope(gradient, &parameter.value().unwrap(), at, (parameter, &what));
    }
}

#[test]
fn random_layers_with_dropout() {
    let device = cpu();
    for seed in 0..40 {
        let case = RandomLayer::new(seed, 1, 14);
        let mut built = case.build(&device, &Parallel::default());
        let arriving = case.arriving(&device);
        // A new autocast starts at step zero again, and so draws the same masks.
        let run = |built: &_| case.run(built, &Autocast::new(&device, None).unwrap()).unwrap();
        let loss = |built: &_| run(built)[0].iter().zip(&arriving).map(|(output, weight)| dot(output, weight)).sum();
        let [_, gradients] = run(&built);
        let (of_inputs, of_parameters) = gradients.split_at(built.inputs.len());
        check_parameters(&built.layer, of_parameters, || loss(&built), &case);
        for (index, gradient) in of_inputs.iter().enumerate() {
            let point = built.inputs[index].clone();
            let at = |input: &Tensor| {
                built.inputs[index] = input.clone();
                loss(&built)
            };
            assert_is_slope(gradient, &point, at, &case);
        }
    }
}

#[test]
fn r31_gradients_reach_every_layer_before_a_norm_and_attention() {
    let device = cpu();
    for fused in [false, true] {
        let scope = Scope::new(&device, 0);
        let [first, last] = ["first", "last"].map(|name| Linear::builder(8, 8).build(scope.at(name)).unwrap());
        let norm = (!fused).then(|| RmsNorm::builder(8).build(scope.at("norm")).unwrap());
        let attention = MultiheadAttention::builder(8, 2)
            .input_norm(fused)
            .normalization(Normalization::Rms)
            .build(scope.at("attention"))
            .unwrap();
        let model = (&first, &norm, &attention, &last);
        perturb_parameters(&model, 0.5);
        let input = random(&device, &[2, 4, 8], 1);
        let arriving = random(&device, &[2, 4, 8], 2);
        let step = |cx: &Context| {
            let (x, of_first) = first.forward(cx, &input)?;
            let (normed, of_norm) = norm.as_ref().map(|norm| norm.forward(cx, &x)).transpose()?.unzip();
            let (x, of_attention) = attention.forward(cx, &normed.unwrap_or(x))?;
            let [output, gradient] = forward_backward(cx, &last, &x, &arriving)?;
            let gradient = attention.backward(cx, of_attention, &gradient)?;
            let through =
                norm.as_ref().zip(of_norm).map(|(norm, saved)| norm.backward(cx, saved, &gradient)).transpose()?;
            first.backward(cx, of_first, &through.unwrap_or(gradient)).map(|_| dot(&output, &arriving))
        };
        let loss = || Autocast::new(&device, None).unwrap().step(&model, step).unwrap();
        loss();
        check_parameters(&model, &gradients(&model), loss, fused);
    }
}

#[test]
fn cross_entropy_with_a_z_loss_and_ignored_tokens() {
    let device = cpu();
    let criterion = CrossEntropy::new().ignore_index(-100);
    let cx = Autocast::new(&device, None).unwrap().begin().context(Batch::default());
    let logits = scaled(&random(&device, &[3, 2, 37], 0), 4.0);
    let targets = indices(&device, &[3, 2], &[0, 36, -100, 5, 5, -100]);
    let weights = random(&device, &[3, 2], 1);
    let (outputs, saved) = criterion.forward(&cx, &logits, &targets).unwrap();
    for (row, logits) in values(&logits).chunks(37).enumerate() {
        let log_sum_exp = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let loss =
            usize::try_from(targets.to_vec::<i32>().unwrap()[row]).map_or(0.0, |target| log_sum_exp - logits[target]);
        approx::assert_relative_eq!(values(&outputs.log_sum_exp)[row], log_sum_exp, max_relative = 1e-6);
        approx::assert_abs_diff_eq!(values(&outputs.loss)[row], loss, epsilon = 2e-6);
    }
    let gradient = criterion.backward(&cx, saved, &weights, Some(&scaled(&outputs.log_sum_exp, 0.2))).unwrap();
    let loss = |logits: &Tensor| {
        let outputs = criterion.forward(&cx, logits, &targets).unwrap().0;
        dot(&outputs.loss, &weights) + 0.1 * dot(&outputs.log_sum_exp, &outputs.log_sum_exp)
    };
    assert_is_slope(&gradient, &logits, loss, "cross-entropy");
}
