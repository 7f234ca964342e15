//! How far a result may be from a reference. Each tolerance is relative to the L2 norm of the reference.

use ottava::DType;

/// For a whole layer in FP8. A tiny difference in a value before a cast can make it round to the other of its two FP8
/// neighbours, which in E5M2 is up to a quarter of the value away.
pub const FP8_LAYER_TOLERANCE: f64 = 0.25;

/// For results that differ only by rounding in `dtype`. The parity cases use the same bounds.
pub fn rounding_tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 3e-2,
        DType::F16 => 4e-3,
        _ => 2e-5,
    }
}

pub fn l2_norm(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// The L2 norm of the difference. If either holds a NaN it is a positive NaN, which `total_cmp` sorts last.
pub fn l2_distance(actual: &[f32], expected: &[f32]) -> f64 {
    let squares = actual.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2));
    squares.sum::<f64>().sqrt().abs()
}
