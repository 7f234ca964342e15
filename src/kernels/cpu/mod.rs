//! What the CPU kernels share: vectors of any width, conversions, prefetching and the GEMM micro-kernel.
//!
//! A kernel's vector code is written once, and has this form:
//!
//! ```text
//! dispatch!(isa, |s| for_lanes!(s, output.len(), |at| at.store(output, at.load(input) * 2.0)));
//! ```
//!
//! `dispatch!` compiles it for each instruction set, and `s` is the token that proves the set is there. `for_lanes!` is
//! the loop, and `at` covers one vector's worth of elements. [`F`] and [`U`] are vectors of f32 and of u32.

mod arithmetic;
mod floats;
mod lanes;
mod math;
mod multiply;
mod prefetch;
mod shared;
mod transpose;
mod vector;

pub(super) use arithmetic::{Arithmetic, Bf16Table, Multiplier, dispatch_multiplier};
pub(super) use floats::{Floats, add_to, round_to, store};
pub(super) use lanes::{Lanes, MAX_LANES, dispatch};
pub(super) use multiply::{Left, STEPS_PER_FETCH, TILE_ROWS, multiply, tile_columns};
pub(super) use prefetch::{Ahead, Prefetch, prefetch};
pub(super) use shared::SharedRows;
pub(super) use transpose::transpose;
pub(super) use vector::{F, Span, U, for_lanes};

/// Splits up to `length` elements off the front, to hand each task its own part of an output.
pub(super) fn take<'a, T>(slice: &mut &'a mut [T], length: usize) -> &'a mut [T] {
    let length = length.min(slice.len());
    let (front, rest) = std::mem::take(slice).split_at_mut(length);
    *slice = rest;
    front
}

/// Splits scratch memory into parts that each start on a cache line. It must hold [`carved`] floats.
pub(super) fn carve<const N: usize>(mut scratch: &mut [f32], lengths: [usize; N]) -> [&mut [f32]; N] {
    lengths.map(|length| &mut take(&mut scratch, length.next_multiple_of(MAX_LANES))[..length])
}

pub(super) fn carved(lengths: &[usize]) -> usize {
    lengths.iter().map(|length| length.next_multiple_of(MAX_LANES)).sum()
}
