// Dropout with a fused cast, for any type and shape.
#include "dropout.cuh"

KERNEL(TILE_THREADS, dropout, Dropout) {
    u32 step = params.philox.read_step();
    emit_tile(params.emit, [&](i64 row, i64 column, int count) {
        i64 sample = params.tokens.sample(row);
        i64 position = params.tokens.position(row);
        i64 index = row * params.emit.columns + column;
        float path_factor = params.path_factor(sample, position, step);
        Quad values = params.input.load(index, count);
        Quad residual = params.residual ? params.residual.load(index, count) : Quad{};
        UNROLLED_FOR(i, 4) {
            u64 global_column = params.first_column + column + i;
            u32 counter = global_column / 128 * 16 + global_column % 16;
            float factor = params.element_dropout.factor(
                params.philox.decision(counter, position, sample, step, global_column % 128 / 16));
            values.at[i] = __fmul_rn(values.at[i], factor * path_factor);
            if (params.residual) values.at[i] = rounded(values.at[i], params.emit.dtype) + residual.at[i];
        }
        return values;
    });
}
