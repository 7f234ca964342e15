//! Checks a launch against the GPU's limits, and runs its blocks one after another.

use anyhow::{Context, Result, ensure};

use crate::block::Block;
use crate::kernel::Kernel;
use crate::profile::Sample;
use crate::registers::{
    ALL_LANES, BLOCK_DIM_X, BLOCK_INDEX_X, GRID_DIM_X, LANE_INDEX, LaneValues, THREAD_INDEX_X, WARP_SIZE,
};
use crate::scheduler::run_block;
use crate::spec::GpuSpec;
use crate::warp::Warp;
use crate::wgmma_tracker::WgmmaTracker;

const REGISTERS_PER_MULTIPROCESSOR: u32 = 1 << 16;
const MAX_REGISTERS_PER_THREAD: u32 = 255;
/// A thread's registers are allocated in multiples of this.
const REGISTER_GRANULARITY: u32 = 8;

/// What a register holds before it is written: an unlikely value in any type. Equal bytes make filling fast.
const POISON: u64 = u64::from_ne_bytes([0xdf; 8]);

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

    fn block_threads(&self) -> u64 {
        self.block.into_iter().fold(1, |threads, size| threads.saturating_mul(size.into()))
    }

    fn check_limits(&self, kernel: &Kernel, spec: GpuSpec, parameter_bytes: usize) -> Result<()> {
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

/// The x, y and z of a linear index into a grid or a block.
fn coordinates(index: u64, [width, height, _]: [u32; 3]) -> [u64; 3] {
    let width = u64::from(width);
    let height = u64::from(height);
    [index % width, index / width % height, index / width / height]
}

/// Runs every block of a launch on `block`. The warps borrow their registers from `register_pool`.
pub(crate) fn run_grid(
    kernel: &Kernel,
    config: LaunchConfig,
    block: &mut Block<'_>,
    register_pool: &mut Vec<Vec<LaneValues>>,
) -> Result<()> {
    config.check_limits(kernel, block.spec, block.parameters.len())?;
    let threads = config.block_threads() as usize;
    let register_share = (REGISTERS_PER_MULTIPROCESSOR / threads as u32).min(MAX_REGISTERS_PER_THREAD);
    let register_limit = register_share / REGISTER_GRANULARITY * REGISTER_GRANULARITY;
    let mut warps = Vec::new();
    for index in 0..threads.div_ceil(WARP_SIZE) {
        warps.push(new_warp(kernel, config, index, register_pool.pop().unwrap_or_default()));
    }

    let block_count = config.grid_blocks();
    if let Some(profile) = &mut block.profile {
        profile.start(block_count, warps.len(), kernel.code.len());
    }
    let fits_at_once = block_count <= block.spec.multiprocessors.into();
    let sample = block.is_sampled().then(|| Sample::new(block_count, fits_at_once));
    for taken in 0..block_count {
        let linear_index = match &sample {
            Some(sample) => sample.next(taken, block.counters.instructions),
            // Backwards, so that a kernel cannot get by on the order that a GPU merely tends to keep.
            None => Some(block_count - 1 - taken),
        };
        let Some(linear_index) = linear_index else { break };
        if let Some(profile) = &mut block.profile {
            profile.blocks_run += 1;
        }
        let block_index = coordinates(linear_index, config.grid);
        for warp in &mut warps {
            for (axis, coordinate) in block_index.into_iter().enumerate() {
                warp.registers[BLOCK_INDEX_X + axis] = [coordinate; WARP_SIZE];
            }
            let missing_lanes = (WARP_SIZE * (warp.index + 1)).saturating_sub(threads);
            warp.reset(ALL_LANES >> missing_lanes, register_limit);
        }
        block.reset(kernel.static_shared_bytes + config.shared_bytes);
        run_block(kernel, block, threads as u32, &mut warps).with_context(|| format!("block {block_index:?}"))?;
    }

    register_pool.extend(warps.into_iter().map(|warp| warp.registers));
    Ok(())
}

/// A warp with the registers that are the same in every block. Only the allocation of `registers` is used.
fn new_warp(kernel: &Kernel, config: LaunchConfig, index: usize, mut registers: Vec<LaneValues>) -> Warp {
    registers.resize(kernel.register_count.max(registers.len()), [0; WARP_SIZE]);
    registers[..kernel.register_count].as_flattened_mut().fill(POISON);
    for &(register, value) in &kernel.constants {
        registers[register] = [value; WARP_SIZE];
    }
    for axis in 0..3 {
        let thread_index = |lane| coordinates((WARP_SIZE * index + lane) as u64, config.block)[axis];
        registers[THREAD_INDEX_X + axis] = std::array::from_fn(thread_index);
        registers[BLOCK_DIM_X + axis] = [config.block[axis].into(); WARP_SIZE];
        registers[GRID_DIM_X + axis] = [config.grid[axis].into(); WARP_SIZE];
    }
    registers[LANE_INDEX] = std::array::from_fn(|lane| lane as u64);

    Warp {
        index,
        registers,
        local_memory: vec![None; WARP_SIZE * kernel.local_bytes],
        wgmma: WgmmaTracker::new(if kernel.has_wgmma { kernel.register_count } else { 0 }),
        ..Warp::default()
    }
}
