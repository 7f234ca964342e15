//! `cvt`. All but conversions between integers go through f64, which holds every narrower float exactly.

use anyhow::{Context, Result, bail, ensure};

use super::decoder::Decoder;
use super::effect::Effect;
use super::scalar_type::{ScalarType, TypeClass};
use crate::minifloat::{F32, Format, Overflow, Rounding};

/// The type of a source or a destination.
#[derive(Clone, Copy, PartialEq)]
enum CvtType {
    Integer(ScalarType),
    Float(Format),
    /// Two values in one register, such as `f16x2`.
    Packed(Format),
    F64,
}

impl CvtType {
    fn parse(name: &str) -> Option<Self> {
        if name == "f64" {
            return Some(Self::F64);
        }
        if let Some(element) = name.strip_suffix("x2") {
            return Format::parse(element).map(Self::Packed);
        }
        Format::parse(name).map(Self::Float).or_else(|| ScalarType::parse(name).map(Self::Integer))
    }

    fn is_fp8(self) -> bool {
        matches!(self, Self::Packed(format) if format.bits == 8)
    }

    fn read(self, register: u64) -> f64 {
        match self {
            Self::Integer(int) if int.class == TypeClass::Signed => int.extend(register) as i64 as f64,
            Self::Integer(int) => int.extend(register) as f64,
            Self::Float(format) | Self::Packed(format) => format.decode(register),
            Self::F64 => f64::from_bits(register),
        }
    }
}

fn parse_rounding(modifier: &str) -> Option<Rounding> {
    match modifier {
        "rn" => Some(Rounding::NearestEven),
        "rz" => Some(Rounding::TowardZero),
        "rm" => Some(Rounding::Down),
        "rp" => Some(Rounding::Up),
        _ => None,
    }
}

pub fn compile(decoder: &mut Decoder<'_, '_>) -> Result<Effect> {
    const LACKS_TYPES: &str = "unknown instruction: it lacks two known types";
    let destination = decoder.take_parsed(CvtType::parse).context(LACKS_TYPES)?;
    let source = decoder.take_parsed(CvtType::parse).context(LACKS_TYPES)?;
    if destination.is_fp8() || source.is_fp8() {
        decoder.require_target(89)?;
    }
    if let (CvtType::Integer(destination), CvtType::Integer(source)) = (destination, source) {
        return decoder.map_vectorized(move |[a]| destination.extend(source.extend(a)));
    }

    // `.rni` and its like round the source to a whole number, and `.sat` clamps it to [0, 1].
    let integer_rounding = decoder.take_parsed(|modifier| parse_rounding(modifier.strip_suffix('i')?));
    let rounding = decoder.take_parsed(parse_rounding).unwrap_or(Rounding::NearestEven);
    let overflow = if decoder.take("satfinite") { Overflow::Saturate } else { Overflow::ToNonFinite };
    let should_clamp = decoder.take("sat");
    let is_plain = integer_rounding.is_none() && !should_clamp;
    let read = move |register| {
        let value = source.read(register);
        integer_rounding.map_or(value, |rounding| rounding.to_integer(value))
    };
    let read_clamped = move |register| match read(register) {
        value if !should_clamp => value,
        value if value > 0.0 => value.min(1.0),
        _ => 0.0,
    };

    match (destination, source) {
        (CvtType::Packed(destination), CvtType::Packed(source)) => {
            let conversion = FloatConversion { destination, source, rounding, overflow };
            decoder.map_vectorized(
                #[inline(always)]
                move |[a]| conversion.apply_to_pair(a.wrapping_shr(source.bits), a),
            )
        }
        (CvtType::Packed(destination), CvtType::Float(F32)) if is_plain => {
            let conversion = FloatConversion { destination, source: F32, rounding, overflow };
            decoder.map_vectorized(
                #[inline(always)]
                move |[high, low]| conversion.apply_to_pair(high, low),
            )
        }
        (CvtType::Packed(_), _) | (_, CvtType::Packed(_)) => bail!("unknown instruction"),
        (CvtType::Float(destination), CvtType::Float(source)) if is_plain => {
            let conversion = FloatConversion { destination, source, rounding, overflow };
            decoder.map_vectorized(
                #[inline(always)]
                move |[a]| conversion.apply(a),
            )
        }
        (CvtType::Float(format), _) => {
            decoder.map_scalar(move |[a]| format.encode_with(read_clamped(a), rounding, overflow))
        }
        (CvtType::F64, _) => decoder.map_scalar(move |[a]| read_clamped(a).to_bits()),
        (CvtType::Integer(int), _) => {
            ensure!(integer_rounding.is_some(), "unknown instruction: it has no rounding");
            let min = if int.class == TypeClass::Signed { -(1i128 << (int.bits - 1)) } else { 0 };
            let max = min + (1 << int.bits) - 1;
            decoder.map_scalar(move |[a]| (read(a) as i128).clamp(min, max) as u64)
        }
    }
}

/// The common case, which changes only a float's format.
#[derive(Clone, Copy)]
struct FloatConversion {
    destination: Format,
    source: Format,
    rounding: Rounding,
    overflow: Overflow,
}

impl FloatConversion {
    #[inline(always)]
    fn apply(self, code: u64) -> u64 {
        self.destination.encode_with(self.source.decode(code), self.rounding, self.overflow)
    }

    #[inline(always)]
    fn apply_to_pair(self, high: u64, low: u64) -> u64 {
        self.apply(high).wrapping_shl(self.destination.bits) | self.apply(low)
    }
}
