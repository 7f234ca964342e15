//! Arithmetic on f32 and f64. The approximate instructions are computed accurately.

use anyhow::{Result, bail};

use super::{Effect, Parts};
use crate::minifloat::{self, Rounding};

pub fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}

fn single<const N: usize>(
    parts: &mut Parts<'_, '_>,
    function: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
) -> Result<Effect> {
    let read = |bits: u64| f32::from_bits(bits as u32);
    // A GPU has one NaN.
    let write = |value: f32| u64::from(if value.is_nan() { 0x7fff_ffff } else { value.to_bits() });
    if parts.flag("ftz") {
        return parts.map(move |sources| write(flush(function(sources.map(|bits| flush(read(bits)))))));
    }
    parts.map(move |sources| write(function(sources.map(read))))
}

fn double<const N: usize>(
    parts: &mut Parts<'_, '_>,
    function: impl Fn([f64; N]) -> f64 + Send + Sync + 'static,
) -> Result<Effect> {
    parts.map(move |sources| function(sources.map(f64::from_bits)).to_bits())
}

/// The same expression at either width.
macro_rules! either {
    ($parts:expr, $wide:expr, $function:expr) => {
        if $wide { double($parts, $function) } else { single($parts, $function) }
    };
}

pub fn compile(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let wide = parts.kind()?.bits == 64;
    let nearest = parts.flag("rn");
    let name = parts.name;
    match name {
        "add" => either!(parts, wide, |[a, b]| a + b),
        "sub" => either!(parts, wide, |[a, b]| a - b),
        "mul" => either!(parts, wide, |[a, b]| a * b),
        "fma" if nearest => either!(parts, wide, |[a, b, c]| a.mul_add(b, c)),
        "fma" if !wide && parts.flag("rm") => single(parts, |[a, b, c]| fma_downward(a, b, c)),
        "neg" => either!(parts, wide, |[a]| -a),
        "abs" => either!(parts, wide, |[a]| a.abs()),
        "copysign" => either!(parts, wide, |[sign, magnitude]| magnitude.copysign(sign)),
        "min" => either!(parts, wide, |[a, b]| if a == b && b.is_sign_negative() { b } else { a.min(b) }),
        "max" => either!(parts, wide, |[a, b]| if a == b && a.is_sign_negative() { b } else { a.max(b) }),
        "div" if nearest || parts.one_of(&["full", "approx"]).is_some() => either!(parts, wide, |[a, b]| a / b),
        "rcp" if nearest || parts.flag("approx") => either!(parts, wide, |[a]| a.recip()),
        "sqrt" if nearest || parts.flag("approx") => either!(parts, wide, |[a]| a.sqrt()),
        _ if !wide && parts.flag("approx") => {
            let function: fn(f64) -> f64 = match name {
                "rsqrt" => |a| a.sqrt().recip(),
                "ex2" => f64::exp2,
                "lg2" => f64::log2,
                "sin" => f64::sin,
                "cos" => f64::cos,
                "tanh" => f64::tanh,
                _ => bail!("unknown instruction"),
            };
            single(parts, move |[a]| function(a.into()) as f32)
        }
        _ => bail!("unknown instruction"),
    }
}

fn fma_downward(a: f32, b: f32, c: f32) -> f32 {
    // The product is exact in f64, and what the sum loses tells on which side of it the truth lies.
    let product = f64::from(a) * f64::from(b);
    let addend = f64::from(c);
    let sum = product + addend;
    let lost = (product - (sum - (sum - product))) + (addend - (sum - product));
    f32::from_bits(minifloat::F32.encode(if lost < 0.0 { sum.next_down() } else { sum }, Rounding::Down, false) as u32)
}
