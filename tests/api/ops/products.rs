//! `batched_matmul`.

use super::*;

/// The shapes of both operands and of the result.
const SHAPES: [[&[usize]; 3]; 16] = [
    [&[50, 3, 4], &[50, 4, 2], &[50, 3, 2]],
    [&[2, 5, 35], &[2, 35, 19], &[2, 5, 19]],
    [&[2, 131, 3], &[2, 3, 18], &[2, 131, 18]],
    [&[2, 2, 3], &[2, 3, 133], &[2, 2, 133]],
    [&[2, 1, 5, 8], &[3, 8, 24], &[2, 3, 5, 24]],
    [&[2, 1, 2, 1, 2, 3], &[2, 1, 2, 3, 1], &[2, 2, 2, 2, 2, 1]],
    [&[3, 2, 5, 7], &[7, 4], &[3, 2, 5, 4]],
    [&[5, 7], &[1, 1, 7, 4], &[1, 1, 5, 4]],
    [&[5, 7], &[3, 7, 4], &[3, 5, 4]],
    [&[7], &[3, 7, 4], &[3, 4]],
    [&[3, 5, 7], &[7], &[3, 5]],
    [&[601], &[601], &[]],
    [&[0, 2, 3], &[1, 3, 4], &[0, 2, 4]],
    [&[2, 3], &[0, 3, 4], &[0, 2, 4]],
    [&[2, 3, 0], &[2, 0, 4], &[2, 3, 4]],
    [&[2, 0, 3], &[2, 3, 4], &[2, 0, 4]],
];

fn check_product(device: &Device, dtype: DType, shapes: [&[usize]; 3]) -> Result<()> {
    let [a, b, gradient] = [0, 1, 2].map(|index| random_in(device, shapes[index], dtype, index as u64));
    let [a_values, b_values, gradients] = [&a, &b, &gradient].map(widened);

    // A vector is given its missing axis.
    let a_shape = if let [k] = *shapes[0] { vec![1, k] } else { shapes[0].to_vec() };
    let b_shape = if let [k] = *shapes[1] { vec![k, 1] } else { shapes[1].to_vec() };
    let (a_batch, &[m, k]) = a_shape.split_last_chunk().unwrap();
    let (b_batch, &[_, n]) = b_shape.split_last_chunk().unwrap();
    let batch = &shapes[2][..a_batch.len().max(b_batch.len())];

    let mut expected = [&gradients, &a_values, &b_values].map(|values| vec![Exact::default(); values.len()]);
    for (product, at) in coordinates(batch).enumerate() {
        let first_a_row = index_of(a_batch, &at) * m;
        let first_b_row = index_of(b_batch, &at) * k;
        for element in 0..m * n {
            let index = product * m * n + element;
            for step in 0..k {
                let a_index = (first_a_row + element / n) * k + step;
                let b_index = (first_b_row + step) * n + element % n;
                expected[0][index] += a_values[a_index] * b_values[b_index];
                expected[1][a_index] += gradients[index] * b_values[b_index];
                expected[2][b_index] += gradients[index] * a_values[a_index];
            }
        }
    }
    let (grad_a, grad_b) = ops::batched_matmul_backward(&a, &b, &gradient)?;
    let found = [ops::batched_matmul(&a, &b)?, grad_a, grad_b];
    for ((found, expected), like) in found.iter().zip(&expected).zip([&gradient, &a, &b]) {
        assert_eq!((found.shape(), found.dtype()), (like.shape(), dtype));
        assert_rounded(found, expected, 16.0, shapes);
    }
    Ok(())
}

pub fn check_values(device: &Device) -> Result<()> {
    for dtype in FLOATS {
        SHAPES.into_iter().try_for_each(|shapes| check_product(device, dtype, shapes))?;
    }
    Ok(())
}

pub fn check_independence(device: &Device) -> Result<()> {
    for (dtype, k, n) in [(DType::F32, 290, 21), (DType::BF16, 45, 21), (DType::F16, 9, 5)] {
        let a = random_in(device, &[3, 11, k], dtype, 0);
        let b = random_in(device, &[3, k, n], dtype, 1);
        let one_row = |matrices: &Tensor| ops::narrow(&ops::narrow(matrices, 0, 1..2)?, 1, 7..8);
        let alone = ops::batched_matmul(&one_row(&a)?, &ops::narrow(&b, 0, 1..2)?)?;
        assert_identical(&[alone], &[one_row(&ops::batched_matmul(&a, &b)?)?]);
    }
    Ok(())
}

#[test]
fn products_and_their_gradients_are_right() -> Result<()> {
    on_every_cpu(check_values)?;
    // Each product has several blocks.
    check_product(&cpu(), DType::BF16, [&[2, 1100, 2], &[2, 2, 390], &[2, 1100, 390]])
}

#[test]
fn a_rows_bits_depend_on_neither_the_other_rows_nor_the_batch() -> Result<()> {
    on_every_cpu(check_independence)
}

#[test]
fn gradients_match_finite_differences() {
    let device = cpu();
    for [a_shape, b_shape, _] in &SHAPES[4..11] {
        let a = random(&device, a_shape, 0);
        let b = random(&device, b_shape, 1);
        let backward = |gradient: &Tensor| ops::batched_matmul_backward(&a, &b, gradient);
        assert_is_gradient(&a, |a| ops::batched_matmul(a, &b), |gradient| Ok(backward(gradient)?.0), a_shape);
        assert_is_gradient(&b, |b| ops::batched_matmul(&a, b), |gradient| Ok(backward(gradient)?.1), b_shape);
    }
}

#[test]
fn bad_input_is_refused() {
    let device = cpu();
    let ones = |shape: &[usize]| full(&device, shape, 1.0);
    let a = ones(&[2, 3, 4]);
    assert_refused(ops::batched_matmul(&a, &a), &["batched_matmul", "[2, 3, 4]", "[.., k, n]"]);
    assert_refused(ops::batched_matmul(&a, &ones(&[3, 4, 5])), &["batched_matmul", "do not broadcast"]);
    assert_refused(ops::batched_matmul(&ones(&[]), &ones(&[])), &["batched_matmul", "[]"]);
    assert_refused(ops::batched_matmul(&a, &random_in(&device, &[4], DType::F16, 0)), &["float16"]);
    assert_refused(ops::batched_matmul_backward(&a, &ones(&[4, 5]), &a), &["gradient", "[2, 3, 5]"]);
    assert_refused(ops::batched_matmul(&ones(&[1 << 40, 0]), &ones(&[0, 1 << 40])), &["overflows"]);
}
