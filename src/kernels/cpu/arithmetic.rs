//! The two ways in which a lane can gain products: one of f32, or two of bf16.

use super::{F, Lanes};
use crate::device::{Bf16Dot, Isa};

/// What the 32 bits of an operand's lane hold. Sums are always f32.
#[derive(Clone, Copy)]
pub enum Arithmetic {
    Singles(Isa),
    /// Subnormal factors and sums count as zero.
    Pairs(Bf16Dot),
}

impl Arithmetic {
    pub fn products_per_lane(self) -> usize {
        if let Self::Pairs(_) = self { 2 } else { 1 }
    }
}

impl From<Isa> for Arithmetic {
    fn from(isa: Isa) -> Self {
        Self::Singles(isa)
    }
}

/// An [`Arithmetic`] at compile time.
pub trait Multiplier: Copy {
    type Lanes: Lanes;
    fn lanes(self) -> Self::Lanes;
    fn multiply_add(self, factors: [F<Self::Lanes>; 2], sum: F<Self::Lanes>) -> F<Self::Lanes>;
}

impl<S: Lanes> Multiplier for S {
    type Lanes = S;

    #[inline(always)]
    fn lanes(self) -> S {
        self
    }

    #[inline(always)]
    fn multiply_add(self, [left, right]: [F<S>; 2], sum: F<S>) -> F<S> {
        left.mul_add(right, sum)
    }
}

/// Like `dispatch`, with `m` as the [`Multiplier`].
macro_rules! dispatch_multiplier {
    ($arithmetic:expr, |$m:ident| $body:expr) => {
        match $arithmetic {
            $crate::kernels::cpu::Arithmetic::Singles(isa) => $crate::kernels::cpu::dispatch!(isa, |$m| $body),
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::cpu::Arithmetic::Pairs($m) => $m.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(not(target_arch = "x86_64"))]
            $crate::kernels::cpu::Arithmetic::Pairs(_) => unreachable!("only x86-64 has the proof"),
        }
    };
}
pub(crate) use dispatch_multiplier;

/// The low and the high byte of the bf16 for each FP8 code without its sign.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub type Bf16Table = [[u8; 128]; 2];

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use pulp::x86::V4;

    use super::{Bf16Dot, Bf16Table, F, Multiplier};
    use crate::kernels::cpu::U;

    impl Multiplier for Bf16Dot {
        type Lanes = V4;

        #[inline(always)]
        fn lanes(self) -> V4 {
            Bf16Dot::lanes(self)
        }

        #[inline(always)]
        fn multiply_add(self, [left, right]: [F<V4>; 2], sum: F<V4>) -> F<V4> {
            let pairs = std::mem::transmute::<pulp::f32x16, __m512bh>;
            // SAFETY: `self` proves the instruction, and any bits are a valid vector.
            F(sum.0, cast(unsafe { _mm512_dpbf16_ps(cast(sum.1), pairs(right.1), pairs(left.1)) }))
        }
    }

    impl Bf16Dot {
        /// Calls `work`, which must be `#[inline(always)]`, with the instructions enabled.
        #[inline(always)]
        pub(in crate::kernels) fn enable<T>(self, work: impl FnOnce() -> T) -> T {
            #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16,avx512vbmi,avx2,fma")]
            fn enabled<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: only `Isa::detect` makes a `Self`, after it has found these features.
            unsafe { enabled(work) }
        }

        /// Each byte as 16 bits.
        #[inline(always)]
        pub(in crate::kernels) fn widen(self, codes: [u8; 32]) -> U<V4> {
            // SAFETY: `self` proves the instruction.
            U(self.lanes(), cast(unsafe { _mm512_cvtepu8_epi16(cast(codes)) }))
        }

        /// The table's entry for the FP8 code in the low byte of each 16 bits, with the code's sign.
        #[inline(always)]
        pub(in crate::kernels) fn look_up(self, table: &Bf16Table, codes: U<V4>) -> F<V4> {
            let [low, high]: [[__m512i; 2]; 2] = cast(*table);
            let above = codes << 8;
            // SAFETY: `self` proves the instruction. The first entry is zero, so each index's empty byte finds nothing.
            let [low, high] = unsafe {
                [
                    U(codes.0, cast(_mm512_permutex2var_epi8(low[0], cast(codes.1), low[1]))),
                    U(codes.0, cast(_mm512_permutex2var_epi8(high[0], cast(above.1), high[1]))),
                ]
            };
            (low | high | above & 0x8000_8000).floats()
        }
    }
}
