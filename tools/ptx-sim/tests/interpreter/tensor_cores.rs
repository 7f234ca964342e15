//! Sums that are worked out from the tensor cores' rule, each of which pins one part of it.

use crate::dot_product::DotProduct;
use crate::dot_product::Instruction::{self, Mma, Wgmma};

/// A tensor core, and the parameters of its arithmetic that the tests expect.
struct TensorCore {
    architecture: &'static str,
    instruction: Instruction,
    /// It has the range for every case below.
    operand_type: &'static str,
    /// How many products are aligned together.
    block_size: usize,
    /// The bits that a term keeps below the largest exponent.
    aligned_bits: i32,
    /// The fraction bits that a block's total keeps.
    result_bits: i32,
}

const AMPERE: TensorCore = TensorCore {
    architecture: "sm_80",
    instruction: Mma,
    operand_type: "bf16",
    block_size: 8,
    aligned_bits: 24,
    result_bits: 23,
};
const ADA_FP8: TensorCore = TensorCore {
    architecture: "sm_89",
    instruction: Mma,
    operand_type: "e5m2",
    block_size: 16,
    aligned_bits: 13,
    result_bits: 13,
};
const HOPPER: TensorCore = TensorCore {
    architecture: "sm_90",
    instruction: Wgmma,
    operand_type: "f16",
    block_size: 16,
    aligned_bits: 25,
    result_bits: 23,
};
const TENSOR_CORES: [TensorCore; 6] = [
    AMPERE,
    TensorCore { architecture: "sm_89", operand_type: "f16", ..AMPERE },
    ADA_FP8,
    HOPPER,
    TensorCore { instruction: Mma, ..HOPPER },
    TensorCore { architecture: "sm_90", instruction: Wgmma, block_size: 32, ..ADA_FP8 },
];

fn two_to(exponent: i32) -> f32 {
    2f64.powi(exponent) as f32
}

impl TensorCore {
    #[track_caller]
    fn assert_sum(&self, a: &[f32], b: &[f32], c: f32, expected: f32) {
        let found =
            DotProduct::new(self.architecture, self.instruction, self.operand_type).unwrap().run(a, b, c).unwrap();
        let name = format!("{} {:?} {}", self.architecture, self.instruction, self.operand_type);
        assert!(found.to_bits() == expected.to_bits(), "{name}: {found:e} for {expected:e}");
    }
}

#[test]
fn terms_are_truncated_below_the_largest_exponent() {
    for core in TENSOR_CORES {
        let ulp = two_to(-core.aligned_bits);
        // The large terms cancel, and leave what the small one kept.
        for (small, kept) in [(1.0, ulp), (1.75, ulp), (-1.75, -ulp), (0.875, 0.0)] {
            core.assert_sum(&[1.0, small * two_to(-12)], &[1.0, ulp * two_to(12)], -1.0, kept);
            core.assert_sum(&[1.0, 1.0], &[1.0, -1.0], small * ulp, kept);
        }
    }
}

#[test]
fn a_product_keeps_the_sum_of_its_factors_exponents() {
    for core in TENSOR_CORES {
        let ulp = two_to(-core.aligned_bits);
        // 2.25 counts as exponent 0, and a zero's large partner does not count at all.
        core.assert_sum(&[1.5, 1.5, 0.0], &[1.5, -1.5, 1024.0], ulp, ulp);
    }
    // A subnormal counts as its type's smallest exponent, which is -6 in E4M3.
    let core = TensorCore { operand_type: "e4m3", ..ADA_FP8 };
    core.assert_sum(&[two_to(-9), two_to(-9)], &[1.0, -1.0], 1.5 * two_to(-19), two_to(-19));
}

#[test]
fn a_total_is_truncated() {
    for core in TENSOR_CORES {
        let ulp = two_to(-core.result_bits);
        for sign in [1.0, -1.0] {
            core.assert_sum(&[sign; 4], &[1.0; 4], sign * 7.0 * ulp, sign * (4.0 + 4.0 * ulp));
        }
    }
    AMPERE.assert_sum(&[1.75 * two_to(-75)], &[two_to(-74)], 0.0, f32::from_bits(1));
}

#[test]
fn only_a_blocks_products_are_aligned_together() {
    for core in TENSOR_CORES {
        let k = if core.operand_type == "e5m2" { 32 } else { 16 };
        for position in 2..k {
            let mut factors = vec![0.0; position + 1];
            factors[..2].fill(1024.0);
            factors[position] = two_to(-6);
            let mut with_sign = factors.clone();
            with_sign[1] = -1024.0;
            core.assert_sum(&factors, &with_sign, 0.0, if position < core.block_size { 0.0 } else { two_to(-12) });
        }
    }
}

#[test]
fn infinities_pass_unless_they_make_nan() {
    let infinity = f32::INFINITY;
    let nan = f32::from_bits(0x7fff_ffff);
    for core in [AMPERE, HOPPER] {
        core.assert_sum(&[infinity, 1.0], &[-2.0, 1.0], 1.0, -infinity);
        core.assert_sum(&[1.0], &[1.0], infinity, infinity);
        core.assert_sum(&[infinity], &[0.0], 1.0, nan);
        core.assert_sum(&[infinity], &[1.0], -infinity, nan);
        core.assert_sum(&[1.0], &[1.0], f32::NAN, nan);
    }
    TensorCore { operand_type: "e4m3", ..ADA_FP8 }.assert_sum(&[f32::NAN, 448.0], &[0.0, 1.0], 0.0, nan);
}
