//! Every gradient against central finite differences of its loss.

use crate::common::*;
use crate::random_layer::RandomLayer;

/// Compares `gradient` with the slope of `loss` at `point`, along itself and along a random direction.
#[track_caller]
pub fn assert_matches_finite_differences(
    gradient: &Tensor,
    point: &Tensor,
    mut loss: impl FnMut(&Tensor) -> f64,
    case: impl std::fmt::Debug,
) {
    for direction in [gradient.clone(), random(point.device(), point.shape(), 77)]
        .iter()
        .filter(|direction| l2_norm(direction) > 1e-4)
    {
        let unit = scaled(direction, l2_norm(direction).recip() as f32);
        let mut central_difference = |step: f32| {
            let [up, down] = [step, -step].map(|step| loss(&ops::add(point, &scaled(&unit, step)).unwrap()));
            (up - down) / f64::from(2.0 * step)
        };
        // Richardson's rule cancels the second-order error, so the step can stay far above f32's noise.
        let slope = (4.0 * central_difference(0.01) - central_difference(0.02)) / 3.0;
        let expected = dot(gradient, &unit);
        assert!(
            (slope - expected).abs() <= 2e-3 * l2_norm(gradient) + 1e-3,
            "the slope is {slope}, not {expected}: {case:?}"
        );
    }
    // A loss may work by writing the point into a model, so this puts the first value back.
    loss(point);
}

fn check_parameters(model: &impl Module, gradients: &[Tensor], loss: impl Fn() -> f64, case: impl std::fmt::Debug) {
    assert_eq!(model.parameters().len(), gradients.len());
    for (parameter, gradient) in model.parameters().iter().zip(gradients) {
        let loss_at = |value: &Tensor| {
            parameter.set_value(value).unwrap();
            loss()
        };
        assert_matches_finite_differences(gradient, &parameter.value().unwrap(), loss_at, (parameter, &case));
    }
}

#[test]
fn random_layers_with_dropout() {
    let device = cpu();
    for seed in 0..40 {
        let case = RandomLayer::new(seed, 1, 14);
        let mut built = case.build(&device, &Parallel::default());
        let grad_outputs = case.grad_outputs(&device);
        let loss = |built: &_| {
            let outputs = case.forward(built).unwrap();
            outputs.iter().zip(&grad_outputs).map(|(output, weight)| dot(output, weight)).sum()
        };
        let results = case.step(&built, &Autocast::new(&device, None).unwrap()).unwrap();
        check_parameters(&built.layer, &results.parameter_gradients, || loss(&built), &case);
        for (index, gradient) in results.input_gradients.iter().enumerate() {
            let point = built.inputs[index].clone();
            let loss_at = |input: &Tensor| {
                built.inputs[index] = input.clone();
                loss(&built)
            };
            assert_matches_finite_differences(gradient, &point, loss_at, &case);
        }
    }
}

#[test]
fn r31_gradients_reach_every_layer_before_a_norm_and_attention() {
    let device = cpu();
    for is_norm_fused in [false, true] {
        let scope = Scope::new(&device, 0);
        let [first, last] = ["first", "last"].map(|name| Linear::builder(8, 8).build(scope.at(name)).unwrap());
        let norm = (!is_norm_fused).then(|| RmsNorm::builder(8).build(scope.at("norm")).unwrap());
        let attention = MultiheadAttention::builder(8, 2)
            .input_norm(is_norm_fused)
            .normalization(Normalization::Rms)
            .build(scope.at("attention"))
            .unwrap();
        let model = (&first, &norm, &attention, &last);
        perturb_parameters(&model, 0.5);
        let input = random(&device, &[2, 4, 8], 1);
        let grad_output = random(&device, &[2, 4, 8], 2);
        let step = |cx: &Context| {
            let (mut x, first_saved) = first.forward(cx, &input)?;
            let mut norm_saved = None;
            if let Some(norm) = &norm {
                let (normed, saved) = norm.forward(cx, &x)?;
                x = normed;
                norm_saved = Some(saved);
            }
            let (x, attention_saved) = attention.forward(cx, &x)?;
            let [output, gradient] = forward_backward(cx, &last, &x, &grad_output)?;
            let mut gradient = attention.backward(cx, attention_saved, &gradient)?;
            if let Some((norm, saved)) = norm.as_ref().zip(norm_saved) {
                gradient = norm.backward(cx, saved, &gradient)?;
            }
            first.backward(cx, first_saved, &gradient)?;
            Ok(dot(&output, &grad_output))
        };
        let loss = || Autocast::new(&device, None).unwrap().step(&model, step).unwrap();
        loss();
        check_parameters(&model, &gradients(&model), loss, is_norm_fused);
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
    assert_matches_finite_differences(&gradient, &logits, loss, "cross-entropy");
}

#[test]
fn cross_entropy_with_label_smoothing_and_its_own_z_loss() {
    let device = cpu();
    let criterion = CrossEntropy::new().ignore_index(-100).label_smoothing(0.3).z_loss(0.1);
    let cx = Autocast::new(&device, None).unwrap().begin().context(Batch::default());
    let logits = scaled(&random(&device, &[3, 2, 37], 0), 4.0);
    let targets = indices(&device, &[3, 2], &[0, 36, -100, 5, 5, -100]);
    let [loss_weights, log_sum_exp_weights] = [1, 2].map(|seed| random(&device, &[3, 2], seed));
    let (_, saved) = criterion.forward(&cx, &logits, &targets).unwrap();
    let gradient = criterion.backward(&cx, saved, &loss_weights, Some(&log_sum_exp_weights)).unwrap();
    let loss = |logits: &Tensor| {
        let outputs = criterion.forward(&cx, logits, &targets).unwrap().0;
        dot(&outputs.loss, &loss_weights) + dot(&outputs.log_sum_exp, &log_sum_exp_weights)
    };
    assert_matches_finite_differences(&gradient, &logits, loss, "cross-entropy");
}
