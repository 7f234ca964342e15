//! The operations of `ops`: their values, and each backward as the adjoint of its forward.

use crate::common::*;
use crate::finite_differences::assert_matches_finite_differences;

#[test]
fn values_are_right() -> Result<()> {
    let device = cpu();
    let x = tensor(&device, &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let column = tensor(&device, &[2, 1], &[10.0, 20.0]);
    let row_ids = indices(&device, &[3], &[1, 0, 1]);
    let cases: [(Tensor, &[usize], &[f32]); 11] = [
        (ops::add(&column, &x)?, &[2, 3], &[11.0, 12.0, 13.0, 24.0, 25.0, 26.0]),
        (ops::multiply(&column, &tensor(&device, &[2], &[1.0, 2.0]))?, &[2, 2], &[10.0, 20.0, 20.0, 40.0]),
        (ops::sum(&x, 0)?, &[3], &[5.0, 7.0, 9.0]),
        (ops::mean(&x, 1)?, &[2], &[2.0, 5.0]),
        (ops::sum(&x, None)?, &[], &[21.0]),
        (ops::mean(&full(&device, &[0, 2], 1.0), 0)?, &[2], &[0.0, 0.0]),
        (ops::narrow(&x, 1, 1..3)?, &[2, 2], &[2.0, 3.0, 5.0, 6.0]),
        (ops::concatenate(&[column.clone(), x.clone()], 1)?, &[2, 4], &[10.0, 1.0, 2.0, 3.0, 20.0, 4.0, 5.0, 6.0]),
        (ops::transpose(&x.reshape(&[2, 1, 3])?, 2, 0)?, &[3, 1, 2], &[1.0, 4.0, 2.0, 5.0, 3.0, 6.0]),
        (ops::gather_rows(&column, &row_ids)?, &[3, 1], &[20.0, 10.0, 20.0]),
        (ops::scatter_rows(&x.reshape(&[3, 2])?, &row_ids, 3)?, &[3, 2], &[3.0, 4.0, 6.0, 8.0, 0.0, 0.0]),
    ];
    for (found, shape, expected) in cases {
        assert_eq!(&found.shape()[..], shape);
        assert_eq!(&values(&found)[..], expected);
    }
    Ok(())
}

#[track_caller]
fn assert_adjoint(
    shape: &[usize],
    forward: impl Fn(&Tensor) -> Result<Tensor>,
    backward: impl Fn(&Tensor) -> Result<Tensor>,
) {
    let input = random(&cpu(), shape, 0);
    let grad_output = random(input.device(), forward(&input).unwrap().shape(), 1);
    assert_matches_finite_differences(
        &backward(&grad_output).unwrap(),
        &input,
        |input| dot(&forward(input).unwrap(), &grad_output),
        shape,
    );
}

#[test]
fn each_backward_is_its_forwards_adjoint() {
    let device = cpu();
    let shape = &[3, 2, 2, 6];
    let other = random(&device, shape, 5);
    let cx = Context::inference(&device, None).unwrap();
    let row_ids = indices(&device, &[2, 2], &[4, 0, 4, 1]);
    for small in [&[2, 1, 6][..], &[3, 1, 2, 1], &[], shape] {
        assert_adjoint(small, |x| ops::add(x, &other), |grad_output| ops::add_backward(grad_output, small));
        assert_adjoint(
            small,
            |x| ops::multiply(&other, x),
            |grad_output| Ok(ops::multiply_backward(&other, &full(&device, small, 0.0), grad_output)?.1),
        );
    }
    for axis in [None, Some(0), Some(2), Some(3)] {
        assert_adjoint(shape, |x| ops::sum(x, axis), |grad_output| ops::sum_backward(grad_output, shape, axis));
        assert_adjoint(shape, |x| ops::mean(x, axis), |grad_output| ops::mean_backward(grad_output, shape, axis));
    }
    assert_adjoint(shape, |x| ops::scale(x, -2.5), |grad_output| ops::scale_backward(grad_output, -2.5));
    assert_adjoint(shape, |x| ops::narrow(x, 3, 1..4), |grad_output| ops::narrow_backward(grad_output, shape, 3, 1..4));
    assert_adjoint(shape, |x| ops::transpose(x, 0, 2), |grad_output| ops::transpose_backward(grad_output, 0, 2));
    assert_adjoint(
        shape,
        |x| ops::concatenate(&[other.clone(), x.clone()], 1),
        |grad_output| Ok(ops::concatenate_backward(grad_output, 1, &[2, 2])?.remove(1)),
    );
    assert_adjoint(
        shape,
        |x| ops::rope(&cx, Rope::new(10.0), x),
        |grad_output| ops::rope_backward(&cx, Rope::new(10.0), grad_output),
    );
    assert_adjoint(
        &[5, 3],
        |x| ops::gather_rows(x, &row_ids),
        |grad_output| ops::gather_rows_backward(grad_output, &row_ids, 5),
    );
    assert_adjoint(
        &[2, 2, 3],
        |x| ops::scatter_rows(x, &row_ids, 5),
        |grad_output| ops::scatter_rows_backward(grad_output, &row_ids),
    );
}

#[test]
fn rope_is_accurate_at_far_positions() {
    let device = cpu();
    let position = 9_999_999;
    let cx = Context::inference(&device, None).unwrap().with_batch(Batch::default().positions(&indices(
        &device,
        &[1, 1],
        &[position],
    )));
    let rotated = ops::rope(&cx, Rope::new(1e4), &tensor(&device, &[1, 1, 1, 4], &[1.0, 1.0, 0.0, 0.0])).unwrap();
    let [fast, slow] = [1.0, 0.01].map(|rate| f64::from(position) * rate);
    assert_close(
        &rotated,
        &tensor(&device, &[1, 1, 1, 4], &[fast.cos(), slow.cos(), fast.sin(), slow.sin()].map(|value| value as f32)),
        3e-7,
    );
}

#[test]
fn activations_are_accurate_and_pass_nan_on() {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    for device in every_cpu() {
        let apply = |activation, inputs: &[f32]| {
            values(
                ops::activation(activation, &tensor(&device, &[inputs.len()], inputs), &Quantizer::none())
                    .unwrap()
                    .dense()
                    .unwrap(),
            )
        };
        let inputs: Vec<_> = (-2000..2000).map(|index| index as f32 / 97.0).collect();
        for (&x, found) in inputs.iter().zip(apply(Activation::Silu, &inputs)) {
            approx::assert_relative_eq!(f64::from(found), f64::from(x) * sigmoid(x.into()), max_relative = 5e-7);
        }
        approx::assert_relative_eq!(
            apply(Activation::GeluErf, &[1.0, -3.0])[..],
            [0.841_344_8, -0.004_049_694][..],
            max_relative = 1e-6,
            epsilon = 0.0
        );
        for activation in [Activation::Gelu, Activation::GeluErf, Activation::QGelu, Activation::Silu, Activation::Relu]
        {
            let found = apply(activation, &[f32::NAN, 1e30, -1e30]);
            assert!(found[0].is_nan(), "{activation:?} gave {found:?}");
            assert!(found[1..] == [1e30, 0.0], "{activation:?} gave {found:?}");
        }
    }
}

#[test]
fn matmul_is_a_linear_without_its_state() {
    use ottava::fp8::Role;

    let device = cpu();
    let input = random(&device, &[7, 3, 40], 0);
    let gradient = random(&device, &[7, 3, 9], 1);
    let cast = |recipe: Option<Recipe>, role, tensor: &Tensor| {
        recipe
            .map_or(Quantizer::none(), |recipe| Quantizer::standalone(recipe, role).unwrap())
            .quantize(tensor)
            .unwrap()
    };
    for recipe in every_recipe_to_nearest() {
        let linear = Linear::builder(40, 9).bias(false).build(Scope::new(&device, 0)).unwrap();
        let expected = [
            &train_step(&Autocast::new(&device, recipe).unwrap(), &linear, &input, &gradient)[..],
            &gradients(&linear),
        ]
        .concat();
        let x = cast(recipe, Role::Input, &input);
        let weight = cast(recipe, Role::Weight, &weights(&linear)[0]);
        let (grad_input, grad_weight) =
            ops::matmul_backward(&x, &weight, cast(recipe, Role::Gradient, &gradient)).unwrap();
        assert_identical(&[ops::matmul(&x, &weight).unwrap(), grad_input, grad_weight], &expected);
        assert_refused(ops::matmul(cast(recipe, Role::Input, &gradient), &weight), &["use [.., k] and [n, k]"]);
        assert_refused(
            ops::matmul(cast(recipe.xor(Some(delayed())), Role::Input, &input), &weight),
            &["cast differently"],
        );
    }
}

#[test]
fn subtraction_broadcasts_both_ways() {
    let a = tensor(&cpu(), &[2, 1], &[1.0, 2.0]);
    let b = tensor(&cpu(), &[2], &[10.0, 20.0]);
    let difference = ops::subtract(&a, &b).unwrap();
    assert_eq!(values(&difference), [-9.0, -19.0, -8.0, -18.0]);
    let (grad_a, grad_b) = ops::subtract_backward(&difference, a.shape(), b.shape()).unwrap();
    assert_eq!([values(&grad_a), values(&grad_b)], [[-28.0, -26.0], [17.0, 37.0]]);
}

#[test]
fn random_tensors_are_standard_normal_in_any_shape() {
    let sample_normal = |shape: &[usize], seed| ops::random_normal(&cpu(), shape, DType::F32, seed).unwrap();
    let sample = sample_normal(&[10, 30, 101], 1);
    let mean = ops::mean(&sample, None).unwrap().to_scalar().unwrap();
    let count = sample.shape().elements() as f64;
    assert!(mean.abs() < 0.03);
    assert!((dot(&sample, &sample) / count - 1.0).abs() < 0.03);
    assert!(dot(&sample, &sample_normal(&[10, 30, 101], 2)).abs() < 0.03 * count);
    assert_identical(&[sample_normal(&[10, 30, 101], 1)], &[sample]);
    assert_eq!([&[][..], &[0, 3], &[3, 0], &[1]].map(|shape| values(&sample_normal(shape, 0)).len()), [1, 0, 0, 1]);
    assert_refused(ops::random_normal(&cpu(), &[1], DType::I32, 0), &["int32"]);
    assert_refused(ops::random_normal(&cpu(), &[usize::MAX, 2], DType::F32, 0), &["overflows"]);
}

#[test]
fn a_weight_that_is_the_wrong_way_round_is_named() {
    let error = ops::matmul(full(&cpu(), &[4, 8], 0.0), full(&cpu(), &[8, 3], 0.0)).unwrap_err();
    assert_eq!(error.details().operation, "matmul");
    assert_eq!(format!("{error:?}"), format!("Shape({error})"));
    assert!(error.to_string().ends_with("are [4, 8] and [8, 3]; use [.., k] and [n, k]"), "{error}");
}
