//! The matrix products on attention's tiles, in f32 or on bf16 dot products.
//!
//! Every buffer holds f32. For bf16 dot products, each product first rounds its operands into pairs. That changes only
//! the probabilities and their gradients, which a GPU's attention rounds too.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_mut))]

use super::{BLOCK_KV, BLOCK_Q, HeadLayouts};
use crate::device::Isa;
use crate::kernels::OutputMode;
use crate::kernels::attention::Problem;
use crate::kernels::cpu::{
    Arithmetic, F, GemmSize, MAX_LANES, MatrixA, Multiplier, Strided, dispatch, dispatch_multiplier, for_lanes,
    micro_gemm,
};
use crate::tensor::DType;

/// The A operand of a product.
#[derive(Clone, Copy)]
pub enum TileA<'a> {
    /// Stored as `[m, k]`.
    KMajor(Strided<&'a [f32]>),
    /// Stored as `[k, m]`.
    MMajor(Strided<&'a [f32]>),
}

/// Computes one task's products.
pub struct Products<'a> {
    isa: Isa,
    arithmetic: Arithmetic,
    /// One of these two holds the softmax scale, and the other is 1.0. In f32 the queries take it, which is the least
    /// work. On bf16 dot products that would round them, so their products take it.
    pub query_scale: f32,
    product_scale: f32,
    packed_a: &'a mut [f32],
    packed_b: &'a mut [f32],
}

/// Bf16 dot products need inputs in bf16. They add a pair's two terms in an order of their own, and which keys share a
/// pair depends on where a tile starts, which rules them out under batch invariance. FP8 probabilities have a scale
/// that bf16 cannot hold.
fn arithmetic_for(isa: Isa, problem: &Problem) -> Arithmetic {
    let can_round =
        problem.query.dtype() == DType::BF16 && !problem.is_batch_invariant() && !problem.has_fp8_probabilities;
    isa.bf16_dot().filter(|_| can_round).map_or(isa.into(), Arithmetic::Bf16Pairs)
}

impl<'a> Products<'a> {
    /// The floats that [`Self::new`] needs.
    pub fn scratch_length(isa: Isa, problem: &Problem, layouts: &HeadLayouts) -> usize {
        if arithmetic_for(isa, problem).products_per_lane() == 1 {
            return 0;
        }
        // No operand is larger than this. Its pairs take half the space, and there are two operands.
        BLOCK_KV * layouts.key.stride.max(layouts.value.stride).max(BLOCK_Q).next_multiple_of(2 * MAX_LANES)
    }

    pub fn new(isa: Isa, problem: &Problem, scratch: &'a mut [f32]) -> Self {
        let arithmetic = arithmetic_for(isa, problem);
        let is_f32 = arithmetic.products_per_lane() == 1;
        let query_scale = if is_f32 { problem.softmax_scale } else { 1.0 };
        let product_scale = if is_f32 { 1.0 } else { problem.softmax_scale };
        let (packed_a, packed_b) = scratch.split_at_mut(scratch.len() / 2);
        Self { isa, arithmetic, query_scale, product_scale, packed_a, packed_b }
    }

    /// Writes `A · B` to C, or adds it to C. `n` must be a multiple of the vector width.
    pub fn multiply(
        &mut self,
        size: GemmSize,
        a: TileA<'_>,
        b: Strided<&[f32]>,
        c: Strided<&mut [f32]>,
        mode: OutputMode,
    ) {
        let (mut size, mut a, mut b) = (size, a, b);
        #[cfg(target_arch = "x86_64")]
        if let Arithmetic::Bf16Pairs(dot) = self.arithmetic {
            let GemmSize { m, n, k } = size;
            a = match a {
                TileA::KMajor(a) => TileA::KMajor(dot.pair_columns(m, k, a, self.packed_a)),
                TileA::MMajor(a) => TileA::MMajor(dot.pair_rows(k, m, a, self.packed_a)),
            };
            b = dot.pair_rows(k, n, b, self.packed_b);
            size.k = k.div_ceil(2);
        }
        let a = match a {
            TileA::KMajor(a) => MatrixA::k_major(a.values, a.stride),
            TileA::MMajor(a) => MatrixA::m_major(a.values, a.stride),
        };
        micro_gemm(self.arithmetic, size, a, b, c, mode);
    }

    /// Gives the first `columns` of a product with the queries whatever they lack of the softmax scale.
    pub fn finish_scaling(&self, product: &mut [f32], stride: usize, columns: usize) {
        let scale = self.product_scale;
        if scale != 1.0 {
            dispatch!(self.isa, |s| for row in product.chunks_exact_mut(stride.max(1)) {
                for_lanes!(s, columns, |at| at.store(row, at.load(row) * scale));
            });
        }
    }

    /// The dot product of each column of `a_t` with that of `b_t`, which are `[k, BLOCK_Q]`. It has the bits that
    /// [`Self::multiply`] would give.
    pub fn column_dots(&mut self, k: usize, a_t: &[f32], b_t: &[f32]) -> [f32; BLOCK_Q] {
        let mut a = Strided { values: a_t, stride: BLOCK_Q };
        let mut b = Strided { values: b_t, stride: BLOCK_Q };
        #[cfg(target_arch = "x86_64")]
        if let Arithmetic::Bf16Pairs(dot) = self.arithmetic {
            a = dot.pair_rows(k, BLOCK_Q, a, self.packed_a);
            b = dot.pair_rows(k, BLOCK_Q, b, self.packed_b);
        }
        let steps = k.div_ceil(self.arithmetic.products_per_lane());
        let mut dots = [0.0; BLOCK_Q];
        dispatch_multiplier!(self.arithmetic, |multiplier| for_lanes!(multiplier.lanes(), BLOCK_Q, |at| {
            let mut sum = F::all(at.s, 0.0);
            for (a, b) in a.values.chunks(a.stride).zip(b.values.chunks(b.stride)).take(steps) {
                sum = multiplier.multiply_add(at.load(a), at.load(b), sum);
            }
            at.store(&mut dots, sum);
        }));
        dots
    }
}
