//! How tensor cores sum.
//!
//! They take the products a block at a time. The block's products and the running sum are aligned to the largest
//! exponent among them, truncated, and added as integers. That total is truncated again, and is the next block's
//! running sum. Khattak and Mikaitis (arXiv 2512.07004) measured the parameters.

use crate::minifloat::{F32, Format, power_of_two};

/// The rows of a warp's product.
pub const M: usize = 16;
/// The most products of one instruction.
pub const MOST_K: usize = 32;

/// The fraction bits of an operand's significand. No operand type has more.
const OPERAND_BITS: u32 = 10;
/// The fraction bits of a term before it is aligned. No card keeps more.
const TERM_BITS: u32 = 25;
/// Zeros have no say in the alignment.
const EXPONENT_OF_ZERO: i32 = -1000;
/// It stands out in any sum of two exponents.
const EXPONENT_OF_NON_FINITE: i32 = 10_000;
const CANONICAL_NAN: u32 = 0x7fff_ffff;

/// An operand or a running sum, taken apart.
#[derive(Clone, Copy)]
pub struct Number {
    /// With the sign. It is zero for NaN.
    significand: i32,
    /// Subnormal numbers have the smallest of their type.
    exponent: i32,
}

/// A row of the left operand or a column of the right one.
pub type Line = [Number; MOST_K];

impl Number {
    pub const ZERO: Self = Self { significand: 0, exponent: EXPONENT_OF_ZERO };

    /// Bits above the format's are ignored.
    #[inline(always)]
    pub fn operand(format: Format, code: u32) -> Self {
        Self::new(format, code, OPERAND_BITS)
    }

    #[inline(always)]
    fn new(format: Format, code: u32, fraction_bits: u32) -> Self {
        let unsigned = code & format.nan() as u32;
        let biased = unsigned >> format.mantissa;
        let fraction = unsigned & ((1 << format.mantissa) - 1);
        let magnitude = (u32::from(biased > 0) << format.mantissa | fraction) << (fraction_bits - format.mantissa);
        let is_finite = unsigned < format.first_not_finite() as u32;
        let magnitude = if is_finite || fraction == 0 { magnitude as i32 } else { 0 };
        let is_negative = code >> (format.bits() - 1) & 1 == 1;
        let exponent = match unsigned {
            0 => EXPONENT_OF_ZERO,
            _ if is_finite => format.smallest_exponent().wrapping_add(biased.saturating_sub(1) as i32),
            _ => EXPONENT_OF_NON_FINITE,
        };
        Self { significand: if is_negative { magnitude.wrapping_neg() } else { magnitude }, exponent }
    }

    /// Right in its sign, and in being zero, infinite or NaN.
    fn class(self) -> f64 {
        f64::from(self.significand) * if self.exponent == EXPONENT_OF_NON_FINITE { f64::INFINITY } else { 1.0 }
    }
}

/// One card's unit for one type of operands.
#[derive(Clone, Copy)]
pub struct TensorCore {
    /// The products that are aligned together.
    block: usize,
    /// The bits that a term keeps below the largest exponent.
    aligned_bits: u32,
    /// The fraction bits that a block's total keeps.
    result_bits: u32,
}

impl TensorCore {
    const AMPERE_16_BIT: Self = Self { block: 8, aligned_bits: 24, result_bits: 23 };
    const ADA_FP8: Self = Self { block: 16, aligned_bits: 13, result_bits: 13 };
    const HOPPER_16_BIT: Self = Self { block: 16, aligned_bits: 25, result_bits: 23 };
    const HOPPER_FP8: Self = Self { block: 32, aligned_bits: 13, result_bits: 13 };

    /// On Hopper the assembler widens the FP8 of `mma.sync` to f16.
    pub fn of_mma(capability: u32, format: Format) -> Self {
        match (capability, format.bits()) {
            (90.., _) => Self::HOPPER_16_BIT,
            (_, 8) => Self::ADA_FP8,
            _ => Self::AMPERE_16_BIT,
        }
    }

    pub fn of_wgmma(format: Format) -> Self {
        if format.bits() == 8 { Self::HOPPER_FP8 } else { Self::HOPPER_16_BIT }
    }

    /// Adds the first `k` products of each row and column to `sums[column][row]`.
    pub fn multiply(self, rows: &[Line; M], columns: &[Line], k: usize, sums: &mut [[f32; M]]) {
        let by_k: [Lanes; MOST_K] = std::array::from_fn(|at| Lanes {
            significands: std::array::from_fn(|row| rows[row][at].significand << (TERM_BITS - 2 * OPERAND_BITS)),
            exponents: std::array::from_fn(|row| rows[row][at].exponent),
        });
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                for (column, sums) in columns.iter().zip(sums) {
                    for (left, right) in by_k[..k].chunks(self.block).zip(column.chunks(self.block)) {
                        self.add_block(left, right, sums);
                    }
                }
            },
        );
    }

    /// Nothing here overflows. The wrapping operations only spare the checks, which would keep the loops scalar.
    #[inline(always)]
    fn add_block(self, left: &[Lanes], right: &[Number], sums: &mut [f32; M]) {
        let mut before = Lanes { significands: [0; M], exponents: [0; M] };
        for (row, sum) in sums.iter().enumerate() {
            let number = Number::new(F32, sum.to_bits(), TERM_BITS);
            before.significands[row] = number.significand;
            before.exponents[row] = number.exponent;
        }
        let mut largest = before.exponents;
        for (left, right) in left.iter().zip(right) {
            for (largest, exponent) in largest.iter_mut().zip(&left.exponents) {
                *largest = exponent.wrapping_add(right.exponent).max(*largest);
            }
        }
        let mut products = [0i32; M];
        for (left, right) in left.iter().zip(right) {
            for row in 0..M {
                let product = left.significands[row].wrapping_mul(right.significand);
                let exponent = left.exponents[row].wrapping_add(right.exponent);
                products[row] = products[row].wrapping_add(self.align(product, exponent, largest[row]));
            }
        }
        for row in 0..M {
            let aligned = self.align(before.significands[row], before.exponents[row], largest[row]);
            let unit = power_of_two(largest[row].clamp(-500, 500).wrapping_sub(self.aligned_bits as i32));
            sums[row] = self.truncate((f64::from(products[row]) + f64::from(aligned)) * unit);
        }
        if largest.into_iter().fold(0, i32::max) > EXPONENT_OF_NON_FINITE / 2 {
            mend_non_finite(left, right, &before, sums);
        }
    }

    /// Truncates toward zero. There is no sticky bit.
    #[inline(always)]
    fn align(self, significand: i32, exponent: i32, largest: i32) -> i32 {
        let shift = (largest.wrapping_sub(exponent) as u32).wrapping_add(TERM_BITS - self.aligned_bits);
        let magnitude = significand.wrapping_abs().wrapping_shr(shift.min(31));
        if significand < 0 { magnitude.wrapping_neg() } else { magnitude }
    }

    #[inline(always)]
    fn truncate(self, total: f64) -> f32 {
        const SMALLEST_SUBNORMAL: i32 = -149;
        let normalised = f64::from_bits(total.to_bits() & u64::MAX << (f64::MANTISSA_DIGITS - 1 - self.result_bits));
        ((normalised * power_of_two(-SMALLEST_SUBNORMAL)).trunc() * power_of_two(SMALLEST_SUBNORMAL)) as f32
    }
}

/// One number of each row, laid out for the host's vector instructions.
struct Lanes {
    significands: [i32; M],
    exponents: [i32; M],
}

impl Lanes {
    fn class(&self, row: usize) -> f64 {
        Number { significand: self.significands[row], exponent: self.exponents[row] }.class()
    }
}

/// Infinities and NaN combine as in IEEE arithmetic.
#[cold]
fn mend_non_finite(left: &[Lanes], right: &[Number], before: &Lanes, sums: &mut [f32; M]) {
    for (row, sum) in sums.iter_mut().enumerate() {
        let products = left.iter().zip(right).map(|(left, right)| left.class(row) * right.class());
        let total = before.class(row) + products.sum::<f64>();
        if total.is_nan() {
            *sum = f32::from_bits(CANONICAL_NAN);
        } else if total.is_infinite() {
            *sum = total as f32;
        }
    }
}
