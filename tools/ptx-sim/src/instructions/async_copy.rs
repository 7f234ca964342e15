//! `cp.async`: Ampere's asynchronous copies from global to shared memory, with their commits and waits.

use anyhow::{Result, bail, ensure};

use super::address::{Address, MAX_LANE_BYTES, StateSpace};
use super::decoder::{Decoder, immediate};
use super::effect::Effect;
use crate::block::Block;
use crate::counters::LaneAddress;
use crate::registers::{LaneMask, Register, WARP_SIZE, lanes_in};
use crate::spec::Fault;
use crate::warp::{AsyncCopy, Warp};

/// `prefetches` says whether the instruction had the hint for L2.
pub fn compile(decoder: &mut Decoder<'_, '_>, prefetches: bool) -> Result<Effect> {
    Ok(match decoder.take_one_of(&["commit_group", "wait_group", "wait_all"]) {
        None => {
            let operands = CopyOperands::new(decoder, prefetches)?;
            Effect::independent(move |warp, block, lanes| operands.start_copies(warp, block, lanes))
        }
        Some("commit_group") => Effect::per_lane(|warp, _, lane| {
            warp.async_copies[lane].commit();
            Ok(())
        }),
        Some("wait_group") => {
            let max_pending = decoder.sole_immediate()? as usize;
            Effect::per_lane(move |warp, block, lane| wait(warp, block, lane, max_pending))
        }
        Some(_) => Effect::per_lane(|warp, block, lane| {
            warp.async_copies[lane].commit();
            wait(warp, block, lane, 0)
        }),
    })
}

/// Completes all but the newest `max_pending` groups of `lane`, whose bytes then count as its own stores.
fn wait(warp: &mut Warp, block: &mut Block<'_, '_>, lane: usize, max_pending: usize) -> Result<()> {
    let writer = warp.epoch(lane);
    for AsyncCopy { shared_address, bytes } in warp.async_copies[lane].wait(max_pending) {
        warp.unsynchronised_lanes |= 1 << lane;
        block.cluster.shared.complete_async_write(
            writer,
            shared_address,
            bytes,
            block.grid.spec.needs_every_proxy_fence,
        )?;
    }
    Ok(())
}

struct CopyOperands {
    destination: Address,
    source: Address,
    /// What each lane writes.
    copy_bytes: usize,
    /// How many of those it reads. The others are zeros.
    source_bytes: Register,
    prefetches: bool,
}

impl CopyOperands {
    fn new(decoder: &mut Decoder<'_, '_>, prefetches: bool) -> Result<Self> {
        let destination_space = StateSpace::take(decoder);
        let source_space = StateSpace::take(decoder);
        ensure!(destination_space == StateSpace::Shared && source_space == StateSpace::Global, "unknown instruction");
        let (destination, source, copy_size, source_size) = match decoder.operands {
            [destination, source, size] => (destination, source, size, size),
            [destination, source, copy_size, source_size] => (destination, source, copy_size, source_size),
            _ => bail!("expected 3 or 4 operands"),
        };
        let copy_bytes = immediate(copy_size)? as usize;
        ensure!([4, 8, 16].contains(&copy_bytes), "unknown instruction: a copy of {copy_bytes} bytes");
        Ok(Self {
            destination: Address::new(decoder, destination_space, destination)?,
            source: Address::new(decoder, source_space, source)?,
            copy_bytes,
            source_bytes: decoder.symbols.register(source_size)?,
            prefetches,
        })
    }

    fn start_copies(&self, warp: &mut Warp, block: &mut Block<'_, '_>, lanes: LaneMask) -> Result<()> {
        let copy_bytes = self.copy_bytes;
        let is_faulty = self.prefetches && block.has_fault(Fault::Prefetch);
        let source_bytes =
            |lane: usize| if is_faulty { 0 } else { warp.registers[self.source_bytes][lane] as u32 as usize };
        // A lane that reads nothing may have any source address.
        let mut reading_lanes = 0;
        let mut total_source_bytes = 0;
        for lane in lanes_in(lanes) {
            reading_lanes |= LaneMask::from(source_bytes(lane) > 0) << lane;
            total_source_bytes += source_bytes(lane) as u64;
        }
        let sources = self.source.resolve(warp, reading_lanes, copy_bytes)?;
        let destinations = self.destination.resolve(warp, lanes, copy_bytes)?;
        block.grid.counters.count_global(sources.lanes(), total_source_bytes);
        destinations.count(block);

        let mut data = [[0; MAX_LANE_BYTES]; WARP_SIZE];
        for &LaneAddress { lane, address } in sources.lanes() {
            let length = source_bytes(lane);
            ensure!(length <= copy_bytes, "lane {lane} reads {length} bytes for a copy of {copy_bytes}");
            block.grid.global.read(address, &mut data[lane][..length])?;
        }
        for &LaneAddress { lane, address } in destinations.lanes() {
            block.cluster.shared.start_async_write(warp.accessor(lane), address, &data[lane][..copy_bytes])?;
            warp.async_copies[lane].push(AsyncCopy { shared_address: address, bytes: copy_bytes });
        }
        Ok(())
    }
}
