//! What a tensor map describes, in 128 bytes of our own layout, and the swizzles that TMA and wgmma share.

use anyhow::{Context, Result, ensure};

use crate::shared::CHUNK;

const MAGIC: u64 = u64::from_le_bytes(*b"ptx-sim!");

/// A tensor in global memory, and the box of it that one bulk copy moves. The first axis is the contiguous one.
#[derive(Clone, Debug)]
pub struct TensorMap {
    /// Of the first element.
    pub address: u64,
    /// The bytes of an element.
    pub element_size: u64,
    /// In elements.
    pub sizes: Vec<u64>,
    /// In bytes, for each axis but the first.
    pub strides: Vec<u64>,
    /// In elements.
    pub box_sizes: Vec<u64>,
    /// The bytes within which chunks of 16 change places: 32, 64 or 128, or 16 for no swizzle.
    pub swizzle: u64,
}

/// Where a shared byte really is under a swizzle of `span` bytes.
pub(crate) fn swizzled(address: u64, span: u64) -> u64 {
    address ^ (address >> 7 & (span / CHUNK as u64 - 1)) << 4
}

impl TensorMap {
    /// The bytes that a kernel takes. It refuses what `cuTensorMapEncodeTiled` is documented to.
    pub fn encode(&self) -> Result<[u8; 128]> {
        let Self { address, element_size, ref sizes, ref strides, ref box_sizes, swizzle } = *self;
        ensure!((1..=5).contains(&sizes.len()), "a tensor map cannot have {} axes", sizes.len());
        let row = box_sizes[0] * element_size;
        let mut least =
            sizes.iter().zip([&element_size].into_iter().chain(strides)).map(|(size, stride)| size * stride);
        let is_valid = address.is_multiple_of(16)
            && sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && strides
                .iter()
                .all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40 && Some(stride) >= least.next())
            && box_sizes.iter().all(|size| (1..=256).contains(size))
            && row.is_multiple_of(16)
            && (swizzle == 16 || row <= swizzle);
        ensure!(is_valid, "the tensor map is not valid: {self:?}");
        ensure!(swizzle == 16 || row == swizzle, "rows that are narrower than their swizzle are not simulated");
        let mut words = [0; 16];
        words[..5].copy_from_slice(&[MAGIC, address, element_size, swizzle, sizes.len() as u64]);
        for axis in 0..sizes.len() {
            words[5 + axis] = sizes[axis] << 16 | box_sizes[axis];
        }
        words[10..][..strides.len()].copy_from_slice(strides);
        Ok(std::array::from_fn(|index| words[index / 8].to_le_bytes()[index % 8]))
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        let axes = (words[0] == MAGIC).then(|| &words[5..][..words[4] as usize]).context("this is no tensor map")?;
        Ok(Self {
            address: words[1],
            element_size: words[2],
            swizzle: words[3],
            sizes: axes.iter().map(|axis| axis >> 16).collect(),
            box_sizes: axes.iter().map(|axis| axis & 0xffff).collect(),
            strides: words[10..][..axes.len() - 1].to_vec(),
        })
    }

    /// Each chunk of the box at `corner`: its shared address from `start` on, its global one, and its bytes in bounds.
    pub(crate) fn chunks(&self, corner: &[i64], start: u64) -> Result<Vec<(u64, u64, usize)>> {
        ensure!(corner.len() == self.sizes.len(), "the tensor map has {} axes", self.sizes.len());
        let first = corner[0] * self.element_size as i64;
        let alignment = (8 * self.swizzle).max(128);
        ensure!(start.is_multiple_of(alignment), "misaligned: a box at shared byte {start} needs {alignment}");
        ensure!(first % 16 == 0, "misaligned: a box starts {first} bytes into its rows");
        let per_row = self.box_sizes[0] * self.element_size / 16;
        let chunk = |index: u64| {
            let byte = first + 16 * (index % per_row) as i64;
            let mut rest = index / per_row;
            let mut valid = if byte < 0 { 0 } else { ((self.sizes[0] * self.element_size) as i64 - byte).clamp(0, 16) };
            let mut global = self.address.wrapping_add_signed(byte);
            for (axis, first) in corner.iter().enumerate().skip(1) {
                let at = (first + (rest % self.box_sizes[axis]) as i64) as u64;
                valid = if at < self.sizes[axis] { valid } else { 0 };
                global = global.wrapping_add(at.wrapping_mul(self.strides[axis - 1]));
                rest /= self.box_sizes[axis];
            }
            (swizzled(start + 16 * index, self.swizzle), global, valid as usize)
        };
        Ok((0..per_row * self.box_sizes[1..].iter().product::<u64>()).map(chunk).collect())
    }
}
