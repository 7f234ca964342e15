//! Element types.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// The upper half of an `F32`.
    BF16,
    /// IEEE half precision.
    F16,
    /// FP8 with three mantissa bits and no infinity. Its largest value is 448.
    E4M3,
    /// FP8 with two mantissa bits. Its largest finite value is 57344.
    E5M2,
    /// A scale of MXFP8 or MXFP4: byte `e` is 2 to the power `e - 127`, and 255 is NaN.
    E8M0,
    /// Token ids and other indices.
    I32,
    /// Masks: one byte each, zero for false.
    Bool,
    /// Plain bytes.
    U8,
    /// Two FP4 values in a byte, the first in its low half. Each is 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with a sign.
    E2M1X2,
}

impl DType {
    /// The dtype that is displayed as `name`.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let wide = [Self::F32, Self::BF16, Self::F16, Self::I32];
        let bytes = [Self::E4M3, Self::E5M2, Self::E8M0, Self::Bool, Self::U8, Self::E2M1X2];
        wide.into_iter().chain(bytes).find(|dtype| dtype.to_string() == name)
    }

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::E4M3 | Self::E5M2 | Self::E8M0 | Self::Bool | Self::U8 | Self::E2M1X2 => 1,
        }
    }

    /// Whether parameters and activations can have this type: `F32`, `BF16` or `F16`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::BF16 | Self::F16)
    }

    /// The largest finite value, if this is `E4M3` or `E5M2`.
    pub const fn fp8_max(self) -> Option<f32> {
        match self {
            Self::E4M3 => Some(448.0),
            Self::E5M2 => Some(57344.0),
            _ => None,
        }
    }

    /// The elements that hold a row of this many values.
    pub(crate) const fn elements_for(self, values: usize) -> usize {
        if matches!(self, Self::E2M1X2) { values.div_ceil(2) } else { values }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "float32",
            Self::BF16 => "bfloat16",
            Self::F16 => "float16",
            Self::E4M3 => "e4m3",
            Self::E5M2 => "e5m2",
            Self::E8M0 => "e8m0",
            Self::I32 => "int32",
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::E2M1X2 => "e2m1x2",
        })
    }
}

/// A Rust type that matches a [`DType`]. Sealed. The features `half-2` and `float8-0_7` add those crates' types.
pub trait Element: sealed::FromBytes {
    /// The matching type.
    const DTYPE: DType;
}

#[allow(unnameable_types)]
mod sealed {
    pub trait FromBytes: bytemuck::NoUninit {
        fn from_bytes(bytes: &[u8]) -> Self;
    }
}

macro_rules! element {
    ($($rust:ty => $dtype:ident),+) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::FromBytes for $rust {
            #[inline]
            fn from_bytes(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }
    )+};
}

element!(f32 => F32, i32 => I32, u8 => U8);
#[cfg(feature = "half-2")]
element!(half::bf16 => BF16, half::f16 => F16);
#[cfg(feature = "float8-0_7")]
element!(float8::F8E4M3 => E4M3, float8::F8E5M2 => E5M2);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::FromBytes for bool {
    #[inline]
    fn from_bytes(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}
