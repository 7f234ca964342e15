//! The arithmetic of Blackwell's block-scaled tensor cores, as Xie et al. model it (MMA-Sim, arXiv 2511.10915).
//!
//! As in `tensor_core`, terms are aligned to the largest exponent, truncated and added. Here the scales take part in
//! the exponents. A term is one FP8 product, or the exact sum of 16 FP4 products.

use crate::minifloat::{E2M1, E4M3, F32, Format, Rounding, power_of_two};

const FP8_ALIGNED_BITS: i32 = 25;
const FP4_ALIGNED_BITS: i32 = 35;
const FP4_PRODUCTS_PER_TERM: usize = 16;
/// The k of one instruction spans this many bits of each operand.
const K_BITS: usize = 256;

/// A number, and the exponent by which the tensor core aligns it.
#[derive(Clone, Copy)]
pub struct Term {
    value: f64,
    exponent: i32,
}

impl Term {
    /// Subnormal numbers have the smallest exponent of their format.
    pub fn decode(format: Format, code: u32) -> Self {
        let biased_exponent = (code & format.nan) >> format.mantissa_bits;
        let exponent = format.min_exponent + biased_exponent.saturating_sub(1) as i32;
        Self { value: format.decode(code.into()), exponent }
    }

    fn times(self, other: Self) -> Self {
        Self { value: self.value * other.value, exponent: self.exponent + other.exponent }
    }
}

/// PTX's `.ue8m0` and `.ue4m3`.
#[derive(Clone, Copy, PartialEq)]
pub enum ScaleType {
    E8M0,
    E4M3,
}

impl ScaleType {
    pub fn decode(self, byte: u8) -> Term {
        match (self, byte) {
            (Self::E8M0, 0xff) => Term { value: f64::NAN, exponent: 0 },
            (Self::E8M0, _) => Term { value: power_of_two(i32::from(byte) - 127), exponent: i32::from(byte) - 127 },
            (Self::E4M3, _) => Term::decode(E4M3, u32::from(byte) & E4M3.nan),
        }
    }
}

/// The k of one instruction.
pub fn k_for(format: Format) -> usize {
    K_BITS / format.bits as usize
}

/// One instruction's part of a row of A or a column of B. The scales share its k equally.
#[derive(Clone, Copy)]
pub struct ScaledVector<'a> {
    pub format: Format,
    pub elements: &'a [Term],
    pub scales: &'a [Term],
}

impl ScaledVector<'_> {
    fn scale_at(self, k: usize) -> Term {
        self.scales[k * self.scales.len() / self.elements.len()]
    }
}

/// `a · b + accumulator`.
pub fn multiply_accumulate(a: ScaledVector<'_>, b: ScaledVector<'_>, accumulator: f32) -> f32 {
    let addend = Term::decode(F32, accumulator.to_bits());
    let product = |k: usize| a.elements[k].times(b.elements[k]);
    let scale = |k: usize| a.scale_at(k).times(b.scale_at(k));
    if a.format == E2M1 {
        let term = |first: usize| {
            let value = (first..first + FP4_PRODUCTS_PER_TERM).map(|k| product(k).value).sum();
            Term { value, exponent: 0 }.times(scale(first))
        };
        let terms = (0..a.elements.len()).step_by(FP4_PRODUCTS_PER_TERM).map(term);
        aligned_sum(terms.chain([addend]), FP4_ALIGNED_BITS)
    } else {
        let terms = (0..a.elements.len()).map(|k| product(k).times(scale(k)));
        aligned_sum(terms.chain([addend]), FP8_ALIGNED_BITS)
    }
}

/// An f64 holds the aligned terms and their sum exactly, and passes on infinities and NaN.
fn aligned_sum(terms: impl Iterator<Item = Term> + Clone, aligned_bits: i32) -> f32 {
    let exponents = terms.clone().filter(|term| term.value != 0.0).map(|term| term.exponent);
    let unit_exponent = exponents.max().unwrap_or(0) - aligned_bits;
    let units: f64 = terms.map(|term| (term.value * power_of_two(-unit_exponent)).trunc()).sum();
    let total = units * power_of_two(unit_exponent);
    // Truncation alone would stop at the largest finite value.
    let rounding = if total.abs() > f64::from(f32::MAX) { Rounding::NearestEven } else { Rounding::TowardZero };
    f32::from_bits(F32.encode(total, rounding) as u32)
}
