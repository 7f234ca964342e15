//! Arithmetic on f32 and f64. The approximate instructions are computed accurately.

use anyhow::{Result, bail};

use super::decoder::Decoder;
use super::effect::Effect;
use crate::minifloat::{F32, Rounding};

/// How an instruction reads and writes f32 values.
#[derive(Clone, Copy)]
pub struct F32Mode {
    /// The bits that a subnormal number keeps: all, or only its sign under `.ftz`.
    subnormal_mask: u32,
}

impl F32Mode {
    pub fn take(decoder: &mut Decoder<'_, '_>) -> Self {
        Self { subnormal_mask: if decoder.take("ftz") { 1 << 31 } else { u32::MAX } }
    }

    #[inline(always)]
    fn flush(self, bits: u32) -> u32 {
        const EXPONENT_MASK: u32 = 0x7f80_0000;
        if bits & EXPONENT_MASK == 0 { bits & self.subnormal_mask } else { bits }
    }

    #[inline(always)]
    pub fn read(self, register: u64) -> f32 {
        f32::from_bits(self.flush(register as u32))
    }

    /// Applies `function` to the registers' values. A GPU returns only one NaN.
    #[inline(always)]
    fn apply<const N: usize>(self, function: &impl Fn([f32; N]) -> f32, registers: [u64; N]) -> u64 {
        let mut values = [0.0; N];
        for index in 0..N {
            values[index] = self.read(registers[index]);
        }
        let result = function(values);
        u64::from(if result.is_nan() { F32.nan } else { self.flush(result.to_bits()) })
    }
}

fn vectorized_f32<const N: usize>(
    decoder: &mut Decoder<'_, '_>,
    function: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
) -> Result<Effect> {
    let mode = F32Mode::take(decoder);
    decoder.map_vectorized(
        #[inline(always)]
        move |registers| mode.apply(&function, registers),
    )
}

/// The rare instructions share one loop for each number of sources, which calls them through a pointer.
fn scalar_f32<const N: usize>(decoder: &mut Decoder<'_, '_>, function: fn([f32; N]) -> f32) -> Result<Effect> {
    let mode = F32Mode::take(decoder);
    decoder.map_scalar(move |registers| mode.apply(&function, registers))
}

fn scalar_f64<const N: usize>(decoder: &mut Decoder<'_, '_>, function: fn([f64; N]) -> f64) -> Result<Effect> {
    decoder.map_scalar(move |registers| function(registers.map(f64::from_bits)).to_bits())
}

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    let is_f64 = decoder.require_type()?.bits == 64;
    let rounds_to_nearest = decoder.take("rn");
    // The same expression at the instruction's width.
    macro_rules! map {
        ($function:expr) => {
            if is_f64 { scalar_f64(decoder, $function) } else { vectorized_f32(decoder, $function) }
        };
    }

    let mnemonic = decoder.mnemonic;
    match mnemonic {
        "add" => map!(|[a, b]| a + b),
        "sub" => map!(|[a, b]| a - b),
        "mul" => map!(|[a, b]| a * b),
        "fma" if rounds_to_nearest => map!(|[a, b, c]| a.mul_add(b, c)),
        "fma" if !is_f64 && decoder.take("rm") => scalar_f32(decoder, |[a, b, c]| fma_rounding_down(a, b, c)),
        "neg" => map!(|[a]| -a),
        "abs" => map!(|[a]| a.abs()),
        "copysign" => map!(|[sign, magnitude]| magnitude.copysign(sign)),
        "max" if decoder.take("NaN") => {
            map!(|[a, b]| if b.is_nan() || b > a || (a == b && a.is_sign_negative()) { b } else { a })
        }
        // A number wins over NaN, and -0 is less than +0.
        "min" => map!(|[a, b]| if a.is_nan() || b < a || (a == b && b.is_sign_negative()) { b } else { a }),
        "max" => map!(|[a, b]| if a.is_nan() || b > a || (a == b && a.is_sign_negative()) { b } else { a }),
        "div" if rounds_to_nearest || decoder.take_one_of(&["full", "approx"]).is_some() => map!(|[a, b]| a / b),
        "rcp" if rounds_to_nearest || decoder.take("approx") => map!(|[a]| a.recip()),
        "sqrt" if rounds_to_nearest || decoder.take("approx") => map!(|[a]| a.sqrt()),
        _ if !is_f64 && decoder.take("approx") => match mnemonic {
            "rsqrt" => scalar_f32(decoder, |[a]| f64::from(a).sqrt().recip() as f32),
            "ex2" => scalar_f32(decoder, |[a]| f64::from(a).exp2() as f32),
            "lg2" => scalar_f32(decoder, |[a]| f64::from(a).log2() as f32),
            "sin" => scalar_f32(decoder, |[a]| f64::from(a).sin() as f32),
            "cos" => scalar_f32(decoder, |[a]| f64::from(a).cos() as f32),
            "tanh" => scalar_f32(decoder, |[a]| f64::from(a).tanh() as f32),
            _ => bail!("unknown instruction"),
        },
        _ => bail!("unknown instruction"),
    }
}

fn fma_rounding_down(a: f32, b: f32, c: f32) -> f32 {
    // The product is exact in f64. The sum's rounding error, found by Knuth's two-sum, tells whether it was rounded up.
    let product = f64::from(a) * f64::from(b);
    let addend = f64::from(c);
    let sum = product + addend;
    let error = (product - (sum - (sum - product))) + (addend - (sum - product));
    let lower_bound = if error < 0.0 { sum.next_down() } else { sum };
    f32::from_bits(F32.encode(lower_bound, Rounding::Down) as u32)
}
