//! Integer and logical instructions.
//!
//! Whoever reads a register ignores the bits above their type's, so most of these compute on all 64.

use anyhow::{Result, bail, ensure};

use super::decoder::Decoder;
use super::effect::Effect;
use super::scalar_type::{ScalarType, TypeClass, low_bits_mask};

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let int = decoder.require_type()?;
    ensure!(int.class != TypeClass::Float, "unknown instruction");
    let unused_bits = 64 - int.bits;
    match decoder.mnemonic {
        "add" => decoder.map_vectorized(|[a, b]| a.wrapping_add(b)),
        "sub" => decoder.map_vectorized(|[a, b]| a.wrapping_sub(b)),
        "neg" => decoder.map_scalar(|[a]| a.wrapping_neg()),
        "abs" => decoder.map_scalar(move |[a]| int.to_integer(a).unsigned_abs() as u64),
        "mul" | "mad" => compile_multiply(decoder, int),
        // Division by zero gives an unspecified value, not a fault.
        "div" => {
            decoder.map_scalar(move |[a, b]| int.to_integer(a).checked_div(int.to_integer(b)).unwrap_or(-1) as u64)
        }
        "rem" => {
            decoder.map_scalar(move |[a, b]| int.to_integer(a).checked_rem(int.to_integer(b)).unwrap_or(-1) as u64)
        }
        "min" | "max" => {
            let is_min = decoder.mnemonic == "min";
            decoder.map_vectorized(move |[a, b]| {
                let is_a_less = int.order_key(a) < int.order_key(b);
                int.extend(if is_a_less == is_min { a } else { b })
            })
        }
        "and" => decoder.map_vectorized(|[a, b]| a & b),
        "or" => decoder.map_vectorized(|[a, b]| a | b),
        "xor" => decoder.map_vectorized(|[a, b]| a ^ b),
        "not" => decoder.map_vectorized(|[a]| !a),
        "shl" => decoder.map_vectorized(|[a, amount]| a.unbounded_shl(amount as u32)),
        "shr" if int.class == TypeClass::Signed => {
            decoder.map_vectorized(move |[a, amount]| (int.extend(a) as i64).unbounded_shr(amount as u32) as u64)
        }
        "shr" => decoder.map_vectorized(move |[a, amount]| int.extend(a).unbounded_shr(amount as u32)),
        "shf" => compile_funnel_shift(decoder),
        "popc" => decoder.map_scalar(move |[a]| int.extend(a).count_ones().into()),
        "clz" => decoder.map_scalar(move |[a]| (int.extend(a).leading_zeros() - unused_bits).into()),
        "brev" => decoder.map_scalar(move |[a]| a.reverse_bits() >> unused_bits),
        "bfe" => decoder.map_scalar(move |[a, start, length]| extract_bit_field(int, a, start & 0xff, length & 0xff)),
        "bfi" => decoder.map_scalar(|[field, base, start, length]| {
            let start = start as u32 & 0xff;
            let mask = low_bits_mask(length & 0xff).unbounded_shl(start);
            base & !mask | field.unbounded_shl(start) & mask
        }),
        "lop3" => decoder.map_scalar(|[a, b, c, table]| apply_truth_table(a, b, c, table)),
        _ => bail!("unknown instruction"),
    }
}

/// `mul` and `mad`. The low half of a product and the wide one differ only in how many bits their reader takes.
fn compile_multiply(decoder: &mut Decoder<'_, '_>, int: ScalarType) -> Result<Effect> {
    let wants_high_half = decoder.require_one_of(&["lo", "hi", "wide"])? == "hi";
    let product = move |a, b| int.extend(a).wrapping_mul(int.extend(b));
    let high_half = move |a, b| (int.to_integer(a).wrapping_mul(int.to_integer(b)) >> int.bits) as u64;
    match decoder.mnemonic {
        "mul" if wants_high_half => decoder.map_scalar(move |[a, b]| high_half(a, b)),
        "mul" => decoder.map_vectorized(move |[a, b]| product(a, b)),
        _ if wants_high_half => decoder.map_scalar(move |[a, b, c]| high_half(a, b).wrapping_add(c)),
        _ => decoder.map_vectorized(move |[a, b, c]| product(a, b).wrapping_add(c)),
    }
}

fn compile_funnel_shift(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let is_left = decoder.require_one_of(&["l", "r"])? == "l";
    let should_clamp = decoder.require_one_of(&["clamp", "wrap"])? == "clamp";
    decoder.map_scalar(move |[low, high, amount]| {
        let joined = high << 32 | low & 0xffff_ffff;
        let amount = if should_clamp { (amount as u32).min(32) } else { amount as u32 & 31 };
        if is_left { joined << amount >> 32 } else { joined >> amount }
    })
}

/// `bfe`, which extends the field by its top bit if the type is signed.
fn extract_bit_field(int: ScalarType, value: u64, start: u64, length: u64) -> u64 {
    let field = (int.to_integer(value) >> start.min(64)) as u64;
    let is_negative = int.class == TypeClass::Signed && length > 0 && field >> (length - 1).min(63) & 1 == 1;
    if is_negative { field | !low_bits_mask(length) } else { field & low_bits_mask(length) }
}

/// `lop3`: each bit of the result is bit `4a + 2b + c` of `table`.
fn apply_truth_table(a: u64, b: u64, c: u64, table: u64) -> u64 {
    let bits_equal_to = |value: u64, wanted: u64| if wanted == 0 { !value } else { value };
    let mut result = 0;
    for row in 0..8 {
        if table >> row & 1 == 1 {
            result |= bits_equal_to(a, row & 4) & bits_equal_to(b, row & 2) & bits_equal_to(c, row & 1);
        }
    }
    result
}
