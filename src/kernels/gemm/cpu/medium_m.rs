//! fprop with a few dozen rows, as in decoding a batch, where packing the weight would take as long as multiplying it.
//!
//! It computes the transpose, `B · Aᵀ`, so that only A is packed. The micro-kernel broadcasts the weights from where
//! they lie, and prefetches the next ones meanwhile. Each sum has the order, and so the bits, of the blocked GEMM.

use std::ops::Range;

use super::pack::padded_stride;
use super::{BlockedGemm, split_evenly};
use crate::device::{CACHE_LINE, Cpu};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::cpu::{
    GemmSize, MAX_LANES, MR, Span, Strided, dispatch, micro_gemm, scratch_length, split_scratch, transpose,
};
use crate::tensor::{DType, Tensor};

/// The largest `m` that this kernel takes.
pub const MAX_M: usize = 64;
/// The rows of B that are multiplied while as many are prefetched.
const BLOCK_ROWS: usize = 2 * MR;
/// The rows of B whose totals are transposed and stored together: whole blocks, and whole vectors.
const GROUP_ROWS: usize = 4 * BLOCK_ROWS;
/// The most rows of B in one task. Its first block is not prefetched, so it should have many.
const MAX_TASK_ROWS: usize = 8 * GROUP_ROWS;

/// What all tasks of one GEMM share.
struct MediumMGemm<'a> {
    gemm: &'a BlockedGemm<'a>,
    /// `m`, padded to whole vectors.
    padded_m: usize,
    /// From [`pack_a`].
    packed_a: Strided<&'a [f32]>,
}

pub fn gemm(cpu: Cpu<'_>, gemm: &BlockedGemm<'_>, m: usize, n: usize) -> Result<()> {
    let kc = gemm.sizes.kc;
    let padded_m = m.next_multiple_of(dispatch!(gemm.isa, |s| Span::whole(s, 0).length));
    let packed_a = pack_a(cpu, gemm, m)?;
    let packed_a = Strided { values: packed_a.host(), stride: packed_a.shape().columns() };
    let kernel = MediumMGemm { gemm, padded_m, packed_a };

    let work = n * gemm.k;
    let tasks = n.div_ceil(MAX_TASK_ROWS).next_multiple_of(cpu.threads_for(work));
    // An address takes the space of two floats, and `write_addresses` needs some to spare.
    let addresses_length = 2 * (BLOCK_ROWS + 1) * (kc * size_of::<f32>() / CACHE_LINE + 1);
    // The scratch has one size for every shape, so that the memory pool can always reuse it.
    let lengths = [GROUP_ROWS * MAX_M, MAX_M * GROUP_ROWS, BLOCK_ROWS * padded_stride(kc), addresses_length];
    cpu.for_each_with_scratch(work, scratch_length(&lengths), 0..tasks, |task, scratch| {
        let [totals, output, staging, addresses] = split_scratch(scratch, lengths);
        let addresses: &mut [usize] = bytemuck::cast_slice_mut(addresses);
        let n_range = split_evenly(n, GROUP_ROWS, tasks, task);
        let rows_from = |first: usize, count: usize| first..n_range.end.min(first + count);
        for group in n_range.clone().step_by(GROUP_ROWS).map(|first| rows_from(first, GROUP_ROWS)) {
            for (first, totals) in group.clone().step_by(BLOCK_ROWS).zip(totals.chunks_mut(BLOCK_ROWS * padded_m)) {
                let rows = rows_from(first, BLOCK_ROWS);
                let upcoming = rows_from(rows.end, BLOCK_ROWS);
                kernel.multiply_block(rows, upcoming, totals, staging, addresses);
            }
            let totals = Strided { values: &*totals, stride: padded_m };
            transpose(gemm.isa, group.len(), padded_m, totals, Strided { values: output, stride: GROUP_ROWS });
            // SAFETY: these columns of the output belong to this task alone.
            unsafe { gemm.epilogue.store(0..m, group, output, GROUP_ROWS, staging) };
        }
    })
}

impl MediumMGemm<'_> {
    /// Sets `totals`, which is `[rows, padded_m]`, to those rows of B times Aᵀ. It prefetches the `upcoming` rows.
    fn multiply_block(
        &self,
        rows: Range<usize>,
        upcoming: Range<usize>,
        totals: &mut [f32],
        staging: &mut [f32],
        addresses: &mut [usize],
    ) {
        let Self { gemm, padded_m, packed_a } = *self;
        for k_block in k_blocks(gemm) {
            let address_count = gemm.b.prefetch(upcoming.clone(), k_block.clone()).write_addresses(gemm.isa, addresses);
            let addresses_per_panel = address_count.div_ceil(packed_a.stride / gemm.nr).max(1);
            let mut prefetches = addresses[..address_count].chunks(addresses_per_panel);

            let weights = gemm.b.pack_a(rows.clone(), k_block.clone(), staging);
            let panels = packed_a.values[k_block.start * packed_a.stride..].chunks(k_block.len() * gemm.nr);
            for (column, panel) in (0..padded_m).step_by(gemm.nr).zip(panels) {
                micro_gemm(
                    gemm.arithmetic,
                    GemmSize { m: rows.len(), n: gemm.nr.min(padded_m - column), k: k_block.len() },
                    weights.with_prefetches(prefetches.next().unwrap_or_default()),
                    Strided { values: panel, stride: gemm.nr },
                    Strided { values: &mut totals[column..], stride: padded_m },
                    if k_block.start == 0 { OutputMode::Overwrite } else { OutputMode::Accumulate },
                );
            }
        }
    }
}

fn k_blocks(gemm: &BlockedGemm<'_>) -> impl Iterator<Item = Range<usize>> + use<> {
    let BlockedGemm { k, sizes, .. } = *gemm;
    (0..k).step_by(sizes.kc).map(move |start| start..k.min(start + sizes.kc))
}

/// Packs A as the blocked GEMM packs B: each block of `k` becomes panels of `nr` columns, which are rows of A.
fn pack_a(cpu: Cpu<'_>, gemm: &BlockedGemm<'_>, m: usize) -> Result<Tensor> {
    let columns = m.next_multiple_of(gemm.nr);
    let mut packed = Tensor::empty(cpu.device, &[gemm.k, columns], DType::F32)?;
    let blocks = k_blocks(gemm).zip(packed.host_mut::<f32>()?.chunks_mut(gemm.sizes.kc * columns));
    let staging_length = MAX_LANES * padded_stride(gemm.sizes.kc.max(columns));
    cpu.for_each_with_scratch(m * gemm.k, staging_length, blocks, |(k_block, panels), staging| {
        gemm.a.pack_b(0..m, k_block, gemm.nr, panels, staging);
    })?;
    Ok(packed)
}
