//! A cache-blocked GEMM in the manner of BLIS.
//!
//! Each task owns a block of the output. For each `kc` steps of `k`, it packs its part of B into panels of `nr`
//! columns, which stay in L2. It then packs A, `mc` rows at a time, and runs the micro-kernel on those rows and each
//! panel.
//!
//! Here `k` is counted in 32-bit lanes. A lane holds one f32, or two bf16 values (see `bf16_pairs`).

pub mod batched;
#[cfg(target_arch = "x86_64")]
mod bf16_pairs;
mod epilogue;
mod medium_m;
mod pack;
mod small_m;

use std::ops::Range;

use self::epilogue::CpuEpilogue;
use self::pack::{Packer, Packers, padded_stride};
use super::{Epilogue, Problem};
use crate::device::{Cpu, Isa};
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::cpu::{
    Arithmetic, GemmSize, K_STEPS_PER_PREFETCH, MAX_LANES, MR, Prefetch, Strided, micro_gemm, scratch_length,
    split_scratch, tile_width,
};
use crate::tensor::SliceMut;

/// The cache block sizes, under their names in BLIS.
#[derive(Clone, Copy)]
struct BlockSizes {
    /// The rows of A that are packed at a time.
    mc: usize,
    /// The most columns of B in one task.
    nc: usize,
    /// The steps of `k` that are summed in registers before they join the total. Only this size affects the result's
    /// bits, so it must never depend on `m`.
    kc: usize,
}

const DEFAULT_BLOCK_SIZES: BlockSizes = BlockSizes { mc: 8 * MR, nc: 384, kc: 256 };
/// For f32 arithmetic with a large `k` on AVX-512, whose cores have the L2 for it. It visits the totals half as often.
const LARGE_K_BLOCK_SIZES: BlockSizes = BlockSizes { mc: 4 * MR, nc: 256, kc: 512 };
#[cfg(target_arch = "x86_64")]
const _: () = {
    assert!(2 * DEFAULT_BLOCK_SIZES.kc <= bf16_pairs::MAX_ROW_ELEMENTS);
    assert!(DEFAULT_BLOCK_SIZES.nc <= bf16_pairs::MAX_ROW_ELEMENTS);
};

/// The most output rows in one task.
const MAX_TASK_M: usize = 1056;
/// An output is not split beyond this many tasks per thread merely to balance the threads.
const MAX_BALANCING_TASKS_PER_THREAD: usize = 8;
/// The multiply-adds that take as long as one element-wise operation, which is the thread pool's unit of work.
const MULTIPLY_ADDS_PER_WORK_UNIT: usize = 32;

pub fn gemm(
    cpu: Cpu<'_>,
    problem: Problem<'_>,
    epilogue: Epilogue<'_>,
    output: SliceMut<'_>,
    mode: OutputMode,
) -> Result<()> {
    let Problem { m, n, k, .. } = problem;
    if m == 0 || n == 0 {
        return Ok(());
    }
    let isa = cpu.isa;
    let epilogue = CpuEpilogue::new(isa, n, epilogue, output, mode)?;
    let is_small_m_fprop = m <= small_m::MAX_M && problem.b.is_k_major && k > 0;
    if is_small_m_fprop && !cpu.device.is_batch_invariant() {
        return small_m::gemm(cpu, problem, &epilogue);
    }

    let gemm = BlockedGemm::new(isa, problem, epilogue);
    if is_small_m_fprop {
        return small_m::ordered::gemm(cpu, &gemm, m, n);
    }
    if m <= medium_m::MAX_M && problem.b.is_k_major && k > 0 {
        return medium_m::gemm(cpu, &gemm, m, n);
    }

    let work = work_of(problem);
    let grid = TaskGrid::new(gemm.sizes, m, n.div_ceil(gemm.nr), gemm.nr, cpu.threads_for(work));
    let scratch_lengths = gemm.scratch_lengths_for(grid, m, n);
    cpu.for_each_with_scratch(work, scratch_length(&scratch_lengths), 0..grid.tasks(), |task, scratch| {
        gemm.compute_task(grid, m, n, task, Scratch::new(scratch, scratch_lengths));
    })
}

/// The cost in the thread pool's units. Packing B takes time however small `m` is, so this puts a floor under it.
fn work_of(Problem { m, n, k, .. }: Problem<'_>) -> usize {
    (m.max(MULTIPLY_ADDS_PER_WORK_UNIT) * n).saturating_mul(k.max(1)) / MULTIPLY_ADDS_PER_WORK_UNIT
}

/// How many blocks the output is cut into along each axis. Each block is one task.
#[derive(Clone, Copy)]
struct TaskGrid {
    m_blocks: usize,
    n_blocks: usize,
}

impl TaskGrid {
    /// The fewest blocks that fit the caches and give every thread the same number.
    fn new(sizes: BlockSizes, m: usize, panels: usize, nr: usize, threads: usize) -> Self {
        let mut grid = Self { m_blocks: m.div_ceil(MAX_TASK_M), n_blocks: panels.div_ceil(sizes.nc / nr) };
        while !grid.tasks().is_multiple_of(threads) && grid.tasks() < MAX_BALANCING_TASKS_PER_THREAD * threads {
            let can_split_m = (grid.m_blocks + 1) * sizes.mc <= m;
            let can_split_n = grid.n_blocks < panels;
            let is_n_longer = panels * nr / grid.n_blocks >= m / grid.m_blocks;
            if can_split_n && (is_n_longer || !can_split_m) {
                grid.n_blocks += 1;
            } else if can_split_m {
                grid.m_blocks += 1;
            } else {
                break;
            }
        }
        grid
    }

    fn tasks(self) -> usize {
        self.m_blocks * self.n_blocks
    }
}

/// Cuts `0..length` into `parts` at multiples of `unit`, and returns the part at `index`.
fn split_evenly(length: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let boundary = |index: usize| (length.div_ceil(unit) * index / parts * unit).min(length);
    boundary(index)..boundary(index + 1)
}

/// The working memory of one task.
struct Scratch<'a> {
    /// The f32 totals: of the task's whole block if `k` takes several blocks, and else of `mc` rows.
    accumulators: &'a mut [f32],
    packed_a: &'a mut [f32],
    packed_b: &'a mut [f32],
    /// Widened rows of B on their way into panels, or one row for the epilogue.
    staging: &'a mut [f32],
    /// The cache lines that the micro-kernel prefetches while it runs.
    prefetch_addresses: &'a mut [usize],
}

impl<'a> Scratch<'a> {
    fn new(memory: &'a mut [f32], lengths: [usize; 5]) -> Self {
        let [accumulators, packed_a, packed_b, staging, addresses] = split_scratch(memory, lengths);
        Self { accumulators, packed_a, packed_b, staging, prefetch_addresses: bytemuck::cast_slice_mut(addresses) }
    }
}

/// What all tasks of one GEMM share.
struct BlockedGemm<'a> {
    isa: Isa,
    sizes: BlockSizes,
    arithmetic: Arithmetic,
    a: Packer<'a>,
    b: Packer<'a>,
    /// Counted in lanes.
    k: usize,
    /// The columns of a panel of B, which are those of the micro-kernel's register tile.
    nr: usize,
    epilogue: CpuEpilogue<'a>,
}

impl<'a> BlockedGemm<'a> {
    fn new(isa: Isa, problem: Problem<'a>, epilogue: CpuEpilogue<'a>) -> Self {
        let Packers { arithmetic, a, b, alpha } = Packers::new(isa, problem.a, problem.b);
        let k_lanes = problem.k.div_ceil(arithmetic.products_per_lane());
        let nr = tile_width(isa);
        let is_f32_on_avx512 = nr == 4 * MAX_LANES && arithmetic.products_per_lane() == 1;
        let has_large_k = k_lanes >= 4 * LARGE_K_BLOCK_SIZES.kc;
        let sizes = if is_f32_on_avx512 && has_large_k { LARGE_K_BLOCK_SIZES } else { DEFAULT_BLOCK_SIZES };
        Self { isa, sizes, arithmetic, a, b, k: k_lanes, nr, epilogue: epilogue.with_alpha(alpha) }
    }

    fn has_several_k_blocks(&self) -> bool {
        self.k > self.sizes.kc
    }

    /// The floats in each field of a [`Scratch`], for any block of an `[m, n]` output.
    fn scratch_lengths_for(&self, grid: TaskGrid, m: usize, n: usize) -> [usize; 5] {
        let task_m = m.div_ceil(MR).div_ceil(grid.m_blocks) * MR;
        let task_n = n.div_ceil(self.nr).div_ceil(grid.n_blocks) * self.nr;
        let mc = self.sizes.mc;
        let kc = self.k.min(self.sizes.kc);
        let accumulator_rows = if self.has_several_k_blocks() { task_m } else { mc };
        let prefetches = (mc / MR) * (task_n / self.nr) * (kc / K_STEPS_PER_PREFETCH);

        let accumulators = accumulator_rows * padded_stride(task_n);
        let packed_a = padded_stride(mc) * padded_stride(kc);
        let packed_b = kc * task_n;
        let staging = MAX_LANES * padded_stride(kc.max(task_n));
        // An address takes the space of two floats.
        let prefetch_addresses = 2 * prefetches;
        [accumulators, packed_a, packed_b, staging, prefetch_addresses]
    }

    /// Computes and stores one block of an `[m, n]` output.
    fn compute_task(&self, grid: TaskGrid, m: usize, n: usize, task: usize, scratch: Scratch<'_>) {
        let m_range = split_evenly(m, MR, grid.m_blocks, task / grid.n_blocks);
        let n_range = split_evenly(n, self.nr, grid.n_blocks, task % grid.n_blocks);
        let Scratch { accumulators, packed_a, packed_b, staging, prefetch_addresses } = scratch;
        let BlockSizes { mc, kc, .. } = self.sizes;
        let nr = self.nr;
        let panels = n_range.len().div_ceil(nr);
        let stride = padded_stride(n_range.len().next_multiple_of(nr));

        // With `k` zero there is still one pass, for the epilogue.
        for k_start in (0..self.k.max(1)).step_by(kc) {
            let k_block = k_start..self.k.min(k_start + kc);
            let mode = if k_start == 0 { OutputMode::Overwrite } else { OutputMode::Accumulate };
            self.b.pack_b(n_range.clone(), k_block.clone(), nr, packed_b, staging);

            for m_start in m_range.clone().step_by(mc) {
                let m_block = m_start..m_range.end.min(m_start + mc);
                let first_accumulator_row = if self.has_several_k_blocks() { m_start - m_range.start } else { 0 };
                let accumulators = &mut accumulators[first_accumulator_row * stride..];
                if k_block.is_empty() {
                    accumulators.fill(0.0);
                } else {
                    let a = self.a.pack_a(m_block.clone(), k_block.clone(), packed_a);

                    let next_accumulators = Prefetch::new(
                        accumulators.as_ptr().wrapping_add(mc * stride),
                        if self.has_several_k_blocks() { mc } else { 0 },
                        size_of::<f32>() * n_range.len(),
                        size_of::<f32>() * stride,
                    );
                    let needed_next = self.needed_next(&m_range, &m_block, &n_range, &k_block);
                    // Each block of A prefetches its share of the next block of B. That is needed last, so it is the
                    // first to be left out.
                    let next_b = self.b.prefetch(n_range.clone(), k_block.end..self.k.min(k_block.end + kc));
                    let next_b = next_b.share((m_start - m_range.start) / mc, m_range.len().div_ceil(mc));
                    let address_count = needed_next.chain([next_accumulators, next_b]).fold(0, |count, region| {
                        count + region.write_addresses(self.isa, &mut prefetch_addresses[count..])
                    });
                    let addresses_per_panel = address_count.div_ceil(panels).max(1);
                    let mut panel_prefetches = prefetch_addresses[..address_count].chunks(addresses_per_panel);

                    for (index, panel) in packed_b.chunks(k_block.len() * nr).take(panels).enumerate() {
                        micro_gemm(
                            self.arithmetic,
                            GemmSize { m: m_block.len(), n: nr, k: k_block.len() },
                            a.with_prefetches(panel_prefetches.next().unwrap_or_default()),
                            Strided { values: panel, stride: nr },
                            Strided { values: &mut accumulators[index * nr..], stride },
                            mode,
                        );
                    }
                }
                if k_block.end == self.k {
                    // SAFETY: these elements lie in this task's block, and blocks do not overlap.
                    unsafe { self.epilogue.store(m_block, n_range.clone(), accumulators, stride, staging) };
                }
            }
        }
    }

    /// The memory to prefetch while `m_block` is multiplied: the next block of A and, in the last block of `k`, what
    /// the epilogue will touch.
    fn needed_next(
        &self,
        m_range: &Range<usize>,
        m_block: &Range<usize>,
        n_range: &Range<usize>,
        k_block: &Range<usize>,
    ) -> impl Iterator<Item = Prefetch> {
        let BlockSizes { mc, kc, .. } = self.sizes;
        let next_a = if m_block.end < m_range.end {
            self.a.prefetch(m_block.end..m_range.end.min(m_block.end + mc), k_block.clone())
        } else {
            let next_k_block = k_block.end..self.k.min(k_block.end + kc);
            self.a.prefetch(m_range.start..m_range.end.min(m_range.start + mc), next_k_block)
        };
        let stored_rows = if k_block.end == self.k { m_block.clone() } else { m_block.start..m_block.start };
        [next_a].into_iter().chain(self.epilogue.prefetch(stored_rows, n_range))
    }
}
