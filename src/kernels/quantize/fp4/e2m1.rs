//! Converting between f32 and E2M1 codes on the CPU. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign.

use crate::kernels::cpu::{F, Lanes, MAX_LANES, U, for_lanes};

pub const LARGEST: f32 = 6.0;
const EXPONENT_MASK: u32 = f32::INFINITY.to_bits();

/// The code of each `scaled` value, which saturates. NaN gives zero.
///
/// With `random` bytes, a value is rounded up with a probability that is its distance from the code below, in 256ths of
/// a step. Otherwise it is rounded to nearest even.
#[inline(always)]
pub fn encode<S: Lanes>(scaled: F<S>, random: Option<U<S>>) -> U<S> {
    let magnitude = scaled.abs().bits().min(LARGEST.to_bits());
    // Codes are half a binade apart, and below 1 as far as in the binade of 1.
    let binade = (magnitude & EXPONENT_MASK).max(1f32.to_bits());
    // Adding a float whose last bit is worth a step, or a 256th of one, leaves their number in the low bits.
    let anchor = binade + if random.is_some() { 14 << 23 } else { 22 << 23 };
    let counted = (magnitude.floats() + anchor.floats()).bits() - anchor;
    let steps = match random {
        Some(random) => (counted + random) >> 8,
        None => counted,
    };
    let code = (steps + ((binade - 1f32.to_bits()) >> 22)) | (scaled.bits() >> 31) << 3;
    scaled.eq(scaled).select_bits(code, 0)
}

/// Packs `codes`, of a byte each, into the halves of the bytes of `to`.
#[inline(always)]
pub fn pack<S: Lanes>(s: S, codes: &[u8], to: &mut [u8]) {
    let pairs: &[u16] = bytemuck::cast_slice(codes);
    for_lanes!(s, to.len(), |at| {
        let pair = U(s, at.read(pairs, Lanes::widen_u16));
        at.write(to, ((pair | pair >> 4) & 0xff).1, Lanes::narrow_u8);
    });
}

/// Fills `to` with the values of the packed `codes`, from the one at `first` on.
#[inline(always)]
pub fn widen<S: Lanes>(s: S, codes: &[u8], first: usize, mut to: &mut [f32]) {
    if first % 2 == 1 && !to.is_empty() {
        to[0] = pulp::Scalar.widen_e2m1(&codes[first / 2..][..1])[1];
        to = &mut to[1..];
    }
    let codes = &codes[first.div_ceil(2)..][..to.len().div_ceil(2)];
    let whole_steps = to.len() / (2 * S::F32_LANES);
    let (whole, rest) = to.split_at_mut(whole_steps * 2 * S::F32_LANES);
    for (to, codes) in whole.chunks_exact_mut(2 * S::F32_LANES).zip(codes.chunks_exact(S::F32_LANES)) {
        to.copy_from_slice(bytemuck::cast_slice(&s.widen_e2m1(codes)));
    }
    if !rest.is_empty() {
        let rest_codes = &codes[whole_steps * S::F32_LANES..];
        let mut padded = [0; MAX_LANES];
        padded[..rest_codes.len()].copy_from_slice(rest_codes);
        let vectors = s.widen_e2m1(&padded[..S::F32_LANES]);
        rest.copy_from_slice(&bytemuck::cast_slice(&vectors)[..rest.len()]);
    }
}
