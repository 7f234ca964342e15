//! `cp.async.bulk.tensor`: the loads and stores of Hopper's tensor memory accelerator (TMA).
//!
//! The bytes move at once. The race detector then treats them as in flight until the kernel has waited for them.

use anyhow::{Context, Result, bail, ensure};

use super::address::{Address, StateSpace};
use super::decoder::Decoder;
use super::effect::Effect;
use super::mbarrier::resolve_mbarrier;
use crate::block::Block;
use crate::global_memory::AccessKind;
use crate::registers::Register;
use crate::shared_memory::CHUNK_BYTES;
use crate::spec::Fault;
use crate::syntax::Operand;
use crate::tensor_map::{BoxChunk, TENSOR_MAP_BYTES, TensorMap};
use crate::warp::Warp;

const TENSOR_MAP_ALIGNMENT: usize = 64;

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    decoder.require_target(90)?;
    if decoder.take("commit_group") {
        return Ok(Effect::per_lane(|warp, _, lane| {
            warp.tma_stores[lane].commit();
            Ok(())
        }));
    }
    if decoder.take("wait_group") {
        decoder.take("read");
        let max_pending = decoder.sole_immediate()? as usize;
        return Ok(Effect::per_lane(move |warp, block, lane| {
            let waiter = warp.epoch(lane);
            for address in warp.tma_stores[lane].wait(max_pending) {
                block.shared.complete_async_read_in_lane(waiter, address);
            }
            Ok(())
        }));
    }

    decoder.require("tensor")?;
    let rank = decoder.require_one_of(&["1d", "2d", "3d", "4d", "5d"])?.trim_end_matches('d').parse()?;
    match std::mem::take(&mut decoder.modifiers)[..] {
        ["shared::cluster", "global", "mbarrier::complete_tx::bytes"] => compile_load(decoder, rank),
        ["global", "shared::cta", "bulk_group"] => compile_store(decoder, rank),
        _ => bail!("unknown instruction"),
    }
}

/// The two ends of a copy.
struct BoxOperands {
    /// It must point into the kernel's parameters.
    tensor_map: Address,
    /// The position of the box's first element in the tensor.
    coordinates: Vec<Register>,
    shared_start: Address,
}

impl BoxOperands {
    fn new(decoder: &mut Decoder<'_, '_>, tensor: &Operand, shared: &Operand, rank: usize) -> Result<Self> {
        let Operand::TensorElement { map, coordinates } = tensor else {
            bail!("expected a tensor map, not {tensor:?}")
        };
        let coordinates = decoder.symbols.register_list(coordinates)?;
        ensure!(coordinates.len() == rank, "expected {rank} indices");
        let tensor_map = Address { space: StateSpace::Generic, base: decoder.symbols.resolve(map)?, offset: 0 };
        Ok(Self { tensor_map, coordinates, shared_start: Address::new(decoder, StateSpace::Shared, shared)? })
    }

    fn read_map(&self, warp: &Warp, block: &Block<'_>, lane: usize) -> Result<TensorMap> {
        const NOT_A_PARAMETER: &str = "the tensor map is not a parameter";
        let (space, map_address) = self.tensor_map.resolve_lane(warp, lane, TENSOR_MAP_ALIGNMENT)?;
        ensure!(space == StateSpace::Parameter, NOT_A_PARAMETER);
        let map_start = map_address as usize;
        TensorMap::decode(block.parameters.get(map_start..map_start + TENSOR_MAP_BYTES).context(NOT_A_PARAMETER)?)
    }

    /// The chunks that `lane` copies, of which a sampled launch has none. It also adds them to the launch's counters.
    fn resolve_and_count(
        &self,
        warp: &Warp,
        block: &mut Block<'_>,
        lane: usize,
        kind: AccessKind,
    ) -> Result<Vec<BoxChunk>> {
        let map = self.read_map(warp, block, lane)?;
        if block.is_sampled() {
            block.counters.count_bulk_copy(map.box_bytes() as u64);
            block.global.count_skipped_copy(map.address, map.box_bytes(), kind)?;
            return Ok(Vec::new());
        }
        let coordinates: Vec<_> =
            self.coordinates.iter().map(|&register| i64::from(warp.registers[register][lane] as i32)).collect();
        let (_, shared_start) = self.shared_start.resolve_lane(warp, lane, CHUNK_BYTES)?;
        let chunks = map.box_chunks(&coordinates, shared_start)?;
        block.counters.count_bulk_copy(chunks.iter().map(|chunk| chunk.in_bounds_bytes as u64).sum());
        Ok(chunks)
    }
}

fn compile_load(decoder: &mut Decoder<'_, '_>, rank: usize) -> Result<Effect> {
    let [shared, tensor, mbarrier] = decoder.operands()?;
    let operands = BoxOperands::new(decoder, tensor, shared, rank)?;
    let mbarrier = Address::new(decoder, StateSpace::Shared, mbarrier)?;
    Ok(Effect::per_lane(move |warp, block, lane| {
        let chunks = operands.resolve_and_count(warp, block, lane, AccessKind::Read)?;

        let mbarrier_address = resolve_mbarrier(mbarrier, warp, block, lane)?;
        let initialised_by = block.mbarriers.get(mbarrier_address)?.initialised_by;
        let is_fenced = initialised_by.time <= warp.clock.proxy_fenced[initialised_by.agent()];
        ensure!(
            is_fenced || !block.spec.needs_every_proxy_fence,
            "missing fence: no fence.proxy.async has followed the initialisation of its mbarrier"
        );
        let box_bytes = operands.read_map(warp, block, lane)?.box_bytes();
        let completed_bytes = if block.has_fault(Fault::Tma) { 0 } else { box_bytes };
        let time = block.next_time();
        let writer = block.mbarriers.get(mbarrier_address)?.complete_transaction(time, completed_bytes);

        // TMA writes through the async proxy, so wgmma sees these bytes without a fence.
        let needs_proxy_fence = false;
        for BoxChunk { shared_address, global_address, in_bounds_bytes } in chunks {
            let mut bytes = [0; CHUNK_BYTES];
            if in_bounds_bytes > 0 {
                block.global.read(global_address, &mut bytes[..in_bounds_bytes])?;
            }
            block.shared.write(warp.accessor(lane), shared_address, &bytes)?;
            block.shared.complete_async_write(writer, shared_address, CHUNK_BYTES, needs_proxy_fence)?;
        }
        Ok(())
    }))
}

fn compile_store(decoder: &mut Decoder<'_, '_>, rank: usize) -> Result<Effect> {
    let [tensor, shared] = decoder.operands()?;
    let operands = BoxOperands::new(decoder, tensor, shared, rank)?;
    Ok(Effect::per_lane(move |warp, block, lane| {
        for chunk in operands.resolve_and_count(warp, block, lane, AccessKind::Write)? {
            if chunk.in_bounds_bytes > 0 {
                let bytes = block.shared.start_async_read(warp.accessor(lane), chunk.shared_address)?;
                block.global.write(chunk.global_address, &bytes[..chunk.in_bounds_bytes])?;
                warp.tma_stores[lane].push(chunk.shared_address);
            }
        }
        Ok(())
    }))
}
