// For kernels in which a thread block takes one row: a loop over the row, prefix sums and sorting.
#pragma once
#include "reductions.cuh"

// Calls `visit(column, count)` for each of this thread's quads of a row.
template <class Visit>
DEVICE void for_each_quad(i64 columns, Visit visit) {
    ROLLED for (i64 column = 4 * threadIdx.x; column < columns; column += 4 * blockDim.x)
        visit(column, count_within(columns - column, 4));
}

template <class T>
struct PrefixSum {
    // Over the threads before this one.
    T before;
    // Over the whole block.
    T total;
};

// Every thread of the block takes part.
template <class T>
DEVICE PrefixSum<T> block_prefix_sum(T value) {
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    _Pragma("unroll") for (int step = 1; step < 32; step *= 2) {
        const T earlier = __shfl_up_sync(ALL_LANES, value, step);
        if (lane >= step) value += earlier;
    }
    const T earlier_lanes = __shfl_up_sync(ALL_LANES, value, 1);
    const T warp_total = __shfl_sync(ALL_LANES, value, 31);
    // Lane i gets the sum over the warps before warp i.
    const T earlier_warps = reduce_across_warps(lane > warp ? warp_total : T{}, Add{});
    return {__shfl_sync(ALL_LANES, earlier_warps, warp) + (lane ? earlier_lanes : T{}),
            __shfl_sync(ALL_LANES, earlier_warps, 31)};
}

// A bitonic sort into rising order, of keys in global memory that the block has just written. Every thread takes part.
// Each comparison puts the smaller key first, so keys past the end can be left out as if they were infinite.
DEVICE void block_sort(u64* keys, u32 count) {
    __syncthreads();
    ROLLED for (u32 sorted_length = 1; sorted_length < count; sorted_length *= 2) {
        ROLLED for (u32 distance = sorted_length; distance > 0; distance /= 2) {
            // The first step of a merge compares one sorted half with the mirror image of the other.
            const u32 partner_bits = distance == sorted_length ? 2 * distance - 1 : distance;
            ROLLED for (u32 pair = threadIdx.x;; pair += blockDim.x) {
                const u32 first = 2 * pair - (pair & (distance - 1));
                const u32 second = first ^ partner_bits;
                if (first >= count) break;
                if (second >= count) continue;
                const u64 a = keys[first];
                const u64 b = keys[second];
                if (b < a) {
                    keys[first] = b;
                    keys[second] = a;
                }
            }
            // Unchecked: the interpreter sees no races in global memory within a block.
            __syncthreads();
        }
    }
}
