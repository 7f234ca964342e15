// How the multistage GEMM promotes FP8 sums, and how their block scales reach the warps.
#pragma once
#include "gemm_multistage.cuh"

// How the products of a k-step reach the totals. FP8 tensor cores keep few bits of their sum, so all but the first
// promote each k-step to f32.
enum Summation {
    IN_TENSOR_CORES,
    PROMOTED,
    // With a float for each 128 along k. B's scales cover 128 columns each in the first, and one in the second.
    BLOCK_SCALED_2D,
    BLOCK_SCALED_1D,
    // With an E8M0 for each k-step.
    MX_SCALED,
};

// The scales of one row of A or one column of B, for one stage.
template <Summation SUMMATION>
struct alignas(SUMMATION == MX_SCALED ? 8 : 4) StageScales {
    static constexpr int COUNT = SUMMATION == MX_SCALED ? K_STEPS : 1;
    float at[COUNT];
};

// `sum` plus one stage's partial sums, with their scales. Under BLOCK_SCALED_2D, `row` includes B's scale.
template <Summation SUMMATION>
DEVICE float promoted(float sum, const float (&partial)[K_STEPS], StageScales<SUMMATION> row,
                      StageScales<SUMMATION> column) {
    if constexpr (SUMMATION == BLOCK_SCALED_1D) sum = fmaf((partial[0] + partial[1]) * row.at[0], column.at[0], sum);
    UNROLLED_FOR(k_step, K_STEPS) {
        if constexpr (SUMMATION == PROMOTED) sum += partial[k_step];
        if constexpr (SUMMATION == BLOCK_SCALED_2D) sum = fmaf(partial[k_step], row.at[0], sum);
        if constexpr (SUMMATION == MX_SCALED) sum = fmaf(partial[k_step] * row.at[k_step], column.at[k_step], sum);
    }
    return sum;
}

// Reads the scales of one row of A or one column of B from global memory.
template <Summation SUMMATION>
struct ScaleFetcher {
    static constexpr bool IS_MX = SUMMATION == MX_SCALED;
    static constexpr int SCALE_BYTES = IS_MX ? 1 : sizeof(float);
    static constexpr u32 BLOCK_K = IS_MX ? 32 : 128;

    const u8* first_scale;
    u32 k_stride_bytes;
    // As they are stored, since converting them would wait for the load.
    u32 fetched[StageScales<SUMMATION>::COUNT];

    // `mn` must lie inside the range.
    DEVICE ScaleFetcher(const GemmInput& input, OperandRange range, u32 mn) {
        const Matrix matrix = range.rows.slice(input.matrix);
        const u32 block = mn / u32(input.is_k_major ? matrix.tile_rows : matrix.tile_columns);
        first_scale = matrix.scales.as<u8>() + block * (input.is_k_major ? matrix.scales_per_row : 1) * SCALE_BYTES;
        k_stride_bytes = (input.is_k_major ? 1 : matrix.scales_per_row) * SCALE_BYTES;
        // On sm_120 that summation has no register to spare.
        if (SUMMATION != BLOCK_SCALED_1D) k_stride_bytes = in_register(k_stride_bytes);
    }

    // Past `last_k` the codes are zero, so the last scale will do.
    DEVICE void fetch(u32 k, u32 last_k) {
        UNROLLED_FOR(i, StageScales<SUMMATION>::COUNT) {
            const u8* scale = first_scale + u64(min(k + i * BLOCK_K, last_k) / BLOCK_K) * k_stride_bytes;
            fetched[i] = IS_MX ? __ldg(scale) : __ldg(reinterpret_cast<const u32*>(scale));
        }
    }

    DEVICE StageScales<SUMMATION> scales() const {
        StageScales<SUMMATION> scales;
        UNROLLED_FOR(i, scales.COUNT) scales.at[i] = IS_MX ? from_e8m0(fetched[i]) : __uint_as_float(fetched[i]);
        return scales;
    }
};

// A thread fetches the scales of one row of A and one column of B, a stage before they are needed, and publishes them
// in shared memory. That has two sets, which take turns. Each holds the scales of the tile's columns, and then those
// of its rows.
template <Summation SUMMATION>
struct BlockScales {
    using Scales = StageScales<SUMMATION>;
    struct alignas(2 * sizeof(Scales)) ColumnPair {
        Scales at[2];
    };
    static constexpr u32 ROWS_OFFSET = BLOCK_N * sizeof(Scales);
    // The block has more threads than rows. The others' copies of the rows' scales save a branch, and are never read.
    static constexpr u32 SET_BYTES = 2 * BLOCK_THREADS * sizeof(Scales);

    ScaleFetcher<SUMMATION> a;
    ScaleFetcher<SUMMATION> b;
    u32 last_k;
    // The offset of the set that was published last.
    u32 set = SET_BYTES;
    // In the first set: where this thread publishes, and this lane's first row and column in the layout of `mma_sync`.
    u32 own_address;
    u32 row_address;
    u32 column_address;

    template <class Tile>
    DEVICE BlockScales(const Gemm& gemm, const Tile& tile, u32 memory)
        : a(gemm.a, tile.a_range(gemm), min(tile.origin.m + int(threadIdx.x % BLOCK_M), tile.m - 1)),
          b(gemm.b, tile.b_range(gemm), min(tile.origin.n + int(threadIdx.x), tile.n - 1)),
          last_k(tile.k - 1) {
        const u32 lane = threadIdx.x % 32;
        own_address = in_register(memory + threadIdx.x * sizeof(Scales));
        row_address = in_register(memory + ROWS_OFFSET + (warp_origin().m + lane / 4) * sizeof(Scales));
        column_address = in_register(memory + (warp_origin().n + lane % 4 * 2) * sizeof(Scales));
    }

    // Starts loading the scales of the stage at `k`.
    DEVICE void fetch(u32 k) {
        a.fetch(k, last_k);
        b.fetch(k, last_k);
    }

    // The other threads may read them after a barrier.
    DEVICE void publish() {
        set ^= SET_BYTES;
        in_shared<Scales>(own_address + set) = b.scales();
        in_shared<Scales>(own_address + set + ROWS_OFFSET) = a.scales();
    }

    // These count from this lane's first row and column.
    DEVICE Scales of_row(int row) const {
        Scales scales = in_shared<Scales>(row_address + set + row * sizeof(Scales));
        if (SUMMATION == BLOCK_SCALED_2D) scales.at[0] *= in_shared<float>(column_address + set);
        return scales;
    }

    DEVICE ColumnPair of_columns(int column) const {
        return in_shared<ColumnPair>(column_address + set + column * sizeof(Scales));
    }
};

// Per-tensor scales wait for the epilogue.
template <>
struct BlockScales<PROMOTED> {
    struct ColumnPair {
        StageScales<PROMOTED> at[2];
    };

    template <class Tile>
    DEVICE BlockScales(const Gemm&, const Tile&, u32) {}
    DEVICE void fetch(u32) {}
    DEVICE void publish() {}
    DEVICE StageScales<PROMOTED> of_row(int) const { return {}; }
    DEVICE ColumnPair of_columns(int) const { return {}; }
};
