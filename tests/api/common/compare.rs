//! The comparison of tensors that all tests share. Every comparison fails on NaN.
//!
//! # Two bounds
//!
//! A result must be within its tolerance `t` in the L2 norm: `‖found - expected‖ <= t ‖expected‖`. That sees a small
//! error in every element, such as a wrong scale. But it lets one of `n` elements be off by `t √n` times the RMS, so
//! each element has a bound of its own too:
//!
//! ```text
//! |found - expected| <= λ(n) · (t + u + s / √k) · scale
//! ```
//!
//! - An element's error is a sum of many bounded rounding errors. Taking those as independent and of mean zero, as in
//!   probabilistic rounding error analysis, Hoeffding's inequality says that it exceeds `λ` times their root sum of
//!   squares with a probability of at most `2 exp(-λ² / 2)`. For all `n` elements to pass except with probability `p`,
//!   **`λ(n) = √(2 ln(2n / p))`**. That is 5.4 for one element, and 7.5 for a million.
//! - **`t`** stands for that root sum of squares, relative to the result. It is where a test accounts for the length of
//!   its sums, the conditioning of its layers and, by adding `fp8::sum_error`, the tensor cores' truncation.
//! - **`u`** is the unit roundoff of the result's dtype. Two nearly equal values can round to neighbours, which are up
//!   to `2u` apart. That is rare enough for `t` to be less than `u`, but the element where it happens needs room.
//! - **`s / √k`** applies where two runs cast nearly equal values to FP8, so that a code can flip to its neighbour.
//!   That changes one term of a sum by up to the format's relative step `s`, and each of `k` terms of both signs is
//!   about `1 / √k` of their sum.
//! - **`scale`** is the size of the terms that made the element, which cancellation can leave far smaller. Element
//!   `(i, j)` of a GEMM has terms in proportion to the norms of row `i` and column `j` of its operands. So the scale is
//!   the result's RMS, times the factors by which the element's row and column exceed that, and at least the element.
//!
//! A single GEMM needs none of these assumptions, and [`super::exact`] gives it a worst-case bound as well.

use std::fmt::Debug;

use super::*;

/// The chance `p` that a correct tensor has an element past its bound. Tests are seeded, so no run differs by chance.
const FALSE_ALARM_PROBABILITY: f64 = 1e-6;
/// In a list, a result that cancels to nearly zero is judged as if its norm were this fraction of the largest.
const MIN_NORM_FRACTION: f64 = 0.01;

/// How far a result may be from the expected one. A bare number converts to a relative L2 tolerance.
#[derive(Clone, Copy)]
pub struct Tolerance {
    /// `t` in the module's formula.
    relative_l2: f64,
    /// `s / √k` in the module's formula.
    fp8_flip: f64,
}

impl From<f64> for Tolerance {
    fn from(relative_l2: f64) -> Self {
        Self { relative_l2, fp8_flip: 0.0 }
    }
}

impl Tolerance {
    /// For runs that may differ in a few codes of `recipe`, which go into sums of at least `k` terms.
    pub fn with_fp8_flips(relative_l2: f64, recipe: Option<Recipe>, k: usize) -> Self {
        // No operand has a coarser format than the gradient.
        let step = recipe.map_or(0.0, |recipe| 2.0 * unit_roundoff(recipe.format().dtype(ottava::fp8::Role::Gradient)));
        Self { relative_l2, fp8_flip: step / (k as f64).sqrt() }
    }
}

/// The largest relative error of rounding a value in the normal range to `dtype`. Integers are exact.
pub fn unit_roundoff(dtype: DType) -> f64 {
    let significand_bits = match dtype {
        DType::F32 => 24,
        DType::F16 => 11,
        DType::BF16 => 8,
        DType::E4M3 => 4,
        DType::E5M2 => 3,
        DType::E2M1X2 => 2,
        _ => return 0.0,
    };
    0.5f64.powi(significand_bits)
}

#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: impl Into<Tolerance>) {
    if let Err(mismatch) = compare(found, expected, tolerance.into(), 0.0) {
        panic!("{mismatch}");
    }
}

/// Compares two lists of results. As in the parity cases, one near zero is judged against 1% of the largest norm.
#[track_caller]
pub fn assert_all_close(found: &[Tensor], expected: &[Tensor], tolerance: impl Into<Tolerance>, case: impl Debug) {
    assert_eq!(found.len(), expected.len());
    let tolerance = tolerance.into();
    let mut min_norm = 0.0;
    if tolerance.relative_l2 > 0.0 {
        min_norm = MIN_NORM_FRACTION * expected.iter().map(l2_norm).fold(0.0, f64::max);
    }
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        if let Err(mismatch) = compare(found, expected, tolerance, min_norm) {
            panic!("in result {index}, {mismatch}: {case:?}");
        }
    }
}

#[track_caller]
pub fn assert_identical(found: &[Tensor], expected: &[Tensor]) {
    assert_all_close(found, expected, 0.0, "the values must be the same");
}

/// Applies both bounds, taking the norm of `expected` to be at least `min_norm`.
#[track_caller]
fn compare(found: &Tensor, expected: &Tensor, tolerance: Tolerance, min_norm: f64) -> Result<(), String> {
    assert_eq!(found.shape(), expected.shape());
    let found_values = values(found);
    let expected_values = values(expected);
    let difference = Difference::between(&found_values, &expected_values);

    let norm = difference.expected_norm.max(min_norm);
    let allowed_l2 = tolerance.relative_l2 * norm;
    if difference.l2.is_nan() || difference.l2.is_infinite() || difference.l2 > allowed_l2 {
        return Err(format!("the L2 error is {:e}, with {allowed_l2:e} allowed", difference.l2));
    }
    if difference.largest == 0.0 {
        return Ok(());
    }

    let count = expected_values.len() as f64;
    let lambda = (2.0 * (2.0 * count / FALSE_ALARM_PROBABILITY).ln()).sqrt();
    let roundoff = unit_roundoff(found.dtype()).max(unit_roundoff(expected.dtype()));
    let relative_bound = lambda * (tolerance.relative_l2 + roundoff + tolerance.fp8_flip);
    let rms = norm / count.sqrt();
    // No element's scale is below the RMS, so most comparisons need not work the scales out.
    if difference.largest <= relative_bound * rms {
        return Ok(());
    }

    let columns = expected.shape().last().copied().unwrap_or(1);
    for (index, scale) in element_scales(&expected_values, columns, rms).into_iter().enumerate() {
        let found = found_values[index];
        let expected = expected_values[index];
        let allowed = relative_bound * scale;
        if (f64::from(found) - f64::from(expected)).abs() > allowed {
            let position = [index / columns, index % columns];
            return Err(format!("element {position:?} is {found:e}, not within {allowed:e} of {expected:e}"));
        }
    }
    Ok(())
}

/// `scale` in the module's formula, for each element of a row-major matrix.
fn element_scales(matrix: &[f32], columns: usize, rms: f64) -> Vec<f64> {
    let rows = matrix.len() / columns;
    let mut row_squares = vec![0.0; rows];
    let mut column_squares = vec![0.0; columns];
    for (index, &value) in matrix.iter().enumerate() {
        let square = f64::from(value) * f64::from(value);
        row_squares[index / columns] += square;
        column_squares[index % columns] += square;
    }

    let excess_over_rms = |squares: f64, count: usize| ((squares / count as f64).sqrt() / rms).max(1.0);
    let scale = |(index, &value): (usize, &f32)| {
        let row_factor = excess_over_rms(row_squares[index / columns], columns);
        let column_factor = excess_over_rms(column_squares[index % columns], rows);
        (rms * row_factor * column_factor).max(f64::from(value).abs())
    };
    matrix.iter().enumerate().map(scale).collect()
}

/// What one pass over two lists of values measures.
struct Difference {
    /// The L2 norm of the difference.
    l2: f64,
    /// The largest absolute difference in one element.
    largest: f64,
    expected_norm: f64,
}

impl Difference {
    // Tests are built without optimisation, where an indexed loop is several times faster than iterators.
    fn between(found: &[f32], expected: &[f32]) -> Self {
        let mut error_squares = 0.0;
        let mut largest_square = 0.0;
        let mut expected_squares = 0.0;
        let count = expected.len();
        let mut index = 0;
        while index < count {
            let value = expected[index] as f64;
            let error = found[index] as f64 - value;
            error_squares += error * error;
            expected_squares += value * value;
            if error * error > largest_square {
                largest_square = error * error;
            }
            index += 1;
        }
        Self { l2: error_squares.sqrt(), largest: f64::sqrt(largest_square), expected_norm: expected_squares.sqrt() }
    }
}

/// The L2 norm of `a - b`.
#[track_caller]
pub fn distance(a: &Tensor, b: &Tensor) -> f64 {
    assert_eq!(a.shape(), b.shape());
    Difference::between(&values(a), &values(b)).l2
}

pub fn l2_norm(tensor: &Tensor) -> f64 {
    let elements = values(tensor);
    dot_in_f64(&elements, &elements).sqrt()
}

#[track_caller]
pub fn dot(a: &Tensor, b: &Tensor) -> f64 {
    assert_eq!(a.shape(), b.shape());
    dot_in_f64(&values(a), &values(b))
}

/// The inner loop of the exact GEMMs. Without optimisation, slice patterns are the one way to walk a slice that costs
/// neither a call nor a bounds check for each element.
pub(super) fn dot_in_f64(mut a: &[f32], mut b: &[f32]) -> f64 {
    let mut sum = 0.0;
    while let (&[a0, a1, a2, a3, ref a_tail @ ..], &[b0, b1, b2, b3, ref b_tail @ ..]) = (a, b) {
        sum += a0 as f64 * b0 as f64 + a1 as f64 * b1 as f64 + a2 as f64 * b2 as f64 + a3 as f64 * b3 as f64;
        a = a_tail;
        b = b_tail;
    }
    while let (&[a0, ref a_tail @ ..], &[b0, ref b_tail @ ..]) = (a, b) {
        sum += a0 as f64 * b0 as f64;
        a = a_tail;
        b = b_tail;
    }
    sum
}
