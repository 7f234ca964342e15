// Sums and products with broadcasting, and the in-place update that accumulates and scales gradients.
#include "broadcast.cuh"
#include "emit.cuh"

struct Elementwise {
    Emit emit;
    BroadcastArray first;
    BroadcastArray second;
    // Otherwise it is a sum.
    bool is_product;
};

KERNEL(TILE_THREADS, combine, Elementwise) {
    emit_tile<CAST | TRANSPOSED_CAST>(params.emit, [&](i64 row, i64 column, int count) {
        Quad x = params.first.load(row * params.emit.columns + column, count);
        Quad y = params.second.load(row * params.emit.columns + column, count);
        UNROLLED_FOR(i, 4) x.at[i] = params.is_product ? x.at[i] * y.at[i] : x.at[i] + y.at[i];
        return x;
    });
}

// target = target * factor + terms
struct ScaleAndAdd {
    Array target;
    // An optional scalar.
    Array factor;
    // Optional.
    Array terms;
    i64 elements;
    // Otherwise `target` is not read, and counts as zero.
    bool should_accumulate;
};

KERNEL(256, in_place, ScaleAndAdd) {
    float factor = params.factor ? params.factor.get(0) : 1;
    ROLLED for (i64 index = 4 * thread_in_grid(); index < params.elements; index += 4 * threads_in_grid()) {
        int count = count_within(params.elements - index, 4);
        Quad old = params.target.load(index, params.should_accumulate ? count : 0);
        Quad sum = params.terms.load(index, params.terms ? count : 0);
        UNROLLED_FOR(i, 4) sum.at[i] += old.at[i] * factor;
        params.target.store(index, count, sum);
    }
}

// Both are as in src/kernels/elementwise/cuda.rs.
constexpr int MAX_PARTIAL_SUMS = 16;
constexpr int SUMMED_COLUMNS = 32;

// Rows that add up to the gradient of a bias or of a norm's parameter.
struct PartialSums {
    Array target;
    // [rows, columns] in f32.
    Array terms;
    i64 rows;
    i64 columns;
    // Otherwise `target` is overwritten.
    bool should_accumulate;
};

struct PartialSumsBatch {
    PartialSums sums[MAX_PARTIAL_SUMS];
};

// A block takes 32 columns of one entry, and each of its warps every eighth row.
KERNEL(256, add_partial_sums, PartialSumsBatch) {
    int entry = 0;
    i64 first_column = i64(blockIdx.x) * SUMMED_COLUMNS;
    ROLLED while (entry < MAX_PARTIAL_SUMS && first_column >= params.sums[entry].columns)
        first_column -= (params.sums[entry++].columns + SUMMED_COLUMNS - 1) / SUMMED_COLUMNS * SUMMED_COLUMNS;
    if (entry == MAX_PARTIAL_SUMS) return;

    const PartialSums& sums = params.sums[entry];
    const i64 column = first_column + threadIdx.x % 32;
    const int rows = column < sums.columns ? sums.rows : 0;
    float total = 0;
    // Unrolling keeps several loads in flight.
    _Pragma("unroll 8") for (int row = threadIdx.x / 32; row < rows; row += 8) total +=
        sums.terms.as<float>()[row * sums.columns + column];
    total = reduce_across_warps(total, Add{});
    if (threadIdx.x < 32 && column < sums.columns)
        sums.target.set(column, total + (sums.should_accumulate ? sums.target.get(column) : 0));
}
