// The columns of each row's k largest values. A block takes a row.
//
// Each element has a key of its own, which is smaller the earlier the element ranks. A bisection finds a bound that
// exactly k keys are below, and only those are sorted.
#include "block_row.cuh"

struct TopKColumns {
    Array input;
    // [rows, k] of u64, for the sort.
    Array keys;
    // [rows, k] of I32.
    Array output;
    i64 columns;
    i64 k;
    // The low bits of a key, which hold the column and so break ties.
    u32 column_bits;
    // The high bits of an f32 that the input's type can set. Leaving out the others shortens the bisection.
    u32 value_bits;

    DEVICE u64 key(float value, i64 column) const {
        // Adding zero turns -0 into 0.
        const u32 bits = __float_as_uint(value + 0.f);
        const u32 rank = value != value ? 0 : value < 0 ? bits : bits ^ 0x7fffffff;
        return u64(rank >> (32 - value_bits)) << column_bits | column;
    }

    // Calls `visit(key)` for each key below `bound` in this thread's part of the row.
    template <class Visit>
    DEVICE void for_each_key_below(u64 bound, Visit visit) const {
        for_each_quad(columns, [&](i64 column, int count) {
            const Quad quad = input.load(blockIdx.x * columns + column, count);
            UNROLLED_FOR(i, 4)
                if (const u64 next = key(quad.at[i], column + i); i < count && next < bound) visit(next);
        });
    }
};

KERNEL(256, top_k, TopKColumns) {
    u64 bound = 0;
    u32 own_count = 0;
    u32 block_count = 0;
    // No key is all ones, so the bound is found by the last bit.
    ROLLED for (int bit = params.value_bits + params.column_bits - 1; bit >= 0 && block_count < params.k; --bit) {
        const u64 trial = bound | 1ull << bit;
        u32 count = 0;
        params.for_each_key_below(trial, [&](u64) { ++count; });
        if (const u32 total = block_sum(count); total <= params.k) {
            bound = trial;
            own_count = count;
            block_count = total;
        }
    }

    u64* keys = params.keys.as<u64>() + blockIdx.x * params.k;
    u32 position = block_prefix_sum(own_count).before;
    params.for_each_key_below(bound, [&](u64 key) { keys[position++] = key; });
    block_sort(keys, params.k);
    ROLLED for (i64 rank = threadIdx.x; rank < params.k; rank += blockDim.x)
        params.output.as<u32>()[blockIdx.x * params.k + rank] = keys[rank] & ((1u << params.column_bits) - 1);
}
