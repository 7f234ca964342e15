//! Exponentials, logarithms and powers on vectors, accurate over all of f32, subnormals included.
//!
//! Infinities, zeros and NaN give what C's functions give.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::math::{LN_2_PARTS, ReducedExponent};
use super::{F, Lanes};

const SIGN_BIT: u32 = 1 << 31;
const MANTISSA_BITS: u32 = 23;

/// A positive number as `2^power * mantissa`, with the mantissa between √½ and √2.
struct SplitLogarithm<S: Lanes> {
    power: F<S>,
    log_mantissa: F<S>,
}

impl<S: Lanes> ReducedExponent<S> {
    /// The exponential, for powers of two from -252 to 254.
    #[inline(always)]
    fn exp_of_any_size(self) -> F<S> {
        // Each half of the power is a normal number, so only the last product can round.
        let both_exponents = self.rounded_power.bits() - (Self::ROUND.to_bits() - 2 * 127);
        let first = both_exponents >> 1;
        let second = both_exponents - first;
        self.exp_of_remainder() * (first << MANTISSA_BITS).floats() * (second << MANTISSA_BITS).floats()
    }
}

impl<S: Lanes> F<S> {
    /// `self`, negated in the lanes where `other` has its sign bit set.
    #[inline(always)]
    pub fn times_sign_of(self, other: Self) -> Self {
        (self.bits() ^ (other.bits() & SIGN_BIT)).floats()
    }

    /// eˣ. Unlike [`Self::exp`], it overflows to infinity and has subnormal results.
    #[inline(always)]
    pub fn full_range_exp(self) -> Self {
        // Masked scores are common, and a product that underflows is slow. So those lanes compute e⁰.
        let is_zero = self.lt(-104.0);
        let bounded = is_zero.select(0.0, self.gt(89.0).select(89.0, self));
        is_zero.select(0.0, ReducedExponent::of(bounded).exp_of_any_size())
    }

    /// [`Self::sigmoid`] with subnormal results.
    #[inline(always)]
    pub fn full_range_sigmoid(self) -> (Self, Self) {
        self.sigmoid_from((-self.abs()).full_range_exp())
    }

    #[inline(always)]
    pub fn tanh(self) -> Self {
        // From here on the result rounds to one.
        let magnitude = self.abs().gt(10.0).select(10.0, self.abs());
        // This is e^2x - 1, without the cancellation near zero.
        let reduced = ReducedExponent::of(magnitude * 2.0);
        let scale = reduced.power_of_two();
        let growth = (reduced.secant_slope() * reduced.remainder).mul_add(scale, scale - 1.0);
        (growth / (growth + 2.0)).times_sign_of(self)
    }

    /// 1 − tanh² x, without the cancellation far from zero.
    #[inline(always)]
    pub fn tanh_slope(self) -> Self {
        let (sigmoid, complement) = (self * 2.0).full_range_sigmoid();
        sigmoid * complement * 4.0
    }

    /// For finite positive values.
    #[inline(always)]
    fn split_logarithm(self) -> SplitLogarithm<S> {
        let is_subnormal = self.lt(f32::MIN_POSITIVE);
        let normal = self * is_subnormal.select((1 << MANTISSA_BITS) as f32, 1.0);
        // The sum carries into the exponent if the mantissa is at least √2.
        let bits = normal.bits() + (1f32.to_bits() - FRAC_1_SQRT_2.to_bits());
        let power = (bits >> MANTISSA_BITS).small_to_float() - is_subnormal.select(127.0 + MANTISSA_BITS as f32, 127.0);
        let excess = ((bits & ((1 << MANTISSA_BITS) - 1)) + FRAC_1_SQRT_2.to_bits()).floats() - 1.0;

        // The logarithm is 2 artanh(ratio). The series' first term is written as `excess - ratio * excess`, so that
        // the largest part is exact.
        let ratio = excess / (excess + 2.0);
        let square = ratio * ratio;
        let later_terms = square * square.polynomial([2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
        SplitLogarithm { power, log_mantissa: ratio.mul_add(later_terms - excess, excess) }
    }

    /// The natural logarithm.
    #[inline(always)]
    pub fn log(self) -> Self {
        let SplitLogarithm { power, log_mantissa } = self.split_logarithm();
        let logarithm = power.mul_add(LN_2_PARTS[0], power.mul_add(LN_2_PARTS[1], log_mantissa));
        let not_positive = self.eq(0.0).select(f32::NEG_INFINITY, f32::NAN);
        self.gt(0.0).select(self.eq(f32::INFINITY).select(self, logarithm), not_positive)
    }

    /// `self` to a finite power. The exponents that PyTorch treats specially are treated alike.
    #[inline(always)]
    pub fn pow(self, exponent: f32) -> Self {
        let one = F::all(self.0, 1.0);
        match exponent {
            0.0 => one,
            1.0 => self,
            2.0 => self * self,
            3.0 => self * self * self,
            0.5 => self.sqrt(),
            -0.5 => one / self.sqrt(),
            -1.0 => one / self,
            -2.0 => one / (self * self),
            _ => {
                let power = self.abs().pow_of_magnitude(exponent);
                if exponent.trunc() != exponent {
                    self.lt(0.0).select(self.eq(f32::NEG_INFINITY).select(power, f32::NAN), power)
                } else if (exponent / 2.0).trunc() != exponent / 2.0 {
                    power.times_sign_of(self)
                } else {
                    power
                }
            }
        }
    }

    /// For values that are not negative, and an exponent that is not zero.
    #[inline(always)]
    fn pow_of_magnitude(self, exponent: f32) -> Self {
        let SplitLogarithm { power, log_mantissa } = self.split_logarithm();
        let result_power = log_mantissa.mul_add(LOG2_E, power) * exponent;
        let rounded_power = result_power + ReducedExponent::<S>::ROUND;

        // Both halves of the exponent have exact products with `power`, so a large result loses no digits.
        let high_half = f32::from_bits(exponent.to_bits() & !0xfff);
        let whole_power = rounded_power - ReducedExponent::<S>::ROUND;
        let fraction = power.mul_add(exponent - high_half, power.mul_add(high_half, -whole_power));
        let remainder = fraction.mul_add(LN_2, log_mantissa * exponent);
        let result = ReducedExponent { rounded_power, remainder }.exp_of_any_size();

        let result = result_power.lt(-151.0).select(0.0, result_power.gt(129.0).select(f32::INFINITY, result));
        let [at_zero, at_infinity] = if exponent > 0.0 { [0.0, f32::INFINITY] } else { [f32::INFINITY, 0.0] };
        let not_finite = self.eq(self).select(at_infinity, self);
        self.lt(f32::INFINITY).select(self.eq(0.0).select(at_zero, result), not_finite)
    }
}
