// Weights that exist only as codes in blocks of 32, with a scale and perhaps an offset for each group of a row.
// A Q4 block holds its own scale, as src/tensor/q4/mod.rs describes.
#pragma once
#include "fp4.cuh"

struct Compressed {
    // Byte j of an INT4 block holds element j in its low half, and element j + 16 in its high half. Byte j of an FP4
    // block holds elements 2j and 2j + 1.
    enum Code { FP8, INT8, INT4, Q4, FP4 };

    Array codes;
    // In f32, or else in one byte. Those cover the whole of each block, even where the shard does not.
    Array scales;
    // An optional value per column, which is added to every row.
    Array center;
    // For Q4: 128 codebooks of 16 signed bytes.
    Array codebooks;
    // The row strides of `codes` and `scales`.
    i64 row_bytes;
    i64 row_scales;
    i64 code;
    // The number of columns that share a scale.
    i64 group_size;
    // One if each scale is followed by an offset, and otherwise zero.
    i64 has_offsets;
    // The shard starts `block_offset` columns into its first block, and `group_offset` columns into its first group.
    i64 block_offset;
    i64 group_offset;
    // Under NVFP4, pairs of 32-bit words: where a range of rows ends, counted from `first_row`, and its tensor scale.
    Array tensor_scales;
    i64 tensor_scale_count;
    i64 first_row;

    DEVICE float tensor_scale(i64 row) const {
        if (!tensor_scales) return 1;
        int low = 0;
        ROLLED for (int high = tensor_scale_count - 1; low < high;) {
            const int middle = (low + high) / 2;
            if (first_row + row < tensor_scales.as<u32>()[2 * middle]) high = middle;
            else low = middle + 1;
        }
        return tensor_scales.as<float>()[2 * low + 1];
    }

    // Up to four values, which lie in one group and one aligned quad of a block.
    DEVICE Quad load_within_group(i64 row, u32 column, int count) const {
        Quad quad = code == Q4            ? decode_q4(row, column)
                    : scales.dtype == F32 ? decode_scaled(row, column, count)
                                          : decode_byte_scaled(row, column, count);
        UNROLLED_FOR(i, 4) {
            if (i >= count) quad.at[i] = 0;
            else if (center) quad.at[i] += center.as<float>()[column + i];
        }
        return quad;
    }

    DEVICE Quad decode_q4(i64 row, u32 column) const {
        constexpr u32 BLOCK_BYTES = 18;
        // Added to the magnitude of a scale, it gives the high bits of the unit, which is a 128th of the scale.
        constexpr u32 UNIT_BIAS = (127 - 40 - 7) << 2;
        u32 stored_column = block_offset + column;
        // Blocks are aligned only to two bytes.
        const u16* block = codes.as<u16>() + (row * row_bytes + stored_column / 32 * BLOCK_BYTES) / 2;
        u32 header = block[8];
        u32 magnitude = header >> 7 & 0xff;
        float unit = magnitude ? __uint_as_float(header >> 15 << 31 | (magnitude + UNIT_BIAS) << 21) : 0;
        const signed char* levels = codebooks.as<signed char>() + header % 128 * 16;

        // Eight elements share four bytes, whose low halves hold the first four.
        const u16* octet = block + stored_column / 8 % 4 * 2;
        u32 bytes = (octet[0] | u32(octet[1]) << 16) >> (stored_column % 4 * 8 + stored_column / 4 % 2 * 4);
        Quad quad;
        UNROLLED_FOR(i, 4) quad.at[i] = __fmul_rn(levels[bytes >> 8 * i & 15], unit);
        return quad;
    }

    DEVICE Quad decode_scaled(i64 row, u32 column, int count) const {
        u32 stored_column = block_offset + column;
        u32 byte = code == INT4 ? stored_column / 32 * 16 + stored_column % 16 : stored_column;
        u32 bytes = codes.load_bytes(row * row_bytes + byte, count) >> (code == INT4 ? stored_column / 16 % 2 * 4 : 0);
        const float* scale_and_offset =
            scales.as<float>() + row * row_scales + (u32(group_offset + column) / u32(group_size) << has_offsets);
        float scale = scale_and_offset[0];
        float offset = has_offsets ? scale_and_offset[1] : 0;
        Quad quad;
        UNROLLED_FOR(i, 4) {
            int bits = bytes >> 8 * i & 0xff;
            float value = code == FP8 ? Codec(E4M3).decode(bits) : code == INT8 ? bits - 128 : (bits & 15) - 8;
            quad.at[i] = __fmul_rn(value, scale) + offset;
        }
        return quad;
    }

    DEVICE Quad decode_byte_scaled(i64 row, u32 column, int count) const {
        const u32 stored_column = block_offset + column;
        const u32 scale_byte = scales.as<u8>()[row * row_scales + (stored_column >> __popc(group_size - 1))];
        const float scale = from_byte_scale(scales.dtype, scale_byte) * tensor_scale(row);
        const u32 bits = code == FP4 ? codes.load_bytes(row * row_bytes + stored_column / 2, (count + 1) / 2) >>
                                           stored_column % 2 * 4
                                     : codes.load_bytes(row * row_bytes + stored_column, count);
        Quad quad;
        UNROLLED_FOR(i, 4)
            quad.at[i] = __fmul_rn(code == FP4 ? from_e2m1(bits >> 4 * i) : Codec(E4M3).decode(bits >> 8 * i), scale);
        return quad;
    }

    DEVICE Quad load(i64 row, i64 column, int count) const {
        if ((block_offset | group_size) % 4 == 0) return load_within_group(row, column, count);
        Quad quad{};
        ROLLED for (int i = count - 1; i >= 0; --i)
            quad = {{load_within_group(row, column + i, 1).at[0], quad.at[0], quad.at[1], quad.at[2]}};
        return quad;
    }
};
