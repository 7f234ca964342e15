#include "emit.cuh"

constexpr int LEADING_AXES = 5;

// A tensor read as a larger shape. Its axes are listed from the last.
struct Broadcast {
    Array values;
    i64 column_stride, sizes[LEADING_AXES], strides[LEADING_AXES];

    DEVICE Quad load(i64 row, i64 column, int count) const {
        i64 first = 0;
        EACH(axis, LEADING_AXES)
            if (row) first += row % sizes[axis] * strides[axis], row /= sizes[axis];
        if (column_stride) return values.load(first + column, count);
        float value = values.get(first);
        return {{value, value, value, value}};
    }
};

DEVICE Quad apply(bool multiplies, Quad a, Quad b) {
    EACH(i, 4) a.at[i] = multiplies ? a.at[i] * b.at[i] : a.at[i] + b.at[i];
    return a;
}

struct Combine {
    Emit emit;
    i64 multiplies;
    Broadcast first, second;
};

KERNEL(TILE_THREADS, combine, Combine) {
    emit_tile<CAST | TRANSPOSED_CAST>(a.emit, [&](i64 row, i64 column, int count) {
        return apply(a.multiplies, a.first.load(row, column, count), a.second.load(row, column, count));
    });
}

// Multiplies by a scalar if there is one, and then adds each row of `terms`.
struct InPlace {
    Array target, factor, terms;
    i64 elements, rows, keeps;
};

KERNEL(256, in_place, InPlace) {
    float factor = a.factor ? a.factor.get(0) : 1;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < a.elements; index += 4 * threads_in_grid()) {
        int count = clamped(a.elements - index, 4);
        Quad sum{}, old = a.target.load(index, a.keeps ? count : 0);
        ROLLED for (i64 row = 0; row < a.rows; ++row)
            sum = apply(false, sum, a.terms.load(row * a.elements + index, count));
        EACH(i, 4) sum.at[i] += old.at[i] * factor;
        a.target.store(index, count, sum);
    }
}
