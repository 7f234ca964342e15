//! Sines and cosines of any angle, on vectors.
//!
//! The angle is reduced by Payne and Hanek's method: its mantissa is multiplied, as an integer, by those bits of 1/2π
//! that decide the fraction of a turn at its exponent. So a huge angle is as accurate, and as fast, as any other.

use std::f32::consts::{FRAC_PI_4, TAU};

use super::{F, Lanes, U};

/// 1/2π in fixed point: its whole part, and then 224 bits of its fraction.
const TURNS_PER_RADIAN: [u32; 8] =
    [0, 0x28be_60db, 0x9391_054a, 0x7f09_d5f4, 0x7d4d_3770, 0x36d8_a566, 0x4f10_e410, 0x7f94_58ea];

/// An angle as a number of quarter turns, and what is left over, which is within ±π/4.
struct ReducedAngle<S: Lanes> {
    quarter_turns: U<S>,
    remainder: F<S>,
}

/// The 32 bits of [`TURNS_PER_RADIAN`] that start `words_later` words after `first_bit`, which is below 160.
#[inline(always)]
fn window<S: Lanes>(first_bit: U<S>, words_later: usize) -> U<S> {
    let s = first_bit.0;
    let mut high = U::all(s, TURNS_PER_RADIAN[words_later]);
    let mut low = U::all(s, TURNS_PER_RADIAN[words_later + 1]);
    for word in 1..5 {
        let is_earlier = first_bit.lt(32 * word as u32);
        high = is_earlier.select_bits(high, TURNS_PER_RADIAN[word + words_later]);
        low = is_earlier.select_bits(low, TURNS_PER_RADIAN[word + words_later + 1]);
    }
    let shift = first_bit & 31;
    // Two steps, since a shift by 32 is not defined.
    (high << shift) | ((low >> 1) >> (shift ^ 31))
}

impl<S: Lanes> ReducedAngle<S> {
    /// For an angle that is not negative.
    #[inline(always)]
    fn of(angle: F<S>) -> Self {
        // The angle is `mantissa * 2^(exponent - 150)`, and the table's fraction starts at bit 32.
        let mantissa = (angle.bits() & 0x7f_ffff) | 0x80_0000;
        let first_bit = (angle.bits() >> 23) - (150 - 32);
        let (first_low, _) = mantissa.widening_mul(window(first_bit, 0));
        let (second_low, second_high) = mantissa.widening_mul(window(first_bit, 1));
        let (_, third_high) = mantissa.widening_mul(window(first_bit, 2));

        // The fraction of a turn has 64 bits. Its top two count the quarter turns.
        let low = second_low + third_high;
        let high = first_low + second_high + low.lt(second_low).select_bits(1, 0);
        let quarter_turns = (high + (1 << 29)) >> 30;
        let high = high - (quarter_turns << 30);

        // Near a multiple of π/2 the leading bits are all zeros or all ones, so the magnitude is what is converted.
        let negation = high.gt(i32::MAX as u32).select_bits(u32::MAX, 0);
        let magnitude_high = high ^ negation;
        let magnitude_low = low ^ negation;
        let top = (magnitude_high >> 6).small_to_float();
        let middle = (((magnitude_high & 63) << 17) | (magnitude_low >> 15)).small_to_float();
        let bottom = (magnitude_low & 0x7fff).small_to_float();
        let lower_parts = middle.mul_add(TAU / (1u64 << 49) as f32, bottom * (TAU / (1u128 << 64) as f32));
        let remainder = top.mul_add(TAU / (1 << 26) as f32, lower_parts).times_sign_of(high.floats());

        let is_small = angle.lt(FRAC_PI_4);
        Self { quarter_turns: is_small.select_bits(0, quarter_turns), remainder: is_small.select(angle, remainder) }
    }
}

impl<S: Lanes> F<S> {
    /// sin(`self` + `quarter_turns` · π/2), for an angle that is not negative.
    #[inline(always)]
    fn shifted_sine(self, quarter_turns: u32) -> Self {
        let reduced = ReducedAngle::of(self);
        let quarter_turns = reduced.quarter_turns + quarter_turns;
        let remainder = reduced.remainder;

        // Taylor's series.
        let square = remainder * remainder;
        let sine_terms = square.polynomial([1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0]);
        let sine = (remainder * square).mul_add(sine_terms, remainder);
        let cosine = square.polynomial([-1.0 / 3_628_800.0, 1.0 / 40_320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0]);

        let value = (quarter_turns & 1).gt(0).select(cosine, sine).times_sign_of((quarter_turns << 30).floats());
        self.lt(f32::INFINITY).select(value, f32::NAN)
    }

    #[inline(always)]
    pub fn sin(self) -> Self {
        self.abs().shifted_sine(0).times_sign_of(self)
    }

    #[inline(always)]
    pub fn cos(self) -> Self {
        self.abs().shifted_sine(1)
    }
}
