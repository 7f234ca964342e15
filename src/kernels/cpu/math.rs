//! Elementary functions on vectors. All of them pass NaN on.

use std::f32::consts::LOG2_E;

use super::{F, Lanes};

/// ln 2 as a sum of two floats, so that its products with an exponent lose no bits.
pub(super) const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

/// An exponent of e as `power * ln 2 + remainder`, with a whole power and a remainder within ±ln 2 / 2.
#[derive(Clone, Copy)]
pub(super) struct ReducedExponent<S: Lanes> {
    /// The power plus [`Self::ROUND`].
    pub rounded_power: F<S>,
    pub remainder: F<S>,
}

impl<S: Lanes> ReducedExponent<S> {
    /// Adding this rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
    pub const ROUND: f32 = 12_582_912.0 + 127.0;

    #[inline(always)]
    pub fn of(exponent: F<S>) -> Self {
        let rounded_power = exponent.mul_add(LOG2_E, Self::ROUND);
        let power = rounded_power - Self::ROUND;
        Self { rounded_power, remainder: power.mul_add(-LN_2_PARTS[1], power.mul_add(-LN_2_PARTS[0], exponent)) }
    }

    /// For powers from -126 to 127.
    #[inline(always)]
    pub fn power_of_two(self) -> F<S> {
        (self.rounded_power.bits() << 23).floats()
    }

    /// `(exp(remainder) - 1) / remainder`
    #[inline(always)]
    pub fn secant_slope(self) -> F<S> {
        self.remainder.polynomial([0.001_375_131_4, 0.008_368_942, 0.041_669_536, 0.166_665_18, 0.499_999_88, 1.0])
    }

    #[inline(always)]
    pub fn exp_of_remainder(self) -> F<S> {
        self.secant_slope().mul_add(self.remainder, 1.0)
    }
}

impl<S: Lanes> F<S> {
    /// Evaluates a polynomial by Horner's rule. The coefficients go from the highest power down.
    #[inline(always)]
    pub(super) fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut sum = F::all(self.0, coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, coefficient);
        }
        sum
    }

    /// eˣ for x up to 88. Results under 10⁻³⁰ are zero, which keeps slow subnormals out of the products they enter.
    #[inline(always)]
    pub fn exp(self) -> Self {
        let reduced = ReducedExponent::of(self);
        self.lt(-69.0).select(0.0, reduced.exp_of_remainder() * reduced.power_of_two())
    }

    /// σ(x) and 1 − σ(x), each without cancellation.
    #[inline(always)]
    pub fn sigmoid(self) -> (Self, Self) {
        self.sigmoid_from((-self.abs()).exp())
    }

    /// [`Self::sigmoid`], given `exp(-|x|)`.
    #[inline(always)]
    pub(super) fn sigmoid_from(self, decay: Self) -> (Self, Self) {
        let large = F::all(self.0, 1.0) / (decay + 1.0);
        let small = decay * large;
        let is_negative = self.lt(0.0);
        (is_negative.select(small, large), is_negative.select(large, small))
    }

    /// The standard normal distribution's cumulative probability and density.
    #[inline(always)]
    pub fn normal_distribution(self) -> (Self, Self) {
        const DENSITY_AT_ZERO: f32 = 0.398_942_3;
        let bell = (self * self * -0.5).exp();
        // The tail is the bell curve times a fitted polynomial in `t`, which avoids the cancellation in 1 - erf.
        let t = F::all(self.0, 1.0) / self.abs().mul_add(0.3, 1.0);
        let ratio = t.polynomial([
            -0.020_878_261,
            0.113_806_516,
            -0.231_400_28,
            0.195_974_19,
            -0.082_847_55,
            0.097_955_7,
            0.077_783_86,
            0.110_361_19,
            0.119_557_24,
            0.119_687_41,
        ]);
        let tail = bell * t * ratio;
        (self.lt(0.0).select(tail, -tail + 1.0), bell * DENSITY_AT_ZERO)
    }
}
