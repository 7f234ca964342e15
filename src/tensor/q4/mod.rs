//! The layout of a block of [`CodeType::Q4`](super::CodeType::Q4). `cuda/compressed.cuh` reads the same.
//!
//! A block is 16 bytes of codes and a little-endian [`Header`]. A weight is the level that its code selects in the
//! header's codebook, times the header's unit. That product is exact in f32, so every kernel reads the same value.

mod codebooks;

pub use codebooks::CODEBOOKS;

use super::BLOCK;

/// The levels of one codebook, among which a code chooses.
pub const LEVELS: usize = 16;
pub const CODEBOOK_COUNT: usize = 128;
pub const CODE_BYTES: usize = BLOCK / 2;
pub const BLOCK_BYTES: usize = CODE_BYTES + size_of::<u16>();
/// A scale is this many units. Every level is nearer to zero.
pub const UNITS_PER_SCALE: usize = 128;

/// Where the code of one of a block's elements lies.
pub struct CodePosition {
    pub byte: usize,
    pub shift: usize,
}

impl CodePosition {
    /// Each eight elements share four bytes, whose low halves hold the first four. One byte shuffle of AVX2 then yields
    /// eight consecutive elements, and one word holds a GPU thread's four.
    pub const fn of(element: usize) -> Self {
        Self { byte: element / 8 * 4 + element % 4, shift: element / 4 % 2 * 4 }
    }
}

/// A block's scale, as a float of nine bits: the sign, six of exponent and two of mantissa. It has no subnormals.
#[derive(Clone, Copy)]
pub struct Scale(pub u16);

impl Scale {
    pub const COUNT: usize = 1 << 9;
    pub const ZERO: Self = Self(0);
    pub const LARGEST: Self = Self(Self::SIGN - 1);
    const SIGN: u16 = 1 << 8;
    /// The bits of an f32's mantissa that a scale lacks.
    const DROPPED_BITS: u32 = 21;
    /// Added to a scale's magnitude, it gives the high bits of an f32. Scales then lie between 2⁻⁴⁰ and 2²⁴.
    const BIAS: u32 = (127 - 40) << 2;

    /// The scale nearest to zero that has the sign of `value` and at least its magnitude, or else the largest one. It
    /// is zero for a value far below the smallest.
    pub fn covering(value: f32) -> Self {
        if value.abs() < Self(1).unit() {
            return Self::ZERO;
        }
        let high_bits = value.abs().to_bits().div_ceil(1 << Self::DROPPED_BITS);
        let magnitude = high_bits.saturating_sub(Self::BIAS).clamp(1, Self::LARGEST.0.into()) as u16;
        Self(if value < 0.0 { magnitude | Self::SIGN } else { magnitude })
    }

    /// The scale that is `steps` further from zero, or else the largest one of its sign.
    pub fn widened(self, steps: u16) -> Self {
        let magnitude = ((self.0 & !Self::SIGN) + steps).min(Self::LARGEST.0);
        Self(self.0 & Self::SIGN | magnitude)
    }

    pub fn negated(self) -> Self {
        Self(self.0 ^ Self::SIGN)
    }

    pub const fn value(self) -> f32 {
        let magnitude = (self.0 & !Self::SIGN) as u32;
        if magnitude == 0 {
            return 0.0;
        }
        let value = f32::from_bits((magnitude + Self::BIAS) << Self::DROPPED_BITS);
        if self.0 & Self::SIGN == 0 { value } else { -value }
    }

    /// What the levels are multiplied by.
    pub const fn unit(self) -> f32 {
        self.value() / UNITS_PER_SCALE as f32
    }
}

/// The last two bytes of a block: the scale in the high nine bits, and an index into [`CODEBOOKS`] in the low seven.
#[derive(Clone, Copy)]
pub struct Header {
    pub scale: Scale,
    pub codebook: usize,
}

impl Header {
    const CODEBOOK_BITS: u32 = CODEBOOK_COUNT.ilog2();

    #[inline(always)]
    pub fn read(block: &[u8]) -> Self {
        let bits = u16::from_le(bytemuck::pod_read_unaligned(&block[CODE_BYTES..BLOCK_BYTES]));
        Self { scale: Scale(bits >> Self::CODEBOOK_BITS), codebook: usize::from(bits) % CODEBOOK_COUNT }
    }

    pub fn write(self, block: &mut [u8]) {
        let bits = self.scale.0 << Self::CODEBOOK_BITS | self.codebook as u16;
        block[CODE_BYTES..].copy_from_slice(&bits.to_le_bytes());
    }
}

/// [`Scale::unit`] of each scale, divided by `divisor`.
pub const fn units_over(divisor: f32) -> [f32; Scale::COUNT] {
    let mut units = [0.0; Scale::COUNT];
    let mut scale = 0;
    while scale < units.len() {
        units[scale] = Scale(scale as u16).unit() / divisor;
        scale += 1;
    }
    units
}
