//! Starts the clusters of a grid, and interleaves them if they wait for each other.

use anyhow::{Context, Result, bail};

use crate::block::{Cluster, Grid};
use crate::grid_order::GridOrder;
use crate::kernel::Kernel;
use crate::launch::LaunchConfig;
use crate::profile::Sample;
use crate::registers::{
    ALL_LANES, BLOCK_DIM_X, BLOCK_INDEX_X, CLUSTER_INDEX_X, CLUSTER_RANK, GRID_DIM_X, LANE_INDEX, LaneValues,
    THREAD_INDEX_X, WARP_SIZE,
};
use crate::scheduler::{MAX_STALLED_SECONDS, RunningCluster};
use crate::shared_memory::address_in_block;
use crate::warp::Warp;
use crate::warp_executor::WarpStatus;
use crate::wgmma_tracker::WgmmaTracker;

const REGISTERS_PER_MULTIPROCESSOR: u32 = 1 << 16;
const MAX_REGISTERS_PER_THREAD: u32 = 255;
/// A thread's registers are allocated in multiples of this.
const REGISTER_GRANULARITY: u32 = 8;

/// What a register holds before it is written: an unlikely value in any type. Equal bytes make filling fast.
const POISON: u64 = u64::from_ne_bytes([0xdf; 8]);

/// How many clusters run at once in a kernel that waits between blocks. More start only if these are all stuck.
const MIN_INTERLEAVED_CLUSTERS: usize = 4;
/// The clusters count as stuck after this many rounds in which they only polled global memory.
const STUCK_ROUNDS: u64 = 200;

/// Allocations that are kept between launches, only to spare making them again.
#[derive(Default)]
pub struct Pool {
    clusters: Vec<Cluster>,
    registers: Vec<Vec<LaneValues>>,
}

struct GridScheduler<'a, 'launch> {
    kernel: &'a Kernel,
    config: LaunchConfig,
    grid: &'a mut Grid<'launch>,
    pool: &'a mut Pool,
    sample: Option<Sample>,
    started_clusters: u64,
    /// Oldest first.
    running: Vec<RunningCluster>,
    /// Those that have exited, whose warps can serve the next cluster.
    idle: Vec<RunningCluster>,
}

/// Runs every block of a launch, or a sample of them.
pub fn run_grid(kernel: &Kernel, config: LaunchConfig, grid: &mut Grid<'_>, pool: &mut Pool) -> Result<()> {
    config.check_limits(kernel, grid.spec, grid.parameters.len())?;
    if let Some(profile) = &mut grid.profile {
        profile.start(config.grid_blocks(), kernel.cluster_size * config.block_warps(), kernel.code.len());
    }
    let fits_at_once = config.grid_blocks() <= grid.spec.multiprocessors.into();
    let cluster_count = config.grid_blocks() / kernel.cluster_size as u64;
    let sample = grid.is_sampled().then(|| Sample::new(cluster_count, fits_at_once));
    if kernel.waits_between_blocks && sample.is_none() {
        grid.order = Some(GridOrder::default());
    }

    let mut scheduler = GridScheduler {
        kernel,
        config,
        grid,
        pool,
        sample,
        started_clusters: 0,
        running: Vec::new(),
        idle: Vec::new(),
    };
    scheduler.run()?;
    for RunningCluster { cluster, warps, .. } in scheduler.idle {
        pool.clusters.push(cluster);
        pool.registers.extend(warps.into_iter().map(|warp| warp.registers));
    }
    Ok(())
}

impl GridScheduler<'_, '_> {
    fn run(&mut self) -> Result<()> {
        // Only one block on each SM can be counted on.
        let max_resident = (self.grid.spec.multiprocessors as usize / self.kernel.cluster_size).max(1);
        let wanted = if self.grid.order.is_some() { MIN_INTERLEAVED_CLUSTERS.min(max_resident) } else { 1 };
        let mut idle_rounds = 0;
        loop {
            while self.running.len() < wanted && self.start_cluster() {}
            if self.running.is_empty() {
                return Ok(());
            }
            let polling_line = self.running.iter().find_map(RunningCluster::polling_line);
            let has_progressed = self.run_round()?;
            idle_rounds = if has_progressed { 0 } else { idle_rounds + u64::from(polling_line.is_some()) };

            if let Some(line) = polling_line.filter(|_| idle_rounds > STUCK_ROUNDS) {
                if self.running.len() < max_resident && self.start_cluster() {
                    idle_rounds = 0;
                } else {
                    bail!("deadlock: a block waits for another at line {line}; {}", self.time_out());
                }
            }
        }
    }

    /// Returns whether any cluster exited, or used global memory other than to poll it.
    fn run_round(&mut self) -> Result<bool> {
        let work_of = |grid: &Grid<'_>| grid.counters.requests - grid.polls;
        let work_before = work_of(self.grid);
        // Younger clusters get more turns, so that they overtake those that they must wait for.
        for (age, running) in self.running.iter_mut().enumerate() {
            for _ in 0..=age.min(MIN_INTERLEAVED_CLUSTERS) {
                if !running.has_exited() {
                    running.run_each_warp(self.kernel, self.grid).with_context(|| {
                        let first_block = running.cluster.index * self.kernel.cluster_size as u64;
                        format!("block {:?}", coordinates(first_block, self.config.grid))
                    })?;
                }
            }
        }
        let idle_before = self.idle.len();
        self.idle.extend(self.running.extract_if(.., |running| running.has_exited()));
        Ok(self.idle.len() > idle_before || work_of(self.grid) > work_before)
    }

    /// Lets simulated seconds pass, and says what the stuck clusters make of that.
    fn time_out(&mut self) -> String {
        for seconds in 1..=MAX_STALLED_SECONDS {
            self.grid.stalled_seconds += 1;
            if let Err(cause) = self.run_round() {
                return format!("after {seconds} s: {cause:#}");
            }
        }
        "it would hang".to_owned()
    }

    /// Returns false if none is left.
    fn start_cluster(&mut self) -> bool {
        let Self { kernel, config, .. } = *self;
        let cluster_count = config.grid_blocks() / kernel.cluster_size as u64;
        let index = match &mut self.sample {
            Some(sample) => sample.next(self.grid.counters.instructions),
            // Backwards, so that a kernel cannot get by on the order that a GPU merely tends to keep.
            None => cluster_count.checked_sub(self.started_clusters + 1),
        };
        let Some(index) = index else { return false };
        self.started_clusters += 1;
        if let Some(profile) = &mut self.grid.profile {
            profile.blocks_run += kernel.cluster_size as u64;
        }

        let mut running = self.idle.pop().unwrap_or_else(|| self.new_cluster());
        running.cluster.reset(index, kernel.cluster_size, kernel.static_shared_bytes + config.shared_bytes);
        running.cluster.shared.skips_checks = self.grid.is_sampled();
        running.cluster.barrier.live_warps = u32::MAX >> (u32::BITS as usize - running.warps.len());
        running.statuses.fill(WarpStatus::Ready);

        let threads = running.block_threads;
        let register_share = (REGISTERS_PER_MULTIPROCESSOR / threads).min(MAX_REGISTERS_PER_THREAD);
        for warp in &mut running.warps {
            let block_index = coordinates(index * kernel.cluster_size as u64 + warp.block_rank as u64, config.grid);
            // A cluster's blocks lie along x.
            let cluster_index = [block_index[0] / kernel.cluster_size as u64, block_index[1], block_index[2]];
            for axis in 0..3 {
                warp.registers[BLOCK_INDEX_X + axis] = [block_index[axis]; WARP_SIZE];
                warp.registers[CLUSTER_INDEX_X + axis] = [cluster_index[axis]; WARP_SIZE];
            }
            let missing_lanes = (WARP_SIZE * (warp.index_in_block + 1)).saturating_sub(threads as usize);
            warp.reset(ALL_LANES >> missing_lanes, register_share / REGISTER_GRANULARITY * REGISTER_GRANULARITY);
        }
        self.running.push(running);
        true
    }

    fn new_cluster(&mut self) -> RunningCluster {
        let warp_count = self.kernel.cluster_size * self.config.block_warps();
        let mut warps = Vec::new();
        for index in 0..warp_count {
            warps.push(new_warp(self.kernel, self.config, index, self.pool.registers.pop().unwrap_or_default()));
        }
        RunningCluster {
            cluster: self.pool.clusters.pop().unwrap_or_default(),
            warps,
            statuses: vec![WarpStatus::Ready; warp_count],
            block_threads: self.config.block_threads() as u32,
        }
    }
}

/// The x, y and z of a linear index into a grid or a block.
fn coordinates(index: u64, [width, height, _]: [u32; 3]) -> [u64; 3] {
    let width = u64::from(width);
    let height = u64::from(height);
    [index % width, index / width % height, index / width / height]
}

/// A warp with the registers that are the same in every cluster. Only the allocation of `registers` is used.
fn new_warp(kernel: &Kernel, config: LaunchConfig, index: usize, mut registers: Vec<LaneValues>) -> Warp {
    let block_rank = index / config.block_warps();
    let index_in_block = index % config.block_warps();
    registers.resize(kernel.register_count.max(registers.len()), [0; WARP_SIZE]);
    registers[..kernel.register_count].as_flattened_mut().fill(POISON);
    for &(register, value) in &kernel.constants {
        registers[register] = [value; WARP_SIZE];
    }
    for &(register, offset) in &kernel.shared_variables {
        registers[register] = [address_in_block(block_rank, offset); WARP_SIZE];
    }
    for axis in 0..3 {
        let thread_index = |lane| coordinates((WARP_SIZE * index_in_block + lane) as u64, config.block)[axis];
        registers[THREAD_INDEX_X + axis] = std::array::from_fn(thread_index);
        registers[BLOCK_DIM_X + axis] = [config.block[axis].into(); WARP_SIZE];
        registers[GRID_DIM_X + axis] = [config.grid[axis].into(); WARP_SIZE];
    }
    registers[LANE_INDEX] = std::array::from_fn(|lane| lane as u64);
    registers[CLUSTER_RANK] = [block_rank as u64; WARP_SIZE];

    Warp {
        index,
        index_in_block,
        block_rank,
        registers,
        local_memory: vec![None; WARP_SIZE * kernel.local_bytes],
        wgmma: WgmmaTracker::new(if kernel.has_wgmma { kernel.register_count } else { 0 }),
        ..Warp::default()
    }
}
