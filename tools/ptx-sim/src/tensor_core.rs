//! The arithmetic of tensor cores, bit for bit.
//!
//! They take the products along k a block at a time. The block's products and the accumulator are aligned to the
//! largest exponent among them, truncated, and added as integers. That total is truncated again, and is the next
//! block's accumulator. Khattak and Mikaitis (arXiv 2512.07004) measured the parameters.
//!
//! Nothing here overflows. The wrapping operations only spare the checks, which would keep the loops scalar.

use crate::minifloat::{F32, Format, power_of_two};
use crate::simd::vectorized;

/// The rows of A and D that one warp handles.
pub const M: usize = 16;
/// The largest k of one instruction.
pub const MAX_K: usize = 32;

/// Every tensor core's block size, and every instruction's k, is a multiple of this.
const MIN_BLOCK_SIZE: usize = 8;
/// The fraction bits of an operand's significand. No operand type has more.
const OPERAND_BITS: u32 = 10;
/// The fraction bits of a term before it is aligned. No GPU keeps more.
const TERM_BITS: u32 = 25;
/// So low that a zero never decides the alignment.
const EXPONENT_OF_ZERO: i32 = -1000;
/// So high that it shows in any sum of two exponents.
const EXPONENT_OF_NON_FINITE: i32 = 10_000;

/// The codes along k of a row of A or a column of B.
pub type KVector = [u16; MAX_K];

/// One column of C or D.
pub type AccumulatorColumn = [f32; M];

/// The `M` rows of A, or the n columns of B.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub format: Format,
    pub vectors: &'a [KVector],
}

/// `N` floats taken apart, and laid out for the host's vector instructions.
#[derive(Clone, Copy)]
struct Unpacked<const N: usize> {
    /// With the sign. It is zero for NaN.
    significands: [i32; N],
    /// Subnormal numbers have the smallest of their type.
    exponents: [i32; N],
}

impl<const N: usize> Unpacked<N> {
    const EMPTY: Self = Self { significands: [0; N], exponents: [0; N] };

    /// Unpacks `code(0)` to `code(N - 1)`, into significands with `fraction_bits`.
    #[inline(always)]
    fn new(format: Format, fraction_bits: u32, code: impl Fn(usize) -> u32) -> Self {
        let leading_one = 1u32.wrapping_shl(format.mantissa_bits);
        let mut unpacked = Self::EMPTY;
        for index in 0..N {
            let code = code(index);
            let unsigned = code & format.nan;
            let biased_exponent = unsigned.wrapping_shr(format.mantissa_bits);
            let fraction = unsigned & leading_one.wrapping_sub(1);
            let is_finite = unsigned < format.first_non_finite;

            let magnitude = if biased_exponent > 0 { leading_one | fraction } else { fraction };
            let magnitude = magnitude.wrapping_shl(fraction_bits.wrapping_sub(format.mantissa_bits)) as i32;
            let magnitude = if is_finite || fraction == 0 { magnitude } else { 0 };
            unpacked.significands[index] = if format.is_negative(code) { magnitude.wrapping_neg() } else { magnitude };

            let exponent = format.min_exponent.wrapping_add_unsigned(biased_exponent.saturating_sub(1));
            let exponent = if is_finite { exponent } else { EXPONENT_OF_NON_FINITE };
            unpacked.exponents[index] = if unsigned == 0 { EXPONENT_OF_ZERO } else { exponent };
        }
        unpacked
    }

    /// A float that has the sign of the one at `index`, and is zero, infinite or NaN if that is.
    fn class_representative(&self, index: usize) -> f64 {
        let scale = if self.exponents[index] == EXPONENT_OF_NON_FINITE { f64::INFINITY } else { 1.0 };
        f64::from(self.significands[index]) * scale
    }
}

/// The tensor core of one architecture for one type of operands.
#[derive(Clone, Copy)]
pub struct TensorCore {
    /// How many products are aligned together.
    block_size: usize,
    /// The bits that a term keeps below the largest exponent.
    aligned_bits: u32,
    /// The fraction bits that a block's total keeps.
    result_bits: u32,
}

/// The factors of one block's products, for all rows of A and one column of B.
struct ProductBlock<'a> {
    /// For each k of the block, all rows.
    a: &'a [Unpacked<M>],
    b: &'a Unpacked<MAX_K>,
    /// Where the block starts in `b`.
    first_k: usize,
}

impl TensorCore {
    const AMPERE_16_BIT: Self = Self { block_size: 8, aligned_bits: 24, result_bits: 23 };
    const ADA_FP8: Self = Self { block_size: 16, aligned_bits: 13, result_bits: 13 };
    const HOPPER_16_BIT: Self = Self { block_size: 16, aligned_bits: 25, result_bits: 23 };
    const HOPPER_FP8: Self = Self { block_size: 32, aligned_bits: 13, result_bits: 13 };

    /// On Hopper the assembler widens the FP8 of `mma.sync` to f16. Blackwell is taken to sum as Hopper then does.
    pub fn for_mma(capability: u32, format: Format) -> Self {
        match (capability, format.bits) {
            (90.., _) => Self::HOPPER_16_BIT,
            (_, 8) => Self::ADA_FP8,
            _ => Self::AMPERE_16_BIT,
        }
    }

    pub fn for_wgmma(format: Format) -> Self {
        if format.bits == 8 { Self::HOPPER_FP8 } else { Self::HOPPER_16_BIT }
    }

    /// Adds the first `k` products of each row of `a` and column of `b` to `accumulators[column][row]`.
    pub fn multiply_accumulate(self, a: Operand<'_>, b: Operand<'_>, k: usize, accumulators: &mut [AccumulatorColumn]) {
        let mut a_codes_by_k = [[0; M]; MAX_K];
        for (row, vector) in a.vectors[..M].iter().enumerate() {
            for (codes, &code) in a_codes_by_k[..k].iter_mut().zip(vector) {
                codes[row] = code;
            }
        }
        vectorized(
            #[inline(always)]
            || {
                // A's significands take the extra bits, so that each product has `TERM_BITS`.
                let mut a_by_k = [Unpacked::<M>::EMPTY; MAX_K];
                for (rows, codes) in a_by_k[..k].iter_mut().zip(&a_codes_by_k) {
                    *rows = Unpacked::new(a.format, TERM_BITS - OPERAND_BITS, |row| codes[row].into());
                }
                for (codes, accumulator) in b.vectors.iter().zip(accumulators) {
                    let column = Unpacked::new(b.format, OPERAND_BITS, |index| codes[index].into());
                    for (index, a) in a_by_k[..k].chunks(self.block_size).enumerate() {
                        self.add_block(ProductBlock { a, b: &column, first_k: index * self.block_size }, accumulator);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn add_block(self, block: ProductBlock<'_>, accumulator: &mut AccumulatorColumn) {
        let b_significands = &block.b.significands[block.first_k..];
        let b_exponents = &block.b.exponents[block.first_k..];
        let addend = Unpacked::<M>::new(F32, TERM_BITS, |row| accumulator[row].to_bits());

        let mut max_exponents = addend.exponents;
        // With one k at a time, the compiler would not vectorise this along the rows.
        for (a_group, b_group) in
            block.a.as_chunks::<MIN_BLOCK_SIZE>().0.iter().zip(b_exponents.as_chunks::<MIN_BLOCK_SIZE>().0)
        {
            for (row, max_exponent) in max_exponents.iter_mut().enumerate() {
                for index in 0..MIN_BLOCK_SIZE {
                    *max_exponent = a_group[index].exponents[row].wrapping_add(b_group[index]).max(*max_exponent);
                }
            }
        }

        let mut product_sums = [0i32; M];
        for (a, (&b_significand, &b_exponent)) in block.a.iter().zip(b_significands.iter().zip(b_exponents)) {
            for row in 0..M {
                let product = a.significands[row].wrapping_mul(b_significand);
                let exponent = a.exponents[row].wrapping_add(b_exponent);
                product_sums[row] = product_sums[row].wrapping_add(self.align(product, exponent, max_exponents[row]));
            }
        }

        for row in 0..M {
            let aligned_addend = self.align(addend.significands[row], addend.exponents[row], max_exponents[row]);
            let unit = power_of_two(max_exponents[row].clamp(-500, 500).wrapping_sub(self.aligned_bits as i32));
            accumulator[row] = self.truncate((f64::from(product_sums[row]) + f64::from(aligned_addend)) * unit);
        }
        if max_exponents.into_iter().fold(0, i32::max) > EXPONENT_OF_NON_FINITE / 2 {
            propagate_non_finite(block, &addend, accumulator);
        }
    }

    /// Truncates toward zero. There is no sticky bit.
    #[inline(always)]
    fn align(self, significand: i32, exponent: i32, max_exponent: i32) -> i32 {
        let shift = (max_exponent.wrapping_sub(exponent) as u32).wrapping_add(TERM_BITS - self.aligned_bits);
        let magnitude = significand.wrapping_abs().wrapping_shr(shift.min(31));
        if significand < 0 { magnitude.wrapping_neg() } else { magnitude }
    }

    /// Truncates toward zero to `result_bits`, and also to a multiple of f32's smallest subnormal number.
    #[inline(always)]
    fn truncate(self, total: f64) -> f32 {
        const SMALLEST_SUBNORMAL: i32 = -149;
        let normalised = f64::from_bits(total.to_bits() & u64::MAX << (f64::MANTISSA_DIGITS - 1 - self.result_bits));
        ((normalised * power_of_two(-SMALLEST_SUBNORMAL)).trunc() * power_of_two(SMALLEST_SUBNORMAL)) as f32
    }
}

/// Replaces the results of the rows that met an infinity or a NaN. Those combine as in IEEE arithmetic.
#[cold]
fn propagate_non_finite(block: ProductBlock<'_>, addend: &Unpacked<M>, accumulator: &mut AccumulatorColumn) {
    for (row, result) in accumulator.iter_mut().enumerate() {
        let mut total = addend.class_representative(row);
        for (index, a) in block.a.iter().enumerate() {
            total += a.class_representative(row) * block.b.class_representative(block.first_k + index);
        }
        if total.is_nan() {
            *result = f32::from_bits(F32.nan);
        } else if total.is_infinite() {
            *result = total as f32;
        }
    }
}
