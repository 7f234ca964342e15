// Prepares FP4 codes for a GEMM that cannot read them as they are: widens them, transposes them, or finds their groups.
#include "fp4.cuh"
#include "groups.cuh"

// As in src/kernels/quantize/fp4/cuda_widen.rs. A block takes a square tile, and a thread four columns of some rows.
constexpr int WIDEN_FP4_TILE = 128;

struct WidenFp4 {
    // Its `values` are the packed codes, and its `columns` count values.
    Matrix input;
    // If present, these are read in place of the codes.
    Array transposed;
    i64 transposed_row_bytes;
    // One for each group. They are absent if they are left to the GEMM, or under MXFP4.
    Array tensor_scales;
    Array output;
    RowParts parts;
    // Whether the rows are padded to whole scaling blocks, which then need not restart at each part.
    i64 is_padded;

    // Up to four codes from the even `column` on, the first in the lowest bits.
    DEVICE u32 load_codes(i64 row, u32 column, int count) const {
        if (!transposed) return input.values.load_bytes(row * ((input.columns + 1) / 2) + column / 2, (count + 1) / 2);
        u32 codes = 0;
        ROLLED for (int i = 0; i < count; ++i)
            codes |= (transposed.as<u8>()[(column + i) * transposed_row_bytes + row / 2] >> row % 2 * 4 & 15) << 4 * i;
        return codes;
    }
};

KERNEL(256, widen_fp4, WidenFp4) {
    const Matrix& input = params.input;
    const u32 tiles_per_row = (input.columns + WIDEN_FP4_TILE - 1) / WIDEN_FP4_TILE;
    const u32 column = blockIdx.x % tiles_per_row * WIDEN_FP4_TILE + threadIdx.x % 32 * 4;
    const int count = count_within(input.columns - column, 4);
    const auto [group, first_row] = params.parts.find_tile(blockIdx.x / tiles_per_row, WIDEN_FP4_TILE);
    if (count == 0 || group.start >= input.rows || group.length == 0) return;

    const float tensor_scale = params.tensor_scales ? params.tensor_scales.as<float>()[group.index] : 1;
    // A scaling block's sizes are powers of two, so shifts can divide.
    const int row_shift = __popc(input.tile_rows - 1);
    const int column_shift = __popc(input.tile_columns - 1);
    const i64 first_scale_row = params.is_padded ? group.start >> row_shift : group.first_row_tile(input.tile_rows);
    const u32 end_row = min(u32(group.length), first_row + WIDEN_FP4_TILE);
    ROLLED for (u32 row = first_row + threadIdx.x / 32; row < end_row; row += 256 / 32) {
        const u32 codes = params.load_codes(group.start + row, column, count);
        const u8* scales = input.scales.as<u8>() + (first_scale_row + (row >> row_shift)) * input.scales_per_row;
        Quad quad{};
        float scale;
        UNROLLED_FOR(i, 4) {
            if (i == 0 || (column_shift == 0 && i < count))
                scale = from_byte_scale(input.scales.dtype, scales[(column + i) >> column_shift]) * tensor_scale;
            quad.at[i] = from_e2m1(codes >> 4 * i) * scale;
        }
        params.output.store((group.start + row) * input.columns + column, count, quad);
    }
}

struct TransposeFp4 {
    // [rows, columns], packed along the columns.
    Array input;
    // [columns, rows], packed along the rows, which zeros pad to a multiple of 32.
    Array output;
    i64 rows;
    i64 columns;
};

// A thread takes 32 rows of one column.
KERNEL(256, transpose_fp4, TransposeFp4) {
    const i64 chunks_per_column = (params.rows + 31) / 32;
    const i64 column = thread_in_grid() % params.columns;
    const i64 chunk = thread_in_grid() / params.columns;
    if (chunk >= chunks_per_column) return;
    u32 words[4]{};
    UNROLLED_FOR(i, 32)
        if (const i64 row = 32 * chunk + i; row < params.rows) {
            const u32 byte = params.input.as<u8>()[row * ((params.columns + 1) / 2) + column / 2];
            words[i / 8] |= (byte >> column % 2 * 4 & 15) << i % 8 * 4;
        }
    __stwb(params.output.as<uint4>() + column * chunks_per_column + chunk, {words[0], words[1], words[2], words[3]});
}

struct PadGroups {
    Groups groups;
    i64 tile_rows;
    // Receives the offsets of the groups in a copy that pads each to whole tiles. A spare tile joins the group before
    // it.
    Array padded_offsets;
};

KERNEL(256, pad_groups, PadGroups) {
    const Groups& groups = params.groups;
    const i64 index = thread_in_grid();
    if (index > groups.count) return;
    const Group group = index < groups.count ? groups.at(index) : Group{index, groups.rows, 0};
    params.padded_offsets.as<int>()[index] = group.first_row_tile(params.tile_rows) * params.tile_rows;
}
