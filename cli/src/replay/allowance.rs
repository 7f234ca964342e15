//! What a case's bounds, which assume sums in f32, must add for a GPU's FP8 sums.

use std::collections::BTreeMap;
use std::f64::consts::SQRT_2;

use anyhow::Result;
use ottava::prelude::Parallel;
use ottava::{Device, fp8};

use super::case::Case;
use super::run;
use crate::tolerance::{distance, norm, of_rounding};

/// For each result. It is zero on a CPU, and there is none without a recipe.
pub fn for_tensor_cores(case: &Case, device: &Device, seed: u64) -> Result<BTreeMap<String, f64>> {
    let Some(recipe) = case.recipe else { return Ok(BTreeMap::new()) };
    let longest_sum = case.given.values().flat_map(|tensor| [tensor.shape().rows(), tensor.shape().columns()]).max();
    let sum_error = fp8::sum_error(device, recipe, longest_sum.unwrap_or(0));
    // The case's own bounds allow for what the rounding of its dtype does to later casts.
    let casts = if sum_error > of_rounding(case.dtype) { casts_of_sums(&case.module) } else { 0 };
    let without_fp8 = match casts {
        0 => BTreeMap::new(),
        _ => run::run(case, None, &Device::cpu()?, &Parallel::default(), seed)?.tensors,
    };
    let mut allowances = BTreeMap::new();
    for (name, (expected, _)) in &case.expected {
        let expected = expected.to_f32()?;
        let mut allowance = sum_error * norm(&expected);
        if let Some(exact) = without_fp8.get(name) {
            allowance = after_casts(allowance, distance(&exact.to_f32()?, &expected), casts);
        }
        allowances.insert(name.clone(), allowance);
    }
    Ok(allowances)
}

/// How often in a row a GEMM's result is cast for the next GEMM. A cast behind a residual is not counted, since most
/// of what it casts has met no GEMM.
fn casts_of_sums(module: &str) -> usize {
    match module {
        "TransformerLayer" => 2,
        "MLP" | "LayerNormMLP" | "MultiheadAttention" | "MoE" => 1,
        _ => 0,
    }
}

/// What `error` grows to, in a result that FP8's rounding moves by `fp8_error`.
///
/// With steps of s between FP8 values, an error of e sends the share e / s of them to their other neighbour, which makes
/// an error of √(e s). Rounding itself errs by s / √12. At worst the two roundings are independent.
fn after_casts(error: f64, fp8_error: f64, casts: usize) -> f64 {
    let step = 12f64.sqrt() * fp8_error;
    let grown = (0..casts).fold(error, |error, _| (error * step).sqrt());
    grown.min(SQRT_2 * fp8_error).max(error)
}
