//! Arithmetic on f16 and bf16, singly or in pairs.

use anyhow::{Context, Result, bail};

use super::decoder::Decoder;
use super::effect::Effect;
use crate::minifloat::{Format, Rounding};

pub const TYPES: [&str; 4] = ["f16", "bf16", "f16x2", "bf16x2"];

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let name = decoder.require_one_of(&TYPES)?;
    let format = Format::parse(name.trim_end_matches("x2")).context("unknown instruction")?;
    decoder.take("rn");
    // f64 has more than twice the bits of a product of halves, so rounding to it first is harmless.
    match decoder.mnemonic {
        "add" => map_halves(decoder, format, |[a, b]| a + b),
        "sub" => map_halves(decoder, format, |[a, b]| a - b),
        "mul" => map_halves(decoder, format, |[a, b]| a * b),
        "fma" => map_halves(decoder, format, |[a, b, c]| a * b + c),
        "neg" => map_halves(decoder, format, |[a]| -a),
        "abs" => map_halves(decoder, format, |[a]| a.abs()),
        "min" | "max" => {
            let is_min = decoder.mnemonic == "min";
            let keeps_nan = decoder.take("NaN");
            let compares_magnitudes = decoder.take("xorsign");
            if compares_magnitudes {
                decoder.require("abs")?;
                decoder.require_target(86)?;
            }
            map_halves(decoder, format, move |[a, b]| {
                if keeps_nan && (a.is_nan() || b.is_nan()) {
                    return f64::NAN;
                }
                if compares_magnitudes {
                    return extreme(a.abs(), b.abs(), is_min).copysign(1f64.copysign(a) * 1f64.copysign(b));
                }
                extreme(a, b, is_min)
            })
        }
        _ => bail!("unknown instruction"),
    }
}

/// A number wins over NaN, and -0 is less than +0.
fn extreme(a: f64, b: f64, is_min: bool) -> f64 {
    if a.is_nan() || (!b.is_nan() && a.total_cmp(&b).is_gt() == is_min) { b } else { a }
}

/// Applies `function` to both halves of the sources. Whoever reads a single half ignores the upper one.
fn map_halves<const N: usize>(
    decoder: &mut Decoder<'_, '_>,
    format: Format,
    function: impl Fn([f64; N]) -> f64 + Send + Sync + 'static,
) -> Result<Effect> {
    decoder.map_scalar(move |sources: [u64; N]| {
        let half = |shift: u32| {
            let result = function(sources.map(|source| format.decode(source >> shift)));
            format.encode(result, Rounding::NearestEven) << shift
        };
        half(0) | half(16)
    })
}
