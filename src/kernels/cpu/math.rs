//! Elementary functions on vectors. All of them pass NaN on.

use std::f32::consts::LOG2_E;

use super::{F, Lanes};

impl<S: Lanes> F<S> {
    /// Evaluates a polynomial by Horner's rule. The coefficients go from the highest power down.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut sum = F::all(self.0, coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, coefficient);
        }
        sum
    }

    /// eˣ for x up to 88. Results under 10⁻³⁰ are zero, which keeps slow subnormals out of the products they enter.
    #[inline(always)]
    pub fn exp(self) -> Self {
        // Adding this rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
        const ROUND: f32 = 12_582_912.0 + 127.0;
        // ln 2 as a sum of two floats, so that the range reduction loses no bits.
        const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        let shifted = self.mul_add(LOG2_E, ROUND);
        let power = shifted - ROUND;
        let remainder = power.mul_add(-LN_2_PARTS[1], power.mul_add(-LN_2_PARTS[0], self));
        let series =
            remainder.polynomial([0.001_375_131_4, 0.008_368_942, 0.041_669_536, 0.166_665_18, 0.499_999_88, 1.0, 1.0]);
        self.lt(-69.0).select(0.0, series * (shifted.bits() << 23).floats())
    }

    /// σ(x) and 1 − σ(x), each without cancellation.
    #[inline(always)]
    pub fn sigmoid(self) -> (Self, Self) {
        let decay = (-self.abs()).exp();
        let large = F::all(self.0, 1.0) / (decay + 1.0);
        let small = decay * large;
        let is_negative = self.lt(0.0);
        (is_negative.select(small, large), is_negative.select(large, small))
    }

    /// The hyperbolic tangent, with a small relative error near zero too.
    #[inline(always)]
    pub fn tanh(self) -> Self {
        // Near zero `1 - decay` would cancel, so the Taylor series takes over.
        let square = self * self;
        let series = square.polynomial([62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
        let decay = (self.abs() * -2.0).exp();
        let magnitude = (-decay + 1.0) / (decay + 1.0);
        self.abs().lt(0.3).select(self * series, self.lt(0.0).select(-magnitude, magnitude))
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
