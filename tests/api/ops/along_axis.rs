//! Softmaxes and running sums.

use super::*;

/// Shapes, each with the axis to work along.
pub const CASES: [(&[usize], usize); 10] = [
    (&[3, 37], 1),
    (&[2, 1301], 1),
    (&[131, 3], 0),
    (&[2, 5, 3], 1),
    (&[2, 1, 2, 4, 1, 2], 3),
    (&[3, 1], 1),
    (&[260], 0),
    (&[0, 4], 1),
    (&[3, 0], 1),
    (&[3, 0], 0),
];

fn check_softmaxes_of(input: &Tensor, axis: usize) -> Result<()> {
    let gradient = random_in(input.device(), input.shape(), input.dtype(), 1);
    let probabilities = ops::softmax(input, axis)?;
    let logarithms = ops::log_softmax(input, axis)?;
    let [x, dy, y, log_y] = [input, &gradient, &probabilities, &logarithms].map(widened);

    let mut expected = [(); 4].map(|()| vec![Exact::default(); x.len()]);
    for row in rows_along(input.shape(), axis) {
        let sum = |term: &dyn Fn(usize) -> f64| row.iter().map(|&index| term(index)).sum::<f64>();
        let largest = row.iter().map(|&index| x[index]).fold(f64::NEG_INFINITY, f64::max);
        let log_sum = sum(&|index| (x[index] - largest).exp()).ln();
        let dot = sum(&|index| dy[index] * y[index]);
        let total = sum(&|index| dy[index]);
        let total_magnitude = sum(&|index| dy[index].abs());
        for &index in &row {
            let logarithm = x[index] - largest - log_sum;
            // The rounding of the difference from the largest grows with that difference.
            let magnitude = 1.0 + logarithm.abs().min(200.0);
            let probability = log_y[index].exp();
            expected[0][index] = Exact { value: logarithm.exp(), magnitude: logarithm.exp() * magnitude };
            expected[1][index] = Exact { value: logarithm, magnitude: 1.0 + logarithm.abs() };
            expected[2][index] = Exact { value: y[index] * (dy[index] - dot), magnitude: 2.0 * y[index] };
            expected[3][index] =
                Exact { value: dy[index] - probability * total, magnitude: 1.0 + probability * total_magnitude };
        }
    }
    let grad_input = ops::softmax_backward(&probabilities, &gradient, axis)?;
    let grad_logarithms_input = ops::log_softmax_backward(&logarithms, &gradient, axis)?;
    for (case, found) in [probabilities, logarithms, grad_input, grad_logarithms_input].iter().enumerate() {
        assert_eq!(found.shape(), input.shape());
        assert_rounded(found, &expected[case], 12.0, (case, input, axis));
    }
    Ok(())
}

pub fn check_softmaxes(device: &Device) -> Result<()> {
    const MASKED: f32 = f32::NEG_INFINITY;
    let special_rows = [
        [1.0, MASKED, 2.0],
        [MASKED, MASKED, -3e4],
        [MASKED; 3],
        [1.0, f32::INFINITY, 2.0],
        [1.0, 2.0, f32::NAN],
        [6e4, -6e4, 6e4],
        [0.0, -95.0, -200.0],
    ];
    for dtype in FLOATS {
        for (shape, axis) in CASES {
            check_softmaxes_of(&scaled(&random_in(device, shape, dtype, 0), 5.0), axis)?;
        }
        check_softmaxes_of(&Tensor::from_f32(device, &[7, 3], dtype, special_rows.as_flattened())?, 1)?;
    }
    Ok(())
}

fn check_running_sums_of(input: &Tensor, axis: usize) -> Result<()> {
    let terms = widened(input);
    let mut from_first = vec![Exact::default(); terms.len()];
    let mut from_last = from_first.clone();
    for mut row in rows_along(input.shape(), axis) {
        for expected in [&mut from_first, &mut from_last] {
            let mut sum = Exact::default();
            for &index in &row {
                sum += terms[index];
                expected[index] = sum;
            }
            row.reverse();
        }
    }
    assert_rounded(&ops::cumsum(input, axis)?, &from_first, 8.0, (input, axis));
    assert_rounded(&ops::cumsum_backward(input, axis)?, &from_last, 8.0, (input, axis));
    Ok(())
}

pub fn check_running_sums(device: &Device) -> Result<()> {
    for dtype in FLOATS {
        for (shape, axis) in CASES {
            check_running_sums_of(&random_in(device, shape, dtype, 0), axis)?;
        }
    }
    // These reach only the sums that they are part of.
    for special in [f32::NEG_INFINITY, f32::NAN] {
        let mut row = [1.0; 301];
        row[150] = special;
        check_running_sums_of(&tensor(device, &[301], &row), 0)?;
    }
    // A sum that stayed in f32 would drift.
    check_running_sums_of(&full(device, &[20_000], 0.1), 0)
}

pub fn check_independence(device: &Device) -> Result<()> {
    let operations: [fn(&Tensor, usize) -> Result<Tensor>; 7] = [
        ops::softmax,
        ops::log_softmax,
        ops::cumsum,
        ops::cumsum_backward,
        |x, axis| ops::softmax_backward(x, x, axis),
        |x, axis| ops::log_softmax_backward(x, x, axis),
        |x, axis| Ok(ops::top_k(x, 9, axis)?.values),
    ];
    let rows = random(device, &[5, 147], 0);
    for operation in operations {
        let together = operation(&rows, 1)?;
        let alone = operation(&ops::narrow(&rows, 0, 3..4)?, 1)?;
        let as_columns = ops::transpose(&operation(&ops::transpose(&rows, 0, 1)?, 0)?, 0, 1)?;
        assert_identical(&[alone, as_columns], &[ops::narrow(&together, 0, 3..4)?, together]);
    }
    Ok(())
}

#[test]
fn softmaxes_are_right() -> Result<()> {
    on_every_cpu(check_softmaxes)?;
    check_softmaxes_of(&scaled(&random(&cpu(), &[1, 70_001], 0), 5.0), 1)
}

#[test]
fn running_sums_are_right() -> Result<()> {
    on_every_cpu(check_running_sums)
}

#[test]
fn a_rows_bits_depend_on_neither_the_other_rows_nor_the_axis() -> Result<()> {
    on_every_cpu(check_independence)
}

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    let input = scaled(&random(&cpu(), &[3, 4, 5], 0), 2.0);
    for axis in 0..3 {
        let probabilities = ops::softmax(&input, axis)?;
        let logarithms = ops::log_softmax(&input, axis)?;
        assert_is_gradient(&input, |x| ops::softmax(x, axis), |dy| ops::softmax_backward(&probabilities, dy, axis), 0);
        let backward = |gradient: &Tensor| ops::log_softmax_backward(&logarithms, gradient, axis);
        assert_is_gradient(&input, |x| ops::log_softmax(x, axis), backward, 1);
        assert_is_gradient(&input, |x| ops::cumsum(x, axis), |gradient| ops::cumsum_backward(gradient, axis), 2);
    }
    Ok(())
}

#[test]
fn bad_input_is_refused() {
    let device = cpu();
    let x = full(&device, &[2, 3], 1.0);
    assert_refused(ops::softmax(&x, 2), &["softmax", "no axis 2"]);
    assert_refused(ops::log_softmax(&indices(&device, &[1], &[1]), 0), &["log_softmax", "int32"]);
    assert_refused(ops::softmax_backward(&x, &full(&device, &[3], 1.0), 1), &["softmax", "gradient"]);
    assert_refused(ops::log_softmax_backward(&x, &x, usize::MAX), &["log_softmax", "no axis"]);
    assert_refused(ops::cumsum(&full(&device, &[], 1.0), 0), &["cumsum", "no axis 0"]);
    assert_refused(ops::cumsum_backward(&indices(&device, &[1], &[1]), 0), &["cumsum", "gradient", "int32"]);
}
