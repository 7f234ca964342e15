//! `cvt`.

use anyhow::{Context, Result, bail, ensure};

use super::{Effect, Parts, Type};
use crate::minifloat::{BF16, E4M3, E5M2, F16, F32, Format, Rounding};

#[derive(Clone, Copy, PartialEq)]
enum Number {
    Integer(Type),
    Float(Format),
    /// Two values in one register.
    Pair(Format),
    Double,
}

impl Number {
    fn parse(name: &str) -> Option<Self> {
        let formats = [("f32", F32), ("f16", F16), ("bf16", BF16), ("e4m3", E4M3), ("e5m2", E5M2)];
        match formats.into_iter().find(|format| format.0 == name.trim_end_matches("x2")) {
            Some((_, format)) => Some(if name.ends_with("x2") { Self::Pair(format) } else { Self::Float(format) }),
            None if name == "f64" => Some(Self::Double),
            None => Type::parse(name).map(Self::Integer),
        }
    }

    fn read(self, bits: u64) -> f64 {
        match self {
            Self::Integer(kind) => kind.value(bits) as f64,
            Self::Float(format) | Self::Pair(format) => format.decode(bits),
            Self::Double => f64::from_bits(bits),
        }
    }
}

fn rounding(name: &str) -> Option<Rounding> {
    [("rn", Rounding::Nearest), ("rz", Rounding::Zero), ("rm", Rounding::Down), ("rp", Rounding::Up)]
        .into_iter()
        .find(|each| each.0 == name)
        .map(|each| each.1)
}

pub fn compile(parts: &mut Parts<'_, '_>) -> Result<Effect> {
    let (to, from) = parts
        .find(Number::parse)
        .zip(parts.find(Number::parse))
        .context("unknown instruction: it lacks two known types")?;
    if [to, from].iter().any(|number| matches!(number, Number::Pair(format) if format.bits() == 8)) {
        parts.needs(89)?;
    }
    if let (Number::Integer(to), Number::Integer(from)) = (to, from) {
        return parts.map(move |[a]| to.extend(from.extend(a)));
    }
    let whole = parts.find(|name| rounding(name.strip_suffix('i')?));
    let mode = parts.find(rounding).unwrap_or(Rounding::Nearest);
    let finite = parts.flag("satfinite");
    let unit = parts.flag("sat");
    let read = move |bits| whole.map_or(from.read(bits), |whole| whole.to_integer(from.read(bits)));
    let clamp = move |value: f64| if unit { if value > 0.0 { value.min(1.0) } else { 0.0 } } else { value };
    match (to, from) {
        (Number::Pair(to), Number::Pair(from)) => {
            let one = move |bits| to.encode(from.decode(bits), mode, finite);
            parts.map(move |[a]| one(a >> from.bits()) << to.bits() | one(a))
        }
        (Number::Pair(to), Number::Float(F32)) => {
            let one = move |bits| to.encode(read(bits), mode, finite);
            parts.map(move |[high, low]| one(high) << to.bits() | one(low))
        }
        (Number::Pair(_), _) | (_, Number::Pair(_)) => bail!("unknown instruction"),
        (Number::Float(to), _) => parts.map(move |[a]| to.encode(clamp(read(a)), mode, finite)),
        (Number::Double, _) => parts.map(move |[a]| clamp(read(a)).to_bits()),
        (Number::Integer(to), _) => {
            ensure!(whole.is_some(), "unknown instruction: it has no rounding");
            let least = if to.kind == b's' { -(1i128 << (to.bits - 1)) } else { 0 };
            parts.map(move |[a]| (read(a) as i128).clamp(least, least + (1 << to.bits) - 1) as u64)
        }
    }
}
