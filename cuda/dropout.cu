// residual + drop_path(dropout(input)). src/kernels/dropout/mod.rs says which random bits each element takes.
#include "emit.cuh"
#include "tokens.cuh"

struct Dropout {
    Emit emit;
    Array input;
    // Optional.
    Array residual;
    Draw draw;
    Chance element_dropout;
    // Stochastic depth, which drops a whole sample or packed document.
    Chance path_dropout;
    Tokens tokens;
    // Where this rank's columns start among all ranks'.
    i64 first_column;
    Documents documents;
};

KERNEL(TILE_THREADS, dropout, Dropout) {
    u32 step = a.draw.read_step();
    emit_tile(a.emit, [&](i64 row, i64 column, int count) {
        i64 sample = a.tokens.sample(row);
        i64 position = a.tokens.position(row);
        i64 index = row * a.emit.columns + column;
        float path_factor = a.path_dropout.kept;
        if (a.path_dropout.threshold) {
            i64 document = max(a.documents.count_started(position) - 1, 0ll);
            path_factor = a.path_dropout.factor(a.draw.decision(~0u, 0, sample + document, step, 0));
        }
        Quad values = a.input.load(index, count);
        Quad residual = a.residual ? a.residual.load(index, count) : Quad{};
        EACH(i, 4) {
            u64 global_column = a.first_column + column + i;
            u32 counter = global_column / 128 * 16 + global_column % 16;
            float factor =
                a.element_dropout.factor(a.draw.decision(counter, position, sample, step, global_column % 128 / 16));
            values.at[i] = __fmul_rn(values.at[i], factor * path_factor);
            if (a.residual) values.at[i] = rounded(values.at[i], a.emit.type) + residual.at[i];
        }
        return values;
    });
}
