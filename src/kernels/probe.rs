//! What the probes share: their inputs, and the comparison with a reference.
//!
//! A probe is a small self-test that one of a GPU's faster kernels must pass before it is used.

use super::random::Key;
use crate::error::{Result, error};
use crate::tensor::Tensor;

/// Pseudo-random values in 0..1. They have no period, so a kernel that reads the wrong row gives a wrong result.
pub fn uniform(seed: u64, count: usize) -> impl Iterator<Item = f32> {
    (0..count as u64).map(move |index| (Key(seed).with(index).0 >> 40) as f32 / (1 << 24) as f32)
}

/// Fails with the first element of the result called `name` that is further than `tolerance` from `expected`.
pub fn compare(name: &str, found: &Tensor, expected: &Tensor, tolerance: f32) -> Result<()> {
    compare_by(name, found, expected, |a, b| a == b || (a - b).abs() <= tolerance)
}

/// Fails with the first element whose bits differ.
pub fn compare_bits(name: &str, found: &Tensor, expected: &Tensor) -> Result<()> {
    compare_by(name, found, expected, |a, b| a.to_bits() == b.to_bits())
}

fn compare_by(name: &str, found: &Tensor, expected: &Tensor, is_close: impl Fn(f32, f32) -> bool) -> Result<()> {
    let found_values = host_values(found)?;
    let expected_values = host_values(expected)?;
    for (index, (found_value, expected_value)) in found_values.into_iter().zip(expected_values).enumerate() {
        if !is_close(found_value, expected_value) {
            let position = coordinates(expected.shape(), index);
            let reference = if expected.device().is_gpu() { "the portable kernel" } else { "the CPU" };
            return Err(error!(
                Device,
                "its probe", "{name}{position:?} is {found_value}, but {reference} gives {expected_value}"
            ));
        }
    }
    Ok(())
}

/// The values of a tensor of floats, or the bytes of one of FP8 codes.
fn host_values(tensor: &Tensor) -> Result<Vec<f32>> {
    if tensor.dtype().is_float() {
        return tensor.to_f32();
    }
    Ok(tensor.to_bytes()?.into_iter().map(f32::from).collect())
}

/// The index along each axis of the element at `flat_index`.
fn coordinates(shape: &[usize], mut flat_index: usize) -> Vec<usize> {
    let mut coordinates = vec![0; shape.len()];
    for (coordinate, size) in coordinates.iter_mut().zip(shape).rev() {
        *coordinate = flat_index % size;
        flat_index /= size;
    }
    coordinates
}
