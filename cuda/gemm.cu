// GEMMs without tensor cores: exact in f32, and bound by memory for few rows.
#include "compressed.cuh"
#include "gemm.cuh"
#include "reductions.cuh"

constexpr int SIZE = 64, DEPTH = 16, FEW_ROWS = 4;

// Trading runs of eight lines in the later steps keeps a transposing store off its own banks.
DEVICE int swizzled(int step, int line) { return line ^ (step & 8); }

// Each thread brings one quad. Lines lie side by side in the tile.
DEVICE void stage(const Factor& factor, i64 line, i64 depth, float (&tile)[DEPTH][SIZE + 4]) {
    const Matrix& matrix = factor.matrix;
    int per_row = (factor.rowwise ? DEPTH : SIZE) / 4, down = threadIdx.x / per_row, along = threadIdx.x % per_row * 4;
    i64 row = (factor.rowwise ? line : depth) + down, column = (factor.rowwise ? depth : line) + along;
    Quad quad =
        matrix.values.load(row * matrix.columns + column, row < matrix.rows ? clamped(matrix.columns - column, 4) : 0);
    if (factor.rowwise)
        EACH(i, 4) tile[along + i][swizzled(along, down)] = quad.at[i];
    else
        reinterpret_cast<float4&>(tile[down][swizzled(down, along)]) = {quad.at[0], quad.at[1], quad.at[2], quad.at[3]};
}

KERNEL(256, exact, Gemm) {
    __shared__ __align__(16) float left[DEPTH][SIZE + 4], right[DEPTH][SIZE + 4];
    longlong2 corner = a.corner(SIZE);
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

// Both factors are row-wise. A warp reads one line of the right one, once.
template <class Weights>
DEVICE void multiply_few_rows(const Gemm& a, const Weights& right) {
    i64 column = thread_in_grid() / 32;
    if (column >= a.columns) return;
    int lane = threadIdx.x % 32;
    float sums[FEW_ROWS]{}, own = 0;
    ROLLED for (i64 depth = 4 * lane; depth < a.depth; depth += 128) {
        int count = clamped(a.depth - depth, 4);
        Quad weights = right.load(column, depth, count);
        EACH(row, FEW_ROWS)
            if (row < a.rows) {
                Quad inputs = a.left.matrix.load(row, depth, count);
                EACH(i, 4) sums[row] = fmaf(inputs.at[i], weights.at[i], sums[row]);
            }
    }
    EACH(row, FEW_ROWS) {
        float sum = lanes_sum(sums[row]);
        own = lane == row ? sum : own;
    }
    a.finish(lane, column, 1, {{own, 0, 0, 0}});
}

KERNEL(256, few_rows, Gemm) { multiply_few_rows(a, a.right.matrix); }

struct CompressedGemm {
    Gemm gemm;
    Compressed weights;
};

KERNEL(256, few_rows_compressed, CompressedGemm) { multiply_few_rows(a.gemm, a.weights); }
