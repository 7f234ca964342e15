//! What the CPU kernels share: vectors of any width, conversions, prefetching and the GEMM micro-kernel.
//!
//! A kernel's vector code is written once, and has this form:
//!
//! ```text
//! dispatch!(isa, |s| for_lanes!(s, output.len(), |at| at.store(output, at.load(input) * 2.0)));
//! ```
//!
//! `dispatch!` compiles it for each instruction set, and `s` is a value that proves the CPU has that set. `for_lanes!`
//! is the loop, and `at` covers one vector's worth of elements. [`F`] and [`U`] are vectors of f32 and of u32.

mod arithmetic;
mod elementary;
mod floats;
mod lanes;
mod math;
mod micro_kernel;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod prefetch;
mod shared;
mod transpose;
mod trigonometry;
mod vector;

pub(super) use arithmetic::{Arithmetic, Bf16Table, Multiplier, dispatch_multiplier};
pub(super) use floats::{Floats, add_to, round_to, store, sum_in_blocks};
pub(super) use lanes::{FP8_CHUNK, Fp8InF16, Lanes, MAX_LANES, Q4_LEVEL_FACTOR, QUAD, dispatch};
pub(super) use micro_kernel::{GemmSize, K_STEPS_PER_PREFETCH, MR, MatrixA, micro_gemm, tile_width};
pub(super) use prefetch::{Prefetch, PrefetchStream, prefetch};
pub(super) use shared::SharedRows;
pub(super) use transpose::transpose;
pub(super) use vector::{F, Span, U, for_lanes};

/// A row-major matrix in a slice, whose rows start `stride` elements apart.
#[derive(Clone, Copy)]
pub(super) struct Strided<Slice> {
    pub values: Slice,
    pub stride: usize,
}

/// Splits up to `length` elements off the front, to hand each task its own part of an output.
pub(super) fn take<'a, T>(slice: &mut &'a mut [T], length: usize) -> &'a mut [T] {
    let length = length.min(slice.len());
    let (front, remainder) = std::mem::take(slice).split_at_mut(length);
    *slice = remainder;
    front
}

/// Splits scratch memory into parts that each start on a cache line. It must hold [`scratch_length`] floats.
pub(super) fn split_scratch<const N: usize>(mut scratch: &mut [f32], lengths: [usize; N]) -> [&mut [f32]; N] {
    lengths.map(|length| &mut take(&mut scratch, length.next_multiple_of(MAX_LANES))[..length])
}

/// The floats that [`split_scratch`] needs for parts of these lengths.
pub(super) fn scratch_length(lengths: &[usize]) -> usize {
    lengths.iter().map(|length| length.next_multiple_of(MAX_LANES)).sum()
}
