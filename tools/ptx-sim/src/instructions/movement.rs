//! Moves, selections and comparisons: `mov`, `selp`, `prmt` and `setp`.

use anyhow::{Context, Result, bail, ensure};

use super::decoder::Decoder;
use super::effect::Effect;
use super::float::F32Mode;
use super::scalar_type::{ScalarType, TypeClass, low_bits_mask};
use crate::registers::{WARP_SIZE, write_lanes};
use crate::syntax::Operand;

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let value_type = decoder.require_type()?;
    match decoder.mnemonic {
        "mov" => compile_move(decoder, value_type),
        "selp" => decoder.map_vectorized(|[a, b, predicate]| if predicate & 1 == 1 { a } else { b }),
        "prmt" => decoder.map_vectorized(
            #[inline(always)]
            |[low, high, selectors]| permute_bytes(high << 32 | low & 0xffff_ffff, selectors),
        ),
        _ => compile_comparison(decoder, value_type),
    }
}

/// Each nibble of `selectors` picks one of eight `bytes`. Its top bit asks for that byte's sign in all eight bits.
#[inline(always)]
fn permute_bytes(bytes: u64, selectors: u64) -> u64 {
    let mut result = 0;
    for index in 0..4 {
        let selector = selectors >> (4 * index);
        let byte = bytes >> (8 * (selector & 7)) & 0xff;
        let sign = if byte >= 0x80 { 0xff } else { 0 };
        result |= (if selector & 8 == 0 { byte } else { sign }) << (8 * index);
    }
    result
}

/// Either side of a move may be a list, which packs or unpacks. Its first item holds the low bits.
fn compile_move(decoder: &mut Decoder<'_, '_>, value_type: ScalarType) -> Result<Effect> {
    let [destination, source] = decoder.operands()?;
    if matches!(source, Operand::Word(name) if name == "%globaltimer_hi") {
        let destination = decoder.symbols.register(destination)?;
        return Ok(Effect::per_lane(move |warp, block, lane| {
            let nanoseconds = block.grid.stalled_seconds * 1_000_000_000;
            warp.registers[destination][lane] = nanoseconds >> 32;
            Ok(())
        }));
    }

    let destinations = decoder.symbols.register_list(destination)?;
    let sources = decoder.symbols.register_list(source)?;
    ensure!(!destinations.is_empty() && !sources.is_empty(), "a list is empty");
    if destinations.len() == 1 && sources.len() == 1 {
        return decoder.map_vectorized(|[a]| a);
    }

    let destination_bits = value_type.bits / destinations.len() as u32;
    let source_bits = value_type.bits / sources.len() as u32;
    let source_mask = low_bits_mask(source_bits.into());
    Ok(Effect::independent(move |warp, _, lanes| {
        let mut packed = [0u64; WARP_SIZE];
        for &source in sources.iter().rev() {
            for (value, piece) in packed.iter_mut().zip(&warp.registers[source]) {
                *value = value.unbounded_shl(source_bits) | piece & source_mask;
            }
        }
        for &destination in &destinations {
            write_lanes(&mut warp.registers[destination], &packed, lanes);
            for value in &mut packed {
                *value = value.unbounded_shr(destination_bits);
            }
        }
        Ok(())
    }))
}

/// A comparison operator, as its result for each way in which two values can relate.
#[derive(Clone, Copy)]
struct Comparison {
    if_less: bool,
    if_equal: bool,
    if_greater: bool,
    /// If either value is NaN.
    if_unordered: bool,
}

impl Comparison {
    fn parse(name: &str) -> Option<Self> {
        // A trailing `u` makes an operator true for NaN too.
        let has_unordered_suffix = name.len() == 3 && name.ends_with('u');
        let operator = if has_unordered_suffix { &name[..2] } else { name };
        let comparison = Self {
            if_less: matches!(operator, "lt" | "lo" | "le" | "ls" | "ne" | "num"),
            if_equal: matches!(operator, "eq" | "le" | "ls" | "ge" | "hs" | "num"),
            if_greater: matches!(operator, "gt" | "hi" | "ge" | "hs" | "ne" | "num"),
            if_unordered: has_unordered_suffix || operator == "nan",
        };
        let is_known = comparison.if_less || comparison.if_equal || comparison.if_greater || operator == "nan";
        is_known.then_some(comparison)
    }

    /// It has no branches, so that it can be vectorised.
    #[inline(always)]
    fn evaluate<T: PartialOrd>(self, a: T, b: T) -> u64 {
        let is_less = a < b;
        let is_equal = a == b;
        let is_greater = a > b;
        let is_unordered = !(is_less | is_equal | is_greater);
        u64::from(
            is_less & self.if_less
                | is_equal & self.if_equal
                | is_greater & self.if_greater
                | is_unordered & self.if_unordered,
        )
    }
}

fn compile_comparison(decoder: &mut Decoder<'_, '_>, value_type: ScalarType) -> Result<Effect> {
    let comparison =
        decoder.take_parsed(Comparison::parse).context("unknown instruction: it has no known comparison")?;
    match (value_type.class, value_type.bits) {
        (TypeClass::Float, 32) => {
            let mode = F32Mode::take(decoder);
            decoder.map_vectorized(
                #[inline(always)]
                move |[a, b]| comparison.evaluate(mode.read(a), mode.read(b)),
            )
        }
        (TypeClass::Float, 64) => {
            decoder.map_scalar(move |[a, b]| comparison.evaluate(f64::from_bits(a), f64::from_bits(b)))
        }
        (TypeClass::Float, _) => bail!("unknown instruction"),
        _ => decoder.map_vectorized(
            #[inline(always)]
            move |[a, b]| comparison.evaluate(value_type.order_key(a), value_type.order_key(b)),
        ),
    }
}
