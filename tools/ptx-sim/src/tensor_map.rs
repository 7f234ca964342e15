//! Tensor maps (`CUtensorMap`), in 128 bytes of our own layout, and the swizzles that TMA and wgmma share.

use anyhow::{Result, ensure};

use crate::shared_memory::CHUNK_BYTES;

pub(crate) const TENSOR_MAP_BYTES: usize = 128;

const CHUNK: u64 = CHUNK_BYTES as u64;
const MAX_RANK: usize = 5;
/// Chunks that change places within one chunk stay where they are.
const NO_SWIZZLE: u64 = CHUNK;

// An encoded map is 16 words: `MAGIC`, the address, the element size, the swizzle, the rank, and then two lists.
const MAGIC: u64 = u64::from_le_bytes(*b"ptx-sim!");
/// For each axis, the tensor's size above 16 bits that hold the box's size.
const FIRST_SIZE_WORD: usize = 5;
const FIRST_STRIDE_WORD: usize = FIRST_SIZE_WORD + MAX_RANK;

/// A tensor in global memory, and the box of it that one TMA copy moves. The first axis is the contiguous one.
#[derive(Clone, Debug)]
pub struct TensorMap {
    /// The global address of the first element.
    pub address: u64,
    /// The bytes of an element.
    pub element_size: u64,
    /// The tensor's elements along each axis.
    pub sizes: Vec<u64>,
    /// In bytes, for each axis but the first.
    pub strides: Vec<u64>,
    /// The box's elements along each axis.
    pub box_sizes: Vec<u64>,
    /// The bytes within which chunks of 16 change places: 32, 64 or 128, or 16 for no swizzle.
    pub swizzle: u64,
}

/// 16 bytes of a box.
pub(crate) struct BoxChunk {
    pub shared_address: u64,
    pub global_address: u64,
    /// How many of its bytes lie within the tensor. A load fills the others with zeros, and a store drops them.
    pub in_bounds_bytes: usize,
}

/// Where a byte of shared memory really is under a swizzle of `swizzle_bytes`.
#[inline]
pub(crate) fn swizzle_address(address: u64, swizzle_bytes: u64) -> u64 {
    let row_of_128_bytes = address >> 7;
    address ^ (row_of_128_bytes & (swizzle_bytes / CHUNK - 1)) << 4
}

impl TensorMap {
    /// The bytes that a kernel takes. It refuses what `cuTensorMapEncodeTiled` is documented to.
    pub fn encode(&self) -> Result<[u8; TENSOR_MAP_BYTES]> {
        self.validate()?;
        let rank = self.sizes.len();
        let mut words = [0; TENSOR_MAP_BYTES / 8];
        words[..FIRST_SIZE_WORD].copy_from_slice(&[MAGIC, self.address, self.element_size, self.swizzle, rank as u64]);
        for axis in 0..rank {
            words[FIRST_SIZE_WORD + axis] = self.sizes[axis] << 16 | self.box_sizes[axis];
        }
        words[FIRST_STRIDE_WORD..][..self.strides.len()].copy_from_slice(&self.strides);
        Ok(std::array::from_fn(|index| words[index / 8].to_le_bytes()[index % 8]))
    }

    fn validate(&self) -> Result<()> {
        ensure!((1..=MAX_RANK).contains(&self.sizes.len()), "a tensor map cannot have {} axes", self.sizes.len());
        let box_row_bytes = self.box_sizes[0] * self.element_size;
        let is_valid = self.address.is_multiple_of(CHUNK)
            && self.sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && self.has_valid_strides()
            && self.box_sizes.iter().all(|size| (1..=256).contains(size))
            && box_row_bytes.is_multiple_of(CHUNK)
            && (self.swizzle == NO_SWIZZLE || box_row_bytes <= self.swizzle);
        ensure!(is_valid, "the tensor map is not valid: {self:?}");
        ensure!(
            self.swizzle == NO_SWIZZLE || box_row_bytes == self.swizzle,
            "rows that are narrower than their swizzle are not simulated"
        );
        Ok(())
    }

    /// Each stride must be aligned, and must span the whole of the axis before it.
    fn has_valid_strides(&self) -> bool {
        let mut inner_stride = self.element_size;
        for (&stride, &inner_size) in self.strides.iter().zip(&self.sizes) {
            if !stride.is_multiple_of(CHUNK) || stride >= 1 << 40 || stride < inner_size * inner_stride {
                return false;
            }
            inner_stride = stride;
        }
        true
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        ensure!(words[0] == MAGIC, "this is no tensor map");
        let rank = words[4] as usize;
        let size_words = &words[FIRST_SIZE_WORD..][..rank];
        Ok(Self {
            address: words[1],
            element_size: words[2],
            swizzle: words[3],
            sizes: size_words.iter().map(|word| word >> 16).collect(),
            box_sizes: size_words.iter().map(|word| word & 0xffff).collect(),
            strides: words[FIRST_STRIDE_WORD..][..rank - 1].to_vec(),
        })
    }

    pub(crate) fn box_bytes(&self) -> usize {
        (self.element_size * self.box_sizes.iter().product::<u64>()) as usize
    }

    /// The chunks of the box that starts at `coordinates` in the tensor and at `shared_start` in shared memory.
    pub(crate) fn box_chunks(&self, coordinates: &[i64], shared_start: u64) -> Result<Vec<BoxChunk>> {
        ensure!(coordinates.len() == self.sizes.len(), "the tensor map has {} axes", self.sizes.len());
        let alignment = (8 * self.swizzle).max(128);
        ensure!(
            shared_start.is_multiple_of(alignment),
            "misaligned: a box at shared byte {shared_start} needs {alignment}"
        );
        let first_byte = coordinates[0] * self.element_size as i64;
        ensure!(first_byte % CHUNK as i64 == 0, "misaligned: a box starts {first_byte} bytes into its rows");

        let tensor_row_bytes = (self.sizes[0] * self.element_size) as i64;
        let chunks_per_row = self.box_sizes[0] * self.element_size / CHUNK;
        let box_rows: u64 = self.box_sizes[1..].iter().product();
        let mut chunks = Vec::with_capacity((box_rows * chunks_per_row) as usize);
        for box_row in 0..box_rows {
            let row_address = self.row_address(coordinates, box_row);
            for chunk in 0..chunks_per_row {
                let byte = first_byte + (CHUNK * chunk) as i64;
                let is_inside = row_address.is_some() && byte >= 0;
                let in_bounds_bytes = if is_inside { (tensor_row_bytes - byte).clamp(0, CHUNK as i64) } else { 0 };
                chunks.push(BoxChunk {
                    shared_address: swizzle_address(shared_start + CHUNK * chunks.len() as u64, self.swizzle),
                    global_address: row_address.unwrap_or(0).wrapping_add_signed(byte),
                    in_bounds_bytes: in_bounds_bytes as usize,
                });
            }
        }
        Ok(chunks)
    }

    /// The address of the tensor's row that holds a row of the box, or `None` if that lies outside the tensor.
    fn row_address(&self, coordinates: &[i64], box_row: u64) -> Option<u64> {
        let mut address = self.address;
        let mut outer_index = box_row;
        for (axis, first_index) in coordinates.iter().enumerate().skip(1) {
            let index = (first_index + (outer_index % self.box_sizes[axis]) as i64) as u64;
            if index >= self.sizes[axis] {
                return None;
            }
            address = address.wrapping_add(index.wrapping_mul(self.strides[axis - 1]));
            outer_index /= self.box_sizes[axis];
        }
        Some(address)
    }
}
