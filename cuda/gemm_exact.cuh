// A SIMT GEMM. It uses no tensor cores, so f32 operands keep all their bits.
//
// A block of 16 x 16 threads takes 64 x 64 outputs, and each thread 4 x 4 of them.
#pragma once
#include "gemm.cuh"

constexpr int SIMT_TILE_SIZE = 64;
constexpr int SIMT_TILE_K = 16;

// One operand's tile in shared memory, indexed by k and then by mn. The padding spreads its rows over the banks.
using SimtTile = float[SIMT_TILE_K][SIMT_TILE_SIZE + 4];

// The second half of k swaps neighbouring groups of eight along mn, so that a transposing store has no bank conflicts.
DEVICE int swizzled_mn(int k, int mn) { return mn ^ (k & 8); }

// Each thread loads four consecutive values. What lies outside the matrix becomes zero.
DEVICE void load_simt_tile(const GemmInput& operand, i64 mn_start, i64 k_start, SimtTile& tile) {
    const Matrix& matrix = operand.matrix;
    const int threads_per_row = (operand.is_k_major ? SIMT_TILE_K : SIMT_TILE_SIZE) / 4;
    const int row_in_tile = threadIdx.x / threads_per_row;
    const int column_in_tile = threadIdx.x % threads_per_row * 4;
    const i64 row = (operand.is_k_major ? mn_start : k_start) + row_in_tile;
    const i64 column = (operand.is_k_major ? k_start : mn_start) + column_in_tile;
    const Quad quad = matrix.values.load(row * matrix.columns + column,
                                         row < matrix.rows ? count_within(matrix.columns - column, 4) : 0);
    if (operand.is_k_major) {
        UNROLLED_FOR(i, 4) tile[column_in_tile + i][swizzled_mn(column_in_tile, row_in_tile)] = quad.at[i];
    } else {
        reinterpret_cast<float4&>(tile[row_in_tile][swizzled_mn(row_in_tile, column_in_tile)]) = {
            quad.at[0], quad.at[1], quad.at[2], quad.at[3]};
    }
}

DEVICE Quad read_simt_tile(SimtTile& tile, int k, int mn) {
    const float4 values = reinterpret_cast<float4&>(tile[k][swizzled_mn(k, mn)]);
    return {{values.x, values.y, values.z, values.w}};
}

DEVICE void simt_gemm(const Gemm& gemm, const TileOrigin<i64> origin) {
    __shared__ __align__(16) SimtTile a_tile;
    __shared__ __align__(16) SimtTile b_tile;
    const int thread_m = threadIdx.x / 16 * 4;
    const int thread_n = threadIdx.x % 16 * 4;

    Quad sums[4]{};
    ROLLED for (i64 k_start = 0; k_start < gemm.k; k_start += SIMT_TILE_K) {
        load_simt_tile(gemm.a, origin.m, k_start, a_tile);
        load_simt_tile(gemm.b, origin.n, k_start, b_tile);
        __syncthreads();
        UNROLLED_FOR(k, SIMT_TILE_K) {
            const Quad a = read_simt_tile(a_tile, k, thread_m);
            const Quad b = read_simt_tile(b_tile, k, thread_n);
            UNROLLED_FOR(i, 4)
                UNROLLED_FOR(j, 4) sums[i].at[j] = fmaf(a.at[i], b.at[j], sums[i].at[j]);
        }
        __syncthreads();
    }

    // The rows move up after each store, because indexing them in a rolled loop would put them in local memory.
    ROLLED for (int i = 0; i < 4; ++i) {
        gemm.store_with_epilogue(origin.m + thread_m + i, origin.n + thread_n, 4, sums[0]);
        sums[0] = sums[1];
        sums[1] = sums[2];
        sums[2] = sums[3];
    }
}
