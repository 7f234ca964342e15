// The argument of every GEMM kernel, the order of its tiles, and the portable kernels' epilogue.
//
// A GEMM computes D[m, n] = A[m, k] · B[k, n] on row-major tensors. A K-major operand is stored as [m, k] or [n, k],
// and an MN-major one as [k, m] or [k, n]. "mn" is an index along m in A, and along n in B.
#pragma once
#include "fp8.cuh"

struct GemmInput {
    Matrix matrix;
    i64 is_k_major;

    // Whether its scales cover square blocks, such as 128 x 128, and not 1 x 128.
    DEVICE bool has_2d_block_scales() const { return matrix.tile_rows == matrix.tile_columns; }
};

// The first row and column of an output tile.
template <class Index>
struct TileOrigin {
    Index m;
    Index n;
};

// The position, in tiles, of the `tile`th output tile. They go down `group_m` tiles before they move on along n, so
// that the tiles that run together share their operands in L2.
DEVICE TileOrigin<u32> rasterize(u32 tile, u32 m_tiles, u32 n_tiles, u32 group_m) {
    const u32 group_start = tile / n_tiles / group_m * group_m;
    const u32 index_in_group = tile - group_start * n_tiles;
    const u32 group_height = min(m_tiles - group_start, group_m);
    return {group_start + index_in_group % group_height, index_in_group / group_height};
}

// What the epilogue may add to A · B, in this order. The residual is added after the sum is rounded to D's type.
enum Addend { PREVIOUS_D, C_MATRIX, BIAS, RESIDUAL, ADDEND_COUNT };

struct Gemm {
    GemmInput a;
    GemmInput b;
    i64 m;
    i64 n;
    i64 k;
    Array d;
    // Any of the addends may be absent. The first is `d` again, if the GEMM accumulates into its output.
    Array previous_d;
    Array c;
    Array bias;
    Array residual;

    DEVICE Array addend_at(int which) const {
        return which == PREVIOUS_D ? previous_d : which == C_MATRIX ? c : which == BIAS ? bias : residual;
    }

    // Adds the addends to up to `max_count` consecutive sums of one row, and stores those that lie inside D.
    DEVICE void store_with_epilogue(i64 row, i64 column, int max_count, Quad sums) const {
        const int count = row < m ? count_within(n - column, max_count) : 0;
        const i64 index = row * n + column;
        ROLLED for (int which = 0; which < ADDEND_COUNT; ++which) {
            const Array addend = addend_at(which);
            if (!addend) continue;
            const Quad values = addend.load(which == BIAS ? column : index, count);
            UNROLLED_FOR(i, 4)
                sums.at[i] = (which == RESIDUAL ? rounded(sums.at[i], d.dtype) : sums.at[i]) + values.at[i];
        }
        d.store(index, count, sums);
    }

    // In a launch with one block for each square tile of this size, the origin of this block's tile.
    DEVICE TileOrigin<i64> block_origin(int tile_size) const {
        constexpr u32 GROUP_M = 8;
        const auto tile =
            rasterize(blockIdx.x, (m + tile_size - 1) / tile_size, (n + tile_size - 1) / tile_size, GROUP_M);
        return {i64(tile.m) * tile_size, i64(tile.n) * tile_size};
    }
};
