//! What the probes of a GPU's faster kernels share: their inputs, and the comparison with a reference.

use super::random::Key;
use crate::error::{Result, error};
use crate::tensor::Tensor;

/// Values in 0..1 that never repeat a pattern, so that no row can stand in for another.
pub fn uniform(seed: u64, count: usize) -> impl Iterator<Item = f32> {
    (0..count as u64).map(move |index| (Key(seed).with(index).0 >> 40) as f32 / (1 << 24) as f32)
}

/// Fails with the first element of the result called `name` that is further than `allowed` from `expected`.
pub fn compare(name: &str, found: &Tensor, expected: &Tensor, allowed: f32) -> Result<()> {
    compare_by(name, found, expected, |a, b| a == b || (a - b).abs() <= allowed)
}

/// Fails with the first element whose bits differ.
pub fn compare_bits(name: &str, found: &Tensor, expected: &Tensor) -> Result<()> {
    compare_by(name, found, expected, |a, b| a.to_bits() == b.to_bits())
}

fn compare_by(name: &str, found: &Tensor, expected: &Tensor, is_close: impl Fn(f32, f32) -> bool) -> Result<()> {
    let values = |tensor: &Tensor| match tensor.dtype().is_float() {
        true => tensor.to_f32(),
        // FP8 codes, as integers.
        false => Ok(tensor.to_bytes()?.into_iter().map(f32::from).collect()),
    };
    let mut pairs = values(found)?.into_iter().zip(values(expected)?).enumerate();
    let Some((mut index, (found, expected_value))) = pairs.find(|&(_, (a, b))| !is_close(a, b)) else { return Ok(()) };
    let mut position = expected.shape().to_vec();
    for axis in position.iter_mut().rev() {
        let size = *axis;
        *axis = index % size;
        index /= size;
    }
    let reference = if expected.device().card_name().is_some() { "the portable kernel" } else { "the CPU" };
    Err(error!(Device, "its probe", "{name}{position:?} is {found}, but {reference} gives {expected_value}"))
}
