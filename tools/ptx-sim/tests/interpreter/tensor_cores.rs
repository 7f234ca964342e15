//! Sums that are worked out from the tensor cores' rule, each of which pins one part of it.

use crate::one_sum::Instruction::{self, Mma, Wgmma};
use crate::one_sum::OneSum;

struct Unit {
    card: &'static str,
    instruction: Instruction,
    /// It has the range for every case below.
    operands: &'static str,
    block: usize,
    aligned_bits: i32,
    result_bits: i32,
}

const AMPERE: Unit =
    Unit { card: "sm_80", instruction: Mma, operands: "bf16", block: 8, aligned_bits: 24, result_bits: 23 };
const ADA_FP8: Unit =
    Unit { card: "sm_89", instruction: Mma, operands: "e5m2", block: 16, aligned_bits: 13, result_bits: 13 };
const HOPPER: Unit =
    Unit { card: "sm_90", instruction: Wgmma, operands: "f16", block: 16, aligned_bits: 25, result_bits: 23 };
const UNITS: [Unit; 6] = [
    AMPERE,
    Unit { card: "sm_89", operands: "f16", ..AMPERE },
    ADA_FP8,
    HOPPER,
    Unit { instruction: Mma, ..HOPPER },
    Unit { card: "sm_90", instruction: Wgmma, block: 32, ..ADA_FP8 },
];

fn two_to(exponent: i32) -> f32 {
    2f64.powi(exponent) as f32
}

impl Unit {
    #[track_caller]
    fn assert_sum(&self, a: &[f32], b: &[f32], c: f32, expected: f32) {
        let found = OneSum::new(self.card, self.instruction, self.operands).unwrap().run(a, b, c).unwrap();
        let unit = format!("{} {:?} {}", self.card, self.instruction, self.operands);
        assert!(found.to_bits() == expected.to_bits(), "{unit}: {found:e} for {expected:e}");
    }
}

#[test]
fn terms_are_truncated_below_the_largest_exponent() {
    for unit in UNITS {
        let last = two_to(-unit.aligned_bits);
        // The large terms cancel, and leave what the small one kept.
        for (small, kept) in [(1.0, last), (1.75, last), (-1.75, -last), (0.875, 0.0)] {
            unit.assert_sum(&[1.0, small * two_to(-12)], &[1.0, last * two_to(12)], -1.0, kept);
            unit.assert_sum(&[1.0, 1.0], &[1.0, -1.0], small * last, kept);
        }
    }
}

#[test]
fn a_product_keeps_the_sum_of_its_factors_exponents() {
    for unit in UNITS {
        let last = two_to(-unit.aligned_bits);
        // 2.25 counts as exponent 0, and a zero's large partner does not count at all.
        unit.assert_sum(&[1.5, 1.5, 0.0], &[1.5, -1.5, 1024.0], last, last);
    }
    // A subnormal counts as its type's smallest exponent, which is -6 in E4M3.
    let unit = Unit { operands: "e4m3", ..ADA_FP8 };
    unit.assert_sum(&[two_to(-9), two_to(-9)], &[1.0, -1.0], 1.5 * two_to(-19), two_to(-19));
}

#[test]
fn a_total_is_truncated() {
    for unit in UNITS {
        let last = two_to(-unit.result_bits);
        for sign in [1.0, -1.0] {
            unit.assert_sum(&[sign; 4], &[1.0; 4], sign * 7.0 * last, sign * (4.0 + 4.0 * last));
        }
    }
    AMPERE.assert_sum(&[1.75 * two_to(-75)], &[two_to(-74)], 0.0, f32::from_bits(1));
}

#[test]
fn only_a_blocks_products_are_aligned_together() {
    for unit in UNITS {
        let k = if unit.operands == "e5m2" { 32 } else { 16 };
        for place in 2..k {
            let mut factors = vec![0.0; place + 1];
            factors[..2].fill(1024.0);
            factors[place] = two_to(-6);
            let mut with_sign = factors.clone();
            with_sign[1] = -1024.0;
            unit.assert_sum(&factors, &with_sign, 0.0, if place < unit.block { 0.0 } else { two_to(-12) });
        }
    }
}

#[test]
fn infinities_pass_unless_they_make_nan() {
    let infinity = f32::INFINITY;
    let nan = f32::from_bits(0x7fff_ffff);
    for unit in [AMPERE, HOPPER] {
        unit.assert_sum(&[infinity, 1.0], &[-2.0, 1.0], 1.0, -infinity);
        unit.assert_sum(&[1.0], &[1.0], infinity, infinity);
        unit.assert_sum(&[infinity], &[0.0], 1.0, nan);
        unit.assert_sum(&[infinity], &[1.0], -infinity, nan);
        unit.assert_sum(&[1.0], &[1.0], f32::NAN, nan);
    }
    Unit { operands: "e4m3", ..ADA_FP8 }.assert_sum(&[f32::NAN, 448.0], &[0.0, 1.0], 0.0, nan);
}
