// Weights that exist only as codes in blocks of 32, with an f32 scale and perhaps an offset for each group of a row.
#pragma once
#include "fp8.cuh"

struct Compressed {
    // Byte j of an INT4 block holds element j in its low half, and element j + 16 in its high half.
    enum Code { FP8, INT8, INT4 };

    Array codes;
    Array scales;
    // An optional value per column, which is added to every row.
    Array center;
    // The row strides of `codes` and `scales`.
    i64 row_bytes;
    i64 row_floats;
    i64 code;
    // The number of columns that share a scale.
    i64 group_size;
    // One if each scale is followed by an offset, and otherwise zero.
    i64 has_offsets;
    // The shard starts `block_offset` columns into its first block, and `group_offset` columns into its first group.
    i64 block_offset;
    i64 group_offset;

    // Up to four values, which lie in one group and one aligned quad of a block.
    DEVICE Quad load_within_group(i64 row, u32 column, int count) const {
        u32 stored_column = block_offset + column;
        u32 byte = code == INT4 ? stored_column / 32 * 16 + stored_column % 16 : stored_column;
        u32 bytes = codes.load_bytes(row * row_bytes + byte, count) >> (code == INT4 ? stored_column / 16 % 2 * 4 : 0);
        const float* scale_and_offset =
            scales.as<float>() + row * row_floats + (u32(group_offset + column) / u32(group_size) << has_offsets);
        float scale = scale_and_offset[0];
        float offset = has_offsets ? scale_and_offset[1] : 0;
        Quad quad;
        UNROLLED_FOR(i, 4) {
            int bits = bytes >> 8 * i & 0xff;
            float value = code == FP8 ? Codec(E4M3).decode(bits) : code == INT8 ? bits - 128 : (bits & 15) - 8;
            quad.at[i] = i < count ? __fmul_rn(value, scale) + offset : 0;
            if (center && i < count) quad.at[i] += center.as<float>()[column + i];
        }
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
