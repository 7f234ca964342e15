//! Integer and logical instructions.

use anyhow::{Result, bail, ensure};

use super::{Effect, Parts, Type};

fn ones(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

pub fn compile(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let kind = parts.kind()?;
    let bits = u64::from(kind.bits);
    ensure!(kind.kind != b'f', "unknown instruction");
    match parts.name {
        "add" => parts.map(|[a, b]| a.wrapping_add(b)),
        "sub" => parts.map(|[a, b]| a.wrapping_sub(b)),
        "neg" => parts.map(|[a]| a.wrapping_neg()),
        "abs" => parts.map(move |[a]| kind.value(a).unsigned_abs() as u64),
        "mul" | "mad" => multiply(parts, kind),
        // Division by zero gives an unspecified value, not a fault.
        "div" => parts.map(move |[a, b]| kind.value(a).checked_div(kind.value(b)).unwrap_or(-1) as u64),
        "rem" => parts.map(move |[a, b]| kind.value(a).checked_rem(kind.value(b)).unwrap_or(-1) as u64),
        "min" => parts.map(move |[a, b]| kind.value(a).min(kind.value(b)) as u64),
        "max" => parts.map(move |[a, b]| kind.value(a).max(kind.value(b)) as u64),
        "and" => parts.map(|[a, b]| a & b),
        "or" => parts.map(|[a, b]| a | b),
        "xor" => parts.map(|[a, b]| a ^ b),
        "not" => parts.map(|[a]| !a),
        "shl" => parts.map(|[a, by]| a.checked_shl(by as u32).unwrap_or(0)),
        "shr" => parts.map(move |[a, by]| (kind.value(a) >> (by as u32).min(64)) as u64),
        "popc" => parts.map(move |[a]| kind.extend(a).count_ones().into()),
        "clz" => parts.map(move |[a]| u64::from(kind.extend(a).leading_zeros()) + bits - 64),
        "brev" => parts.map(move |[a]| a.reverse_bits() >> (64 - bits)),
        "bfe" => parts.map(move |[a, start, length]| {
            let field = (kind.value(a) >> (start & 0xff).min(64)) as u64;
            let length = length & 0xff;
            let negative = kind.kind == b's' && length > 0 && field >> (length - 1).min(63) & 1 == 1;
            if negative { field | !ones(length) } else { field & ones(length) }
        }),
        "bfi" => parts.map(|[field, base, start, length]| {
            let place = |value: u64| value.checked_shl(start as u32 & 0xff).unwrap_or(0);
            base & !place(ones(length & 0xff)) | place(field & ones(length & 0xff))
        }),
        "shf" => {
            let left = parts.require(&["l", "r"])? == "l";
            let clamps = parts.require(&["clamp", "wrap"])? == "clamp";
            parts.map(move |[low, high, by]| {
                let both = high << 32 | low & ones(32);
                let by = if clamps { (by as u32).min(32) } else { by as u32 & 31 };
                if left { both << by >> 32 } else { both >> by }
            })
        }
        "lop3" => parts.map(|[a, b, c, table]| {
            let pick = |value: u64, row: u64| if row == 0 { !value } else { value };
            (0..8)
                .filter(|row| table >> row & 1 == 1)
                .fold(0, |all, row| all | pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1))
        }),
        _ => bail!("unknown instruction"),
    }
}

fn multiply(parts: &mut Parts<'_, '_>, kind: Type) -> Result<Effect> {
    let shift = if parts.require(&["lo", "hi", "wide"])? == "hi" { kind.bits } else { 0 };
    let product = move |a, b| match shift {
        0 => kind.extend(a).wrapping_mul(kind.extend(b)),
        _ => (kind.value(a).wrapping_mul(kind.value(b)) >> shift) as u64,
    };
    if parts.name == "mul" {
        parts.map(move |[a, b]| product(a, b))
    } else {
        parts.map(move |[a, b, c]| product(a, b).wrapping_add(c))
    }
}
