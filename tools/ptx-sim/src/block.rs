//! Runs a grid's blocks one after another, and each of a block's warps until it must wait.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use crate::barriers::{Mbarriers, Numbered};
use crate::card::{Card, Fault};
use crate::clock::Clock;
use crate::compile::Kernel;
use crate::counters::Counters;
use crate::global::Global;
use crate::gpu::Launch;
use crate::shared::Shared;
use crate::warp::{Lanes, Stop, Warp};

const REGISTERS: u32 = 1 << 16;
/// How long a block that cannot go on has to give up by itself.
const MOST_IDLE_SECONDS: u64 = 60;

/// What a block's warps share.
pub struct Block<'a> {
    pub global: &'a mut Global,
    pub parameters: &'a [u8],
    pub shared: &'a mut Shared,
    pub mbarriers: Mbarriers,
    barriers: [Numbered; 16],
    /// It rises whenever a warp or a copy lets others know of its accesses.
    pub time: u32,
    /// For each lane of a warp, the registers that warps have given up and none has taken.
    pub spare_registers: u32,
    /// Time passes only while every warp waits, and each wait with a time limit then fails.
    pub idle_seconds: u64,
    pub card: Card,
    pub ordering: &'a mut OrderingInstructions,
    pub counters: Counters,
}

/// A launch's fences, waits and barriers, by their lines.
#[derive(Default)]
pub struct OrderingInstructions {
    /// The one that does nothing, to see whether that is noticed.
    pub removed: Option<usize>,
    pub reached: BTreeSet<usize>,
}

/// Memory that is kept between launches only to spare the allocation.
#[derive(Default)]
pub struct Spare {
    shared: Shared,
    registers: Vec<Vec<Lanes>>,
}

fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u64; 3] {
    let x = u64::from(x);
    let y = u64::from(y);
    [index % x, index / x % y, index / x / y]
}

pub fn run_grid(
    kernel: &Kernel,
    launch: Launch,
    parameters: &[u8],
    (global, Spare { shared, registers }): (&mut Global, &mut Spare),
    card: Card,
    ordering: &mut OrderingInstructions,
) -> Result<Counters> {
    let threads = launch.threads() as usize;
    let mut warps: Vec<_> =
        (0..threads.div_ceil(32)).map(|index| Warp::new(index, kernel, registers.pop().unwrap_or_default())).collect();
    let mut block = Block {
        global,
        parameters,
        shared,
        mbarriers: Mbarriers::default(),
        barriers: Default::default(),
        time: 0,
        spare_registers: 0,
        idle_seconds: 0,
        card,
        ordering,
        counters: Counters::default(),
    };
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
            warp.start(
                u32::MAX >> (32 * (warp.index + 1)).saturating_sub(threads),
                (REGISTERS / threads as u32).min(255) / 8 * 8,
            );
        }
        block.shared.reset(kernel.shared_bytes + launch.shared_bytes);
        (block.mbarriers, block.barriers, block.time, block.spare_registers) =
            (Mbarriers::default(), Default::default(), 1, 0);
        run_block(kernel, &mut warps, &mut block, threads).with_context(|| format!("block {position:?}"))?;
    }
    registers.extend(warps.into_iter().map(|warp| warp.registers));
    Ok(block.counters)
}

fn run_block(kernel: &Kernel, warps: &mut [Warp], block: &mut Block<'_>, threads: usize) -> Result<()> {
    let mut stops = vec![Stop::Ready; warps.len()];
    while stops.iter().any(|stop| *stop != Stop::Ended) {
        let before = block.counters.instructions;
        for index in 0..warps.len() {
            if matches!(stops[index], Stop::Ready | Stop::Blocked(_)) {
                stops[index] = warps[index].run(kernel, block)?;
                block.arrive(index, warps, &mut stops, threads as u32)?;
            }
        }
        if block.counters.instructions == before {
            return Err(stall(kernel, warps, &stops, block));
        }
    }
    let mut known = Clock::default();
    warps.iter().for_each(|warp| known.merge(&warp.clock));
    let is_settled = block.mbarriers.are_settled(&known) && warps.iter().all(Warp::is_settled);
    ensure!(is_settled, "the block ends before a wgmma or an asynchronous copy was waited for");
    Ok(())
}

/// Says who waits where, and whether the kernel gives up when time passes.
fn stall(kernel: &Kernel, warps: &mut [Warp], stops: &[Stop], block: &mut Block<'_>) -> anyhow::Error {
    let Some((index, line)) = stops.iter().enumerate().find_map(|(index, stop)| match stop {
        Stop::Blocked(line) => Some((index, line)),
        _ => None,
    }) else {
        let Numbered { arrived, expected, .. } =
            block.barriers.iter().max_by_key(|each| each.arrived).expect("sixteen");
        return anyhow::anyhow!("divergent barrier: {arrived} of {expected} threads reach it");
    };
    let outcome = (1..=MOST_IDLE_SECONDS).find_map(|seconds| {
        (block.idle_seconds, warps[index].times_out) = (seconds, true);
        warps[index].run(kernel, block).err().map(|cause| format!("after {seconds} s: {cause:#}"))
    });
    anyhow::anyhow!("deadlock: warp {index} waits at line {line}; {}", outcome.as_deref().unwrap_or("it would hang"))
}

impl Block<'_> {
    pub fn has_fault(&self, fault: Fault) -> bool {
        self.card.fault == Some(fault)
    }

    /// Counts warp `index` at the barrier that it has stopped at, if any, and lets all go on once that is full.
    fn arrive(&mut self, index: usize, warps: &mut [Warp], stops: &mut [Stop], threads: u32) -> Result<()> {
        let Stop::AtBarrier { number, count, line, waits } = stops[index] else { return Ok(()) };
        warps[index].lanes_out_of_step = 0;
        let clock = *warps[index].release(self);
        let Some(barrier) = self.barriers.get_mut(number) else { bail!("there is no barrier {number}") };
        let expected = count.unwrap_or(threads);
        let matches = barrier.arrived == 0 || (barrier.expected, barrier.line) == (expected, line);
        ensure!(
            matches,
            "divergent barrier: warps reach barrier {number} at different places or with different counts"
        );
        (barrier.expected, barrier.line) = (expected, line);
        barrier.arrived += if count.is_some() { 32 } else { warps[index].alive.count_ones() };
        barrier.waiting |= u32::from(waits) << index;
        barrier.clock.merge(&clock);
        if !waits {
            stops[index] = Stop::Ready;
        }
        if barrier.arrived >= expected {
            let Numbered { waiting, clock, .. } = std::mem::take(barrier);
            for index in crate::warp::each(waiting) {
                warps[index].clock.merge(&clock);
                stops[index] = Stop::Ready;
            }
        }
        Ok(())
    }
}
