//! The comparisons themselves: each must see one wrong element that an L2 bound alone lets through.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;

const ROWS: usize = 300;
const COLUMNS: usize = 256;

/// A copy of `matrix` in which `error` is added to the element at `[row, column]`.
fn plant(matrix: &Tensor, [row, column]: [usize; 2], error: f32) -> Tensor {
    let mut elements = values(matrix);
    elements[row * matrix.shape()[1] + column] += error;
    Tensor::from_f32(matrix.device(), matrix.shape(), matrix.dtype(), &elements).unwrap()
}

#[track_caller]
fn assert_passes_in_l2(found: &Tensor, expected: &Tensor, tolerance: f64) {
    assert!(distance(found, expected) <= tolerance * l2_norm(expected));
}

#[track_caller]
fn assert_panics_with(words: &str, comparison: impl FnOnce()) {
    let panic = catch_unwind(AssertUnwindSafe(comparison)).expect_err("the comparison must fail");
    let message = panic.downcast::<String>().unwrap();
    assert!(message.contains(words), "{message}");
}

#[test]
fn one_wrong_element_fails_in_every_dtype() {
    // The tolerances are those of whole layers, which are the widest.
    for (dtype, tolerance, error) in [(DType::F32, 2e-5, 1e-3), (DType::F16, 4e-3, 0.1), (DType::BF16, 3e-2, 0.5)] {
        let expected = ops::cast(&random(&cpu(), &[ROWS, COLUMNS], 0), dtype).unwrap();
        for position in [[0, 0], [131, 77], [ROWS - 1, COLUMNS - 1]] {
            let found = plant(&expected, position, error);
            let words = format!("element {position:?}");
            assert_passes_in_l2(&found, &expected, tolerance);
            assert_panics_with(&words, || assert_close(&found, &expected, tolerance));
            assert_panics_with(&words, || {
                assert_all_close(&[found], std::slice::from_ref(&expected), tolerance, dtype)
            });
        }
    }
}

#[test]
fn one_wrong_element_fails_where_fp8_codes_may_flip() {
    let expected = random(&cpu(), &[ROWS, COLUMNS], 0);
    let tolerance = Tolerance::with_fp8_flips(0.02, Some(delayed()), 256);
    assert_close(&plant(&expected, [5, 7], 0.1), &expected, tolerance);

    let found = plant(&expected, [5, 7], 0.5);
    assert_passes_in_l2(&found, &expected, 0.02);
    assert_panics_with("element [5, 7]", || assert_close(&found, &expected, tolerance));
}

#[test]
fn a_large_row_widens_only_its_own_bounds() {
    let mut row_sizes = [1.0; ROWS];
    row_sizes[9] = 30.0;
    let device = cpu();
    let expected = ops::multiply(&random(&device, &[ROWS, COLUMNS], 0), &tensor(&device, &[ROWS, 1], &row_sizes));
    let expected = expected.unwrap();
    assert_close(&plant(&expected, [9, 3], 1e-3), &expected, 2e-5);
    assert_panics_with("element [10, 3]", || assert_close(&plant(&expected, [10, 3], 1e-3), &expected, 2e-5));
}

#[test]
fn a_small_error_in_every_element_and_a_value_that_is_not_finite_fail_in_l2() {
    let expected = random(&cpu(), &[ROWS, COLUMNS], 0);
    assert_panics_with("L2", || assert_close(&scaled(&expected, 1.0 + 4e-5), &expected, 2e-5));
    for bad in [f32::NAN, f32::INFINITY] {
        let broken = plant(&expected, [1, 1], bad);
        assert_panics_with("L2", || assert_close(&broken, &expected, 0.1));
        assert_panics_with("L2", || assert_close(&expected, &broken, 0.1));
        assert_panics_with("L2", || assert_close(&broken, &broken, 0.0));
    }
}

/// The errors are far below what any comparison of FP8 with f32 could see.
#[test]
fn one_wrong_element_in_any_result_of_an_fp8_linear_fails_the_exact_bound() {
    let device = cpu();
    for recipe in every_fp8_recipe().into_iter().flatten() {
        let step = |recipe| LinearStep {
            linear: linear(&device, 64, 48),
            recipe,
            input: random(&device, &[80, 64], 0),
            grad_output: random(&device, &[80, 48], 1),
        };
        let exact = step(Some(recipe)).exact().unwrap();
        let results = step(Some(recipe)).run();
        let in_f32 = step(None).run();
        exact.assert_bounds(&results, recipe);

        for (index, name) in ["fprop", "dgrad", "wgrad"].into_iter().enumerate() {
            let mut found = results.clone();
            found[index] = plant(&results[index], [40, 33], 1e-3);
            assert_passes_in_l2(&found[index], &in_f32[index], 0.1);
            assert_panics_with("element [40, 33]", || exact.assert_bounds(&found, name));
        }
    }
}
