//! What the families share for reading an instruction's modifiers and operands, and for making simple effects.

use anyhow::{Context, Result, ensure};

use super::effect::{Effect, check_all_lanes};
use super::scalar_type::ScalarType;
use super::symbols::Symbols;
use crate::block::Block;
use crate::registers::{ALL_LANES, LaneMask, LaneValues, Register, WARP_SIZE, lanes_in, write_lanes};
use crate::simd::vectorized;
use crate::syntax::{Instruction, Operand, parse_literal};
use crate::warp::Warp;

/// An instruction that is being compiled. Each modifier is removed as it is understood.
pub struct Decoder<'a, 'module> {
    /// The opcode up to its first dot.
    pub mnemonic: &'a str,
    pub modifiers: Vec<&'a str>,
    pub operands: &'a [Operand],
    pub symbols: &'a mut Symbols<'module>,
}

impl<'a, 'module> Decoder<'a, 'module> {
    pub fn new(instruction: &'a Instruction, symbols: &'a mut Symbols<'module>) -> Self {
        let mut modifiers: Vec<_> = instruction.opcode.split('.').collect();
        let mnemonic = modifiers.remove(0);
        Self { mnemonic, modifiers, operands: &instruction.operands, symbols }
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }

    /// Removes `modifier`, and says whether it was there.
    pub fn take(&mut self, modifier: &str) -> bool {
        self.take_one_of(&[modifier]).is_some()
    }

    pub fn take_one_of(&mut self, choices: &[&str]) -> Option<&'a str> {
        let index = self.modifiers.iter().position(|modifier| choices.contains(modifier))?;
        Some(self.modifiers.remove(index))
    }

    /// Removes the first modifier that `parse` understands.
    pub fn take_parsed<T>(&mut self, parse: fn(&str) -> Option<T>) -> Option<T> {
        let index = self.modifiers.iter().position(|modifier| parse(modifier).is_some())?;
        parse(self.modifiers.remove(index))
    }

    pub fn require(&mut self, modifier: &str) -> Result<()> {
        self.require_one_of(&[modifier]).map(drop)
    }

    pub fn require_one_of(&mut self, choices: &[&str]) -> Result<&'a str> {
        self.take_one_of(choices).with_context(|| format!("unknown instruction: expected one of {choices:?}"))
    }

    pub fn require_type(&mut self) -> Result<ScalarType> {
        self.take_parsed(ScalarType::parse).context("unknown instruction: it has no known type")
    }

    /// Fails if the module is for an older compute capability.
    pub fn require_target(&self, capability: u32) -> Result<()> {
        let target = self.symbols.module.target;
        ensure!(target >= capability, "it needs sm_{capability}, but the target is sm_{target}");
        Ok(())
    }

    /// The operands, of which there must be `N`.
    pub fn operands<const N: usize>(&self) -> Result<&'a [Operand; N]> {
        self.operands.try_into().ok().with_context(|| format!("expected {N} operands"))
    }

    /// One register for each of `operands`, of which there must be `N`.
    pub fn registers<const N: usize>(&mut self, operands: &[Operand]) -> Result<[Register; N]> {
        self.symbols.registers(operands)?.try_into().ok().with_context(|| format!("expected {N} sources"))
    }

    /// The value of the only operand, which must be a literal.
    pub fn sole_immediate(&self) -> Result<u64> {
        let [operand] = self.operands()?;
        immediate(operand)
    }

    fn destination_and_sources<const N: usize>(&mut self) -> Result<(Register, [Register; N])> {
        let (destination, sources) = self.operands.split_first().context("expected operands")?;
        Ok((self.symbols.register(destination)?, self.registers(sources)?))
    }

    /// `destination = function(sources)` in each lane, for a common instruction that the host can vectorise.
    ///
    /// `function` also runs on the inactive lanes, whose results are dropped.
    pub fn map_vectorized<const N: usize>(
        &mut self,
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Result<Effect> {
        let (destination, sources) = self.destination_and_sources::<N>()?;
        Ok(Effect::independent(move |warp, _, lanes| {
            vectorized(
                #[inline(always)]
                || map_all_lanes(&mut warp.registers, destination, sources, lanes, &function),
            );
            Ok(())
        }))
    }

    /// Like [`Self::map_vectorized`], for a rare or costly instruction. It is less code, and runs only active lanes.
    pub fn map_scalar<const N: usize>(
        &mut self,
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Result<Effect> {
        let (destination, sources) = self.destination_and_sources::<N>()?;
        Ok(Effect::independent(move |warp, _, lanes| {
            let registers = &mut warp.registers[..];
            for lane in lanes_in(lanes) {
                let mut arguments = [0; N];
                for index in 0..N {
                    arguments[index] = registers[sources[index]][lane];
                }
                registers[destination][lane] = function(arguments);
            }
            Ok(())
        }))
    }

    /// A `.sync.aligned` instruction, which all 32 lanes must reach together.
    pub fn whole_warp(
        &mut self,
        action: impl Fn(&mut Warp, &mut Block<'_, '_>) -> Result<()> + Send + Sync + 'static,
    ) -> Effect {
        Effect::collective(self.symbols.constant(u64::MAX), move |warp, block, lanes| {
            check_all_lanes(lanes)?;
            action(warp, block)
        })
    }
}

/// The value of an operand that must be a literal.
pub fn immediate(operand: &Operand) -> Result<u64> {
    let value = if let Operand::Word(word) = operand { parse_literal(word) } else { None };
    value.context("expected a number")
}

// These are index loops because the compiler inlines `array::map` and `array::from_fn` too late to vectorise them.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn map_all_lanes<const N: usize>(
    registers: &mut [LaneValues],
    destination: Register,
    sources: [Register; N],
    lanes: LaneMask,
    function: &impl Fn([u64; N]) -> u64,
) {
    let mut inputs = [&registers[destination]; N];
    for index in 0..N {
        inputs[index] = &registers[sources[index]];
    }
    let mut results = [0; WARP_SIZE];
    for lane in 0..WARP_SIZE {
        let mut arguments = [0; N];
        for index in 0..N {
            arguments[index] = inputs[index][lane];
        }
        results[lane] = function(arguments);
    }
    if lanes == ALL_LANES {
        registers[destination] = results;
    } else {
        write_lanes(&mut registers[destination], &results, lanes);
    }
}
