//! `atom` and `red` on global memory, and the fences that order it between blocks.

use anyhow::{Context, Result, bail, ensure};

use super::address::{Address, StateSpace};
use super::decoder::Decoder;
use super::effect::Effect;
use super::scalar_type::{ScalarType, TypeClass};
use crate::block::Block;
use crate::counters::LaneAddress;
use crate::global_memory::{AccessKind, GlobalMemory};
use crate::registers::Register;
use crate::warp::Warp;

/// The memory order of an instruction.
#[derive(Clone, Copy)]
pub struct Semantics {
    pub acquires: bool,
    pub releases: bool,
    /// Whether it names any order, which lets other blocks access its location at the same time.
    pub is_strong: bool,
}

impl Semantics {
    /// Also removes the scope and the cache hints. Memory has no caches here, so those change nothing.
    pub fn take(decoder: &mut Decoder<'_, '_>) -> Self {
        let order = decoder.take_one_of(&["volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
        decoder.take_one_of(&["cta", "cluster", "gpu", "gl", "sys"]);
        let is_cache_hint = |modifier: &str| {
            ["nc", "cs", "cg", "ca", "wb"].contains(&modifier)
                || modifier.starts_with("L1::")
                || modifier.starts_with("L2::")
        };
        decoder.modifiers.retain(|modifier| !is_cache_hint(modifier));
        Self {
            acquires: matches!(order, Some("acquire" | "acq_rel")),
            releases: matches!(order, Some("release" | "acq_rel")),
            is_strong: order.is_some(),
        }
    }

    /// What a write to the flag at `address` publishes. A relaxed one publishes what came before the warp's last fence.
    pub fn publish(self, warp: &mut Warp, block: &mut Block<'_, '_>, address: u64) {
        if block.grid.order.is_none() {
            return;
        }
        let clock = if self.releases { *warp.release(block) } else { warp.fenced_clock };
        if let Some(order) = &mut block.grid.order {
            order.release(block.cluster.index, &clock, address);
        }
    }
}

pub fn compile_fence(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    Semantics::take(decoder);
    if decoder.take("proxy") {
        decoder.require("async")?;
        decoder.require_target(90)?;
        // What TMA sees of plain stores to global memory is not checked.
        let covers_shared = decoder.take_one_of(&["shared::cta", "shared::cluster", "global"]) != Some("global");
        return Ok(Effect::independent(move |warp, block, _| {
            if covers_shared {
                warp.fence_async_proxy(block);
            }
            Ok(())
        }));
    }
    let is_for_mbarriers = decoder.take("mbarrier_init");
    Ok(Effect::independent(move |warp, block, _| {
        if is_for_mbarriers {
            warp.fence_async_proxy(block);
        }
        warp.fenced_clock = *warp.release(block);
        Ok(())
    }))
}

/// `red` is `atom` without a result.
pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let semantics = Semantics::take(decoder);
    let space = StateSpace::take(decoder);
    let value_type = decoder.require_type()?;
    ensure!(value_type.bits >= 32, "unknown instruction");
    if value_type.class == TypeClass::Float {
        return compile_float_sum(decoder, space, value_type);
    }
    let update: fn(i128, i128, i128) -> i128 =
        match decoder.require_one_of(&["add", "min", "max", "or", "and", "exch", "inc", "cas"])? {
            "add" => |old, b, _| old + b,
            "min" => |old, b, _| old.min(b),
            "max" => |old, b, _| old.max(b),
            "or" => |old, b, _| old | b,
            "and" => |old, b, _| old & b,
            "exch" => |_, b, _| b,
            "inc" => |old, b, _| if old >= b { 0 } else { old + 1 },
            _ => |old, b, c| if old == b { c } else { old },
        };

    let mut operands = decoder.operands;
    let mut destination = None;
    if decoder.mnemonic == "atom" {
        let operand = operands.split_off_first().context("expected operands")?;
        destination = Some(decoder.symbols.register(operand)?);
    }
    // Only `cas` has an operand c.
    let ([address, b @ c] | [address, b, .., c]) = operands else { bail!("expected an address and a value") };
    let address = Address::new(decoder, space, address)?;
    let b = decoder.symbols.register(b)?;
    let c = decoder.symbols.register(c)?;

    let size = value_type.bytes();
    Ok(Effect::independent(move |warp, block, lanes| {
        let access = address.resolve(warp, lanes, size)?;
        ensure!(access.space == StateSpace::Global, "atomics are supported only on global memory");
        access.count(block);
        for &LaneAddress { lane, address } in access.lanes() {
            let mut old_bytes = [0; 8];
            block.grid.global.read(address, &mut old_bytes[..size])?;
            let old = value_type.to_integer(u64::from_le_bytes(old_bytes));
            let operand = |register: Register| value_type.to_integer(warp.registers[register][lane]);
            block.grid.global.write(address, &update(old, operand(b), operand(c)).to_le_bytes()[..size])?;
            if let Some(destination) = destination {
                warp.registers[destination][lane] = old as u64;
            }
            if let Some(order) = block.grid.order.as_mut().filter(|_| semantics.acquires) {
                order.acquire(block.cluster.index, warp.epoch(lane), address);
            }
            semantics.publish(warp, block, address);
        }
        Ok(())
    }))
}

/// `red.add.f32`. Its result depends on the order of the blocks, so it is checked for races like a plain store.
fn compile_float_sum(decoder: &mut Decoder<'_, '_>, space: StateSpace, value_type: ScalarType) -> Result<Effect> {
    ensure!(decoder.mnemonic == "red" && value_type.bits == 32, "unknown instruction");
    decoder.require("add")?;
    if decoder.take_one_of(&["v2", "v4"]).is_some() {
        decoder.require_target(90)?;
    }
    let [address, values] = decoder.operands()?;
    let address = Address::new(decoder, space, address)?;
    let values = decoder.symbols.register_list(values)?;
    Ok(Effect::independent(move |warp, block, lanes| {
        let access = address.resolve(warp, lanes, 4 * values.len())?;
        ensure!(access.space == StateSpace::Global, "atomics are supported only on global memory");
        access.count(block);
        for &LaneAddress { lane, address } in access.lanes() {
            let terms: Vec<_> =
                values.iter().flat_map(|&value| (warp.registers[value][lane] as u32).to_le_bytes()).collect();
            block.check_global(warp.accessor(lane), address, terms.len(), AccessKind::Write)?;
            add_floats(block.grid.global, address, &terms)?;
        }
        Ok(())
    }))
}

/// Adds the f32 values in `terms` to those at `address`. Atomic sums in global memory flush subnormals to zero.
pub fn add_floats(global: &mut GlobalMemory, address: u64, terms: &[u8]) -> Result<()> {
    let flush = |value: f32| if value.is_subnormal() { 0f32.copysign(value) } else { value };
    for (address, &term) in (address..).step_by(4).zip(terms.as_chunks().0) {
        let mut old = [0; 4];
        global.read(address, &mut old)?;
        let sum = flush(f32::from_le_bytes(old)) + flush(f32::from_le_bytes(term));
        global.write(address, &flush(sum).to_le_bytes())?;
    }
    Ok(())
}
