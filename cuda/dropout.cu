#include "emit.cuh"
#include "tokens.cuh"

struct Dropout {
    Emit emit;
    Array input, residual;
    Draw draw;
    Chance elements, paths;
    Tokens tokens;
    i64 first_column;
    Documents documents;
};

KERNEL(TILE_THREADS, dropout, Dropout) {
    u32 step = a.draw.read_step();
    emit_tile(a.emit, [&](i64 row, i64 column, int count) {
        i64 sample = a.tokens.sample(row), position = a.tokens.position(row), index = row * a.emit.columns + column;
        float path = a.paths.kept;
        if (a.paths.threshold)
            path =
                a.paths.factor(a.draw.decision(~0u, 0, sample + max(a.documents.started(position) - 1, 0ll), step, 0));
        Quad values = a.input.load(index, count), residual = a.residual ? a.residual.load(index, count) : Quad{};
        EACH(i, 4) {
            u64 global = a.first_column + column + i;
            float factor = a.elements.factor(
                a.draw.decision(global / 128 * 16 + global % 16, position, sample, step, global % 128 / 16));
            values.at[i] = __fmul_rn(values.at[i], factor * path);
            if (a.residual) values.at[i] = rounded(values.at[i], a.emit.type) + residual.at[i];
        }
        return values;
    });
}
