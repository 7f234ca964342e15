//! Narrow floating-point formats, from their definitions.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent: u32,
    pub mantissa: u32,
}

pub const F32: Format = Format { exponent: 8, mantissa: 23 };
pub const BF16: Format = Format { exponent: 8, mantissa: 7 };
pub const F16: Format = Format { exponent: 5, mantissa: 10 };
pub const E5M2: Format = Format { exponent: 5, mantissa: 2 };
/// It has no infinity, and one NaN of each sign.
pub const E4M3: Format = Format { exponent: 4, mantissa: 3 };

#[inline(always)]
pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits((exponent.wrapping_add(1023) as u64) << 52)
}

impl Format {
    pub fn bits(self) -> u32 {
        1 + self.exponent + self.mantissa
    }

    pub fn smallest_exponent(self) -> i32 {
        2 - (1 << (self.exponent - 1))
    }

    pub fn nan(self) -> u64 {
        (1 << (self.bits() - 1)) - 1
    }

    pub fn first_not_finite(self) -> u64 {
        if self == E4M3 { self.nan() } else { ((1 << self.exponent) - 1) << self.mantissa }
    }

    /// Bits above the format's are ignored.
    #[inline(always)]
    pub fn decode(self, code: u64) -> f64 {
        let unsigned = code & self.nan();
        let steps = (unsigned >> self.mantissa).saturating_sub(1);
        let magnitude = if unsigned < self.first_not_finite() {
            (unsigned - (steps << self.mantissa)) as u32 as f64
                * power_of_two(self.smallest_exponent() + steps as i32 - self.mantissa as i32)
        } else if unsigned == self.first_not_finite() && self != E4M3 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        f64::from_bits(magnitude.to_bits() | (code >> (self.bits() - 1)) << 63)
    }

    pub fn encode(self, value: f64, rounding: Rounding, saturate: bool) -> u64 {
        if value.is_nan() {
            return self.nan();
        }
        let exponent = (((value.to_bits() >> 52) & 0x7ff) as i32 - 1023).clamp(self.smallest_exponent(), 200);
        let units = rounding.to_integer(value * power_of_two(self.mantissa as i32 - exponent)).abs().min(1e12) as u64;
        let unsigned = (((exponent - self.smallest_exponent()) as u64) << self.mantissa) + units;
        let inward = rounding == Rounding::Zero || rounding == if value > 0.0 { Rounding::Down } else { Rounding::Up };
        let largest = self.first_not_finite() - u64::from(saturate || (inward && value.is_finite()));
        unsigned.min(largest) | u64::from(value.is_sign_negative()) << (self.bits() - 1)
    }
}
