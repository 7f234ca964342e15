//! Loads, stores and conversions of addresses.

use anyhow::{Result, ensure};

use super::address::{Address, MAX_LANE_BYTES, StateSpace, WINDOW_OFFSET_MASK, WarpData};
use super::atomic::Semantics;
use super::decoder::Decoder;
use super::effect::Effect;
use super::scalar_type::{ScalarType, low_bits_mask};
use crate::block::Block;
use crate::global_memory::AccessKind;
use crate::registers::{LaneMask, Register, WARP_SIZE, write_lanes};
use crate::simd::vectorized;
use crate::warp::{Poll, Warp};

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    if decoder.mnemonic == "cvta" {
        return compile_cvta(decoder);
    }
    let transfer = Transfer::new(decoder)?;
    Ok(if decoder.mnemonic == "st" {
        Effect::independent(move |warp, block, lanes| transfer.store(warp, block, lanes))
    } else if transfer.semantics.acquires {
        Effect::Poll(Box::new(move |warp, block, lanes| transfer.poll(warp, block, lanes)))
    } else {
        Effect::independent(move |warp, block, lanes| transfer.load(warp, block, lanes))
    })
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
    semantics: Semantics,
    element_type: ScalarType,
    /// One for each element of the vector.
    registers: Vec<Register>,
}

impl Transfer {
    fn new(decoder: &mut Decoder<'_, '_>) -> Result<Self> {
        let semantics = Semantics::take(decoder);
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
        Ok(Self { address, semantics, element_type, registers })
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

    fn load(&self, warp: &mut Warp, block: &mut Block<'_, '_>, lanes: LaneMask) -> Result<()> {
        let mut data: WarpData = [[0; WARP_SIZE]; 2];
        // Nothing counts or records reads of parameters, so one lane's can stand for all that have its address.
        let first_lane = lanes.trailing_zeros() as usize;
        let bases = &warp.registers[self.address.base];
        let is_broadcast = self.address.space == StateSpace::Parameter && *bases == [bases[first_lane]; WARP_SIZE];
        let reading_lanes = if is_broadcast { 1 << first_lane } else { lanes };
        let access = self.address.resolve(warp, reading_lanes, self.lane_bytes())?;
        if !self.semantics.is_strong {
            access.check_between_blocks(warp, block, AccessKind::Read)?;
        }
        access.read(warp, block, &mut data)?;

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

    fn poll(&self, warp: &mut Warp, block: &mut Block<'_, '_>, lanes: LaneMask) -> Result<Poll> {
        let first_lane = lanes.trailing_zeros() as usize;
        let (space, address) = self.address.resolve_lane(warp, first_lane, self.lane_bytes())?;
        ensure!(space == StateSpace::Global, "only flags in global memory can be acquired");
        self.load(warp, block, lanes)?;
        Ok(Poll { address, value: warp.registers[self.registers[0]][first_lane] })
    }

    fn store(&self, warp: &mut Warp, block: &mut Block<'_, '_>, lanes: LaneMask) -> Result<()> {
        let element_mask = low_bits_mask(self.element_type.bits.into());
        let mut data: WarpData = [[0; WARP_SIZE]; 2];
        for (element, &register) in self.registers.iter().enumerate() {
            let (word, shift) = self.position(element);
            for (packed, value) in data[word].iter_mut().zip(&warp.registers[register]) {
                *packed |= (value & element_mask) << shift;
            }
        }
        let access = self.address.resolve(warp, lanes, self.lane_bytes())?;
        if !self.semantics.is_strong {
            access.check_between_blocks(warp, block, AccessKind::Write)?;
        } else if access.space == StateSpace::Global {
            access.lanes().iter().for_each(|lane| self.semantics.publish(warp, block, lane.address));
        }
        access.write(warp, block, &data)
    }
}
