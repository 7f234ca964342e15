// Reading a tensor as if it had a larger shape, by repeating it along some axes.
#pragma once
#include "array.cuh"

constexpr int MAX_AXES = 6;

// src/kernels/broadcast.rs describes the fields.
struct Broadcast {
    i64 axis_count;
    i64 sizes[MAX_AXES];
    i64 strides[MAX_AXES];

    // Where the larger shape's element `index` lies in the tensor.
    DEVICE i64 offset(i64 index) const {
        i64 offset = 0;
        int axis = 0;
        ROLLED for (; axis + 1 < axis_count; ++axis) {
            offset += index % sizes[axis] * strides[axis];
            index /= sizes[axis];
        }
        return offset + index * strides[axis];
    }

    // The `count` elements from `index` on, which must lie in one run. `load(offset, count)` reads the tensor.
    template <class Load>
    DEVICE Quad read(i64 index, int count, Load load) const {
        const Quad quad = load(offset(index), strides[0] ? count : 1);
        return strides[0] ? quad : Quad{{quad.at[0], quad.at[0], quad.at[0], quad.at[0]}};
    }
};

struct BroadcastArray {
    Array values;
    Broadcast broadcast;

    DEVICE Quad load(i64 index, int count) const {
        return broadcast.read(index, count, [&](i64 offset, int length) { return values.load(offset, length); });
    }
};
