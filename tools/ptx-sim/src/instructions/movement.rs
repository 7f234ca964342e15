//! Moves, selections and comparisons.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use anyhow::{Context, Result, ensure};

use super::float::flush;
use super::{Effect, Parts, Type};
use crate::syntax::Operand;
use crate::warp::each;

pub fn compile(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let kind = parts.kind()?;
    match parts.name {
        "mov" => repack(parts, kind),
        "selp" => parts.map(|[a, b, first]| if first & 1 == 1 { a } else { b }),
        "prmt" => parts.map(|[low, high, choices]| {
            let bytes = (high << 32 | low & 0xffff_ffff).to_le_bytes();
            let pick = |index: usize| match (bytes[(choices >> (4 * index)) as usize & 7], choices >> (4 * index) & 8) {
                (byte, 0) => byte,
                (byte, _) => (byte as i8 >> 7) as u8,
            };
            u32::from_le_bytes(std::array::from_fn(pick)).into()
        }),
        _ => compare(parts, kind),
    }
}

/// Either side of a move may be a list, whose first item holds the low bits.
fn repack(parts: &mut Parts<'_, '_>, kind: Type) -> Result<Effect> {
    let [to, from] = parts.operands()?;
    if matches!(from, Operand::Word(name) if name == "%globaltimer_hi") {
        let to = parts.names.register(to)?;
        return Ok(Effect::Each(Box::new(move |warp, block, lanes| {
            each(lanes).for_each(|lane| warp.registers[to][lane] = (block.idle_seconds * 1_000_000_000) >> 32);
            Ok(())
        })));
    }
    let to = parts.names.list(to)?;
    let from = parts.names.list(from)?;
    ensure!(!to.is_empty() && !from.is_empty(), "a list is empty");
    if to.len() + from.len() == 2 {
        return parts.map(|[a]| a);
    }
    let to_bits = kind.bits / to.len() as u32;
    let piece = Type { kind: b'b', bits: kind.bits / from.len() as u32 };
    Ok(Effect::Each(Box::new(move |warp, _, lanes| {
        for lane in each(lanes) {
            let whole = (0..).zip(&from).fold(0, |whole, (index, &from)| {
                whole | piece.extend(warp.registers[from][lane]) << (index * piece.bits)
            });
            (0..).zip(&to).for_each(|(index, &to)| warp.registers[to][lane] = whole >> (index * to_bits));
        }
        Ok(())
    })))
}

/// The orders for which a comparison holds, and whether it does for NaN.
fn relation(name: &str) -> Option<(&'static [Ordering], bool)> {
    let unordered = name.len() == 3 && name.ends_with('u');
    let orders: &[Ordering] = match if unordered { &name[..2] } else { name } {
        "eq" => &[Equal],
        "ne" => &[Less, Greater],
        "lt" | "lo" => &[Less],
        "le" | "ls" => &[Less, Equal],
        "gt" | "hi" => &[Greater],
        "ge" | "hs" => &[Greater, Equal],
        "num" => &[Less, Equal, Greater],
        "nan" => return Some((&[], true)),
        _ => return None,
    };
    Some((orders, unordered))
}

fn compare(parts: &mut Parts<'_, '_>, kind: Type) -> Result<Effect> {
    let (orders, for_nan) = parts.find(relation).context("unknown instruction: it has no known comparison")?;
    let table = [Less, Equal, Greater].map(|order| u64::from(orders.contains(&order)));
    let holds = move |order: Option<Ordering>| order.map_or(for_nan.into(), |order| table[(order as i8 + 1) as usize]);
    let single = |bits: u64| f32::from_bits(bits as u32);
    match (kind.kind, kind.bits) {
        (b'f', 32) if parts.flag("ftz") => {
            parts.map(move |[a, b]| holds(flush(single(a)).partial_cmp(&flush(single(b)))))
        }
        (b'f', 32) => parts.map(move |[a, b]| holds(single(a).partial_cmp(&single(b)))),
        (b'f', 64) => parts.map(move |[a, b]| holds(f64::from_bits(a).partial_cmp(&f64::from_bits(b)))),
        (b'f', _) => anyhow::bail!("unknown instruction"),
        _ => parts.map(move |[a, b]| holds(Some(kind.value(a).cmp(&kind.value(b))))),
    }
}
