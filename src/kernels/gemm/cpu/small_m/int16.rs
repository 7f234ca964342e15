//! One row of A times q4 or int8 weights, on the 16-bit integer dot products of AVX2.
//!
//! Widening the weights to f32 takes longer than reading them, and this takes about half the instructions. A is rounded
//! to 16 bits for it, so it runs only under [`CpuOptions::int16_decoding`](crate::CpuOptions::int16_decoding).

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{Zeroable, cast, pod_read_unaligned};

use super::{NR, PREFETCH_DISTANCE_BYTES, SmallMGemm, Weights, tile_rows};
use crate::device::Isa;
use crate::kernels::compress::blocks::CompressedRows;
use crate::kernels::cpu::prefetch;
use crate::tensor::{BLOCK, CodeType, q4};

const LANES: usize = 8;
/// The most blocks of A that share a scale. An outlier then costs few neighbours their precision, and no sum overflows.
const MAX_SEGMENT_BLOCKS: usize = 4;
/// The product of a smaller scale and a weight's scale could be subnormal, and lose bits.
const MIN_SCALE: f32 = 1e-22;
const SCALE_PREFETCH_ROWS: usize = 4;
/// What int8's stored bytes exceed its codes by.
const INT8_BIAS: i16 = 128;

static Q4_UNITS: [f32; q4::Scale::COUNT] = q4::units_over(1.0);

/// The 16-bit values of a block, in the order in which the weights are unpacked.
type Block = [__m256i; 2];

/// A block of A. It holds arrays, since `malloc` is several times slower at a vector's alignment.
struct RoundedBlock {
    values: [i16; BLOCK],
    /// The scale of its segment, in every lane.
    scale: [f32; LANES],
}

/// The blocks of A that share a scale. They lie within one quantization group of B.
struct Segment {
    blocks: Range<usize>,
    group: usize,
    /// In each lane, minus what int8's bias adds to the sum. Sums start from here.
    minus_bias: [i32; LANES],
}

/// A row of A in 16-bit integers, and the weights that it is to multiply.
pub struct Row<'a> {
    b: CompressedRows<'a>,
    blocks: Vec<RoundedBlock>,
    segments: Vec<Segment>,
}

impl<'a> Row<'a> {
    /// `a` is lined up with B's blocks. Returns `None` if the CPU or the format has no such kernel, or if some part of
    /// `a` is tiny or not finite.
    pub fn new(gemm: &SmallMGemm<'a>, a: &[f32]) -> Option<Self> {
        let Weights::Compressed(b) = gemm.weights else { return None };
        let compression = b.matrix.compression;
        let has_kernel = matches!(compression.code, CodeType::Q4 | CodeType::Int8) && !compression.asymmetric;
        if !has_kernel || !matches!(gemm.isa, Isa::Avx2(_) | Isa::Avx512(..)) {
            return None;
        }
        // SAFETY: both instruction sets include AVX2 and FMA.
        unsafe { Self::round(b, &gemm.groups, a.as_chunks().0) }
    }

    #[target_feature(enable = "avx2,fma")]
    fn round(b: CompressedRows<'a>, groups: &[Range<usize>], a: &[[f32; BLOCK]]) -> Option<Self> {
        let mut blocks = Vec::with_capacity(a.len());
        let mut segments = Vec::with_capacity(a.len());
        for (group, group_blocks) in groups.iter().enumerate() {
            for first in group_blocks.clone().step_by(MAX_SEGMENT_BLOCKS) {
                let segment_blocks = first..group_blocks.end.min(first + MAX_SEGMENT_BLOCKS);
                let values = &a[segment_blocks.clone()];
                // As integers, magnitudes keep their order and NaN is the largest.
                let amax_bits = values.as_flattened().iter().fold(0, |largest, x| largest.max(x.abs().to_bits()));
                let scale = f32::from_bits(amax_bits) / f32::from(i16::MAX);
                if amax_bits != 0 && !(MIN_SCALE..f32::INFINITY).contains(&scale) {
                    return None;
                }
                let inverse_scale = if amax_bits == 0 { 0.0 } else { 1.0 / scale };

                let mut minus_bias = _mm256_setzero_si256();
                for block in values {
                    let block = round_block(block, inverse_scale);
                    minus_bias = _mm256_add_epi32(minus_bias, dot(block, [_mm256_set1_epi16(-INT8_BIAS); 2]));
                    let block = if b.matrix.compression.code == CodeType::Q4 { in_q4_order(block) } else { block };
                    blocks.push(RoundedBlock { values: cast(block), scale: [scale; LANES] });
                }
                segments.push(Segment { blocks: segment_blocks, group, minus_bias: cast(minus_bias) });
            }
        }
        Some(Self { b, blocks, segments })
    }

    /// Writes the row's dot products with the rows `n_range` of B.
    pub fn multiply(&self, n_range: Range<usize>, dots: &mut [f32]) {
        // SAFETY: `new` has found AVX2 and FMA.
        unsafe { self.multiply_tiles(n_range, dots) }
    }

    #[target_feature(enable = "avx2,fma")]
    fn multiply_tiles(&self, n_range: Range<usize>, dots: &mut [f32]) {
        let is_q4 = self.b.matrix.compression.code == CodeType::Q4;
        for b_rows in tile_rows(&n_range) {
            let [first, second, third, fourth] = if is_q4 { self.q4_tile(b_rows) } else { self.int8_tile(b_rows) };
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(first, second), _mm256_hadd_ps(third, fourth));
            let [low, high]: [__m128; 2] = cast(halves);
            for (b_row, dot) in b_rows.into_iter().zip(cast::<_, [f32; NR]>(_mm_add_ps(low, high))) {
                dots[b_row - n_range.start] = dot;
            }
        }
    }

    /// The codes of each of `b_rows`, as one block of `BYTES` for each block of A.
    #[inline(always)]
    fn b_blocks<const BYTES: usize>(&self, b_rows: [usize; NR]) -> [&'a [[u8; BYTES]]; NR] {
        let mut blocks = [&[][..]; NR];
        for (blocks, row) in blocks.iter_mut().zip(b_rows) {
            *blocks = &self.b.codes[row * self.b.row_bytes..].as_chunks().0[..self.blocks.len()];
        }
        blocks
    }

    /// The dot products with `b_rows`, each still to be summed across its lanes.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn int8_tile(&self, b_rows: [usize; NR]) -> [__m256; NR] {
        let b_blocks = self.b_blocks::<BLOCK>(b_rows);
        let mut totals = [_mm256_setzero_ps(); NR];
        for segment in &self.segments {
            let mut sums = [cast(segment.minus_bias); NR];
            for index in segment.blocks.clone() {
                let a = cast(self.blocks[index].values);
                for j in 0..NR {
                    let codes = &b_blocks[j][index];
                    prefetch::<true, u8>(codes.as_ptr().wrapping_add(PREFETCH_DISTANCE_BYTES));
                    let [low, high]: [__m128i; 2] = cast(*codes);
                    sums[j] =
                        _mm256_add_epi32(sums[j], dot(a, [_mm256_cvtepu8_epi16(low), _mm256_cvtepu8_epi16(high)]));
                }
            }
            let a_scale = cast(self.blocks[segment.blocks.start].scale);
            for j in 0..NR {
                let b_scale = &self.b.scales[b_rows[j] * self.b.row_scales + segment.group];
                let scale = _mm256_mul_ps(_mm256_set1_ps(*b_scale), a_scale);
                totals[j] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[j]), scale, totals[j]);
            }
        }
        for row in b_rows {
            prefetch::<true, f32>(self.b.scales.as_ptr().wrapping_add((row + SCALE_PREFETCH_ROWS) * self.b.row_scales));
        }
        totals
    }

    /// Likewise for q4, in which each block is a group, and so a segment.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn q4_tile(&self, b_rows: [usize; NR]) -> [__m256; NR] {
        let b_blocks = self.b_blocks::<{ q4::BLOCK_BYTES }>(b_rows);
        let mut totals = [_mm256_setzero_ps(); NR];
        for (index, a) in self.blocks.iter().enumerate() {
            for j in 0..NR {
                let block = &b_blocks[j][index];
                prefetch::<true, u8>(block.as_ptr().wrapping_add(PREFETCH_DISTANCE_BYTES));
                let header = q4::Header::read(block);
                let sums = dot(cast(a.values), q4_levels(&block[..q4::CODE_BYTES], &q4::CODEBOOKS[header.codebook]));
                let unit = _mm256_set1_ps(Q4_UNITS[usize::from(header.scale.0)]);
                totals[j] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums), _mm256_mul_ps(unit, cast(a.scale)), totals[j]);
            }
        }
        totals
    }
}

/// Each lane gets the sum of four products.
#[inline]
#[target_feature(enable = "avx2")]
fn dot(a: Block, b: Block) -> __m256i {
    _mm256_add_epi32(_mm256_madd_epi16(a[0], b[0]), _mm256_madd_epi16(a[1], b[1]))
}

#[inline]
#[target_feature(enable = "avx2")]
fn round_block(values: &[f32; BLOCK], inverse_scale: f32) -> Block {
    let mut block = Block::zeroed();
    for (integers, [low, high]) in block.iter_mut().zip(cast::<_, [[__m256; 2]; 2]>(*values)) {
        let low = _mm256_cvtps_epi32(_mm256_mul_ps(low, _mm256_set1_ps(inverse_scale)));
        let high = _mm256_cvtps_epi32(_mm256_mul_ps(high, _mm256_set1_ps(inverse_scale)));
        // Packing interleaves its operands' halves.
        *integers = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(low, high));
    }
    block
}

/// The levels that a block's `codes` select: first those of its even bytes, and then of its odd ones. Each vector has
/// the bytes' low halves before their high halves.
#[inline]
#[target_feature(enable = "avx2")]
fn q4_levels(codes: &[u8], codebook: &[i8; q4::LEVELS]) -> Block {
    let codes = _mm256_broadcastsi128_si256(pod_read_unaligned(codes));
    let halves = _mm256_srlv_epi32(codes, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4));
    let indices = _mm256_and_si256(halves, _mm256_set1_epi8(15));
    let levels = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*codebook)), indices);
    // Multiplying each even byte by one and each odd byte by zero extends the even bytes' signs.
    [_mm256_maddubs_epi16(_mm256_set1_epi16(1), levels), _mm256_srai_epi16::<8>(levels)]
}

/// Puts a block of A into the order of [`q4_levels`].
#[inline]
#[target_feature(enable = "avx2")]
fn in_q4_order([first, second]: Block) -> Block {
    // Each eight elements share four bytes, as `q4::CodePosition` says. Within them, this puts the pairs in the order:
    // low halves of even bytes, high halves of even bytes, and the same of odd bytes.
    let by_parity = cast([[0u8, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]; 2]);
    let first = _mm256_shuffle_epi8(first, by_parity);
    let second = _mm256_shuffle_epi8(second, by_parity);
    let by_half = _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7);
    [
        _mm256_permutevar8x32_epi32(_mm256_unpacklo_epi64(first, second), by_half),
        _mm256_permutevar8x32_epi32(_mm256_unpackhi_epi64(first, second), by_half),
    ]
}
