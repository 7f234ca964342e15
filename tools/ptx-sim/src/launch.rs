//! The sizes of a launch, and their check against the GPU's limits.

use anyhow::{Result, ensure};

use crate::kernel::Kernel;
use crate::registers::WARP_SIZE;
use crate::spec::GpuSpec;
use crate::vector_clock::MAX_WARPS;

/// The sizes of a launch.
#[derive(Clone, Copy, Debug)]
pub struct LaunchConfig {
    /// The blocks along each axis.
    pub grid: [u32; 3],
    /// A block's threads along each axis.
    pub block: [u32; 3],
    /// A block's dynamic shared memory.
    pub shared_bytes: usize,
    /// The most dynamic shared memory that the kernel may have, if the host has set that attribute.
    pub max_shared_bytes: Option<usize>,
}

impl LaunchConfig {
    pub(crate) fn grid_blocks(&self) -> u64 {
        self.grid.into_iter().map(u64::from).product()
    }

    pub(crate) fn block_warps(&self) -> usize {
        (self.block_threads() as usize).div_ceil(WARP_SIZE)
    }

    pub(crate) fn block_threads(&self) -> u64 {
        self.block.into_iter().fold(1, |threads, size| threads.saturating_mul(size.into()))
    }

    pub(crate) fn check_limits(&self, kernel: &Kernel, spec: GpuSpec, parameter_bytes: usize) -> Result<()> {
        let Self { grid, block, shared_bytes, max_shared_bytes } = *self;
        let is_within =
            |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
        ensure!(is_within(grid, GpuSpec::MAX_GRID_DIM), "past the limits: a grid of {grid:?}");

        let threads = self.block_threads();
        let is_block_valid = is_within(block, GpuSpec::MAX_BLOCK_DIM)
            && threads <= GpuSpec::MAX_BLOCK_THREADS
            && kernel.max_threads.is_none_or(|max_threads| threads <= max_threads)
            && kernel.required_threads.is_none_or(|required_threads| threads == required_threads);
        ensure!(is_block_valid, "past the limits: a block of {block:?}");

        let cluster_size = kernel.cluster_size;
        ensure!(
            (grid[0] as usize).is_multiple_of(cluster_size),
            "a grid of {grid:?} has no whole clusters of {cluster_size}"
        );
        ensure!(cluster_size * self.block_warps() <= MAX_WARPS, "a cluster of over {MAX_WARPS} warps is not simulated");

        let static_bytes = kernel.static_shared_bytes;
        let allowed_bytes = max_shared_bytes.unwrap_or(GpuSpec::DEFAULT_SHARED_BYTES.saturating_sub(static_bytes));
        ensure!(
            shared_bytes <= allowed_bytes
                && static_bytes <= GpuSpec::DEFAULT_SHARED_BYTES
                && static_bytes + allowed_bytes <= spec.max_shared_bytes,
            "past the limits: {static_bytes} static and {shared_bytes} dynamic bytes of shared memory, \
             with {allowed_bytes} allowed"
        );

        ensure!(
            parameter_bytes <= GpuSpec::MAX_PARAMETER_BYTES,
            "past the limits: {parameter_bytes} bytes of parameters"
        );
        Ok(())
    }
}
