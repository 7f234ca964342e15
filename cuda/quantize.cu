// Casts between floating-point types and FP8, and the transpose of FP8 codes. A block takes one 128 x 128 tile.
#include "aligned.cuh"
#include "groups.cuh"

struct Convert {
    Emit emit;
    Matrix input;
    // For each row, its row of `input.scales`. It is absent unless the scaling blocks restart at shard boundaries.
    Array scale_rows;
};

struct ConvertAligned {
    Emit emit;
    Array input;
};

struct ConvertGroups {
    // Covers all groups. Its `basis`, `inverse_scale` and `amax` have one entry for each group.
    Emit emit;
    Array input;
    Groups groups;
};

struct TransposeCodes {
    // [rows, columns]
    Array input;
    // [columns, rows], with each row padded to a multiple of 16.
    Array output;
    i64 rows;
    i64 columns;
};

#if __CUDA_ARCH__ < 890
KERNEL(TILE_THREADS, convert, Convert) {
    emit_tile(a.emit, [&](i64 row, i64 column, int count) {
        const i64 scale_row = a.scale_rows ? a.scale_rows.as<int>()[row] : row / max(a.input.tile_rows, 1ll);
        return a.input.load(row, scale_row, column, count);
    });
}

KERNEL(TILE_THREADS, convert_groups, ConvertGroups) {
    // The outputs of this block's group alone.
    __shared__ Emit group_emit;
    const u32 tiles_per_row = (a.emit.columns + TILE - 1) / TILE;
    const Group group = a.groups.with_band(blockIdx.x / tiles_per_row, TILE);
    if (group.length == 0) return;
    if (threadIdx.x == 0) {
        group_emit = a.emit;
        group_emit.rows = group.length;
        group_emit.codes = shifted(a.emit.codes, group.start * a.emit.columns);
        group_emit.inverse_scale = shifted(a.emit.inverse_scale, group.index);
        group_emit.basis = shifted(a.emit.basis, group.index);
        group_emit.amax = shifted(a.emit.amax, group.index);
        EACH(copy, 2) group_emit.tiled[copy] = group.of(a.emit.tiled[copy]);
    }
    __syncthreads();
    auto load = [&](i64 row, i64 column, int count, Quad* quad) {
        *quad = a.input.load((group.start + row) * a.emit.columns + column, count);
    };
    emit_parts<1, CAST>(group_emit, load, blockIdx.x - group.first_band(TILE) * tiles_per_row);
}

KERNEL(TILE_THREADS, transpose, TransposeCodes) {
    const TilePosition position(a.columns);
    ROLLED for (int r = 0; r < WARP_ROWS; ++r) {
        i64 row = position.first_row + r;
        StagedCodes::put(r, a.input.load_bytes(row * a.columns + position.column, row < a.rows ? position.count : 0));
    }
    StagedCodes::store_transposed(a.output, a.rows, a.columns, position);
}
#else
KERNEL(TILE_THREADS, convert_aligned, ConvertAligned) {
    emit_aligned(a.emit, a.input, a.emit.columns, {}, 0, [](uint2 pairs, uint2) { return pairs; });
}
#endif
