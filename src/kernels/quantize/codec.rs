//! Converting between f32 and FP8 codes, and computing scales, a vector at a time.

use crate::kernels::cpu::{Bf16Table, F, FP8_CHUNK, Fp8InF16, Lanes, Span, U, for_lanes};
use crate::tensor::DType;

const INFINITY: u32 = f32::INFINITY.to_bits();
const NAN_CODE: u32 = 0x7f;

/// The constants of one FP8 type.
#[derive(Clone, Copy)]
pub struct Codec {
    /// How many more mantissa bits f32 has.
    shift: u32,
    /// The difference of the exponent biases, in f32's exponent field.
    rebias: u32,
    smallest_normal: f32,
    pub largest: f32,
    /// The code of infinity, or of NaN where there is none. No code from here on is finite.
    infinity: u32,
    in_f16: Fp8InF16,
    /// A code's value, over that of the f16 whose high bits it is.
    f16_ratio: f32,
}

impl Codec {
    pub const fn of(fp8: DType) -> Self {
        let is_e4m3 = matches!(fp8, DType::E4M3);
        let mantissa_bits = if is_e4m3 { 3 } else { 2 };
        let bias = if is_e4m3 { 7 } else { 15 };
        let infinity = if is_e4m3 { NAN_CODE } else { 0x7c };
        let shift = 23 - mantissa_bits;
        let rebias = (127 - bias) << 23;
        Self {
            shift,
            rebias,
            smallest_normal: f32::from_bits((128 - bias) << 23),
            largest: f32::from_bits(((infinity - 1) << shift) + rebias),
            infinity,
            in_f16: Fp8InF16 { dropped_bits: 10 - mantissa_bits as u16, largest_code: infinity as u8 - 1 },
            f16_ratio: (1 << (15 - bias)) as f32,
        }
    }

    /// What [`Self::decode`] gives, cut to bf16.
    pub const fn bf16_table(self) -> Bf16Table {
        let mut table = [[0; 128]; 2];
        let mut code = 0;
        while code < 128 {
            let as_normal = f32::from_bits((code << self.shift) + self.rebias);
            let finite = as_normal.min(2.0 * as_normal - self.smallest_normal).to_bits();
            let [_, _, low, high] = if code < self.infinity { finite } else { finite | INFINITY }.to_le_bytes();
            table[0][code as usize] = low;
            table[1][code as usize] = high;
            code += 1;
        }
        table
    }

    /// The code of `value * scale`, in the low byte of each lane.
    #[inline(always)]
    pub fn encode<S: Lanes>(self, value: F<S>, scale: F<S>) -> U<S> {
        let scaled = value * scale;
        let infinite = value.abs().eq(f32::INFINITY);
        let code = self.encode_finite(value, scale);
        scaled.eq(scaled).select_bits(infinite.select_bits(code & 0x80 | self.infinity, code), NAN_CODE)
    }

    /// [`Self::encode`] in fewer steps, if neither argument is infinite or NaN.
    #[inline(always)]
    pub fn encode_finite<S: Lanes>(self, value: F<S>, scale: F<S>) -> U<S> {
        let magnitude = (value.abs() * scale).bits().min(self.largest.to_bits());
        // The anchor is a float whose last mantissa bit has the weight of the code's last bit. Adding it therefore
        // rounds to nearest even, and leaves the code's mantissa in the low bits. Its own low bits cancel the
        // exponent's bias.
        let lowest = self.smallest_normal.to_bits() + (self.shift << 23);
        let offset = (self.shift << 23) + ((lowest >> self.shift).wrapping_neg() & 0xff);
        let anchor = (magnitude & INFINITY).max(self.smallest_normal.to_bits()) + offset;
        let code = (magnitude.floats() + anchor.floats()).bits() + (anchor >> self.shift);
        code & 0x7f | (value.bits() >> 24) & 0x80
    }

    /// Whether `scale` keeps all its bits in [`Self::encode_finite_chunk`]. Every block's scale does.
    pub fn is_exact_in_chunks(self, scale: f32) -> bool {
        scale / self.f16_ratio * self.f16_ratio == scale
    }

    /// [`Self::encode_finite`] for a whole chunk, with the scales that `scales_at` gives for each vector.
    #[inline(always)]
    pub fn encode_finite_chunk<S: Lanes>(
        self,
        s: S,
        values: &[f32; FP8_CHUNK],
        scales_at: impl Fn(Span<S, true>) -> F<S>,
        codes: &mut [u8; FP8_CHUNK],
    ) {
        let mut scaled = [0.0; FP8_CHUNK];
        for start in (0..FP8_CHUNK).step_by(S::F32_LANES) {
            let at = Span::whole(s, start);
            at.store(&mut scaled, at.load(values) * (scales_at(at) * (1.0 / self.f16_ratio)));
        }
        if s.narrow_fp8(self.in_f16, &scaled, codes) {
            return;
        }
        for start in (0..FP8_CHUNK).step_by(S::F32_LANES) {
            let at = Span::whole(s, start);
            at.write(codes, self.encode_finite(at.load(values), scales_at(at)).1, Lanes::narrow_u8);
        }
    }

    /// Sets `to` to the values of `codes` times `scale`.
    #[inline(always)]
    pub fn decode_scaled<S: Lanes>(self, s: S, codes: &[u8], scale: f32, to: &mut [f32]) {
        let pair_length = 2 * S::F32_LANES;
        let (codes, last_codes) = codes.split_at(codes.len() - codes.len() % pair_length);
        let (to, last) = to.split_at_mut(codes.len());
        for (codes, to) in codes.chunks_exact(pair_length).zip(to.chunks_exact_mut(pair_length)) {
            let [first, second] = s.widen_fp8(self.in_f16, codes);
            Span::whole(s, 0).store(to, F(s, first) * self.f16_ratio * scale);
            Span::whole(s, S::F32_LANES).store(to, F(s, second) * self.f16_ratio * scale);
        }
        for_lanes!(s, last.len(), |at| at.store(last, self.decode(U(s, at.read(last_codes, Lanes::widen_u8))) * scale));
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
        let byte = e8m0_rounded_up(amax * (1.0 / self.largest));
        (byte, inverse_of_e8m0(byte))
    }
}

/// The byte of the smallest E8M0 that is at least `value`. That of infinity is NaN.
#[inline(always)]
pub fn e8m0_rounded_up<S: Lanes>(value: F<S>) -> U<S> {
    value.bits().gt(e8m0(0).to_bits()).select_bits((value.bits() + 0x7f_ffff) >> 23, 0)
}

/// One over each E8M0, which is what a block's values are multiplied by.
#[inline(always)]
pub fn inverse_of_e8m0<S: Lanes>(bytes: U<S>) -> F<S> {
    bytes.lt(255).select(((U::all(bytes.0, 254) - bytes) << 23).floats(), f32::NAN)
}

/// The scale that takes `amax` to `target_max`, or one if there is no amax yet.
pub fn per_tensor_scale(amax: f32, target_max: f32) -> f32 {
    // The floor keeps the inverse finite under a large margin.
    if amax > 0.0 { (target_max / amax).clamp(f32::MIN_POSITIVE, f32::MAX) } else { 1.0 }
}

/// The magnitude, or `otherwise` for NaN and infinity.
#[inline(always)]
pub fn finite_magnitude<S: Lanes>(value: F<S>, otherwise: f32) -> F<S> {
    value.abs().lt(f32::INFINITY).select(value.abs(), otherwise)
}

/// The value of an E8M0 scale.
#[inline(always)]
pub const fn e8m0(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits((byte as u32) << 23),
    }
}

#[inline(always)]
pub fn e8m0_lanes<S: Lanes>(bytes: U<S>) -> F<S> {
    bytes.lt(255).select((bytes << 23).max(e8m0(0).to_bits()).floats(), f32::NAN)
}

/// The value of each E4M3 code.
static E4M3_VALUES: [f32; 256] = {
    let [low_bytes, high_bytes] = Codec::of(DType::E4M3).bf16_table();
    let mut values = [0.0; 256];
    let mut code = 0;
    while code < 128 {
        values[code] = f32::from_le_bytes([0, 0, low_bytes[code], high_bytes[code]]);
        values[code + 128] = -values[code];
        code += 1;
    }
    values
};

/// The value of each E8M0 byte.
static E8M0_VALUES: [f32; 256] = {
    let mut values = [0.0; 256];
    let mut byte = 0;
    while byte < 256 {
        values[byte] = e8m0(byte as u8);
        byte += 1;
    }
    values
};

/// The value of each byte of `dtype`, which is E8M0 or E4M3.
#[inline(always)]
pub fn byte_scales(dtype: DType) -> &'static [f32; 256] {
    if dtype == DType::E8M0 { &E8M0_VALUES } else { &E4M3_VALUES }
}
