//! Runs a grid's blocks one after another, and a block's warps from barrier to barrier.

use anyhow::{Context, Result, ensure};

use crate::compile::Kernel;
use crate::counters::Counters;
use crate::global::Global;
use crate::gpu::Launch;
use crate::shared::Shared;
use crate::warp::Warp;

/// What a block's warps share.
pub struct Block<'a> {
    pub global: &'a mut Global,
    pub parameters: &'a [u8],
    pub shared: Shared,
    pub phase: u32,
    pub counters: Counters,
}

fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u64; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y]
}

pub fn run_grid(kernel: &Kernel, launch: Launch, parameters: &[u8], global: &mut Global) -> Result<Counters> {
    let threads = launch.threads() as usize;
    let mut warps: Vec<_> = (0..threads.div_ceil(32)).map(|index| Warp::new(index, kernel)).collect();
    let mut block = Block { global, parameters, shared: Shared::default(), phase: 0, counters: Counters::default() };
    // Backwards, so that a kernel cannot get by on the order that a GPU merely tends to keep.
    for number in (0..launch.grid.into_iter().map(u64::from).product()).rev() {
        let position = coordinates(number, launch.grid);
        for warp in &mut warps {
            for lane in 0..32 {
                let thread = coordinates((32 * warp.index + lane) as u64, launch.block);
                let special =
                    [thread, launch.block.map(u64::from), position, launch.grid.map(u64::from), [lane as u64, 0, 0]];
                warp.registers
                    .iter_mut()
                    .zip(&special.as_flattened()[..13])
                    .for_each(|(register, &value)| register[lane] = value);
            }
            warp.start(u32::MAX >> (32 * (warp.index + 1)).saturating_sub(threads));
        }
        block.shared.reset(kernel.shared_bytes + launch.shared_bytes);
        block.phase = 0;
        run_block(kernel, &mut warps, &mut block, threads).with_context(|| format!("block {position:?}"))?;
    }
    Ok(block.counters)
}

fn run_block(kernel: &Kernel, warps: &mut [Warp], block: &mut Block<'_>, threads: usize) -> Result<()> {
    loop {
        block.phase += 1;
        let stops = warps.iter_mut().map(|warp| warp.run(kernel, block)).collect::<Result<Vec<_>>>()?;
        let Some(&barrier) = stops.iter().flatten().next() else { return Ok(()) };
        let arrived: u32 = warps
            .iter()
            .zip(&stops)
            .filter(|(_, stop)| **stop == Some(barrier))
            .map(|(warp, _)| warp.alive.count_ones())
            .sum();
        ensure!(
            arrived as usize == threads,
            "divergent barrier: {arrived} of {threads} threads reach line {}",
            kernel.code[barrier].line
        );
    }
}
