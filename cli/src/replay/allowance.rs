//! The extra error that a GPU is allowed. A case's tolerances assume that GEMMs accumulate in f32, but FP8 tensor cores
//! accumulate with fewer bits.

use std::collections::BTreeMap;
use std::f64::consts::SQRT_2;

use anyhow::Result;
use ottava::prelude::Parallel;
use ottava::{Device, fp8};

use super::case::Case;
use super::run::run_case;
use crate::tolerance::{l2_distance, l2_norm, rounding_tolerance};

/// The L2 distance to add to each result's tolerance. They are zero on a CPU, and without a recipe the map is empty.
pub fn tensor_core_allowances(case: &Case, device: &Device, seed: u64) -> Result<BTreeMap<String, f64>> {
    let Some(recipe) = case.recipe else { return Ok(BTreeMap::new()) };
    let max_k = case.inputs.values().flat_map(|tensor| [tensor.shape().rows(), tensor.shape().columns()]).max();
    let accumulation_error = fp8::sum_error(device, recipe, max_k.unwrap_or(0));

    // The case's own tolerances already cover what errors as small as its dtype's rounding do to later casts.
    let cast_count = if accumulation_error > rounding_tolerance(case.dtype) { chained_casts(&case.module) } else { 0 };
    let mut results_without_fp8 = BTreeMap::new();
    if cast_count > 0 {
        results_without_fp8 = run_case(case, None, &Device::cpu()?, &Parallel::default(), seed)?.tensors;
    }

    let mut allowances = BTreeMap::new();
    for (name, expectation) in &case.expectations {
        let expected = expectation.tensor.to_f32()?;
        let mut allowance = accumulation_error * l2_norm(&expected);
        if let Some(result_without_fp8) = results_without_fp8.get(name) {
            let quantization_error = l2_distance(&result_without_fp8.to_f32()?, &expected);
            allowance = error_after_casts(allowance, quantization_error, cast_count);
        }
        allowances.insert(name.clone(), allowance);
    }
    Ok(allowances)
}

/// How many times in a row `module` casts one GEMM's output to FP8 for the next GEMM. A cast after a residual
/// connection does not count, since most of what it casts has been through no GEMM.
fn chained_casts(module: &str) -> usize {
    match module {
        "TransformerLayer" | "LatentAttention" => 2,
        "MLP" | "LayerNormMLP" | "Branch" | "MultiheadAttention" | "MoE" => 1,
        _ => 0,
    }
}

/// What `error` grows to over `cast_count` casts, in a result that FP8 itself moves by `quantization_error`.
///
/// If FP8 values are s apart, an error of e makes the fraction e / s of the elements round to their other neighbour,
/// which is an error of √(e s). Rounding itself errs by s / √12, which gives s. At worst the two runs round
/// independently, and then they differ by √2 times the quantisation error.
fn error_after_casts(error: f64, quantization_error: f64, cast_count: usize) -> f64 {
    let spacing = 12f64.sqrt() * quantization_error;
    let mut grown_error = error;
    for _ in 0..cast_count {
        grown_error = (grown_error * spacing).sqrt();
    }
    grown_error.min(SQRT_2 * quantization_error).max(error)
}
