//! FP8 codes and scales, a vector at a time.

use crate::kernels::cpu::{F, Lanes, U};
use crate::tensor::DType;

const INFINITY: u32 = f32::INFINITY.to_bits();
const NAN_CODE: u32 = 0x7f;

/// The constants of one FP8 type.
#[derive(Clone, Copy)]
pub struct Codec {
    /// The mantissa bits that f32 has more.
    shift: u32,
    /// The difference of the exponent biases, in f32's exponent field.
    rebias: u32,
    smallest_normal: f32,
    pub largest: f32,
    /// The code of infinity, or of NaN where there is none. No code from here on is finite.
    infinity: u32,
}

impl Codec {
    pub fn of(fp8: DType) -> Self {
        let (mantissa, bias, infinity) = if fp8 == DType::E4M3 { (3, 7, NAN_CODE) } else { (2, 15, 0x7c) };
        Self {
            shift: 23 - mantissa,
            rebias: (127 - bias) << 23,
            smallest_normal: f32::from_bits((128 - bias) << 23),
            largest: fp8.fp8_max().expect("an FP8 type"),
            infinity,
        }
    }

    #[inline(always)]
    pub fn encode<S: Lanes>(self, value: F<S>, scale: F<S>) -> U<S> {
        let scaled = value * scale;
        let magnitude = scaled.abs().bits().min(self.largest.to_bits());
        let half_less_one = (1u32 << (self.shift - 1)) - 1;
        let rounded = magnitude + ((magnitude >> self.shift) & 1) + half_less_one.wrapping_sub(self.rebias);
        // This number's last bit is worth the smallest subnormal, so adding it does the rounding.
        let anchor = self.smallest_normal * (1 << self.shift) as f32;
        let subnormal = (magnitude.floats() + anchor).bits() - anchor.to_bits();
        let finite = magnitude.floats().lt(self.smallest_normal).select_bits(subnormal, rounded >> self.shift);
        let code = value.abs().eq(f32::INFINITY).select_bits(self.infinity, finite);
        scaled.eq(scaled).select_bits(code | ((value.bits() >> 24) & 0x80), NAN_CODE)
    }

    #[inline(always)]
    pub fn decode<S: Lanes>(self, code: U<S>) -> F<S> {
        let unsigned = code & 0x7f;
        let as_normal = ((unsigned << self.shift) + self.rebias).floats();
        // A subnormal lacks the leading one that was just assumed; for any other code this term is the larger.
        let finite = as_normal.min(as_normal.mul_add(2.0, -self.smallest_normal)).bits();
        (unsigned.lt(self.infinity).select_bits(finite, finite | INFINITY) | ((code >> 7) << 31)).floats()
    }

    /// The largest power of two that keeps `amax` in range.
    #[inline(always)]
    pub fn power_of_two_scale<S: Lanes>(self, amax: F<S>) -> F<S> {
        let exact = (F::all(amax.0, self.largest) / amax).min(f32::MAX);
        amax.gt(0.0).select((exact.bits() & INFINITY).floats(), 1.0)
    }

    /// The E8M0 byte for `amax`, which is infinite if its block is not finite, and the scale to cast with.
    #[inline(always)]
    pub fn mx_scale<S: Lanes>(self, amax: F<S>) -> (U<S>, F<S>) {
        let inverse = (amax * (1.0 / self.largest)).bits();
        let byte = inverse.gt(e8m0(0).to_bits()).select_bits((inverse + 0x7f_ffff) >> 23, 0);
        (byte, byte.lt(255).select(((U::all(amax.0, 254) - byte) << 23).floats(), f32::NAN))
    }
}

pub fn per_tensor_scale(amax: f32, limit: f32) -> f32 {
    // The floor keeps the inverse finite under a large margin.
    if amax > 0.0 { (limit / amax).clamp(f32::MIN_POSITIVE, f32::MAX) } else { 1.0 }
}

/// The magnitude, or `otherwise` for NaN and infinity.
#[inline(always)]
pub fn finite_magnitude<S: Lanes>(value: F<S>, otherwise: f32) -> F<S> {
    value.abs().lt(f32::INFINITY).select(value.abs(), otherwise)
}

#[inline(always)]
pub fn e8m0(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}

#[inline(always)]
pub fn e8m0_lanes<S: Lanes>(bytes: U<S>) -> F<S> {
    bytes.lt(255).select((bytes << 23).max(e8m0(0).to_bits()).floats(), f32::NAN)
}
