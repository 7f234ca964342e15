//! Vectors with operators, and loops over slices of any length.

use std::ops::{Add, AddAssign, BitAnd, BitOr, BitXor, Div, Mul, Neg, Shl, Shr, Sub};

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::{Lanes, MAX_LANES};

/// A vector of `f32`: the value that proves the CPU has the instruction set, and the raw register. The name is short
/// because formulas are full of it.
#[derive(Clone, Copy)]
pub struct F<S: Lanes>(pub S, pub S::f32s);

/// A vector of `u32`, laid out like [`F`]. Arithmetic wraps.
#[derive(Clone, Copy)]
pub struct U<S: Lanes>(pub S, pub S::u32s);

/// One truth value per lane.
#[derive(Clone, Copy)]
pub struct Mask<S: Lanes>(S, S::m32s);

/// A vector, or a number that stands for one in every lane.
pub trait Splat<S: Lanes, V>: Copy {
    fn splat(self, s: S) -> V;
}

macro_rules! vector {
    ($vector:ident, $number:ty, $splat:ident, $($operator:ident $method:ident $instruction:ident),+;
     $($extreme:ident $choose:ident),+; $($test:ident $compare:ident),+) => {
        impl<S: Lanes> Splat<S, $vector<S>> for $vector<S> {
            #[inline(always)]
            fn splat(self, _: S) -> Self {
                self
            }
        }

        impl<S: Lanes> Splat<S, $vector<S>> for $number {
            #[inline(always)]
            fn splat(self, s: S) -> $vector<S> {
                $vector(s, s.$splat(self))
            }
        }

        $(impl<S: Lanes, R: Splat<S, Self>> $operator<R> for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: R) -> Self {
                Self(self.0, self.0.$instruction(self.1, other.splat(self.0).1))
            }
        })+

        impl<S: Lanes> $vector<S> {
            /// `value` in every lane.
            #[inline(always)]
            pub fn all(s: S, value: $number) -> Self {
                value.splat(s)
            }

            $(/// For floats, the result is unspecified if either is NaN.
            #[inline(always)]
            pub fn $extreme(self, other: impl Splat<S, Self>) -> Self {
                Self(self.0, self.0.$choose(self.1, other.splat(self.0).1))
            })+

            $(#[inline(always)]
            pub fn $test(self, other: impl Splat<S, Self>) -> Mask<S> {
                Mask(self.0, self.0.$compare(self.1, other.splat(self.0).1))
            })+
        }
    };
}

vector!(F, f32, splat_f32s, Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s, Div div div_f32s;
    min min_f32s, max max_f32s; lt less_than_f32s, gt greater_than_f32s, eq equal_f32s);
vector!(U, u32, splat_u32s, Add add add_u32s, Sub sub sub_u32s, BitAnd bitand and_u32s, BitOr bitor or_u32s,
    BitXor bitxor xor_u32s, Shl shl wrapping_dyn_shl_u32s, Shr shr wrapping_dyn_shr_u32s;
    min min_u32s, max max_u32s; lt less_than_u32s, gt greater_than_u32s);

impl<S: Lanes> Neg for F<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        // pulp's `neg_f32s` is not always inlined, and a call spills every register.
        (self.bits() ^ 0x8000_0000).floats()
    }
}

impl<S: Lanes> AddAssign for F<S> {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl<S: Lanes> F<S> {
    /// Each lane's index: 0, 1, 2 and so on.
    #[inline(always)]
    pub fn ramp(s: S) -> Self {
        U::ramp(s).small_to_float()
    }

    /// `self * factor + addend`, rounded once where the hardware can.
    #[inline(always)]
    pub fn mul_add(self, factor: impl Splat<S, Self>, addend: impl Splat<S, Self>) -> Self {
        Self(self.0, self.0.mul_add_e_f32s(self.1, factor.splat(self.0).1, addend.splat(self.0).1))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        (self.bits() & 0x7fff_ffff).floats()
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self(self.0, self.0.sqrt_f32s(self.1))
    }

    /// The sum of the lanes.
    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    /// In each lane, the sum of the lanes up to it.
    #[inline(always)]
    pub fn running_sums(self) -> Self {
        let mut sums = self;
        for step in 0..S::F32_LANES.ilog2() {
            let distance = 1u32 << step;
            let earlier = U(self.0, self.0.rotate_right_u32s(sums.bits().1, distance as usize)).floats();
            sums += U::ramp(self.0).lt(distance).select(0.0, earlier);
        }
        sums
    }

    #[inline(always)]
    pub fn last(self) -> f32 {
        cast_slice::<_, f32>(std::slice::from_ref(&self.1))[S::F32_LANES - 1]
    }

    /// The largest lane.
    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.0.reduce_max_f32s(self.1)
    }

    /// The same bits, read as integers.
    #[inline(always)]
    pub fn bits(self) -> U<S> {
        U(self.0, cast(self.1))
    }
}

impl<S: Lanes> U<S> {
    /// Each lane's index: 0, 1, 2 and so on.
    #[inline(always)]
    pub fn ramp(s: S) -> Self {
        const RAMP: [u32; MAX_LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        Self(s, pod_read_unaligned(cast_slice(&RAMP[..S::F32_LANES])))
    }

    /// The same bits, read as floats.
    #[inline(always)]
    pub fn floats(self) -> F<S> {
        F(self.0, cast(self.1))
    }

    /// Converts values below 2²³.
    #[inline(always)]
    pub fn small_to_float(self) -> F<S> {
        const TWO_TO_23: f32 = 8_388_608.0;
        (self | TWO_TO_23.to_bits()).floats() - TWO_TO_23
    }

    /// The low and the high half of the product.
    #[inline(always)]
    pub fn widening_mul(self, factor: impl Splat<S, Self>) -> (Self, Self) {
        let (low, high) = self.0.widening_mul_u32s(self.1, factor.splat(self.0).1);
        (Self(self.0, low), Self(self.0, high))
    }
}

impl<S: Lanes> Mask<S> {
    #[inline(always)]
    pub fn select(self, yes: impl Splat<S, F<S>>, no: impl Splat<S, F<S>>) -> F<S> {
        // pulp's `select_f32s` is not always inlined, and then costs two calls for each vector.
        self.select_bits(yes.splat(self.0).bits(), no.splat(self.0).bits()).floats()
    }

    #[inline(always)]
    pub fn select_bits(self, yes: impl Splat<S, U<S>>, no: impl Splat<S, U<S>>) -> U<S> {
        U(self.0, self.0.select_u32s(self.1, yes.splat(self.0).1, no.splat(self.0).1))
    }
}

/// The elements that one iteration of [`for_lanes`] covers: a whole vector if `FULL`, else the rest of the slice.
#[derive(Clone, Copy)]
pub struct Span<S, const FULL: bool> {
    pub s: S,
    pub start: usize,
    pub length: usize,
}

/// Runs `body` for each [`Span`] of `0..length`. It is compiled twice: for full vectors, and for the partial one at the
/// end.
macro_rules! for_lanes {
    ($s:expr, $length:expr, |$at:ident| $body:expr) => {{
        let s = $s;
        let length: usize = $length;
        let lanes = $crate::kernels::cpu::Span::<_, true>::lanes(s);
        for index in 0..length / lanes {
            let $at = $crate::kernels::cpu::Span::<_, true> { s, start: index * lanes, length: lanes };
            $body;
        }
        let rest = length % lanes;
        if rest > 0 {
            let $at = $crate::kernels::cpu::Span::<_, false> { s, start: length - rest, length: rest };
            $body;
        }
    }};
}
pub(crate) use for_lanes;

impl<S: Lanes> Span<S, true> {
    /// One whole vector from element `start` on.
    #[inline(always)]
    pub fn whole(s: S, start: usize) -> Self {
        Self { s, start, length: S::F32_LANES }
    }
}

impl<S: Lanes, const FULL: bool> Span<S, FULL> {
    #[inline(always)]
    pub fn lanes(_: S) -> usize {
        S::F32_LANES
    }

    /// Hands `read` one element per lane. Those past the end are zero.
    #[inline(always)]
    pub fn read<T: Pod, V>(self, from: &[T], read: impl FnOnce(S, &[T]) -> V) -> V {
        if FULL {
            return read(self.s, &from[self.start..self.start + S::F32_LANES]);
        }
        let mut padded = [T::zeroed(); MAX_LANES];
        padded[..self.length].copy_from_slice(&from[self.start..][..self.length]);
        read(self.s, &padded[..S::F32_LANES])
    }

    /// Lets `write` store `value` as one element per lane. Those past the end are dropped.
    #[inline(always)]
    pub fn write<T: Pod, V>(self, to: &mut [T], value: V, write: impl FnOnce(S, V, &mut [T])) {
        if FULL {
            return write(self.s, value, &mut to[self.start..self.start + S::F32_LANES]);
        }
        let mut padded = [T::zeroed(); MAX_LANES];
        write(self.s, value, &mut padded[..S::F32_LANES]);
        to[self.start..][..self.length].copy_from_slice(&padded[..self.length]);
    }

    /// Lanes past the end are zero.
    #[inline(always)]
    pub fn load(self, from: &[f32]) -> F<S> {
        if FULL {
            F(self.s, pod_read_unaligned(cast_slice(&from[self.start..self.start + S::F32_LANES])))
        } else {
            F(self.s, self.s.partial_load_f32s(&from[self.start..][..self.length]))
        }
    }

    #[inline(always)]
    pub fn store(self, to: &mut [f32], value: F<S>) {
        if FULL {
            cast_slice_mut(&mut to[self.start..self.start + S::F32_LANES])
                .copy_from_slice(bytemuck::bytes_of(&value.1));
        } else {
            self.s.partial_store_f32s(&mut to[self.start..][..self.length], value.1);
        }
    }

    #[inline(always)]
    pub fn add_to(self, to: &mut [f32], value: F<S>) {
        self.store(to, self.load(to) + value);
    }

    /// `value` with `filler` in the lanes past the end.
    #[inline(always)]
    pub fn pad_with(self, value: F<S>, filler: f32) -> F<S> {
        if FULL { value } else { U::ramp(self.s).lt(self.length as u32).select(value, filler) }
    }
}
