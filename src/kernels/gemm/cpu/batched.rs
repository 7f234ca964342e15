//! Batched GEMM on the CPU. The blocks of all products form one list, of which a task takes a stretch.

use super::{BlockedGemm, CpuEpilogue, Scratch, TaskGrid, work_of};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::OutputMode;
use crate::kernels::cpu::{MAX_LANES, scratch_length};
use crate::kernels::gemm::batched::Batch;
use crate::kernels::gemm::{Epilogue, Problem};
use crate::tensor::Tensor;

/// A task has at least this much work, in the thread pool's units, so that taking it from the queue costs little.
const MIN_WORK_PER_TASK: usize = 1 << 12;
/// What setting up one product costs, in the same units.
const WORK_PER_PRODUCT: usize = 1 << 8;

pub fn gemm(cpu: Cpu<'_>, batch: &Batch<'_>, output: &mut Tensor) -> Result<()> {
    let Problem { m, n, .. } = batch.first;
    let epilogue = CpuEpilogue::new(cpu.isa, n, Epilogue::default(), output.as_slice_mut(), OutputMode::Overwrite)?;
    let mut first = BlockedGemm::new(cpu.isa, batch.first, epilogue.skip(0));
    // Narrow matrices would leave most of a panel empty.
    first.nr = first.nr.min(n.next_multiple_of(MAX_LANES));

    let product_work = WORK_PER_PRODUCT + work_of(batch.first);
    let work = product_work.saturating_mul(batch.count);
    let threads_per_product = cpu.threads_for(work).div_ceil(batch.count);
    let grid = TaskGrid::new(first.sizes, m, n.div_ceil(first.nr), first.nr, threads_per_product);
    let scratch_lengths = first.scratch_lengths_for(grid, m, n);

    let blocks = batch.count * grid.tasks();
    let blocks_per_task = (MIN_WORK_PER_TASK * grid.tasks()).div_ceil(product_work);
    let tasks = (0..blocks).step_by(blocks_per_task);
    cpu.for_each_with_scratch(work, scratch_length(&scratch_lengths), tasks, |first_block, scratch| {
        for block in first_block..blocks.min(first_block + blocks_per_task) {
            let product = block / grid.tasks();
            batch.with_product(product, |problem| {
                let gemm = BlockedGemm::new(cpu.isa, problem, epilogue.skip(product * m * n));
                let gemm = BlockedGemm { nr: first.nr, ..gemm };
                gemm.compute_task(grid, m, n, block % grid.tasks(), Scratch::new(scratch, scratch_lengths));
            });
        }
    })
}
