// Sums and maxima in a fixed order. Every thread of the group takes part, and gets the result.
#pragma once
#include "array.cuh"

constexpr u32 ALL_LANES = ~0u;

// These two reduce within each aligned group of LANES lanes of a warp.
template <int LANES = 32, class T>
DEVICE T lanes_sum(T value) {
    _Pragma("unroll") for (int step = 1; step < LANES; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

template <int LANES = 32>
DEVICE float lanes_max(float value) {
    _Pragma("unroll") for (int step = 1; step < LANES; step *= 2) value =
        fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Combines each lane's value over the block's warps, of which there are at most eight.
template <class T, class Combine>
DEVICE T reduce_across_warps(T value, Combine combine) {
    __shared__ T values[8][32];
    // Redundant: in a kernel's first call. In later ones it keeps a warp from overwriting what others still read.
    __syncthreads();
    values[threadIdx.x / 32][threadIdx.x % 32] = value;
    __syncthreads();
    value = values[0][threadIdx.x % 32];
    UNROLLED_FOR(warp, 7)
        if (32 * (warp + 1) < blockDim.x) value = combine(value, values[warp + 1][threadIdx.x % 32]);
    return value;
}

struct Add {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class T>
DEVICE T block_sum(T value) {
    return reduce_across_warps(lanes_sum(value), Add{});
}

DEVICE float block_max(float value) { return reduce_across_warps(lanes_max(value), Max{}); }
