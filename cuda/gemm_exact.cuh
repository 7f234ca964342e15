// A GEMM that is exact in f32, without tensor cores.
#pragma once
#include "gemm.cuh"

constexpr int EXACT_SIZE = 64, DEPTH = 16;

// Trading runs of eight lines in the later steps keeps a transposing store off its own banks.
DEVICE int swizzled(int step, int line) { return line ^ (step & 8); }

// Each thread brings one quad. Lines lie side by side in the tile.
DEVICE void stage(const Factor& factor, i64 line, i64 depth, float (&tile)[DEPTH][EXACT_SIZE + 4]) {
    const Matrix& matrix = factor.matrix;
    int per_row = (factor.rowwise ? DEPTH : EXACT_SIZE) / 4, down = threadIdx.x / per_row,
        along = threadIdx.x % per_row * 4;
    i64 row = (factor.rowwise ? line : depth) + down, column = (factor.rowwise ? depth : line) + along;
    Quad quad =
        matrix.values.load(row * matrix.columns + column, row < matrix.rows ? clamped(matrix.columns - column, 4) : 0);
    if (factor.rowwise)
        EACH(i, 4) tile[along + i][swizzled(along, down)] = quad.at[i];
    else
        reinterpret_cast<float4&>(tile[down][swizzled(down, along)]) = {quad.at[0], quad.at[1], quad.at[2], quad.at[3]};
}

DEVICE void exact_gemm(const Gemm& a, const longlong2 corner) {
    __shared__ __align__(16) float left[DEPTH][EXACT_SIZE + 4], right[DEPTH][EXACT_SIZE + 4];
    int row = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 4;
    Quad sums[4]{};
    ROLLED for (i64 depth = 0; depth < a.depth; depth += DEPTH) {
        stage(a.left, corner.x, depth, left);
        stage(a.right, corner.y, depth, right);
        __syncthreads();
        EACH(step, DEPTH) {
            float4 l = reinterpret_cast<float4&>(left[step][swizzled(step, row)]),
                   r = reinterpret_cast<float4&>(right[step][swizzled(step, column)]);
            Quad x{{l.x, l.y, l.z, l.w}}, y{{r.x, r.y, r.z, r.w}};
            EACH(i, 4)
                EACH(j, 4) sums[i].at[j] = fmaf(x.at[i], y.at[j], sums[i].at[j]);
        }
        __syncthreads();
    }
    ROLLED for (int i = 0; i < 4; ++i, sums[0] = sums[1], sums[1] = sums[2], sums[2] = sums[3]) {
        a.finish(corner.x + row + i, corner.y + column, 4, sums[0]);
    }
}
