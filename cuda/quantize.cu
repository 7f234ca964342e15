#include "regular.cuh"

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
KERNEL(TILE_THREADS, convert_regular, Convert) {
    emit_regular(a.emit, a.input.values, a.emit.columns, {}, 0, [](uint2 pairs, uint2) { return pairs; });
}
#endif
