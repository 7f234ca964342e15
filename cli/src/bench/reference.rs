//! Checks a case's outputs against those of the CPU, at the very size that is timed.

use anyhow::{Result, ensure};
use ottava::prelude::*;
use ottava::{CpuOptions, InstructionSet, Operand, fp8};

use super::benchmark::{Benchmark, RankContext, TimedStep};
use crate::runtime::is_gpu;
use crate::tolerance::{l2_distance, l2_norm};

/// Runs `step` once, and returns the fraction of its outputs' rows that are off by more than `tolerance`.
///
/// Each row is judged on its own, since one wrong tile would vanish in the norm of a large output.
pub fn error_rate<B: Benchmark>(
    bench: &B,
    case: &B::Case,
    step: &mut TimedStep<'_>,
    rank: RankContext<'_>,
    tolerance: f64,
) -> Result<f64> {
    let actual_outputs = run_once(step)?;

    let mut cpu_options = CpuOptions::default();
    if !is_gpu(rank.mesh.device()) {
        // The CPU's vector code cannot be its own reference.
        cpu_options = cpu_options.instruction_set(InstructionSet::Scalar);
    }
    let cpu_mesh = Mesh::new(&cpu_options.build()?, Vec::new())?;
    let cpu_rank = RankContext { mesh: &cpu_mesh, parallel: &Parallel::default(), seed: rank.seed };
    let expected_outputs = run_once(&mut bench.build_step(case, cpu_rank)?)?;
    ensure!(
        actual_outputs.len() == expected_outputs.len() && !actual_outputs.is_empty(),
        "there are no results to compare"
    );

    let mut rows = 0;
    let mut wrong_rows = 0;
    for (actual, expected) in actual_outputs.iter().zip(&expected_outputs) {
        let columns = expected.shape().columns();
        let expected = to_f32(expected)?;
        rows += expected.len() / columns;
        wrong_rows += count_wrong_rows(&to_f32(actual)?, &expected, columns, tolerance);
    }
    Ok(wrong_rows as f64 / rows as f64)
}

fn run_once(step: &mut TimedStep<'_>) -> Result<Vec<Operand>> {
    (step.prepare)()?;
    (step.run)()
}

/// The dense values. For an FP8 operand, those of its rowwise copy and then those of its columnwise one.
fn to_f32(operand: &Operand) -> Result<Vec<f32>> {
    let Some(quantized) = operand.quantized() else { return Ok(operand.clone().into_dense()?.to_f32()?) };
    let mut values = Vec::new();
    for copy in [quantized.rowwise(), quantized.columnwise()].into_iter().flatten() {
        values.extend(fp8::dequantize(copy, DType::F32)?.to_f32()?);
    }
    Ok(values)
}

/// A row with a NaN is wrong. A row's error is measured against its own norm, or against the root mean square of
/// all rows' norms if that is larger.
fn count_wrong_rows(actual: &[f32], expected: &[f32], columns: usize, tolerance: f64) -> usize {
    let rows = expected.len() / columns;
    let rms_norm_of_rows = l2_norm(expected) / (rows as f64).sqrt();
    let is_right = |actual_row, expected_row| {
        l2_distance(actual_row, expected_row) <= tolerance * l2_norm(expected_row).max(rms_norm_of_rows)
    };
    let row_pairs = actual.chunks(columns).zip(expected.chunks(columns));
    row_pairs.filter(|&(actual_row, expected_row)| !is_right(actual_row, expected_row)).count()
}

#[cfg(test)]
mod tests {
    use super::count_wrong_rows;

    #[test]
    fn one_wrong_element_of_a_large_result_is_found() {
        let expected = vec![1.0; 100 * 1000];
        let mut actual = expected.clone();
        actual[0] = 1.2;
        actual[150] = 0.0;
        actual[99_999] = f32::NAN;
        assert_eq!(count_wrong_rows(&actual, &expected, 100, 0.03), 2);
    }
}
