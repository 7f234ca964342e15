//! Loads, stores, atomics, `cvta` and fences.

use anyhow::{Context, Result, bail, ensure};

use super::address::{Address, MAX_LANE_BYTES, StateSpace, WINDOW_OFFSET_MASK, WarpData};
use super::decoder::Decoder;
use super::effect::Effect;
use super::scalar_type::{ScalarType, TypeClass, low_bits_mask};
use crate::block::Block;
use crate::counters::LaneAddress;
use crate::registers::{LaneMask, Register, WARP_SIZE, write_lanes};
use crate::simd::vectorized;
use crate::warp::Warp;

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    drop_ordering_and_cache_hints(decoder);
    let mnemonic = decoder.mnemonic;
    match mnemonic {
        "ld" => {
            let transfer = Transfer::new(decoder)?;
            Ok(Effect::independent(move |warp, block, lanes| transfer.load(warp, block, lanes)))
        }
        "st" => {
            let transfer = Transfer::new(decoder)?;
            Ok(Effect::independent(move |warp, block, lanes| transfer.store(warp, block, lanes)))
        }
        "atom" | "red" => compile_atomic(decoder),
        "cvta" => compile_cvta(decoder),
        "fence" if decoder.take("proxy") => {
            decoder.require("async")?;
            decoder.take("shared::cta");
            decoder.require_target(90)?;
            Ok(Effect::independent(|warp, block, _| {
                warp.fence_async_proxy(block);
                Ok(())
            }))
        }
        // The other fences order memory between blocks.
        _ => Ok(Effect::independent(|_, _, _| Ok(()))),
    }
}

/// Blocks run one at a time on memory without caches, so semantics, scopes and cache operators change nothing.
pub fn drop_ordering_and_cache_hints(decoder: &mut Decoder<'_, '_>) {
    decoder.take_one_of(&["volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
    decoder.take_one_of(&["cta", "gpu", "gl", "sys"]);
    let is_cache_hint = |modifier: &str| {
        ["nc", "cs", "cg", "ca", "wb"].contains(&modifier)
            || modifier.starts_with("L1::")
            || modifier.starts_with("L2::")
    };
    decoder.modifiers.retain(|modifier| !is_cache_hint(modifier));
}

fn compile_cvta(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let is_from_generic = decoder.take("to");
    let space = StateSpace::take(decoder);
    decoder.require("u64")?;
    // A global address has no window, and stays as it is.
    let (kept_bits, offset) = match space.window_start() {
        None => (u64::MAX, 0),
        Some(start) if is_from_generic => (u64::MAX, start.wrapping_neg()),
        Some(start) => (WINDOW_OFFSET_MASK, start),
    };
    decoder.map_vectorized(move |[address]| (address & kept_bits).wrapping_add(offset))
}

/// The operands of an `ld` or `st`.
struct Transfer {
    address: Address,
    element_type: ScalarType,
    /// One for each element of the vector.
    registers: Vec<Register>,
}

impl Transfer {
    fn new(decoder: &mut Decoder<'_, '_>) -> Result<Self> {
        let space = StateSpace::take(decoder);
        let element_type = decoder.require_type()?;
        let element_count = match decoder.take_one_of(&["v2", "v4"]) {
            None => 1,
            Some("v2") => 2,
            Some(_) => 4,
        };
        let [first, second] = decoder.operands()?;
        let (values, address) = if decoder.mnemonic == "ld" { (first, second) } else { (second, first) };
        let registers = decoder.symbols.register_list(values)?;
        let address = Address::new(decoder, space, address)?;
        ensure!(
            registers.len() == element_count && (1..=MAX_LANE_BYTES).contains(&(element_count * element_type.bytes())),
            "unknown instruction: {} values of {} bytes",
            registers.len(),
            element_type.bytes()
        );
        Ok(Self { address, element_type, registers })
    }

    fn lane_bytes(&self) -> usize {
        self.registers.len() * self.element_type.bytes()
    }

    /// The word of [`WarpData`] that holds an element, and the element's lowest bit in that.
    #[inline(always)]
    fn position(&self, element: usize) -> (usize, u32) {
        let first_bit = element as u32 * self.element_type.bits;
        (first_bit as usize / 64, first_bit % 64)
    }

    fn load(&self, warp: &mut Warp, block: &mut Block<'_>, lanes: LaneMask) -> Result<()> {
        let mut data: WarpData = [[0; WARP_SIZE]; 2];
        // Nothing counts or records reads of parameters, so one lane's can stand for all that have its address.
        let first_lane = lanes.trailing_zeros() as usize;
        let bases = &warp.registers[self.address.base];
        let is_broadcast = self.address.space == StateSpace::Parameter && *bases == [bases[first_lane]; WARP_SIZE];
        let reading_lanes = if is_broadcast { 1 << first_lane } else { lanes };
        self.address.resolve(warp, reading_lanes, self.lane_bytes())?.read(warp, block, &mut data)?;

        vectorized(
            #[inline(always)]
            || {
                for (element, &register) in self.registers.iter().enumerate() {
                    let (word, shift) = self.position(element);
                    let mut values = if is_broadcast { [data[word][first_lane]; WARP_SIZE] } else { data[word] };
                    for value in &mut values {
                        *value = self.element_type.extend(*value >> shift);
                    }
                    write_lanes(&mut warp.registers[register], &values, lanes);
                }
            },
        );
        Ok(())
    }

    fn store(&self, warp: &mut Warp, block: &mut Block<'_>, lanes: LaneMask) -> Result<()> {
        let element_mask = low_bits_mask(self.element_type.bits.into());
        let mut data: WarpData = [[0; WARP_SIZE]; 2];
        for (element, &register) in self.registers.iter().enumerate() {
            let (word, shift) = self.position(element);
            for (packed, value) in data[word].iter_mut().zip(&warp.registers[register]) {
                *packed |= (value & element_mask) << shift;
            }
        }
        self.address.resolve(warp, lanes, self.lane_bytes())?.write(warp, block, &data)
    }
}

/// Integer atomics on global memory. `red` is `atom` without a result.
fn compile_atomic(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let space = StateSpace::take(decoder);
    let value_type = decoder.require_type()?;
    ensure!(value_type.class != TypeClass::Float && value_type.bits >= 32, "unknown instruction");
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
            block.global.read(address, &mut old_bytes[..size])?;
            let old = value_type.to_integer(u64::from_le_bytes(old_bytes));
            let operand = |register: Register| value_type.to_integer(warp.registers[register][lane]);
            block.global.write(address, &update(old, operand(b), operand(c)).to_le_bytes()[..size])?;
            if let Some(destination) = destination {
                warp.registers[destination][lane] = old as u64;
            }
        }
        Ok(())
    }))
}
