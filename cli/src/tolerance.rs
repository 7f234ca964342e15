//! How far a result may be from a reference, as a share of its norm.

use ottava::DType;

/// In a whole layer some computed values round to the other FP8 neighbour, which is up to a quarter away in E5M2.
pub const FP8_LAYER: f64 = 0.25;

/// The bounds of the parity cases.
pub fn of_rounding(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 3e-2,
        DType::F16 => 4e-3,
        _ => 2e-5,
    }
}

pub fn norm(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// The norm of the difference. It is a positive NaN if either holds one.
pub fn distance(found: &[f32], expected: &[f32]) -> f64 {
    let squares = found.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2));
    squares.sum::<f64>().sqrt().abs()
}
