//! The two multiply-add instructions of the GEMM micro-kernel: an f32 FMA, and a dot product of bf16 pairs.

use super::{F, Lanes};
use crate::device::{Bf16Dot, Isa};

/// What each 32-bit lane of A and B holds. Accumulators are always f32.
#[derive(Clone, Copy)]
pub enum Arithmetic {
    /// One f32.
    F32(Isa),
    /// Two bf16 values that are neighbours along `k`. Subnormal operands and sums count as zero.
    Bf16Pairs(Bf16Dot),
}

impl Arithmetic {
    /// How many products one multiply-add adds to each lane.
    pub fn products_per_lane(self) -> usize {
        if let Self::Bf16Pairs(_) = self { 2 } else { 1 }
    }
}

impl From<Isa> for Arithmetic {
    fn from(isa: Isa) -> Self {
        Self::F32(isa)
    }
}

/// An [`Arithmetic`] as a type, so that the micro-kernel is compiled once for each.
pub trait Multiplier: Copy {
    type Lanes: Lanes;
    /// The token of the instruction set.
    fn lanes(self) -> Self::Lanes;
    /// `a * b + sum` in each lane.
    fn multiply_add(self, a: F<Self::Lanes>, b: F<Self::Lanes>, sum: F<Self::Lanes>) -> F<Self::Lanes>;
}

impl<S: Lanes> Multiplier for S {
    type Lanes = S;

    #[inline(always)]
    fn lanes(self) -> S {
        self
    }

    #[inline(always)]
    fn multiply_add(self, a: F<S>, b: F<S>, sum: F<S>) -> F<S> {
        a.mul_add(b, sum)
    }
}

/// Like `dispatch!`, but it gives the body a [`Multiplier`].
macro_rules! dispatch_multiplier {
    ($arithmetic:expr, |$m:ident| $body:expr) => {
        match $arithmetic {
            $crate::kernels::cpu::Arithmetic::F32(isa) => $crate::kernels::cpu::dispatch!(isa, |$m| $body),
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::cpu::Arithmetic::Bf16Pairs($m) => $m.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(not(target_arch = "x86_64"))]
            $crate::kernels::cpu::Arithmetic::Bf16Pairs(_) => unreachable!("only x86-64 can make a Bf16Dot"),
        }
    };
}
pub(crate) use dispatch_multiplier;

/// The bf16 value of each FP8 code without its sign: a table of the low bytes, and then one of the high bytes.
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
        fn multiply_add(self, a: F<V4>, b: F<V4>, sum: F<V4>) -> F<V4> {
            let as_bf16 = std::mem::transmute::<pulp::f32x16, __m512bh>;
            // SAFETY: `self` proves the instruction, and any bits are a valid vector.
            F(sum.0, cast(unsafe { _mm512_dpbf16_ps(cast(sum.1), as_bf16(b.1), as_bf16(a.1)) }))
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

        /// Zero-extends each byte to 16 bits.
        #[inline(always)]
        pub(in crate::kernels) fn widen(self, codes: [u8; 32]) -> U<V4> {
            // SAFETY: `self` proves the instruction.
            U(self.lanes(), cast(unsafe { _mm512_cvtepu8_epi16(cast(codes)) }))
        }

        /// Converts the FP8 code in the low byte of each 16 bits to bf16, by its entry in `table` and its sign.
        #[inline(always)]
        pub(in crate::kernels) fn look_up(self, table: &Bf16Table, codes: U<V4>) -> F<V4> {
            let [low_table, high_table]: [[__m512i; 2]; 2] = cast(*table);
            let shifted_codes = codes << 8;
            // The other byte of each 16 bits is zero, and so is the table's first entry, so it looks up zero.
            // SAFETY: `self` proves the instruction.
            let low = unsafe { _mm512_permutex2var_epi8(low_table[0], cast(codes.1), low_table[1]) };
            // SAFETY: `self` proves the instruction.
            let high = unsafe { _mm512_permutex2var_epi8(high_table[0], cast(shifted_codes.1), high_table[1]) };
            let low = U(codes.0, cast(low));
            let high = U(codes.0, cast(high));
            (low | high | shifted_codes & 0x8000_8000).floats()
        }
    }
}
