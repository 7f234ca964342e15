//! What the tensor cores' truncation costs each GEMM kernel.

use ottava::GemmKernel;
use ottava::fp8::{self, Role};

use super::interpreter_log_of;
use crate::common::*;

#[derive(Clone, Copy, PartialEq)]
enum Signs {
    Both,
    Positive,
}

/// The L2 error of a GEMM relative to the CPU's result, for E4M3 operands that are uniform up to 1.
fn relative_error(gpu: &Device, recipe: Recipe, k: usize, signs: Signs) -> Result<f64> {
    let mut elements = values(&random(&cpu(), &[32, k], 0));
    if signs == Signs::Positive {
        elements = elements.into_iter().map(f32::abs).collect();
    }
    let (input, weight) = elements.split_at(16 * k);
    let product = |device: &Device| {
        let cast = |role, values| Quantizer::standalone(recipe, role)?.quantize(&tensor(device, &[16, k], values));
        ops::matmul(&cast(Role::Input, input)?, &cast(Role::Weight, weight)?)
    };
    let expected = product(&cpu())?;
    Ok(distance(&product(gpu)?, &expected) / l2_norm(&expected))
}

fn recipe(is_fast: bool) -> Recipe {
    CurrentScaling::new(Format::E4M3).fast_accumulation(is_fast).into()
}

/// Checks that `fp8::sum_error` covers the error, but not by so much that it would let a wrong kernel pass.
fn check_allowance(gpu: &str, kernels: &[GemmKernel]) {
    interpreter_log_of(gpu, &[("PTX_SIM_CUBLASLT", "right")], |gpu| {
        for &kernel in kernels {
            gpu.pin_gemm(Some(kernel))?;
            for (k, is_fast) in [(256, false), (4096, false), (4096, true)] {
                let found = relative_error(gpu, recipe(is_fast), k, Signs::Both)?;
                let allowed = fp8::sum_error(gpu, recipe(is_fast), k);
                assert!(found < allowed, "{kernel}, {k}, {is_fast}: {found:e} of {allowed:e}");
                assert!((is_fast || allowed < 30.0 * found), "{kernel}, {k}, {is_fast}: {found:e} of {allowed:e}");
            }
        }
        Ok(())
    });
}

#[test]
fn the_allowance_fits_ada() {
    check_allowance("sm_89", &[GemmKernel::Portable, GemmKernel::Multistage, GemmKernel::CublasLt]);
}

#[test]
fn the_allowance_fits_hopper() {
    check_allowance("sm_90", &[GemmKernel::Hopper, GemmKernel::CublasLt]);
    assert_eq!(fp8::sum_error(&cpu(), recipe(true), 4096), 0.0);
}

/// The table in docs/gpu.md.
#[test]
fn fast_accumulation_shrinks_long_sums_of_one_sign() {
    interpreter_log_of("sm_90", &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        let mut table = Vec::new();
        for k in [1024, 4096, 16384] {
            let mut row = k.to_string();
            for is_fast in [false, true] {
                for signs in [Signs::Both, Signs::Positive] {
                    row += &format!(" | {:.2}%", 100.0 * relative_error(gpu, recipe(is_fast), k, signs)?);
                }
            }
            table.push(format!("| {row} |"));
        }
        let table = table.join("\n");
        assert!(include_str!("../../../docs/gpu.md").contains(&table), "{table}");
        Ok(())
    });
}
