//! The bits of an FP8 type, and the constants that the vector conversions derive from them.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

use super::{F, Lanes};

/// E4M3 or E5M2.
#[derive(Clone, Copy)]
pub struct Fp8Layout {
    pub mantissa_bits: u16,
    pub exponent_bias: u16,
    /// The code of the largest finite value.
    pub largest_code: u8,
}

impl Fp8Layout {
    /// How far a code is shifted to line its mantissa up with an f16's.
    #[inline(always)]
    pub(super) fn shift_to_f16(self) -> u16 {
        10 - self.mantissa_bits
    }

    /// The top bit of f16's exponent, which E4M3 lacks, and so needs only for NaN. For E5M2 it is zero.
    #[inline(always)]
    pub(super) fn missing_exponent_bit(self) -> u16 {
        if self.shift_to_f16() == 8 { 0 } else { 0x4000 }
    }

    /// The bits of an f16 that is the code's value over [`Self::f16_ratio`].
    ///
    /// The shift puts a copy of the sign into the missing bit. Adding one to the code flips that copy only in NaN,
    /// whose other bits are all ones. So an XOR with the sum's copy clears the bit, or sets it in NaN.
    #[inline(always)]
    pub(super) fn to_f16(self, code: u8) -> u16 {
        let shifted = (code as i8 as u16) << self.shift_to_f16();
        shifted ^ (shifted.wrapping_add(1 << self.shift_to_f16()) & self.missing_exponent_bit())
    }

    #[inline(always)]
    pub fn f16_ratio(self) -> f32 {
        (1 << (15 - self.exponent_bias)) as f32
    }

    /// Adds each magnitude to a power of two whose last mantissa bit has the weight of its code's last bit, which
    /// rounds it to nearest even. The sum's high 16 bits then hold only an exponent, and its low 16 bits hold the
    /// magnitude in units of that last bit.
    #[inline(always)]
    pub(super) fn round<S: Lanes>(self, values: F<S>) -> F<S> {
        let smallest_normal = u32::from(128 - self.exponent_bias) << 23;
        let binade = (values.bits() & f32::INFINITY.to_bits()).max(smallest_normal).floats();
        binade.mul_add((1 << (23 - self.mantissa_bits)) as f32, values.abs())
    }

    /// With the `high` and `low` halves of what [`Self::round`] gives, the code of the magnitude is
    /// `((high + (low << steps_shift)) >> steps_shift) - code_offset`.
    #[inline(always)]
    pub(super) fn steps_shift(self) -> u16 {
        7 - self.mantissa_bits
    }

    /// See [`Self::steps_shift`]. It is what that formula would otherwise give for zero.
    #[inline(always)]
    pub(super) fn code_offset(self) -> u16 {
        (128 - self.exponent_bias + 23 - self.mantissa_bits) << self.mantissa_bits
    }
}
