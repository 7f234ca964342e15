//! The few instructions that `pulp::Simd` lacks, once per instruction set. All other code is generic over the width.

use bytemuck::{cast, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::f16;

use super::{F, Fp8Layout, U};
use crate::tensor::q4::{CodePosition, LEVELS};

/// The most lanes that any instruction set has. Every other count divides it.
pub const MAX_LANES: usize = 16;
/// The lanes in 128 bits, within which shuffles are cheapest.
pub const QUAD: usize = 4;

/// After a sign-extended code is shifted into place, this clears the copy of its sign in the exponent.
const E4M3_AS_F16: u16 = 0xbf80;

/// The values that [`Lanes::narrow_fp8`] casts at a time.
pub const FP8_CHUNK: usize = 32;

/// [`Lanes::look_up_q4`] gives levels times this, since it converts them from the high byte of each lane.
pub const Q4_LEVEL_FACTOR: f32 = (1 << 24) as f32;

/// One instruction set. A value of the type proves that the CPU has it.
///
/// Unless a method says otherwise, a slice holds exactly one element per lane, and a value that is narrowed must fit its
/// new type.
pub trait Lanes: pulp::Simd {
    /// Calls `work`, which must be `#[inline(always)]`, with this set's instructions enabled.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;
    fn widen_u8(self, from: &[u8]) -> Self::u32s;
    fn widen_u16(self, from: &[u16]) -> Self::u32s;
    fn widen_f16(self, from: &[u16]) -> Self::f32s;
    /// Two vectors of finite E4M3 codes, as a 256th of their values: the codes are read as the high bits of f16.
    fn widen_finite_e4m3(self, from: &[u8]) -> [Self::f32s; 2];
    /// Two vectors of any FP8 codes, as their values over [`Fp8Layout::f16_ratio`].
    #[inline(always)]
    fn widen_fp8(self, fp8: Fp8Layout, from: &[u8]) -> [Self::f32s; 2] {
        let lanes = Self::F32_LANES;
        let mut halves = [0; 2 * MAX_LANES];
        for (half, &code) in halves.iter_mut().zip(&from[..2 * lanes]) {
            *half = fp8.to_f16(code);
        }
        [self.widen_f16(&halves[..lanes]), self.widen_f16(&halves[lanes..2 * lanes])]
    }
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
    /// Rounds `values`, which are not NaN, to the nearest even codes, and saturates. It packs the lanes into narrower
    /// ones as early as it can. An instruction set that would gain nothing by that writes nothing, and returns false.
    #[inline(always)]
    fn narrow_fp8(self, _fp8: Fp8Layout, _values: &[f32; FP8_CHUNK], _to: &mut [u8; FP8_CHUNK]) -> bool {
        false
    }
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

    fn widen_finite_e4m3(self, from: &[u8]) -> [f32; 2] {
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

/// Implements [`Lanes`] with bodies that may call the intrinsics of `features`, and that know `self` as `s`.
macro_rules! lanes {
    ($simd:ty, $s:ident, $features:literal,
     $(fn $name:ident($($argument:ident: $type:ty),+) $(-> $result:ty)? $body:block)+) => {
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
            #[allow(unused_unsafe, unused_variables)]
            fn $name(self, $($argument: $type),+) $(-> $result)? {
                let $s = self;
                // SAFETY: as in `enable`. The bodies reach memory only through `read` and `write`.
                unsafe { $body }
            })+
        }
    };
}

// These come after the macro, which they use.
#[cfg(target_arch = "aarch64")]
mod arm;
#[cfg(target_arch = "x86_64")]
mod x86;
