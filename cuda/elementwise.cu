// Sums and products with broadcasting, and the in-place update that accumulates and scales gradients.
#include "emit.cuh"

// All axes but the last.
constexpr int LEADING_AXES = 5;

// A tensor that is read as if it had the output's shape. The stride of an axis that it broadcasts along is zero.
struct Broadcast {
    Array values;
    i64 column_stride;
    // The leading axes, listed from the innermost.
    i64 sizes[LEADING_AXES];
    i64 strides[LEADING_AXES];

    DEVICE Quad load(i64 row, i64 column, int count) const {
        i64 first = 0;
        UNROLLED_FOR(axis, LEADING_AXES)
            if (row) {
                first += row % sizes[axis] * strides[axis];
                row /= sizes[axis];
            }
        if (column_stride) return values.load(first + column, count);
        float value = values.get(first);
        return {{value, value, value, value}};
    }
};

struct Elementwise {
    Emit emit;
    Broadcast first;
    Broadcast second;
    // Otherwise it is a sum.
    bool is_product;
};

KERNEL(TILE_THREADS, combine, Elementwise) {
    emit_tile<CAST | TRANSPOSED_CAST>(params.emit, [&](i64 row, i64 column, int count) {
        Quad x = params.first.load(row, column, count);
        Quad y = params.second.load(row, column, count);
        UNROLLED_FOR(i, 4) x.at[i] = params.is_product ? x.at[i] * y.at[i] : x.at[i] + y.at[i];
        return x;
    });
}

// target = target * factor + the sum of the rows of `terms`
struct ScaleAndAdd {
    Array target;
    // An optional scalar.
    Array factor;
    // [term_rows, elements]
    Array terms;
    i64 elements;
    i64 term_rows;
    // Otherwise `target` is not read, and counts as zero.
    bool should_accumulate;
};

KERNEL(256, in_place, ScaleAndAdd) {
    float factor = params.factor ? params.factor.get(0) : 1;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < params.elements; index += 4 * threads_in_grid()) {
        int count = count_within(params.elements - index, 4);
        Quad sum{};
        Quad old = params.target.load(index, params.should_accumulate ? count : 0);
        ROLLED for (i64 row = 0; row < params.term_rows; ++row) {
            Quad term = params.terms.load(row * params.elements + index, count);
            UNROLLED_FOR(i, 4) sum.at[i] += term.at[i];
        }
        UNROLLED_FOR(i, 4) sum.at[i] += old.at[i] * factor;
        params.target.store(index, count, sum);
    }
}
