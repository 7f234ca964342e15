#include "groups.cuh"
#include "aligned.cuh"

struct Convert {
    Emit emit;
    Matrix input;
    // The row of scales for each row, where tiles restart.
    Array scale_rows;
};

#if __CUDA_ARCH__ < 890
KERNEL(TILE_THREADS, convert, Convert) {
    emit_tile(a.emit, [&](i64 row, i64 column, int count) {
        return a.input.load(row, a.scale_rows ? a.scale_rows.as<int>()[row] : row / max(a.input.tile_rows, 1ll), column,
                            count);
    });
}

// The basis, the inverse scale and the amax have one entry for each group.
struct GroupedConvert {
    Emit all;
    Array input;
    Groups groups;
};

KERNEL(TILE_THREADS, convert_groups, GroupedConvert) {
    __shared__ Emit own;
    const u32 across = (a.all.columns + TILE - 1) / TILE;
    const Group group = a.groups.with_band(blockIdx.x / across, TILE);
    if (group.length == 0) return;
    if (threadIdx.x == 0) {
        own = a.all, own.rows = group.length;
        own.codes = shifted(a.all.codes, group.start * a.all.columns);
        own.inverse_scale = shifted(a.all.inverse_scale, group.index);
        own.basis = shifted(a.all.basis, group.index), own.amax = shifted(a.all.amax, group.index);
        EACH(copy, 2) own.tiled[copy] = group.of(a.all.tiled[copy]);
    }
    __syncthreads();
    auto load = [&](i64 row, i64 column, int count, Quad* quad) {
        *quad = a.input.load((group.start + row) * a.all.columns + column, count);
    };
    emit_parts<1, CAST>(own, load, blockIdx.x - group.first_band(TILE) * across);
}

struct Transpose {
    Array input, output;
    i64 rows, columns;
};

KERNEL(TILE_THREADS, transpose, Transpose) {
    const TilePlace at(a.columns);
    ROLLED for (int r = 0; r < WARP_ROWS; ++r) {
        i64 row = at.first_row + r;
        HeldCodes::put(r, a.input.load_bytes(row * a.columns + at.column, row < a.rows ? at.count : 0));
    }
    HeldCodes::store_transposed(a.output, a.rows, a.columns, at);
}
#else
KERNEL(TILE_THREADS, convert_aligned, Convert) {
    emit_aligned(a.emit, a.input.values, a.emit.columns, {}, 0, [](uint2 pairs, uint2) { return pairs; });
}
#endif
