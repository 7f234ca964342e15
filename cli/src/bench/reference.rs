//! Checking a case's results, at the size that is timed, against those of the CPU.

use anyhow::{Result, ensure};
use ottava::prelude::*;
use ottava::{CpuOptions, InstructionSet, Operand, fp8};

use super::timing::{Benchmark, Place, Subject};
use crate::tolerance::{distance, norm};

/// Runs one step of `subject`, and returns the share of its results' rows that are off by more than `tolerance`.
///
/// Rows are judged apart, since one wrong tile would vanish in the norm of a large result.
pub fn error_rate<B: Benchmark>(
    bench: &B,
    case: &B::Case,
    subject: &mut Subject<'_>,
    place: Place<'_>,
    tolerance: f64,
) -> Result<f64> {
    let found = results(subject)?;
    let cpu = match place.mesh.device().card_name() {
        Some(_) => CpuOptions::default(),
        None => CpuOptions::default().instruction_set(InstructionSet::Scalar),
    };
    let mesh = Mesh::new(&cpu.build()?, Vec::new())?;
    let on_cpu = Place { mesh: &mesh, parallel: &Parallel::default(), ..place };
    let expected = results(&mut bench.subject(case, on_cpu)?)?;
    ensure!(found.len() == expected.len() && !found.is_empty(), "there are no results to compare");
    let mut rows = 0;
    let mut wrong = 0;
    for (found, expected) in found.iter().zip(&expected) {
        let columns = expected.shape().columns();
        let expected = values(expected)?;
        rows += expected.len() / columns;
        wrong += wrong_rows(&values(found)?, &expected, columns, tolerance);
    }
    Ok(wrong as f64 / rows as f64)
}

fn results(subject: &mut Subject<'_>) -> Result<Vec<Operand>> {
    (subject.prepare)()?;
    (subject.step)()
}

/// The dense values, or else those of each FP8 copy in turn.
fn values(operand: &Operand) -> Result<Vec<f32>> {
    let Some(quantized) = operand.quantized() else { return Ok(operand.clone().into_dense()?.to_f32()?) };
    let mut values = Vec::new();
    for copy in [quantized.rowwise(), quantized.columnwise()].into_iter().flatten() {
        values.extend(fp8::dequantize(copy, DType::F32)?.to_f32()?);
    }
    Ok(values)
}

/// A small row counts as one of the usual size. NaN is wrong.
fn wrong_rows(found: &[f32], expected: &[f32], columns: usize, tolerance: f64) -> usize {
    let usual = norm(expected) / ((expected.len() / columns) as f64).sqrt();
    let is_right = |(found, expected)| distance(found, expected) <= tolerance * norm(expected).max(usual);
    found.chunks(columns).zip(expected.chunks(columns)).filter(|&rows| !is_right(rows)).count()
}

#[cfg(test)]
mod tests {
    use super::wrong_rows;

    #[test]
    fn one_wrong_element_of_a_large_result_is_found() {
        let expected = vec![1.0; 100 * 1000];
        let mut found = expected.clone();
        found[0] = 1.2;
        found[150] = 0.0;
        found[99_999] = f32::NAN;
        assert_eq!(wrong_rows(&found, &expected, 100, 0.03), 2);
    }
}
