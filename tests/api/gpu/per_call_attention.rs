//! Top-left diagonals, given ALiBi slopes and tables of RoPE's angles, in each family of kernels.

use ottava::{AttentionProducts, GemmKernel};

use super::*;
use crate::per_call_attention::{AnglesCase, DiagonalCase, batches_past_two_rows, rotate_by_two_rows};

/// Runs every case on `model`, and checks that each launched `kernel`.
fn check_diagonals(model: &str, dtype: DType, prepare: impl Fn(&Device) -> Result<()>, kernel: &str) {
    let Some(log) = interpreter_log_of(model, &[], |gpu| {
        prepare(gpu)?;
        let tolerance = if dtype == DType::F32 { 2e-5 } else { 1e-3 };
        for case in DiagonalCase::all() {
            assert_like_cpu(gpu, tolerance, case, |device| case.run(device, dtype));
        }
        assert_eq!(gpu.rejections(), []);
        Ok(())
    }) else {
        return;
    };
    assert!(launches(&log, kernel).len() >= DiagonalCase::all().len());
}

#[test]
fn the_portable_kernels_take_either_diagonal_and_any_slopes() {
    check_diagonals("sm_89", DType::F32, |_| Ok(()), "delta");
}

#[test]
fn the_multistage_kernels_take_either_diagonal_and_any_slopes() {
    check_diagonals("sm_80", DType::F16, |gpu| gpu.pin_gemm(Some(GemmKernel::Multistage)), "multistage_keys");
}

#[test]
fn hoppers_seven_products_take_either_diagonal_and_any_slopes() {
    check_diagonals("sm_90", DType::F16, |gpu| gpu.set_attention_products(AttentionProducts::Seven), "keys_");
}

#[test]
fn hoppers_five_products_take_either_diagonal_and_any_slopes() {
    check_diagonals("sm_90", DType::F16, |gpu| gpu.set_attention_products(AttentionProducts::Five), "five_products");
}

#[test]
fn tables_of_angles_match_the_cpu_and_one_table_rotates_in_place() {
    let Some(log) = interpreter_log_of(ONE_GPU[0], &[], |gpu| {
        for (dtype, tolerance) in [(DType::F32, 2e-5), (DType::F16, 2e-3)] {
            for case in AnglesCase::all() {
                assert_like_cpu(gpu, tolerance, case, |device| case.run(device, dtype));
            }
        }
        Ok(())
    }) else {
        return;
    };
    // In each dtype and pass, four cases rotate queries and keys together, and four have a launch for each.
    assert_eq!(launches(&log, "rotate_by_table").len(), 2 * 2 * (4 + 4 * 2));
}

#[test]
fn a_position_without_a_row_is_a_fault() {
    on_gpu(ONE_GPU, |gpu| {
        for (batch, position) in batches_past_two_rows(gpu) {
            assert_refused(rotate_by_two_rows(gpu, batch), &[&format!("index {position} "), "0..2"]);
        }
        Ok(())
    });
}
