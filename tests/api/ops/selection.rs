//! `top_k` and `take_along_axis`.

use super::along_axis::CASES;
use super::*;

pub fn check_top_k_of(input: &Tensor, k: usize, axis: usize) -> Result<()> {
    let mut shape = input.shape().to_vec();
    shape[axis] = k;
    // Zeros of either sign tie, as do all NaN.
    let ranked: Vec<_> = values(input).iter().map(|x| if x.is_nan() { f32::NAN.abs() } else { x + 0.0 }).collect();
    let mut expected_indices = vec![0; shape.iter().product()];
    let mut sources = vec![0; expected_indices.len()];
    for (row, results) in rows_along(input.shape(), axis).iter().zip(rows_along(&shape, axis)) {
        let mut order: Vec<usize> = (0..row.len()).collect();
        order.sort_by(|&a, &b| ranked[row[b]].total_cmp(&ranked[row[a]]));
        for (result, index) in results.into_iter().zip(order) {
            expected_indices[result] = index as i32;
            sources[result] = row[index];
        }
    }
    let found = ops::top_k(input, k, axis)?;
    assert!(found.indices.to_vec::<i32>()? == expected_indices, "{input:?}, {k}, {axis}");
    assert_eq!(found.indices.shape()[..], shape);
    assert_copied(&found.values, &shape, input, sources.into_iter());
    Ok(())
}

pub fn check_top_k(device: &Device) -> Result<()> {
    for dtype in FLOATS {
        for (shape, axis) in CASES {
            for k in [0, 1, 5, usize::MAX] {
                check_top_k_of(&random_in(device, shape, dtype, 0), k.min(shape[axis]), axis)?;
            }
        }
        let special = [&SPECIAL_VALUES[..], &[-f32::NAN, 1e-7, -1e-7, 1e-40], &SPECIAL_VALUES].concat();
        for k in [1, 7, 11, 18] {
            check_top_k_of(&Tensor::from_f32(device, &[18], dtype, &special)?, k, 0)?;
        }
    }
    let rising: Vec<f32> = (0..700).map(|step| (step / 3) as f32).collect();
    check_top_k_of(&tensor(device, &[700], &rising), 40, 0)?;
    check_top_k_of(&full(device, &[2, 300], f32::NEG_INFINITY), 70, 1)
}

pub fn check_take(device: &Device) -> Result<()> {
    // The shapes of the input and of the indices, and the axis.
    let cases: [(&[usize], &[usize], usize); 8] = [
        (&[3, 37], &[3, 5], 1),
        (&[2, 7], &[2, 1301], 1),
        (&[6, 5], &[9, 5], 0),
        (&[2, 5, 3], &[2, 4, 3], 1),
        (&[3, 4, 5], &[2, 6, 3], 1),
        (&[2, 1, 2, 4, 1, 2], &[2, 1, 2, 1, 1, 2], 3),
        (&[3, 4], &[3, 0], 1),
        (&[0, 4], &[0, 2], 1),
    ];
    for (shape, index_shape, axis) in cases {
        let mut rng = Rng::with_seed(0);
        let picks: Vec<i32> = coordinates(index_shape).map(|_| rng.i32(0..shape[axis] as i32)).collect();
        let source_of = |(mut at, &pick): (Vec<usize>, &i32)| {
            at[axis] = pick as usize;
            index_of(shape, &at)
        };
        let sources: Vec<usize> = coordinates(index_shape).zip(&picks).map(source_of).collect();
        let picks = indices(device, index_shape, &picks);
        for dtype in [DType::F32, DType::BF16, DType::I32, DType::Bool] {
            let input = arbitrary(device, shape, dtype, 0)?;
            assert_copied(&ops::take_along_axis(&input, &picks, axis)?, index_shape, &input, sources.iter().copied());
        }
        for dtype in FLOATS {
            // The order of each sum is fixed, so its bits are known.
            let gradient = random_in(device, index_shape, dtype, 1);
            let mut sums = vec![0f32; shape.iter().product()];
            for (&source, term) in sources.iter().zip(values(&gradient)) {
                sums[source] += term;
            }
            let found = ops::take_along_axis_backward(&gradient, &picks, shape, axis)?;
            assert_identical(&[found], &[Tensor::from_f32(device, shape, dtype, &sums)?]);
        }
    }
    Ok(())
}

/// A GPU reports a bad index when its result is read.
pub fn check_bad_indices(device: &Device) -> Result<()> {
    let input = full(device, &[3, 2], 1.0);
    for bad in [-1, 3, i32::MAX] {
        let picks = indices(device, &[2, 2], &[0, bad, 2, 1]);
        let gradient = full(device, &[2, 2], 1.0);
        let words = [&format!("index {bad} at position 1"), "0..3"];
        assert_refused(ops::take_along_axis(&input, &picks, 0).and_then(|taken| taken.to_f32()), &words);
        let backward = ops::take_along_axis_backward(&gradient, &picks, &[3, 2], 0);
        assert_refused(backward.and_then(|sums| sums.to_f32()), &words);
    }
    let from_nothing = ops::take_along_axis(&full(device, &[0], 1.0), &indices(device, &[1], &[0]), 0);
    assert_refused(from_nothing.and_then(|taken| taken.to_f32()), &["index 0", "0..0"]);
    Ok(())
}

#[test]
fn top_k_is_a_stable_sort() -> Result<()> {
    on_every_cpu(check_top_k)
}

#[test]
fn top_k_takes_rows_as_long_as_a_vocabulary() -> Result<()> {
    check_top_k_of(&random_in(&cpu(), &[262_145], DType::BF16, 0), 1000, 0)
}

#[test]
fn elements_are_taken_and_their_gradients_added_in_order() -> Result<()> {
    on_every_cpu(check_take)
}

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    let input = spaced(&cpu(), &[3, 4, 2], -1.0);
    for axis in 0..3 {
        let best = ops::top_k(&input, 2, axis)?.indices;
        let backward = |gradient: &Tensor| ops::take_along_axis_backward(gradient, &best, input.shape(), axis);
        assert_is_gradient(&input, |input| Ok(ops::top_k(input, 2, axis)?.values), backward, axis);
        let picks = indices(input.device(), &[2, 2, 2], &[0, 1, 0, 1, 1, 1, 0, 0]);
        let backward = |gradient: &Tensor| ops::take_along_axis_backward(gradient, &picks, input.shape(), axis);
        assert_is_gradient(&input, |input| ops::take_along_axis(input, &picks, axis), backward, axis);
    }
    Ok(())
}

#[test]
fn bad_input_is_refused() -> Result<()> {
    let device = cpu();
    let x = full(&device, &[2, 3], 1.0);
    let picks = indices(&device, &[3, 1], &[0, 0, 0]);
    assert_refused(ops::top_k(&x, 4, 1), &["top_k", "k is 4", "3 elements"]);
    assert_refused(ops::top_k(&x, 1, 2), &["top_k", "no axis 2"]);
    assert_refused(ops::top_k(&picks, 1, 0), &["top_k", "int32"]);
    assert_refused(ops::top_k(&full(&device, &[0, 1 << 31], 0.0), 1, 1), &["top_k", "limit"]);
    assert_refused(ops::take_along_axis(&x, &x, 0), &["take_along_axis", "int32"]);
    assert_refused(ops::take_along_axis(&x, &picks, 1), &["take_along_axis", "[3, 1]", "[2, 3]"]);
    assert_refused(ops::take_along_axis(&x, &picks.reshape(&[3])?, 1), &["take_along_axis", "as many axes"]);
    assert_refused(ops::take_along_axis_backward(&x, &picks, &[2, 3], 0), &["take_along_axis", "gradient"]);
    assert_refused(ops::take_along_axis_backward(&x, &picks, &[2, 3], 5), &["no axis 5"]);
    check_bad_indices(&device)
}
