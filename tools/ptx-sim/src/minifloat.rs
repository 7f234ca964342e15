//! Conversions to and from floating-point formats of at most 32 bits, written from their definitions.

/// PTX's `.rn`, `.rz`, `.rm` and `.rp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    #[inline(always)]
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::TowardZero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

/// A value's *code* in a format is its bits: the sign, the biased exponent and the mantissa.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// The width of a code.
    pub bits: u32,
    pub mantissa_bits: u32,
    /// The exponent of the smallest normal number, which the subnormal ones share.
    pub min_exponent: i32,
    /// The code of the canonical NaN. It has all bits but the sign, so it also masks a code's magnitude.
    pub nan: u32,
    /// The code of infinity, or that of NaN in a format without infinity.
    pub first_non_finite: u32,
}

pub const F32: Format = Format::ieee(8, 23);
pub const BF16: Format = Format::ieee(8, 7);
pub const F16: Format = Format::ieee(5, 10);
pub const E5M2: Format = Format::ieee(5, 2);
/// It has no infinity, and one NaN of each sign.
pub const E4M3: Format = Format { first_non_finite: 0x7f, ..Format::ieee(4, 3) };
/// All its codes are finite, so `nan` only masks the magnitude. It is never encoded.
pub const E2M1: Format = Format { first_non_finite: 8, ..Format::ieee(2, 1) };

#[inline(always)]
pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits((exponent.wrapping_add(1023) as u64) << 52)
}

// Nothing in `decode` or `encode` overflows. They use wrapping arithmetic so that loops over lanes can be vectorised.
impl Format {
    const fn ieee(exponent_bits: u32, mantissa_bits: u32) -> Self {
        Self {
            bits: 1 + exponent_bits + mantissa_bits,
            mantissa_bits,
            min_exponent: 2 - (1 << (exponent_bits - 1)),
            nan: (1 << (exponent_bits + mantissa_bits)) - 1,
            first_non_finite: ((1 << exponent_bits) - 1) << mantissa_bits,
        }
    }

    /// The format that a PTX type such as `bf16` names.
    pub fn parse(name: &str) -> Option<Self> {
        match name {
            "f32" => Some(F32),
            "f16" => Some(F16),
            "bf16" => Some(BF16),
            "e4m3" => Some(E4M3),
            "e5m2" => Some(E5M2),
            _ => None,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    /// The codes in a little-endian array.
    pub fn codes_in(self, bytes: &[u8]) -> impl Iterator<Item = u32> {
        bytes.chunks_exact(self.bytes()).map(|code| code.iter().rfold(0, |high, &byte| high << 8 | u32::from(byte)))
    }

    /// Like [`Self::codes_in`], but also for codes of four bits, of which a byte has the first in its low half.
    pub fn unpack(self, bytes: &[u8]) -> Vec<u32> {
        match self.bits {
            4 => bytes.iter().flat_map(|byte| [byte & 0xf, byte >> 4]).map(u32::from).collect(),
            _ => self.codes_in(bytes).collect(),
        }
    }

    #[inline(always)]
    pub fn is_negative(self, code: u32) -> bool {
        code & self.nan.wrapping_add(1) != 0
    }

    /// Bits above the format's are ignored.
    #[inline(always)]
    pub fn decode(self, code: u64) -> f64 {
        let unsigned = code as u32 & self.nan;
        let exponent_above_min = unsigned.wrapping_shr(self.mantissa_bits).saturating_sub(1);
        let significand = unsigned.wrapping_sub(exponent_above_min.wrapping_shl(self.mantissa_bits));
        let exponent = self.min_exponent.wrapping_add_unsigned(exponent_above_min);
        let magnitude = if unsigned < self.first_non_finite {
            f64::from(significand) * power_of_two(exponent.wrapping_sub_unsigned(self.mantissa_bits))
        } else if unsigned == self.first_non_finite && unsigned != self.nan {
            f64::INFINITY
        } else {
            f64::NAN
        };
        f64::from_bits(magnitude.to_bits() | u64::from(self.is_negative(code as u32)) << 63)
    }

    /// A value that is too large becomes infinity or NaN, unless `rounding` is toward zero for its sign.
    #[inline(always)]
    pub fn encode(self, value: f64, rounding: Rounding) -> u64 {
        self.encode_with(value, rounding, Overflow::ToNonFinite)
    }

    #[inline(always)]
    pub fn encode_with(self, value: f64, rounding: Rounding, overflow: Overflow) -> u64 {
        // Beyond every format's range, but low enough that nothing below overflows.
        const MAX_EXPONENT: i32 = 200;
        const MAX_SIGNIFICAND: f64 = 1e12;
        // Adding this to a small whole number leaves that in the low bits of the sum. Unlike `as`, it is vectorised.
        const TWO_TO_52: f64 = (1u64 << 52) as f64;

        let exact_exponent = ((value.to_bits() >> 52 & 0x7ff) as i32).wrapping_sub(1023);
        let exponent = exact_exponent.min(MAX_EXPONENT).max(self.min_exponent);
        let scaled = value * power_of_two((self.mantissa_bits as i32).wrapping_sub(exponent));
        let rounded = rounding.to_integer(scaled).abs().min(MAX_SIGNIFICAND);
        let significand = (rounded + TWO_TO_52).to_bits() ^ TWO_TO_52.to_bits();
        // The significand's leading bit, or a carry out of it, adds to the exponent field.
        let exponent_field = (exponent.wrapping_sub(self.min_exponent) as u64).wrapping_shl(self.mantissa_bits);
        let unsigned = exponent_field.wrapping_add(significand);

        let rounding_toward_zero = if value > 0.0 { Rounding::Down } else { Rounding::Up };
        let rounds_toward_zero = rounding == Rounding::TowardZero || rounding == rounding_toward_zero;
        let stays_finite = overflow == Overflow::Saturate || (rounds_toward_zero && value.is_finite());
        let max_unsigned = u64::from(self.first_non_finite).wrapping_sub(stays_finite.into());
        let sign = if value.is_sign_negative() { u64::from(self.nan) + 1 } else { 0 };
        if value.is_nan() { self.nan.into() } else { unsigned.min(max_unsigned) | sign }
    }
}

/// What becomes of a value that is too large for a format.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overflow {
    ToNonFinite,
    /// PTX's `.satfinite`.
    Saturate,
}
