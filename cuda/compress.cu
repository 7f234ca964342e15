// Turns a compressed weight back into floats.
#include "compressed.cuh"
#include "emit.cuh"

struct Decompress {
    Emit emit;
    Compressed input;
};

KERNEL(TILE_THREADS, decompress, Decompress) {
    emit_tile<ONLY_DENSE>(params.emit,
                          [&](i64 row, i64 column, int count) { return params.input.load(row, column, count); });
}
