// Casts between floating-point types and FP8, and the transpose of FP8 codes. A block takes one 128 x 128 tile.
#include "emit.cuh"
#include "groups.cuh"

struct Convert {
    Emit emit;
    Matrix input;
    // For each row, its row of `input.scales`. It is absent unless the scaling blocks restart at shard boundaries.
    Array scale_rows;
};

struct ConvertGroups {
    // Covers all groups. Its `scale_amax`, `inverse_scale` and `amax` have one entry for each group.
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

KERNEL(TILE_THREADS, convert, Convert) {
    emit_tile(params.emit, [&](i64 row, i64 column, int count) {
        const i64 scale_row =
            params.scale_rows ? params.scale_rows.as<int>()[row] : row / max(params.input.tile_rows, 1ll);
        return params.input.load(row, scale_row, column, count);
    });
}

KERNEL(TILE_THREADS, convert_groups, ConvertGroups) {
    // The outputs of this block's group alone.
    __shared__ Emit group_emit;
    const u32 tiles_per_row = (params.emit.columns + TILE - 1) / TILE;
    const Group group = params.groups.with_row_tile(blockIdx.x / tiles_per_row, TILE);
    if (group.length == 0) return;
    if (threadIdx.x == 0) {
        group_emit = params.emit;
        group_emit.rows = group.length;
        group_emit.codes = shifted(params.emit.codes, group.start * params.emit.columns);
        group_emit.inverse_scale = shifted(params.emit.inverse_scale, group.index);
        group_emit.scale_amax = shifted(params.emit.scale_amax, group.index);
        group_emit.amax = shifted(params.emit.amax, group.index);
        UNROLLED_FOR(copy, 2) group_emit.block_scaled[copy] = group.slice(params.emit.block_scaled[copy]);
    }
    __syncthreads();
    auto load = [&](i64 row, i64 column, int count, Quad* quad) {
        *quad = params.input.load((group.start + row) * params.emit.columns + column, count);
    };
    emit_parts<1, CAST>(group_emit, load, blockIdx.x - group.first_row_tile(TILE) * tiles_per_row);
}

KERNEL(TILE_THREADS, transpose, TransposeCodes) {
    const TilePosition position(params.columns);
    ROLLED for (int r = 0; r < WARP_ROWS; ++r) {
        i64 row = position.first_row + r;
        StagedCodes{}.put(
            r, params.input.load_bytes(row * params.columns + position.column, row < params.rows ? position.count : 0));
    }
    StagedCodes{}.store_transposed(params.output, params.rows, params.columns, position.tile_row,
                                   position.first_column());
}
