//! [`Lanes`] for AVX2 and AVX-512.

use std::arch::x86_64::*;

use pulp::{f32x8, f32x16, u32x8, u32x16};

use super::{
    CodePosition, E4M3_AS_F16, F, FP8_CHUNK, Fp8Layout, LEVELS, Lanes, QUAD, cast, read, to_high_bytes, write,
};

const E2M1_MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const E2M1_NEGATIVES: [f32; 8] = [-0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
/// What brings each of a word's eight codes to its lowest bits.
const NIBBLE_SHIFTS: [u32; 8] = [0, 4, 8, 12, 16, 20, 24, 28];

/// Transposes the 4 x 4 matrix that four vectors hold in each of their 128-bit parts.
macro_rules! transpose_parts {
    ($vectors:expr, $unpack_low:ident, $unpack_high:ident, $shuffle:ident) => {{
        let [a, b, c, d] = $vectors;
        let low = [$unpack_low(a, b), $unpack_low(c, d)];
        let high = [$unpack_high(a, b), $unpack_high(c, d)];
        [
            cast($shuffle::<0x44>(low[0], low[1])),
            cast($shuffle::<0xee>(low[0], low[1])),
            cast($shuffle::<0x44>(high[0], high[1])),
            cast($shuffle::<0xee>(high[0], high[1])),
        ]
    }};
}

lanes! {
    pulp::x86::V3, s, "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt",
    fn widen_u8(from: &[u8]) -> u32x8 { cast(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read(from)))) }
    fn widen_u16(from: &[u16]) -> u32x8 { cast(_mm256_cvtepu16_epi32(read(from))) }
    fn widen_f16(from: &[u16]) -> f32x8 { cast(_mm256_cvtph_ps(read(from))) }
    fn widen_finite_e4m3(from: &[u8]) -> [f32x8; 2] {
        let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(read(from)));
        let [low, high]: [__m128i; 2] = cast(_mm256_and_si256(shifted, _mm256_set1_epi16(E4M3_AS_F16 as i16)));
        [cast(_mm256_cvtph_ps(low)), cast(_mm256_cvtph_ps(high))]
    }
    fn widen_fp8(fp8: Fp8Layout, from: &[u8]) -> [f32x8; 2] {
        // As in `Fp8Layout::to_f16`.
        let unit = _mm256_set1_epi16(1 << fp8.shift_to_f16());
        let shifted = _mm256_mullo_epi16(_mm256_cvtepi8_epi16(read(from)), unit);
        let missing_bit = _mm256_set1_epi16(fp8.missing_exponent_bit() as i16);
        let flips = _mm256_and_si256(_mm256_add_epi16(shifted, unit), missing_bit);
        let [low, high]: [__m128i; 2] = cast(_mm256_xor_si256(shifted, flips));
        [cast(_mm256_cvtph_ps(low)), cast(_mm256_cvtph_ps(high))]
    }
    fn widen_e2m1(from: &[u8]) -> [f32x8; 2] {
        // Adding the sign also flips the three bits below it by the code, so the table has those flipped already.
        let flipped_bits = _mm256_slli_epi32::<28>(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
        let table = _mm256_xor_si256(cast(E2M1_MAGNITUDES), flipped_bits);
        let mut vectors = [cast(table); 2];
        for (vector, word) in vectors.iter_mut().zip(read::<_, [i32; 2]>(from)) {
            let codes = _mm256_srlv_epi32(_mm256_set1_epi32(word), cast(NIBBLE_SHIFTS));
            // The permutation reads only the low three bits of each index.
            let magnitudes = _mm256_permutevar8x32_epi32(table, codes);
            *vector = cast(_mm256_xor_si256(magnitudes, _mm256_slli_epi32::<28>(codes)));
        }
        vectors
    }
    fn look_up_q4(levels: &[i8; LEVELS], codes: &[u8], first: usize) -> f32x8 {
        // One shuffle looks up the whole block, and the compiler shares it among the block's four vectors.
        let shifts = _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4);
        let halves = _mm256_srlv_epi32(_mm256_broadcastsi128_si256(read(codes)), shifts);
        let indices = _mm256_and_si256(halves, _mm256_set1_epi8(15));
        let found = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*levels)), indices);
        cast(_mm256_cvtepi32_ps(_mm256_shuffle_epi8(found, cast([to_high_bytes(first); 2]))))
    }
    fn narrow_u8(value: u32x8, to: &mut [u8]) {
        let [low, high]: [__m128i; 2] = cast(value);
        let words = _mm_packus_epi32(low, high);
        write(_mm_cvtsi128_si64(_mm_packus_epi16(words, words)), to)
    }
    fn narrow_u16(value: u32x8, to: &mut [u16]) {
        let [low, high]: [__m128i; 2] = cast(value);
        write(_mm_packus_epi32(low, high), to)
    }
    fn narrow_f16(value: f32x8, to: &mut [u16]) {
        write(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(value)), to)
    }
    fn narrow_fp8(fp8: Fp8Layout, values: &[f32; FP8_CHUNK], to: &mut [u8; FP8_CHUNK]) -> bool {
        let values: [__m256i; 4] = cast(*values);
        // With these, `madd` computes `high + (low << steps_shift)` in each lane.
        let weights = _mm256_set1_epi32(1 << 16 | 1 << fp8.steps_shift());
        let mut shifted_codes = values;
        for vector in &mut shifted_codes {
            *vector = _mm256_madd_epi16(cast(fp8.round(F(s, cast(*vector))).1), weights);
        }
        let shift = _mm_cvtsi32_si128(fp8.steps_shift().into());
        let offset = _mm256_set1_epi16(fp8.code_offset() as i16);
        let [a, b, c, d] = shifted_codes;
        let low = _mm256_sub_epi16(_mm256_srl_epi16(_mm256_packus_epi32(a, b), shift), offset);
        let high = _mm256_sub_epi16(_mm256_srl_epi16(_mm256_packus_epi32(c, d), shift), offset);
        let magnitudes = _mm256_min_epu8(_mm256_packus_epi16(low, high), _mm256_set1_epi8(fp8.largest_code as i8));
        // Signed packing saturates, and so keeps the signs.
        let [a, b, c, d] = values;
        let signed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
        let codes = _mm256_or_si256(magnitudes, _mm256_and_si256(signed, _mm256_set1_epi8(i8::MIN)));
        // Packing interleaves its operands' 128-bit parts.
        *to = cast(_mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
        true
    }
    fn zip(a: f32x8, b: f32x8) -> [f32x8; 2] {
        let low = _mm256_unpacklo_ps(cast(a), cast(b));
        let high = _mm256_unpackhi_ps(cast(a), cast(b));
        [cast(_mm256_permute2f128_ps::<0x20>(low, high)), cast(_mm256_permute2f128_ps::<0x31>(low, high))]
    }
    fn transpose_quads(rows: &[[f32; QUAD]]) -> [f32x8; QUAD] {
        let mut vectors = [_mm256_setzero_ps(); QUAD];
        for (row, vector) in vectors.iter_mut().enumerate() {
            *vector = _mm256_setr_m128(cast(rows[row]), cast(rows[row + QUAD]));
        }
        transpose_parts!(vectors, _mm256_unpacklo_ps, _mm256_unpackhi_ps, _mm256_shuffle_ps)
    }
}

lanes! {
    pulp::x86::V4, s, "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx2,fma,bmi1,bmi2,lzcnt,popcnt",
    fn widen_u8(from: &[u8]) -> u32x16 { cast(_mm512_cvtepu8_epi32(read(from))) }
    fn widen_u16(from: &[u16]) -> u32x16 { cast(_mm512_cvtepu16_epi32(read(from))) }
    fn widen_f16(from: &[u16]) -> f32x16 { cast(_mm512_cvtph_ps(read(from))) }
    fn widen_finite_e4m3(from: &[u8]) -> [f32x16; 2] {
        let shifted = _mm512_slli_epi16::<7>(_mm512_cvtepi8_epi16(read(from)));
        let [low, high]: [__m256i; 2] = cast(_mm512_and_si512(shifted, _mm512_set1_epi16(E4M3_AS_F16 as i16)));
        [cast(_mm512_cvtph_ps(low)), cast(_mm512_cvtph_ps(high))]
    }
    fn widen_fp8(fp8: Fp8Layout, from: &[u8]) -> [f32x16; 2] {
        // As in `Fp8Layout::to_f16`.
        let unit = _mm512_set1_epi16(1 << fp8.shift_to_f16());
        let shifted = _mm512_mullo_epi16(_mm512_cvtepi8_epi16(read(from)), unit);
        let missing_bit = _mm512_set1_epi16(fp8.missing_exponent_bit() as i16);
        let flips = _mm512_and_si512(_mm512_add_epi16(shifted, unit), missing_bit);
        let [low, high]: [__m256i; 2] = cast(_mm512_xor_si512(shifted, flips));
        [cast(_mm512_cvtph_ps(low)), cast(_mm512_cvtph_ps(high))]
    }
    fn widen_e2m1(from: &[u8]) -> [f32x16; 2] {
        let table: __m512 = cast([E2M1_MAGNITUDES, E2M1_NEGATIVES]);
        let mut vectors = [cast(table); 2];
        for (vector, two_words) in vectors.iter_mut().zip(read::<_, [i64; 2]>(from)) {
            let words = _mm512_permutexvar_epi32(cast([[0u32; 8], [1; 8]]), _mm512_set1_epi64(two_words));
            // The permutation reads only the low four bits of each index.
            *vector = cast(_mm512_permutexvar_ps(_mm512_srlv_epi32(words, cast([NIBBLE_SHIFTS; 2])), table));
        }
        vectors
    }
    fn look_up_q4(levels: &[i8; LEVELS], codes: &[u8], first: usize) -> f32x16 {
        let two_words = _mm512_set1_epi64(read(&codes[CodePosition::of(first).byte..][..8]));
        let words = _mm512_permutexvar_epi32(cast([[0u32; 8], [1; 8]]), two_words);
        let indices = _mm512_srlv_epi32(words, cast([[0u32, 8, 16, 24, 4, 12, 20, 28]; 2]));
        let floats = _mm512_cvtepi32_ps(_mm512_slli_epi32::<24>(_mm512_cvtepi8_epi32(cast(*levels))));
        // The permutation reads only the low four bits of each index.
        cast(_mm512_permutexvar_ps(indices, floats))
    }
    fn narrow_u8(value: u32x16, to: &mut [u8]) { write(_mm512_cvtepi32_epi8(cast(value)), to) }
    fn narrow_u16(value: u32x16, to: &mut [u16]) { write(_mm512_cvtepi32_epi16(cast(value)), to) }
    fn narrow_f16(value: f32x16, to: &mut [u16]) {
        write(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(value)), to)
    }
    fn narrow_fp8(fp8: Fp8Layout, values: &[f32; FP8_CHUNK], to: &mut [u8; FP8_CHUNK]) -> bool {
        let values: [__m512i; 2] = cast(*values);
        // With these, `madd` computes `high + (low << steps_shift)` in each lane.
        let weights = _mm512_set1_epi32(1 << 16 | 1 << fp8.steps_shift());
        let mut shifted_codes = values;
        for vector in &mut shifted_codes {
            *vector = _mm512_madd_epi16(cast(fp8.round(F(s, cast(*vector))).1), weights);
        }
        let shift = _mm_cvtsi32_si128(fp8.steps_shift().into());
        let packed = _mm512_srl_epi16(_mm512_packus_epi32(shifted_codes[0], shifted_codes[1]), shift);
        let magnitudes = _mm512_sub_epi16(packed, _mm512_set1_epi16(fp8.code_offset() as i16));
        let magnitudes = _mm512_min_epu16(magnitudes, _mm512_set1_epi16(fp8.largest_code.into()));
        // Signed packing saturates, and so keeps the signs.
        let signed = _mm512_srli_epi16::<8>(_mm512_packs_epi32(values[0], values[1]));
        let signs = _mm512_and_si512(signed, _mm512_set1_epi16(0x80));
        let codes = _mm512_cvtepi16_epi8(_mm512_or_si512(magnitudes, signs));
        // Packing interleaves its operands' 128-bit parts.
        *to = cast(_mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7)));
        true
    }
    fn zip(a: f32x16, b: f32x16) -> [f32x16; 2] {
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        [cast(_mm512_permutex2var_ps(cast(a), low, cast(b))), cast(_mm512_permutex2var_ps(cast(a), high, cast(b)))]
    }
    fn transpose_quads(rows: &[[f32; QUAD]]) -> [f32x16; QUAD] {
        let mut vectors = [_mm512_setzero_ps(); QUAD];
        for (row, vector) in vectors.iter_mut().enumerate() {
            let low = _mm256_setr_m128(cast(rows[row]), cast(rows[row + QUAD]));
            let high = _mm256_setr_m128(cast(rows[row + 2 * QUAD]), cast(rows[row + 3 * QUAD]));
            *vector = _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high);
        }
        transpose_parts!(vectors, _mm512_unpacklo_ps, _mm512_unpackhi_ps, _mm512_shuffle_ps)
    }
}
