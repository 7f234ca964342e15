// Weights that exist only as codes in blocks of 32, with an f32 scale and perhaps an offset for each group of a row.
#pragma once
#include "fp8.cuh"

struct Compressed {
    enum Code { FP8, INT8, INT4 };
    Array codes, scales, center;
    // The shard starts `lead` columns into its first block, and `phase` into its first group.
    i64 row_bytes, row_floats, code, group, has_offsets, lead, phase;

    // Up to four values, which lie in one group and one aligned quad of a block.
    DEVICE Quad load_run(i64 row, u32 column, int count) const {
        u32 stored = lead + column, byte = code == INT4 ? stored / 32 * 16 + stored % 16 : stored;
        u32 bytes = codes.load_bytes(row * row_bytes + byte, count) >> (code == INT4 ? stored / 16 % 2 * 4 : 0);
        const float* numbers =
            scales.as<float>() + row * row_floats + (u32(phase + column) / u32(group) << has_offsets);
        float scale = numbers[0], offset = has_offsets ? numbers[1] : 0;
        Quad quad;
        EACH(i, 4) {
            int own = bytes >> 8 * i & 0xff;
            float value = code == FP8 ? Codec(E4M3).decode(own) : code == INT8 ? own - 128 : (own & 15) - 8;
            quad.at[i] = i < count ? __fmul_rn(value, scale) + offset : 0;
            if (center && i < count) quad.at[i] += center.as<float>()[column + i];
        }
        return quad;
    }

    DEVICE Quad load(i64 row, i64 column, int count) const {
        if ((lead | group) % 4 == 0) return load_run(row, column, count);
        Quad quad{};
        ROLLED for (int i = count - 1; i >= 0; --i)
            quad = {{load_run(row, column + i, 1).at[0], quad.at[0], quad.at[1], quad.at[2]}};
        return quad;
    }
};
