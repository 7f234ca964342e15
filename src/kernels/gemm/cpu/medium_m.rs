//! fprop with a few dozen rows, as in decoding a batch, where packing the weight would take as long as multiplying it.
//!
//! It computes the transpose, `B · Aᵀ`, so that only A is packed. The micro-kernel broadcasts the weights from where they
//! lie, and prefetches the next ones meanwhile. Each sum has the order, and so the bits, of the blocked GEMM.

use std::ops::Range;

use super::BlockedGemm;
use super::pack::padded_stride;
use crate::device::{CACHE_LINE, Cpu};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::compress::blocks::vector_at;
use crate::kernels::cpu::{
    GemmSize, MAX_LANES, MR, Strided, dispatch, micro_gemm, scratch_length, split_scratch, transpose,
};
use crate::tensor::{DType, Tensor};

/// The largest `m` that this kernel takes.
pub const MAX_M: usize = 64;
/// The rows of B that are multiplied while as many are prefetched.
const BLOCK_ROWS: usize = 2 * MR;
/// The rows of B in one task are a multiple of this, so that it has whole blocks and transposes whole vectors.
const TASK_ROWS_UNIT: usize = 4 * BLOCK_ROWS;
/// The most rows of B in one task. Its first block is not prefetched, so it should have many.
const MAX_TASK_ROWS: usize = 8 * TASK_ROWS_UNIT;

pub fn gemm(cpu: Cpu<'_>, gemm: &BlockedGemm<'_>, m: usize, n: usize) -> Result<()> {
    let kc = gemm.sizes.kc;
    let padded_m = m.next_multiple_of(dispatch!(gemm.isa, |s| vector_at(s, 0).length));
    let transposed_a = transpose_a(cpu, gemm, m, padded_m)?;
    let transposed_a = transposed_a.host::<f32>();

    let work = n * gemm.k;
    let tasks = n.div_ceil(MAX_TASK_ROWS).next_multiple_of(cpu.threads_for(work));
    let max_task_n = n.div_ceil(TASK_ROWS_UNIT).div_ceil(tasks) * TASK_ROWS_UNIT;
    let output_stride = padded_stride(max_task_n);
    // An address takes the space of two floats, and `write_addresses` needs some to spare.
    let addresses_length = 2 * (BLOCK_ROWS + 1) * (kc * size_of::<f32>() / CACHE_LINE + 1);
    let lengths = [
        max_task_n * padded_m,
        padded_m * output_stride,
        (BLOCK_ROWS * padded_stride(kc)).max(max_task_n),
        addresses_length,
    ];
    cpu.for_each_with_scratch(work, scratch_length(&lengths), 0..tasks, |task, scratch| {
        let [totals, output, staging, addresses] = split_scratch(scratch, lengths);
        let addresses: &mut [usize] = bytemuck::cast_slice_mut(addresses);
        let n_range = super::split_evenly(n, TASK_ROWS_UNIT, tasks, task);
        if n_range.is_empty() {
            return;
        }

        let block_from = |first_row: usize| first_row.min(n_range.end)..n_range.end.min(first_row + BLOCK_ROWS);
        for rows in n_range.clone().step_by(BLOCK_ROWS).map(block_from) {
            for k_block in k_blocks(gemm) {
                let upcoming = gemm.b.prefetch(block_from(rows.end), k_block.clone());
                let address_count = upcoming.write_addresses(gemm.isa, addresses);
                micro_gemm(
                    gemm.arithmetic,
                    GemmSize { m: rows.len(), n: padded_m, k: k_block.len() },
                    gemm.b.pack_a(rows.clone(), k_block.clone(), staging).with_prefetches(&addresses[..address_count]),
                    Strided { values: &transposed_a[k_block.start * padded_m..], stride: padded_m },
                    Strided { values: &mut totals[(rows.start - n_range.start) * padded_m..], stride: padded_m },
                    if k_block.start == 0 { OutputMode::Overwrite } else { OutputMode::Accumulate },
                );
            }
        }

        let totals = Strided { values: &*totals, stride: padded_m };
        transpose(gemm.isa, n_range.len(), padded_m, totals, Strided { values: output, stride: output_stride });
        // SAFETY: these columns of the output belong to this task alone.
        unsafe { gemm.epilogue.store(0..m, n_range, output, output_stride, staging) };
    })
}

fn k_blocks(gemm: &BlockedGemm<'_>) -> impl Iterator<Item = Range<usize>> + use<> {
    let BlockedGemm { k, sizes, .. } = *gemm;
    (0..k).step_by(sizes.kc).map(move |start| start..k.min(start + sizes.kc))
}

/// A as `[k, padded_m]`, padded with zeros.
fn transpose_a(cpu: Cpu<'_>, gemm: &BlockedGemm<'_>, m: usize, padded_m: usize) -> Result<Tensor> {
    let mut transposed = Tensor::empty(cpu.device, &[gemm.k, padded_m], DType::F32)?;
    let blocks = k_blocks(gemm).zip(transposed.host_mut::<f32>()?.chunks_mut(gemm.sizes.kc * padded_m));
    let staging_length = MAX_LANES * padded_stride(gemm.sizes.kc.max(padded_m));
    cpu.for_each_with_scratch(m * gemm.k, staging_length, blocks, |(k_block, packed), staging| {
        gemm.a.pack_b(0..m, k_block, padded_m, packed, staging);
    })?;
    Ok(transposed)
}
