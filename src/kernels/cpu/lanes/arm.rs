//! [`Lanes`] for NEON.

use std::arch::aarch64::*;
use std::arch::asm;

use pulp::{f32x4, u32x4};

use super::{CodePosition, E4M3_AS_F16, LEVELS, Lanes, QUAD, cast, read, to_high_bytes, write};

// The half-precision conversions are assembly because their intrinsics need a newer compiler than the crate does.
#[inline(always)]
fn widen_halves(narrow: uint16x4_t) -> f32x4 {
    let wide: float32x4_t;
    // SAFETY: the instruction is part of every AArch64, and touches only its two registers.
    unsafe { asm!("fcvtl {0:v}.4s, {1:v}.4h", out(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack)) };
    cast(wide)
}

lanes! {
    pulp::aarch64::Neon, "neon",
    fn widen_u8(from: &[u8]) -> u32x4 {
        cast(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read::<_, u32>(from).into())))))
    }
    fn widen_u16(from: &[u16]) -> u32x4 { cast(vmovl_u16(read(from))) }
    fn widen_f16(from: &[u16]) -> f32x4 {
        widen_halves(read(from))
    }
    fn widen_finite_e4m3(from: &[u8]) -> [f32x4; 2] {
        let halves = vandq_u16(vreinterpretq_u16_s16(vshll_n_s8::<7>(read(from))), vdupq_n_u16(E4M3_AS_F16));
        [widen_halves(vget_low_u16(halves)), widen_halves(vget_high_u16(halves))]
    }
    fn look_up_q4(levels: &[i8; LEVELS], codes: &[u8], first: usize) -> f32x4 {
        let bytes: uint8x16_t = read(codes);
        let is_low_half = CodePosition::of(first).shift == 0;
        let indices = if is_low_half { vandq_u8(bytes, vdupq_n_u8(15)) } else { vshrq_n_u8::<4>(bytes) };
        let found = vqtbl1q_u8(cast(*levels), indices);
        cast(vcvtq_f32_s32(vreinterpretq_s32_u8(vqtbl1q_u8(found, cast(to_high_bytes(first))))))
    }
    fn narrow_u8(value: u32x4, to: &mut [u8]) {
        let words = vmovn_u32(cast(value));
        write(cast::<_, [u32; 2]>(vmovn_u16(vcombine_u16(words, words)))[0], to)
    }
    fn narrow_u16(value: u32x4, to: &mut [u16]) { write(vmovn_u32(cast(value)), to) }
    fn narrow_f16(value: f32x4, to: &mut [u16]) {
        let wide: float32x4_t = cast(value);
        let narrow: uint16x4_t;
        asm!("fcvtn {0:v}.4h, {1:v}.4s", out(vreg) narrow, in(vreg) wide, options(pure, nomem, nostack));
        write(narrow, to)
    }
    fn zip(a: f32x4, b: f32x4) -> [f32x4; 2] {
        [cast(vzip1q_f32(cast(a), cast(b))), cast(vzip2q_f32(cast(a), cast(b)))]
    }
    fn transpose_quads(rows: &[[f32; QUAD]]) -> [f32x4; QUAD] {
        let [a, b, c, d]: [float32x4_t; QUAD] = [cast(rows[0]), cast(rows[1]), cast(rows[2]), cast(rows[3])];
        let low = [vzip1q_f32(a, c), vzip1q_f32(b, d)];
        let high = [vzip2q_f32(a, c), vzip2q_f32(b, d)];
        [
            cast(vzip1q_f32(low[0], low[1])),
            cast(vzip2q_f32(low[0], low[1])),
            cast(vzip1q_f32(high[0], high[1])),
            cast(vzip2q_f32(high[0], high[1])),
        ]
    }
}
