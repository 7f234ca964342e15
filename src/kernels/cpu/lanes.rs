//! The few instructions that `pulp::Simd` lacks, once per instruction set. All other code is generic over the width.

use bytemuck::{cast, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::f16;

use super::{F, U};
use crate::tensor::q4::{CodePosition, LEVELS};

/// The most lanes that any instruction set has. Every other count divides it.
pub const MAX_LANES: usize = 16;
/// The lanes in 128 bits, within which shuffles are cheapest.
pub const QUAD: usize = 4;

/// After a sign-extended code is shifted into place, this clears the copy of its sign in the exponent.
const E4M3_AS_F16: u16 = 0xbf80;

/// [`Lanes::look_up_q4`] gives levels times this, since it converts them from the high byte of each lane.
pub const Q4_LEVEL_FACTOR: f32 = (1 << 24) as f32;

/// One instruction set. A value of the type proves that the CPU has it.
///
/// In these methods, a slice holds exactly one element per lane, and a value that is narrowed must fit its new type.
pub trait Lanes: pulp::Simd {
    /// Calls `work`, which must be `#[inline(always)]`, with this set's instructions enabled.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;
    fn widen_u8(self, from: &[u8]) -> Self::u32s;
    fn widen_u16(self, from: &[u16]) -> Self::u32s;
    fn widen_f16(self, from: &[u16]) -> Self::f32s;
    /// Two vectors of finite E4M3 codes, as a 256th of their values: the codes are read as the high bits of f16.
    fn widen_e4m3(self, from: &[u8]) -> [Self::f32s; 2];
    /// The two vectors of values that bytes of E2M1 codes hold, with each byte's low half first.
    #[inline(always)]
    fn widen_e2m1(self, from: &[u8]) -> [Self::f32s; 2] {
        let bytes = U(self, self.widen_u8(from));
        self.zip(e2m1_values(bytes).1, e2m1_values(bytes >> 4).1)
    }
    /// The `levels` that the 16 bytes of a q4 block's `codes` select, times [`Q4_LEVEL_FACTOR`]. The vector starts at
    /// the element `first`, a multiple of its width.
    fn look_up_q4(self, levels: &[i8; LEVELS], codes: &[u8], first: usize) -> Self::f32s;
    fn narrow_u8(self, value: Self::u32s, to: &mut [u8]);
    fn narrow_u16(self, value: Self::u32s, to: &mut [u16]);
    fn narrow_f16(self, value: Self::f32s, to: &mut [u16]);
    /// Interleaves the lanes as `a0 b0 a1 b1 ...`, which fills two vectors.
    fn zip(self, a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2];
    /// Lane `i` of vector `j` is `rows[i][j]`. It only moves bits.
    fn transpose_quads(self, rows: &[[f32; QUAD]]) -> [Self::f32s; QUAD];
}

/// The values of the E2M1 codes in the low four bits of each lane.
#[inline(always)]
fn e2m1_values<S: Lanes>(codes: U<S>) -> F<S> {
    let as_normal = (((codes & 7) << 22) + 0.5f32.to_bits()).floats();
    // A subnormal lacks the leading one that was just assumed; for any other code this term is the larger.
    let magnitudes = as_normal.min(as_normal.mul_add(2.0, -1.0));
    (magnitudes.bits() | (codes >> 3) << 31).floats()
}

/// Compiles `body` once per instruction set, with `s` as its [`Lanes`], and runs the one for `isa`.
///
/// Whatever takes `s` must be inlined into `body`, or it is compiled without the vector instructions.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa {
            $crate::device::Isa::Scalar($s) => $crate::kernels::cpu::Lanes::enable($s, || $body),
            #[cfg(target_arch = "x86_64")]
            $crate::device::Isa::Avx2($s) => $crate::kernels::cpu::Lanes::enable(
                $s,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::device::Isa::Avx512($s, _) => $crate::kernels::cpu::Lanes::enable(
                $s,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::device::Isa::Neon($s) => $crate::kernels::cpu::Lanes::enable(
                $s,
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(crate) use dispatch;

#[inline(always)]
fn read<T: bytemuck::Pod, V: bytemuck::Pod>(from: &[T]) -> V {
    pod_read_unaligned(cast_slice(from))
}

#[inline(always)]
fn write<T: bytemuck::Pod, V: bytemuck::Pod>(value: V, to: &mut [T]) {
    cast_slice_mut(to).copy_from_slice(bytemuck::bytes_of(&value));
}

/// The byte shuffle that moves the four bytes of q4's elements from `first` on to the high ends of four lanes. An index
/// of 0x80 gives zero.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn to_high_bytes(first: usize) -> [u32; 4] {
    let lane = |index: usize| ((CodePosition::of(first).byte + index) as u32) << 24 | 0x80_8080;
    [lane(0), lane(1), lane(2), lane(3)]
}

impl Lanes for pulp::Scalar {
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    fn widen_u8(self, from: &[u8]) -> u32 {
        from[0].into()
    }

    fn widen_u16(self, from: &[u16]) -> u32 {
        from[0].into()
    }

    fn widen_f16(self, from: &[u16]) -> f32 {
        read::<_, f16>(from).to_f32()
    }

    fn widen_e4m3(self, from: &[u8]) -> [f32; 2] {
        [from[0], from[1]].map(|code| f16::from_bits((code as i8 as u16) << 7 & E4M3_AS_F16).to_f32())
    }

    fn look_up_q4(self, levels: &[i8; LEVELS], codes: &[u8], first: usize) -> f32 {
        let CodePosition { byte, shift } = CodePosition::of(first);
        f32::from(levels[usize::from(codes[byte] >> shift & 15)]) * Q4_LEVEL_FACTOR
    }

    fn narrow_u8(self, value: u32, to: &mut [u8]) {
        to[0] = value as u8;
    }

    fn narrow_u16(self, value: u32, to: &mut [u16]) {
        to[0] = value as u16;
    }

    fn narrow_f16(self, value: f32, to: &mut [u16]) {
        write(f16::from_f32(value), to);
    }

    fn zip(self, a: f32, b: f32) -> [f32; 2] {
        [a, b]
    }

    fn transpose_quads(self, rows: &[[f32; QUAD]]) -> [f32; QUAD] {
        rows[0]
    }
}

/// Implements [`Lanes`] with bodies that may call the intrinsics of `features`.
macro_rules! lanes {
    ($simd:ty, $features:literal, $(fn $name:ident($($argument:ident: $type:ty),+) $(-> $result:ty)? $body:block)+) => {
        impl Lanes for $simd {
            #[inline(always)]
            fn enable<T>(self, work: impl FnOnce() -> T) -> T {
                #[target_feature(enable = $features)]
                fn enabled<T>(work: impl FnOnce() -> T) -> T {
                    work()
                }
                // SAFETY: only `Isa::detect` makes a `Self`, after it has found these features.
                unsafe { enabled(work) }
            }

            $(#[inline(always)]
            #[allow(unused_unsafe)]
            fn $name(self, $($argument: $type),+) $(-> $result)? {
                // SAFETY: as in `enable`. The bodies reach memory only through `read` and `write`.
                unsafe { $body }
            })+
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use pulp::{f32x8, f32x16, u32x8, u32x16};

    use super::{CodePosition, E4M3_AS_F16, LEVELS, Lanes, QUAD, cast, read, to_high_bytes, write};

    const E2M1_MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    const E2M1_NEGATIVES: [f32; 8] = [-0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
    /// What brings each of a word's eight codes to its lowest bits.
    const NIBBLE_SHIFTS: [u32; 8] = [0, 4, 8, 12, 16, 20, 24, 28];

    /// Transposes the 4 x 4 matrix that four vectors hold in each of their 128-bit parts.
    macro_rules! transpose_parts {
        ($vectors:expr, $unpack_low:ident, $unpack_high:ident, $shuffle:ident) => {{
            let [a, b, c, d] = $vectors;
            let low = [$unpack_low(a, b), $unpack_low(c, d)];
            let high = [$unpack_high(a, b), $unpack_high(c, d)];
            [
                cast($shuffle::<0x44>(low[0], low[1])),
                cast($shuffle::<0xee>(low[0], low[1])),
                cast($shuffle::<0x44>(high[0], high[1])),
                cast($shuffle::<0xee>(high[0], high[1])),
            ]
        }};
    }

    lanes! {
        pulp::x86::V3, "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt",
        fn widen_u8(from: &[u8]) -> u32x8 { cast(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read(from)))) }
        fn widen_u16(from: &[u16]) -> u32x8 { cast(_mm256_cvtepu16_epi32(read(from))) }
        fn widen_f16(from: &[u16]) -> f32x8 { cast(_mm256_cvtph_ps(read(from))) }
        fn widen_e4m3(from: &[u8]) -> [f32x8; 2] {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(read(from)));
            let [low, high]: [__m128i; 2] = cast(_mm256_and_si256(shifted, _mm256_set1_epi16(E4M3_AS_F16 as i16)));
            [cast(_mm256_cvtph_ps(low)), cast(_mm256_cvtph_ps(high))]
        }
        fn widen_e2m1(from: &[u8]) -> [f32x8; 2] {
            // Adding the sign also flips the three bits below it by the code, so the table has those flipped already.
            let flipped_bits = _mm256_slli_epi32::<28>(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            let table = _mm256_xor_si256(cast(E2M1_MAGNITUDES), flipped_bits);
            let mut vectors = [cast(table); 2];
            for (vector, word) in vectors.iter_mut().zip(read::<_, [i32; 2]>(from)) {
                let codes = _mm256_srlv_epi32(_mm256_set1_epi32(word), cast(NIBBLE_SHIFTS));
                // The permutation reads only the low three bits of each index.
                let magnitudes = _mm256_permutevar8x32_epi32(table, codes);
                *vector = cast(_mm256_xor_si256(magnitudes, _mm256_slli_epi32::<28>(codes)));
            }
            vectors
        }
        fn look_up_q4(levels: &[i8; LEVELS], codes: &[u8], first: usize) -> f32x8 {
            // One shuffle looks up the whole block, and the compiler shares it among the block's four vectors.
            let shifts = _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4);
            let halves = _mm256_srlv_epi32(_mm256_broadcastsi128_si256(read(codes)), shifts);
            let indices = _mm256_and_si256(halves, _mm256_set1_epi8(15));
            let found = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*levels)), indices);
            cast(_mm256_cvtepi32_ps(_mm256_shuffle_epi8(found, cast([to_high_bytes(first); 2]))))
        }
        fn narrow_u8(value: u32x8, to: &mut [u8]) {
            let [low, high]: [__m128i; 2] = cast(value);
            let words = _mm_packus_epi32(low, high);
            write(_mm_cvtsi128_si64(_mm_packus_epi16(words, words)), to)
        }
        fn narrow_u16(value: u32x8, to: &mut [u16]) {
            let [low, high]: [__m128i; 2] = cast(value);
            write(_mm_packus_epi32(low, high), to)
        }
        fn narrow_f16(value: f32x8, to: &mut [u16]) {
            write(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(value)), to)
        }
        fn zip(a: f32x8, b: f32x8) -> [f32x8; 2] {
            let low = _mm256_unpacklo_ps(cast(a), cast(b));
            let high = _mm256_unpackhi_ps(cast(a), cast(b));
            [cast(_mm256_permute2f128_ps::<0x20>(low, high)), cast(_mm256_permute2f128_ps::<0x31>(low, high))]
        }
        fn transpose_quads(rows: &[[f32; QUAD]]) -> [f32x8; QUAD] {
            let mut vectors = [_mm256_setzero_ps(); QUAD];
            for (row, vector) in vectors.iter_mut().enumerate() {
                *vector = _mm256_setr_m128(cast(rows[row]), cast(rows[row + QUAD]));
            }
            transpose_parts!(vectors, _mm256_unpacklo_ps, _mm256_unpackhi_ps, _mm256_shuffle_ps)
        }
    }

    lanes! {
        pulp::x86::V4, "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx2,fma,bmi1,bmi2,lzcnt,popcnt",
        fn widen_u8(from: &[u8]) -> u32x16 { cast(_mm512_cvtepu8_epi32(read(from))) }
        fn widen_u16(from: &[u16]) -> u32x16 { cast(_mm512_cvtepu16_epi32(read(from))) }
        fn widen_f16(from: &[u16]) -> f32x16 { cast(_mm512_cvtph_ps(read(from))) }
        fn widen_e4m3(from: &[u8]) -> [f32x16; 2] {
            let shifted = _mm512_slli_epi16::<7>(_mm512_cvtepi8_epi16(read(from)));
            let [low, high]: [__m256i; 2] = cast(_mm512_and_si512(shifted, _mm512_set1_epi16(E4M3_AS_F16 as i16)));
            [cast(_mm512_cvtph_ps(low)), cast(_mm512_cvtph_ps(high))]
        }
        fn widen_e2m1(from: &[u8]) -> [f32x16; 2] {
            let table: __m512 = cast([E2M1_MAGNITUDES, E2M1_NEGATIVES]);
            let mut vectors = [cast(table); 2];
            for (vector, two_words) in vectors.iter_mut().zip(read::<_, [i64; 2]>(from)) {
                let words = _mm512_permutexvar_epi32(cast([[0u32; 8], [1; 8]]), _mm512_set1_epi64(two_words));
                // The permutation reads only the low four bits of each index.
                *vector = cast(_mm512_permutexvar_ps(_mm512_srlv_epi32(words, cast([NIBBLE_SHIFTS; 2])), table));
            }
            vectors
        }
        fn look_up_q4(levels: &[i8; LEVELS], codes: &[u8], first: usize) -> f32x16 {
            let two_words = _mm512_set1_epi64(read(&codes[CodePosition::of(first).byte..][..8]));
            let words = _mm512_permutexvar_epi32(cast([[0u32; 8], [1; 8]]), two_words);
            let indices = _mm512_srlv_epi32(words, cast([[0u32, 8, 16, 24, 4, 12, 20, 28]; 2]));
            let floats = _mm512_cvtepi32_ps(_mm512_slli_epi32::<24>(_mm512_cvtepi8_epi32(cast(*levels))));
            // The permutation reads only the low four bits of each index.
            cast(_mm512_permutexvar_ps(indices, floats))
        }
        fn narrow_u8(value: u32x16, to: &mut [u8]) { write(_mm512_cvtepi32_epi8(cast(value)), to) }
        fn narrow_u16(value: u32x16, to: &mut [u16]) { write(_mm512_cvtepi32_epi16(cast(value)), to) }
        fn narrow_f16(value: f32x16, to: &mut [u16]) {
            write(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(value)), to)
        }
        fn zip(a: f32x16, b: f32x16) -> [f32x16; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [cast(_mm512_permutex2var_ps(cast(a), low, cast(b))), cast(_mm512_permutex2var_ps(cast(a), high, cast(b)))]
        }
        fn transpose_quads(rows: &[[f32; QUAD]]) -> [f32x16; QUAD] {
            let mut vectors = [_mm512_setzero_ps(); QUAD];
            for (row, vector) in vectors.iter_mut().enumerate() {
                let low = _mm256_setr_m128(cast(rows[row]), cast(rows[row + QUAD]));
                let high = _mm256_setr_m128(cast(rows[row + 2 * QUAD]), cast(rows[row + 3 * QUAD]));
                *vector = _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high);
            }
            transpose_parts!(vectors, _mm512_unpacklo_ps, _mm512_unpackhi_ps, _mm512_shuffle_ps)
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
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
        fn widen_e4m3(from: &[u8]) -> [f32x4; 2] {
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
}
