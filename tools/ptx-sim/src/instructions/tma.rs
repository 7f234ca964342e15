//! `cp.async.bulk` and `cp.reduce.async.bulk`: the copies of Hopper's tensor memory accelerator (TMA).
//!
//! The bytes move at once. The race detector then treats them as in flight until the kernel has waited for them.

use anyhow::{Context, Result, bail, ensure};

use super::address::{Address, StateSpace};
use super::atomic::add_floats;
use super::decoder::Decoder;
use super::effect::Effect;
use super::mbarrier::check_initialisation;
use crate::block::Block;
use crate::global_memory::AccessKind;
use crate::registers::Register;
use crate::shared_memory::{CHUNK_BYTES, address_in_block, rank_of};
use crate::spec::Fault;
use crate::syntax::Operand;
use crate::tensor_map::{BoxChunk, TENSOR_MAP_BYTES, TensorMap};
use crate::vector_clock::Epoch;
use crate::warp::{GlobalWrite, Warp};

const TENSOR_MAP_ALIGNMENT: usize = 64;
const MBARRIER_BYTES: usize = 8;

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    const COMPLETES_ON_MBARRIER: &str = "mbarrier::complete_tx::bytes";
    decoder.require_target(90)?;
    if decoder.take("commit_group") {
        return Ok(Effect::per_lane(|warp, _, lane| {
            warp.tma_stores[lane].commit();
            warp.tma_global_writes[lane].commit();
            Ok(())
        }));
    }
    if decoder.take("wait_group") {
        return compile_wait(decoder);
    }

    let mut rank = None;
    if decoder.take("tensor") {
        rank = Some(decoder.require_one_of(&["1d", "2d", "3d", "4d", "5d"])?.trim_end_matches('d').parse()?);
        decoder.take("tile");
    }
    // A sum is of f32, which a tensor map states in the instruction's place.
    let is_sum = decoder.take("reduce");
    if is_sum {
        decoder.require("add")?;
        ensure!(rank.is_some() || decoder.take("f32"), "unknown instruction");
    }
    let is_multicast = decoder.take("multicast::cluster");
    match std::mem::take(&mut decoder.modifiers)[..] {
        ["shared::cluster" | "shared::cta", "global", COMPLETES_ON_MBARRIER] if !is_sum => {
            compile_load(decoder, rank, is_multicast)
        }
        ["global", "shared::cta", "bulk_group"] if !is_multicast => compile_store(decoder, rank, is_sum),
        _ => bail!("unknown instruction"),
    }
}

/// With `.read`, it waits only until shared memory has been read, and the writes may still be in flight.
fn compile_wait(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let waits_for_writes = !decoder.take("read");
    let max_pending = decoder.sole_immediate()? as usize;
    Ok(Effect::per_lane(move |warp, block, lane| {
        let waiter = warp.epoch(lane);
        for address in warp.tma_stores[lane].wait(max_pending) {
            block.cluster.shared.complete_async_read_in_lane(waiter, address);
        }
        if let Some(order) = block.grid.order.as_mut().filter(|_| waits_for_writes) {
            for GlobalWrite { address, bytes } in warp.tma_global_writes[lane].wait(max_pending) {
                order.set_writer(block.cluster.index, waiter, address, bytes);
            }
        }
        Ok(())
    }))
}

/// The end of a copy that is in global memory.
enum GlobalOperand {
    Box {
        /// It must point into the kernel's parameters.
        tensor_map: Address,
        /// The position of the box's first element in the tensor.
        coordinates: Vec<Register>,
    },
    Range {
        start: Address,
        bytes: Register,
    },
}

/// What one lane's copy moves.
struct Transfer {
    /// A sampled launch has none.
    chunks: Vec<BoxChunk>,
    /// Including those outside the tensor.
    bytes: usize,
}

impl GlobalOperand {
    /// Without a tensor map, it takes the size of the copy from the front of `remaining`.
    fn new(
        decoder: &mut Decoder<'_, '_>,
        operand: &Operand,
        rank: Option<usize>,
        remaining: &mut &[Operand],
    ) -> Result<Self> {
        let Some(rank) = rank else {
            let bytes = decoder.symbols.register(remaining.split_off_first().context("expected a size")?)?;
            return Ok(Self::Range { start: Address::new(decoder, StateSpace::Global, operand)?, bytes });
        };
        let Operand::TensorElement { map, coordinates } = operand else {
            bail!("expected a tensor map, not {operand:?}")
        };
        let coordinates = decoder.symbols.register_list(coordinates)?;
        ensure!(coordinates.len() == rank, "expected {rank} indices");
        let tensor_map = Address { space: StateSpace::Generic, base: decoder.symbols.resolve(map)?, offset: 0 };
        Ok(Self::Box { tensor_map, coordinates })
    }

    /// The copy of `lane` to or from `shared_start`. It also adds that to the launch's counters.
    fn resolve_and_count(
        &self,
        warp: &Warp,
        block: &mut Block<'_, '_>,
        lane: usize,
        shared_start: u64,
        kind: AccessKind,
    ) -> Result<Transfer> {
        let is_sampled = block.grid.is_sampled();
        let (global_start, transfer) = match self {
            Self::Box { tensor_map, coordinates } => {
                let map = read_map(*tensor_map, warp, block, lane)?;
                let coordinates: Vec<_> =
                    coordinates.iter().map(|&register| i64::from(warp.registers[register][lane] as i32)).collect();
                let chunks = if is_sampled { Vec::new() } else { map.box_chunks(&coordinates, shared_start)? };
                (map.address, Transfer { chunks, bytes: map.box_bytes() })
            }
            Self::Range { start, bytes } => {
                let (_, start) = start.resolve_lane(warp, lane, CHUNK_BYTES)?;
                let bytes = warp.registers[*bytes][lane] as u32 as usize;
                ensure!(bytes.is_multiple_of(CHUNK_BYTES), "misaligned: a bulk copy of {bytes} bytes");
                let chunk_at = |offset| BoxChunk {
                    shared_address: shared_start + offset,
                    global_address: start + offset,
                    in_bounds_bytes: CHUNK_BYTES,
                };
                let offsets = (0..if is_sampled { 0 } else { bytes as u64 }).step_by(CHUNK_BYTES);
                (start, Transfer { chunks: offsets.map(chunk_at).collect(), bytes })
            }
        };

        let mut moved_bytes = transfer.chunks.iter().map(|chunk| chunk.in_bounds_bytes).sum();
        if is_sampled {
            moved_bytes = transfer.bytes;
            block.grid.global.count_skipped_copy(global_start, moved_bytes, kind)?;
        }
        block.grid.counters.count_bulk_copy(moved_bytes as u64);
        Ok(transfer)
    }
}

fn read_map(operand: Address, warp: &Warp, block: &Block<'_, '_>, lane: usize) -> Result<TensorMap> {
    const NOT_A_PARAMETER: &str = "the tensor map is not a parameter";
    let (space, address) = operand.resolve_lane(warp, lane, TENSOR_MAP_ALIGNMENT)?;
    ensure!(space == StateSpace::Parameter, NOT_A_PARAMETER);
    let start = address as usize;
    TensorMap::decode(block.grid.parameters.get(start..start + TENSOR_MAP_BYTES).context(NOT_A_PARAMETER)?)
}

/// A multicast writes the same offsets, and signals the mbarrier at the same offset, in each block of its mask.
fn compile_load(decoder: &mut Decoder<'_, '_>, rank: Option<usize>, is_multicast: bool) -> Result<Effect> {
    let [shared, global, remaining @ ..] = decoder.operands else { bail!("expected more operands") };
    let mut remaining = remaining;
    let shared = Address::new(decoder, StateSpace::SharedCluster, shared)?;
    let global = GlobalOperand::new(decoder, global, rank, &mut remaining)?;
    let (mbarrier, block_mask) = match remaining {
        [mbarrier] if !is_multicast => (mbarrier, None),
        [mbarrier, mask] if is_multicast => (mbarrier, Some(decoder.symbols.register(mask)?)),
        _ => bail!("expected an mbarrier, and a mask only for a multicast"),
    };
    let mbarrier = Address::new(decoder, StateSpace::SharedCluster, mbarrier)?;

    Ok(Effect::per_lane(move |warp, block, lane| {
        let (_, shared_start) = shared.resolve_lane(warp, lane, CHUNK_BYTES)?;
        let (_, mbarrier) = mbarrier.resolve_lane(warp, lane, MBARRIER_BYTES)?;
        ensure!(rank_of(shared_start) == rank_of(mbarrier), "the tile and its mbarrier are in different blocks");
        let transfer = global.resolve_and_count(warp, block, lane, shared_start, AccessKind::Read)?;

        let cluster_size = block.cluster.blocks.len();
        let mask = block_mask.map_or(1 << rank_of(shared_start), |mask| warp.registers[mask][lane] as u16);
        ensure!(mask != 0 && mask >> cluster_size == 0, "the mask {mask:#b} does not fit {cluster_size} blocks");
        for rank in (0..cluster_size).filter(|rank| mask >> rank & 1 == 1) {
            deliver(warp, block, lane, &transfer, address_in_block(rank, mbarrier))?;
        }
        Ok(())
    }))
}

/// Loads `transfer` into the block that holds `mbarrier`.
fn deliver(warp: &Warp, block: &mut Block<'_, '_>, lane: usize, transfer: &Transfer, mbarrier: u64) -> Result<()> {
    let initialised_by = check_initialisation(mbarrier, warp, block, lane)?;
    let is_fenced = initialised_by.time <= warp.clock.proxy_fenced[initialised_by.agent()];
    ensure!(
        is_fenced || !block.grid.spec.needs_every_proxy_fence,
        "missing fence: no fence.proxy.async has followed the initialisation of its mbarrier"
    );
    let completed_bytes = if block.has_fault(Fault::Tma) { 0 } else { transfer.bytes };
    let time = block.next_time();
    let writer = block.cluster.mbarriers.get(mbarrier)?.complete_transaction(time, completed_bytes);

    // TMA writes through the async proxy, so wgmma sees these bytes without a fence.
    let needs_proxy_fence = false;
    for &BoxChunk { shared_address, global_address, in_bounds_bytes } in &transfer.chunks {
        let mut bytes = [0; CHUNK_BYTES];
        if in_bounds_bytes > 0 {
            block.check_global(warp.accessor(lane), global_address, in_bounds_bytes, AccessKind::Read)?;
            block.grid.global.read(global_address, &mut bytes[..in_bounds_bytes])?;
        }
        let shared_address = address_in_block(rank_of(mbarrier), shared_address);
        block.cluster.shared.write(warp.accessor(lane), shared_address, &bytes)?;
        block.cluster.shared.complete_async_write(writer, shared_address, CHUNK_BYTES, needs_proxy_fence)?;
    }
    Ok(())
}

fn compile_store(decoder: &mut Decoder<'_, '_>, rank: Option<usize>, is_sum: bool) -> Result<Effect> {
    let [global, shared, remaining @ ..] = decoder.operands else { bail!("expected more operands") };
    let mut remaining = remaining;
    let global = GlobalOperand::new(decoder, global, rank, &mut remaining)?;
    let shared = Address::new(decoder, StateSpace::Shared, shared)?;
    ensure!(remaining.is_empty(), "it has too many operands");

    Ok(Effect::per_lane(move |warp, block, lane| {
        let (_, shared_start) = shared.resolve_lane(warp, lane, CHUNK_BYTES)?;
        let transfer = global.resolve_and_count(warp, block, lane, shared_start, AccessKind::Write)?;
        for BoxChunk { shared_address, global_address: address, in_bounds_bytes: bytes } in transfer.chunks {
            if bytes == 0 {
                continue;
            }
            let chunk = block.cluster.shared.start_async_read(warp.accessor(lane), shared_address)?;
            warp.tma_stores[lane].push(shared_address);
            if is_sum && !block.has_fault(Fault::TmaSum) {
                add_floats(block.grid.global, address, &chunk[..bytes])?;
            } else {
                block.grid.global.write(address, &chunk[..bytes])?;
            }

            block.check_global(warp.accessor(lane), address, bytes, AccessKind::Write)?;
            if let Some(order) = &mut block.grid.order {
                // No release covers the write until the lane has waited for it.
                order.set_writer(block.cluster.index, Epoch { time: u32::MAX, ..warp.epoch(lane) }, address, bytes);
                warp.tma_global_writes[lane].push(GlobalWrite { address, bytes });
            }
        }
        Ok(())
    }))
}
